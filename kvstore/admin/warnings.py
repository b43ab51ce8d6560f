"""The warnings of a cluster, from its topology and its members' reports. No I/O."""

from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import median_low

from cluster.placement import changes
from cluster.placement.balance import host_warning, spread_warning
from cluster.placement.ring import NodeId
from cluster.placement.safety import shortfalls
from cluster.placement.topology import Topology
from kvstore.admin.report import Report
from kvstore.model.settings import DEFAULT_ZONE
from kvstore.model.status import MemberWarning

SLOW_PING_S = 0.15
SLOW_LOOP_S = 0.3
SLOW_SYNC_S = 0.25
SLOWER_THAN_OTHERS = 4  # Times. Load, or distance, slows all members alike, and that is nobody's fault.

_Found = Iterator[tuple[NodeId, str, str]]  # A member, a code, and what follows its name.


def warnings_of(
    topology: Topology, reports: Mapping[NodeId, Report], down: Mapping[NodeId, str]
) -> list[MemberWarning]:
    """`reports` are the latest of the members that are not `down`. Those are given with their addresses."""
    found = [
        *_absences(reports, down),
        *_slowness(reports),
        *_own_reports(reports),
        *_differences(topology, reports),
        *_layout(topology),
    ]
    name_of = topology.name_of
    return [
        MemberWarning(code, name_of(node), f"{name_of(node)} {text}")
        for node, code, text in found
        if node in topology.nodes
    ]


def ping_s(node: NodeId, reports: Mapping[NodeId, Report]) -> float | None:
    """Returns the median of the others' pings of `node`, since a slow member finds everybody slow."""
    seen = [report.pings_s[node] for report in reports.values() if node in report.pings_s]
    return median_low(seen) if seen else None


def _absences(reports: Mapping[NodeId, Report], down: Mapping[NodeId, str]) -> _Found:
    for node, address in down.items():
        if cause := next(filter(None, (report.refusals.get(address) for report in reports.values())), None):
            remedy = "give all members the same secret, tokens and authority"
            yield node, "link_refused", f"cannot be linked to ({cause}); {remedy}"
        else:
            cause = "is down, so its keys have a copy less and nothing is purged"
            yield node, "member_down", f"{cause}; start, replace or remove it"


def _slowness(reports: Mapping[NodeId, Report]) -> _Found:
    lags_s = {node: report.loop_lag_s or 0 for node, report in reports.items()}
    pings_s = {node: ping_s(node, reports) or 0 for node in reports}
    for node, report in reports.items():
        if _stands_out(node, lags_s, SLOW_LOOP_S):
            cause = f"is slow: its process stalls for {1000 * lags_s[node]:.0f} ms at a time"
            remedy = "give it a core of its own, and look for swapping or throttling"
            yield node, "slow_member", f"{cause}; {remedy}"
        elif _stands_out(node, pings_s, SLOW_PING_S):
            cause = f"is slow: it takes {1000 * pings_s[node]:.0f} ms to answer the others"
            yield node, "slow_member", f"{cause}; check its network and its CPU"
        if report.sync_s and report.sync_s > SLOW_SYNC_S:
            cause = f"takes {1000 * report.sync_s:.0f} ms for a sync"
            yield node, "slow_disk", f"{cause}; check its disk, and what else uses it"


def _stands_out(node: NodeId, seconds: Mapping[NodeId, float], least_s: float) -> bool:
    usual_s = median_low([its for other, its in seconds.items() if other != node] or [0])
    return seconds[node] > max(least_s, SLOWER_THAN_OTHERS * usual_s)


def _own_reports(reports: Mapping[NodeId, Report]) -> _Found:
    for node, report in reports.items():
        yield from ((node, code, text) for code, text in report.concerns)
        if report.split_warning:
            yield node, "cluster_split", f"says: {report.split_warning}"
        if report.damage and report.damage.mending:
            remedy = "" if report.damage.stuck else "; it needs no command, but check its disk"
            yield node, "damage", f"is mending: {report.problem}{remedy}"


def _differences(topology: Topology, reports: Mapping[NodeId, Report]) -> _Found:
    """Finds the members whose settings differ from the majority's. A tie goes to the earlier names."""
    nodes = sorted(reports, key=topology.name_of)
    settings = {node: {"version": reports[node].version, **reports[node].settings} for node in nodes}
    for name in dict.fromkeys(name for its in settings.values() for name in its):
        values = {node: its[name] for node, its in settings.items() if name in its}
        if name == "tokens" and any(values.values()):
            for node in [node for node, value in values.items() if not value]:
                del values[node]
                cause = "has no tokens though other members do, so it lets anyone at all data"
                yield node, "tokens_missing", f"{cause}; restart it with their --tokens-file"
        usual = Counter(values.values()).most_common(1)[0][0]
        like = topology.name_of(next(node for node, value in values.items() if value == usual))
        for node, value in values.items():
            if value == usual:
                continue
            if name == "version":
                yield node, "versions_differ", f"runs {value}, and {like} {usual}; finish the upgrade"
            elif name in ("tokens", "secrets"):
                remedy = "give all members the same file, and send them SIGHUP"
                yield node, "settings_differ", f"has other {name} than {like}; {remedy}"
            else:
                remedy = "restart with the same on all members"
                yield node, "settings_differ", f"has {name} {value}, and {like} {usual}; {remedy}"


def _layout(topology: Topology) -> _Found:
    zones = Counter(member.zone for member in topology.wanted)
    if crowding := host_warning(topology.members, topology.replicas):
        crowded = max(topology.members, key=lambda member: len(topology.on_host(member.host)))
        yield crowded.id, "host_layout", f"is on the most crowded host: {crowding}"
    elif spread := spread_warning(topology.members, topology.replicas):
        crowded = max(topology.members, key=lambda member: zones[member.zone])
        yield crowded.id, "zone_layout", f"is in the most crowded zone: {spread}"
    for member in topology.wanted:
        others = [zone for zone in sorted(zones) if zone != member.zone]
        is_misspelt = any(
            zone.casefold() == member.zone.casefold() and zones[zone] >= zones[member.zone] for zone in others
        )
        if others and (member.zone == DEFAULT_ZONE or is_misspelt):
            cause = f"forms the zone {member.zone!r} beside {', '.join(others)}"
            remedy = "drain it with `kvstore leave`, and join it again, empty, with the right --zone"
            yield member.id, "stray_zone", f"{cause}; {remedy}"
    for node in topology.postponed:
        costs = shortfalls(topology, changes.leave(topology, node)) if len(topology.wanted) > 1 else []
        cause = f"cannot leave yet, and waits for a new member of zone {topology.nodes[node].zone}"
        reason = f"since otherwise {' and '.join(costs) or 'no member would be left'}"
        yield node, "leave_waits", f"{cause}, {reason}; add one, or run `kvstore abort`"
