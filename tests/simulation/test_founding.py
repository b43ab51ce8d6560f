"""Nodes that start together found one cluster, and each rule that sees to that is missed when taken out."""

import pytest

from cluster.membership.founding import Founding
from tests.simulation.founding import FoundingRun


@pytest.mark.parametrize("seed", range(40))
def test_nodes_that_start_together_found_one_cluster(seed):
    assert FoundingRun(seed).run() == []


def found_with_whoever_has_come(patch):
    patch.setattr(Founding, "_check_all_have_come", lambda self, shared, candidates: None)


def found_without_a_vote(patch):
    async def own(self, topology, founders):
        return topology

    patch.setattr(Founding, "_agreed", own)


def forget_the_vote_at_a_restart(patch):
    patch.setattr(Founding, "_once_saved", lambda self, reply: reply)


@pytest.mark.slow
@pytest.mark.parametrize(
    "plant", [found_with_whoever_has_come, found_without_a_vote, forget_the_vote_at_a_restart]
)
def test_a_planted_fault_is_reported(monkeypatch, plant):
    plant(monkeypatch)
    seed = next(it for it in range(300) if any(line.startswith("split") for line in FoundingRun(it).run()))
    monkeypatch.undo()
    assert FoundingRun(seed).run() == []
