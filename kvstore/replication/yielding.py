"""Lets a transaction that keeps losing to plain writes have its keys for a moment.

Plain writes pay no heed to locks. So the transaction tells the owners, they say so in a write's first round,
and that write waits once. This is only for fairness: a request that is lost costs the transaction an attempt.
"""

from collections import defaultdict
from types import NoneType

from cluster.membership.mesh import Mesh
from cluster.placement.ring import NodeId, cell_at, position_of
from cluster.rpc.methods import Method
from cluster.rpc.peers import ignore_reply
from kvstore.replication.calls import Positions

PAUSE_SHARE = 0.05  # Of the request time-out.
POSITIONS_MAX = 4096

ASK_TO_YIELD = Method("ask_to_yield", Positions, NoneType)


class Yielding:
    """Both sides of it: the coordinator's request, and the keys that this owner has been asked about."""

    def __init__(self, mesh: Mesh, timeout_s: float) -> None:
        self._mesh = mesh
        self.pause_s = PAUSE_SHARE * timeout_s
        self.wanted: set[bytes] = set()  # Positions.
        mesh.peers.serve(ASK_TO_YIELD, self._on_asked)

    def ask_for(self, keys: list[bytes]) -> None:
        ring = self._mesh.membership.topology.ring
        by_owner: dict[NodeId, list[bytes]] = defaultdict(list)
        for position in map(position_of, keys):
            for owner in ring.owners(cell_at(position)):
                by_owner[owner].append(position)
        for owner, positions in by_owner.items():
            self._mesh.peers.call(owner, ASK_TO_YIELD, Positions(positions), ignore_reply)

    def _on_asked(self, asked: Positions) -> None:
        if len(self.wanted) < POSITIONS_MAX:
            new = set(asked.positions) - self.wanted
            self.wanted |= new
            self._mesh.loop.call_later(self.pause_s, self.wanted.difference_update, new)
