"""The keys that have a value, a lock or an open proposal here, in the order of their bytes.

It is kept from level 2 on. A write changes it only when a key appears or goes, or stops being plain. Older
records are added in the background.
"""

from collections.abc import Callable, Iterator
from functools import cache

from cluster.moves.records import first_batch
from cluster.placement.ring import CELLS, cell_at, cell_start, key_at
from kvstore.model.encoding import FLAGS_AT, HAS_PURGEABLE, HELD, LIVE, PLAIN, is_occupied
from kvstore.model.key_spaces import is_ledger
from kvstore.storage.damage import Damage
from kvstore.storage.deadlines import Deadlines
from kvstore.storage.disk import INDEX, MARKS, RECORDS, KeyWrite
from kvstore.storage.store import Store

BUILT_BELOW = MARKS + b"index"  # A position.
BUILD_RECORDS = 1000
BUILD_BYTES = 2 << 20
_END = cell_start(CELLS)

PLAIN_VALUE = b""  # An overwrite with no deadline. Any merge of such records has a value.


@cache
def entry_for(flags: int) -> bytes | None:
    if not (is_occupied(flags) or flags & HELD):
        return None
    return PLAIN_VALUE if flags & (PLAIN | HAS_PURGEABLE) == PLAIN else b"?"


class KeyIndex:
    def __init__(
        self, store: Store, damage: Damage, deadlines: Deadlines, is_kept: Callable[[], bool]
    ) -> None:
        self._store, self._damage, self._deadlines = store, damage, deadlines
        self._is_kept = is_kept
        self.share_built = 0.0

    def build_some(self) -> bool:
        """Add the next records, and their deadlines. Returns whether the index is whole."""
        self._damage.check_counted()
        if not self._is_kept():
            return False
        built_below = self._store.get(BUILT_BELOW) or b""
        if built_below != _END:
            rows = first_batch(self._store.scan(RECORDS, built_below), BUILD_RECORDS, BUILD_BYTES)
            changes: list[KeyWrite] = []
            for position, record in rows:
                if record[FLAGS_AT] & LIVE and not is_ledger(key_at(position)):
                    changes.append((INDEX + key_at(position), entry_for(record[FLAGS_AT])))
                    self._deadlines.add_changes(changes, RECORDS + position, None, record)
            built_below = rows[-1][0] + b"\0" if rows else _END
            self._store.write([*changes, (BUILT_BELOW, built_below)])
        self.share_built = 1 if built_below == _END else min(0.9999, cell_at(built_below) / CELLS)
        return built_below == _END

    def entries(self, start: bytes, end: bytes, descending: bool) -> Iterator[tuple[bytes, bytes]]:
        return self._store.scan(INDEX, start, end, descending)
