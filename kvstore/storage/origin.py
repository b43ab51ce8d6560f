"""Tells a data directory from a copy of it, by a file whose inode and time of birth no copy can keep.

A snapshot of a whole volume keeps both, so only the other members can tell that one.
"""

import ctypes
import os
import secrets
from contextlib import suppress
from pathlib import Path

from kvstore.storage.directory import DataDirectory, sealed, unsealed

ORIGIN_FILE = "ORIGIN"
ANCHOR_PREFIX = "anchor-"

_AT_FDCWD, _STATX_BTIME = -100, 0x800
_BIRTH = slice(80, 92)  # Of Linux's `struct statx`, whose first field says which of the others are filled in.


class DirectoryOrigin:
    def __init__(self, directory: DataDirectory) -> None:
        self._directory = directory
        noted = unsealed(directory.path / ORIGIN_FILE)
        self.is_copy = noted is not None and noted not in map(_fingerprint, self._anchors())

    def claim(self) -> None:
        """Make this directory the original. The anchor is new, so that a restore has to replace it."""
        with suppress(OSError):  # A failing disk shows in the next write.
            former = self._anchors()
            anchor = self._directory.path / f"{ANCHOR_PREFIX}{secrets.token_hex(4)}"
            anchor.touch()
            self._directory.replace_file(ORIGIN_FILE, sealed(_fingerprint(anchor)))
            for file in former:
                file.unlink()

    def _anchors(self) -> list[Path]:
        return list(self._directory.path.glob(f"{ANCHOR_PREFIX}*"))


def _fingerprint(file: Path) -> bytes:
    status = file.stat()
    return f"{file.name} {status.st_ino} {_birth(file) or status.st_ctime_ns}".encode()


def _birth(file: Path) -> str | None:
    """The file's time of birth, which outlasts a `chown`. Python has no call for it on Linux."""
    statx, found = getattr(ctypes.CDLL(None), "statx", None), ctypes.create_string_buffer(256)
    if statx is None or statx(_AT_FDCWD, os.fsencode(file), 0, _STATX_BTIME, found):
        return None
    return found.raw[_BIRTH].hex() if ctypes.c_uint32.from_buffer(found).value & _STATX_BTIME else None
