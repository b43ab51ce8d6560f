"""A plain write, and its second round, which stores its record. `stamping.py` has the first."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from msgspec import Struct

from cluster.errors import CallFailed, Reason
from cluster.membership.mesh import Mesh
from cluster.placement.ring import NodeId
from kvstore.model.attempts import ClientAttempt
from kvstore.model.problems import NotReady, Problem, QuorumFailed
from kvstore.model.stats import Stats
from kvstore.model.versions import Clock, Dot, Version, tag_of
from kvstore.replication import calls
from kvstore.replication.cadence import LaterRoundCadence
from kvstore.replication.calls import Rows, RowsFor
from kvstore.replication.operations import Operation
from kvstore.replication.quorum import Quorum
from kvstore.replication.rounds import Call, Step
from kvstore.replication.tally import Tally
from kvstore.storage.hints import Hints
from kvstore.storage.store import NO_ROOM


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

    def store_together(self, writes: list[Write], record: bytes) -> None:
        """For writes of one key, which have their `written`. The record holds them all, and is sent once."""
        by_quorum: dict[Quorum, list[Write]] = defaultdict(list)
        for write in writes:
            write.record = record
            by_quorum[write.quorum].append(write)
        for quorum, its in by_quorum.items():
            carrier = first = its[0]
            if len(its) > 1:
                carrier = Write(first.key, quorum, min(it.deadline for it in its), first.versions, first.seen)
                carrier.written = Written(first.written.clock, (), True)
                carrier.on_done = partial(self._conclude_all, its)
            self.store(carrier, carrier.written, record)

    def _conclude_all(self, writes: list[Write], outcome: Written | Problem) -> None:
        for write in writes:
            if isinstance(outcome, Written):
                write.written.strict &= outcome.strict
            self.mesh.loop.call_soon(
                write.conclude, write.written if isinstance(outcome, Written) else outcome
            )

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
