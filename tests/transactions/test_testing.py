"""`kvstore.testing`, its fixtures, and `kvstore dev` on free ports."""

import json
import subprocess
import sys

import httpx
import pytest

import kvstore
from tests.support.processes import ENVIRONMENT, KVSTORE, wait_until

pytestmark = pytest.mark.slow

APPLICATION_TESTS = """
import pytest

@pytest.mark.parametrize("turn", range(3))
def test_it(kvstore_client, kvstore_url, turn):
    assert list(kvstore_client.keys()) == [] and kvstore_url.startswith("http://127.0.0.1:")
    kvstore_client.transact(lambda tx: tx.put("order", json=turn, ttl=60), request_id="order-1")
"""


def is_gone(url):
    try:
        httpx.get(f"{url}/healthz", trust_env=False)
    except httpx.ConnectError:
        return True
    return False


def test_each_test_of_an_application_gets_an_empty_store(tmp_path):
    (tmp_path / "test_application.py").write_text(APPLICATION_TESTS)
    (tmp_path / "cluster.py").write_text("raise SystemExit('the application has a module of this name')")
    environment = ENVIRONMENT | {"KVSTORE_SECRET": "for another cluster", "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", "-W", "error", "-p", "no:asyncio"]
    ran = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "3 passed" in ran.stdout, ran.stdout
    assert not list(tmp_path.glob("kvstore-*"))


def test_nodes_can_be_killed_and_started():
    with (
        kvstore.testing.cluster(nodes=3, allow_anonymous=True, hold_level=False) as cluster,
        kvstore.Client(cluster.urls) as client,
    ):
        client.put("kept", "1")
        cluster.kill(0)
        assert is_gone(cluster.url) and client.increment("kept", request_id="once") == 2
        cluster.kill(1)
        cluster.kill(2)
        for node in range(3):
            cluster.start(node)
        assert client.get("kept").text == "2"
    assert all(map(is_gone, cluster.urls))


def test_a_node_that_cannot_start_says_why():
    with pytest.raises(RuntimeError, match="max-value"), kvstore.testing.cluster(max_value="1TiB"):
        pass


def test_a_killed_test_run_leaves_no_node(tmp_path):
    script = (
        "import kvstore, os\nwith kvstore.testing.cluster() as it: print(it.url, flush=True); os._exit(0)"
    )
    environment = ENVIRONMENT | {"TMPDIR": str(tmp_path)}
    url = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    ).stdout
    assert url.startswith("http://") and wait_until(lambda: is_gone(url.strip()))


def test_dev_picks_free_ports_and_keeps_its_data_on_others(tmp_path):
    command = [*KVSTORE, "dev", "--port", "0", "--json", "--data-dir", tmp_path]
    for count in (1, 2):
        with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE) as dev:
            try:
                urls = json.loads(dev.stdout.readline())["urls"]
                with kvstore.Client(urls) as client:
                    assert len(set(urls)) == 3 and client.increment("starts", request_id=str(count)) == count
            finally:
                dev.terminate()
            assert not dev.stdout.read()
