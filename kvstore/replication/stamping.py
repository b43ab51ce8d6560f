"""A write's first round: ask the owners for the key's highest stamp, and stamp the write once above it.

Stamping again after a conflict would be faster, but can bring a replaced value back.
"""

from collections import defaultdict
from functools import partial
from random import Random

from cluster.membership.mesh import Mesh
from cluster.tasks import Tasks
from kvstore.model import versions
from kvstore.model.attempts import ClientAttempt, id_from
from kvstore.model.encoding import encode
from kvstore.model.problems import LateAttempt, Problem, time_unknown
from kvstore.model.stats import Stats
from kvstore.model.versions import CONFIRMED, Clock, Dot, Record
from kvstore.replication import calls
from kvstore.replication.calls import Lookup, Stamps, with_refusals
from kvstore.replication.minting import Minter, Minters
from kvstore.replication.replica import Replica
from kvstore.replication.rounds import Answers, Call, Step
from kvstore.replication.tally import Tally
from kvstore.replication.writes import Storer, Write, Written
from kvstore.replication.yielding import Yielding

TIME_TO_YIELD = 15  # The pauses that a write must have time for, so that one costs it little.
CLOCK_STEP_US = 100_000  # A clock that goes back further than this has been put right.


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
        self._minter = Minter(mesh, replica, storer, stats, rng)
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
        updates: dict[Minters, list[Write]] = defaultdict(list)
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
                updates[Minters(owners, tally.stand_ins, epoch, above)].append(write)
        for minters, writes in updates.items():
            self._tasks.spawn(self._minter.mint_all(minters, writes))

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


def _stamps_in(writes: list[Write], reply: Stamps) -> Answers[int]:
    for index in reply.wanted:
        writes[index].is_asked_to_yield = True
    return with_refusals(reply.highest, reply.doubted)
