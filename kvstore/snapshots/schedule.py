"""Takes snapshots at intervals. The schedule is a hidden key, and its first owner that is up follows it."""

import logging
from math import inf
from typing import Annotated

import msgspec

from cluster.placement.ring import position_of
from kvstore.model.changes import Replace
from kvstore.model.encoding import FLAGS_AT, LIVE
from kvstore.model.key_spaces import SCHEDULE_MARK
from kvstore.model.limits import SNAPSHOTS_MAX, TTL_MAX_S
from kvstore.model.problems import Problem
from kvstore.snapshots.catalog import SnapshotCatalog
from kvstore.snapshots.snapshot import Kind, Snapshot
from kvstore.snapshots.taking import Taker
from kvstore.storage.records import Records
from kvstore.tables.registers import Registers

log = logging.getLogger(__name__)

TICK_S = 1.0
LOOK_AGAIN_S = 60.0
RETRY_S = 10.0

KEY = bytes([SCHEDULE_MARK])

Interval = Annotated[int, msgspec.Meta(ge=1, le=TTL_MAX_S)]
KeptCount = Annotated[int, msgspec.Meta(ge=1, le=SNAPSHOTS_MAX - 1)]  # The next is taken before one goes.


class Schedule(msgspec.Struct, frozen=True):
    """How often a snapshot is taken, and how many of those are kept."""

    every_s: Interval
    keep: KeptCount


class Scheduler:
    def __init__(
        self, registers: Registers, catalog: SnapshotCatalog, taker: Taker, records: Records
    ) -> None:
        self._registers, self._catalog, self._taker, self._records = registers, catalog, taker, records
        self._seen: bytes | None = None  # This node's copy of the key when it last looked.
        self._look_at = -inf
        self.failure: str | None = None

    async def get(self) -> Schedule | None:
        versions = (await self._registers.start_read(KEY).result()).versions
        return msgspec.msgpack.decode(versions[0].value, type=Schedule) if versions else None

    async def set(self, schedule: Schedule | None) -> None:
        """This also works on disks that have only their reserve left, since it may free them."""
        if schedule:
            await self._registers.apply(KEY, Replace(msgspec.msgpack.encode(schedule)))
        else:
            await self._registers.start_write(KEY, []).result()

    async def tick(self) -> None:
        mesh, own = self._registers.mesh, self._records.get_unvouched(position_of(KEY))
        if not (own and own[FLAGS_AT] & LIVE and mesh.leads(KEY)):
            self._seen = self.failure = None
        elif own != self._seen or mesh.loop.time() >= self._look_at:
            self._seen = own
            try:
                wait_s, self.failure = await self._follow(), None
            except Problem as problem:
                wait_s, self.failure = RETRY_S, problem.detail
                log.warning("the scheduled snapshot has failed: %s", problem.detail)
            self._look_at = mesh.loop.time() + min(wait_s, LOOK_AGAIN_S)

    async def _follow(self) -> float:
        """Returns the seconds until the next one is due."""
        if not (schedule := await self.get()):
            return LOOK_AGAIN_S
        held = [it for it in await self._catalog.all() if it.kind is Kind.SCHEDULED and not it.is_pending]
        await self._prune(held, schedule)  # What is too much may be why the next cannot be taken.
        if not held or not 0 < self._wait_s(held[-1], schedule) <= schedule.every_s + LOOK_AGAIN_S:
            held.append(await self._taker.take(Kind.SCHEDULED))
            await self._prune(held, schedule)
        return self._wait_s(held[-1], schedule)

    async def _prune(self, held: list[Snapshot], schedule: Schedule) -> None:
        while len(held) > schedule.keep:
            await self._catalog.forget(held.pop(0))

    def _wait_s(self, last: Snapshot, schedule: Schedule) -> float:
        return schedule.every_s - (self._registers.now_ms() - last.taken_ms) / 1000
