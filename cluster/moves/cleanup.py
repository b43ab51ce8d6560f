"""Frees the space of arcs that this node no longer owns, once their owners have all that it held."""

import asyncio
from collections import defaultdict
from functools import partial
from typing import NamedTuple

from cluster.errors import CallFailed, Reason
from cluster.membership.mesh import Mesh
from cluster.moves.reconcile import Reconciler, Spans
from cluster.moves.records import RecordStore, first_batch
from cluster.moves.throttle import Throttle
from cluster.placement.ring import CELLS, NodeId, Span, cell_start, joined, spans_of
from cluster.placement.topology import Topology
from cluster.placement.transfers import foreign_spans
from cluster.ports import Environment, StateStore, synced
from cluster.rpc.methods import Message, Method
from cluster.tasks import Tasks, outcomes


class FormerArcs(Message):
    holder: NodeId
    spans: Spans
    epoch: int


# Under a low throttle this takes any time, so the answer is "not yet" until it is done.
ABSORB = Method("absorb", FormerArcs, bool, same_epoch=True, bulk=True, timeout_s=5)
NOT_YET_S = 2.0
TRIES = 10

BYTES_PER_STEP = 32 << 20
DISCARD_RECORDS = 300
DISCARD_BYTES = 1 << 20


class _Absorption(NamedTuple):
    arcs: FormerArcs
    task: asyncio.Task[None]


class Cleanup:
    def __init__(
        self,
        mesh: Mesh,
        reconciler: Reconciler,
        records: RecordStore,
        state: StateStore,
        throttle: Throttle,
        env: Environment,
        tasks: Tasks,
    ) -> None:
        self._membership, self._peers = mesh.membership, mesh.peers
        self._reconciler = reconciler
        self._records = records
        self._state = state
        self._throttle = throttle
        self._env = env
        self._tasks = tasks
        self._clean_at = (0, 0)  # The epoch and the count of disk failures when last found clean.
        self._absorbing: dict[NodeId, _Absorption] = {}  # By former owner.
        mesh.peers.serve_slowly(ABSORB, self._on_absorb)

    @property
    def clean(self) -> bool:
        """Whether this node is known to hold only what it owns."""
        return self._clean_at == (self._membership.topology.epoch, self._state.failures)

    async def run(self) -> None:
        topology, failures = self._membership.topology, self._state.failures
        if self.clean or topology.move or not self._membership.belongs:
            return
        foreign = await self._env.offload(partial(foreign_spans, topology, self._membership.me.id))
        self._records.check_vouched([(0, CELLS)])
        if self._records.tree.size(foreign):
            arcs = await self._env.offload(partial(self._foreign_arcs, topology))
            step: list[Span] = []
            step_bytes = 0
            for span in arcs:
                if size := self._records.tree.sizes.over(span):
                    step.append(span)
                    step_bytes += size
                if step and (step_bytes > BYTES_PER_STEP or span == arcs[-1]):
                    await self._hand_over(topology, step)
                    step, step_bytes = [], 0
        if not self._records.tree.size(foreign):
            self._clean_at = (topology.epoch, failures)

    def _foreign_arcs(self, topology: Topology) -> list[Span]:
        me = self._membership.me.id
        return [span for span in spans_of(topology.ring) if me not in topology.ring.owners(span[0])]

    async def _hand_over(self, topology: Topology, spans: list[Span]) -> None:
        by_owner: dict[NodeId, list[Span]] = defaultdict(list)
        for span in spans:
            for owner in topology.ring.owners(span[0]):
                by_owner[owner].append(span)
        failures = await outcomes(
            *(self._have_absorbed(owner, joined(its), topology.epoch) for owner, its in by_owner.items())
        )
        failed = {owner for owner, failure in zip(by_owner, failures, strict=True) if failure}
        for span in spans:
            if failed.isdisjoint(topology.ring.owners(span[0])):
                await self._discard(topology, span)

    async def _have_absorbed(self, owner: NodeId, spans: list[Span], epoch: int) -> None:
        arcs = FormerArcs(self._membership.me.id, spans, epoch)
        while not await self._peers.ask(owner, ABSORB, arcs, epoch=epoch):
            pass

    async def _discard(self, topology: Topology, span: Span) -> None:
        start, end = cell_start(span[0]), cell_start(span[1])
        while self._membership.topology is topology:
            self._records.check_vouched([span])
            rows = first_batch(self._records.scan(start, end), DISCARD_RECORDS, DISCARD_BYTES)
            if not rows:
                return
            self._records.discard(rows)
            start = rows[-1][0]
            await asyncio.sleep(0.002)
        raise CallFailed(Reason.OTHER_EPOCH)

    async def _on_absorb(self, arcs: FormerArcs) -> bool:
        """An earlier result still holds, because a former owner gains no record within an epoch."""
        holder = arcs.holder
        absorption = self._absorbing.get(holder)
        if absorption is None or absorption.arcs != arcs:
            if absorption:
                absorption.task.cancel()
            task = self._tasks.spawn(self._absorb(holder, arcs.spans, arcs.epoch))
            absorption = self._absorbing[holder] = _Absorption(arcs, task)
        await asyncio.wait([absorption.task], timeout=NOT_YET_S)
        if not absorption.task.done() or self._absorbing.get(holder) is not absorption:
            return False
        del self._absorbing[holder]
        absorption.task.result()
        return True

    async def _absorb(self, holder: NodeId, spans: list[Span], epoch: int) -> None:
        failures = self._state.failures
        await self._reconciler.pull(holder, spans, epoch, self._throttle, polite=True, tries=TRIES)
        await synced(self._state, since=failures)
