"""Secrets, tokens, TLS and other sites: what is refused changes nothing, and shows nothing."""

import ssl
from base64 import b64encode, urlsafe_b64decode

import httpx
import pytest
import trustme

from tests.support.api import batch, pages, problem, put_op
from tests.support.processes import Cluster, connect, kvstore, request_head, tls_flags, wait_until

SECRET = "secret-7f3a91"
TOKENS = """
[[token]]
value = "reader-51c2"
role = "read"

[[token]]
value = "writer-08de"
role = "write"

[[token]]
value = "tenant-6b47"
role = "write"
prefix = "mine/"

[[token]]
value = "admin-e9a0"
role = "admin"
"""
READER, WRITER, TENANT, ADMIN = "reader-51c2", "writer-08de", "tenant-6b47", "admin-e9a0"

IMPORT = {
    "records": [{"key": "guarded", "siblings": [{"value": b64encode(b"x").decode()}]}],
    "overwrite": True,
}
READS = ["/v1/kv/guarded", "/v1/local/guarded", "/v1/locate/guarded"]
READS += ["/v1/keys?prefix=guarded", "/v1/export?prefix=guarded"]
VIEWS = ["/v1/status", "/v1/ring", "/metrics", "/openapi.json"]
WRITES = [("PUT", "/v1/kv/guarded", "x"), ("DELETE", "/v1/kv/guarded", None), ("POST", "/v1/import", IMPORT)]
BATCH = ("POST", "/v1/batch", {"ops": [put_op("guarded")]})
THROTTLE = ("POST", "/v1/admin/throttle", {"rate": 1000})


def bearer(credential):
    return {"Authorization": f"Bearer {credential}"}


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(scope="module")
def trust(authority):
    return ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, authority, trust):
    """Three nodes with a secret, tokens and TLS. Their own clients send the secret."""
    root = tmp_path_factory.mktemp("guarded")
    (root / "tokens").write_text(TOKENS)
    flags = ["--secret", SECRET, "--tokens-file", root / "tokens", "--log-level", "debug"]
    flags += tls_flags(root / "tls", authority, authority)
    with Cluster(root, 3, flags, scheme="https", verify=trust, headers=bearer(SECRET)) as cluster:
        cluster[0].http.put("/v1/kv/guarded?w=all", content=b"intact").raise_for_status()
        yield cluster


@pytest.fixture
def client(guarded, trust):
    """One with no credential. Whatever a test does with it, the guarded key and the ring must not change."""
    epoch = guarded[0].status()["epoch"]
    with httpx.Client(base_url=guarded[0].url, verify=trust, trust_env=False, timeout=15) as http:
        yield http
    assert guarded[1].http.get("/v1/kv/guarded?r=all").content == b"intact"
    assert guarded[0].status()["epoch"] == epoch


def outcomes(client, requests):
    return {problem(client.request(method, path, json=body)) for method, path, body in requests}


def gets(paths):
    return [("GET", path, None) for path in paths]


@pytest.mark.parametrize(
    "headers", [{}, bearer("wrong"), bearer(ADMIN[:-1]), {"Authorization": f"Basic {ADMIN}"}]
)
def test_without_a_valid_token_only_the_probes_and_the_dashboard_answer(client, headers):
    client.headers = headers
    assert outcomes(client, [*gets(READS + VIEWS), *WRITES, BATCH, THROTTLE]) == {(401, "unauthorized")}
    assert client.get("/v1/status").headers["WWW-Authenticate"] == "Bearer"
    assert {client.get(path).status_code for path in ["/healthz", "/readyz", "/ui", "/ui/main.js"]} == {200}


def test_each_role_reaches_only_so_far(client):
    client.headers = bearer(READER)
    assert {client.get(path).status_code for path in READS + VIEWS} == {200}
    assert outcomes(client, [*WRITES, THROTTLE]) == {(403, "forbidden")}
    ops = [{"op": "get", "key": "guarded"}, put_op("guarded"), {"op": "delete", "key": "guarded"}]
    assert [result["status"] for result in batch(client, *ops)] == [200, 403, 403]
    client.headers = bearer(WRITER)
    assert client.put("/v1/kv/free").status_code == 204
    assert outcomes(client, [THROTTLE]) == {(403, "forbidden")}
    client.headers = bearer(ADMIN)
    assert client.post("/v1/admin/plan").status_code == 200


def test_a_key_outside_the_prefix_is_refused_on_every_route(client):
    client.headers = bearer(TENANT)
    assert outcomes(client, gets(READS) + WRITES) == {(403, "forbidden")}
    ops = [{"op": "get", "key": "guarded"}, put_op("guarded"), put_op("mine"), put_op("mine/a")]
    assert [result["status"] for result in batch(client, *ops)] == [403, 403, 403, 204]
    assert client.get("/v1/kv/mine%2F..%2Fguarded").status_code == 404
    assert client.get("/v1/kv/mine%2Fa").content == b"v"


def test_a_listing_shows_no_other_key_even_in_its_cursors(guarded, client):
    mine = [f"mine/listed{index}" for index in range(20)]
    others = [f"{name}-hidden{index}" for name in "az" for index in range(100)]
    batch(guarded[0].http, *map(put_op, mine + others))
    client.headers = bearer(TENANT)
    listed = [key for page in pages(client, limit=1) for key in page]
    assert sorted(key for key in listed if key != "mine/a") == sorted(mine)
    for route in ["keys", "export"]:
        cursor = ""
        while cursor is not None:
            page = client.get(f"/v1/{route}", params={"limit": 1, "cursor": cursor}).raise_for_status()
            cursor = page.json()["cursor"]
            assert b"hidden" not in page.content + urlsafe_b64decode(f"{cursor or ''}==")


def test_hot_keys_outside_the_prefix_stay_hidden(guarded, client):
    client.headers = bearer(TENANT)

    def hot(http):
        return {hot["key"] for hot in http.get("/v1/status").json()["hot_keys"]}

    def shown_while_both_are_hot():
        batch(guarded[1].http, *[{"op": "get", "key": key} for key in ["guarded", "mine/hot"] * 100])
        before, shown, after = hot(guarded[0].http), hot(client), hot(guarded[0].http)
        return {"guarded", "mine/hot"} <= before & after and shown

    shown = wait_until(shown_while_both_are_hot)
    assert "mine/hot" in shown and "guarded" not in shown


@pytest.mark.parametrize("origin", ["https://other.example", "null", "https://127.0.0.1:1"])
def test_another_site_is_refused_even_with_a_token(guarded, client, origin):
    client.headers = bearer(ADMIN) | {"Origin": origin}
    requests = [*gets([*READS, "/internal/peer"]), *WRITES, BATCH, THROTTLE, ("OPTIONS", "/v1/kv/k", None)]
    assert outcomes(client, requests) == {(403, "forbidden")}
    assert client.get("/v1/status", headers={"Origin": guarded[0].url}).status_code == 200


def test_a_site_that_points_its_name_at_an_open_node_is_refused(cluster):
    rebound = {"Host": "other.example", "Origin": "http://other.example"}
    assert problem(cluster[0].http.put("/v1/kv/access/rebound", headers=rebound)) == (403, "forbidden")
    assert cluster[0].http.get("/v1/kv/access/rebound").status_code == 404
    # A browser sends no Origin with a GET to the same site.
    hosts = ["other.example", "other.example.:7001", "localhost:7001", "kv.localhost", "10.0.0.1:7001"]
    answers = [cluster[0].http.get("/v1/kv/access/rebound", headers={"Host": host}) for host in hosts]
    assert [answer.status_code for answer in answers] == [403, 403, 404, 404, 404]


def test_a_client_without_trust_or_tls_gets_nothing_through(guarded, client):
    put = ["put", "guarded", "x", "--secret", SECRET, "--url"]
    untrusting = kvstore(*put, guarded[0].url)
    assert untrusting.returncode and b"certificate" in untrusting.stderr
    with pytest.raises(httpx.TransportError):
        client.put(f"http://{guarded[0].address}/v1/kv/guarded", headers=bearer(SECRET))
    trusting = kvstore("get", "guarded", *put[3:], guarded[0].url, "--tls-ca", guarded.root / "tls/ca")
    assert trusting.stdout == b"intact"


@pytest.mark.parametrize("fault", ["secret", "no secret", "authority", "host"])
def test_a_node_with_the_wrong_credentials_cannot_join(guarded, client, authority, tmp_path, fault):
    issuer = trustme.CA() if fault == "authority" else authority
    flags = tls_flags(
        tmp_path / "tls", issuer, authority, "other.example" if fault == "host" else "127.0.0.1"
    )
    flags += {"secret": ["--secret", "wrong"], "no secret": []}.get(fault, ["--secret", SECRET])
    outside = Cluster(tmp_path, 1, flags, scheme="https")
    stranger = outside[0]
    stranger.join = [guarded[0].address]
    try:
        stranger.start()
        if "secret" in fault:
            wait_until(lambda: "another cluster secret" in stranger.log())
        else:  # Its calls arrive, but no answer is sent to a certificate that is not trusted.
            wait_until(lambda: f"cannot link to {stranger.address}" in guarded[0].log())
        assert stranger.http.get("/readyz").status_code == 503
        assert len(guarded[0].status()["members"]) == 3
    finally:
        outside.close()


def test_credentials_reach_no_log_answer_or_file(guarded, client, trust):
    credentials = [SECRET, READER, WRITER, TENANT, ADMIN]
    shown = [guarded[0].http.get(path).content for path in VIEWS]
    for credential in credentials:
        shown.append(client.post("/v1/admin/plan", headers=bearer(f"{credential}x")).content)
        with trust.wrap_socket(connect(guarded[0]), server_hostname="127.0.0.1") as connection:
            connection.sendall(request_head("GET", "/v1/status", f"Authorization: Bearer {credential}\x00"))
            shown.append(connection.recv(10_000))
        assert b"bad_request" in shown[-1]
    for node in guarded.nodes:
        shown += [
            node.log_path.read_bytes(),
            *(file.read_bytes() for file in node.directory.glob("db/*")),
        ]
    assert not [each for each in credentials if each.encode() in b"".join(shown)]


@pytest.mark.slow
def test_the_secret_guards_admin_routes_and_rotates_without_an_outage(tmp_path):
    secrets = tmp_path / "secrets"
    secrets.write_text("old\n")
    with Cluster(tmp_path, 2, ["--secret-file", secrets]) as cluster:

        def status_with(headers):
            return cluster[0].http.post("/v1/admin/plan", headers=headers).status_code

        assert [status_with(headers) for headers in ({}, bearer("new"), bearer("old"))] == [401, 401, 200]
        for lines in ["old\nnew\n", "new\nold\n", "new\n"]:
            secrets.write_text(lines)
            for node in cluster.nodes:
                node.kill()
                node.start().wait_ready()
                wait_until(lambda node=node: node.http.put("/v1/kv/k?w=all&quorum=strict").is_success)
        assert [status_with(headers) for headers in ({}, bearer("new"), bearer("old"))] == [401, 200, 401]
        assert not [node.name for node in cluster.nodes if "cannot link" in node.log()]
