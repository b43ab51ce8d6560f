"""RocksDB as the node's disk.

rocksdict holds the GIL through a synced write but releases it in `flush_wal`. So batches are written
unsynced on the event loop, and one thread syncs them. That thread also closes and opens the database, so
no sync can meet either.
"""

import asyncio
import logging
import os
import resource
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from time import monotonic
from typing import NamedTuple

from rocksdict import Rdict, WriteBatch, WriteOptions

from kvstore.storage import engine, inspection
from kvstore.storage.checkpoints import RocksCheckpoints
from kvstore.storage.directory import DataDirectory, DirectoryError
from kvstore.storage.disk import STATE, DiskDamaged, DiskError, DiskStalled, KeyRange, KeyWrite, OnDone, Room
from kvstore.storage.inspection import MILESTONE_BYTES, MILESTONES_KEPT, Reach, SyncedFile, milestone_key
from kvstore.storage.rebuild import Rebuild, batch_of
from kvstore.storage.salvage import Worker
from kvstore.storage.space import Space, file_bytes
from kvstore.storage.upkeep import BEHIND_TABLES, Upkeep

log = logging.getLogger(__name__)

REOPEN_FREE_BYTES = 1 << 20  # Besides room for the log, which opening turns into a table.
REPLAYED_BYTES_MAX = 2 << 20  # Opening holds the GIL, so a worker replays a longer log.
LAST_FLUSH_S = 2.0  # It only spares the next opening a replay.
FLUSH_S_MAX, FLUSH_POLL_S = 5.0, 0.005
SYNCED_FILE_LAG_S = 5.0  # How far behind a loss of power can leave it.
SCRUB_BYTES_PER_S = 2 << 20
READERS = 4
READ_WINDOW_S = 0.1
SLOW_BLOCKS_PER_S = 500  # Of 512 bytes, read from the device: some tens of reads.
SLOW_HOLD_S = 1.0
READ_AHEAD_KEYS = 16  # Their values are in memory together.

BEHIND_MEMTABLES = 2  # RocksDB refuses writes at 3 that wait to be flushed.


class _Sync(NamedTuple):
    done: OnDone
    state: Mapping[bytes, bytes] | None
    reach: Reach
    files: "_Files"


class _Files(NamedTuple):
    """One opening of the database."""

    db: Rdict | None
    synced_file: SyncedFile | None = None
    refusal: DiskError | None = None  # Why it takes no writes.
    milestone: int = 0


class RocksDisk:
    def __init__(self, directory: DataDirectory) -> None:
        self._directory, self._path = directory, directory.database
        self._loop = asyncio.get_running_loop()
        self._write_options = WriteOptions()
        self._write_options.no_slowdown = True  # A stall would freeze the whole node.
        self._rebuild: Rebuild | None = None
        self._salvaging: asyncio.Task[None] | None = None
        self._reopening = asyncio.Lock()
        self._readers = ThreadPoolExecutor(READERS, "read")
        self._reading: set[Future[None]] = set()
        self._blocks_read, self._blocks_counted_at, self._slow_until = 0, self._loop.time(), 0.0
        self._synced_file_synced_at = monotonic()
        try:
            files = self._open()
        except DiskDamaged as error:
            self._salvage_now(str(error))
            files = self._open()
        self._opened = files  # As the sync thread has them. The event loop has `_files`.
        self._upkeep = Upkeep(self._path)
        self._flusher: threading.Thread | None = None
        self.checkpoints = RocksCheckpoints(directory, self._writable_db, self._flush)
        self._serve(files)
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._syncer = threading.Thread(target=self._run_jobs, name="sync", daemon=True)
        self._syncer.start()

    @property
    def space(self) -> Space | None:
        """None while the file system cannot be measured. `space_problem` then says why."""
        return None if self._upkeep.problem else self._upkeep.space

    @property
    def space_problem(self) -> str | None:
        return self._upkeep.problem

    def room(self) -> Room:
        return self._upkeep.room

    def get(self, key: bytes) -> bytes | None:
        db = self._db()
        try:
            return db.get(key)
        except Exception as error:
            raise engine.translated(error) from error

    def reads_are_slow(self) -> bool:
        """While the system's cache has the files, a thread would cost far more than the read itself."""
        if (now := self._loop.time()) - self._blocks_counted_at >= READ_WINDOW_S:
            blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
            if blocks - self._blocks_read >= SLOW_BLOCKS_PER_S * (now - self._blocks_counted_at):
                self._slow_until = now + SLOW_HOLD_S
            self._blocks_read, self._blocks_counted_at = blocks, now
        return now < self._slow_until or self._reopening.locked()

    def peek(self, key: bytes) -> int | None:
        """RocksDB reports an error as an absent key, and a block that is not cached as an empty value."""
        try:
            may_exist, value = self._db().key_may_exist(key, True)  # type: ignore[misc]  # With `fetch`, it is a pair.
        except Exception:
            return None
        return len(value) if value else None if may_exist else 0

    async def warm(self, keys: list[bytes]) -> None:
        async with self._reopening:  # A request waits for a reopening, which is brief, instead of failing.
            if self._files.db is None:
                return
            reading = self._readers.submit(_read_ahead, self._files.db, keys)
        self._reading.add(reading)
        try:
            await asyncio.wrap_future(reading)
        finally:
            self._reading = {each for each in self._reading if not each.done()}

    def is_behind(self) -> bool:
        if self.room() is not Room.ENOUGH:  # Waiting would not help, and would hold up the deletes.
            return False
        with suppress(Exception):  # A failing disk shows in the next write.
            unflushed = self._db().property_int_value("rocksdb.num-immutable-mem-table") or 0
            unmerged = int(self._db().property_value("rocksdb.num-files-at-level0") or 0)
            return unflushed >= BEHIND_MEMTABLES or unmerged >= BEHIND_TABLES
        return False

    def scan(self, start: bytes, end: bytes, descending: bool = False) -> Iterator[tuple[bytes, bytes]]:
        return engine.scan(self._db(), start, end, descending)

    def write(self, changes: Sequence[KeyWrite]) -> None:
        self._commit(changes, ())

    def delete_ranges(self, ranges: Sequence[KeyRange]) -> None:
        self._commit((), ranges)

    def sync(self, done: OnDone, state: Mapping[bytes, bytes] | None) -> None:
        files = self._files
        sequence = 0 if files.refusal else self._db().latest_sequence_number()
        self._jobs.put(partial(self._sync, _Sync(done, state, Reach(sequence, self._milestone), files)))

    async def reopen(self) -> None:
        """RocksDB refuses writes after a full disk until it is opened again."""
        await asyncio.to_thread(self._check_ready_to_reopen)
        if failure := await self._while_closed(lambda: None, flushing=False):
            raise failure

    def reclaim(self) -> None:
        self._bytes_to_milestone = 0
        if not self._files.refusal:
            self._upkeep.flush()

    def mark_format(self, version: int) -> None:
        if version > self._directory.format:
            try:
                self._directory.write_format(version)
            except OSError as error:
                raise DiskError(str(error)) from error

    def salvage(self, reopened: Callable[[], None], done: OnDone) -> None:
        async def run() -> None:
            done(await self._salvage(reopened))

        self._salvaging = self._loop.create_task(run())

    async def scrub(self, *, slowly: bool) -> None:
        for name in self._tables():
            if size := await self._verify(name):
                await asyncio.sleep(size / SCRUB_BYTES_PER_S if slowly else 0)

    def note_live_bytes(self, live_bytes: int) -> None:
        """Compact once the data has shrunk, or space is short. After a `DiskError`, it must be reopened."""
        is_due = self._upkeep.compaction_is_due(live_bytes, is_shared=self.checkpoints.hold_any_files)
        if self._files.refusal or self._rebuild or not is_due:
            return
        self._bytes_to_milestone = 0
        self._upkeep.compact(live_bytes)

    def close(self) -> None:
        """Close the database. This waits for the disk, so nothing may be served any more."""
        if self._salvaging:
            self._salvaging.cancel()
        self._jobs.put(None)
        self._syncer.join()
        self._readers.shutdown(cancel_futures=True)
        self.checkpoints.close()
        if self._rebuild:
            self._rebuild.abandon()
            self._rebuild = None
        self._files = _Files(None, refusal=DiskError("the database is closed"))
        self._close_db(flushing=True)
        self._upkeep.close()

    def _db(self) -> Rdict:
        if (db := self._files.db) is None:
            raise _again(self._files.refusal)
        return db

    def _writable_db(self) -> Rdict:
        if self._files.refusal:
            raise _again(self._files.refusal)
        return self._db()

    async def _flush(self) -> None:
        """Write the memtable out, in a thread."""
        if not (self._flusher and self._flusher.is_alive()):
            self._flusher = _flusher_of(self._writable_db())
            self._flusher.start()
        flusher, deadline = self._flusher, self._loop.time() + FLUSH_S_MAX
        while flusher.is_alive():
            if self._loop.time() > deadline:
                raise DiskStalled("its disk is behind with its own work")
            await asyncio.sleep(FLUSH_POLL_S)

    def _serve(self, files: _Files) -> None:
        self._files, self._milestone = files, files.milestone
        self._bytes_to_milestone = 0  # Closing made a table, so the next one needs a milestone of its own.
        if files.db is not None:
            self._upkeep.attach(files.db)

    async def _while_closed(self, work: Callable[[], None], *, flushing: bool) -> DiskError | None:
        """Close the database, do `work`, and open it whatever came of that. Returns the first failure.

        The caller goes on before anything else can read the files.
        """
        outcome: Future[DiskError | None] = Future()

        def job() -> None:
            if not outcome.set_running_or_notify_cancel():
                return
            failure = None
            wait(reading)
            self._close_db(flushing=flushing)
            try:
                work()
            except Exception as error:
                failure = engine.translated(error)
            try:
                self._replay_a_long_log()
                self._opened = self._open()
            except Exception as error:
                self._opened = _Files(None, refusal=engine.translated(error))
                failure = failure or self._opened.refusal
            outcome.set_result(failure)

        async with self._reopening:
            self._files = _Files(None, refusal=DiskStalled("the database is being opened again"))
            reading = list(self._reading)
            self._jobs.put(job)
            failure = await asyncio.wrap_future(outcome)
            self._serve(self._opened)
        return failure

    async def _salvage(self, reopened: Callable[[], None]) -> DiskError | None:
        def begin() -> None:
            self._rebuild = Rebuild(self._directory)

        try:
            await asyncio.to_thread(self._check_room_to_salvage)
        except DiskError as error:
            return error
        failure = await self._while_closed(begin, flushing=True)  # Until the copy is there, it may not open.
        if not (rebuild := self._rebuild):
            return failure
        reopened()

        def finish() -> None:
            self._rebuild = None
            try:
                if not failure:
                    rebuild.put_in_place()
            finally:
                rebuild.abandon()

        failure = await asyncio.to_thread(rebuild.wait)
        return await self._while_closed(finish, flushing=True) or failure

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

    def _tables(self) -> list[str]:
        try:
            return [file["name"].lstrip("/") for file in self._db().live_files()]
        except Exception as error:
            raise engine.translated(error) from error

    async def _verify(self, name: str) -> int:
        """The table's size, or 0 if it has been compacted away."""
        workers: list[Worker] = []

        def verify() -> int:
            scratch = self._directory.new_scratch_folder()
            try:
                os.link(self._path / name, scratch / name)
                size = file_bytes(scratch)
                workers.append(Worker("verify", scratch))
                if failure := workers[0].wait():
                    raise failure
                return size
            finally:
                shutil.rmtree(scratch, ignore_errors=True)

        try:
            return await asyncio.to_thread(verify)
        except FileNotFoundError as error:
            if name in self._tables():
                raise DiskDamaged(f"the table {name} is missing") from error
            return 0
        except OSError as error:
            raise DiskError(str(error)) from error
        finally:
            for worker in workers:
                worker.stop()

    def _open(self) -> _Files:
        inspection.check_whole(self._directory)
        synced_file = refusal = None
        try:
            # A compaction that met a bad block would stop all writes.
            db = engine.open_database(self._path, writable=True, compacting=not self._rebuild)
            synced_file = SyncedFile(self._path)
        except OSError as error:
            refusal = DiskError(str(error))
        except DiskDamaged:
            raise
        except DiskError as failure:
            refusal = failure
            try:  # A full disk can still serve reads.
                db = engine.open_database(self._path, writable=False)
            except DiskError:
                raise failure from None
        return _Files(db, synced_file, refusal, max(inspection.milestones(db), default=0))

    def _replay_a_long_log(self) -> None:
        with suppress(OSError):  # If this fails, so does the opening, which tells why.
            if file_bytes(self._path, ".log") > REPLAYED_BYTES_MAX:
                Worker("replay", self._directory.path).wait()

    def _check_ready_to_reopen(self) -> None:
        """Until the disk is likely to take writes, the database stays open for reads."""
        self._upkeep.release_spare()
        try:
            self._directory.finish_replacing()
            if shutil.disk_usage(self._path).free < REOPEN_FREE_BYTES + file_bytes(self._path, ".log"):
                raise DiskError("No space left on device")
            self._directory.check_writable()
        except OSError as error:
            raise DiskError(str(error)) from error

    def _check_room_to_salvage(self) -> None:
        try:
            needed = file_bytes(self._path) if self._path.exists() else 0
            free = shutil.disk_usage(self._directory.path).free
        except OSError as error:
            raise DiskError(str(error)) from error
        if free < needed:
            raise DiskError(f"a salvage needs {needed} bytes of free space, for a copy of the data")

    def _close_db(self, *, flushing: bool) -> None:
        """Closing flushes, and on a full disk a flush may wait for ever unless it has been cancelled."""
        files, self._opened = self._opened, _Files(None, refusal=DiskError("the database is closed"))
        if (db := files.db) is None:
            return
        flusher = _flusher_of(db)
        if flushing and not files.refusal:
            flusher.start()
            flusher.join(LAST_FLUSH_S)
        db.cancel_all_background(False)
        for thread in (flusher, self._flusher):
            if thread and thread.is_alive():
                thread.join()
        self._upkeep.detach()
        with suppress(Exception):  # It repeats any earlier write error, but closes all the same.
            db.close()
        if files.synced_file:
            with suppress(OSError):
                files.synced_file.sync()
            files.synced_file.close()

    def _commit(self, changes: Sequence[KeyWrite], ranges: Sequence[KeyRange]) -> None:
        if self._files.refusal:
            raise _again(self._files.refusal)
        if self._rebuild and self._rebuild.is_full:
            raise DiskStalled("too many writes wait for the salvage")
        if self._upkeep.is_stalled:
            raise DiskStalled("too many tables wait to be merged")
        batch = batch_of(changes, ranges)
        size = batch.size_in_bytes()
        passes_milestone = self._bytes_to_milestone <= 0
        if passes_milestone:
            self._add_milestone(batch)
        self._upkeep.before_write(size)
        try:
            self._db().write(batch, self._write_options)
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

    def _run_jobs(self) -> None:
        while job := self._jobs.get():
            job()

    def _sync(self, sync: _Sync) -> None:
        db, synced_file, refusal, _ = self._opened
        failure = None
        try:
            if db is None or synced_file is None:
                raise _again(refusal)
            db.flush_wal(True)
            synced_file.flush_drive_cache()  # The RocksDB in rocksdict's wheels for macOS does not.
            if sync.state is not None:
                self._directory.write_node_file(sync.state)
        except Exception as error:
            failure = engine.translated(error)
        self._loop.call_soon_threadsafe(self._end_sync, sync, failure)
        if synced_file and monotonic() - self._synced_file_synced_at > SYNCED_FILE_LAG_S:
            self._synced_file_synced_at = monotonic()
            with suppress(OSError):
                synced_file.sync()

    def _end_sync(self, sync: _Sync, failure: DiskError | None) -> None:
        if sync.files is self._files and sync.files.synced_file and not (failure or sync.files.refusal):
            sync.files.synced_file.note(sync.reach)
        sync.done(failure)


def _again(refusal: DiskError | None) -> DiskError:
    """A new exception, since one that is raised many times collects their tracebacks."""
    assert refusal
    return type(refusal)(str(refusal))


def _flusher_of(db: Rdict) -> threading.Thread:
    def flush() -> None:
        with suppress(Exception):  # The log still has it all.
            db.flush()

    return threading.Thread(target=flush, name="flush", daemon=True)


def _read_ahead(db: Rdict, keys: list[bytes]) -> None:
    with suppress(Exception):
        for first in range(0, len(keys), READ_AHEAD_KEYS):
            db.get(keys[first : first + READ_AHEAD_KEYS])  # type: ignore[arg-type]  # Given a list, it releases the GIL.
