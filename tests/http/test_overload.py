"""Past its capacity a node refuses work, and its memory stays bounded."""

import socket
import ssl
import sys
from contextlib import ExitStack, suppress
from itertools import cycle
from random import Random

import pytest
import trustme

from kvstore.service.load import HELD_BYTES_MAX
from tests.support.api import read_answer
from tests.support.processes import (
    Cluster,
    connect,
    launcher,
    peak_memory_bytes,
    request_head,
    tls_flags,
    unsent_bytes,
    wait_until,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc"),
]

LARGE = Random(1).randbytes(4 << 20)


def open_connection(stack, node):
    connection = stack.enter_context(connect(node))
    if node.scheme == "http":
        return connection
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return stack.enter_context(context.wrap_socket(connection))


def send(stack, node, data, buffer_bytes=4096):
    """From a client that does not read."""
    connection = open_connection(stack, node)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer_bytes)
    connection.sendall(data)
    return connection


def reads_of_copies(node, value, copies=8):
    """GETs of several keys with this value. Those of one key would share a single copy in memory."""
    for number in range(copies):
        node.http.put(f"/v1/kv/k{number}?w=all", content=value).raise_for_status()
    node.http.get("/v1/kv/k0").raise_for_status()  # Pacing starts with the first large answer.
    return cycle(request_head("GET", f"/v1/kv/k{number}") for number in range(copies))


def answered(node, method, status):
    return node.metric(f'kvstore_requests_total{{method="{method}",route="/v1/kv/",status="{status}"}}')


def wait_at_rest(node):
    wait_until(lambda: node.metric("kvstore_requests_running") == 1 and not node.metric("kvstore_held_bytes"))


def cluster_speaking(scheme, root, size=1):
    authority = trustme.CA()
    flags = tls_flags(root / "tls", authority, authority) if scheme == "https" else []
    return Cluster(root, size, flags, scheme=scheme)


@pytest.fixture
def node(tmp_path):
    with Cluster(tmp_path, 1) as cluster:
        yield cluster[0]


def test_requests_whose_bodies_never_come_shut_out_no_other(node):
    with ExitStack() as stack:
        for _ in range(500):
            send(stack, node, request_head("PUT", "/v1/kv/slow", "Content-Length: 1"))
        wait_until(lambda: node.metric("kvstore_requests_running") > 500)
        assert node.http.put("/v1/kv/other").status_code == 204
        assert node.http.get("/readyz").status_code == 200
    wait_at_rest(node)
    assert node.http.get("/v1/kv/slow").status_code == 404


def test_uploads_that_never_end_hold_bounded_memory(node):
    before, almost = peak_memory_bytes(node), request_head("PUT", "/v1/kv/k", f"Content-Length: {len(LARGE)}")
    with ExitStack() as stack:
        for _ in range(120):
            send(stack, node, almost + LARGE[:-1])
        wait_until(lambda: answered(node, "PUT", 503) >= 80, what="most to be refused")
        assert peak_memory_bytes(node) - before < 2 * HELD_BYTES_MAX
    wait_at_rest(node)


@pytest.mark.parametrize(("scheme", "size"), [("http", 1), ("http", 3), ("https", 1)])
def test_clients_that_never_read_hold_bounded_memory(tmp_path, scheme, size):
    with cluster_speaking(scheme, tmp_path, size) as cluster, ExitStack() as stack:
        node = cluster[0]
        reads = reads_of_copies(node, LARGE)
        before = list(map(peak_memory_bytes, cluster.nodes))
        for _ in range(400):
            send(stack, node, next(reads))
        wait_until(lambda: answered(node, "GET", 503) >= 300, what="most to be refused")
        assert 0 < unsent_bytes(node) < HELD_BYTES_MAX // 8
        stack.close()
        wait_at_rest(node)
        growth = [peak_memory_bytes(each) - was for each, was in zip(cluster.nodes, before, strict=True)]
        assert max(growth) < 3 * HELD_BYTES_MAX
        wait_until(lambda: node.http.get("/v1/kv/k0").content == LARGE)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_an_answer_that_no_client_takes_stays_counted(tmp_path, scheme):
    value = LARGE[: 768 << 10]  # Left to themselves, the buffers of the kernel or of TLS take this whole.
    with cluster_speaking(scheme, tmp_path) as cluster, ExitStack() as stack:
        node = cluster[0]
        reads = reads_of_copies(node, value)
        clients = [send(stack, node, next(reads), 64 << 10) for _ in range(5)]
        wait_until(lambda: node.metric("kvstore_held_bytes") == len(clients) * len(value), 10)
        assert all(read_answer(client) == (200, value) for client in clients)
        wait_at_rest(node)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_idle_connections_do_not_keep_their_last_answers(tmp_path, scheme):
    with cluster_speaking(scheme, tmp_path) as cluster, ExitStack() as stack:
        node = cluster[0]
        node.http.put("/v1/kv/k", content=LARGE).raise_for_status()
        before = peak_memory_bytes(node)
        for _ in range(60):
            connection = open_connection(stack, node)
            connection.sendall(request_head("GET", "/v1/kv/k"))
            assert read_answer(connection) == (200, LARGE)
        assert peak_memory_bytes(node) - before < HELD_BYTES_MAX


def test_writes_go_on_in_bounded_memory_behind_a_frozen_peer(tmp_path):
    with Cluster(tmp_path, flags=["--max-hints", "16MiB"]) as cluster:
        node = cluster[0]
        cluster[2].freeze()
        before = peak_memory_bytes(node)

        def is_written():
            response = node.http.put("/v1/kv/k", content=LARGE)
            # A slow disk may hold a write up, but the frozen peer must fail none.
            assert response.is_success or "overloaded" in response.text or "disk is behind" in response.text
            return response.is_success

        for _ in range(150):
            wait_until(is_written)
        assert peak_memory_bytes(node) - before < 110 * len(LARGE)
        assert node.metric("kvstore_hint_bytes") <= 16 << 20


def test_stalled_clients_are_dropped(tmp_path):
    impatient = launcher("from kvstore.fronts.http import exchange; exchange.CLIENT_PATIENCE_S = 0.5")
    with Cluster(tmp_path, 1, command=impatient) as cluster, ExitStack() as stack:
        node = cluster[0]
        wait_until(lambda: node.http.put("/v1/kv/large", content=LARGE).is_success)
        node.http.put("/v1/kv/small", content=LARGE[:8_000]).raise_for_status()
        at_rest = node.metric("kvstore_connections")
        with connect(node) as upload:
            upload.sendall(request_head("PUT", "/v1/kv/k", "Content-Length: 1"))
            assert upload.recv(100).split()[1] == b"408"
        send(stack, node, request_head("GET", "/v1/kv/large") * 5)
        send(stack, node, request_head("GET", "/v1/kv/small") * 1000)
        wait_until(lambda: answered(node, "GET", 200) > 10)
        wait_until(lambda: node.metric("kvstore_connections") == at_rest, 10)


def test_idle_connections_leave_descriptors_for_the_database(tmp_path):
    cramped = launcher("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))")
    with Cluster(tmp_path, 1, command=cramped) as cluster, ExitStack() as stack:
        for _ in range(200):
            with suppress(ConnectionError):
                stack.enter_context(connect(cluster[0]))
        for index in range(12):  # More than a memtable, so new files are needed.
            cluster[0].http.put(f"/v1/kv/{index}", content=LARGE).raise_for_status()
        assert cluster[0].metric("kvstore_disk_healthy") == 1
