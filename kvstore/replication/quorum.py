"""Who must answer for a key. No I/O."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from cluster.membership.view import Membership
from cluster.placement.ring import CELLS, NodeId, Span, majority, overlap, spans_of
from cluster.placement.topology import Topology

MAJORITY = 0
ALL = -1
STAND_INS_MAX = 6


class Quorum(NamedTuple):
    size: int = MAJORITY  # A number of nodes, `MAJORITY` or `ALL`.
    strict: bool = False
    linearizable: bool = False  # Never fewer than a majority, whatever the size.


SLOPPY = Quorum()
STRICT = Quorum(strict=True)
LINEARIZABLE = Quorum(strict=True, linearizable=True)


class Placement:
    """The owners that some keys share in one epoch. During a move there are two groups of them."""

    __slots__ = ("groups", "needs", "owners", "topology")

    def __init__(
        self, topology: Topology, groups: tuple[tuple[NodeId, ...], ...], ranks: dict[NodeId, int]
    ) -> None:
        self.topology = topology
        self.groups = groups
        # In the order of asking. An owner in both groups counts twice, and is not a joiner without data.
        counts = Counter(node for group in groups for node in group)
        self.owners = tuple(sorted(counts, key=lambda node: (-counts[node], ranks[node])))
        self.needs: dict[Quorum, Needs] = {}

    def stand_ins(self, cell: int) -> tuple[NodeId, ...]:
        """The next members clockwise."""
        clockwise = (member.id for member in self.topology.ring.walk(cell))
        others = (node for node in clockwise if node not in self.owners and node in self.topology.nodes)
        return tuple(islice(others, STAND_INS_MAX))


class Needs:
    """What one quorum asks of one placement: so many answers from each of some groups of owners."""

    __slots__ = ("groups", "least", "placement", "strict")

    def __init__(self, placement: Placement, quorum: Quorum) -> None:
        self.placement = placement
        self.strict = quorum.strict
        self.groups = _groups_for(placement, quorum.size)
        if quorum.linearizable and quorum.size > 0:
            self.groups += _groups_for(placement, MAJORITY)
        self.least = max(needed for _, needed in self.groups)

    def shortfall(self, counted: Container[NodeId]) -> int:
        """How many more answers the neediest group wants."""
        most = 0
        for group, needed in self.groups:
            for node in group:
                if node in counted:
                    needed -= 1
            if needed > most:
                most = needed
        return most


def _groups_for(placement: Placement, size: int) -> list[tuple[tuple[NodeId, ...], int]]:
    topology = placement.topology
    groups = [
        (group, ring.copies if size == ALL else min(ring.copies, size or majority(ring.copies)))
        for group, ring in zip(placement.groups, topology.rings, strict=True)
    ]
    if topology.move:
        # Removed owners are not waited for, but only once their successors make up the copies.
        old, needed = groups[0]
        groups[0] = (old, min(len(old), needed))
    if size > max(needed for _, needed in groups):
        groups.append((placement.owners, size))  # A number is never lowered, even if the ring shrinks.
    return groups


def _ranks(topology: Topology, me: NodeId) -> dict[NodeId, int]:
    """This node first, then its zone, then one zone after another, which makes for few and full frames."""
    members = sorted(topology.nodes.values(), key=lambda member: member.zone)
    my_zone = topology.nodes[me].zone if me in topology.nodes else ""
    members.sort(key=lambda member: (member.id != me, member.zone < my_zone))
    return {member.id: rank for rank, member in enumerate(members)}


def vouching(
    owners: Iterable[NodeId], answered: Container[NodeId], doubts: Mapping[NodeId, list[Span]], cell: int
) -> list[NodeId]:
    return [
        n for n in owners if n in answered and not (n in doubts and overlap([(cell, cell + 1)], doubts[n]))
    ]


class Placements:
    """Finds what a key's quorum needs in one topology. Arcs with the same owners share a placement."""

    def __init__(self, topology: Topology, me: NodeId) -> None:
        self.topology = topology
        self._ranks = _ranks(topology, me)
        self._arc_ends = sorted([*(cell for ring in topology.rings for cell in ring.cells), CELLS])
        self._by_arc: list[Placement | None] = [None] * len(self._arc_ends)
        self._by_owners: dict[object, Placement] = {}

    @cached_property
    def first_cells(self) -> dict[Needs, int]:
        """Every distinct need of a strict read, with a cell that has it."""
        return {
            self.needs(start, STRICT): start for start, _ in reversed(list(spans_of(*self.topology.rings)))
        }

    def uncovered(
        self, nodes: Container[NodeId], doubts: Mapping[NodeId, list[Span]] | None = None
    ) -> int | None:
        """A cell for which `nodes` are no strict quorum, if any. No node counts where it has doubts."""
        for needs, cell in self.first_cells.items():
            if needs.shortfall(nodes):
                return cell
        for spans in (doubts or {}).values():
            for cell, _ in overlap(spans_of(*self.topology.rings), spans):
                needs = self.needs(cell, STRICT)
                if needs.shortfall(vouching(needs.placement.owners, nodes, doubts or {}, cell)):
                    return cell
        return None

    def needs(self, cell: int, quorum: Quorum) -> Needs:
        arc = bisect_left(self._arc_ends, cell)
        placement = self._by_arc[arc]
        if placement is None:
            groups = tuple(tuple(sorted(group)) for group in self.topology.owner_groups(cell))
            placement = self._by_owners.get(groups) or Placement(self.topology, groups, self._ranks)
            self._by_arc[arc] = self._by_owners[groups] = placement
        return placement.needs.get(quorum) or placement.needs.setdefault(quorum, Needs(placement, quorum))


class CurrentPlacements:
    """Call it for the placements of the topology that is in force."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._placements = Placements(membership.topology, membership.me.id)

    def __call__(self) -> Placements:
        if self._placements.topology is not self._membership.topology:
            self._placements = Placements(self._membership.topology, self._membership.me.id)
        return self._placements
