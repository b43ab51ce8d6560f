"""Placement, checked against naive models that share no code with the ring or with its balancing."""

from bisect import bisect_left
from collections import Counter
from functools import cache
from itertools import combinations, pairwise
from random import Random

import pytest

from cluster.errors import ChangeRefused
from cluster.placement import changes, transfers
from cluster.placement.balance import fair_shares, spread_warning
from cluster.placement.plan import plan
from cluster.placement.ring import (
    CELL_SHIFT,
    CELLS,
    Member,
    Ring,
    cell_at,
    cell_start,
    key_at,
    position_of,
    token_of,
)

# Stored records and clients that route by themselves depend on these. They must never change.
TOKENS = {
    "a": 0x8555_5565_F659_7889,
    "hello": 0xCBD8_A7B3_41BD_9B02,
    "greeting": 0xE071_8562_6522_734C,
    "cart/42": 0xEE45_5530_0BF4_5965,
    "a b": 0x2DB6_3EAF_FC6C_C969,
    "caf\u00e9": 0xA2E7_C22A_0533_64DD,
    "cafe\u0301": 0x7137_62BC_FD19_D79E,
    "ключ": 0xF660_70F2_71AB_02C3,
    "日本語のキー": 0x9071_370C_840E_5F6F,
    "🔑": 0xA121_1993_642D_AFB8,
    "0123456789abcdef": 0x4BE0_6D94_CF4A_D1A7,
    "0123456789abcdefé": 0xD534_7201_686A_C8FA,
    "k" * 1024: 0xE3AE_EE4F_F217_0BE9,
}

ALIKE_NAMES = ["n1", "n11", "n1-1", "n111", "n1-11", "n11-1", "n1-1-1", "n", "1", "n-1", "N1", "n10"]
MIXED_WEIGHTS = [0.5, 1, 1, 1.5, 2, 4]
GIB, MIB = 1 << 30, 1 << 20


def node(number, zone, weight=1, **fields):
    return Member(id=number, zone=zone, address="", weight=weight, **{"name": f"n{number}", **fields})


@cache
def founded(size, zones="abc", *, mixed=False, vnodes=128):
    """Nodes 0, 1, ... take the zones in turn."""
    rng = Random(f"{size} {zones}")
    weights = rng.choices(MIXED_WEIGHTS if mixed else [1], k=size)
    return changes.found(
        [node(n, zones[n % len(zones)], weights[n], vnodes=vnodes) for n in range(size)], 3, rng
    )


def moving(topology):
    return changes.begin_move(topology, Random(0))


def moved(topology):
    running = moving(topology)
    return changes.finish_move(running, running.move)


def naive_owners(members, cell, replicas):
    """Of all the sets of nodes that are spread best over the zones, the one met first going clockwise."""
    clockwise = sorted(members, key=lambda member: min((token - cell) % CELLS for token in member.tokens))
    choices = combinations(clockwise, min(replicas, len(members)))
    best = min(choices, key=lambda choice: sorted(Counter(m.zone for m in choice).values(), reverse=True))
    return tuple(member.id for member in best)


class Model:
    """Three copies in three zones or more: the first node of each new zone, going clockwise."""

    def __init__(self, members):
        self.members = members
        self._tokens = sorted(
            (token, member.zone, member.id) for member in members for token in member.tokens
        )
        self.cells = [token for token, _, _ in self._tokens]

    def owners(self, cell):
        index, by_zone = bisect_left(self.cells, cell), {}
        while len(by_zone) < 3:
            _, zone, owner = self._tokens[index % len(self._tokens)]
            by_zone.setdefault(zone, owner)
            index += 1
        return set(by_zone.values())

    def shares(self):
        shares = Counter()
        for cell, fraction in arcs(self):
            shares.update(dict.fromkeys(self.owners(cell), fraction))
        return shares

    def fair_shares(self):
        """By weight, except that no zone holds more than one copy of everything."""
        zones = Counter()
        for member in self.members:
            zones[member.zone] += member.weight
        per_weight, copies_left, weight_left = {}, 3, zones.total()
        for zone, weight in zones.most_common():
            share = min(1, copies_left * weight / weight_left)
            per_weight[zone] = share / weight
            copies_left, weight_left = copies_left - share, weight_left - weight
        return {member.id: member.weight * per_weight[member.zone] for member in self.members}

    def fullest(self):
        shares = self.shares()
        return max(shares[owner] / fair for owner, fair in self.fair_shares().items())


def arcs(*rings):
    """The last cell and the size of each arc within which the owners stay the same."""
    ends = sorted({-1, CELLS - 1}.union(*(ring.cells for ring in rings)))
    return [(end, (end - start) / CELLS) for start, end in pairwise(ends)]


def gains(before, after):
    """The fraction of all keys that each node must fetch."""
    old, new = Model(before.members), Model(after.members)
    gained = Counter()
    for cell, fraction in arcs(old, new):
        gained.update(dict.fromkeys(new.owners(cell) - old.owners(cell), fraction))
    return gained


def covers(spans, cell):
    return any(start <= cell < end for start, end in spans)


def edges(*rings):
    """Both ends of every arc and of the circle."""
    return {0, CELLS - 1} | {(cell + step) % CELLS for r in rings for cell in r.cells for step in (0, 1)}


def test_tokens_never_change():
    assert {key: token_of(key.encode()) for key in TOKENS} == TOKENS


def test_positions_sort_by_token_and_lie_within_their_cells():
    positions = [position_of(key.encode()) for key in sorted(TOKENS, key=TOKENS.get)]
    assert positions == sorted(positions)
    for position in positions:
        cell = cell_at(position)
        assert cell == TOKENS[key_at(position).decode()] >> CELL_SHIFT
        assert cell_start(cell) < position < cell_start(cell + 1)
    assert b"\xff" * 8 + "\U0010ffff".encode() < cell_start(CELLS)


@pytest.mark.parametrize("replicas", [1, 3, 5])
@pytest.mark.parametrize("zones", ["a", "ab", "abc", "abcde", "abbbbbbbbbbb", "aaaaaaaaaabc", "aabac"])
def test_owners_match_a_naive_walk(zones, replicas):
    for size in range(1, 13 if replicas <= 3 else 9):
        drafts = [node(n, zones[n % len(zones)], name=ALIKE_NAMES[n], vnodes=3) for n in range(size)]
        ring = changes.found(drafts, replicas, Random(size)).ring
        assert len(ring.cells) == 3 * size
        spread = min(replicas, len(set(zones[:size])))
        for cell in edges(ring):
            owners = ring.owners(cell)
            assert owners == naive_owners(ring.members, cell, replicas)
            assert len(set(owners)) == min(replicas, size)
            assert len({drafts[owner].zone for owner in owners}) == spread
        warned = bool(spread_warning(ring.members, replicas))
        if replicas <= 3:
            assert warned == (spread < min(replicas, size))
        elif size >= replicas:
            in_one_zone = (Counter(drafts[n].zone for n in ring.owners(cell)) for cell in edges(ring))
            assert warned == any(2 * max(counts.values()) >= replicas for counts in in_one_zone)


def test_tokens_in_the_first_and_last_cells():
    ring = Ring([node(0, "a", tokens=(0,)), node(1, "a", tokens=(9,)), node(2, "a", tokens=(CELLS - 1,))], 1)
    assert [ring.owners(cell) for cell in (0, 1, 9, 10, CELLS - 1)] == [(0,), (1,), (1,), (2,), (2,)]
    assert ring.shares() == {0: 1 / CELLS, 1: 9 / CELLS, 2: 1 - 10 / CELLS}


@pytest.mark.parametrize(
    ("zones", "size", "limit"),
    [
        *(("abc", size, 1.02) for size in (3, 4, 5, 6, 7, 9, 12, 24, 48)),
        ("aaabbc", 18, 1.02),
        *(("abcd", size, 1.05) for size in (4, 6, 24)),
        ("abcde", 7, 1.05),
        ("abcdefgh", 48, 1.05),
    ],
)
def test_a_new_ring_of_mixed_weights_is_balanced(zones, size, limit):
    topology = founded(size, zones, mixed=True)
    model = Model(topology.members)
    print(f"fullest over fair: {model.fullest():.4f}")
    assert model.fullest() <= limit
    assert [len(m.tokens) for m in topology.members] == [128 * m.weight for m in topology.members]
    assert topology.ring.shares() == pytest.approx(model.shares())
    assert fair_shares(topology.members, 3) == pytest.approx(model.fair_shares())


def test_real_keys_follow_the_shares():
    ring = founded(6, mixed=True).ring
    keys = [f"user:{number}".encode() for number in range(50_000)]
    held = Counter(owner for key in keys for owner in ring.owners(token_of(key) >> CELL_SHIFT))
    assert {owner: count / len(keys) for owner, count in held.items()} == pytest.approx(
        Model(ring.members).fair_shares(), abs=0.01
    )


def test_growth_with_equal_weights_moves_keys_only_to_each_joiner():
    topology = founded(3)
    for number in range(3, 24):
        grown = moved(changes.join(topology, node(number, "abc"[number % 3])))
        assert set(gains(topology, grown)) == {number}
        assert Model(grown.members).fullest() <= 1.02
        topology = grown


@pytest.mark.parametrize("zones", ["abc", "abcde"])
def test_several_joiners_at_once_take_keys_only_for_themselves(zones):
    topology = asked = founded(10, zones)
    for number, zone in enumerate("aab", 10):
        asked = changes.join(asked, node(number, zone))
    grown = moved(asked)
    assert set(gains(topology, grown)) == {10, 11, 12}
    assert Model(grown.members).fullest() <= 1.05


def random_change(topology, rng, joiner):
    member = rng.choice(topology.members)
    kind = rng.choice(["join", "leave", "reweight"])
    if kind == "reweight":
        return changes.reweight(
            topology, member.id, rng.choice([w for w in MIXED_WEIGHTS if w != member.weight])
        )
    if kind == "leave" and sum(other.zone == member.zone for other in topology.members) > 1:
        return changes.leave(topology, member.id)
    return changes.join(topology, node(joiner, rng.choice("abc"), rng.choice(MIXED_WEIGHTS)))


@pytest.mark.parametrize(("size", "steps"), [(3, 15), (6, 15), (12, 15), (48, 5)])
def test_the_ring_stays_balanced_through_joins_leaves_and_reweights(size, steps):
    topology, rng = founded(size, mixed=True), Random(size)
    fullest = []
    for step in range(steps):
        asked = random_change(topology, rng, size + step)
        topology = moved(asked)
        assert {m.id: m.weight for m in topology.members} == {m.id: m.weight for m in asked.wanted}
        fullest.append(Model(topology.members).fullest())
    print(f"fullest over fair: {max(fullest):.4f}")
    assert max(fullest) <= 1.05


def test_a_replacement_takes_over_exactly_what_was_lost():
    before = founded(6)
    after = moved(changes.join(before, node(6, "a", name="n0"), replaces=0))
    assert gains(before, after) == pytest.approx({6: Model(before.members).shares()[0]})


def test_an_abort_keeps_the_old_ring_and_turns_the_joiner_away():
    before, joiner = founded(6), node(6, "a")
    running = moving(changes.join(before, joiner))
    aborted = changes.abort(running)
    assert aborted.stable and aborted.members == before.members
    assert changes.finish_move(aborted, running.move) is aborted
    assert changes.join(aborted, joiner) is aborted


def test_a_request_that_is_applied_twice_counts_once():
    for request in (
        lambda topology: changes.join(topology, node(6, "a")),
        lambda topology: changes.leave(topology, 1),
        lambda topology: changes.remove(topology, [1]),
        lambda topology: changes.reweight(topology, 1, 2),
        lambda topology: changes.throttle(topology, MIB),
    ):
        once = request(founded(6))
        assert once != founded(6)
        assert request(once) is once


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda: changes.join(founded(3), node(9, "a", name="n1")), "already has a node named n1"),
        (lambda: changes.leave(founded(1), 0), "last member"),
        (lambda: changes.remove(founded(3), [0, 1, 2]), "no member that holds data"),
        (lambda: changes.reweight(changes.leave(founded(6), 1), 1, 2), "n1 is leaving"),
        (lambda: changes.reweight(founded(3), 1, 10_000), "at most 262144 tokens"),
    ],
)
def test_impossible_changes_are_refused(change, reason):
    with pytest.raises(ChangeRefused, match=reason):
        change()


CHANGES = {
    "join": lambda topology: changes.join(topology, node(99, "a", vnodes=topology.members[0].vnodes)),
    "leave": lambda topology: changes.leave(topology, 0),
    "remove": lambda topology: changes.remove(topology, [0]),
    "heavier": lambda topology: changes.reweight(topology, 0, 2),
    "lighter": lambda topology: changes.reweight(topology, 0, 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_node_fetches_what_it_gains_from_a_majority_of_the_old_owners(change):
    topology = moving(CHANGES[change](founded(9, vnodes=8)))
    old, new = Model(topology.members), Model(topology.target)
    gainers = set()
    for member in topology.nodes:
        intakes, foreign = transfers.intakes(topology, member), transfers.foreign_spans(topology, member)
        for cell in edges(old, new):
            had, has = old.owners(cell), new.owners(cell)
            fetched = [(set(i.sources), i.needed) for i in intakes if covers(i.spans, cell)]
            assert fetched == ([(had - set(topology.removed), 2)] if member in has - had else [])
            assert covers(foreign, cell) == (member not in had | has)
            gainers |= has - had
    assert transfers.gaining_nodes(topology) == sorted(gainers) != []


def test_with_fewer_copies_those_who_stay_merge_everything():
    topology = moving(changes.leave(founded(3), 2))
    assert transfers.intakes(topology, 0) != []
    for intake in transfers.intakes(topology, 0):
        assert (set(intake.sources), intake.needed) == ({1, 2}, 1)
    assert sum(end - start for i in transfers.intakes(topology, 0) for start, end in i.spans) == CELLS


def test_peers_compare_exactly_the_spans_that_both_own():
    topology = founded(9, vnodes=8)
    model, shared = Model(topology.members), transfers.shared_spans(topology, 0)
    for cell in edges(model):
        peers = model.owners(cell) - {0} if 0 in model.owners(cell) else set()
        assert {peer for peer, spans in shared.items() if covers(spans, cell)} == peers


def planned(before, after):
    return plan(before, after, bytes_per_copy=GIB, rate=MIB, rng=Random(0))


@pytest.mark.parametrize("change", CHANGES)
def test_a_plan_gives_the_figures_of_the_move(change):
    before = founded(9)
    asked = CHANGES[change](before)
    figures, after = planned(before, asked), moved(asked)
    old, new, gained = Model(before.members).shares(), Model(after.members).shares(), gains(before, after)
    assert {row.name: (row.before, row.after) for row in figures.nodes} == {
        f"n{member}": (old[member], new[member]) for member in old | new
    }
    assert figures.bytes_to_move == pytest.approx(gained.total() * GIB)
    assert figures.bytes_least == pytest.approx((new - old).total() * GIB)
    assert figures.eta_s == pytest.approx(max(gained.values()) * GIB / MIB, abs=0.1)
    print(f"moved over least: {figures.bytes_to_move / figures.bytes_least:.2f}")
    assert figures.bytes_least <= figures.bytes_to_move <= 1.1 * figures.bytes_least
    assert (figures.warnings, figures.needs_force, figures.share_at_risk) == ([], False, 0)


def test_a_fourth_node_takes_half_of_its_zone():
    figures = planned(founded(3), CHANGES["join"](founded(3)))
    assert figures.bytes_to_move == figures.bytes_least == pytest.approx(GIB / 2, rel=0.01)


def test_a_plan_needs_force_to_lose_a_zone_or_a_copy():
    without_zone = planned(founded(4), changes.leave(founded(4), 1))
    assert without_zone.needs_force
    assert without_zone.warnings == ["the copies of each key would span only 2 zone(s)"]
    without_copy = planned(founded(3, "a"), changes.leave(founded(3, "a"), 1))
    assert without_copy.needs_force
    assert without_copy.warnings == ["2 member(s) would be left to hold 3 copies"]


def test_a_plan_warns_of_zones_that_were_already_too_few():
    figures = planned(founded(3, "ab"), CHANGES["join"](founded(3, "ab")))
    assert not figures.needs_force
    assert figures.warnings[0].startswith("3 copies share 2 zone(s)")


def test_keys_are_at_risk_where_two_of_their_owners_are_lost():
    topology = founded(6)
    model = Model(topology.members)
    on_both = sum(fraction for cell, fraction in arcs(model) if {0, 1} <= model.owners(cell))
    assert planned(topology, changes.remove(topology, [0, 1])).share_at_risk == pytest.approx(on_both)
    assert 0.15 < on_both < 0.35
    assert planned(topology, changes.remove(topology, [0, 3])).share_at_risk == 0  # One zone.
