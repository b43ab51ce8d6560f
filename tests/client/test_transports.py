"""The clients as applications use them: forked, cancelled, shared, and beside nodes that fall silent."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvstore import AsyncClient, Client
from kvstore.client.awaiting import CONNECTIONS_MAX
from kvstore.client.blocking import BlockingTransport
from kvstore.client.operations import Operations
from kvstore.client.routing import Router
from kvstore.client.steps import Pause, Reply
from tests.support.processes import Cluster

FORKING = """
import asyncio, os, sys, kvstore

client, async_client = kvstore.Client(sys.argv[1]), kvstore.AsyncClient(sys.argv[1])
client.put_many({f"forked/{n}": str(n) for n in range(4)})

async def read_async(n):
    async with async_client:
        return [(await async_client.get(f"forked/{n}")).text for _ in range(100)]

def reads_its_own(n):
    values = [client.get(f"forked/{n}").text for _ in range(250)] + asyncio.run(read_async(n))
    return set(values) == {str(n)}

assert all(map(reads_its_own, range(4)))
children = [os.fork() or os._exit(not reads_its_own(n)) for n in (1, 2, 3)]
assert reads_its_own(0) and [os.waitpid(child, 0)[1] for child in children] == [0, 0, 0]
"""


def test_each_forked_process_reads_its_own_keys(cluster):
    subprocess.run([sys.executable, "-c", FORKING, cluster[0].url], check=True, timeout=120)


def test_threads_that_share_a_client_read_their_own_keys(cluster):
    keys = [f"threads/{number}" for number in range(16)]
    with Client(cluster[0].url) as client, ThreadPoolExecutor(16) as pool:
        client.put_many({key: key for key in keys})
        assert list(pool.map(lambda key: client.get(key).text, keys * 50)) == keys * 50


@pytest.mark.slow
async def test_calls_work_after_many_were_cancelled(cluster):
    keys = [f"cancelled/{number}" for number in range(300)]
    crowd = 10 * CONNECTIONS_MAX  # More than one node's connections can end in nine ticks.
    async with AsyncClient(cluster[0].url, route=False) as client, asyncio.timeout(60):
        await client.put_many({key: key for key in keys})
        for ticks in range(1, 10):
            calls = [asyncio.create_task(client.get(keys[n % len(keys)])) for n in range(crowd)]
            for _ in range(ticks):
                await asyncio.sleep(0)
            assert sum(call.cancel() for call in calls)
            await asyncio.wait(calls)
        assert [entry.text for entry in await asyncio.gather(*map(client.get, keys))] == keys


@pytest.mark.slow
def test_pages_leave_a_frozen_node_after_a_short_wait(tmp_path, monkeypatch):
    waits, send = [], BlockingTransport.send

    def recording(self, url, request, timeout_s):
        waits.append(timeout_s if url == cluster[0].url else 0)
        return send(self, url, request, timeout_s)

    with Cluster(tmp_path) as cluster:
        cluster[0].http.put("/v1/kv/k", content=b"v").raise_for_status()
        cluster[0].freeze()
        monkeypatch.setattr(BlockingTransport, "send", recording)
        with Client([node.url for node in cluster], route=False) as client:
            assert list(client.keys()) == ["k"]
            assert [record.key for record in client.export_page().records] == ["k"]
    assert 0 < sum(waits) <= 5


@pytest.mark.parametrize("asked_s", [1, 3])
def test_an_overloaded_node_is_asked_again_after_the_time_that_it_names(asked_s):
    problem = json.dumps({"status": 503, "code": "overloaded", "detail": "busy"}).encode()
    pauses = set()
    for _ in range(20):
        steps = Operations(Router(["http://node"], dict, follow_ring=False, timeout_s=5), 60, {}).put(
            "k", "v"
        )
        first = next(steps)
        pause = steps.send(Reply(first.url, 503, {"retry-after": str(asked_s)}, problem))
        pauses.add(pause.seconds)
        assert next(step for step in steps if not isinstance(step, Pause)) == first
    assert len(pauses) > 1 and asked_s <= min(pauses) and max(pauses) <= 1.5 * asked_s
