"""Races for listings and watches. `races.py` says what a race is."""

import asyncio
from contextlib import contextmanager, suppress

from cluster.placement.ring import cell_at, position_of
from kvstore.model.changes import Touch
from kvstore.model.problems import Problem
from kvstore.replication.quorum import LINEARIZABLE
from tests.simulation.disk import SYNC_S

WATCH_RACES = [
    "listing_beside_a_stale_owner",
    "event_from_one_owner",
    "log_lost_with_the_power",
    "logs_out_of_reach",
    "logs_trimmed_in_turn",
    "logs_gone_with_their_owners",
    "successor_with_an_old_copy",
    "resume_into_a_running_batch",
    "delete_purged_by_former_owners",
    "expiry_beside_a_wrong_clock",
    "expiry_under_a_touch",
]


class WatchRaces:
    async def listing_beside_a_stale_owner(self, key, sound, other, stale):
        """Deleted keys fill its reply. After them comes a key of which it has the only copy in reach."""
        deleted = [key, *(self._new_key(f"{key}/{index}") for index in range(2))]
        await asyncio.gather(*(self._write(sound, self._history.put(each)) for each in deleted))
        self._cut_off(stale)
        await asyncio.gather(*(self._write(sound, self._history.delete(each)) for each in deleted))
        self._cut_off(sound)
        await self._write(other, self._history.put(self._new_key(f"{key}/last")))
        self._cut_off(other)
        op = self._history.listing(key, order="asc")
        with suppress(Problem):
            self._history.answered(op, strict=True, values=await stale.keys(key, 1, is_sorted=True))
        self._faults.inflict("heal_all", stale)

    async def event_from_one_owner(self, key, lone, one, other):
        """A failed write is on one owner. The watcher meets it, and then starts again without that owner."""
        with self._scripted():
            await self._write(lone, self._history.put(key))
            self._faults.intercept(
                lambda source, _, frame: 30 * (b"store" in frame and key.encode() in frame)
            )
            self._network.mute(lone, b"root", b"deliver")
            self._faults.errand(self._write(lone, self._history.put(key)))
            await self._watcher.visit(lone, 0.2)
            self._cut_off(lone)
            self._watcher.cursor = ""
            await self._watcher.visit(one, 0.3)

    async def log_lost_with_the_power(self, key, *owners):
        """The watcher is past entries that no disk has synced. Later ones get their offsets."""
        with self._scripted():
            visit = self._faults.errand(self._watcher.visit(owners[0], 1.2))
            await asyncio.sleep(0.1)
            self._faults.disturb()
            for owner in owners:
                owner.disk.sync_s = 4
            self._faults.errand(self._write(owners[0], self._history.put(self._new_key(f"unwatched/{key}"))))
            await visit
            for owner in owners:
                owner.disk.sync_s = SYNC_S
                self._faults.inflict("restart", owner)
            await self._write(owners[0], self._history.put(key))

    async def logs_out_of_reach(self, key, *owners):
        """A write reaches its owners one by one, and at each resume the last of them is out of reach."""
        with self._scripted():
            async for holder, via in self._spread_slowly(key, *owners):
                self._faults.disturb()
                self._network.mute(holder, b"read_log", b"read_synced")
                await self._watcher.visit(via, 1.3)
                self._network.muted -= {(holder.address, b"read_log"), (holder.address, b"read_synced")}

    async def logs_trimmed_in_turn(self, key, *owners):
        """Each owner drops its entry of a write unread. The other two logs are then read to their end."""
        with self._scripted():
            async for holder, via in self._spread_slowly(key, *owners):
                await self._trim_log(holder)
                await self._watcher.visit(via, 0.2)

    async def logs_gone_with_their_owners(self, key, first, *others):
        """The watcher passes the first entry of a write too early to see it. The other owners then leave."""
        with self._scripted():
            async for holder, via in self._spread_slowly(key, first, *others):
                if holder is first:
                    self._network.mute(first, b"read_synced")
                    await self._watcher.visit(via, 1.3)
            self._faults.inflict("heal_all", first)
            for other in others:
                self._faults.inflict("leave", other)
            await asyncio.sleep(4)

    async def successor_with_an_old_copy(self, key, relieved, *_):
        """A failed write is on a joiner and on the owner that it relieves. The watcher passes both entries.

        That owner then takes the key back from one that leaves, and the third owner drops its entry unread.
        """
        if self._watcher.had_a_log_trimmed:  # A second lost log would end the watch, and so hide a gap.
            return
        with self._scripted():
            await self._watcher.visit(relieved, 0.1)
            if not (joiner := self._faults._new_machine(relieved.settings.zone, 1 << 20, weight=3)):
                return
            self._network.mute(joiner, b"move_done")
            if not await self._soon(lambda: joiner.ready and joiner.topology.move):
                return
            if not (key := self._key_that_moves(key, relieved, joiner)):
                return
            others = [owner for owner in self._world.owners(key) if owner is not relieved]
            if len(others) != 2:
                return
            stayer, leaver = others
            self._faults.intercept(lambda _, __, frame: 30 * (b"store" in frame and key.encode() in frame))
            for holder in (relieved, joiner):
                self._network.mute(holder, b"root", b"deliver", b"absorb", b"read_synced", b"read_each")
            self._faults.errand(self._write(relieved, self._history.put(key)))
            await asyncio.sleep(0.1)
            await self._pass_on(key, relieved, joiner)
            self._network.muted.discard((joiner.address, b"move_done"))
            await self._soon(lambda: stayer.ready and not stayer.topology.move)
            await self._watcher.visit(stayer, 0.5)
            self._faults._command("leave", leaver.name, force=True)
            await self._soon(lambda: stayer.ready and stayer.topology.draining)
            await self._pass_on(key, joiner, stayer)
            await self._trim_log(stayer)

    async def resume_into_a_running_batch(self, key, slow, one, other):
        """A node's feed has read a key, but waits for another. A watcher that has seen more resumes there."""
        with self._scripted():
            await self._watcher.visit(slow, 0.1)
            self._faults.errand(self._watcher.loiter(slow, 1))
            await asyncio.sleep(0.05)
            self._faults.intercept(lambda _, to, frame: 0.25 * (to == slow.address and first.value in frame))
            first = self._history.put(key)
            await self._write(one, first)
            await asyncio.sleep(0.08)
            await self._write(one, self._history.put(key))
            await self._watcher.visit(one, 0.05)
            await self._watcher.visit(slow, 0.5)

    async def delete_purged_by_former_owners(self, key, *owners):
        with self._scripted():
            await self._write(owners[0], self._history.put(key))
            await self._watcher.visit(owners[0], 0.2)
            await self._write(owners[0], self._history.delete(key))
            await asyncio.sleep(2.5)
            self._faults.inflict("hand_over_to_new_members", owners[0])
            await asyncio.sleep(4)

    async def expiry_under_a_touch(self, key, via, *_):
        """A touch is accepted but not committed before the deadline. A later read finishes it."""
        with self._scripted():
            key = f"atomic/touched/{key}"
            self._atomic.unchecked_keys.append(key)
            await via.put(key, b"1", ttl_s=1)
            first, *others = self._world.owners(key)
            self._faults.intercept(lambda _, __, frame: 30 * (b"commit_keys" in frame))
            self._faults.errand(first.apply(key, Touch(900_000)))
            await asyncio.sleep(0.05)
            self._faults.intercept(None)
            self._cut_off(first)
            await self._watcher.visit(self._rng.choice(others or [via]), 2.5)
            self._faults.inflict("heal_all", first)
            await via.get(key, LINEARIZABLE)
            await self._watcher.visit(via, 0.3)

    async def expiry_beside_a_wrong_clock(self, key, ahead, *_):
        await self._write(ahead, self._history.put(key, ttl_s=900))
        self._faults.inflict("clock_jump", ahead)
        await asyncio.sleep(1.2)

    def _cut_off(self, machine):
        self._faults.disturb()
        self._network.cut = set()
        self._network.partition([machine], [m for m in self._world.machines if m is not machine])
        self._network.mute(machine, b"root", b"deliver")

    def _new_key(self, key):
        self._load.keys.append(key)
        return key

    def _key_that_moves(self, prefix, giver, taker):
        old, new = taker.topology.rings
        for key in (f"{prefix}/{index}" for index in range(20)):
            cell = cell_at(position_of(key.encode()))
            if giver.ready and set(old.owners(cell)) ^ set(new.owners(cell)) == {giver.id, taker.id}:
                return self._new_key(key)
        return None

    async def _soon(self, condition):
        """Whether it came true in time. Other faults may keep it from that."""
        for _ in range(150):
            if condition():
                return True
            await asyncio.sleep(0.02)
        return False

    async def _trim_log(self, machine):
        async def trim(node):
            node.records.changes.trim(asyncio.get_running_loop().time(), retention_s=-1)

        self._watcher.had_a_log_trimmed = True
        await machine.call(trim)

    async def _spread_slowly(self, key, first, second, third):
        """Yields each owner as it gets a write, and another one."""
        await self._watcher.visit(first, 0.1)
        visits = [self._faults.errand(self._watcher.visit(owner, 0.01)) for owner in (second, third)]
        await asyncio.gather(*visits)
        self._faults.intercept(lambda _, __, frame: 30 * (b"store" in frame and key.encode() in frame))
        for owner in (first, second, third):
            self._network.mute(owner, b"root", b"deliver")
        await self._write(first, self._history.put(key))
        for holder, via in ((first, second), (second, third), (third, first)):
            await self._pass_on(key, first, holder)
            yield holder, via

    async def _pass_on(self, key, source, target):
        """As anti-entropy would, at a moment of the race's choosing."""
        position = position_of(key.encode())

        async def merge(node):
            is_owner = target.ready and target.id in target.topology.owners(cell_at(position))
            if is_owner and (record := source.record(key)):
                node.records.merge([(position, record)])

        await target.call(merge)
        await asyncio.sleep(0.01)

    @contextmanager
    def _scripted(self):
        self._watcher.is_scripted = True
        try:
            yield
        finally:
            self._watcher.is_scripted = False
            self._faults.inflict("heal_all", self._world.machines[0])
