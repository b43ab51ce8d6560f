"""An owner's part in atomic operations.

Promises live in memory, so that a prepare needs no sync. They all lie under a ceiling that is on disk,
and a node that starts again promises that ceiling for every key.
"""

import asyncio
from collections.abc import Awaitable
from typing import Annotated, NamedTuple

from msgspec import Meta

from cluster.errors import CallFailed, Reason
from cluster.membership.mesh import Mesh
from cluster.moves.records import Row
from cluster.placement.ring import NodeId, cell_at
from cluster.ports import StateStore, synced
from cluster.rpc.methods import Message, Method
from kvstore.atomic.recent import RecentKeys
from kvstore.model.encoding import decode, gaps_in
from kvstore.model.versions import passed_over
from kvstore.replication.calls import Copies, Lookup, Position, Positions, Stamp
from kvstore.replication.replica import Replica
from kvstore.storage.damage import Damage
from kvstore.storage.records import Records

# A ballot is an epoch and a count in one number. New owners know nothing of the promises of former
# ones, so every ballot of a later epoch must be higher.
COUNT_BITS = 42
CEILING_STEP = 1 << 20
PROMISES_MAX = 20_000  # Twice this many are remembered. One number stands for all older ones.
AWAIT_THE_COMMIT = -1  # In the reply to an accept: it is accepted, but nobody may be told before its commit.

Ballot = Annotated[int, Meta(gt=0, le=(1 << 63) - 1)]


class Prepare(Message):
    ballots: list[tuple[Position, Ballot]]
    watermark: Stamp


class Promise(NamedTuple):
    rival: int  # The ballot that it has promised instead, or 0.
    record: bytes | None
    watermark: int


class Accept(Message):
    ballots: list[tuple[Position, Ballot]]
    records: list[bytes]


class Commit(Message):
    rows: list[Row]
    proposer: NodeId = 0  # It is 0 for a write-back.


class SyncedCopies(Message):
    copies: Copies
    watermark: int


# In the replies, None stands for a key that the node does not vouch for.
PREPARE = Method("prepare_keys", Prepare, list[Promise | None], same_epoch=True)
ACCEPT = Method("accept_keys", Accept, list[int | None], same_epoch=True, durable=True)  # Each a rival, or 0.
COMMIT = Method("commit_keys", Commit, list[int | None], same_epoch=True, durable=True)
READ_SYNCED = Method("read_synced", Positions, SyncedCopies, same_epoch=True)


class Acceptor:
    """An owner's side of Paxos, and of default reads."""

    def __init__(
        self, mesh: Mesh, replica: Replica, records: Records, damage: Damage, state: StateStore
    ) -> None:
        self._membership, self._now = mesh.membership, mesh.loop.time
        self.wants_commits_until = 0.0  # While a snapshot is being taken.
        self.other_proposers = RecentKeys(self._now)
        self._replica, self._records, self._damage, self._state = replica, records, damage, state
        self._ceiling = int.from_bytes(state.load("ceiling") or b"")
        self._synced_ceiling = self._synced_watermark = -1
        self._floor = self._forgotten_promises()
        self._recent: dict[bytes, int] = {}
        self._older: dict[bytes, int] = {}
        self._highest = self._floor  # Of all ballots that this node has heard of.
        serve = mesh.peers.serve
        serve(PREPARE, self._prepare, lambda asked: self._sync_or_warm(asked.ballots, asked.watermark))
        serve(ACCEPT, self._accept, lambda asked: self._sync_or_warm(asked.ballots, 0))
        serve(COMMIT, self._commit, lambda asked: records.warm(at for at, _ in asked.rows))
        serve(READ_SYNCED, self._read, lambda asked: records.warm(asked.positions))

    def next_ballot(self) -> int:
        """A ballot above all heard of. If two nodes pick the same, only one gets a majority's promise."""
        self._highest = max(self._highest, self._epoch_start()) + 1
        return self._highest

    def hear_of(self, ballot: int) -> None:
        self._highest = max(self._highest, ballot)

    @property
    def ceiling(self) -> int:
        return self._ceiling

    def promise_up_to(self, ceiling: int) -> None:
        """Promise `ceiling` for every key, in place of promises that this node may have forgotten."""
        self._ceiling = max(self._ceiling, ceiling)
        self._state.save("ceiling", self._ceiling.to_bytes(9))
        self._floor, self._recent, self._older = self._ceiling, {}, {}
        self.hear_of(self._ceiling)

    def _epoch_start(self) -> int:
        return self._membership.topology.epoch << COUNT_BITS

    def _is_current(self, ballot: int) -> bool:
        return ballot >> COUNT_BITS == self._membership.topology.epoch

    def _forgotten_promises(self) -> int:
        """The ballot that is promised for every key after a restart."""
        return self._ceiling

    def _sync_or_warm(self, ballots: list[tuple[bytes, int]], watermark: int) -> Awaitable[None] | None:
        """Sync the ceiling and the watermark if either must rise. Otherwise fetch uncached records."""
        highest = max((ballot for _, ballot in ballots if self._is_current(ballot)), default=0)
        if highest <= self._synced_ceiling and watermark <= self._synced_watermark:
            return self._records.warm(at for at, _ in ballots)
        if highest > self._ceiling:
            self._ceiling = highest + CEILING_STEP
            self._state.save("ceiling", self._ceiling.to_bytes(9))
        self._records.raise_watermark(watermark)
        return self._sync(self._ceiling, self._records.watermark)

    async def _sync(self, ceiling: int, watermark: int) -> None:
        await synced(self._state)
        self._synced_ceiling = max(self._synced_ceiling, ceiling)
        self._synced_watermark = max(self._synced_watermark, watermark)

    def _prepare(self, asked: Prepare) -> list[Promise | None]:
        if asked.watermark > self._synced_watermark:
            raise CallFailed(Reason.BUSY, "its disk is behind")
        copies = self._replica.read(Lookup([position for position, _ in asked.ballots], False))
        promises: list[Promise | None] = []
        for (position, ballot), record in zip(asked.ballots, copies.records, strict=False):
            rival = self._promise(position, ballot, allow_equal=False)
            promises.append(Promise(rival, None if rival else record, self._records.watermark))
        for index in copies.doubted:
            promises[index] = None
        return promises

    def _accept(self, asked: Accept) -> list[int | None]:
        rivals: list[int | None] = []
        rows: list[Row] = []
        for (position, ballot), record in zip(asked.ballots, asked.records, strict=False):
            rivals.append(
                None if self._doubts(position) else self._promise(position, ballot, allow_equal=True)
            )
            if rivals[-1] == 0 and self._would_pass_over(position, record):
                rivals[-1] = ballot  # The proposer prepares again, and then sees the write.
            if rivals[-1] == 0:
                rows.append((position, record))
        self._records.merge(rows)
        if self._now() < self.wants_commits_until:
            return [AWAIT_THE_COMMIT if rival == 0 else rival for rival in rivals]
        return rivals

    def _commit(self, asked: Commit) -> list[int | None]:
        """Store results. A doubting owner does not count: mending may take an old stamp for a ghost."""
        if asked.proposer not in (0, self._membership.me.id):
            self.other_proposers.note((position for position, _ in asked.rows), asked.proposer)
        # A node that gains an arc must log every tombstone, which may stand for a delete that it never saw.
        self._records.merge(asked.rows, is_from_paxos=not self._membership.topology.move)
        return [None if self._doubts(position) else 0 for position, _ in asked.rows]

    def _would_pass_over(self, position: bytes, proposal: bytes) -> bool:
        """Whether the proposal skips a write that this owner has, and that a read may have returned."""
        gaps = gaps_in(proposal)
        return bool(gaps and passed_over(decode(self._records.get(position)), gaps))

    def _read(self, asked: Positions) -> "SyncedCopies | asyncio.Future[SyncedCopies | CallFailed]":
        """Read records, and wait for a sync only if one of these keys has an unsynced write."""
        copies = SyncedCopies(self._replica.read(Lookup(asked.positions, False)), self._records.watermark)
        if self._records.are_synced(asked.positions):
            return copies
        reply: asyncio.Future[SyncedCopies | CallFailed] = asyncio.get_running_loop().create_future()
        self._state.after_sync(lambda failure: reply.set_result(failure or copies))
        return reply

    def _doubts(self, position: bytes) -> bool:
        return bool(self._damage.spans) and self._damage.doubts(cell_at(position))

    def _promise(self, position: bytes, ballot: int, *, allow_equal: bool) -> int:
        """Promise the ballot and return 0, or return the one to beat. An accept may equal the promise."""
        promised = self._recent.get(position) or self._older.get(position) or self._floor
        if ballot < promised + (not allow_equal) or not self._is_current(ballot):
            return max(promised, 1)
        if ballot > self._synced_ceiling:
            raise CallFailed(Reason.BUSY, "its disk is behind")
        if len(self._recent) >= PROMISES_MAX:
            self._floor = max(self._floor, max(self._older.values(), default=0))
            self._older, self._recent = self._recent, {}
        self._recent[position] = ballot
        self.hear_of(ballot)
        return 0
