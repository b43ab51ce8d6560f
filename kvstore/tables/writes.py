"""Writes one item, with its rows.

A write that needs no new row is one atomic operation. Any other leaves its result in a lock, stores the rows,
and commits the lock. So a row exists before its item does, and a row that a settled item does not name will
never be wanted: whoever finds one may remove it.
"""

from collections.abc import Sequence
from functools import partial

from cluster.tasks import all_ended
from kvstore.atomic.locks import CommitLock, LockIfNeeded, ResolveLock
from kvstore.model.changes import Verdict
from kvstore.model.problems import AnswerForgotten, Problem, TableNotFound, maybe_applied, not_applied
from kvstore.model.versions import Holder
from kvstore.replication.quorum import LINEARIZABLE
from kvstore.tables.attempts import until_known
from kvstore.tables.catalog import Catalog, Lookup, not_found
from kvstore.tables.data.receipts import Attempt
from kvstore.tables.data.schema import Table
from kvstore.tables.item_change import ChangeItem, change_for, report_in
from kvstore.tables.registers import Registers
from kvstore.tables.requests import Failure, ItemWrite, Kind, Report, Written
from kvstore.transactions.coordinator import PATIENCE_SHARE, WAITING_SHARE, is_in_doubt

ITEMS_AT_ONCE = 64
LAYOUTS_MAX = 3  # That one write tries, if indexes come and go meanwhile.


class ItemWriter:
    def __init__(self, registers: Registers, catalog: Catalog) -> None:
        self._registers, self._catalog = registers, catalog
        self._now = registers.mesh.loop.time

    async def write(self, write: ItemWrite, attempt: Attempt | None, lookup: Lookup | None = None) -> Written:
        """A refusal for the item's state is in the report. Any other is raised."""
        lookup = lookup or await self._catalog.look_up(write.table)
        return await until_known(self._registers, attempt, partial(self._write, write, lookup))

    async def index(self, table: Table, keys: Sequence[bytes]) -> None:
        """Give the items the rows that they lack."""
        for first in range(0, len(keys), ITEMS_AT_ONCE):
            part = keys[first : first + ITEMS_AT_ONCE]
            for outcome in await all_ended(Problem, [self._index(table, key) for key in part]):
                if isinstance(outcome, Problem):
                    raise not_applied(outcome.cause) if is_in_doubt(outcome) else outcome

    async def finish(self, lookup: Lookup, key: bytes, report: Report) -> None:
        """See to it that every index has the item, before the write is answered."""
        try:
            table = await self._catalog.confirm(lookup)
            if report.lacks_a_row or table.layout.generation != lookup.table.layout.generation:
                await self._index(table, key)
        except TableNotFound:
            raise
        except Problem as problem:
            raise maybe_applied(problem.cause) from None

    async def _write(self, write: ItemWrite, lookup: Lookup, attempt: Attempt | None) -> Written:
        for _ in range(LAYOUTS_MAX):
            key, change = change_for(lookup.table.layout, write, attempt)
            report = await self._run(key, change)
            if report.failure is Failure.FORGOTTEN:
                raise AnswerForgotten(report.message)
            if report.failure is not Failure.OUTDATED:
                self._registers.stats.item_writes_replayed += report.is_replayed
                await self.finish(lookup, key, report)
                return Written(lookup.table, report)
            lookup = await self._look_up_again(lookup.table)
        raise not_applied("the table's indexes kept changing")

    async def _index(self, table: Table, key: bytes) -> None:
        """An item that has been written under a newer layout has all its rows."""
        report = await self._run(key, ChangeItem(table.layout, Kind.INDEX))
        self._registers.stats.items_indexed += bool(report.new_rows)

    async def _look_up_again(self, table: Table) -> Lookup:
        if (lookup := await self._catalog.look_up(table.name)).table.layout.id != table.layout.id:
            raise not_found(table.name)
        return lookup

    async def _run(self, key: bytes, change: ChangeItem) -> Report:
        registers = self._registers
        if change.needs_room:
            registers.check_room(key, LINEARIZABLE)
        registers.stats.operations += 1
        registers.stats.atomic_operations += 1
        if not change.layout.indexes:
            return report_in((await registers.apply(key, change)).report)
        waits_until = self._now() + WAITING_SHARE * registers.timeout_s
        patience_ms = int(1000 * PATIENCE_SHARE * registers.timeout_s)
        holder = Holder(registers.mesh.clock.now_ms(), registers.rng.getrandbits(63), 0, b"", patience_ms)
        while (wait_s := waits_until - self._now()) > 0:
            holder = holder._replace(attempt=registers.rng.getrandbits(63))
            effect = await registers.apply(
                key, LockIfNeeded(holder, change.for_attempt(holder.attempt).packed(), wait_s)
            )
            if effect.verdict is Verdict.LOCKED:
                break
            report = report_in(effect.report)
            if effect.verdict is not Verdict.PREPARED or await self._commit(key, holder, report):
                await registers.remove_rows(report.old_rows)
                return report
        raise not_applied("other writes held the item for all of this one's time")

    async def _commit(self, key: bytes, holder: Holder, report: Report) -> bool:
        """False means that another request has ended the lock first."""
        registers = self._registers
        try:
            await registers.store_rows(report.new_rows)
        except Problem as problem:
            await all_ended(Problem, [registers.apply(key, ResolveLock(holder.attempt, is_committed=False))])
            raise (not_applied(problem.cause) if is_in_doubt(problem) else problem) from None
        if (await registers.apply(key, CommitLock(holder.attempt, is_committed=True))).is_refused:
            await registers.remove_rows(report.new_rows)
            return False
        return True
