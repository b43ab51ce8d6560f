"""Pages of keys in ring order, each as fresh as a strict read at a majority.

Every owner of the next stretch of the ring scans from the cursor. The page ends where the first of them
stopped, and is given out once each arc in it has its quorum.
"""

import asyncio
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

from cluster.errors import CallFailed, Reason
from cluster.placement.ring import CELLS, NodeId, cell_at, cell_start, key_at, spans_of
from cluster.placement.topology import Topology
from cluster.ports import Entry
from cluster.rpc.peers import Method
from kvstore.model.encoding import decode, encode, merge_encoded
from kvstore.model.problems import NotReady
from kvstore.model.versions import Version
from kvstore.requests.quorum import Placement, Placements, Quorum, shortfall
from kvstore.requests.rounds import Links, quorum_failure
from kvstore.storage.records import Records

SCAN = Method("scan", tuple[bytes, bytes, bytes, int, bool], fenced=True, bulk=True)

ARCS_PER_PAGE = 2048
SCAN_RECORDS = 5000
SCAN_BYTES = 8 << 20
REPLY_BYTES = 1 << 20
RETRY_S = 0.05


class Page(NamedTuple):
    items: list[tuple[bytes, list[Version]]]
    cursor: bytes | None


class Lister:
    def __init__(self, links: Links, records: Records, timeout_s: float, now_ms: Callable[[], int]) -> None:
        self._links = links
        self._records = records
        self._timeout_s = timeout_s
        self._now_ms = now_ms
        self._placements = Placements(links.membership.topology, links.membership.me.id)
        links.peers.serve(SCAN, self._scan)

    async def page(self, cursor: bytes, prefix: bytes, limit: int, *, values: bool = False) -> Page:
        """It may hold fewer keys than `limit`, even none, and still have a cursor."""
        loop, membership = self._links.loop, self._links.membership
        deadline = loop.time() + self._timeout_s
        while True:
            if obstacle := membership.why_not_ready():
                raise NotReady(obstacle)
            topology = membership.topology
            gathering = self._gather(topology, cursor, prefix, limit, values, deadline)
            timer = loop.call_at(deadline, gathering.ended.set)
            await gathering.ended.wait()
            timer.cancel()
            if gathering.unmet() is None:
                return self._assemble(gathering, limit)
            if loop.time() + RETRY_S >= deadline or not gathering.met_other_epoch:
                raise gathering.failure()
            await asyncio.sleep(RETRY_S)

    def _gather(
        self, topology: Topology, cursor: bytes, prefix: bytes, limit: int, values: bool, deadline: float
    ) -> "_Gathering":
        if self._placements.topology is not topology:
            self._placements = Placements(topology, self._links.membership.me.id)
        first = cell_at(cursor) if cursor else 0
        spans = list(islice(spans_of(*topology.rings, start=first), ARCS_PER_PAGE))
        starts: dict[Placement, bytes] = {}
        for start, _ in spans:
            starts.setdefault(self._placements.at(start), cell_start(start))
        nodes = list(dict.fromkeys(node for placement in starts for node in placement.owners))
        gathering = _Gathering(starts, len(nodes), cell_start(spans[-1][1]))
        # Each node holds only its share of the page.
        share = min(limit, limit * topology.ring.copies * 5 // (4 * max(1, len(nodes))) + 16)
        for node in nodes:
            args = (cursor, gathering.limit, prefix, share, values)
            self._links.peers.call(node, SCAN, args, gathering.on_reply, topology.epoch, deadline)
        return gathering

    def _assemble(self, gathering: "_Gathering", limit: int) -> Page:
        end, now_ms = gathering.end, self._now_ms()
        merged: dict[bytes, bytes] = {}
        for entries in gathering.entries.values():
            for position, record in entries:
                if position < end:
                    merged[position] = merge_encoded(merged.get(position), record)
        items: list[tuple[bytes, list[Version]]] = []
        for position in sorted(merged):
            if len(items) == limit:
                return Page(items, position)
            if versions := decode(merged[position]).visible(now_ms):
                items.append((key_at(position), versions))
        return Page(items, None if end == cell_start(CELLS) else end)

    def _scan(
        self, start: bytes, end: bytes, prefix: bytes, limit: int, values: bool
    ) -> tuple[list[Entry], bytes]:
        """Tombstones included, since they overrule a stale owner. Also says where the scan stopped."""
        entries: list[Entry] = []
        scanned_bytes = reply_bytes = 0
        for scanned, (position, data) in enumerate(self._records.scan(start, end)):
            if (
                len(entries) >= limit
                or scanned >= SCAN_RECORDS
                or scanned_bytes >= SCAN_BYTES
                or reply_bytes >= REPLY_BYTES
            ):
                return entries, position
            scanned_bytes += len(data)
            if position.startswith(prefix, 8):
                entries.append((position, data if values else _without_values(data)))
                reply_bytes += len(entries[-1][1])
        return entries, end


class _Gathering:
    def __init__(self, starts: dict[Placement, bytes], asked: int, limit: bytes) -> None:
        self._starts = starts  # Where each set of owners first occurs.
        self._asked = asked
        self._failures: dict[NodeId, CallFailed] = {}
        self.limit = self.end = limit
        self.entries: dict[NodeId, list[Entry]] = {}
        self.ended = asyncio.Event()

    @property
    def met_other_epoch(self) -> bool:
        return any(failure.reason == Reason.OTHER_EPOCH for failure in self._failures.values())

    def on_reply(self, node: NodeId, failure: CallFailed | None, result: Any) -> None:
        if failure:
            self._failures[node] = failure
        else:
            self.entries[node], end = result
            self.end = min(self.end, end)
        all_answered = len(self.entries) + len(self._failures) == self._asked
        if all_answered or (failure and self.met_other_epoch) or self.unmet() is None:
            self.ended.set()

    def unmet(self) -> Placement | None:
        for placement, start in self._starts.items():
            if start < self.end and shortfall(placement.needs(Quorum()), self.entries):
                return placement
        return None

    def failure(self) -> Exception:
        placement = self.unmet()
        assert placement
        answered = [node for node in placement.owners if node in self.entries]
        return quorum_failure(placement, Quorum(), answered, self._failures)


def _without_values(data: bytes) -> bytes:
    record = decode(data)
    return encode(record._replace(versions=tuple(version._replace(value=b"") for version in record.versions)))
