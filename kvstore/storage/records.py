"""This node's own copy of the records, in ring order, with its hash tree and its list of what to purge."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from cluster.errors import CallFailed, Reason
from cluster.moves.hashtree import HashTree, digest_of
from cluster.placement.ring import cell_at
from cluster.ports import Entry
from kvstore.model.encoding import LIVE, UNTIDY, decode, flags_of, has_dead_entries, merge_encoded
from kvstore.storage.disk import DUE, RECORDS, Change
from kvstore.storage.store import Store
from kvstore.storage.treelog import TreeLog

_MASK = (1 << 64) - 1

Edit = tuple[bytes, bytes | None, bytes | None]  # A position, the record there, and the one to put there.


def check_entries(entries: Sequence[Entry]) -> None:
    """Keep what this release cannot read out of the store."""
    try:
        for position, record in entries:
            if len(position) <= 8:
                raise ValueError("a position has no key")
            decode(record)
    except ValueError as error:
        raise CallFailed(Reason.BAD_CALL, str(error)) from error


class Records:
    def __init__(self, store: Store, now_ms: Callable[[], int]) -> None:
        self._store = store
        self._now_ms = now_ms
        self._log = TreeLog(store)
        self.watermark = int.from_bytes(store.load("watermark") or b"")  # The highest stamp ever purged.
        self.reloads = 0  # Each may have lost records that others still hold.
        self.freed_bytes = 0
        store.on_reload(self._reload)

    @property
    def tree(self) -> HashTree:
        return self._log.tree

    @property
    def live_keys(self) -> int:
        return self._log.live_keys

    def raise_watermark(self, watermark: int) -> None:
        if watermark > self.watermark:
            self.watermark = watermark
            self._store.save("watermark", watermark.to_bytes(8))

    def get(self, position: bytes) -> bytes | None:
        return self._store.get(RECORDS + position)

    def scan(self, start: bytes, end: bytes) -> Iterator[Entry]:
        return self._store.scan(RECORDS, start, end)

    def untidy(self, start: bytes) -> Iterator[tuple[bytes, int]]:
        """Positions with something to purge, each with the time from which its grace period counts."""
        return ((position, int.from_bytes(since)) for position, since in self._store.scan(DUE, start))

    def merge(self, entries: Sequence[Entry]) -> None:
        check_entries(entries)
        get = self._store.get
        latest: dict[bytes, bytes] = {}
        edits: list[Edit] = []
        for position, record in entries:
            old = latest.get(position) or get(RECORDS + position)
            new = record if old is None else merge_encoded(old, record)
            if new != old:
                latest[position] = new
                edits.append((position, old, new))
        self.apply(edits)

    def discard(self, entries: Sequence[Entry]) -> None:
        self.apply([(position, record, None) for position, record in entries])

    def wipe(self) -> None:
        self._store.wipe()

    def apply(self, edits: Iterable[Edit]) -> None:
        changes: list[Change] = []
        words: list[int] = []
        live_keys = self._log.live_keys
        for position, old, new in edits:
            changes.append((RECORDS + position, new))
            digest = size = old_flags = new_flags = 0
            if new is not None:
                digest, size, new_flags = digest_of(position, new), len(position) + len(new), flags_of(new)
            if old is not None:
                digest = (digest - digest_of(position, old)) & _MASK
                size -= len(position) + len(old)
                old_flags = flags_of(old)
                if size < 0 and not new_flags & LIVE:
                    self.freed_bytes -= size
            words += (cell_at(position), digest, size & _MASK)
            live_keys += (new_flags & LIVE) - (old_flags & LIVE)
            if new_flags & UNTIDY:
                changes.append((DUE + position, self._untidy_since(position, new).to_bytes(8)))
            elif old_flags & UNTIDY:
                changes.append((DUE + position, None))
        if changes:
            self._log.commit(changes, words, live_keys)

    def _untidy_since(self, position: bytes, data: bytes | None) -> int:
        record, now_ms = decode(data), self._now_ms()
        times = [version.expires_ms for version in record.versions if version.expires_ms > 0]
        if record.versions and has_dead_entries(record):
            # Later writes do not restart the wait, or a key in daily use would never be pruned.
            due = self._store.get(DUE + position)
            times.append(min(now_ms, int.from_bytes(due)) if due else now_ms)
        return min(times, default=now_ms)

    def _reload(self) -> None:
        self.reloads += 1
        self._log = TreeLog(self._store)
