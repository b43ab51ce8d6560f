"""What this node knows of its cluster and keeps across restarts: the topology and the addresses."""

import logging
from collections.abc import Callable
from random import Random

import msgspec

from cluster.errors import CallFailed, Reason
from cluster.placement.balance import layout_warning
from cluster.placement.ring import Member, NodeId, majority
from cluster.placement.topology import Topology
from cluster.ports import StateStore

log = logging.getLogger(__name__)

FORCED_OUT_MAX = 16
BOOT_STEP_MAX = 1000


class Membership:
    def __init__(self, me: Member, state: StateStore, wall_s: float, rng: Random) -> None:
        self.me = me
        self._state = state
        self._watchers: list[Callable[[Topology], None]] = []
        stored = state.load("topology")
        self.topology = Topology.decode(stored) if stored else Topology()
        stored = state.load("addresses")
        self._addresses = msgspec.msgpack.decode(stored, type=dict[NodeId, str]) if stored else {}
        stored = state.load("forced_out")
        # Where members were when they were removed without a majority. They may still be running.
        self.forced_out = msgspec.msgpack.decode(stored, type=list[str]) if stored else []
        state.mark_level(self.topology.level)
        self._rng = rng
        last_boot = int.from_bytes(state.load("boot") or b"")
        self.has_run_before = bool(last_boot)
        self.begin_life(above=max(last_boot, int(wall_s * 1000)))
        self.obstacle: str | None = None  # Why this node cannot take its place, in words for the operator.

    @property
    def belongs(self) -> bool:
        return self.me.id in self.topology.nodes

    @property
    def removed(self) -> bool:
        return self.me.id in self.topology.removed

    def begin_life(self, *, above: int) -> None:
        """`boot` orders this node's lives, whatever the clock does. Two starts from one copy differ in it."""
        self.boot = above + 1 + self._rng.randrange(BOOT_STEP_MAX)
        self._state.save("boot", self.boot.to_bytes(8))

    def why_not_ready(self) -> str | None:
        if self.removed:
            return "this node has left the cluster or was removed; empty its data directory to join again"
        return self.obstacle or (None if self.belongs else "this node has not joined a cluster yet")

    def report_obstacle(self, obstacle: str | None) -> None:
        if obstacle and obstacle != self.obstacle:
            log.warning("not ready: %s", obstacle)
        self.obstacle = obstacle

    def check_epoch(self, epoch: int) -> None:
        if epoch != self.topology.epoch:
            raise CallFailed(Reason.OTHER_EPOCH)

    def watch(self, watcher: Callable[[Topology], None]) -> None:
        """Call `watcher` with the previous topology, right after each change."""
        self._watchers.append(watcher)

    def adopt(self, topology: Topology) -> None:
        """Take a decided topology, unless this node already has a later one."""
        previous = self.topology
        # A forced removal can leave the removed node with epochs that nobody else has.
        if self.removed or (topology.epoch <= previous.epoch and self.me.id not in topology.removed):
            return
        self._state.mark_level(topology.level)
        self._note_forced_out(topology)
        self.topology = topology
        # Watchers go first: what they discard must not outlive the topology that made it invalid.
        for watcher in self._watchers:
            watcher(previous)
        self._state.save("topology", topology.encode())
        self._state.after_sync(lambda failure: None)  # Now, not with whatever is synced next.
        self._announce(previous)

    def address_of(self, node: NodeId) -> str | None:
        if node == self.me.id:
            return self.me.address
        member = self.topology.nodes.get(node)
        return self._addresses.get(node, member.address) if member else None

    def note_address(self, node: NodeId, address: str) -> None:
        if address != self.address_of(node):
            self._addresses = {n: a for n, a in self._addresses.items() if n in self.topology.nodes}
            self._addresses[node] = address
            self._state.save("addresses", msgspec.msgpack.encode(self._addresses))

    def _note_forced_out(self, topology: Topology) -> None:
        voters = self.topology.voters
        gone = [self.address_of(voter) or "" for voter in voters if voter in topology.removed]
        if gone and len(voters) - len(gone) < majority(len(voters)):
            self.forced_out = [*self.forced_out, *gone][-FORCED_OUT_MAX:]
            self._state.save("forced_out", msgspec.msgpack.encode(self.forced_out))

    def _announce(self, previous: Topology) -> None:
        topology = self.topology
        activity = "a move is running" if topology.move else "stable" if topology.stable else "changing"
        log.info("epoch %d: %d member(s), %s", topology.epoch, len(topology.members), activity)
        if previous.cluster_id and topology.level > previous.level:
            log.info("the cluster has risen to level %d", topology.level)
        if self.removed:
            log.warning("not ready: %s", self.why_not_ready())
        elif topology.members != previous.members and (
            warning := layout_warning(topology.members, topology.replicas)
        ):
            log.warning("%s", warning)
