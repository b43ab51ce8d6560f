"""A lock is a key with a deadline, created only if it is absent and renewed by touch. No I/O."""

import math
import os
import random
import secrets
import socket
from contextlib import suppress
from datetime import timedelta
from http import HTTPStatus

from kvstore.client.errors import AccessDenied, ConditionFailed, Error, OutcomeUnknown, Unavailable
from kvstore.client.leases import Lease
from kvstore.client.lock_queue import LockQueue
from kvstore.client.operations import path_of
from kvstore.client.results import accepted, reading_in, written_in
from kvstore.client.routing import RetryBudget, Router
from kvstore.client.steps import Pause, Reply, Request, Steps
from kvstore.system.uptime import uptime_s

PREFIX = "locks/"
TTL_S_MIN = 2
MARGIN_S = 0.6  # Nodes may differ by half a second in the time that they agree on.
DRIFT = 0.01
POLL_S_MIN, POLL_S_MAX = 0.01, 0.2
TIMEOUT_S_MIN, TIMEOUT_S_MAX = 1.2, 5.0
RETRY_S_MAX = 3.0  # For one request.
TURN_S = 0.6  # A live waiter whose turn it is takes a free lock within this time.
LATE_GRANT_S = 0.5  # How long to look for the grant of a request that got no answer.
ROTATION_S = 5.0  # How long a waiter bears with the refusal of a token that was accepted before.

_NOT_HELD = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT, HTTPStatus.PRECONDITION_FAILED)


class Lock:
    """One caller's use of a lock. `release` must follow `acquire`, however that ended."""

    def __init__(
        self, router: Router, name: str, ttl: int | timedelta, wait: float | timedelta | None
    ) -> None:
        self._router, self._key = router, PREFIX + name
        path_of("", self._key)  # Refuses a name that cannot be a key.
        self._ttl_s = math.ceil(ttl.total_seconds() if isinstance(ttl, timedelta) else ttl)
        self._wait_s = (
            wait.total_seconds() if isinstance(wait, timedelta) else math.inf if wait is None else wait
        )
        if self._ttl_s < TTL_S_MIN:
            raise ValueError(f"a lock's ttl must be at least {TTL_S_MIN} seconds")
        self._valid_s = self._ttl_s * (1 - DRIFT) - MARGIN_S
        self._timeout_s = min(max(TIMEOUT_S_MIN, self._ttl_s / 8), TIMEOUT_S_MAX)
        self._holder = f"{socket.gethostname()} {os.getpid()} {secrets.token_hex(8)}".encode()
        self._queue = LockQueue(self._key, self._send_once)
        self._first_ttl_s = TTL_S_MIN
        self._etag: str | None = None  # Of the grant, once it is known.
        self._lease: Lease | None = None
        self._unanswered = 0  # Requests for the lock that may yet be granted.
        self._is_wanted = True
        self.is_asking = False  # Whether the answer to a request for the lock is being awaited.

    def acquire(self) -> Steps[Lease]:
        deadline, denial_ends = uptime_s() + self._wait_s, 0.0
        ahead: list[str] = []
        moved_at, is_first_try = uptime_s(), True
        while self._is_wanted:
            failure: Error = self._refusal()
            before, ahead = ahead, (yield from self._queue.ahead())
            try:
                yield from self._give_back()
                if not ahead:
                    may_take = is_first_try or (yield from self._is_free())
                else:
                    may_take = uptime_s() >= deadline and (yield from self._stays_free())
                if may_take and (lease := (yield from self._take())):
                    yield from self._queue.leave()
                    if not lease.lost:
                        return lease
                denial_ends = uptime_s() + ROTATION_S
            except Unavailable as error:
                failure = error
            except AccessDenied as error:
                if uptime_s() >= denial_ends:
                    raise
                failure = error
            if uptime_s() >= deadline or not self._is_wanted:
                raise failure
            yield from self._queue.stay()
            moved_at, is_first_try = moved_at if ahead == before else uptime_s(), False
            # Those near the front of a queue that moves look most often.
            pause_s = min(POLL_S_MAX, max(POLL_S_MIN * (1 + 4 * len(ahead)), (uptime_s() - moved_at) / 4))
            yield Pause(max(0, min(pause_s * random.uniform(0.5, 1), deadline - uptime_s())))
        raise self._refusal()

    def give_up(self) -> None:
        """Ends the lease, or makes a running `acquire` end soon without asking for the lock again."""
        self._is_wanted = False
        if self._lease:
            self._lease._end()

    def renew(self, lease: Lease) -> Steps[None]:
        """Extends the lease. That is safe to repeat, since it moves the deadline of this grant alone."""
        asked_at = uptime_s()
        with suppress(Error):  # An outage or a refused token may pass before the lease runs out.
            if (yield from self._touch()):
                lease._extend(asked_at + self._valid_s)
            else:
                lease._end()

    def release(self) -> Steps[None]:
        """Gives back whatever `acquire` has got. It may be repeated. If it fails, the lock expires."""
        self.give_up()
        with suppress(Error):
            yield from self._give_back()
            budget = RetryBudget(LATE_GRANT_S)
            while self._unanswered:
                yield from self._is_free()
                if budget.spent:
                    break
                yield budget.pause()
        yield from self._queue.leave()

    def _take(self) -> Steps[Lease | None]:
        """The key is created with a short deadline, and only then given the whole `ttl`.

        A request that is granted after its sender has gone can so block the lock only briefly.
        """
        asked_at, first_ttl_s = uptime_s(), min(self._first_ttl_s, self._ttl_s)
        if not self._is_wanted or (fence := (yield from self._create(first_ttl_s))) is None:
            return None
        if first_ttl_s < self._ttl_s:
            asked_at = uptime_s()
            if not (self._is_wanted and (yield from self._touch())):
                self._first_ttl_s *= 2  # The way to the nodes is too slow for so short a deadline.
                return None
        self._lease = Lease(fence, asked_at + self._valid_s, self._key, self._etag or "")
        return self._lease

    def _create(self, ttl_s: int) -> Steps[int | None]:
        """Returns the fence, or None if the lock is held."""
        self._unanswered += 1
        self.is_asking = True
        try:
            reply = yield from self._send("PUT", "/v1/kv/", f"?ttl={ttl_s}", {"If-None-Match": "*"})
        except Unavailable as error:
            self._unanswered -= not isinstance(error, OutcomeUnknown)
            raise
        finally:
            self.is_asking = False
        self._unanswered -= 1
        if reply.status == HTTPStatus.PRECONDITION_FAILED:
            return None
        written = written_in(reply)
        self._etag = written.etag
        return written.fence or 0

    def _touch(self) -> Steps[bool]:
        """Moves the grant's deadline. Returns whether the grant still stood."""
        reply = yield from self._send(
            "POST", "/v1/touch/", f"?ttl={self._ttl_s}", {"If-Match": self._etag or ""}
        )
        if isinstance(error := reply.error(), Error) and error.facts.get("status") in _NOT_HELD:
            return False
        accepted(reply)
        return True

    def _give_back(self) -> Steps[None]:
        """Deletes the last grant, also one that never became a lease."""
        if self._etag:
            yield from self._delete(self._etag)
            self._etag = None

    def _is_free(self) -> Steps[bool]:
        """Whether nobody holds the lock. A grant to this caller whose answer was lost is given back first."""
        reading = reading_in((yield from self._send("GET", "/v1/kv/", "?quorum=linearizable", {})))
        if reading.etag and reading.siblings[0].value == self._holder:
            yield from self._delete(reading.etag)
            return True
        return not reading.siblings

    def _stays_free(self) -> Steps[bool]:
        """Whether the waiters ahead leave the lock alone, as dead ones do until their tickets expire."""
        until = uptime_s() + TURN_S
        while (is_free := (yield from self._is_free())) and uptime_s() < until:
            yield Pause(POLL_S_MIN * 2)
        return is_free

    def _refusal(self) -> ConditionFailed:
        return ConditionFailed(f"another holds {self._key!r}", "precondition_failed")

    def _delete(self, etag: str) -> Steps[Reply]:
        return self._send("DELETE", "/v1/kv/", "", {"If-Match": etag})

    def _send(self, method: str, route: str, query: str, headers: dict[str, str]) -> Steps[Reply]:
        request = Request(
            method,
            path_of(route, self._key, query),
            headers,
            self._holder if method == "PUT" else None,
            is_atomic=method == "PUT",
            writes=method == "PUT",
            timeout_s=self._timeout_s,
        )
        return self._router.send(
            request, RetryBudget(min(self._valid_s / 4, RETRY_S_MAX)), self._key.encode()
        )

    def _send_once(self, request: Request, key: str) -> Steps[Reply]:
        """Sends a request of the waiters' queue without retries, since the lock works without the queue."""
        return self._router.send(request._replace(timeout_s=TIMEOUT_S_MIN), RetryBudget(0), key.encode())
