"""One request that a route's handler serves: its body, and its part of the node's memory."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from time import monotonic
from typing import Protocol, TypeVar, cast

import msgspec
from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from kvstore.fronts.http.headers import Headers
from kvstore.fronts.http.params import query_of
from kvstore.fronts.statuses import SlowRequest
from kvstore.model.grants import Grant
from kvstore.model.outlines import Outline
from kvstore.model.problems import BadRequest, TooLarge
from kvstore.service import Service
from kvstore.service.load import Share

CLIENT_PATIENCE_S = 30.0
FIRST_INSPECTION_BYTES = 256 << 10

T = TypeVar("T")
Inspect = Callable[[bytes], None]


class HangUps(Protocol):
    """The part of a connection that ends a waiting request when its client leaves."""

    cancel_on_hang_up: "asyncio.Task[object] | None"
    is_half_closed: bool


class WholeRequest(msgspec.Struct, gc=False):
    """A small request that the fast path has read to its end. The first fields are named as aiohttp's are."""

    method: str
    raw_path: str
    raw_headers: Sequence[tuple[bytes, bytes]]
    remote: str | None
    transport: asyncio.Transport
    parsed_headers: Headers
    body: bytes


Incoming = web.BaseRequest | WholeRequest


@dataclass(slots=True)
class Exchange:
    """What a route's handler is given."""

    request: Incoming
    tail: str  # The raw path after the route's own part.
    raw_query: str
    headers: Headers
    grant: Grant
    service: Service
    share: Share
    body_s: float = 0  # How long the client took to send it.
    is_waiting: bool = False
    counted_as: tuple[str, str] | None = None  # A route and a method for the metrics, in place of its own.
    updates: AsyncGenerator[object, None] | None = None  # Those of a watch, to be closed with the request.

    @property
    def _hang_ups(self) -> HangUps:
        assert isinstance(self.request, web.BaseRequest), "the fast path serves no request that waits"
        return cast(HangUps, self.request.protocol)

    def wait_for_changes(self) -> None:
        """From here on, the request ends when its client hangs up, and its time is no latency."""
        self.is_waiting = True
        connection = self._hang_ups
        connection.cancel_on_hang_up = asyncio.current_task()
        if self.request.transport is None or connection.is_half_closed:
            raise asyncio.CancelledError

    def query(self, allowed: Collection[str] = ()) -> dict[str, str]:
        return query_of(self.raw_query, allowed) if self.raw_query else {}

    async def end(self) -> None:
        self.share.release(has_hung_up=self.request.transport is None or self.request.transport.is_closing())
        if self.is_waiting:
            self._hang_ups.cancel_on_hang_up = None
        if self.updates:
            await self.updates.aclose()

    async def body(self, limit: int, what: str, inspect: Inspect | None = None) -> bytes:
        """Whatever refuses a body by its stated length does so before any of it is read.

        `inspect` sees the start of a large body now and then while it arrives, and may refuse it.
        """
        request = self.request
        body = (
            request.body
            if isinstance(request, WholeRequest)
            else await self._receive(request, limit, what, inspect)
        )
        _check_size(len(body), limit, what)
        if not self.share.held_bytes:
            self.share.hold(len(body))
        return body

    @property
    def speaks_msgpack(self) -> bool:
        return "msgpack" in self.headers.content_type.lower()

    async def parsed_body(self, shape: type[T], limit: int, what: str, outline: Outline | None = None) -> T:
        """With `outline`, a list that is too long is refused before it is decoded."""
        count = partial(outline.check, is_msgpack=self.speaks_msgpack) if outline else None
        body = await self.body(limit, what, count)
        if count:
            count(body)
        try:
            if self.speaks_msgpack:
                return msgspec.msgpack.decode(body, type=shape)
            return msgspec.json.decode(body or b"{}", type=shape)
        except (msgspec.DecodeError, ValueError, OverflowError, RecursionError) as error:
            raise BadRequest(f"{what} is not valid: {str(error)[:300]}") from error

    async def _receive(
        self, request: web.BaseRequest, limit: int, what: str, inspect: Inspect | None
    ) -> bytes:
        stated, started = request.content_length or 0, monotonic()
        _check_size(stated, limit, what)
        self.service.check_room_for(stated, self.share.held_bytes)
        try:
            if request.content.is_eof():  # A small body arrives with its headers, and needs no timer.
                return request.content.read_nowait()
            async with asyncio.timeout(CLIENT_PATIENCE_S):
                body = await self._read_body(request, limit, what, inspect)
        except TimeoutError:
            raise SlowRequest(f"the body did not arrive within {CLIENT_PATIENCE_S:.0f} s") from None
        except (OSError, HttpProcessingError, web.RequestPayloadError) as error:
            raise BadRequest("the body was cut off or badly framed") from error
        self.body_s = monotonic() - started
        return body

    async def _read_body(
        self, request: web.BaseRequest, limit: int, what: str, inspect: Inspect | None
    ) -> bytes:
        expects = request.headers.get("Expect", "").lower() == "100-continue"
        if expects and request.version == HttpVersion11 and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        inspect_at = FIRST_INSPECTION_BYTES
        # Closed, since aiohttp keeps the error of a lost connection, and so this frame.
        with BytesIO() as body:
            async for chunk in request.content.iter_any():
                _check_size(self.share.held_bytes + len(chunk), limit, what)
                self.share.hold(len(chunk))
                body.write(chunk)
                if inspect and body.tell() >= inspect_at:
                    inspect(body.getvalue())
                    inspect_at = 2 * body.tell()
            return body.getvalue()


def _check_size(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise TooLarge(f"{what} is over the limit of {limit} bytes; send it in smaller parts")
