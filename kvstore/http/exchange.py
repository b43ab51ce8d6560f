"""One request being served: its body, its answer, and its part of the node's memory."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass
from http import HTTPStatus
from typing import TypeVar

import msgspec
from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from kvstore.http.params import query_of
from kvstore.model.grants import Grant
from kvstore.model.problems import BadRequest, Overloaded, Problem, SlowRequest, TooLarge, Unauthorized

REQUESTS_MAX = 2048
HELD_BYTES_MAX = 128 << 20
CLIENT_PATIENCE_S = 30.0

JSON = "application/json"
MSGPACK = "application/msgpack"
NO_STORE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}

T = TypeVar("T")


@dataclass(slots=True)
class Load:
    """What all clients hold together."""

    connections: int = 0
    requests: int = 0
    held_bytes: int = 0


class Exchange:
    __slots__ = ("_load", "grant", "held_bytes", "raw_query", "request", "tail")

    def __init__(self, request: web.BaseRequest, tail: str, raw_query: str, grant: Grant, load: Load) -> None:
        self.request = request
        self.tail = tail  # The raw path after the route's own part.
        self.raw_query = raw_query
        self.grant = grant
        self.held_bytes = 0
        self._load = load

    def query(self, allowed: Collection[str] = ()) -> dict[str, str]:
        return query_of(self.raw_query, allowed) if self.raw_query else {}

    def hold(self, size: int) -> None:
        """Count bytes against the node's limit until this request ends. One alone is always let through."""
        load = self._load
        if load.held_bytes + size > HELD_BYTES_MAX and load.held_bytes > self.held_bytes:
            raise Overloaded("the node holds too much data for other requests; try again shortly")
        load.held_bytes += size
        self.held_bytes += size

    async def body(self, limit: int, what: str) -> bytes:
        content = self.request.content
        try:
            if content.is_eof():  # A small body arrives with its headers, and needs no timer.
                body = content.read_nowait()
            else:
                async with asyncio.timeout(CLIENT_PATIENCE_S):
                    body = await self._read_body(limit, what)
        except TimeoutError:
            raise SlowRequest(f"the body did not arrive within {CLIENT_PATIENCE_S:.0f} s") from None
        except (OSError, HttpProcessingError, web.RequestPayloadError) as error:
            raise BadRequest("the body was cut off or badly framed") from error
        _check_size(len(body), limit, what)
        if not self.held_bytes:
            self.hold(len(body))
        return body

    @property
    def speaks_msgpack(self) -> bool:
        return "msgpack" in self.request.headers.get("Content-Type", "").lower()

    async def parsed_body(self, shape: type[T], limit: int, what: str) -> T:
        body = await self.body(limit, what)
        try:
            if self.speaks_msgpack:
                return msgspec.msgpack.decode(body, type=shape)
            return msgspec.json.decode(body or b"{}", type=shape)
        except (msgspec.DecodeError, ValueError, OverflowError, RecursionError) as error:
            raise BadRequest(f"{what} is not valid: {str(error)[:300]}") from error

    async def _read_body(self, limit: int, what: str) -> bytes:
        request = self.request
        _check_size(request.content_length or 0, limit, what)
        if request.version == HttpVersion11 and request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        chunks = []
        async for chunk in request.content.iter_any():
            _check_size(self.held_bytes + len(chunk), limit, what)
            self.hold(len(chunk))
            chunks.append(chunk)
        return b"".join(chunks)


def _check_size(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise TooLarge(f"{what} is over the limit of {limit} bytes; send it in smaller parts")


def answer(content: object, *, as_msgpack: bool = False) -> web.Response:
    body = msgspec.msgpack.encode(content) if as_msgpack else msgspec.json.encode(content) + b"\n"
    return web.Response(body=body, content_type=MSGPACK if as_msgpack else JSON, headers=NO_STORE)


def problem_fields(problem: Problem) -> dict[str, object]:
    return {"status": problem.status, "code": problem.code, "detail": problem.detail, **problem.facts}


def problem_answer(problem: Problem, headers: dict[str, str] | None = None) -> web.Response:
    fields = {"type": "about:blank", "title": HTTPStatus(problem.status).phrase, **problem_fields(problem)}
    response = web.Response(
        status=problem.status,
        body=msgspec.json.encode(fields) + b"\n",
        content_type="application/problem+json",
        headers=NO_STORE | (headers or {}),
    )
    if problem.status == HTTPStatus.SERVICE_UNAVAILABLE:
        response.headers["Retry-After"] = "1"
    elif isinstance(problem, Unauthorized):
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
