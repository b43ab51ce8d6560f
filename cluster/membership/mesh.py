"""The parts through which the rest of a node sees and reaches the others."""

import asyncio
from dataclasses import dataclass

from cluster.membership.clock import AgreedClock
from cluster.membership.gossip import Gossip
from cluster.membership.spread import TopologySpread
from cluster.membership.view import Membership
from cluster.placement.ring import NodeId
from cluster.rpc.peers import Peers


@dataclass(frozen=True, slots=True)
class Mesh:
    membership: Membership
    peers: Peers
    gossip: Gossip
    spread: TopologySpread
    clock: AgreedClock
    loop: asyncio.AbstractEventLoop

    def is_responsive(self, node: NodeId) -> bool:
        return self.gossip.is_up(node) and not self.peers.is_late(node)

    def is_down(self, node: NodeId) -> bool:
        return self.gossip.health(node) == "down"
