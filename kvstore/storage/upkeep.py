"""The threads that measure the volume and give the space of deleted keys back, off the event loop."""

import threading
from contextlib import suppress
from pathlib import Path
from time import monotonic

from rocksdict import Rdict

from kvstore.storage.disk import DiskError, Room
from kvstore.storage.space import EXHAUSTED_BELOW, Spare, measure

MEASURE_EVERY_S = 0.25
MEASURE_TIME_SHARE_MAX = 0.02  # A large database has many files to look at.

# Tables that wait to be merged. At the first count large requests wait, and at the second all writes do.
BEHIND_TABLES, STALLED_TABLES = 14, 20

# Rewriting everything costs at most three times the space that it frees, unless space is short.
COMPACT_AFTER_SHARE = 0.25
COMPACT_AFTER_BYTES = 256 << 10


class Upkeep:
    """Runs the threads. Its methods are for the event loop, and only `detach` and `close` wait."""

    def __init__(self, database: Path) -> None:
        self._path = database
        self._db: Rdict | None = None
        self._spare = Spare(database.parent)
        self._spare_lock = threading.Lock()
        self._written = self._written_when_measured = self._written_when_compacted = 0
        self._compactor: threading.Thread | None = None
        self._compaction_waits = False  # For a reopening.
        self._unmerged_tables = self._engine_errors = 0
        self._wake, self._is_closing = threading.Event(), False
        self.space = measure(database, None, 0)
        self.room = self.space.room(0, Room.ENOUGH)
        self.problem: str | None = None  # Why `space` is out of date.
        self._live_bytes_peak = self.space.used // 2  # A guess, for what was deleted before a restart.
        self._meter = threading.Thread(target=self._measure_forever, name="measure", daemon=True)
        self._meter.start()

    @property
    def is_stalled(self) -> bool:
        return self._unmerged_tables >= STALLED_TABLES and self.room is Room.ENOUGH

    def attach(self, db: Rdict) -> None:
        self._db, self._engine_errors = db, 0
        if self._compaction_waits:
            self._compaction_waits = False
            self._start(compacting=True)

    def detach(self) -> None:
        """Wait until the database is no longer in use here. Its background work must have been cancelled."""
        self._db = None
        if self._compactor:
            self._compactor.join()

    def before_write(self, size: int) -> None:
        self._written += size
        self._judge_room()
        if self._written - self._written_when_measured > self.space.reserve // 16:
            self._wake.set()
        if self._spare.size_bytes and self._needs_the_spare():
            self.release_spare()

    def release_spare(self) -> None:
        """Free the spare. Call it only just before a write, or whatever filled the volume takes it too."""
        if self._spare_lock.acquire(blocking=False):  # If not, it is being taken, so there is room.
            try:
                self._spare.release()
            finally:
                self._spare_lock.release()

    def flush(self) -> None:
        self._start(compacting=False)

    def compaction_is_due(self, live_bytes: int, *, is_shared: bool = False) -> bool:
        """Left alone, RocksDB would wait for new writes before it drops what was deleted or replaced.

        If its files are shared with a checkpoint, rewriting them frees nothing and takes as much again.
        """
        peak = self._live_bytes_peak = max(self._live_bytes_peak, live_bytes)
        space, shrunk = self.space, peak - live_bytes
        if is_shared or self._is_busy() or space.free < min(live_bytes, space.reserve // 4):
            return False
        if self.room is Room.ENOUGH:
            return shrunk >= max(COMPACT_AFTER_BYTES, peak * COMPACT_AFTER_SHARE)
        written = self._written - self._written_when_compacted
        return shrunk >= COMPACT_AFTER_BYTES or written >= space.reserve // 8

    def compact(self, live_bytes: int) -> None:
        """Start a compaction. If this raises `DiskError`, it starts once the database is reopened."""
        self._live_bytes_peak, self._written_when_compacted = live_bytes, self._written
        if self._engine_errors:
            # Once a compaction has run out of space, RocksDB starts none whose whole input would not fit.
            self._compaction_waits = True
            raise DiskError("a compaction has failed")
        self._start(compacting=True)

    def close(self) -> None:
        self._is_closing = True
        self._wake.set()
        self._meter.join()
        self._spare.release()

    def _judge_room(self) -> None:
        room = self.space.room(self._written - self._written_when_measured, self.room)
        cannot_merge = self._engine_errors and self._unmerged_tables >= BEHIND_TABLES
        self.room = min(room, Room.IN_RESERVE) if cannot_merge else room

    def _needs_the_spare(self) -> bool:
        return self.space.free - self._spare.size_bytes < self.space.reserve * EXHAUSTED_BELOW

    def _is_busy(self) -> bool:
        return bool(self._compactor and self._compactor.is_alive())

    def _start(self, *, compacting: bool) -> None:
        if self._db is None or self._is_busy():
            return
        self.before_write(0)
        self._compactor = threading.Thread(
            target=self._rewrite, args=(self._db, compacting), name="compact", daemon=True
        )
        self._compactor.start()

    def _rewrite(self, db: Rdict, compacting: bool) -> None:
        with suppress(Exception):  # A failing disk shows in the next write.
            # Even without `wait`, a flush waits for as long as the engine is behind.
            db.compact_range(None, None) if compacting else db.flush(wait=False)
        self._wake.set()

    def _measure_forever(self) -> None:
        while not self._is_closing:
            started, written = monotonic(), self._written
            self._unmerged_tables = self._property("num-files-at-level0") or 0
            self._engine_errors = self._property("background-errors") or 0
            try:
                self.space = measure(
                    self._path, self._property("live-sst-files-size"), self._spare.size_bytes
                )
            except OSError as error:
                self.problem = str(error)
            else:
                self.problem = None
                with self._spare_lock:
                    self._spare.hold(self.space)
            self._written_when_measured = written
            self._judge_room()
            self._wake.wait(max(MEASURE_EVERY_S, (monotonic() - started) / MEASURE_TIME_SHARE_MAX))
            self._wake.clear()

    def _property(self, name: str) -> int | None:
        with suppress(Exception):  # It is being closed.
            if self._db is not None:
                return int(self._db.property_value(f"rocksdb.{name}") or 0)
        return None
