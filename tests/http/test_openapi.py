"""`/openapi.json` against a running cluster, with requests that schemathesis draws from it."""

import re
import subprocess
import sys
from unittest.mock import Mock

import pytest

from kvstore.fronts.http.admin import COMMANDS
from kvstore.fronts.http.router import Router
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
include-operation-id = ["get", "head", "getLocal", "increment", "touch"]
checks.content_type_conformance.enabled = false
parameters = { wait = "0" }

# A watch never ends, and schemathesis would take the dashboard for the answer of the redirect to it.
[[operations]]
include-operation-id = ["watch", "home", "homeHead"]
enabled = false

[[operations]]
include-operation-id = "deletePrefix"
parameters = { prefix = "fuzzed/" }

# Schemathesis learns the members' names, and would drain them.
[[operations]]
include-operation-id = "leave"
enabled = false
"""


@pytest.mark.slow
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


def test_every_route_and_method_is_described(cluster):
    paths = cluster[0].http.get("/openapi.json").json()["paths"]
    routes = Router(Mock(), Mock(), Mock(), Mock())._routes
    described = {
        (path if path in routes else re.sub(r"{\w+}$|(?<=^/v1/admin/)\w+", "", path), method.upper())
        for path, methods in paths.items()
        for method in methods
    }
    assert described == {(route, method) for route, methods in routes.items() for method in methods}
    operations = [operation for methods in paths.values() for operation in methods.values()]
    assert len({operation["operationId"] for operation in operations}) == len(operations)
    assert [
        it["name"] for operation in operations for it in operation["parameters"] if not it["description"]
    ] == []
    local = paths["/v1/local/{key}"]["get"]
    assert {"If-Match", "If-None-Match"} <= {it["name"] for it in local["parameters"]}
    assert {"304", "412"} <= set(local["responses"])


def test_every_admin_command_is_described_with_its_fields(cluster):
    document = cluster[0].http.get("/openapi.json").json()
    for name, command in COMMANDS.items():
        body = document["paths"][f"/v1/admin/{name}"]["post"]["requestBody"]["content"]["application/json"]
        schema = document["components"]["schemas"][body["schema"]["$ref"].rpartition("/")[2]]
        assert set(schema["properties"]) == set(command.__struct_fields__)


def test_every_reference_leads_somewhere(cluster):
    """Two types with one name would break theirs."""
    answer = cluster[0].http.get("/openapi.json")
    references = re.findall(r'"#/components/(\w+)/([^"]+)"', answer.text)
    components = answer.json()["components"]
    assert references and [name for kind, name in references if name not in components[kind]] == []
