"""Puts one question to the owners of many keys, until each key has its quorum.

The operations that have gathered make one round. Each peer gets one call with all its keys, so the cost of
an operation does not grow with the cluster. Each key is counted by a tally of its own.

Nothing is sent for an operation after its deadline, and no later answer counts. Purging and mending
rely on that.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, Protocol, TypeVar

from cluster.errors import CallFailed, Reason
from cluster.membership.mesh import Mesh
from cluster.placement.ring import NodeId
from cluster.rpc.methods import Method, Reply, Request
from cluster.rpc.peers import ANYONE
from kvstore.model.problems import NotReady, Problem
from kvstore.model.stats import Stats
from kvstore.replication.cadence import Cadence, FirstRoundCadence, Wave
from kvstore.replication.quorum import Needs, Placements, Quorum
from kvstore.replication.tally import Answer, Tally

HEDGE_S = 0.05  # After this, every owner is asked.
STAND_IN_S = 0.3  # After this, and again after each further wait as long, more stand-ins are.
RETRY_S = 0.05
EPOCH_RETRIES = 6
CALL_OPERATIONS = 500
CALL_BYTES = 96 << 10  # Twice this, with its keys, still travels whole.


class Keyed(Protocol):
    """What a round needs of an operation."""

    cell: int
    quorum: Quorum
    deadline: float
    size: int
    wave: Wave | None

    def conclude(self, outcome: Problem) -> None: ...


Op = TypeVar("Op", bound=Keyed)

# For each key of a call, an answer or a refusal. A list that is too short leaves the rest to another call.
Answers = Sequence[Answer | CallFailed]


@dataclass(slots=True)
class Call(Generic[Op, Answer]):
    """The operations about which a round asks one node."""

    node: NodeId
    operations: list[Op]
    in_place_of: tuple[NodeId, ...]  # Empty for an owner. For a stand-in, the owners that it replaces.
    on_answers: Callable[[NodeId, Answers[Answer] | CallFailed], None]
    epoch: int
    deadline: float


class Step(ABC, Generic[Op, Answer]):
    """One kind of round: what is asked, and what follows from the answers."""

    asks_every_owner = False
    cadence: type[Cadence] = FirstRoundCadence

    def __init__(self, mesh: Mesh, stats: Stats) -> None:
        self.mesh = mesh
        self.stats = stats
        self.usual_choices: dict[Needs, tuple[NodeId, ...]] = {}  # Whom to ask while all owners respond.
        self._queue: list[Op] = []
        self._cadence = self.cadence(mesh.loop, self._start_round)
        self._placements = Placements(mesh.membership.topology, mesh.membership.me.id)

    @abstractmethod
    def ask(self, call: Call[Op, Answer]) -> None:
        """Build the request for one node, and `send` it."""

    def send(
        self,
        call: Call[Op, Answer],
        method: Method[Request, Reply],
        request: Request,
        answers_in: Callable[[Reply], Answers[Answer]],
    ) -> None:
        # The type is in quotes, or each call would build it.
        def on_reply(node: NodeId, reply: "Reply | CallFailed") -> None:
            call.on_answers(node, reply if isinstance(reply, CallFailed) else answers_in(reply))

        self.mesh.peers.call(call.node, method, request, on_reply, call.epoch, call.deadline)

    @abstractmethod
    def decided(self, tallies: list[Tally[Op, Answer]]) -> None:
        """Act on the answers for keys that have reached their quorum."""

    def missed(self, owner: NodeId, operations: list[Op]) -> None:
        """Act on an owner that will never get these operations. It needs `asks_every_owner`."""

    def failure(self, tally: Tally[Op, Answer]) -> Problem:
        """The outcome of an operation that did not get its quorum."""
        return tally.failure()

    def refusal(self, obstacle: str) -> Problem:
        """The outcome of an operation whose round cannot start, as this node is no longer a member."""
        return NotReady(obstacle)

    def submit(self, operation: Op) -> None:
        self._queue.append(operation)
        self._cadence.add(operation)

    def retry(self, operation: Op, problem: Problem) -> None:
        """Submit the operation again shortly, or end it with `problem` if its time is up."""
        if self.mesh.loop.time() + 2 * RETRY_S < operation.deadline:
            self.stats.retries += 1
            self.mesh.loop.call_later(RETRY_S, self.submit, operation)
        else:
            operation.conclude(problem)

    def _start_round(self) -> None:
        operations, self._queue = self._queue, []
        membership = self.mesh.membership
        if obstacle := membership.why_not_ready():
            for operation in operations:
                operation.conclude(self.refusal(obstacle))
            return
        if self._placements.topology is not membership.topology:
            self._placements, self.usual_choices = Placements(membership.topology, membership.me.id), {}
        Round(self, self._placements).start(operations)


class Round(Generic[Op, Answer]):
    """Asks for one batch of operations, and asks more nodes as calls fail or run late."""

    def __init__(self, step: Step[Op, Answer], placements: Placements) -> None:
        self._step = step
        self._mesh = step.mesh
        self._placements = placements
        self._topology = placements.topology
        self._tallies: list[Tally[Op, Answer]] = []
        self._open = 0
        self._left_over: list[Op] = []  # Cut off from a reply that was full. They start again afterwards.
        self._first_deadline = self._last_deadline = 0.0
        self._hedged = False
        self._next_step_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def start(self, operations: list[Op]) -> None:
        needs_of, tallies = self._placements.needs, self._tallies
        first_asked: dict[Needs, tuple[NodeId, ...]] = {}
        by_owner: dict[NodeId, list[Tally[Op, Answer]]] = defaultdict(list)
        responsive: set[NodeId] = set()
        unusual = []
        for operation in operations:
            needs = needs_of(operation.cell, operation.quorum)
            asked = first_asked.get(needs)
            if asked is None:
                asked = first_asked[needs] = self._usual_choice(operation.cell, needs, responsive)
            tally: Tally[Op, Answer] = Tally(operation, operation.cell, needs, asked)
            tallies.append(tally)
            for node in asked:
                by_owner[node].append(tally)
            if not asked:
                unusual.append(tally)
        deadlines = [operation.deadline for operation in operations]
        self._open, self._first_deadline, self._last_deadline = len(tallies), min(deadlines), max(deadlines)
        now = self._mesh.loop.time()
        if now >= self._first_deadline:
            self._end_the_overdue(now)
            by_owner = {node: [t for t in its if t.is_open] for node, its in by_owner.items()}
        for node, its in by_owner.items():
            self._call(node, its, ())
        if unusual:
            self._ask_more(unusual, self._first_owners)
        if self._open:
            self._next_step_at = now + HEDGE_S
            self._set_timer()

    def _usual_choice(self, cell: int, needs: Needs, responsive: set[NodeId]) -> tuple[NodeId, ...]:
        """Whom to ask for any key with these needs; nobody, if that takes stand-ins, which vary by key."""
        for node in needs.placement.owners:
            if node not in responsive and self._mesh.is_responsive(node):
                responsive.add(node)
        all_respond = responsive.issuperset(needs.placement.owners)
        if all_respond and (known := self._step.usual_choices.get(needs)):
            return known
        sample: Tally[None, Answer] = Tally(None, cell, needs)
        sample.choose(self._mesh, self._first_owners(needs))
        choice = () if sample.stand_ins else sample.asked
        if all_respond:
            self._step.usual_choices[needs] = choice
        return choice

    def _first_owners(self, needs: Needs) -> Sequence[NodeId]:
        is_down = self._mesh.is_down
        return [n for n in needs.placement.owners if not is_down(n)] if self._step.asks_every_owner else ()

    def _ask_more(self, tallies: list[Tally[Op, Answer]], also: Callable[[Needs], Sequence[NodeId]]) -> None:
        calls: dict[tuple[NodeId, tuple[NodeId, ...]], list[Tally[Op, Answer]]] = defaultdict(list)
        for tally in tallies:
            if not tally.is_open:
                continue
            for node in tally.choose(self._mesh, also(tally.needs)):
                calls[node, _in_place_of(tally) if node in tally.stand_ins else ()].append(tally)
            if not tally.awaited:
                self._fail(tally)
        for (node, in_place_of), its in calls.items():
            self._call(node, its, in_place_of)

    def _call(
        self, node: NodeId, tallies: list[Tally[Op, Answer]], in_place_of: tuple[NodeId, ...], tries: int = 0
    ) -> None:
        epoch = self._topology.epoch
        for part in _bounded(tallies):
            on_answers = partial(self._on_answers, part, in_place_of, tries)
            operations = [tally.subject for tally in part]
            self._step.ask(Call(node, operations, in_place_of, on_answers, epoch, self._last_deadline))

    def _on_answers(
        self,
        tallies: list[Tally[Op, Answer]],
        in_place_of: tuple[NodeId, ...],
        tries: int,
        node: NodeId,
        answers: Answers[Answer] | CallFailed,
    ) -> None:
        if self._open and (now := self._mesh.loop.time()) >= self._first_deadline:
            self._end_the_overdue(now)
        if isinstance(answers, CallFailed):
            if answers.reason == Reason.OTHER_EPOCH and tries < EPOCH_RETRIES and self._open:
                again = partial(self._ask_again, node, tallies, in_place_of, tries + 1, answers)
                self._mesh.spread.agree_with(node).add_done_callback(again)
            else:
                self._on_failures(node, [(tally, answers) for tally in tallies])
            return
        met, refused = [], []
        for tally, answer in zip(tallies, answers, strict=False):
            if isinstance(answer, CallFailed):
                refused.append((tally, answer))
            elif tally.record(node, answer):
                met.append(tally)
        if met:
            self._decide(met)
        for tally in tallies[len(answers) :]:
            if tally.is_open:
                self._left_over.append(tally.subject)
                self._close(tally)
        if refused:
            self._on_failures(node, refused)

    def _decide(self, tallies: list[Tally[Op, Answer]]) -> None:
        self._count_closed(len(tallies))
        try:
            self._step.decided(tallies)
        except BaseException:
            for tally in tallies:
                tally.subject.conclude(NotReady("the node failed; try another"))
            raise
        if self._step.asks_every_owner:
            self._report_missed(tallies)

    def _on_failures(self, node: NodeId, failures: list[tuple[Tally[Op, Answer], CallFailed]]) -> None:
        if self._step.asks_every_owner:
            ended = [
                t.subject
                for t, _ in failures
                if not t.is_open and t.answers and node in t.needs.placement.owners
            ]
            if ended:
                self._step.missed(node, ended)
        for tally, failure in failures:
            if tally.is_open:
                tally.record_failure(node, failure)
        if self._is_current():
            self._ask_more([tally for tally, _ in failures], lambda _: ())

    def _ask_again(
        self,
        node: NodeId,
        tallies: list[Tally[Op, Answer]],
        in_place_of: tuple[NodeId, ...],
        tries: int,
        failure: CallFailed,
        _exchange: object,
    ) -> None:
        self._is_current()
        self._on_failures(node, [(tally, failure) for tally in tallies if not tally.is_open])
        self._call(node, [tally for tally in tallies if tally.is_open], in_place_of, tries)

    def _on_timer(self) -> None:
        if self._is_current() and self._mesh.loop.time() >= self._next_step_at:
            hedging, self._hedged = not self._hedged, True
            self._next_step_at = self._mesh.loop.time() + (STAND_IN_S - HEDGE_S if hedging else STAND_IN_S)
            self._restart_the_left_over()
            self._tallies = [tally for tally in self._tallies if tally.is_open]
            for tally in () if hedging else self._tallies:
                tally.give_up_on_the_late()
            self._ask_more(self._tallies, lambda needs: needs.placement.owners)
        if self._open:
            self._set_timer()

    def _set_timer(self) -> None:
        self._timer = self._mesh.loop.call_at(
            min(self._next_step_at, self._first_deadline) + 0.001, self._on_timer
        )

    def _is_current(self) -> bool:
        """Whether there is still anything to ask. If the topology has changed, the new owners are asked."""
        if self._open and (now := self._mesh.loop.time()) >= self._first_deadline:
            self._end_the_overdue(now)
        if self._open and self._mesh.membership.topology is not self._topology:
            for tally in self._tallies:
                if tally.is_open:
                    tally.answers = {}
                    self._step.stats.retries += 1
                    self._step.submit(tally.subject)
                    self._close(tally)
        return bool(self._open)

    def _end_the_overdue(self, now: float) -> None:
        for tally in self._tallies:
            if tally.is_open and tally.subject.deadline <= now:
                self._fail(tally)
        self._first_deadline = min((t.subject.deadline for t in self._tallies if t.is_open), default=0)

    def _fail(self, tally: Tally[Op, Answer]) -> None:
        self._close(tally)
        self._step.stats.quorum_failures += 1
        tally.subject.conclude(self._step.failure(tally))
        if self._step.asks_every_owner and tally.answers:
            self._report_missed([tally])

    def _report_missed(self, tallies: list[Tally[Op, Answer]]) -> None:
        by_owner: dict[NodeId, list[Op]] = defaultdict(list)
        for tally in tallies:
            if tally.failures or tally.stand_ins or len(tally.asked) != len(tally.needs.placement.owners):
                for owner in tally.missed:
                    by_owner[owner].append(tally.subject)
        for owner, operations in by_owner.items():
            self._step.missed(owner, operations)

    def _close(self, tally: Tally[Op, Answer]) -> None:
        tally.is_open = False
        self._count_closed(1)

    def _count_closed(self, count: int) -> None:
        self._open -= count
        if not self._open:
            if self._timer:
                self._timer.cancel()
            self._tallies, self._timer = [], None
            self._restart_the_left_over()

    def _restart_the_left_over(self) -> None:
        while self._left_over:
            self._step.submit(self._left_over.pop(0))


def _in_place_of(tally: Tally[Op, Answer]) -> tuple[NodeId, ...]:
    """The owners that a stand-in keeps hints for. In place of a removed one, that is whoever comes next."""
    return tuple(node for node in tally.needs.placement.owners if node not in tally.answers) or (ANYONE,)


def _bounded(tallies: list[Tally[Op, Answer]]) -> Iterator[list[Tally[Op, Answer]]]:
    """Split tallies into calls. A large operation goes alone, as it travels in pieces and may wait."""
    part: list[Tally[Op, Answer]] = []
    size = 0
    for tally in tallies:
        if tally.subject.size >= CALL_BYTES:
            yield [tally]
            continue
        part.append(tally)
        size += tally.subject.size
        if size >= CALL_BYTES or len(part) >= CALL_OPERATIONS:
            yield part
            part, size = [], 0
    if part:
        yield part
