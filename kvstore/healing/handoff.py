"""Delivers hints. One is dropped only when its target has synced it, or when others have taken its place."""

import asyncio

from cluster.placement.ring import NodeId, cell_at
from cluster.ports import Entry, first_batch
from cluster.rpc.peers import Method
from cluster.tasks import outcomes
from kvstore.requests.rounds import Links
from kvstore.stats import Stats
from kvstore.storage.hints import Hint, Hints
from kvstore.storage.records import Records

DELIVER = Method("deliver", tuple[list[Entry]], fenced=True, durable=True, bulk=True, timeout_s=5)

BATCH_RECORDS = 250
BATCH_BYTES = 512 << 10


class Handoff:
    def __init__(self, links: Links, hints: Hints, records: Records, stats: Stats) -> None:
        self._links = links
        self._hints = hints
        self._stats = stats
        links.peers.serve(DELIVER, records.merge)

    async def run(self) -> None:
        if self._hints.counts and self._links.membership.belongs:
            await outcomes(*map(self._deliver_all, filter(self._links.gossip.is_up, self._hints.counts)))

    async def _deliver_all(self, target: NodeId) -> None:
        loop, cursor = self._links.loop, b""
        while self._links.membership.belongs and (
            batch := first_batch(self._hints.scan(target, cursor), BATCH_RECORDS, BATCH_BYTES)
        ):
            started = loop.time()
            await self._deliver(target, batch)
            cursor = batch[-1][0] + b"\0"
            await asyncio.sleep((loop.time() - started) / 2)  # Leaves room for client requests.

    async def _deliver(self, target: NodeId, batch: list[Entry]) -> None:
        topology = self._links.membership.topology
        owned: list[Entry] = []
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
            await self._links.peers.ask(target, DELIVER, owned, epoch=topology.epoch)
            self._hints.exchange([(target, *entry) for entry in owned], [])
            self._stats.hints_delivered += len(owned)
