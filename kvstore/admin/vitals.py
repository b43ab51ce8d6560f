"""What one node can tell is wrong with itself, or soon will be. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf

from humanfriendly import format_size, format_timespan

from kvstore.admin.report import Concern
from kvstore.storage.store import NO_ROOM

NEARLY_FULL = 0.8
FREE_BYTES_MIN = 256 << 20
CLOCK_ERROR_S_MAX = 1.0
CERTIFICATE_NOTICE_S = 14 * 24 * 3600
SECRET_LENGTH_MIN = 16
CLOCK_GRACE_S = 15.0  # Just after a start, it is normal that a node does not know the time.


@dataclass(kw_only=True)
class Vitals:
    """What a node measures about itself to decide its warnings. A `share` is the used part of a limit."""

    uptime_s: float = 0
    clock_error_s: float = 0
    clock_known: bool = True
    disk_problem: str | None = None
    disk_free_bytes: float = inf
    disk_used_bytes: int = 0
    disk_reserve_bytes: int = 0
    disk_is_full: bool = False
    hints_share: float = 0
    connections_share: float = 0
    watchers_share: float = 0
    change_log_share: float = 0
    holds_level: bool = False
    move_error: str | None = None
    largest_snapshot: str | None = None
    snapshot_bytes: int = 0
    schedule_failure: str | None = None
    certificates_left_s: dict[str, float] = field(default_factory=dict)
    shortest_secret: float = inf
    allows_open_peers: bool = False
    reload_error: str | None = None


def concerns_of(vitals: Vitals) -> Iterator[Concern]:
    yield from _clock(vitals)
    yield from _disk(vitals)
    yield from _snapshots(vitals)
    yield from _limits(vitals)
    yield from _access(vitals)
    if vitals.holds_level:
        remedy = "once the upgrade has proved itself, restart it without --hold-level"
        yield "level_held", f"holds the cluster's level, so new features wait; {remedy}"
    if vitals.move_error:
        cause = f"has failed to copy a part of the move ({vitals.move_error}), and tries on"
        yield "move_failing", f"{cause}; bring its sources back, or run `kvstore abort`"


def _clock(vitals: Vitals) -> Iterator[Concern]:
    if abs(vitals.clock_error_s) > CLOCK_ERROR_S_MAX:
        side = "ahead of" if vitals.clock_error_s > 0 else "behind"
        apart = format_timespan(abs(vitals.clock_error_s), max_units=2)
        remedy = "correct it, as with NTP, before a second one goes wrong"
        yield "clock_apart", f"has a clock that is {apart} {side} the others'; {remedy}"
    if not vitals.clock_known and vitals.uptime_s > CLOCK_GRACE_S:
        remedy = "correct the clocks, or start the members that are down"
        yield "time_unknown", f"cannot set or judge deadlines, since too few clocks agree; {remedy}"


def _disk(vitals: Vitals) -> Iterator[Concern]:
    if vitals.disk_problem:
        yield "disk_failing", f"says that {vitals.disk_problem}"
    elif vitals.disk_is_full:
        yield "disk_full", f"says that {NO_ROOM}"
    elif vitals.disk_free_bytes < max(FREE_BYTES_MIN, vitals.disk_used_bytes, 2 * vitals.disk_reserve_bytes):
        free = format_size(vitals.disk_free_bytes, binary=True)
        cause = f"has only {free} of free disk space, and compaction or a salvage needs as much as its data"
        yield "disk_low", f"{cause}; add space or nodes"


def _snapshots(vitals: Vitals) -> Iterator[Concern]:
    """As the database is rewritten, a snapshot comes to hold as much again by itself."""
    needed = max(FREE_BYTES_MIN, 2 * vitals.disk_reserve_bytes + vitals.disk_used_bytes)
    if vitals.largest_snapshot and vitals.disk_free_bytes < needed:
        held, free = (format_size(it, binary=True) for it in (vitals.snapshot_bytes, vitals.disk_free_bytes))
        cause = f"has {held} in snapshots, which grow as its data changes, and only {free} free"
        yield "snapshots_filling", f"{cause}; run `kvstore snapshot delete {vitals.largest_snapshot}`"
    if vitals.schedule_failure:
        yield "snapshot_failed", f"has failed to take the scheduled snapshot: {vitals.schedule_failure}"


def _limits(vitals: Vitals) -> Iterator[Concern]:
    if (share := vitals.hints_share) >= NEARLY_FULL:
        remedy = "bring the absent member back, or raise --max-hints"
        yield "hints_filling", f"has used {share:.0%} of its space for hints; {remedy}"
    if (share := vitals.connections_share) >= NEARLY_FULL:
        remedy = "add nodes, pool the clients, or raise its limit of open files"
        yield "connections_high", f"has used {share:.0%} of its connections; {remedy}"
    if (share := vitals.watchers_share) >= NEARLY_FULL:
        yield "watchers_high", f"has used {share:.0%} of its room for watchers; spread them over more nodes"
    if (share := vitals.change_log_share) >= NEARLY_FULL:
        remedy = "watches will resume for less than --change-retention, so lower that or add nodes"
        yield "change_log_full", f"has used {share:.0%} of its change log; {remedy}"


def _access(vitals: Vitals) -> Iterator[Concern]:
    for flag, left_s in vitals.certificates_left_s.items():
        if left_s < CERTIFICATE_NOTICE_S:
            when = f"expires in {format_timespan(left_s, max_units=1)}" if left_s > 0 else "has expired"
            remedy = "replace the file, and send it SIGHUP"
            yield "certificate_expiring", f"has a certificate in {flag} that {when}; {remedy}"
    if vitals.shortest_secret < SECRET_LENGTH_MIN:
        remedy = "rotate it to one from `openssl rand -hex 32`"
        yield "secret_short", f"has a secret of under {SECRET_LENGTH_MIN} characters; {remedy}"
    if vitals.allows_open_peers:
        remedy = "once all have it, restart it without --allow-open-peers"
        yield "open_peers", f"links to nodes that have no secret; {remedy}"
    if vitals.reload_error:
        remedy = "correct the file, and send it SIGHUP again"
        yield "reload_failed", f"still uses its former credentials ({vitals.reload_error}); {remedy}"
