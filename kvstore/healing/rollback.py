"""Brings a node whose data directory is from the past back to where it can be mended like a damaged one.

Damage costs only records. Such a directory has also forgotten its promises, its vote on the next epoch, the
watermark and the purge's barrier. Some other member knows each of them, so the node takes the highest of all.
"""

import asyncio

from cluster.errors import CallFailed, Reason
from cluster.membership.agreement import PREPARE, Agreement, Vote
from cluster.membership.mesh import Mesh
from cluster.membership.witnesses import Continuity
from cluster.placement.ring import NodeId
from cluster.rpc.methods import NOTHING, Message, Method
from cluster.rpc.peers import Mark
from cluster.tasks import outcomes
from kvstore.atomic.acceptor import Acceptor
from kvstore.model.stats import Stats
from kvstore.replication.calls import Stamp
from kvstore.storage.records import Records
from kvstore.storage.store import Store

CAUSE = "the data directory is from the past"


class Memory(Message):
    vote: Vote
    ceiling: int
    watermark: Stamp
    barrier: dict[NodeId, Mark]


RECALL = Method("recall", Message, Memory)


class RollbackRecovery:
    def __init__(
        self,
        mesh: Mesh,
        continuity: Continuity,
        agreement: Agreement,
        acceptor: Acceptor,
        records: Records,
        store: Store,
        request_timeout_s: float,
        stats: Stats,
    ) -> None:
        self._mesh, self._continuity, self._agreement = mesh, continuity, agreement
        self._acceptor, self._records, self._store, self._stats = acceptor, records, store, stats
        self._longest_round_s = max(request_timeout_s, PREPARE.timeout_s)
        self._has_waited = False
        self._silent: list[NodeId] = []
        mesh.peers.serve(RECALL, lambda _: self._memory())

    @property
    def cause(self) -> str:
        return (
            CAUSE if self._continuity.is_behind else "the data directory is a copy, and may be from the past"
        )

    @property
    def awaited(self) -> list[NodeId]:
        return self._continuity.awaited or self._silent

    @property
    def problem(self) -> str | None:
        """Why this node votes on nothing, in words for the operator."""
        continuity, state = self._continuity, self.cause
        if not continuity.abstains or continuity.is_asking:
            return None
        names = sorted(map(self._mesh.membership.topology.name_of, self.awaited))
        if not names:
            return f"{state}: it is being mended"
        return (
            f"{state}: this node votes on nothing until {', '.join(names)} can be asked; start or remove "
            "them, or run `kvstore repair --accept-loss` to go on without them"
        )

    async def run(self) -> None:
        if not (self._continuity.is_behind and self._mesh.membership.belongs):
            return
        if not self._has_waited:
            await self._outwait_running_rounds()
            self._has_waited = True
        if self._continuity.awaited or (memories := await self._memories()) is None:
            return
        self._take_over(memories)
        self._records.changes.skip_forgotten_eras()
        self._store.declare_all_lost(CAUSE)
        await self._continuity.catch_up()
        self._stats.rollbacks_found += 1
        self._has_waited, self._silent = False, []

    async def _outwait_running_rounds(self) -> None:
        """Wait out rounds that may have counted a forgotten promise, and not yet reached the others."""
        await asyncio.sleep(self._longest_round_s + 0.1)

    async def _memories(self) -> list[Memory] | None:
        """What all other members remember, or None until this node is in the latest epoch they know."""
        mesh, topology = self._mesh, self._mesh.membership.topology
        others = [node for node in topology.nodes if node != mesh.membership.me.id]
        answers = await outcomes(*(mesh.peers.ask(node, RECALL, NOTHING) for node in others))
        memories = {node: it for node, it in zip(others, answers, strict=True) if isinstance(it, Memory)}
        self._silent = [
            node
            for node, it in zip(others, answers, strict=True)
            if isinstance(it, CallFailed) and it.reason != Reason.BAD_CALL  # That is the last release.
        ]
        if ahead := [node for node, memory in memories.items() if memory.vote.epoch > topology.epoch]:
            mesh.spread.agree_with(ahead[0])
        must_wait = self._silent and not self._continuity.gives_up_waiting
        is_current = not ahead and mesh.membership.topology is topology
        return list(memories.values()) if is_current and not must_wait else None

    def _take_over(self, memories: list[Memory]) -> None:
        barrier: dict[NodeId, Mark] = {}
        for memory in (*memories, self._memory()):
            self._agreement.take_over(memory.vote)
            self._acceptor.promise_up_to(memory.ceiling)
            self._records.raise_watermark(memory.watermark)
            barrier |= {node: max(mark, barrier.get(node, mark)) for node, mark in memory.barrier.items()}
        self._mesh.peers.refuse_before(list(barrier.items()))

    def _memory(self) -> Memory:
        return Memory(
            self._agreement.vote, self._acceptor.ceiling, self._records.watermark, self._mesh.peers.barrier
        )
