"""This release beside earlier ones: the upgrade, the step back, and what users kept."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from functools import cache

import pytest

from kvstore import Client, Rejected
from tests.chaos.audit import audit
from tests.chaos.load import Load
from tests.storage.test_disk import store, values
from tests.support import release
from tests.support.processes import ENVIRONMENT, KVSTORE, Cluster, kvstore, wait_until

pytestmark = pytest.mark.slow

HOLD = "--hold-level"


@pytest.fixture(scope="module")
def python_of(tmp_path_factory, missing):
    @cache
    def installed(commit):
        python = shutil.which("git") and release.install(commit, tmp_path_factory.mktemp("release"))
        return python or missing(f"needs git, and the commit {commit} in the repository's history")

    return installed


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=ENVIRONMENT)
    assert done.returncode == 0, done.stderr
    return done.stdout


def caught_up(node):
    run(*KVSTORE, "wait", "--url", node.url)


def levels(cluster):
    return {node.status().get("level", 1) for node in cluster if node.running}


def has_its_share(cluster, node, data):
    owned = [key for key in data if node in cluster.owners(key, via=node)]
    return owned and all(node.http.get(f"/v1/local/{key}").content == data[key] for key in owned)


def test_an_upgrade_under_load_fails_no_request_and_then_the_level_rises(tmp_path, python_of):
    old = [*python_of(release.LAST), "-m", "kvstore"]
    with Cluster(tmp_path, command=old) as cluster:
        n1, n2, n3 = cluster
        load = Load(
            [node.url for node in cluster], quorums=["strict"], atomic=True, atomic_quorum="linearizable"
        )
        load.history.has_old_nodes = True
        with load:

            @contextmanager
            def stopped(node, command, *flags):
                load.steer([other.url for other in cluster if other is not node])
                node.stop()
                yield
                node.command = command
                caught_up(node.start(*flags))
                load.steer([other.url for other in cluster])
                load.wait_for_answers(10)

            def restart(node, command, *flags):
                with stopped(node, command, *flags):
                    pass

            restart(n1, KVSTORE, HOLD)
            assert [node.http.post("/v1/increment/n").text for node in cluster] == ["1", "2", "3"]

            with stopped(n2, KVSTORE, HOLD, "--max-hints", 1):  # The old release has hints for the new one.
                store(n3, hinted := values(40, 50_000, "to-new"), w="majority")
                wait_until(lambda: n3.metric("kvstore_hints") >= len(hinted))
            assert has_its_share(cluster, n2, hinted) and n3.metric("kvstore_hints_delivered_total")

            with stopped(n3, old):  # The new one has hints for the old one, or has dropped them.
                store(n1, hinted := values(40, 100, "to-old"), w="majority")
                store(n2, dropped := values(40, 100, "dropped"), w="majority")
            assert has_its_share(cluster, n3, hinted | dropped) and n1.metric("kvstore_hints_delivered_total")
            assert n3.metric("kvstore_anti_entropy_records_total") >= len(dropped)

            restart(n1, old)  # The step back.
            n4 = cluster.new_node(zone="c")
            n4.command = KVSTORE
            n4.start(HOLD)
            cluster.wait_settled()
            assert has_its_share(cluster, n4, hinted | dropped)

            for node in cluster:  # Neither release may run a write whose id it would not honour.
                with Client(node.url, route=False) as client, pytest.raises(Rejected):
                    client.increment("unguarded", request_id="id")
            for node in (n1, n3):
                restart(node, KVSTORE)
            restart(n2, KVSTORE)
            assert levels(cluster) == {2}
            assert {(node.directory / "FORMAT").read_text() for node in cluster} == {"2\n"}
            assert not any(node.metric("kvstore_rollbacks_found_total") for node in cluster)
            restart(n4, KVSTORE)
            wait_until(lambda: levels(cluster) == {3}, what="the level to rise")
            with Client(n1.url) as client:
                client.transact(lambda tx: (tx.increment("n"), tx.put("after", "the upgrade")))
                assert (client.get("n").text, client.get("after").text) == ("4", "the upgrade")
            load.wait_for_answers(10)
        assert load.failures == []
        assert audit(load, {node.name: node.url for node in cluster}) == []

        n1.stop()
        n1.command = old
        assert n1.start().process.wait(30) == 1
        assert "upgrade it" in n1.log().splitlines()[-1]
        n1.command = KVSTORE
        assert n1.start(HOLD).wait_ready().status()["level"] == 3
        late = cluster.new_node().start()
        wait_until(lambda: "not ready" in late.log(), what="the old release to give up joining")
        assert late.name not in [member["name"] for member in n1.status()["members"]]


OLD_CLIENT = """
import sys, kvstore
assert "installed" in kvstore.__file__
with kvstore.Client(sys.argv[1]) as client:
    client.put("by-old", "1", ttl=3600, content_type="text/plain")
    client.update("by-old", lambda value: value + b"2")
    assert client.get("by-old").text == "12" and client.get("by-old").expires_at is None
    client.put_many({"a": "1", "b": "2"})
    assert client.get_many(["a", "absent"])["a"].text == "1"
    assert client.import_page(client.export_page("by-").records).skipped == 1
    assert list(client.keys("by-")) == ["by-old"] and client.locate("a")["owners"]
    client.delete_many(["a", "b", "by-old"])
"""


LAST_CLIENT = """
import sys, kvstore
with kvstore.Client(sys.argv[1]) as client:
    created = client.put("once", "1", if_absent=True, ttl=3600)
    client.put("once", "2", if_match=created.etag, ttl="keep")
    assert client.increment("once") == 3 and client.touch("once", None).text == "3"
    client.update("once", lambda value: value + b"4", atomic=True)
    assert client.get("once", linearizable=True).text == "34" == client.wait_for_change("once", None).text
    assert next(client.watch("once", initial=True)).value == b"34"
    with client.lock("job") as lease:
        assert lease.token > 0 and not lease.lost
    assert client.delete_prefix("once") == 1
"""


@pytest.mark.parametrize("commit", [release.FIRST, release.LAST])
def test_what_a_release_stored_and_gave_out_works_after_the_upgrade(tmp_path, python_of, commit):
    old_python = python_of(commit)
    old = [*old_python, "-m", "kvstore"]
    with Cluster(tmp_path, command=old) as cluster:
        first, _, away = cluster
        store(first, data := values(200, 100))
        context = first.http.put("/v1/kv/cart", content=b"old", headers={"KV-Context": "none"}).headers[
            "KV-Context"
        ]
        page = first.http.get("/v1/keys?prefix=k&limit=50").json()
        run(*old, "export", tmp_path / "old.jsonl", "--url", first.url)
        away.kill()
        store(first, hinted := values(20, 100, "hinted"), w="majority")
        wait_until(lambda: first.metric("kvstore_hints") == len(hinted))
        for node in cluster[:2]:
            node.stop()
        for node in cluster:
            node.command = KVSTORE
            node.start()
        cluster.wait_settled()
        wait_until(lambda: levels(cluster) == {3}, what="the level to rise")

        assert all(has_its_share(cluster, node, data | hinted) for node in cluster)
        assert first.metric("kvstore_hints_delivered_total") == len(hinted)
        assert [member["damage"] for member in first.status()["members"]] == [None] * 3
        (etag,) = {node.http.get("/v1/kv/k1").headers["ETag"] for node in cluster}
        first.http.put("/v1/kv/k1", content=data["k1"], headers={"If-Match": etag}).raise_for_status()
        away.http.put("/v1/kv/cart", content=b"new", headers={"KV-Context": context}).raise_for_status()
        assert first.http.get("/v1/kv/cart").content == b"new"
        rest = away.http.get("/v1/keys", params={"prefix": "k", "cursor": page["cursor"]}).json()
        assert sorted(page["keys"] + rest["keys"]) == sorted(data)
        first.http.delete("/v1/kv/k0").raise_for_status()
        assert kvstore("import", tmp_path / "old.jsonl", "--url", first.url).returncode == 0
        assert first.http.get("/v1/kv/k0").content == data["k0"]

        run(*old_python, "-c", OLD_CLIENT, first.url)
        url = ["--url", first.url]
        for command in (
            ["put", "x", "1"],
            ["wait"],
            ["repair"],
            ["status"],
            ["locate", "x"],
            ["throttle", "8MiB"],
        ):
            run(*old, *command, *url)
        assert (run(*old, "get", "x", *url).strip(), run(*old, "list", "x", *url)) == ("1", "x\n")
        assert json.loads(run(*old, "ring", "plan", "--add", "n4:a", "--json", *url))["bytes_to_move"]
        run(*old, "reweight", "n1", 2, "--yes", *url)
        run(*old, "export", tmp_path / "new.jsonl", *url)
        run(*old, "import", tmp_path / "new.jsonl", *url)
        if commit == release.LAST:
            run(*old_python, "-c", LAST_CLIENT, first.url)
            assert run(*old, "increment", "n", *url).strip() == "1"
            run(*old, "lock", "job", *url, "--", "true")


def test_an_import_through_a_node_of_the_last_release_says_that_fences_stay(tmp_path, python_of):
    with Cluster(tmp_path, 1, command=[*python_of(release.LAST), "-m", "kvstore"]) as (node,):
        node.http.put("/v1/kv/k", content=b"v").raise_for_status()
        run(*KVSTORE, "export", tmp_path / "saved.jsonl", "--url", node.url)
        node.http.delete("/v1/kv/k").raise_for_status()
        done = kvstore("import", tmp_path / "saved.jsonl", "--url", node.url)
        assert (done.returncode, b"cannot raise the fences" in done.stderr) == (0, True)
        assert node.http.get("/v1/kv/k").content == b"v"
