"""`increment`, `touch` and `lock`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated

import typer

from kvstore.cli.connection import Connection, connected
from kvstore.cli.keys import IfMatch, Key, given, whole_seconds
from kvstore.cli.lock_front import run_locked
from kvstore.cli.output import AsJson, print_json, report
from kvstore.cli.parsing import Exit, duration, fail
from kvstore.client import Lease
from kvstore.client.locks import TTL_S_MIN

_seconds = partial(typer.Option, parser=whole_seconds, metavar="DURATION")


@connected
def increment(
    connection: Connection,
    key: Key,
    by: Annotated[int, typer.Option(help="What to add; it may be negative.")] = 1,
    least: Annotated[int | None, typer.Option("--min", help="Exit with 6 rather than go below this.")] = None,
    most: Annotated[int | None, typer.Option("--max", help="Exit with 6 rather than go above this.")] = None,
    ttl: Annotated[int | None, _seconds(help="Expire after this long, if this creates the key.")] = None,
    as_json: AsJson = False,
) -> None:
    """Add to a number atomically, and print the sum. An absent key counts as 0."""
    with connection.client() as client:
        number = client.increment(key, by, min=least, max=most, ttl=ttl)
    report({"value": number}, str(number), as_json)


@connected
def touch(
    connection: Connection,
    key: Key,
    ttl: Annotated[
        str, typer.Option(help="Expire after this long, or with `none` never.", metavar="DURATION")
    ],
    if_match: IfMatch = None,
    as_json: AsJson = False,
) -> None:
    """Set a key's deadline. Exits with 3 if it is absent."""
    with connection.client() as client:
        entry = client.touch(key, None if ttl == "none" else whole_seconds(ttl), **given(if_match=if_match))
    if entry is None:
        fail(f"the key {key!r} does not exist", Exit.ABSENT)
    if as_json:
        print_json(entry)


@connected
def lock(
    connection: Connection,
    name: Annotated[str, typer.Argument(help="The lock is the key locks/NAME.")],
    command: Annotated[list[str], typer.Argument(help="After `--`. It gets KVSTORE_LOCK_TOKEN.")],
    ttl: Annotated[int, _seconds(help="How long the lock outlives its holder.")] = "10s",  # type: ignore[assignment]
    wait: Annotated[
        float,
        typer.Option(help="Exit with 6 if it is not free by then.", parser=duration, metavar="DURATION"),
    ] = "30s",  # type: ignore[assignment]
) -> None:
    """Run a command while holding a lock, and exit as it does. A lost lock ends it, with exit status 6."""
    if ttl < TTL_S_MIN:
        fail(f"--ttl must be at least {TTL_S_MIN}s", Exit.USAGE)

    @contextmanager
    def held() -> Iterator[Lease]:
        with connection.client(timeout_s=5, retry_for_s=1) as client, client.lock(name, ttl, wait) as lease:
            yield lease

    raise typer.Exit(run_locked(command, held))
