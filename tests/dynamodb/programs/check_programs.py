"""Programs that keep their data or their locks in DynamoDB, unchanged. `make test-programs` runs this."""

import os
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from hashlib import md5
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

from tests.support.dynamodb import AWS_ENVIRONMENT, all_pages
from tests.support.processes import free_port, wait_until

BACKEND = """
terraform {{
  backend "s3" {{
    bucket = "state"
    key = "site.tfstate"
    dynamodb_table = "{table}"
    use_path_style = true
    skip_credentials_validation = true
    skip_requesting_account_id = true
    skip_metadata_api_check = true
    skip_s3_checksum = true
  }}
}}
resource "terraform_data" "held" {{
  provisioner "local-exec" {{ command = "touch began; while [ ! -e go-on ]; do sleep 0.1; done" }}
}}
"""
VAULT = """
disable_mlock = true
api_addr = "http://127.0.0.1:{port}"
cluster_addr = "https://127.0.0.1:{cluster_port}"
listener "tcp" {{
  address = "127.0.0.1:{port}"
  tls_disable = true
}}
storage "dynamodb" {{
  endpoint = "{url}"
  table = "vault"
  ha_enabled = "true"
}}
"""


@pytest.fixture
def environment(cluster, tmp_path):
    """Every service of AWS is a node, so that no call can leave the machine."""
    endpoints = dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_DYNAMODB"], cluster[0].url)
    own = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "CHECKPOINT_DISABLE": "1"}
    return AWS_ENVIRONMENT | endpoints | own


@contextmanager
def running(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def s3_stand_in():
    objects = {}

    class Handler(BaseHTTPRequestHandler):
        def do_PUT(self):
            objects[self.path.partition("?")[0]] = self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(200, b"")

        def do_GET(self):
            path, _, query = self.path.partition("?")
            if "list-type" in query:
                self.answer(200, b"<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>")
            elif path in objects:
                self.answer(200, objects[path])
            else:
                self.answer(404, b"<Error><Code>NoSuchKey</Code></Error>")

        do_HEAD = do_GET

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", objects
        finally:
            server.shutdown()


def test_the_go_sdk(environment):
    """Debian keeps Go's libraries in one tree, which only the mode without modules reads."""
    go = {"GO111MODULE": "off", "GOPATH": "/usr/share/gocode", "CGO_ENABLED": "0", "GOTOOLCHAIN": "local"}
    source = Path(__file__).with_name("main.go")
    output = subprocess.check_output(["go", "run", source], env=environment | go, text=True, timeout=600)
    assert output.splitlines() == [
        "ConditionalCheckFailed",
        "[{ada 9 [paid]} {ada 10 [paid]} {ada 11 [paid]}]",
        "[{ada 12 [paid]}]",
    ]


def test_opentofu_holds_its_state_lock_against_a_second_run(environment, wire, new_table, tmp_path):
    table = new_table(("LockID",))
    (tmp_path / "main.tf").write_text(BACKEND.format(table=table))
    with s3_stand_in() as (s3_url, objects):
        options = {"cwd": tmp_path, "env": environment | {"AWS_ENDPOINT_URL_S3": s3_url}}
        subprocess.run(["tofu", "init"], check=True, timeout=60, **options)
        with running("tofu", "apply", "-auto-approve", **options) as first:
            try:
                wait_until((tmp_path / "began").exists)
                second = subprocess.run(["tofu", "plan"], capture_output=True, timeout=60, **options)
            finally:
                (tmp_path / "go-on").touch()
            assert (
                b"Error acquiring the state lock" in second.stderr and b"OperationTypeApply" in second.stderr
            )
            assert first.wait(60) == 0
        subprocess.run(["tofu", "plan", "-detailed-exitcode"], check=True, timeout=60, **options)
    [left] = all_pages(wire.Scan, TableName=table)
    assert left["Digest"]["S"] == md5(objects["/state/site.tfstate"]).hexdigest()


def test_vault_keeps_its_secrets_and_its_standby_takes_over(cluster, environment, tmp_path):
    def start(node):
        port, config = free_port(2), tmp_path / f"{node.name}.hcl"
        config.write_text(VAULT.format(port=port, cluster_port=port + 1, url=node.url))
        process = stack.enter_context(running("vault", "server", "-config", config, env=environment))
        api = stack.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", trust_env=False, timeout=60)
        )
        wait_until(lambda: api.get("sys/seal-status").is_success, 60)
        return process, api

    def unseal(api):
        api.put("sys/unseal", json={"key": keys["keys"][0]}).raise_for_status()
        api.headers["X-Vault-Token"] = keys["root_token"]

    def is_active(api):
        return api.get("sys/health").status_code == 200

    with ExitStack() as stack:
        (process, first), (_, second) = start(cluster[0]), start(cluster[1])
        keys = first.put("sys/init", json={"secret_shares": 1, "secret_threshold": 1}).json()
        unseal(first)
        wait_until(lambda: is_active(first), 60)
        first.post("sys/mounts/secret", json={"type": "kv"}).raise_for_status()
        for name in ("db/main", "db/spare", "mail"):
            first.put(f"secret/{name}", json={"password": name}).raise_for_status()
        first.delete("secret/db/spare").raise_for_status()
        unseal(second)
        wait_until(lambda: second.get("sys/leader").json().get("leader_address"))
        assert not is_active(second)
        process.kill()
        wait_until(lambda: is_active(second), 120)
        assert second.get("secret/db/main").json()["data"] == {"password": "db/main"}
        assert second.get("secret/?list=true").json()["data"]["keys"] == ["db/", "mail"]
        assert second.get("secret/db/spare").status_code == 404
