"""Raises the cluster's feature level once every member knows the next one.

Every member first marks its directory, so that no earlier release can open data of the new level.
"""

from functools import partial

from cluster.membership.agreement import Agreement
from cluster.membership.mesh import Mesh
from cluster.placement import changes
from cluster.ports import StateStore
from cluster.rpc.methods import Message, Method
from cluster.tasks import together


class LevelWanted(Message):
    mark: int  # Mark the directory for this level, if it is on offer; 0 only asks.


OFFER_LEVEL = Method("offer_level", LevelWanted, int, durable=True)


class LevelRaiser:
    def __init__(self, mesh: Mesh, agreement: Agreement, state: StateStore, offered: int) -> None:
        """`offered` is the highest level that this node lets the cluster rise to."""
        self._mesh = mesh
        self._agreement = agreement
        self._state = state
        self._offered = offered
        mesh.peers.serve(OFFER_LEVEL, self._on_offer)

    async def step(self) -> None:
        topology = self._mesh.membership.topology
        leads = topology.voters[:1] == (self._mesh.membership.me.id,)
        level = topology.level + 1
        if not (leads and level <= self._offered and all(map(self._mesh.gossip.is_up, topology.nodes))):
            return
        for mark in (0, level):
            asked = (self._mesh.peers.ask(node, OFFER_LEVEL, LevelWanted(mark)) for node in topology.nodes)
            if min(await together(*asked)) < level:
                return
        await self._agreement.change(partial(changes.raise_level, level=level, marked=topology.nodes))

    def _on_offer(self, wanted: LevelWanted) -> int:
        if 0 < wanted.mark <= self._offered:
            self._state.mark_level(wanted.mark)
        return self._offered
