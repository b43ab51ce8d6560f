"""Records that this node keeps for owners that missed them, within a limit on their total size."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

import msgspec

from cluster.errors import CallFailed, Reason
from cluster.placement.ring import CELLS, NodeId, cell_start
from cluster.ports import Entry
from kvstore.model.encoding import merge_encoded
from kvstore.storage.disk import HINT_TOTALS, HINTS
from kvstore.storage.records import check_entries
from kvstore.storage.store import Store

Hint = tuple[NodeId, bytes, bytes]  # The target, the position and the record.
_Totals = tuple[dict[NodeId, int], int]


def _key(target: NodeId, position: bytes) -> bytes:
    return HINTS + target.to_bytes(8) + position


class Hints:
    def __init__(self, store: Store, bytes_max: int) -> None:
        self._store = store
        self._bytes_max = bytes_max
        self.counts: dict[NodeId, int] = {}
        self.size_bytes = 0
        self._reload()
        store.on_reload(self._reload)

    def add(self, entries: Sequence[Entry], targets: Sequence[NodeId]) -> None:
        check_entries(entries)
        if (
            self.size_bytes + len(targets) * sum(len(at) + len(record) for at, record in entries)
            > self._bytes_max
        ):
            raise CallFailed(Reason.BUSY, "its space for hints is full")
        self.exchange([], [(target, *entry) for target in targets for entry in entries])

    def get(self, position: bytes) -> bytes | None:
        """All that is held for a key, whoever it is meant for."""
        held = [record for target in self.counts if (record := self._store.get(_key(target, position)))]
        return reduce(merge_encoded, held) if held else None

    def scan(self, target: NodeId, start: bytes) -> Iterator[Entry]:
        return self._store.scan(_key(target, b""), start, cell_start(CELLS))

    def exchange(self, delivered: Iterable[Hint], added: Iterable[Hint]) -> None:
        """In one atomic write, drop hints that have not changed since they were read, and add others."""
        counts, size = dict(self.counts), self.size_bytes
        changes: dict[bytes, bytes | None] = {}
        for target, position, record in delivered:
            if self._store.get(key := _key(target, position)) == record:
                changes[key] = None
                counts[target] -= 1
                size -= len(position) + len(record)
        for target, position, record in added:
            key = _key(target, position)
            old = changes[key] if key in changes else self._store.get(key)
            new = changes[key] = merge_encoded(old, record)
            counts[target] = counts.get(target, 0) + (old is None)
            size += len(new) - len(old) if old else len(position) + len(new)
        if changes:
            counts = {target: count for target, count in counts.items() if count}
            self._store.write([*changes.items(), (HINT_TOTALS, msgspec.msgpack.encode((counts, size)))])
            self.counts, self.size_bytes = counts, size

    def _reload(self) -> None:
        stored = self._store.get(HINT_TOTALS)
        self.counts, self.size_bytes = msgspec.msgpack.decode(stored, type=_Totals) if stored else ({}, 0)
