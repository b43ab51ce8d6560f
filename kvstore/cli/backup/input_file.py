"""A file to import. It is read once to check it and once to load it, and counts what is left out."""

import shutil
import sqlite3
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING

from xopen import xopen

from kvstore.cli.backup import csv_file, dynamodb_file, export_file
from kvstore.cli.backup.export_command import PIPE
from kvstore.cli.backup.export_file import BadLine, Header, Line, TableLine, Unreadable
from kvstore.cli.output import printable, say
from kvstore.cli.parsing import fail
from kvstore.client.batches import BYTES_MAX, OPERATIONS_MAX

if TYPE_CHECKING:
    from kvstore.cli.backup.item_checks import ItemChecks

# Files that are mistaken for a table or an export, by their first bytes.
OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive; save the sheet as CSV UTF-8, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV UTF-8",
    b"PAR1": "a Parquet file; convert it to CSV",
    b"SQLite format 3\0": "an SQLite database; save the table as CSV",
}
NO_ROOM = "set TMPDIR to a writable folder with room"
ITEMS_MAX = 250  # In one request. Each is an atomic operation.

Opener = Callable[[], IO[bytes]]  # Gives the file from its start.


@dataclass(frozen=True)
class Selection:
    """How the command's flags say that files are to be read."""

    csv_encoding: str | None
    prefix: str
    table: str | None
    skips_bad: bool
    definitions: dict[str, object] = field(default_factory=dict)  # Of the cluster's tables, once known.

    def takes(self, line: Line) -> bool:
        if isinstance(line.record, TableLine):
            return not self.prefix and self.table in (None, line.record.table)
        return self.table is None and line.record.key.startswith(self.prefix)


@dataclass
class InputFile:
    open_stored: Opener
    name: str
    selection: Selection
    bad: int = 0
    others: int = 0
    is_checked: bool = False
    is_cut_short: bool = False

    @cached_property
    def header(self) -> Header | None:
        with suppress(Exception), self._opened() as file:  # Reading the lines reports any fault.
            return None if self.selection.csv_encoding else export_file.header_of(file)
        return None

    def refuse_other_formats(self) -> None:
        with self.open_stored() as stored:
            start = stored.read(max(map(len, OTHER_FORMATS)))
        for magic, what in OTHER_FORMATS.items():
            if start.startswith(magic):
                fail(printable(f"{self.name} is {what}"))

    def check_all_was_read(self) -> None:
        if self.is_cut_short:
            fail(printable(f"{self.name} could not be read to its end, so keys may be missing"))

    def batches(self) -> Iterator[list[Line]]:
        """Groups of lines that a node accepts. A fault is raised after the lines before it."""
        batch: list[Line] = []
        size = 0
        fault = None
        try:
            for line in self._lines():
                if batch and not _can_join(batch, size, line):
                    yield batch
                    batch, size = [], 0
                batch.append(line)
                size += line.size
        except BadLine as error:
            fault = error
        if batch:
            yield batch
        if fault:
            raise fault

    def refuse(self, bad: BadLine) -> None:
        if not self.selection.skips_bad:
            raise bad
        self.bad += 1
        self.is_cut_short |= isinstance(bad, Unreadable)
        say(f"{self.name}, {bad}", err=True)

    @cached_property
    def _item_checks(self) -> "ItemChecks":
        from kvstore.cli.backup.item_checks import ItemChecks  # It loads much of a node.

        return ItemChecks(self.selection.definitions, is_an_export=bool(self.header))

    def _lines(self) -> Iterator[Line]:
        self.others = 0
        with closing(sqlite3.connect("")) as seen:  # On disk, since the keys may not fit in memory.
            seen.execute("CREATE TABLE keys (key BLOB PRIMARY KEY) WITHOUT ROWID")
            for line in self._read():
                if isinstance(line, BadLine):
                    self.refuse(line)
                elif not self.selection.takes(line):
                    self.others += 1
                elif self.is_checked or self._is_sound(line, seen):
                    yield line

    def _is_sound(self, line: Line, seen: sqlite3.Connection) -> bool:
        number, _, record = line
        try:
            if isinstance(record, TableLine):
                key, shown = self._item_checks.key_of(number, record), f"in the table {record.table!r}"
            else:
                key, shown = record.key.encode(), repr(record.key[:80])
            if not seen.execute("INSERT OR IGNORE INTO keys VALUES (?)", (key,)).rowcount:
                raise BadLine(number, f"the key appears twice: {shown}")
        except BadLine as bad:
            self.refuse(bad)
            return False
        return True

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        """Decompresses by content and not by name, since an old export named `.gz` is plain text."""
        with (
            self.open_stored() as stored,
            xopen(open(stored.fileno(), "rb", closefd=False), "rb", threads=0) as file,
        ):
            yield file

    def _parsed(self, file: IO[bytes], *, is_an_export: bool) -> Iterable[Line | BadLine]:
        encoding, table = self.selection.csv_encoding, self.selection.table
        if encoding:
            return csv_file.read(file, encoding)
        return dynamodb_file.read(file, table) if table and not is_an_export else export_file.read(file)

    def _read(self) -> Iterator[Line | BadLine]:
        number, is_an_export = 0, self.header is not None
        try:
            with self._opened() as file:
                for line in self._parsed(file, is_an_export=is_an_export):
                    number = line.number if isinstance(line, Line) else number
                    yield line
        except BadLine:
            raise
        except MemoryError:
            raise BadLine(number + 1, "there is not enough memory to read the line near here") from None
        except Exception as error:  # Each compression library has errors of its own.
            yield Unreadable(number + 1, f"the file is damaged or cut off near here: {error}")


def rereadable(stack: ExitStack, file: str) -> tuple[Opener, bool]:
    """Returns a way to read the input again, and whether it was a pipe that had to be copied for that."""
    source = sys.stdin.buffer if file == PIPE else stack.enter_context(open(file, "rb", buffering=0))  # noqa: SIM115 (the stack closes it)
    is_pipe = file == PIPE or not source.seekable()
    stored = _copy_of(stack, source) if is_pipe else source

    def from_the_start() -> IO[bytes]:
        stored.seek(0)
        return open(stored.fileno(), "rb", buffering=0, closefd=False)

    return from_the_start, is_pipe


def _copy_of(stack: ExitStack, source: IO[bytes]) -> IO[bytes]:
    try:
        copy = stack.enter_context(TemporaryFile(buffering=0))  # noqa: SIM115 (the stack closes it)
        with open(copy.fileno(), "wb", closefd=False) as buffered:  # A raw write may take only a part.
            shutil.copyfileobj(source, buffered)
    except OSError as error:
        fail(printable(f"cannot copy the input to a temporary file: {error.strerror}; {NO_ROOM}"))
    return copy


def _can_join(batch: list[Line], size: int, line: Line) -> bool:
    """A batch has plain keys, or lines of one table, of which only the first can be its definition."""
    first, record = batch[0].record, line.record
    if isinstance(first, TableLine) and isinstance(record, TableLine):
        fits = first.table == record.table and not record.definition and len(batch) < ITEMS_MAX
    else:
        fits = type(first) is type(record) and len(batch) < OPERATIONS_MAX
    return fits and size + line.size <= BYTES_MAX
