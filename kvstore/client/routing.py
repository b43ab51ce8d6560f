"""Chooses the node for each request, and the next one when it fails.

An advertised address is used only after it has answered as a member of this cluster: seen from
outside a container network or through a tunnel, it may lead nowhere, or to another cluster.
"""

import random
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from time import monotonic

import mmh3
import msgspec

from kvstore.client.errors import Error, Unavailable
from kvstore.client.steps import Pause, Reply, Request, Send, Steps

RING_MAX_AGE_S = 30.0  # A stale ring costs only a hop, since any node serves any key.
RING_RETRY_S = 2.0
AVOID_S = 30.0
PROBE_TIMEOUT_S = 1.0
PAUSE_MIN_S, PAUSE_MAX_S = 0.05, 1.0

_NOT_CARRIED_OUT = ("unreachable", "not_ready", "overloaded")


class _Node(msgspec.Struct):
    name: str
    address: str


class _Arc(msgspec.Struct):
    token: int
    owners: list[str]


class _Ring(msgspec.Struct):
    nodes: list[_Node]
    tokens: list[_Arc]


class _Identity(msgspec.Struct):
    cluster_id: str | None


class Patience:
    """One call's time for retries, with pauses that grow."""

    def __init__(self, seconds: float) -> None:
        self._deadline = monotonic() + seconds
        self._pause_s = PAUSE_MIN_S
        self.in_doubt = False  # Whether an attempt that failed may have taken effect.

    @property
    def spent(self) -> bool:
        return monotonic() >= self._deadline

    def pause(self) -> Pause:
        seconds, self._pause_s = self._pause_s, min(2 * self._pause_s, PAUSE_MAX_S)
        return Pause(max(0, min(seconds * random.uniform(0.5, 1), self._deadline - monotonic())))


class Router:
    """Threads may share it: a race between them costs at most a needless hop or probe."""

    def __init__(self, urls: Sequence[str], *, follow_ring: bool) -> None:
        self._given = list(urls)
        self._trusted = set(urls)
        self._avoid_until: dict[str, float] = {}
        self._no_probes_until = 0.0
        self._cluster_id: str | None = None
        self._ring: tuple[list[_Arc], dict[str, str]] = ([], {})
        self._ring_due = 0.0 if follow_ring else float("inf")

    def send(
        self, request: Request, patience: Patience, key: bytes | None = None, *, repeatable: bool = True
    ) -> Steps[Reply]:
        """The first answer that another node would not better. It may be a refusal."""
        yield from self._refresh_ring()
        failure = Unavailable("no node answered", "unreachable")
        untried = set(self._given)
        while True:
            for url in self._candidates(key):
                if patience.spent and url not in untried:
                    continue
                untried.discard(url)
                if url not in self._trusted and not (yield from self._probe(url)):
                    continue
                try:
                    return (yield from self._attempt(url, request))
                except Unavailable as error:
                    # What a node said explains more than a connection that another one refused.
                    if error.code != "unreachable" or failure.code == "unreachable":
                        failure = error
                    if error.code not in _NOT_CARRIED_OUT:
                        patience.in_doubt = True
                        if not repeatable:
                            raise
            if patience.spent:
                raise failure
            yield patience.pause()

    def _attempt(self, url: str, request: Request) -> Steps[Reply]:
        try:
            reply: Reply = yield Send(url, request)
            if isinstance(error := reply.error(), Unavailable):
                raise error
        except Unavailable:
            self._avoid_until[url] = monotonic() + AVOID_S
            raise
        self._avoid_until.pop(url, None)
        return reply

    def _candidates(self, key: bytes | None) -> Iterator[str]:
        """The key's owners, the given URLs, then other members; but those that failed lately come last."""
        arcs, urls = self._ring
        owners = []
        if key is not None and arcs:
            token = mmh3.mmh3_x64_128_utupledigest(key)[0]
            arc = arcs[bisect_left(arcs, token, key=lambda arc: arc.token) % len(arcs)]
            owners = [urls[name] for name in arc.owners]
        last_resorts = []
        for url in dict.fromkeys([*owners, *self._given, *urls.values()]):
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

    def _cluster_at(self, url: str, timeout_s: float | None = None) -> Steps[str | None]:
        reply = yield from self._attempt(url, Request("GET", "/v1/status", timeout_s=timeout_s))
        return reply.parsed(_Identity).cluster_id

    def _refresh_ring(self) -> Steps[None]:
        """A failure here is left for the request itself to meet and report."""
        if monotonic() < self._ring_due:
            return
        self._ring_due = monotonic() + RING_RETRY_S
        for url in self._candidates(None):
            if url not in self._trusted:
                continue
            with suppress(Error):
                ring = (yield from self._attempt(url, Request("GET", "/v1/ring"))).parsed(_Ring)
                self._cluster_id = self._cluster_id or (yield from self._cluster_at(url))
                scheme = url.partition(":")[0]
                self._ring = (ring.tokens, {node.name: f"{scheme}://{node.address}" for node in ring.nodes})
                self._ring_due = monotonic() + RING_MAX_AGE_S
                return
            if self._ring[0]:
                return  # The old ring will do until the next try.
