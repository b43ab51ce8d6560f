"""A disk in memory that can be slow, full or damaged, and that loses unsynced writes with the power."""

from collections import defaultdict

import msgspec
from sortedcontainers import SortedDict

from kvstore.storage.disk import EVERY_KEY, HINTS, LOSS, RECORDS, STATE, DiskDamaged, DiskError, Loss, Room
from tests.simulation.checkpoints import SimulatedCheckpoints

SYNC_S = 0.002


class SimulatedDisk:
    """Damage spares the named values, of which a real directory keeps a second copy."""

    def __init__(self, rng):
        self._rng = rng
        self.data = SortedDict()
        self.ever_synced = defaultdict(list)  # By position: each record or hint that reached the platter.
        self._undo = []  # For each unsynced write, oldest first: its changes, and what they replaced.
        self._writes = 0
        self._refusing = False
        self._older = {}  # What older files hold, and what damage to newer ones brings back.
        self.bad_block = None  # The start and end of the keys that cannot be read.
        self.full = False
        self.room_left = Room.ENOUGH
        self.sync_s = SYNC_S
        self.stalled = False  # Whether the sync that runs is a slow one.
        self.format = 1
        self.loop = None
        self.checkpoints = SimulatedCheckpoints(self, rng)

    def get(self, key):
        if self.bad_block and self.bad_block[0] <= key < self.bad_block[1]:
            raise DiskDamaged("block checksum mismatch")
        return self.data.get(key)

    def reads_are_slow(self):
        return True

    def peek(self, key):
        is_bad = self.bad_block and self.bad_block[0] <= key < self.bad_block[1]
        is_cold = self.sync_s > SYNC_S and self._rng.random() < 0.3
        return None if is_bad or is_cold else len(self.data.get(key, b""))

    def warm(self, keys):
        warmed = self.loop.create_future()
        self.loop.call_later(
            self.sync_s * self._rng.random(), lambda: warmed.done() or warmed.set_result(None)
        )
        return warmed

    def is_behind(self):
        return False

    def room(self):
        return self.room_left

    def scan(self, start, end, descending=False):
        if bad := self.bad_block and self.bad_block[0] < end and start < self.bad_block[1]:
            start, end = (self.bad_block[1], end) if descending else (start, self.bad_block[0])
        for key in self.data.irange(start, end, inclusive=(True, False), reverse=descending):
            yield key, self.data[key]
        if bad:
            raise DiskDamaged("block checksum mismatch")

    def write(self, changes):
        if self.full or self._refusing:
            self._refusing = True  # Like RocksDB, until it is reopened.
            raise DiskError("No space left on device")
        changes = list(changes)
        self._undo.append((changes, self._apply(changes)))
        self._writes += 1

    def delete_ranges(self, ranges):
        self.write(
            [(key, None) for keys in ranges for key in self.data.irange(*keys, inclusive=(True, False))]
        )

    def sync(self, done, state):
        self.stalled = self.sync_s > SYNC_S
        self.loop.call_later(self.sync_s * (0.5 + self._rng.random()), self._end_sync, self._writes, done)

    async def reopen(self):
        if self.full:
            raise DiskError("No space left on device")
        self.lose_power()

    def reclaim(self):
        pass

    def note_live_bytes(self, live_bytes):
        pass

    def mark_format(self, version):
        if self.full and version > self.format:
            raise DiskError("No space left on device")
        self.format = max(self.format, version)

    def salvage(self, reopened, done):
        reopened()
        self.loop.call_later(0.3 * self._rng.random(), self._end_salvage, done)

    async def scrub(self, *, slowly):
        if self.bad_block:
            raise DiskDamaged("block checksum mismatch")

    def lose_power(self):
        """Some of the unsynced writes survive, in order."""
        survivors = self._rng.choice([0, self._rng.randint(0, len(self._undo))])
        for _, replaced in reversed(self._undo[survivors:]):
            self._apply(reversed(replaced))
        self._keep(survivors)
        self._undo, self._refusing = [], False

    def age(self):
        """Leave the present contents behind in an older file."""
        self._older = dict(self.data)

    def spoil(self, start, end):
        self.bad_block = (start, min(end, STATE))

    def lose_files(self):
        """While no node runs: the log, or a table, is gone. Nothing tells which keys it had."""
        keys = [b"", *self.data.irange(b"", STATE), STATE]
        some = sorted(min(key, STATE) for key in self._rng.sample(keys, 2))
        self._fall_back(*self._rng.choice([(b"", STATE), some]))
        self._note_loss("a file is missing", *EVERY_KEY)

    def _end_salvage(self, done):
        if self.full:
            done(DiskError("No space left on device"))
            return
        self._keep(len(self._undo))
        if self.bad_block:
            self._fall_back(*self.bad_block)
            self._note_loss("block checksum mismatch", *self.bad_block)
        self.bad_block = None
        done(None)

    def _fall_back(self, start, end):
        for key in list(self.data.irange(start, end, inclusive=(True, False))):
            del self.data[key]
        older = {key: value for key, value in self._older.items() if start <= key < end}
        self.data.update(older)
        self._note_synced(older.items())

    def _note_loss(self, cause, start, end):
        earlier = msgspec.msgpack.decode(self.data[LOSS], type=Loss).ranges if self.data.get(LOSS) else []
        self.data[LOSS] = msgspec.msgpack.encode(Loss(cause, [*earlier, (start, end)]))

    def _end_sync(self, writes, done):
        self.stalled = False
        if self.full and self._rng.random() < 0.5:
            self._refusing = True
            done(DiskError("Input/output error"))
        else:
            self._keep(max(0, len(self._undo) - (self._writes - writes)))
            done(None)

    def _keep(self, count):
        for changes, _ in self._undo[:count]:
            self._note_synced(changes)
        del self._undo[:count]

    def _note_synced(self, changes):
        for key, value in changes:
            if value and key[:1] in (RECORDS, HINTS):
                self.ever_synced[key[1 if key[:1] == RECORDS else 9 :]].append(value)

    def _apply(self, changes):
        replaced = []
        for key, value in changes:
            replaced.append((key, self.data.get(key)))
            if value is None:
                self.data.pop(key, None)
            else:
                self.data[key] = value
        return replaced
