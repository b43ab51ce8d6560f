"""Decides each epoch by one instance of Paxos among the voters of the epoch before."""

import asyncio
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from cluster.errors import CallFailed, NoMajority
from cluster.membership.spread import TopologySpread
from cluster.membership.view import Membership
from cluster.placement.ring import NodeId
from cluster.placement.topology import Topology
from cluster.placement.transfers import majority
from cluster.ports import Environment, StateStore
from cluster.rpc.peers import Method, Peers

Ballot = tuple[int, NodeId]

PREPARE = Method("prepare", tuple[Ballot], fenced=True, durable=True)
ACCEPT = Method("accept", tuple[Ballot, bytes], fenced=True, durable=True)

PATIENCE_S = 6.0
BACKOFF_S = 0.25


class Vote(msgspec.Struct):
    """An acceptor's state. It is synced before any reply that depends on it."""

    epoch: int = 0
    promised: Ballot = (0, 0)
    accepted: Ballot = (0, 0)
    value: bytes = b""


class Agreement:
    def __init__(
        self,
        membership: Membership,
        peers: Peers,
        spread: TopologySpread,
        state: StateStore,
        env: Environment,
    ) -> None:
        self._membership = membership
        self._peers = peers
        self._spread = spread
        self._state = state
        self._env = env
        stored = state.load("vote")
        self._vote = msgspec.msgpack.decode(stored, type=Vote) if stored else Vote()
        self._round = 0
        self._loop = asyncio.get_running_loop()
        self._last_activity = self._loop.time()
        peers.serve(PREPARE, self._on_prepare)
        peers.serve(ACCEPT, self._on_accept)

    async def change(
        self, edit: Callable[[Topology], Topology], *, given_up: Collection[NodeId] = ()
    ) -> None:
        """Agree on `edit` of the newest topology.

        If the voters in `given_up` leave no majority, all the others must agree instead.
        """
        deadline = self._loop.time() + PATIENCE_S
        while True:
            current = self._membership.topology
            edited = await self._env.offload(partial(edit, current))
            if edited is current:
                return
            proposal = replace(edited, epoch=current.epoch + 1).encode()
            voters = [voter for voter in current.voters if voter not in given_up]
            needed = min(majority(len(current.voters)), len(voters))
            decided = await self._propose(current.epoch, proposal, voters, needed) if voters else None
            if decided:
                self._spread.announce(Topology.decode(decided))
                if decided == proposal:
                    return
            if self._loop.time() > deadline or self._membership.removed:
                raise NoMajority(f"{needed} of the {len(current.voters)} members must agree, and fewer did")
            if not decided:
                await asyncio.sleep(self._env.rng.random() * BACKOFF_S)

    async def close_open_vote(self) -> None:
        """Have a half-agreed change decided now, instead of by surprise with the next one."""
        topology, vote = self._membership.topology, self._current_vote()
        if vote.value and self._loop.time() - self._last_activity > PATIENCE_S:
            voters = list(topology.voters)
            if decided := await self._propose(topology.epoch, vote.value, voters, majority(len(voters))):
                self._spread.announce(Topology.decode(decided))

    async def _propose(self, epoch: int, value: bytes, voters: list[NodeId], needed: int) -> bytes | None:
        self._round += 1
        # The random part keeps a ballot from being used twice, even across a restart.
        ballot = (self._round, self._env.rng.getrandbits(63))
        promises = await self._poll(voters, needed, PREPARE, (ballot,), epoch)
        if not promises:
            return None
        value = max(promises)[1] or value
        return value if await self._poll(voters, needed, ACCEPT, (ballot, value), epoch) else None

    async def _poll(
        self, voters: list[NodeId], needed: int, method: Method, args: tuple[Any, ...], epoch: int
    ) -> list[tuple[Ballot, bytes]]:
        """What `needed` voters that granted the ballot had accepted before; nothing if too few did."""
        granted: list[tuple[Ballot, bytes]] = []
        denied = 0
        decided = asyncio.Event()

        def on_reply(_: NodeId, failure: CallFailed | None, result: Any) -> None:
            nonlocal denied
            if not failure and result[0] == args[0]:
                granted.append(result[1:])
            else:
                denied += 1
                self._round = max(self._round, 0 if failure else result[0][0])
            if len(granted) >= needed or denied > len(voters) - needed:
                decided.set()

        for voter in voters:
            self._peers.call(voter, method, args, on_reply, epoch)
        await decided.wait()
        return granted if len(granted) >= needed else []

    def _on_prepare(self, ballot: Ballot) -> tuple[Ballot, Ballot, bytes]:
        vote, self._last_activity = self._current_vote(), self._loop.time()
        vote.promised = max(vote.promised, ballot)
        self._state.save("vote", msgspec.msgpack.encode(vote))
        return vote.promised, vote.accepted, vote.value

    def _on_accept(self, ballot: Ballot, value: bytes) -> tuple[Ballot, Ballot, bytes]:
        vote = self._current_vote()
        if ballot >= vote.promised:
            vote.promised, vote.accepted, vote.value = ballot, ballot, value
            self._state.save("vote", msgspec.msgpack.encode(vote))
        return vote.promised, vote.accepted, b""

    def _current_vote(self) -> Vote:
        if self._vote.epoch != self._membership.topology.epoch:
            self._vote = Vote(self._membership.topology.epoch)
        return self._vote
