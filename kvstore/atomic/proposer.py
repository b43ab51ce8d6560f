"""Runs atomic operations. All that wait for a key go into one proposal, so a hot key gets faster with load.

Nothing is answered before a majority has committed the state that it saw, not even a refusal. So no read
needs to finish a proposal that it meets.
"""

from collections import deque
from functools import partial, reduce
from random import Random

from cluster.membership.mesh import Mesh
from kvstore.atomic.acceptor import Acceptor, Promise
from kvstore.atomic.steps import Accepting, Attempt, Committing, Preparing
from kvstore.model import atomic
from kvstore.model.atomic import PAST, Change, Effect
from kvstore.model.encoding import decode, encode, merge_encoded
from kvstore.model.problems import Problem, QuorumFailed, time_unknown
from kvstore.model.stats import Stats
from kvstore.model.versions import ORIGINS_KEPT, Gap, Record, Slot, open_gaps, proposed_state
from kvstore.replication.operations import Operation
from kvstore.replication.quorum import Quorum
from kvstore.service.admission import overloaded
from kvstore.storage.records import Records

WAITING_MAX = 8192
RUN_OPERATIONS_MAX = 256
BACK_OFF_S, BACK_OFF_S_MAX = 0.004, 0.1


class Atomic(Operation[Effect]):
    __slots__ = ("change",)

    def __init__(self, key: bytes, quorum: Quorum, deadline: float, change: Change) -> None:
        Operation.__init__(self, key, quorum, deadline)
        self.change = change


class _Run:
    """Some operations on one key, through as many attempts as they need."""

    __slots__ = ("deadline", "effects", "key", "operations", "proposed", "setbacks")

    def __init__(self, operations: list[Atomic]) -> None:
        self.operations = operations
        self.key = operations[0].key
        self.deadline = max(operation.deadline for operation in operations)
        self.effects: list[Effect] = []  # Those of the latest attempt.
        self.proposed: dict[int, list[Effect]] = {}  # By ballot: all that may have been accepted.
        self.setbacks = 0


class Proposer:
    def __init__(self, mesh: Mesh, acceptor: Acceptor, records: Records, stats: Stats, rng: Random) -> None:
        self._mesh, self._acceptor, self._records = mesh, acceptor, records
        self._stats, self._rng = stats, rng
        self._preparing, self._committing = Preparing(mesh, stats), Committing(mesh, stats)
        self._accepting = Accepting(mesh, stats, acceptor.hear_of)
        self._queues: dict[bytes, deque[Atomic]] = {}  # A key is here while it has a run.
        self._waiting = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._queues)

    def start(self, operation: Atomic) -> None:
        if self._waiting >= WAITING_MAX:
            self._mesh.loop.call_soon(operation.conclude, overloaded())
            return
        self._waiting += 1
        if (queue := self._queues.get(operation.key)) is None:
            queue = self._queues[operation.key] = deque()
            self._mesh.loop.call_soon(self._next_run, operation.key)
        queue.append(operation)

    def _next_run(self, key: bytes) -> None:
        queue, now = self._queues[key], self._mesh.loop.time()
        taken: list[Atomic] = []
        while queue and len(taken) < RUN_OPERATIONS_MAX:
            # A proposal has one fence, so nothing may create the key a second time.
            if taken and (_may_remove(taken[-1].change) or taken[-1].quorum != queue[0].quorum):
                break
            self._waiting -= 1
            if (operation := queue.popleft()).deadline > now:
                taken.append(operation)
            else:
                late = not_applied("the key's earlier operations took all the time")
                self._mesh.loop.call_soon(operation.conclude, late)
        if taken:
            self._attempt(_Run(taken))
        else:
            del self._queues[key]

    def _attempt(self, run: _Run) -> None:
        attempt = Attempt(run.key, run.deadline, self._acceptor.next_ballot(), self._records.watermark)
        attempt.on_promised, attempt.on_done = partial(self._on_promised, run), partial(self._on_ended, run)
        self._preparing.submit(attempt)

    def _on_promised(self, run: _Run, attempt: Attempt, promises: list[Promise]) -> None:
        if rival := max(promise.rival for promise in promises):
            self._acceptor.hear_of(rival)
            attempt.conclude(False)
            return
        copies = [promise.record for promise in promises if promise.record]
        record = decode(reduce(merge_encoded, copies) if copies else None)
        watermark = max(promise.watermark for promise in promises)
        if watermark > attempt.watermark:
            self._records.raise_watermark(watermark)
            attempt.conclude(False)
            return
        try:
            state, origins = self._proposal(run, attempt, record)
        except Problem as problem:
            attempt.conclude(problem.with_traceback(None))
            return
        slot = attempt.ballot, state.clock.last, origins
        gaps = self._gaps(record, state, attempt.watermark)
        attempt.record = encode(Record(slot=Slot(*slot, state[:3], False, gaps)))
        attempt.size = len(attempt.record)
        attempt.on_accepted = partial(self._on_accepted, run, Record(*state[:3], Slot(*slot, None, True)))
        self._propose(run, attempt)

    def _proposal(self, run: _Run, attempt: Attempt, record: Record) -> tuple[Record, tuple[int, ...]]:
        """The state to propose, and the ballots whose changes it includes. Sets the run's effects."""
        state, origins = proposed_state(record), record.slot.origins if record.slot else ()
        if earlier := self._earlier_effects(run, origins):
            run.effects = earlier
            return state, origins
        clock, changes = self._mesh.clock, [operation.change for operation in run.operations]
        if not clock.known and (
            any(c.needs_the_time for c in changes) or any(v.expires_ms for v in state.versions)
        ):
            raise time_unknown()
        result, run.effects = atomic.applied(
            state, changes, now_ms=clock.now_ms(), watermark=attempt.watermark, fence=attempt.ballot
        )
        if result is state:
            return state, origins
        run.proposed[attempt.ballot] = run.effects
        return result, (*origins, attempt.ballot)[-ORIGINS_KEPT:]

    def _gaps(self, record: Record, state: Record, watermark: int) -> tuple[Gap, ...]:
        """The dots that lie between the record and the proposed state, and that no proposer has seen."""
        if self._mesh.membership.topology.level < 3:
            return ()
        base = proposed_state(record).clock.last
        has_skipped = base[0] <= watermark < state.clock.highest
        return open_gaps(record) + ((Gap(base, watermark),) if has_skipped else ())

    def _earlier_effects(self, run: _Run, origins: tuple[int, ...]) -> list[Effect] | None:
        """An earlier attempt may have been adopted by a rival. It must then not be applied again."""
        for origin in origins:
            if origin in run.proposed:
                return run.proposed[origin]
        if run.proposed and len(origins) == ORIGINS_KEPT and origins[0] > min(run.proposed):
            raise QuorumFailed("too many other changes of the key came between")
        return None

    def _propose(self, run: _Run, attempt: Attempt) -> None:
        self._accepting.submit(attempt)

    def _on_accepted(self, run: _Run, committed: Record, attempt: Attempt) -> None:
        attempt.record, attempt.quorum = encode(committed), run.operations[0].quorum
        self._committing.submit(attempt)

    def _on_ended(self, run: _Run, outcome: bool | Problem) -> None:
        loop = self._mesh.loop
        if outcome is False:
            pause_s = self._rng.random() * min(BACK_OFF_S_MAX, BACK_OFF_S * (2**run.setbacks - 1))
            run.setbacks = min(run.setbacks + 1, 8)
            if loop.time() + pause_s < run.deadline:
                self._stats.retries += 1
                loop.call_later(pause_s, self._attempt, run)
                return
            self._stats.quorum_failures += 1
        for index, operation in enumerate(run.operations):
            ended = run.effects[index] if outcome is True else _failure(run, index, outcome)
            loop.call_soon(operation.conclude, ended)  # So that no caller's failure can block the key.
        loop.call_soon(self._next_run, run.key)


def _may_remove(change: Change) -> bool:
    return change.kind == "delete" or PAST in (change.ttl_ms, change.creation_ttl_ms)


def not_applied(cause: str, **facts: object) -> QuorumFailed:
    return QuorumFailed(f"{cause}; nothing was changed, so try again", **facts, maybe_applied=False)


def maybe_applied(cause: str, **facts: object) -> QuorumFailed:
    return QuorumFailed(f"{cause}; the operation may still take effect", **facts, maybe_applied=True)


def _failure(run: _Run, index: int, outcome: bool | Problem) -> Problem:
    problem = outcome if isinstance(outcome, Problem) else QuorumFailed("other nodes kept changing the key")
    cause = problem.detail.partition("; try ")[0]
    writes = run.operations[index].change.kind != "get"
    if writes and any(effects[index].refusal is None for effects in run.proposed.values()):
        return maybe_applied(cause, **problem.facts)
    return not_applied(cause, **problem.facts) if isinstance(problem, QuorumFailed) else problem
