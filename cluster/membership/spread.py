"""Brings two nodes to the later of their two topologies, and notices when neither follows from the other."""

import asyncio
import logging
from collections.abc import Sequence
from types import NoneType

from cluster.errors import CallFailed, Reason
from cluster.membership.view import Membership
from cluster.placement.ring import NodeId
from cluster.placement.topology import Topology
from cluster.rpc.methods import Message, Method
from cluster.rpc.peers import Peers, ignore_reply
from cluster.tasks import Tasks

log = logging.getLogger(__name__)

TOLD_AT_ONCE = 32  # Gossip reaches the rest.
EXCHANGES_MAX = 32
OUTSIDERS_INTERVAL_S = 10.0
SPLIT_REMEMBERED_S = 60.0


class Behind(Message):
    asker: NodeId
    epoch: int


class Latest(Message):
    epoch: int
    topology: bytes | None  # Only if the asker needs it.


class Decided(Message):
    topology: bytes


PULL_TOPOLOGY = Method("pull_topology", Behind, Latest, for_strangers=True, timeout_s=0.5)
PUSH_TOPOLOGY = Method("push_topology", Decided, NoneType, timeout_s=0.5)
TELL_SPLIT = Method("tell_split", Decided, NoneType, for_strangers=True)


class TopologySpread:
    def __init__(self, membership: Membership, peers: Peers, tasks: Tasks) -> None:
        self._membership = membership
        self._peers = peers
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self._exchanges: dict[NodeId | str, asyncio.Task[None]] = {}
        self._split, self._split_until = "", 0.0
        peers.serve(PULL_TOPOLOGY, self._on_pull)
        peers.serve(PUSH_TOPOLOGY, lambda decided: self._adopt(_decoded(decided.topology)))
        peers.serve(TELL_SPLIT, self._on_split)
        peers.on_other_topology = self.agree_with

    @property
    def split_warning(self) -> str | None:
        return self._split if self._loop.time() < self._split_until else None

    def start(self, seeds: Sequence[str]) -> None:
        async def ask_outsiders() -> None:
            """Ask non-members, which may know of this node's removal or run on as a second cluster."""
            membership = self._membership
            if membership.belongs:
                inside = set(map(membership.address_of, membership.topology.nodes))
                for address in dict.fromkeys([*seeds, *membership.forced_out]):
                    if address not in inside:
                        self.agree_with(address)

        self._tasks.spawn(ask_outsiders())
        self._tasks.every(OUTSIDERS_INTERVAL_S, ask_outsiders)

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
        for address in addresses[:TOLD_AT_ONCE]:
            self._peers.call(address, PUSH_TOPOLOGY, Decided(topology.encode()), ignore_reply)

    async def _exchange(self, peer: NodeId | str) -> None:
        membership = self._membership
        try:
            latest = await self._peers.ask(
                peer, PULL_TOPOLOGY, Behind(membership.me.id, membership.topology.epoch)
            )
            if latest.topology:
                theirs = _decoded(latest.topology)
                self._adopt(theirs)
                if self._is_other_half(theirs):
                    self._note_split(theirs)
                    await self._peers.ask(peer, TELL_SPLIT, Decided(membership.topology.encode()))
            elif latest.epoch < membership.topology.epoch:
                await self._peers.ask(peer, PUSH_TOPOLOGY, Decided(membership.topology.encode()))
        finally:
            del self._exchanges[peer]

    def _on_pull(self, behind: Behind) -> Latest:
        topology = self._membership.topology
        needed = behind.epoch < topology.epoch or behind.asker in topology.removed
        return Latest(topology.epoch, topology.encode() if needed else None)

    def _adopt(self, topology: Topology) -> None:
        current = self._membership.topology
        # One that has forgotten a removal comes from the far side of a forced one. It counts only if it
        # removes this node, and its members were not themselves removed here.
        ousts = self._membership.me.id in topology.removed and not self._is_other_half(topology)
        follows = set(current.removed).issubset(topology.removed)
        if current.cluster_id in ("", topology.cluster_id) and (ousts or follows):
            self._membership.adopt(topology)

    def _is_other_half(self, theirs: Topology) -> bool:
        """Whether `theirs` is the far side of a split, in which each side has removed the other."""
        mine = self._membership.topology
        return (
            self._membership.belongs
            and self._membership.me.id in theirs.removed
            and any(voter in mine.removed for voter in theirs.voters)
            and not any(voter in mine.nodes for voter in theirs.voters)
        )

    def _on_split(self, decided: Decided) -> None:
        if self._is_other_half(theirs := _decoded(decided.topology)):
            self._note_split(theirs)

    def _note_split(self, theirs: Topology) -> None:
        names = ", ".join(sorted(map(theirs.name_of, theirs.voters)))
        warning = (
            f"the cluster is split: {names} run on as a second cluster, after each side removed the other "
            "with --force; export from one side, stop and empty its nodes, and import into the other"
        )
        if warning != self.split_warning:
            log.error("%s", warning)
        self._split, self._split_until = warning, self._loop.time() + SPLIT_REMEMBERED_S


def _decoded(encoded: bytes) -> Topology:
    try:
        return Topology.decode(encoded)
    except ValueError as error:
        raise CallFailed(Reason.BAD_CALL, str(error)) from error
