"""`export`."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Annotated, Literal, get_args

import typer
from xopen import xopen

from kvstore.cli.backup import export_file
from kvstore.cli.connection import Connection, connected, granted_prefixes
from kvstore.cli.output import AsJson, ProgressBar, printable, report
from kvstore.cli.parsing import Exit, duration_option, fail
from kvstore.client import Client, Record
from kvstore.model.grants import Role

Compression = Literal["gz", "zst", "xz", "bz2"]

PIPE = "-"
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
    retry_for: RetryFor = "60s",  # type: ignore[assignment]  # Defaults pass through their parser too.
    as_json: AsJson = False,
) -> None:
    """Save every key, with its siblings, types and deadlines. The file appears only when it is whole."""
    suffix = Path(file).suffix.lower()
    for misleading in set(Path(file.lower()).suffixes).intersection(MISLEADING_SUFFIXES):
        fail(f"an export is no {misleading} file; name it .jsonl, or to compress it .jsonl.gz", Exit.USAGE)
    with connection.client() as client:
        status = connection.member_status()
        # A token with prefixes gets only its own keys, and such a backup must not pass for a whole one.
        covered = granted_prefixes(client, Role.READ, prefix)
    members = status["members"]
    expected = sum(m["keys"] for m in members) / sum(m["share"] for m in members) if covered == [""] else 0
    scope: dict[str, object] = {"prefix": covered[0] if len(covered) == 1 else None, "prefixes": covered}
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the partial file is removed.
    try:
        with (
            connection.client(retry_for_s=retry_for) as client,
            _destination(file) as out,
            _compressing(out, COMPRESSIONS.get(suffix)) as lines,
            ProgressBar("exporting") as progress,
        ):
            records = _fetched(client, prefix, progress, expected)
            notes = {"cluster_id": status["cluster_id"], "epoch": status["epoch"], **scope}
            count = export_file.write(lines, records, notes)
    except OSError as error:
        fail(printable(f"cannot write {file}: {error.strerror}"))
    text = f"exported {count:,} key(s)"
    if covered != [""]:
        text += f" that start with {' or '.join(map(repr, covered))}"
    if covered != [prefix]:
        text += "; the token may read no others"
    report({"exported": count, **(scope if covered != [""] else {})}, text, as_json, err=file == PIPE)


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


def _fetched(client: Client, prefix: str, progress: ProgressBar, expected: float) -> Iterator[Record]:
    cursor, count = None, 0
    while True:
        page = client.export_page(prefix, cursor=cursor)
        yield from page.records
        count += len(page.records)
        progress.show(min(1, count / expected) if expected else None, f"{count:,} keys")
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
