"""The three rounds of one attempt to change a key. Many keys share each call, as in plain requests."""

import asyncio
from collections.abc import Sequence
from typing import TypeVar

from cluster.membership.mesh import Mesh
from kvstore.atomic.acceptor import ACCEPT, COMMIT, PREPARE, Accept, Commit, Prepare, Promise
from kvstore.model.problems import Problem
from kvstore.model.stats import Stats
from kvstore.replication.cadence import LaterRoundCadence
from kvstore.replication.operations import Operation
from kvstore.replication.quorum import LINEARIZABLE
from kvstore.replication.rounds import Answers, Call, Step
from kvstore.replication.tally import Tally
from kvstore.storage.damage import refusal

T = TypeVar("T")


class Attempt(Operation[bool]):
    """One ballot for one key. Its outcome says whether it was committed, or lost to a rival."""

    __slots__ = ("ballot", "record", "watermark")

    def __init__(self, key: bytes, deadline: float, ballot: int, watermark: int) -> None:
        Operation.__init__(self, key, LINEARIZABLE, deadline)
        self.ballot = ballot
        self.watermark = watermark  # Owners raise theirs to this before they promise.
        self.record = b""  # What the next round carries.

    def carry(self, record: bytes) -> None:
        self.record, self.size = record, len(record)


class AwaitedStep(Step[Attempt, T]):
    """A round whose answers the proposer waits for."""

    def __init__(self, mesh: Mesh, stats: Stats) -> None:
        super().__init__(mesh, stats)
        self._answers: dict[Attempt, asyncio.Future[list[T]]] = {}

    async def run(self, attempt: Attempt) -> list[T]:
        """The answers of a majority. Raises the `Problem` that kept it from answering."""

        def on_failure(problem: bool | Problem) -> None:
            if isinstance(problem, Problem) and not answers.done():
                answers.set_exception(problem.copy())

        answers: asyncio.Future[list[T]] = self.mesh.loop.create_future()
        self._answers[attempt] = answers
        attempt.on_done = on_failure
        self.submit(attempt)
        try:
            return await answers
        finally:
            del self._answers[attempt]

    def decided(self, tallies: list[Tally[Attempt, T]]) -> None:
        for tally in tallies:
            if (answers := self._answers.get(tally.subject)) and not answers.done():
                answers.set_result(list(tally.answers.values()))


class Preparing(AwaitedStep[Promise]):
    """Asks owners to refuse lower ballots from now on, and for their records."""

    def ask(self, call: Call[Attempt, Promise]) -> None:
        ballots = [(attempt.position, attempt.ballot) for attempt in call.operations]
        prepare = Prepare(ballots, max(attempt.watermark for attempt in call.operations))
        self.send(call, PREPARE, prepare, _answers_in)


class Accepting(AwaitedStep[int]):
    """Has owners sync a proposal into their slots. Each answers with a rival's ballot, or 0."""

    cadence = LaterRoundCadence

    def ask(self, call: Call[Attempt, int]) -> None:
        ballots = [(attempt.position, attempt.ballot) for attempt in call.operations]
        accept = Accept(ballots, [attempt.record for attempt in call.operations])
        self.send(call, ACCEPT, accept, _answers_in)


class Committing(Step[Attempt, int]):
    """Has owners sync a chosen state into their records. One that misses it gets it by anti-entropy."""

    asks_every_owner = True
    cadence = LaterRoundCadence

    def ask(self, call: Call[Attempt, int]) -> None:
        rows = [(attempt.position, attempt.record) for attempt in call.operations]
        proposer = self.mesh.membership.me.id if call.operations[0].ballot else 0
        self.send(call, COMMIT, Commit(rows, proposer), _answers_in)

    def decided(self, tallies: list[Tally[Attempt, int]]) -> None:
        for tally in tallies:
            tally.subject.conclude(True)


def _answers_in(reply: Sequence[T | None]) -> Answers[T]:
    return [refusal() if it is None else it for it in reply]
