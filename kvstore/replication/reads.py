"""Reads that need not be linearizable, such as sloppy ones, and the repair of stale owners."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import attrgetter

from msgspec import Struct

from cluster.membership.mesh import Mesh
from cluster.moves.records import Row
from cluster.placement.ring import NodeId, majority
from cluster.rpc.peers import ignore_reply
from kvstore.model.encoding import decode, merge_encoded
from kvstore.model.problems import Problem, TooLarge, time_unknown
from kvstore.model.stats import Stats
from kvstore.model.versions import Clock, Dot, Version
from kvstore.replication import calls
from kvstore.replication.calls import Lookup, Rows, with_refusals
from kvstore.replication.operations import Operation
from kvstore.replication.quorum import STRICT
from kvstore.replication.rounds import Call, Step
from kvstore.replication.tally import Tally

DEADLINES_APART_S_MAX = 0.05  # Of reads that share an outcome.

_DOT_OF = attrgetter("dot")

Copy = bytes | None


class Reading(Struct, gc=False):
    """What a read found: the key's unexpired versions, and the clock for its context."""

    clock: Clock
    versions: list[Version]  # Empty means that the key is absent.
    strict: bool

    @property
    def dots(self) -> Iterable[Dot]:
        return map(_DOT_OF, self.versions)


@dataclass(slots=True)
class Allowance:
    """How many more bytes a set of reads may bring into memory."""

    bytes_left: int


class Read(Operation[Reading]):
    """One client's read of one key."""

    __slots__ = ("allowance",)

    allowance: Allowance | None


class Reader(Step[Read, Copy]):
    """Answers with the merge of the copies that it got, and repairs the stale ones afterwards."""

    def __init__(self, mesh: Mesh, stats: Stats) -> None:
        super().__init__(mesh, stats)
        self._gathered: dict[bytes, Read] = {}  # The first read of each key that waits for the next round.

    def submit(self, operation: Read) -> None:
        """Reads of a key that would go in one round share the first one's outcome."""
        first = operation if operation.allowance else self._gathered.setdefault(operation.position, operation)
        if first is not operation and _can_stand_for(first, operation):
            operation.leave_its_wave()
            first.followers += (operation,)
        elif operation.allowance and operation.allowance.bytes_left < 0:
            problem = TooLarge("the batch's values pass its size limit; read this key in another")
            self.mesh.loop.call_soon(operation.conclude, problem)
        else:
            Step.submit(self, operation)

    def _start_round(self) -> None:
        self._gathered = {}  # Once a read has begun, it may miss a write that a later one must see.
        super()._start_round()

    async def read_some(
        self, keys: list[bytes], deadline: float, bytes_max: int
    ) -> dict[bytes, Reading | Problem]:
        """Strict reads of as many of the keys as fit. The first is always among them."""
        allowance = Allowance(bytes_max)
        reads = [Read(key, STRICT, deadline) for key in keys]
        for read in reads:
            read.allowance = None if read is reads[0] else allowance
            self.submit(read)
        outcomes = {read.key: await read.ended() for read in reads}
        return {key: outcome for key, outcome in outcomes.items() if not isinstance(outcome, TooLarge)}

    def ask(self, call: Call[Read, Copy]) -> None:
        lookup = Lookup([read.position for read in call.operations], bool(call.in_place_of))
        self.send(call, calls.READ_EACH, lookup, lambda copies: with_refusals(copies.records, copies.doubted))

    def decided(self, tallies: list[Tally[Read, Copy]]) -> None:
        clock = self.mesh.clock
        now_ms, time_known = clock.now_ms(), clock.known
        repairs: dict[NodeId, list[Row]] = defaultdict(list)
        for tally in tallies:
            read = tally.subject
            data, *others = tally.answers.values()
            if others.count(data) != len(others):
                data = _merged(tally, repairs)
            record = decode(data)
            versions = record.visible(now_ms)
            if read.allowance and not self._charge_or_refuse(read, sum(len(it.value) for it in versions)):
                continue
            if not time_known and any(version.expires_ms for version in record.versions):
                self.retry(read, time_unknown())
            elif record.may_be_outdated and not tally.stand_ins and _has_a_majority(tally):
                self._read_what_is_held(read, Reading(record.clock, versions, False))
            elif not tally.stand_ins or self._stand_ins_suffice(versions):
                read.conclude(Reading(record.clock, versions, not tally.stand_ins))
            else:
                read.quorum = read.quorum._replace(strict=True)
                self.submit(read)
        if repairs:
            self._repair(repairs, tallies[0].needs.placement.topology.epoch)

    @abstractmethod
    def _read_what_is_held(self, read: Read, before: Reading) -> None:
        """End a read that has met a locked write or an open proposal. `before` is what that would replace."""

    def _charge_or_refuse(self, read: Read, size: int) -> bool:
        """Take `size` from the read's allowance. If that is overdrawn, `submit` refuses the read."""
        if read.allowance:
            read.allowance.bytes_left -= size
            if read.allowance.bytes_left < 0:
                self.submit(read)
                return False
        return True

    def _stand_ins_suffice(self, versions: list[Version]) -> bool:
        """A stand-in's "absent" says nothing, so only the owners can show that a key is absent."""
        return bool(versions)

    def _repair(self, repairs: dict[NodeId, list[Row]], epoch: int) -> None:
        for owner, rows in repairs.items():
            self.stats.read_repairs += len(rows)
            self.mesh.peers.call(owner, calls.STORE, Rows(rows), ignore_reply, epoch)


def _has_a_majority(tally: Tally[Read, Copy]) -> bool:
    return tally.needs.least >= min(majority(ring.copies) for ring in tally.needs.placement.topology.rings)


def _can_stand_for(first: Read, read: Read) -> bool:
    return first.quorum == read.quorum and 0 <= read.deadline - first.deadline <= DEADLINES_APART_S_MAX


def _merged(tally: Tally[Read, Copy], repairs: dict[NodeId, list[Row]]) -> bytes:
    """The merge of copies that differ. The owners that lack some of it are added to `repairs`."""
    record = reduce(merge_encoded, filter(None, tally.answers.values()))
    for node, copy in tally.answers.items():
        if copy != record and node not in tally.stand_ins:
            repairs[node].append((tally.subject.position, record))
    return record
