"""Copies go to different hosts, whatever the zones are."""

from collections import Counter
from random import Random

import pytest

from cluster.errors import ChangeRefused
from cluster.placement import changes, safety
from cluster.placement.balance import fair_shares, layout_warning
from cluster.placement.ring import Member, member_name


def members_of(*hosts, vnodes=8):
    """Each host is its zone and its number of members."""
    return [
        Member(
            id=100 * at + n,
            name=member_name(f"h{at}", n),
            zone=zone,
            host=f"h{at}",
            address="",
            vnodes=vnodes,
        )
        for at, (zone, count) in enumerate(hosts, 1)
        for n in range(1, count + 1)
    ]


@pytest.mark.parametrize("seed", range(60))
def test_copies_are_on_as_many_hosts_and_in_as_many_zones_as_there_are(seed):
    rng = Random(seed)
    hosts = [(rng.choice("abcd"[: 1 + seed % 4]), rng.randint(1, 5)) for _ in range(rng.randint(1, 6))]
    members, replicas = {it.id: it for it in members_of(*hosts)}, rng.choice([2, 3, 3, 5])
    ring = changes.found([*members.values()], replicas, rng).ring
    for cell in ring.cells:
        owners = [members[node] for node in ring.owners(cell)]
        assert len(set(owners)) == min(replicas, len(members))
        assert len({it.host for it in owners}) == min(replicas, len(hosts))
        assert len({it.zone for it in owners}) == min(replicas, len({zone for zone, _ in hosts}))
    assert ("host(s)" in (layout_warning(ring.members, replicas) or "")) == (len(hosts) < ring.copies)


@pytest.mark.parametrize(
    "hosts",
    [
        [("a", 4), ("b", 4), ("c", 4)],
        [("a", 4), ("a", 2), ("a", 3), ("a", 4)],
        [("a", 6), ("b", 2), ("b", 2)],
        [("a", 3), ("b", 3)],
    ],
)
def test_the_members_of_hosts_get_their_fair_shares(hosts):
    members = members_of(*hosts, vnodes=64)
    shares, fair = changes.found(members, 3, Random(0)).ring.shares(), fair_shares(members, 3)
    assert max(shares[node] / fair[node] for node in fair) < 1.035
    by_host = Counter()
    for member in members:
        by_host[member.host] += fair[member.id]
    assert sum(by_host.values()) == pytest.approx(3) and (len(hosts) < 3 or max(by_host.values()) < 1.001)


def test_the_third_host_cannot_go_without_force_but_one_of_its_members_can():
    before = changes.found(members_of(*[("a", 2)] * 3), 3, Random(0))
    assert safety.risks(before, changes.remove(before, [301])) == []
    assert safety.risks(before, changes.remove(before, [301, 302])) == [
        "the copies of each key would span only 2 host(s)"
    ]


@pytest.mark.parametrize(
    ("level", "fields", "cause"),
    [
        (2, {"name": "x-1", "zone": "a", "host": "x"}, "level 3"),
        (3, {"name": "h1-9", "zone": "b", "host": "h1"}, "h1 is in zone a"),
        (3, {"name": "h1", "zone": "a"}, "cannot both be named h1"),
        (3, {"name": "lone-1", "zone": "a", "host": "lone"}, "cannot both be named lone"),
    ],
)
def test_a_host_that_does_not_fit_is_refused(level, fields, cause):
    members = [Member(id=1, name="lone", zone="a", address="", vnodes=2), *members_of(("a", 1))[: level - 2]]
    with pytest.raises(ChangeRefused, match=cause):
        changes.join(changes.found(members, 3, Random(0), level), Member(id=9, address="", **fields))
