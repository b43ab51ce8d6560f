"""boto3 and the AWS CLI, unchanged, also when answers get lost."""

import json
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from decimal import Decimal
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random

import pytest
from boto3.dynamodb.conditions import Attr, Key
from botocore.config import Config
from botocore.exceptions import ClientError

from kvstore.fronts.dynamodb.errors import error_for
from kvstore.model import problems
from tests.support import dynamodb
from tests.support.dynamodb import AWS_ENVIRONMENT, N, S, definition
from tests.support.processes import ENVIRONMENT


@contextmanager
def lossy_proxy(cluster, share=0.25):
    """Sends each request to any node, and hangs up in place of some answers, but not of an SDK's last."""
    rng, dropped = Random(0), []

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self):
            with closing(HTTPConnection(rng.choice(cluster.nodes).address)) as node:
                node.request(
                    "POST", "/", self.rfile.read(int(self.headers["Content-Length"])), dict(self.headers)
                )
                body = (answer := node.getresponse()).read()
            if rng.random() < share and "attempt=4" not in self.headers["amz-sdk-request"]:
                dropped.append(self.headers["X-Amz-Target"])
                self.close_connection = True
                return
            self.send_response(answer.status)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with closing(dynamodb.client(f"http://127.0.0.1:{server.server_port}")) as client:
                yield client, dropped
        finally:
            server.shutdown()


def test_200_additions_add_200_and_each_gets_its_own_sum_though_answers_are_lost(cluster, new_table):
    table = new_table()

    def add(_):
        update = {"UpdateExpression": "ADD n :one", "ExpressionAttributeValues": {":one": N(1)}}
        answer = client.update_item(TableName=table, Key={"pk": S("a")}, ReturnValues="UPDATED_NEW", **update)
        return int(answer["Attributes"]["n"]["N"])

    with lossy_proxy(cluster) as (client, dropped), ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(add, range(200))) == list(range(1, 201))
        assert client.get_item(TableName=table, Key={"pk": S("a")})["Item"]["n"] == N(200)
    assert len(dropped) > 30


def test_whoever_wins_a_conditional_create_is_told_so_though_answers_are_lost(cluster, wire, new_table):
    table, absent = new_table(), "attribute_not_exists(pk)"

    def create(caller):
        item = {"pk": S(str(caller // 2)), "caller": N(caller)}
        try:
            clients[caller % 8].put_item(TableName=table, Item=item, ConditionExpression=absent)
        except ClientError as error:  # Threads that race for botocore's own classes can get different ones.
            assert error.response["Error"]["Code"] == "ConditionalCheckFailedException"
            return None
        return item

    with lossy_proxy(cluster) as (client, dropped), ThreadPoolExecutor(8) as pool:
        # One client would use up its quota of repeats, which a failed condition does not refill.
        clients = [dynamodb.client(client.meta.endpoint_url) for _ in range(8)]
        winners = list(filter(None, pool.map(create, range(200))))
        for each in clients:
            each.close()
    stored = sorted(wire.Scan(TableName=table)["Items"], key=lambda item: int(item["pk"]["S"]))
    assert winners == stored and len(winners) == 100 and len(dropped) > 30


def test_every_kind_of_write_gets_its_first_answer_when_it_is_repeated(cluster):
    table, key = definition(), {"pk": S("a")}
    name, add = (
        table["TableName"],
        {"UpdateExpression": "ADD n :one", "ExpressionAttributeValues": {":one": N(1)}},
    )
    with lossy_proxy(cluster, share=1) as (client, _):
        client.meta.events.register_first(
            "needs-retry.dynamodb", lambda response, **_: None if response else 0
        )
        client.create_table(**table)
        client.transact_write_items(TransactItems=[{"Update": {"TableName": name, "Key": key, **add}}])
        large = key | {"n": N(1), "v": S("x" * 10_000)}
        grow = {"UpdateExpression": "SET v = :v", "ExpressionAttributeValues": {":v": large["v"]}}
        assert (
            client.update_item(TableName=name, Key=key, ReturnValues="ALL_NEW", **grow)["Attributes"] == large
        )
        with pytest.raises(
            client.exceptions.ClientError, match=r"OutcomeUnknownException.*has taken effect once"
        ):
            client.update_item(TableName=name, Key=key, ReturnValues="ALL_OLD", **add)
        assert client.delete_item(TableName=name, Key=key, ReturnValues="ALL_OLD")["Attributes"] == large | {
            "n": N(2)
        }
        assert client.delete_table(TableName=name)["TableDescription"]["TableName"] == name


@pytest.mark.parametrize(
    ("problem", "is_repeat_known", "status", "kind"),
    [
        (problems.not_applied("no quorum"), False, 503, "ServiceUnavailable"),
        (problems.overloaded(), False, 400, "ThrottlingException"),
        (problems.maybe_applied("no quorum"), True, 500, "InternalServerError"),
        (problems.maybe_applied("no quorum"), False, 400, "OutcomeUnknownException"),
        (problems.AnswerForgotten("too late"), True, 400, "OutcomeUnknownException"),
        (problems.below_level(3, "tables wait"), True, 400, "ValidationException"),
    ],
)
def test_an_error_asks_for_a_repeat_only_if_that_is_safe(problem, is_repeat_known, status, kind):
    error = error_for(problem, is_repeat_known=is_repeat_known)
    assert (error.status, error.body["__type"].rpartition("#")[2]) == (status, kind)


def test_the_resource_its_batch_writer_paginators_and_waiters(cluster, db):
    resource = dynamodb.session().resource("dynamodb", endpoint_url=cluster[2].url, config=Config(proxies={}))
    with closing(resource.meta.client):
        table = resource.create_table(**definition(None, ("pk", "sk"), {"sk": "N"}))
        table.wait_until_exists()
        with table.batch_writer() as batch:
            for number in range(60):
                batch.put_item(
                    {"pk": "a", "sk": number, "price": Decimal(number) / 4, "tags": {"x", str(number % 2)}}
                )
        wanted = {"KeyConditionExpression": Key("pk").eq("a") & Key("sk").between(10, 19)}
        items = table.query(**wanted, FilterExpression=Attr("tags").contains("1") & ~Attr("price").lt(3))[
            "Items"
        ]
        assert [item["price"] for item in items] == [Decimal(it) for it in ("3.25", "3.75", "4.25", "4.75")]
        pages = list(
            db.get_paginator("scan").paginate(TableName=table.name, PaginationConfig={"PageSize": 25})
        )
        assert [page["Count"] for page in pages] == [25, 25, 10]
        assert table.name in db.get_paginator("list_tables").paginate(
            PaginationConfig={"PageSize": 1}
        ).search("TableNames")
        table.delete()
        db.get_waiter("table_not_exists").wait(TableName=table.name)


@pytest.mark.slow
def test_the_aws_cli_needs_only_its_endpoint(cluster, missing):
    program = shutil.which(os.environ.get("AWS_CLI", "aws")) or missing("the AWS CLI is not installed")
    environment = (
        ENVIRONMENT
        | AWS_ENVIRONMENT
        | {"AWS_ENDPOINT_URL_DYNAMODB": cluster[0].url, "AWS_ENDPOINT_URL": cluster[0].url}
    )

    def aws(*arguments):
        return subprocess.run(
            [program, "dynamodb", *arguments], env=environment, capture_output=True, timeout=60
        )

    table, item = definition(), {"pk": S("a"), "n": N(1)}
    name = ("--table-name", table["TableName"])
    put = (
        "put-item",
        *name,
        "--item",
        json.dumps(item),
        "--condition-expression",
        "attribute_not_exists(pk)",
    )
    assert aws("create-table", "--cli-input-json", json.dumps(table)).returncode == 0
    assert aws(*put).returncode == 0
    assert b"ConditionalCheckFailedException" in aws(*put).stderr
    assert json.loads(aws("scan", *name, "--page-size", "1").stdout)["Items"] == [item]
