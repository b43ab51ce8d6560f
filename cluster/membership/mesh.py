"""The parts through which the rest of a node sees and reaches the others."""

import asyncio
from dataclasses import dataclass

from cluster.membership.clock import AgreedClock
from cluster.membership.disks import Disks
from cluster.membership.gossip import Gossip
from cluster.membership.spread import TopologySpread
from cluster.membership.view import Membership
from cluster.membership.witnesses import Continuity
from cluster.placement.ring import NodeId, cell_at, majority, places_of, position_of
from cluster.rpc.peers import Peers


@dataclass(frozen=True, slots=True)
class Mesh:
    membership: Membership
    peers: Peers
    gossip: Gossip
    spread: TopologySpread
    clock: AgreedClock
    continuity: Continuity
    disks: Disks
    loop: asyncio.AbstractEventLoop

    def is_responsive(self, node: NodeId) -> bool:
        return self.gossip.is_up(node) and not (self.peers.is_late(node) or self.gossip.is_stopping(node))

    def why_not_serving(self) -> str | None:
        """Why every write at a majority would fail here. Whether a key's own owners are up is not asked."""
        if obstacle := self.membership.why_not_ready():
            return obstacle
        if self.continuity.is_asking:
            return "this node is asking the other members to confirm its data directory"
        topology, me = self.membership.topology, self.membership.me.id
        needed = max(majority(ring.copies) for ring in topology.rings)
        others = [node for node in topology.nodes if node != me]
        missing = [node for node in others if node not in self.peers.heard or not self.gossip.is_up(node)]
        places = places_of([*topology.nodes.values()], topology.ring.copies)

        def are_enough_without(lacking: list[NodeId]) -> bool:
            units = {place.unit for node, place in places.items() if node not in lacking}
            return len(units) >= min(needed, len(topology.nodes))

        if are_enough_without(missing):
            refusing = [n for n in topology.nodes if n not in missing and not self.disks.takes_writes(n)]
            if are_enough_without(missing + refusing):
                return None
            return (
                f"the disk is full or failing on {', '.join(sorted(map(topology.name_of, refusing)))}, which "
                "leaves too few nodes for a write; delete data, or free space or mend the disk"
            )
        return (
            f"this node reaches too few others for a write, which needs {needed} nodes; start "
            f"{', '.join(sorted(map(topology.name_of, missing)))}, or check the network and the secret"
        )

    def leads(self, key: bytes) -> bool:
        """Whether this node is the first of the key's owners that is up. Two may think so for a while."""
        if not self.membership.belongs:
            return False
        topology = self.membership.topology
        owners = topology.ring.owners(cell_at(position_of(key)))
        up = (node for node in owners if node in topology.nodes and self.gossip.is_up(node))
        return next(up, None) == self.membership.me.id

    def is_down(self, node: NodeId) -> bool:
        return self.gossip.health(node) == "down"
