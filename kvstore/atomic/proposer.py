"""Runs atomic operations. All that wait for a key go into one proposal, so a hot key gets faster with load.

Nothing is answered before a majority has accepted the state that it saw, not even a refusal. The commit
follows the answer, so no read may pass an open proposal by. `Proposer._attempt` is the protocol, in the order
in which it runs.
"""

import asyncio
from collections import deque
from functools import reduce
from random import Random
from typing import NamedTuple

from cluster.membership.mesh import Mesh
from cluster.tasks import Tasks
from kvstore.atomic import applying
from kvstore.atomic.acceptor import AWAIT_THE_COMMIT, Acceptor
from kvstore.atomic.locks import ResolveLock
from kvstore.atomic.operation import Atomic, CommitProposal, FirstTry
from kvstore.atomic.phases import Accepting, Attempt, Committing, Preparing
from kvstore.atomic.recent import RecentKeys
from kvstore.atomic.waiting import LockWaits, turn_of
from kvstore.model.changes import Effect
from kvstore.model.encoding import decode, encode, merge_encoded
from kvstore.model.problems import Problem, QuorumFailed, maybe_applied, not_applied, overloaded, time_unknown
from kvstore.model.stats import Stats
from kvstore.model.versions import ORIGINS_KEPT, Gap, Record, Slot, open_gaps, proposed_state
from kvstore.replication.quorum import MAJORITY
from kvstore.replication.rounds import CALL_BYTES
from kvstore.storage.records import Records

WAITING_MAX = 8192
GROUP_OPERATIONS_MAX = 256
BACK_OFF_S, BACK_OFF_S_MAX = 0.004, 0.1


class Group:
    """The operations that share a proposal, through as many attempts as they need."""

    __slots__ = ("deadline", "effects_by_ballot", "operations")

    def __init__(self, operations: list[Atomic]) -> None:
        self.operations = operations
        self.deadline = max(operation.deadline for operation in operations)
        self.effects_by_ballot: dict[int, list[Effect]] = {}  # Of its proposals that may have been accepted.
        if first_try := operations[0].first_try:
            self.effects_by_ballot[first_try.ballot] = [first_try.effect]


class Proposal(NamedTuple):
    """The state that an attempt asks the owners to take, and what the group's operations are then told."""

    state: Record
    origins: tuple[int, ...]  # The last ballots whose changes it includes.
    effects: list[Effect]


class Proposer:
    """Keeps a queue for each key that has operations, and a task that works through it."""

    def __init__(
        self,
        mesh: Mesh,
        acceptor: Acceptor,
        records: Records,
        stats: Stats,
        rng: Random,
        tasks: Tasks,
        timeout_s: float,
    ) -> None:
        self._mesh, self._acceptor, self._records = mesh, acceptor, records
        self._stats, self._rng, self._tasks = stats, rng, tasks
        self._preparing, self._accepting = Preparing(mesh, stats), Accepting(mesh, stats)
        self._committing = Committing(mesh, stats)
        self._queues: dict[bytes, deque[Atomic]] = {}
        self._unlocked: set[bytes] = set()  # Keys whose lock has ended since their last group was taken.
        self._waiting = self._commits_behind_answers = 0
        self._last_origins = RecentKeys(mesh.loop.time)  # Its own, whose operations have been answered.
        self.lock_waits = LockWaits(mesh, timeout_s, self._resume)

    @property
    def is_busy(self) -> bool:
        return bool(self._queues or self.lock_waits.queues or self._commits_behind_answers)

    def is_quiet(self, operation: Atomic) -> bool:
        """Whether nothing else waits for its key here, and no other node has proposed for it lately."""
        key = operation.key
        return not (
            key in self._queues
            or key in self.lock_waits.queues
            or self._acceptor.other_proposers.get(operation.position)
        )

    def note_end_of_lock(self, key: bytes) -> None:
        if key in self._queues:  # The attempt that is running may yet come back with the lock.
            self._unlocked.add(key)
        elif key in self.lock_waits.queues:
            self._resume(key)

    def start(self, operation: Atomic) -> None:
        if self._waiting + self.lock_waits.count >= WAITING_MAX + _extra_room_for(operation):
            self._answer(operation, overloaded())
            return
        self.lock_waits.set_limit(operation)
        if operation.first_try:
            self._acceptor.hear_of(operation.first_try.ballot)
        if operation.first_try or not self.lock_waits.holds_up(operation):
            self._queue_of(operation.key).append(operation)
            self._waiting += 1

    def _queue_of(self, key: bytes) -> deque[Atomic]:
        if key not in self._queues:
            self._queues[key] = deque()
            self._tasks.spawn(self._serve(key))
        return self._queues[key]

    def _resume(self, key: bytes) -> None:
        """Queue the operations that have waited for the key's lock again."""
        queue, resumed = self._queue_of(key), self.lock_waits.release(key)
        self._waiting += len(resumed)
        self._queues[key] = deque(sorted([*resumed, *queue], key=turn_of))

    async def _serve(self, key: bytes) -> None:
        try:
            while operations := self._next_group(key):
                group = Group(operations)
                try:
                    if operations[0].hand_over:
                        await self._try_once(group)
                    else:
                        self._pass_on(group, await self._decide(group))
                except Problem as problem:
                    failures = _failures(group, problem.with_traceback(None))
                    for operation, failure in zip(operations, failures, strict=True):
                        self._answer(operation, failure)
        finally:
            self._waiting -= len(self._queues.pop(key))

    def _pass_on(self, group: Group, effects: list[Effect]) -> None:
        for operation, effect in zip(group.operations, effects, strict=True):
            operation.first_try = None
            if effect.lock:
                self.lock_waits.add(operation, effect.lock)
            else:
                self._answer(operation, effect)

    async def _try_once(self, group: Group) -> None:
        """A key that others want too belongs to one proposer, where they all take turns."""
        [operation] = group.operations
        hand_over, operation.hand_over = operation.hand_over, None
        assert hand_over
        effects = await self._attempt(group)
        if effects and not effects[0].lock:
            self._answer(operation, effects[0])
            return
        for ballot, [effect] in () if effects else group.effects_by_ballot.items():
            operation.first_try = FirstTry(ballot, effect)
        self._stats.atomic_handovers += 1
        hand_over(operation)

    def _next_group(self, key: bytes) -> list[Atomic]:
        if key in self.lock_waits.queues and (
            key in self._unlocked or any(isinstance(it.change, ResolveLock) for it in self._queues[key])
        ):
            self._resume(key)
        self._unlocked.discard(key)
        return self._take(self._queues[key])

    def _take(self, queue: deque[Atomic]) -> list[Atomic]:
        """The next operations that can share a proposal."""
        taken: list[Atomic] = []
        while queue and len(taken) < GROUP_OPERATIONS_MAX:
            if taken and not _can_follow(taken[-1], queue[0]):
                break
            self._waiting -= 1
            if (operation := queue.popleft()).deadline > self._mesh.loop.time():
                taken.append(operation)
            else:
                self._answer(operation, not_applied("the key's earlier operations took all the time"))
        return taken

    async def _decide(self, group: Group) -> list[Effect]:
        """Make attempts until one is chosen, with ever longer random pauses."""
        setbacks = 0
        while (effects := await self._attempt(group)) is None:
            pause_s = self._rng.random() * min(BACK_OFF_S_MAX, BACK_OFF_S * (2**setbacks - 1))
            if self._mesh.loop.time() + pause_s >= group.deadline:
                self._stats.quorum_failures += 1
                raise QuorumFailed("other nodes kept changing the key")
            self._stats.retries += 1
            setbacks = min(setbacks + 1, 8)
            await asyncio.sleep(pause_s)
        return effects

    async def _attempt(self, group: Group) -> list[Effect] | None:
        """One ballot. None means that it must be tried again with a higher one."""
        key = group.operations[0].key
        attempt = Attempt(key, group.deadline, self._acceptor.next_ballot(), self._records.watermark)
        try:
            if (record := await self._prepare(attempt)) is None:
                return None
            proposal = self._propose(group, attempt, record)
            if not (answers := await self._accept(attempt, record, proposal)):
                return None
            commit = self._commit(attempt, proposal, group)
        finally:
            attempt.conclude(False)  # Lets its wave go on, unless it has ended already.
        if self._may_answer_at_once(group, commit, answers):
            self._commits_behind_answers += 1
            commit.on_done = self._on_committed
        else:
            await commit.result()
        if attempt.ballot in group.effects_by_ballot:
            self._last_origins.note([attempt.position], attempt.ballot)
        return proposal.effects

    async def _prepare(self, attempt: Attempt) -> Record | None:
        """Get a majority's promises, and return the merge of their records."""
        promises = await self._preparing.run(attempt)
        if rival := max(promise.rival for promise in promises):
            self._acceptor.hear_of(rival)
            return None
        if (watermark := max(promise.watermark for promise in promises)) > attempt.watermark:
            self._records.raise_watermark(watermark)
            return None
        copies = [promise.record for promise in promises if promise.record]
        return decode(reduce(merge_encoded, copies) if copies else None)

    def _propose(self, group: Group, attempt: Attempt, record: Record) -> Proposal:
        """Apply the group's changes on top of the highest proposal that the majority knows."""
        state, origins = proposed_state(record), record.slot.origins if record.slot else ()
        if effects := self._earlier_effects(group, origins):
            return Proposal(state, origins, effects)
        clock, changes = self._mesh.clock, [operation.change for operation in group.operations]
        result, effects = applying.applied(
            state, changes, now_ms=clock.now_ms(), watermark=attempt.watermark, fence=attempt.ballot
        )
        versions = [*state.versions, *result.versions, *(it for effect in effects for it in effect.versions)]
        if any(version.expires_ms for version in versions) and not clock.known:
            raise time_unknown()
        if result is state:
            return Proposal(state, origins, effects)
        group.effects_by_ballot[attempt.ballot] = effects
        return Proposal(result, self._origins_with(attempt, origins), effects)

    def _origins_with(self, attempt: Attempt, origins: tuple[int, ...]) -> tuple[int, ...]:
        """It replaces its own last one, so that a busy proposer crowds out no other node's."""
        own = self._last_origins.get(attempt.position) if origins else None
        return (*(it for it in origins if it != own), attempt.ballot)[-ORIGINS_KEPT:]

    async def _accept(self, attempt: Attempt, record: Record, proposal: Proposal) -> list[int] | None:
        """The answers of a majority that has synced the proposal, which is then chosen."""
        state, gaps = proposal.state, self._gaps(record, proposal.state, attempt.watermark)
        content, is_level_3 = (state.clock, state.cancelled, state.versions), self._is_level_3()
        slot = Slot(
            attempt.ballot, state.clock.last, proposal.origins, content, False, gaps, state.lock, is_level_3
        )
        attempt.carry(encode(Record(slot=slot)))
        answers = await self._accepting.run(attempt)
        if (rival := max(answers)) > 0:
            self._acceptor.hear_of(rival)
            return None
        return answers if is_level_3 else [AWAIT_THE_COMMIT]

    def _commit(self, attempt: Attempt, proposal: Proposal, group: Group) -> Attempt:
        """Start to put the chosen state into the owners' records."""
        clock, cancelled, versions, _, lock = proposal.state
        slot = Slot(attempt.ballot, clock.last, proposal.origins, None, True)
        commit = Attempt(attempt.key, attempt.deadline, attempt.ballot, 0)
        commit.carry(encode(Record(clock, cancelled, versions, slot, lock)))
        commit.quorum = group.operations[0].quorum
        self._committing.submit(commit)
        return commit

    def _may_answer_at_once(self, group: Group, commit: Attempt, answers: list[int]) -> bool:
        """A large record waits too, since admission bounds only the memory of what has not been answered."""
        return not (
            AWAIT_THE_COMMIT in answers
            or commit.quorum.size != MAJORITY
            or commit.size >= CALL_BYTES
            or any(isinstance(operation.change, CommitProposal) for operation in group.operations)
        )

    def _on_committed(self, _outcome: bool | Problem) -> None:
        """If the commit has failed, the owners' sweepers make up for it."""
        self._commits_behind_answers -= 1

    def _earlier_effects(self, group: Group, origins: tuple[int, ...]) -> list[Effect] | None:
        """An earlier attempt may have been adopted by a rival. It must then not be applied again."""
        proposed = group.effects_by_ballot
        for origin in origins:
            if origin in proposed:
                return proposed[origin]
        if proposed and len(origins) == ORIGINS_KEPT and origins[0] > min(proposed):
            raise QuorumFailed("too many other changes of the key came between")
        return None

    def _gaps(self, record: Record, state: Record, watermark: int) -> tuple[Gap, ...]:
        """The dots that lie between the record and the proposed state, and that no proposer has seen."""
        if not self._is_level_3():
            return ()
        base = proposed_state(record).clock
        has_skipped = base.highest <= watermark < state.clock.highest
        return open_gaps(record) + ((Gap(base.last, watermark),) if has_skipped else ())

    def _is_level_3(self) -> bool:
        return self._mesh.membership.topology.level >= 3

    def _answer(self, operation: Atomic, outcome: Effect | Problem) -> None:
        self._mesh.loop.call_soon(operation.conclude, outcome)  # So that no caller's failure blocks the key.


def _extra_room_for(operation: Atomic) -> int:
    """Operations that wait for locks must not keep out the ones that end them."""
    return WAITING_MAX if operation.change.is_repeatable and not operation.change.is_read_only else 0


def _can_follow(last: Atomic, following: Atomic) -> bool:
    """A proposal has one fence, so nothing in it may create the key a second time."""
    goes_alone = last.hand_over or following.hand_over or last.first_try or following.first_try
    return not (goes_alone or last.change.may_remove) and last.quorum == following.quorum


def _failures(group: Group, problem: Problem) -> list[Problem]:
    """For each operation of a group that has failed, a problem that says whether it may still take effect."""
    untouched = not_applied(problem.cause, **problem.facts) if isinstance(problem, QuorumFailed) else problem
    in_doubt, proposed = maybe_applied(problem.cause, **problem.facts), group.effects_by_ballot.values()
    return [
        in_doubt if any(effects[index].has_written for effects in proposed) else untouched
        for index in range(len(group.operations))
    ]
