"""Fetches from a peer whatever it holds in some spans and this node lacks.

Moves, anti-entropy, clean-ups and mending all use this. Hash trees are compared first, so nothing is
fetched twice, and an interrupted transfer resumes from the data itself with no cursor to go stale.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Annotated, NamedTuple

from msgspec import Meta

from cluster.errors import CallFailed, Reason
from cluster.membership.mesh import Mesh
from cluster.moves.hashtree import digest_of, split
from cluster.moves.pacing import Pacer
from cluster.moves.records import RecordStore, Row, first_batch
from cluster.moves.throttle import Throttle
from cluster.placement.ring import CELLS, NodeId, Span, cell_start
from cluster.rpc.methods import Message, Method, Reply, Request

RETRY_S = 1.0
SPANS_PER_CALL = 128
LISTED_BYTES = 32 << 10  # A span that holds less here is compared record by record.
LISTED_BYTES_PER_CALL = 256 << 10
LISTED_RECORDS_MAX = 2000  # One cell may hold millions, which are listed a part at a time.
LISTED_BYTES_MAX = 8 << 20
SCAN_BYTES_MAX = 1 << 20
SCAN_RECORDS_MAX = 1000

_Cell = Annotated[int, Meta(ge=0, le=CELLS)]
Spans = list[tuple[_Cell, _Cell]]


class Compare(Message):
    spans: Spans


class Sums(Message):
    watermark: int
    digests_and_sizes: list[tuple[int, int]]


class Fetch(Message):
    spans: Spans
    cursor: bytes
    digests_held: list[int]
    bytes_max: int


class Fetched(Message):
    rows: list[Row]
    cursor: bytes | None  # Where to go on, if anywhere.


# Durable, so that the source has stored the epoch: no write of an older one can slip in afterwards.
ROOT = Method("root", Compare, bytes, same_epoch=True, durable=True, bulk=True, timeout_s=5)
SUMS = Method("sums", Compare, Sums, same_epoch=True, durable=True, bulk=True, timeout_s=5)
FETCH = Method("fetch", Fetch, Fetched, same_epoch=True, bulk=True, timeout_s=5)
# The same from a damaged node, which gives what it can read and vouches for nothing.
SUMS_LEFT = Method("sums_left", Compare, Sums, same_epoch=True, durable=True, bulk=True, timeout_s=5)
FETCH_LEFT = Method("fetch_left", Fetch, Fetched, same_epoch=True, bulk=True, timeout_s=5)


class _Source(NamedTuple):
    node: NodeId
    epoch: int
    tries: int = 1
    damaged: bool = False


class Reconciler:
    def __init__(self, mesh: Mesh, records: RecordStore, pacer: Pacer) -> None:
        self._membership, self._peers = mesh.membership, mesh.peers
        self._records = records
        self._pacer = pacer
        self._peers.serve(ROOT, self._on_root)
        self._peers.serve(SUMS, partial(self._on_sums, vouch=True))
        self._peers.serve(FETCH, partial(self._on_fetch, vouch=True))
        self._peers.serve(SUMS_LEFT, partial(self._on_sums, vouch=False))
        self._peers.serve(FETCH_LEFT, partial(self._on_fetch, vouch=False))

    async def agrees(self, peer: NodeId, spans: list[Span], epoch: int) -> bool:
        return await self._peers.ask(peer, ROOT, Compare(spans), epoch=epoch) == self._records.tree.root(
            spans
        )

    async def size_at(self, peer: NodeId, spans: list[Span], epoch: int) -> int:
        sums = await self._peers.ask(peer, SUMS, Compare(spans), epoch=epoch)
        return sum(size for _, size in sums.digests_and_sizes)

    async def pull(
        self,
        peer: NodeId,
        spans: list[Span],
        epoch: int,
        throttle: Throttle,
        *,
        polite: bool = False,
        tries: int = 1,
        damaged: bool = False,
        only: Callable[[bytes], bool] | None = None,
    ) -> int:
        """Return how many records were fetched. A polite pull rests as long as it works.

        Each call gets `tries`. That matters where the peer's copies are stale: they differ again when
        compared, so a new pull would fetch them all once more. Records that `only` rejects are not stored.
        """
        source, fetched = _Source(peer, epoch, tries, damaged), 0
        async for group in self._differences(source, spans, held_here=False):
            fetched += await self._fetch(source, group, throttle, polite, only)
        return fetched

    def surplus(self, peer: NodeId, spans: list[Span], epoch: int) -> AsyncIterator[list[Span]]:
        """Small spans in which this node may hold records that the peer does not."""
        return self._differences(_Source(peer, epoch), spans, held_here=True)

    async def _differences(
        self, source: _Source, spans: list[Span], *, held_here: bool
    ) -> AsyncIterator[list[Span]]:
        """Groups of spans that differ and hold little here. Those that are empty on one side are left out."""
        unknown = spans[::-1]
        while unknown:
            batch, unknown = sorted(unknown[-SPANS_PER_CALL:]), unknown[:-SPANS_PER_CALL]
            sums = await self._ask(source, SUMS_LEFT if source.damaged else SUMS, Compare(batch))
            self._records.check_vouched([])
            self._records.raise_watermark(sums.watermark)
            groups, finer = self._compare(batch, sums, held_here)
            unknown += finer
            for group in groups:
                yield group

    async def _ask(self, source: _Source, method: Method[Request, Reply], request: Request) -> Reply:
        for _ in range(source.tries - 1):
            try:
                return await self._peers.ask(source.node, method, request, epoch=source.epoch)
            except CallFailed as failure:
                if failure.reason not in (Reason.TIMEOUT, Reason.UNREACHABLE):
                    raise
            await asyncio.sleep(RETRY_S)
        return await self._peers.ask(source.node, method, request, epoch=source.epoch)

    def _compare(self, spans: list[Span], sums: Sums, held_here: bool) -> tuple[list[list[Span]], list[Span]]:
        """Groups to compare record by record, and spans to compare more finely."""
        tree = self._records.tree
        groups: list[list[Span]] = []
        finer: list[Span] = []
        room = 0
        for span, (digest, size) in zip(spans, sums.digests_and_sizes, strict=True):
            if not (size or held_here) or digest == tree.digests.over(span):
                continue
            held_bytes = tree.sizes.over(span)
            if held_bytes > LISTED_BYTES and span[1] - span[0] > 1:
                finer += split(span)
            elif held_bytes or not held_here:
                if room <= 0:
                    groups.append([])
                    room = LISTED_BYTES_PER_CALL
                groups[-1].append(span)
                room -= held_bytes
        return groups, finer

    async def _fetch(
        self,
        source: _Source,
        spans: list[Span],
        throttle: Throttle,
        polite: bool,
        only: Callable[[bytes], bool] | None,
    ) -> int:
        loop, count = asyncio.get_running_loop(), 0
        held, relist_at = self._listed(spans, b"")
        cursor: bytes | None = b""
        while cursor is not None:
            await self._pacer.rest()
            await throttle.wait()
            started = loop.time()
            if relist_at is not None and cursor >= relist_at:
                held, relist_at = self._listed(spans, cursor)
            digests = [digest for position, digest in held if position >= cursor]
            fetch = Fetch(spans, cursor, digests, throttle.chunk_bytes())
            fetched = await self._ask(source, FETCH_LEFT if source.damaged else FETCH, fetch)
            throttle.pay(sum(len(position) + len(record) for position, record in fetched.rows))
            self._membership.check_epoch(source.epoch)
            with self._pacer.working():
                rows = [row for row in fetched.rows if only(row[1])] if only else fetched.rows
                self._records.merge(rows)
            count, cursor = count + len(rows), fetched.cursor
            if polite:
                await asyncio.sleep(loop.time() - started)
        return count

    def _listed(self, spans: list[Span], cursor: bytes) -> tuple[list[tuple[bytes, int]], bytes | None]:
        """The digests of the next records held here. If more follow, also the position of the middle one."""
        scan = self.scan(spans, cursor)
        rows = first_batch(scan, LISTED_RECORDS_MAX, LISTED_BYTES_MAX)
        middle = rows[len(rows) // 2][0] if next(scan, None) else None
        return [(position, digest_of(position, record)) for position, record in rows], middle

    def scan(self, spans: list[Span], cursor: bytes) -> Iterator[Row]:
        """This node's records in the spans, from the cursor on."""
        for start, end in spans:
            if cursor < cell_start(end):
                yield from self._records.scan(max(cursor, cell_start(start)), cell_start(end))

    def _on_root(self, compare: Compare) -> bytes:
        self._records.check_vouched(compare.spans)
        return self._records.tree.root(compare.spans)

    def _on_sums(self, compare: Compare, *, vouch: bool) -> Sums:
        self._records.check_vouched(compare.spans if vouch else [])
        tree = self._records.tree
        return Sums(
            self._records.watermark, [(tree.digests.over(s), tree.sizes.over(s)) for s in compare.spans]
        )

    def _on_fetch(self, fetch: Fetch, *, vouch: bool) -> Fetched:
        """Records from the cursor on that the caller lacks."""
        self._records.check_vouched(fetch.spans if vouch else [])
        held, budget = set(fetch.digests_held), fetch.bytes_max
        rows: list[Row] = []
        scanned_bytes = 0
        for scanned, (position, record) in enumerate(self.scan(fetch.spans, fetch.cursor)):
            if budget <= 0 or scanned >= SCAN_RECORDS_MAX or scanned_bytes >= SCAN_BYTES_MAX:
                return Fetched(rows, position)
            scanned_bytes += len(record)
            if not held or digest_of(position, record) not in held:
                rows.append((position, record))
                budget -= len(position) + len(record)
        return Fetched(rows, None)
