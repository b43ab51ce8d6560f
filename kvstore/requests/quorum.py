"""Who must answer for a key, and whether enough of them have. No I/O."""

from collections import Counter
from collections.abc import Container
from itertools import islice
from typing import NamedTuple

from cluster.placement.ring import NodeId
from cluster.placement.topology import Topology
from cluster.placement.transfers import majority

MAJORITY = 0
ALL = -1
STAND_INS_MAX = 6

Needs = list[tuple[tuple[NodeId, ...], int]]  # Each group of owners, with the answers needed from it.


class Quorum(NamedTuple):
    size: int = MAJORITY  # A number of nodes, `MAJORITY` or `ALL`.
    strict: bool = False


class Placement:
    """The owners that some keys share in one epoch. During a move there are two groups of them."""

    __slots__ = ("_needs", "groups", "owners", "topology")

    def __init__(
        self, topology: Topology, groups: tuple[tuple[NodeId, ...], ...], ranks: dict[NodeId, int]
    ) -> None:
        self.topology = topology
        self.groups = groups
        # In the order of asking. An owner in both groups counts twice, and is not a joiner without data.
        counts = Counter(node for group in groups for node in group)
        self.owners = sorted(counts, key=lambda node: (-counts[node], ranks[node]))
        self._needs: dict[int, Needs] = {}

    def needs(self, quorum: Quorum) -> Needs:
        if quorum.size not in self._needs:
            self._needs[quorum.size] = self._needs_for(quorum.size)
        return self._needs[quorum.size]

    def _needs_for(self, size: int) -> Needs:
        needs = [
            (group, ring.copies if size == ALL else min(ring.copies, size or majority(ring.copies)))
            for group, ring in zip(self.groups, self.topology.rings, strict=True)
        ]
        if self.topology.move:
            # Removed owners are not waited for, but only once their successors make up the copies.
            old, needed = needs[0]
            needs[0] = (old, min(len(old), needed))
        return needs

    def stand_ins(self, cell: int) -> tuple[NodeId, ...]:
        """The next members clockwise."""
        clockwise = (member.id for member in self.topology.ring.walk(cell))
        others = (node for node in clockwise if node not in self.owners and node in self.topology.nodes)
        return tuple(islice(others, STAND_INS_MAX))


def shortfall(needs: Needs, counted: Container[NodeId]) -> int:
    """How many more answers the neediest group wants."""
    most = 0
    for group, needed in needs:
        for node in group:
            if node in counted:
                needed -= 1
        if needed > most:
            most = needed
    return most


class Placements:
    """Finds a cell's placement. Arcs with the same owners share one, so that their keys can be batched."""

    def __init__(self, topology: Topology, me: NodeId) -> None:
        self.topology = topology
        nodes = list(topology.nodes)
        mine = nodes.index(me) if me in topology.nodes else 0
        # This node first, then always the same peers, which makes for fewer and fuller frames.
        self._ranks = {node: (index - mine) % len(nodes) for index, node in enumerate(nodes)}
        self._by_walk: dict[object, Placement] = {}
        self._by_owners: dict[object, Placement] = {}

    def at(self, cell: int) -> Placement:
        topology = self.topology
        walk = topology.owner_groups(cell) if topology.move else topology.ring.owners(cell)
        placement = self._by_walk.get(walk)
        if placement is None:
            groups = tuple(tuple(sorted(group)) for group in topology.owner_groups(cell))
            placement = self._by_owners.setdefault(groups, Placement(topology, groups, self._ranks))
            self._by_walk[walk] = placement
        return placement
