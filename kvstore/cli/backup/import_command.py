"""`import`."""

import shutil
import sqlite3
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Annotated

import msgspec
import typer
from xopen import xopen

from kvstore.cli.backup import csv_file, export_file
from kvstore.cli.backup.export_command import PIPE, RetryFor
from kvstore.cli.backup.export_file import BadLine, Header, Line, Unreadable
from kvstore.cli.connection import Connection, connected
from kvstore.cli.output import AsJson, ProgressBar, printable, report, say
from kvstore.cli.parsing import Exit, fail
from kvstore.client import Client, Error, Rejected
from kvstore.client.batches import BYTES_MAX, OPERATIONS_MAX
from kvstore.client.models import Source

TABLE_SUFFIXES = {".csv", ".tsv"}
# Files that are mistaken for a table or an export, by their first bytes.
OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive; save the sheet as CSV UTF-8, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV UTF-8",
    b"PAR1": "a Parquet file; convert it to CSV",
    b"SQLite format 3\0": "an SQLite database; save the table as CSV",
}
NO_ROOM = "set TMPDIR to a writable folder with room"


class Format(StrEnum):
    """The kinds of file that `import` reads."""

    EXPORT = "export"
    CSV = "csv"


@connected
def import_(
    connection: Connection,
    file: Annotated[str, typer.Argument(help="An export, compressed or not, or - for standard input.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace keys that exist.")] = False,
    prefix: Annotated[str, typer.Option(help="Only keys that start with this.")] = "",
    form: Annotated[Format | None, typer.Option("--format", help="Default: csv for a file named so.")] = None,
    encoding: Annotated[str, typer.Option(help="That of a CSV file.")] = "utf-8",
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Name bad lines and go on.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only check the file. Needs no cluster.")
    ] = False,
    retry_for: RetryFor = "60s",  # type: ignore[assignment]  # Defaults pass through their parser too.
    as_json: AsJson = False,
) -> None:
    """Load an export or a table, leaving keys that exist as they are. It is safe to run again."""
    try:
        "".encode(encoding)
    except LookupError:
        fail(f"{encoding!r} is not an encoding such as utf-8, cp1252 or utf-16", Exit.USAGE)
    name = "standard input" if file == PIPE else file
    is_csv = form is Format.CSV if form else not TABLE_SUFFIXES.isdisjoint(Path(file.lower()).suffixes)
    counts = Counter(imported=0, skipped=0, expired=0)
    try:
        with ExitStack() as stack:
            stored, was_pipe = _rereadable(stack, file)
            _refuse_other_formats(stored, name)
            source = _InputFile(stored, name, encoding if is_csv else None, prefix, skip_bad)
            if source.header and (covered := source.header.prefixes) and covered != [""]:
                say(f"{name} has only keys that start with {' or '.join(map(repr, covered))}", err=True)
            if dry_run:
                _report_check(source, source.count(), as_json)
                source.check_all_was_read()
                return
            connection.member_status()
            # A damaged file must change nothing, so it is checked first. Version 1 from a pipe is the
            # documented exception: it is imported up to its first fault.
            is_streamed = was_pipe and source.header and source.header.version == 1
            total = 0 if skip_bad or is_streamed else source.count()
            with connection.client(retry_for_s=retry_for) as client, ProgressBar("importing") as progress:
                if source.header:
                    _raise_fences(client, source.header)
                for batch in _batches(source.lines()):
                    counts.update(_store(client, batch, overwrite, source))
                    progress.show(counts.total() / total if total else None, f"{counts.total():,} keys")
    except OSError as error:
        fail(printable(f"cannot read {name}: {error.strerror}"), Exit.USAGE)
    except sqlite3.Error as error:
        fail(f"cannot list the keys of {name} in a temporary file: {error}; {NO_ROOM}")
    except BadLine as error:
        fail(printable(f"{name}, {error} ({counts['imported']:,} key(s) were imported)"))
    text = "imported {imported:,} key(s); skipped {skipped:,} that exist and {expired:,} that have expired"
    report(dict(counts) | source.left_out, text.format_map(counts) + source.left_out_text, as_json)
    source.check_all_was_read()


@dataclass
class _InputFile:
    """The file to import. It is read once to check it and once to load it, and counts what is left out."""

    stored: IO[bytes]
    name: str
    csv_encoding: str | None
    prefix: str
    skips_bad: bool
    bad: int = 0
    others: int = 0
    is_checked: bool = False
    is_cut_short: bool = False

    @property
    def left_out(self) -> dict[str, int]:
        return ({"bad": self.bad} if self.skips_bad else {}) | (
            {"other_keys": self.others} if self.prefix else {}
        )

    @property
    def left_out_text(self) -> str:
        others = f"; left out {self.others:,} with another prefix" if self.prefix else ""
        return others + (f"; passed over {self.bad:,} bad line(s)" if self.skips_bad else "")

    @cached_property
    def header(self) -> Header | None:
        with suppress(Exception), self._opened() as file:  # Reading the lines reports any fault.
            return None if self.csv_encoding else export_file.header_of(file)
        return None

    def check_all_was_read(self) -> None:
        if self.is_cut_short:
            fail(printable(f"{self.name} could not be read to its end, so keys may be missing"))

    def count(self) -> int:
        count = 0
        with ProgressBar("checking") as progress:
            for batch in _batches(self.lines()):
                count += len(batch)
                progress.show(None, f"{count:,} keys")
        self.is_checked = True
        return count

    def lines(self) -> Iterator[Line]:
        self.others = 0
        with closing(sqlite3.connect("")) as seen:  # On disk, since the keys may not fit in memory.
            seen.execute("CREATE TABLE keys (key TEXT PRIMARY KEY) WITHOUT ROWID")
            for line in self._read():
                if isinstance(line, BadLine):
                    self.refuse(line)
                elif not line.record.key.startswith(self.prefix):
                    self.others += 1
                elif (
                    self.is_checked
                    or seen.execute("INSERT OR IGNORE INTO keys VALUES (?)", (line.record.key,)).rowcount
                ):
                    yield line
                else:
                    self.refuse(BadLine(line.number, f"the key appears twice: {line.record.key[:80]!r}"))

    def refuse(self, bad: BadLine) -> None:
        if not self.skips_bad:
            raise bad
        self.bad += 1
        self.is_cut_short |= isinstance(bad, Unreadable)
        say(f"{self.name}, {bad}", err=True)

    def _opened(self) -> IO[bytes]:
        """Decompresses by content and not by name, since an old export named `.gz` is plain text."""
        self.stored.seek(0)
        return xopen(open(self.stored.fileno(), "rb", closefd=False), "rb", threads=0)

    def _read(self) -> Iterator[Line | BadLine]:
        number = 0
        try:
            with self._opened() as file:
                for line in (
                    csv_file.read(file, self.csv_encoding) if self.csv_encoding else export_file.read(file)
                ):
                    number = line.number if isinstance(line, Line) else number
                    yield line
        except BadLine:
            raise
        except MemoryError:
            raise BadLine(number + 1, "there is not enough memory to read the line near here") from None
        except Exception as error:  # Each compression library has errors of its own.
            yield Unreadable(number + 1, f"the file is damaged or cut off near here: {error}")


def _rereadable(stack: ExitStack, file: str) -> tuple[IO[bytes], bool]:
    """Returns the input as a seekable file, and whether it was a pipe that had to be copied for that."""
    source = sys.stdin.buffer if file == PIPE else stack.enter_context(open(file, "rb", buffering=0))  # noqa: SIM115 (the stack closes it)
    if file != PIPE and source.seekable():
        return source, False
    try:
        copy = stack.enter_context(TemporaryFile(buffering=0))  # noqa: SIM115
        with open(copy.fileno(), "wb", closefd=False) as buffered:  # A raw write may take only a part.
            shutil.copyfileobj(source, buffered)
    except OSError as error:
        fail(printable(f"cannot copy the input to a temporary file: {error.strerror}; {NO_ROOM}"))
    return copy, True


def _refuse_other_formats(stored: IO[bytes], name: str) -> None:
    stored.seek(0)
    start = stored.read(max(map(len, OTHER_FORMATS)))
    for magic, what in OTHER_FORMATS.items():
        if start.startswith(magic):
            fail(printable(f"{name} is {what}"))


def _raise_fences(client: Client, header: Header) -> None:
    try:
        client.import_page([], source=Source(header.cluster_id or "", header.epoch))
    except Rejected as error:
        # A node of release 0.2.0 refuses the field `source`. It can be told by its exports, which lack it.
        if error.code != "bad_request" or client.export_page(limit=1).source:
            raise
        say(
            "this node's release cannot raise the fences of locks; import again once it is upgraded", err=True
        )


def _report_check(source: _InputFile, total: int, as_json: bool) -> None:
    verdict = "the file has" if source.bad or source.csv_encoding else "the export is whole, with"
    report({"keys": total} | source.left_out, f"{verdict} {total:,} key(s){source.left_out_text}", as_json)


def _batches(lines: Iterable[Line]) -> Iterator[list[Line]]:
    """Groups lines into batches that a node accepts. A fault is raised after the lines before it."""
    batch: list[Line] = []
    size = 0
    fault = None
    try:
        for line in lines:
            if batch and (len(batch) == OPERATIONS_MAX or size + line.size > BYTES_MAX):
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


def _store(client: Client, batch: list[Line], overwrite: bool, source: _InputFile) -> dict[str, int]:
    while batch:
        try:
            return msgspec.structs.asdict(
                client.import_page([line.record for line in batch], overwrite=overwrite)
            )
        except Error as error:
            if "index" not in error.facts and error.code != "too_large":
                raise
            source.refuse(BadLine(batch.pop(error.facts.get("index", 0)).number, str(error)))
    return {}
