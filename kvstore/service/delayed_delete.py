"""Deletes the keys of a prefix at a later time. Keys outlive their node, so the order must do so too."""

import asyncio
import logging

from cluster.errors import CallFailed
from cluster.membership.clock import AgreedClock
from cluster.ports import synced
from cluster.tasks import Tasks
from kvstore.listing.pages import Listing
from kvstore.model.changes import Condition, Remove
from kvstore.model.grants import EVERYTHING
from kvstore.model.problems import NotReady, Problem, time_unknown
from kvstore.service.load import Share
from kvstore.service.requests import Apply
from kvstore.service.service import Service
from kvstore.storage.store import Store

log = logging.getLogger(__name__)

STATE_NAME = "memcached_flush"  # When it is due, in milliseconds. Empty if there is none.
PAGE_KEYS = 200
RETRY_S = 1.0


class DelayedDelete:
    """The one delete of a prefix that can wait on a node, as Memcached's `flush_all` with a delay asks."""

    def __init__(self, service: Service, store: Store, clock: AgreedClock, tasks: Tasks, prefix: str) -> None:
        self._service, self._store, self._clock, self._tasks = service, store, clock, tasks
        self._prefix = prefix
        self._running: asyncio.Task[None] | None = None
        self._start()

    async def schedule(self, delay_ms: int) -> None:
        """Replace the delete that waits, if any. A delay of 0 or less only calls it off."""
        if delay_ms <= 0 and not self._store.load(STATE_NAME):
            return
        if delay_ms > 0 and not self._clock.known:
            raise time_unknown()
        self._store.save(STATE_NAME, (self._clock.now_ms() + delay_ms).to_bytes(8) if delay_ms > 0 else b"")
        self._start()
        try:
            await synced(self._store)
        except CallFailed as failure:
            raise NotReady(f"this node cannot store when to flush: {failure.detail}") from failure

    def _start(self) -> None:
        if self._running:
            self._running.cancel()
        due = self._store.load(STATE_NAME)
        self._running = self._tasks.spawn(self._run(int.from_bytes(due))) if due else None

    async def _run(self, due_ms: int) -> None:
        while True:  # In short steps, since the agreed time may be unknown at first, or be corrected.
            left_s = (due_ms - self._clock.now_ms()) / 1000
            if left_s <= 0 and self._clock.known:
                break
            await asyncio.sleep(min(left_s, RETRY_S) if left_s > 0 else RETRY_S)
        cursor: str | None = ""
        has_warned = False
        while cursor is not None:
            try:
                cursor = await self._delete_page(cursor, due_ms)
            except Problem as problem:
                if not has_warned:
                    log.warning("a delayed flush_all is held up, and will go on: %s", problem.detail)
                has_warned = True
                await asyncio.sleep(RETRY_S)
        self._store.save(STATE_NAME, b"")

    async def _delete_page(self, cursor: str, due_ms: int) -> str | None:
        """It may run late, so it spares what was written after it was due."""
        service, share = self._service, Share(self._service.load)
        items, following = await service.page(
            EVERYTHING, Listing(self._prefix, values=True), cursor, PAGE_KEYS
        )
        removals = [
            Apply(
                key.decode(),
                Remove(condition=Condition([its.versions[0].tag] if len(its.versions) == 1 else "*")),
            )
            for key, its in items
            if all(version.written_ms <= due_ms for version in its.versions)
        ]
        try:
            outcomes = await service.batch(EVERYTHING, len(removals), removals, share)
        finally:
            share.release(has_hung_up=False)
        for outcome in outcomes:
            if isinstance(outcome, Problem):
                raise outcome.copy()
        return following
