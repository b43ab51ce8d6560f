"""Removes tombstones, expired versions and dead clock entries, once nothing could undo that.

A key's first owner leads, within one epoch and with every member taking part:

1. All owners confirm that they have synced the very same record.
2. A barrier: every member lets its running requests end, and all then refuse any call made earlier
   that is still on its way. From here on, no older version can spread. The owners confirm again, since
   one of those requests may have been an atomic operation that found the value alive.
3. Every member raises its watermark past the record, and confirms that it has no hint and no former
   copy of the key.
4. A second barrier stops copies that were sent off just before they were dropped.
5. Each owner purges the record if it is unchanged.
"""

import asyncio
from collections import defaultdict
from types import NoneType
from typing import NamedTuple

from cluster.errors import CallFailed, Reason
from cluster.membership.mesh import Mesh
from cluster.moves.hashtree import digest_of
from cluster.placement.ring import NodeId, cell_at
from cluster.placement.topology import Topology
from cluster.rpc.methods import NOTHING, Message, Method, Reply, Request
from cluster.rpc.peers import Mark
from cluster.tasks import together
from kvstore.model.encoding import decode, encode, highest_stamp
from kvstore.model.settings import Settings
from kvstore.model.stats import Stats
from kvstore.model.versions import RELEASED, pruned
from kvstore.replication.calls import Position, Positions, Stamp
from kvstore.replication.quorum import ALL, Placements, Quorum
from kvstore.replication.tally import Tally
from kvstore.replication.writes import Storer
from kvstore.storage.hints import Hints
from kvstore.storage.records import Edit, Records

CANDIDATES_MAX = 50_000
STEP_RECORDS = 500
STEP_BYTES = 4 << 20
EVERY_OWNER = Quorum(ALL, strict=True)


class Candidate(NamedTuple):
    position: Position
    digest: int


class Candidates(Message):
    candidates: list[Candidate]
    cutoff_ms: int  # Versions that expired before this go too.


class Barrier(Message):
    marks: list[tuple[NodeId, Mark]]


class Watermark(Message):
    stamp: Stamp


# The replies that are lists have the positions that the node objects to.
CONFIRM = Method("doubts", Candidates, list[bytes], same_epoch=True, durable=True, bulk=True, timeout_s=5)
# It may wait out two time-outs.
MARK = Method("mark", Message, tuple[int, int], durable=True, waits=True, timeout_s=90)
BARRIER = Method("fence", Barrier, NoneType, same_epoch=True, durable=True)
WATERMARK = Method("watermark", Watermark, NoneType, same_epoch=True, durable=True)
STRAYS = Method("strays", Positions, list[bytes], same_epoch=True, durable=True, bulk=True, timeout_s=5)
PURGE = Method("purge", Candidates, NoneType, same_epoch=True, durable=True, bulk=True, timeout_s=5)


class Purger:
    def __init__(
        self, mesh: Mesh, records: Records, hints: Hints, storer: Storer, settings: Settings, stats: Stats
    ) -> None:
        self._mesh = mesh
        self._records = records
        self._hints = hints
        self._storer = storer
        self._settings = settings
        self._stats = stats
        self._cursor = b""
        self._highest = 0  # Of the candidates' stamps.
        self.interval_s = min(60.0, max(1.0, settings.tombstone_grace_s / 4))
        peers = mesh.peers
        peers.serve(CONFIRM, self._objections)
        peers.serve_slowly(MARK, self._mark)
        peers.serve(BARRIER, lambda barrier: peers.refuse_before(barrier.marks))
        peers.serve(WATERMARK, lambda watermark: records.raise_watermark(watermark.stamp))
        peers.serve(STRAYS, self._strays)
        peers.serve(PURGE, self._purge)

    async def run(self) -> None:
        while True:
            membership = self._mesh.membership
            topology = membership.topology
            is_whole = topology.stable and all(map(self._mesh.gossip.is_up, topology.nodes))
            if not (membership.belongs and is_whole):
                return
            cutoff_ms = self._mesh.clock.now_ms() - int(self._settings.tombstone_grace_s * 1000)
            if steps := await self._candidates(topology, cutoff_ms):
                try:
                    for step in await self._cleared(topology, steps, cutoff_ms):
                        await self._ask_owners(topology, PURGE, step, cutoff_ms)
                except CallFailed as failure:
                    self._stats.purges_interrupted += failure.reason == Reason.OTHER_EPOCH
                    raise
            if not self._cursor:
                return

    async def _candidates(self, topology: Topology, cutoff_ms: int) -> list[list[Candidate]]:
        """Records past their grace period that this node leads, in steps that are quick to check."""
        steps: list[list[Candidate]] = []
        self._highest = 0
        while sum(map(len, steps)) < CANDIDATES_MAX:
            if step := self._next_step(topology, cutoff_ms):
                steps.append(step)
            if not self._cursor:
                break
            await asyncio.sleep(0.005)
        return steps

    def _next_step(self, topology: Topology, cutoff_ms: int) -> list[Candidate]:
        step: list[Candidate] = []
        size, stamp_max = 0, self._stamp_max()
        cursor, self._cursor = self._cursor, b""
        for scanned, (position, since_ms) in enumerate(self._records.purgeable(cursor)):
            if scanned >= STEP_RECORDS or size >= STEP_BYTES:
                self._cursor = position
                break
            leads = topology.ring.owners(cell_at(position))[0] == self._mesh.membership.me.id
            record = self._records.get(position) if leads and since_ms <= cutoff_ms else None
            if record and highest_stamp(record) <= stamp_max:
                step.append(Candidate(position, digest_of(position, record)))
                size += len(record)
                self._highest = max(self._highest, highest_stamp(record))
        return step

    def _stamp_max(self) -> int:
        """A stamp from the future is not purged: as the watermark, it would lift the writes of every key."""
        clock, watermark = self._mesh.clock, self._records.watermark
        if watermark > clock.now_s() * 1e6:
            return watermark + 10**6  # That has happened already, and every new stamp lies just above it.
        return 1000 * clock.passed_ms()

    async def _cleared(
        self, topology: Topology, steps: list[list[Candidate]], cutoff_ms: int
    ) -> list[list[Candidate]]:
        steps = [await self._confirmed(topology, step, cutoff_ms) for step in steps]
        if not any(steps):
            return []
        await self._barrier(topology)
        steps = await self._confirmed_again(topology, steps, cutoff_ms)
        await self._ask_all(topology, WATERMARK, Watermark(self._highest))
        steps = [await self._without_strays(topology, step) for step in steps if step]
        await self._barrier(topology)
        return steps

    async def _confirmed_again(
        self, topology: Topology, steps: list[list[Candidate]], cutoff_ms: int
    ) -> list[list[Candidate]]:
        return [await self._confirmed(topology, step, cutoff_ms) for step in steps if step]

    async def _confirmed(self, topology: Topology, step: list[Candidate], cutoff_ms: int) -> list[Candidate]:
        objections = {
            n: set(its) for n, its in (await self._ask_owners(topology, CONFIRM, step, cutoff_ms)).items()
        }
        placements, confirmed = Placements(topology, self._mesh.membership.me.id), []
        for candidate in step:
            cell = cell_at(candidate.position)
            tally: Tally[Candidate, None] = Tally(candidate, cell, placements.needs(cell, EVERY_OWNER))
            for owner in tally.needs.placement.owners:
                if candidate.position not in objections[owner] and tally.record(owner, None):
                    confirmed.append(candidate)
        return confirmed

    async def _without_strays(self, topology: Topology, step: list[Candidate]) -> list[Candidate]:
        objections = await self._ask_all(
            topology, STRAYS, Positions([candidate.position for candidate in step])
        )
        objected = {position for positions in objections for position in positions}
        return [candidate for candidate in step if candidate.position not in objected]

    async def _barrier(self, topology: Topology) -> None:
        marks = await self._ask_all(topology, MARK, NOTHING)
        await self._ask_all(topology, BARRIER, Barrier(list(zip(topology.nodes, marks, strict=True))))

    async def _ask_all(
        self, topology: Topology, method: Method[Request, Reply], request: Request
    ) -> list[Reply]:
        ask = self._mesh.peers.ask
        return await together(*(ask(node, method, request, epoch=topology.epoch) for node in topology.nodes))

    async def _ask_owners(
        self, topology: Topology, method: Method[Candidates, Reply], step: list[Candidate], cutoff_ms: int
    ) -> dict[NodeId, Reply]:
        by_owner: dict[NodeId, list[Candidate]] = defaultdict(list)
        for candidate in step:
            for owner in topology.ring.owners(cell_at(candidate.position)):
                by_owner[owner].append(candidate)
        ask = self._mesh.peers.ask
        asked = (
            ask(n, method, Candidates(its, cutoff_ms), epoch=topology.epoch) for n, its in by_owner.items()
        )
        return dict(zip(by_owner, await together(*asked), strict=True))

    def _unchanged(self, candidate: Candidate) -> bytes | None:
        record = self._records.get(candidate.position)
        return record if record and digest_of(candidate.position, record) == candidate.digest else None

    def _objections(self, asked: Candidates) -> list[bytes]:
        """Records that differ here, or have a value that is due and not yet released by most clocks."""
        return [
            candidate.position
            for candidate in asked.candidates
            if not (record := self._unchanged(candidate))
            or any(v.expired(asked.cutoff_ms) and v.expires_ms != RELEASED for v in decode(record).versions)
        ]

    async def _mark(self, _: Message) -> Mark:
        await asyncio.sleep(self._settings.request_timeout_s + 0.01)
        ended_by = self._mesh.loop.time()
        mark = await self._mesh.peers.settle()
        # One of those requests may learn only later that an owner missed it.
        self._storer.keep_no_hints_until(ended_by)
        return mark

    def _strays(self, asked: Positions) -> list[bytes]:
        self._records.check_vouched([])
        ring, me = self._mesh.membership.topology.ring, self._mesh.membership.me.id
        return [
            position
            for position in asked.positions
            if self._hints.get(position)
            or (me not in ring.owners(cell_at(position)) and self._records.get(position))
        ]

    def _purge(self, asked: Candidates) -> None:
        edits: list[Edit] = []
        watermark = 0
        for candidate in dict.fromkeys(asked.candidates):
            if record := self._unchanged(candidate):
                rest = pruned(decode(record), asked.cutoff_ms)
                edits.append((candidate.position, record, encode(rest) if rest else None))
                watermark = max(watermark, highest_stamp(record))
        self._records.raise_watermark(watermark)
        self._records.apply(edits)
        self._stats.purged_records += len(edits)
