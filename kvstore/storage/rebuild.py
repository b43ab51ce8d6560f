"""One salvage as the node sees it: a worker makes the new database, which then gets the writes since."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack

from rocksdict import WriteBatch

from kvstore.storage import engine
from kvstore.storage.directory import DAMAGED_TABLES, NODE_FILE, DataDirectory
from kvstore.storage.disk import LOSS, DiskError, KeyRange, KeyWrite
from kvstore.storage.salvage import NEW, OLD, SET_ASIDE, Worker, link_files

WAITING_BYTES_MAX = 128 << 20


def batch_of(changes: Sequence[KeyWrite], ranges: Sequence[KeyRange]) -> WriteBatch:
    batch = WriteBatch(raw_mode=True)
    for key, value in changes:
        if value is None:
            batch.delete(key)
        else:
            batch.put(key, value)
    for start, end in ranges:
        batch.delete_range(start, end)
    return batch


class Rebuild:
    """One running salvage. The database must be closed when this is made, and again for `put_in_place`."""

    def __init__(self, directory: DataDirectory) -> None:
        self._directory = directory
        self._writes: list[tuple[Sequence[KeyWrite], Sequence[KeyRange]]] = []
        self._waiting_bytes = 0
        with ExitStack() as unless_started:
            try:
                self._scratch = directory.new_scratch_folder()
                unless_started.callback(shutil.rmtree, self._scratch, ignore_errors=True)
                link_files(directory.database, self._scratch / OLD)
                if directory.read_node_file():
                    shutil.copy(directory.path / NODE_FILE, self._scratch)
                self._worker = Worker("salvage", self._scratch)
            except OSError as error:
                raise DiskError(str(error)) from error
            unless_started.pop_all()

    @property
    def is_full(self) -> bool:
        return self._waiting_bytes > WAITING_BYTES_MAX

    def wait(self) -> DiskError | None:
        """Blocks until the worker ends."""
        return self._worker.wait()

    def note_write(self, changes: Sequence[KeyWrite], ranges: Sequence[KeyRange], size: int) -> None:
        self._writes.append(([change for change in changes if change[0] != LOSS], ranges))
        self._waiting_bytes += size

    def has(self, key: bytes) -> bool:
        with engine.open_database(self._scratch / NEW, writable=False) as new:
            return new.get(key) is not None

    def put_in_place(self) -> None:
        try:
            with engine.open_database(self._scratch / NEW, writable=True) as new:
                for changes, ranges in self._writes:
                    new.write(batch_of(changes, ranges))
                new.flush()
            self._keep_damaged_tables()
            self._directory.replace_database(self._scratch / NEW, self._scratch)
        except Exception as error:
            raise engine.translated(error) from error

    def _keep_damaged_tables(self) -> None:
        kept = self._directory.path / DAMAGED_TABLES
        shutil.rmtree(kept, ignore_errors=True)
        for table in (self._scratch / SET_ASIDE).glob("*.sst"):
            kept.mkdir(exist_ok=True)
            table.rename(kept / table.name)

    def abandon(self) -> None:
        """Stop the worker and delete the scratch folder, which after success has only the old files."""
        self._worker.stop()
        shutil.rmtree(self._scratch, ignore_errors=True)
