"""Pages of keys in the order of their bytes.

Every member is asked for its next keys that have a value. A stretch ends where the first reply that was cut
short ends, and counts once the replies make a quorum for every arc. Deleted keys are in no index, so they
are never sent. A key that too few of its owners have named may have been deleted, and is read. So
is one with a lock or an open proposal. Hidden keys are held to more: a record counts only if a quorum of its
owners has synced the very same one, and any other must be read linearizably.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import islice
from typing import Annotated, NamedTuple

from msgspec import Meta

from cluster.errors import CallFailed, Reason
from cluster.membership.mesh import Mesh
from cluster.moves.records import Row
from cluster.placement.ring import NodeId, Span, cell_at, position_of
from cluster.rpc.methods import Message, Method
from kvstore.listing.by_ring import REPLY_BYTES, RETRY_S, SCAN_BYTES, Page, read_listed
from kvstore.model.encoding import decode, encode, merge_encoded, without_values
from kvstore.model.key_spaces import is_hidden
from kvstore.model.limits import PAGE_KEYS_MAX
from kvstore.model.problems import NotImplementedYet, NotReady, Problem, below_level, time_unknown
from kvstore.model.versions import NO_DOT, Version, overwritten
from kvstore.replication.quorum import STRICT, CurrentPlacements, Placements, vouching
from kvstore.replication.reads import Reader, Reading
from kvstore.replication.tally import Tally
from kvstore.storage.damage import Damage, refusal
from kvstore.storage.index import PLAIN_VALUE
from kvstore.storage.records import Records

AFTER_EVERY_KEY = b"\xff"  # UTF-8 has no such byte.
# For a record that was not read.
SOME_VALUE = encode(overwritten(NO_DOT, Version(NO_DOT, 0, b"", "", "", 0, 0)))
SCAN_KEYS = 1500
PAGE_BYTES = 4 << 20
PAGE_SHARE_OF_TIMEOUT = 0.5  # After this a page starts no further stretch.


class Range(NamedTuple):
    start: bytes
    end: bytes  # Not included.
    descending: bool = False

    def beyond(self, edge: bytes) -> "Range":
        """What is left once a listing has come to `edge`."""
        if self.descending:
            return Range(self.start, min(self.end, edge), True)
        return Range(max(self.start, edge), self.end)

    def edge_before(self, key: bytes) -> bytes:
        return key + b"\0" if self.descending else key


class IndexScan(Message):
    keys: Range
    limit: Annotated[int, Meta(ge=1, le=PAGE_KEYS_MAX)]
    with_values: bool


class IndexScanned(Message):
    rows: list[Row]  # By key, not by position.
    edge: bytes | None  # Where it was cut short.
    doubted: list[Span]
    is_whole: bool = True  # If not, the node is still building its index, and has no answer.


SCAN_INDEX = Method("scan_index", IndexScan, IndexScanned, same_epoch=True)


class Stretch(NamedTuple):
    """The keys that may have a value, in order. Each has its record, if a quorum of its owners named it."""

    records: dict[bytes, bytes | None]
    edge: bytes | None


class SortedLister:
    def __init__(
        self, mesh: Mesh, reader: Reader, records: Records, damage: Damage, timeout_s: float
    ) -> None:
        self._mesh, self._reader = mesh, reader
        self._records, self._damage = records, damage
        self._timeout_s = timeout_s
        self._placements = CurrentPlacements(mesh.membership)
        mesh.peers.serve(SCAN_INDEX, self._scan, self._warm)

    async def page(self, ranges: list[Range], limit: int, *, values: bool) -> Page:
        """List `ranges` in the order given. The page's cursor is the edge at which it stopped."""
        loop, items, size = self._mesh.loop, list[tuple[bytes, Reading]](), 0
        enough_at = loop.time() + self._timeout_s * PAGE_SHARE_OF_TIMEOUT
        for keys in ranges:
            while keys.start < keys.end:
                records, edge = await self.stretch(keys, limit + 1 - len(items), values=values)
                readings = await self._readings(records, values)
                for key in records:
                    if key in readings and not readings[key].versions:
                        continue
                    if len(items) == limit or size >= PAGE_BYTES:
                        return Page(items, keys.edge_before(key))
                    if key not in readings:
                        edge = keys.edge_before(key)
                        break
                    items.append((key, readings[key]))
                    size += sum(len(version.value) for version in readings[key].versions)
                if edge is None:
                    break
                if loop.time() >= enough_at:
                    return Page(items, edge)
                keys = keys.beyond(edge)
        return Page(items, None)

    async def stretch(
        self, keys: Range, wanted: int, *, values: bool = False, cell: int | None = None, agreed: bool = False
    ) -> Stretch:
        """If all the keys lie in one `cell`, only its owners are asked. `agreed` merges no copies."""
        loop, membership = self._mesh.loop, self._mesh.membership
        deadline = loop.time() + self._timeout_s
        while True:
            if obstacle := membership.why_not_ready():
                raise NotReady(obstacle)
            topology, gathering = membership.topology, _Gathering(self._placements(), cell, agreed)
            if topology.level < 2:
                raise below_level(2, "the key index waits")
            if not gathering.awaited and (problem := gathering.problem()):  # Its owners were all removed.
                raise problem
            # Each node holds only its share of the keys.
            share = min(
                wanted, SCAN_KEYS, wanted * topology.ring.copies * 5 // (4 * len(gathering.awaited)) + 16
            )
            for node in list(gathering.awaited):
                scan = IndexScan(keys, share, values)
                self._mesh.peers.call(node, SCAN_INDEX, scan, gathering.on_reply, topology.epoch, deadline)
            timer = loop.call_at(deadline, gathering.ended.set)
            await gathering.ended.wait()
            timer.cancel()
            if not (problem := gathering.problem()):
                return gathering.stretch(keys)
            if loop.time() + 2 * RETRY_S >= deadline or not gathering.met_other_epoch:
                raise problem
            await asyncio.sleep(RETRY_S)

    async def _readings(self, records: dict[bytes, bytes | None], values: bool) -> dict[bytes, Reading]:
        """A reading for each key, leaving out the keys whose values did not fit."""
        clock, readings = self._mesh.clock, {}
        now_ms = clock.now_ms()
        for key, data in records.items():
            if data and not (record := decode(data)).may_be_outdated:
                if not clock.known and any(version.expires_ms for version in record.versions):
                    raise time_unknown()
                readings[key] = Reading(record.clock, record.visible(now_ms), True)
        unsure = [key for key in records if key not in readings]
        return readings | await read_listed(self._reader, unsure, self._timeout_s, values=values)

    def _warm(self, scan: IndexScan) -> Awaitable[None] | None:
        def positions() -> Iterator[bytes]:
            with suppress(CallFailed):  # The scan itself meets it again.
                for key, entry in islice(self._records.index.entries(*scan.keys), scan.limit):
                    if scan.with_values or entry != PLAIN_VALUE:
                        yield position_of(key)

        return self._records.warm(positions())

    def _scan(self, scan: IndexScan) -> IndexScanned:
        index = self._records.index
        if not (index.build_some() or index.build_some()):  # The second finds that a small store has ended.
            return IndexScanned([], None, [], is_whole=False)
        rows: list[Row] = []
        scanned_bytes = reply_bytes = 0
        for scanned, (key, entry) in enumerate(index.entries(*scan.keys)):
            if scanned >= scan.limit or scanned_bytes >= SCAN_BYTES or reply_bytes >= REPLY_BYTES:
                return IndexScanned(rows, scan.keys.edge_before(key), self._damage.spans)
            if entry == PLAIN_VALUE and not scan.with_values:
                rows.append((key, SOME_VALUE))
            elif data := self._records.get_unvouched(position_of(key)):
                if is_hidden(key) and not self._is_synced(key):
                    data = SOME_VALUE
                rows.append((key, data if scan.with_values else without_values(data)))
                scanned_bytes += len(data)
                reply_bytes += len(rows[-1][1])
        return IndexScanned(rows, None, self._damage.spans)

    def _is_synced(self, key: bytes) -> bool:
        return self._records.are_synced([position_of(key)])


class _Gathering:
    """The replies for one stretch."""

    def __init__(self, placements: Placements, cell: int | None, must_agree: bool) -> None:
        self._placements, self._cell, self._must_agree = placements, cell, must_agree
        topology = placements.topology
        members = (
            [member.id for ring in topology.rings for member in ring.members]
            if cell is None
            else placements.needs(cell, STRICT).placement.owners
        )
        self.awaited = dict.fromkeys(node for node in members if node in topology.nodes)
        self._replies: dict[NodeId, IndexScanned] = {}
        self._doubts: dict[NodeId, list[Span]] = {}
        self._failures: dict[NodeId, CallFailed] = {}
        self._unindexed: list[NodeId] = []
        self.met_other_epoch = False
        self.ended = asyncio.Event()

    def on_reply(self, node: NodeId, reply: IndexScanned | CallFailed) -> None:
        if self.ended.is_set():
            return
        del self.awaited[node]
        if isinstance(reply, CallFailed):
            self._failures[node] = reply
            self.met_other_epoch |= reply.reason == Reason.OTHER_EPOCH
        elif not reply.is_whole:
            self._unindexed.append(node)
        else:
            self._replies[node] = reply
            if reply.doubted:
                self._doubts[node] = reply.doubted
        if not self.awaited or self.met_other_epoch or self._uncovered() is None:
            self.ended.set()

    def problem(self) -> Problem | None:
        if (cell := self._uncovered()) is None:
            return None
        if self._uncovered(self._unindexed) is None:
            names = ", ".join(sorted(map(self._placements.topology.name_of, self._unindexed)))
            return NotImplementedYet(
                f"this waits for the key index of {names}; the status shows how far it is"
            )
        tally: Tally[None, None] = Tally(None, cell, self._placements.needs(cell, STRICT))
        tally.answers = dict.fromkeys(
            vouching(tally.needs.placement.owners, self._replies, self._doubts, cell)
        )
        tally.failures = dict.fromkeys(self._doubts, refusal()) | self._failures
        return tally.failure()

    def stretch(self, keys: Range) -> Stretch:
        edge = self._edge(keys)
        left = keys.beyond(edge) if edge is not None else Range(b"", b"")
        named: dict[bytes, dict[NodeId, bytes]] = defaultdict(dict)
        for node, reply in self._replies.items():
            for key, data in reply.rows:
                if not left.start <= key < left.end:
                    named[key][node] = data
        return Stretch(
            {key: self._record(key, named[key]) for key in sorted(named, reverse=keys.descending)}, edge
        )

    def _edge(self, keys: Range) -> bytes | None:
        edges = [reply.edge for reply in self._replies.values() if reply.edge is not None]
        return (max if keys.descending else min)(edges, default=None)

    def _record(self, key: bytes, copies: dict[NodeId, bytes]) -> bytes | None:
        cell = cell_at(position_of(key))
        needs = self._placements.needs(cell, STRICT)
        owners = vouching(needs.placement.owners, copies, self._doubts, cell)
        records = dict.fromkeys(copies[owner] for owner in owners)
        if self._must_agree or is_hidden(key):
            is_unsure = needs.shortfall(owners) or SOME_VALUE in records or len(records) > 1
        else:
            is_unsure = needs.shortfall(owners) or (SOME_VALUE in records and len(records) > 1)
        return None if is_unsure else reduce(merge_encoded, records)

    def _uncovered(self, also: Sequence[NodeId] = ()) -> int | None:
        """A cell that lacks its quorum, if the nodes that have replied and those in `also` are counted."""
        nodes, cell = {*self._replies, *also}, self._cell
        if cell is None:
            return self._placements.uncovered(nodes, self._doubts)
        needs = self._placements.needs(cell, STRICT)
        return cell if needs.shortfall(vouching(needs.placement.owners, nodes, self._doubts, cell)) else None
