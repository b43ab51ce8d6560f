"""Tokens, secrets and certificates: what they allow, how they change, and what is said of mistakes."""

import json
import ssl
from datetime import UTC, datetime, timedelta

import pytest
import trustme
import typer

from kvstore.cli.parsing import size
from tests.support.api import batch, problem, put_op, until, watching
from tests.support.processes import Cluster, kvstore, repeating, wait_until

OLD, NEW = "an old and long secret", "a new and long secret"
TOKENS = """
[[token]]
name = "shop"
value = "shop-token"
grants = [{role = "write", prefix = "carts/"}, {role = "read", prefix = "prices/"}]

[[token]]
value = "scraper"
role = "metrics"

[[token]]
name = "ops"
value = "ops-token"
role = "admin"
"""


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    root = tmp_path_factory.mktemp("grants")
    (root / "tokens").write_text(TOKENS)
    (root / "secret").write_text(f"# rotated in May\n{OLD}\n")
    flags = [
        "--tokens-file",
        root / "tokens",
        "--secret-file",
        root / "secret",
        "--allow-host",
        "kv.example.com",
    ]
    with Cluster(root, 1, flags, headers=bearer(OLD)) as (lone,):
        batch(lone.http, *map(put_op, ["a", "carts/1", "other/1", "prices/1", "z"]))
        yield lone


def test_grants_add_up_and_refusals_name_the_token(node):
    http, shop = node.http, bearer("shop-token")
    asked = [("PUT", "carts/1"), ("GET", "prices/1"), ("PUT", "prices/1"), ("GET", "other/1")]
    assert [http.request(method, f"/v1/kv/{key}", headers=shop).status_code for method, key in asked] == [
        204,
        200,
        403,
        403,
    ]
    assert http.get("/v1/keys?order=desc", headers=shop).json()["keys"] == ["prices/1", "carts/1"]
    assert problem(http.delete("/v1/keys?prefix=prices/", headers=shop)) == (403, "forbidden")
    with watching(node, shop, initial="true") as blocks:
        assert [event["data"].get("key") for event in until(blocks, "ready")] == ["carts/1", "prices/1", None]
    http.post("/v1/admin/repair", headers=bearer("ops-token")).raise_for_status()
    assert "refused PUT /v1/kv/ to the token 'shop'" in node.log()
    assert "the token 'ops' at 127.0.0.1 asks for repair {" in node.log()


def test_the_metrics_role_sees_no_key(node):
    while not node.status()["hot_keys"]:
        batch(node.http, *[{"op": "get", "key": "carts/1"}] * 100)
    paths = ["/metrics", "/v1/status", "/v1/keys", "/v1/kv/a", "/v1/watch", "/v1/locate/a"]
    answers = [node.http.get(path, headers=bearer("scraper")) for path in paths]
    assert [answer.status_code for answer in answers] == [200, 200, 403, 403, 403, 403]
    assert "carts/1" not in answers[0].text + answers[1].text


def test_a_comment_is_no_password_and_a_foreign_host_is_refused(node, tmp_path):
    assert node.http.get("/v1/status", headers=bearer("# rotated in May")).status_code == 401
    hosts = ["kv.example.com:80", "LOCALHOST", "rebound.example"]
    assert [node.http.get("/v1/kv/a", headers={"Host": host}).status_code for host in hosts] == [
        200,
        200,
        403,
    ]
    (tmp_path / "secret").write_text("# only a comment\n")
    done = kvstore("node", "--name", "n", "--data-dir", tmp_path / "n", "--secret-file", tmp_path / "secret")
    assert done.returncode == 2 and b"is a comment" in done.stderr


def test_a_flag_beats_the_environment_and_a_partial_export_says_so(node):
    command, env = ("export", "-", "--url", node.url), {"KVSTORE_TOKEN": "shop-token"}
    assert kvstore(*command, "--secret", OLD, env=env).stderr == b"exported 5 key(s)\n"
    done = kvstore(*command, env=env)
    assert b"2 key(s) that start with 'carts/' or 'prices/'; the token may read no others" in done.stderr
    assert b"has only keys that start" in kvstore("import", "-", "--dry-run", stdin=done.stdout).stderr
    assert kvstore(*command, "--secret", "", env=env).returncode == 2
    assert json.loads(done.stdout.splitlines()[0])["prefixes"] == ["carts/", "prices/"]


def test_a_ttl_may_be_a_whole_float(node):
    assert [node.http.put(f"/v1/kv/a?ttl={ttl}").status_code for ttl in ("300.0", "30.5", "30.")] == [
        204,
        400,
        400,
    ]
    assert batch(node.http, put_op("a", ttl=300.0))[0]["status"] == 204


@pytest.mark.parametrize(
    "text", ["100Mbit/s", "100 megabits", "100Mbps", "100Mb/s", "4 monkeys", "1,5MB", "4 kittens"]
)
def test_a_size_that_would_be_misread_is_refused(text):
    with pytest.raises(typer.BadParameter):
        size(text)
    assert [size(it) for it in ("64KiB", "8 mb", "2M", "1.5 kilobytes", "8MiB/s", "7")] == [
        65536,
        8e6,
        2e6,
        1500,
        8 << 20,
        7,
    ]


@pytest.mark.slow
def test_a_token_the_secret_and_the_certificates_rotate_under_load(tmp_path):
    old_ca, new_ca, trust = trustme.CA(), trustme.CA(), ssl.create_default_context()
    old_ca.configure_trust(trust)
    new_ca.configure_trust(trust)
    files = {name: tmp_path / name for name in ("secret-file", "tokens-file", "tls-cert", "tls-ca")}

    def lay(secrets, tokens, issuer, trusted, days=400):
        files["secret-file"].write_text("\n".join(secrets))
        files["tokens-file"].write_text(
            "".join(f'[[token]]\nvalue = "{it}"\nrole = "write"\n' for it in tokens)
        )
        certificate = issuer.issue_cert("127.0.0.1", not_after=datetime.now(UTC) + timedelta(days))
        certificate.private_key_and_cert_chain_pem.write_to_path(files["tls-cert"])
        files["tls-ca"].write_bytes(b"".join(ca.cert_pem.bytes() for ca in trusted))

    def reload_all():
        for node in nodes:
            node.reload()

    def count(turn):
        nodes[turn % 3].http.post(
            f"/v1/increment/{turn % 8}", headers={"Connection": "close"}
        ).raise_for_status()

    lay(["short"], ["t1"], old_ca, [old_ca], days=5)
    flags = [part for name, path in files.items() for part in (f"--{name}", path)]
    with Cluster(tmp_path, 3, flags, scheme="https", verify=trust, headers=bearer("t1")) as nodes:
        assert {("certificate_expiring", "n2"), ("secret_short", "n2")} <= nodes[0].warnings()
        with repeating(count, count):
            files["tokens-file"].write_text('[[token]]\nvalue = "write"\nrole = "misplaced"\n')
            nodes[1].reload()
            wait_until(lambda: ("reload_failed", "n2") in nodes[0].warnings())
            assert "misplaced" not in nodes[1].log()
            lay(["short", NEW], ["t1", "t2"], old_ca, [old_ca, new_ca])
            reload_all()
            for node in nodes:
                node.http.headers.update(bearer("t2"))
            lay([NEW, "short"], ["t1", "t2"], new_ca, [old_ca, new_ca])
            reload_all()
            with watching(nodes[0], bearer("t1"), prefix="quiet/") as blocks:
                until(blocks, "ready")
                lay([NEW], ["t2"], new_ca, [new_ca])
                reload_all()
                assert "retry" in list(blocks)[-1]
        assert [
            nodes[0].http.get("/v1/status", headers=bearer(it)).status_code for it in ("t1", "short")
        ] == [401, 401]
        nodes[2].stop()
        nodes[2].start().wait_ready()  # Its new links need the new secret and certificates on both ends.
        wait_until(lambda: not nodes[0].warnings())


@pytest.mark.slow
def test_an_open_cluster_gets_its_first_secret_and_tokens_node_by_node(tmp_path):
    (tmp_path / "tokens").write_text(TOKENS)
    guarded = ["--secret", NEW, "--tokens-file", tmp_path / "tokens"]

    def restart(node, *flags):
        node.stop()
        return node.start(*flags)

    with Cluster(tmp_path, 2, ["--drain", "0"], headers=bearer("ops-token")) as (first, second):
        restart(first, *guarded, "--allow-open-peers").wait_ready()
        wait_until(lambda: first.http.put("/v1/kv/k?w=all").is_success)
        for node in (first, second):
            wait_until(lambda node=node: {("open_peers", "n1"), ("tokens_missing", "n2")} <= node.warnings())
        restart(second, *guarded, "--allow-open-peers").wait_ready()

        restart(first, "--secret", OLD)
        wait_until(lambda: first.http.get("/healthz").is_success)
        assert first.http.get("/readyz").status_code == 503
        wait_until(lambda: ("link_refused", "n1") in second.warnings())

        for node in (first, second):
            restart(node, *guarded).wait_ready()
        wait_until(lambda: not first.warnings() - {("zone_layout", "n1")})
