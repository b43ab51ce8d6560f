"""Sets clocks wrong and right, and knows what the guarantees may then be held to."""

YEAR_S = 365 * 24 * 3600
OFFSETS_S = [-10 * YEAR_S, -3600, -0.5, 0.5, 3600, 10 * YEAR_S]
AGREED_ERROR_S = 1.5  # Of setting a deadline and judging it, while only a minority is wrong.


class Clocks:
    def __init__(self, world):
        self._world = world
        self._ever_wrong = set()
        self.jumps = 0
        self.majority_was_wrong = False

    @property
    def error_s(self):
        return 100 * YEAR_S if self.majority_was_wrong else AGREED_ERROR_S if self.jumps else 0

    def all_right(self):
        """After a wrong clock, that takes every node's having compared its own with the others'."""
        machines = self._world.machines
        return not self.jumps or not (
            self.majority_was_wrong or any(m.clock_offset_s or not m.knows_the_time for m in machines)
        )

    def jump(self, machine, topology):
        """Mostly keeps the wrong ones a minority, since little is promised otherwise."""
        if self._is_minority({*self._ever_wrong, machine.name}, topology) or self._world.rng.random() < 0.1:
            self.jumps += 1
            self._ever_wrong.add(machine.name)
            machine.clock_offset_s = self._world.rng.choice(OFFSETS_S)
            self.review(topology)

    def jump_all(self):
        self.jumps += 1
        self.majority_was_wrong = True
        for machine in self._world.machines:
            machine.clock_offset_s = 3600

    def correct(self, machine):
        if machine.clock_offset_s:
            self.jumps += 1
            machine.clock_offset_s = 0

    def review(self, topology):
        self.majority_was_wrong |= not self._is_minority(self._ever_wrong, topology)

    def _is_minority(self, names, topology):
        return 2 * sum(member.name in names for member in topology.nodes.values()) < len(topology.nodes)
