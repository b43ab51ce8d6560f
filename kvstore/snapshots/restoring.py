"""Makes keys and tables what a snapshot has, a stretch at a time.

Each step compares the snapshot with the present and writes only the differences. So it needs no memory of
earlier steps, and any of them can be taken again.
"""

import asyncio
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

from msgspec import Struct

from cluster.tasks import all_ended
from kvstore.listing.by_key import AFTER_EVERY_KEY, Range
from kvstore.model.attempts import ClientAttempt
from kvstore.model.changes import new_version
from kvstore.model.key_spaces import FIRST_PLAIN_KEY, LOCK_PREFIX
from kvstore.model.problems import Problem, TableInUse, TableNotFound
from kvstore.model.versions import Version
from kvstore.replication.quorum import LINEARIZABLE
from kvstore.replication.writes import all_written
from kvstore.snapshots import pages, table_edits
from kvstore.snapshots.reading import SnapshotReader
from kvstore.tables.data.keys import HASHES, ID_BYTES, ID_PART, start_of
from kvstore.tables.data.schema import Table
from kvstore.tables.data.stored import stored_in
from kvstore.tables.data.values import attributes_in, item_from
from kvstore.tables.parts import Tables
from kvstore.tables.requests import ItemWrite, Kind
from kvstore.tables.writes import ITEMS_AT_ONCE

STEP_KEYS, STEP_ITEMS = 500, 2 * ITEMS_AT_ONCE
BUILD_POLL_S = 0.25

_INDEXES = b"\xff"  # The edge that follows a table's items. That of an item is longer.


class Scope(NamedTuple):
    """With neither a prefix nor a table, it is everything."""

    prefix: bytes | None = None
    table: str | None = None
    new_name: str | None = None


class Place(Struct, frozen=True, array_like=True):
    """Where a restore goes on. Plain keys come first, and then the tables by name."""

    table: str = ""
    edge: bytes | None = None  # In a table, None stands for its definition, which comes first.


class Changes(Struct):
    """How many keys and items a step has changed or would change, and what it does to whole tables."""

    created: int = 0
    changed: int = 0
    deleted: int = 0
    unchanged: int = 0
    expired: int = 0  # Those whose deadline in the snapshot has passed, and that are absent.
    tables: dict[str, table_edits.Fate] = {}

    def differs(self, wanted: object, held: object) -> bool:
        """Counts one key. An absent one is given as something false."""
        self.created += bool(wanted and not held)
        self.deleted += bool(held and not wanted)
        self.changed += bool(wanted and held and wanted != held)
        self.unchanged += bool(wanted and wanted == held)
        return wanted != held


class RestoreStep:
    """One request. It raises the `Problem` that it meets."""

    def __init__(
        self,
        tables: Tables,
        reader: SnapshotReader,
        scope: Scope,
        attempt: ClientAttempt | None,
        dry_run: bool,
    ) -> None:
        self._tables, self._registers, self._reader = tables, tables.registers, reader
        self._scope, self._attempt, self._is_dry = scope, attempt, dry_run
        self.changes = Changes()

    async def run(self, place: Place) -> Place | None:
        """Returns the next place, or None at the end."""
        if name := self._scope.table or place.table:
            edge = await self._restore_table(name, place.edge)
        else:
            edge = await self._restore_keys(place.edge or FIRST_PLAIN_KEY)
        if edge is not None:
            return Place(name, edge)
        following = await self._table_after(name) if self._scope == Scope() else None
        return Place(following) if following else None

    async def _restore_keys(self, start: bytes) -> bytes | None:
        prefix, now_ms = self._scope.prefix or b"", self._registers.now_ms()
        keys = Range(max(start, prefix, FIRST_PLAIN_KEY), prefix + AFTER_EVERY_KEY)
        then, edge = await self._reader.stretch(keys, STEP_KEYS)
        now, own_edge = await self._registers.scan(Range(keys.start, edge or keys.end), 2 * STEP_KEYS)
        edge, writes = own_edge or edge, {}
        for key in _keys_below(edge, then, now):
            old, held = then[key].versions if key in then else [], now.get(key, [])
            wanted = [version for version in old if not version.expired(now_ms)]
            if _is_a_lock(key, old + held):
                self.changes.unchanged += 1
            elif old and not (wanted or held):
                self.changes.expired += 1
            elif self.changes.differs(_contents(wanted), _contents(held)):
                writes[key] = [_anew(version) for version in wanted]
        if not self._is_dry:
            for key in (key for key, versions in writes.items() if versions):
                self._registers.check_room(key, LINEARIZABLE)
            await all_written(
                [self._registers.start_write(*write, self._attempt) for write in writes.items()]
            )
        return edge

    async def _restore_table(self, name: str, edge: bytes | None) -> bytes | None:
        """The edge is the part of an item's key that follows its table's id."""
        then, target = await pages.table_in(self._reader, name), self._scope.new_name or name
        origin = self._reader.snapshot.id + name.encode() if self._scope.new_name else b""
        held = await self._held(target)
        if not then and (origin or (not held and self._scope.table)):
            raise TableNotFound(f"the snapshot {self._reader.snapshot.name} has no table {name}")
        if held and origin and held.restored_from != origin:
            raise TableInUse(f"there is a table {target} already", "choose another name, or delete it first")
        wanted = then and table_edits.named(then, target, origin)
        if edge is None or not wanted:
            return await self._restore_definition(target, wanted, held)
        fits = held if held and table_edits.has_the_keys_of(wanted, held) else None
        if not (fits or self._is_dry):
            raise TableInUse(f"the table {target} has been deleted meanwhile", "run the restore again")
        following = None if edge == _INDEXES else await self._restore_items(wanted, fits, edge)
        return following if following or self._is_dry else await self._add_indexes(wanted)

    async def _restore_definition(self, name: str, wanted: Table | None, held: Table | None) -> bytes | None:
        if fate := table_edits.fate_of(wanted, held):
            self.changes.tables[name] = fate
        if held and fate in ("deleted", "replaced"):
            table_edits.check_unprotected(held)
            [described] = await self._tables.census.describe([held])
            self.changes.deleted += described.totals[held.layout.id].items
        if fate and not self._is_dry:
            self._check_in_time()
            rng, now_ms = self._registers.rng, self._registers.now_ms()
            await self._tables.catalog.change(name, partial(table_edits.restored, wanted, rng, now_ms))
        return b"" if wanted else None

    async def _restore_items(self, wanted: Table, held: Table | None, start: bytes) -> bytes | None:
        then, edge = await self._reader.stretch(_items(wanted, start), STEP_ITEMS)
        edge, now = edge and edge[ID_PART.stop :], {}
        if held:
            values, own_edge = await self._registers.scan(_items(held, start, edge), 2 * STEP_ITEMS)
            now = {key[ID_PART.stop :]: stored_in(versions).json for key, versions in values.items()}
            edge = own_edge[ID_PART.stop :] if own_edge else edge
        old = {key[ID_PART.stop :]: stored_in(reading.versions).json for key, reading in then.items()}
        writes = [
            ItemWrite(wanted.name, Kind.PUT, item_from(old[key]), is_older_than_its_indexes=True)
            if old.get(key)
            else ItemWrite(wanted.name, Kind.DELETE, attributes_in(now[key], wanted.layout.keys.names))
            for key in _keys_below(edge, old, now)
            if self.changes.differs(old.get(key, b""), now.get(key, b"")) and not self._is_dry
        ]
        for first in range(0, len(writes), ITEMS_AT_ONCE):
            self._check_in_time()
            lookup, write = await self._tables.catalog.look_up(wanted.name), self._tables.writer.write
            part = writes[first : first + ITEMS_AT_ONCE]
            for outcome in await all_ended(Problem, [write(it, None, lookup) for it in part]):
                if isinstance(outcome, Problem):
                    raise outcome
        return edge

    async def _add_indexes(self, wanted: Table) -> bytes | None:
        """A table builds one at a time, so this is asked for until all are there."""
        self._check_in_time()
        edit = partial(table_edits.with_the_next_index, wanted, self._registers.rng.randbytes(ID_BYTES))
        if not (await self._tables.catalog.change(wanted.name, edit)).build:
            return None
        await asyncio.sleep(BUILD_POLL_S)
        return _INDEXES

    async def _held(self, name: str) -> Table | None:
        try:
            return (await self._tables.catalog.look_up(name)).table
        except TableNotFound:
            return None

    async def _table_after(self, name: str) -> str | None:
        listings = pages.tables_in(self._reader, name), self._tables.catalog.tables(name)
        return min([table.name for it in listings if (table := await anext(it, None))], default=None)

    def _check_in_time(self) -> None:
        if self._attempt:
            self._attempt.check_stamp(1000 * self._registers.now_ms())


def _keys_below(edge: bytes | None, *listings: Iterable[bytes]) -> Iterator[bytes]:
    return (key for key in sorted(set(chain(*listings))) if edge is None or key < edge)


def _items(table: Table, start: bytes, end: bytes | None = None) -> Range:
    head = start_of(table.layout.id)[: ID_PART.stop]
    return Range(head + start, head + end if end else start_of(table.layout.id, HASHES))


def _is_a_lock(key: bytes, versions: list[Version]) -> bool:
    return key.startswith(LOCK_PREFIX.encode()) and any(version.expires_ms for version in versions)


def _contents(versions: list[Version]) -> list[tuple[bytes, str, str, int]]:
    return sorted((it.value, it.content_type, it.content_encoding, it.expires_ms) for it in versions)


def _anew(it: Version) -> Version:
    return new_version(it.value, it.written_ms, it.expires_ms, it.content_type, it.content_encoding)
