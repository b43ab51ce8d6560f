"""Damaged, shortened and missing files on real processes: no wrong answer, and no operator."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from kvstore.storage.directory import DataDirectory
from kvstore.storage.origin import DirectoryOrigin
from tests.storage.test_disk import holds, store, values
from tests.support.api import batch
from tests.support.processes import Cluster, kvstore, wait_until

pytestmark = pytest.mark.slow

MENDED_WITHIN_S = 20
FLAGS = ["--request-timeout", "1s"]  # Mending first waits for this time to pass.
PATIENT = ["--request-timeout", "4s"]  # For tests in which no request may fail.


def flip(file, at=None):
    data = bytearray(file.read_bytes() or bytes(16))
    at = len(data) // 3 if at is None else at
    data[at : at + 8] = bytes(byte ^ 0xFF for byte in data[at : at + 8])
    rewrite(file, data)


def rewrite(file, data):
    with file.open("r+b") as opened:  # In place, as rot would, so that a running node sees it.
        opened.write(data)
        opened.truncate()


HARMS = {
    "damaged": flip,
    "cut short": lambda file: rewrite(file, file.read_bytes()[: file.stat().st_size // 2]),
    "deleted": lambda file: file.unlink(),
}


def largest(node, pattern):
    return max(node.directory.rglob(pattern), key=lambda file: file.stat().st_size)


def read_all(node, route, data):
    """The statuses, once it is clear that no value is wrong."""
    answers = {key: node.http.get(f"/v1/{route}/{key}") for key in data}
    assert not [key for key, answer in answers.items() if answer.is_success and answer.content != data[key]]
    return {answer.status_code for answer in answers.values()}


def is_mended(node):
    damage = node.member(node.name)["damage"]
    return damage and not damage["mending"]


@pytest.fixture(scope="module")
def stopped_with_a_stale_owner(tmp_path_factory):
    """n1 has two tables and a log. n2 has every write, and n3 only the first ones, with no hint for it."""
    root = tmp_path_factory.mktemp("files")
    with Cluster(root / "run", flags=[*PATIENT, "--max-hints", "1"]) as cluster:
        victim, _, stale = cluster
        data = values(30, 500, "old")
        store(victim, data)
        stale.stop()
        for name in ("first table", "second table", "log"):
            data |= (more := values(30, 500, name) | {"old0": name.encode()})
            store(victim, more, per_batch=5, w="majority")
            if name != "log":
                victim.stop()
                victim.start().wait_ready()
        for node in cluster:
            node.kill()
            node.flags += FLAGS
        shutil.copytree(root / "run", root / "saved")
        yield cluster, data, root / "saved"


FILES = ["FORMAT", "NODE", "db/SYNCED", "db/CURRENT", "db/MANIFEST-*", "db/*.log", "db/*.sst"]
# These hold nothing that the node needs, so they are all harmed at once.
SPARE_FILES = [
    "db/IDENTITY",
    "db/LOCK",
    "db/LOG*",
    "db/OPTIONS-*",
    "db/rocksdict-config.json",
    "ORIGIN",
    "anchor-*",
]


def test_the_files_below_are_all_that_there_are(stopped_with_a_stale_owner):
    directory = stopped_with_a_stale_owner[2] / "n1"
    listed = {file for pattern in FILES + SPARE_FILES for file in directory.glob(pattern)}
    assert listed == {file for file in directory.rglob("*") if file.is_file()}
    assert len(list(directory.glob("db/*.sst"))) == 2


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(
    ("patterns", "which"),
    [
        *(([pattern], slice(-1, None)) for pattern in FILES),
        (["db/*.sst"], slice(1)),
        (SPARE_FILES, slice(None)),
    ],
    ids=[*FILES, "the older table", "the spare files"],
)
def test_any_one_file_is_mended(stopped_with_a_stale_owner, patterns, which, harm):
    cluster, data, saved = stopped_with_a_stale_owner
    victim, sound, stale = cluster
    for node in cluster:
        node.kill()
        node.empty()
        shutil.copytree(saved / node.name, node.directory)
        DirectoryOrigin(DataDirectory(node.directory)).claim()  # A copy would wait for the sound owner.
    for file in sorted(file for pattern in patterns for file in victim.directory.glob(pattern))[which]:
        HARMS[harm](file)

    # With the sound owner away, only the damaged one stands between a reader and the stale one.
    victim.start(), stale.start()
    victim.wait_ready(), stale.wait_ready()
    results = batch(stale.http, *({"op": "get", "key": key} for key in data))
    assert {result["status"] for result in results} <= {200, 503}
    assert read_all(victim, "local", data) <= {200, 503}
    assert read_all(stale, "kv", {key: data[key] for key in ("old0", "log0", "log29")}) <= {200, 503}

    sound.start().wait_ready()
    wait_until(lambda: all(holds(node, data) for node in cluster), MENDED_WITHIN_S, "three whole copies")
    wait_until(lambda: not any(member["problem"] for member in sound.status()["members"]))


def test_bad_blocks_on_two_nodes_leave_every_key_readable_and_cost_little(tmp_path):
    with Cluster(tmp_path, flags=PATIENT) as cluster:
        data = values(2000, 400)
        store(cluster[0], data)
        for node, third in zip(cluster[:2], (1, 2), strict=True):
            node.stop()  # A clean stop writes the table.
            table = largest(node, "*.sst")
            flip(table, table.stat().st_size * third // 3)
            node.start().wait_ready()
        gets = [{"op": "get", "key": key} for key in data]

        def all_are_served():
            for node in cluster:
                assert {
                    r["status"] for part in (gets[:1000], gets[1000:]) for r in batch(node.http, *part)
                } == {200}
                node.http.put("/v1/kv/meanwhile", content=b"v").raise_for_status()
            return all(map(is_mended, cluster[:2]))

        wait_until(all_are_served, what="both to mend")
        for node in cluster[:2]:
            assert holds(node, data | {"meanwhile": b"v"})
            assert "checksum" in node.member(node.name)["damage"]["cause"]
            assert 0 < node.metric("kvstore_mended_records_total") < 0.05 * len(data)
            assert (node.metric("kvstore_mending"), node.metric("kvstore_keys")) == (0, len(data) + 1)
            assert "mended" in node.log()


@pytest.mark.parametrize("asked", [True, False])
def test_a_scrub_finds_rot_that_no_read_meets(tmp_path, asked):
    with Cluster(tmp_path, 2, [*FLAGS, "--scrub-interval", "1h" if asked else "2s"]) as cluster:
        node, data = cluster[0], values(300, 1000)
        store(node, data)
        node.stop()
        assert holds(node.start().wait_ready(), data)  # Every block is now in the cache.
        flip(largest(node, "*.sst"))
        if asked:
            run = kvstore("repair", "--scrub", "--url", node.url)
            assert (run.returncode, b"n1 was damaged" in run.stdout) == (0, True), run
        wait_until(lambda: is_mended(node), what="the scrub and the mending")
        node.stop()
        cluster[1].stop()
        node.start()
        wait_until(lambda: node.http.get("/healthz").is_success)  # Alone, it is never ready.
        assert holds(node, data)


TAILS = {
    "half a record": lambda log: log[:300],
    "zero pages": lambda log: bytes(3 * 4096),
    "both": lambda log: log[:300] + bytes(3 * 4096),
    "noise": lambda log: Random(1).randbytes(4096),
    "a copy of the log": lambda log: log,
    "a record of a recycled log": lambda log: b"\5" * 4096,
}


@pytest.mark.parametrize("tail", TAILS)
def test_what_follows_the_last_acknowledged_write_is_no_damage(tmp_path, tail):
    with Cluster(tmp_path, 1) as cluster:
        node, data = cluster[0], values(50, 1000)
        store(node, data, per_batch=5)
        node.kill()
        log = largest(node, "*.log")
        rewrite(log, log.read_bytes() + TAILS[tail](log.read_bytes()[200:]))
        assert holds(node.start().wait_ready(), data)
        assert node.member("n1")["damage"] is None


def test_files_that_are_left_over_change_nothing(tmp_path):
    with Cluster(tmp_path, 1) as cluster:
        node = cluster[0]
        store(node, {"k": b"old"})
        node.kill()
        shutil.copytree(node.directory / "db", tmp_path / "old")
        for value in (b"newer", b"newest"):
            store(node.start().wait_ready(), {"k": value})
            node.stop()
        for file in (tmp_path / "old").iterdir():
            if not (node.directory / "db" / file.name).exists():
                shutil.copy(file, node.directory / "db")
        shutil.copytree(tmp_path / "old", node.directory / "db.next")
        shutil.copytree(tmp_path / "old", node.directory / "workshop-left")
        (node.directory / "NODE.new").write_text("half")
        assert holds(node.start().wait_ready(), {"k": b"newest"})
        assert not list(node.directory.glob("workshop-*"))


def test_a_lone_node_says_what_is_lost_and_how_to_go_on(tmp_path):
    with Cluster(tmp_path, 1, FLAGS) as cluster:
        node, data = cluster[0], values(100, 10_000)
        store(node, data, per_batch=5)
        node.kill()
        flip(largest(node, "*.log"))
        node.start().wait_ready()
        wait_until(lambda: "--accept-loss" in node.member("n1")["problem"])
        assert "write-ahead log" in node.member("n1")["problem"]
        assert read_all(node, "kv", data) == {503}
        assert kvstore("repair", "--url", node.url).returncode == 5
        assert kvstore("repair", "--accept-loss", "--url", node.url).returncode == 0
        assert read_all(node, "kv", data) == {200, 404}
        assert node.member("n1")["keys"] >= 85  # Also what lay behind the bad spot.


def test_a_node_that_cannot_tell_who_it_is_names_the_cause_and_the_remedy(tmp_path):
    with Cluster(tmp_path, 1) as cluster:
        node = cluster[0]
        node.stop()
        (node.directory / "FORMAT").write_text("")
        assert "FORMAT is empty" in node.start().wait_ready().log()
        node.stop()
        for file in [node.directory / "NODE", *node.directory.glob("db/*.sst")]:
            file.unlink()
        assert node.start().process.wait(30) == 1
        assert "which node it is" in node.log().splitlines()[-1]
        (node.directory / "FORMAT").write_text("")
        assert node.start().process.wait(30) == 1
        assert "FORMAT is empty" in node.log().splitlines()[-1]


def test_kills_of_all_nodes_start_no_mending(tmp_path):
    with Cluster(tmp_path, flags=PATIENT) as cluster, ThreadPoolExecutor(1) as pool:
        for turn in range(3):
            writing = pool.submit(store, cluster[0], values(100_000, 100, str(turn)), 20)
            before = cluster[1].metric("kvstore_keys")
            wait_until(lambda before=before: cluster[1].metric("kvstore_keys") > before + 200)
            for node in cluster:
                node.kill()
            assert writing.exception()
            for node in cluster:
                node.start()
            cluster.wait_settled()
        assert [member["damage"] for member in cluster[0].status()["members"]] == [None] * 3
