"""The tally alone: whom it asks, and when a quorum is met."""

from itertools import permutations
from types import SimpleNamespace

import pytest

from cluster.errors import CallFailed
from cluster.placement import changes
from kvstore.replication.quorum import ALL, SLOPPY, STRICT, Placements, Quorum
from kvstore.replication.tally import Tally
from tests.placement.test_ring import founded, moving, node


def tally_for(topology, quorum=SLOPPY, cell=0):
    return Tally(None, cell, Placements(topology, topology.voters[0]).needs(cell, quorum))


def believing(*down):
    return SimpleNamespace(is_down=down.__contains__, is_responsive=lambda node: node not in down)


@pytest.mark.parametrize(("size", "asked"), [(1, 1), (0, 2), (3, 3), (ALL, 3)])
def test_it_asks_only_as_many_as_it_needs_and_closes_on_the_last(size, asked):
    tally = tally_for(founded(6), Quorum(size))
    chosen = tally.choose(believing())
    assert [tally.record(owner, "answer") for owner in chosen] == [False] * (asked - 1) + [True]
    assert (tally.is_open, tally.stand_ins) == (False, ())
    assert not tally.record(99, "late")


def test_failures_lead_to_the_other_owner_and_then_to_stand_ins_unless_strict():
    for quorum, stand_ins in ((SLOPPY, 1), (STRICT, 0)):
        tally = tally_for(founded(6), quorum)
        owners = tally.needs.placement.owners
        for owner in tally.choose(believing()):
            tally.record_failure(owner, CallFailed("unreachable"))
        last, *others = tally.choose(believing())
        assert (last, len(set(others) - set(owners))) == (owners[2], stand_ins)
        assert [tally.record(each, None) for each in (last, *others)][-1] == bool(stand_ins)
        assert tally.missed == list(owners[:2])
    assert (tally.failure().facts["needed"], len(tally.failure().facts["failed"])) == (2, 2)


def test_a_late_owner_is_no_longer_counted_on():
    tally = tally_for(founded(3), STRICT)
    first, _ = tally.choose(believing())
    tally.record(first, None)
    assert tally.choose(believing()) == []
    tally.give_up_on_the_late()
    assert tally.choose(believing()) == [tally.needs.placement.owners[2]]


def test_a_node_that_is_believed_down_still_counts_if_it_answers():
    tally = tally_for(founded(3))
    owners = tally.needs.placement.owners
    assert set(tally.choose(believing(*owners[1:]))) == set(owners)
    assert [tally.record(owner, None) for owner in owners[1:]] == [False, True]


def test_during_a_move_the_quorum_is_met_in_both_rings_in_any_order():
    topology = moving(changes.join(founded(3), node(3, "a")))
    cell = next(cell for cell in topology.rings[1].cells if 3 in topology.rings[1].owners(cell))
    for order in permutations(topology.owners(cell)):
        tally = tally_for(topology, STRICT, cell)
        count = next(count for count, owner in enumerate(order, 1) if tally.record(owner, None))

        def is_met(answered):
            return all(len(set(answered) & set(ring.owners(cell))) >= 2 for ring in topology.rings)

        assert is_met(order[:count]) and not is_met(order[: count - 1])
