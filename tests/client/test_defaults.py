"""What the clients and the commands do when no option is given, or None is."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from kvstore import NO_CONTEXT, AsyncClient, Client
from tests.support.processes import kvstore


@pytest.fixture
async def recorder():
    """The URL of a fake node, and the query of each request that it got."""
    queries = []

    async def handle(request):
        if request.path != "/healthz":  # Where a client learns the cluster's time.
            queries.append(dict(request.query))
        return web.Response(status=204, headers={"KV-Context": "c", "KV-Quorum": "strict"})

    async with RawTestServer(handle) as server:
        yield str(server.make_url("")), queries


@pytest.mark.parametrize(
    ("settings", "options", "query"),
    [
        ({}, {}, {}),
        ({}, {"strict": False}, {"quorum": "sloppy"}),
        ({"strict": False}, {}, {"quorum": "sloppy"}),
        ({"strict": False}, {"strict": True}, {"quorum": "strict"}),
        ({"strict": True, "w": "all"}, {"strict": None, "w": None}, {"quorum": "strict", "w": "all"}),
    ],
)
async def test_a_quorum_is_sent_only_if_one_was_chosen(recorder, settings, options, query):
    url, queries = recorder
    async with AsyncClient(url, route=False, **settings) as client:
        await client.put("k", "v", **options)
    assert queries == [query]


async def test_the_commands_send_the_quorum_that_was_chosen(recorder):
    url, queries = recorder
    for arguments in (["put", "k", "v"], ["get", "k", "--strict"], ["delete", "k", "--sloppy"]):
        await asyncio.to_thread(kvstore, *arguments, "--url", url)
    assert queries == [{}, {"quorum": "strict"}, {"quorum": "sloppy"}]


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda client, key: client.put(key, "new", if_match=None), "if_absent"),
        (lambda client, key: client.delete(key, if_match=None), "if_absent"),
        (lambda client, key: client.touch(key, 9, if_match=None), "if_absent"),
        (lambda client, key: client.put(key, "new", context=None), "NO_CONTEXT"),
        (lambda client, key: client.delete(key, context=None), "NO_CONTEXT"),
        (lambda client, key: client.put_many({key: "new"}, contexts={key: None}), "NO_CONTEXT"),
        (lambda client, key: client.delete_many([key], contexts={key: None}), "NO_CONTEXT"),
    ],
)
def test_none_never_drops_a_guard(client, key, call, advice):
    client.put(key, "old")
    before = client.get(key)
    with pytest.raises(TypeError, match=advice):
        call(client, key)
    assert client.get(key) == before


def test_updates_without_a_merge_are_atomic(client, key):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: client.update(key, lambda old: (old or b"") + b"x"), range(20)))
    assert client.get(key).value == b"x" * 20


@pytest.mark.parametrize("merge", [None, max])
def test_an_update_keeps_the_very_deadline_unless_a_ttl_is_given(client, key, merge):
    def deadline_after_update(**options):
        client.update(key, lambda old: (old or b"") + b"x", merge=merge, **options)
        return client.get(key).expires_at

    assert deadline_after_update() is None
    deadline = deadline_after_update(ttl=100)
    assert deadline and deadline_after_update() == deadline_after_update() == deadline
    assert deadline_after_update(ttl=200) > deadline
    assert deadline_after_update(ttl=None) is None


def test_a_merge_expires_when_its_last_sibling_would_have(client, key):
    for ttl in (200, 100):
        client.put(key, str(ttl), context=NO_CONTEXT, ttl=ttl)
    last = max(sibling.expires_at for sibling in client.read(key).siblings)
    client.update(key, lambda old: old, merge=min)
    assert client.get(key).expires_at == last


@pytest.mark.parametrize(
    "headers",
    [
        {"KV-Expires": "2100-01-01T00:00:00Z"},
        {"KV-Expires": "2100-01-01T00:00:00", "KV-Context": "none"},
        {"KV-Expires": "1970-01-01T00:00:00Z", "KV-Context": "none"},
        {"KV-Expires": "9999-12-31T23:59:59-12:00", "KV-Context": "none"},
    ],
)
def test_a_deadline_that_cannot_be_kept_is_refused(cluster, headers):
    answer = cluster[0].http.put("/v1/kv/client/deadline", content="v", headers=headers)
    assert answer.status_code == 400 and "KV-Expires" in answer.json()["detail"]


async def test_a_long_poll_returns_a_value_that_is_typed_as_an_event_stream(cluster, key):
    with Client(cluster[0].url) as blocking:
        blocking.put(key, "data: 1\n\n", content_type="text/event-stream")
        assert blocking.wait_for_change(key, None).text == "data: 1\n\n"
    async with AsyncClient(cluster[0].url) as awaiting:
        assert (await awaiting.wait_for_change(key, None)).text == "data: 1\n\n"
