"""A member's part in the cut: it gets ready, takes its checkpoint in a pause, and says if that pause held."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random
from types import NoneType

from cluster.errors import CallFailed, Reason
from cluster.membership.mesh import Mesh
from cluster.moves.hashtree import SpanSums
from cluster.placement.ring import CELLS
from cluster.rpc.methods import Message, Method
from kvstore.snapshots.committing import OpenProposals
from kvstore.snapshots.pausing import Pause
from kvstore.storage.damage import Damage, refusal
from kvstore.storage.disk import Disk, DiskError, Room
from kvstore.storage.hints import Hints
from kvstore.storage.records import Records
from kvstore.storage.store import NO_ROOM, Store

DRAFTS_MAX = 8
BACKLOG_WAIT_S = 2.0
HINTS_WAIT_S = 1.0
POLL_S = 0.05


class GetReady(Message):
    may_use_the_reserve: bool


class Cut(Message):
    id: bytes
    epoch: int


class Resume(Message):
    id: bytes
    pause: int  # From the reply to `CUT`. A call that comes twice may have made another checkpoint since.


GET_READY = Method("snapshot_ready", GetReady, NoneType, waits=True, timeout_s=10)
# They are not `same_epoch`, since the replies to those are what is held back.
CUT = Method("snapshot_cut", Cut, int, vouches=True)
RESUME = Method("snapshot_resume", Resume, NoneType, vouches=True)


@dataclass(slots=True)
class Draft:
    """A checkpoint that has not been sealed."""

    pause: int
    digests: SpanSums  # Of its records as they were at the cut.
    merging: asyncio.Task[None] | None = None


class Drafts:
    def __init__(
        self,
        mesh: Mesh,
        disk: Disk,
        store: Store,
        records: Records,
        damage: Damage,
        hints: Hints,
        pause: Pause,
        proposals: OpenProposals,
        rng: Random,
    ) -> None:
        self._membership, self._loop = mesh.membership, mesh.loop
        self._disk, self._store, self._records, self._damage = disk, store, records, damage
        self._pause, self._rng, self._hints, self._is_up = pause, rng, hints, mesh.gossip.is_up
        self.checkpoints, self._proposals = disk.checkpoints, proposals
        self._drafts: dict[bytes, Draft] = {}
        mesh.peers.serve_slowly(GET_READY, self._get_ready)
        mesh.peers.serve(CUT, self._cut)
        mesh.peers.serve(RESUME, self._resume)

    def ids(self) -> list[bytes]:
        """Of its drafts and of its sealed checkpoints."""
        return sorted({*self._drafts, *self.checkpoints.sealed})

    def draft(self, snapshot_id: bytes) -> Draft:
        if snapshot_id not in self._drafts:
            raise CallFailed(Reason.STORAGE, "it has lost its draft of the snapshot")
        return self._drafts[snapshot_id]

    async def seal(self, snapshot_id: bytes) -> None:
        self.draft(snapshot_id)
        del self._drafts[snapshot_id]
        try:
            with as_failed_call():
                await self.checkpoints.seal(snapshot_id)
        except CallFailed:
            await self.drop(snapshot_id)
            raise

    async def drop(self, snapshot_id: bytes) -> None:
        if (draft := self._drafts.pop(snapshot_id, None)) and draft.merging:
            draft.merging.cancel()
        await self.checkpoints.drop(snapshot_id)

    async def _get_ready(self, asked: GetReady) -> None:
        if self._store.room() < (Room.IN_RESERVE if asked.may_use_the_reserve else Room.ENOUGH):
            raise CallFailed(Reason.STORAGE, NO_ROOM)
        await self._proposals.commit_all()
        await self._let_hints_be_delivered()
        deadline = self._loop.time() + BACKLOG_WAIT_S
        while self._disk.is_behind():  # Each checkpoint adds to the tables that wait to be merged.
            if self._loop.time() >= deadline:
                raise CallFailed(Reason.BUSY, "its disk is behind with its own work")
            await asyncio.sleep(POLL_S)
        self._store.check_writable()
        with as_failed_call():
            await self.checkpoints.prepare()

    async def _let_hints_be_delivered(self) -> None:
        """A sloppy write may be nowhere else, and a snapshot has only what has reached its owners."""
        for _ in range(int(HINTS_WAIT_S / POLL_S)):
            if not any(map(self._is_up, self._hints.counts)):
                return
            await asyncio.sleep(POLL_S)

    def _cut(self, cut: Cut) -> int:
        self._check_it_may_count(cut)
        self._proposals.check_all_committed()
        if cut.id in self.ids() or len(self._drafts) >= DRAFTS_MAX:
            raise CallFailed(Reason.BUSY, "too many snapshots are being taken")
        self._drafts[cut.id] = draft = Draft(self._rng.getrandbits(63), self._records.tree.digests.copy())
        with as_failed_call():
            self.checkpoints.take(cut.id)
        self._pause.begin(draft.pause)
        return draft.pause

    def _check_it_may_count(self, cut: Cut) -> None:
        if cut.epoch != self._membership.topology.epoch:
            raise CallFailed(Reason.OTHER_EPOCH)
        self._store.check_writable()
        self._records.check_vouched([(0, CELLS)])
        if self._damage.pending:
            raise refusal()
        if not (self._records.index.build_some() or self._records.index.build_some()):
            raise CallFailed(Reason.BUSY, "it is still building its key index")

    def _resume(self, resume: Resume) -> None:
        pause = self.draft(resume.id).pause
        if not (self._pause.end(pause) and pause == resume.pause):
            raise CallFailed(Reason.TIMEOUT, "it went on before the others had paused")


@contextmanager
def as_failed_call() -> Iterator[None]:
    try:
        yield
    except DiskError as error:
        raise CallFailed(Reason.STORAGE, str(error)) from error
