"""How a node comes to belong to a cluster: by joining it, or replacing a member. See also `founding.py`."""

import asyncio
from functools import partial

from cluster.errors import ChangeRefused, ClusterError, UnsafeChange
from cluster.membership.agreement import Agreement
from cluster.membership.founding import Founding, Wishes
from cluster.membership.mesh import Mesh
from cluster.membership.seeds import endpoints_of
from cluster.placement import changes
from cluster.placement.ring import Member, NodeId, member_name
from cluster.placement.topology import Topology
from cluster.ports import Environment, StateStore, synced
from cluster.rpc.frames import Header
from cluster.rpc.methods import NOTHING, Message, Method

ADDRESSES = Method("addresses", Message, list[tuple[NodeId, str | None]])

RETRY_S = 0.1
BLOCKED_RETRY_S = 1.0
QUIET_WAIT_S = 3.0  # Founders start a moment apart; only a longer wait is worth a warning.


class Joining:
    def __init__(
        self, mesh: Mesh, agreement: Agreement, state: StateStore, env: Environment, wishes: Wishes
    ) -> None:
        self._membership = membership = mesh.membership
        self._me = membership.me
        self._peers = peers = mesh.peers
        self._spread, self._gossip = mesh.spread, mesh.gossip
        self._agreement, self._founding = agreement, Founding(mesh, state, env, wishes)
        self._state, self._env, self._wishes = state, env, wishes
        self._impostor = self._has_belonged = False
        peers.serve(ADDRESSES, lambda _: [(n, membership.address_of(n)) for n in membership.topology.nodes])
        peers.on_mistaken_identity = self._on_mistaken_identity

    async def run(self) -> None:
        """Runs for the node's whole life, since a joiner whose move gave up on it must ask again."""
        membership, loop = self._membership, asyncio.get_running_loop()
        started = loop.time()
        while not membership.removed and not self._impostor:
            if membership.belongs:
                self._has_belonged = True
                membership.report_obstacle(None)
                await asyncio.sleep(BLOCKED_RETRY_S)
                continue
            try:
                await (self._join() if membership.topology.cluster_id else self._founding.find_or_found())
            except ClusterError as error:
                if loop.time() - started > QUIET_WAIT_S or membership.topology.cluster_id:
                    membership.report_obstacle(str(error))
                await asyncio.sleep(BLOCKED_RETRY_S if membership.obstacle else RETRY_S)

    async def _join(self) -> None:
        await self._learn_addresses()
        topology = self._membership.topology
        if self._wishes.replicas not in (None, topology.replicas):
            raise ChangeRefused(
                f"the cluster keeps {topology.replicas} copies; drop --replicas {self._wishes.replicas}"
            )
        if not self._membership.belongs:
            await self._check_worth_asking_again()
            await self._ask_to_join(*await self._members_to_replace())
        self._membership.report_obstacle(None)

    async def _check_worth_asking_again(self) -> None:
        topology = self._membership.topology
        for voter in changes.stayed_down(topology) if self._has_belonged else ():
            if not await self._gossip.answers(voter):
                raise ChangeRefused(
                    f"waiting for {topology.name_of(voter)}, which must receive data in this node's join; "
                    "start, replace or remove it"
                )

    async def _ask_to_join(self, replaced: Member | None, spare: list[Member]) -> None:
        await synced(self._state)  # What an earlier join copied must be gone for good before the next.
        gone = [member.id for member in spare]
        try:
            await self._agreement.change(
                partial(
                    changes.join, joiner=self._me, replaces=replaced.id if replaced else None, removes=gone
                )
            )
        except UnsafeChange as error:
            name = self._wishes.replaces or self._me.name
            raise ChangeRefused(
                f"if this node replaced {name}, {error}; to accept that, run `kvstore remove {name} --force`"
            ) from error

    async def _learn_addresses(self) -> None:
        """The topology says where members were when they joined; a member knows where they are now."""
        nodes = self._membership.topology.nodes.values()
        endpoints = await endpoints_of(self._wishes.seeds, self._env)
        for address in dict.fromkeys([*endpoints, *(member.address for member in nodes)]):
            if address == self._me.address:
                continue
            try:
                await self._spread.agree_with(address)
                known = {node: at for node, at in await self._peers.ask(address, ADDRESSES, NOTHING) if at}
            except ClusterError:
                continue
            for node in known.keys() & self._membership.topology.nodes.keys():
                self._membership.note_address(node, known[node])
            return

    async def _members_to_replace(self) -> tuple[Member | None, list[Member]]:
        """The one whose place it takes, and those of a replaced host whose places nobody takes."""
        topology, name = self._membership.topology, self._wishes.replaces
        replaced, spare = self._named_by(topology, name) if name else (None, [])
        namesake = topology.named(self._me.name)
        if not replaced and namesake and self._membership.address_of(namesake.id) == self._me.address:
            is_of_a_host = self._wishes.host_addresses and namesake.host == self._me.host
            replaced, spare = self._named_by(topology, self._me.host) if is_of_a_host else (namesake, [])
        for member in filter(None, (replaced, *spare)):
            if await self._gossip.answers(member.id):
                raise ChangeRefused(f"{member.name} still answers, so it cannot be replaced; stop it first")
            self._state.save("replacing", member.name.encode())
        return replaced, spare

    def _named_by(self, topology: Topology, name: str) -> tuple[Member | None, list[Member]]:
        """The members of a host replace those with their own numbers. Only the first replaces a lone node."""
        addresses = self._wishes.host_addresses or [self._me.address]
        places = [member_name(name, number) for number, _ in enumerate(addresses, 1)]
        known = topology.called(name)
        has_begun = self._state.load("replacing") or (addresses[1:] and topology.on_host(self._me.host))
        if not (known or has_begun):
            raise ChangeRefused(f"--replace {name}: the cluster has no member or host of that name")
        if topology.named(name):
            places[0] = name
        own_place = places[addresses.index(self._me.address)]
        return topology.named(own_place), [member for member in known if member.name not in places]

    def _on_mistaken_identity(self, header: Header) -> None:
        topology = self._membership.topology
        alone = {member.machine for member in topology.nodes.values()} == {self._me.machine}
        if alone and header.target_name == self._me.name and header.cluster_id != topology.cluster_id:
            self._impostor = True
            self._membership.report_obstacle(
                f"another cluster knows this node as its member {self._me.name}, but it has founded one of "
                "its own; empty the data directory and start it with --join naming a member of that cluster"
            )
