"""Removes tombstones, expired versions and dead clock entries, once nothing could undo that.

A key's first owner leads, within one epoch and with every member taking part:

1. All owners confirm that they have synced the very same record.
2. A barrier: every member lets its running requests end, and all then refuse any call made earlier
   that is still on its way. From here on, no older version can spread.
3. Every member confirms that it has no hint and no former copy of the key.
4. A second barrier stops copies that were sent off just before they were dropped.
5. Each owner purges the record if it is unchanged.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from cluster.moves.hashtree import digest_of
from cluster.placement.ring import NodeId, cell_at
from cluster.placement.topology import Topology
from cluster.rpc.peers import Mark, Method
from cluster.tasks import together
from kvstore.model.encoding import decode, encode, highest_stamp
from kvstore.model.versions import tidied
from kvstore.requests.replica import Position
from kvstore.requests.rounds import Links
from kvstore.settings import Settings
from kvstore.stats import Stats
from kvstore.storage.hints import Hints
from kvstore.storage.records import Edit, Records

Candidate = tuple[Position, int]  # With the digest of the record.

DOUBTS = Method("doubts", tuple[list[Candidate], int], fenced=True, durable=True, bulk=True, timeout_s=5)
MARK = Method("mark", tuple[()], durable=True, timeout_s=90)  # It may wait out two request time-outs.
FENCE = Method("fence", tuple[list[tuple[NodeId, Mark]]], fenced=True, durable=True)
STRAYS = Method("strays", tuple[list[Position]], fenced=True, durable=True, bulk=True, timeout_s=5)
PURGE = Method("purge", tuple[list[Candidate], int], fenced=True, durable=True, bulk=True, timeout_s=5)

CANDIDATES_MAX = 50_000
STEP_RECORDS = 500
STEP_BYTES = 4 << 20


class Purger:
    def __init__(
        self,
        links: Links,
        records: Records,
        hints: Hints,
        settings: Settings,
        stats: Stats,
        now_ms: Callable[[], int],
    ) -> None:
        self._links = links
        self._records = records
        self._hints = hints
        self._settings = settings
        self._stats = stats
        self._now_ms = now_ms
        self._cursor = b""
        self.interval_s = min(60.0, max(1.0, settings.tombstone_grace_s / 4))
        links.peers.serve(DOUBTS, self._doubts)
        links.peers.serve(MARK, self._mark)
        links.peers.serve(FENCE, links.peers.fence)
        links.peers.serve(STRAYS, self._strays)
        links.peers.serve(PURGE, self._purge)

    async def run(self) -> None:
        while True:
            topology = self._links.membership.topology
            if not (
                self._links.membership.belongs
                and topology.stable
                and all(map(self._links.gossip.is_up, topology.nodes))
            ):
                return
            cutoff_ms = self._now_ms() - int(self._settings.tombstone_grace_s * 1000)
            if steps := await self._candidates(topology, cutoff_ms):
                for step in await self._cleared(topology, steps, cutoff_ms):
                    await self._ask_owners(topology, PURGE, step, cutoff_ms)
            if not self._cursor:
                return

    async def _candidates(self, topology: Topology, cutoff_ms: int) -> list[list[Candidate]]:
        """Records past their grace period that this node leads, in steps that are quick to check."""
        steps: list[list[Candidate]] = []
        while sum(map(len, steps)) < CANDIDATES_MAX:
            if step := self._next_step(topology, cutoff_ms):
                steps.append(step)
            if not self._cursor:
                break
            await asyncio.sleep(0.005)
        return steps

    def _next_step(self, topology: Topology, cutoff_ms: int) -> list[Candidate]:
        step: list[Candidate] = []
        size = 0
        cursor, self._cursor = self._cursor, b""
        for scanned, (position, since_ms) in enumerate(self._records.untidy(cursor)):
            if scanned >= STEP_RECORDS or size >= STEP_BYTES:
                self._cursor = position
                break
            leads = topology.ring.owners(cell_at(position))[0] == self._links.membership.me.id
            if leads and since_ms <= cutoff_ms and (record := self._records.get(position)):
                step.append((position, digest_of(position, record)))
                size += len(record)
        return step

    async def _cleared(
        self, topology: Topology, steps: list[list[Candidate]], cutoff_ms: int
    ) -> list[list[Candidate]]:
        steps = [_without(step, await self._ask_owners(topology, DOUBTS, step, cutoff_ms)) for step in steps]
        if not any(steps):
            return []
        await self._barrier(topology)
        steps = [
            _without(step, await self._ask_all(topology, STRAYS, [position for position, _ in step]))
            for step in steps
            if step
        ]
        await self._barrier(topology)
        return steps

    async def _barrier(self, topology: Topology) -> None:
        marks = await self._ask_all(topology, MARK)
        await self._ask_all(topology, FENCE, list(zip(topology.nodes, marks, strict=True)))

    async def _ask_all(self, topology: Topology, method: Method, *args: Any) -> list[Any]:
        return await together(
            *(self._links.peers.ask(n, method, *args, epoch=topology.epoch) for n in topology.nodes)
        )

    async def _ask_owners(
        self, topology: Topology, method: Method, step: list[Candidate], cutoff_ms: int
    ) -> list[Any]:
        by_owner: dict[NodeId, list[Candidate]] = defaultdict(list)
        for candidate in step:
            for owner in topology.ring.owners(cell_at(candidate[0])):
                by_owner[owner].append(candidate)
        ask = self._links.peers.ask
        return await together(
            *(ask(n, method, its, cutoff_ms, epoch=topology.epoch) for n, its in by_owner.items())
        )

    def _unchanged(self, position: bytes, digest: int) -> bytes | None:
        record = self._records.get(position)
        return record if record and digest_of(position, record) == digest else None

    def _doubts(self, candidates: list[Candidate], cutoff_ms: int) -> list[bytes]:
        """Records that differ here, or have not expired by this clock: one wrong clock purges nothing."""
        now_ms = self._now_ms()
        return [
            position
            for position, digest in candidates
            if not (record := self._unchanged(position, digest))
            or any(v.expired(cutoff_ms) and not v.expired(now_ms) for v in decode(record).versions)
        ]

    async def _mark(self) -> Mark:
        await asyncio.sleep(self._settings.request_timeout_s + 0.01)
        return await self._links.peers.settle()

    def _strays(self, positions: list[bytes]) -> list[bytes]:
        ring, me = self._links.membership.topology.ring, self._links.membership.me.id
        return [
            position
            for position in positions
            if self._hints.get(position)
            or (me not in ring.owners(cell_at(position)) and self._records.get(position))
        ]

    def _purge(self, candidates: list[Candidate], cutoff_ms: int) -> None:
        edits: list[Edit] = []
        watermark = 0
        for position, digest in dict(candidates).items():
            if record := self._unchanged(position, digest):
                rest = tidied(decode(record), cutoff_ms)
                edits.append((position, record, encode(rest) if rest else None))
                watermark = max(watermark, highest_stamp(record))
        self._records.raise_watermark(watermark)
        self._records.apply(edits)
        self._stats.purged_records += len(edits)


def _without(step: list[Candidate], objections: list[list[bytes]]) -> list[Candidate]:
    objected = {position for positions in objections for position in positions}
    return [candidate for candidate in step if candidate[0] not in objected]
