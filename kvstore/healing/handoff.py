"""Delivers hints. One is dropped only when its target has synced it, or when others have taken its place."""

import asyncio
from types import NoneType

from cluster.membership.mesh import Mesh
from cluster.moves.records import Row, first_batch
from cluster.placement.ring import NodeId, cell_at
from cluster.rpc.methods import Method
from cluster.tasks import outcomes
from kvstore.model.encoding import holds_a_value
from kvstore.model.stats import Stats
from kvstore.replication.calls import Rows
from kvstore.storage.hints import Hint, Hints
from kvstore.storage.records import Records

DELIVER = Method("deliver", Rows, NoneType, same_epoch=True, durable=True, bulk=True, timeout_s=5)

BATCH_RECORDS = 250
BATCH_BYTES = 512 << 10


class Handoff:
    def __init__(self, mesh: Mesh, hints: Hints, records: Records, stats: Stats) -> None:
        self._mesh = mesh
        self._hints = hints
        self._stats = stats
        mesh.peers.serve(DELIVER, lambda hinted: records.merge(hinted.rows))

    async def run(self) -> None:
        if self._hints.counts and self._may_deliver():
            await outcomes(*map(self._deliver_all, filter(self._mesh.gossip.is_up, self._hints.counts)))

    def _may_deliver(self) -> bool:
        """A directory from the past has hints whose keys have since been deleted and purged."""
        return self._mesh.membership.belongs and not self._mesh.continuity.abstains

    async def _deliver_all(self, target: NodeId) -> None:
        loop, cursor = self._mesh.loop, b""
        while self._may_deliver() and (
            batch := first_batch(self._hints.scan(target, cursor), BATCH_RECORDS, BATCH_BYTES)
        ):
            started = loop.time()
            cursor = batch[-1][0] + b"\0"
            if is_full := target in self._mesh.disks.full():  # It still takes the deletes, which may free it.
                batch = [row for row in batch if not holds_a_value(row[1])]
            await self._deliver(target, batch)
            # Leaves room for client requests. What a full target cannot take is read again and again.
            await asyncio.sleep((loop.time() - started) * (10 if is_full else 0.5))

    async def _deliver(self, target: NodeId, batch: list[Row]) -> None:
        topology = self._mesh.membership.topology
        owned: list[Row] = []
        misdirected: list[Hint] = []
        redirected: list[Hint] = []
        for position, record in batch:
            owners = topology.owners(cell_at(position))
            if target in owners:
                owned.append((position, record))
            elif owners:
                misdirected.append((target, position, record))
                redirected += [(owner, position, record) for owner in owners]
        self._hints.exchange(misdirected, redirected)
        if owned:
            await self._mesh.peers.ask(target, DELIVER, Rows(owned), epoch=topology.epoch)
            self._hints.exchange([(target, *row) for row in owned], [])
            self._stats.hints_delivered += len(owned)
