"""Quorum writes: ask the owners for the key's highest stamp, stamp once above it, then store.

Stamping again after a conflict would be faster, but can bring a replaced value back.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import NamedTuple

from msgspec import Struct

from cluster.errors import CallFailed, Reason
from cluster.membership.mesh import Mesh
from cluster.placement.ring import NodeId
from cluster.tasks import Tasks
from kvstore.model import versions
from kvstore.model.attempts import ClientAttempt, id_from
from kvstore.model.encoding import decode, encode
from kvstore.model.limits import SIBLINGS_MAX
from kvstore.model.problems import LateAttempt, NotReady, Problem, QuorumFailed, TooManySiblings, time_unknown
from kvstore.model.stats import Stats
from kvstore.model.versions import CONFIRMED, Clock, Dot, Record, Version, tag_of
from kvstore.replication import calls
from kvstore.replication.cadence import LaterRoundCadence
from kvstore.replication.calls import Lookup, Mint, Minted, Rows, RowsFor, Stamps, Update, with_refusals
from kvstore.replication.operations import Operation
from kvstore.replication.quorum import Quorum
from kvstore.replication.replica import Replica
from kvstore.replication.rounds import Answers, Call, Step
from kvstore.replication.tally import Tally
from kvstore.replication.yielding import Yielding
from kvstore.storage.hints import Hints
from kvstore.storage.store import NO_ROOM

MINT_BYTES = 1 << 20
TIME_TO_YIELD = 15  # The pauses that a write must have time for, so that one costs it little.
CLOCK_STEP_US = 100_000  # A clock that goes back further than this has been put right.


class Written(Struct, gc=False):
    clock: Clock  # What the writer had seen, and this write.
    dots: Sequence[Dot]
    strict: bool

    @property
    def tag(self) -> int:
        """The number in the ETag of the value, if one was written."""
        return tag_of(next(iter(self.dots), self.clock.floor))


class Write(Operation[Written]):
    """Puts `versions` in place of what `seen` covers, or of everything if that is None.

    No version makes it a delete. Only an import has several.
    """

    __slots__ = (
        "attempt",
        "attempt_id",
        "cancelled",
        "has_yielded",
        "is_asked_to_yield",
        "record",
        "seen",
        "ttl_ms",
        "versions",
        "written",
    )

    written: Written
    attempt_id: int  # Of a write with a context; 0 below level 3.

    def __init__(
        self, key: bytes, quorum: Quorum, deadline: float, versions: Sequence[Version], seen: Clock | None
    ) -> None:
        Operation.__init__(self, key, quorum, deadline)
        self.versions = versions
        self.seen = seen
        self.ttl_ms = 0  # Still to be turned into a deadline, once the time is known.
        self.attempt: ClientAttempt | None = None
        self.cancelled: tuple[int, ...] = ()
        self.is_asked_to_yield = self.has_yielded = False  # To a transaction.
        self.record = b""  # Once set it never changes, even if the ring does.


async def all_written(writes: Sequence[Write]) -> None:
    """Wait for the writes. The first failure is raised for all, and never says that nothing changed."""
    for write in writes:
        if isinstance(problem := await write.ended(), Problem):
            kind = QuorumFailed if isinstance(problem, NotReady) else type(problem)
            detail = f"other keys may have been written, or still be, but one failed: {problem.detail}"
            raise kind(detail, **problem.facts | {"maybe_applied": True})


class Storer(Step[Write, None]):
    """A write's second round, which stores the record. Owners that miss it get it later, as a hint."""

    asks_every_owner = True
    cadence = LaterRoundCadence

    def __init__(self, mesh: Mesh, hints: Hints, stats: Stats) -> None:
        super().__init__(mesh, stats)
        self._hints = hints
        self._no_hints_until = 0.0

    def store(self, write: Write, written: Written, record: bytes) -> None:
        write.written, write.record, write.size = written, record, len(record)
        self.submit(write)

    def keep_no_hints_until(self, deadline: float) -> None:
        """Keep no hints for writes that ended by `deadline`, as a purge has found that they left none."""
        self._no_hints_until = max(self._no_hints_until, deadline)

    def ask(self, call: Call[Write, None]) -> None:
        writes = call.operations
        if call.node in self.mesh.disks.full() and any(write.versions for write in writes):
            self._ask_for_deletes(call)
            return
        rows = [(write.position, write.record) for write in writes]
        if call.in_place_of:
            hints = RowsFor(rows, list(call.in_place_of))
            self.send(call, calls.STORE_HINTS, hints, lambda _: [None] * len(writes))
        else:
            self.send(
                call, calls.STORE_AND_GET_WATERMARK, Rows(rows), partial(self._refusals_by_watermark, writes)
            )

    def failure(self, tally: Tally[Write, None]) -> Problem:
        return tally.failure("try again, and note that the write may still take effect", maybe_applied=True)

    def _ask_for_deletes(self, call: Call[Write, None]) -> None:
        """Send a full node only the deletes, which may free it. It refuses any call with a value in it."""
        no_room = CallFailed(Reason.STORAGE, NO_ROOM)

        def on_deleted(node: NodeId, answers: Sequence[CallFailed | None] | CallFailed) -> None:
            if not isinstance(answers, CallFailed):
                each = iter(answers)
                answers = [no_room if write.versions else next(each) for write in call.operations]
            call.on_answers(node, answers)

        if deletes := [write for write in call.operations if not write.versions]:
            self.ask(replace(call, operations=deletes, on_answers=on_deleted))
        else:
            self.mesh.loop.call_soon(call.on_answers, call.node, no_room)

    def refusal(self, obstacle: str) -> Problem:
        return QuorumFailed(f"{obstacle}; the write may still take effect", maybe_applied=True)

    def _refusals_by_watermark(self, writes: list[Write], watermark: int) -> list[CallFailed | None]:
        """Refuse overwrites not above the watermark, as an atomic creation may have passed them unseen."""
        return [
            CallFailed(Reason.BUSY, "a purge has overtaken the write's clock")
            if write.seen is None and write.written.clock.floor[0] <= watermark
            else None
            for write in writes
        ]

    def decided(self, tallies: list[Tally[Write, None]]) -> None:
        for tally in tallies:
            write = tally.subject
            if tally.stand_ins:
                write.written.strict = False
            write.conclude(write.written)

    def missed(self, owner: NodeId, operations: list[Write]) -> None:
        is_full = owner in self.mesh.disks.full()  # Values kept for it would only fill this disk too.
        rows = [
            (write.position, write.record)
            for write in operations
            if write.deadline > self._no_hints_until and not (is_full and write.versions)
        ]
        try:
            if rows and self.mesh.membership.belongs:
                self._hints.add(rows, [owner])
        except CallFailed:
            rows = []
        self.stats.hints_dropped += len(operations) - len(rows)  # Anti-entropy will bring them instead.


class _Minters(NamedTuple):
    """The nodes that have just answered for some writes, any of which can give them their dots."""

    owners: tuple[NodeId, ...]
    stand_ins: tuple[NodeId, ...]
    epoch: int
    above: int  # The stamp of a write's spare dot. One that an owner gives it is higher.


class Writer(Step[Write, int]):
    """A write's first round, which learns the key's highest stamp and then stamps the write above it."""

    def __init__(
        self,
        mesh: Mesh,
        replica: Replica,
        storer: Storer,
        yielding: Yielding,
        stats: Stats,
        rng: Random,
        tasks: Tasks,
    ) -> None:
        super().__init__(mesh, stats)
        self._replica = replica
        self._storer = storer
        self._pause_s = yielding.pause_s
        self._rng = rng
        self._tasks = tasks
        # Not the replica's actor, whose clock entries would then cover overwrites that it never held.
        self._actor, self._last_stamp = rng.getrandbits(63), 0

    def start(self, write: Write) -> None:
        if write.seen is not None and not write.versions:
            self._storer.store(write, Written(write.seen, (), True), encode(Record(write.seen)))
        else:
            self.submit(write)

    def ask(self, call: Call[Write, int]) -> None:
        lookup = Lookup([write.position for write in call.operations], bool(call.in_place_of))
        self.send(call, calls.STAMP_EACH, lookup, partial(_stamps_in, call.operations))

    def failure(self, tally: Tally[Write, int]) -> Problem:
        return tally.failure("nothing was changed, so try again", maybe_applied=False)

    def decided(self, tallies: list[Tally[Write, int]]) -> None:
        now_us = self._now_us()
        updates: dict[_Minters, list[Write]] = defaultdict(list)
        for tally in tallies:
            write, highest = tally.subject, self._highest(tally)
            if write.is_asked_to_yield and self._yields(write):
                continue
            if write.attempt:
                try:
                    highest = self._stamp_to_exceed(write.attempt, highest, len(write.versions))
                except LateAttempt as problem:
                    write.conclude(problem.with_traceback(None))
                    continue
            if write.ttl_ms and not self._set_deadline(write, now_us):
                self.retry(write, time_unknown())
            elif len(write.versions) > 1:
                self._store_siblings(write, max(highest, now_us), not tally.stand_ins)
            elif write.seen is None:
                record = versions.overwritten(
                    self._dot_above(highest), write.versions[0] if write.versions else None
                )
                self._storer.store(write, Written(record.clock, (), not tally.stand_ins), encode(record))
            else:
                owners = tuple(node for node in tally.answers if node not in tally.stand_ins)
                epoch = tally.needs.placement.topology.epoch
                above = max(highest, now_us, write.seen.highest) + 1
                self._name_attempts(write)
                updates[_Minters(owners, tally.stand_ins, epoch, above)].append(write)
        for minters, writes in updates.items():
            self._tasks.spawn(self._mint_all(minters, writes))

    def _yields(self, write: Write) -> bool:
        """Start the write again after a pause, unless it has waited once or may then run out of time."""
        if write.has_yielded or write.deadline - self.mesh.loop.time() < TIME_TO_YIELD * self._pause_s:
            return False
        write.has_yielded = True
        write.leave_its_wave()
        self.mesh.loop.call_later(self._pause_s, self.submit, write)
        return True

    def _highest(self, tally: Tally[Write, int]) -> int:
        return max(tally.answers.values())

    def _stamp_to_exceed(self, attempt: ClientAttempt, highest: int, versions: int) -> int:
        """Raises `LateAttempt` if the write's stamp would pass the attempt's limit."""
        attempt.check_stamp(max(highest, self._last_stamp) + 1 + versions)
        return max(highest, attempt.after)

    def _name_attempts(self, write: Write) -> None:
        write.attempt_id = 0
        if self.mesh.membership.topology.level >= 3:
            write.attempt_id = (write.attempt and write.attempt.id) or id_from(self._rng.getrandbits(63))
            write.cancelled = write.attempt.earlier_ids if write.attempt else ()

    def _now_us(self) -> int:
        now_us = int(self.mesh.clock.now_s() * 1e6)
        if now_us < self._last_stamp - CLOCK_STEP_US:
            self._actor, self._last_stamp = self._rng.getrandbits(63), 0
        self._last_stamp = max(self._last_stamp, now_us)
        return now_us

    def _dot_above(self, highest: int) -> Dot:
        """A dot above `highest` that follows the clock. A stamp ahead of it lifts only its own key."""
        if highest > self._last_stamp:
            return highest + 1, self._rng.getrandbits(63)
        self._last_stamp += 1
        return self._last_stamp, self._actor

    def _set_deadline(self, write: Write, now_us: int) -> bool:
        if self.mesh.clock.known:
            write.versions = [write.versions[0]._replace(expires_ms=now_us // 1000 + write.ttl_ms)]
            write.ttl_ms = 0
        return not write.ttl_ms

    def _store_siblings(self, write: Write, above: int, strict: bool) -> None:
        """Store imported siblings under a new actor, which has no earlier dots to vouch for."""
        actor, stamp = self._rng.getrandbits(63), max(above, write.seen.highest if write.seen else 0) + 1
        attempt = 0
        if write.seen is not None:
            self._name_attempts(write)
            attempt = write.attempt_id and write.attempt_id | CONFIRMED
        siblings = tuple(
            version._replace(dot=(stamp + index, actor), attempt=attempt)
            for index, version in enumerate(write.versions, 1)
        )
        clock = (write.seen or Clock((stamp, actor))).join(Clock(vector=(siblings[-1].dot,)))
        written = Written(clock, [version.dot for version in siblings], strict)
        self._storer.store(write, written, encode(Record(clock, tuple(sorted(write.cancelled)), siblings)))

    async def _mint_all(self, minters: _Minters, writes: list[Write]) -> None:
        first = size = 0
        for index, write in enumerate(writes, 1):
            size += len(write.versions[0].value)
            if size >= MINT_BYTES or index == len(writes):
                await self._mint(minters, writes[first:index])
                first, size = index, 0

    async def _mint(self, minters: _Minters, writes: list[Write]) -> None:
        """An owner gives the dots. If it falls silent, the others store the writes under their spare ones."""
        deadline = min(write.deadline for write in writes)
        for tries, node in enumerate((*minters.owners, *minters.stand_ins, None), 1):
            if self.mesh.loop.time() >= deadline:
                break
            updates = [self._update(write, minters, node) for write in writes]
            mint = Mint(updates, minters.above, self._rng.getrandbits(63) + 1, node in minters.owners)
            # Only an owner can hold a key to the sibling limit, so the last one may take its time.
            patient_until = deadline if tries == len(minters.owners) else 0
            try:
                if node is None:
                    results = self._replica.mint(mint)
                else:
                    results = await self.mesh.peers.ask(
                        node, calls.MINT, mint, epoch=minters.epoch, deadline=patient_until
                    )
            except CallFailed:
                # It may yet be minted there, perhaps after this write has been replaced.
                for write in writes:
                    write.cancelled += (write.attempt_id or mint.attempt,)
                continue
            for write, minted in zip(writes, results, strict=False):
                self._take_dot(write, minted, not minters.stand_ins)
            if rest := writes[len(results) :]:
                await self._mint(minters, rest)
            return
        for write in writes:
            self.stats.quorum_failures += 1
            write.conclude(
                QuorumFailed(
                    "no owner took the write in time; try again, it may still take effect", maybe_applied=True
                )
            )

    def _update(self, write: Write, minters: _Minters, node: NodeId | None) -> Update:
        """Whatever covers or buries an unconfirmed dot does so to the spare one too, which is lower."""
        version, attempt = write.versions[0], write.attempt_id
        if attempt and (attempt in write.cancelled or node not in minters.owners):
            version = version._replace(dot=(minters.above, attempt), attempt=attempt | CONFIRMED)
        elif attempt:
            cannot_fall_silent = node == self.mesh.membership.me.id
            version = version._replace(attempt=attempt | CONFIRMED if cannot_fall_silent else attempt)
        return Update(write.position, write.seen or Clock(), version, write.cancelled)

    def _take_dot(self, write: Write, minted: Minted | None, strict: bool) -> None:
        if minted:
            clock = (write.seen or Clock()).join(Clock(dots=(minted.dot,)))
            record = _confirmed(minted) if write.attempt_id else minted.record
            self._storer.store(write, Written(clock, [minted.dot], strict), record)
        else:
            write.conclude(
                TooManySiblings(
                    f"the key is at its limit of {SIBLINGS_MAX} siblings or of their total size; "
                    "read it, merge them, and write the result with that context"
                )
            )


def _stamps_in(writes: list[Write], reply: Stamps) -> Answers[int]:
    for index in reply.wanted:
        writes[index].is_asked_to_yield = True
    return with_refusals(reply.highest, reply.doubted)


def _confirmed(minted: Minted) -> bytes:
    record = decode(minted.record)
    live = tuple(
        v._replace(attempt=v.attempt | CONFIRMED) if v.dot == minted.dot else v for v in record.versions
    )
    return minted.record if live == record.versions else encode(record._replace(versions=live))
