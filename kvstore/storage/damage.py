"""What this node doubts after damage to its files. The named values hold it, as they have two copies.

A record in a doubted cell may be missing, or be an older one. Such a cell still takes writes, but the
node answers no question about it until `healing/mending.py` has refilled it.
"""

import logging
from bisect import bisect_right
from collections.abc import Callable, Sequence

import msgspec

from cluster.errors import CallFailed, Reason
from cluster.placement.ring import CELLS, Span, cell_of_bound, joined, overlap, without
from kvstore.model.stats import Stats
from kvstore.storage.disk import AFTER_SPACE, RECORDS, KeyRange, Loss, end_of
from kvstore.storage.store import Store

log = logging.getLogger(__name__)


class _Doubts(msgspec.Struct):
    cause: str | None = None  # Of the latest damage, also once it is mended.
    spans: list[Span] = []
    cells_at_most: int = 0  # How many were doubted before mending began.
    ranges: list[KeyRange] = []  # The keys that were lost, until the recount ends.
    uncounted: bool = False  # Whether the hash tree and the totals of the hints must be worked out again.


class Damage:
    def __init__(self, store: Store, stats: Stats, now_s: Callable[[], float]) -> None:
        self._store = store
        self._now_s = now_s
        stored = store.load("doubts")
        self._set(msgspec.msgpack.decode(stored, type=_Doubts) if stored else _Doubts())
        self.spans_mended = 0
        self.found_at = now_s()  # Or when the node started, if that is later.
        stats.damage_found += bool(store.load("loss"))  # Found and salvaged before there was a store.
        self._take_loss()
        store.on_reload(self._take_loss)

    @property
    def cause(self) -> str | None:
        return self._store.damage or self._doubts.cause

    @property
    def pending(self) -> bool:
        return bool(self.spans or self.uncounted or self._store.damage)

    @property
    def share_doubted(self) -> float:
        return _cells(self.spans) / CELLS

    @property
    def share_mended(self) -> float:
        if self._store.damage or self.uncounted:
            return 0
        return 1 - _cells(self.spans) / max(1, self._doubts.cells_at_most)

    def doubts(self, cell: int) -> bool:
        index = bisect_right(self.spans, (cell, CELLS)) - 1
        return index >= 0 and cell < self.spans[index][1]

    def has_lost(self, key: bytes) -> bool:
        return any(start <= key < end for start, end in self._doubts.ranges)

    def check_counted(self) -> None:
        if self.uncounted:
            raise refusal()

    def check_spans(self, spans: Sequence[Span]) -> None:
        if self.spans and overlap(spans, self.spans):
            raise refusal()

    def set_uncounted(self, uncounted: bool) -> None:
        ranges = self._doubts.ranges if uncounted else []
        self._save(msgspec.structs.replace(self._doubts, uncounted=uncounted, ranges=ranges))

    def vouch_for(self, spans: Sequence[Span]) -> None:
        self.spans_mended += len(spans)
        self._save(msgspec.structs.replace(self._doubts, spans=without(self.spans, spans)))

    def _take_loss(self) -> None:
        stored = self._store.load("loss")
        if not stored:
            return
        loss, spans = msgspec.msgpack.decode(stored, type=Loss), self.spans
        for span in filter(None, map(_cells_of, loss.ranges)):
            spans = joined(sorted([*without(spans, [span]), span]))
        self._save(_Doubts(loss.cause, spans, _cells(spans), [*self._doubts.ranges, *loss.ranges], True))
        self._store.save("loss", b"")
        self.found_at = self._now_s()
        log.warning(
            "damage (%s) may have cost keys in %.3g%% of the ring", loss.cause, 100 * self.share_doubted
        )

    def _save(self, doubts: _Doubts) -> None:
        self._set(doubts)
        self._store.save("doubts", msgspec.msgpack.encode(doubts))

    def _set(self, doubts: _Doubts) -> None:
        self._doubts = doubts
        self.spans, self.uncounted = doubts.spans, doubts.uncounted


def refusal() -> CallFailed:
    return CallFailed(Reason.DAMAGED, "it is mending that part of its data")


def _cells(spans: Sequence[Span]) -> int:
    return sum(end - start for start, end in spans)


def _cells_of(keys: KeyRange) -> Span | None:
    start, end = keys
    if end <= RECORDS or start >= end_of(RECORDS):
        return None
    first = cell_of_bound(start[AFTER_SPACE]) if start > RECORDS else 0
    return first, cell_of_bound(end[AFTER_SPACE]) + 1 if end < end_of(RECORDS) else CELLS
