"""Tells, before a database is opened for writing, whether it still has every write that was acknowledged.

RocksDB alone cannot: a log or a manifest that was cut short looks like one that a crash ended. So two
things are kept beside the data.

- After each sync, the file `SYNCED` is told how far the sync reached. It is not synced along, so it can
  only lag, and a crash never looks like damage.
- Every so often a write carries the next of a series of milestones. A gap shows a lost file.
"""

import mmap
import os
import struct
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from rocksdict import Rdict

from kvstore.storage import engine
from kvstore.storage.directory import DataDirectory, flush_drive_cache, sealed, sync_file, unsealed
from kvstore.storage.disk import AFTER_SPACE, MILESTONES, STATE, DiskDamaged, DiskError, whole

SYNCED_FILE = "SYNCED"
MILESTONE_BYTES = 1 << 20  # Far less than a memtable, so that every table that one becomes has some.
MILESTONES_KEPT = 4096

_REACH = struct.Struct(">QQ")
_SIGNS_OF_DAMAGE = ("No such file or directory", "Invalid argument", "NotFound", "Not implemented")


class Reach(NamedTuple):
    """How far the writes to a database have come."""

    sequence: int
    milestone: int


class SyncedFile:
    """The file `SYNCED`, mapped into memory, as a system call per sync would cost a tenth of the writes."""

    def __init__(self, database: Path) -> None:
        path = database / SYNCED_FILE
        content = sealed(unsealed(path) or bytes(_REACH.size))
        self._handle = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
        try:
            os.pwrite(self._handle, content, 0)
            os.ftruncate(self._handle, len(content))
            self._memory = mmap.mmap(self._handle, len(content))
        except OSError:
            os.close(self._handle)
            raise

    def note(self, reach: Reach) -> None:
        self._memory[:] = sealed(_REACH.pack(*reach))

    def sync(self) -> None:
        sync_file(self._handle)

    def flush_drive_cache(self) -> None:
        flush_drive_cache(self._handle)

    def close(self) -> None:
        self._memory.close()
        os.close(self._handle)


def milestone_key(number: int) -> bytes:
    return MILESTONES + number.to_bytes(8)


def milestones(database: Rdict) -> list[int]:
    return [int.from_bytes(key[AFTER_SPACE]) for key, _ in engine.scan(database, *whole(MILESTONES))]


def check_whole(directory: DataDirectory) -> None:
    """Raise `DiskDamaged` if writes were lost. Opening for writing would cover that up, so this is first."""
    try:
        directory.finish_replacing()
        node = directory.read_node_file()
        if cause := lost_writes(directory.database, node.state.keys() if node else ()):
            raise DiskDamaged(cause)
    except OSError as error:
        raise DiskError(str(error)) from error


def lost_writes(path: Path, state_names: Collection[bytes], *, filters: bool = True) -> str | None:
    """Why writes to any key may be lost, if they may. `state_names` are keys that the database once had.

    Raises `DiskDamaged` for a bad block among the keys that are needed to tell.
    """
    if not (path / "CURRENT").exists():
        had_data = state_names or any(file.stat().st_size for file in path.glob("*.[sl][so][tg]"))
        return "the file CURRENT is missing" if had_data else None
    noted = unsealed(path / SYNCED_FILE)
    synced = Reach(*_REACH.unpack(noted)) if noted else Reach(0, 0)
    try:
        bad_log = engine.STOP_AT_IT if noted else engine.FAIL_UNLESS_AT_THE_END
        database = engine.open_database(path, writable=False, bad_log=bad_log, filters=filters)
    except DiskError as error:
        if isinstance(error, DiskDamaged) or any(sign in str(error) for sign in _SIGNS_OF_DAMAGE):
            return str(error)
        raise
    with database:
        if database.latest_sequence_number() < synced.sequence:
            return "the write-ahead log is damaged, cut short or missing, and has lost acknowledged writes"
        numbers = milestones(database) or [0]
        has_gap = numbers[-1] - numbers[0] >= len(numbers) or numbers[0] > max(
            1, numbers[-1] - MILESTONES_KEPT + 1
        )
        names = {name for name, _ in engine.scan(database, *whole(STATE))}
        if has_gap or numbers[-1] < synced.milestone or not names.issuperset(state_names):
            return "a table or a write-ahead log is missing, or the manifest is cut short"
    return None
