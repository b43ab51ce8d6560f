"""Deletes the items whose TTL has passed, by conditional writes like any client's."""

import asyncio
from collections.abc import Callable
from decimal import Decimal
from itertools import islice

from cluster.tasks import all_ended
from kvstore.model.problems import Problem
from kvstore.tables.catalog import Catalog, Lookup
from kvstore.tables.data.schema import Table
from kvstore.tables.data.values import attributes_in
from kvstore.tables.expressions.tree import Between, Constant, Path
from kvstore.tables.holdings import Holdings
from kvstore.tables.registers import Registers
from kvstore.tables.requests import ItemWrite, Kind, WriteOptions, Written
from kvstore.tables.writes import ITEMS_AT_ONCE, ItemWriter

AGE_S_MAX = 5 * 365 * 24 * 3600  # DynamoDB takes an earlier time for a mistake, and keeps the item.
TURN_S = 2.0  # For one table, before the next has its turn.
REST_S = 0.002


class ItemExpirer:
    def __init__(
        self,
        registers: Registers,
        catalog: Catalog,
        writer: ItemWriter,
        holdings: Holdings,
        leads: Callable[[bytes], bool],
    ) -> None:
        """`leads` says whether it falls to this node to act for a key."""
        self._registers, self._catalog, self._writer = registers, catalog, writer
        self._holdings, self._leads = holdings, leads

    async def take_a_turn(self, table: Table) -> bool:
        """Returns whether work is left."""
        loop, table_id = self._registers.mesh.loop, table.layout.id
        ends_at, passed_s = loop.time() + TURN_S, self._registers.mesh.clock.passed_ms() // 1000
        is_entering = True
        while is_entering and loop.time() < ends_at:
            is_entering = self._holdings.enter_some(table_id)
            await asyncio.sleep(REST_S)
        after, ends_at = (max(0, passed_s - AGE_S_MAX), b""), loop.time() + TURN_S
        while due := list(islice(self._holdings.due(table_id, after, passed_s), 4 * ITEMS_AT_ONCE)):
            after, keys = due[-1], [key for _, key in due if self._leads(key)]
            if keys:
                lookup = await self._catalog.look_up(table.name)
                if (lookup.table.layout.id, lookup.table.ttl_attribute) != (table_id, table.ttl_attribute):
                    return False
                if await self._delete(lookup, keys, passed_s) and loop.time() >= ends_at:
                    return True
            await asyncio.sleep(REST_S)
        return is_entering

    async def _delete(self, lookup: Lookup, keys: list[bytes], passed_s: int) -> int:
        table, bounds = lookup.table, (Constant.of(Decimal(it)) for it in (passed_s - AGE_S_MAX, passed_s))
        options = WriteOptions(Between(Path(table.ttl_attribute or ""), *bounds))
        writes = [
            ItemWrite(table.name, Kind.DELETE, attributes_in(item.json, table.layout.keys.names), options)
            for item in filter(None, map(self._holdings.item_at, keys))
        ]
        outcomes = await all_ended(Problem, [self._writer.write(write, None, lookup) for write in writes])
        deleted = sum(isinstance(it, Written) and not it.report.failure for it in outcomes)
        self._registers.stats.items_expired += deleted
        return deleted
