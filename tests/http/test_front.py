"""The fast path and aiohttp give the same answers to the same bytes, however those are cut up."""

import asyncio
import re
import socket
import time
from itertools import count
from random import Random

import pytest

from cluster.ports import Environment
from cluster.rpc.links import WebSocketNetwork
from cluster.tasks import Tasks
from kvstore.fronts.access import Access, Token
from kvstore.fronts.counts import RequestCounts
from kvstore.fronts.http.aiohttp_server import AiohttpHandler, AiohttpServer
from kvstore.fronts.http.connection import HttpConnection
from kvstore.fronts.http.router import Router
from kvstore.model.settings import Settings
from kvstore.process.node import Node
from tests.simulation.disk import SimulatedDisk
from tests.simulation.world import Origin
from tests.support.processes import request_head

KEY = "@@@@@@"  # Stands for a key that is new in each replay.
LAST = request_head("GET", "/healthz", "Connection: close")
AT_ONCE = 32  # So many fit every lane. More would wait for room, and a busy machine would refuse them.
TAILS = ["", "", "", "", "/a%2Fb", "%C3%A9", "%FF", "%", "#x", "?", "?r=1", "?w=9", "?ttl=60"]
TAILS += ["?x=1", "?context=required", "?quorum=strict&quorum=strict"]
HEADERS = [
    *("Content-Type: a/b", "content-type:  a/b; c=d ", "Content-Type:", "Content-Type: \xe9"),
    *("Content-Encoding: gzip", "Content-Encoding: br", "KV-Context: none", "KV-Context: bad"),
    *("Content-Range: bytes 0-1/2", "Connection: keep-alive", "Origin: http://elsewhere", "A:\tb"),
    *('If-Match: "x"', "If-None-Match: *", "Content-Length: 0"),
    *("If-Match: *", "If-Match: bad", f"Idempotency-Key: {KEY}", "If-Unmodified-Since: 0", 'If-Range: "x"'),
]
BROKEN_HEADERS = ["No colon", " folded", "A : b", "Connection: close", "Transfer-Encoding: gzip"]
BROKEN_HEADERS += ["Host: twice", "Content-Type: a/b\r\nContent-Type: c/d", "Content-Length: -1", "A: \0"]
VARYING = re.compile(
    rb'(?:(?<=KV-Context: )|(?<="context":")|(?<=KV-Fence: )|(?<="fence":)|(?<=RequestId: ))[\w-]+'
    rb"|[0-9a-f]{16}|\d{4}-\d\d-\d\dT[\d:.]+Z|'\d{6}'"
)


def random_request(rng):
    method = rng.choice(["GET", "GET", "GET", "PUT", "PUT", "PUT", "DELETE", "HEAD", "POST"])
    target = rng.choice(["/v1/kv/"] * 8 + ["/v1/local/", "http://localhost/v1/kv/"]) + KEY + rng.choice(TAILS)
    drawn = rng.sample(HEADERS, rng.choice([0, 0, 1, 2]))
    headers = list({line.lower().startswith("content-type") or line: line for line in drawn}.values())
    headers += [f"Authorization: Bearer {rng.choice('wwwwwwrx')}"]
    body = rng.choice([b"", b"v", b"GET / HTTP/1.1\r\n\r\n"]) if method == "PUT" else b""
    if "Content-Length: 0" in headers:
        body = b""
    elif body:
        is_chunked = rng.random() < 0.1
        headers.append("Transfer-Encoding: chunked" if is_chunked else f"Content-Length: {len(body)}")
        body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body) if is_chunked else body
    return request_head(method, target, *headers) + body


ROUTED = [
    ("POST", f"/v1/increment/{KEY}", b""),
    ("POST", f"/v1/increment/{KEY}?by=x", b""),
    ("POST", f"/v1/touch/{KEY}?ttl=60", b""),
    (
        "POST",
        "/v1/batch",
        b'{"ops": [{"op": "put", "key": "@@@@@@", "text": "1"}, {"op": "get", "key": "@@@@@@"}]}',
    ),
    ("POST", "/v1/batch?r=9", b'{"ops": [{"op": "get", "key": "@@@@@@"}]}'),
    ("POST", "/v1/batch", b'{"ops": [%b]}' % b",".join([b'{"op": "get", "key": "@@@@@@/absent"}'] * 900)),
    (
        "POST",
        "/v1/transaction",
        b'{"ops": [{"op": "put", "key": "@@@@@@", "text": "1", "if_none_match": "*"}]}',
    ),
    ("POST", "/v1/transaction", b"{"),
    ("POST", "/", b'{"TableName": "absent", "Key": {"k": {"S": "k"}}}'),
    ("POST", "/?x", b"{}"),
    ("GET", "/v1/keys?prefix=absent", b""),
    ("GET", "/readyz", b""),
]


def routed_request(rng):
    method, target, body = rng.choice(ROUTED)
    headers = [f"Authorization: Bearer {rng.choice('wwwwrx')}", f"Content-Length: {len(body)}"]
    headers += ["X-Amz-Target: DynamoDB_20120810.GetItem", *rng.sample(["If-Match: *", "A: b", "B: c"], 1)]
    return request_head(method, target, *headers) + body


def comparable(stream):
    """Each answer's status, headers and body, without what differs from one key or moment to the next."""
    stream = VARYING.sub(b"", stream)
    answers = []
    for answer in re.split(rb"HTTP/1\.[01] (?=\d{3} )", stream)[1:]:
        head, _, body = answer.partition(b"\r\n\r\n")
        status, *lines = head.split(b"\r\n")
        answers.append((status, {it for it in lines if not it.startswith((b"Date", b"Server"))}, body))
    return answers


class Ways:
    def __init__(self, router, network):
        self._router, self._aiohttp, self._keys = router, AiohttpServer(router, network), count()
        self.served_fast = 0

    async def plain(self, data):
        return await self._replay(AiohttpHandler(self._aiohttp, lambda _: None), data, [])

    async def fast(self, data, cuts):
        connection = HttpConnection(self._router, self._aiohttp, Tasks(), lambda _: None)
        send = connection._write

        def counting(answer):
            self.served_fast += 1
            send(answer)

        connection._write = counting
        return await self._replay(connection, data, cuts)

    async def _replay(self, protocol, data, cuts):
        data = data.replace(KEY.encode(), b"%06d" % next(self._keys))
        data += b"" if b"Connection: close" in data else LAST
        ours, theirs = socket.socketpair(socket.AF_UNIX)
        transport, _ = await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, theirs)
        reader, writer = await asyncio.open_connection(sock=ours)
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            if not transport.is_closing():
                protocol.data_received(data[start:end])
            await asyncio.sleep(0)
        stream = await asyncio.wait_for(reader.read(), 30)
        writer.close()
        await writer.wait_closed()
        return comparable(stream)


@pytest.fixture
async def ways():
    disk = SimulatedDisk(Random(0))
    disk.loop = asyncio.get_running_loop()
    network = WebSocketNetwork(cluster_secrets=(), tls=None, frame_bytes_max=1 << 20)
    env = Environment(time.time, time.monotonic, Random(0), network, asyncio.to_thread)
    node = Node(Settings(address="n1:1", name="n1", request_timeout_s=30), disk, Origin(), env)
    node.start()
    while node.membership.why_not_ready():  # noqa: ASYNC110 (a node has no event for this)
        await asyncio.sleep(0.01)
    access = Access(on_loopback=True)
    access.set((), [Token("w", role="write"), Token("r", role="read")])
    yield Ways(Router(node.service, access, RequestCounts(0, print), None), network)
    await node.stop()
    await network.close()


def agree(fast, plain):
    """A request that is refused before its body has come ends the connection, and says so."""
    if fast == plain:
        return True
    status, headers, body = fast[-1]
    cut_short = [*fast[:-1], (status, headers - {b"Connection: close"}, body)]
    return status >= b"4" and b"Connection: close" in headers and cut_short == plain[: len(fast)]


@pytest.mark.slow
async def test_pipelined_requests_get_the_same_answers_either_way(ways):
    rng, statuses = Random(1), set()
    sibling = request_head("PUT", f"/v1/kv/{KEY}", "Authorization: Bearer w", "KV-Context: none")
    for _ in range(300):
        data = sibling * rng.randrange(3) + b"".join(random_request(rng) for _ in range(rng.randint(1, 5)))
        expected = await ways.plain(data)
        assert await ways.fast(data, []) == expected, data
        statuses.update(int(status[:3]) for status, *_ in expected)
    assert {200, 204, 400, 401, 403, 404, 405, 409, 412, 428} <= statuses and ways.served_fast > 200


async def test_the_other_common_routes_get_the_same_answers_either_way(ways):
    rng, statuses = Random(3), set()
    for _ in range(40):
        data = b"".join(routed_request(rng) for _ in range(3))
        expected = await ways.plain(data)
        assert await ways.fast(data, [rng.randrange(len(data))]) == expected, data
        statuses.update(int(status[:3]) for status, *_ in expected)
    assert {200, 400, 401, 403, 404} <= statuses and ways.served_fast >= 120


@pytest.mark.slow
async def test_requests_cut_at_every_byte_get_the_same_answers(ways):
    rng = Random(2)
    for _ in range(20):
        data = b"".join(random_request(rng) for _ in range(2))
        expected, every = await ways.plain(data), range(1, len(data) + 1)
        ways_to_cut = [every, *([at] for at in every)]
        for first in range(0, len(ways_to_cut), AT_ONCE):
            part = ways_to_cut[first : first + AT_ONCE]
            for fast in await asyncio.gather(*(ways.fast(data, cuts) for cuts in part)):
                assert agree(fast, expected), data
    assert ways.served_fast > 1000


@pytest.mark.parametrize("line", BROKEN_HEADERS)
async def test_a_request_that_ends_its_connection_does_so_either_way(ways, line):
    data = request_head("PUT", f"/v1/kv/{KEY}", "Authorization: Bearer w", line)
    expected = await ways.plain(data)
    assert len(expected) == 1
    for cut in range(1, len(data)):
        assert await ways.fast(data, [cut]) == expected
