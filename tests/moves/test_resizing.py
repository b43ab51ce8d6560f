"""Real processes that come and go under load, unnoticed by clients."""

import pytest

from tests.chaos.audit import audit
from tests.chaos.load import Load
from tests.support.processes import Cluster, kvstore, wait_until

pytestmark = pytest.mark.slow


def succeed(via, *command):
    result = kvstore(*command, "--url", via.url)
    assert result.returncode == 0, result.stderr


def test_one_node_grows_to_three_and_six_and_shrinks_to_four(tmp_path):
    with Cluster(tmp_path, 1, ["--rebalance-rate", "32KiB"]) as cluster:
        first = cluster[0]
        with Load([first.url], quorums=["strict"]) as load:
            load.wait_for_answers(500)
            for size in (3, 6):
                joiners = [cluster.new_node() for _ in range(size - len(cluster.nodes))]
                for node in joiners:
                    node.start()
                load.steer([node.wait_ready().url for node in cluster])
                succeed(first, "wait", "--nodes", size)
                load.wait_for_answers(50)
            staying = cluster[2:]
            load.steer([node.url for node in staying])
            succeed(staying[0], "leave", "n1", "--yes", "--no-wait")
            succeed(staying[1], "leave", "n2", "--yes")
            cluster.wait_settled(staying)
            for node in cluster[:2]:
                wait_until(lambda node=node: node.http.get("/readyz").status_code == 503)
                assert node.metric("kvstore_keys") == 0
                assert node.stop() == 0
            load.wait_for_answers(50)
        assert load.failures == []
        assert all(op.strict for op in load.history.ops)
        assert audit(load, {node.name: node.url for node in staying}) == []
        cluster.wait_settled(staying)
        assert [node.metric("kvstore_hints") for node in staying] == [0] * 4


def test_a_rolling_restart_fails_no_request_sent_to_a_ready_node(tmp_path):
    with Cluster(tmp_path) as cluster:
        with Load([node.url for node in cluster], ask_if_ready=True) as load:
            load.wait_for_answers(50)
            for node in cluster:
                assert node.stop() == 0
                succeed(node.start(), "wait", "--nodes", 3)
            load.wait_for_answers(50)
        assert load.failures == []
        assert audit(load, {node.name: node.url for node in cluster}) == []
