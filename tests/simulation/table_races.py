"""Narrow orders of events between writes of items, their repeats, their rows, and a new index."""

import asyncio
import copy
from contextlib import suppress
from dataclasses import replace

from kvstore.model.changes import new_version
from kvstore.model.encoding import decode
from kvstore.model.problems import Problem
from kvstore.tables.writes import ItemWriter
from tests.simulation.atomic_races import AtomicRaces
from tests.simulation.disk import SYNC_S
from tests.simulation.steps import no_answer
from tests.simulation.world import raw
from tests.support.linearizability import ABSENT

TABLE_RACES = [
    "repeat_after_a_delete",
    "first_attempt_after_its_repeat",
    "write_stalls_in_its_lock",
    "writer_dies_between_its_steps",
    "index_key_comes_back",
    "write_unaware_of_a_new_index",
    "items_left_locked",
    "change_committed_at_one_owner",
    "item_restored_at_one_owner",
    "scan_before_the_sync",
]


class Died(Exception):
    """A writer has ended, as if its node had."""


class HeldRegisters:
    """`around(step, send)` runs each step of a write. The step is `store`, `remove` or a change's name."""

    def __init__(self, real, around):
        self._real, self._around = real, around

    def __getattr__(self, name):
        return getattr(self._real, name)

    def apply(self, key, change):
        return self._around(type(change).__name__, lambda: self._real.apply(key, change))

    def store_rows(self, rows):
        return self._around("store", lambda: self._real.store_rows(rows))

    def remove_rows(self, rows):
        return self._around("remove", lambda: self._real.remove_rows(rows))


def holding(around):
    """A `tamper` for `TableLoad.attempt`."""

    async def write(writer, *arguments):
        try:
            return await writer.write(*arguments)
        except Died:
            raise no_answer() from None

    def tamper(service):
        service, tables = copy.copy(service), copy.copy(service._tables)
        writer = ItemWriter(HeldRegisters(tables.registers, around), tables.catalog)
        service._tables, tables.writer = tables, copy.copy(writer)
        tables.writer.write = lambda *arguments: write(writer, *arguments)
        return service

    return tamper


def delaying(steps, seconds, *, dies_after=False):
    """Holds up the first of these steps."""
    is_first = True

    async def around(step, send):
        nonlocal is_first
        if not (step in steps and is_first):
            return await send()
        is_first = False
        await asyncio.sleep(seconds)
        outcome = await send()
        if dies_after:
            raise Died
        return outcome

    return holding(around)


FIRST_STEPS = ("ChangeItem", "LockIfNeeded")


class TableRaces(AtomicRaces):
    """Part of `Races`. Each makes a table of its own."""

    async def repeat_after_a_delete(self, name, *_):
        if key := await self._new_item(name):
            sending = self._tables.begin(("increment", key))
            await self._tables.attempt(sending, is_lost=True)
            await self._tables.get(key)
            await self._tables.write(("delete", key))
            await self._tables.attempt(sending)
            self._tables.end(sending)
            await self._tables.get(key)

    async def first_attempt_after_its_repeat(self, name, *_):
        if key := await self._new_item(name):
            await self._tables.write(("put", key))
            sending = self._tables.begin(("put", key, ABSENT))
            first = self._tables.attempt(sending, tamper=delaying(FIRST_STEPS, 0.3))
            await self._tables.attempt(sending)
            await self._tables.write(("delete", key))
            await first
            self._tables.end(sending)
            await self._tables.get(key)

    async def write_stalls_in_its_lock(self, name, *_):
        if key := await self._new_item(name, is_indexed=True):
            sending = self._tables.begin(("put", key))
            write = self._tables.attempt(sending, tamper=delaying(["CommitLock"], self._rng.choice([0.2, 1])))
            await asyncio.sleep(0.1)
            await self._tables.query(key, index=True)
            await write
            self._tables.end(sending)
            await self._tables.query(key, index=True)

    async def writer_dies_between_its_steps(self, name, *_):
        if key := await self._new_item(name, is_indexed=True):
            await self._tables.write(("put", key))
            step = self._rng.choice(["LockIfNeeded", "store", "CommitLock"])
            sending = self._tables.begin(("increment", key))
            await self._tables.attempt(sending, tamper=delaying([step], 0, dies_after=True))
            self._tables.end(sending)
            await self._tables.get(key)
            await self._tables.query(key, index=True)

    async def index_key_comes_back(self, name, *_):
        """The removal of an item's row is late, and the item has had the same index key again since."""
        if key := await self._new_item(name, is_indexed=True):
            await self._tables.write(("increment", key))
            sending = self._tables.begin(("delete", key))
            delete = self._tables.attempt(sending, tamper=delaying(["remove"], 0.4))
            await asyncio.sleep(0.1)
            await self._tables.write(("increment", key))
            await delete
            self._tables.end(sending)
            await self._tables.query(key, index=True)

    async def write_unaware_of_a_new_index(self, name, *_):
        """It has read the definition before the index was added, and is held up on the way to its item."""
        if not (key := await self._new_item(name, is_indexed=False)):
            return
        rng, tables = self._rng, self._tables
        if rng.random() < 0.4:
            await tables.write(("put", key))
        sending, dies = tables.begin(("put", key)), rng.random() < 0.5
        write = tables.attempt(sending, tamper=delaying(FIRST_STEPS, rng.choice([0.45, 2]), dies_after=dies))
        await asyncio.sleep(0.03)
        await tables.add_the_index(key.partition("/")[0])
        await write
        if dies:
            await rng.choice(
                [lambda: tables.get(key), lambda: tables.attempt(sending), lambda: asyncio.sleep(0)]
            )()
        tables.end(sending)
        await asyncio.sleep(0 if dies else 1.2)
        await tables.query(key, index=True)

    async def items_left_locked(self, name, *_):
        """A transaction has committed, and its coordinator resolves no lock."""

        async def nothing(*_, **__):
            pass

        def tamper(service):
            service, tables = copy.copy(service), copy.copy(service._tables)
            service._tables, tables.transactions = tables, copy.copy(tables.transactions)
            real = tables.transactions._coordinator
            tables.transactions._coordinator = replace(real, settler=(settler := copy.copy(real.settler)))
            settler.end = nothing
            return service

        if key := await self._new_item(name):
            await self._tables.write(("put", key))
            sending = self._tables.begin(("increment", key), ("put", key + "b"))
            await self._tables.attempt(sending, tamper=tamper)
            self._tables.end(sending)
            await self._tables.query(key, index=self._rng.random() < 0.3)

    async def change_committed_at_one_owner(self, name, *_):
        """A creation or a delete. `away` has heard nothing of the item, and `third` only of the proposal."""
        key = await self._new_item(name, is_indexed=False)
        if not key or len(owners := self._world.owners(self._tables.stored_key(key))) != 3:
            return
        (first, away, third), tables, is_delete = owners, self._tables, self._rng.random() < 0.5
        rounds = ("prepare_keys", "accept_keys", "commit_keys", "store_new", "fetch", "sums")
        self._lose(lambda source, to, method: away in (source, to) and method in rounds)
        if is_delete:
            await tables.write(("put", key), machine=first)
        self._lose(lambda source, to, method: method in (rounds if away in (source, to) else rounds[2:]))
        await tables.write(("delete" if is_delete else "put", key), machine=first)
        for absent, reader in ((third, away), (first, third)):
            self._lose(
                lambda source, to, method, absent=absent: absent in (source, to) or method in rounds[4:]
            )
            await tables.query(key, machine=reader)
        self._faults.intercept(None)

    async def item_restored_at_one_owner(self, name, *_):
        key, restore = await self._deleted_item(name)
        if not restore or len(owners := self._world.owners(self._tables.stored_key(key))) != 3:
            return
        self._lose(lambda source, to, method: method in ("store_new", "deliver", "fetch", "sums"))
        await restore(owners[0])
        await self._tables.query(key, machine=owners[0])
        self._lose(lambda source, to, _: owners[0] in (source, to))
        await self._tables.query(key, machine=owners[1])
        self._faults.intercept(None)

    async def scan_before_the_sync(self, name, *_):
        key, restore = await self._deleted_item(name)
        if not (restore and (owners := self._world.owners(self._tables.stored_key(key)))):
            return
        self._faults.disturb()
        for owner in owners:
            owner.disk.sync_s = 0.15
        write = self._faults.errand(restore(owners[0]))
        for _ in range(8):
            if write.done() or await self._tables.query(key):
                break
            await asyncio.sleep(0.06)
        for owner in owners:
            self._faults.inflict("restart", owner)
            owner.disk.sync_s = SYNC_S
        await write
        await asyncio.sleep(0.5)
        await self._tables.query(key)

    async def _deleted_item(self, name):
        """Its key, and a function that puts it back with a plain write, as a restore does."""
        if not (key := await self._new_item(name, is_indexed=False)):
            return None, None
        tables, stored_key = self._tables, self._tables.stored_key(key)
        await tables.attempt(sending := tables.begin(("put", key)))
        tables.end(sending)
        await asyncio.sleep(0.01)
        versions = [
            it for owner in self._world.owners(stored_key) for it in decode(owner.record(stored_key)).versions
        ]
        await tables.write(("delete", key))

        async def restore(machine):
            call = tables.history.begin("put", key)
            call.value = sending.calls[0].value
            with suppress(Problem):
                await machine.call(
                    lambda node: node.tables.registers.start_write(raw(stored_key), [version]).result()
                )
                tables.history.answered(call)

        version = versions and new_version(versions[0].value, versions[0].written_ms)
        return key, version and restore

    async def _new_item(self, name, *, is_indexed=None):
        """The key of an absent item, or None if its table could not be created."""
        table, is_indexed = (
            name.replace("/", ""),
            self._rng.random() < 0.5 if is_indexed is None else is_indexed,
        )
        return f"{table}/p/a" if await self._tables.create(table, is_indexed=is_indexed) else None
