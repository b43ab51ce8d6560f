"""`Client`'s transport: connections of `http.client`, each used by one call at a time."""

import http.client
import os
import select
import ssl
from collections import defaultdict
from collections.abc import Generator
from contextlib import closing, suppress
from functools import lru_cache
from urllib.parse import urlsplit

from kvstore.client.headers import CommonHeaders
from kvstore.client.steps import (
    CONNECT_TIMEOUT_S,
    EVENTS,
    SLICE_BYTES,
    Reply,
    Request,
    no_answer,
    unreachable,
)

IDLE_MAX = 64  # For each node.

_parts_of = lru_cache(maxsize=1024)(urlsplit)


# urllib3 2.8 could replace this pool, but a GET through it took 54% more CPU in the client: 499 µs against
# 324, as medians of seven interleaved rounds on loopback.
class BlockingTransport:
    """Sends one request to one node, over a pooled connection, and never repeats it.

    Threads need no lock, since taking a connection from a list and putting it back are atomic.
    """

    def __init__(self, headers: CommonHeaders, tls: ssl.SSLContext | None) -> None:
        self._headers, self._tls = headers, tls
        self._idle: dict[str, list[http.client.HTTPConnection]] = defaultdict(list)
        self._process = os.getpid()

    def send(self, url: str, request: Request, timeout_s: float) -> Reply:
        connection = self._idle_connection(url) or self._connect(url, timeout_s)
        try:
            if connection.sock.gettimeout() != timeout_s:
                connection.sock.settimeout(timeout_s)
            with suppress(BrokenPipeError, ConnectionResetError):  # A refusal may be waiting to be read.
                self._write(connection, _parts_of(url).path, request)
            answer = connection.getresponse()
            headers = {name.lower(): value for name, value in answer.headers.raw_items()}
            if request.headers.get("Accept") == headers.get("content-type") == EVENTS:
                return Reply(url, answer.status, headers, b"", _chunks(url, connection, answer))
            reply = Reply(url, answer.status, headers, answer.read())
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError | http.client.HTTPException):
                raise no_answer(url, error) from error
            raise
        if answer.will_close or len(self._idle[url]) >= IDLE_MAX:
            connection.close()
        else:
            self._idle[url].append(connection)
        return reply

    def close(self) -> None:
        idle, self._idle = self._idle, defaultdict(list)
        for connections in list(idle.values()):
            for connection in connections:
                connection.close()

    def _write(self, connection: http.client.HTTPConnection, root: str, request: Request) -> None:
        connection.putrequest(request.method, root + request.target, skip_accept_encoding=True)
        own = {name: value.encode() for name, value in request.headers.items()}
        for name, value in {**self._headers(), **own}.items():
            connection.putheader(name, value)
        body = request.body
        if body is not None:
            connection.putheader("Content-Length", len(body))
        connection.endheaders()
        # In slices, so that the time-out is on progress.
        for start in range(0, len(body or b""), SLICE_BYTES):
            connection.send(memoryview(body or b"")[start : start + SLICE_BYTES])

    def _idle_connection(self, url: str) -> http.client.HTTPConnection | None:
        if self._process != os.getpid():  # After a fork, the parent's connections are its own.
            self.close()
            self._process = os.getpid()
        with suppress(IndexError):
            while True:
                connection, watcher = self._idle[url].pop(), select.poll()
                watcher.register(connection.sock, select.POLLIN)
                if not watcher.poll(0):
                    return connection
                connection.close()  # The node has closed it.
        return None

    def _connect(self, url: str, timeout_s: float) -> http.client.HTTPConnection:
        parts, timeout_s = _parts_of(url), min(timeout_s, CONNECT_TIMEOUT_S)
        connection = (
            http.client.HTTPSConnection(parts.netloc, timeout=timeout_s, context=self._tls)
            if parts.scheme == "https"
            else http.client.HTTPConnection(parts.netloc, timeout=timeout_s)
        )
        try:
            connection.connect()
        except OSError as error:
            connection.close()
            raise unreachable(url, error) from error
        return connection


def _chunks(
    url: str, connection: http.client.HTTPConnection, answer: http.client.HTTPResponse
) -> Generator[bytes, None, None]:
    try:
        with closing(connection), answer:
            while chunk := answer.read1(SLICE_BYTES):
                yield chunk
    except (OSError, http.client.HTTPException) as error:
        raise no_answer(url, error) from error
