"""Reads items by their keys, by ranges of a table, and through an index.

A row of an index only points at an item. Each is checked against its item, which is then projected, so an
index can neither lag nor show what is not there.
"""

from collections.abc import Mapping
from contextlib import suppress

from kvstore.listing.by_key import SCAN_KEYS, Range
from kvstore.model.problems import DiskFull, not_applied
from kvstore.tables.catalog import Catalog, Lookup
from kvstore.tables.data.keys import check_key, item_key, item_key_in
from kvstore.tables.data.schema import Index, Table
from kvstore.tables.data.stored import Stored, stored_in
from kvstore.tables.pages import PageFiller, projected_json
from kvstore.tables.plans import plan_for
from kvstore.tables.registers import Registers
from kvstore.tables.requests import Found, ItemGet, Page, PageRequest
from kvstore.tables.writes import ITEMS_AT_ONCE, ItemWriter

ROWS_AT_ONCE = 256
TIMEOUTS_PER_PAGE = 10

Stretch = tuple[list[tuple[bytes, Stored]], bytes | None]  # Items with their keys, and where to go on.


class ItemReader:
    def __init__(self, registers: Registers, catalog: Catalog, writer: ItemWriter) -> None:
        self._registers, self._catalog, self._writer = registers, catalog, writer

    async def get(self, get: ItemGet) -> Found:
        lookup = await self._catalog.look_up(get.table)
        key = checked_key(lookup, get)
        self._registers.stats.operations += 1
        stored = stored_in((await self._registers.start_read(key).result()).versions)
        await self.finish(lookup, {key: stored})
        return found(stored, get)

    async def get_first(self, lookup: Lookup, keys: list[bytes]) -> list[Stored]:
        """Read as many of the keys as fit."""
        items = {key: stored_in(its) for key, its in (await self._registers.read_first(keys)).items()}
        self._registers.stats.operations += len(items)
        await self.finish(lookup, items)
        return list(items.values())

    async def page(self, request: PageRequest) -> Page:
        lookup, loop = await self._catalog.look_up(request.table), self._registers.mesh.loop
        table, deadline = lookup.table, loop.time() + TIMEOUTS_PER_PAGE * self._registers.timeout_s
        index, keys, cell = plan_for(table, request)
        filler, met = PageFiller(table, index, request), set[bytes]()
        self._registers.stats.pages += 1
        while keys.start < keys.end:
            wanted = min(filler.wanted or SCAN_KEYS, SCAN_KEYS)
            if index:
                items, edge = await self._through_index(lookup, index, keys, min(wanted, ROWS_AT_ONCE), cell)
            else:
                items, edge = await self._in_table(lookup, keys, wanted, cell)
            for key, stored in items:
                if key not in met:  # It may have moved on in the index.
                    filler.add(stored)
                met.add(key)
                if filler.is_full:
                    break
            if edge is None or filler.is_full:
                break
            if loop.time() > deadline:
                raise not_applied("the page could not be filled in time")
            keys = keys.beyond(edge)
        if index and index.id not in (await self._catalog.confirm(lookup)).layout.ids:
            raise not_applied(f"the index {index.name} was dropped meanwhile")
        return filler.page()

    async def finish(self, lookup: Lookup, items: Mapping[bytes, Stored]) -> None:
        """Before items are shown: their table must still be there, and its indexes must have them."""
        table = await self._catalog.confirm(lookup)
        if table.layout.indexes:
            with suppress(DiskFull):
                await self._writer.index(table, lacking_rows(table, items))

    async def _in_table(self, lookup: Lookup, keys: Range, wanted: int, cell: int | None) -> Stretch:
        values, edge = await self._registers.scan(keys, wanted, cell)
        items = {key: stored_in(versions) for key, versions in values.items()}
        await self.finish(lookup, items)
        return [(key, stored) for key, stored in items.items() if stored.json], edge

    async def _through_index(
        self, lookup: Lookup, index: Index, keys: Range, wanted: int, cell: int | None
    ) -> Stretch:
        rows, edge = await self._registers.lister.stretch(keys, wanted, cell=cell)
        named = {row: item_key_in(lookup.table.layout, index, row) for row in rows}
        values = await self._registers.read_first(list(dict.fromkeys(named.values())))
        if unread := next((row for row, key in named.items() if key not in values), None):
            edge = keys.edge_before(unread)
        items = {key: stored_in(versions) for key, versions in values.items()}
        await self._remove([row for row, key in named.items() if key in items and is_stale(row, items[key])])
        await self.finish(lookup, items)
        # An item that has just moved within the stretch is shown at its new place.
        left = keys.beyond(edge) if edge is not None else Range(b"", b"")
        places = {
            row: (key, stored)
            for key, stored in items.items()
            for row in stored.rows
            if keys.start <= row < keys.end and not left.start <= row < left.end
        }
        return [places[row] for row in sorted(places, reverse=keys.descending)], edge

    async def _remove(self, rows: list[bytes]) -> None:
        self._registers.stats.stale_rows_removed += len(rows)
        await self._registers.remove_rows(rows)


def lacking_rows(table: Table, items: Mapping[bytes, Stored]) -> list[bytes]:
    """A write that was never answered can take effect after the builder of an index has passed its key.

    Where a reader meets many such items, the builder has yet to come, and they are left to it.
    """
    layout = table.layout
    lacking = [key for key, stored in items.items() if stored.lacks_a_row(layout, layout.indexes)]
    if len(lacking) <= ITEMS_AT_ONCE:
        return lacking
    built = [index for index in layout.indexes if not table.is_building(index)]
    return [key for key in lacking if items[key].lacks_a_row(layout, built)]


def is_stale(row: bytes, item: Stored) -> bool:
    """For an item that was read after the row was seen. That read has waited for the row's writer."""
    return row not in item.rows


def checked_key(lookup: Lookup, get: ItemGet) -> bytes:
    check_key(lookup.table.layout.keys, get.key)
    return item_key(lookup.table.layout, get.key)


def found(stored: Stored, get: ItemGet) -> Found:
    return Found(projected_json(stored.json, get.projection) if stored.json else None, stored.size)
