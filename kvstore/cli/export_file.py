"""The export format: JSON Lines with a header, a line for each key, and a closing count and checksum.

Every release must read every earlier version; `tests/data` keeps a sample of each.
"""

import codecs
import hashlib
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import IO, NamedTuple, TypeVar

import msgspec

from kvstore.client import Record
from kvstore.model.limits import checked_key
from kvstore.model.problems import BadRequest

FORMAT = "kvstore-export"
FORMAT_VERSION = 2  # Version 1 has no checksum.
HEADER_BYTES_MAX = 64 << 10
LINE_BYTES_MAX = 700 << 20  # The most siblings of the largest values that a node can be set to take.

T = TypeVar("T")


class BadLine(Exception):
    def __init__(self, number: int, cause: str) -> None:
        super().__init__(f"line {number}: {cause}")


class Unreadable(BadLine):
    """What should follow is missing, or cannot be read."""


class Line(NamedTuple):
    number: int
    size: int
    record: Record


class Header(msgspec.Struct):
    """Its other fields are notes for people."""

    format: str
    version: int
    prefixes: list[str] | None = None


class _End(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    count: int
    sha256: str | None = None


class _Kind(msgspec.Struct):
    count: object = msgspec.UNSET


def write(
    file: IO[bytes], records: Iterable[Record], notes: dict[str, object], version: int = FORMAT_VERSION
) -> int:
    checksum, count = hashlib.sha256(), 0

    def write_line(content: object) -> None:
        checksum.update(line := msgspec.json.encode(content) + b"\n")
        file.write(line)

    write_line({"format": FORMAT, "version": version, **notes, "started_at": datetime.now(UTC)})
    for record in records:
        write_line(record)
        count += 1
    write_line(_End(count, checksum.hexdigest() if version > 1 else None))
    return count


def header_of(file: IO[bytes]) -> Header:
    """Reads the first line."""
    return _header_in(file.readline(HEADER_BYTES_MAX))


def read(file: IO[bytes]) -> Iterator[Line | BadLine]:
    """A fault of the whole file comes last. One that leaves nothing to read is raised."""
    header = file.readline(HEADER_BYTES_MAX)
    version, checksum = (
        _header_in(header).version,
        hashlib.sha256(_plain(header.removeprefix(codecs.BOM_UTF8))),
    )
    lines = enumerate(iter(partial(file.readline, LINE_BYTES_MAX), b""), 2)
    number, count = 1, 0
    for number, line in lines:
        if line.isspace():
            continue
        try:
            if _parsed(number, line, _Kind).count is not msgspec.UNSET:
                break
            yield Line(number, len(line), checked(number, _parsed(number, line, Record)))
        except BadLine as bad:
            yield bad
        count += 1
        checksum.update(_plain(line))
    else:
        yield Unreadable(number, "the export is cut off here: its closing count is missing")
        return
    try:
        _check_end(number, line, _End(count, checksum.hexdigest() if version > 1 else None))
    except BadLine as bad:
        yield bad
    if more := next((number for number, line in lines if not line.isspace()), None):
        yield Unreadable(more, "more follows the closing count; import each export by itself")


def checked(number: int, record: Record) -> Record:
    try:
        checked_key(record.key)
    except BadRequest as error:
        raise BadLine(number, error.detail) from None
    if not record.siblings:
        raise BadLine(number, "a key needs at least one sibling")
    for sibling in record.siblings:
        for moment in (sibling.written_at, sibling.expires_at):
            if moment and not moment.tzinfo:
                raise BadLine(number, f"the time {moment.isoformat()} has no zone; add Z for UTC")
    return record


def _plain(line: bytes) -> bytes:
    """The checksum outlives a change of line endings."""
    return line[:-2] + b"\n" if line.endswith(b"\r\n") else line


def _check_end(number: int, line: bytes, expected: _End) -> None:
    end = _parsed(number, line, _End)
    if end.count != expected.count:
        raise BadLine(number, f"the closing count is {end.count}, but {expected.count} key(s) come before it")
    if end.sha256 != expected.sha256:
        raise BadLine(number, "the checksum does not match: the export has been damaged or edited")
    if end.sha256 and not line.endswith(b"\n"):
        raise BadLine(number, "the export is cut off here: its last line break is missing")


def _header_in(line: bytes) -> Header:
    if not line:
        raise BadLine(1, "the export is empty")
    try:
        header = msgspec.json.decode(line.decode("utf-8-sig"), type=Header)
    except UnicodeError:
        raise BadLine(1, "this is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError):
        header = None
    if not header or header.format != FORMAT:
        raise BadLine(
            1,
            f'an export starts with a line such as {{"format":"{FORMAT}","version":1}}; for a table, pass '
            f"--format csv",
        )
    if not 1 <= header.version <= FORMAT_VERSION:
        raise BadLine(1, f"this release cannot read version {header.version} of the format; use a newer one")
    return header


def _parsed(number: int, line: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(line, type=shape)
    except msgspec.ValidationError as error:
        cause = str(error)[:300]
    except (ValueError, RecursionError) as error:
        cause = str(error) if line.endswith(b"\n") else "the export is cut off in the middle of this line"
    raise BadLine(number, cause)
