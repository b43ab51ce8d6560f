"""What this node derives from its own items: each table's totals, and the items in the order of their TTL.

Both change in the same atomic write as the records, so a crash cannot part them.
"""

from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from math import ceil

import msgspec

from cluster.placement.ring import key_at, position_of
from kvstore.model.encoding import FLAGS_AT, decode, is_occupied
from kvstore.storage.disk import ITEM_DEADLINES, MARKS, TABLE_TOTALS, KeyWrite
from kvstore.storage.records import Edit, Records
from kvstore.storage.store import Store
from kvstore.tables.data.keys import HASHES, ID_BYTES, ID_PART, after_all_with, start_of
from kvstore.tables.data.stored import Stored, stored_in
from kvstore.tables.data.values import attributes_in
from kvstore.tables.requests import Totals

STEP_RECORDS = 300
STEP_BYTES = 2 << 20

_TTL_MARKS = MARKS + b"ttl"  # + a table's id.
_TIME_BYTES = 8


class _Watched(msgspec.Struct):
    """A table whose items' deadlines are kept."""

    attribute: str
    cursor: bytes | None  # The items from this key on are older than the mark, and have yet to be entered.


class Holdings:
    def __init__(self, store: Store, records: Records) -> None:
        self._store, self._records = store, records
        records.derive_from_tables = self._derive

    def totals(self, owner_id: bytes) -> Totals:
        self._records.check_vouched([])
        return self._stored_totals(owner_id)

    def ids(self) -> list[bytes]:
        """Those of the tables and indexes of which anything is held."""
        self._records.check_vouched([])
        return [owner_id for owner_id, _ in self._store.scan(TABLE_TOTALS)]

    def discard_some(self, owner_id: bytes) -> int:
        """Forget the next records of a table or an index that is gone. Returns how many there were."""
        rows = self._next_records(start_of(owner_id), start_of(owner_id, HASHES))
        self._records.discard([(position_of(key), record) for key, record in rows])
        return len(rows)

    def watch(self, attributes: dict[bytes, str]) -> None:
        """Keep the deadlines of these tables, each by its TTL attribute, and of no others."""
        self._records.check_vouched([])
        for table_id in [
            it for it, _ in self._store.scan(MARKS, _TTL_MARKS[1:], after_all_with(_TTL_MARKS[1:]))
        ]:
            watched = self._watched(table_id := table_id[-ID_BYTES:])
            if watched and watched.attribute != attributes.get(table_id):
                self._store.delete_ranges(
                    [(ITEM_DEADLINES + table_id, after_all_with(ITEM_DEADLINES + table_id))]
                )
                self._store.write([(_TTL_MARKS + table_id, None)])
        for table_id, attribute in attributes.items():
            if not self._watched(table_id):
                self._store.write([_mark(table_id, _Watched(attribute, start_of(table_id)))])

    def enter_some(self, table_id: bytes) -> bool:
        """Enter the next items that are older than the watch. Returns whether more may follow."""
        if not ((watched := self._watched(table_id)) and watched.cursor):
            return False
        rows = self._next_records(watched.cursor, start_of(table_id, HASHES))
        entries = (_entry(key, _item_in(record), watched.attribute) for key, record in rows)
        watched.cursor = rows[-1][0] + b"\0" if rows else None
        self._store.write([*((entry, b"") for entry in entries if entry), _mark(table_id, watched)])
        return bool(rows)

    def due(self, table_id: bytes, after: tuple[int, bytes], until_s: int) -> Iterator[tuple[int, bytes]]:
        """The deadlines in seconds, each with its item's key, that follow `after`."""
        start = table_id + after[0].to_bytes(_TIME_BYTES) + after[1] + b"\0"
        for entry, _ in self._store.scan(
            ITEM_DEADLINES, start, table_id + (until_s + 1).to_bytes(_TIME_BYTES)
        ):
            yield int.from_bytes(entry[ID_BYTES : ID_BYTES + _TIME_BYTES]), entry[ID_BYTES + _TIME_BYTES :]

    def item_at(self, key: bytes) -> Stored | None:
        return _item_in(self._records.get(position_of(key)))

    def _next_records(self, start: bytes, end: bytes) -> list[tuple[bytes, bytes]]:
        self._records.check_vouched([])
        rows, size = [], 0
        for key, _ in islice(self._records.index.entries(start, end, False), STEP_RECORDS):
            if record := self._records.get_unvouched(position_of(key)):
                rows.append((key, record))
                if (size := size + len(record)) >= STEP_BYTES:
                    break
        return rows

    def _derive(self, edits: list[Edit]) -> list[KeyWrite]:
        changes: list[KeyWrite] = []
        by_owner: dict[bytes, list[tuple[bytes, Stored | None, Stored | None]]] = defaultdict(list)
        for position, old, new in edits:
            if (before := _item_in(old)) != (after := _item_in(new)):
                by_owner[key_at(position)[ID_PART]].append((key_at(position), before, after))
        for owner_id, its in by_owner.items():
            (count, size), watched = self._stored_totals(owner_id), self._watched(owner_id)
            for key, before, after in its:
                count += bool(after) - bool(before)
                size += _size_of(key, after) - _size_of(key, before)
                if watched:
                    changes += _moved(
                        _entry(key, before, watched.attribute), _entry(key, after, watched.attribute)
                    )
            changes.append(
                (TABLE_TOTALS + owner_id, msgspec.msgpack.encode((count, size)) if count else None)
            )
        return changes

    def _stored_totals(self, owner_id: bytes) -> Totals:
        stored = self._store.get(TABLE_TOTALS + owner_id)
        return msgspec.msgpack.decode(stored, type=Totals) if stored else Totals()

    def _watched(self, table_id: bytes) -> _Watched | None:
        stored = self._store.get(_TTL_MARKS + table_id)
        return msgspec.msgpack.decode(stored, type=_Watched) if stored else None


def _mark(table_id: bytes, watched: _Watched) -> KeyWrite:
    return _TTL_MARKS + table_id, msgspec.msgpack.encode(watched)


def _item_in(record: bytes | None) -> Stored | None:
    """A row of an index has no value, and gives an empty item."""
    return stored_in(decode(record).versions) if record and is_occupied(record[FLAGS_AT]) else None


def _size_of(key: bytes, item: Stored | None) -> int:
    return item.size or len(key) if item else 0


def _entry(key: bytes, item: Stored | None, attribute: str) -> bytes | None:
    deadline = attributes_in(item.json, [attribute]).get(attribute) if item else None
    if not (isinstance(deadline, Decimal) and 0 < deadline < 1 << 62):
        return None
    return ITEM_DEADLINES + key[ID_PART] + ceil(deadline).to_bytes(_TIME_BYTES) + key


def _moved(old: bytes | None, new: bytes | None) -> list[KeyWrite]:
    return [] if old == new else [(entry, value) for entry, value in ((old, None), (new, b"")) if entry]
