"""Brings two nodes to the later of their two topologies."""

import asyncio

import msgspec

from cluster.errors import CallFailed, Reason
from cluster.membership.view import Membership
from cluster.placement.ring import NodeId
from cluster.placement.topology import Topology
from cluster.rpc.peers import Method, Peers, ignore_reply
from cluster.tasks import Tasks

PULL_TOPOLOGY = Method("pull_topology", tuple[NodeId, int], for_strangers=True, timeout_s=0.5)
PUSH_TOPOLOGY = Method("push_topology", tuple[bytes], timeout_s=0.5)

TOLD_AT_ONCE = 32  # Gossip reaches the rest.
EXCHANGES_MAX = 32


class TopologySpread:
    def __init__(self, membership: Membership, peers: Peers, tasks: Tasks) -> None:
        self._membership = membership
        self._peers = peers
        self._tasks = tasks
        self._exchanges: dict[NodeId | str, asyncio.Task[None]] = {}
        peers.serve(PULL_TOPOLOGY, self._on_pull)
        peers.serve(PUSH_TOPOLOGY, self._adopt)
        peers.on_other_epoch = self.agree_with

    def agree_with(self, peer: NodeId | str) -> asyncio.Task[None]:
        """Start an exchange with this peer, or return the one that runs."""
        if peer not in self._exchanges:
            if len(self._exchanges) >= EXCHANGES_MAX:
                return next(iter(self._exchanges.values()))
            self._exchanges[peer] = self._tasks.spawn(self._exchange(peer))
        return self._exchanges[peer]

    def announce(self, topology: Topology) -> None:
        """Adopt a topology that was just decided, and tell those that it concerns."""
        told = {**self._membership.topology.nodes, **topology.nodes}
        addresses = [self._membership.address_of(node) or member.address for node, member in told.items()]
        self._membership.adopt(topology)
        encoded = topology.encode()
        for address in addresses[:TOLD_AT_ONCE]:
            self._peers.call(address, PUSH_TOPOLOGY, (encoded,), ignore_reply)

    async def _exchange(self, peer: NodeId | str) -> None:
        membership = self._membership
        try:
            epoch, encoded = await self._peers.ask(
                peer, PULL_TOPOLOGY, membership.me.id, membership.topology.epoch
            )
            if encoded:
                self._adopt(encoded)
            elif epoch < membership.topology.epoch:
                await self._peers.ask(peer, PUSH_TOPOLOGY, membership.topology.encode())
        finally:
            del self._exchanges[peer]

    def _on_pull(self, asker: NodeId, epoch: int) -> tuple[int, bytes | None]:
        topology = self._membership.topology
        return (
            topology.epoch,
            topology.encode() if epoch < topology.epoch or asker in topology.removed else None,
        )

    def _adopt(self, encoded: bytes) -> None:
        try:
            topology = Topology.decode(encoded)
        except msgspec.DecodeError as error:
            raise CallFailed(Reason.BAD_CALL, str(error)) from error
        current = self._membership.topology
        removed = set(current.removed)
        # One that has forgotten a removal comes from the far side of a forced one. It counts only if it
        # removes this node, and its members were not themselves removed here.
        ousts = self._membership.me.id in topology.removed and not removed.issuperset(topology.voters)
        if current.cluster_id in ("", topology.cluster_id) and (ousts or removed.issubset(topology.removed)):
            self._membership.adopt(topology)
