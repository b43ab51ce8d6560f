"""The data directory: one process at a time, and only in a format that this release can read."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

FORMAT = 1
FORMAT_FILE = "FORMAT"
DATABASE = "db"


class DirectoryError(Exception):
    """The directory cannot be used. The message says why and what to do."""


@contextmanager
def claimed(path: Path) -> Iterator[Path]:
    """Lock the directory, creating it if need be, and give the path of its database."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DirectoryError(f"{path} is in use by another kvstore process") from None
        if not (path / FORMAT_FILE).exists():
            _initialise(path)
            os.fsync(handle)
        found = (path / FORMAT_FILE).read_text(errors="replace").strip()
        if found != str(FORMAT):
            raise DirectoryError(
                f"{path} has data format {found!r}, and this release reads {FORMAT}; upgrade it"
            )
        yield path / DATABASE
    finally:
        os.close(handle)


def _initialise(path: Path) -> None:
    if (path / DATABASE).exists():
        raise DirectoryError(
            f"{path} has a {DATABASE} folder but no {FORMAT_FILE} file; use an empty directory"
        )
    draft = path / f"{FORMAT_FILE}.new"
    with draft.open("w") as file:
        file.write(f"{FORMAT}\n")
        file.flush()
        os.fsync(file.fileno())
    draft.rename(path / FORMAT_FILE)
    (path / DATABASE).mkdir()  # RocksDB would make it too, but not sync its entry.
