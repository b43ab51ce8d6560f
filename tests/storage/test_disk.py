"""Full disks and freed space, on the real storage engine."""

import errno
import subprocess
from random import Random

import pytest

from tests.support.api import put_op
from tests.support.processes import Cluster, kvstore, wait_until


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
def small_disk(tmp_path, missing):
    """The directory that node n1 will use."""
    path = tmp_path / "n1"
    path.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", path], capture_output=True
    ).returncode:
        missing("mounting a tmpfs needs Linux and root")
    yield path
    subprocess.run(["umount", path], check=True)


def test_a_full_disk_acknowledges_nothing_unstored_and_recovers_by_itself(tmp_path, small_disk):
    with Cluster(tmp_path) as cluster:
        full, other = cluster[0], cluster[1]
        stored = values(20, 1000)
        store(other, stored)
        fill(small_disk / "ballast")
        # The log has some space set aside, which takes writes until it is used up.
        for key, value in values(70, 1 << 20, "until-full").items():
            response = other.http.put(f"/v1/kv/{key}?w=all", content=value)
            if response.status_code != 204:
                break
            stored[key] = value
        assert "No space left" in response.json()["failed"]["n1"]
        assert "free space" in other.member("n1")["problem"]
        assert b"free space" in kvstore("wait", "--timeout", "0s", "--url", other.url).stderr

        full.kill()
        full.start().wait_ready()
        assert holds(full, stored)
        assert full.http.put("/v1/kv/refused?w=all&quorum=strict").status_code == 503
        assert full.metric("kvstore_disk_healthy") == 0
        missed = values(20, 1000, "missed")
        for key, value in missed.items():
            full.http.put(f"/v1/kv/{key}", content=value).raise_for_status()

        (small_disk / "ballast").unlink()
        wait_until(lambda: holds(full, missed), what="the node to catch up")
        store(full, values(5, 1000, "after"))
        assert other.member("n1")["problem"] is None
        assert holds(full, stored)


def test_a_node_recovers_from_a_full_disk_without_a_restart(tmp_path, small_disk):
    with Cluster(tmp_path, 1) as cluster:
        node, stored = cluster[0], {}
        for round_name in "ab":
            fill(small_disk / "ballast")
            for key, value in values(70, 1 << 20, round_name).items():
                if node.http.put(f"/v1/kv/{key}", content=value).status_code != 204:
                    break
                stored[key] = value
            assert node.metric("kvstore_disk_healthy") == 0
            assert holds(node, stored)
            (small_disk / "ballast").unlink()
            wait_until(lambda: node.metric("kvstore_disk_healthy"), what="the disk to take writes")
            stored[round_name] = b"after"
            store(node, {round_name: b"after"})
        node.kill()
        assert holds(node.start().wait_ready(), stored)


@pytest.mark.parametrize(("count", "size", "per_batch"), [(20_000, 400, 1000), (24, 1 << 20, 2)])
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
