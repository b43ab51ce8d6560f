"""`export`."""

import os
import signal
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Annotated, Literal, get_args

import typer
from msgspec import Raw, json
from xopen import xopen

from kvstore.cli.backup import export_file
from kvstore.cli.backup.export_file import TableLine
from kvstore.cli.connection import AsOf, Connection, connected, granted_prefixes, reading_at_one_instant
from kvstore.cli.output import AsJson, ProgressBar, printable, report, say
from kvstore.cli.parsing import Exit, duration_option, fail
from kvstore.cli.tables import items_of
from kvstore.client import Client, Record, Rejected
from kvstore.client.models import TableSummary
from kvstore.model.grants import Role

Compression = Literal["gz", "zst", "xz", "bz2"]

PIPE = "-"
PROGRESS_RECORDS = 100
SNAPSHOT_LEVEL = 3
COMPRESSIONS: dict[str, Compression] = {f".{name}": name for name in get_args(Compression)}
MISLEADING_SUFFIXES = (".csv", ".tsv", ".xlsx", ".zip", ".7z", ".tgz", ".lz4", ".br", ".zstd", ".gzip")

RetryFor = Annotated[float, duration_option(help="How long to wait out an outage on the way.")]


@connected
def export(
    connection: Connection,
    file: Annotated[
        str, typer.Argument(help="The file, or - for standard output. .gz, .zst, .xz and .bz2 compress.")
    ],
    prefix: Annotated[str, typer.Option(help="Only keys that start with this.")] = "",
    table: Annotated[str | None, typer.Option(help="Only this table.")] = None,
    snapshot: AsOf = None,
    live: Annotated[
        bool, typer.Option("--live", help="Read each key at another moment. This needs no room on the disks.")
    ] = False,
    retry_for: RetryFor = "60s",  # type: ignore[assignment]  # Defaults pass through their parser too.
    as_json: AsJson = False,
) -> None:
    """Save every key and every table, as of one instant. The file appears only when it is whole."""
    check_one_scope(prefix, table)
    suffix = Path(file).suffix.lower()
    for misleading in set(Path(file.lower()).suffixes).intersection(MISLEADING_SUFFIXES):
        fail(f"an export is no {misleading} file; name it .jsonl, or to compress it .jsonl.gz", Exit.USAGE)
    if live and snapshot is not None:
        fail("pass --snapshot or --live, not both", Exit.USAGE)
    status = connection.member_status()
    has_snapshots = status.get("level", 1) >= SNAPSHOT_LEVEL
    if not (has_snapshots or live or snapshot is not None):
        say("until the cluster's upgrade has ended, an export reads each key at another moment", err=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the partial file is removed.
    counts = Counter(keys=0, items=0)
    with (
        _destination(file) as out,  # First, so that a wrong path costs the cluster no snapshot.
        connection.client(retry_for_s=retry_for) as client,
        reading_at_one_instant(client, snapshot, has_snapshots and not live) as snapshot,
    ):
        tables = [] if prefix else [it for it in tables_of(client, snapshot) if table in (None, it.name)]
        if table is not None and not tables:
            fail(printable(f"there is no table {table} that this token may read"))
        has_keys = table is None and (not tables or any(it["role"] != "metrics" for it in client.grants()))
        # A token with prefixes gets only its own keys, and such a backup must not pass for a whole one.
        covered = granted_prefixes(client, Role.READ, prefix) if has_keys else []
        scope: dict[str, object] = {"prefix": covered[0] if len(covered) == 1 else None, "prefixes": covered}
        notes = {"cluster_id": status["cluster_id"], "epoch": status["epoch"], **scope}
        notes |= {"tables": [it.name for it in tables]} if tables else {}
        keys = _keys(client, prefix, snapshot, False if live and has_snapshots else None) if covered else ()
        records = chain[Record | TableLine](keys, *(_table(client, it, snapshot) for it in tables))
        expected = _expected(client, status["members"], covered, tables)
        with _compressing(out, COMPRESSIONS.get(suffix)) as lines, ProgressBar("exporting") as progress:
            export_file.write(lines, _counted(records, counts, progress, expected), notes)
    parts = [f"{counts['keys']:,} key(s)"] if covered else []
    facts = {"exported": counts["keys"], **(scope if covered != [""] else {})}
    if covered not in ([], [""]):
        parts[0] += f" that start with {' or '.join(map(repr, covered))}"
    if tables:
        parts.append(f"{counts['items']:,} item(s) of {len(tables):,} table(s)")
        facts |= {"items": counts["items"], "tables": [it.name for it in tables]}
    limited = "; the token may read no others" if covered != [prefix] and table is None else ""
    report(facts, f"exported {' and '.join(parts)}{limited}", as_json, err=file == PIPE)


def check_one_scope(prefix: str, table: str | None) -> None:
    if prefix and table is not None:
        fail("--prefix selects plain keys and --table a table; give one of them", Exit.USAGE)


def tables_of(client: Client, snapshot: str | None = None) -> list[TableSummary]:
    """A cluster has none until all its members know what a table is."""
    try:
        return client.tables(snapshot=snapshot)
    except Rejected as error:
        if error.code not in ("no_route", "not_implemented"):
            raise
        return []


@contextmanager
def _compressing(out: IO[bytes], compression: Compression | None) -> Iterator[IO[bytes]]:
    if compression:
        with (
            open(out.fileno(), "wb", closefd=False) as inner,
            xopen(inner, "wb", format=compression, threads=0) as lines,
        ):
            yield lines
    else:
        yield out
        out.flush()


def _expected(
    client: Client, members: list[dict[str, float]], covered: list[str], tables: list[TableSummary]
) -> float:
    """About how many lines there will be, by the present sizes. It is 0 if only some keys are exported."""
    if covered not in ([], [""]):
        return 0
    names = {table.name for table in tables}
    items = sum(it.items or 0 for it in tables_of(client) if it.name in names) if names else 0
    return items + (sum(m["keys"] for m in members) / sum(m["share"] for m in members) if covered else 0)


def _keys(client: Client, prefix: str, snapshot: str | None, consistent: bool | None) -> Iterator[Record]:
    cursor = None
    while True:
        page = client.export_page(prefix, cursor=cursor, snapshot=snapshot, consistent=consistent)
        yield from page.records
        if not (cursor := page.cursor):
            return


def _table(client: Client, table: TableSummary, snapshot: str | None) -> Iterator[TableLine]:
    yield TableLine(table.name, Raw(json.encode(table.definition)), table.ttl_attribute)
    for item in items_of(client, table.name, snapshot):
        yield TableLine(table.name, item=item)


def _counted(
    records: Iterable[Record | TableLine], counts: Counter[str], progress: ProgressBar, expected: float
) -> Iterator[Record | TableLine]:
    for number, record in enumerate(records, 1):
        yield record
        if isinstance(record, Record) or record.item:
            counts["keys" if isinstance(record, Record) else "items"] += 1
        if number % PROGRESS_RECORDS == 1:
            note = f"{counts['keys']:,} keys" + (f", {counts['items']:,} items" if counts["items"] else "")
            progress.show(min(1, number / expected) if expected else None, note)


@contextmanager
def _destination(file: str) -> Iterator[IO[bytes]]:
    path = Path(file)
    try:
        if file == PIPE:
            yield sys.stdout.buffer
        elif path.exists() and not path.is_file():  # A named pipe or a device must not be replaced.
            with path.open("wb") as out:
                yield out
        else:
            with _replacing(Path(os.path.realpath(path))) as out:
                yield out
    except OSError as error:
        fail(printable(f"cannot write {file}: {error.strerror}"))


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
