"""All that a random run does to its cluster. Each kind of fault is a method of `Faults`."""

import asyncio
from contextlib import suppress
from dataclasses import replace

import msgspec

from cluster.errors import ClusterError
from cluster.placement.topology import Topology
from kvstore.model.problems import Problem
from kvstore.storage.disk import RECORDS, STATE
from tests.simulation.disk import SYNC_S

MACHINES_MAX = 7
SLOW_LINK_BYTES_PER_S = 20_000

OUTAGES = [
    "power_loss",
    "crash_mid_write",
    "hold_back_gossip",
    "hold_back_healing",
    "delay_hints",
    "blackout",
    "freeze",
    "stutter",
    "suspend",
    "partition",
    "cut_links",
    "bad_network",
    "full_disk",
    "slow_disks",
    "stall_disk",
    "clock_jump",
]
DAMAGE = ["bad_block", "lose_files", "roll_back"]
RING_CHANGES = [
    "join",
    "join",
    "leave",
    "reweight",
    "abort",
    "replace",
    "remove",
    "remove_two",
    "die",
    "swap_members",
    "duel",
    "crash_between_rounds",
    "forget_votes",
    "disaster",
    "join_over_a_slow_link",
]


class Faults:
    def __init__(self, world, invariants, clocks, is_whole):
        self._world, self._rng, self._network = world, world.rng, world.network
        self._invariants, self._clocks, self._is_whole = invariants, clocks, is_whole
        self._errands = []
        self._ending = False
        self._ended = world.loop.create_future()  # What is still to happen then happens at once.
        self._copy_lost = False
        self._shrinking = False
        self._may_force = self._rng.random() < 0.3
        self.dead = []  # Machines that stay off until the operator has removed them.
        self.writes_lost = False  # Whether more copies were destroyed than any store could bear.

    def inflict(self, kind, machine):
        self.disturb()
        if not (self._ending and kind != "heal_all"):
            getattr(self, kind)(machine)

    def disturb(self):
        self._invariants.disturbed_at = self._world.now

    def intercept(self, delay):
        self.disturb()
        self._network.intercept = delay

    async def end(self):
        self._ending = True
        self._ended.set_result(None)
        self.inflict("heal_all", self._world.machines[0])
        while not all(errand.done() for errand in self._errands):
            await asyncio.gather(*self._errands)
        self.inflict("heal_all", self._world.machines[0])

    def heal_all(self, _):
        self._network.heal()
        self._network.intercept = None
        for machine in self._world.machines:
            machine.disk.full, machine.disk.sync_s = False, SYNC_S
            self._clocks.correct(machine)
            self._revive(machine)
            machine.loop.thaw()

    def power_loss(self, machine):
        machine.lose_power()
        self._later(self._rng.choice([0.1, 6]), lambda: self._revive(machine))

    def restart(self, machine):
        if machine.node:
            machine.restart()

    def crash_mid_write(self, machine):
        """Restarts right after sending a record that it has not synced itself."""
        self._on_frames(b"store", lambda source, _: source is machine and self._crash_soon(machine))

    def crash_between_rounds(self, machine):
        """While proposers duel, they and their voters restart just as an accept is sent or answered."""

        def crash_one_end(*ends):
            self._later(0.005, lambda: self._crash_soon(self._rng.choice(ends)))
            return self._rng.choice([0, 0, 0.01, 0.05])

        self._on_frames(b"accept", crash_one_end)
        self.duel(machine)

    def forget_votes(self, machine):
        """A proposer is cut off just as it has won, and all others lose power before they hear of it."""
        others = [other for other in self._world.machines if other is not machine]

        def on_frame(source, _, frame):
            if source == machine.address and b"push_topology" in frame:
                self._network.intercept = None
                self._network.partition([machine], others)
                for other in others:
                    self._crash_soon(other)
                self._later(0.5, lambda: self.duel(machine), after_s=0.1)
                self._later(2, self._network.heal, after_s=1)
                return 5
            return 0

        self._network.intercept = on_frame
        self._command("throttle", self._rng.randrange(1 << 20, 1 << 21), via=machine)

    def duel(self, _):
        members = self._world.members()
        for proposer in self._rng.sample(members, min(len(members), 3)):
            rate = self._rng.randrange(1 << 20, 1 << 21)
            self._later(0.004, lambda m=proposer, rate=rate: self._command("throttle", rate, via=m))

    def hold_back_gossip(self, machine):
        self._network.mute(machine, b"ping", b"_topology")

    def hold_back_healing(self, machine):
        self._network.mute(machine, b"deliver", b"root", b"absorb")

    def delay_hints(self, _):
        self._on_frames(b"deliver", lambda *_: 8 * self._rng.random() ** 2)

    def blackout(self, _):
        for machine in self._world.machines:
            machine.lose_power()
            self._later(0.5, lambda machine=machine: self._revive(machine))

    def freeze(self, machine):
        machine.loop.freeze()
        self._later(self._rng.choice([1, 8]), machine.loop.thaw)

    def suspend(self, machine):
        self.errand(self.suspend_for(machine, self._rng.choice([1, 6]) * self._rng.random()))

    async def suspend_for(self, machine, seconds):
        """Its monotonic clock stands still, and its wall clock is right again when it wakes."""
        loop = machine.loop
        self._clocks.jumps += 1
        self.disturb()
        loop.suspend()
        await asyncio.wait([self._ended], timeout=seconds)
        self._clocks.jumps += 1
        self.disturb()
        loop.thaw()

    def stutter(self, machine):
        """The loop stalls again and again, too briefly for the node to be declared down."""
        for turn in range(4):
            self._later(0.05, machine.loop.freeze, after_s=turn * 0.6)
            self._later(0.4, machine.loop.thaw, after_s=turn * 0.6 + 0.1)

    def partition(self, _):
        machines = self._world.machines
        side = self._rng.sample(machines, self._rng.randint(1, max(1, len(machines) // 2)))
        self._network.cut = set()
        self._network.partition(
            side, [m for m in machines if m not in side], one_way=self._rng.random() < 0.3
        )

    def cut_links(self, machine):
        others = [m for m in self._world.machines if self._rng.random() < 0.5 and m is not machine]
        self._network.partition([machine], others)

    def bad_network(self, _):
        network = self._network
        network.loss, network.duplication, network.stragglers = self._rng.choices([0, 0.05, 0.2], k=3)

    def full_disk(self, machine):
        machine.disk.full = True
        self._later(4, lambda: setattr(machine.disk, "full", False))

    def slow_disks(self, _):
        for machine in self._world.machines:
            machine.disk.sync_s = self._rng.choice([SYNC_S, 0.05, 0.3])

    def stall_disk(self, machine):
        machine.disk.sync_s = 4
        self._later(0.5, lambda: setattr(machine.disk, "sync_s", SYNC_S))

    def clock_jump(self, machine):
        self._clocks.jump(machine, self._invariants.newest)
        self._later(self._rng.choice([1, 8]), lambda: self._clocks.correct(machine))

    def all_clocks_jump(self, _):
        self._clocks.jump_all()

    def bad_block(self, machine):
        if self._may_lose_a_copy(machine):
            bounds = [RECORDS + self._rng.randbytes(8) for _ in range(2)]
            bounds[0] = self._rng.choice([bounds[0], bounds[0], self._rng.choice(list(machine.disk.data))])
            machine.disk.spoil(*sorted(bounds))

    def lose_files(self, machine):
        if self._may_lose_a_copy(machine):
            machine.lose_power()
            machine.disk.lose_files()
            self._later(1, lambda: self._revive(machine))

    def roll_back(self, machine):
        snapshot, is_copy = self.snapshot(machine), self._rng.random() < 0.5
        self._later(4, lambda: self.restore(machine, snapshot, is_copy=is_copy), after_s=1)

    def snapshot(self, machine):
        return machine.disk, machine.disk.data.copy(), machine.disk.bad_block

    def restore(self, machine, snapshot, *, is_copy):
        """Only if others have synced what shows it up. A whole volume may meet any of them first."""
        disk, data, bad_block = snapshot
        if self._ending or disk is not machine.disk or bad_block or disk.bad_block or not machine.ready:
            return False
        if (stored := data.get(STATE + b"topology")) and len(Topology.decode(stored).nodes) == 1:
            return False  # It would know nobody to ask.
        others = [m for m in self._world.machines if m is not machine and m.ready]
        witnesses = [m for m in others if _knows_more(m.disk, machine.id, data)]
        is_told = witnesses and (is_copy or len(witnesses) == len(self._invariants.newest.nodes) - 1)
        if not (is_told and self._may_lose_a_copy(machine)):
            return False
        self.disturb()
        machine.lose_power()
        disk.data, machine.origin.is_copy, machine.is_from_the_past = data, is_copy, True
        machine.start()
        return True

    def join(self, _):
        for _ in range(self._rng.choice([1, 1, 2, 3])):
            self._new_machine(self._rng.choice("abc"), self._rng.choice([200, 1 << 20]))

    def join_over_a_slow_link(self, _):
        """The link stays slow when the other faults end."""
        members = self._world.members()
        if (
            members
            and not self._network.bytes_per_s
            and (joiner := self._new_machine("a", 1 << 20, weight=3))
        ):
            self._network.bytes_per_s[joiner.address] = SLOW_LINK_BYTES_PER_S
            self.errand(self._rng.choice(members).put("large", bytes(6 * SLOW_LINK_BYTES_PER_S)))

    def leave(self, machine):
        # Once a copy has been lost, a smaller ring could not promise a second one.
        force = self._may_force and not self._copy_lost
        self._shrinking |= force
        self._command("leave", machine.name, force=force)

    def swap_members(self, _):
        """New nodes are to take over from old ones, slowly. Some of the new ones die on the way."""
        old = self._world.members()[:3]
        for joiner in filter(None, [self._new_machine(machine.settings.zone, 100) for machine in old]):
            if self._rng.random() < 0.5:
                self._later(1, lambda joiner=joiner: self.die(joiner), after_s=1.5)
        for machine in old:
            self._later(0.5, lambda machine=machine: self._command("leave", machine.name), after_s=0.5)

    def hand_over_to_new_members(self, _):
        old = self._world.members()
        if len(self._world.machines) + len(old) <= MACHINES_MAX:
            for machine in old:
                self._new_machine(machine.settings.zone, 1 << 20)
                self._later(0.2, lambda machine=machine: self._command("leave", machine.name), after_s=0.5)

    def reweight(self, machine):
        self._command("reweight", machine.name, self._rng.choice([0.5, 1.0, 2.0]))

    def abort(self, _):
        self._command("abort")

    def die(self, machine):
        if not self._ending and (machine.is_still_filling or self._may_lose_a_copy(machine)):
            machine.lose_power()
            self.dead.append(machine)

    def replace(self, machine):
        if self._may_lose_a_copy(machine):
            seeds = dict.fromkeys([*machine.settings.join, *(m.address for m in self._world.members())])
            machine.settings = replace(machine.settings, join=tuple(seeds))  # A lone founder knew no other.
            machine.empty()
            self._later(3, lambda: self._revive(machine))

    def remove(self, machine):
        """The node comes back later from its old disk, whether or not the removal was agreed."""
        if self._may_lose_a_copy(machine):
            machine.lose_power()
            self._command("remove", [machine.name], force=self._may_force)
            self._later(6, lambda: self._revive(machine))

    def remove_two(self, machine):
        """Without --force, so the cluster must refuse if that could cost a write."""
        other = self._rng.choice(self._world.machines)
        if other is not machine and self._may_lose_a_copy(machine):
            for gone in (machine, other):
                gone.lose_power()
                self._later(4, lambda gone=gone: self._revive(gone), after_s=2)
            self._command("remove", [machine.name, other.name])

    def disaster(self, _):
        """Several voters die at once, whatever that costs."""
        voters = [m for m in self._world.members() if m.id in self._invariants.newest.voters]
        if len(voters) >= 3 and not (self.writes_lost or self._copy_lost or self._shrinking):
            self.writes_lost = self._copy_lost = self._invariants.may_fork = True
            for machine in self._rng.sample(voters, self._rng.randint(2, min(3, len(voters) - 1))):
                machine.lose_power()
                self.dead.append(machine)
            self._command("remove", [machine.name for machine in self.dead], force=True)

    def _may_lose_a_copy(self, machine):
        """One at a time, and only where every write has a second copy."""
        newest = self._invariants.newest
        if self._shrinking or self.writes_lost or not machine.ready or newest.ring.copies < 2:
            return False
        if self._copy_lost and (
            self.dead or not self._is_whole() or not all(e.done() for e in self._errands)
        ):
            return False
        self._invariants.paths["a second lost copy"] += self._copy_lost
        self._copy_lost = True
        return True

    def _new_machine(self, zone, rate, **settings):
        if len(self._world.machines) < MACHINES_MAX:
            return self._world.machine(zone, rebalance_rate=rate, **settings).start()
        return None

    def _on_frames(self, word, act):
        """For a few frames with that word. `act` gets their two ends, and may return a delay."""

        def intercept(source, destination, frame):
            if word not in frame:
                return 0
            if self._rng.random() < 0.2:
                self._network.intercept = None
            by_address = {machine.address: machine for machine in self._world.machines}
            return act(by_address[source], by_address[destination])

        self._network.intercept = intercept

    def _crash_soon(self, machine):
        def crash():
            if machine.node and machine.loop.frozen is None and not self._ending:
                self.disturb()
                machine.restart()

        self._world.loop.call_soon(crash)

    def _revive(self, machine):
        if machine.node is None and machine not in self.dead:
            machine.start()

    def _later(self, most_s, action, after_s=0):
        async def wait_and_act():
            delay_s = after_s + self._rng.random() * most_s
            await asyncio.wait([self._ended], timeout=delay_s)
            self.disturb()
            action()

        self.errand(wait_and_act())

    def _command(self, command, *args, via=None, **options):
        self._invariants.forced |= options.get("force", False)
        if members := self._world.members():
            self.errand((via or self._rng.choice(members)).admin(command, *args, **options))

    def errand(self, work):
        async def attempt():
            with suppress(Problem, ClusterError):
                await work

        self._errands.append(self._world.loop.create_task(attempt()))
        return self._errands[-1]


def _knows_more(disk, node, data):
    """Whether a disk has synced a point of the node's history that its older `data` lacks."""
    name = STATE + b"witnessed"
    unsynced = (old for _, replaced in disk._undo for key, old in replaced if key == name)
    stored = next(unsynced, disk.data.get(name))
    point = tuple(msgspec.msgpack.decode(stored).get(node, ())) if stored else ()
    return point > tuple(int.from_bytes(data.get(STATE + name, b"")) for name in (b"boot", b"progress"))
