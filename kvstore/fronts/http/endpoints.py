"""The entries of the table of routes, which the router serves and the API's description is made from."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple, Self

from kvstore.fronts.http.answers import JSON, Answer
from kvstore.fronts.http.exchange import Exchange
from kvstore.model.grants import Role

Handler = Callable[[Exchange], Awaitable[Answer]]
Names = tuple[str, ...]
EVENT_STREAM = "text/event-stream"


class Success(NamedTuple):
    """An endpoint's usual answer. A handler that returns `Encoded[T]` supplies the text and the schema."""

    text: str = ""
    media: Names = (JSON,)
    headers: Names = ()
    status: int = 200


class Endpoint(NamedTuple):
    """One method of a route, the least role that it needs, and what it takes and gives."""

    method: str
    route: str  # One that ends in a slash takes all that follows it.
    handler: Handler
    role: Role
    name: str
    summary: str
    query: Names = ()
    guards: frozenset[str] = frozenset()  # The conditional headers that it honours. Any other is refused.
    headers: Names = ()
    body: type | None = None
    success: Success = Success()
    problems: tuple[int, ...] = ()  # The statuses that do not follow from the other fields.

    def takes(
        self, query: Names = (), guards: frozenset[str] = frozenset(), *headers: str, body: type | None = None
    ) -> Self:
        return self._replace(query=query, guards=guards, headers=headers, body=body)

    def gives(self, success: Success, *problems: int) -> Self:
        return self._replace(success=success, problems=problems)

    @property
    def methods(self) -> Names:
        """A stream has no end for a HEAD to wait for."""
        has_head = self.method == "GET" and EVENT_STREAM not in self.success.media
        return ("GET", "HEAD") if has_head else (self.method,)
