"""Carries ring changes on: begins a move, ends it, or gives it up. Any voter can do this."""

import asyncio
from functools import partial

from cluster.membership.agreement import Agreement, Edit
from cluster.membership.mesh import Mesh
from cluster.moves.rebalancer import MOVE_DONE
from cluster.placement import changes
from cluster.placement.ring import NodeId
from cluster.placement.topology import Topology
from cluster.placement.transfers import gaining_nodes
from cluster.ports import Environment
from cluster.rpc.methods import NOTHING
from cluster.tasks import outcomes

GATHER_S = 0.5  # Lets nodes that start together share one move.
TURN_S = 2.0  # Each voter waits this much longer than the one before it, so that they rarely compete.


class Director:
    def __init__(self, mesh: Mesh, agreement: Agreement, env: Environment, *, give_up_after_s: float) -> None:
        self._membership, self._peers, self._gossip = mesh.membership, mesh.peers, mesh.gossip
        self._agreement = agreement
        self._env = env
        self._give_up_after_s = give_up_after_s
        self._loop = asyncio.get_running_loop()
        self._changed_at = self._loop.time()
        self._move = 0
        self._awaited: dict[NodeId, float] = {}  # Gaining nodes not yet done, and when each was last up.
        mesh.membership.watch(self._on_topology)

    async def step(self) -> None:
        topology = self._membership.topology
        if not (topology.move or topology.change_waits) or not self._my_turn(topology):
            return
        if not topology.move:
            await self._agreement.change(partial(changes.begin_move, rng=self._env.rng))
        elif edit := await self._end_of_move(topology):
            await self._agreement.change(
                lambda latest: edit(latest) if latest.move == topology.move else latest
            )

    def _on_topology(self, _previous: Topology) -> None:
        self._changed_at = self._loop.time()

    def _my_turn(self, topology: Topology) -> bool:
        voters = list(filter(self._gossip.is_up, topology.voters))
        if self._membership.me.id not in voters:
            return False
        wait_s = voters.index(self._membership.me.id) * TURN_S + (0 if topology.move else GATHER_S)
        return self._loop.time() - self._changed_at >= wait_s

    async def _end_of_move(self, topology: Topology) -> Edit | None:
        if self._move != topology.move:
            gainers = await self._env.offload(partial(gaining_nodes, topology))
            self._move, self._awaited = topology.move, dict.fromkeys(gainers, self._loop.time())
        nodes = list(self._awaited)
        moves_done = await outcomes(*(self._peers.ask(node, MOVE_DONE, NOTHING) for node in nodes))
        for node, done in zip(nodes, moves_done, strict=True):
            if done == topology.move:
                del self._awaited[node]
            elif self._gossip.health(node) != "down":
                self._awaited[node] = self._loop.time()
        if not self._awaited:
            return partial(changes.finish_move, move=topology.move)
        lost = [node for node, up in self._awaited.items() if self._loop.time() - up > self._give_up_after_s]
        return partial(changes.give_up_move, down=lost) if lost else None
