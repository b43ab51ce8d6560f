"""Copies all that can be read of a damaged database into a new one, and checks tables for rot.

Both run in a process of their own, on hard links to the files, because RocksDB's repair holds the GIL. So
does opening a database, which is why a long write-ahead log is replayed here too.

The database itself gives every key outside its bad blocks. Within them, RocksDB's repair gives what the
sound tables and the logs hold. That alone would not do, since it sets a whole table aside for one bad block.
"""

import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cache
from itertools import chain
from pathlib import Path

import msgspec
from rocksdict import Rdict, WriteBatch, WriteOptions

from kvstore.storage import engine
from kvstore.storage.directory import DataDirectory
from kvstore.storage.disk import EVERY_KEY, LOSS, MILESTONES, DiskDamaged, DiskError, Loss
from kvstore.storage.inspection import check_whole, lost_writes

OLD, NEW, REPAIRED = "old", "new", "repaired"  # Folders in the scratch folder.
SET_ASIDE = f"{REPAIRED}/lost"
BATCH_BYTES = 1 << 20
KEY_PRECISION_BYTES = 17  # A key's space, a hint's target and a token.
DAMAGED_STATUS = 3


def link_files(source: Path, target: Path) -> None:
    """A copy of a closed database. Tables never change, so they are shared."""
    target.mkdir()
    for file in source.iterdir():
        if file.suffix == ".sst":
            os.link(file, target / file.name)
        elif file.is_file() and not file.name.startswith(("LOG", "OPTIONS", "rocksdict", "LOCK")):
            shutil.copyfile(file, target / file.name)


class Worker:
    """The process that does a job of this module in a scratch folder. It ends if the node does."""

    def __init__(self, job: str, scratch: Path) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, job, str(scratch)],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )

    def wait(self) -> DiskError | None:
        with self._process as process:
            assert process.stderr
            lines = process.stderr.read().decode(errors="replace").strip().splitlines()
            status = process.wait()
        kind = DiskDamaged if status == DAMAGED_STATUS else DiskError
        return kind(lines[-1] if lines else f"the worker ended with status {status}") if status else None

    def stop(self) -> None:
        self._process.kill()


def _salvage(scratch: Path) -> None:
    node = DataDirectory(scratch).read_node_file()
    state = node.state if node else {}
    loss = Loss("", [])
    with suppress(DiskDamaged):  # The copying finds that block again.
        if cause := lost_writes(scratch / OLD, state.keys(), filters=False):
            loss = Loss(cause, [EVERY_KEY])
    with engine.open_database(scratch / NEW, writable=True) as new:
        _write_all(new, _readable(scratch, loss))
        if any(start < MILESTONES + b"\xff" and end > MILESTONES for start, end in loss.ranges):
            loss.ranges.append(EVERY_KEY)  # Without the milestones, a lost file cannot be ruled out.
        earlier = [new.get(LOSS), state.get(LOSS)]
        for name, value in state.items():
            if new.get(name) is None or any(start <= name < end for start, end in loss.ranges):
                new.put(name, value)
        loss.ranges += chain(*(msgspec.msgpack.decode(it, type=Loss).ranges for it in earlier if it))
        loss.cause = loss.cause.replace(f"{scratch / OLD}/", "") or "a table's index or filter was damaged"
        new.put(LOSS, msgspec.msgpack.encode(loss))
        new.flush()


def _readable(scratch: Path, loss: Loss) -> Iterator[tuple[bytes, bytes]]:
    """Yield all that can be read, in key order. Each range that the database cannot give joins `loss`."""
    with ExitStack() as stack:
        repaired = cache(lambda: stack.enter_context(_repair(scratch)))
        old = None
        # After a lost file only the repair finds every table. It will do unless it has set one aside.
        if not loss.ranges or (repaired() is not None and any((scratch / SET_ASIDE).glob("*.sst"))):
            with suppress(DiskError):
                old = stack.enter_context(_open_as_it_is(scratch / OLD))
        start, end = EVERY_KEY
        while start < end:
            try:
                if old is None:
                    raise DiskDamaged("the database cannot be opened")
                for key, value in engine.scan(old, start, end):
                    yield key, value
                    start = key + b"\0"
                return
            except DiskDamaged as error:
                gap = (start, end if old is None else _first_readable_after(old, start))
                loss.cause = loss.cause or str(error)
            loss.ranges.append(gap)
            yield from engine.scan(repaired(), *gap)
            start = gap[1]


def _open_as_it_is(path: Path) -> Rdict:
    if manifests := sorted(path.glob("MANIFEST-*")):
        current = path / "CURRENT"
        if not (current.exists() and current.read_bytes() in [f"{m.name}\n".encode() for m in manifests]):
            current.write_text(f"{manifests[-1].name}\n")
    return engine.open_database(path, writable=False, bad_log=engine.SKIP_IT, filters=False)


def _first_readable_after(database: Rdict, bad: bytes) -> bytes:
    """Takes ever longer steps until a seek works, then bisects back to the end of the bad block."""

    def key_of(number: int) -> bytes:
        return number.to_bytes(KEY_PRECISION_BYTES) if number < last else EVERY_KEY[1]

    def is_readable(number: int) -> bool:
        try:
            return (
                number >= last or next(engine.scan(database, key_of(number), EVERY_KEY[1]), True) is not None
            )
        except DiskDamaged:
            return False

    low, last = (
        int.from_bytes(key.ljust(KEY_PRECISION_BYTES, b"\0")[:KEY_PRECISION_BYTES])
        for key in (bad, EVERY_KEY[1])
    )
    step = 1
    while not is_readable(low + step):
        low, step = low + step, 2 * step
    high = low + step
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_readable(middle) else (middle, high)
    return key_of(high)


def _repair(scratch: Path) -> Rdict:
    """Only scan the result: a single read of it may meet an older table first."""
    path = scratch / REPAIRED
    link_files(scratch / OLD, path)
    if any(path.glob("*.[sl][so][tg]")):
        engine.repair(path, filters=False)
    else:
        shutil.rmtree(path)
    return engine.open_database(path, writable=True, compacting=False, filters=False)


def _write_all(database: Rdict, rows: Iterator[tuple[bytes, bytes]]) -> None:
    unlogged = WriteOptions()
    unlogged.disable_wal = True  # type: ignore[method-assign, assignment]  # A property, whatever the stub says.
    batch, size = WriteBatch(raw_mode=True), 0
    for key, value in rows:
        if not key.startswith(MILESTONES):
            batch.put(key, value)
            size += len(key) + len(value)
        if size >= BATCH_BYTES:
            database.write(batch, unlogged)
            batch, size = WriteBatch(raw_mode=True), 0
    database.write(batch, unlogged)


def _verify(scratch: Path) -> None:
    """RocksDB's repair reads every block of a table, and sets the table aside if one is bad."""
    os.nice(10)
    tables = list(scratch.glob("*.sst"))
    for table in tables:
        _drop_from_page_cache(table)
    engine.repair(scratch)
    if bad := [table.name for table in tables if not table.exists()]:
        raise DiskDamaged(f"the table {bad[0]} fails its checksum")


def _drop_from_page_cache(path: Path) -> None:
    """The cached copy of a block stays sound while the one on the device rots."""
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _replay_log(data_directory: Path) -> None:
    directory = DataDirectory(data_directory)
    check_whole(directory)
    engine.open_database(directory.database, writable=True, compacting=False).close()


def _main(job: str, scratch: str) -> None:
    def end_with_the_node() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=end_with_the_node, daemon=True).start()
    try:
        {"salvage": _salvage, "verify": _verify, "replay": _replay_log}[job](Path(scratch))
    except DiskDamaged as error:
        print(error, file=sys.stderr)
        sys.exit(DAMAGED_STATUS)


if __name__ == "__main__":
    _main(*sys.argv[1:])
