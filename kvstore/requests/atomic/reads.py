"""Linearizable reads. Where a majority has synced the same state, that is the answer. Otherwise the read
goes through Paxos as an operation that changes nothing, which commits what it returns.
"""

from functools import partial

from cluster.errors import CallFailed
from cluster.membership.mesh import Mesh
from cluster.placement.ring import NodeId
from kvstore.model.atomic import Change, Effect
from kvstore.model.encoding import decode
from kvstore.model.problems import Problem, time_unknown
from kvstore.model.versions import Record
from kvstore.requests.atomic.acceptor import READ_SYNCED, SyncedCopies
from kvstore.requests.atomic.proposer import Atomic
from kvstore.requests.atomic.routing import AtomicRouter
from kvstore.requests.calls import Positions, with_refusals
from kvstore.requests.quorum import LINEARIZABLE
from kvstore.requests.reads import Copy, Read, Reader, Reading
from kvstore.requests.rounds import OnAnswers
from kvstore.requests.tally import Tally
from kvstore.stats import Stats

EXPIRY_MARGIN_MS = 100  # A value this close to its deadline is read through Paxos.


class SyncedReader(Reader):
    """Asks only for what owners have synced."""

    def __init__(self, mesh: Mesh, stats: Stats, router: AtomicRouter) -> None:
        super().__init__(mesh, stats)
        self._router = router
        self._watermark = 0  # The highest that any owner has reported.

    def ask(
        self,
        node: NodeId,
        operations: list[Read],
        in_place_of: tuple[NodeId, ...],
        on_answers: OnAnswers[Copy],
        epoch: int,
        deadline: float,
    ) -> None:
        def on_copies(node: NodeId, reply: SyncedCopies | CallFailed) -> None:
            if isinstance(reply, CallFailed):
                on_answers(node, reply)
            else:
                self._watermark = max(self._watermark, reply.watermark)
                on_answers(node, with_refusals(reply.copies.records, reply.copies.doubted))

        positions = Positions([read.position for read in operations])
        self.mesh.peers.call(node, READ_SYNCED, positions, on_copies, epoch, deadline)

    def _fits(self, read: Read, size: int) -> bool:
        """If not, it is refused."""
        if read.allowance:
            read.allowance.bytes_left -= size
            if read.allowance.bytes_left < 0:
                self.submit(read)
                return False
        return True

    def _settle(self, read: Read, size: int) -> None:
        if not self._fits(read, size):
            return
        operation = Atomic(read.key, LINEARIZABLE, read.deadline, Change("get"))
        operation.on_done = partial(_pass_on, read)
        self._router.start(operation)


class LinearizableReader(SyncedReader):
    def decided(self, tallies: list[Tally[Read, Copy]]) -> None:
        clock = self.mesh.clock
        now_ms, time_known = clock.now_ms(), clock.known
        for tally in tallies:
            read, copies = tally.subject, list(tally.answers.values())
            record = decode(copies[0])
            if not (self._agree(copies) and self._is_settled(record, now_ms)):
                self._settle(read, max(len(copy or b"") for copy in copies))
            elif not time_known and any(version.expires_ms for version in record.versions):
                self.retry(read, time_unknown())
            elif self._fits(read, len(copies[0] or b"")):
                read.conclude(Reading(record.clock, record.visible(now_ms), True))

    def _agree(self, copies: list[Copy]) -> bool:
        return copies.count(copies[0]) == len(copies)

    def _is_settled(self, record: Record, now_ms: int) -> bool:
        if not record.versions:
            return True
        return bool(record.visible(now_ms + EXPIRY_MARGIN_MS)) and not self._may_be_passed_over(record)

    def _may_be_passed_over(self, record: Record) -> bool:
        """A failed write from below the watermark could turn up under a proposal that creates the key."""
        slot, last = record.slot, record.clock.last
        return last[0] <= self._watermark and not (slot and slot.is_chosen and slot.dot == last)


def _pass_on(read: Read, outcome: Effect | Problem) -> None:
    read.conclude(outcome if isinstance(outcome, Problem) else Reading(outcome.clock, outcome.versions, True))
