"""Describes what a ring change would do, for the operator who has to decide on it."""

from collections import Counter
from random import Random

from msgspec import Struct

from cluster.placement import changes, safety
from cluster.placement.balance import layout_warning
from cluster.placement.ring import CELLS, NodeId, Ring, spans_of
from cluster.placement.topology import Topology


class ShareChange(Struct):
    name: str
    zone: str
    before: float
    after: float


class Plan(Struct):
    nodes: list[ShareChange]
    bytes_to_move: int
    bytes_least: int  # If only the differences between the shares had to move.
    eta_s: float
    warnings: list[str]
    needs_force: bool
    share_at_risk: float  # The fraction of keys that may lose acknowledged writes.


def plan(before: Topology, after: Topology, *, bytes_per_copy: int, rate: int, rng: Random) -> Plan:
    old = before.rings[-1]
    new = Ring(changes.next_ring(after, rng), after.replicas)
    old_shares, new_shares = old.shares(), new.shares()
    gained: Counter[NodeId] = Counter()
    for start, end in spans_of(old, new):
        for node in set(new.owners(start)) - set(old.owners(start)):
            gained[node] += (end - start) * bytes_per_copy
    least = sum(max(0, share - old_shares.get(node, 0)) for node, share in new_shares.items())
    risks = safety.risks(before, after)
    return Plan(
        nodes=[
            ShareChange(member.name, member.zone, old_shares.get(node, 0), new_shares.get(node, 0))
            for node, member in {m.id: m for m in (*old.members, *new.members)}.items()
        ],
        bytes_to_move=gained.total() // CELLS,
        bytes_least=int(least * bytes_per_copy),
        eta_s=round(max(gained.values(), default=0) / CELLS / rate, 1),
        warnings=risks or list(filter(None, [layout_warning(new.members, after.replicas)])),
        needs_force=bool(risks),
        share_at_risk=safety.share_at_risk(before.ring, after.removed),
    )
