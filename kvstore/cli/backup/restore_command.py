"""`snapshot restore`."""

import shlex
import sys
from datetime import UTC, datetime
from functools import partial
from hashlib import blake2b
from typing import Annotated, Protocol

import typer
from msgspec.structs import asdict

from kvstore.cli.backup.export_command import RetryFor
from kvstore.cli.backup.snapshots import TAKING_S_MAX, Name
from kvstore.cli.connection import Connection, connected
from kvstore.cli.output import AsJson, ProgressBar, printable, report, say
from kvstore.cli.parsing import Exit, fail
from kvstore.client import Error
from kvstore.client.models import Changes, RestorePage

UNDO = "before-restore-"


class _Step(Protocol):
    def __call__(self, *, dry_run: bool, cursor: str | None) -> RestorePage: ...


@connected
def restore(
    connection: Connection,
    name: Name,
    prefix: Annotated[str | None, typer.Option(help="The keys that start with this.")] = None,
    table: Annotated[str | None, typer.Option(help="This table, with its definition.")] = None,
    new_name: Annotated[
        str | None, typer.Option("--as", help="Make the table a new one of this name.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every key and every table.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count what would change.")] = False,
    no_undo: Annotated[
        bool, typer.Option("--no-undo", help="Take no snapshot first, as when the disks are full.")
    ] = False,
    retry_for: RetryFor = "60s",  # type: ignore[assignment]  # Defaults pass through their parser too.
    as_json: AsJson = False,
) -> None:
    """Make keys or tables what they were, and delete newer ones. After a failure, run it again."""
    if (prefix is not None) + (table is not None) + everything != 1 or prefix == "":
        fail("pass one of --prefix P, --table T and --all", Exit.USAGE)
    if new_name is not None and table is None:
        fail("--as goes only with --table", Exit.USAGE)
    connection.member_status()
    with connection.client(retry_for_s=retry_for) as client:
        step = partial(
            client.restore_page, name, prefix=prefix, table=table, new_name=new_name, all=everything
        )
        planned = _run(step, "comparing", None)
        if prefix and not _met(planned):
            fail(printable(f"no key starts with {prefix!r}, now or in the snapshot; nothing was changed"))
        if dry_run or not (planned.created or planned.changed or planned.deleted or planned.tables):
            report(asdict(planned) | {"undo": None}, _text_of(planned, "would "), as_json)
            return
        say(_text_of(planned, "will " if yes else "would "), err=True)
        if not yes:
            say("Restore? [y/N]", err=True)
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                fail("nothing was changed; answer y, or pass --yes")
        scope = "--all" if everything else f"--prefix={prefix}" if prefix else f"--table={new_name or table}"
        undo = None if no_undo else _take_a_way_back(connection, name, scope)
        done = _run(step, "restoring", _met(planned))
    report(asdict(done) | {"undo": undo}, _text_of(done, ""), as_json)


def _take_a_way_back(connection: Connection, source: str, scope: str) -> str:
    """Its name ends alike for each run of one restore, since an earlier run may have been cut off."""
    ending = blake2b(f"{source} {scope}".encode(), digest_size=3).hexdigest()
    with connection.client(timeout_s=TAKING_S_MAX) as client:
        names = [it.name for it in client.snapshots().snapshots]
        now = datetime.now(UTC)
        try:
            undo = client.create_snapshot(f"{UNDO}{now:%Y%m%d-%H%M%S.%f}"[:-3] + f"-{ending}").name
        except Error:
            say("the snapshot to undo it by has failed, so nothing was changed; see --no-undo", err=True)
            raise
    say(f"to undo this, run: {shlex.join(['kvstore', 'snapshot', 'restore', undo, scope])}", err=True)
    say(f"once you are content, run: kvstore snapshot delete {undo}", err=True)
    if earlier := [it for it in names if it.startswith(UNDO) and it.endswith(ending)]:
        say(f"this restore has been begun before; the state before that is in {', '.join(earlier)}", err=True)
    return undo


def _run(step: _Step, title: str, expected: int | None) -> Changes:
    """Without `expected`, it only counts."""
    total, cursor = Changes(), None
    with ProgressBar(title) as progress:
        while True:
            page = step(dry_run=expected is None, cursor=cursor)
            total += page.changes
            progress.show(min(1, _met(total) / expected) if expected else None, f"{_met(total):,} keys")
            if not (cursor := page.cursor):
                return total


def _met(changes: Changes) -> int:
    return changes.created + changes.changed + changes.deleted + changes.unchanged + changes.expired


def _text_of(changes: Changes, would: str) -> str:
    tables = "".join(
        f"; the table {name} {f'{would}be' if would else 'was'} {fate}"
        for name, fate in changes.tables.items()
    )
    expired = f", and {changes.expired:,} have expired since" * bool(changes.expired)
    bring, change, delete = ("bring", "change", "delete") if would else ("brought", "changed", "deleted")
    return (
        f"{would}{bring} back {changes.created:,}, {change} {changes.changed:,} and {delete} "
        f"{changes.deleted:,} key(s) or item(s); {changes.unchanged:,} stay as they are{expired}{tables}"
    )
