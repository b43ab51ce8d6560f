"""Real processes under faults. `python -m tests.chaos` runs these for longer, and with time bounds."""

from contextlib import closing

import pytest

from cluster.membership.gossip import ROUND_S
from cluster.membership.health import SUSPICION_ROUNDS
from tests.chaos import atomics, hot_keys, outages, random_run
from tests.chaos import audit as auditing
from tests.chaos.audit import audit
from tests.chaos.load import Load
from tests.support.dynamodb import S, Wire, definition
from tests.support.processes import Cluster

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def six_nodes(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("six"), 6) as cluster:
        yield cluster


def test_no_request_to_the_other_zones_fails_while_one_is_frozen(six_nodes):
    load = outages.freeze_zone(six_nodes, "a", frozen_s=1)
    print(f"slowest of {len(load.history.ops)} requests: {load.slowest_s * 1000:.0f} ms")
    assert load.failures == []
    assert audit(load, {node.name: node.url for node in six_nodes}) == []


def test_tables_come_and_go_while_a_zone_is_down_and_their_items_stay_gone(tmp_path):
    with Cluster(tmp_path) as cluster, closing(Wire(cluster[1].url)) as wire:
        wire.CreateTable(**definition("orders"))
        wire.PutItem(TableName="orders", Item={"pk": S("old")})
        cluster[0].kill()
        wire.DeleteTable(TableName="orders")
        wire.CreateTable(**definition("orders"))
        wire.PutItem(TableName="orders", Item={"pk": S("new")})
        cluster[0].start().wait_ready()
        cluster.wait_settled()
        cluster[2].kill()
        with closing(Wire(cluster[0].url)) as returned:
            assert returned.Scan(TableName="orders")["Items"] == [{"pk": S("new")}]
            assert returned.GetItem(TableName="orders", Key={"pk": S("old")}) == {}


def test_a_killed_or_frozen_node_shows_as_down_everywhere(six_nodes):
    times_s = outages.detection_times_s(six_nodes, six_nodes[1])
    print(f"seconds until it was down on every other node: {times_s}")
    # A node that is never shown as down fails the wait. None may be shown so before it could refute that.
    assert min(times_s.values()) > (SUSPICION_ROUNDS - 1) * ROUND_S


def test_kills_freezes_and_ring_changes_break_no_guarantee(tmp_path):
    with Cluster(tmp_path, 5, random_run.FLAGS, memcached=True) as cluster:
        outcome = random_run.run(cluster, seed=1, duration_s=0, bank_clients=3)
        assert outcome.violations == []
    assert outcome.faults.keys() >= {"kill", "freeze", "join", "leave", "reweight", "replace", "roll back"}
    assert outcome.history.writes_acknowledged > 100
    assert sum(bool(call.fence) for call in outcome.atomic_history.calls) > 5


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_atomic_operations_go_on_beside_a_silent_owner(tmp_path, fault):
    with Cluster(tmp_path) as cluster:
        outcome = atomics.beside_a_silent_owner(cluster, fault, seconds=2)
    assert outcome.violations == [] and len(outcome.open_after_s) < outcome.calls / 4


def test_a_lock_has_one_holder_and_rising_tokens_through_kills_and_freezes(tmp_path):
    with Cluster(tmp_path, flags=["--tombstone-grace", "0"]) as cluster:
        outcome = atomics.contend_for_a_lock(cluster, seed=1, seconds=0)
    assert outcome.violations == [] and outcome.grants > 5


def test_transactions_share_hot_keys_and_a_dead_coordinator_keeps_none(tmp_path):
    with Cluster(tmp_path) as cluster:
        turns = hot_keys.contend(cluster, seconds=1)
        assert not any(total for _, total in hot_keys.kill_coordinators(cluster, seed=1, kills=2))
    assert turns.statuses[200] and turns.statuses.keys() <= {200, 409}


def test_the_audit_notices_lost_writes_and_misplaced_copies(tmp_path, monkeypatch):
    monkeypatch.setattr(auditing, "CONVERGENCE_S", 0)
    with Cluster(tmp_path, 3, ["--replicas", 2]) as cluster:
        with Load([node.url for node in cluster]) as load:
            load.wait_for_answers(100)
        cluster[0].http.delete("/v1/kv/still/0").raise_for_status()
        swapped = {"n1": cluster[1].url, "n2": cluster[0].url, "n3": cluster[2].url}
        assert {line.partition(":")[0] for line in audit(load, swapped)} == {"lost", "stray", "diverged"}
