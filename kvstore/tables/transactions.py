"""Transactions over items. They are the store's own, with the rows of indexes stored before the commit."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from kvstore.model.changes import Change, Effect, Look
from kvstore.model.problems import BadRequest, Problem, TableNotFound, maybe_applied, not_applied
from kvstore.replication.quorum import LINEARIZABLE
from kvstore.tables.batches import look_up_all
from kvstore.tables.catalog import Catalog, Lookup
from kvstore.tables.data.keys import KeyMismatch
from kvstore.tables.data.stored import stored_in
from kvstore.tables.item_change import change_for, report_in
from kvstore.tables.reads import ItemReader, checked_key, found
from kvstore.tables.registers import Registers
from kvstore.tables.requests import Failure, Found, ItemGet, ItemWrite, KeysRefused, Report, Written
from kvstore.tables.writes import ItemWriter
from kvstore.transactions.coordinator import Coordinator
from kvstore.transactions.transaction import Transaction

BYTES_MAX = 4 << 20
TOKEN_WINDOW_MS = 10 * 60_000

T = TypeVar("T")

_TWICE = "Transaction request cannot include multiple operations on one item"
_TOO_LARGE = "Transaction payload size cannot exceed 4MB. Payload Size: {}"


class Token(NamedTuple):
    """What makes a transaction take effect once."""

    ledger: bytes = b""
    fingerprint: bytes = b""
    is_repeat: bool = False  # A refusal is kept only then, for the earlier attempts that may yet arrive.


class ItemTransactions:
    def __init__(
        self,
        registers: Registers,
        catalog: Catalog,
        coordinator: Coordinator,
        reader: ItemReader,
        writer: ItemWriter,
    ) -> None:
        self._registers, self._catalog, self._coordinator = registers, catalog, coordinator
        self._reader, self._writer = reader, writer

    async def get(self, gets: Sequence[ItemGet]) -> list[Found]:
        lookups = await look_up_all(self._catalog, (get.table for get in gets))
        keys = _all_checked([partial(checked_key, lookups[get.table], get) for get in gets], BadRequest)
        by_key = dict(zip(keys, gets, strict=True))
        if len(by_key) < len(gets):
            raise BadRequest(_TWICE)
        self._registers.stats.operations += len(gets)
        decision = await self._coordinator.run(Transaction(dict.fromkeys(by_key, Look())))
        items = {
            key: stored_in(effect.versions) for key, effect in zip(by_key, decision.effects, strict=True)
        }
        if (size := sum(stored.size for stored in items.values())) > BYTES_MAX:
            raise BadRequest(_TOO_LARGE.format(size))
        for name, lookup in lookups.items():
            await self._reader.finish(
                lookup, {key: items[key] for key, get in by_key.items() if get.table == name}
            )
        return [found(items[key], get) for key, get in by_key.items()]

    async def write(self, writes: Sequence[ItemWrite], token: Token) -> list[Written]:
        """If any report has a failure, nothing has changed."""
        lookups = await look_up_all(self._catalog, (write.table for write in writes))
        changes = self._changes(writes, lookups)
        transaction = Transaction(
            changes,
            ledger=token.ledger,
            fingerprint=token.fingerprint,
            window_ms=TOKEN_WINDOW_MS,
            records_a_refusal=token.is_repeat,
            before_deciding=partial(self._prepare, list(lookups.values())),
        )
        self._registers.stats.operations += len(writes)
        decision = await self._coordinator.run(transaction)
        reports = [report_in(effect.report) for effect in decision.effects]
        if not (decision.is_refused or decision.is_replayed):
            await self._registers.remove_rows([row for report in reports for row in report.old_rows])
        for name, lookup in lookups.items():
            own = {
                key: it
                for key, it, write in zip(changes, reports, writes, strict=True)
                if write.table == name
            }
            await self._finish(lookup, own, is_replayed=decision.is_replayed)
        for report in reports:
            report.is_replayed = decision.is_replayed
        return [Written(lookups[write.table].table, it) for write, it in zip(writes, reports, strict=True)]

    def _changes(self, writes: Sequence[ItemWrite], lookups: Mapping[str, Lookup]) -> dict[bytes, Change]:
        checks = [partial(change_for, lookups[write.table].table.layout, write, None) for write in writes]
        changes = dict(_all_checked(checks, KeyMismatch))
        if len(changes) < len(writes):
            raise BadRequest(_TWICE)
        if (
            size := sum(change.size for change in changes.values()) + sum(it.value_bytes for it in writes)
        ) > BYTES_MAX:
            raise BadRequest(_TOO_LARGE.format(size))
        for key, change in changes.items():
            if change.needs_room:
                self._registers.check_room(key, LINEARIZABLE)
        return {**changes}

    async def _prepare(self, lookups: list[Lookup], effects: Mapping[bytes, Effect]) -> None:
        reports = [report_in(effect.report) for effect in effects.values()]
        if any(report.failure is Failure.OUTDATED for report in reports):
            raise not_applied("a table's indexes have changed meanwhile")
        if not any(report.failure for report in reports):
            await self._registers.store_rows([row for report in reports for row in report.new_rows])
        for lookup in lookups:  # What it has seen of a table that is being freed must not decide.
            await self._catalog.confirm(lookup)

    async def _finish(self, lookup: Lookup, reports: Mapping[bytes, Report], *, is_replayed: bool) -> None:
        """See to it that every index has the items. The first attempt may have known fewer indexes."""
        try:
            table = await self._catalog.confirm(lookup)
            is_in_doubt = table.layout.generation != (0 if is_replayed else lookup.table.layout.generation)
            await self._writer.index(
                table, [key for key, it in reports.items() if is_in_doubt or it.lacks_a_row]
            )
        except TableNotFound:
            return
        except Problem as problem:
            raise maybe_applied(problem.cause) from None


def _all_checked(checks: Sequence[Callable[[], T]], cancelling: type[BadRequest]) -> list[T]:
    """Raises `KeysRefused` for the first fault, if that is of the `cancelling` kind."""
    results = []
    for at, check in enumerate(checks):
        try:
            results.append(check())
        except cancelling as problem:
            fault = Report(Failure.INVALID, problem.detail)
            raise KeysRefused([fault if it == at else Report() for it in range(len(checks))]) from None
    return results
