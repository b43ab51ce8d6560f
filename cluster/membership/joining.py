"""How a node comes to belong to a cluster: by founding one, joining one, or replacing a member."""

import asyncio
from collections.abc import Sequence
from functools import partial

import msgspec

from cluster.errors import ChangeRefused, ClusterError, UnsafeChange
from cluster.membership.agreement import Agreement
from cluster.membership.mesh import Mesh
from cluster.membership.seeds import endpoints_of, names_one_node
from cluster.placement import changes
from cluster.placement.ring import Member, NodeId
from cluster.ports import Environment, StateStore, synced
from cluster.rpc.frames import Header
from cluster.rpc.methods import NOTHING, Message, Method
from cluster.tasks import outcomes

HELLO = Method("hello", Message, bytes, for_strangers=True, durable=True, timeout_s=1.0)  # A `Greeting`.
ADDRESSES = Method("addresses", Message, list[tuple[NodeId, str | None]])

DEFAULT_REPLICAS = 3
RETRY_S = 0.1
BLOCKED_RETRY_S = 1.0
QUIET_WAIT_S = 3.0  # Founders start a moment apart; only a longer wait is worth a warning.
SETTLE_S = 3.0  # How long the nodes behind a shared name must stay the same before they found a cluster.
MET_MAX = 256


class Greeting(msgspec.Struct):
    member: Member
    cluster_id: str
    replicas: int | None
    founders: list[NodeId]  # Who answered at the addresses of its join list, if all did.
    level: int  # The highest that it would found a cluster at.


class Joining:
    def __init__(
        self,
        mesh: Mesh,
        agreement: Agreement,
        state: StateStore,
        env: Environment,
        *,
        seeds: Sequence[str],
        replicas: int | None,
        replaces: str | None,
        level: int,
    ) -> None:
        self._membership = membership = mesh.membership
        self._me = membership.me
        self._peers = peers = mesh.peers
        self._spread, self._gossip = mesh.spread, mesh.gossip
        self._agreement = agreement
        self._state = state
        self._env = env
        self._seeds = seeds
        self._replicas = replicas
        self._replaces = replaces
        self._founders: list[NodeId] = []
        self._met: dict[str, None] = {}  # The advertised addresses of nodes that a shared name has led to.
        self._candidates: list[NodeId] = []
        self._candidates_since = 0.0
        self._level = level
        self._impostor = self._has_belonged = False
        peers.serve(HELLO, self._on_hello)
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
                await (self._join() if membership.topology.cluster_id else self._find_or_found())
            except ClusterError as error:
                if loop.time() - started > QUIET_WAIT_S or membership.topology.cluster_id:
                    membership.report_obstacle(str(error))
                await asyncio.sleep(BLOCKED_RETRY_S if membership.obstacle else RETRY_S)

    async def _find_or_found(self) -> None:
        await synced(self._state)  # A node must not forget an id that others have heard.
        found = await self._env.resolve(self._seeds)
        endpoints = [endpoint for families in found.values() for family in families for endpoint in family]
        answers = await self._greet([*endpoints, *self._met])
        greetings = {at: answer for at, answer in answers.items() if isinstance(answer, Greeting)}
        for greeting in greetings.values():
            if greeting.cluster_id:
                await self._spread.agree_with(greeting.member.address)
                return
        silent, shared = [], []
        for seed, families in found.items():
            own = [endpoint for family in families for endpoint in family]
            # A node need not listen on both IPv4 and IPv6.
            if not any(all(endpoint in greetings for endpoint in family) for family in families):
                silent += [f"{at} ({answers[at]})" for at in own if at not in greetings]
            advertised = [greetings[at].member.address for at in own if at in greetings]
            if not all(names_one_node(seed, address) for address in advertised):
                shared.append(seed)
                self._met = dict.fromkeys([*advertised, *self._met][:MET_MAX])
        if silent:
            raise ChangeRefused(f"waiting for {', '.join(silent)}")
        founders = {it.member.id: it.member for it in greetings.values()} or {self._me.id: self._me}
        if shared:
            self._check_all_have_come(shared, sorted(founders))
        self._founders = sorted(founders)
        await self._found(sorted(founders.values(), key=lambda member: member.name), [*greetings.values()])

    async def _greet(self, addresses: list[str]) -> dict[str, Greeting | ClusterError]:
        addresses = list(dict.fromkeys(addresses))
        answers = await outcomes(*(self._peers.ask(address, HELLO, NOTHING) for address in addresses))
        return {
            address: msgspec.msgpack.decode(answer, type=Greeting) if isinstance(answer, bytes) else answer
            for address, answer in zip(addresses, answers, strict=True)
        }

    def _check_all_have_come(self, shared: list[str], candidates: list[NodeId]) -> None:
        """A shared name may give only some of its nodes at first, and each such part could found a cluster.

        A node keeps asking all that it has met, so two parts that overlap become one. Parts that do not are
        made unlikely by the least size and by the wait.
        """
        now = asyncio.get_running_loop().time()
        if candidates != self._candidates:
            self._candidates, self._candidates_since, self._founders = candidates, now, []
        needed = 2 if len(self._seeds) > 1 else max(2, self._replicas or DEFAULT_REPLICAS)
        if len(candidates) < needed:
            raise ChangeRefused(
                f"waiting for {', '.join(shared)} to lead to {needed} nodes, and not only {len(candidates)}; "
                "to found a smaller cluster, list the advertised address of each node in --join"
            )
        if now - self._candidates_since < SETTLE_S:
            raise ChangeRefused(f"waiting a moment for more nodes to appear at {', '.join(shared)}")

    async def _found(self, founders: list[Member], greetings: list[Greeting]) -> None:
        replicas = {greeting.replicas for greeting in greetings} - {None} or {self._replicas}
        if self._me.id not in self._founders:
            raise ChangeRefused("waiting for the nodes of --join to found their cluster")
        if len({member.name for member in founders}) < len(founders):
            raise ChangeRefused("two nodes of --join have the same --name")
        if len({member.address for member in founders}) < len(founders):
            raise ChangeRefused("two nodes of --join advertise the same address; give each its own")
        if len(replicas) > 1:
            raise ChangeRefused("the nodes of --join were given different --replicas")
        if any(greeting.founders != self._founders for greeting in greetings):
            raise ChangeRefused("waiting for every node of --join to see the same list")
        if founders[0].id != self._me.id:
            raise ChangeRefused(f"waiting for {founders[0].name} to found the cluster")
        level = min([self._level, *(greeting.level for greeting in greetings)])
        found = partial(changes.found, founders, replicas.pop() or DEFAULT_REPLICAS, self._env.rng, level)
        self._membership.adopt(await self._env.offload(found))

    async def _join(self) -> None:
        await self._learn_addresses()
        topology = self._membership.topology
        if self._replicas not in (None, topology.replicas):
            raise ChangeRefused(
                f"the cluster keeps {topology.replicas} copies; drop --replicas {self._replicas}"
            )
        if not self._membership.belongs:
            await self._check_worth_asking_again()
            await self._ask_to_join(await self._member_to_replace())
        self._membership.report_obstacle(None)

    async def _check_worth_asking_again(self) -> None:
        topology = self._membership.topology
        for voter in changes.stayed_down(topology) if self._has_belonged else ():
            if not await self._gossip.answers(voter):
                raise ChangeRefused(
                    f"waiting for {topology.name_of(voter)}, which must receive data in this node's join; "
                    "start, replace or remove it"
                )

    async def _ask_to_join(self, replaced: NodeId | None) -> None:
        await synced(self._state)  # What an earlier join copied must be gone for good before the next.
        name = self._membership.topology.name_of(replaced or 0)
        try:
            await self._agreement.change(partial(changes.join, joiner=self._me, replaces=replaced))
        except UnsafeChange as error:
            raise ChangeRefused(
                f"if this node replaced {name}, {error}; to accept that, run `kvstore remove {name} --force`"
            ) from error

    async def _learn_addresses(self) -> None:
        """The topology says where members were when they joined; a member knows where they are now."""
        nodes = self._membership.topology.nodes.values()
        endpoints = await endpoints_of(self._seeds, self._env)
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

    async def _member_to_replace(self) -> NodeId | None:
        member = self._membership.topology.named(self._replaces or self._me.name)
        if member is None:
            if self._replaces and not self._state.load("replacing"):
                raise ChangeRefused(f"--replace {self._replaces}: the cluster has no member of that name")
            return None
        if not self._replaces and self._membership.address_of(member.id) != self._me.address:
            return None
        if await self._gossip.answers(member.id):
            raise ChangeRefused(f"{member.name} still answers, so it cannot be replaced; stop it first")
        self._state.save("replacing", member.name.encode())
        return member.id

    def _on_hello(self, _: Message) -> bytes:
        cluster_id = self._membership.topology.cluster_id
        return msgspec.msgpack.encode(
            Greeting(self._me, cluster_id, self._replicas, self._founders, self._level)
        )

    def _on_mistaken_identity(self, header: Header) -> None:
        topology = self._membership.topology
        alone = list(topology.nodes) == [self._me.id]
        if alone and header.target_name == self._me.name and header.cluster_id != topology.cluster_id:
            self._impostor = True
            self._membership.report_obstacle(
                f"another cluster knows this node as its member {self._me.name}, but it has founded one of "
                "its own; empty the data directory and start it with --join naming a member of that cluster"
            )
