"""Pages of keys in ring order.

Every owner of the next stretch of the ring scans from the cursor. The page ends where the first of them
stopped, and is given out once each arc in it has its quorum.
"""

import asyncio
from itertools import islice
from typing import NamedTuple

from cluster.errors import CallFailed, Reason
from cluster.membership.mesh import Mesh
from cluster.moves.records import Row
from cluster.placement.ring import (
    CELLS,
    TOKEN_BYTES,
    NodeId,
    cell_of_bound,
    cell_start,
    key_at,
    overlap,
    spans_of,
)
from cluster.rpc.methods import Message, Method
from kvstore.model.encoding import FLAGS_AT, HELD, decode, merge_encoded, without_values
from kvstore.model.key_spaces import FIRST_PLAIN_MARK
from kvstore.model.problems import NotReady, Problem, time_unknown
from kvstore.replication.quorum import STRICT, CurrentPlacements, Needs
from kvstore.replication.reads import Reader, Reading
from kvstore.replication.tally import Tally
from kvstore.storage.damage import Damage, refusal
from kvstore.storage.records import Records

ARCS_PER_PAGE = 2048
SCAN_RECORDS = 5000
SCAN_BYTES = 8 << 20
REPLY_BYTES = 1 << 20
RETRY_S = 0.05


class Scan(Message):
    start: bytes
    end: bytes
    prefix: bytes
    limit: int
    with_values: bool


class Scanned(Message):
    rows: list[Row]  # Tombstones included, since they overrule a stale owner.
    stopped_at: bytes


SCAN = Method("scan", Scan, Scanned, same_epoch=True, bulk=True)


class Page(NamedTuple):
    items: list[tuple[bytes, Reading]]
    cursor: bytes | None


async def read_listed(
    reader: Reader, keys: list[bytes], timeout_s: float, *, values: bool
) -> dict[bytes, Reading]:
    """Read the keys that a scan left in doubt, as far as their values fit."""
    readings = {}
    for key, outcome in (
        await reader.read_some(keys, reader.mesh.loop.time() + timeout_s, SCAN_BYTES)
    ).items():
        if isinstance(outcome, Problem):
            raise outcome
        if not values:
            outcome.versions = [version.without_value() for version in outcome.versions]
        readings[key] = outcome
    return readings


class RingLister:
    def __init__(
        self, mesh: Mesh, reader: Reader, records: Records, damage: Damage, timeout_s: float
    ) -> None:
        self._mesh, self._reader = mesh, reader
        self._records = records
        self._damage = damage
        self._timeout_s = timeout_s
        self._placements = CurrentPlacements(mesh.membership)
        mesh.peers.serve(SCAN, self._scan)

    async def page(self, cursor: bytes, prefix: bytes, limit: int, *, values: bool = False) -> Page:
        """List from `cursor`. A page may hold fewer keys than `limit`, or none, and still not be last."""
        loop = self._mesh.loop
        deadline = loop.time() + self._timeout_s
        while True:
            if obstacle := self._mesh.membership.why_not_ready():
                raise NotReady(obstacle)
            gathering = self._gather(cursor, prefix, limit, values, deadline)
            timer = loop.call_at(deadline, gathering.ended.set)
            await gathering.ended.wait()
            timer.cancel()
            unmet = gathering.unmet()
            if not unmet and (page := await self._assemble(gathering, limit, values)):
                return page
            if loop.time() + 2 * RETRY_S >= deadline or (unmet and not gathering.met_other_epoch):
                raise unmet.failure() if unmet else time_unknown()
            await asyncio.sleep(RETRY_S)

    def _gather(
        self, cursor: bytes, prefix: bytes, limit: int, values: bool, deadline: float
    ) -> "_Gathering":
        topology, placements = self._mesh.membership.topology, self._placements()
        spans = list(islice(spans_of(*topology.rings, start=cell_of_bound(cursor)), ARCS_PER_PAGE))
        first_cells: dict[Needs, int] = {}
        for start, _ in spans:
            first_cells.setdefault(placements.needs(start, STRICT), start)
        gathering = _Gathering(first_cells, cell_start(spans[-1][1]))
        # Each node holds only its share of the page.
        share = min(limit, limit * topology.ring.copies * 5 // (4 * max(1, len(gathering.awaited))) + 16)
        scan = Scan(cursor, gathering.end, prefix, share, values)
        for node in list(gathering.awaited):
            self._mesh.peers.call(node, SCAN, scan, gathering.on_reply, topology.epoch, deadline)
        return gathering

    async def _assemble(self, gathering: "_Gathering", limit: int, values: bool) -> Page | None:
        """Merge the replies into a page, or return None if a key expires and the time is unknown."""
        end, clock = gathering.end, self._mesh.clock
        merged: dict[bytes, bytes] = {}
        for position, data in gathering.rows:
            if position < end:
                merged[position] = merge_encoded(merged.get(position), data)
        held = [key_at(position) for position in sorted(merged) if merged[position][FLAGS_AT] & HELD]
        readings = await read_listed(self._reader, held, self._timeout_s, values=values)
        items: list[tuple[bytes, Reading]] = []
        now_ms, time_known = clock.now_ms(), clock.known
        for position in sorted(merged):
            key, record = key_at(position), decode(merged[position])
            if len(items) == limit or (merged[position][FLAGS_AT] & HELD and key not in readings):
                return Page(items, position)
            if not time_known and any(version.expires_ms for version in record.versions):
                return None
            reading = readings.get(key) or Reading(record.clock, record.visible(now_ms), True)
            if reading.versions:
                items.append((key, reading))
        return Page(items, None if end == cell_start(CELLS) else end)

    def _scan(self, scan: Scan) -> Scanned:
        """Scan this node's records, stopping short of damage so that other owners can go on from there."""
        doubted = overlap([(cell_of_bound(scan.start), CELLS)], self._damage.spans)
        end = min(scan.end, cell_start(doubted[0][0])) if doubted else scan.end
        if doubted and end <= scan.start:
            raise refusal()
        rows: list[Row] = []
        scanned_bytes = reply_bytes = 0
        last = b""
        try:
            for scanned, (position, data) in enumerate(self._records.scan(scan.start, end)):
                if (
                    len(rows) >= scan.limit
                    or scanned >= SCAN_RECORDS
                    or scanned_bytes >= SCAN_BYTES
                    or reply_bytes >= REPLY_BYTES
                ):
                    return Scanned(rows, position)
                last = position
                scanned_bytes += len(data)
                if (
                    position.startswith(scan.prefix, TOKEN_BYTES)
                    and position[TOKEN_BYTES] >= FIRST_PLAIN_MARK
                ):
                    rows.append((position, data if scan.with_values else without_values(data)))
                    reply_bytes += len(rows[-1][1])
        except CallFailed as failure:
            if failure.reason != Reason.DAMAGED or last <= scan.start:
                raise
            return Scanned(rows, last)
        return Scanned(rows, end)


class _Gathering:
    """The replies for one page. Arcs with the same owners share a tally."""

    def __init__(self, first_cells: dict[Needs, int], end: bytes) -> None:
        self._tallies: list[Tally[None, None]] = [
            Tally(None, cell, needs, needs.placement.owners) for needs, cell in first_cells.items()
        ]
        self.awaited = dict.fromkeys(node for tally in self._tallies for node in tally.asked)
        self.end = end
        self.rows: list[Row] = []
        self.met_other_epoch = False
        self.ended = asyncio.Event()

    def on_reply(self, node: NodeId, reply: Scanned | CallFailed) -> None:
        del self.awaited[node]
        tallies = [tally for tally in self._tallies if node in tally.asked]
        if isinstance(reply, CallFailed):
            self.met_other_epoch |= reply.reason == Reason.OTHER_EPOCH
            for tally in tallies:
                tally.record_failure(node, reply)
        else:
            self.rows += reply.rows
            self.end = min(self.end, reply.stopped_at)
            for tally in tallies:
                tally.record(node, None)
        if not self.awaited or self.met_other_epoch or not self.unmet():
            self.ended.set()

    def unmet(self) -> Tally[None, None] | None:
        return next((t for t in self._tallies if t.is_open and cell_start(t.cell) < self.end), None)
