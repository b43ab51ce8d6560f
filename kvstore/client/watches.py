"""One watch through all its connections: what to ask for, and the events in what comes back. No I/O."""

from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import msgspec

from kvstore.client.errors import Unavailable
from kvstore.client.models import Event
from kvstore.client.operations import query_of
from kvstore.client.results import accepted, sibling_of
from kvstore.client.routing import RetryBudget, Router
from kvstore.client.steps import EVENTS, Reply, Request, Steps

HEARTBEAT_S = 3
SILENCE_S = 7.0  # After this, the node counts as frozen.


class Watch:
    """Parses a watch's stream into events, and keeps the cursor from which it reconnects."""

    def __init__(
        self,
        router: Router,
        retry_for_s: float,
        prefix: str,
        cursor: str | None,
        initial: bool,
        token_grace_s: float = 0,
    ) -> None:
        self._token_grace_s = token_grace_s
        self._router, self._prefix, self._cursor, self._initial = router, prefix, cursor, initial
        # Once a watch has run, it never gives up.
        self._first_budget: RetryBudget | None = RetryBudget(retry_for_s)
        self._budget = RetryBudget(float("inf"))
        self._url = self._closing_reason = ""
        self._line: list[bytes] = []
        self._fields: dict[bytes, bytes] = {}
        # The existing keys that were given out. If those come a second time, some may have gone meanwhile.
        self._listed: set[str] = set()
        self._unconfirmed: set[str] = set()

    def connect(self) -> Steps[Reply]:
        if self._url:
            self._router.avoid(self._url)
            if self._first_budget and self._first_budget.spent:
                raise Unavailable(f"{self._url} cannot serve a watch: {self._closing_reason}", "not_ready")
            yield self._budget.pause()
        initial = "true" if self._initial and not self._cursor else None
        query = query_of(prefix=self._prefix, cursor=self._cursor, initial=initial, heartbeat=HEARTBEAT_S)
        request = Request("GET", f"/v1/watch{query}", {"Accept": EVENTS}, timeout_s=SILENCE_S, waits=True)
        reply = accepted((yield from self._send(request)))
        if reply.stream is None:
            raise reply.bad_answer()
        self._url, self._line, self._fields = reply.url, [], {}
        self._unconfirmed, self._listed = self._unconfirmed | self._listed, set()
        return reply

    def _send(self, request: Request) -> Steps[Reply]:
        """A rotated token reaches the nodes and the client at different moments, which a watch outlasts."""
        reply = yield from self._router.send(request, self._first_budget or self._budget)
        grace = RetryBudget(0 if self._first_budget else self._token_grace_s)
        while reply.status == HTTPStatus.UNAUTHORIZED and not grace.spent:
            self._router.avoid(reply.url)
            yield grace.pause()
            reply = yield from self._router.send(request, self._budget)
        return reply

    def events_in(self, chunk: bytes) -> Iterator[Event]:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line, self._line = b"".join([*self._line, end]), []
            if line:
                name, _, value = line.partition(b":")
                self._fields[name] = value.strip()
            else:
                fields, self._fields = self._fields, {}
                yield from self._events_of(fields)
        self._line.append(rest)

    def _events_of(self, fields: dict[bytes, bytes]) -> Iterator[Event]:
        if b"retry" in fields:
            self._closing_reason = fields.get(b"", b"").decode(errors="replace")
            return
        self._first_budget, self._budget = None, RetryBudget(float("inf"))
        cursor = self._cursor = fields.get(b"id", b"").decode() or self._cursor
        if fields.get(b"event") == b"ready":
            gone, self._unconfirmed, self._listed = self._unconfirmed - self._listed, set(), set()
            yield from (Event("delete", key) for key in sorted(gone))
            yield Event("ready", cursor=cursor)
        elif fields.get(b"event") == b"delete":
            yield Event("delete", _data_of(fields)["key"], cursor=cursor)
        elif fields.get(b"event") == b"put":
            data = _data_of(fields)
            if not cursor:
                self._listed.add(data["key"])
            yield Event(
                "put", data["key"], tuple(map(sibling_of, data.get("siblings", [data]))), data["etag"], cursor
            )


def _data_of(fields: dict[bytes, bytes]) -> dict[str, Any]:
    return msgspec.json.decode(fields[b"data"], type=dict[str, Any])
