"""A network that loses, delays, reorders, repeats and partitions."""


class SimulatedNetwork:
    def __init__(self, rng):
        self._rng = rng
        self.ports = {}  # By address, for the processes that run.
        self.cut = set()  # Pairs of addresses, from and to.
        self.muted = set()  # Pairs of an address and a word: its frames with that word are lost.
        self.loss = self.duplication = self.stragglers = 0.0
        self.straggle_s = 10.0
        self.intercept = None  # Given source, destination and frame, may return a delay.

    def partition(self, side, others, *, one_way=False):
        self.cut |= {(a.address, b.address) for a in side for b in others}
        if not one_way:
            self.partition(others, side, one_way=True)

    def mute(self, machine, *words):
        self.muted |= {(machine.address, word) for word in words}

    def heal(self):
        self.cut, self.muted = set(), set()
        self.loss = self.duplication = self.stragglers = 0.0

    def carry(self, source, address, frame):
        random, target = self._rng.random, self.ports.get(address)
        if (source.address, address) in self.cut or (self.loss and random() < self.loss):
            return
        if any(muted in (source.address, address) and word in frame for muted, word in self.muted):
            return
        if target is None:
            source.loop.call_later(0.001, source.lost, address, "no connection")
            return
        for _ in range(1 + bool(self.duplication and random() < self.duplication)):
            delay_s = 0.0002 + 0.002 * random()
            if self.stragglers and random() < self.stragglers:
                delay_s += self.straggle_s * random() ** 3
            if self.intercept:
                delay_s += self.intercept(source.address, address, frame) or 0
            target.loop.call_later(delay_s, target.receive, frame)


class Port:
    """One process's connection to the network."""

    def __init__(self, network, address, loop):
        self._network, self.address, self.loop = network, address, loop
        self.bytes_sent = 0

    def attach(self, receive, lost):
        self.receive, self.lost = receive, lost
        self._network.ports[self.address] = self

    def send(self, address, bulk, frame):
        self.bytes_sent += len(frame)
        self._network.carry(self, address, frame)
        return True
