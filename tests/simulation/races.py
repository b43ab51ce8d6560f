"""Faults that need several steps in a narrow order, which single random ones would almost never make.

Each takes a new key and draws its nodes and delays. The other faults go on around it.
"""

import asyncio

from kvstore.replication.quorum import Quorum
from tests.simulation import transaction_load
from tests.simulation.atomic_load import PREFIX
from tests.simulation.atomic_races import ON_ANY_RING
from tests.simulation.default_races import DefaultRaces
from tests.simulation.snapshot_races import SNAPSHOT_RACES, SnapshotRaces
from tests.simulation.table_races import TABLE_RACES, TableRaces
from tests.simulation.transaction_races import STEP_RACES, TRANSACTION_RACES, TransactionRaces
from tests.simulation.watch_races import WatchRaces
from tests.simulation.world import STRICT
from tests.support.history import NOTHING_SEEN

RACES = [
    "dot_lost_at_a_restart",
    "value_replaced_before_its_second_dot",
    "attempt_left_on_its_coordinator",
    "hint_after_purge",
    "damage_after_purge",
    "damage_under_a_write",
    "damage_beside_a_stale_owner",
    "disk_error_after_a_recount",
    "restart_with_a_wrong_clock",
    "sloppy_after_a_wrong_clock",
]


class Races(TransactionRaces, WatchRaces, TableRaces, SnapshotRaces):
    def __init__(self, world, load, atomic_load, transactions, tables, snapshots, watcher, faults, clocks):
        self._tables, self._snapshots = tables, snapshots
        self._atomic, self._transactions, self._watcher, self._clocks = (
            atomic_load,
            transactions,
            watcher,
            clocks,
        )
        self._world, self._rng, self._network = world, world.rng, world.network
        self._load, self._history, self._faults = load, load.history, faults
        self._running = None

    def start(self, kind):
        """One at a time, and mostly only on a ring of three or more owners."""
        if (self._running is None or self._running.done()) and self._world.members():
            key = f"race/{len(self._load.keys)}"
            given = transaction_load.PREFIX + key if kind in TRANSACTION_RACES else key
            owners = self._world.owners(PREFIX + key if hasattr(DefaultRaces, kind) else given)
            needed = 1 if kind in (*ON_ANY_RING, *STEP_RACES, *TABLE_RACES, *SNAPSHOT_RACES) else 3
            if len(owners) >= needed and all(owner.ready for owner in owners):
                self._load.keys.append(key)
                self._rng.shuffle(owners)
                self._running = self._faults.errand(getattr(self, kind)(given, *owners[:3]))

    async def dot_lost_at_a_restart(self, key, *owners):
        """An owner gives a write its dot, restarts before its sync, and gives the next write one too."""
        outsiders = [machine for machine in self._world.members() if machine not in owners]
        if not outsiders:
            return
        minters = []

        def delay(_, to, frame):
            if key.encode() in frame and b"mint" in frame:
                minters.extend(owner for owner in owners if owner.address == to)
            return 30 if minters and minters[0].address == to and b"store" in frame else 0

        self._faults.intercept(delay)
        await self._write(self._rng.choice(outsiders), self._history.put(key, NOTHING_SEEN))
        for minter in minters[:1]:
            self._network.mute(minter, b"root", b"deliver")
            self._faults.inflict("restart", minter)
            await asyncio.sleep(0.3)
            await self._write(minter, self._history.put(key, NOTHING_SEEN))

    async def value_replaced_before_its_second_dot(self, key, *owners):
        """The owner that gave a write its dot falls silent, but is read, and the value is replaced."""
        outsiders = [machine for machine in self._world.members() if machine not in owners]
        if not outsiders:
            return
        writer, minters = self._rng.choice(outsiders), []

        def is_lost(source, to, method):
            if source is writer and method == "mint":
                minters.append(to)
            return to is writer and source in minters[:1]

        self._lose(is_lost)
        writing = self._faults.errand(self._write(writer, self._history.put(key, NOTHING_SEEN)))
        await asyncio.sleep(0.02)
        for minter in filter(lambda machine: machine.ready, minters[:1]):
            read = await self._load.read(minter, self._history.get(key), STRICT)
            await asyncio.sleep(0.001)
            basis = self._rng.choice([read, None]) if read.context else None
            await self._write(minter, self._history.put(key, basis))
        await writing
        self._faults.intercept(None)

    async def attempt_left_on_its_coordinator(self, key, first, *_):
        """A write with a context is stored only where it got its dot, and its client tries another node."""
        self._lose(lambda source, to, method: first in (source, to) and method not in ("stamp_each", None))
        await self._load.write_with_retries(first, key, NOTHING_SEEN)
        self._faults.intercept(None)

    async def hint_after_purge(self, key, writer, other, behind):
        """An owner is slow to hear of an epoch, so the hint for it is kept long after the write."""
        self._faults.disturb()
        self._network.mute(behind, b"_topology")
        await other.admin("throttle", self._rng.randrange(1 << 20, 1 << 21))
        await asyncio.sleep(0.01)
        self._network.muted.discard((behind.address, b"_topology"))
        started, lag_s = self._world.now, self._rng.uniform(0.4, 0.49)

        def delay(source, to, frame):
            answers = (source, to) == (behind.address, writer.address) and self._world.now < started + 0.02
            pushes = source == writer.address and b"push_topology" in frame
            return 2 if b"deliver" in frame else lag_s * (pushes or (answers and b"other_epoch" not in frame))

        self._faults.intercept(delay)
        await self._write(writer, self._history.put(key))
        await self._write(other, self._history.delete(key))
        await asyncio.sleep(1.5)

    async def damage_after_purge(self, key, victim, other, away):
        """Older files of the victim have a value of the key, and perhaps a hint of it."""
        if self._rng.random() < 0.5:
            self._faults.disturb()
            self._network.partition([victim], [away])
        await self._write(victim, self._history.put(key))
        await asyncio.sleep(2.2 if self._network.cut else 0.1)
        victim.disk.age()
        self._faults.inflict("heal_all", victim)
        await self._write(other, self._history.delete(key))
        for _ in range(16):
            await asyncio.sleep(0.5)
            if not any(machine.record(key) for machine in self._world.machines):
                self._faults.inflict("lose_files", victim)
                return

    async def damage_under_a_write(self, key, victim, slow, stale):
        """The victim syncs a write and loses it, while the write is still on its way to the next owner."""
        lag_s = slow.settings.request_timeout_s * self._rng.uniform(0.6, 0.95)
        delays = {victim.address: 0, stale.address: 30}
        writer = self._rng.choice(
            [m for m in self._world.members() if m not in (victim, stale, slow)] or [slow]
        )
        self._faults.intercept(
            lambda _, to, frame: key.encode() in frame and b"store" in frame and delays.get(to, lag_s)
        )
        self._network.mute(stale, b"root", b"deliver")
        victim.disk.age()
        writing = self._faults.errand(self._write(writer, self._history.put(key)))
        await asyncio.sleep(0.05)
        self._faults.inflict("lose_files", victim)
        await writing
        await self._read_without(slow, key, victim)

    async def damage_beside_a_stale_owner(self, key, victim, sound, stale):
        self._faults.disturb()
        self._network.partition([stale], [victim, sound])
        self._network.mute(stale, b"deliver", b"root")
        victim.disk.age()
        await self._write(victim, self._history.put(key))
        self._network.cut = set()
        self._faults.inflict("lose_files", victim)
        self._network.partition([sound], [victim, stale])
        await asyncio.sleep(2 + victim.settings.request_timeout_s)
        await self._read_without(sound, key, victim)

    async def disk_error_after_a_recount(self, _key, victim, *_):
        self._faults.inflict("bad_block", victim)
        has_begun = False
        for _ in range(800 if victim.disk.bad_block else 0):
            await asyncio.sleep(0.005)
            if victim.node is None:
                return
            has_begun |= victim.node.damage.uncounted
            if has_begun and victim.node.records._counted_below is None:
                self._faults.inflict("full_disk", victim)
                return

    async def restart_with_a_wrong_clock(self, key, wrong, right, away):
        """Two owners start again while the third is out of reach, and disagree about the time."""
        self._faults.disturb()
        self._network.partition([away], [wrong, right])
        self._faults.inflict("clock_jump", wrong)
        for machine in (wrong, right):
            self._faults.inflict("restart", machine)
        await self._write(self._rng.choice([wrong, right]), self._history.put(key, ttl_s=900))

    async def sloppy_after_a_wrong_clock(self, key, *owners):
        """Once a node's clock is right again, its sloppy write must lose to a later one."""
        outsiders = [machine for machine in self._world.members() if machine not in owners]
        if outsiders:
            writer = self._rng.choice(outsiders)
            self._faults.inflict("clock_jump", writer)
            await asyncio.sleep(0.5)
            self._faults.inflict("heal_all", writer)
            self._history.ordered_by_clocks.add(key)
            self._network.partition(owners, outsiders)
            await self._write(writer, self._history.put(key), Quorum())
            await asyncio.sleep(0.05)
            await self._write(owners[0], self._history.put(key))
            self._faults.inflict("heal_all", writer)

    async def _write(self, machine, op, quorum=STRICT):
        if machine.ready:
            await self._load.write(machine, op, quorum)
        await asyncio.sleep(0.001)  # So that the history shows what follows as later.

    async def _read_without(self, absent, key, reader):
        self._faults.disturb()
        self._network.partition([absent], [reader])
        if reader.ready:
            await self._load.read(reader, self._history.get(key), STRICT)
        self._faults.disturb()
        self._network.cut = set()
