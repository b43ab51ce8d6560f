"""`/openapi.json` against a running cluster, with requests that schemathesis draws from it."""

import subprocess
import sys

from kvstore.fronts.http.admin import COMMANDS
from tests.support.processes import Cluster

CONFIG = """
seed = 1
generation = { max-examples = 25, database = "none" }

# The other checks want all that fits the schema accepted, but it cannot say which contexts are valid.
[checks]
enabled = false
status_code_conformance.enabled = true  # No operation lists 500.
content_type_conformance.enabled = true
response_headers_conformance.enabled = true
response_schema_conformance.enabled = true

# A value has whatever type it was stored with, even a malformed one.
[[operations]]
include-operation-id = ["get", "getLocal", "increment", "touch"]
checks.content_type_conformance.enabled = false
parameters = { wait = "0" }

# A watch never ends.
[[operations]]
include-operation-id = "watch"
enabled = false

[[operations]]
include-operation-id = "deletePrefix"
parameters = { prefix = "fuzzed/" }

# Schemathesis learns the members' names, and would drain them.
[[operations]]
include-operation-id = "leave"
enabled = false
"""


def test_every_answer_fits_the_description(tmp_path):
    # Few tokens, or planning for the heaviest weights would take most of the time.
    with Cluster(tmp_path, flags=["--vnodes", "2"]) as cluster:
        for value in "ab":  # The description's example key, so that siblings are among the answers.
            cluster[0].http.put("/v1/kv/greeting", content=value, headers={"KV-Context": "none"})
        (tmp_path / "schemathesis.toml").write_text(CONFIG)
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{cluster[0].url}/openapi.json"]
        run = subprocess.run(
            [*command, "--phases", "examples,fuzzing", "--no-color"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert run.returncode == 0, run.stdout + run.stderr
        for route, method, status in [("kv/", "PUT", 204), ("kv/", "GET", 409), ("batch", "POST", 200)]:
            labels = f'method="{method}",route="/v1/{route}",status="{status}"'
            assert cluster[0].metric(f"kvstore_requests_total{{{labels}}}") > 2 * (method == "PUT")


def test_every_admin_command_is_described_with_its_fields(cluster):
    paths = cluster[0].http.get("/openapi.json").json()["paths"]
    for name, command in COMMANDS.items():
        body = paths[f"/v1/admin/{name}"]["post"].get("requestBody")
        fields = body["content"]["application/json"]["schema"]["properties"] if body else {}
        assert set(fields) == set(command.__struct_fields__)
