"""Atomic operations and locks in both clients and on the command line."""

import asyncio
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from kvstore import NO_CONTEXT, AsyncClient, Client, ConditionFailed, OutcomeUnknown, Siblings
from tests.support.processes import KVSTORE, kvstore, wait_until


def test_conditions_increments_and_touches(client, key):
    made = client.put(key, "1", if_absent=True, ttl=timedelta(hours=1))
    with pytest.raises(ConditionFailed) as caught:
        client.put(key, "2", if_absent=True)
    assert caught.value.etag == made.etag == client.get(key, linearizable=True).etag and made.fence
    changed = client.put(key, "5", if_match=made.etag, ttl="keep")
    assert client.get_many([key], linearizable=True)[key].etag == changed.etag
    with pytest.raises(ConditionFailed):
        client.increment(key, -6, min=0)
    assert client.increment(key, -5, min=0) == 0 and client.get(key).expires_at
    assert client.touch(key, None).expires_at is None
    with pytest.raises(ConditionFailed):
        client.delete(key, if_match=changed.etag)
    client.delete(key, if_match=client.get(key).etag)
    with pytest.raises(ConditionFailed):
        client.put(key, "6", if_exists=True)
    assert client.touch(key, 9) is None


def test_siblings_stop_an_atomic_call_and_can_be_read_merged(client, key):
    for value in "12":
        client.put(key, value, context=NO_CONTEXT)
    for call in (client.increment, lambda k: client.touch(k, 9), lambda k: client.put(k, "", ttl="keep")):
        with pytest.raises(Siblings):
            call(key)
    assert client.get(key, merge=max).text == "2"


def test_atomic_updates_from_many_threads_all_count(client, key):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: client.update(key, lambda old: (old or b"") + b"x", atomic=True), range(20)))
    assert client.get(key).value == b"x" * 20


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("trouble", ["hang up", "502", "maybe", "not applied"])
async def test_an_atomic_write_is_sent_again_only_if_it_cannot_have_applied(is_async, trouble):
    seen = []

    async def handle(request):
        if request.path == "/healthz":  # Where a client learns the cluster's time.
            return web.Response()
        seen.append(request.method)
        if len(seen) != 2:  # The first request leaves a connection for the second to reuse.
            return web.Response(status=204, headers={"KV-Context": "c", "KV-Quorum": "strict"})
        if trouble == "hang up":
            request.transport.abort()
        problem = {"status": 503, "code": "quorum_failed", "detail": "", "maybe_applied": trouble == "maybe"}
        return web.Response(status=502) if trouble == "502" else web.json_response(problem, status=503)

    async with (
        RawTestServer(handle) as server,
        AsyncClient(str(server.make_url("")), route=False) as awaiting,
    ):
        with Client(str(server.make_url("")), route=False) as blocking:
            put = awaiting.put if is_async else lambda *a, **k: asyncio.to_thread(blocking.put, *a, **k)
            await put("k", "v")
            (outcome,) = await asyncio.gather(put("k", "v", if_absent=True), return_exceptions=True)
    assert (isinstance(outcome, OutcomeUnknown), len(seen)) == (
        (False, 3) if trouble == "not applied" else (True, 2)
    )


async def test_a_lock_is_renewed_past_its_ttl_and_then_passes_on(cluster, client, key):
    async with AsyncClient(cluster[1].url) as other:
        with client.lock(key, ttl=3) as first:
            with pytest.raises(ConditionFailed):
                async with other.lock(key, wait=3.5):
                    pass
            assert not first.lost
        async with other.lock(key, ttl=3, wait=0) as second:
            assert first.lost and second.token > first.token
            await other.delete(f"locks/{key}")
            await asyncio.to_thread(wait_until, lambda: second.lost)


@pytest.mark.slow
def test_the_command_line_exits_with_6_when_a_condition_fails(cluster, key):
    def run(*arguments):
        done = kvstore(*arguments, env={"KVSTORE_URL": cluster[0].url})
        return done.returncode, done.stdout.decode().strip()

    etag = json.loads(run("put", key, "1", "--if-absent", "--json")[1])["etag"]
    assert run("put", key, "2", "--if-absent")[0] == run("increment", key, "--max", 1)[0] == 6
    assert run("touch", key, "--ttl", "1h", "--if-match", etag) == (0, "")
    assert run("increment", key, "--by", -3) == (0, "-2")
    assert run("delete", key, "--if-match", etag)[0] == 6
    assert run("touch", f"{key}/absent", "--ttl", "none")[0] == 3

    status, token = run("lock", key, "--", "sh", "-c", "echo $KVSTORE_LOCK_TOKEN; exit 9")
    assert status == 9 and int(token) > 0
    assert run("lock", key, "--", *KVSTORE, "lock", key, "--wait", "0", "--", "true")[0] == 6
    loses_it = f"{sys.executable} -m kvstore delete locks/{key}; sleep 100"
    assert run("lock", key, "--ttl", "3s", "--", "sh", "-c", loses_it)[0] == 6
