"""`status`, `locate`, `wait` and `repair`."""

from typing import Annotated

import typer

from kvstore.cli.admin.polling import ANSWER_TIMEOUT_S, move_text, polls, status_from, statuses
from kvstore.cli.connection import Connection, connected
from kvstore.cli.output import AsJson, ProgressBar, print_json, print_table, report, say, size_text, time_text
from kvstore.cli.parsing import duration_option
from kvstore.client import Unavailable
from kvstore.model.status import MemberStatus, Status

Timeout = Annotated[float, duration_option(help="Give up waiting after this long.")]


@connected
def status(connection: Connection, as_json: AsJson = False) -> None:
    """Show the members, their health and any running move."""
    with connection.client() as client:
        now = status_from(client)
    if as_json:
        print_json(now)
    elif not now.member(now.node):  # What it remembers of the members would mislead.
        say(f"{now.node} is not ready: {now.problem}")
    else:
        _print_status(now)


def _print_status(now: Status) -> None:
    state = "settled" if now.settled else "not settled"
    copies = min(now.replicas, len(now.members))
    say(
        f"cluster {now.cluster_id}, epoch {now.epoch}, level {now.level}, copies {copies}, {state} "
        f"(asked {now.node})"
    )
    has_hosts = any(member.host for member in now.members)
    columns = [
        "NAME",
        "ZONE",
        "ADDRESS",
        "STATE",
        "HEALTH",
        "WEIGHT",
        "SHARE",
        "KEYS",
        "SIZE",
        "HINTS",
        "VERSION",
    ]
    print_table(
        ["HOST"] * has_hosts + columns,
        [
            [
                *[member.host or "-"] * has_hosts,
                *(member.name, member.zone, member.address, member.state, member.health),
                f"{member.weight:g}",
                f"{member.share:.1%}",
                *((member.keys, size_text(member.bytes), member.hints) if member.current else "???"),
                member.version or "?",
            ]
            for member in now.members
        ],
    )
    notes = [
        ("not ready", now.problem),
        ("moving", now.move and move_text(now.move)),
        ("last error", now.move and now.move.last_error),
        ("the last change was aborted", now.last_abort),
        *(("warning", warning) for warning in now.warnings),
        *(
            (member.name, f"building its key index, {member.share_indexed:.0%} done")
            for member in now.members
            if now.level >= 2 and member.health == "up" and member.share_indexed < 1
        ),
        *((m.name, m.problem) for m in now.members if not any(str(m.problem) in it for it in now.warnings)),
    ]
    for label, note in notes:
        if note:
            say(f"{label}: {note}")


@connected
def locate(
    connection: Connection,
    key: Annotated[str, typer.Argument(help="It need not exist.")],
    as_json: AsJson = False,
) -> None:
    """Show a key's token, and its owners in clockwise order."""
    with connection.client() as client:
        place = client.locate(key)
    if as_json:
        print_json(place)
    else:
        say(f"token {place['token']}")
        print_table(
            ["NAME", "ZONE", "ADDRESS"], [(o["name"], o["zone"], o["address"]) for o in place["owners"]]
        )


@connected
def wait(
    connection: Connection,
    nodes: Annotated[
        int | None, typer.Option(help="Also wait for at least this many members.", min=1)
    ] = None,
    ready: Annotated[bool, typer.Option("--ready", help="Ask only whether this node can serve.")] = False,
    timeout: Timeout = "60s",  # type: ignore[assignment]  # Defaults pass through their parser too.
    as_json: AsJson = False,
) -> None:
    """Return when all members are up, settled and caught up: the gate of a rolling restart."""
    if ready and nodes:
        raise typer.BadParameter("--ready asks one node alone, so it cannot count --nodes")
    with connection.client(timeout_s=min(ANSWER_TIMEOUT_S, max(timeout, 1))) as client:
        for _ in polls(timeout):
            try:
                if ready:
                    client.check_ready()
                now = None if ready else status_from(client)
                obstacle = _obstacle(now, nodes or 1) if now else None
            except Unavailable as error:
                obstacle = str(error)
            if not obstacle:
                if as_json:
                    print_json(now or {"ready": True})
                return
    raise Unavailable(f"gave up after {time_text(timeout)}: {obstacle}")


def _obstacle(now: Status, nodes: int) -> str | None:
    if not now.ready:
        return f"{now.node} is not ready: {now.problem}"
    if ailing := [f"{m.name} is {m.health}" for m in now.members if m.health != "up"]:
        return ", ".join(ailing)
    if troubled := [f"{m.name}: {m.problem}" for m in now.members if m.problem]:
        return "; ".join(troubled)
    if len(now.members) < nodes:
        return f"the cluster has {len(now.members)} of {nodes} members"
    if now.move:
        return f"a move is running, {move_text(now.move)}"
    if not now.settled:
        return "a ring change or hints are still waiting"
    # That no hints are left proves nothing: past --max-hints they are dropped.
    behind = [f"{m.name} is catching up" for m in now.members if m.repair.catching_up]
    return ", ".join(behind) or None


@connected
def repair(
    connection: Connection,
    scrub: Annotated[
        bool, typer.Option("--scrub", help="Also have each read all its data, and mend what has rotted.")
    ] = False,
    accept_loss: Annotated[
        bool,
        typer.Option("--accept-loss", help="Serve what is left of damaged keys that have no other copy."),
    ] = False,
    timeout: Timeout = "24h",  # type: ignore[assignment]
    as_json: AsJson = False,
) -> None:
    """Have all members compare their data now and fetch what they lack, and wait for that."""
    with connection.client() as client:
        before = status_from(client)
        client.admin("repair", scrub=scrub, accept_loss=accept_loss)
    most = 1
    with ProgressBar("repairing") as progress:
        for now in statuses(connection, before, timeout):
            left = sum(member.repair.peers_left for member in now.members)
            left += sum(member.repair.scrubbing or _is_mending(member) for member in now.members)
            # A suspect's count is unknown: it will soon either answer or be down.
            if not left and all(member.health != "suspect" for member in now.members):
                break
            most = max(most, left)
            progress.show(1 - left / most, f"{left} step(s) left")
        else:
            raise Unavailable(f"gave up waiting after {time_text(timeout)}; the repair goes on")
    earlier = {member.name: member.repair.records_fetched for member in before.members}
    fetched = sum(max(0, m.repair.records_fetched - earlier.get(m.name, 0)) for m in now.members)
    down = [member.name for member in now.members if member.health == "down"]
    known = {member.name: member.damage for member in before.members}
    damaged = {m.name: m.damage.cause for m in now.members if m.damage and m.damage != known.get(m.name)}
    found = "".join(f"; {name} was damaged: {cause}" for name, cause in damaged.items())
    counts = {"records_fetched": fetched, "down": down, "damaged": damaged}
    report(counts, f"repaired: {fetched} record(s) fetched{found}", as_json)
    if stuck := [f"{m.name}: {m.problem}" for m in now.members if m.damage and m.damage.stuck]:
        raise Unavailable("; ".join(stuck))
    if down:
        raise Unavailable(
            f"the repair left out {', '.join(down)}: a member that is down catches up on its return"
        )


def _is_mending(member: MemberStatus) -> bool:
    return member.health == "up" and bool(member.damage and member.damage.mending and not member.damage.stuck)
