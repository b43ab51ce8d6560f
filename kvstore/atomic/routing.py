"""Takes an atomic operation to the first owner of its key that responds, so that proposers rarely duel.

Any other owner first tries a key that is quiet itself, which saves the hop. Safety does not rest on that. But
a change that an owner may have got is run nowhere else, unless it is repeatable.
"""

import asyncio
from functools import partial
from types import NoneType

from cluster.errors import CallFailed, Reason
from cluster.membership.mesh import Mesh
from cluster.placement.ring import NodeId, key_at
from cluster.rpc.methods import NOTHING, Message, Method
from kvstore.atomic.operation import Atomic, FirstTry
from kvstore.atomic.proposer import Proposer
from kvstore.model.changes import Change, Effect, Packed
from kvstore.model.problems import Problem, QuorumFailed, maybe_applied
from kvstore.replication.calls import Position
from kvstore.replication.quorum import LINEARIZABLE

PROBE_AFTER_S = 0.3
READ_PATIENCE_S = 0.1  # A read is safe to run twice, so it waits no longer for an owner that may be stuck.
CLOCK_MARGIN_S = 0.5  # Nodes may differ by this much in the time that they agree on.
GRACE_S = 0.25  # Lets the owner's own account of a failure arrive.

_NEVER_RAN = (Reason.BUSY, Reason.WRONG_NODE, Reason.OTHER_CLUSTER, Reason.REMOVED, Reason.BAD_CALL)


class Forward(Message):
    """Asks an owner to run a change."""

    position: Position
    change: Packed
    quorum_size: int
    stale_at_ms: int  # In the cluster's time, or 0. An owner that was frozen until then leaves it undone.
    first_try: FirstTry | None = None


class Failure(Message):
    """A `QuorumFailed` on its way back."""

    cause: str
    remedy: str
    facts: dict[str, object]


class ForwardReply(Message):
    """What came of a `Forward`. With neither part, the owner has not taken the change."""

    effect: Effect | None = None
    failure: Failure | None = None


APPLY_CHANGE = Method("apply_change", Forward, ForwardReply, timeout_s=GRACE_S)
# What a node of level 2 sends during an upgrade. It is told to run its operation itself.
RUN_ATOMIC = Method("run_atomic", Message, ForwardReply, timeout_s=GRACE_S)
STILL_THERE = Method("still_there", Message, NoneType, timeout_s=0.4)


class AtomicRouter:
    """Starts atomic operations, here or at another owner, and runs those that other nodes send."""

    def __init__(self, mesh: Mesh, proposer: Proposer, timeout_s: float) -> None:
        self._mesh, self._me = mesh, mesh.membership.me.id
        self._proposer = proposer
        self._timeout_s = timeout_s
        self._sent: dict[NodeId, dict[Atomic, None]] = {}  # A node is here while it is being watched.
        mesh.peers.serve_later(APPLY_CHANGE, self._on_forwarded)
        mesh.peers.serve(RUN_ATOMIC, lambda _: ForwardReply())
        mesh.peers.serve(STILL_THERE, lambda _: None)

    def start(self, operation: Atomic) -> None:
        topology = self._mesh.membership.topology
        if (
            topology.level >= 3
            and self._me in topology.ring.owners(operation.cell)[1:]
            and not operation.change.is_read_only  # It has come to Paxos because the key is in use.
            and self._proposer.is_quiet(operation)
        ):
            operation.hand_over = self._take_to_the_first_owner
            self._proposer.start(operation)
        else:
            self._take_to_the_first_owner(operation)

    def _take_to_the_first_owner(self, operation: Atomic) -> None:
        owner, left_s = self._owner_for(operation), operation.deadline - self._mesh.loop.time()
        if owner == self._me or left_s <= 0:
            self._proposer.start(operation)
            return
        if owner not in self._sent:
            self._sent[owner] = {}
            self._mesh.loop.call_later(PROBE_AFTER_S, self._probe, owner)
        self._sent[owner][operation] = None
        if operation.change.is_read_only:  # As if the owner had then declined it.
            self._mesh.loop.call_later(READ_PATIENCE_S, self._on_reply, operation, owner, ForwardReply())
        clock = self._mesh.clock
        stale_at_ms = clock.now_ms() + int(1000 * (left_s + CLOCK_MARGIN_S)) if clock.known else 0
        change, first_try = operation.change.packed(), operation.first_try
        forward = Forward(operation.position, change, operation.quorum.size, stale_at_ms, first_try)
        on_reply = partial(self._on_reply, operation)
        self._mesh.peers.call(owner, APPLY_CHANGE, forward, on_reply, deadline=operation.deadline + GRACE_S)

    def _owner_for(self, operation: Atomic) -> NodeId:
        mesh, topology = self._mesh, self._mesh.membership.topology
        for node in topology.ring.owners(operation.cell):
            if node == self._me or (node in topology.nodes and mesh.is_responsive(node)):
                return node
        return self._me

    def _on_reply(self, operation: Atomic, owner: NodeId, reply: ForwardReply | CallFailed) -> None:
        is_given_up = self._sent.get(owner, {}).pop(operation, True)
        if isinstance(reply, ForwardReply) and reply.effect:
            operation.conclude(reply.effect)  # Also of a read that was taken back while it waited for a lock.
        elif is_given_up:
            return
        elif isinstance(reply, CallFailed) and reply.reason not in _NEVER_RAN:
            self._give_up(operation, owner, reply)
        elif isinstance(reply, ForwardReply) and reply.failure:
            operation.first_try = None  # The owner's account covers it.
            operation.conclude(QuorumFailed(reply.failure.cause, reply.failure.remedy, **reply.failure.facts))
        else:
            self._proposer.start(operation)

    def _give_up(self, operation: Atomic, owner: NodeId, failure: CallFailed) -> None:
        if operation.change.is_repeatable:
            self._proposer.start(operation)
        else:
            name = self._mesh.membership.topology.name_of(owner)
            operation.conclude(maybe_applied(f"{name}, which was to run it, fell silent ({failure})"))

    def _probe(self, owner: NodeId) -> None:
        """A frozen owner is left long before the time-out, and one that is only slow is not."""
        if self._sent[owner]:
            self._mesh.peers.call(owner, STILL_THERE, NOTHING, self._on_probed)
        else:
            del self._sent[owner]

    def _on_probed(self, owner: NodeId, failure: CallFailed | None) -> None:
        if failure:
            for operation in self._sent.pop(owner):
                self._give_up(operation, owner, failure)
        else:
            self._mesh.loop.call_later(PROBE_AFTER_S, self._probe, owner)

    def _on_forwarded(self, forward: Forward) -> "asyncio.Future[ForwardReply]":
        loop = self._mesh.loop
        reply: asyncio.Future[ForwardReply] = loop.create_future()
        if self._is_stale(forward) or forward.change.kind not in Change.kinds:
            reply.set_result(ForwardReply())
            return reply
        change = forward.change.unpacked()
        quorum = LINEARIZABLE._replace(size=forward.quorum_size)
        operation = Atomic(key_at(forward.position), quorum, loop.time() + self._timeout_s, change)
        operation.first_try = forward.first_try
        operation.on_done = lambda outcome: reply.set_result(_account_of(outcome))
        self._proposer.start(operation)
        return reply

    def _is_stale(self, forward: Forward) -> bool:
        return 0 < forward.stale_at_ms < self._mesh.clock.now_ms()


def _account_of(outcome: Effect | Problem) -> ForwardReply:
    if isinstance(outcome, QuorumFailed):
        return ForwardReply(failure=Failure(outcome.cause, outcome.remedy, outcome.facts))
    return ForwardReply(outcome if isinstance(outcome, Effect) else None)
