"""The HTTP server's connections: how many there may be, and how long one may stall."""

import asyncio
import logging
import resource
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus
from typing import cast

from aiohttp import web

from kvstore.http.exchange import CLIENT_PATIENCE_S, Load, problem_answer
from kvstore.http.sending import limit_buffers
from kvstore.model.problems import BadRequest

log = logging.getLogger(__name__)

CONNECTIONS_MAX = 8192
KEEPALIVE_S = 75.0  # Above the minute that balancers keep an idle connection.
LINE_BYTES_MAX = 8190


class HttpServer(web.Server):
    def __init__(
        self, handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]], load: Load
    ) -> None:
        super().__init__(handle)
        self.load = load
        # The other half is for the database, which must not fail because clients took every descriptor.
        self.connections_max = _raise_file_limit(2 * CONNECTIONS_MAX) // 2

    def __call__(self) -> web.RequestHandler:
        return _Connection(self)


class _Connection(web.RequestHandler):
    __slots__ = ("_abort", "_server", "_stall_timer")

    def __init__(self, server: HttpServer) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]  # The documented way to turn it off.
            logger=log,
            auto_decompress=False,
            keepalive_timeout=KEEPALIVE_S,
            max_line_size=LINE_BYTES_MAX,
            max_field_size=LINE_BYTES_MAX,
        )
        self._server = server
        self._stall_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        transport = cast(asyncio.Transport, transport)
        limit_buffers(transport)
        self._abort = transport.abort
        self._server.load.connections += 1
        if self._server.load.connections > self._server.connections_max:
            self._abort()

    def connection_lost(self, exc: BaseException | None) -> None:
        self._server.load.connections -= 1
        self._end_stall()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stall_timer = asyncio.get_running_loop().call_later(CLIENT_PATIENCE_S, self._abort)

    def resume_writing(self) -> None:
        self._end_stall()
        super().resume_writing()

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
        response = problem_answer(
            BadRequest(
                f"the request is not valid HTTP, has too many headers, or has a line over {LINE_BYTES_MAX} "
                "bytes; percent-encode the key, and use https only if the node has a certificate"
            )
        )
        response.force_close()
        return response

    def _end_stall(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()


def _raise_file_limit(wanted: int) -> int:
    """How many of the wanted descriptors the process may now have."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS refuses less than it calls its hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if hard > 0 else max(soft, wanted), hard))
    return min(wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
