"""A node's life as a process: founding, restarting, stopping, and refusing to start."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from kvstore import Client
from tests.support.memcached import Wire
from tests.support.processes import (
    KVSTORE,
    Cluster,
    connect,
    dev_cluster,
    free_port,
    kvstore,
    request_head,
    wait_until,
)

HELD_NODE = """
import os, time
from kvstore.cli import main
from kvstore.storage import engine

class HeldRdict:
    def __init__(self, *args, real=engine.Rdict, **options):
        self.real = real(*args, **options)

    def __getattr__(self, name):
        return getattr(self.real, name)

    def flush_wal(self, sync):
        while sync and os.path.exists({hold!r}):
            time.sleep(0.01)
        self.real.flush_wal(sync)

engine.Rdict = HeldRdict
main()
"""


@pytest.fixture
def unstarted(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()


@pytest.fixture(scope="module")
def used_directory(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("used"), 1) as cluster:
        assert cluster[0].stop() == 0
    return cluster[0].directory


def refusal(directory, *flags, status=2):
    result = kvstore(
        "node", "--data-dir", directory, "--listen", f"127.0.0.1:{free_port()}", *flags, timeout_s=30
    )
    assert result.returncode == status  # systemd starts it again after 1, but not after 2.
    (line,) = result.stderr.decode().splitlines()
    return line


def wait_not_ready(node, reason):
    wait_until(lambda: reason in node.http.get("/readyz").json().get("detail", ""), what=reason)
    assert node.http.get("/healthz").status_code == 200
    assert node.http.put("/v1/kv/k").json()["code"] == "not_ready"


@pytest.mark.slow
def test_founders_wait_for_each_other_even_across_a_restart(unstarted):
    first, second, third = unstarted.nodes
    first.start()
    second.start()
    wait_not_ready(first, third.address)
    first.kill()
    first.start(bare=True)
    wait_not_ready(first, third.address)
    third.start()
    unstarted.wait_settled()
    assert len({node.status()["cluster_id"] for node in unstarted.nodes}) == 1


@pytest.mark.slow
def test_an_emptied_member_that_founds_alone_turns_not_ready(tmp_path):
    with Cluster(tmp_path) as cluster:
        impostor = cluster[0]
        impostor.kill()
        impostor.empty()
        impostor.join = []
        impostor.start()
        wait_not_ready(impostor, "another cluster knows this node")


@pytest.mark.slow
def test_a_restart_needs_only_the_directory_at_any_address(tmp_path):
    with Cluster(tmp_path) as cluster:
        moved, stayed = cluster[0], cluster[1]
        moved.http.put("/v1/kv/k?w=all", content=b"v").raise_for_status()
        moved.kill()
        assert stayed.stop() == 0
        assert len(cluster[2].status()["members"]) == 3
        moved.address = f"localhost:{free_port()}"
        moved.start("--listen", moved.address, bare=True)
        stayed.start(bare=True)
        cluster.wait_settled()
        assert stayed.member("n1")["address"] == moved.address
        assert moved.http.get("/v1/local/k").content == stayed.http.get("/v1/kv/k?r=all").content == b"v"


@pytest.mark.slow
def test_wait_passes_only_once_a_restarted_node_has_the_writes_that_no_hint_kept(tmp_path):
    with Cluster(tmp_path, flags=["--max-hints", "1KiB"]) as cluster, Client(cluster[0].url) as client:
        away, count = cluster[2], 20_000
        away.kill()
        client.put_many({f"k{index}": b"v" for index in range(count)})
        away.start()
        waited = kvstore("wait", "--json", "--url", cluster[0].url)
        assert [member["keys"] for member in json.loads(waited.stdout)["members"]] == [count] * 3


@pytest.mark.parametrize("flag", ["--name", "--zone", "--weight", "--vnodes", "--replicas"])
def test_a_flag_that_contradicts_the_directory_is_an_error(used_directory, flag):
    line = refusal(used_directory, flag, "2")
    assert flag in line and "contradicts the data directory" in line


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--listen 0.0.0.0:1", "--advertise"),
        ("--listen 0.0.0.0:1 --advertise localhost:1", "--secret"),
        ("--listen 0.0.0.0:1 --advertise localhost:1 --secret s", "--allow-anonymous"),
        ("--listen 0.0.0.0:1 --advertise localhost:1 --secret s --allow-anonymous", "--join"),
        ("--weight nan", "--weight"),
        ("--secret-file absent", "absent"),
    ],
)
def test_an_unsafe_or_broken_start_is_refused(tmp_path, flags, remedy):
    assert remedy in refusal(tmp_path, "--name", "n", *flags.replace(":1", f":{free_port()}").split())


def test_a_new_node_needs_a_name(tmp_path):
    assert "needs --name" in refusal(tmp_path)


def test_an_unknown_format_is_left_untouched(tmp_path):
    (tmp_path / "FORMAT").write_text("99\n")
    assert "format '99'" in refusal(tmp_path, "--name", "n", status=1)
    assert [file.name for file in tmp_path.iterdir()] == ["FORMAT"]


def test_a_directory_or_port_in_use_is_refused(cluster, tmp_path):
    node = cluster[0]
    assert "in use by another kvstore process" in refusal(node.directory, status=1)
    assert "cannot listen" in refusal(tmp_path, "--name", "n", "--listen", node.address, status=1)
    dev = kvstore("dev", "--nodes", 1, "--port", node.address.split(":")[1], "--data-dir", tmp_path)
    assert (dev.returncode, dev.stdout) == (1, b"")
    assert b"--port" in dev.stderr
    assert node.http.put("/v1/kv/lifecycle/still-works?w=all").status_code == 204


def test_the_command_that_dev_prints_restarts_a_node_as_it_was(tmp_path):
    memcached_port, log = free_port(2), tmp_path / "dev.log"
    flags = ["--nodes", 2, "--memcached-port", memcached_port, "--data-dir", "my data"]

    def stores():
        with suppress(ConnectionError), Wire(memcached_port) as wire:
            return wire.text(b"set k 0 0 1\r\nv\r\n") == b"STORED\r\n"

    with dev_cluster(KVSTORE, tmp_path, free_port(2), *flags) as (_, pids):
        os.kill(pids[0], signal.SIGKILL)
        command = wait_until(lambda: re.search("restart it with: (.*)\n", log.read_text()))[1]
        with subprocess.Popen(shlex.split(command), cwd=tmp_path) as restarted:
            try:
                wait_until(stores)
            finally:
                restarted.kill()


def test_a_node_alone_is_a_cluster_of_one_and_can_log_json(unstarted):
    node = unstarted[0]
    node.join = []
    node.start("--log-format", "json").wait_ready()
    assert node.http.put("/v1/kv/k?w=all").headers["KV-Quorum"] == "strict"
    assert node.stop() == 0
    entries = [json.loads(line) for line in node.log().splitlines()]
    assert all(entry.keys() >= {"timestamp", "level", "logger", "message"} for entry in entries)
    assert [entry["message"] for entry in entries if "code" not in entry][-1] == "stopping"


@pytest.mark.slow
def test_sigterm_finishes_requests_and_waits_for_no_frozen_peer_or_stalled_client(tmp_path):
    with Cluster(tmp_path) as cluster, connect(cluster[0]) as busy, connect(cluster[0]) as stalled:
        node = cluster[0]
        cluster[2].freeze()
        for _ in range(3):
            node.http.put("/v1/kv/large", content=bytes(4 << 20)).raise_for_status()
        for connection in (busy, stalled):
            connection.sendall(request_head("PUT", "/v1/kv/k", "Content-Length: 4") + b"la")
        wait_until(lambda: node.metric("kvstore_requests_running") == 3)
        node.process.terminate()
        deadline = time.monotonic() + 8
        wait_until(lambda: node.http.get("/readyz").status_code == 503, 5)
        busy.sendall(b"te")
        assert busy.recv(100).split()[1] == b"204"
        assert node.process.wait(deadline - time.monotonic()) == 0
        assert cluster[1].http.get("/v1/local/k").content == b"late"
        assert cluster[1].member("n1")["state"] == "normal"


@pytest.mark.slow
def test_a_put_waits_for_its_sync_and_healthz_does_not(tmp_path):
    hold = tmp_path / "hold"
    command = [sys.executable, "-c", HELD_NODE.format(hold=str(hold))]
    with (
        Cluster(tmp_path, flags=["--request-timeout", "30s"], command=command) as cluster,
        ThreadPoolExecutor() as pool,
    ):
        http = cluster[0].http
        for key, headers in {"plain": {}, "with-context": {"KV-Context": "none"}}.items():
            hold.touch()
            put = pool.submit(http.put, f"/v1/kv/{key}", content=b"v", headers=headers)
            wait_until(lambda key=key: all(n.http.get(f"/v1/local/{key}").is_success for n in cluster))
            assert all(http.get("/healthz").is_success for _ in range(20)) and not put.done()
            hold.unlink()
            put.result().raise_for_status()


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.slow
def test_requests_go_on_beside_a_silent_node_which_then_shows_as_down(tmp_path, fault):
    with Cluster(tmp_path) as cluster:
        *others, victim = cluster.nodes
        getattr(victim, fault)()
        for node in others:
            node.http.put("/v1/kv/k", content=node.name).raise_for_status()
            assert node.http.get("/v1/kv/k").text == node.name
        wait_until(lambda: all(node.metric('kvstore_members{health="down"}') == 1 for node in others))
        assert [node.member(victim.name)["health"] for node in others] == ["down", "down"]
