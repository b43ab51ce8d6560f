"""Releases the bytes of expired values, in records and in hints.

Each node does so by itself, once most members' clocks have passed the deadline. All arrive at the same
record, so this needs no message, and no owner that is down.
"""

import asyncio

from cluster.membership.clock import AgreedClock
from kvstore.model.encoding import decode, encode
from kvstore.model.stats import Stats
from kvstore.model.versions import released
from kvstore.storage.disk import AFTER_SPACE, RECORDS
from kvstore.storage.hints import Hint, Hints, target_and_position
from kvstore.storage.records import Edit, Records
from kvstore.storage.store import Store

STEP_RECORDS = 250
STEP_BYTES = 4 << 20


class Expirer:
    def __init__(
        self, clock: AgreedClock, store: Store, records: Records, hints: Hints, stats: Stats
    ) -> None:
        self._clock = clock
        self._store, self._records, self._hints = store, records, hints
        self._stats = stats

    async def run(self) -> None:
        while self._release_some(self._clock.passed_ms()):  # noqa: ASYNC110 (a rest, which leaves room for clients)
            await asyncio.sleep(0.002)

    def _release_some(self, passed_ms: int) -> bool:
        self._records.check_vouched([])
        done: list[tuple[int, bytes]] = []
        edits: dict[bytes, Edit] = {}
        hints: list[Hint] = []
        size = 0
        for deadline_ms, stored_at in self._records.deadlines.due(passed_ms):
            done.append((deadline_ms, stored_at))
            old = self._store.get(stored_at)
            if old and (new := encode(released(decode(old), passed_ms))) != old:
                size += len(old)
                if stored_at.startswith(RECORDS):
                    edits[stored_at] = (stored_at[AFTER_SPACE], old, new)
                else:
                    hints.append((*target_and_position(stored_at[AFTER_SPACE]), new))
            if len(done) >= STEP_RECORDS or size >= STEP_BYTES:
                break
        if done:
            self._records.apply(list(edits.values()))
            self._hints.exchange([], hints)
            self._records.deadlines.forget(done)
            self._stats.expired_records += len(edits)
        return bool(done)
