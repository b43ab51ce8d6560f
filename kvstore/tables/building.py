"""Fills a new index with the items that are older than it.

Writers keep the index from the moment that it is defined, so this only has to meet each item once. Its place
is saved in the catalog, from where any node can go on. Two nodes that build at once do no harm.
"""

import asyncio
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from kvstore.listing.by_key import Range
from kvstore.tables.catalog import SETTLING_S, Catalog
from kvstore.tables.data.keys import HASHES, start_of
from kvstore.tables.data.schema import Build, Table
from kvstore.tables.data.stored import stored_in
from kvstore.tables.registers import Registers
from kvstore.tables.writes import ItemWriter

STEP_ITEMS = 256
SAVE_EVERY_S = 1.0
REST_SHARE = 0.5  # Of the time that it works, for the clients of other nodes. The pacer adds to that.


class IndexBuilder:
    def __init__(self, registers: Registers, catalog: Catalog, writer: ItemWriter) -> None:
        self._registers, self._catalog, self._writer = registers, catalog, writer
        self._now = registers.mesh.loop.time

    async def build(self, table: Table, is_its_turn: Callable[[], bool]) -> None:
        """Returns once the index is whole or gone, or another node is to go on. Raises a `Problem`."""
        assert table.build
        index_id = table.build.index_id
        await self._wait_out_unaware_writes()
        while table.build and table.build.index_id == index_id and is_its_turn():
            cursor = await self._work_from(table, table.build.cursor)
            table = await self._catalog.change(table.name, partial(_advanced, index_id, cursor))

    async def _wait_out_unaware_writes(self) -> None:
        await asyncio.sleep(SETTLING_S)

    async def _work_from(self, table: Table, cursor: bytes) -> bytes | None:
        layout, save_at = table.layout, self._now() + SAVE_EVERY_S
        pacer = self._registers.pacer
        while (started := self._now()) < save_at:
            with pacer.working():
                values, edge = await self._registers.scan(
                    Range(cursor, start_of(layout.id, HASHES)), STEP_ITEMS
                )
                lacking = [
                    key for key, its in values.items() if stored_in(its).lacks_a_row(layout, layout.indexes)
                ]
                await self._writer.index(table, lacking)
            if edge is None:
                return None
            cursor = edge
            await asyncio.sleep(REST_SHARE * min(self._now() - started, SAVE_EVERY_S))
            await pacer.rest()
        return cursor


def _advanced(index_id: bytes, cursor: bytes | None, table: Table | None) -> Table | None:
    if not (table and table.build and table.build.index_id == index_id):
        return table
    return replace(table, build=Build(index_id, max(cursor, table.build.cursor)) if cursor else None)
