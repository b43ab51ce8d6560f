"""A client may close its sending side after its last request, as `nc -N` does, and still gets its answers."""

import re
import socket

import pytest

from tests.support.processes import connect, request_head

PATH = "/v1/kv/half-closed"
PUT = request_head("PUT", PATH, "Content-Length: 1") + b"v"
CASES = {
    "small": (PUT, [204]),
    "large": (request_head("PUT", PATH, "Content-Length: 900000") + bytes(900_000), [204]),
    "chunked": (request_head("PUT", PATH, "Transfer-Encoding: chunked") + b"1\r\nv\r\n0\r\n\r\n", [204]),
    "last": (request_head("GET", "/v1/status", "Connection: close"), [200]),
    "pipelined": (PUT + request_head("GET", "/v1/keys") + request_head("GET", PATH), [204, 200, 200]),
    "cut body": (request_head("PUT", PATH, "Content-Length: 9") + b"v", [400]),
    "cut head": (PUT + b"GET /v1", [204]),
    "long poll": (request_head("GET", f"{PATH}/absent?wait=300"), [400]),
}


@pytest.mark.parametrize(("sent", "statuses"), CASES.values(), ids=CASES)
def test_every_request_is_answered_and_the_connection_then_ends(cluster, sent, statuses):
    with connect(cluster[0]) as connection, connection.makefile("rb") as answers:
        connection.sendall(sent)
        connection.shutdown(socket.SHUT_WR)
        assert list(map(int, re.findall(rb"HTTP/1\.1 (\d+) ", answers.read()))) == statuses
