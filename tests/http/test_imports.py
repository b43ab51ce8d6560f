"""Imports and batches at their limits, and the fences of a cluster that was restored."""

import json
from base64 import b64encode
from random import Random

import msgspec
import pytest

from kvstore import Client
from kvstore.model.grants import EVERYTHING, Grant, Role
from kvstore.model.problems import BadRequest, Forbidden
from kvstore.service.fences import Source, epoch_above
from tests.cli.test_export import SAMPLE_2
from tests.support.api import problem, read_answer
from tests.support.processes import Cluster, connect, kvstore, peak_memory_bytes, request_head

MIB = 1 << 20
NOW_S = 1_800_000_000
TINY = {"key": "k", "siblings": [{"value": ""}]}


@pytest.fixture(scope="module")
def lone(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("lone"), 1) as running:
        yield running[0]


@pytest.mark.parametrize(
    ("route", "start", "item"),
    [
        ("/v1/import", b'{"records":[', TINY),
        ("/v1/import", b'{"records":[{"key":"k","siblings":[', {"value": ""}),
        ("/v1/batch", b'{"ops":[', {"op": "get", "key": "k"}),
    ],
)
def test_too_many_items_are_refused_before_the_body_has_arrived(lone, route, start, item):
    with connect(lone) as connection:
        head = request_head("POST", route, f"Content-Length: {15 * MIB}")
        connection.sendall(head + start + (json.dumps(item).encode() + b",") * 25_000)
        status, body = read_answer(connection)
    assert (status, b"the limit" in body) == (413, True)


@pytest.mark.parametrize("codec", [msgspec.json, msgspec.msgpack])
def test_items_past_the_limit_are_never_decoded(lone, codec):
    """The first value is so large that the rest begins after the last look at the arriving body."""
    ops = [{"op": "put", "key": "k", "text": "v" * 9 * MIB}] + [{"op": "get", "key": "kk"}] * 300_000
    before, headers = peak_memory_bytes(lone), {"Content-Type": f"application/{codec.__name__[8:]}"}
    answer = lone.http.post("/v1/batch", content=codec.encode({"ops": ops}), headers=headers)
    assert problem(answer) == (413, "too_large")
    assert peak_memory_bytes(lone) - before < 45 * MIB


def test_an_import_at_the_limits_of_its_counts_succeeds(lone):
    records = [{**TINY, "key": f"full/{number}"} for number in range(1000)]
    records[-1]["siblings"] = TINY["siblings"] * 256
    assert lone.http.post("/v1/import", json={"records": records}).json()["imported"] == 1000


@pytest.mark.slow
def test_many_large_values_import_in_one_request(tmp_path):
    value = Random(1).randbytes(4 * MIB)
    siblings = [{"value": b64encode(value).decode()}]
    records = [{"key": f"large/{number}", "siblings": siblings} for number in range(15)]
    with Cluster(tmp_path) as nodes:
        for overwrite, counted in ((False, "imported"), (False, "skipped"), (True, "imported")):
            body = msgspec.json.encode({"records": records, "overwrite": overwrite})
            answer = nodes[0].http.post("/v1/import", content=body, timeout=60)
            assert answer.json().get(counted) == 15, answer.text
        assert nodes[1].http.get("/v1/kv/large/14").content == value


def fence_of(node):
    with Client(node.url) as client, client.lock("job", wait=0) as lease:
        return lease.token


def change_epoch(node):
    node.admin("throttle", rate=node.status()["rebalance_rate"] + 1).raise_for_status()


@pytest.mark.slow
def test_fences_rise_through_restores_and_no_lock_is_held_again(tmp_path):
    saved, highest = tmp_path / "saved.jsonl", 0
    for generation, size in enumerate([1, 3, 1]):
        with Cluster(tmp_path / str(generation), size) as nodes, Client(nodes[0].url) as client:
            if generation:
                assert kvstore("import", saved, "--url", nodes[0].url).returncode == 0
                epoch = nodes[0].status()["epoch"]
                assert fence_of(nodes[-1]) > highest
                assert client.get("locks/manual").text == "no lock, since it has no deadline"
                assert kvstore("import", saved, "--url", nodes[0].url).returncode == 0
                assert nodes[0].status()["epoch"] <= epoch + 1  # The clock may have ticked.
            client.put("locks/manual", "no lock, since it has no deadline")
            with client.lock("job", ttl=600):
                assert kvstore("export", saved, "--url", nodes[0].url).returncode == 0
            for _ in range(3):
                change_epoch(nodes[0])
            highest = fence_of(nodes[0])


def test_an_export_that_names_no_epoch_raises_the_fences(tmp_path):
    with Cluster(tmp_path, 1) as (node,):
        assert kvstore("import", SAMPLE_2, "--url", node.url).returncode == 0
        assert fence_of(node) >> 42 >= 1024


def test_records_that_come_without_their_source_raise_the_fences_too(tmp_path):
    lock = {"value": "", "written_at": "2026-01-01T00:00:00Z", "expires_at": "2100-01-01T00:00:00Z"}
    with Cluster(tmp_path, 1) as (node,):
        answer = node.http.post("/v1/import", json={"records": [{"key": "locks/job", "siblings": [lock]}]})
        assert answer.json() == {"imported": 0, "skipped": 0, "expired": 1}
        assert fence_of(node) >> 42 >= 1024


def test_a_later_restore_of_the_same_export_gets_a_higher_epoch():
    first, later = (epoch_above(Source("a", 5), Source("b", 1), NOW_S + s, EVERYTHING) for s in (0, 3600))
    assert first < later


def test_importing_a_clusters_own_exports_takes_no_more_epochs():
    own = Source("a", epoch_above(Source(), Source("a", 1), NOW_S, EVERYTHING))
    assert epoch_above(own, own, NOW_S, EVERYTHING) == own.epoch


@pytest.mark.parametrize(
    ("grant", "now_s", "refusal", "most"),
    [
        (Grant([(Role.WRITE, b"mine/")]), NOW_S, Forbidden, 1 << 17),
        (EVERYTHING, NOW_S, BadRequest, 1 << 20),
        (EVERYTHING, 100 * NOW_S, BadRequest, 7 << 18),
    ],
)
def test_no_series_of_imports_uses_the_epochs_up(grant, now_s, refusal, most):
    epoch = 1
    with pytest.raises(refusal):
        while epoch < most:
            epoch = epoch_above(Source("other", epoch), Source("own", epoch), now_s, grant)
