"""An answer, whichever of the two ways it is sent."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus

import msgspec

from kvstore.fronts.statuses import status_of
from kvstore.model.problems import Problem, Unauthorized

JSON = "application/json"
MSGPACK = "application/msgpack"
NO_STORE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
SMALL_ANSWER_BYTES = 32 << 10  # The socket takes this much at once, however slow the client is.


Send = Callable[[bytes], Awaitable[None]]


class Answer(msgspec.Struct, gc=False):
    """Headers may go out unchecked. Those from a client were held to printable ASCII when stored."""

    status: int
    headers: dict[str, str]
    body: bytes = b""
    stream: Callable[[Send], Awaitable[None]] | None = None  # Sends the body, for as long as that takes.


def answer(content: object, *, as_msgpack: bool = False) -> Answer:
    body = msgspec.msgpack.encode(content) if as_msgpack else msgspec.json.encode(content) + b"\n"
    return Answer(200, {"Content-Type": MSGPACK if as_msgpack else JSON, **NO_STORE}, body)


def problem_fields(problem: Problem) -> dict[str, object]:
    return {"status": status_of(problem), "code": problem.code, "detail": problem.detail, **problem.facts}


def problem_answer(problem: Problem, headers: dict[str, str] | None = None) -> Answer:
    status = status_of(problem)
    fields = {"type": "about:blank", "title": HTTPStatus(status).phrase, **problem_fields(problem)}
    headers = {"Content-Type": "application/problem+json", **NO_STORE, **(headers or {})}
    if status == HTTPStatus.SERVICE_UNAVAILABLE:
        headers["Retry-After"] = "1"
    elif isinstance(problem, Unauthorized):
        headers["WWW-Authenticate"] = "Bearer"
    return Answer(status, headers, msgspec.json.encode(fields) + b"\n")
