"""The one rule for a safe topology. Every edit passes it, asked for or automatic, unless it is forced.

The rule is about the wanted members, since every move leads to them. They must give as many copies, hosts
and zones as the ring has or is about to have, so no later plan can end with fewer.
"""

from collections.abc import Callable, Collection, Sequence

from cluster.placement.balance import hosts_covered, zones_covered
from cluster.placement.ring import CELLS, Member, NodeId, Ring, majority, spans_of
from cluster.placement.topology import Topology, WriteLoss


def risks(before: Topology, after: Topology) -> list[str]:
    """What an edit would cost in safety. Each of these needs the operator's `--force`."""
    return [*shortfalls(before, after), *_losses(before, after)]


def write_loss(before: Topology, after: Topology, epoch: int) -> WriteLoss | None:
    """What to record if the edit that makes this epoch may cost acknowledged writes."""
    if not _losses(before, after):
        return None
    return WriteLoss(epoch, tuple(node for node in before.nodes if node not in after.nodes))


def shortfalls(before: Topology, after: Topology) -> list[str]:
    """Where the wanted members fall short of the ring, unless they already did."""

    def falls(measure: Callable[[Sequence[Member], int], int]) -> bool:
        wanted, was, ring, target = (
            measure(members, before.replicas)
            for members in (after.wanted, before.wanted, after.members, after.target)
        )
        return wanted < min(was, max(ring, target))

    found = []
    if falls(lambda members, replicas: min(len(members), replicas)):
        found.append(f"{len(after.wanted)} member(s) would be left to hold {before.replicas} copies")
    elif falls(hosts_covered):
        found.append(
            f"the copies of each key would span only {hosts_covered(after.wanted, before.replicas)} host(s)"
        )
    if falls(zones_covered):
        found.append(
            f"the copies of each key would span only {zones_covered(after.wanted, before.replicas)} zone(s)"
        )
    return found


def share_at_risk(ring: Ring, lost: Collection[NodeId]) -> float:
    """The fraction of keys of which a whole write quorum is lost."""
    gone = {member.id for member in ring.members}.intersection(lost)
    if len(gone) < majority(ring.copies):
        return 0
    cells = sum(
        end - start
        for start, end in spans_of(ring)
        if len(gone.intersection(ring.owners(start))) >= majority(ring.copies)
    )
    return cells / CELLS


def _losses(before: Topology, after: Topology) -> list[str]:
    dropped = [node for node in before.nodes if node not in after.nodes]
    share = share_at_risk(before.ring, after.removed) if dropped else 0
    if share and share > share_at_risk(before.ring, before.removed):
        return [f"{100 * share:.3g}% of the keys may lose acknowledged writes"]
    if share and (joiners := [before.name_of(node) for node in dropped if before.states[node] == "joining"]):
        return [f"{', '.join(joiners)} may hold the last copy of some keys"]
    return []
