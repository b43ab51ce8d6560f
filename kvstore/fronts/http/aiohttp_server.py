"""aiohttp's side of a connection: every request that the fast path does not serve itself."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import cast

from aiohttp import StreamReader, web

from cluster.rpc import links
from kvstore.fronts.http import exchange
from kvstore.fronts.http.answers import SMALL_ANSWER_BYTES, Answer, problem_answer
from kvstore.fronts.http.headers import FORWARDING
from kvstore.fronts.http.router import Router
from kvstore.model.grants import Role
from kvstore.model.problems import BadRequest

log = logging.getLogger(__name__)

LINE_BYTES_MAX = 8190
SLICE_BYTES = 128 << 10
READ_AHEAD_BYTES = 32 << 10  # Of a body. Each connection may hold twice this and one read, uncounted.
NEVER_S = 10 * 365 * 24 * 3600  # The front closes idle connections, since only it sees all their requests.


class AiohttpServer(web.Server):
    """Hands requests to the router, and peers' links to the network."""

    def __init__(self, router: Router, network: links.WebSocketNetwork) -> None:
        super().__init__(self._handle)
        self._router = router
        self._network = network

    async def close(self) -> None:
        self.pre_shutdown()
        await self.shutdown(0.5)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        handler = cast(AiohttpHandler, request.protocol)
        handler.begin(request)
        if request.raw_path == links.PATH and self._may_be_a_peer(request):
            return await self._network.accept(request, handler.note_peer_link)
        try:
            return await self._answer(request, handler)
        except asyncio.CancelledError:
            if not handler.is_half_closed or handler.has_begun_answer:
                raise
        problem = BadRequest("a request that waits ends when its client closes its side of the connection")
        response = _whole(problem_answer(problem))
        response.force_close()
        return response

    def _may_be_a_peer(self, request: web.BaseRequest) -> bool:
        """Not a page in a browser, nor a proxy's client where links need no secret."""
        is_forwarded = any(name in request.headers for name in FORWARDING)
        is_open = self._router.access.anonymous.role is Role.ADMIN
        return "Origin" not in request.headers and not (is_forwarded and is_open)

    async def _answer(self, request: web.BaseRequest, handler: "AiohttpHandler") -> web.StreamResponse:
        return await self._router.serve(
            request, handler.take_prepared(), partial(self._send, request, handler)
        )

    async def _send(
        self, request: web.BaseRequest, handler: "AiohttpHandler", answer: Answer
    ) -> web.StreamResponse:
        handler.has_begun_answer = True
        is_large = len(answer.body) > SMALL_ANSWER_BYTES
        response = (
            web.StreamResponse(status=answer.status, headers=answer.headers)
            if is_large or answer.stream
            else _whole(answer)
        )
        # What is left of a body would have to be read before the next request.
        if self._router.service.load.is_stopping or not request.content.is_eof():
            response.force_close()
        if answer.stream:
            response.force_close()
            with suppress(ConnectionError):
                await response.prepare(request)
                await answer.stream(response.write)
        elif is_large:
            await _send_in_slices(request, response, answer.body)
        return response


class AiohttpHandler(web.RequestHandler):
    """Serves the requests that one connection lends it, and says when each has been answered."""

    def __init__(self, server: AiohttpServer, on_answered: Callable[[bool], None]) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]  # The documented way to turn it off.
            logger=log,
            auto_decompress=False,
            keepalive_timeout=NEVER_S,
            max_line_size=LINE_BYTES_MAX,
            max_field_size=LINE_BYTES_MAX,
            read_bufsize=READ_AHEAD_BYTES,
        )
        self._on_answered = on_answered
        self.prepared: Answer | None = None  # The answer to the next request, if the front already has it.
        self.cancel_on_hang_up: asyncio.Task[object] | None = None
        self.is_idle = True
        self.is_peer_link = self.is_half_closed = self.has_begun_answer = False
        self._arriving: StreamReader | None = None  # The body of the running request.

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        if self.cancel_on_hang_up:
            self.cancel_on_hang_up.cancel()

    def take_prepared(self) -> Answer | None:
        prepared, self.prepared = self.prepared, None
        return prepared

    def begin(self, request: web.BaseRequest) -> None:
        self.is_idle = self.has_begun_answer = False
        self._arriving = request.content
        if self.is_half_closed:
            self.note_half_close()

    def note_half_close(self) -> None:
        """It looks the same as a client that has gone, so a request that could wait for long is ended."""
        self.is_half_closed = True
        if self.is_peer_link and self.transport:
            self.transport.close()
        elif self.cancel_on_hang_up:
            self.cancel_on_hang_up.cancel()
        elif self._arriving and not self._arriving.is_eof():
            self._arriving.set_exception(ConnectionResetError("the client sent no more"))

    def note_peer_link(self) -> None:
        self.is_peer_link = True

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        resp, reset = await super().finish_response(request, resp, start_time)
        self.is_idle, self._arriving = True, None
        if self.is_half_closed and not request.content.is_eof():
            self.force_close()  # Or aiohttp would try to read the rest of the body.
        self._on_answered(bool(resp.keep_alive) and not reset)
        return resp, reset

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if status != HTTPStatus.BAD_REQUEST:
            return super().handle_error(request, status, exc, message)
        # The parser's own message quotes the request, which may hold a token.
        problem = BadRequest(
            f"the request is not valid HTTP, has too many headers, or has a line over {LINE_BYTES_MAX} "
            "bytes; percent-encode the key, and use https only if the node has a certificate"
        )
        response = _whole(problem_answer(problem))
        response.force_close()
        return response


def _whole(answer: Answer) -> web.Response:
    return web.Response(status=answer.status, headers=answer.headers, body=answer.body)


async def _send_in_slices(request: web.BaseRequest, response: web.StreamResponse, body: bytes) -> None:
    """At the client's pace, so that the answer counts as held for as long as it is in memory."""
    response.content_length = len(body)
    try:
        async with asyncio.timeout(exchange.CLIENT_PATIENCE_S):
            await response.prepare(request)
            # Copies, because the unsent end of a view would keep the whole body alive.
            for start in range(0, 0 if request.method == "HEAD" else len(body), SLICE_BYTES):
                await response.write(body[start : start + SLICE_BYTES])
    except OSError:
        if request.transport:
            request.transport.abort()
    finally:
        del body  # aiohttp keeps the error of a lost connection, and so this frame.
