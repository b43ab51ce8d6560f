"""Copies of the database that share its files by hard links. Each is a folder under `snapshots/`.

A draft can still be written, and goes at the next start. A sealed one is only read.
"""

import asyncio
import os
import shutil
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import rocksdict

from kvstore.storage import engine
from kvstore.storage.directory import DataDirectory, sync_folder
from kvstore.storage.disk import MARKS, CheckpointSizes, DiskDamaged, DiskError, KeyWrite
from kvstore.storage.rebuild import batch_of

FOLDER = "snapshots"
DRAFT = ".draft"
OPEN_MAX = 4  # Of the sealed ones. Each has a cache of its own.

_SEAL = MARKS + b"sealed"  # The last write, so a log that has been cut short lacks it.


class RocksCheckpoint:
    def __init__(self, path: Path, *, writable: bool) -> None:
        self.db = engine.open_checkpoint(path, writable=writable)

    def get(self, key: bytes) -> bytes | None:
        with _translating():
            return self.db.get(key)

    def scan(self, start: bytes, end: bytes, descending: bool = False) -> Iterator[tuple[bytes, bytes]]:
        return engine.scan(self.db, start, end, descending)

    def write(self, changes: Sequence[KeyWrite]) -> None:
        with _translating():
            self.db.write(batch_of(changes, ()))

    def close(self) -> None:
        with suppress(Exception):  # It repeats any earlier error, but closes all the same.
            self.db.cancel_all_background(False)  # Or closing would flush, and on a full disk never end.
            self.db.close()


class RocksCheckpoints:
    def __init__(
        self,
        directory: DataDirectory,
        database: Callable[[], rocksdict.Rdict],
        flush: Callable[[], Awaitable[None]],
    ) -> None:
        self._folder, self._database, self._flush = directory.path / FOLDER, database, flush
        self._drafts: dict[bytes, RocksCheckpoint | None] = {}  # Each is opened when it is first needed.
        self._open: dict[bytes, RocksCheckpoint] = {}  # The one that was used last comes last.
        self._changing = asyncio.Lock()  # No database may be closed while a thread has it.
        for draft in self._folder.glob(f"*{DRAFT}*"):  # RocksDB adds a suffix while it makes one.
            shutil.rmtree(draft, ignore_errors=True)
        self.sealed = {bytes.fromhex(path.name) for path in self._folder.glob("[0-9a-f]" * 16)}

    @property
    def hold_any_files(self) -> bool:
        return bool(self.sealed or self._drafts)

    async def prepare(self) -> None:
        """Taking a checkpoint holds the GIL until all that is in memory has been written out."""
        with _translating():
            await asyncio.to_thread(self._folder.mkdir, exist_ok=True)
        await self._flush()

    def take(self, name: bytes) -> None:
        self._drafts[name] = None
        with _translating():
            rocksdict.Checkpoint(self._database()).create_checkpoint(str(self._path(name, DRAFT)))

    def opened(self, name: bytes) -> RocksCheckpoint:
        if name in self._drafts:
            draft = self._drafts[name] or RocksCheckpoint(self._path(name, DRAFT), writable=True)
            self._drafts[name] = draft
            return draft
        if name not in self.sealed:
            raise DiskError("it has no copy of the snapshot")
        self._open[name] = checkpoint = self._open.pop(name, None) or self._open_sealed(name)
        if len(self._open) > OPEN_MAX:
            self._open.pop(next(iter(self._open))).close()
        return checkpoint

    async def seal(self, name: bytes) -> None:
        async with self._changing:
            draft = self.opened(name)
            draft.write([(_SEAL, name)])
            with _translating():
                await asyncio.to_thread(draft.db.flush_wal, True)
                del self._drafts[name]
                draft.close()
                await asyncio.to_thread(self._put_in_place, name)
            self.sealed.add(name)

    async def drop(self, name: bytes) -> None:
        async with self._changing:
            self.sealed.discard(name)
            if checkpoint := self._drafts.pop(name, None) or self._open.pop(name, None):
                checkpoint.close()
            await asyncio.to_thread(self._remove, name)

    async def sizes(self) -> CheckpointSizes:
        return await asyncio.to_thread(self._measure, list(self.sealed))

    def close(self) -> None:
        for checkpoint in filter(None, [*self._drafts.values(), *self._open.values()]):
            checkpoint.close()
        self._drafts, self._open, self.sealed = {}, {}, set()

    def _path(self, name: bytes, suffix: str = "") -> Path:
        return self._folder / (name.hex() + suffix)

    def _open_sealed(self, name: bytes) -> RocksCheckpoint:
        checkpoint = RocksCheckpoint(self._path(name), writable=False)
        if checkpoint.get(_SEAL) != name:
            checkpoint.close()
            raise DiskDamaged("its copy of the snapshot is cut short")
        return checkpoint

    def _put_in_place(self, name: bytes) -> None:
        self._path(name, DRAFT).rename(self._path(name))
        sync_folder(self._folder)
        sync_folder(self._folder.parent)

    def _remove(self, name: bytes) -> None:
        with suppress(OSError):  # A start finishes what a crash leaves of a draft.
            self._path(name).rename(self._path(name, DRAFT))
        for draft in self._folder.glob(f"{name.hex()}{DRAFT}*"):
            shutil.rmtree(draft, ignore_errors=True)

    def _measure(self, names: list[bytes]) -> CheckpointSizes:
        own, links, beyond_the_database = dict.fromkeys(names, 0), Counter[int](), 0
        for name in names:
            with suppress(OSError), os.scandir(self._path(name)) as files:  # It may have been dropped.
                for status in (file.stat() for file in files):
                    links[status.st_ino] += 1
                    own[name] += status.st_size * (status.st_nlink == 1)
                    beyond_the_database += status.st_size * (status.st_nlink == links[status.st_ino])
        return CheckpointSizes(own, beyond_the_database)


@contextmanager
def _translating() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise engine.translated(error) from error
