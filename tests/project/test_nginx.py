"""The nginx configuration in deploy/, in front of real nodes."""

import shutil
import socketserver
import threading
from contextlib import closing

import pytest

from kvstore import Client
from tests.support.nginx import nginx
from tests.support.processes import Cluster, free_port, kvstore, repeating

ODD_KEYS = ["a//b", "a/", "a/../b", "../../../../x", "a%2Fb", "a b+c?d#e&f", "é/😀", "k" * 1024]


@pytest.fixture(autouse=True)
def installed(missing):
    shutil.which("nginx") or missing("needs nginx")


@pytest.fixture(scope="module")
def anonymous(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("anonymous"), flags=["--allow-anonymous"]) as nodes:
        yield nodes


@pytest.mark.parametrize("host", ["kvstore.example.com", "localhost"])
def test_nodes_without_tokens_refuse_the_clients_of_a_proxy(cluster, anonymous, tmp_path, host):
    requests = [
        ("GET", "/readyz"),
        ("PUT", "/v1/kv/outside"),
        ("GET", "/v1/keys"),
        ("POST", "/v1/admin/repair"),
    ]
    for nodes, statuses in (cluster, [200, 403, 403, 403]), (anonymous, [200, 204, 200, 403]):
        with nginx(tmp_path, [node.address for node in nodes]) as http:
            assert [http.request(*it, headers={"Host": host}).status_code for it in requests] == statuses


def test_with_every_node_down_the_answer_says_so(tmp_path):
    with nginx(tmp_path, [f"127.0.0.1:{free_port()}" for _ in range(3)]) as http:
        answers = [http.request(method, "/v1/kv/k") for method in ("POST", "PUT", "GET", "DELETE")]
    assert [answer.status_code for answer in answers] == [503, 503, 502, 503]


@pytest.mark.parametrize("mount", ["", "/store"])
def test_all_that_a_node_serves_gets_through(anonymous, tmp_path, mount):
    with (
        nginx(tmp_path, [node.address for node in anonymous], mount) as http,
        Client(str(http.base_url), tls_ca=tmp_path / "ca.pem", route=False) as proxied,
        Client(anonymous[0].url) as direct,
    ):
        for key in ODD_KEYS:
            proxied.put(key, mount + key)
            assert direct.get(key).text == proxied.touch(key, 30).text == mount + key
        proxied.put("proxied/large", bytes(4 << 20), ttl=30)
        assert len(proxied.get("proxied/large").value) == 4 << 20
        with closing(proxied.watch("proxied/new")) as events:
            assert next(events).type == "ready"
            direct.put("proxied/new", "v")
            assert next(events).key == "proxied/new"
        assert http.get("/v1/kv/proxied/absent?wait=0.1").status_code == 404


@pytest.mark.slow
def test_a_rolling_restart_fails_no_request(tmp_path):
    with (
        Cluster(tmp_path, flags=["--allow-anonymous"]) as nodes,
        nginx(tmp_path, [node.address for node in nodes]) as http,
    ):

        def plain(turn):
            http.put(f"/v1/kv/plain/{turn}", content="v").raise_for_status()
            http.get(f"/v1/kv/plain/{turn}").raise_for_status()

        def create(turn):
            http.put(f"/v1/kv/new/{turn}?ttl=99", headers={"If-None-Match": "*"}).raise_for_status()

        def count(turn):
            http.post(f"/v1/increment/count/{turn % 8}").raise_for_status()

        def poll(turn):
            assert http.get("/v1/kv/never?wait=1").status_code == 404

        with repeating(count, count, plain, plain, create, poll) as turns:
            for node in nodes:
                assert node.stop() == 0
                node.start()
                assert kvstore("wait", "--url", node.url).returncode == 0
        print("turns:", turns)
        assert sum(http.get(f"/v1/kv/count/{index}").json() for index in range(8)) == sum(turns[:2])


def test_a_write_is_never_sent_twice(tmp_path):
    """These nodes take a request and hang up."""
    received = []

    class HangingUp(socketserver.BaseRequestHandler):
        def handle(self):
            received.append(self.request.recv(4096))

    requests = [
        ("PUT", "/v1/kv/k", {"If-Match": '"1"'}),
        ("DELETE", "/v1/kv/k", {"If-Match": "*"}),
        ("PUT", "/v1/kv/k", {"If-None-Match": "*"}),
        ("PUT", "/v1/kv/k", {}),
        ("DELETE", "/v1/kv/k", {}),
        ("POST", "/v1/increment/k", {}),
        ("POST", "/v1/batch", {}),
    ]
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), HangingUp) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for method, target, headers in [*requests, ("GET", "/v1/kv/plain", {})]:
            with nginx(tmp_path, [f"127.0.0.1:{server.server_address[1]}"] * 3) as http:
                received.clear()
                assert http.request(method, target, headers=headers).status_code == 502
                assert len(received) == (3 if target.endswith("plain") else 1), target
                assert (b"Connection: close" in received[0]) == (method != "GET")
        server.shutdown()
