"""A network that loses, delays, reorders, repeats, partitions and throttles."""

from kvstore.atomic.routing import APPLY_CHANGE

FORWARD = APPLY_CHANGE.name.encode()


class SimulatedNetwork:
    def __init__(self, rng):
        self._rng = rng
        self.ports = {}  # By address, for the processes that run.
        self.cut = set()  # Pairs of addresses, from and to.
        self.muted = set()  # Pairs of an address and a word: its frames with that word are lost.
        self.loss = self.duplication = self.stragglers = 0.0
        self.straggle_s = 10.0
        self.bytes_per_s = {}  # By address, for those on a slow link.
        self._busy_until = {}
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

    def is_clear(self, one, other):
        """Whether frames pass between two machines at once, in both directions."""
        ends = (one.address, other.address)
        return one is other or not (
            self.loss
            or self.stragglers
            or self.intercept
            or not self.cut.isdisjoint([ends, ends[::-1]])
            or any(muted in ends for muted, _ in self.muted)
            or any(end in self.bytes_per_s for end in ends)
        )

    def carry(self, source, address, bulk, frame):
        random, target = self._rng.random, self.ports.get(address)
        if (source.address, address) in self.cut or (self.loss and random() < self.loss):
            return
        if self.muted and any(at in (source.address, address) and word in frame for at, word in self.muted):
            return
        if target is None:
            source.loop.call_later(0.001, source.lost, address, "no connection")
            return
        queued_s = self._queue(source, address, bulk, len(frame)) if self.bytes_per_s else 0
        # No real link repeats a frame. Only the routing of atomic operations relies on that.
        is_repeated = self.duplication and random() < self.duplication and FORWARD not in frame
        for _ in range(1 + bool(is_repeated)):
            delay_s = queued_s + 0.0002 + 0.002 * random()
            if self.stragglers and random() < self.stragglers:
                delay_s += self.straggle_s * random() ** 3
            if self.intercept:
                delay_s += self.intercept(source.address, address, frame) or 0
            target.loop.call_later(delay_s, target.receive, frame)

    def _queue(self, source, address, bulk, size):
        """On a slow link a frame waits for those before it on its connection, which is one lane one way."""
        rate = self.bytes_per_s.get(address) or self.bytes_per_s.get(source.address)
        if not rate:
            return 0
        now, connection = source.loop.time(), (source.address, address, bulk)
        self._busy_until[connection] = max(now, self._busy_until.get(connection, 0)) + size / rate
        return self._busy_until[connection] - now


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
        self._network.carry(self, address, bulk, frame)
        return True
