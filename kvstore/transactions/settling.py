"""Ends locks and ledgers: those of this node's own transactions, and those that others have left behind.

Every step names its attempt, so any node may take it, late or twice. Nothing
here tries again, since whatever is left over is found by the next request for its key, or by the sweeper.
"""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Never

from cluster.membership.mesh import Mesh
from cluster.tasks import Tasks
from kvstore.atomic.locks import ResolveLock
from kvstore.atomic.operation import KEYS_AT_ONCE, Atomic, CommitProposal
from kvstore.atomic.routing import AtomicRouter
from kvstore.model.changes import Change
from kvstore.model.problems import Problem
from kvstore.model.settings import Settings
from kvstore.model.stats import Stats
from kvstore.model.versions import Holder, Lock
from kvstore.replication.quorum import LINEARIZABLE
from kvstore.transactions.ledger import Abort, Finish, Ledger, ledger_in
from kvstore.transactions.resolving import Resolving

RUNNING_MAX = 4096
LINGER_S = 0.1

_Start = Callable[[Atomic], None]


class Settler:
    """Runs the work in tasks of its own, so that no request has to wait for it."""

    def __init__(
        self,
        mesh: Mesh,
        router: AtomicRouter,
        resolving: Resolving,
        settings: Settings,
        stats: Stats,
        tasks: Tasks,
    ) -> None:
        self._loop, self._router, self._stats, self._tasks = mesh.loop, router, stats, tasks
        self._resolving = resolving
        self._timeout_s, self._window_ms = settings.request_timeout_s, settings.idempotency_window_ms
        self._running: set[tuple[bytes, int]] = set()  # Each is a key and an attempt.

    async def end(self, holder: Holder, keys: Sequence[bytes], *, is_committed: bool) -> None:
        """For the coordinator, which knows the outcome. It waits a moment, so its client meets no lock."""
        resolved: asyncio.Future[None] = self._loop.create_future()

        async def resolve_and_finish() -> None:
            try:
                await self._resolve(holder, keys, is_committed=is_committed, start=self._resolving.submit)
            finally:
                resolved.set_result(None)
            if is_committed:
                await self._finish(holder)

        if keys and self._spawn(b"", holder.attempt, resolve_and_finish()):
            await asyncio.wait([resolved], timeout=LINGER_S)

    def settle_lock(self, key: bytes, lock: Lock) -> None:
        """End a lock as its ledger says. That aborts a transaction which has yet to commit."""

        async def settle(holder: Holder) -> None:
            # A lock with no write only helps its holder along. Validation does not rely on it.
            # One with no ledger commits only by a change of its own key, which this forestalls.
            ledger = await self._abort(holder) if lock.write is not None and holder.ledger else None
            await self._resolve(holder, [key], is_committed=bool(ledger and ledger.commits(holder.attempt)))
            self._stats.locks_settled += 1

        if lock.holder:
            self._spawn(key, lock.holder.attempt, settle(lock.holder))

    def settle_attempt(self, holder: Holder, keys: Sequence[bytes] = ()) -> None:
        """End an attempt whose outcome is not known here. `keys` may have locks of it."""

        async def settle() -> None:
            ledger = await self._abort(holder) if holder.ledger else None
            if ledger and ledger.commits(holder.attempt):
                await self._resolve(holder, keys or ledger.written_keys, is_committed=True)
                await self._finish(holder)
            else:
                await self._resolve(holder, keys, is_committed=False)

        if holder.ledger or keys:
            self._spawn(holder.ledger, holder.attempt, settle())

    def commit_proposal(self, key: bytes, ballot: int) -> None:
        async def commit() -> None:
            await self._start(key, CommitProposal()).result()

        self._spawn(key, ballot, commit())

    async def _abort(self, holder: Holder) -> Ledger | None:
        return ledger_in((await self._start(holder.ledger, Abort(holder.attempt)).result()).versions)

    async def _finish(self, holder: Holder) -> None:
        await self._start(holder.ledger, Finish(holder.attempt, self._window_ms)).result()

    async def _resolve(
        self, holder: Holder, keys: Sequence[bytes], *, is_committed: bool, start: _Start | None = None
    ) -> None:
        """Raises if any key has failed, but only once all have been tried."""
        change, failure = ResolveLock(holder.attempt, is_committed), None
        for first in range(0, len(keys), KEYS_AT_ONCE):
            for operation in [self._start(key, change, start) for key in keys[first : first + KEYS_AT_ONCE]]:
                if isinstance(outcome := await operation.ended(), Problem):
                    failure = outcome
        if failure:
            raise failure.copy()

    def _start(self, key: bytes, change: Change, start: _Start | None = None) -> Atomic:
        operation = Atomic(key, LINEARIZABLE, self._loop.time() + self._timeout_s, change)
        (start or self._router.start)(operation)
        return operation

    def _spawn(self, key: bytes, attempt: int, work: Coroutine[object, Never, None]) -> bool:
        name = key, attempt

        async def run() -> None:
            with suppress(Problem):
                await work

        def forget(_: object) -> None:
            self._running.discard(name)
            work.close()  # In case its task was cancelled before it began.

        if name in self._running or len(self._running) >= RUNNING_MAX:
            work.close()
            return False
        self._running.add(name)
        self._tasks.spawn(run()).add_done_callback(forget)
        return True
