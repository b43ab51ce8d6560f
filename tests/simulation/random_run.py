"""One seed: a random cluster under random load, faults and ring changes, then healed and checked."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from cluster.errors import ClusterError
from kvstore.node.quorum import ALL, MAJORITY, Quorum
from kvstore.problems import Problem
from tests.simulation.world import World
from tests.support.history import NOTHING_SEEN, History, divergences

CLIENTS = 3
FAULTY_S = (6, 16)
KEYS = ["cart/1", "cart/2", "cart/3", "plain/1", "plain/2", "plain/3", "mixed/1", "mixed/2"]
STILL_KEYS = [f"still/{index}" for index in range(8)]  # Written once, so nothing hides their loss.


@dataclass
class Outcome:
    violations: list
    faults: list
    writes_acknowledged: int
    purged: int
    epochs: int
    steps: int


class RandomRun:
    def __init__(self, seed, only=None):
        """`only` names the faults and ring changes to draw on; by default the seed chooses."""
        self._only = only
        self.world = World(
            seed, tombstone_grace_s=0.5, request_timeout_s=0.8, repair_interval_s=4, give_up_move_after_s=2
        )
        self.rng = self.world.rng
        self.history = History(lambda: self.world.now)
        self.faults = []
        self._ending = False
        self._disk_lost = False
        self._errands = []

    def run(self):
        violations = self.world.run(self._scenario())
        nodes = [machine.node for machine in self.world.members()]
        return Outcome(
            violations,
            self.faults,
            self.history.writes_acknowledged,
            sum(node.stats.purged_records for node in nodes),
            nodes[0].membership.topology.epoch,
            self.world.scheduler.steps,
        )

    async def _scenario(self):
        world, rng = self.world, self.rng
        await world.found(rng.choice([1, 2, 3, 3, 3, 4, 4, 5, 6]), rng.choice(["abc", "abc", "abcd", "ab"]))
        for key in STILL_KEYS:
            await self._write(world.machines[0], self.history.put(key), Quorum())
        clients = [asyncio.ensure_future(self._client()) for _ in range(CLIENTS)]
        # Each run draws on only some kinds, which finds what a uniform mix would dilute.
        kinds = [kind for kind in FAULTS if rng.random() < 0.5] + [RandomRun.heal_all]
        if rng.random() < 0.75:
            kinds += rng.choices(RING_CHANGES, k=3)
        if self._only:
            kinds = [getattr(RandomRun, name) for name in self._only]
        end = world.now + rng.uniform(*FAULTY_S)
        while world.now < end:
            await asyncio.sleep(rng.expovariate(1.5))
            kind, machine = rng.choice(kinds), rng.choice(world.machines)
            self.faults.append(f"{world.now:.2f} {kind.__name__} {machine}")
            kind(self, machine)
        self._ending = True
        self.heal_all(None)
        await asyncio.gather(*clients, *self._errands)
        return await self._check_healed()

    async def _check_healed(self):
        world = self.world
        await asyncio.sleep(self.rng.choice([1, 1, 5]))  # Sometimes long enough for a purge.
        deadline = world.now + 60
        while True:
            await world.settle()
            if not (found := self._misplaced()) or world.now > deadline:
                break
            await asyncio.sleep(1)
        for key in KEYS + STILL_KEYS:
            await self._read(
                self.rng.choice(world.members()), self.history.get(key, final=True), Quorum(strict=True)
            )
        return found + self.history.violations()

    def _misplaced(self):
        world = self.world
        owners = {key: world.owners(key) for key in KEYS + STILL_KEYS}
        strays = [
            f"stray: {key} on {m}" for m in world.members() for key in m.stored_keys() if m not in owners[key]
        ]
        strays += [f"stray: hints on {m}" for m in world.members() if m.hint_count()]
        return strays + divergences(
            {key: {m.name: m.record(key) for m in its} for key, its in owners.items()}
        )

    async def _client(self):
        last = {}
        while not self._ending:
            await asyncio.sleep(self.rng.expovariate(8))
            if members := self.world.members():
                await asyncio.wait([task := asyncio.ensure_future(self._request(members, last))], timeout=0.3)
                self._errands.append(task)

    async def _request(self, members, last):
        rng, history = self.rng, self.history
        machine, key, action = rng.choice(members), rng.choice(KEYS), rng.random()
        quorum = Quorum(rng.choice([MAJORITY] * 8 + [1, ALL]), strict=rng.random() < 0.5)
        majority = quorum.size != 1
        if action < 0.03:
            op = history.listing(rng.choice(["", "cart/"]))
            with suppress(Problem):
                history.answered(op, strict=True, values=await machine.keys(op.key, rng.choice([3, 100])))
            return
        if action < 0.1:
            await self._read(machine, history.get(rng.choice(STILL_KEYS), majority=majority), quorum)
            return
        with_context = key.startswith("cart") or (key.startswith("mixed") and rng.random() < 0.6)
        basis = last.get(key, NOTHING_SEEN) if with_context else None
        if action < 0.5:
            op = await self._read(machine, history.get(key, majority=majority), quorum)
        elif action < 0.62:
            op = await self._write(machine, history.delete(key, basis, majority=majority), quorum)
        else:
            ttl_s = rng.choice([1, 2]) if rng.random() < 0.08 else None
            op = await self._write(machine, history.put(key, basis, ttl_s=ttl_s, majority=majority), quorum)
        if op.context:
            last[key] = op

    async def _read(self, machine, op, quorum):
        try:
            answer = await machine.get(op.key, quorum)
        except Problem:
            if op.final:
                raise
        else:
            self.history.answered(op, strict=answer.strict, context=answer.context, values=answer.values)
        return op

    async def _write(self, machine, op, quorum):
        value, context = op.value if op.kind == "put" else None, op.based_on and op.based_on.context
        with suppress(Problem):
            answer = await machine.put(op.key, value, context, quorum, op.ttl_s)
            self.history.answered(op, strict=answer.strict, context=answer.context)
        return op

    def _later(self, most_s, action):
        async def errand():
            await asyncio.sleep(self.rng.random() * most_s)
            action()

        self._errands.append(asyncio.ensure_future(errand()))

    def _command(self, command, *args, **options):
        async def errand(machine):
            with suppress(Problem, ClusterError):
                await machine.admin(command, *args, **options)

        if members := self.world.members():
            self._errands.append(asyncio.ensure_future(errand(self.rng.choice(members))))

    def _revive(self, machine):
        if machine.node is None:
            machine.start()

    def heal_all(self, _):
        self.world.network.heal()
        for machine in self.world.machines:
            machine.disk.full, machine.disk.sync_s = False, 0.002
            self._revive(machine)
            machine.loop.thaw()

    def power_loss(self, machine):
        machine.lose_power()
        self._later(self.rng.choice([0.1, 6]), lambda: self._revive(machine))

    def crash_mid_write(self, machine):
        """Restarts right after sending a record that it has not synced itself."""

        def crash():
            if machine.node and machine.loop.frozen is None:
                machine.restart()

        def on_frame(source, destination, frame):
            if source == machine.address and b"store" in frame and not self._ending:
                self.world.loop.call_soon(crash)
                if self.rng.random() < 0.2:
                    self.world.network.intercept = None

        self.world.network.intercept = on_frame

    def hold_back_gossip(self, machine):
        self.world.network.mute(machine, b"ping", b"_topology")

    def hold_back_healing(self, machine):
        self.world.network.mute(machine, b"deliver", b"root", b"absorb")

    def blackout(self, _):
        for machine in self.world.machines:
            machine.lose_power()
            self._later(0.5, lambda machine=machine: self._revive(machine))

    def freeze(self, machine):
        machine.loop.freeze()
        self._later(self.rng.choice([1, 8]), machine.loop.thaw)

    def partition(self, _):
        machines, network = self.world.machines, self.world.network
        side = self.rng.sample(machines, self.rng.randint(1, max(1, len(machines) // 2)))
        network.cut = set()
        network.partition(side, [m for m in machines if m not in side], one_way=self.rng.random() < 0.3)

    def cut_links(self, machine):
        others = [other for other in self.world.machines if self.rng.random() < 0.5 and other is not machine]
        self.world.network.partition([machine], others)

    def bad_network(self, _):
        network = self.world.network
        network.loss, network.duplication, network.stragglers = (
            self.rng.choice([0, 0.05, 0.2]) for _ in range(3)
        )

    def full_disk(self, machine):
        machine.disk.full = True
        self._later(4, lambda: setattr(machine.disk, "full", False))

    def slow_disks(self, _):
        for machine in self.world.machines:
            machine.disk.sync_s = self.rng.choice([0.002, 0.05, 0.3])

    def clock_jump(self, machine):
        machine.clock_offset_s = self.rng.choice([-3600, -0.5, 0.5, 3600])
        self.history.clock_error_s = max(self.history.clock_error_s, 2 * abs(machine.clock_offset_s))

    def join(self, _):
        for _ in range(self.rng.choice([1, 1, 2, 3])):
            if len(self.world.machines) < 7:
                rate = self.rng.choice([200, 1 << 20])
                self.world.machine(self.rng.choice("abc"), rebalance_rate=rate).start()

    def leave(self, machine):
        # Once a disk has been lost, fewer than three copies could not promise a second one.
        self._command("leave", machine.name, force=not self._disk_lost)

    def reweight(self, machine):
        self._command("reweight", machine.name, self.rng.choice([0.5, 2.0]))

    def abort(self, _):
        self._command("abort")

    def _may_lose_disk(self, machine):
        """At most one a run, and only where every write has a second copy."""
        founded_with_three = len(self.world.machines[0].settings.join) >= 3
        shrinking = any(" leave " in fault for fault in self.faults)
        if founded_with_three and not shrinking and not self._disk_lost and machine.ready:
            self._disk_lost = True
            return True
        return False

    def replace(self, machine):
        if self._may_lose_disk(machine):
            machine.empty()
            self._later(3, lambda: self._revive(machine))

    def remove(self, machine):
        """The node comes back later from its old disk, whether or not the removal was agreed."""
        if self._may_lose_disk(machine):
            machine.lose_power()
            self._command("remove", [machine.name], force=True)
            self._later(8, lambda: self._revive(machine))


FAULTS = [
    RandomRun.power_loss,
    RandomRun.crash_mid_write,
    RandomRun.hold_back_gossip,
    RandomRun.hold_back_healing,
    RandomRun.blackout,
    RandomRun.freeze,
    RandomRun.partition,
    RandomRun.cut_links,
    RandomRun.bad_network,
    RandomRun.full_disk,
    RandomRun.slow_disks,
    RandomRun.clock_jump,
]
RING_CHANGES = [
    RandomRun.join,
    RandomRun.join,
    RandomRun.leave,
    RandomRun.reweight,
    RandomRun.abort,
    RandomRun.replace,
    RandomRun.remove,
]
