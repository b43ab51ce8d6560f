"""The data directory: one process at a time, and only in a format that this release can read.

FORMAT     the version of the format
NODE       a second copy of the named values, so that no damage to the database costs the node its identity
ORIGIN     with the file `anchor-*`, shows whether the directory has been copied
db/        the database
snapshots/ a checkpoint of the database for each snapshot
damaged/   the tables that the last salvage could not read whole; nothing needs them
"""

import errno
import fcntl
import logging
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

log = logging.getLogger(__name__)

FORMAT = 3  # The latest that this release reads. A directory has that of its cluster's level.
FORMAT_FILE = "FORMAT"
NODE_FILE = "NODE"
DATABASE = "db"
DAMAGED_TABLES = "damaged"
OLD_MENDING_MARK = " mending"  # An earlier release put it after the format while it mended damage.
NEXT_DATABASE = "db.next"
SCRATCH_PREFIX = "workshop-"
_CHECKSUM_BYTES = 4


class DirectoryError(Exception):
    """The directory cannot be used. The message says why and what to do."""


class NodeFile(msgspec.Struct):
    format: int
    state: dict[bytes, bytes]


def sync_file(handle: int) -> None:
    os.fsync(handle)
    flush_drive_cache(handle)


def sync_folder(path: Path) -> None:
    with _opened(path) as handle:
        sync_file(handle)


def flush_drive_cache(handle: int) -> None:
    """On macOS, `fsync` only hands the data to the drive. This makes all that it was handed durable."""
    if command := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(handle, command)
        except OSError as error:
            # These mean that the volume has no such call, as on a network.
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise


def sealed(content: bytes) -> bytes:
    return content + zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)


def unsealed(path: Path) -> bytes | None:
    """What was `sealed` into a file, unless that is missing or damaged."""
    with suppress(OSError):
        data = path.read_bytes()
        if (content := data[:-_CHECKSUM_BYTES]) and sealed(content) == data:
            return content
    return None


class DataDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.database = path / DATABASE
        self.format = 1

    def read_node_file(self) -> NodeFile | None:
        content = unsealed(self.path / NODE_FILE)
        return msgspec.msgpack.decode(content, type=NodeFile) if content else None

    def write_node_file(self, state: Mapping[bytes, bytes]) -> None:
        self.replace_file(NODE_FILE, sealed(msgspec.msgpack.encode(NodeFile(self.format, dict(state)))))

    def write_format(self, version: int) -> None:
        self.replace_file(FORMAT_FILE, f"{version}\n".encode())
        self.format = version

    def check_writable(self) -> None:
        with tempfile.TemporaryFile(dir=self.path, buffering=0) as file:
            file.write(b"probe")
            sync_file(file.fileno())

    def new_scratch_folder(self) -> Path:
        """A folder for work on copies of the database. What a crash leaves in it goes at the next start."""
        return Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=self.path))

    def replace_database(self, new: Path, scratch: Path) -> None:
        new.rename(self.path / NEXT_DATABASE)
        self._sync()
        self.database.rename(scratch / "replaced")
        self.finish_replacing()

    def prepare(self) -> None:
        self._check_format()
        self.finish_replacing()
        for scratch in self.path.glob(f"{SCRATCH_PREFIX}*"):
            shutil.rmtree(scratch, ignore_errors=True)
        if not self.database.exists():
            self.database.mkdir()  # RocksDB would make it too, but not sync its entry.
            self._sync()

    def _check_format(self) -> None:
        file, node = self.path / FORMAT_FILE, self.read_node_file()
        text = file.read_text(errors="replace").strip() if file.exists() else None
        text = text and text.removesuffix(OLD_MENDING_MARK)
        if text and text.isascii() and text.isdigit() and 0 < len(text) < 9 and int(text):
            self.format = max(int(text), node.format if node else 0)
        elif node:
            log.warning("%s is %s; writing it again from %s", file, _fault_of(text), NODE_FILE)
            self.write_format(node.format)
        elif text is None and not self.database.exists():
            self.write_format(1)
        else:
            raise DirectoryError(
                f"{file} is {_fault_of(text)}, and no {NODE_FILE} file says what it held; if this is a "
                "node's directory, write its cluster's level (1, 2 or 3) into it, and else use an empty one"
            )
        if self.format > FORMAT:
            raise DirectoryError(
                f"{self.path} has data format '{self.format}', past this release's {FORMAT}; upgrade it"
            )

    def finish_replacing(self) -> None:
        following = self.path / NEXT_DATABASE
        if self.database.exists():
            shutil.rmtree(following, ignore_errors=True)  # The old one may have taken writes since.
        elif following.exists():
            following.rename(self.database)
            self._sync()

    def replace_file(self, name: str, content: bytes) -> None:
        draft = self.path / f"{name}.new"
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            sync_file(file.fileno())
        draft.rename(self.path / name)
        self._sync()

    def _sync(self) -> None:
        sync_folder(self.path)


@contextmanager
def claimed(path: Path) -> Iterator[DataDirectory]:
    with locked(path):
        directory = DataDirectory(path)
        directory.prepare()
        yield directory


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Lock the directory, creating it if need be."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _opened(path) as handle:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DirectoryError(f"{path} is in use by another kvstore process") from None
        yield


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    handle = os.open(path, os.O_RDONLY)
    try:
        yield handle
    finally:
        os.close(handle)


def _fault_of(text: str | None) -> str:
    return "missing" if text is None else "damaged" if text else "empty"
