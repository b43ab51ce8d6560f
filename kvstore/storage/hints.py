"""Records that this node keeps for owners that missed them, within a limit on their total size."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

import msgspec

from cluster.errors import CallFailed, Reason
from cluster.moves.records import Row, first_batch
from cluster.placement.ring import CELLS, NodeId, cell_start
from kvstore.model.encoding import highest_stamp, holds_a_value, merge_encoded
from kvstore.storage.damage import Damage
from kvstore.storage.deadlines import Deadlines
from kvstore.storage.disk import HINT_TOTALS, HINTS, KeyWrite
from kvstore.storage.records import check_rows
from kvstore.storage.store import NO_ROOM, Store

Hint = tuple[NodeId, bytes, bytes]  # The target, the position and the record.
RECOUNT_RECORDS = 2000
RECOUNT_BYTES = 4 << 20

_TARGET_BYTES = 8
_Totals = tuple[dict[NodeId, int], int]


def _key(target: NodeId, position: bytes) -> bytes:
    return HINTS + target.to_bytes(_TARGET_BYTES) + position


def target_and_position(key: bytes) -> tuple[NodeId, bytes]:
    """The parts of a hint's stored key, which is given without the byte of its space."""
    return int.from_bytes(key[:_TARGET_BYTES]), key[_TARGET_BYTES:]


class Hints:
    """The stored hints. From damage until their recount there seem to be none, and none can be added."""

    def __init__(self, store: Store, damage: Damage, deadlines: Deadlines, bytes_max: int) -> None:
        self._store = store
        self._damage = damage
        self._deadlines = deadlines
        self._bytes_max = bytes_max
        self.counts: dict[NodeId, int] = {}
        self.size_bytes = 0
        self._recounted: _Totals = ({}, 0)
        self._recount_from = b""
        self._reload()
        store.on_reload(self._reload)

    def add(self, rows: Sequence[Row], targets: Sequence[NodeId]) -> None:
        check_rows(rows)
        if self._store.is_full() and any(holds_a_value(record) for _, record in rows):
            raise CallFailed(Reason.STORAGE, NO_ROOM)
        if (
            self.size_bytes + len(targets) * sum(len(at) + len(record) for at, record in rows)
            > self._bytes_max
        ):
            raise CallFailed(Reason.BUSY, "its space for hints is full")
        self.exchange([], [(target, *entry) for target in targets for entry in rows])

    def get(self, position: bytes) -> bytes | None:
        """All that is held for a key, whoever it is meant for."""
        held = [record for target in self.counts if (record := self._store.get(_key(target, position)))]
        return reduce(merge_encoded, held) if held else None

    def scan(self, target: NodeId, start: bytes) -> Iterator[Row]:
        return self._store.scan(_key(target, b""), start, cell_start(CELLS))

    def exchange(self, delivered: Iterable[Hint], added: Iterable[Hint]) -> None:
        """In one atomic write, drop hints that have not changed since they were read, and add others."""
        self._damage.check_counted()
        counts, size = dict(self.counts), self.size_bytes
        changes: dict[bytes, bytes | None] = {}
        deadlines: list[KeyWrite] = []
        for target, position, record in delivered:
            if self._store.get(key := _key(target, position)) == record:
                changes[key] = None
                self._deadlines.add_changes(deadlines, key, record, None)
                counts[target] -= 1
                size -= len(position) + len(record)
        for target, position, record in added:
            key = _key(target, position)
            old = changes[key] if key in changes else self._store.get(key)
            new = changes[key] = merge_encoded(old, record)
            self._deadlines.add_changes(deadlines, key, old, new)
            counts[target] = counts.get(target, 0) + (old is None)
            size += len(new) - len(old) if old else len(position) + len(new)
        if changes:
            counts = {target: count for target, count in counts.items() if count}
            self._store.write(
                [*changes.items(), *deadlines, (HINT_TOTALS, msgspec.msgpack.encode((counts, size)))]
            )
            self.counts, self.size_bytes = counts, size

    def recount_some(self, watermark: int) -> bool:
        """Count the next hints. Returns whether all is done.

        Damage may have brought back one that was delivered long ago. If its key has since been purged, it
        would revive it. So where keys were lost, hints no newer than the `watermark` are dropped.
        """
        counts, size = self._recounted
        rows = first_batch(self._store.scan(HINTS, self._recount_from), RECOUNT_RECORDS, RECOUNT_BYTES)
        if not rows:
            self._store.write([(HINT_TOTALS, msgspec.msgpack.encode(self._recounted))])
            self.counts, self.size_bytes = self._recounted
            return True
        ghosts = {
            key
            for key, data in rows
            if highest_stamp(data) <= watermark and self._damage.has_lost(HINTS + key)
        }
        self._store.write([(HINTS + key, None) for key in sorted(ghosts)])
        for key, record in rows:
            if key not in ghosts:
                target, position = target_and_position(key)
                counts[target] = counts.get(target, 0) + 1
                size += len(position) + len(record)
        self._recounted, self._recount_from = (counts, size), rows[-1][0] + b"\0"
        return False

    def _reload(self) -> None:
        self._recounted, self._recount_from = ({}, 0), b""
        try:
            self._damage.check_counted()
            stored = self._store.get(HINT_TOTALS)
        except CallFailed as failure:
            if failure.reason != Reason.DAMAGED:
                raise
            self._damage.set_uncounted(True)
            stored = None
        self.counts, self.size_bytes = msgspec.msgpack.decode(stored, type=_Totals) if stored else ({}, 0)
