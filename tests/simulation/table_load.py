"""Clients of a random run that use tables as SDKs do, repeats included, while indexes and tables come and go.

An item holds the number `v`, so its calls are checked as those of a plain key are. `v` is also the sort key
of the index, which nearly every write therefore changes. A query counts as a read of each item in its range.
"""

import asyncio
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from math import inf

from kvstore.model.encoding import FLAGS_AT, is_occupied
from kvstore.model.grants import EVERYTHING
from kvstore.model.key_spaces import is_in_a_table
from kvstore.model.problems import AnswerForgotten, BadRequest, Problem, TableInUse, TableNotFound
from kvstore.service import tables as service
from kvstore.service.load import Share
from kvstore.tables import definitions
from kvstore.tables.catalog import key_of
from kvstore.tables.data.keys import ID_PART, item_key
from kvstore.tables.data.schema import Index, KeyAttribute, KeySchema, Layout, Table
from kvstore.tables.data.values import item_from
from kvstore.tables.expressions.tree import Add, Call, Comparison, Constant, Path, Set
from kvstore.tables.requests import ItemGet, ItemWrite, Kind, PageRequest, WriteOptions
from tests.simulation.world import raw, text_of
from tests.support.linearizability import ABSENT, PRESENT
from tests.support.serializability import TransactionHistory

KEYS = KeySchema((KeyAttribute("pk", "S"),), (KeyAttribute("sk", "S"),))
INDEX = Index(b"", "by_v", KeySchema((KeyAttribute("g", "S"),), (KeyAttribute("v", "N"),)), False, "ALL")
MAIN, CHURNING = "main", "churning"
REQUESTS_PER_GROUP = 16  # Keeps the checker quick.
PATIENCE_S = 0.7  # Of a client, before it repeats a call elsewhere.
CLOCK_ERROR_S_MAX = 300  # Receipts last for a quarter of an hour by the agreed time.


def key_attributes(key):
    """A key is `table/partition/name`."""
    return dict(zip(("pk", "sk"), key.split("/")[1:], strict=True))


def write_for(call):
    table, key, group = call.key.partition("/")[0], key_attributes(call.key), key_attributes(call.key)["pk"]
    if call.condition in (ABSENT, PRESENT):
        requires = Call(
            "attribute_exists" if call.condition == PRESENT else "attribute_not_exists", (Path("v"),)
        )
    else:
        requires = call.condition and Comparison("=", Path("v"), Constant.of(Decimal(call.condition)))
    if call.kind == "put":
        return ItemWrite(
            table, Kind.PUT, key | {"g": group, "v": Decimal(call.value)}, WriteOptions(requires)
        )
    if call.kind == "increment":
        actions = Add(Path("v"), Constant.of(Decimal(1))), Set(Path("g"), Constant.of(group))
        return ItemWrite(table, Kind.UPDATE, key, WriteOptions(requires, actions, "UPDATED_NEW"))
    return ItemWrite(table, Kind(call.kind), key, WriteOptions(requires))


def number_in(json):
    return int(item_from(json)["v"]) if json else None


def has_true_totals(machine):
    keys = [key for key in machine.stored_keys() if is_in_a_table(raw(key))]
    held = Counter(raw(key)[ID_PART] for key in keys if is_occupied(machine.record(key)[FLAGS_AT]))
    holdings = machine.node.tables.holdings
    return held == {owner_id: holdings.totals(owner_id).items for owner_id in holdings.ids()}


@dataclass
class Sending:
    """A call of an SDK: one write, or those of a transaction."""

    calls: list
    id: bytes
    attempts: int = 0
    is_in_doubt: bool = False
    is_answered: bool = False


class TableLoad:
    def __init__(self, world, paths):
        self._world, self._rng, self._paths = world, world.rng, paths
        self.history = TransactionHistory(lambda: world.now)
        self.ending = False
        self.writes_acknowledged = 0
        self.stored_keys = []
        self._layouts, self._keys, self._reported = {}, {}, []
        self._requests, self._attempts = [], []
        self._busy = []  # For each attempt at a write: its keys, its start and its end.

    async def client(self):
        rng = self._rng
        while not self.ending and MAIN not in self._layouts:
            await self.create(MAIN, is_indexed=rng.random() < 0.6)
            await asyncio.sleep(0.1)
        while not self.ending:
            await asyncio.sleep(rng.expovariate(4))
            keys = [f"{MAIN}/{len(self._requests) // REQUESTS_PER_GROUP}/{name}" for name in "ab"]
            self._requests += [
                asyncio.ensure_future(self._request(keys)) for _ in range(rng.choice([1, 1, 2]))
            ]
            await asyncio.wait(self._requests[-1:], timeout=0.2)

    async def change_definitions(self):
        while not self.ending:
            await asyncio.sleep(self._rng.uniform(0.2, 2.5))
            if self._rng.random() < 0.25:
                await self._use_a_name_again()
            elif MAIN in self._layouts and not await self.add_the_index(MAIN) and self._rng.random() < 0.25:
                await self._alter(MAIN, partial(definitions.without_index, name=INDEX.name))

    async def finish(self):
        await asyncio.gather(*self._requests)
        await asyncio.gather(*self._attempts)

    async def violations(self, clock_error_s):
        """Call it once the cluster has healed."""
        if self._layouts and clock_error_s < CLOCK_ERROR_S_MAX:
            for table in self._layouts:
                await self._compare_with_its_index(table)
            return self._reported + self.history.violations()
        return self._reported

    async def create(self, name, *, is_indexed):
        """Whether the table is there."""
        draft = Table(name, Layout(b"", KEYS, (INDEX,) * is_indexed))
        with suppress(Problem):
            with suppress(TableInUse):
                await self._ask(None, lambda it: it.create(EVERYTHING, draft, service.Call()))
            self._layouts[name] = (await self._ask(None, lambda it: it.table(EVERYTHING, name))).layout
            self.stored_keys.append(text_of(key_of(name)))
        return name in self._layouts

    def add_the_index(self, name):
        return self._alter(
            name, partial(definitions.with_index, draft=INDEX, index_id=self._rng.randbytes(8))
        )

    def stored_key(self, key):
        return text_of(item_key(self._layouts[key.partition("/")[0]], key_attributes(key)))

    def begin(self, *calls):
        """Each is a kind, a key and perhaps a condition."""
        begun = [
            self.history.begin(kind, key, condition=next(iter(rest), None)) for kind, key, *rest in calls
        ]
        self.history.join(begun)
        for call in begun:
            if call.key not in self._keys:
                self._keys[call.key] = None
                self.stored_keys.append(self.stored_key(call.key))
        return Sending(begun, self._rng.randbytes(8))

    async def write(self, *calls, machine=None):
        sending = self.begin(*calls)
        await self.attempt(sending, machine)
        self.end(sending)

    def attempt(self, sending, machine=None, *, is_lost=False, tamper=None):
        """`tamper` is given the node's service, and returns the one to use."""
        self._attempts.append(asyncio.ensure_future(self._attempt(sending, machine, is_lost, tamper)))
        return self._attempts[-1]

    def end(self, sending):
        """Only once all its attempts have ended."""
        for call in () if sending.is_answered or sending.is_in_doubt else sending.calls:
            self.history.not_applied(call)

    async def get(self, *keys, machine=None):
        gets = [ItemGet(key.partition("/")[0], key_attributes(key)) for key in keys]
        calls = [self.history.begin("get", key) for key in keys]
        self.history.join(calls)

        async def read(tables, share):
            return (
                await tables.get_together(EVERYTHING, gets, share)
                if gets[1:]
                else [await tables.get(EVERYTHING, *gets)]
            )

        with suppress(Problem):
            for call, found in zip(calls, await self._ask(machine, read, with_share=True), strict=True):
                self.history.answered(call, result=number_in(found.json))
        await asyncio.sleep(0.0001)  # So that the history shows what follows as later.

    async def query(self, key, *, index=False, machine=None):
        """Reads the partition of `key`. Returns its numbers by key, or None."""
        table, group, _ = key.split("/")
        keys, started = [it for it in self._keys if it.startswith(f"{table}/{group}/")], self._world.now
        calls = [self.history.begin("get", it) for it in keys]
        request = PageRequest(table, INDEX.name if index else None, {"g" if index else "pk": ("=", [group])})
        try:
            items = await self._items(request._replace(is_descending=self._rng.random() < 0.3), machine)
        except Problem:
            return None
        shown = {f"{table}/{group}/{item['sk']}": int(item["v"]) for item in items}
        if len(shown) < len(items) or (
            index and list(shown.values()) not in (sorted(shown.values()), sorted(shown.values())[::-1])
        ):
            self._reported.append(f"misindexed: a query gave {items}")
        for call in calls:
            is_moving = any(call.key in its and end >= started for its, _, end in self._busy)
            if call.key in shown or not (index and is_moving):
                self.history.answered(call, result=shown.get(call.key))
        self._paths["a query of an index"] += index
        await asyncio.sleep(0.0001)
        return shown

    async def _request(self, keys):
        rng, draw = self._rng, self._rng.random()
        await asyncio.sleep(0.004 * rng.random())
        if draw < 0.15:
            await self.get(*rng.sample(keys, rng.choice([1, 1, 2])))
        elif draw < 0.45:
            await self.query(keys[0], index=draw < 0.37)
        elif draw < 0.88:
            await self._send(
                self.begin(self._random_call(rng.choice(keys), ["put", "increment", "increment", "delete"]))
            )
        else:
            await self._send(
                self.begin(*(self._random_call(key, ["put", "increment", "delete", "check"]) for key in keys))
            )

    def _random_call(self, key, kinds):
        kind = self._rng.choice(kinds)
        return kind, key, self._rng.choice([ABSENT, PRESENT] + [None] * 4 * (kind != "check"))

    async def _send(self, sending):
        attempts = []
        while len(attempts) < 3 and not sending.is_answered and not self.ending:
            attempts.append(self.attempt(sending, is_lost=self._rng.random() < 0.15))
            await asyncio.wait(attempts[-1:], timeout=PATIENCE_S)
            await asyncio.sleep(0.05 * (not sending.is_answered))
        await asyncio.gather(*attempts)
        self.end(sending)

    async def _attempt(self, sending, machine, is_lost, tamper):
        writes, number = list(map(write_for, sending.calls)), sending.attempts
        call = service.Call(sending.id, is_repeat=number > 0)
        sending.attempts += 1

        async def run(tables, share):
            tables = tamper(tables) if tamper else tables
            try:
                if writes[1:]:
                    return await tables.write_together(EVERYTHING, writes, call, None, share)
                return [await tables.write(EVERYTHING, *writes, call, share)]
            except Problem as problem:
                if problem.facts.get("maybe_applied") or isinstance(problem, AnswerForgotten):
                    raise
                return None

        self._busy.append(busy := [{it.key for it in sending.calls}, self._world.now, inf])
        try:
            done = await self._ask(machine, run, with_share=True)
        except Problem:
            done, sending.is_in_doubt = None, True
        busy[-1] = self._world.now
        if done and (is_lost or number < sending.attempts - 1):  # The client no longer listens.
            sending.is_in_doubt = True
        elif done:
            self._note(sending, [written.report for written in done])
        await asyncio.sleep(0.0001)

    def _note(self, sending, reports):
        sending.is_answered, is_refused = True, any(report.failure for report in reports)
        self.writes_acknowledged += not is_refused
        for call, report in zip(sending.calls, reports, strict=True):
            result = number_in(report.attributes) if call.kind == "increment" and not is_refused else None
            self.history.answered(call, done=not report.failure, result=result)

    async def _items(self, request, machine=None):
        page = await self._ask(machine, lambda it: it.page(EVERYTHING, request))
        return list(map(item_from, page.items))

    async def _alter(self, name, alteration):
        with suppress(Problem):
            return await self._ask(None, lambda it: it.alter(EVERYTHING, name, alteration, service.Call()))

    async def _ask(self, machine, work, *, with_share=False):
        machine = machine or self._rng.choice(self._world.members() or self._world.machines)
        return await machine.call(
            lambda node: work(node.service.tables, *[Share(node.service.load)] * with_share)
        )

    async def _use_a_name_again(self):
        """Each step is at any node. After a failure, whose outcome is unknown, the name is given up."""
        name = f"{CHURNING}{self._rng.getrandbits(32)}"
        draft, put = Table(name, Layout(b"", KEYS)), ItemWrite(name, Kind.PUT, {"pk": "old", "sk": "old"})
        with suppress(Problem):
            await self._ask(None, lambda it: it.create(EVERYTHING, draft, service.Call()))
            try:
                await self._ask(
                    None, lambda it, share: it.write(EVERYTHING, put, service.Call(), share), with_share=True
                )
            except TableNotFound:
                self._reported.append(f"lost: the new table {name}")
            await self._ask(None, lambda it: it.delete(EVERYTHING, name, service.Call()))
            with suppress(TableNotFound):
                self._reported.append(
                    f"zombie: {name} was deleted, and has {await self._items(PageRequest(name))}"
                )
            await self._ask(None, lambda it: it.create(EVERYTHING, draft, service.Call()))
            if items := await self._items(PageRequest(name)):
                self._reported.append(f"zombie: the new table {name} has {items}")
            self._paths["a table's name that was used again"] += 1

    async def _compare_with_its_index(self, table):
        for _ in range(120):
            definition = await self._ask(None, lambda it: it.table(EVERYTHING, table))
            if not definition.build:
                break
            await asyncio.sleep(0.5)
        calls = [self.history.begin("get", key) for key in self._keys if key.startswith(f"{table}/")]
        items = {f"{table}/{it['pk']}/{it['sk']}": it for it in await self._items(PageRequest(table))}
        for call in calls:
            self.history.answered(call, result=int(items[call.key]["v"]) if call.key in items else None)
        if definition.layout.indexes:
            try:
                rows = await self._items(PageRequest(table, INDEX.name))
            except BadRequest as problem:
                self._reported.append(f"stuck: {problem}")
            else:
                if sorted(rows, key=lambda it: (it["pk"], it["sk"])) != [
                    items[key] for key in sorted(items, key=lambda it: it.split("/"))
                ]:
                    self._reported.append(f"misindexed: {table} has {items}, and its index {rows}")
