"""Records what clients asked and were told, and checks that against the guarantees.

It knows nothing of clocks, dots or merges, and imports no product code: it reasons only from unique
values and from which answers came before which requests. The cost grows with the square of the
operations on one key, so a long run should move on to new keys after about a hundred.

    op = history.put(key, based_on=earlier_op)   # then send op.value, with earlier_op.context
    history.answered(op, context=..., strict=...)   # or history.refused(op), or nothing if unsure
"""

from collections import defaultdict
from dataclasses import dataclass, field
from math import inf

CLOCK_GRAIN_S = 0.01


@dataclass(eq=False)
class Op:
    kind: str  # put, delete, get or list
    key: str
    start: float
    value: bytes = b""
    based_on: "Op | None" = field(default=None, repr=False)  # Whose context it sent; None for an overwrite.
    ttl_s: float | None = None
    majority: bool = True  # Whether r or w was at least a majority.
    final: bool = False  # A read after the cluster has healed, which must reflect sloppy writes too.
    end: float = inf  # Stays infinite for a request whose outcome is unknown.
    strict: bool = False
    values: tuple = ()  # What a get or a list returned.
    bounds: tuple = ("", "")  # Of a listing; an empty end is none.
    order: str | None = None  # That a listing asked for.
    may_reappear: bool = False  # Below level 3, a write with a context can be stored a second time.
    settled_by: "Op | None" = field(default=None, repr=False)  # The attempt of its call that succeeded.
    context: object = field(default=None, repr=False)

    @property
    def ordered(self):
        """Whether quorum overlap, and not a clock, gives this operation its place."""
        return self.strict and self.majority

    def covers(self, key):
        start, end = (bound.encode() for bound in self.bounds)
        return key.startswith(self.key) and start <= key.encode() < (end or b"\xff")

    @property
    def seen(self):
        """The values that this operation's context is known to cover."""
        return self.values if self.kind == "get" else (self.value,) if self.kind == "put" else ()


NOTHING_SEEN = Op("get", "", -inf, context="none")


class History:
    def __init__(self, now):
        self._now = now
        self.clock_error_s = 0.0  # How far apart the nodes' clocks may be, which matters only for expiry.
        self.ops = []
        self.has_old_nodes = False  # Their strict reads are fresh, but not linearizable.
        # Keys that were only written under right clocks, which then order what quorums do not.
        self.ordered_by_clocks = set()
        self._refused = set()
        self._events = defaultdict(list)

    def put(self, key, based_on=None, *, ttl_s=None, majority=True):
        return self._begin(
            "put", key, value=b"v%d" % len(self.ops), based_on=based_on, ttl_s=ttl_s, majority=majority
        )

    def delete(self, key, based_on=None, *, majority=True):
        return self._begin("delete", key, based_on=based_on, majority=majority)

    def get(self, key, *, majority=True, final=False):
        return self._begin("get", key, majority=majority, final=final)

    def listing(self, prefix="", start="", end="", order=None):
        return self._begin("list", prefix, bounds=(start, end), order=order)

    def event(self, watcher, key, values):
        """What a watcher was told of a key, over whichever connection."""
        self._events[watcher, key].append((self._now(), tuple(values)))

    def answered(self, op, *, strict, context=None, values=()):
        """A 204, 200, 404 or siblings. For a listing, `values` are the keys of all its pages."""
        op.end, op.strict, op.context, op.values = self._now(), strict, context, tuple(values)

    def refused(self, op):
        """A write that certainly took no effect."""
        self._refused.add(op)

    not_applied = refused

    def settled(self, attempts, by):
        for attempt in attempts:
            attempt.settled_by = by

    @property
    def writes_acknowledged(self):
        return sum(op.kind in ("put", "delete") and op.end < inf for op in self.ops)

    def violations(self):
        """One line for each, starting with its kind: lost, stale, phantom, dishonest and so on."""
        by_key, listings = defaultdict(list), []
        for op in self.ops:
            if op.kind == "list":
                listings += [op] if op.end < inf else []
            elif op not in self._refused:
                by_key[op.key].append(op)
        found = [
            f"listing: a key appears twice in {op}" for op in listings if len(set(op.values)) < len(op.values)
        ]
        found += [f"phantom: {key} in {op}" for op in listings for key in op.values if key not in by_key]
        found += [f"outside: {key} in {op}" for op in listings for key in op.values if not op.covers(key)]
        found += [
            f"unsorted: {op}"
            for op in listings
            if op.order and list(op.values) != sorted(op.values, key=str.encode, reverse=op.order == "desc")
        ]
        for (watcher, key), events in self._events.items():
            if key in by_key:
                found += [f"{line}, to watcher {watcher}" for line in _check_events(by_key[key], events)]
        for key, ops in by_key.items():
            checker = _KeyChecker(ops, self.clock_error_s)
            if key in self.ordered_by_clocks:
                found += checker.check_clock_order([op for op in ops if op.final])
            for op in ops:
                if op.kind == "get" and op.end < inf:
                    found += checker.check_read(op)
            for op in listings:
                if op.covers(key):
                    found += checker.check_listed(op, key)
        return found

    def _begin(self, kind, key, **details):
        self.ops.append(Op(kind, key, self._now(), may_reappear=self.has_old_nodes, **details))
        return self.ops[-1]


def divergences(copies):
    """`copies` maps each key to what each of its owners holds, by the owner's name."""
    return [f"diverged: {key} is {held}" for key, held in copies.items() if len(set(held.values())) > 1]


class _KeyChecker:
    def __init__(self, ops, clock_error_s):
        self._clock_error_s = clock_error_s
        self._writes = [op for op in ops if op.kind != "get"]
        self._reads = [op for op in ops if op.kind == "get"]
        self._puts = {op.value: op for op in ops if op.kind == "put"}
        self._only_overwrites = all(op.based_on is None for op in self._writes)
        self._may_replace = {p: [w for w in self._writes if _may_replace(w, p)] for p in self._puts.values()}
        self._must_replace = {
            p: [w for w in self._may_replace[p] if _must_replace(w, p)] for p in self._puts.values()
        }

    def check_read(self, read):
        for value in read.values:
            put = self._puts.get(value)
            if put is None or put.start > read.end:
                yield f"phantom: nobody wrote {value} before {read}"
            elif self._surely_expired(put, read):
                yield f"stale: {put} had expired before {read}"
            elif (read.ordered or read.final) and (later := self._replaced_before(put, read)):
                yield f"stale: {read} returned {put}, which {later} had replaced"
            elif read.ordered and (later := self._seen_and_overwritten(put, read)):
                yield f"stale: {read} returned {put}, which had been read before {later}"
        if len(read.values) > 1 and (self._only_overwrites or len(set(read.values)) < len(read.values)):
            yield f"siblings: {read} has siblings that no concurrent writes explain"
        if not read.values and not read.strict:
            yield f"dishonest: a 404 without the owners' answers: {read}"
        if read.ordered or read.final or (read.majority and not read.values):
            yield from self._check_nothing_lost(read, read.values)

    def check_clock_order(self, final_reads):
        overwrites = [w for w in self._writes if w.based_on is None and w.majority and w.end < inf]
        for read in final_reads:
            for put in filter(None, map(self._puts.get, read.values)):
                if later := next((w for w in overwrites if put.end + CLOCK_GRAIN_S < w.start), None):
                    yield f"misordered: {read} returned {put}, though {later} came later by every clock"

    def check_listed(self, listing, key):
        if key not in listing.values:
            yield from (f"listing: {line}" for line in self._check_nothing_lost(listing, ()))
        elif not any(
            put.start <= listing.end
            and not self._replaced_before(put, listing)
            and not self._surely_expired(put, listing)
            for put in self._puts.values()
        ):
            yield f"listing: {key} was deleted or had expired before {listing}"

    def _check_nothing_lost(self, read, values):
        for put in self._puts.values():
            owed = put.end < read.start and put.majority and (put.strict or read.final)
            if owed and not self._replaced_before(put, read) and not self._accounted_for(put, read, values):
                yield f"lost: {put} is missing from {read}"

    def _accounted_for(self, put, read, values):
        """Whether a chain of writes, each able to replace the last, ends in what was read or in a delete."""
        met, unexplored = {put}, [put]
        while unexplored:
            write = unexplored.pop()
            if write.kind == "delete" or write.value in values or self._maybe_expired(write, read):
                return True
            later = [w for w in self._may_replace[write] if w.start <= read.end and w not in met]
            met.update(later)
            unexplored += later
        return False

    def _replaced_before(self, put, read):
        owed = (
            w
            for w in self._must_replace[put]
            if w.end < read.start and w.majority and (w.strict or read.final)
        )
        return next(owed, None)

    def _seen_and_overwritten(self, put, read):
        """A write that a linearizable read has returned is in place, even if it was never answered."""
        seen_at = min((op.end for op in self._reads if op.ordered and put.value in op.values), default=inf)
        overwrites = (w for w in self._writes if w.based_on is None and w.ordered and w is not put)
        later = (w for w in overwrites if seen_at < w.start and w.end < read.start)
        return None if put.may_reappear else next(later, None)

    def _maybe_expired(self, put, read):
        return put.ttl_s is not None and read.end + 0.002 >= put.start + put.ttl_s - self._clock_error_s

    def _surely_expired(self, put, read):
        return put.ttl_s is not None and read.start > put.end + put.ttl_s + self._clock_error_s


def _check_events(ops, events):
    puts = {op.value: op for op in ops if op.kind == "put"}
    first_shown, before = {}, ()
    for at, values in events:
        for value in set(values).difference(before):
            put = puts.get(value)
            if put is None or put.start > at:
                yield f"phantom: nobody wrote {value} before the event at {at}"
                continue
            is_back = put in first_shown and (
                not put.may_reappear or (put.ordered and put.end < first_shown[put])
            )
            if is_back or any(later.based_on is None and _must_replace(later, put) for later in first_shown):
                yield f"backward: {put} was shown at {at}, after a later state"
            first_shown.setdefault(put, at)
        before = values


def _may_replace(write, put):
    if write is put:
        return False
    if write is put.settled_by:
        return True
    if write.based_on is None:
        return not (write.ordered and put.ordered and write.end < put.start)
    basis = write.based_on
    while basis is not None:
        if put.value in basis.seen:
            return True
        basis = basis.based_on
    return False


def _must_replace(write, put):
    basis = write.based_on
    if write is put.settled_by:
        return True
    if basis is None:
        return write.ordered and put.ordered and put.end < write.start
    if put.value not in basis.seen:
        return False
    is_stored_once = put.based_on is None or not put.may_reappear
    return basis is put or is_stored_once or (put.ordered and basis.ordered and put.end < basis.start)
