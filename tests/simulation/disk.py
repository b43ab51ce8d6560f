"""A disk in memory that can be slow or full, and that loses unsynced writes with the power."""

from sortedcontainers import SortedDict

from kvstore.storage.disk import DiskError


class SimulatedDisk:
    def __init__(self, rng):
        self._rng = rng
        self.data = SortedDict()
        self._undo = []  # For each unsynced write, oldest first: what it replaced.
        self._writes = 0
        self._refusing = False
        self.full = False
        self.sync_s = 0.002
        self.loop = None

    def get(self, key):
        return self.data.get(key)

    def scan(self, start, end):
        return ((key, self.data[key]) for key in self.data.irange(start, end, inclusive=(True, False)))

    def write(self, changes):
        if self.full or self._refusing:
            self._refusing = True  # Like RocksDB, until it is reopened.
            raise DiskError("No space left on device")
        self._undo.append(self._apply(changes))
        self._writes += 1

    def delete_range(self, start, end):
        self.write([(key, None) for key, _ in self.scan(start, end)])

    def sync(self, done):
        self.loop.call_later(self.sync_s * (0.5 + self._rng.random()), self._end_sync, self._writes, done)

    def reopen(self):
        if self.full:
            raise DiskError("No space left on device")
        self.lose_power()

    def reclaim(self):
        pass

    def lose_power(self):
        """Some of the unsynced writes survive, in order."""
        survivors = self._rng.choice([0, self._rng.randint(0, len(self._undo))])
        for replaced in reversed(self._undo[survivors:]):
            self._apply(reversed(replaced))
        self._undo, self._refusing = [], False

    def _end_sync(self, writes, done):
        if self.full and self._rng.random() < 0.5:
            self._refusing = True
            done(DiskError("Input/output error"))
        else:
            del self._undo[: max(0, len(self._undo) - (self._writes - writes))]
            done(None)

    def _apply(self, changes):
        replaced = []
        for key, value in changes:
            replaced.append((key, self.data.get(key)))
            if value is None:
                self.data.pop(key, None)
            else:
                self.data[key] = value
        return replaced
