"""What is stored for a key: its live versions, and a clock of all the writes that it has seen.

Records form a join-semilattice: `merge` is commutative, associative and idempotent, and equal states
are equal values. A version that a clock covers but its record lacks has been replaced or deleted, so a
tombstone is simply a record with no versions.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

Dot = tuple[int, int]  # A stamp and the actor that made it. Stamps follow microseconds since 1970.

NO_DOT: Dot = (0, 0)
FIRST_ACTOR = 1  # Of the dot that an atomic operation takes just above the watermark.
NEWEST_KEPT = 8
ORIGINS_KEPT = 8
CONFIRMED = 1  # A bit of a version's attempt: the write will not be given a second dot.
RELEASED = 1  # As a deadline: the version has expired for good, and its value is gone.
REMNANT = "\0"  # As the content type of a version with a deadline: it only remembers an item that is gone.

_TAG_MASK = (1 << 63) - 1


class Version(NamedTuple):
    """One value of a key, with the dot of the write that made it."""

    dot: Dot
    # Names the attempt that made it, so that a later one can cancel it; 0 for an overwrite. A touch keeps the
    # old tag here, below 0.
    attempt: int
    value: bytes
    content_type: str
    content_encoding: str
    written_ms: int
    expires_ms: int  # 0 for never.

    def expired(self, now_ms: int) -> bool:
        return 0 < self.expires_ms <= now_ms

    @property
    def tag(self) -> int:
        return ~self.attempt if self.attempt < 0 else tag_of(self.dot)

    def without_value(self) -> "Version":
        dot, attempt, _, content_type, content_encoding, written_ms, expires_ms = self
        return Version(dot, attempt, b"", content_type, content_encoding, written_ms, expires_ms)

    def with_dot(self, dot: Dot, attempt: int) -> "Version":
        """Does what `_replace` would, which is too slow for every write."""
        _, _, value, content_type, content_encoding, written_ms, expires_ms = self
        return Version(dot, attempt, value, content_type, content_encoding, written_ms, expires_ms)

    def released(self) -> "Version":
        """This version without its value. Its deadline replaces the time of writing, for the purge."""
        return Version(self.dot, self.attempt, b"", "", "", self.expires_ms, RELEASED)

    def touched(self, expires_ms: int) -> "Version":
        return self._replace(attempt=~self.tag, expires_ms=expires_ms)


def tag_of(dot: Dot) -> int:
    """The number in an ETag. It must stay the same in every release."""
    return (dot[0] * 0x9E3779B97F4A7C15 + dot[1]) & _TAG_MASK


class Clock(NamedTuple):
    """A set of dots."""

    floor: Dot = NO_DOT  # The last overwrite. It covers itself and every lower dot.
    vector: tuple[Dot, ...] = ()  # Each covers its actor's dots up to its stamp.
    dots: tuple[Dot, ...] = ()  # Each covers only itself.

    @staticmethod
    def of(floor: Dot, vector: Iterable[Dot], dots: Iterable[Dot]) -> "Clock":
        """The one form of this set: sorted, with no entry that another implies."""
        latest = {actor: stamp for stamp, actor in sorted(vector) if (stamp, actor) > floor}
        return Clock(
            floor,
            tuple(sorted((stamp, actor) for actor, stamp in latest.items())),
            tuple(sorted({dot for dot in dots if dot > floor and dot[0] > latest.get(dot[1], 0)})),
        )

    @property
    def last(self) -> Dot:
        floor, vector, dots = self
        return max((floor, *vector[-1:], *dots[-1:])) if vector or dots else floor

    @property
    def highest(self) -> int:
        return self.last[0]

    def covers(self, dot: Dot) -> bool:
        return (
            dot <= self.floor
            or dot in self.dots
            or any(actor == dot[1] and stamp >= dot[0] for stamp, actor in self.vector)
        )

    def join(self, other: "Clock") -> "Clock":
        return Clock.of(max(self.floor, other.floor), self.vector + other.vector, self.dots + other.dots)

    def trimmed(
        self, live: Collection[Dot], *, newest: int = NEWEST_KEPT, most: int | None = None
    ) -> "Clock":
        """Keep the entries that cover `live` dots and the newest others. Covering less loses no write."""
        entries = sorted(self.vector + self.dots, reverse=True)
        if len(entries) <= newest:
            return self
        actors = {actor for _, actor in live}
        needed = [e for e in entries if (e[1] in actors if e in self.vector else e in live)]
        kept = set([*dict.fromkeys([*needed, *entries[:newest]])][:most])
        return Clock(self.floor, *(tuple(e for e in part if e in kept) for part in (self.vector, self.dots)))


class Gap(NamedTuple):
    """The dots that a proposal skipped to create its key above the watermark. It saw no write among them."""

    above: Dot
    watermark: int


class Holder(NamedTuple):
    """One attempt at a transaction."""

    began_ms: int
    run: int  # A random number that the attempts of one transaction share.
    attempt: int  # A random number of its own.
    ledger: bytes  # The key that says whether it has committed. Empty if it has nothing to record.
    patience_ms: int  # How long others wait for it before they have it settled.

    @property
    def rank(self) -> tuple[int, int]:
        """Of two transactions that want a key, the one with the lower rank goes first."""
        return self.began_ms, self.run


class Lock(NamedTuple):
    """A transaction's hold on a key. It changes neither the key's versions nor its clock.

    Its dot is the one that its write will get, so that write, or any later overwrite, ends it. If it ends
    without a write, its dot stays behind with no holder, and outranks the copies that still have one.
    """

    dot: Dot
    holder: Holder | None = None
    taken_ms: int = 0
    write: tuple[Version, ...] | None = None  # No version deletes. None only keeps other changes out.


class Slot(NamedTuple):
    """The highest proposal of an atomic operation that a record has met. No read returns it.

    The ballot stays after the commit, or a lower proposal that was never chosen could still be adopted.
    """

    ballot: int
    dot: Dot
    origins: tuple[int, ...]  # The last ballots whose changes it includes.
    proposal: tuple[Clock, tuple[int, ...], tuple[Version, ...]] | None = None  # Until the record has it.
    is_chosen: bool = False  # Whether it came with its commit.
    gaps: tuple[Gap, ...] = ()  # Of the proposal, and of those that it builds on.
    lock: Lock | None = None  # Of the proposal.
    may_be_answered: bool = False  # Before its commit. That holds for every proposal from level 3 on.

    @property
    def proposed(self) -> "Record":
        return Record(*self.proposal, lock=self.lock) if self.proposal else EMPTY


class Record(NamedTuple):
    clock: Clock = Clock()
    cancelled: tuple[int, ...] = ()  # Attempts whose versions must never show.
    versions: tuple[Version, ...] = ()
    slot: Slot | None = None
    lock: Lock | None = None

    @property
    def holder(self) -> Holder | None:
        return self.lock.holder if self.lock else None

    @property
    def has_a_pending_write(self) -> bool:
        """Whether a transaction may have replaced these versions, so that no read may return them yet."""
        return self.lock is not None and self.lock.write is not None

    @property
    def has_an_open_proposal(self) -> bool:
        """Whether an atomic operation may have been answered with a state that is only in the slot."""
        return self.slot is not None and self.slot.may_be_answered

    @property
    def may_be_outdated(self) -> bool:
        """Whether only Paxos can say what the key holds."""
        return self.has_a_pending_write or self.has_an_open_proposal

    def visible(self, now_ms: int) -> list[Version]:
        return [version for version in self.versions if not 0 < version.expires_ms <= now_ms]

    def without_slot(self) -> "Record":
        return Record(self.clock, self.cancelled, self.versions, None, self.lock)


EMPTY = Record()


def merge(a: Record, b: Record) -> Record:
    merged = _merge_states(a, b)
    if not (a.slot or b.slot):
        return merged
    slot = _higher_slot(a.slot, b.slot)
    if slot and slot.proposal and _merge_states(merged, slot.proposed) == merged:
        slot = Slot(slot.ballot, slot.dot, slot.origins)
    return Record(merged.clock, merged.cancelled, merged.versions, slot, merged.lock)


def proposed_state(record: Record) -> Record:
    """The record with its slot's proposal, which may have been chosen, and without the slot.

    If the proposal was not chosen, an overwrite that it passed over may have been read. So that comes after.
    """
    if not (record.slot and record.slot.proposal):
        return record.without_slot()
    proposal = record.slot.proposed
    if unseen := passed_over(record, record.slot.gaps):
        stamp, actor = highest_dot_of(proposal)
        proposal = _merge_states(proposal, overwritten((stamp, actor + 1), unseen.touched(unseen.expires_ms)))
    return _merge_states(record, proposal)


def highest_dot_of(proposal: Record) -> Dot:
    """An overwrite that is to come after the proposal must also end its lock."""
    return max(proposal.clock.floor, proposal.lock.dot if proposal.lock else NO_DOT)


def passed_over(record: Record, gaps: Iterable[Gap]) -> Version | None:
    """The record's overwrite, if it lies in a gap. A released one may be the rest of a purge, and is none."""
    floor = record.clock.floor
    if any(gap.above < floor and floor[0] <= gap.watermark for gap in gaps):
        return next((v for v in record.versions if v.dot == floor and v.expires_ms != RELEASED), None)
    return None


def open_gaps(record: Record) -> tuple[Gap, ...]:
    """What is left of its slot's gaps for a proposal that builds on `proposed_state`."""
    floor, gaps = record.clock.floor, record.slot.gaps if record.slot else ()
    return tuple(Gap(max(gap.above, floor), gap.watermark) for gap in gaps if floor[0] <= gap.watermark)


def spare_dots(live: Iterable[Version]) -> tuple[Dot, ...]:
    """Clock entries that cover the second dot which the write of an unconfirmed version may yet get."""
    return tuple((v.dot[0], v.attempt) for v in live if v.attempt > 0 and not v.attempt & CONFIRMED)


def _higher_slot(a: Slot | None, b: Slot | None) -> Slot | None:
    if not (a and b):
        return a or b
    return b if (b.ballot, b.is_chosen, not b.proposal) > (a.ballot, a.is_chosen, not a.proposal) else a


def _merge_states(a: Record, b: Record) -> Record:
    merged = _merge_values(a, b)
    if not (a.lock or b.lock):
        return merged
    lock = max(filter(None, (a.lock, b.lock)), key=lambda it: (it.dot, not it.holder, it.holder))
    return merged._replace(lock=lock if lock.dot > merged.clock.floor else None)


def _merge_values(a: Record, b: Record) -> Record:
    if not (a.cancelled or a.clock.vector or a.clock.dots or b.cancelled or b.clock.vector or b.clock.dots):
        if a.clock.floor != b.clock.floor:
            return (a if a.clock.floor > b.clock.floor else b).without_slot()
        if a.versions == b.versions:
            return a.without_slot()
    cancelled = {*a.cancelled, *b.cancelled}
    in_b = {version.dot: version for version in b.versions}
    versions = [v for v in a.versions if v.dot in in_b or not b.clock.covers(v.dot)]
    versions = [_later_form(v, in_b.get(v.dot, v)) for v in versions]
    versions += [v for v in b.versions if not a.clock.covers(v.dot)]
    return Record(
        a.clock.join(b.clock),
        tuple(sorted(cancelled)),
        tuple(sorted(version for version in versions if version.attempt not in cancelled)),
    )


def _later_form(a: Version, b: Version) -> Version:
    """Merge two forms of one version, which can be confirmed and be released in either order.

    Its values differ only if a write quorum was lost. Choosing by content lets the owners converge even then.
    """
    if a.attempt != b.attempt:
        a, b = (version._replace(attempt=max(a.attempt, b.attempt)) for version in (a, b))
    return a if a == b else max(a, b, key=lambda version: (version.expires_ms == RELEASED, version))


def overwritten(dot: Dot, version: Version | None) -> Record:
    """A write without a context. With no version, it is a delete."""
    return Record(Clock(dot), (), (version.with_dot(dot, version.attempt),) if version else ())


def updated(record: Record, seen: Clock, version: Version, cancelled: Iterable[int] = ()) -> Record:
    """Replace what `seen` covers with `version`.

    Its dot must be above both clocks, and `record` must have seen all its actor's earlier dots for the key.
    """
    base = merge(record, Record(seen, tuple(cancelled)))
    added = () if version.attempt in base.cancelled else (version,)
    clock = base.clock.join(Clock(vector=(version.dot,)))
    return Record(clock, base.cancelled, base.versions + added, base.slot, base.lock)


def released(record: Record, passed_ms: int) -> Record:
    """The record without the bytes of expired versions. That wins every merge, and touches no others.

    A version is not simply dropped, since a linearizable read must still settle its expiry with a touch.
    """
    versions = [v.released() if RELEASED < v.expires_ms <= passed_ms else v for v in record.versions]
    return record._replace(versions=tuple(versions))


def without_ghosts(record: Record, sound: Record, watermark: int) -> Record:
    """A record from damaged files, without the versions that a purge may have removed everywhere else.

    Those are no newer than the `watermark`, and `sound`, the merge of the sound owners' copies, lacks them.
    The clock forgets them too, or it would delete what they had replaced.
    """
    if record.slot and record.slot.proposal and record.slot != sound.slot:
        record = without_its_proposal(record)
    if record.lock and record.lock != sound.lock:
        record = without_its_lock(record)
    floor, vector, dots = record.clock
    newer = Clock.of(
        floor if floor[0] > watermark else NO_DOT,
        [dot for dot in vector if dot[0] > watermark],
        [dot for dot in dots if dot[0] > watermark],
    )
    held = {version.dot for version in sound.versions}
    kept = tuple(v for v in record.versions if v.dot in held or v.dot[0] > watermark or newer.covers(v.dot))
    if len(kept) == len(record.versions):
        return record
    clock = newer.join(Clock(dots=tuple(version.dot for version in kept)))
    return merge(Record(clock, record.cancelled if kept else (), kept), sound)


def without_its_proposal(record: Record) -> Record:
    """Drop a damaged owner's slot. If its proposal was chosen, the sound owners have it or a later one."""
    return record._replace(slot=None)


def without_its_lock(record: Record) -> Record:
    """Drop a damaged owner's lock, whose write may have been made, deleted and purged since."""
    return record._replace(lock=None)


def with_its_proposal(record: Record) -> Record:
    """Commit a proposal that every owner has, so all later ones build on it. It may keep a value alive."""
    return merge(record, proposed_state(record))


def pruned(record: Record, expired_by_ms: int) -> Record | None:
    """The record without its past, or None if nothing is left. Safe only once no older copy exists."""
    if record.has_an_open_proposal or (record.versions and record.slot and record.slot.proposal):
        return with_its_proposal(record)
    if record.holder:
        return record
    live = tuple(record.visible(expired_by_ms))
    # An ended lock stays, or the next could get a lower dot than one that another owner still has.
    clock = record.clock.trimmed([v.dot for v in live], newest=0)
    return Record(clock, (), live, None, record.lock) if live else None
