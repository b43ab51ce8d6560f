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
PATIENCE_S = 15.0  # For what is normal just after a start.


@dataclass(kw_only=True)
class Vitals:
    """Each `share` is that of its limit."""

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
    certificates_left_s: dict[str, float] = field(default_factory=dict)
    shortest_secret: float = inf
    allows_open_peers: bool = False
    reload_error: str | None = None


def concerns_of(vitals: Vitals) -> Iterator[Concern]:
    yield from _clock(vitals)
    yield from _room(vitals)
    yield from _access(vitals)
    if vitals.holds_level:
        yield (
            "level_held",
            "holds the cluster's level, so new features wait; once the upgrade has proved itself, restart it "
            "without --hold-level",
        )
    if vitals.move_error:
        yield (
            "move_failing",
            f"has failed to copy a part of the move ({vitals.move_error}), and tries on; bring its sources "
            f"back, or run "
            f"`kvstore abort`",
        )


def _clock(vitals: Vitals) -> Iterator[Concern]:
    if abs(vitals.clock_error_s) > CLOCK_ERROR_S_MAX:
        side = "ahead of" if vitals.clock_error_s > 0 else "behind"
        yield (
            "clock_apart",
            f"has a clock that is {format_timespan(abs(vitals.clock_error_s), max_units=2)} {side} the "
            f"others'; correct it, as with NTP, before a second one goes wrong",
        )
    if not vitals.clock_known and vitals.uptime_s > PATIENCE_S:
        yield (
            "time_unknown",
            "cannot set or judge deadlines, since too few clocks agree; correct the clocks, or start the "
            "members that are down",
        )


def _room(vitals: Vitals) -> Iterator[Concern]:
    if vitals.disk_problem:
        yield "disk_failing", f"says that {vitals.disk_problem}"
    elif vitals.disk_is_full:
        yield "disk_full", f"says that {NO_ROOM}"
    elif vitals.disk_free_bytes < max(FREE_BYTES_MIN, vitals.disk_used_bytes, 2 * vitals.disk_reserve_bytes):
        free = format_size(vitals.disk_free_bytes, binary=True)
        yield (
            "disk_low",
            f"has only {free} of free disk space, and compaction or a salvage needs as much as its data; add "
            f"space or nodes",
        )
    for code, share, what, remedy in (
        (
            "hints_filling",
            vitals.hints_share,
            "space for hints",
            "bring the absent member back, or raise --max-hints",
        ),
        (
            "connections_high",
            vitals.connections_share,
            "connections",
            "add nodes, pool the clients, or raise its limit of open files",
        ),
        ("watchers_high", vitals.watchers_share, "room for watchers", "spread them over more nodes"),
        (
            "change_log_full",
            vitals.change_log_share,
            "change log",
            "watches will resume for less than --change-retention, so lower that or add nodes",
        ),
    ):
        if share >= NEARLY_FULL:
            yield code, f"has used {share:.0%} of its {what}; {remedy}"


def _access(vitals: Vitals) -> Iterator[Concern]:
    for flag, left_s in vitals.certificates_left_s.items():
        if left_s < CERTIFICATE_NOTICE_S:
            when = f"expires in {format_timespan(left_s, max_units=1)}" if left_s > 0 else "has expired"
            yield (
                "certificate_expiring",
                f"has a certificate in {flag} that {when}; replace the file, and send it SIGHUP",
            )
    if vitals.shortest_secret < SECRET_LENGTH_MIN:
        yield (
            "secret_short",
            f"has a secret of under {SECRET_LENGTH_MIN} characters; rotate it to one from `openssl rand -hex "
            f"32`",
        )
    if vitals.allows_open_peers:
        yield (
            "open_peers",
            "links to nodes that have no secret; once all have it, restart it without --allow-open-peers",
        )
    if vitals.reload_error:
        yield (
            "reload_failed",
            f"still uses its former credentials ({vitals.reload_error}); correct the file, and send it "
            f"SIGHUP again",
        )
