"""The export format: JSON Lines with a header, a line for each key or item, and a count and checksum.

Every release must read every earlier version; `tests/data` keeps a sample of each.
"""

import codecs
import hashlib
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import IO, NamedTuple, TypeVar

import msgspec

from kvstore.client import Record
from kvstore.model.limits import IMPORTED_SIBLINGS_MAX, LABEL_LENGTH_MAX, VALUE_BYTES_MAX, checked_key
from kvstore.model.outlines import Outline
from kvstore.model.problems import BadRequest, TooLarge

FORMAT = "kvstore-export"
FORMAT_VERSION = 3  # Version 1 has no checksum.
VERSION_WITHOUT_TABLES = 2
HEADER_BYTES_MAX = 64 << 10
EXPORT_HEADER_BYTES_MAX = 4 << 20  # It names the tables.
LINE_BYTES_MAX = 700 << 20  # The most siblings of the largest values that a node can be set to take.
PIECE_BYTES = VALUE_BYTES_MAX * 3 // 2  # More than any value takes in base64.
QUOTES_MAX = IMPORTED_SIBLINGS_MAX * 3 * LABEL_LENGTH_MAX  # Room for types and encodings of only quotes.
VALUE_TOO_LARGE = f"a value is over the limit of {VALUE_BYTES_MAX >> 20} MiB, the most that a node can take"

T = TypeVar("T")

_ABSENT = msgspec.Raw()
_OUTLINE = Outline(siblings=IMPORTED_SIBLINGS_MAX)


class BadLine(Exception):
    """A line of a file cannot be imported."""

    def __init__(self, number: int, cause: str) -> None:
        super().__init__(f"line {number}: {cause}")


class Unreadable(BadLine):
    """The file is cut off or damaged from this line on, so later keys may be missing."""


class TableLine(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A table's definition, or one of the items that follow it."""

    table: str
    definition: msgspec.Raw = _ABSENT
    ttl_attribute: str | None = None
    item: msgspec.Raw = _ABSENT

    def __post_init__(self) -> None:
        if bool(self.definition) == bool(self.item):
            raise ValueError("the line of a table needs either a definition or an item")


class Line(NamedTuple):
    """What was read from a line of a file, with its number and its rough size in a request."""

    number: int
    size: int
    record: Record | TableLine


class Header(msgspec.Struct):
    """The first line of an export. Any further fields in it are notes for people."""

    format: str
    version: int
    prefixes: list[str] | None = None
    cluster_id: str | None = None
    epoch: int = 0
    tables: list[str] = []


class _End(msgspec.Struct, forbid_unknown_fields=True):
    """The last line of an export, which shows whether the file is whole."""

    count: int
    sha256: str | None = None


class _AnyLine(msgspec.Struct):
    """Any line after the header. Only the last one has a count."""

    count: msgspec.Raw = _ABSENT
    table: msgspec.Raw = _ABSENT


def write(file: IO[bytes], records: Iterable[Record | TableLine], notes: dict[str, object]) -> None:
    """Writes a whole export. One without tables has the earlier version, which more releases can read."""
    checksum, count = hashlib.sha256(), 0

    def write_line(content: object) -> None:
        checksum.update(line := msgspec.json.encode(content) + b"\n")
        file.write(line)

    version = FORMAT_VERSION if notes.get("tables") else VERSION_WITHOUT_TABLES
    write_line({"format": FORMAT, "version": version, **notes, "started_at": datetime.now(UTC)})
    for record in records:
        write_line(record)
        count += 1
    write_line(_End(count, checksum.hexdigest()))


def header_of(file: IO[bytes]) -> Header:
    """Reads an export's header from the first line of `file`."""
    return _header_in(file.readline(EXPORT_HEADER_BYTES_MAX))


def read(file: IO[bytes]) -> Iterator[Line | BadLine]:
    """Yields each key or bad line, then any fault of the whole file. A bad header is raised."""
    header = file.readline(EXPORT_HEADER_BYTES_MAX)
    version = _header_in(header).version
    checksum = hashlib.sha256(_with_unix_ending(header.removeprefix(codecs.BOM_UTF8)))
    lines = enumerate(_bounded_lines(file), 2)
    number, count = 1, 0
    for number, line in lines:
        if isinstance(line, TooLarge):
            yield BadLine(number, line.detail)
            count += 1
            continue
        if line.isspace():
            continue
        try:
            if (fields := _parsed(number, line, _AnyLine)).count:
                break
            if fields.table and version > VERSION_WITHOUT_TABLES:
                yield Line(number, len(line), _parsed(number, line, TableLine))
            else:
                yield Line(number, len(line), checked(number, _parsed(number, line, Record)))
        except BadLine as bad:
            yield bad
        count += 1
        checksum.update(_with_unix_ending(line))
    else:
        yield Unreadable(number, "the export is cut off here: its closing count is missing")
        return
    try:
        _check_end(number, line, _End(count, checksum.hexdigest() if version > 1 else None))
    except BadLine as bad:
        yield bad
    if more := next((number for number, line in lines if isinstance(line, TooLarge) or line.strip()), None):
        yield Unreadable(more, "more follows the closing count; import each export by itself")


def _bounded_lines(file: IO[bytes]) -> Iterator[bytes | TooLarge]:
    """A line that passes a limit is given up there, and its rest is never held."""
    while line := file.readline(PIECE_BYTES):
        piece = line
        try:
            _OUTLINE.check(line)
            while len(piece) == PIECE_BYTES and not piece.endswith(b"\n"):
                if len(line) > LINE_BYTES_MAX:
                    raise TooLarge(f"the line is over the limit of {LINE_BYTES_MAX >> 20} MiB")
                # Each piece of a valid line has the quotes of some value's end, but not very many.
                if not 0 < piece.count(b'"', HEADER_BYTES_MAX) < QUOTES_MAX:
                    raise TooLarge(f"the line is too long for one key, or {VALUE_TOO_LARGE}")
                line += (piece := file.readline(PIECE_BYTES))
                _OUTLINE.check(line)
        except TooLarge as problem:
            yield problem
            while piece and not piece.endswith(b"\n"):
                piece = file.readline(PIECE_BYTES)
        else:
            yield line


def checked(number: int, record: Record) -> Record:
    try:
        checked_key(record.key)
    except BadRequest as error:
        raise BadLine(number, error.detail) from None
    if not record.siblings:
        raise BadLine(number, "a key needs at least one sibling")
    for sibling in record.siblings:
        if len(sibling.value) > VALUE_BYTES_MAX:
            raise BadLine(number, VALUE_TOO_LARGE)
        for moment in (sibling.written_at, sibling.expires_at):
            if moment and not moment.tzinfo:
                raise BadLine(number, f"the time {moment.isoformat()} has no zone; add Z for UTC")
    return record


def _with_unix_ending(line: bytes) -> bytes:
    """Lines are hashed in this form, so that the checksum outlives a change of line endings."""
    return line[:-2] + b"\n" if line.endswith(b"\r\n") else line


def _check_end(number: int, line: bytes, expected: _End) -> None:
    end = _parsed(number, line, _End)
    if end.count != expected.count:
        raise BadLine(number, f"the closing count is {end.count}, but {expected.count} key(s) come before it")
    if end.sha256 != expected.sha256:
        raise BadLine(number, "the checksum does not match: the export has been damaged or edited")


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
            f'an export starts with a line such as {{"format":"{FORMAT}","version":1}}; for a '
            "spreadsheet, pass --format csv, and for DynamoDB's export --table NAME",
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
