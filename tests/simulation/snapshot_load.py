"""Clients of a random run that take snapshots while others count and transfer money.

The counter writes 1, 2, 3 and on, each to a key of its own and only once the last was acknowledged. Every
fourth is an item of a table with an index. Each transfer also creates a receipt.
"""

import asyncio
from contextlib import suppress
from decimal import Decimal
from math import inf
from typing import NamedTuple

from kvstore.listing.pages import Listing
from kvstore.model.changes import Increment, Replace
from kvstore.model.grants import EVERYTHING
from kvstore.model.problems import Problem, TableInUse, TableNotFound
from kvstore.service.load import Share
from kvstore.service.requests import Transact
from kvstore.service.tables import Call
from kvstore.tables.data.schema import Layout, Table
from kvstore.tables.requests import ItemWrite, Kind, PageRequest
from tests.simulation.table_load import CLOCK_ERROR_S_MAX, INDEX, KEYS, number_in
from tests.simulation.world import STRICT

PREFIX, TABLE = "snap/", "counted"
ACCOUNTS = [f"{PREFIX}account/{name}" for name in "abc"]
NUMBERS_MAX, TRANSFERS_MAX = 12, 2  # Around one snapshot.


class Taken(NamedTuple):
    snapshot: object
    began: float
    ended: float
    readings: list


class SnapshotLoad:
    def __init__(self, world, paths):
        self._world, self._rng, self._paths = world, world.rng, paths
        self.ending = False
        self._numbers = []  # For each, when it was first sent and when it was acknowledged.
        self._receipts = {}  # The same, by key.
        self._taken, self._running, self._reported = [], [], []
        self._counting, self._has_table = asyncio.Lock(), False

    async def client(self):
        while not self.ending:
            await asyncio.sleep(self._rng.uniform(0.5, 5))
            if not self.ending:
                await self.take_under_load()

    async def finish(self):
        await asyncio.gather(*self._running)

    async def take_under_load(self, machine=None, *, pause_s=0.0, transfers=TRANSFERS_MAX):
        taking = asyncio.ensure_future(self.take(machine, after_s=0.02 * self._rng.random()))
        others = [self.count(NUMBERS_MAX, taking, pause_s), self._keep_transferring(transfers, taking)]
        self._running += map(asyncio.ensure_future, others)
        await taking

    async def take(self, machine=None, after_s=0.0):
        await asyncio.sleep(after_s)
        began = self._world.now
        with suppress(Problem):
            snapshot = await self._ask(machine, lambda it: it.snapshots.create(EVERYTHING, None))
            self._taken.append(taken := Taken(snapshot, began, self._world.now, []))
            self._paths["a snapshot"] += 1
            self._paths["a snapshot without some member"] += len(snapshot.kept) < len(self._world.members())
            await self._read(taken, None)

    async def count(self, numbers, until=None, pause_s=0.0, machine=None):
        """Writes the next numbers. One that fails is left for the next call."""
        async with self._counting:
            for _ in range(numbers):
                if not self._numbers or self._numbers[-1][1] < inf:
                    self._numbers.append([self._world.now, inf])
                try:
                    await self._write(len(self._numbers), machine)
                except Problem:
                    return
                self._numbers[-1][1] = self._world.now
                await asyncio.sleep(0.0001 + pause_s)
                if until and until.done():
                    return

    async def transfer(self, machine=None):
        source, target = self._rng.sample(ACCOUNTS, 2)
        changes = [(source, Increment(-1)), (target, Increment(1))]
        return await self._with_a_receipt(
            lambda key: self._ask(
                machine,
                lambda it: it.transact(EVERYTHING, Transact([*changes, (key, Replace(b""))]), Share(it.load)),
            )
        )

    async def create_alone(self, machine):
        return await self._with_a_receipt(lambda key: machine.apply(key, Replace(b"")))

    async def write_briefly(self):
        with suppress(Problem):
            await self._machine(None).put(f"{PREFIX}brief", b"", quorum=STRICT, ttl_s=2)

    async def violations(self, clock_error_s):
        """Call it once the cluster has healed."""
        for taken in self._taken if clock_error_s < CLOCK_ERROR_S_MAX else ():
            members = self._world.members()
            keepers = [m for m in members if m.id in taken.snapshot.kept]
            for machine in self._rng.sample(keepers, min(2, len(keepers))):
                whole = [m.id for m in members if _has_a_sound_copy(m, taken.snapshot)]
                if (problem := await self._read(taken, machine)) and taken.snapshot.cover(whole):
                    self._reported.append(f"unreadable: {problem}")
            if any(reading != taken.readings[0] for reading in taken.readings):
                self._reported.append(f"unsteady: {taken.snapshot.name} read as {taken.readings}")
            for values in taken.readings[:1]:
                self._check_numbers(taken, values)
                await self._check_transfers(taken, values)
        return self._reported

    def _check_numbers(self, taken, values):
        held = sorted(int(value) for key, value in values.items() if "number/" in key)
        least = sum(acknowledged < taken.began for _, acknowledged in self._numbers)
        most = sum(sent <= taken.ended for sent, _ in self._numbers)
        if held != list(range(1, len(held) + 1)):
            self._reported.append(f"gap: {taken.snapshot.name} has the numbers {held}")
        elif not least <= len(held) <= most:
            self._reported.append(
                f"lost: {taken.snapshot.name} has {len(held)} numbers, not {least} to {most}"
            )

    async def _check_transfers(self, taken, values):
        if total := sum(int(values.get(account, 0)) for account in ACCOUNTS):
            self._reported.append(f"torn: {taken.snapshot.name} has the total {total}: {values}")
        for key, (sent, acknowledged) in self._receipts.items():
            if key not in values and acknowledged < taken.began:
                self._reported.append(f"lost: {taken.snapshot.name} lacks {key}")
            elif key in values and (sent > taken.ended or not await self._has_committed(key)):
                self._reported.append(f"phantom: {taken.snapshot.name} has {key}")

    async def _has_committed(self, key):
        return self._receipts[key][1] < inf or (await self._machine(None).get(key, STRICT)).values

    async def _read(self, taken, machine):
        """Returns the problem, if it fails."""
        name, prefix = taken.snapshot.name, self._rng.choice([PREFIX, PREFIX, ""])
        listing, cursor, values = Listing(prefix, values=True, snapshot=name), "", {}
        try:
            while cursor is not None:
                items, cursor = await self._ask(
                    machine, lambda it, at=cursor: it.page(EVERYTHING, listing, at, 25)
                )
                values |= {key.decode(): its.versions[0].value for key, its in items}
            for key in [key for key, (_, acknowledged) in self._receipts.items() if acknowledged == inf]:
                its = await self._ask(machine, lambda it, key=key: it.snapshots.get(EVERYTHING, name, key))
                values.update((key, version.value) for version in its.versions)
            with suppress(TableNotFound):
                request = PageRequest(TABLE, limit=1000)
                page = await self._ask(machine, lambda it: it.snapshots.items(EVERYTHING, name, request))
                values |= {f"{PREFIX}number/{number}": number for number in map(number_in, page.items)}
        except Problem as problem:
            return problem
        taken.readings.append({key: value for key, value in values.items() if key.startswith(PREFIX)})
        return None

    async def _write(self, number, machine):
        if number % 4:
            await self._machine(machine).put(f"{PREFIX}number/{number}", b"%d" % number, quorum=STRICT)
            return
        if not self._has_table:
            with suppress(TableInUse):
                draft = Table(TABLE, Layout(b"", KEYS, (INDEX,)))
                await self._ask(machine, lambda it: it.tables.create(EVERYTHING, draft, Call()))
            self._has_table = True
        put = ItemWrite(TABLE, Kind.PUT, {"pk": str(number), "sk": "s", "g": "g", "v": Decimal(number)})
        await self._ask(machine, lambda it: it.tables.write(EVERYTHING, put, Call(), Share(it.load)))

    async def _keep_transferring(self, transfers, until):
        for _ in range(transfers):
            if not until.done():
                await self.transfer()

    async def _with_a_receipt(self, write):
        key = f"{PREFIX}receipt/{len(self._receipts)}"
        self._receipts[key] = times = [self._world.now, inf]
        with suppress(Problem):
            await write(key)
            times[1] = self._world.now
        return key

    def _machine(self, machine):
        return machine or self._rng.choice(self._world.members() or self._world.machines)

    def _ask(self, machine, work):
        return self._machine(machine).call(lambda node: work(node.service))


def _has_a_sound_copy(machine, snapshot):
    checkpoint = machine.disk.checkpoints.kept.get(snapshot.id)
    return checkpoint and not checkpoint.bad_block
