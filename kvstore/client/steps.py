"""The client's logic is written once, as generators that yield the I/O they need and are sent its result."""

from collections.abc import Generator, Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec

from kvstore.client.arguments import checked_id
from kvstore.client.errors import Error, Unavailable, error_of

CONNECT_TIMEOUT_S = 2.0
SLICE_BYTES = 256 << 10
EVENTS = "text/event-stream"
REQUEST_ID = "Idempotency-Key"

T = TypeVar("T")


class Request(NamedTuple):
    """An HTTP request for any node, with what decides how it is timed and whether it is repeated."""

    method: str
    target: str  # The path and the query, already encoded.
    headers: Mapping[str, str] = {}
    body: bytes | None = None
    is_slow: bool = False  # Whether a sound node may take longer over it than the client's time-out.
    takes_a_snapshot: bool = False  # If so, each attempt that is given up leaves one behind for a while.
    is_atomic: bool = False  # Whether it must never be sent twice.
    writes: bool = False  # Whether it changes keys, so that a late attempt of it must be kept out.
    timeout_s: float = 0  # In place of the client's.
    waits: bool = False  # Whether the node holds its answer back, or sends it as a stream of events.

    def with_id(self, request_id: str | None) -> "Request":
        """With an id, any write can be repeated."""
        if request_id is None:
            return self
        # The parameter makes the request fail where the header would be dropped or ignored.
        target = f"{self.target}{'&' if '?' in self.target else '?'}idempotency=required"
        headers = {**self.headers, REQUEST_ID: checked_id(request_id)}
        return self._replace(target=target, headers=headers, is_atomic=False)


class Send(NamedTuple):
    """A step that asks the transport to send a request to the node at `url`."""

    url: str
    request: Request
    timeout_s: float


class Pause(NamedTuple):
    """A step that asks the client to sleep."""

    seconds: float


class Reply(NamedTuple):
    """A node's HTTP answer, in the same form from both transports."""

    url: str
    status: int
    headers: Mapping[str, str]  # To be asked in lower case.
    body: bytes
    stream: Any = None  # For events: the transport's open answer, in place of the body.

    def parsed(self, shape: type[T]) -> T:
        is_msgpack = "msgpack" in self.headers.get("content-type", "")
        try:
            return (msgspec.msgpack if is_msgpack else msgspec.json).decode(self.body, type=shape)  # type: ignore[no-any-return]  # Both modules return `shape`.
        except ValueError as error:
            raise self.bad_answer() from error

    def header(self, name: str) -> str:
        if name not in self.headers:
            raise self.bad_answer()
        return self.headers[name]

    def error(self) -> Error | None:
        if 200 <= self.status < 300 or self.status == 304:
            return None
        try:
            return error_of(self.parsed(dict[str, Any]))
        except (Error, KeyError):
            return self.bad_answer()

    def bad_answer(self) -> Error:
        kind = Unavailable if self.status >= 500 else Error  # Such as a proxy whose node is down.
        return kind(f"{self.url} answered {self.status}, but not as a kvstore node does", "bad_answer")


def unreachable(url: str, error: BaseException) -> Unavailable:
    return Unavailable(f"cannot reach {url}: {str(error) or 'timed out'}", "unreachable")


def no_answer(url: str, error: BaseException) -> Unavailable:
    return Unavailable(f"no answer from {url}: {str(error) or type(error).__name__}", "no_answer")


# A `Send` is answered with a `Reply`, or by throwing `Unavailable` into the generator.
Steps = Generator[Send | Pause, Any, T]
