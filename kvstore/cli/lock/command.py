"""The flags of `kvstore lock`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from kvstore.cli.connection import Connection, connected
from kvstore.cli.lock.foreground import run_locked
from kvstore.cli.parsing import Exit, duration_option, fail, seconds_option
from kvstore.client import Lease
from kvstore.client.locks import TTL_S_MIN


@connected
def lock(
    connection: Connection,
    name: Annotated[str, typer.Argument(help="The lock is the key locks/NAME.")],
    command: Annotated[list[str], typer.Argument(help="After `--`. It gets KVSTORE_LOCK_TOKEN.")],
    ttl: Annotated[int, seconds_option(help="How long the lock outlives its holder.")] = "10s",  # type: ignore[assignment]
    wait: Annotated[float, duration_option(help="Exit with 6 if it is not free by then.")] = "30s",  # type: ignore[assignment]
) -> None:
    """Run a command while holding a lock, and exit as it does. A lost lock ends it, with exit status 6."""
    if ttl < TTL_S_MIN:
        fail(f"--ttl must be at least {TTL_S_MIN}s", Exit.USAGE)

    @contextmanager
    def held() -> Iterator[Lease]:
        with connection.client(timeout_s=5, retry_for_s=1) as client, client.lock(name, ttl, wait) as lease:
            yield lease

    raise typer.Exit(run_locked(command, held))
