"""`kvstore node --processes`: one command and one directory for the members of a host."""

import os
import re
import shutil
import signal

import httpx
import pytest

from tests.chaos.audit import audit
from tests.chaos.load import Load
from tests.support.hosts import hosts_of, is_alive, new_host, pids_of, urls_of, wait_for
from tests.support.processes import Cluster, free_port, kvstore, wait_until


def refusal(host, *flags):
    assert host.start(*flags).process.wait(30) == 2
    return host.log().splitlines()[-1]


@pytest.mark.slow
def test_the_loss_of_a_host_fails_no_request_and_one_command_replaces_it(tmp_path):
    with hosts_of(tmp_path, 3, 4, "--expect", 3) as cluster:
        first, second, third = cluster
        assert first.status()["epoch"] == 1
        for arc in first.http.get("/v1/ring").json()["tokens"]:
            assert sorted(name[:2] for name in arc["owners"]) == ["h1", "h2", "h3"]
        table = kvstore("status", "--url", first.url).stdout.decode().splitlines()
        assert [line.split()[:2] for line in table[1:3]] == [["HOST", "NAME"], ["h1", "h1-1"]]

        with Load([url for name, url in urls_of(first).items() if name < "h3"], quorums=[None]) as load:
            load.wait_for_answers(50)
            third.kill()
            wait_until(lambda: not any(map(is_alive, pids_of(third).values())), what="no orphan to be left")
            wait_until(lambda: first.member("h3-4")["health"] == "down")
            load.wait_for_answers(50)
        assert load.failures == []

        refused = kvstore("remove", "h3", "--yes", "--url", first.url)
        assert refused.returncode == 1 and b"only 2 host(s)" in refused.stderr
        new_host(cluster, "h4", 2, "--replace", "h3").start()
        wait_for(first, 10)
        assert audit(load, urls_of(first)) == []

        newcomer = cluster[3]
        newcomer.stop()
        shutil.rmtree(newcomer.directory / "member-2")
        wait_for(newcomer.start(), 10)  # Its --replace is still there.
        second.stop()
        second.empty()
        wait_for(second.start("--processes", 3), 9)
        assert audit(load, urls_of(first)) == []

        second.kill()
        newcomer.kill()
        wait_until(lambda: first.http.get("/readyz").status_code == 503, what="one host not to be ready")


@pytest.mark.slow
def test_a_host_is_drained_or_removed_by_its_name(tmp_path):
    with hosts_of(tmp_path, 5, 2) as cluster:
        first, *_, leaving, dying = cluster
        first.http.put("/v1/kv/k", content=b"v").raise_for_status()
        assert kvstore("leave", "h4", "--yes", "--url", leaving.url).returncode == 0
        dying.kill()
        wait_until(lambda: not any(map(is_alive, pids_of(dying).values())))
        assert kvstore("remove", "h5", "--yes", "--url", first.url).returncode == 0
        assert {it["host"] for it in first.status()["members"]} == {"h1", "h2", "h3"}
        assert first.http.get("/v1/kv/k?r=all").content == b"v"


@pytest.mark.slow
def test_an_emptied_host_that_founds_again_is_stopped_by_its_old_cluster(tmp_path):
    with hosts_of(tmp_path, 1, 2) as cluster:
        first, other = cluster[0], new_host(cluster, "h2", 1).start()
        wait_for(other, 3)
        first.stop()
        first.empty()
        first.start()
        wait_until(lambda: "another cluster knows" in first.http.get("/readyz").text)


def test_a_member_is_restarted_and_signals_reach_all(tmp_path):
    with hosts_of(tmp_path, 1, 3, "--drain", "4s") as (host,):
        urls, pids = urls_of(host), pids_of(host)
        assert list(urls) == ["h1-1", "h1-2", "h1-3"]
        wait_until(lambda: host.warnings() == {("host_layout", "h1-1")})
        host.http.put("/v1/kv/k?w=all", content=b"v").raise_for_status()
        os.kill(pids["h1-2"], signal.SIGKILL)
        wait_until(lambda: pids_of(host)["h1-2"] != pids["h1-2"])
        wait_until(lambda: httpx.get(f"{urls['h1-2']}/v1/local/k", trust_env=False).content == b"v")

        host.process.send_signal(signal.SIGHUP)
        wait_until(lambda: len(set(re.findall(r"(h1-\d) \| reloaded", host.log()))) == 3)
        host.process.terminate()
        wait_until(lambda: host.http.get("/readyz").status_code == 503)
        assert host.process.wait(30) == 0
        assert len(re.findall(r"\| stopping", host.log())) == 3
        assert not any(map(is_alive, pids_of(host).values()))


@pytest.mark.slow
def test_the_number_of_members_rises_at_once_and_falls_only_after_they_have_left(tmp_path):
    with hosts_of(tmp_path, 1, 3) as (host,):
        host.http.put("/v1/kv/k", content=b"v").raise_for_status()
        host.stop()
        wait_for(host.start("--processes", 4, bare=True), 4)
        host.stop()
        assert re.search("would stop h1-4.*kvstore leave", refusal(host, "--processes", 3))
        assert "contradicts" in refusal(host, "--processes", 5, "--weight", 2)
        wait_for(host.start(bare=True), 4)
        assert kvstore("leave", "h1-4", "--yes", "--url", host.url).returncode == 0
        for count in (3, 4):
            host.stop()
            wait_for(host.start("--processes", count), count)
        assert host.http.get("/v1/kv/k").content == b"v"


@pytest.mark.slow
def test_a_host_that_cannot_start_says_why_and_leaves_nothing_running(tmp_path):
    with Cluster(tmp_path, 1) as cluster:
        (node,), port = cluster, int(cluster[0].address.rpartition(":")[2])
        flags = ["node", "--name", "h", "--data-dir", tmp_path / "h", "--processes", 2]
        taken = kvstore(*flags, "--listen", f"127.0.0.1:{port}")
        assert taken.returncode == 1 and f"cannot listen on 127.0.0.1:{port}".encode() in taken.stderr
        assert b"would pass 65535" in kvstore(*flags, "--listen", "127.0.0.1:65535").stderr
        assert (
            b"needs --join" in kvstore(*flags, "--listen", f"127.0.0.1:{free_port(2)}", "--expect", 3).stderr
        )
        node.stop()
        assert "directory of a single node" in refusal(node, "--processes", 2)
