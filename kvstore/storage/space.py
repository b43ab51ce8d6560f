"""How much room the volume has, and the reserve that lets a full node be freed by deleting.

A delete is a write too, and its space only comes back when a compaction has rewritten the tables around
it. So a node stops taking values while both still fit.
"""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from kvstore.storage.disk import Room

RESERVE_SHARE_MAX = 1 / 4  # Of the volume. `engine.py` keeps a compaction smaller than that.
RESERVE_BYTES_MIN = 64 << 20
RESERVE_BYTES_MAX = 2 << 30
SPARE_SHARE_MAX = 1 / 8
SPARE_BYTES_MAX = 32 << 20

# Shares of the reserve.
EXHAUSTED_BELOW = 3 / 4
REALLY_FREE_MIN = 1 / 8  # Even while a compaction runs.
FREED_ABOVE = 9 / 8  # Above 1, so that a node at the limit does not change its mind with every write.


class Space(NamedTuple):
    """One measurement, in bytes."""

    volume: int
    free: int  # With the spare.
    used: int
    transient: int  # The part of `used` that the running compaction will give back.
    reserve: int

    def room(self, written_since: int, before: Room) -> Room:
        available = self.free + self.transient - written_since
        if available < self.reserve * EXHAUSTED_BELOW or self.free < self.reserve * REALLY_FREE_MIN:
            return Room.EXHAUSTED
        needed = self.reserve * (1 if before is Room.ENOUGH else FREED_ABOVE)
        return Room.ENOUGH if available >= needed else Room.IN_RESERVE


def file_bytes(folder: Path, suffix: str = "") -> int:
    total = 0
    with os.scandir(folder) as files:
        for file in files:
            with suppress(FileNotFoundError):  # Compaction deletes files at any time.
                total += file.stat().st_size if file.name.endswith(suffix) else 0
    return total


def measure(database: Path, live_table_bytes: int | None, spare_bytes: int) -> Space:
    usage = shutil.disk_usage(database)
    transient = 0 if live_table_bytes is None else max(0, file_bytes(database, ".sst") - live_table_bytes)
    used = file_bytes(database)  # No compaction needs more than that.
    reserve = min(int(usage.total * RESERVE_SHARE_MAX), RESERVE_BYTES_MIN + used, RESERVE_BYTES_MAX)
    return Space(usage.total, usage.free + spare_bytes, used, transient, reserve)


class Spare:
    """A part of the reserve, held in a file with no name, so that no other program can fill it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self.size_bytes = 0

    def hold(self, space: Space) -> None:
        """Take the spare space, but only if the whole reserve would still be free beside it."""
        size = min(SPARE_BYTES_MAX, int(space.volume * SPARE_SHARE_MAX))
        if self._file or space.free - size < space.reserve or not hasattr(os, "posix_fallocate"):
            return
        try:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 (`release` closes it)
            os.posix_fallocate(self._file.fileno(), 0, size)
            self.size_bytes = size
        except OSError:
            self.release()

    def release(self) -> None:
        file, self._file, self.size_bytes = self._file, None, 0
        if file:
            with suppress(OSError):
                file.close()
