"""`leave`, `remove`, `reweight`, `abort`, `throttle` and `ring plan`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import msgspec
import typer

from cluster.placement.plan import Plan
from kvstore.cli.admin.health import Timeout
from kvstore.cli.admin.polling import show_move, status_from, statuses
from kvstore.cli.connection import Connection, connected
from kvstore.cli.output import (
    AsJson,
    ProgressBar,
    print_json,
    print_table,
    printable,
    report,
    say,
    size_text,
    time_text,
)
from kvstore.cli.parsing import Exit, fail, size, with_flags
from kvstore.client import Client, Unavailable
from kvstore.model.limits import WEIGHT_MAX, WEIGHT_MIN
from kvstore.model.status import Status

Name = Annotated[str, typer.Argument(help="A member or a whole host, as `status` names it.")]
Force = Annotated[
    bool,
    typer.Option(
        "--force", help="Allow fewer copies, hosts or zones, lost writes, or removal without a majority."
    ),
]


@dataclass(frozen=True)
class _ChangeFlags:
    """The flags that `leave`, `remove` and `reweight` share: whether to ask, act and wait."""

    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the plan.")] = False
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Return once the change is agreed.")] = False
    timeout: Timeout = "24h"  # type: ignore[assignment]  # Defaults pass through their parser too.
    as_json: AsJson = False


@connected
@with_flags("flags", _ChangeFlags)
def leave(connection: Connection, flags: _ChangeFlags, name: Name, force: Force = False) -> None:
    """Drain a live node: hand its data to the others, then take it out of the ring."""

    def undone(status: Status) -> bool:
        return any(member.state == "normal" for member in status.called(name))

    _change(connection, "leave", {"name": name, "force": force}, f"drain {name}", undone, flags)


@connected
@with_flags("flags", _ChangeFlags)
def remove(
    connection: Connection,
    flags: _ChangeFlags,
    names: Annotated[list[str], typer.Argument(help="Members or hosts that are gone for good.")],
    force: Force = False,
) -> None:
    """Drop dead nodes, and restore their copies from the others. This cannot be undone."""
    title = f"remove {', '.join(names)}"
    _change(connection, "remove", {"names": names, "force": force}, title, lambda _: False, flags)


@connected
@with_flags("flags", _ChangeFlags)
def reweight(
    connection: Connection,
    flags: _ChangeFlags,
    name: Name,
    weight: Annotated[
        float, typer.Argument(help="Its share, relative to others.", min=WEIGHT_MIN, max=WEIGHT_MAX)
    ],
) -> None:
    """Change a node's share of the keys."""

    def undone(status: Status) -> bool:
        return {member.weight for member in status.called(name)} != {weight}

    title = f"reweight {name} to {weight:g}"
    _change(connection, "reweight", {"name": name, "weight": weight}, title, undone, flags)


@connected
def abort(connection: Connection, as_json: AsJson = False) -> None:
    """Undo the ring changes that run or wait. A removal cannot be undone."""
    with connection.client() as client:
        epoch = client.admin("abort")["epoch"]
    report({"epoch": epoch}, "aborted: the ring stays as it was", as_json)


@connected
def throttle(
    connection: Connection,
    rate: Annotated[int, typer.Argument(help="Bytes a second, such as 8MiB.", parser=size, metavar="RATE")],
    as_json: AsJson = False,
) -> None:
    """Set the rate at which each node receives data in a move, at once and for good."""
    with connection.client() as client:
        epoch = client.admin("throttle", rate=rate)["epoch"]
    report({"epoch": epoch, "rate": rate}, f"each node now receives at most {size_text(rate)}/s", as_json)


@connected
def plan(
    connection: Connection,
    add: Annotated[
        list[str] | None, typer.Option(help="A node to add; may be repeated.", metavar="NAME:ZONE[:WEIGHT]")
    ] = None,
    remove: Annotated[
        list[str] | None, typer.Option(help="A member or host to drain; may be repeated.", metavar="NAME")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what adding or removing nodes would move."""
    if not add and not remove:
        fail("name a change with --add NAME:ZONE or --remove NAME", Exit.USAGE)
    with connection.client() as client:
        planned = _plan_of(client, "plan", add=list(map(_newcomer, add or ())), remove=remove or [])
    if as_json:
        print_json(planned)
    else:
        _print_plan(planned)


def _plan_of(client: Client, command: str, /, **arguments: object) -> Plan:
    return msgspec.convert(client.admin(command, **arguments)["plan"], Plan)


def _newcomer(text: str) -> dict[str, object]:
    parts = re.fullmatch(r"([^:]+):([^:]+)(?::([0-9]*\.?[0-9]+))?", text)
    if not parts:
        fail(f"--add takes NAME:ZONE or NAME:ZONE:WEIGHT, not {text!r}", Exit.USAGE)
    return {"name": parts[1], "zone": parts[2], "weight": float(parts[3] or 1)}


def _change(
    connection: Connection,
    command: str,
    arguments: dict[str, str | float | list[str]],
    title: str,
    undone: Callable[[Status], bool],
    flags: _ChangeFlags,
) -> None:
    with connection.client() as client:
        planned = _plan_of(client, command, **arguments, dry_run=True)
        if flags.dry_run and flags.as_json:
            print_json(planned)
            return
        _print_plan(planned, err=flags.as_json, show_risk=command == "remove")
        if flags.dry_run:
            return
        if planned.needs_force and not arguments.get("force"):
            fail(printable(f"{' and '.join(planned.warnings)}; add a node first, or pass --force"))
        if not flags.yes:
            _confirm(title)
        before = status_from(client)
        agreed = client.admin(command, **arguments)
    if not flags.no_wait:
        subject = str(arguments.get("name", ""))
        _follow(connection, before, agreed["epoch"], title, subject, undone, flags.timeout)
    report(agreed, f"{'agreed' if flags.no_wait else 'done'}: {title}", flags.as_json)


def _confirm(title: str) -> None:
    try:
        agreed = typer.confirm(printable(f"Go ahead and {title}?"), err=True)
    except typer.Abort:
        fail("nothing was changed; pass --yes to go ahead without the question", Exit.USAGE)
    if not agreed:
        fail("nothing was changed")


def _follow(
    connection: Connection,
    before: Status,
    epoch: int,
    title: str,
    subject: str,
    undone: Callable[[Status], bool],
    timeout_s: float,
) -> None:
    leavers = [member.name for member in before.called(subject)]
    with ProgressBar(title) as progress:
        for status in statuses(connection, before, timeout_s):
            if status.epoch < epoch:
                continue
            # Not `last_abort` alone: it may be an earlier change's, and the next move clears it.
            if undone(status):
                fail(printable(f"the change was aborted: {status.last_abort or 'another replaced it'}"))
            # A node is let go only when it has handed everything over, and it hears no more after that.
            asked_node_left = status.node in leavers and not status.called(subject)
            if status.settled or asked_node_left:
                return
            show_move(progress, status)
    raise Unavailable(f"gave up waiting after {time_text(timeout_s)}; the change goes on, as `status` shows")


def _print_plan(planned: Plan, *, err: bool = False, show_risk: bool = False) -> None:
    rows = [(n.name, n.zone, f"{n.before:.1%}", f"{n.after:.1%}") for n in planned.nodes]
    print_table(["NAME", "ZONE", "SHARE NOW", "SHARE AFTER"], sorted(rows), err=err)
    moved, least = size_text(planned.bytes_to_move), size_text(planned.bytes_least)
    eta = time_text(planned.eta_s)
    say(f"to move: {moved} (least possible: {least}), about {eta} at the current rate", err=err)
    for warning in planned.warnings:
        say(f"warning: {warning}{' (needs --force)' if planned.needs_force else ''}", err=err)
    if show_risk:
        say(f"share of keys that may lose acknowledged writes: {100 * planned.share_at_risk:.4g}%", err=err)
