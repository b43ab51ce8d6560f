"""Runs a transaction to its end, in as many attempts as its time allows.

`Run._attempt` is the protocol, in the order in which it runs. A step whose outcome is unknown ends the
attempt, and the next has another name, so a step that arrives late cannot be taken for one of its own.
"""

import asyncio
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import TypeGuard

from msgspec.structs import replace

from cluster.membership.mesh import Mesh
from kvstore.atomic.applying import effect_of
from kvstore.atomic.locks import TakeLock
from kvstore.atomic.operation import KEYS_AT_ONCE, Atomic
from kvstore.atomic.routing import AtomicRouter
from kvstore.model.changes import Change, Check, Effect, Seen, Verdict
from kvstore.model.limits import BATCH_BYTES_MAX
from kvstore.model.problems import (
    IdempotencyMismatch,
    Problem,
    QuorumFailed,
    TooLarge,
    TransactionConflict,
    maybe_applied,
    not_applied,
)
from kvstore.model.settings import Settings
from kvstore.model.stats import Stats
from kvstore.model.versions import Holder
from kvstore.replication.quorum import LINEARIZABLE
from kvstore.replication.reads import Read, Reader
from kvstore.replication.yielding import Yielding
from kvstore.transactions.ledger import Abort, Begin, Decide, Ledger, key_for, ledger_in
from kvstore.transactions.settling import Settler
from kvstore.transactions.transaction import Decision, Transaction
from kvstore.transactions.validation import Validating

WAITING_SHARE = 0.8  # Of the time-out. The rest is left for the steps after the last wait.
PATIENCE_SHARE, LONG_PATIENCE_SHARE = 0.25, 0.5  # For how much of it others wait for a lock.
COMMIT_SHARE = 0.5  # A commit gets at least this much of it, since running out leaves the outcome open.
PAUSE_S, PAUSE_S_MAX = 0.002, 0.05
OPTIMISTIC_ATTEMPTS = 2  # After these, even a large transaction locks the keys that it only reads.
READ_BYTES = 4 << 20


@dataclass(frozen=True, slots=True)
class Coordinator:
    """What the transactions of one node share."""

    mesh: Mesh
    reader: Reader
    router: AtomicRouter
    validating: Validating
    settler: Settler
    yielding: Yielding
    settings: Settings
    stats: Stats
    rng: Random

    async def run(self, transaction: Transaction) -> Decision:
        """Raises a `Problem` if it has neither committed nor been refused, or if that is not known."""
        try:
            decision = await Run(self, transaction).decision()
        except TransactionConflict:
            self.stats.transaction_conflicts += 1
            raise
        if decision.is_replayed:
            self.stats.transactions_replayed += 1
        elif decision.is_refused:
            self.stats.transactions_refused += 1
        else:
            self.stats.transactions_committed += 1
        return decision

    async def earlier_answer(self, transaction: Transaction) -> Decision | None:
        """What its request id has been answered, if it has one. This writes nothing."""
        if not transaction.ledger:
            return None
        read = Read(transaction.ledger, LINEARIZABLE, self.mesh.loop.time() + self.settings.request_timeout_s)
        read.allowance = None
        self.reader.submit(read)
        if not (ledger := ledger_in((await read.result()).versions)):
            return None
        if earlier := _answer_in(ledger, transaction):
            self.stats.transactions_replayed += 1
            return earlier
        raise _still_running()


class _Undecided(Exception):
    """An attempt has ended with no effect, and another may succeed. `problem` is the answer if none does."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem


class Run:
    """One request for a transaction."""

    def __init__(self, node: Coordinator, transaction: Transaction) -> None:
        self._node, self._transaction, self._changes = node, transaction, transaction.changes
        self._now, self._timeout_s = node.mesh.loop.time, node.settings.request_timeout_s
        self._deadline = self._now() + self._timeout_s
        self._waits_until = self._now() + WAITING_SHARE * self._timeout_s
        rerun, written = transaction.rerun, {key for key, it in self._changes.items() if not it.is_read_only}
        self._holder = Holder(
            node.mesh.clock.now_ms() - (rerun.age_ms if rerun else 0),
            rerun.run if rerun else node.rng.getrandbits(63),
            0,
            transaction.ledger or (key_for(node.rng.randbytes(16)) if written else b""),
            0,
        )
        self._to_lock = set(self._changes) if rerun else written
        self._locked: list[bytes] = []  # The keys that may have a lock of this attempt.
        self._overwritten: list[bytes] = []  # Those of them that have changed all the same.
        self._bytes_left = 0

    async def decision(self) -> Decision:
        attempts = 0
        while True:
            attempts += 1
            may_be_slow = attempts > 1 or len(self._to_lock) > KEYS_AT_ONCE
            self._holder = self._holder._replace(
                attempt=self._node.rng.getrandbits(63),
                patience_ms=int(
                    1000 * self._timeout_s * (LONG_PATIENCE_SHARE if may_be_slow else PATIENCE_SHARE)
                ),
            )
            self._locked, self._overwritten = [], []
            self._bytes_left = max(BATCH_BYTES_MAX, self._node.settings.value_bytes_max)
            try:
                return await self._attempt()
            except _Undecided as undecided:
                await self._node.settler.end(self._holder, self._locked, is_committed=False)
                if not await self._pause(attempts, self._waits_until):
                    self._node.settler.settle_attempt(self._holder)
                    raise undecided.problem from None
            self._node.stats.transaction_retries += 1
            if attempts >= OPTIMISTIC_ATTEMPTS or len(self._changes) <= KEYS_AT_ONCE:
                self._to_lock = set(self._changes)
            if self._overwritten:
                await self._make_way(is_losing=attempts >= OPTIMISTIC_ATTEMPTS)

    async def _make_way(self, *, is_losing: bool) -> None:
        """A lock keeps out no plain write, and its majority may miss one that only the validation's has."""
        if is_losing:
            self._node.yielding.ask_for(self._overwritten)
        await self._node.reader.read_some(self._overwritten, self._deadline, READ_BYTES)  # It writes back.

    async def _attempt(self) -> Decision:
        try:
            if self._holder.ledger and (earlier := await self._begin()):
                return earlier
            effects = await self._observe()
            await self._validate(effects)
            if self._transaction.before_deciding:
                await self._transaction.before_deciding(effects)
        except Problem as problem:
            raise self._failure_before_the_commit(problem) from None
        decision = Decision([replace(effects[key], seen=None) for key in self._changes])
        written = [] if decision.is_refused else [key for key, it in effects.items() if it.has_written]
        if decision.is_refused and self._transaction.ledger and not self._transaction.records_a_refusal:
            await self._forget_the_id()
        elif written or self._transaction.ledger:
            await self._decide(decision, written)
        else:
            self._node.settler.settle_attempt(self._holder)
        if not self._keeps_its_locks(decision):
            await self._node.settler.end(self._holder, self._locked, is_committed=bool(written))
        return decision

    async def _begin(self) -> Decision | None:
        """Make the ledger pending for this attempt, or return the answer that the request id has had."""
        begin = Begin(self._holder, self._transaction.fingerprint, self._transaction.window_ms)
        for looks in count(1):
            ledger = ledger_in((await self._start(self._holder.ledger, begin).result()).versions)
            assert ledger
            if ledger.holder == self._holder:
                return None
            if earlier := _answer_in(ledger, self._transaction):
                return earlier
            if not await self._pause(looks, self._waits_until):
                break
        raise _Undecided(_still_running())

    async def _observe(self) -> dict[bytes, Effect]:
        """What each change would do. Reads wait for others' locks, so they come before any is taken."""
        effects = await self._read([key for key in self._changes if key not in self._to_lock])
        effects |= await self._lock(sorted(self._to_lock))
        return effects | await self._read([key for key in self._locked if self._changes[key].is_read_only])

    async def _read(self, keys: list[bytes]) -> dict[bytes, Effect]:
        effects: dict[bytes, Effect] = {}
        while keys := [key for key in keys if key not in effects]:
            for key, found in (await self._node.reader.read_some(keys, self._deadline, READ_BYTES)).items():
                if isinstance(found, Problem):
                    raise found.copy()
                change, seen = self._changes[key], Seen.of(found.clock, found.versions)
                _, verdict, report = change.apply_and_report(found.versions, self._node.mesh.clock.now_ms())
                effect = Effect(found.clock, found.versions, verdict, seen=seen, report=report)
                effects[key] = self._counted(effect_of(change, effect))
        return effects

    async def _lock(self, keys: list[bytes]) -> dict[bytes, Effect]:
        effects: dict[bytes, Effect] = {}
        for first in range(0, len(keys), KEYS_AT_ONCE):
            part = keys[first : first + KEYS_AT_ONCE]
            self._locked += part
            operations = [self._start(key, self._lock_for(self._changes[key])) for key in part]
            outcomes = [await operation.ended() for operation in operations]
            for key, outcome in zip(part, outcomes, strict=True):
                if isinstance(outcome, Problem):
                    raise outcome.copy()
                if outcome.verdict is Verdict.LOCKED:
                    raise _Undecided(_conflict())
                effects[key] = self._counted(outcome)
        return effects

    def _lock_for(self, change: Change) -> TakeLock:
        wait_s = max(0.0, self._waits_until - self._now())
        locked = Check() if change.is_read_only else change.for_attempt(self._holder.attempt)
        return TakeLock(self._holder, locked.packed(), wait_s)

    async def _validate(self, effects: dict[bytes, Effect]) -> None:
        """One key needs none: the instant at which it was seen is the transaction's."""
        seen = {key: effect.seen for key, effect in effects.items()}
        if len(seen) > 1 and (
            changed := await self._node.validating.changed(seen, self._holder, self._deadline)
        ):
            self._overwritten = [key for key in changed if key in self._to_lock]
            self._to_lock.update(changed)
            raise _Undecided(_conflict())

    async def _decide(self, decision: Decision, written: list[bytes]) -> None:
        """Commit, or record a refusal. A ledger that has gone after a lost answer may have been finished."""
        window_ms = self._node.settings.idempotency_window_ms
        decide = Decide(self._holder.attempt, decision.effects, written, window_ms)
        self._deadline = max(self._deadline, self._now() + COMMIT_SHARE * self._timeout_s)
        doubt: Problem | None = None
        for tries in count(1):
            outcome = await self._start(self._holder.ledger, decide).ended()
            if isinstance(outcome, Effect) and not outcome.is_refused:
                return
            if is_in_doubt(outcome):
                doubt = outcome
            elif not doubt:
                raise _Undecided(_conflict() if isinstance(outcome, Effect) else outcome.copy())
            if isinstance(outcome, Effect) or not await self._pause(tries, self._deadline):
                self._node.settler.settle_attempt(self._holder, self._locked)
                raise doubt.copy()

    async def _forget_the_id(self) -> None:
        """It waits, since the client may use the id again at once. If this fails, the sweeper does it."""
        await self._start(self._holder.ledger, Abort(self._holder.attempt)).ended()

    def _failure_before_the_commit(self, problem: Problem) -> Exception:
        """Nothing has changed. If an owner fell silent, the next attempt will go round it."""
        if problem.facts.get("locked"):
            return _Undecided(_conflict())
        if is_in_doubt(problem):
            return _Undecided(not_applied(problem.cause, **problem.facts))
        self._node.settler.settle_attempt(self._holder, self._locked)
        return not_applied(problem.cause, **problem.facts) if isinstance(problem, QuorumFailed) else problem

    def _keeps_its_locks(self, decision: Decision) -> bool:
        rerun = self._transaction.rerun
        return bool(rerun and rerun.keeps_locks and not self._holder.ledger and not decision.is_refused)

    def _counted(self, effect: Effect) -> Effect:
        self._bytes_left -= len(effect.report) + sum(len(version.value) for version in effect.versions)
        if self._bytes_left < 0:
            raise TooLarge(
                f"the values that the transaction returns pass the limit of {BATCH_BYTES_MAX} bytes",
                "nothing was changed, so read fewer keys in it",
            )
        return effect

    def _start(self, key: bytes, change: Change) -> Atomic:
        operation = Atomic(key, self._transaction.quorum, self._deadline, change)
        self._node.router.start(operation)
        return operation

    async def _pause(self, setbacks: int, until: float) -> bool:
        """Wait for a random time that grows with the setbacks. False means that there is no time left."""
        pause_s = self._node.rng.random() * min(PAUSE_S_MAX, PAUSE_S * setbacks**2)
        if self._now() + pause_s >= until:
            return False
        await asyncio.sleep(pause_s)
        return True


def _answer_in(ledger: Ledger, transaction: Transaction) -> Decision | None:
    if ledger.fingerprint != transaction.fingerprint:
        raise IdempotencyMismatch(
            "this Idempotency-Key has been used for another request", "give each its own"
        )
    return None if ledger.effects is None else Decision(ledger.effects, is_replayed=True)


def _still_running() -> QuorumFailed:
    return maybe_applied("another request with this Idempotency-Key is still running")


def is_in_doubt(outcome: Effect | Problem) -> TypeGuard[Problem]:
    return isinstance(outcome, Problem) and bool(outcome.facts.get("maybe_applied"))


def _conflict() -> TransactionConflict:
    return TransactionConflict(
        "other requests held or changed its keys for all of its time", "nothing was changed, so try again"
    )
