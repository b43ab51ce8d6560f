"""The order of a lock's waiters. No I/O.

Each waiter keeps a ticket: a short-lived key, numbered above the last one that it saw. The tickets only say
whose turn it is to try. Exclusion rests on the lock's own key, so a queue that fails costs only the order.
"""

import re
import secrets
from collections.abc import Callable
from contextlib import suppress

from kvstore.client.errors import Error
from kvstore.client.models import KeyPage
from kvstore.client.operations import path_of, query_of
from kvstore.client.results import accepted
from kvstore.client.steps import Reply, Request, Steps
from kvstore.system.uptime import uptime_s

TICKET_TTL_S = 2  # How long a waiter that has died holds up the others.
RENEW_EVERY_S = 0.5
RETRY_AFTER_S = 5.0  # For how long a queue that has failed is left out.
LISTED_MAX = 16

_TICKET = re.compile(r"[0-9]{12}-[0-9a-f]{16}")


class LockQueue:
    """Keeps one waiter's ticket in the queue for a lock, and finds the tickets ahead of it."""

    def __init__(self, lock_key: str, send: Callable[[Request, str], Steps[Reply]]) -> None:
        self._prefix = f"{lock_key}#waiting/"  # A token that covers the lock's key covers these too.
        self._send = send
        self._ticket: str | None = None
        self._last_number = 0
        self._is_first = False
        self._renew_at = self._retry_at = 0.0

    def ahead(self) -> Steps[list[str]]:
        """The nearest tickets before this waiter's, or the last ones if it has none yet."""
        if self._is_first:  # Later tickets sort behind, so there is nothing more to learn.
            return []
        query = query_of(prefix=self._prefix, end=self._ticket, order="desc", limit=LISTED_MAX)
        reply = yield from self._try(Request("GET", f"/v1/keys{query}"), self._prefix)
        names = [key.removeprefix(self._prefix) for key in reply.parsed(KeyPage).keys] if reply else []
        tickets = list(filter(_TICKET.fullmatch, names))
        if tickets:
            self._last_number = int(tickets[0].partition("-")[0])
        self._is_first = bool(reply and self._ticket and not tickets)
        return tickets

    def stay(self) -> Steps[None]:
        """Takes a ticket, or renews it. One that has expired gets its place back."""
        self._ticket = self._ticket or f"{self._prefix}{self._last_number + 1:012}-{secrets.token_hex(8)}"
        if uptime_s() >= self._renew_at:
            self._renew_at = uptime_s() + RENEW_EVERY_S
            with suppress(Error):  # The lock's name may leave no room in a key.
                target = path_of("/v1/kv/", self._ticket, f"?ttl={TICKET_TTL_S}")
                yield from self._try(Request("PUT", target, body=b""), self._ticket)

    def leave(self) -> Steps[None]:
        if self._ticket:
            with suppress(Error):
                yield from self._try(Request("DELETE", path_of("/v1/kv/", self._ticket)), self._ticket)
            self._ticket = None

    def _try(self, request: Request, key: str) -> Steps[Reply | None]:
        if uptime_s() >= self._retry_at:
            try:
                return accepted((yield from self._send(request, key)))
            except Error:
                self._retry_at = uptime_s() + RETRY_AFTER_S
        return None
