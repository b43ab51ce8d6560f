"""A client's connection. It serves plain, small requests itself, on the fast path, and lends itself to
aiohttp for all others, since aiohttp's machinery would be more than half the cost of a GET.

A read or write of one key needs not even a task. If it is refused before it starts, it goes to aiohttp,
which refuses it again. Other requests go to the same router as aiohttp's. So both ways answer alike.
"""

import asyncio
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import cast

from cluster.tasks import Tasks
from kvstore.fronts.http import exchange, guards, kv
from kvstore.fronts.http.access import grant_of
from kvstore.fronts.http.aiohttp_server import SLICE_BYTES, AiohttpHandler, AiohttpServer
from kvstore.fronts.http.answers import SMALL_ANSWER_BYTES, Answer, head_of, problem_answer
from kvstore.fronts.http.exchange import WholeRequest
from kvstore.fronts.http.headers import Headers
from kvstore.fronts.http.request_head import KEY_LINE, ROUTED_LINE, Head, may_become_a_head, parse_head
from kvstore.fronts.http.router import Router
from kvstore.fronts.listener import Connection
from kvstore.model.grants import Role
from kvstore.model.problems import Overloaded, overloaded
from kvstore.service.requests import Outcome, Request

UNREAD_BYTES_MAX = 128 << 10  # Of pipelined requests, before the node stops reading.
BODY_PATIENCE_S = 1.0  # A small body that takes longer is left to aiohttp, with its time-out.
IDLE_S = 75.0  # Above the minute that balancers keep an idle connection.
TO_THE_END = 1 << 62

_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)  # conda's Python lacks Linux's name for it.
_OVERLOADED = problem_answer(overloaded())
_METHODS = {b"GET": "GET", b"PUT": "PUT", b"DELETE": "DELETE"}


class HttpConnection(Connection):
    """Runs one request at a time, on the fast path or through aiohttp."""

    _transport: asyncio.Transport
    _running: tuple[Request, Headers]

    def __init__(
        self, router: Router, aiohttp: AiohttpServer, tasks: Tasks, on_closed: Callable[[Connection], None]
    ) -> None:
        self._router, self._aiohttp, self._tasks, self._on_closed = router, aiohttp, tasks, on_closed
        self._service, self._load = router.service, router.service.load
        self._loop = asyncio.get_running_loop()
        self._unread = b""
        self._known_lines, self._known_head = b"", Head(None)  # Most requests repeat the last one's headers.
        self._handler: AiohttpHandler | None = None
        self._lent_bytes = 0  # How many more belong to the request that aiohttp has.
        self._request = b""  # The bytes of the one that runs on the fast path.
        self._remote: str | None = None
        self._drained: asyncio.Future[None] | None = None  # For a large answer that waits for the client.
        self._method = ""
        self._is_open = self._reading_paused = False
        self._is_half_closed = False  # The client will send no more, and may still want its answers.
        self._stalled_at = 0.0  # When the client stopped taking answers.
        self.active_at = monotonic()

    @property
    def is_peer_link(self) -> bool:
        return bool(self._handler and self._handler.is_peer_link)

    def abort(self) -> None:
        if self._is_open:
            self._transport.abort()

    def check_patience(self, now: float) -> None:
        if self._stalled_at:
            if now - self._stalled_at > exchange.CLIENT_PATIENCE_S:
                self.abort()
        elif self.is_busy and not (self._handler and self._handler.is_idle and not self._request):
            return
        elif self._is_half_closed and now - self.active_at > BODY_PATIENCE_S:
            self._transport.close()
        elif now - self.active_at > IDLE_S:
            self.abort()
        elif b"\r\n\r\n" in self._unread and now - self.active_at > BODY_PATIENCE_S:
            self._serve(patient=False)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._is_open = cast(asyncio.Transport, transport), True
        self._remote = (transport.get_extra_info("peername") or [None])[0]
        # Or the kernel would take megabytes for a client that does not read, and TLS half of one.
        self._transport.set_write_buffer_limits(SLICE_BYTES // 2)
        with suppress(OSError):  # The client may be gone already.
            # Unlike a small send buffer, this leaves the bytes in flight free to fill a long path.
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, SLICE_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_open, self._unread = False, b""
        self._on_closed(self)
        self._wake_the_sender()
        if handler := self._handler:
            self._handler = None
            handler.connection_lost(exc)

    def eof_received(self) -> bool:
        """Whether to keep the connection for the answers that are due. TLS cannot send any after this."""
        if self._transport.get_extra_info("ssl_object") is not None:
            return False
        self._is_half_closed = True
        if self._handler:
            self._handler.note_half_close()
        self._serve()
        return True

    def pause_writing(self) -> None:
        self._stalled_at = monotonic()
        if self._handler:
            self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._stalled_at = 0.0
        if self._handler:
            self._handler.resume_writing()
        self._wake_the_sender()
        self._serve()

    def data_received(self, data: bytes) -> None:
        if self._lent_bytes:
            data = self._pass_on(data)
        self._unread += data
        self._serve()
        if len(self._unread) > UNREAD_BYTES_MAX and self._is_open:
            self._reading_paused = True
            self._transport.pause_reading()

    def _serve(self, patient: bool = True) -> None:
        patient = patient and not self._is_half_closed
        while (unread := self._unread) and not (self.is_busy or self._stalled_at):
            head_end = unread.find(b"\r\n\r\n") + 4
            if head_end < 4:
                if not may_become_a_head(unread):
                    self._lend(TO_THE_END)
                break
            line = KEY_LINE.match(unread) or ROUTED_LINE.match(unread)
            if line is None:
                body_bytes, headers = parse_head(unread[:head_end]).body_bytes, None
            else:
                if (lines := unread[line.end() : head_end]) != self._known_lines:
                    self._known_lines, self._known_head = lines, parse_head(unread[:head_end])
                body_bytes, headers, _ = self._known_head
            end = TO_THE_END if body_bytes is None else head_end + body_bytes
            if line and headers and not self._load.is_stopping:
                if len(unread) < end and patient:
                    break
                if len(unread) >= end and self._start(line, headers, unread[head_end:end]):
                    self._request, self._unread = unread[:end] if self.is_busy else b"", unread[end:]
                    continue
            self._lend(end)
        if self._reading_paused and len(self._unread) <= UNREAD_BYTES_MAX:
            self._resume_reading()
        if self._is_half_closed and self._is_open and not (self.is_busy or self._stalled_at):
            self._transport.close()

    def _start(self, line: re.Match[bytes], headers: Headers, body: bytes) -> bool:
        """Whether the request has been taken: started, or refused for overload."""
        if line.re is KEY_LINE and (headers.request_id is None or line[1] == b"GET"):
            return self._start_for_a_key(line.groups(b""), headers, body)
        method, target, _ = line[0].decode().split(" ")
        lines = self._known_head.lines
        self.is_busy, self.active_at = True, monotonic()
        self._tasks.spawn(
            self._route(WholeRequest(method, target, lines, self._remote, self._transport, headers, body))
        )
        return True

    async def _route(self, request: WholeRequest) -> None:
        try:
            self._end(await self._router.serve(request, None, self._send_if_large))
        except BaseException:
            self.abort()
            raise

    async def _send_if_large(self, answer: Answer) -> bytes:
        """Returns what is left to send. A large answer goes at the client's pace, and counts until then."""
        if len(answer.body) <= SMALL_ANSWER_BYTES:
            return head_of(answer) + answer.body
        self._write(head_of(answer))
        try:
            async with asyncio.timeout(exchange.CLIENT_PATIENCE_S):
                for start in range(0, len(answer.body), SLICE_BYTES):
                    self._write(answer.body[start : start + SLICE_BYTES])
                    if self._stalled_at and self._is_open:
                        self._drained = self._loop.create_future()
                        await self._drained
        except TimeoutError:
            self.abort()
        return b""

    def _wake_the_sender(self) -> None:
        if self._drained and not self._drained.done():
            self._drained.set_result(None)

    def _start_for_a_key(self, line: tuple[bytes, ...], headers: Headers, body: bytes) -> bool:
        method, tail, query = _METHODS[line[0]], line[1].decode(), line[2].decode()
        self._method, self.active_at = method, monotonic()
        is_get = method == "GET"
        try:
            grant = grant_of(self._router.access, headers, Role.READ if is_get else Role.WRITE)
            if headers.guards:
                guards.check_guards(headers.guards, guards.OF_A_READ if is_get else guards.OF_A_WRITE)
            request = (
                kv.read_request(tail, query)
                if is_get
                else kv.write_request(tail, query, headers, body if method == "PUT" else None)
            )
            self._service.start(grant, request, self._on_outcome)
        except Overloaded:
            self._write(self._counted(_OVERLOADED))
            return True
        except Exception:
            return False  # aiohttp meets it again, and answers and counts it.
        self.is_busy, self._running = True, (request, headers)
        self._load.requests += 1
        return True

    def _on_outcome(self, outcome: Outcome) -> None:
        self._load.requests -= 1
        request, headers = self._running
        del self._running
        answer = self._router.keys.answer(request, headers, outcome)
        if len(answer.body) <= SMALL_ANSWER_BYTES or self._method != "GET":
            self._end(self._counted(answer))
        elif self._is_open:
            self._unread, size, self._request = self._request + self._unread, len(self._request), b""
            self._lend(size, answer)

    def _counted(self, answer: Answer) -> bytes:
        self._router.counts.count(kv.ROUTE, self._method, answer.status, monotonic() - self.active_at)
        return head_of(answer) + answer.body

    def _end(self, unsent: bytes) -> None:
        """A tick's answers are all made before any is written, since a write cools the CPU's caches."""
        self._load.requests += 1  # Or a node that is stopping could close the connection first.
        self._loop.call_soon(self._write_and_go_on, unsent)

    def _write_and_go_on(self, unsent: bytes) -> None:
        self._load.requests -= 1
        self.is_busy, self._request, self.active_at = False, b"", monotonic()
        self._write(unsent)
        if self._unread or self._is_half_closed:
            self._serve()

    def _write(self, data: bytes) -> None:
        if self._is_open and not self._transport.is_closing():
            self._transport.write(data)

    def _lend(self, size: int, answer: Answer | None = None) -> None:
        """Give aiohttp the next `size` bytes. With `answer`, it only sends that, at the client's pace."""
        if self._handler is None:
            self._handler = AiohttpHandler(self._aiohttp, self._take_back)
            self._handler.connection_made(self._transport)
            if self._stalled_at:
                self._handler.pause_writing()
        self._handler.prepared = answer
        self.is_busy, self._lent_bytes, self.active_at = True, size, monotonic()
        self._resume_reading()
        self._unread = self._pass_on(self._unread)
        if self._is_half_closed:
            self._handler.note_half_close()

    def _pass_on(self, data: bytes) -> bytes:
        """Give aiohttp the bytes of its request, and return those after it."""
        size, self._lent_bytes = self._lent_bytes, max(0, self._lent_bytes - len(data))
        if self._handler:
            self._handler.data_received(data[:size])
        return data[size:]

    def _take_back(self, keep_alive: bool) -> None:
        self.active_at = monotonic()
        if keep_alive and not self._lent_bytes and self._is_open:
            self.is_busy = False
            self._serve()

    def _resume_reading(self) -> None:
        if self._reading_paused and self._is_open:
            self._reading_paused = False
            self._transport.resume_reading()
