"""The definitions of tables. Each is the value of one hidden key, and no node keeps it for later.

A request begins by reading its table's key, so it knows of every change that has been answered. The requests
that wait for one table share a read, so under load that costs next to nothing.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import lru_cache, partial
from types import NoneType
from typing import NamedTuple

import msgspec

from cluster.rpc.methods import NOTHING, Message, Method
from cluster.rpc.peers import ignore_reply
from kvstore.listing.by_key import Range
from kvstore.model.changes import Applied, Change, Condition, Verdict, new_version
from kvstore.model.key_spaces import CATALOG_MARK
from kvstore.model.problems import AnswerForgotten, Problem, TableNotFound, not_applied
from kvstore.model.versions import REMNANT, Version
from kvstore.replication.quorum import LINEARIZABLE
from kvstore.replication.reads import Reading
from kvstore.tables.attempts import until_known
from kvstore.tables.data.receipts import WINDOW_MS, Attempt, Recall, Receipts
from kvstore.tables.data.schema import KeySchema, Layout, Table
from kvstore.tables.registers import Registers

# A request that has taken longer than this reads its definition again before it answers. Work that relies on
# all requests knowing a definition therefore waits for twice as long first.
TRUSTED_S = 0.5
SETTLING_S = 2 * TRUSTED_S
PAGE_TABLES = 100
PAUSE_S_MAX = 0.02

KEYS = Range(bytes([CATALOG_MARK]), bytes([CATALOG_MARK + 1]))
CATALOG_CHANGED = Method(
    "catalog_changed", Message, NoneType
)  # It only speeds up the work in the background.

_NO_LAYOUT = Layout(b"", KeySchema(()))

Edit = Callable[[Table | None], Table | None]  # None stands for no table. It may raise a `Problem`.


class Entry(msgspec.Struct, frozen=True):
    """The value of a table's key. That of a deleted table is a remnant."""

    table: Table
    is_deleted: bool = False
    receipts: Receipts = Receipts()


class Lookup(NamedTuple):
    table: Table
    asked_at: float
    asked_at_s: float  # By the cluster's clock, which also shows a pause of the whole machine.


class WriteEntry(Change):
    """Stores an entry, if the one that it was made from is still there."""

    entry: Entry

    returns_the_value = False

    def apply(self, live: list[Version], now_ms: int) -> Applied:
        if not self.is_allowed_by(live):
            return live, Verdict.CONDITION_FAILED
        value = msgspec.msgpack.encode(self.entry)
        if self.entry.is_deleted:
            return [new_version(value, now_ms, now_ms + WINDOW_MS, REMNANT)], Verdict.DONE
        return [new_version(value, now_ms)], Verdict.DONE


class Catalog:
    def __init__(self, registers: Registers) -> None:
        self._registers, self._mesh, self._loop = registers, registers.mesh, registers.mesh.loop
        # A name is here while its key is being read. Those who wait came too late for that read.
        self._waiting: dict[str, list[asyncio.Future[Table | Problem]]] = {}
        self.changes_heard = 0
        self._mesh.peers.serve(CATALOG_CHANGED, self._on_changed)

    async def look_up(self, name: str) -> Lookup:
        asked_at, asked_at_s, answer = self._loop.time(), self._mesh.clock.now_s(), self._loop.create_future()
        if name not in self._waiting:
            self._waiting[name] = []
            self._loop.call_soon(self._read_for_the_waiting, name)
        self._waiting[name].append(answer)
        if isinstance(outcome := await answer, Problem):
            raise outcome.copy()
        return Lookup(outcome, asked_at, asked_at_s)

    async def confirm(self, lookup: Lookup) -> Table:
        """The definition that a request must heed as it ends. Raises if its table has gone meanwhile."""
        if self._is_recent(lookup):
            return lookup.table
        table = (await self.look_up(lookup.table.name)).table
        if table.layout.id != lookup.table.layout.id:
            raise not_found(table.name)
        return table

    async def tables(self, after: str = "") -> AsyncIterator[Table]:
        """In the order of their names."""
        keys = KEYS.beyond(key_of(after) + b"\0")
        while True:
            values, edge = await self._registers.scan(keys, PAGE_TABLES)
            for table in filter(None, map(table_in, values.values())):
                yield table
            if edge is None:
                return
            keys = keys.beyond(edge)

    async def change(self, name: str, edit: Edit, attempt: Attempt | None = None) -> Table:
        """Returns the table as the edit left it, or as it was if the edit deleted it."""
        table = await until_known(self._registers, attempt, partial(self._change, name, edit))
        if attempt:
            for node in self._mesh.membership.topology.nodes:
                self._mesh.peers.call(node, CATALOG_CHANGED, NOTHING, ignore_reply)
        return table

    async def _change(self, name: str, edit: Edit, attempt: Attempt | None) -> Table:
        key, deadline = key_of(name), self._registers.deadline()
        while self._loop.time() < deadline:
            versions = (await self._registers.start_read(key).result()).versions
            held = _entry_in(versions) or Entry(Table(name, _NO_LAYOUT), is_deleted=True)
            entry, outcome = _edited(held, edit, attempt)
            if held.is_deleted and not entry.is_deleted:
                self._registers.check_room(key, LINEARIZABLE)
            unchanged = Condition([versions[0].tag]) if versions else Condition(if_none_match="*")
            write = WriteEntry(entry, condition=unchanged)
            if entry == held or not (await self._registers.apply(key, write)).is_refused:
                if isinstance(outcome, Problem):
                    raise outcome
                return outcome
            await asyncio.sleep(self._registers.rng.random() * PAUSE_S_MAX)
        raise not_applied("other requests kept changing the table's definition")

    def _is_recent(self, lookup: Lookup) -> bool:
        clock = self._mesh.clock
        age_s = max(self._loop.time() - lookup.asked_at, abs(clock.now_s() - lookup.asked_at_s))
        return age_s <= TRUSTED_S and clock.known

    def _read_for_the_waiting(self, name: str) -> None:
        if waiting := self._waiting.pop(name):
            self._waiting[name] = []
            self._registers.start_read(key_of(name)).on_done = partial(self._on_read, name, waiting)

    def _on_read(
        self, name: str, waiting: list[asyncio.Future[Table | Problem]], read: Reading | Problem
    ) -> None:
        self._loop.call_soon(self._read_for_the_waiting, name)
        outcome = read if isinstance(read, Problem) else table_in(read.versions) or not_found(name)
        for answer in waiting:
            if not answer.done():
                answer.set_result(outcome)

    def _on_changed(self, _: Message) -> None:
        self.changes_heard += 1


def key_of(name: str) -> bytes:
    return KEYS.start + name.encode()


def table_in(versions: list[Version]) -> Table | None:
    return entry.table if (entry := _entry_in(versions)) and not entry.is_deleted else None


def not_found(name: str) -> TableNotFound:
    return TableNotFound(f"Requested resource not found: Table: {name} not found")


def _edited(held: Entry, edit: Edit, attempt: Attempt | None) -> tuple[Entry, Table | Problem]:
    """The entry to store, and the answer.

    A repeat leaves a receipt even if it changes nothing, or an earlier attempt could yet take effect.
    """
    recall = held.receipts.recall(attempt) if attempt else Recall.NONE
    if recall is Recall.DONE:
        return held, held.table
    if recall is Recall.FORGOTTEN:
        return held, AnswerForgotten("An earlier attempt of this call may have taken effect")
    before = None if held.is_deleted else held.table
    outcome: Table | Problem
    try:
        after = edit(before)
        outcome = after or before or not_found(held.table.name)
    except Problem as problem:
        after, outcome = before, problem
    is_refused = isinstance(outcome, Problem)
    if recall is Recall.REFUSED:
        return held, outcome if is_refused else AnswerForgotten("Another attempt of this call was refused")
    if after == before and not (attempt and attempt.is_repeat):
        return held, outcome
    receipts = held.receipts.plus(attempt, is_refused=is_refused) if attempt else held.receipts
    return Entry(after or held.table, not after, receipts), outcome


def _entry_in(versions: list[Version]) -> Entry | None:
    return _decoded(versions[0].value) if versions else None


@lru_cache(maxsize=1024)
def _decoded(value: bytes) -> Entry:
    return msgspec.msgpack.decode(value, type=Entry)
