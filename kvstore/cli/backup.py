"""`export` and `import`."""

import os
import signal
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Annotated

import msgspec
import typer

from kvstore.cli import export_file
from kvstore.cli.connection import Connection, connected
from kvstore.cli.export_file import BadLine, Line
from kvstore.cli.output import AsJson, Meter, printable, report
from kvstore.cli.parsing import Exit, duration, fail
from kvstore.client import Client, Error, Record
from kvstore.client.batches import BYTES_MAX, OPERATIONS_MAX

PIPE = "-"

RetryFor = Annotated[
    float,
    typer.Option(help="How long to wait out an outage on the way.", parser=duration, metavar="DURATION"),
]


@connected
def export(
    connection: Connection,
    file: Annotated[str, typer.Argument(help="The file to write, or - for standard output.")],
    prefix: Annotated[str, typer.Option(help="Only keys that start with this.")] = "",
    retry_for: RetryFor = "60s",  # type: ignore[assignment]  # Defaults pass through their parser too.
    as_json: AsJson = False,
) -> None:
    """Save every key, with its siblings, types and deadlines. The file appears only when it is whole."""
    with connection.client() as client:
        client.check_ready()
        status = client.status()
    members = status["members"]
    expected = 0 if prefix else sum(m["keys"] for m in members) / sum(m["share"] for m in members)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the partial file is removed.
    try:
        with (
            connection.client(retry_for_s=retry_for) as client,
            _destination(file) as out,
            Meter("exporting") as meter,
        ):
            records = _fetched(client, prefix, meter, expected)
            count = export_file.write(out, records, cluster_id=status["cluster_id"], prefix=prefix)
            out.flush()
    except OSError as error:
        fail(printable(f"cannot write {file}: {error.strerror}"))
    report({"exported": count}, f"exported {count:,} key(s)", as_json, err=file == PIPE)


def _fetched(client: Client, prefix: str, meter: Meter, expected: float) -> Iterator[Record]:
    cursor, count = None, 0
    while True:
        page = client.export_page(prefix, cursor=cursor)
        yield from page.records
        count += len(page.records)
        meter.show(min(1, count / expected) if expected else None, f"{count:,} keys")
        if not (cursor := page.cursor):
            return


@contextmanager
def _destination(file: str) -> Iterator[IO[bytes]]:
    path = Path(file)
    if file == PIPE:
        yield sys.stdout.buffer
    elif path.exists() and not path.is_file():  # A named pipe or a device must not be replaced.
        with path.open("wb") as out:
            yield out
    else:
        with _replacing(Path(os.path.realpath(path))) as out:
            yield out


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """The file takes its name only once it is whole and on disk. Only its owner may read it."""
    with TemporaryDirectory(dir=path.parent, prefix=".kvstore-export-") as directory:
        partial = Path(directory, "partial")
        partial.touch(0o600)
        with partial.open("wb") as out:
            yield out
            out.flush()
            os.fsync(out.fileno())
        partial.replace(path)
    parent = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(parent)
    finally:
        os.close(parent)


@connected
def import_(
    connection: Connection,
    file: Annotated[str, typer.Argument(help="An export, or - for standard input.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace keys that exist.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only check that the export is whole. Needs no cluster.")
    ] = False,
    retry_for: RetryFor = "60s",  # type: ignore[assignment]
    as_json: AsJson = False,
) -> None:
    """Load an export, leaving keys that exist as they are. It is safe to run again."""
    name = "standard input" if file == PIPE else file
    counts = Counter(imported=0, skipped=0, expired=0)
    try:
        with nullcontext(sys.stdin.buffer) if file == PIPE else open(file, "rb") as source:
            if dry_run:
                total = _count(source)
                report({"keys": total}, f"the export is whole, with {total:,} key(s)", as_json)
                return
            with connection.client() as client:
                client.check_ready()
            total = 0
            if file != PIPE and source.seekable():  # So that a damaged file changes nothing.
                total = _count(source)
                source.seek(0)
            with connection.client(retry_for_s=retry_for) as client, Meter("importing") as meter:
                for batch in _batches(export_file.read(source)):
                    counts.update(_store(client, batch, overwrite))
                    meter.show(counts.total() / total if total else None, f"{counts.total():,} keys")
    except OSError as error:
        fail(printable(f"cannot read {name}: {error.strerror}"), Exit.USAGE)
    except BadLine as error:
        fail(printable(f"{name}, {error} ({counts['imported']:,} key(s) were imported)"))
    text = "imported {imported:,} key(s); skipped {skipped:,} that exist and {expired:,} that have expired"
    report(dict(counts), text.format_map(counts), as_json)


def _count(source: IO[bytes]) -> int:
    count = 0
    with Meter("checking") as meter:
        for batch in _batches(export_file.read(source)):
            count += len(batch)
            meter.show(None, f"{count:,} keys")
    return count


def _batches(lines: Iterable[Line]) -> Iterator[list[Line]]:
    """The lines before a fault still come, so that a pipe saves what it can of a damaged export."""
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


def _store(client: Client, batch: list[Line], overwrite: bool) -> dict[str, int]:
    try:
        counts = client.import_page([line.record for line in batch], overwrite=overwrite)
    except Error as error:
        if "index" in error.facts or error.code == "too_large":
            raise BadLine(batch[error.facts.get("index", 0)].number, str(error)) from error
        raise
    return msgspec.structs.asdict(counts)
