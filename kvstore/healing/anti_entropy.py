"""Anti-entropy: this node pulls whatever its fellow owners hold and it lacks."""

import logging
from contextlib import suppress
from functools import partial
from types import NoneType

from cluster.errors import CallFailed
from cluster.membership.mesh import Mesh
from cluster.moves.reconcile import Reconciler
from cluster.moves.throttle import Throttle
from cluster.placement.ring import NodeId, Span, without
from cluster.placement.topology import Topology
from cluster.placement.transfers import shared_spans
from cluster.ports import Environment
from cluster.rpc.methods import Message, Method
from kvstore.model.encoding import holds_a_value
from kvstore.model.stats import Stats
from kvstore.storage.damage import Damage

log = logging.getLogger(__name__)

REPAIR_NOW = Method("repair_now", Message, NoneType)

RATE = 64 << 20  # Bytes a second. Not the move's throttle, which may be set too low to heal by.


class AntiEntropy:
    def __init__(
        self,
        mesh: Mesh,
        reconciler: Reconciler,
        damage: Damage,
        stats: Stats,
        env: Environment,
        interval_s: float,
    ) -> None:
        self._mesh = mesh
        self._reconciler = reconciler
        self._damage = damage
        self._stats = stats
        self._env = env
        self._interval_s = interval_s
        self._throttle = Throttle(lambda: RATE)
        self._due: dict[NodeId, object] = {}  # The value tells a request from a later one.
        # Those not yet compared with since this node may have missed writes. A routine round adds none.
        self._unchecked = set(mesh.membership.topology.voters)
        self._next_round = 0.0
        self._last_run = 0.0
        self._shared: tuple[Topology | None, dict[NodeId, list[Span]]] = (None, {})
        mesh.peers.serve(REPAIR_NOW, lambda _: self.request_round())
        mesh.gossip.watch_returns(self._on_return)

    @property
    def peers_left(self) -> int:
        return sum(map(self._mesh.gossip.is_up, self._due))

    @property
    def catching_up(self) -> bool:
        return any(map(self._mesh.gossip.is_up, self._unchecked))

    def catch_up(self) -> None:
        self.request_round()
        self._unchecked = set(self._due)

    def request_round(self) -> None:
        self._next_round = self._mesh.loop.time() + self._interval_s * (1 + self._env.rng.random() / 4)
        self._due = dict.fromkeys(self._mesh.membership.topology.voters, object())
        self._unchecked.intersection_update(self._due)

    async def run(self) -> None:
        membership = self._mesh.membership
        if not membership.belongs:
            return
        last_run, self._last_run = self._last_run, self._mesh.loop.time()
        if last_run < self._mesh.disks.thought_full_until and not self._is_full():
            self.catch_up()
        if self._mesh.loop.time() >= self._next_round:
            self.request_round()
        for peer, request in list(self._due.items()):
            if self._mesh.gossip.is_up(peer):
                with suppress(CallFailed):
                    await self._pull_from(peer)
                    if self._due.get(peer) is request:
                        del self._due[peer]
                        self._unchecked.discard(peer)

    async def _pull_from(self, peer: NodeId) -> None:
        membership = self._mesh.membership
        topology = membership.topology
        if self._shared[0] is not topology:
            self._shared = (
                topology,
                await self._env.offload(partial(shared_spans, topology, membership.me.id)),
            )
        spans = without(self._shared[1].get(peer, ()), self._damage.spans)  # Mending sees to those.
        if spans and not await self._reconciler.agrees(peer, spans, topology.epoch):
            fetched = await self._reconciler.pull(
                peer, spans, topology.epoch, self._throttle, polite=True, only=self._fits
            )
            self._stats.anti_entropy_records += fetched
            log.debug("fetched %d record(s) from %s", fetched, topology.name_of(peer))

    def _is_full(self) -> bool:
        return self._mesh.membership.me.id in self._mesh.disks.full()

    def _fits(self, record: bytes) -> bool:
        """A full node still fetches the deletes that it missed, since they may free it."""
        return not (self._is_full() and holds_a_value(record))

    def _on_return(self, node: NodeId) -> None:
        if node == self._mesh.membership.me.id:
            self.catch_up()
        else:
            self._due[node] = object()
            self._unchecked.add(node)
