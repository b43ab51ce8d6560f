"""The export format: JSON Lines with a header, a line for each key, and a closing count.

Every release must read every earlier version; `tests/data` keeps a sample of each.
"""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import IO, NamedTuple, TypeVar

import msgspec

from kvstore.client import Record
from kvstore.model.limits import checked_key
from kvstore.model.problems import BadRequest

FORMAT = "kvstore-export"
FORMAT_VERSION = 1
HEADER_BYTES_MAX = 64 << 10
LINE_BYTES_MAX = 700 << 20  # The most siblings of the largest values that a node can be set to take.

T = TypeVar("T")


class BadLine(Exception):
    def __init__(self, number: int, cause: str) -> None:
        super().__init__(f"line {number}: {cause}")


class Line(NamedTuple):
    number: int
    size: int
    record: Record


class _Header(msgspec.Struct):
    """Its other fields are notes for people."""

    format: str
    version: int


class _End(msgspec.Struct, forbid_unknown_fields=True):
    count: int


class _Kind(msgspec.Struct):
    count: object = msgspec.UNSET


def write(file: IO[bytes], records: Iterable[Record], *, cluster_id: str, prefix: str) -> int:
    encode = msgspec.json.encode
    notes = {"cluster_id": cluster_id, "prefix": prefix, "started_at": datetime.now(UTC)}
    file.write(encode({"format": FORMAT, "version": FORMAT_VERSION, **notes}) + b"\n")
    count = 0
    for record in records:
        file.write(encode(record) + b"\n")
        count += 1
    file.write(encode(_End(count)) + b"\n")
    return count


def read(file: IO[bytes]) -> Iterator[Line]:
    """Raises `BadLine` at the first fault, which for a file that is cut off is at its end."""
    _check_header(file.readline(HEADER_BYTES_MAX))
    lines = enumerate(iter(partial(file.readline, LINE_BYTES_MAX), b""), 2)
    number, count = 1, 0
    for number, line in lines:
        if line.isspace():
            continue
        if _parsed(number, line, _Kind).count is not msgspec.UNSET:
            if (promised := _parsed(number, line, _End).count) != count:
                raise BadLine(number, f"the closing count is {promised}, but {count} key(s) come before it")
            break
        count += 1
        yield Line(number, len(line), _checked(number, _parsed(number, line, Record)))
    else:
        raise BadLine(number, "the export is cut off here: its closing count is missing")
    for number, line in lines:
        if not line.isspace():
            raise BadLine(number, "more follows the closing count; import each export by itself")


def _check_header(line: bytes) -> None:
    if not line:
        raise BadLine(1, "the export is empty")
    try:
        header = msgspec.json.decode(line.decode("utf-8-sig"), type=_Header)
    except UnicodeError:
        raise BadLine(1, "this is not UTF-8 text; decompress it, or save it as UTF-8") from None
    except (ValueError, RecursionError):
        header = None
    if not header or header.format != FORMAT:
        raise BadLine(1, f'an export starts with a line such as {{"format":"{FORMAT}","version":1}}')
    if header.version != FORMAT_VERSION:
        raise BadLine(1, f"this release cannot read version {header.version} of the format; use a newer one")


def _parsed(number: int, line: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(line, type=shape)
    except msgspec.ValidationError as error:
        cause = str(error)[:300]
    except (ValueError, RecursionError) as error:
        cause = str(error) if line.endswith(b"\n") else "the export is cut off in the middle of this line"
    raise BadLine(number, cause)


def _checked(number: int, record: Record) -> Record:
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
