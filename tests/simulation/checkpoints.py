"""The checkpoints of a simulated disk. Each is a copy of its keys, with any bad block."""

import asyncio

from kvstore.storage.disk import CheckpointSizes, DiskDamaged, DiskError


class Checkpoint:
    def __init__(self, disk):
        self.data, self._disk, self.bad_block = disk.data.copy(), disk, disk.bad_block

    def get(self, key):
        self._check(key, key + b"\0")
        return self.data.get(key)

    def scan(self, start, end, descending=False):
        self._check(start, end)
        return ((key, self.data[key]) for key in self.data.irange(start, end, (True, False), descending))

    def write(self, changes):
        _check_room(self._disk)
        for key, value in changes:
            self.data.pop(key, None) if value is None else self.data.update({key: value})

    def _check(self, start, end):
        if self.bad_block and self.bad_block[0] < end and start < self.bad_block[1]:
            raise DiskDamaged("block checksum mismatch")


class SimulatedCheckpoints:
    def __init__(self, disk, rng):
        self._disk, self._rng = disk, rng
        self.drafts, self.kept = {}, {}

    sealed = property(lambda self: self.kept.keys())

    async def prepare(self):
        await self._sync()

    def take(self, name):
        _check_room(self._disk)
        self.drafts[name] = Checkpoint(self._disk)

    def opened(self, name):
        if not (checkpoint := self.drafts.get(name) or self.kept.get(name)):
            raise DiskError("it has no copy of the snapshot")
        return checkpoint

    async def seal(self, name):
        await self._sync()
        self.kept[name] = self.opened(name)
        del self.drafts[name]

    async def drop(self, name):
        self.drafts.pop(name, None)
        self.kept.pop(name, None)

    async def sizes(self):
        live = self._disk.data
        own = {
            name: sum(len(value) for key, value in it.data.items() if live.get(key) != value)
            for name, it in self.kept.items()
        }
        return CheckpointSizes(own, sum(own.values()))

    async def _sync(self):
        await asyncio.sleep(self._disk.sync_s * (0.5 + self._rng.random()))
        _check_room(self._disk)


def _check_room(disk):
    if disk.full:
        raise DiskError("No space left on device")
