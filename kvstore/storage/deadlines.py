"""The records and hints whose values expire, in the order of their deadlines. It is kept from level 2 on."""

from collections.abc import Callable, Iterator
from math import inf

from kvstore.model.encoding import first_deadline
from kvstore.storage.disk import DEADLINES, KeyWrite
from kvstore.storage.store import Store

_TIME_BYTES = 8


class Deadlines:
    """The index of deadlines. An entry may outlive its value, which costs one look when it is due."""

    def __init__(self, store: Store, is_kept: Callable[[], bool]) -> None:
        self._store = store
        self._is_kept = is_kept
        self._earliest_ms: float = 0  # No entry is earlier, so a scan need not pass what was deleted.
        store.on_reload(self._reload)

    def add_changes(
        self, changes: list[KeyWrite], stored_at: bytes, old: bytes | None, new: bytes | None
    ) -> None:
        was, now = first_deadline(old), first_deadline(new)
        if was == now or not self._is_kept():
            return
        if was:
            changes.append((_entry(was, stored_at), None))
        if now:
            changes.append((_entry(now, stored_at), b""))
            self._earliest_ms = min(self._earliest_ms, now)

    def due(self, until_ms: int) -> Iterator[tuple[int, bytes]]:
        """Each deadline, with where its value is stored."""
        if self._earliest_ms > until_ms:
            return
        earliest_ms = inf
        for entry, _ in self._store.scan(DEADLINES, int(self._earliest_ms).to_bytes(_TIME_BYTES)):
            deadline_ms = int.from_bytes(entry[:_TIME_BYTES])
            self._earliest_ms = earliest_ms = min(earliest_ms, deadline_ms)
            if deadline_ms > until_ms:
                return
            yield deadline_ms, entry[_TIME_BYTES:]
        self._earliest_ms = earliest_ms

    def forget(self, entries: list[tuple[int, bytes]]) -> None:
        self._store.write([(_entry(*entry), None) for entry in entries])

    def _reload(self) -> None:
        self._earliest_ms = 0


def _entry(deadline_ms: int, stored_at: bytes) -> bytes:
    return DEADLINES + deadline_ms.to_bytes(_TIME_BYTES) + stored_at
