"""`increment`, `touch` and `lock`."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from functools import partial
from typing import Annotated

import typer

from kvstore.cli.connection import Connection, connected
from kvstore.cli.keys import IfMatch, Key, given, whole_seconds
from kvstore.cli.output import AsJson, print_json, report
from kvstore.cli.parsing import Exit, duration, fail
from kvstore.client import Lease
from kvstore.client.locks import TTL_S_MIN

CHECK_S = 0.02
TERMINATE_S = 0.1  # Well within the time from a lost lease to the next grant.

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
    with connection.client(timeout_s=5, retry_for_s=1) as client, client.lock(name, ttl, wait) as lease:
        status = _run_under(lease, command)
    raise typer.Exit(status if status >= 0 else 128 - status)


def _run_under(lease: Lease, command: list[str]) -> int:
    """In a process group of its own, so that its children end too, unless it needs the terminal."""
    environment, grouped = os.environ | {"KVSTORE_LOCK_TOKEN": str(lease.token)}, not os.isatty(0)
    try:
        process = subprocess.Popen(command, env=environment, process_group=0 if grouped else None)
    except OSError as error:
        fail(f"cannot run {command[0]!r}: {error.strerror}", Exit.USAGE)

    def send(number: int, _frame: object = None) -> None:
        with suppress(ProcessLookupError):
            (os.killpg if grouped else os.kill)(process.pid, number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, send)
    while process.poll() is None and not lease.lost:
        time.sleep(CHECK_S)
    if process.returncode is None:
        send(signal.SIGTERM)
        time.sleep(TERMINATE_S)
        send(signal.SIGKILL)
        process.wait()
        fail("the lock was lost, so the command was ended", Exit.CONDITION)
    return process.returncode
