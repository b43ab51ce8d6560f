"""Pages of a snapshot's keys, tables and items, and the cursors that name their snapshot."""

from collections.abc import AsyncIterator

from cluster.placement.ring import CELLS, cell_start
from kvstore.listing.by_key import PAGE_BYTES, Range
from kvstore.listing.by_ring import Page
from kvstore.listing.pages import IN_A_SNAPSHOT, Pages, cursor_bytes, cursor_text, damaged_cursor
from kvstore.replication.reads import Reading
from kvstore.snapshots.reading import SnapshotReader
from kvstore.snapshots.snapshot import Snapshot
from kvstore.tables import catalog, requests
from kvstore.tables.data.schema import Table
from kvstore.tables.data.stored import stored_in
from kvstore.tables.pages import PageFiller
from kvstore.tables.plans import plan_for

PAGE_S = 1.0  # After this a page starts no further stretch.
SEPARATOR = "."  # No other cursor has it.

_ID = slice(len(IN_A_SNAPSHOT), len(IN_A_SNAPSHOT) + 8)


def cursor_in(snapshot: Snapshot, place: str) -> str:
    return cursor_text(IN_A_SNAPSHOT + snapshot.id + snapshot.name.encode()) + SEPARATOR + place


def parsed_cursor(cursor: str) -> tuple[str, bytes, str]:
    """The snapshot's name and id, and the place in it."""
    head, _, place = cursor.partition(SEPARATOR)
    data = cursor_bytes(head)
    if not (place and data.startswith(IN_A_SNAPSHOT) and data[_ID.stop :] and data[_ID.stop :].isascii()):
        raise damaged_cursor()
    return data[_ID.stop :].decode(), data[_ID], place


def pages_of(reader: SnapshotReader) -> Pages:
    return Pages(_ByKey(reader), _ByRing(reader))


async def tables_in(reader: SnapshotReader, after: str = "") -> AsyncIterator[Table]:
    """In the order of their names."""
    keys: Range | None = catalog.KEYS.beyond(catalog.key_of(after) + b"\0")
    while keys:
        readings, edge = await reader.stretch(keys, catalog.PAGE_TABLES)
        for table in filter(None, (catalog.table_in(reading.versions) for reading in readings.values())):
            yield table
        keys = None if edge is None else keys.beyond(edge)


async def table_in(reader: SnapshotReader, name: str) -> Table | None:
    return catalog.table_in((await reader.get(catalog.key_of(name))).versions)


async def page_of_items(reader: SnapshotReader, request: requests.PageRequest) -> requests.Page:
    """For a scan of a table with a limit."""
    if not (table := await table_in(reader, request.table)):
        raise catalog.not_found(request.table)
    (_, keys, _), filler = plan_for(table, request), PageFiller(table, None, request)
    while True:
        readings, edge = await reader.stretch(keys, filler.wanted or 1)
        for stored in (stored_in(reading.versions) for reading in readings.values()):
            if stored.json and not filler.is_full:
                filler.add(stored)
        if edge is None or filler.is_full:
            return filler.page()
        keys = keys.beyond(edge)


class _Filling:
    def __init__(self, reader: SnapshotReader, limit: int) -> None:
        self._now, self.wanted = reader.mesh.loop.time, limit
        self._enough_at, self._bytes = self._now() + PAGE_S, 0
        self.items: list[tuple[bytes, Reading]] = []

    @property
    def is_full(self) -> bool:
        return not self.wanted or self._bytes >= PAGE_BYTES

    @property
    def is_overdue(self) -> bool:
        return self._now() >= self._enough_at

    def add(self, key: bytes, reading: Reading) -> None:
        self.items.append((key, reading))
        self.wanted -= 1
        self._bytes += sum(len(version.value) for version in reading.versions)


class _ByKey:
    def __init__(self, reader: SnapshotReader) -> None:
        self._reader = reader

    async def page(self, ranges: list[Range], limit: int, *, values: bool) -> Page:
        page = _Filling(self._reader, limit)
        for keys in ranges:
            while keys.start < keys.end:
                readings, edge = await self._reader.stretch(keys, page.wanted + 1, values=values)
                for key, reading in readings.items():
                    if page.is_full:
                        return Page(page.items, keys.edge_before(key))
                    page.add(key, reading)
                if edge is None:
                    break
                if page.is_overdue:
                    return Page(page.items, edge)
                keys = keys.beyond(edge)
        return Page(page.items, None)


class _ByRing:
    """For all values, which it reads in the order in which they lie on disk."""

    def __init__(self, reader: SnapshotReader) -> None:
        self._reader = reader

    async def page(self, cursor: bytes, prefix: bytes, limit: int, *, values: bool = False) -> Page:
        page = _Filling(self._reader, limit)
        while cursor < cell_start(CELLS):
            if page.is_full or page.is_overdue:
                return Page(page.items, cursor)
            readings, cursor = await self._reader.stretch_of_the_ring(cursor, page.wanted)
            for key, reading in readings.items():
                page.add(key, reading)
        return Page(page.items, None)
