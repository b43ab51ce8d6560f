"""Narrow orders of events around late attempts, restored directories and suspended machines."""

import asyncio

from tests.simulation.atomic_load import PREFIX
from tests.simulation.atomic_races import LOST_S, AtomicRaces
from tests.simulation.disk import SYNC_S
from tests.support.linearizability import ABSENT, PRESENT

DEFAULT_RACES = [
    "request_waits_in_a_frozen_node",
    "directory_from_the_past",
    "past_directory_starts_alone",
    "past_directory_is_exposed_by_a_read",
    "promise_from_the_past",
    "hint_from_the_past",
    "vote_from_the_past",
    "deadline_after_a_suspend",
    "touch_accepted_during_a_purge",
    "accept_lost_with_the_power",
    "creations_in_one_proposal",
]


class DefaultRaces(AtomicRaces):
    """Part of `Races`."""

    async def request_waits_in_a_frozen_node(self, key, frozen, second, third):
        key = PREFIX + key
        self._faults.disturb()
        frozen.loop.freeze()
        await self._atomic.write_with_retries(frozen, self._rng.choice(["put", "delete"]), key)
        await self._at(second, "put", key)
        await asyncio.sleep(self._rng.choice([0, 3]))
        self._faults.disturb()
        frozen.loop.thaw()
        await asyncio.sleep(0.05)
        await self._at(third, "get", key)

    async def directory_from_the_past(self, key, victim, sound, stale):
        """Only `sound` shares a write with the victim. If `stale` saw nothing, the directory is a copy."""
        key, is_copy = PREFIX + key, self._rng.random() < 0.5
        snapshot = self._faults.snapshot(victim)
        if is_copy:
            self._lose(lambda source, to, _: stale in (source, to))
        self._faults.inflict("restart", victim)
        await asyncio.sleep(1.3)
        self._lose(lambda source, to, _: stale in (source, to))
        await self._at(victim, "put", key, condition=ABSENT)
        await asyncio.sleep(1.1)
        self._lose(lambda source, to, _: sound in (source, to))
        self._faults.restore(victim, snapshot, is_copy=is_copy)
        for _ in range(3):
            await self._at(stale, "put", key, condition=ABSENT)
            await asyncio.sleep(0.5)
        self._faults.intercept(None)

    async def past_directory_starts_alone(self, key, victim, sound, stale):
        """Its introductions are lost for a while, and other frames are not."""
        key = PREFIX + key
        snapshot = self._faults.snapshot(victim)
        await asyncio.sleep(1.6)
        self._lose(lambda source, to, _: stale in (source, to))
        await self._at(victim, "put", key, condition=ABSENT)
        self._lose(lambda source, to, method: sound in (source, to) or method == "introduce")
        self._faults.restore(victim, snapshot, is_copy=False)
        await asyncio.sleep(1.3)
        await self._at(victim, "put", key, condition=ABSENT)
        self._faults.intercept(None)

    async def past_directory_is_exposed_by_a_read(self, key, victim, sound, stale):
        """The victim answers its own read, and hears from `stale` that it is from the past only then."""
        key = PREFIX + key
        snapshot = self._faults.snapshot(victim)
        await asyncio.sleep(1.6)
        self._lose(lambda source, to, _: stale in (source, to))
        await self._at(victim, "put", key, condition=ABSENT)
        self._lose(lambda source, to, method: sound in (source, to) or method == "introduce")
        self._faults.restore(victim, snapshot, is_copy=False)
        await asyncio.sleep(1.1)
        for _ in range(100):
            if not (victim.node and victim.node.mesh.continuity._introductions):
                break
            await asyncio.sleep(0.01)
        self._lose(lambda source, to, _: sound in (source, to))
        await self._at(victim, "get", key)
        self._faults.intercept(None)

    async def promise_from_the_past(self, key, victim, sound, stale):
        """The victim has promised a ballot that is far above those of `stale`, and forgets that."""
        key = PREFIX + key
        await self._at(sound, "put", key)
        snapshot = self._faults.snapshot(victim)
        await asyncio.sleep(1.6)
        self._atomic.is_paused = True
        self._lose(
            lambda source, to, method: stale in (source, to) and method in ("prepare_keys", "accept_keys")
        )
        for _ in range(2):
            self._faults.inflict("restart", sound)
            await self._at(sound, "delete", key, condition=PRESENT)
            await self._at(sound, "put", key, condition=ABSENT)
        if self._faults.restore(victim, snapshot, is_copy=False):
            await self._until(lambda: not victim.mending, 10)
        self._lose(lambda source, to, _: sound in (source, to))
        await self._at(stale, "delete", key)
        await self._at(stale, "put", key, condition=ABSENT)
        self._faults.intercept(None)
        self._atomic.is_paused = False

    async def hint_from_the_past(self, key, victim, other, away):
        """The directory has a value and a hint of it, from before the key was deleted and purged."""
        key = PREFIX + key
        self._lose(lambda source, to, method: to is away and method in ("store_new", "deliver"))
        await self._at(victim, "put", key)
        await asyncio.sleep(2.2)
        snapshot = self._faults.snapshot(victim)
        self._faults.intercept(None)
        await self._at(other, "delete", key)
        if await self._until(lambda: not any(machine.record(key) for machine in self._world.machines), 8):
            self._faults.restore(victim, snapshot, is_copy=False)
            await self._until(lambda: not victim.mending, 8)
            await asyncio.sleep(1)
            await self._read_from_each_pair(key, victim, other, away)

    async def vote_from_the_past(self, _key, victim, sound, stale):
        """An epoch is chosen by the victim and `sound`, which never hears of it. `stale` tries another."""
        snapshot = self._faults.snapshot(victim)
        await asyncio.sleep(1.6)

        def keeps_the_secret(source, to, method):
            return method in ("push_topology", "pull_topology") or (method == "accept" and to is stale)

        self._lose(keeps_the_secret)
        await asyncio.wait([self._faults.errand(victim.admin("throttle", 1 << 21))], timeout=0.2)
        if self._faults.restore(victim, snapshot, is_copy=False):
            await self._until(lambda: victim.node and not victim.node.mesh.continuity.abstains, 5)
            self._lose(lambda source, to, _: sound in (source, to))
            await asyncio.wait([self._faults.errand(stale.admin("throttle", 1 << 22))], timeout=1)
        self._faults.intercept(None)

    async def deadline_after_a_suspend(self, key, sleeper, other, _):
        key = PREFIX + key
        await asyncio.sleep(1)
        await self._faults.suspend_for(sleeper, 5)
        await self._at(sleeper, "put", key, condition=ABSENT, ttl_s=4)
        await self._at(other, "put", key, condition=ABSENT, ttl_s=4)

    async def touch_accepted_during_a_purge(self, key, first, second, third):
        """Its accept reaches one owner after all have confirmed the expired value, and before the barrier."""
        key, held, confirmed = PREFIX + key, [], []
        owners = self._world.owners(key)
        outsiders = [machine for machine in self._world.members() if machine not in owners]
        if not outsiders:
            return

        def hold_back(source, to, frame):
            if key.encode() in frame and b"accept_keys" in frame:
                held.append((to, frame))
                return LOST_S
            if key.encode() in frame and b"doubts" in frame:
                confirmed.append(to)
            elif (
                held and confirmed and b"\xa4mark" in frame and (port := self._network.ports.get(held[0][0]))
            ):
                port.loop.call_soon(port.receive, held[0][1])
                held.clear()
            return 0

        await self._at(first, "put", key, ttl_s=1)
        await asyncio.sleep(0.9)
        self._faults.intercept(hold_back)
        await self._at(outsiders[0], "touch", key)
        await self._until(lambda: sum(not owner.record(key) for owner in owners) >= 2, 6)
        await self._read_from_each_pair(
            key, *sorted((first, second, third), key=lambda it: bool(it.record(key)))
        )

    async def accept_lost_with_the_power(self, key, first, second, third):
        """A proposal is committed only on its proposer, and the other owner that accepted it loses power."""
        key = PREFIX + key
        for owner in (second, first):  # Their ceilings are synced now.
            await self._at(owner, "put", key, condition=ABSENT)
        self._lose(lambda source, to, method: third in (source, to) or method in ("commit_keys", "root"))
        disk = second.disk
        disk.sync_s, disk.peek = 4, lambda key: 0  # Its syncs stall, and its reads do not.
        left = [self._faults.errand(self._at(first, "increment", key)) for _ in range(3)]
        await asyncio.sleep(0.1)
        self._lose(lambda source, to, _: first in (source, to))
        self._faults.inflict("restart", second)
        disk.sync_s = SYNC_S
        del disk.peek
        await asyncio.sleep(1.3)
        await self._at(third, "put", key, condition=PRESENT)
        await asyncio.gather(*left)
        await self._read_from_each_pair(key, first, second, third)

    async def creations_in_one_proposal(self, key, owner, *_):
        steps = [("put", ABSENT), ("delete", PRESENT), ("put", ABSENT)]
        await asyncio.gather(*(self._at(owner, kind, PREFIX + key, condition=it) for kind, it in steps))

    async def create_on_new_members(self, key, owner, *_):
        """A key is created, deleted and purged. All members are replaced, and it is created again."""
        key, self._atomic.is_paused = PREFIX + key, True
        await self._at(owner, "put", key, condition=ABSENT)
        await self._at(owner, "delete", key)
        if await self._until(lambda: not owner.record(key), 6):
            self._faults.inflict("hand_over_to_new_members", owner)
            for _ in range(600):
                await asyncio.sleep(0.01)
                if (owners := self._world.owners(key)) and owner not in owners:
                    await self._at(owners[0], "put", key, condition=ABSENT)
                    break
        self._atomic.is_paused = False
