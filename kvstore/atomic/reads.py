"""Linearizable reads, which are the default. They answer only with what a majority has synced.

Where the owners agree, that takes one round. Where they differ, their merge is written back first. Paxos is
needed only where an atomic operation or a transaction could still contradict the answer, and then runs as an
operation that changes nothing.
"""

from functools import partial, reduce

from cluster.membership.mesh import Mesh
from kvstore.atomic.acceptor import READ_SYNCED, SyncedCopies
from kvstore.atomic.operation import Atomic
from kvstore.atomic.routing import AtomicRouter
from kvstore.model.changes import Effect, Look
from kvstore.model.encoding import decode, is_lasting_overwrite, merge_encoded
from kvstore.model.problems import Problem, time_unknown
from kvstore.model.stats import Stats
from kvstore.model.versions import Record
from kvstore.replication.cadence import LaterRoundCadence
from kvstore.replication.calls import STORE_AND_GET_WATERMARK, Positions, Rows, with_refusals
from kvstore.replication.operations import Operation
from kvstore.replication.quorum import LINEARIZABLE
from kvstore.replication.reads import Copy, Read, Reader, Reading
from kvstore.replication.rounds import Answers, Call, Step
from kvstore.replication.tally import Tally

EXPIRY_MARGIN_MS = 100  # A value this close to its deadline is read through Paxos.


class QuorumReader(Reader):
    """Serves sloppy reads and those of listings. It needs Paxos only for a lock or an open proposal."""

    def __init__(self, mesh: Mesh, stats: Stats, router: AtomicRouter) -> None:
        super().__init__(mesh, stats)
        self._router = router

    def _read_what_is_held(self, read: Read, before: Reading) -> None:
        may_be_stale = not read.quorum.strict and self._stand_ins_suffice(before.versions)
        self._read_through_paxos(read, before if may_be_stale else None)

    def _read_through_paxos(self, read: Read, on_failure: Reading | None = None) -> None:
        if not self._charge_or_refuse(read, 0):
            return
        operation = Atomic(read.key, LINEARIZABLE, read.deadline, Look())
        operation.on_done = partial(_pass_on, read, on_failure)
        self._router.start(operation)


class SyncedReader(QuorumReader):
    """The base of default reads and of a watch's. It asks only for what owners have synced."""

    _watermark = 0  # The highest that any owner has reported.

    def ask(self, call: Call[Read, Copy]) -> None:
        self.send(call, READ_SYNCED, Positions([read.position for read in call.operations]), self._copies_in)

    def _copies_in(self, reply: SyncedCopies) -> Answers[Copy]:
        self._watermark = max(self._watermark, reply.watermark)
        return with_refusals(reply.copies.records, reply.copies.doubted)


class WriteBack(Operation[int]):
    """Its outcome is the highest watermark of the owners that synced the record."""

    __slots__ = ("record",)

    def __init__(self, read: Read, record: bytes) -> None:
        Operation.__init__(self, read.key, read.quorum, read.deadline, len(record))
        self.record = record


class WritingBack(Step[WriteBack, int]):
    """Has a majority sync the merge of records that differed."""

    cadence = LaterRoundCadence

    def ask(self, call: Call[WriteBack, int]) -> None:
        rows = Rows([(operation.position, operation.record) for operation in call.operations])
        self.send(call, STORE_AND_GET_WATERMARK, rows, lambda watermark: [watermark] * len(call.operations))

    def decided(self, tallies: list[Tally[WriteBack, int]]) -> None:
        for tally in tallies:
            tally.subject.conclude(max(tally.answers.values()))


class LinearizableReader(SyncedReader):
    """Serves default reads."""

    def __init__(self, mesh: Mesh, stats: Stats, router: AtomicRouter) -> None:
        super().__init__(mesh, stats, router)
        self._writing_back = WritingBack(mesh, stats)

    def decided(self, tallies: list[Tally[Read, Copy]]) -> None:
        proposals_have_gaps = self.mesh.membership.topology.level >= 3
        for tally in tallies:
            read = tally.subject
            data, *others = tally.answers.values()
            is_agreed = others.count(data) == len(others)
            if not is_agreed:
                data = reduce(merge_encoded, filter(None, (data, *others)))
            record = decode(data)
            if read.allowance and not self._charge_or_refuse(
                read, sum(len(it.value) for it in record.versions)
            ):
                continue
            if (record.lock or record.slot) and record.may_be_outdated:
                self._read_through_paxos(read)
            elif data and not is_agreed:
                self.stats.read_repairs += sum(copy != data for copy in tally.answers.values())
                self._write_back(read, record, data)
            elif data and proposals_have_gaps and is_lasting_overwrite(data):  # By far the most common.
                read.conclude(Reading(record.clock, list(record.versions), True))
            elif self._may_be_passed_over(record):
                self._read_through_paxos(read)
            else:
                self._answer(read, record)

    def _write_back(self, read: Read, record: Record, merged: bytes) -> None:
        if self._is_overtaken(record, self._watermark):
            self._read_through_paxos(read)
        else:
            write_back = WriteBack(read, merged)
            write_back.on_done = partial(self._on_written_back, read, record)
            self._writing_back.submit(write_back)

    def _on_written_back(self, read: Read, record: Record, outcome: int | Problem) -> None:
        if isinstance(outcome, Problem):
            read.conclude(outcome)
        elif self._is_overtaken(record, outcome):
            self._read_through_paxos(read)
        else:
            self._answer(read, record)

    def _answer(self, read: Read, record: Record) -> None:
        """With a record that a majority has synced. Only Paxos can say that its last value has expired."""
        clock = self.mesh.clock
        now_ms = clock.now_ms()
        if not clock.known and any(version.expires_ms for version in record.versions):
            self.retry(read, time_unknown())
        elif record.versions and not record.visible(now_ms + EXPIRY_MARGIN_MS) and self._has_paxos():
            self._read_through_paxos(read)
        else:
            read.conclude(Reading(record.clock, record.visible(now_ms), True))

    def _is_overtaken(self, record: Record, watermark: int) -> bool:
        """Whether a proposal that has not seen the record could create the key above it."""
        return record.clock.highest <= watermark and self._has_paxos()

    def _may_be_passed_over(self, record: Record) -> bool:
        """Whether a proposal that never saw this value could still replace it, so that Paxos must decide.

        From level 3 on, an owner that holds an overwrite refuses such a proposal, unless that came first.
        """
        slot = record.slot
        if not (record.versions and self._is_overtaken(record, self._watermark)):
            return False
        if self.mesh.membership.topology.level >= 3 and record.versions[-1].dot == record.clock.floor:
            return bool(slot and slot.proposal)
        return not (slot and slot.is_chosen and slot.dot == record.clock.last)

    def _has_paxos(self) -> bool:
        return self.mesh.membership.topology.level >= 2


def _pass_on(read: Read, on_failure: Reading | None, outcome: Effect | Problem) -> None:
    if isinstance(outcome, Problem):
        read.conclude(on_failure or outcome)
    else:
        read.conclude(Reading(outcome.clock, outcome.versions, True))
