"""One seed: a random cluster under random load, faults and ring changes, then healed and checked."""

import asyncio
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from random import Random
from unittest.mock import patch

from cluster.errors import ClusterError
from cluster.placement import allocation
from kvstore.model.problems import Problem
from kvstore.replication.quorum import Quorum
from tests.simulation.atomic_load import AtomicLoad
from tests.simulation.atomic_races import ATOMIC_RACES
from tests.simulation.clocks import Clocks
from tests.simulation.default_races import DEFAULT_RACES
from tests.simulation.faults import DAMAGE, OUTAGES, RING_CHANGES, Faults
from tests.simulation.invariants import Invariants, lacks_a_write_quorum
from tests.simulation.load import STILL_KEYS, Load
from tests.simulation.races import RACES, Races
from tests.simulation.snapshot_load import SnapshotLoad
from tests.simulation.snapshot_races import SNAPSHOT_RACES
from tests.simulation.table_load import TableLoad, has_true_totals
from tests.simulation.table_races import TABLE_RACES
from tests.simulation.transaction_load import TransactionLoad
from tests.simulation.transaction_races import STEP_RACES, TRANSACTION_RACES
from tests.simulation.watch_races import WATCH_RACES
from tests.simulation.watcher import Watcher
from tests.simulation.world import STRICT, World
from tests.support.history import divergences

CLIENTS = 2
FAULTY_S = (3, 9)
PATIENCE_S = 90
OPERATOR_AFTER_S = 2

# Rare paths that only a node sees, by the counter that it keeps of each.
COUNTED_PATHS = {
    "a released value": "expired_records",
    "a purge": "purged_records",
    "a purge that met a move": "purges_interrupted",
    "a salvage": "damage_found",
    "a directory from the past": "rollbacks_found",
    "a dropped ghost": "ghosts_dropped",
    "an atomic operation that was handed over": "atomic_handovers",
    "a committed transaction": "transactions_committed",
    "a refused transaction": "transactions_refused",
    "a replayed transaction": "transactions_replayed",
    "a transaction that was tried again": "transaction_retries",
    "a lock that another node settled": "locks_settled",
    "a replayed write of an item": "item_writes_replayed",
    "an item added to a newer index": "items_indexed",
    "a stale row that a query removed": "stale_rows_removed",
    "a dropped table or index that was freed": "dropped_records",
}


@dataclass
class Outcome:
    violations: list
    faults: list
    writes_acknowledged: int = 0
    epochs: int = 0
    steps: int = 0
    paths: Counter = field(default_factory=Counter)


class RandomRun:
    def __init__(self, seed, only=None, **settings):
        """`only` names the faults to draw on. It and any setting that is not given come from the seed."""
        self._only = only
        # With `only_tables`, the only clients are those of tables and snapshots, which halves the time.
        self._only_tables = settings.pop("only_tables", False)
        self._is_watched = settings.pop("watched", not (only or self._only_tables))
        draw = Random(f"settings {seed}").choice
        self._has_transactions = settings.pop("transacting", not (only or self._only_tables))
        self._has_tables = settings.pop("tables", self._only_tables or (not only and seed % 2 == 0))
        self._has_snapshots = not only and (self._only_tables or seed % 3 == 0)
        self._size = settings.pop("size", None) or draw([1, 2, 3, 3, 3, 3, 4, 4, 5, 6])
        self._held = settings.pop("held", not (only or self._only_tables) and draw([True, *[False] * 9]))
        drawn = {
            "replicas": draw([1, 2, 3, 3, 3, 3, 4, 5]),
            "request_timeout_s": draw([0.3, 0.8, 0.8, 2]),
            "tombstone_grace_s": draw([0, 0.5, 0.5, 3, 86_400]),
            "give_up_move_after_s": draw([1, 2, 5]),
            "repair_interval_s": draw([2, 4]),
            "scrub_interval_s": 3,
            "change_retention_s": draw([1, 3600, 3600, 3600]),
            "idempotency_window_s": draw([1, 3600]),
        }
        self.world = world = World(seed, **drawn | settings)
        self.rng = world.rng
        self.faults = []
        self._invariants, self._clocks = Invariants(world), Clocks(world)
        self._load = Load(world, self._invariants, self._clocks)
        self._faults = Faults(world, self._invariants, self._clocks, self._is_whole)
        self._atomic = AtomicLoad(world, self._invariants.paths)
        self._transactions = TransactionLoad(world, self._atomic, self._clocks, self._invariants.paths)
        self._tables = TableLoad(world, self._invariants.paths)
        self._snapshots = SnapshotLoad(world, self._invariants.paths)
        self._watcher = Watcher(world, self._load, self._atomic, self._invariants.paths)
        self._races = Races(
            world,
            self._load,
            self._atomic,
            self._transactions,
            self._tables,
            self._snapshots,
            self._watcher,
            self._faults,
            self._clocks,
        )
        self.history = self._load.history
        self._last_copies = {}  # By node: the still keys that it held when whole quorums were removed.
        self._invariants.on_epoch = self._on_epoch

    def run(self):
        # No guarantee needs an even ring, and the search for one would take a fifth of the time.
        with patch.multiple(allocation, STEPS_MIN=5, STEPS_PER_TOKEN=1):
            violations = self.world.run(self._scenario())
        paths = self._invariants.paths
        for node in self.world.nodes:
            paths.update({path: getattr(node.stats, counter) for path, counter in COUNTED_PATHS.items()})
            paths["an adopted proposal"] += node.agreement.proposals_adopted
        return Outcome(
            self._invariants.violations + violations,
            self.faults,
            self.history.writes_acknowledged + self._tables.writes_acknowledged,
            self._invariants.newest.epoch,
            self.world.scheduler.steps,
            paths,
        )

    async def _scenario(self):
        world, rng, load = self.world, self.rng, self._load
        founders = await world.found(
            self._size, rng.choice(["abc", "abc", "abcd", "ab"]), hold_level=self._held
        )
        for machine in founders:  # So the level rises once each has restarted.
            machine.settings = replace(machine.settings, hold_level=False)
        for key in () if self._only_tables else STILL_KEYS:
            await load.write(world.machines[0], self.history.put(key), Quorum())
        plain = [] if self._only_tables else [*[load.client] * CLIENTS, self._atomic.client]
        clients = [asyncio.ensure_future(client()) for client in plain]
        if self._has_tables:
            clients += map(asyncio.ensure_future, (self._tables.client(), self._tables.change_definitions()))
        if self._has_snapshots:
            clients.append(asyncio.ensure_future(self._snapshots.client()))
        if self._has_transactions:
            clients.append(asyncio.ensure_future(self._transactions.client()))
        if self._is_watched:
            clients += map(asyncio.ensure_future, (self._watcher.client(), self._watcher.write_rarely()))
        kinds = self._only or self._draw_kinds()
        end = world.now + rng.uniform(*FAULTY_S)
        while world.now < end and not self._invariants.violations:
            await asyncio.sleep(rng.expovariate(2))
            kind, machine = rng.choice(kinds), rng.choice(world.machines)
            self.faults.append(f"{world.now:.2f} {kind} {machine}")
            if rng.random() < 0.2:
                machine.disk.age()
            if hasattr(Races, kind):
                self._races.start(kind)
            else:
                self._faults.inflict(kind, machine)
        load.ending = self._atomic.ending = self._watcher.ending = self._tables.ending = True
        self._snapshots.ending = True
        await asyncio.gather(self._faults.end(), *clients)
        await asyncio.gather(
            load.finish(),
            self._atomic.finish(),
            self._transactions.finish(),
            self._tables.finish(),
            self._snapshots.finish(),
        )
        if self._invariants.violations:
            return []
        return await self._heal() or await self._check_history()

    def _draw_kinds(self):
        """Only some of them, so that those run deep where a uniform mix would dilute them."""
        rng = self.rng
        share = rng.choice([0.15, 0.3, 0.5])
        kinds = [kind for kind in OUTAGES if rng.random() < share] + ["heal_all"]
        if rng.random() < 0.4:
            kinds += rng.choices(DAMAGE, k=2)
        if rng.random() < 0.75:
            kinds += rng.choices(RING_CHANGES, k=3)
        if self._has_tables and rng.random() < 0.6:
            kinds += rng.choices(TABLE_RACES, k=2)
        if self._has_snapshots and rng.random() < 0.4:
            kinds += rng.choices(SNAPSHOT_RACES)
        if self._only_tables:
            return kinds
        if rng.random() < 0.2:
            kinds += rng.choices(RACES) * 2
        if rng.random() < 0.3:
            kinds += rng.choices(ATOMIC_RACES) * 2
        if rng.random() < 0.2:
            kinds += rng.choices(DEFAULT_RACES) * 2
        if rng.random() < 0.4:
            purges_soon = self.world.machines[0].settings.tombstone_grace_s < 1
            kinds += rng.choices(TRANSACTION_RACES if purges_soon else STEP_RACES, k=2)
        if rng.random() < 0.15:
            kinds += rng.choices(WATCH_RACES) * 2
        return kinds

    async def _heal(self):
        """The dead return once they have been removed, and must then serve nothing."""
        world = self.world
        await asyncio.sleep(self.rng.choice([0.1, 0.1, 0.1, 3]))  # Sometimes long enough for a purge.
        started = world.now
        while obstacles := await self._obstacles():
            if world.now > started + PATIENCE_S or self._invariants.violations:
                return obstacles
            if world.now > started + OPERATOR_AFTER_S and world.members():
                with suppress(Problem, ClusterError):
                    await self._operate(self.rng.choice(world.members()))
            await asyncio.sleep(0.5)
        world.network.bytes_per_s.clear()
        living = tuple(machine.address for machine in world.members())
        for machine in self._faults.dead:
            machine.start(join=living)
        self._faults.dead.clear()
        return [] if len(living) == len(world.members()) and self._is_whole() else await self._heal()

    async def _obstacles(self):
        world = self.world
        if not (members := world.members()):
            return ["stuck: no node is ready"]
        waiting = [m for m in world.machines if m.node and not m.ready and not m.node.membership.removed]
        status = await members[0].status()
        names = sorted(member["name"] for member in status["members"] if member["health"] == "up")
        if zombies := [m for m in members if m.id in self._invariants.newest.removed]:
            return [f"zombie: {zombies} were removed, and still serve"]
        if (
            waiting
            or not status["settled"]
            or len(names) < len(status["members"])
            or len(names) != len(members)
        ):
            problems = [m.node.membership.why_not_ready() for m in waiting] + [
                m["problem"] for m in status["members"]
            ]
            return [f"stuck: {members} {waiting}: {status['move']} {status['warnings']} {problems}"]
        ids = {machine.id for machine in members if machine.node}
        if strangers := [m for m in members if m.node and not ids.isdisjoint(m.node.peers.unconfirmed)]:
            return [f"stuck: {strangers} have yet to repeat an introduction that was lost"]
        return self._misplaced() or [
            f"stuck: {m} has {keys} unsettled" for m in members if (keys := m.unsettled_keys())
        ]

    async def _operate(self, via):
        """Only what is the operator's to decide: who is gone for good, and how fast data may move."""
        topology = via.topology
        running = {machine.id for machine in self.world.machines if machine.node}
        is_moving = not (topology.stable and all(m.node._cleanup.clean for m in self.world.members()))
        if gone := [member.name for node, member in topology.nodes.items() if node not in running]:
            self._invariants.forced = True
            if any(set(m.node._rollback.awaited) - running for m in self.world.members()):
                await via.admin("repair", accept_loss=True)
            await via.admin("remove", gone, force=True)
        elif topology.stable and topology.postponed:
            await via.admin("abort")
        elif is_moving and not topology.rate:
            await via.admin("throttle", 1 << 20)

    def _is_whole(self):
        members = self.world.members()
        return (
            self._invariants.newest.stable
            and {machine.id for machine in members} == set(self._invariants.newest.nodes)
            and not self._misplaced()
        )

    def _misplaced(self):
        world = self.world
        members = world.members()
        if ailing := [
            f"unmended: {m}"
            for m in members
            if m.disk.bad_block or m.disk.stalled or m.mending or m.node.store.problem
        ]:
            return ailing
        if miscounted := [f"miscounted: the hash tree of {m}" for m in members if not m.has_a_true_tree()]:
            return miscounted
        if miscounted := [f"miscounted: the tables of {m}" for m in members if not has_true_totals(m)]:
            return miscounted
        owners = {
            key: world.owners(key)
            for key in [
                *self._load.keys,
                *self._atomic.keys,
                *self._atomic.unchecked_keys,
                "large",
                *self._tables.stored_keys,
            ]
        }
        strays = [
            f"stray: {key} on {m}"
            for m in members
            for key in m.stored_keys()
            if m not in (owners.get(key) or world.owners(key))
        ]
        strays += [f"stray: hints on {m}" for m in members if m.hint_count()]
        return strays + divergences(
            {key: {m.name: m.record(key) for m in its} for key, its in owners.items()}
        )

    async def _check_history(self):
        world, history = self.world, self.history
        finals = {
            key: await self._load.read(self.rng.choice(world.members()), history.get(key, final=True), STRICT)
            for key in ([] if self._only_tables else self._load.keys)
        }
        if self._faults.writes_lost:
            held = {key for m in world.members() for key in self._last_copies.get(m.id, ())}
            return [f"destroyed: the last copy of {key}" for key in sorted(held) if not finals[key].values]
        removed = self._invariants.newest.removed
        self._load.excuse_sloppy_writes_on([m.disk for m in world.machines if m.node and m.id in removed])
        await self._atomic.read_all()
        gaps = await self._check_the_watcher() if self._is_watched else []
        history.clock_error_s = self._atomic.history.clock_error_s = self._clocks.error_s
        if self._clocks.majority_was_wrong:
            history.ordered_by_clocks.clear()
        repeats = self._transactions.violations(self._watcher) + await self._tables.violations(
            self._clocks.error_s
        )
        repeats += await self._snapshots.violations(self._clocks.error_s)
        return history.violations() + repeats + self._atomic.history.violations() + gaps

    async def _check_the_watcher(self):
        gaps, world, watcher = await self._watcher.gaps(), self.world, self._watcher
        may_lose_a_log = (
            world.machines[0].settings.change_retention_s < 60
            or watcher.had_a_log_trimmed
            or any(node.stats.damage_found or node.stats.rollbacks_found for node in world.nodes)
        )
        if may_lose_a_log:
            return gaps
        if watcher.has_lost_a_log:
            gaps.append("expired: a log, though none was trimmed or damaged")
        if watcher.expiries and not (self._invariants.newest.removed or watcher.began_without_a_log):
            gaps.append("expired: a cursor, with no log lost")
        return gaps

    def _on_epoch(self, before, after):
        self._clocks.review(after)
        if after.removed != before.removed and self._faults.writes_lost and lacks_a_write_quorum(after):
            self._invariants.paths["a lost write quorum"] += 1
            self._last_copies = {
                machine.id: [key for key in STILL_KEYS if machine.has_synced(key)]
                for machine in self.world.members()
                if machine.id in after.nodes
            }
