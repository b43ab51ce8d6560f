"""Large, slow and idle clients shut out nobody. The rates that go with this are in the benchmarks."""

import asyncio
import sys
from collections import Counter
from contextlib import ExitStack, suppress
from io import BytesIO

import aiohttp
import msgpack
import pytest
import trustme

from kvstore.service.load import HELD_BYTES_MAX
from tests.http.test_overload import (
    LARGE,
    answered,
    open_connection,
    reads_of_copies,
    send,
    wait_at_rest,
)
from tests.support.api import read_answer
from tests.support.processes import (
    Cluster,
    connect,
    launcher,
    memory_bytes,
    peak_memory_bytes,
    request_head,
    tls_flags,
    wait_until,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc"),
]


@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_memory_returns_to_rest_after_clients_hang_up_halfway(tmp_path, method):
    with Cluster(tmp_path, 1) as cluster:
        node = cluster[0]
        node.http.put("/v1/kv/k", content=LARGE).raise_for_status()
        at_rest = memory_bytes(node)
        for _ in range(200):
            with connect(node) as connection:
                if method == "GET":
                    connection.sendall(request_head("GET", "/v1/kv/k"))
                    connection.recv(4096)
                else:
                    head = request_head("PUT", "/v1/kv/k", f"Content-Length: {len(LARGE)}")
                    connection.sendall(head + LARGE[: len(LARGE) // 2])
        wait_at_rest(node)
        assert peak_memory_bytes(node) < at_rest + (256 << 20)
        wait_until(lambda: memory_bytes(node) < at_rest + (48 << 20), what="the memory to be given back")


def test_uploads_that_all_arrive_at_once_take_little_more_than_the_room_for_bodies(tmp_path):
    half = request_head("PUT", "/v1/kv/k", f"Content-Length: {len(LARGE)}") + LARGE[: len(LARGE) // 2]
    with Cluster(tmp_path, 1) as (node,):
        node.http.put("/v1/kv/k", content=LARGE).raise_for_status()
        at_rest = memory_bytes(node)
        node.freeze()
        for _ in range(200):
            with connect(node) as connection:
                connection.send(half)
        node.thaw()
        wait_until(lambda: answered(node, "PUT", 400) + answered(node, "PUT", 503) == 200)
        assert peak_memory_bytes(node) < at_rest + HELD_BYTES_MAX + 200 * (768 << 10)


def batch_request(number):
    ops = [{"op": "put", "key": f"{number}/{index}", "value": b"v"} for index in range(1000)]
    return "POST", "/v1/batch", msgpack.packb({"ops": ops})


def upload_request(number):
    return "PUT", f"/v1/kv/{number}", LARGE


@pytest.mark.parametrize(("writers", "make", "goal"), [(240, batch_request, 60), (50, upload_request, 50)])
async def test_a_flood_of_large_writes_is_served_or_refused_and_small_ones_go_on(
    tmp_path, writers, make, goal
):
    outcomes = Counter()

    async def flood(session, node, method, path, body):
        headers = {"Content-Type": "application/msgpack"}
        while True:
            with suppress(aiohttp.ClientError):  # A refusal may cut an upload off.
                async with session.request(
                    method, node.url + path, data=BytesIO(body), headers=headers
                ) as it:
                    text = await it.read()
                outcomes[text if b"quorum_failed" in text else it.status] += 1
                if it.status < 300:
                    continue
            await asyncio.sleep(1)

    with Cluster(tmp_path, flags=["--request-timeout", "5s"]) as cluster:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            floods = [asyncio.create_task(flood(session, cluster[n % 3], *make(n))) for n in range(writers)]
            async with asyncio.timeout(120):
                while outcomes[200] + outcomes[204] < goal:
                    async with session.put(f"{cluster[0].url}/v1/kv/small", data=b"1") as small:
                        assert small.status == 204, await small.text()
                    await asyncio.sleep(0.1)
            for task in floods:
                task.cancel()
            await asyncio.wait(floods)
        assert outcomes[503] and outcomes.keys() <= {200, 204, 503}, outcomes
        assert not [node.name for node in cluster if "is down" in node.log()]
        assert max(map(peak_memory_bytes, cluster)) < 1 << 30


def test_small_requests_go_on_beside_slow_downloads(tmp_path):
    with Cluster(tmp_path, 1) as cluster, ExitStack() as stack:
        node = cluster[0]
        reads = reads_of_copies(node, LARGE)
        for _ in range(40):
            send(stack, node, next(reads))
        wait_until(lambda: answered(node, "GET", 503), what="the room for large answers to fill")
        for headers in ({}, {"Connection": "close"}):  # Both ways of serving.
            assert node.http.put("/v1/kv/small", content=b"1", headers=headers).status_code == 204
            assert node.http.get("/v1/kv/small", headers=headers).content == b"1"


@pytest.mark.parametrize("kind", ["used once", "never used", "silent before the handshake"])
def test_idle_connections_shut_out_no_probe_client_or_peer(tmp_path, kind):
    cramped = launcher("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))")
    authority, scheme = trustme.CA(), "https" if "handshake" in kind else "http"
    flags = tls_flags(tmp_path / "tls", authority, authority) if scheme == "https" else []
    with Cluster(tmp_path, 2, flags, command=cramped, scheme=scheme) as cluster, ExitStack() as stack:
        node, peer = cluster
        peer.kill()
        for _ in range(300):
            connection = stack.enter_context(connect(node))
            if kind == "used once":
                connection.sendall(request_head("GET", "/healthz"))
                assert read_answer(connection)[0] == 200
        peer.start()
        cluster.wait_settled()
        newcomer = open_connection(stack, node)
        for request, status in ((("GET", "/readyz"), 200), (("PUT", "/v1/kv/k?w=all"), 204)):
            newcomer.sendall(request_head(*request))
            assert read_answer(newcomer)[0] == status
