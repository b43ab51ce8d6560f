"""`import`."""

import sqlite3
from collections import Counter
from contextlib import ExitStack
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import IO, Annotated

import msgspec
import typer

from kvstore.cli.backup import dynamodb_file
from kvstore.cli.backup.export_command import PIPE, RetryFor, check_one_scope, tables_of
from kvstore.cli.backup.export_file import BadLine, Header, Line, TableLine
from kvstore.cli.backup.input_file import NO_ROOM, InputFile, Selection, rereadable
from kvstore.cli.connection import Connection, connected
from kvstore.cli.output import AsJson, ProgressBar, printable, report, say
from kvstore.cli.parsing import Exit, fail
from kvstore.client import Client, Error, Record, Rejected
from kvstore.client.models import ImportCounts, Source

CSV_SUFFIXES = {".csv", ".tsv"}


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
    table: Annotated[
        str | None,
        typer.Option(help="Only this table. It also takes a file or the folder of DynamoDB's export."),
    ] = None,
    form: Annotated[Format | None, typer.Option("--format", help="Default: csv for a file named so.")] = None,
    encoding: Annotated[str, typer.Option(help="That of a CSV file.")] = "utf-8",
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Name bad lines and go on.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only check the file. Needs no cluster.")
    ] = False,
    retry_for: RetryFor = "60s",  # type: ignore[assignment]  # Defaults pass through their parser too.
    as_json: AsJson = False,
) -> None:
    """Load an export or a CSV file, leaving keys that exist as they are. It is safe to run again."""
    check_one_scope(prefix, table)
    try:
        "".encode(encoding)
    except LookupError:
        fail(f"{encoding!r} is not an encoding such as utf-8, cp1252 or utf-16", Exit.USAGE)
    is_csv = form is Format.CSV if form else not CSV_SUFFIXES.isdisjoint(Path(file.lower()).suffixes)
    if is_csv and table is not None:
        fail("a CSV file holds plain keys; --table takes an export, or DynamoDB's JSON lines", Exit.USAGE)
    run = _Import(
        "standard input" if file == PIPE else file,
        Selection(encoding if is_csv else None, prefix, table, skip_bad),
    )
    try:
        with ExitStack() as stack:
            run.open(stack, file)
            if dry_run:
                run.report_check(as_json)
            else:
                run.load(connection, overwrite=overwrite, retry_for_s=retry_for)
                run.report_load(as_json)
    except BrokenPipeError:
        raise
    except OSError as error:
        fail(printable(f"cannot read {run.name}: {error.strerror}"), Exit.USAGE)
    except sqlite3.Error as error:
        fail(f"cannot list the keys of {run.name} in a temporary file: {error}; {NO_ROOM}")
    except BadLine as error:
        fail(printable(f"{run.name}, {error} ({run.counts['imported']:,} {run.noun} were imported)"))
    for source in run.sources:
        source.check_all_was_read()


class _Import:
    """One run of the command, over one file or over those of a folder."""

    def __init__(self, name: str, selection: Selection) -> None:
        self.name = name  # Of the file that is being read.
        self.sources: list[InputFile] = []
        self.counts = Counter(imported=0, skipped=0, expired=0)
        self._selection = selection
        self._is_streamed = False

    @property
    def noun(self) -> str:
        has_tables = any(source.header and source.header.tables for source in self.sources)
        return "item(s)" if self._selection.table else "key(s) and item(s)" if has_tables else "key(s)"

    def open(self, stack: ExitStack, file: str) -> None:
        table = self._selection.table
        if table is not None and Path(file).is_dir():
            paths = dynamodb_file.files_in(Path(file)) or fail(
                printable(f"{file} has no .json.gz or .json file"), Exit.USAGE
            )
            self.sources = [
                InputFile(partial(_open_bytes, path), str(path), self._selection) for path in paths
            ]
            return
        opener, was_pipe = rereadable(stack, file)
        self.sources = [source := InputFile(opener, self.name, self._selection)]
        source.refuse_other_formats()
        if header := source.header:
            # A damaged file must change nothing, so it is checked first. Version 1 from a pipe is the
            # documented exception: it is imported up to its first fault.
            self._is_streamed = was_pipe and header.version == 1
            if header.prefixes and header.prefixes != [""]:
                say(
                    f"{self.name} has only keys that start with {' or '.join(map(repr, header.prefixes))}",
                    err=True,
                )
            if table is not None and table not in header.tables:
                fail(
                    printable(
                        f"{self.name} has no table {table}; it has {', '.join(header.tables) or 'none'}"
                    )
                )

    def report_check(self, as_json: bool) -> None:
        total, (left_out, text) = self._count(), self._left_out()
        is_whole = all(source.header and not source.bad for source in self.sources)
        verdict = "the export is whole, with" if is_whole else "the file has"
        report({"keys": total} | left_out, f"{verdict} {total:,} {self.noun}{text}", as_json)

    def load(self, connection: Connection, *, overwrite: bool, retry_for_s: float) -> None:
        connection.member_status()
        with connection.client(retry_for_s=retry_for_s) as client:
            self._learn_the_tables(client)
            total = 0 if self._selection.skips_bad or self._is_streamed else self._count()
            with ProgressBar("importing") as progress:
                for source in self.sources:
                    self.name = source.name
                    if source.header and self._selection.table is None:
                        _raise_fences(client, source.header)
                    for batch in source.batches():
                        self.counts.update(_store(client, batch, overwrite, source))
                        done = self.counts.total()
                        progress.show(
                            done / total if total else None, f"{done:,} {self.noun.replace('(s)', 's')}"
                        )

    def report_load(self, as_json: bool) -> None:
        (left_out, more), counts = self._left_out(), self.counts
        text = (
            f"imported {counts['imported']:,} {self.noun}; skipped {counts['skipped']:,} that exist and "
            f"{counts['expired']:,} that have expired"
        )
        report(dict(counts) | left_out, text + more, as_json)

    def _learn_the_tables(self, client: Client) -> None:
        table, header = self._selection.table, self.sources[0].header
        if table is not None or (header and header.tables):
            self._selection.definitions.update({it.name: it.definition for it in tables_of(client)})
        if table is not None and not header and table not in self._selection.definitions:
            fail(
                printable(
                    f"there is no table {table} that this token may read; create it first, with CreateTable"
                )
            )

    def _count(self) -> int:
        count = 0
        with ProgressBar("checking") as progress:
            for source in self.sources:
                self.name = source.name
                for batch in source.batches():
                    count += sum(
                        not (isinstance(it.record, TableLine) and it.record.definition) for it in batch
                    )
                    progress.show(None, f"{count:,} {self.noun.replace('(s)', 's')}")
                source.is_checked = True
        return count

    def _left_out(self) -> tuple[dict[str, int], str]:
        bad, others = sum(it.bad for it in self.sources), sum(it.others for it in self.sources)
        counts, text = {}, ""
        if self._selection.prefix:
            counts["other_keys"], text = others, f"; left out {others:,} with another prefix"
        if self._selection.skips_bad:
            counts, text = {"bad": bad} | counts, f"{text}; passed over {bad:,} bad line(s)"
        return counts, text


def _open_bytes(path: Path) -> IO[bytes]:
    return path.open("rb")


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


def _store(client: Client, batch: list[Line], overwrite: bool, source: InputFile) -> dict[str, int]:
    if isinstance(first := batch[0].record, TableLine) and first.definition:
        client.import_items(first.table, [], definition=first.definition, ttl_attribute=first.ttl_attribute)
        batch = batch[1:]
    while batch:
        try:
            return msgspec.structs.asdict(_send(client, [line.record for line in batch], overwrite, source))
        except Error as error:
            if "index" not in error.facts and error.code != "too_large":
                raise
            source.refuse(BadLine(batch.pop(error.facts.get("index", 0)).number, str(error)))
    return {}


def _send(
    client: Client, records: list[Record | TableLine], overwrite: bool, source: InputFile
) -> ImportCounts:
    if lines := [record for record in records if isinstance(record, TableLine)]:
        items = [line.item for line in lines]
        return client.import_items(lines[0].table, items, overwrite=overwrite, exported=bool(source.header))
    return client.import_page(
        [record for record in records if isinstance(record, Record)], overwrite=overwrite
    )
