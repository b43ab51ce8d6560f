"""How nodes that have no cluster find one, or found exactly one.

The founders are whoever answers at `--join`, and that may differ from node to node and from moment to moment.
So they vote on the first topology, by Paxos in which any expected number of nodes is a quorum. Two such sets
overlap while fewer than twice as many nodes take part, and a lost directory counts as one more node.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import msgspec

from cluster.errors import CallFailed, ChangeRefused, ClusterError, Reason
from cluster.membership.agreement import Accept, Ballot, Prepare, Vote, VoterReply
from cluster.membership.mesh import Mesh
from cluster.membership.seeds import names_one_node
from cluster.placement import changes
from cluster.placement.ring import Member, NodeId
from cluster.placement.topology import Topology
from cluster.ports import Environment, StateStore, synced
from cluster.rpc.methods import NOTHING, Message, Method, Request
from cluster.tasks import outcomes, together

HELLO = Method("hello", Message, bytes, for_strangers=True, durable=True, timeout_s=1.0)  # A `Greeting`.
PREPARE_FOUNDING = Method("prepare_founding", Prepare, VoterReply, for_strangers=True, durable=True)
ACCEPT_FOUNDING = Method("accept_founding", Accept, VoterReply, for_strangers=True, durable=True)

DEFAULT_REPLICAS = 3
SETTLE_S = 3.0  # How long the nodes behind a shared name must stay the same, if no number is expected.
MET_MAX = 256


@dataclass(frozen=True, kw_only=True)
class Wishes:
    """What the operator has said about the cluster that a new node is to be in."""

    seeds: Sequence[str]
    expected: int | None
    replicas: int | None
    replaces: str | None
    level: int  # The highest that it would found a cluster at.
    host_addresses: Sequence[str]  # Of all members that run with this one on its host, in their order.


class Greeting(msgspec.Struct):
    member: Member
    cluster_id: str
    replicas: int | None
    founders: list[NodeId]  # Who answered at the addresses of its join list, if all did.
    level: int
    host_addresses: Sequence[str] = ()


class Founding:
    def __init__(self, mesh: Mesh, state: StateStore, env: Environment, wishes: Wishes) -> None:
        self._membership, self._me = mesh.membership, mesh.membership.me
        self._peers, self._spread = mesh.peers, mesh.spread
        self._state, self._env, self._wishes = state, env, wishes
        self._founders: list[NodeId] = []
        self._met: dict[str, None] = {}  # The advertised addresses of nodes that a shared name has led to.
        self._candidates: list[NodeId] = []
        self._candidates_since = 0.0
        self._round = 0
        stored = state.load("founding")
        self._vote = msgspec.msgpack.decode(stored, type=Vote) if stored else Vote()
        self._membership.watch(self._forget_the_vote)
        self._peers.serve(HELLO, self._on_hello)
        self._peers.serve(PREPARE_FOUNDING, self._on_prepare)
        self._peers.serve(ACCEPT_FOUNDING, self._on_accept)

    async def find_or_found(self) -> None:
        """One try. Raises a `ClusterError` that says what it waits for."""
        await synced(self._state)  # A node must not forget an id that others have heard.
        found = await self._env.resolve(self._wishes.seeds)
        endpoints = [endpoint for families in found.values() for family in families for endpoint in family]
        answers = await self._greet([*endpoints, *self._met])
        greetings = {at: answer for at, answer in answers.items() if isinstance(answer, Greeting)}
        if await self._has_led_to_a_cluster([*greetings.values()]):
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
        if silent:  # Even if enough others answer, since it may be in a cluster.
            raise ChangeRefused(f"waiting for {', '.join(silent)}")
        greetings = greetings or {self._me.address: self._greeting()}
        founders = {it.member.id: at for at, it in greetings.items()}
        self._check_all_have_come(shared, sorted(founders))
        self._founders = sorted(founders)
        await self._found({at: greetings[at] for at in founders.values()})

    async def _greet(self, addresses: list[str]) -> dict[str, Greeting | ClusterError]:
        addresses = list(dict.fromkeys(addresses))
        answers = await outcomes(*(self._peers.ask(address, HELLO, NOTHING) for address in addresses))
        return {
            address: msgspec.msgpack.decode(answer, type=Greeting) if isinstance(answer, bytes) else answer
            for address, answer in zip(addresses, answers, strict=True)
        }

    async def _has_led_to_a_cluster(self, greetings: list[Greeting]) -> bool:
        if member := next((greeting.member for greeting in greetings if greeting.cluster_id), None):
            await self._spread.agree_with(member.address)
        return member is not None

    def _check_all_have_come(self, shared: list[str], candidates: list[NodeId]) -> None:
        """A shared name may give only some of its nodes at first, and each such part could found a cluster.

        With no expected number, such parts are only made unlikely, by the least size and by the wait.
        """
        now, (seeds, expected) = (
            asyncio.get_running_loop().time(),
            (self._wishes.seeds, self._wishes.expected),
        )
        if candidates != self._candidates:
            self._candidates, self._candidates_since, self._founders = candidates, now, []
        if expected and len(candidates) < expected:
            raise ChangeRefused(
                f"waiting for --join to lead to {expected} nodes, and not only {len(candidates)}"
            )
        if expected or not shared:
            return
        needed = 2 if len(seeds) > 1 else max(2, self._wishes.replicas or DEFAULT_REPLICAS)
        if len(candidates) < needed:
            raise ChangeRefused(
                f"waiting for {', '.join(shared)} to lead to {needed} nodes, and not only {len(candidates)}; "
                "to found a smaller cluster, pass --expect"
            )
        if now - self._candidates_since < SETTLE_S:
            raise ChangeRefused(f"waiting a moment for more nodes to appear at {', '.join(shared)}")

    async def _found(self, founders: dict[str, Greeting]) -> None:
        """The founder with the first name does it, for the other members of the founders' hosts too."""
        greetings = sorted(founders.values(), key=lambda greeting: greeting.member.name)
        if self._me.id not in self._founders:
            raise ChangeRefused("waiting for the nodes of --join to found their cluster")
        _check_they_fit(greetings)
        if any(it.founders != self._founders for it in greetings if it.member.id != self._me.id):
            raise ChangeRefused("waiting for every node of --join to see the same list")
        if greetings[0].member.id != self._me.id:
            raise ChangeRefused(f"waiting for {greetings[0].member.name} to found the cluster")
        greetings += await self._rest_of_their_hosts(greetings)
        if await self._has_led_to_a_cluster(greetings):
            return
        _check_they_fit(greetings)
        replicas = next((it.replicas for it in greetings if it.replicas), DEFAULT_REPLICAS)
        members, level = [it.member for it in greetings], min(it.level for it in greetings)
        topology = await self._env.offload(partial(changes.found, members, replicas, self._env.rng, level))
        self._membership.adopt(
            await self._agreed(topology, list(founders)) if len(founders) > 1 else topology
        )

    async def _rest_of_their_hosts(self, founders: list[Greeting]) -> list[Greeting]:
        known = {greeting.member.address for greeting in founders}
        answers = await self._greet([at for it in founders for at in it.host_addresses if at not in known])
        if silent := [f"{at} ({it})" for at, it in answers.items() if not isinstance(it, Greeting)]:
            raise ChangeRefused(f"waiting for {', '.join(silent)}")
        return [answer for answer in answers.values() if isinstance(answer, Greeting)]

    async def _agreed(self, own: Topology, founders: list[str]) -> Topology:
        """A topology that any founder has accepted may be in use, so the latest such one goes first."""
        self._round += 1
        ballot = (self._round, self._env.rng.getrandbits(63))
        promises = await self._poll(founders, PREPARE_FOUNDING, Prepare(ballot), ballot)
        value = max(promises, key=lambda promise: promise.accepted).value or own.encode()
        await self._poll(founders, ACCEPT_FOUNDING, Accept(ballot, value), ballot)
        return Topology.decode(value)

    async def _poll(
        self, founders: list[str], method: Method[Request, VoterReply], request: Request, ballot: Ballot
    ) -> list[VoterReply]:
        replies = await together(*(self._peers.ask(address, method, request) for address in founders))
        self._round = max(self._round, *(reply.promised[0] for reply in replies))
        if any(reply.promised != ballot for reply in replies):
            raise ChangeRefused("waiting for another node that is founding the cluster")
        return replies

    def _on_hello(self, _: Message) -> bytes:
        return msgspec.msgpack.encode(self._greeting())

    def _greeting(self) -> Greeting:
        wishes, cluster_id = self._wishes, self._membership.topology.cluster_id
        return Greeting(
            self._me, cluster_id, wishes.replicas, self._founders, wishes.level, wishes.host_addresses
        )

    def _on_prepare(self, prepare: Prepare) -> VoterReply:
        return self._once_saved(self._open_vote().promise(prepare))

    def _on_accept(self, accept: Accept) -> VoterReply:
        return self._once_saved(self._open_vote().accept(accept))

    def _once_saved(self, reply: VoterReply) -> VoterReply:
        self._state.save("founding", msgspec.msgpack.encode(self._vote))
        return reply

    def _forget_the_vote(self, previous: Topology) -> None:
        """It is as large as the topology. That is saved first, so a crash cannot lose both."""
        if not previous.cluster_id and self._vote.value:
            asyncio.get_running_loop().call_soon(self._state.save, "founding", b"")

    def _open_vote(self) -> Vote:
        if self._membership.topology.cluster_id:
            raise CallFailed(Reason.OTHER_CLUSTER, "it is in a cluster already")
        return self._vote


def _check_they_fit(greetings: list[Greeting]) -> None:
    if len({greeting.member.name for greeting in greetings}) < len(greetings):
        raise ChangeRefused("two nodes of --join have the same --name")
    if len({greeting.member.address for greeting in greetings}) < len(greetings):
        raise ChangeRefused("two nodes of --join advertise the same address; give each its own")
    if len({greeting.replicas for greeting in greetings} - {None}) > 1:
        raise ChangeRefused("the nodes of --join were given different --replicas")
