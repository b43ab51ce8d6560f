"""An answer, whichever of the two ways it is sent."""

from collections.abc import Awaitable, Callable
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from time import time
from typing import Generic, TypeVar, cast

import msgspec

from kvstore.fronts.http.shapes import Facts, Failure, ProblemDetails
from kvstore.fronts.statuses import status_of
from kvstore.model.problems import Problem, Unauthorized

JSON = "application/json"
MSGPACK = "application/msgpack"
PROBLEM_JSON = "application/problem+json"
NO_STORE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
SMALL_ANSWER_BYTES = 32 << 10  # The socket takes this much at once, however slow the client is.

T = TypeVar("T")
Send = Callable[[bytes], Awaitable[None]]


class Answer(msgspec.Struct, gc=False):
    """Headers may go out unchecked. Those from a client were held to printable ASCII when stored."""

    status: int
    headers: dict[str, str]
    body: bytes = b""
    stream: Callable[[Send], Awaitable[None]] | None = None  # Sends the body, for as long as that takes.


class Encoded(Answer, Generic[T], gc=False):
    """An answer whose body is a `T`. The API's description reads that from a handler's return type."""


def answer(content: T, *, as_msgpack: bool = False) -> Encoded[T]:
    body = msgspec.msgpack.encode(content) if as_msgpack else msgspec.json.encode(content) + b"\n"
    return Encoded(200, {"Content-Type": MSGPACK if as_msgpack else JSON, **NO_STORE}, body)


def problem_fields(problem: Problem) -> Failure:
    facts = cast(Facts, problem.facts)
    return {"status": status_of(problem), "code": problem.code, "detail": problem.detail, **facts}


def problem_answer(problem: Problem, headers: dict[str, str] | None = None) -> Answer:
    status = status_of(problem)
    title = HTTPStatus(status).phrase
    fields = cast(ProblemDetails, {"type": "about:blank", "title": title, **problem_fields(problem)})
    headers = {"Content-Type": PROBLEM_JSON, **NO_STORE, **(headers or {})}
    if status == HTTPStatus.SERVICE_UNAVAILABLE:
        headers["Retry-After"] = "1"
    elif isinstance(problem, Unauthorized):
        headers["WWW-Authenticate"] = "Bearer"
    return Answer(status, headers, msgspec.json.encode(fields) + b"\n")


def replayed(first: Answer) -> Answer:
    """Marks an answer as the one that an earlier request with the same Idempotency-Key got."""
    first.headers["KV-Replayed"] = "true"
    return first


def head_of(answer: Answer) -> bytes:
    lines = "\r\n".join(map(": ".join, answer.headers.items()))
    length = "" if answer.status in (204, 304) else f"Content-Length: {len(answer.body)}\r\n"
    return f"{_opening(answer.status, int(time()))}{length}{lines}\r\n\r\n".encode()


@lru_cache(maxsize=16)
def _opening(status: int, second: int) -> str:
    return f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nDate: {formatdate(second, usegmt=True)}\r\n"
