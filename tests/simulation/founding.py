"""One seed: nodes that expect three start behind one name, under faults, and must found one cluster."""

import asyncio

from tests.simulation.world import STRICT, World

EXPECTED, NAME = 3, "all:1"
PATIENCE_S = 120


class FoundingRun:
    def __init__(self, seed):
        self.world = World(seed, expect=EXPECTED, give_up_move_after_s=5)
        self._rng, self._network = self.world.rng, self.world.network
        self._clusters, self._views = set(), {}
        self._losses_left = 0
        self.world.on_start = self._watch
        self.world.endpoints = self._endpoints

    def run(self):
        """The violations, one a line."""
        return self.world.run(self._scenario())

    async def _scenario(self):
        world, rng = self.world, self._rng
        size = rng.choice([3, 3, 4, 5])
        self._losses_left = min(1, 2 * EXPECTED - 1 - size)
        machines = [world.machine("abc"[index % 3], join=(NAME,)) for index in range(size)]
        self._network.intercept = self._on_frame  # It is set for as long as faults last.
        for machine in machines:
            self._show_some(machine)
        for _ in range(rng.randrange(10, 60)):
            await asyncio.sleep(rng.expovariate(12))
            faults = [
                *[self._start] * 4,
                self._restart,
                self._show_some,
                self._partition,
                self._heal,
                self._empty,
            ]
            rng.choice(faults)(rng.choice(machines))
        for machine in machines:
            self._start(machine)
        for _ in range(30):  # Each of them finds all the others in the end, and they found their cluster.
            if not self._clusters:
                self._network.heal()
                self._views = {}
                await asyncio.sleep(0.5)
        await asyncio.sleep(6)
        self._network.heal()
        self._network.intercept, self._views = None, {}
        deadline = world.now + PATIENCE_S
        while len(self._clusters) < 2 and not all(
            m.ready and len(m.topology.voters) == size for m in machines
        ):
            if world.now > deadline:
                return [f"stuck: {[machine.node.membership.why_not_ready() for machine in machines]}"]
            await asyncio.sleep(0.2)
        if len(self._clusters) > 1:
            return [f"split: {len(self._clusters)} clusters were founded"]
        await world.settle()
        await machines[0].put("k", b"v", quorum=STRICT)
        return [] if (await machines[-1].get("k", STRICT)).values == [b"v"] else ["lost: k"]

    def _watch(self, machine):
        membership = machine.node.membership
        membership.watch(lambda _: self._on_adopted(machine, membership.topology))

    def _on_adopted(self, machine, topology):
        """The first to have the cluster is often gone before anybody has heard of it."""
        is_first = not self._clusters
        self._clusters.add(topology.cluster_id)
        if is_first and self._network.intercept and self._rng.random() < 0.7:
            self._network.partition([machine], self.world.machines)
            for other in self.world.machines:
                self.world.loop.call_later(0.02, self._show_some, other)
                self.world.loop.call_later(0.03, self._restart, other)
            if self._rng.random() < 0.5:
                self.world.loop.call_later(0.04, self._empty, machine)

    def _on_frame(self, *_):
        return self._rng.choice([0, 0, 0, 0, 0.01, 0.2])

    def _endpoints(self, machine, address):
        everyone = [other.address for other in self.world.machines]
        return self._views.get(machine, everyone) if address == NAME else [address]

    def _show_some(self, machine):
        reachable = [
            m.address for m in self.world.machines if (machine.address, m.address) not in self._network.cut
        ]
        shown = {machine.address, *(it for it in reachable if self._rng.random() < 0.8)}
        if self._network.intercept:
            self._views[machine] = sorted(shown)

    def _start(self, machine):
        if not machine.node:
            machine.start()

    def _restart(self, machine):
        if machine.node:
            machine.restart()

    def _empty(self, machine):
        if self._losses_left and self._network.intercept:
            self._losses_left -= 1
            machine.empty()
            self._network.heal()
            machine.start()

    def _partition(self, machine):
        self._network.partition([machine], [m for m in self.world.machines if self._rng.random() < 0.5])

    def _heal(self, _):
        self._network.heal()
