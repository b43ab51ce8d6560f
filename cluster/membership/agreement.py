"""Decides each epoch by one instance of Paxos among the voters of the epoch before.

Every edit of the topology passes through `Agreement.change`, and so meets the rule for a safe one.
"""

import asyncio
from collections.abc import Callable, Collection
from functools import partial
from typing import Annotated

import msgspec

from cluster.errors import CallFailed, NoMajority, Reason, UnsafeChange
from cluster.membership.mesh import Mesh
from cluster.placement import safety
from cluster.placement.ring import NodeId, majority
from cluster.placement.topology import Topology
from cluster.ports import Environment, StateStore
from cluster.rpc.methods import Message, Method, Request

Ballot = tuple[int, NodeId]
# A round is bounded on arrival, so that the next one can still be encoded.
_SentBallot = tuple[Annotated[int, msgspec.Meta(le=1 << 62)], NodeId]
Edit = Callable[[Topology], Topology]

PATIENCE_S = 6.0
BACKOFF_S = 0.25


class Prepare(Message):
    ballot: _SentBallot


class Accept(Message):
    ballot: _SentBallot
    value: bytes


class VoterReply(Message):
    """A voter's answer. It has granted a ballot if that is the one that it has promised."""

    promised: Ballot
    accepted: Ballot
    value: bytes


PREPARE = Method("prepare", Prepare, VoterReply, same_epoch=True, durable=True)
ACCEPT = Method("accept", Accept, VoterReply, same_epoch=True, durable=True)


class Vote(msgspec.Struct):
    """A voter's state. It is synced before any reply that depends on it."""

    epoch: int = 0
    promised: Ballot = (0, 0)
    accepted: Ballot = (0, 0)
    value: bytes = b""

    def promise(self, prepare: Prepare) -> VoterReply:
        self.promised = max(self.promised, prepare.ballot)
        return VoterReply(self.promised, self.accepted, self.value)

    def accept(self, accept: Accept) -> VoterReply:
        try:  # Every later proposal would have to carry on a value that nobody can read.
            Topology.decode(accept.value)
        except ValueError as error:
            raise CallFailed(Reason.BAD_CALL, str(error)) from error
        if accept.ballot >= self.promised:
            self.promised, self.accepted, self.value = accept.ballot, accept.ballot, accept.value
        return VoterReply(self.promised, self.accepted, b"")


class Agreement:
    """This node's part in deciding topologies, both as a proposer and as a voter."""

    def __init__(self, mesh: Mesh, state: StateStore, env: Environment) -> None:
        self._membership, self._peers, self._spread = mesh.membership, mesh.peers, mesh.spread
        self._state = state
        self._env = env
        stored = state.load("vote")
        self._vote = msgspec.msgpack.decode(stored, type=Vote) if stored else Vote()
        self._round = 0
        self._loop = mesh.loop
        self._last_activity = self._loop.time()
        self.proposals_adopted = 0  # Other proposers' values that this node has carried on.
        self._peers.serve(PREPARE, self._on_prepare)
        self._peers.serve(ACCEPT, self._on_accept)

    @property
    def vote(self) -> Vote:
        return self._current_vote()

    def take_over(self, other: Vote) -> None:
        """Stand by another voter's promise and value, since this one may have shared and forgotten them."""
        vote = self._current_vote()
        if other.epoch == vote.epoch:
            vote.promised = max(vote.promised, other.promised)
            vote.accepted, vote.value = max((vote.accepted, vote.value), (other.accepted, other.value))
            self._save(vote)

    async def change(self, edit: Edit, *, force: bool = False, given_up: Collection[NodeId] = ()) -> None:
        """Agree on `edit` of the newest topology. Raises `UnsafeChange` for an unsafe one, unless forced.

        If the voters in `given_up` leave no majority, all the others must agree instead.
        """
        deadline = self._loop.time() + PATIENCE_S
        while True:
            current = self._membership.topology
            proposal = await self._env.offload(partial(_proposal, edit, current, force))
            if proposal is None:
                return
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
        promises = await self._poll(voters, needed, PREPARE, Prepare(ballot), ballot, epoch)
        if not promises:
            return None
        value = self._value_to_propose(promises, value)
        return (
            value if await self._poll(voters, needed, ACCEPT, Accept(ballot, value), ballot, epoch) else None
        )

    def _value_to_propose(self, promises: list[VoterReply], own: bytes) -> bytes:
        """A value that any voter has accepted may already be decided, so the latest such one goes first."""
        value = max(promises, key=lambda promise: promise.accepted).value or own
        self.proposals_adopted += value != own
        return value

    async def _poll(
        self,
        voters: list[NodeId],
        needed: int,
        method: Method[Request, VoterReply],
        request: Request,
        ballot: Ballot,
        epoch: int,
    ) -> list[VoterReply]:
        """The answers of `needed` voters that granted the ballot; nothing if too few did."""
        granted: list[VoterReply] = []
        denied = 0
        decided = asyncio.Event()

        def on_reply(_: NodeId, reply: VoterReply | CallFailed) -> None:
            nonlocal denied
            if isinstance(reply, CallFailed):
                denied += 1
            elif reply.promised == ballot:
                granted.append(reply)
            else:
                denied += 1
                self._round = max(self._round, reply.promised[0])
            if len(granted) >= needed or denied > len(voters) - needed:
                decided.set()

        for voter in voters:
            self._peers.call(voter, method, request, on_reply, epoch)
        await decided.wait()
        return granted if len(granted) >= needed else []

    def _on_prepare(self, prepare: Prepare) -> VoterReply:
        vote, self._last_activity = self._current_vote(), self._loop.time()
        reply = vote.promise(prepare)
        self._save(vote)
        return reply

    def _on_accept(self, accept: Accept) -> VoterReply:
        reply = (vote := self._current_vote()).accept(accept)
        self._save(vote)
        return reply

    def _save(self, vote: Vote) -> None:
        self._state.save("vote", msgspec.msgpack.encode(vote))

    def _current_vote(self) -> Vote:
        if self._vote.epoch != self._membership.topology.epoch:
            self._vote = Vote(self._membership.topology.epoch)
        return self._vote


def _proposal(edit: Edit, current: Topology, force: bool) -> bytes | None:
    edited = edit(current)
    if edited is current:
        return None
    if not force and (risks := safety.risks(current, edited)):
        raise UnsafeChange(" and ".join(risks))
    epoch = max(edited.epoch, current.epoch + 1)
    if force and (loss := safety.write_loss(current, edited, epoch)):
        edited = msgspec.structs.replace(edited, last_write_loss=loss)
    return edited.as_epoch(epoch).encode()
