"""Seeded random and oversized input gives no 500, no crash and no unbounded memory.

Leaving a `Cluster` also checks that no node logged a traceback.
"""

import asyncio
import json
import socket
import sys
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections import Counter
from contextlib import suppress
from copy import deepcopy
from importlib import import_module
from random import Random
from urllib.parse import quote

import msgpack
import pytest
from aiohttp import web
from msgspec import inspect

from cluster.rpc import links
from cluster.rpc.methods import Method
from cluster.rpc.peers import ANYONE
from tests.support.api import problem, put_op, raw
from tests.support.processes import Cluster, connect, peak_memory_bytes, request_head

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")

GROWTH_BYTES_MAX = 300 << 20
NUMBERS = [0, 1, 2, -1, 255, 1 << 20, 1 << 31, 1 << 62, (1 << 63) - 1, (1 << 64) - 1, -(1 << 63)]
TEXTS = ["", "k", "..", "none", "all", "strict", "required", "n1", "é\u2028😀", "\x00\r\n", "%", "%FF", "٣"]
TEXTS += ["9" * 5000, "-1", "1e9", "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59"]
ODDITIES = [*NUMBERS, *TEXTS, None, True, 0.5, 1e308, [], {}, [[]], {"": {}}]

SIBLING = {"value": "eA==", "content_type": "a/b", "written_at": "2030-01-01T00:00:00Z", "expires_at": None}
INCREMENT = {"op": "increment", "key": "n", "by": 2, "min": 0, "max": 9, "ttl": 5, "if_match": "*"}
BODIES = {
    "/v1/batch": {
        "ops": [put_op("k", ttl=9, w=1, context="none"), {"op": "get", "key": "k", "r": "all"}, INCREMENT]
    },
    "/v1/import": {"records": [{"key": "k", "siblings": [SIBLING]}], "overwrite": True},
    "/v1/admin/plan": {"add": [{"name": "x", "zone": "a", "weight": 1}], "remove": ["n1"]},
    "/v1/admin/leave": {"name": "n1", "force": False},
    "/v1/admin/remove": {"names": ["n1"], "dry_run": True},
    "/v1/admin/reweight": {"name": "n1", "weight": 1, "dry_run": True},
    "/v1/admin/throttle": {"rate": 1 << 20},
    "/v1/admin/abort": {},
    "/v1/admin/repair": {"scrub": False},
}
PATHS = [*BODIES, "/v1/keys", "/v1/export", "/v1/status", "/v1/ring", "/metrics", "/openapi.json"]
PATHS += ["/healthz", "/readyz", links.PATH, "*", "http://localhost/v1/status"]
OPEN_ENDED = ["/v1/kv/"] * 6 + [
    "/v1/increment/",
    "/v1/touch/",
    "/v1/local/",
    "/v1/locate/",
    "/v1/admin/",
    "/ui/",
    "/",
]
PARAMETERS = ["r", "w", "quorum", "context", "ttl", "prefix", "limit", "cursor", "by", "min"]
HEADERS = ["KV-Context", "Content-Type", "Content-Encoding", "Authorization", "Origin", "Expect", "Range"]
HEADERS += [
    "If-Match",
    "If-None-Match",
    "Upgrade",
    "Connection",
    "Transfer-Encoding",
    links.CHALLENGE,
    links.PROOF,
]


@pytest.fixture
def node(tmp_path):
    """Whatever a test sends it, it must go on serving, with its data."""
    with Cluster(tmp_path, 1) as cluster:
        node = cluster[0]
        node.http.put("/v1/kv/bystander", content=b"intact").raise_for_status()
        before = peak_memory_bytes(node)
        yield node
        assert peak_memory_bytes(node) - before < GROWTH_BYTES_MAX
        assert node.http.get("/v1/kv/bystander").content == b"intact"
        assert node.http.put("/v1/kv/afterwards").status_code == 204


def damaged(rng, data):
    at = rng.randrange(len(data))
    return rng.choice([data[:at], data[:at] + rng.randbytes(rng.randint(1, 4)) + data[at + 1 :]])


def mutated(rng, value):
    """A copy with one part, at any depth, swapped for something odd."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return rng.choice(ODDITIES)
    value = deepcopy(value)
    part = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[part] = mutated(rng, value[part])
    return value


def random_request(rng):
    def text():
        data = rng.choice([rng.choice(TEXTS).encode(), rng.randbytes(rng.randrange(6)), b"1"])
        return quote(data) if rng.random() < 0.8 else data.decode("latin-1")

    target = rng.choice(PATHS) if rng.random() < 0.5 else rng.choice(OPEN_ENDED) + text()
    query = "&".join(f"{name}={text()}" for name in rng.sample(PARAMETERS, rng.choice([0, 1, 1, 2])))
    headers = [f"{name}: {text()}" for name in rng.sample(HEADERS, rng.choice([0, 1, 1, 2]))]
    method = rng.choice(["GET", "GET", "PUT", "PUT", "POST", "DELETE", "OPTIONS", "PATCH"])
    return method, f"{target}?{query}", *headers


def test_random_requests(node):
    rng = Random(1)
    statuses = Counter(raw(node, *random_request(rng), body=rng.randbytes(3))[0] for _ in range(3000))
    assert {200, 204, 400, 403, 404, 405} <= set(statuses) and max(statuses) < 500, statuses


def test_bodies_with_one_thing_wrong(node):
    rng, statuses = Random(2), Counter()
    for path in rng.choices(list(BODIES), [8, 8, 2, 1, 1, 1, 1, 1, 1], k=1500):
        content_type, encode = rng.choice(
            [("json", lambda value: json.dumps(value).encode()), ("msgpack", msgpack.packb)]
        )
        body = (
            encode(mutated(rng, BODIES[path])) if rng.random() < 0.8 else damaged(rng, encode(BODIES[path]))
        )
        statuses[raw(node, "POST", path, f"Content-Type: application/{content_type}", body=body)[0]] += 1
    assert {200, 400, 409} <= set(statuses) and max(statuses) < 500, statuses


def test_damaged_contexts_are_all_refused(node):
    rng, url = Random(3), "/v1/kv/bystander"
    context = urlsafe_b64decode(node.http.get(url).headers["KV-Context"] + "==")
    for forged in {damaged(rng, context) for _ in range(300)} - {context} | {rng.randbytes(6000)}:
        headers = {"KV-Context": urlsafe_b64encode(forged).rstrip(b"=")}
        assert problem(node.http.delete(url, headers=headers)) == (400, "bad_context")


def test_oversized_and_deeply_nested_input(node):
    for path in BODIES:
        for content_type, nested in [("json", b'{"a":' + b"[" * 60_000), ("msgpack", b"\x91" * 60_000)]:
            assert raw(node, "POST", path, f"Content-Type: application/{content_type}", body=nested)[0] == 400
        with connect(node) as connection:
            connection.sendall(request_head("POST", path, f"Content-Length: {1 << 40}"))
            assert connection.recv(100).split()[1] == b"413"
    for path in ["/v1/batch", "/v1/admin/plan"]:
        endless = (bytes(1 << 20) for _ in range(40))
        assert problem(node.http.post(path, content=endless)) == (413, "too_large")
    claims_billions = b"\x81\xa3ops\xdd\x7f\xff\xff\xff"
    assert raw(node, "POST", "/v1/batch", "Content-Type: application/msgpack", body=claims_billions)[0] == 400
    for headers in [["A: " + "a" * 9000], ["A: a"] * 200]:
        assert raw(node, "GET", "/healthz", *headers)[0] == 400


def test_damaged_framing(node):
    rng = Random(4)
    whole = request_head("PUT", "/v1/kv/k", "Transfer-Encoding: chunked") + b"2\r\nab\r\n0\r\n\r\n"
    for _ in range(500):
        data = damaged(rng, whole * 2)
        cut = rng.randrange(len(data) + 1)
        with connect(node) as connection, suppress(ConnectionError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(data[:cut])
            connection.sendall(data[cut:])
    assert 'status="500"' not in node.http.get("/metrics").text


def peer_methods():
    import_module("kvstore.process.node")
    modules = [module for name, module in sys.modules.items() if name.startswith(("cluster.", "kvstore."))]
    found = {each.name: each for module in modules for each in vars(module).values() if type(each) is Method}
    return [found[name] for name in sorted(found)]


def of_type(rng, shape, address):
    """A value that has the right type and little sense. Any text is `address`, since nodes dial some."""
    match shape:
        case inspect.IntType():
            return rng.choice(NUMBERS)
        case inspect.BoolType():
            return rng.random() < 0.5
        case inspect.BytesType():
            return rng.choice([b"", b"\x01\x00"]) + rng.randbytes(rng.choice([0, 1, 9, 40]))
        case inspect.StrType():
            return address
        case inspect.LiteralType(values=values):
            return rng.choice(values)
        case inspect.EnumType(cls=kind):
            return rng.choice(list(kind))
        case inspect.NoneType():
            return None
        case inspect.UnionType(types=choices):
            return of_type(rng, rng.choice(choices), address)
        case inspect.TupleType(item_types=parts):
            return [of_type(rng, part, address) for part in parts]
        case inspect.NamedTupleType(fields=fields) | inspect.StructType(fields=fields):
            return [of_type(rng, field.type, address) for field in fields]
        case inspect.DictType(key_type=key, value_type=value):
            return {of_type(rng, key, address): of_type(rng, value, address) for _ in range(rng.randrange(3))}
        case inspect.ListType(item_type=part) | inspect.VarTupleType(item_type=part):
            return [of_type(rng, part, address) for _ in range(rng.randrange(3))]
    raise NotImplementedError(shape)


async def send_frames(node, frames):
    """Each on a link of its own, since a bad frame ends its link."""
    handshake = (
        f"GET {links.PATH} HTTP/1.1\r\nHost: node\r\nUpgrade: websocket\r\nConnection: upgrade\r\n"
        f"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {'A' * 22}==\r\n"
        f"Sec-WebSocket-Protocol: {links.PROTOCOL}\r\n\r\n"
    )
    for frame in frames:
        reader, writer = await asyncio.open_connection(*node.address.rsplit(":", 1))
        writer.write(handshake.encode())
        await reader.readuntil(b"\r\n\r\n\x81\0")  # The head of the answer, and an empty proof.
        writer.write(len(frame).to_bytes(4) + frame)
        writer.close()
        with suppress(ConnectionError):
            await writer.wait_closed()


@pytest.mark.slow
async def test_random_and_oversized_peer_frames(node):
    rng = Random(5)
    frames = [rng.randbytes(rng.randrange(40)) for _ in range(100)]
    frames += [msgpack.packb([rng.choice(ODDITIES), rng.choice(ODDITIES)]) for _ in range(100)]
    await send_frames(node, [*frames, b"\x91" * 100_000, b"\xdd\x7f\xff\xff\xff", bytes(257 << 20)])
    assert node.http.get("/readyz").is_success


async def test_senseless_calls_from_a_peer(node):
    rng, status, replies = Random(6), node.status(), []
    peer = links.WebSocketNetwork(cluster_secrets=(), tls=None, frame_bytes_max=1 << 30)
    peer.attach(
        lambda frame: replies.extend(msgpack.unpackb(frame, strict_map_key=False)[1:]), lambda *_: None
    )
    runner = web.ServerRunner(web.Server(peer.accept), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    address = "{}:{}".format(*runner.addresses[0])
    header, calls = [status["cluster_id"], 5, 1, address, ANYONE, ""], []
    for call_id, method in enumerate(peer_methods() * 30):
        arguments = of_type(rng, inspect.type_info(method.request), address)
        if rng.random() < 0.2:
            arguments = rng.choice([None, 1, [], [None], [*arguments, 1]])
        calls.append([call_id, method.name, status["epoch"], arguments])
    try:
        await send_frames(node, [msgpack.packb([header, call]) for call in calls])
        for _ in range(300):
            answered = {reply[0] for reply in replies if len(reply) == 3}
            if len(answered) == len(calls):
                break
            await asyncio.sleep(0.1)
        assert not {name for call_id, name, *_ in calls if call_id not in answered}
    finally:
        peer.hang_up()
        await runner.cleanup()
        await peer.close()
