"""`snapshot create`, `list`, `delete` and `schedule`."""

from typing import Annotated

import typer

from kvstore.cli.connection import Connection, connected
from kvstore.cli.output import AsJson, print_json, print_table, report, say, size_text, time_text
from kvstore.cli.parsing import Exit, fail, seconds_option
from kvstore.client.models import Schedule
from kvstore.model.limits import SNAPSHOTS_MAX

TAKING_S_MAX = 1800.0  # Members that are far apart must first be made equal.

Name = Annotated[str, typer.Argument(help="The snapshot.")]


@connected
def create(
    connection: Connection,
    name: Annotated[str | None, typer.Argument(help="Default: the time.")] = None,
    as_json: AsJson = False,
) -> None:
    """Take a snapshot of the whole cluster, while it serves."""
    with connection.client(timeout_s=TAKING_S_MAX) as client:
        taken = client.create_snapshot(name)
    report(taken, f"took the snapshot {taken.name}", as_json)


@connected
def list_(connection: Connection, as_json: AsJson = False) -> None:
    """List the snapshots, with the space that each alone holds."""
    with connection.client() as client:
        found = client.snapshots()
    if as_json:
        print_json(found)
        return
    rows = [
        (it.name, f"{it.taken_at:%Y-%m-%d %H:%M:%S} UTC", size_text(it.bytes), "yes" if it.readable else "NO")
        for it in found.snapshots
    ]
    print_table(("NAME", "TAKEN", "SIZE", "READABLE"), rows) if rows else say("there are no snapshots")
    if found.schedule:
        say(_text_of(found.schedule))


@connected
def delete(connection: Connection, name: Name, as_json: AsJson = False) -> None:
    """Delete a snapshot. Members that are down free their part when they return."""
    with connection.client() as client:
        client.delete_snapshot(name)
    report({"name": name}, f"deleted the snapshot {name}", as_json)


@connected
def schedule(
    connection: Connection,
    every: Annotated[int | None, seconds_option(help="Take one this often.")] = None,
    keep: Annotated[
        int | None, typer.Option(help="Keep this many of them.", min=1, max=SNAPSHOTS_MAX - 1)
    ] = None,
    off: Annotated[bool, typer.Option("--off", help="Take no more, and keep those that exist.")] = False,
    as_json: AsJson = False,
) -> None:
    """Have the cluster take snapshots by itself. With no flag, show its schedule."""
    if (every is None) != (keep is None) or (off and every):
        fail("pass --every and --keep, or --off", Exit.USAGE)
    with connection.client() as client:
        if off or every:
            client.admin("schedule-snapshots", every_s=every, keep=keep, off=off)
            now = Schedule(every, keep) if every and keep else None
        else:
            now = client.snapshots().schedule
    report({"schedule": now}, _text_of(now) if now else "no snapshots are scheduled", as_json)


def _text_of(schedule: Schedule) -> str:
    return f"a snapshot is taken every {time_text(schedule.every_s)}, and the last {schedule.keep} are kept"
