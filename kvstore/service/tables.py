"""Admits a request for tables, checks its grant, and runs it."""

from collections.abc import Iterable, Sequence
from functools import partial
from hashlib import blake2b
from typing import NamedTuple

import msgspec

from kvstore.atomic.routing import CLOCK_MARGIN_S
from kvstore.model.grants import Grant, Role
from kvstore.model.problems import Problem
from kvstore.service.admission import Admission
from kvstore.service.keys import Keys
from kvstore.service.load import Share
from kvstore.tables import definitions
from kvstore.tables.catalog import not_found
from kvstore.tables.data import receipts
from kvstore.tables.data.keys import ID_BYTES
from kvstore.tables.data.receipts import Attempt
from kvstore.tables.data.schema import Table
from kvstore.tables.data.values import json_of_item
from kvstore.tables.definitions import Alteration
from kvstore.tables.parts import Tables
from kvstore.tables.requests import Described, Found, ItemGet, ItemWrite, Kind, Page, PageRequest, Written
from kvstore.tables.transactions import Token
from kvstore.transactions import ledger

FAILED_CALLS_MAX = 50_000


class Call(NamedTuple):
    """What a client says of its request, so that it takes effect once however often it is sent."""

    id: bytes = b""  # The same in all attempts. Empty if the client gives none.
    is_repeat: bool = False
    sent_ms: int | None = None  # By the client's clock.


class TableService:
    """Its methods raise a `Problem` for whatever they refuse."""

    def __init__(self, tables: Tables, keys: Keys, admission: Admission) -> None:
        self._tables, self._keys, self._admission = tables, keys, admission
        self._registers = tables.registers
        self._first_seen_ms: dict[bytes, int] = {}  # Of calls whose first attempt has failed here.

    def new_id(self) -> bytes:
        return self._registers.rng.randbytes(ID_BYTES)

    def note_failure(self, call: Call, took_s: float) -> None:
        """A repeat that comes here then knows how far back the item's receipts must reach."""
        if call.id and not call.is_repeat and self._registers.mesh.clock.known:
            if len(self._first_seen_ms) >= FAILED_CALLS_MAX:
                self._first_seen_ms = dict(list(self._first_seen_ms.items())[FAILED_CALLS_MAX // 2 :])
            began_ms = self._registers.now_ms() - int(1000 * took_s)
            self._first_seen_ms.setdefault(_call_id(call), began_ms)

    async def create(self, grant: Grant, draft: Table, call: Call) -> Table:
        self._check(grant, Role.WRITE, [draft.name])
        with await self._admission.page():
            create = partial(definitions.created, draft, self._registers.rng, self._registers.now_ms())
            return await self._tables.catalog.change(draft.name, create, self._attempt(call))

    async def alter(self, grant: Grant, name: str, alteration: Alteration, call: Call) -> Table:
        def edit(table: Table | None) -> Table:
            if table is None:
                raise not_found(name)
            return definitions.checked(alteration(table))

        self._check(grant, Role.WRITE, [name])
        with await self._admission.page():
            return await self._tables.catalog.change(name, edit, self._attempt(call))

    async def delete(self, grant: Grant, name: str, call: Call) -> Table:
        self._check(grant, Role.WRITE, [name])
        with await self._admission.page():
            return await self._tables.catalog.change(name, definitions.deleted, self._attempt(call))

    async def table(self, grant: Grant, name: str) -> Table:
        self._check(grant, Role.READ, [name])
        with await self._admission.read():
            return (await self._tables.catalog.look_up(name)).table

    async def tables(self, grant: Grant, after: str, limit: int) -> list[Table]:
        """The next ones that the grant may read, in the order of their names."""
        grant.require(Role.READ)
        self._check_level()
        tables: list[Table] = []
        with await self._admission.page():
            async for table in self._tables.catalog.tables(after):
                if grant.allows_table(Role.READ, table.name):
                    tables.append(table)
                if len(tables) == limit:
                    break
        return tables

    async def with_totals(self, tables: list[Table]) -> list[Described]:
        """For tables that another method has returned."""
        return await self._tables.census.describe(tables)

    async def get(self, grant: Grant, get: ItemGet) -> Found:
        self._check(grant, Role.READ, [get.table])
        with await self._admission.read() as ticket:
            found = await self._tables.reader.get(get)
            ticket.fetched_bytes = found.size
        return found

    async def page(self, grant: Grant, request: PageRequest) -> Page:
        self._check(grant, Role.READ, [request.table])
        with await self._admission.page() as ticket:
            page = await self._tables.reader.page(request)
            ticket.fetched_bytes = page.scanned_bytes
        return page

    async def write(self, grant: Grant, write: ItemWrite, call: Call, share: Share) -> Written:
        self._check(grant, Role.WRITE, [write.table])
        with await self._admission.changes(1, share) as ticket:
            written = await self._tables.writer.write(write, self._attempt(call))
            ticket.fetched_bytes = written.report.units << 10
        return written

    async def get_each(self, grant: Grant, gets: Sequence[ItemGet], share: Share) -> list[Found | None]:
        self._check(grant, Role.READ, [get.table for get in gets])
        with await self._admission.batch(len(gets), share) as ticket:
            results = await self._tables.batches.get(gets)
            ticket.fetched_bytes = sum(found.size for found in results if found)
        return results

    async def write_each(
        self, grant: Grant, writes: Sequence[ItemWrite], call: Call, share: Share
    ) -> list[Written | Problem]:
        self._check(grant, Role.WRITE, [write.table for write in writes])
        with await self._admission.changes(len(writes), share):
            return await self._tables.batches.write(writes, self._attempt(call))

    async def get_together(self, grant: Grant, gets: Sequence[ItemGet], share: Share) -> list[Found]:
        self._check(grant, Role.READ, [get.table for get in gets])
        with await self._admission.batch(len(gets), share) as ticket:
            results = await self._tables.transactions.get(gets)
            ticket.fetched_bytes = sum(found.size for found in results)
        return results

    async def write_together(
        self, grant: Grant, writes: Sequence[ItemWrite], call: Call, token: str | None, share: Share
    ) -> list[Written]:
        """With a `token`, a call of another id is taken for a repeat too."""
        for write in writes:
            grant.check_table(Role.READ if write.kind is Kind.CHECK else Role.WRITE, write.table)
        once = Token()
        if (
            token or call.id
        ) and grant.role >= Role.WRITE:  # Or a token that can only read could fill the disks.
            name = (b"token", token.encode(), grant.identity) if token else (b"call", call.id)
            once = Token(ledger.key_for(*name), _fingerprint(writes), call.is_repeat)
        self._check_level()
        with await self._admission.transaction(len(writes), share):
            self._tables.pauses.check_none_is_recent()
            return await self._tables.transactions.write(writes, once)

    def _check(self, grant: Grant, role: Role, tables: Iterable[str]) -> None:
        for table in tables:
            grant.check_table(role, table)
        self._check_level()

    def _check_level(self) -> None:
        self._keys.require_level(3, "tables wait")

    def _attempt(self, call: Call) -> Attempt:
        self._tables.pauses.check_none_is_recent()
        now_ms = self._registers.now_ms()
        call_id = _call_id(call) if call.id else self._registers.rng.randbytes(receipts.ID_BYTES)
        if call.is_repeat:
            since_ms = self._first_seen_ms.get(call_id, 0)
        else:  # It may have waited in a frozen node, while a repeat went to another.
            since_ms = min(now_ms, call.sent_ms or now_ms) if call.id else now_ms
        since_ms = max(now_ms - receipts.WINDOW_MS, since_ms - int(1000 * CLOCK_MARGIN_S))
        return Attempt(call_id, now_ms, since_ms, call.is_repeat)


def _call_id(call: Call) -> bytes:
    """It leaves the token out, whose grants may change between two attempts."""
    return blake2b(call.id, digest_size=receipts.ID_BYTES).digest()


def _fingerprint(writes: Sequence[ItemWrite]) -> bytes:
    parts = [
        (it.table, it.kind, json_of_item(it.attributes), it.options.requires, it.options.actions)
        for it in writes
    ]
    return blake2b(msgspec.msgpack.encode(parts), digest_size=16).digest()
