"""A lock is a key with a deadline, created only if it is absent and renewed by touch. No I/O."""

import math
import os
import random
import secrets
import socket
from contextlib import suppress
from datetime import timedelta
from time import monotonic

from kvstore.client.errors import ConditionFailed, Error, Unavailable
from kvstore.client.operations import path_of
from kvstore.client.results import accepted, reading_in, written_in
from kvstore.client.routing import Patience, Router
from kvstore.client.steps import Pause, Reply, Request, Steps

PREFIX = "locks/"
TTL_S_MIN = 2
MARGIN_S = 0.6  # Nodes may differ by half a second in the time that they agree on.
DRIFT = 0.01
POLL_S = 0.2
TIMEOUT_S_MIN = 1.2


class Lease:
    """`token` rises with every grant of the lock. Pass it to whatever the lock guards."""

    def __init__(self, token: int, etag: str, valid_until: float) -> None:
        self.token = token
        self._etag = etag
        self._valid_until = valid_until
        self._has_ended = False

    @property
    def lost(self) -> bool:
        """It turns true before anyone else can be granted the lock, and then stays so."""
        if monotonic() >= self._valid_until:
            self._has_ended = True
        return self._has_ended


class Lock:
    def __init__(
        self, router: Router, name: str, ttl: int | timedelta, wait: float | timedelta | None
    ) -> None:
        self._router, self._key = router, PREFIX + name
        self._ttl_s = math.ceil(ttl.total_seconds() if isinstance(ttl, timedelta) else ttl)
        self._wait_s = (
            wait.total_seconds() if isinstance(wait, timedelta) else math.inf if wait is None else wait
        )
        if self._ttl_s < TTL_S_MIN:
            raise ValueError(f"a lock's ttl must be at least {TTL_S_MIN} seconds")
        self._valid_s = self._ttl_s * (1 - DRIFT) - MARGIN_S
        self._holder = f"{socket.gethostname()} {os.getpid()} {secrets.token_hex(8)}".encode()
        self.renew_every_s = self._valid_s / 4

    def acquire(self) -> Steps[Lease]:
        deadline, is_free = monotonic() + self._wait_s, True
        while True:
            failure: Error = ConditionFailed(f"another holds {self._key!r}", "precondition_failed")
            try:
                if (is_free or (yield from self._has_become_free())) and (lease := (yield from self._take())):
                    return lease
            except Unavailable as error:
                failure = error
            if monotonic() >= deadline:
                raise failure
            is_free = False
            yield Pause(min(POLL_S * random.uniform(0.25, 1), max(0, deadline - monotonic())))

    def renew(self, lease: Lease) -> Steps[None]:
        """It may be repeated, since it only ever moves the deadline of this very grant."""
        asked_at, query = monotonic(), f"?ttl={self._ttl_s}"
        try:
            accepted((yield from self._send("POST", "/v1/touch/", query, {"If-Match": lease._etag})))
        except Unavailable:
            return
        except Error:
            lease._has_ended = True
        if not lease.lost:
            lease._valid_until = asked_at + self._valid_s

    def release(self, lease: Lease) -> Steps[None]:
        """If this fails, the lock expires."""
        lease._has_ended = True
        with suppress(Error):
            yield from self._delete(lease._etag)

    def _take(self) -> Steps[Lease | None]:
        asked_at, query = monotonic(), f"?ttl={self._ttl_s}"
        with suppress(ConditionFailed):
            written = written_in((yield from self._send("PUT", "/v1/kv/", query, {"If-None-Match": "*"})))
            lease = Lease(written.fence or 0, written.etag or "", asked_at + self._valid_s)
            return None if lease.lost else lease
        return None

    def _has_become_free(self) -> Steps[bool]:
        """A grant whose answer was lost or came too late is given back, since its token is of no use."""
        reading = reading_in((yield from self._send("GET", "/v1/kv/", "?quorum=linearizable", {})))
        if reading.etag and reading.siblings[0].value == self._holder:
            yield from self._delete(reading.etag)
            return True
        return not reading.siblings

    def _delete(self, etag: str) -> Steps[Reply]:
        return self._send("DELETE", "/v1/kv/", "", {"If-Match": etag})

    def _send(self, method: str, route: str, query: str, headers: dict[str, str]) -> Steps[Reply]:
        request = Request(
            method,
            path_of(route, self._key, query),
            headers,
            self._holder if method == "PUT" else None,
            is_atomic=method == "PUT",
            timeout_s=max(TIMEOUT_S_MIN, self._ttl_s / 8),
        )
        return self._router.send(request, Patience(self.renew_every_s), self._key.encode())
