"""One node's beliefs about who is alive, and the rumours that it passes on. No I/O.

Only suspicion is spread. Each node declares a suspect down by itself, after counting its own gossip
rounds. So a node that was frozen or cut off can make others suspect a healthy member, which refutes
that, but it can never make them declare one down.
"""

from dataclasses import dataclass
from math import ceil, log2, log10
from typing import Literal, NamedTuple

from cluster.placement.ring import NodeId

Health = Literal["up", "suspect", "down"]

SUSPICION_ROUNDS = 7  # Grows with the logarithm of the cluster's size, as a refutation takes longer.
RUMOURS_PER_MESSAGE = 12
REPEATS_PER_DOUBLING = 3


class Rumour(NamedTuple):
    node: NodeId
    incarnation: int  # Only the node itself raises this, to refute what is said of it.
    suspected: bool
    address: str

    @property
    def precedence(self) -> tuple[int, bool]:
        """A later incarnation overrules an earlier one, and within one, a suspicion overrules."""
        return self.incarnation, self.suspected


@dataclass(slots=True)
class _Belief:
    rumour: Rumour
    health: Health = "up"
    rounds_suspected: int = 0


class HealthTable:
    def __init__(self, me: Rumour) -> None:
        self.me = me
        self._beliefs: dict[NodeId, _Belief] = {}
        self._times_told: dict[NodeId, int] = {me.node: 0}

    def track(self, addresses: dict[NodeId, str]) -> None:
        """Follow exactly these nodes."""
        self._beliefs = {
            node: self._beliefs.get(node) or _Belief(Rumour(node, 0, False, address))
            for node, address in addresses.items()
            if node != self.me.node
        }
        self._times_told = {node: told for node, told in self._times_told.items() if node in addresses}

    def health(self, node: NodeId) -> Health:
        belief = self._beliefs.get(node)
        return belief.health if belief else "up"

    def belief(self, node: NodeId) -> Rumour | None:
        return self._beliefs[node].rumour if node in self._beliefs else None

    def hear(self, rumour: Rumour) -> bool:
        """Take in a rumour; true if it was news about another node."""
        if rumour.node == self.me.node:
            if rumour.incarnation >= self.me.incarnation and rumour != self.me:
                self.me = self.me._replace(incarnation=rumour.incarnation + 1)
                self._times_told[rumour.node] = 0
            return False
        belief = self._beliefs.get(rumour.node)
        if belief is None or rumour.precedence <= belief.rumour.precedence:
            return False
        first_contact = belief.rumour == rumour._replace(incarnation=0)
        self._beliefs[rumour.node] = _Belief(rumour, "suspect" if rumour.suspected else "up")
        if rumour.suspected and belief.health == "down":
            self._beliefs[rumour.node].health = "down"
        if not first_contact:  # Otherwise a starting node would flood the cluster with what all know.
            self._times_told[rumour.node] = 0
        return True

    def end_round(self) -> list[NodeId]:
        """Age every suspicion, and return the nodes that are now down."""
        limit = SUSPICION_ROUNDS * max(1, log10(len(self._beliefs) + 1))
        fallen = []
        for node, belief in self._beliefs.items():
            if belief.health == "suspect":
                belief.rounds_suspected += 1
                if belief.rounds_suspected >= limit:
                    belief.health = "down"
                    fallen.append(node)
        return fallen

    def rumours_for(self, listener: NodeId) -> list[Rumour]:
        """This node's own state, its belief about the listener, and the least told news."""
        limit = REPEATS_PER_DOUBLING * ceil(log2(len(self._beliefs) + 2))
        news = sorted(self._times_told, key=self._times_told.__getitem__)[:RUMOURS_PER_MESSAGE]
        for node in news:
            self._times_told[node] += 1
            if self._times_told[node] >= limit:
                del self._times_told[node]
        return [self.me, *filter(None, map(self.belief, dict.fromkeys([listener, *news])))]
