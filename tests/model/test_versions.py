"""Records against the laws of a semilattice, and against a model that keeps whole causal histories."""

from functools import reduce
from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvstore.model import contexts
from kvstore.model.encoding import decode, encode, highest_stamp, is_news, merge_encoded, without_values
from kvstore.model.problems import BadContext
from kvstore.model.versions import (
    EMPTY,
    FIRST_ACTOR,
    Clock,
    Gap,
    Holder,
    Lock,
    Record,
    Slot,
    Version,
    merge,
    overwritten,
    proposed_state,
    pruned,
    updated,
    without_ghosts,
)

REPLICAS = CLIENTS = 3
CLUSTER_KEY = b"0123456789abcdef"

replicas, clients = st.integers(0, REPLICAS - 1), st.integers(0, CLIENTS - 1)
steps = st.lists(
    st.one_of(
        st.tuples(st.sampled_from(["read", "update", "update", "delete"]), replicas, clients),
        st.tuples(st.sampled_from(["overwrite", "erase"]), replicas, st.integers(0, 3)),
        st.tuples(st.just("sync"), replicas, replicas),
        st.tuples(st.just("restart"), replicas, st.none()),
    ),
    min_size=8,
    max_size=40,
)


def version(dot, attempt=0, expires_ms=0):
    return Version(dot, attempt, repr(dot).encode(), "text/plain", "", 5, expires_ms)


class Story:
    """Plays steps on real records and, side by side, on sets of writes.

    In the model a replica or a client knows a set of writes, and a set of those that are replaced.
    """

    def __init__(self, steps):
        self.records = [EMPTY] * REPLICAS
        self.known = [(frozenset(), frozenset())] * REPLICAS
        self.actors = list(range(1, REPLICAS + 1))
        self.contexts = [Clock()] * CLIENTS
        self.seen = [frozenset()] * CLIENTS
        self.overwrites = set()
        self.deletes = set()
        self.states = [(EMPTY, set())]
        for self.step, (action, replica, argument) in enumerate(steps, 100):
            getattr(self, action)(replica, argument)
            self.states.append((self.records[replica], self.live(replica)))

    def live(self, replica):
        writes, replaced = self.known[replica]
        floor = max(writes & self.overwrites, default=(0, 0))
        return {dot for dot in writes - replaced - self.deletes if dot >= floor} - self.buried(replaced)

    def buried(self, replaced):
        floor = max(replaced & self.overwrites, default=(0, 0))
        return {dot for dot in self.all_writes() if dot < floor}

    def all_writes(self):
        return set().union(*(writes for writes, _ in self.known))

    def learn(self, replica, writes, replaced):
        self.known[replica] = (self.known[replica][0] | writes | replaced, self.known[replica][1] | replaced)

    def read(self, replica, client):
        self.contexts[client], self.seen[client] = self.records[replica].clock, self.known[replica][0]

    def update(self, replica, client):
        record, context = self.records[replica], self.contexts[client]
        dot = (max(record.clock.highest, context.highest) + 1, self.actors[replica])
        self.records[replica] = updated(record, context, version(dot))
        self.learn(replica, {dot}, self.seen[client])
        self.contexts[client] = context.join(Clock(dots=(dot,)))
        self.seen[client] |= {dot}

    def delete(self, replica, client):
        self.records[replica] = merge(self.records[replica], Record(self.contexts[client]))
        self.learn(replica, set(), self.seen[client])

    def overwrite(self, replica, lead, delete=False):
        dot = (self.records[replica].clock.highest + 1 + lead, self.step)
        self.records[replica] = merge(
            self.records[replica], overwritten(dot, None if delete else version(dot))
        )
        self.overwrites.add(dot)
        self.deletes |= {dot} if delete else set()
        self.learn(replica, {dot}, set())

    def erase(self, replica, lead):
        self.overwrite(replica, lead, delete=True)

    def sync(self, replica, source):
        self.records[replica] = merge(self.records[replica], self.records[source])
        self.learn(replica, *self.known[source])

    def restart(self, replica, _):
        self.actors[replica] = 1000 + self.step


@st.composite
def records(draw, count):
    """States that one history can reach, some of which have also heard of a cancelled attempt."""
    states = [record for record, _ in Story(draw(steps)).states]
    tagged = [
        r._replace(versions=tuple(v._replace(attempt=v.dot[0] % 4) for v in r.versions)) for r in states
    ]
    cancellations = st.sampled_from([(), (), (1,), (2, 3)])
    return [merge(draw(st.sampled_from(tagged)), Record(cancelled=draw(cancellations))) for _ in range(count)]


@settings(max_examples=300)
@given(steps)
def test_records_agree_with_whole_causal_histories(steps):
    for record, live in Story(steps).states:
        assert {version.dot for version in record.versions} == live


@settings(max_examples=200)
@given(records(3))
def test_merge_is_commutative_associative_and_idempotent(three):
    a, b, c = three
    assert merge(a, b) == merge(b, a)
    assert merge(merge(a, b), c) == merge(a, merge(b, c))
    assert merge(a, a) == a
    assert merge(merge(a, b), b) == merge(a, b)


@settings(max_examples=200)
@given(records(3))
def test_every_order_of_merging_gives_the_same_bytes(three):
    merged = reduce(merge, three)
    assert {reduce(merge_encoded, map(encode, order)) for order in permutations(three)} == {encode(merged)}
    assert decode(encode(merged)) == merged
    assert highest_stamp(encode(merged)) == merged.clock.highest


@given(records(1))
def test_a_context_covers_every_live_version_and_nothing_that_its_record_does_not(one):
    (record,) = one
    live = [version.dot for version in record.versions]
    clock = contexts.parse(contexts.issue(record.clock, live, b"k", CLUSTER_KEY), b"k", CLUSTER_KEY)
    assert all(map(clock.covers, live))
    assert clock.join(record.clock) == record.clock


def test_a_context_fits_its_limit_however_large_the_clock():
    dots = [(1000 + index, index) for index in range(1000)]
    token = contexts.issue(Clock.of((0, 0), dots, ()), dots, b"k", CLUSTER_KEY)
    assert len(token) <= contexts.LENGTH_MAX
    assert contexts.parse(token, b"k", CLUSTER_KEY).covers(dots[-1])


def test_a_context_is_refused_for_another_key_or_cluster_or_when_damaged():
    token = contexts.issue(Clock((7, 1)), [], b"k", CLUSTER_KEY)
    damaged = [
        token[:index] + "_" + token[index + 1 :] for index in range(len(token) - 1) if token[index] != "_"
    ]
    attempts = [(token, b"other", CLUSTER_KEY), (token, b"k", b"another cluster!")]
    for attempt in attempts + [
        (bad, b"k", CLUSTER_KEY) for bad in ["", "é", token[:-1], token * 2, *damaged]
    ]:
        with pytest.raises(BadContext):
            contexts.parse(*attempt)


def test_expiry_never_uncovers_a_replaced_value():
    old = overwritten((1, 1), version((1, 1)))
    expiring = updated(old, old.clock, version((2, 2), expires_ms=50))
    assert merge(expiring, old).visible(49) == list(expiring.versions)
    assert merge(expiring, old).visible(50) == []
    assert pruned(expiring, 50) is None


def test_format_1_never_changes():
    record = Record(
        Clock((3, 4), ((5, 6),), ((7, 8),)), (9,), (Version((5, 6), 2, b"\xff", "a/b", "gzip", 10, 11),)
    )
    stored = bytes.fromhex(
        "0100050000000000000007939392030491920506919207089109919792050602c401ffa3612f62a4677a69700a0b"
    )
    assert (encode(record), decode(stored)) == (stored, record)
    token = "AQEAAAAAAAAAAwAAAAAAAAAEAAAAAAAAAAUAAAAAAAAABgAAAAAAAAAHAAAAAAAAAAj_ZpNyzcsqcA"
    assert contexts.issue(record.clock, [(5, 6)], b"k", CLUSTER_KEY) == token
    assert contexts.parse(token, b"k", CLUSTER_KEY) == record.clock


def test_a_record_of_a_later_format_is_refused():
    with pytest.raises(ValueError, match="unknown record format"):
        decode(b"\x04" + encode(EMPTY)[1:])


def test_a_proposal_that_the_record_already_has_does_not_count_as_chosen():
    held = Record(Clock((5, 1)))
    accepted = merge(held, Record(slot=Slot(7, (5, 1), (), held[:3])))
    assert accepted.slot == Slot(7, (5, 1), (), None, is_chosen=False)
    committed = held._replace(slot=accepted.slot._replace(is_chosen=True))
    assert merge(accepted, committed) == merge(committed, accepted) == decode(encode(committed))


def test_dropping_a_ghost_forgets_its_overwrite_and_keeps_what_is_newer():
    ghost, newer, replaced = version((50, 1)), version((200, 2), attempt=3), version((40, 3), attempt=5)
    damaged = updated(overwritten(ghost.dot, ghost), Clock(), newer)
    mended = without_ghosts(damaged, updated(EMPTY, Clock(), replaced), watermark=100)
    assert mended.versions == (replaced, newer)


HOLDER = Holder(0, 1, 2, b"ledger", 500)


@st.composite
def locked_records(draw):
    """As `records`, with locks below, at and above their floors, each held or ended."""
    three = draw(records(3))
    dots = [(record.clock.last[0], record.clock.last[1] + step) for record in three for step in (0, 1, 2)]
    locks = st.sampled_from([None, *(Lock(dot, holder) for dot in dots for holder in (HOLDER, None))])
    return [merge(record, Record(lock=draw(locks))) for record in three]


@settings(max_examples=100)
@given(locked_records())
def test_locks_merge_in_any_order_and_survive_their_encoding(three):
    a, b, c = three
    assert merge(a, b) == merge(b, a) == decode(merge_encoded(encode(a), encode(b)))
    assert merge(merge(a, b), c) == merge(a, merge(b, c)) and merge(a, a) == a


def test_an_overwrite_that_a_proposal_passed_over_comes_after_its_lock():
    lock = Lock((10, 3), HOLDER, 0, ())
    slot = Slot(7, (10, 1), (), (Clock((10, 1)), (), ()), gaps=(Gap((0, 0), 9),), lock=lock)
    state = proposed_state(overwritten((5, 1), version((5, 1)))._replace(slot=slot))
    assert state.lock is None and state.clock.floor > lock.dot and state.versions


def proposing(ballot, state):
    content = state.clock, state.cancelled, state.versions
    return Record(slot=Slot(ballot, state.clock.last, (), content, lock=state.lock, may_be_answered=True))


def test_a_record_without_its_values_still_outranks_a_proposal_that_has_lost():
    state = overwritten((5, 1), Version((5, 1), 0, b"v", "", "", 0, 0))
    lost = merge(state, proposing(5, state._replace(lock=Lock((5, 2), Holder(9, 9, 9, b"", 0)))))
    won = state._replace(
        lock=Lock((5, 2), Holder(1, 1, 1, b"", 0), 0, ()), slot=Slot(6, (5, 1), (), None, True)
    )
    merged = merge(*(decode(without_values(encode(it))) for it in (lost, won)))
    assert proposed_state(merged).has_a_pending_write and not merged.has_an_open_proposal


def test_a_creation_that_expires_before_its_commit_is_news():
    created = overwritten((1, FIRST_ACTOR), Version((1, FIRST_ACTOR), 0, b"v", "", "", 0, 1000))
    accepted, dropped = proposing(5, created), proposing(6, created._replace(versions=()))
    assert not is_news(None, encode(accepted), False)
    assert is_news(encode(accepted), encode(merge(accepted, dropped)), False)
