"""Full disks and freed space, on the real storage engine."""

import errno
import itertools
import subprocess
import time
from functools import partial
from random import Random

import pytest
from pymemcache import Client, MemcacheServerError

from tests.support.api import problem, put_op
from tests.support.processes import Cluster, kvstore, launcher, wait_until


def values(count, size, name="k"):
    rng = Random(f"{name}{count}")
    return {f"{name}{index}": rng.randbytes(size) for index in range(count)}


def run_batches(node, ops, per_batch, w="all"):
    for first in range(0, len(ops), per_batch):
        response = node.http.post(f"/v1/batch?w={w}", json={"ops": ops[first : first + per_batch]})
        assert {result["status"] for result in response.json()["results"]} == {204}, response.text[:500]


def store(node, data, per_batch=500, w="all"):
    ops = [put_op(key, value) for key, value in data.items()]
    run_batches(node, ops, per_batch, w)


def holds(node, data):
    return all(node.http.get(f"/v1/local/{key}").content == value for key, value in data.items())


def fill(path):
    with path.open("ab", buffering=0) as file, pytest.raises(OSError) as failure:
        while True:
            file.write(bytes(1 << 16))
    assert failure.value.errno == errno.ENOSPC


@pytest.fixture
def small_volumes(tmp_path, missing):
    """Mounts one for each named node, and gives their paths."""
    mounted = []

    def mount(mebibytes, *names):
        for name in names:
            (path := tmp_path / name).mkdir()
            command = ["mount", "-t", "tmpfs", "-o", f"size={mebibytes}m", "tmpfs", path]
            if subprocess.run(command, capture_output=True).returncode:
                missing("mounting a tmpfs needs Linux and root")
            mounted.append(path)
        return mounted

    yield mount
    for path in mounted:
        subprocess.run(["umount", "--lazy", path], check=True)


def write_until_refused(node, name, size=1 << 18):
    """Gives what was acknowledged, once the refusal lasts."""
    stored, rng = {}, Random(name)
    for index in range(2000):
        key, value = f"{name}{index}", rng.randbytes(size)
        response = node.http.put(f"/v1/kv/{key}", content=value)
        if response.status_code == 204:
            stored[key] = value
        elif problem(response) == (503, "disk_full") and index - len(stored) > 30:
            return stored
        else:
            time.sleep(0.05)
    raise AssertionError(f"the last answer was {response.text}")


def write_works(node):
    return node.http.put("/v1/kv/again", content=b"v").status_code == 204


@pytest.mark.slow
def test_full_nodes_name_the_disk_and_are_freed_by_deleting(tmp_path, small_volumes):
    small_volumes(64, "n1", "n2", "n3")
    with Cluster(tmp_path, memcached=True) as cluster:
        node = cluster[0]
        cache = Client(("127.0.0.1", node.memcached_port), default_noreply=False)
        cache.set_many({"item": b"v", "outdated": b"v"})
        stored = write_until_refused(node, "big/")
        assert sum(map(len, stored.values())) > 32 << 20
        refused = node.http.post("/v1/increment/counter")
        assert problem(refused) == (503, "disk_full") and refused.json()["maybe_applied"] is False
        with pytest.raises(MemcacheServerError, match="disk is full"):
            cache.set("outdated", b"new")
        assert cache.get("outdated") is None
        for each in cluster.nodes:
            wait_until(lambda each=each: "disk is full" in each.http.get("/readyz").text)
        assert not node.status()["ready"] and "disk_full" in dict(node.warnings())

        assert all(node.http.get(f"/v1/kv/{key}").content == value for key, value in stored.items())
        first, second, *_ = stored
        etag = node.http.get(f"/v1/kv/{first}").headers["ETag"]
        assert node.http.delete(f"/v1/kv/{first}", headers={"If-Match": etag}).status_code == 204
        assert node.http.delete(f"/v1/kv/{second}").status_code == 204
        assert cache.delete("item")
        cache.close()
        node.http.delete("/v1/keys", params={"prefix": "big/1"}).raise_for_status()
        wait_until(lambda: all(each.metric("kvstore_disk_healthy") for each in cluster.nodes))
        wait_until(lambda: write_works(node) and node.http.get("/readyz").is_success)
        assert not [each.name for each in cluster.nodes if "No space" in each.log()]


@pytest.mark.slow
def test_values_that_expire_free_a_full_volume_without_a_stall(tmp_path, small_volumes):
    small_volumes(256, "n1")
    with Cluster(tmp_path, 1) as cluster:
        node, rng = cluster[0], Random(1)
        node.http.timeout = 5
        for index in range(140):
            node.http.put(f"/v1/kv/kept{index}", content=rng.randbytes(1 << 20)).raise_for_status()

        def is_stored(key):
            assert node.http.get("/healthz").is_success
            return node.http.put(f"/v1/kv/{key}?ttl=1", content=rng.randbytes(1 << 20)).is_success

        for index in range(140):  # More than the volume has left.
            wait_until(partial(is_stored, f"brief{index}"))
        assert "No space" not in node.log()


@pytest.mark.slow
def test_a_volume_that_another_program_fills_is_freed_by_deleting(tmp_path, small_volumes):
    [volume] = small_volumes(64, "n1")
    with Cluster(tmp_path, 1) as cluster:
        node, doomed, kept = cluster[0], values(112, 1 << 18, "doomed/"), values(4, 1 << 18, "kept")
        store(node, doomed | kept, 1)
        for restarts in (False, True):
            if restarts:
                node.kill()
                wait_until(node.start().status)
            else:
                fill(volume / "ballast")
            wait_until(lambda: node.metric("kvstore_disk_full"))
            assert problem(node.http.put("/v1/kv/refused")) == (503, "disk_full")
            wait_until(lambda: node.http.delete("/v1/kv/doomed/0").is_success)
            assert holds(node, kept)
        wait_until(lambda: node.http.delete("/v1/keys", params={"prefix": "doomed/"}).is_success)
        wait_until(lambda: write_works(node))
        node.kill()
        assert holds(node.start().wait_ready(), kept)


@pytest.mark.slow
def test_one_full_node_stops_no_write_and_catches_up_by_itself(tmp_path, small_volumes):
    [volume] = small_volumes(64, "n1")
    with Cluster(tmp_path) as cluster:
        full, other = cluster[0], cluster[1]
        stored, missed = values(20, 1000), values(20, 1000, "missed")
        store(other, stored)
        fill(volume / "ballast")
        wait_until(lambda: "disk is full" in (other.member("n1")["problem"] or ""))
        wait_until(lambda: b"free space" in kvstore("wait", "--timeout", "0s", "--url", other.url).stderr)
        assert other.http.put("/v1/kv/refused?w=all").json()["full"] == ["n1"]
        store(full, missed, w="majority")
        assert full.http.get("/readyz").is_success and holds(full, stored)

        (volume / "ballast").unlink()
        wait_until(lambda: holds(full, missed), what="the node to catch up")
        wait_until(lambda: other.http.put("/v1/kv/after?w=all").is_success)
        wait_until(lambda: other.member("n1")["problem"] is None)


@pytest.mark.slow
def test_a_node_answers_on_a_failing_file_system_and_recovers_without_a_restart(tmp_path):
    with Cluster(tmp_path, 1) as cluster:
        node, stored = cluster[0], values(20, 1000)
        store(node, stored)
        node.directory.rename(tmp_path / "away")
        wait_until(lambda: ("disk_failing", "n1") in node.warnings())
        assert node.metric("kvstore_disk_healthy") == 0 and holds(node, stored)
        (tmp_path / "away").rename(node.directory)
        wait_until(lambda: node.metric("kvstore_disk_healthy") and write_works(node))


ALWAYS_REOPENING = """
import time
from kvstore.storage import rocks, store
store.Store.maintain = lambda self: self._disk.reopen()
rocks.RocksDisk._replay_a_long_log = lambda self: (time.sleep(0.3), print("reopening", flush=True))
"""


@pytest.mark.slow
def test_a_read_of_the_own_copy_waits_while_the_database_is_reopened(tmp_path):
    with Cluster(tmp_path, 1, command=launcher(ALWAYS_REOPENING)) as (node,):
        new_keys = itertools.count()  # One that was just read is served from memory.

        def reads_through_three_reopenings():
            assert node.http.get(f"/v1/local/{next(new_keys)}").status_code == 404
            return node.log().count("reopening") >= 3

        wait_until(reads_through_three_reopenings)


@pytest.mark.parametrize(("count", "size", "per_batch"), [(20_000, 400, 1000), (24, 1 << 20, 2)])
@pytest.mark.slow
def test_purging_gives_the_space_back(tmp_path, count, size, per_batch):
    with Cluster(tmp_path, 1, ["--tombstone-grace", "1s"]) as cluster:
        node, data, kept = cluster[0], values(count, size), values(10, 1000, "kept")
        store(node, data | kept, per_batch)
        node.stop()  # So that the values lie in tables, not only in the log.
        node.start().wait_ready()
        before = node.metric("kvstore_disk_used_bytes")
        assert before > count * size
        run_batches(node, [{"op": "delete", "key": key} for key in data], 1000)
        wait_until(lambda: node.metric("kvstore_purged_records_total") == count, what="the purge")
        wait_until(lambda: node.metric("kvstore_disk_used_bytes") < before / 4, what="the space")
        assert holds(node, kept)
