"""Fetches from a peer whatever it holds in some spans and this node lacks.

Moves, anti-entropy and hand-overs all use this. Hash trees are compared first, so nothing is fetched
twice, and an interrupted transfer resumes from the data itself with no cursor to go stale.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import islice, pairwise
from typing import Annotated, Any

from msgspec import Meta

from cluster.errors import CallFailed, Reason
from cluster.membership.view import Membership
from cluster.moves.hashtree import digest_of
from cluster.moves.pacing import Courtesy
from cluster.moves.throttle import Throttle
from cluster.placement.ring import CELLS, NodeId, Span, cell_start
from cluster.ports import Entry, RecordStore
from cluster.rpc.peers import Method, Peers

_Cell = Annotated[int, Meta(ge=0, le=CELLS)]
Spans = list[tuple[_Cell, _Cell]]

# Durable, so that the source has stored the epoch: no write of an older one can slip in afterwards.
ROOT = Method("root", tuple[Spans], fenced=True, durable=True, bulk=True, timeout_s=5)
SUMS = Method("sums", tuple[Spans], fenced=True, durable=True, bulk=True, timeout_s=5)
FETCH = Method("fetch", tuple[Spans, bytes, list[int], int], fenced=True, bulk=True, timeout_s=5)

RETRY_S = 1.0
SPANS_PER_CALL = 128
SPLIT = 16
LISTED_BYTES = 32 << 10  # A span that holds less here is compared record by record.
LISTED_BYTES_PER_CALL = 256 << 10
LISTED_RECORDS_MAX = 8192
SCAN_BYTES_MAX = 1 << 20
SCAN_RECORDS_MAX = 1000


class Reconciler:
    def __init__(
        self, membership: Membership, peers: Peers, records: RecordStore, courtesy: Courtesy
    ) -> None:
        self._membership = membership
        self._peers = peers
        self._records = records
        self._courtesy = courtesy
        peers.serve(ROOT, lambda spans: records.tree.root(spans))
        peers.serve(SUMS, self._on_sums)
        peers.serve(FETCH, self._on_fetch)

    async def agrees(self, peer: NodeId, spans: list[Span], epoch: int) -> bool:
        root: bytes = await self._peers.ask(peer, ROOT, spans, epoch=epoch)
        return root == self._records.tree.root(spans)

    async def size_at(self, peer: NodeId, spans: list[Span], epoch: int) -> int:
        _, sums = await self._peers.ask(peer, SUMS, spans, epoch=epoch)
        return sum(size for _, size in sums)

    async def pull(
        self,
        peer: NodeId,
        spans: list[Span],
        epoch: int,
        throttle: Throttle,
        *,
        polite: bool = False,
        tries: int = 1,
    ) -> int:
        """Return how many records were fetched. A polite pull rests as long as it works.

        Each call gets `tries`. That matters where the peer's copies are stale: they differ again when
        compared, so a new pull would fetch them all once more.
        """
        ask = partial(self._ask, peer, epoch, tries)
        fetched, unknown = 0, spans[::-1]
        while unknown:
            batch, unknown = sorted(unknown[-SPANS_PER_CALL:]), unknown[:-SPANS_PER_CALL]
            watermark, sums = await ask(SUMS, batch)
            self._records.raise_watermark(watermark)
            groups, finer = self._differences(batch, sums)
            unknown += finer
            for group in groups:
                fetched += await self._fetch(ask, group, epoch, throttle, polite)
        return fetched

    async def _ask(self, peer: NodeId, epoch: int, tries: int, method: Method, *args: Any) -> Any:
        for _ in range(tries - 1):
            try:
                return await self._peers.ask(peer, method, *args, epoch=epoch)
            except CallFailed as failure:
                if failure.reason not in (Reason.TIMEOUT, Reason.UNREACHABLE):
                    raise
            await asyncio.sleep(RETRY_S)
        return await self._peers.ask(peer, method, *args, epoch=epoch)

    def _differences(
        self, spans: list[Span], sums: list[tuple[int, int]]
    ) -> tuple[list[list[Span]], list[Span]]:
        """Where the peer differs: groups of spans that hold little here, and spans to compare more finely."""
        tree = self._records.tree
        groups: list[list[Span]] = []
        finer: list[Span] = []
        room = 0
        for span, (digest, size) in zip(spans, sums, strict=True):
            if not size or digest == tree.digests.over(span):
                continue
            held_bytes = tree.sizes.over(span)
            if held_bytes > LISTED_BYTES and span[1] - span[0] > 1:
                finer += _split(span)
                continue
            if room <= 0:
                groups.append([])
                room = LISTED_BYTES_PER_CALL
            groups[-1].append(span)
            room -= held_bytes
        return groups, finer

    async def _fetch(
        self,
        ask: Callable[..., Awaitable[Any]],
        spans: list[Span],
        epoch: int,
        throttle: Throttle,
        polite: bool,
    ) -> int:
        loop, fetched = asyncio.get_running_loop(), 0
        held = [(at, digest_of(at, record)) for at, record in islice(self._scan(spans), LISTED_RECORDS_MAX)]
        cursor: bytes | None = b""
        while cursor is not None:
            await self._courtesy.rest()
            await throttle.wait()
            started = loop.time()
            digests = [digest for position, digest in held if position >= cursor]
            entries, cursor = await ask(FETCH, spans, cursor, digests, throttle.chunk_bytes())
            throttle.pay(sum(len(position) + len(record) for position, record in entries))
            self._membership.check_epoch(epoch)
            with self._courtesy.working():
                self._records.merge(entries)
            fetched += len(entries)
            if polite:
                await asyncio.sleep(loop.time() - started)
        return fetched

    def _scan(self, spans: list[Span], cursor: bytes = b"") -> Iterator[Entry]:
        for start, end in spans:
            if cursor < cell_start(end):
                yield from self._records.scan(max(cursor, cell_start(start)), cell_start(end))

    def _on_sums(self, spans: list[Span]) -> tuple[int, list[tuple[int, int]]]:
        tree = self._records.tree
        return self._records.watermark, [(tree.digests.over(span), tree.sizes.over(span)) for span in spans]

    def _on_fetch(
        self, spans: list[Span], cursor: bytes, digests: list[int], budget: int
    ) -> tuple[list[Entry], bytes | None]:
        """Records from `cursor` on that the caller lacks, and where to go on, if anywhere."""
        held = set(digests)
        entries: list[Entry] = []
        scanned_bytes = 0
        for scanned, (position, record) in enumerate(self._scan(spans, cursor)):
            if budget <= 0 or scanned >= SCAN_RECORDS_MAX or scanned_bytes >= SCAN_BYTES_MAX:
                return entries, position
            scanned_bytes += len(record)
            if not held or digest_of(position, record) not in held:
                entries.append((position, record))
                budget -= len(position) + len(record)
        return entries, None


def _split(span: Span) -> list[Span]:
    start, end = span
    return list(pairwise(sorted({start + (end - start) * part // SPLIT for part in range(SPLIT + 1)})))
