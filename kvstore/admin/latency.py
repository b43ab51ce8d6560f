"""How long this node waits for its peers, its disk and its own loop, and what a slow request waited for."""

import logging
from collections import defaultdict, deque
from functools import partial

from cluster.membership.gossip import PING, PING_FOR
from cluster.membership.mesh import Mesh
from cluster.placement.ring import NodeId
from kvstore.model.stats import Durations, LogLimit, Recent, Stats

log = logging.getLogger(__name__)

NOTABLE_S = 0.02
DELAYS_KEPT = 256
SLOW_LINES_PER_S = 5
PINGS_KEPT = 16
PING_SHARE = 0.6  # A member that is slow two times in five is a slow one.


class Latency:
    """Times this node's peer calls, syncs and event loop, and logs what a slow request waited for."""

    def __init__(self, mesh: Mesh, stats: Stats) -> None:
        self._mesh, self._stats, self._now = mesh, stats, mesh.loop.time
        self.peer_seconds: dict[NodeId, Durations] = defaultdict(Durations)
        self.sync_seconds, self.loop_lag_seconds = Durations(), Durations()
        self._pings: dict[NodeId, Recent] = defaultdict(partial(Recent, PINGS_KEPT, 60))
        self._syncs, self._lags = Recent(32, 20), Recent(12, 20)
        # End, length, who, what.
        self._delays: deque[tuple[float, float, str, str]] = deque(maxlen=DELAYS_KEPT)
        self._log_limit = LogLimit(SLOW_LINES_PER_S)
        mesh.peers.on_latency, stats.on_sync = self._on_call, self._on_sync

    @property
    def sync_s(self) -> float | None:
        return self._syncs.quantile(self._now(), 0.5, at_least=3)

    @property
    def loop_lag_s(self) -> float | None:
        return self._lags.quantile(self._now(), 0.5, at_least=4)

    @property
    def pings_s(self) -> dict[NodeId, float]:
        for gone in self.peer_seconds.keys() - self._mesh.membership.topology.nodes.keys():
            del self.peer_seconds[gone]
            self._pings.pop(gone, None)
        found = {
            node: pings.quantile(self._now(), PING_SHARE, PINGS_KEPT // 2)
            for node, pings in self._pings.items()
        }
        return {node: seconds for node, seconds in found.items() if seconds is not None}

    def on_loop_lag(self, seconds: float) -> None:
        self.loop_lag_seconds.observe(seconds)
        self._lags.observe(self._now(), seconds)
        self._note(seconds, "this node's event loop", "stalled")

    def log_slow_request(self, what: str, took_s: float, client_s: float = 0) -> None:
        """Requests share their calls and syncs, so it names the longest wait of each kind in that time."""
        self._stats.slow_requests += 1
        now, topology = self._now(), self._mesh.membership.topology
        if not self._log_limit.allows(now):
            return
        longest = {"the client": (client_s, "sent or took the body")}
        for ended, seconds, who, did in self._delays:
            longest[who] = max(longest.get(who, (0, "")), (min(seconds, ended - (now - took_s)), did))
        for node in topology.nodes:
            if silence_s := self._mesh.peers.silence_s(node):
                name = topology.name_of(node)
                longest[name] = max(longest.get(name, (0, "")), (min(silence_s, took_s), "was silent"))
        waits = sorted(
            ((seconds, who, did) for who, (seconds, did) in longest.items() if seconds >= took_s / 10)
        )
        causes = "; ".join(f"{who} {did} for {1000 * seconds:.0f} ms" for seconds, who, did in waits[::-1])
        log.warning(
            "slow request: %s took %.0f ms; %s",
            what,
            1000 * took_s,
            causes or "it waited its turn, or took many short steps",
        )

    def _on_call(self, node: NodeId, method: str, seconds: float) -> None:
        if method == PING_FOR.name:  # That is the time of a third node.
            return
        self.peer_seconds[node].observe(seconds)
        if method == PING.name:
            self._pings[node].observe(self._now(), seconds)
        elif seconds >= NOTABLE_S:
            self._note(
                seconds, self._mesh.membership.topology.name_of(node), f"kept the call {method} waiting"
            )

    def _on_sync(self, seconds: float) -> None:
        self.sync_seconds.observe(seconds)
        self._syncs.observe(self._now(), seconds)
        self._note(seconds, "this node's disk", "synced")

    def _note(self, seconds: float, who: str, did: str) -> None:
        if seconds >= NOTABLE_S:
            self._delays.append((self._now(), seconds, who, did))
