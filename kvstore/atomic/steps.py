"""The three rounds of one attempt to change a key. Many keys share each call, as in plain requests."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from cluster.errors import CallFailed
from cluster.membership.mesh import Mesh
from cluster.placement.ring import NodeId
from kvstore.atomic.acceptor import ACCEPT, COMMIT, PREPARE, Accept, Prepare, Promise
from kvstore.model.stats import Stats
from kvstore.replication.cadence import LaterRoundCadence
from kvstore.replication.calls import Rows
from kvstore.replication.operations import Operation
from kvstore.replication.quorum import LINEARIZABLE
from kvstore.replication.rounds import OnAnswers, Step
from kvstore.replication.tally import Tally
from kvstore.storage.damage import refusal

T = TypeVar("T")


class Attempt(Operation[bool]):
    """One ballot for one key. Its outcome says whether it was committed, or lost to a rival."""

    __slots__ = ("ballot", "on_accepted", "on_promised", "record", "watermark")

    on_promised: Callable[["Attempt", list[Promise]], None]
    on_accepted: Callable[["Attempt"], None]

    def __init__(self, key: bytes, deadline: float, ballot: int, watermark: int) -> None:
        Operation.__init__(self, key, LINEARIZABLE, deadline)
        self.ballot = ballot
        self.watermark = watermark  # Owners raise theirs to this before they promise.
        self.record = b""  # What is to be accepted, and then what is to be committed.


def _pass_on(on_answers: OnAnswers[T], node: NodeId, reply: Sequence[T | None] | CallFailed) -> None:
    on_answers(
        node, reply if isinstance(reply, CallFailed) else [refusal() if it is None else it for it in reply]
    )


class Preparing(Step[Attempt, Promise]):
    def ask(
        self,
        node: NodeId,
        operations: list[Attempt],
        in_place_of: tuple[NodeId, ...],
        on_answers: OnAnswers[Promise],
        epoch: int,
        deadline: float,
    ) -> None:
        ballots = [(attempt.position, attempt.ballot) for attempt in operations]
        prepare = Prepare(ballots, max(attempt.watermark for attempt in operations))
        self.mesh.peers.call(node, PREPARE, prepare, partial(_pass_on, on_answers), epoch, deadline)

    def decided(self, tallies: list[Tally[Attempt, Promise]]) -> None:
        for tally in tallies:
            tally.subject.on_promised(tally.subject, list(tally.answers.values()))


class Accepting(Step[Attempt, int]):
    cadence = LaterRoundCadence

    def __init__(self, mesh: Mesh, stats: Stats, on_rival: Callable[[int], None]) -> None:
        super().__init__(mesh, stats)
        self._on_rival = on_rival

    def ask(
        self,
        node: NodeId,
        operations: list[Attempt],
        in_place_of: tuple[NodeId, ...],
        on_answers: OnAnswers[int],
        epoch: int,
        deadline: float,
    ) -> None:
        accept = Accept([(it.position, it.ballot) for it in operations], [it.record for it in operations])
        self.mesh.peers.call(node, ACCEPT, accept, partial(_pass_on, on_answers), epoch, deadline)

    def decided(self, tallies: list[Tally[Attempt, int]]) -> None:
        for tally in tallies:
            if rival := max(tally.answers.values()):
                self._on_rival(rival)
                tally.subject.conclude(False)
            else:
                tally.subject.on_accepted(tally.subject)


class Committing(Step[Attempt, int]):
    """An owner that misses a commit gets it by anti-entropy, or with the key's next one."""

    asks_every_owner = True
    cadence = LaterRoundCadence

    def ask(
        self,
        node: NodeId,
        operations: list[Attempt],
        in_place_of: tuple[NodeId, ...],
        on_answers: OnAnswers[int],
        epoch: int,
        deadline: float,
    ) -> None:
        rows = Rows([(attempt.position, attempt.record) for attempt in operations])
        self.mesh.peers.call(node, COMMIT, rows, partial(_pass_on, on_answers), epoch, deadline)

    def decided(self, tallies: list[Tally[Attempt, int]]) -> None:
        for tally in tallies:
            tally.subject.conclude(True)
