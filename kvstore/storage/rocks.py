"""RocksDB as the node's disk.

rocksdict holds the GIL through a synced write but releases it in `flush_wal`. So batches are written
unsynced on the event loop, and one thread syncs them.
"""

import asyncio
import logging
import os
import resource
import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from time import monotonic
from typing import NamedTuple

from rocksdict import WriteBatch, WriteOptions

from kvstore.storage import engine, inspection
from kvstore.storage.directory import DataDirectory, DirectoryError
from kvstore.storage.disk import STATE, Change, DiskDamaged, DiskError, DiskStalled, KeyRange, OnDone
from kvstore.storage.inspection import MILESTONE_BYTES, MILESTONES_KEPT, Reach, SyncedFile, milestone_key
from kvstore.storage.rebuild import Rebuild, batch_of
from kvstore.storage.salvage import Worker

log = logging.getLogger(__name__)

REOPEN_FREE_BYTES = 1 << 20  # Besides room for the log, which opening turns into a table.
SYNCED_FILE_LAG_S = 5.0  # How far behind a loss of power can leave it.
SCRUB_BYTES_PER_S = 2 << 20
READERS = 4
READ_WINDOW_S = 0.1
SLOW_BLOCKS_PER_S = 500  # Of 512 bytes, read from the device: some tens of reads.
SLOW_HOLD_S = 1.0
READ_AHEAD_KEYS = 16  # Their values are in memory together.

# RocksDB refuses writes at 3 memtables that wait to be flushed, and at 20 tables that wait to be merged.
BEHIND_MEMTABLES, BEHIND_TABLES = 2, 14

# Rewriting everything costs at most three times the space that it frees.
COMPACT_AFTER_SHARE = 0.25
COMPACT_AFTER_BYTES = 256 << 10


class _Sync(NamedTuple):
    done: OnDone
    state: Mapping[bytes, bytes] | None
    reach: Reach
    openings: int


class RocksDisk:
    def __init__(self, directory: DataDirectory) -> None:
        self._directory, self._path = directory, directory.database
        self._loop = asyncio.get_running_loop()
        self._refusal: DiskError | None = None
        self._write_options = WriteOptions()
        self._write_options.no_slowdown = True  # A stall would freeze the whole node.
        self._compactor: threading.Thread | None = None
        self._rebuild: Rebuild | None = None
        self._synced_file: SyncedFile | None = None
        self._openings = self._milestone = 0
        self._readers = ThreadPoolExecutor(READERS, "read")
        self._reading: set[Future[None]] = set()
        self._blocks_read, self._blocks_counted_at, self._slow_until = 0, self._loop.time(), 0.0
        self._in_use = threading.Lock()  # Keeps the database from being closed during a sync.
        try:
            self._open()
        except DiskDamaged as error:
            self._salvage_now(str(error))
            self._open()
        self._live_bytes_peak = self.used_bytes() // 2  # A guess, for what was deleted before a restart.
        self._syncs: SimpleQueue[_Sync | None] = SimpleQueue()
        self._syncer = threading.Thread(target=self._sync_forever, name="sync", daemon=True)
        self._syncer.start()

    def get(self, key: bytes) -> bytes | None:
        try:
            return self._db.get(key)
        except Exception as error:
            raise engine.translated(error) from error

    def reads_are_slow(self) -> bool:
        """While the system's cache has the files, a thread would cost far more than the read itself."""
        if (now := self._loop.time()) - self._blocks_counted_at >= READ_WINDOW_S:
            blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
            if blocks - self._blocks_read >= SLOW_BLOCKS_PER_S * (now - self._blocks_counted_at):
                self._slow_until = now + SLOW_HOLD_S
            self._blocks_read, self._blocks_counted_at = blocks, now
        return now < self._slow_until

    def peek(self, key: bytes) -> int | None:
        """RocksDB reports an error as an absent key, and a block that is not cached as an empty value."""
        try:
            may_exist, value = self._db.key_may_exist(key, True)  # type: ignore[misc]  # With `fetch`, it is a pair.
        except Exception:
            return None
        return len(value) if value else None if may_exist else 0

    async def warm(self, keys: list[bytes]) -> None:
        reading = self._readers.submit(self._read_ahead, keys)
        self._reading.add(reading)
        try:
            await asyncio.wrap_future(reading)
        finally:
            self._reading = {each for each in self._reading if not each.done()}

    def is_behind(self) -> bool:
        with suppress(Exception):  # A failing disk shows in the next write.
            unflushed = self._db.property_int_value("rocksdb.num-immutable-mem-table") or 0
            unmerged = int(self._db.property_value("rocksdb.num-files-at-level0") or 0)
            return unflushed >= BEHIND_MEMTABLES or unmerged >= BEHIND_TABLES
        return False

    def scan(self, start: bytes, end: bytes, descending: bool = False) -> Iterator[tuple[bytes, bytes]]:
        return engine.scan(self._db, start, end, descending)

    def write(self, changes: Sequence[Change]) -> None:
        self._commit(changes, ())

    def delete_ranges(self, ranges: Sequence[KeyRange]) -> None:
        self._commit((), ranges)

    def sync(self, done: OnDone, state: Mapping[bytes, bytes] | None) -> None:
        sequence = 0 if self._refusal else self._db.latest_sequence_number()
        self._syncs.put(_Sync(done, state, Reach(sequence, self._milestone), self._openings))

    def reopen(self) -> None:
        """RocksDB refuses writes after a full disk until it is opened again."""
        needed = REOPEN_FREE_BYTES + sum(file.stat().st_size for file in self._path.glob("*.log"))
        if self.free_bytes() < needed:
            raise DiskError("No space left on device")
        with self._in_use:
            self._close_db()
            self._open()

    def reclaim(self) -> None:
        self._bytes_to_milestone = 0
        with suppress(Exception):  # A failing disk shows in the next write.
            self._db.flush(wait=False)

    def mark_format(self, version: int) -> None:
        if version > self._directory.format:
            try:
                self._directory.write_format(version)
            except OSError as error:
                raise DiskError(str(error)) from error

    def mark_mended(self) -> None:
        if self._directory.marked_as_mending:
            with suppress(OSError):  # Only a step back to the first release needs this.
                self._directory.write_format(self._directory.format)

    def salvage(self, done: OnDone) -> None:
        self._check_room_to_salvage()
        with self._in_use:
            self._close_db()
            try:
                self._rebuild = rebuild = Rebuild(self._directory)
            finally:
                with suppress(DiskError):  # Until the copy is there, every call then fails.
                    self._open()
        waiting = self._loop.run_in_executor(None, rebuild.wait)
        waiting.add_done_callback(lambda _: self._end_salvage(rebuild, waiting.result(), done))

    async def scrub(self, *, slowly: bool) -> None:
        for name in self._tables():
            if size := await self._verify(name):
                await asyncio.sleep(size / SCRUB_BYTES_PER_S if slowly else 0)

    def note_live_bytes(self, live_bytes: int) -> None:
        """Compact once the data has shrunk. Left alone, RocksDB would wait for new writes to do so."""
        peak = self._live_bytes_peak = max(self._live_bytes_peak, live_bytes)
        if peak - live_bytes < max(COMPACT_AFTER_BYTES, peak * COMPACT_AFTER_SHARE):
            return
        if (self._compactor and self._compactor.is_alive()) or self.free_bytes() < live_bytes:
            return
        self._live_bytes_peak, self._bytes_to_milestone = live_bytes, 0
        self._compactor = threading.Thread(target=self._compact, name="compact", daemon=True)
        self._compactor.start()

    def used_bytes(self) -> int:
        total = 0
        for file in self._path.glob("*"):
            with suppress(FileNotFoundError):  # Compaction deletes files at any time.
                total += file.stat().st_size
        return total

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._directory.path).free

    def close(self) -> None:
        self._syncs.put(None)
        self._syncer.join()
        self._readers.shutdown(cancel_futures=True)
        self._reading.clear()
        if self._rebuild:
            self._rebuild.abandon()
            self._rebuild = None
        self._close_db()

    def _salvage_now(self, cause: str) -> None:
        self._check_room_to_salvage()
        log.error("stored data is damaged (%s); salvaging what can be read", cause)
        rebuild = Rebuild(self._directory)
        try:
            if failure := rebuild.wait():
                raise failure
            if not rebuild.has(STATE + b"identity"):
                raise DirectoryError(
                    f"{self._directory.path} is too damaged to tell which node it is ({cause}); empty it, "
                    "and start the node with --join: it will copy its data from the others"
                )
            rebuild.put_in_place()
        finally:
            rebuild.abandon()

    def _end_salvage(self, rebuild: Rebuild, failure: DiskError | None, done: OnDone) -> None:
        if self._rebuild is not rebuild:
            return
        self._rebuild = None
        if not failure:
            with self._in_use:
                self._close_db()
                try:
                    rebuild.put_in_place()
                except DiskError as error:
                    failure = error
                with suppress(DiskError):  # It shows in the next call.
                    self._open()
        rebuild.abandon()
        done(failure)

    def _read_ahead(self, keys: list[bytes]) -> None:
        with suppress(Exception):
            for first in range(0, len(keys), READ_AHEAD_KEYS):
                self._db.get(keys[first : first + READ_AHEAD_KEYS])  # type: ignore[arg-type]  # Given a list, it releases the GIL.

    def _tables(self) -> list[str]:
        try:
            return [file["name"].lstrip("/") for file in self._db.live_files()]
        except Exception as error:
            raise engine.translated(error) from error

    async def _verify(self, name: str) -> int:
        """The table's size, or 0 if it has been compacted away."""
        workshop = worker = None
        try:
            workshop = self._directory.new_workshop()
            os.link(self._path / name, workshop / name)
            size, worker = _size_of(workshop / name), Worker("verify", workshop)
            if failure := await asyncio.to_thread(worker.wait):
                raise failure
            return size
        except FileNotFoundError as error:
            if name in self._tables():
                raise DiskDamaged(f"the table {name} is missing") from error
            return 0
        except OSError as error:
            raise DiskError(str(error)) from error
        finally:
            if worker:
                worker.stop()
            if workshop:
                shutil.rmtree(workshop, ignore_errors=True)

    def _open(self) -> None:
        self._openings += 1
        self._bytes_to_milestone = 0  # Closing made a table, so the next one needs a milestone of its own.
        self._check_whole()
        self._refusal = None
        try:
            # A compaction that met a bad block would stop all writes.
            self._db = engine.open_database(self._path, writable=True, compacting=not self._rebuild)
            self._synced_file = SyncedFile(self._path)
        except OSError as error:
            self._refusal = DiskError(str(error))
        except DiskError as failure:
            self._refusal = failure
            if isinstance(failure, DiskDamaged):
                raise
            try:  # A full disk can still serve reads.
                self._db = engine.open_database(self._path, writable=False)
            except DiskError:
                raise failure from None
        self._milestone = max(inspection.milestones(self._db), default=0)

    def _check_whole(self) -> None:
        """Opening for writing would cover up a loss, by starting afresh from what is left."""
        try:
            self._directory.finish_replacing()
            node = self._directory.read_node_file()
            if cause := inspection.lost_writes(self._path, node.state.keys() if node else ()):
                raise DiskDamaged(cause)
        except OSError as error:
            raise DiskError(str(error)) from error

    def _check_room_to_salvage(self) -> None:
        try:
            needed, free = self.used_bytes(), self.free_bytes()
        except OSError as error:
            raise DiskError(str(error)) from error
        if free < needed:
            raise DiskError(f"a salvage needs {needed} bytes of free space, for a copy of the data")

    def _compact(self) -> None:
        with suppress(Exception):  # A failing disk shows in the next write.
            self._db.compact_range(None, None)

    def _close_db(self) -> None:
        self._refusal = DiskError("the database is closed")
        wait(self._reading)
        if self._compactor and self._compactor.is_alive():
            self._db.cancel_all_background(True)
            self._compactor.join()
        with suppress(Exception):  # It repeats any earlier write error, but closes all the same.
            self._db.close()
        if self._synced_file:
            with suppress(OSError):
                self._synced_file.sync()
            self._synced_file.close()
            self._synced_file = None

    def _commit(self, changes: Sequence[Change], ranges: Sequence[KeyRange]) -> None:
        if self._refusal:
            raise type(self._refusal)(str(self._refusal))
        if self._rebuild and self._rebuild.is_full:
            raise DiskStalled("too many writes wait for the salvage")
        batch = batch_of(changes, ranges)
        size = batch.size_in_bytes()
        passes_milestone = self._bytes_to_milestone <= 0
        if passes_milestone:
            self._add_milestone(batch)
        try:
            self._db.write(batch, self._write_options)
        except Exception as error:
            raise engine.translated(error) from error
        self._milestone += passes_milestone
        self._bytes_to_milestone = MILESTONE_BYTES if passes_milestone else self._bytes_to_milestone - size
        if self._rebuild:
            self._rebuild.note_write(changes, ranges, size)

    def _add_milestone(self, batch: WriteBatch) -> None:
        batch.put(milestone_key(self._milestone + 1), b"")
        if self._milestone >= MILESTONES_KEPT:
            batch.delete(milestone_key(self._milestone + 1 - MILESTONES_KEPT))

    def _sync_forever(self) -> None:
        noted_at = monotonic()
        while sync := self._syncs.get():
            with self._in_use:
                failure = None
                try:
                    self._db.flush_wal(True)
                    if sync.state is not None:
                        self._directory.write_node_file(sync.state)
                except Exception as error:
                    failure = engine.translated(error)
                self._loop.call_soon_threadsafe(self._end_sync, sync, failure)
                if self._synced_file and monotonic() - noted_at > SYNCED_FILE_LAG_S:
                    noted_at = monotonic()
                    with suppress(OSError):
                        self._synced_file.sync()

    def _end_sync(self, sync: _Sync, failure: DiskError | None) -> None:
        if self._synced_file and not failure and sync.openings == self._openings:
            self._synced_file.note(sync.reach)
        sync.done(failure)


def _size_of(path: Path) -> int:
    return path.stat().st_size
