"""With no option given, a request gets the right answer or an error. These stories run on real processes."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvstore
from tests.support.processes import Cluster, wait_until

pytestmark = pytest.mark.slow

CREATE = {"If-None-Match": "*"}


@pytest.fixture(scope="module")
def five(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("five"), 5) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("three")) as cluster:
        yield cluster


def keys_of(cluster, owners, count, prefix):
    """Keys that have these owners, the first one first."""
    keys = (f"{prefix}{number}" for number in range(10_000))
    theirs = (key for key in keys if (its := cluster.owners(key))[0] is owners[0] and set(owners) <= set(its))
    return [next(theirs) for _ in range(count)]


def test_no_request_misses_a_write_that_was_acknowledged_while_two_owners_were_down(five):
    survivor, *lost = owners = five.owners("any")
    read, matched, created, counted = keys = keys_of(five, owners, 4, "missed")
    etag = survivor.http.put(f"/v1/kv/{matched}?w=all", content=b"1").headers["ETag"]
    for key in (read, counted):
        survivor.http.put(f"/v1/kv/{key}?w=all", content=b"1").raise_for_status()
    for node in lost:
        node.kill()
    acknowledged = {key for key in keys if survivor.http.put(f"/v1/kv/{key}", content=b"7").is_success}
    others = [node for node in five if node not in lost]
    for node in others:
        node.freeze()
    try:
        for node in lost:
            node.start()
        http = lost[0].wait_ready().http
        wait_until(lambda: http.get(f"/v1/kv/{read}").status_code != 503)
        saw_the_old_state = {
            read: http.get(f"/v1/kv/{read}").content == b"1",
            matched: http.put(f"/v1/kv/{matched}", content=b"2", headers={"If-Match": etag}).is_success,
            created: http.put(f"/v1/kv/{created}", content=b"2", headers=CREATE).is_success,
            counted: http.post(f"/v1/increment/{counted}").content == b"2",
        }
    finally:
        for node in others:
            node.thaw()
    five.wait_settled()
    assert all(saw_the_old_state.values()) and not acknowledged


def test_a_sloppy_write_succeeds_without_two_owners_and_reaches_them_later(five):
    survivor, *lost = five.owners("sloppy")
    for node in lost:
        node.kill()
    refused = survivor.http.put("/v1/kv/sloppy", content=b"strict")
    written = survivor.http.put("/v1/kv/sloppy?quorum=sloppy", content=b"v")
    for node in lost:
        node.start()
    five.wait_settled()
    assert (refused.status_code, refused.json()["maybe_applied"]) == (503, False)
    assert written.headers["KV-Quorum"] == "sloppy"
    wait_until(lambda: all(node.http.get("/v1/local/sloppy").content == b"v" for node in lost))


def test_a_node_can_make_sloppy_its_default(tmp_path):
    with Cluster(tmp_path, 4, ["--default-quorum", "sloppy"]) as cluster:
        survivor, *lost = cluster.owners("k")
        for node in lost:
            node.kill()
        with kvstore.Client(survivor.url, retry_for=0) as client:
            assert not client.put("k", "v").strict and not client.put_many({"k": "w"})["k"].strict
            with pytest.raises(kvstore.Unavailable):
                client.put("k", "x", strict=True)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_default_requests_go_on_without_one_zone(three, fault):
    victim, *others = three
    getattr(victim, fault)()
    try:
        for number in range(30):
            url = f"/v1/kv/{fault}{number}"
            others[number % 2].http.put(url, content=b"v").raise_for_status()
            assert others[1 - number % 2].http.get(url).content == b"v"
            others[0].http.delete(url).raise_for_status()
            assert others[1].http.get(url).status_code == 404
    finally:
        victim.thaw() if fault == "freeze" else victim.start()
    three.wait_settled()


def overwrite_twice(client, key):
    client.put(key, "first")
    client.put(key, "second")


def delete_and_put(client, key):
    client.delete(key)
    client.put(key, "second")


def write_with_contexts(client, key):
    client.put(key, "second", context=client.put(key, "first", context=kvstore.NO_CONTEXT).context)


def write_in_batches(client, key):
    client.put_many({key: "first"})
    client.put_many({key: "second"})


def delete_by_prefix(client, key):
    client.delete_prefix(key)
    client.put(key, "second")


def import_and_put(client, key):
    client.import_page([kvstore.Record(key, (kvstore.Sibling(b"first"),))], overwrite=True)
    client.put(key, "second")


def test_no_attempt_that_waited_in_a_frozen_node_undoes_a_later_call(three):
    stories = [overwrite_twice, delete_and_put, write_with_contexts, write_in_batches]
    stories += [delete_by_prefix, import_and_put]
    frozen, other, _ = three
    clients = [kvstore.Client([node.url for node in three], timeout=0.5, route=False) for _ in stories]
    for client in clients:
        client.put("late-connected", "")
    requests_before = frozen.metric("kvstore_operations_total") + frozen.metric("kvstore_pages_total")
    frozen.freeze()
    try:
        with ThreadPoolExecutor(len(stories)) as threads:
            list(threads.map(lambda story, client: story(client, f"late/{story.__name__}"), stories, clients))
    finally:
        frozen.thaw()
        for client in clients:
            client.close()
    wait_until(lambda: frozen.metric("kvstore_operations_total") >= requests_before + len(stories) - 1)
    three.wait_settled()
    values = {it.__name__: other.http.get(f"/v1/kv/late/{it.__name__}?r=all").content for it in stories}
    assert values == dict.fromkeys(values, b"second")


@pytest.mark.parametrize("restored", ["as a copy", "as a volume"])
def test_a_directory_from_the_past_lets_no_second_caller_win_and_is_mended(tmp_path, restored):
    with Cluster(tmp_path) as cluster:
        victim, stale, sound = cluster
        keys = [f"/v1/kv/name{number}" for number in range(8)]
        victim.stop()
        shutil.copytree(victim.directory, tmp_path / "copy")
        if restored == "as a copy":  # Only the directory itself can then tell.
            stale.stop()
        victim.start().wait_ready()
        if restored == "as a volume":
            cluster.wait_settled()
            stale.stop()
        for key in keys:
            wait_until(lambda key=key: victim.http.put(key, content=b"1", headers=CREATE).status_code != 503)
        victim.stop()
        sound.freeze()
        victim.empty()
        (tmp_path / "copy").rename(victim.directory)
        if restored == "as a volume":  # Which would keep the inodes.
            (victim.directory / "ORIGIN").unlink(missing_ok=True)
        try:
            for node in (victim, stale):
                node.start()
            for node in (victim, stale):
                node.wait_ready()
            again = [stale.http.put(key, content=b"2", headers=CREATE).status_code for key in keys[:3]]
            problem = victim.member(victim.name)["problem"]
        finally:
            sound.thaw()
        assert again == [503] * 3 and "from the past" in problem and sound.name in problem

        wait_until(lambda: victim.member(victim.name)["damage"]["share_mended"] == 1, what="the mending")
        wait_until(lambda: not victim.member(victim.name)["problem"])
        sound.kill()
        # An atomic operation that is sent to an owner as it dies is rightly left in doubt.
        wait_until(lambda: stale.member(sound.name)["health"] != "up")
        assert {stale.http.put(key, content=b"2", headers=CREATE).status_code for key in keys} == {412}


def test_a_directory_that_was_moved_to_another_disk_serves_as_before(tmp_path):
    with Cluster(tmp_path, 1) as (node,):
        node.http.put("/v1/kv/k", content=b"v").raise_for_status()
        node.stop()
        node.directory = shutil.copytree(node.directory, tmp_path / "elsewhere")
        assert node.start().wait_ready().http.get("/v1/kv/k").content == b"v"
        assert node.member(node.name)["damage"] is None
