"""A watcher of a random run. It moves from node to node with its cursor, and keeps a copy of the store."""

import asyncio
from contextlib import aclosing, suppress

from kvstore.model.grants import Grant, Role
from kvstore.model.problems import CursorExpired, Problem
from kvstore.replication.quorum import Quorum

PATIENCE_S = 12
PREFIXES = ("atomic/touched/", "cart/", "mixed/", "plain/", "race/", "rare/", "still/", "tx/")
GRANT = Grant((Role.READ, prefix.encode()) for prefix in PREFIXES)
STRICT = Quorum(strict=True)


class Watcher:
    def __init__(self, world, load, atomic, paths):
        self._atomic = atomic
        self._world, self._rng, self._load, self._paths = world, world.rng, load, paths
        self.copy, self._draft = {}, {}
        self.cursor = ""
        self.expiries = 0
        self._shown, self._ended = set(), set()
        self.revivals = []
        self.shown_in_transactions = {}
        self.is_scripted = self.had_a_log_trimmed = self.ending = False
        self.began_without_a_log = self.has_lost_a_log = False
        self._absent_at_first = set()
        self._visit = None

    async def client(self):
        while not self.ending:
            if (members := self._world.members()) and not self.is_scripted:
                await self.visit(self._rng.choice(members), self._rng.choice([0.02, 0.3, 2, 2]))
            await asyncio.sleep(self._rng.choice([0.01, 0.01, 0.01, 0.5, 3]))

    async def write_rarely(self):
        """No later write hides the loss of an event for these keys."""
        load, count = self._load, 0
        while not self.ending:
            await asyncio.sleep(self._rng.expovariate(2))
            if members := self._world.members():
                is_new = not count or self._rng.random() < 0.7
                count += is_new
                key = f"rare/{count if is_new else self._rng.randint(1, count)}"
                load.keys += [key] * is_new
                op = load.history.put(key) if is_new else load.history.delete(key)
                await load.write(self._rng.choice(members), op, STRICT)

    async def visit(self, machine, seconds):
        """What a frozen node sends after the watcher has left it is not heard."""
        visit = self._visit = object()

        async def follow(node):
            self._draft = {}
            updates = node.service.watch(GRANT, "", self.cursor, initial=True, heartbeat_s=1)
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds), aclosing(updates):
                    async for update in updates:
                        if self._visit is not visit:
                            return
                        self._take(update, node)

        async def call():
            try:
                await machine.call(lambda node: follow(node) if self._visit is visit else asyncio.sleep(0))
            except CursorExpired:
                if self._visit is visit:
                    self.cursor, self.expiries = "", self.expiries + 1
                    self._paths["an expired cursor"] += 1
            except Problem:
                self._paths["a watch that its node ended"] += 1

        await asyncio.wait([asyncio.ensure_future(call())], timeout=seconds + 0.001)
        if self._visit is visit:
            self._visit = None

    async def loiter(self, machine, seconds):
        """As another watcher, which keeps the node's feed reading."""

        async def follow(node):
            with suppress(TimeoutError):
                async with (
                    asyncio.timeout(seconds),
                    aclosing(node.service.watch(GRANT, "", heartbeat_s=1)) as updates,
                ):
                    async for _ in updates:
                        pass

        await machine.call(follow)

    async def gaps(self):
        """Once the cluster has healed, the copy must come to equal the store."""
        world, deadline = self._world, self._world.now + PATIENCE_S
        while True:
            machine = self._rng.choice(world.members())
            await self.visit(machine, 0.1 if world.now < deadline - PATIENCE_S + 0.2 else 1)
            keys = sorted(
                {*self.copy, *self._load.keys, *(it for it in self._atomic.keys if it.startswith("tx/"))}
            )
            held = {key: (await machine.get(key, STRICT)).values for key in keys if key.startswith(PREFIXES)}
            found = [
                f"gap: the watcher has {self.copy.get(key)} for {key}, and the store {values}"
                for key, values in held.items()
                if self.copy.get(key, []) != values
            ]
            if not found or world.now > deadline:
                return found + self.revivals
            await asyncio.sleep(0.01)  # A refusal by a lone node takes no time.

    def _take(self, update, node):
        for event in update.events:
            key, values = event.key.decode(), sorted(version.value for version in event.versions)
            (self.copy if self.cursor else self._draft)[key] = values
            self._load.history.event(0, key, values)
            if key.startswith("tx/"):
                self.shown_in_transactions.update(((key, int(value)), None) for value in values)
            if key.startswith("atomic/"):  # Each is written once, and the history does not know its touch.
                self.revivals += [f"backward: {key} came back"] * bool(values and key in self._ended)
                self._ended.update([key] * (not values and key in self._shown))
                self._shown.add(key)
        if update.cursor:
            if not self.cursor:
                self.copy = self._draft
                self._absent_at_first = {node for node, at in update.cursor.offsets.items() if at is None}
                self.began_without_a_log |= bool(self._absent_at_first)
            self.has_lost_a_log |= not self._absent_at_first.issuperset(update.cursor.lost)
            self._paths["a log that a watcher owed"] += (
                update.cursor.offsets != node.watches.feed.place.cursor.offsets and update.is_ready
            )
            self.cursor = node.service.cursor_text(update.cursor).decode()
