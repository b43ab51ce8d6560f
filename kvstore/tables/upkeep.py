"""Follows the catalog, and runs the work that it implies: builds, TTL, and freeing what was dropped."""

import asyncio
from contextlib import suppress
from functools import partial
from math import inf

from cluster.placement.ring import GROUP_MARK
from cluster.tasks import Tasks
from kvstore.model.problems import Problem
from kvstore.storage.records import Records
from kvstore.tables.building import IndexBuilder
from kvstore.tables.catalog import KEYS, SETTLING_S, Catalog, key_of
from kvstore.tables.data.schema import Table
from kvstore.tables.expiry import ItemExpirer
from kvstore.tables.holdings import Holdings
from kvstore.tables.registers import Registers
from kvstore.tables.writes import ItemWriter

INTERVAL_S = 0.25
LISTING_EVERY_S = 5.0  # Or a second for each member, since a listing asks them all.
EXPIRY_EVERY_S = 2.0
BUILDS_MAX = 4
REST_S = 0.005


class Upkeep:
    def __init__(
        self,
        registers: Registers,
        catalog: Catalog,
        writer: ItemWriter,
        holdings: Holdings,
        records: Records,
        tasks: Tasks,
    ) -> None:
        self._mesh, self._stats, self._catalog = registers.mesh, registers.stats, catalog
        self._holdings, self._records, self._tasks = holdings, records, tasks
        self._builder = IndexBuilder(registers, catalog, writer)
        self._expirer = ItemExpirer(registers, catalog, writer, holdings, self._mesh.leads)
        self._tables: list[Table] = []  # Those that have a build or a TTL.
        self._listed_at, self._changes_heard = -inf, 0
        self._builds: dict[bytes, asyncio.Task[None]] = {}
        self._dropped: dict[bytes, float] = {}  # By id: from when its records may be freed.

    def start(self) -> None:
        self._tasks.every(INTERVAL_S, self._follow)
        self._tasks.every(EXPIRY_EVERY_S, self._expire)
        self._tasks.every(SETTLING_S, self._free)

    async def _follow(self) -> None:
        topology, now = self._mesh.membership.topology, self._mesh.loop.time()
        is_due = now >= self._listed_at + max(LISTING_EVERY_S, len(topology.nodes))
        if (is_due or self._changes_heard != self._catalog.changes_heard) and topology.level >= 3:
            self._listed_at, self._changes_heard = now, self._catalog.changes_heard
            with suppress(Problem):
                await self._list()
        self._builds = {index_id: task for index_id, task in self._builds.items() if not task.done()}
        for table in self._tables:
            is_wanted = (
                table.build and table.build.index_id not in self._builds and len(self._builds) < BUILDS_MAX
            )
            if table.build and is_wanted and self._mesh.leads(key_of(table.name)):
                self._builds[table.build.index_id] = self._tasks.spawn(self._build(table))

    async def _list(self) -> None:
        # Taken first, since a table that is created during the listing may not be in it.
        held = self._holdings.ids()
        has_any = next(self._records.index.entries(GROUP_MARK, KEYS.end, False), None)
        tables = [table async for table in self._catalog.tables()] if has_any else []
        self._tables = [table for table in tables if table.build or table.ttl_attribute]
        self._holdings.watch({it.layout.id: it.ttl_attribute for it in tables if it.ttl_attribute})
        self._note_dropped(held, tables)

    def _note_dropped(self, held: list[bytes], tables: list[Table]) -> None:
        defined = {owner_id for table in tables for owner_id in table.layout.ids}
        for owner_id in held:
            if owner_id not in defined:
                self._dropped.setdefault(owner_id, self._mesh.loop.time() + SETTLING_S)

    async def _build(self, table: Table) -> None:
        with suppress(Problem):
            await self._builder.build(table, partial(self._mesh.leads, key_of(table.name)))
        self._listed_at = -inf

    async def _expire(self) -> None:
        tables = [table for table in self._tables if table.ttl_attribute]
        while tables:
            unfinished = set()
            for table in tables:
                with suppress(Problem):
                    if await self._expirer.take_a_turn(table):
                        unfinished.add(table.name)
            tables = [table for table in self._tables if table.ttl_attribute] if unfinished else []

    async def _free(self) -> None:
        """Each node does so by itself. What repair brings back meanwhile is found by the next listing."""
        for owner_id in [it for it, free_at in self._dropped.items() if free_at <= self._mesh.loop.time()]:
            while count := self._holdings.discard_some(owner_id):
                self._stats.dropped_records += count
                await asyncio.sleep(REST_S)
            del self._dropped[owner_id]
