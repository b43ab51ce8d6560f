"""Random runs find nothing in the product, and do find each fault that is planted in it."""

import pytest

from tests.simulation import planted
from tests.simulation.random_run import RandomRun


@pytest.mark.parametrize("seed", range(200))
def test_a_random_run_keeps_every_guarantee(seed):
    outcome = RandomRun(seed).run()
    assert not outcome.violations, f"see it with: python -m tests.simulation --replay {seed}"
    assert outcome.writes_acknowledged


def test_a_seed_replays_exactly():
    first, again, other = RandomRun(7), RandomRun(7), RandomRun(8)
    assert first.run() == again.run() != other.run()
    assert repr(first.history.ops) == repr(again.history.ops)


@pytest.mark.parametrize(
    ("plant", "provoked_by", "kinds"),
    [
        (planted.acknowledge_before_the_sync, ["blackout", "slow_disks"], ("lost", "stale")),
        (planted.skip_the_stamp_round, ["clock_jump"], ("lost", "stale")),
        (planted.reuse_an_actor_id, ["crash_mid_write", "hold_back_healing"], "lost"),
        (planted.count_a_stand_ins_absent, ["partition"], "dishonest"),
        (planted.purge_on_a_timer, ["power_loss", "partition", "heal_all"], "stale"),
        (
            planted.serve_any_epoch,
            ["hold_back_gossip", "hold_back_healing", "join", "leave"],
            ("lost", "stale"),
        ),
        (planted.ask_only_the_old_owners, ["join", "leave", "hold_back_healing"], ("lost", "stale")),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, plant, provoked_by, kinds):
    plant(monkeypatch)
    runs = ((seed, RandomRun(seed, provoked_by).run().violations) for seed in range(200))
    seed = next((seed for seed, found in runs if any(line.startswith(kinds) for line in found)), None)
    assert seed is not None
    print(f"caught by seed {seed}")
    monkeypatch.undo()
    assert not RandomRun(seed, provoked_by).run().violations
