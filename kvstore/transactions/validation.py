"""Checks that keys are still as a transaction saw them, and that no other transaction is writing them.

All keys were seen before any is checked. So if none has changed, they were all like that at one instant
between the two, and that is the transaction's place in the order. What was seen is on a majority already,
so one round is enough, and nothing is written back.
"""

from functools import reduce

from kvstore.model.changes import Seen
from kvstore.model.encoding import decode, merge_encoded
from kvstore.model.problems import time_unknown
from kvstore.model.versions import Holder, Record, proposed_state
from kvstore.replication.calls import READ_WITHOUT_VALUES, Positions, with_refusals
from kvstore.replication.operations import Operation
from kvstore.replication.quorum import LINEARIZABLE
from kvstore.replication.reads import Copy
from kvstore.replication.rounds import Call, Step
from kvstore.replication.tally import Tally


class Validating(Step[Operation[Record], Copy]):
    """Reads records from a majority, without their values."""

    async def changed(self, seen: dict[bytes, Seen | None], holder: Holder, deadline: float) -> list[bytes]:
        """The keys that fail. Raises the `Problem` that kept one from being read."""
        reads = {key: Operation[Record](key, LINEARIZABLE, deadline) for key in seen}
        for read in reads.values():
            self.submit(read)
        records = {key: await read.result() for key, read in reads.items()}
        return [key for key, it in records.items() if not self._is_valid(latest_state(it), seen[key], holder)]

    def ask(self, call: Call[Operation[Record], Copy]) -> None:
        positions = Positions([read.position for read in call.operations])
        self.send(call, READ_WITHOUT_VALUES, positions, lambda it: with_refusals(it.records, it.doubted))

    def decided(self, tallies: list[Tally[Operation[Record], Copy]]) -> None:
        for tally in tallies:
            copies = [copy for copy in tally.answers.values() if copy]
            tally.subject.conclude(decode(reduce(merge_encoded, copies) if copies else None))

    def _is_valid(self, record: Record, seen: Seen | None, holder: Holder) -> bool:
        clock = self.mesh.clock
        if not clock.known and any(version.expires_ms for version in record.versions):
            raise time_unknown()
        is_unchanged = Seen.of(record.clock, record.visible(clock.now_ms())) == seen
        return is_unchanged and not is_written_by_another(record, holder)


def latest_state(record: Record) -> Record:
    """If its open proposal was not chosen, the key's true state lies between that and what was seen."""
    return proposed_state(record) if record.has_an_open_proposal else record


def is_written_by_another(record: Record, holder: Holder) -> bool:
    return record.has_a_pending_write and record.holder != holder
