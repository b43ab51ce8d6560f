"""Chooses the node for each request, and the next one when it fails.

An advertised address is used only after it has answered as a member of this cluster: seen from
outside a container network or through a tunnel, it may lead nowhere, or to another cluster.
"""

import random
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, filterfalse
from time import monotonic
from typing import NamedTuple

import mmh3
import msgspec

from kvstore.client.attempts import Attempts, ClusterClock
from kvstore.client.errors import Error, OutcomeUnknown, Unavailable
from kvstore.client.headers import CommonHeaders
from kvstore.client.steps import REQUEST_ID, Pause, Reply, Request, Send, Steps
from kvstore.system.uptime import uptime_s

RING_MAX_AGE_S = 30.0  # A stale ring costs only a hop, since any node serves any key.
RING_RETRY_S = 2.0
AVOID_S = 30.0
PROBE_TIMEOUT_S = 1.0
RING_TIMEOUT_S = 2.0
QUICK_TIMEOUT_S = 4.0  # For a slow request, as long as there is another node to try.
SLOW_TIMEOUT_S = 60.0
RETRY_AFTER_S_MAX = 30
LATE_TRIES = 3
OVERRUN_S = 60.0
PAUSE_MIN_S, PAUSE_MAX_S = 0.05, 1.0

_NOT_CARRIED_OUT = ("unreachable", "not_ready", "overloaded", "slow_request", "transaction_conflict")
_ALIKE_ON_ALL_NODES = ("overloaded", "late_attempt", "transaction_conflict")


class _Node(msgspec.Struct):
    """A member, as `/v1/ring` lists it."""

    name: str
    address: str


class _Arc(msgspec.Struct):
    """A token of the ring with the names of its owners, as `/v1/ring` lists it."""

    token: int
    owners: list[str]


class _Ring(msgspec.Struct):
    """The part of the answer of `/v1/ring` that routing needs."""

    nodes: list[_Node]
    tokens: list[_Arc]


class _Routes(NamedTuple):
    """The ring as a table for finding the URLs of a key's owners."""

    tokens: list[int]
    owners: list[tuple[str, ...]]  # For each token, the URLs of its owners.
    others: tuple[str, ...]  # The given URLs, then all members.


class _Identity(msgspec.Struct):
    """The part of the answer of `/v1/status` that says which cluster a node belongs to."""

    cluster_id: str | None


def may_take_effect(failure: Unavailable) -> bool:
    return failure.code not in _NOT_CARRIED_OUT and bool(failure.facts.get("maybe_applied", True))


def _inconclusive_refusal(reply: Reply) -> Error | None:
    """An answer such as 401, which says nothing of what an earlier attempt has done."""
    error = None if "kv-replayed" in reply.headers else reply.error()
    return error if error and error.facts.get("status") not in (404, 409, 412, 422) else None


class RetryBudget:
    """The time and the attempts that one call has left, and the growing pauses between its retries."""

    def __init__(self, seconds: float) -> None:
        self._deadline = monotonic() + seconds
        self._long_over_at = uptime_s() + seconds + OVERRUN_S  # This clock also counts a suspend.
        self._pause_s = PAUSE_MIN_S
        self.attempts = Attempts()

    @property
    def spent(self) -> bool:
        return monotonic() >= self._deadline or self.attempts.are_used_up or self.is_long_over

    @property
    def is_long_over(self) -> bool:
        return uptime_s() >= self._long_over_at

    def pause_for(self, retry_after_s: float) -> Pause:
        """Pauses as long as a node asks, and a random part longer, so that refused clients spread out."""
        return Pause(max(0, min(retry_after_s * random.uniform(1, 1.5), self._deadline - monotonic())))

    def pause(self) -> Pause:
        seconds, self._pause_s = self._pause_s, min(2 * self._pause_s, PAUSE_MAX_S)
        return Pause(max(0, min(seconds * random.uniform(0.5, 1), self._deadline - monotonic())))


class Router:
    """Sends each request to the best node, and to the next one if that fails.

    Threads may share it: a race between them costs at most a needless hop or probe.
    """

    def __init__(
        self, urls: Sequence[str], headers: CommonHeaders, *, follow_ring: bool, timeout_s: float
    ) -> None:
        self._headers, self._timeout_s = headers, timeout_s
        self._given = list(urls)
        self._trusted = set(urls)
        self._avoid_until: dict[str, float] = {}
        self._no_probes_until = 0.0
        self._cluster_id: str | None = None
        self._clock = ClusterClock()
        self._ring = _Routes([], [], tuple(urls))
        self._ring_due = 0.0 if follow_ring else float("inf")

    def send(
        self, request: Request, budget: RetryBudget, key: bytes | None = None, *, repeatable: bool = True
    ) -> Steps[Reply]:
        """Tries nodes until one gives a final answer, which may be a refusal, or the budget is spent."""
        if monotonic() >= self._ring_due:
            yield from self._refresh_ring()
        # An id holds for one token, so all attempts use the same.
        if has_id := REQUEST_ID in request.headers:
            token = {name: it.decode() for name, it in self._headers().items() if name == "Authorization"}
            request = request._replace(headers={**request.headers, **token})
        failure: Unavailable | None = None
        tried: list[str] = []
        while True:
            for url in self._candidates(key):
                is_owed_attempt = url in self._given and url not in tried and not budget.attempts.are_used_up
                if tried and budget.spent and not is_owed_attempt:
                    continue
                if has_id and budget.attempts.in_doubt and budget.is_long_over:
                    break  # As after a long freeze. The nodes may have forgotten the id by now.
                tried.append(url)
                if url not in self._trusted and not (yield from self._probe(url)):
                    continue
                sent = False
                try:
                    timeout_s = request.timeout_s or self._timeout_s
                    if request.is_slow or timeout_s > QUICK_TIMEOUT_S * 2:
                        timeout_s = yield from self._slow_timeout_s(url, request, tried, repeatable)
                    if request.writes and self._clock.is_stale:
                        probe = self._attempt(url, Request("GET", "/healthz"), min(timeout_s, RING_TIMEOUT_S))
                        self._clock.learn((yield from probe))
                    sent = True
                    if request.writes:
                        return (yield from self._write(url, request, timeout_s, budget.attempts))
                    return (yield from self._attempt(url, request, timeout_s))
                except Unavailable as error:
                    # What a node said explains more than a connection that another one refused.
                    if not failure or error.code != "unreachable" or failure.code == "unreachable":
                        failure = error
                    if sent and may_take_effect(error):
                        if request.writes:
                            budget.attempts.note_doubt(has_id=has_id)
                        if request.is_atomic:
                            raise OutcomeUnknown(str(error), error.code, error.facts) from error
                        if not repeatable:
                            raise
                    if error.code == "overloaded":
                        yield budget.pause_for(error.facts["retry_after_s"])
            if budget.spent:
                if failure and budget.attempts.in_doubt and has_id:
                    facts = failure.facts | {"maybe_applied": True, "request_id": request.headers[REQUEST_ID]}
                    detail = f"the write may have taken effect; the last attempt ended so: {failure}"
                    raise OutcomeUnknown(detail, failure.code, facts) from failure
                raise failure or Unavailable("no node answered", "unreachable")
            yield budget.pause()

    def avoid(self, url: str) -> None:
        self._avoid_until[url] = monotonic() + AVOID_S

    def _write(self, url: str, request: Request, timeout_s: float, attempts: Attempts) -> Steps[Reply]:
        tries = 0
        while True:
            try:
                reply = yield from self._attempt(url, attempts.prepare_next(request, self._clock), timeout_s)
                break
            except Unavailable as error:
                if error.code != "late_attempt":
                    raise
                attempts.note_refusal(error)
                self._clock.mark_stale()
                if may_take_effect(error) or (tries := tries + 1) == LATE_TRIES:
                    raise
        if attempts.in_doubt and REQUEST_ID in request.headers and (refusal := _inconclusive_refusal(reply)):
            raise Unavailable(str(refusal), refusal.code, refusal.facts)
        if pause := attempts.pause_until_earlier_ones_expire(request, self._clock):
            yield pause
        return reply

    def _slow_timeout_s(self, url: str, request: Request, tried: list[str], repeatable: bool) -> Steps[float]:
        """A long wait is for the last node, or one that has just shown life. A silent one is left sooner."""
        long_s = max(self._timeout_s, request.timeout_s, SLOW_TIMEOUT_S if request.is_slow else 0)
        if all(other in tried for other in self._given):
            return long_s
        if request.is_slow and repeatable and not request.takes_a_snapshot:
            return QUICK_TIMEOUT_S
        yield from self._attempt(url, Request("GET", "/healthz"), RING_TIMEOUT_S)
        return long_s

    def _attempt(self, url: str, request: Request, timeout_s: float) -> Steps[Reply]:
        try:
            reply: Reply = yield Send(url, request, timeout_s)
            if reply.status >= 408 and isinstance(error := reply.error(), Unavailable):
                asked = reply.headers.get("retry-after", "")
                error.facts["retry_after_s"] = min(int(asked), RETRY_AFTER_S_MAX) if asked.isdecimal() else 1
                raise error
        except Unavailable as error:
            if error.code not in _ALIKE_ON_ALL_NODES:
                self.avoid(url)
            raise
        self._avoid_until.pop(url, None)
        return reply

    def _candidates(self, key: bytes | None) -> Iterable[str]:
        """The key's owners, the given URLs, then other members; but those that failed lately come last."""
        tokens, owners_at, others = self._ring
        owners: tuple[str, ...] = ()
        if key is not None and tokens:
            owners = owners_at[bisect_left(tokens, mmh3.mmh3_x64_128_utupledigest(key)[0]) % len(tokens)]
        urls = chain(owners, filterfalse(owners.__contains__, others))
        return (
            self._avoided_ones_last(urls) if self._avoid_until or len(self._trusted) < len(others) else urls
        )

    def _avoided_ones_last(self, urls: Iterable[str]) -> Iterator[str]:
        last_resorts = []
        for url in urls:
            now = monotonic()
            if now < self._avoid_until.get(url, 0) or (
                now < self._no_probes_until and url not in self._trusted
            ):
                last_resorts.append(url)
            else:
                yield url
        yield from sorted(
            last_resorts, key=lambda url: (url not in self._trusted, self._avoid_until.get(url, 0))
        )

    def _probe(self, url: str) -> Steps[bool]:
        with suppress(Error):
            if (yield from self._cluster_at(url, PROBE_TIMEOUT_S)) == self._cluster_id:
                self._trusted.add(url)
                return True
        # The other addresses are probably no better, and each could take a time-out to show it.
        self._avoid_until[url] = self._no_probes_until = monotonic() + AVOID_S
        return False

    def _cluster_at(self, url: str, timeout_s: float) -> Steps[str | None]:
        reply = yield from self._attempt(url, Request("GET", "/v1/status"), timeout_s)
        return reply.parsed(_Identity).cluster_id

    def _refresh_ring(self) -> Steps[None]:
        """Fetches the ring. A failure is ignored, since the caller's request will meet and report it."""
        self._ring_due = monotonic() + RING_RETRY_S
        timeout_s = min(self._timeout_s, RING_TIMEOUT_S)
        for url in self._candidates(None):
            if url not in self._trusted:
                continue
            with suppress(Error):
                reply = yield from self._attempt(url, Request("GET", "/v1/ring"), timeout_s)
                ring = reply.parsed(_Ring)
                self._clock.learn(reply)
                self._cluster_id = self._cluster_id or (yield from self._cluster_at(url, timeout_s))
                scheme = url.partition(":")[0]
                urls = {node.name: f"{scheme}://{node.address}" for node in ring.nodes}
                self._ring = _Routes(
                    [arc.token for arc in ring.tokens],
                    [tuple(urls[name] for name in arc.owners) for arc in ring.tokens],
                    tuple(dict.fromkeys([*self._given, *urls.values()])),
                )
                self._ring_due = monotonic() + RING_MAX_AGE_S
                return
            if self._ring.tokens:
                return  # The old ring will do until the next try.
