"""Signatures and grants, in every operation."""

import json
from contextlib import closing
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from botocore import auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from kvstore.fronts.access import Token
from tests.dynamodb.examples import EXAMPLES, KEY, setup_for
from tests.support import dynamodb
from tests.support.processes import Cluster, kvstore

GRANTS = '[{role = "write", table = "own"}, {role = "read", table = "seen"}]'
TOKENS = """
token = [
    {name = "root", value = "root-secret", role = "admin"},
    {name = "app", value = "old-secret", grants = GRANTS},
    {name = "app", value = "new/secret", grants = GRANTS},
    {name = "keys", value = "keys-secret", role = "admin", prefix = "o"},
    {name = "monitor", value = "monitor-secret", role = "metrics"},
]
""".replace("GRANTS", GRANTS)
WRITES = ("Put", "Update", "Delete", "Create", "Tag", "Untag", "BatchWrite", "TransactWrite")
OF_NO_TABLE = ("ListTables", "DescribeLimits", "DescribeEndpoints")


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    root = tmp_path_factory.mktemp("tokens")
    (root / "tokens.toml").write_text(TOKENS)
    with Cluster(
        root, 1, ["--tokens-file", root / "tokens.toml"], headers={"Authorization": "Bearer root-secret"}
    ) as cluster:
        for name in ("own", "seen", "other"):
            for step in setup_for(name):
                assert send(cluster[0], *step) is None
        yield cluster[0]


def send(node, operation, request, name="root", secret="root-secret", alter=lambda request: None):
    """Signs as botocore does. Returns the type of the error, if there is one."""
    headers = {"X-Amz-Target": f"DynamoDB_20120810.{operation}", "Content-Type": "application/x-amz-json-1.0"}
    signed = AWSRequest("POST", f"{node.url}/", headers, json.dumps(request).encode())
    auth.SigV4Auth(Credentials(name, secret), "dynamodb", "moon-base-1").add_auth(signed)
    alter(signed)
    answer = node.http.post("/", content=signed.data, headers={"Authorization": "", **signed.headers})
    return None if answer.is_success else answer.json()["__type"].rpartition("#")[2]


def example_of(operation, table):
    return json.loads(json.dumps(EXAMPLES[operation][0][0]).replace("{T}3", table).replace("{T}", table))


def other_body(request):
    request.data += b" "


def other_operation(request):
    request.headers.replace_header("X-Amz-Target", "DynamoDB_20120810.DeleteBackup")


def unsigned_operation(request):
    request.headers.replace_header(
        "Authorization", request.headers["Authorization"].replace(";x-amz-target", "")
    )


def no_signature(request):
    del request.headers["Authorization"]


@pytest.mark.parametrize("operation", EXAMPLES)
def test_a_wrong_stale_or_altered_signature_is_refused(node, operation, monkeypatch):
    request = example_of(operation, "other")
    assert send(node, operation, request, secret="wrong") == "InvalidSignatureException"
    assert send(node, operation, request, name="app") == "InvalidSignatureException"
    assert send(node, operation, request, name="nobody") == "UnrecognizedClientException"
    assert send(node, operation, request, alter=other_body) == "InvalidSignatureException"
    assert send(node, operation, request, alter=other_operation) == "InvalidSignatureException"
    assert send(node, operation, request, alter=unsigned_operation) == "IncompleteSignatureException"
    assert send(node, operation, request, alter=no_signature) == "MissingAuthenticationTokenException"
    assert send(node, operation, request, "monitor", "monitor-secret") == "AccessDeniedException"
    for minutes in (-16, 16):
        monkeypatch.setattr(
            auth, "get_current_datetime", lambda it=minutes: datetime.now(UTC) + timedelta(minutes=it)
        )
        assert send(node, operation, request) == "InvalidSignatureException"


@pytest.mark.parametrize("operation", [it for it in EXAMPLES if it not in OF_NO_TABLE])
def test_a_table_outside_the_grant_is_refused(node, operation):
    assert (
        send(node, operation, example_of(operation, "other"), "app", "old-secret") == "AccessDeniedException"
    )
    assert (
        send(node, operation, example_of(operation, "absent"), "app", "old-secret") == "AccessDeniedException"
    )
    assert (
        send(node, operation, example_of(operation, "other"), "keys", "keys-secret")
        == "AccessDeniedException"
    )
    on_a_table_to_read = send(node, operation, example_of(operation, "seen"), "app", "new/secret")
    assert on_a_table_to_read == ("AccessDeniedException" if operation.startswith(WRITES) else None)


def test_one_table_outside_the_grant_refuses_a_whole_batch_or_transaction(node):
    with closing(dynamodb.client(node.url, "app", "new/secret")) as client:
        deletes = {table: [{"DeleteRequest": {"Key": KEY}}] for table in ("own", "seen")}
        steps = [{"TableName": table, "Key": KEY} for table in ("own", "seen", "other")]
        for call, request in [
            (client.batch_write_item, {"RequestItems": deletes}),
            (client.batch_get_item, {"RequestItems": {table: {"Keys": [KEY]} for table in ("own", "other")}}),
            (client.transact_write_items, {"TransactItems": [{"Delete": step} for step in steps[:2]]}),
            (client.transact_get_items, {"TransactItems": [{"Get": step} for step in steps]}),
        ]:
            with pytest.raises(client.exceptions.ClientError, match="AccessDeniedException"):
                call(**request)
        assert "Item" in client.get_item(**steps[0])
        check = steps[1] | {"ConditionExpression": "attribute_exists(pk)"}
        client.transact_write_items(TransactItems=[{"Delete": steps[0]}, {"ConditionCheck": check}])
        assert "Item" not in client.get_item(**steps[0])
        assert client.list_tables()["TableNames"] == ["own", "seen"]


def test_a_token_for_tables_reaches_no_plain_key_and_exports_only_its_tables(node):
    headers = {"Authorization": "Bearer old-secret"}
    for path in ("/v1/kv/own", "/v1/keys", "/v1/tables/other"):
        assert node.http.get(path, headers=headers).status_code == 403
    export = kvstore("export", "-", "--url", node.url, "--token", "old-secret")
    assert json.loads(export.stdout.splitlines()[0])["tables"] == ["own", "seen"]
    assert b"the token may read no others" in export.stderr and "root-secret" not in node.log()


@pytest.mark.parametrize("is_nested", [False, True])
def test_no_token_is_an_admin_by_way_of_a_table(is_nested):
    grant = {"role": "admin", "table": "own"}
    with pytest.raises(msgspec.ValidationError, match="for the whole cluster"):
        msgspec.convert({"value": "some-secret"} | ({"grants": [grant]} if is_nested else grant), Token)
