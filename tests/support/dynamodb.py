"""Clients of the DynamoDB API. Each has a local endpoint and made-up credentials."""

import json
from functools import cache
from http.client import HTTPConnection
from urllib.parse import urlsplit
from uuid import uuid4

import boto3
from botocore.config import Config

AWS_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    "AWS_PAGER": "",
}
_ANY_SIGNATURE = {
    "Authorization": "AWS4-HMAC-SHA256 Credential=test/20260101/us-east-1/dynamodb/aws4_request, "
    "SignedHeaders=host, Signature=0",
    "X-Amz-Date": "20260101T000000Z",
}


@cache
def session():
    """One for all clients, since loading the service model is slow."""
    return boto3.Session("test", "test", region_name="us-east-1")


def client(url, name="test", secret="test", *, region="us-east-1", **config):
    return session().client(
        "dynamodb",
        region,
        endpoint_url=url,
        aws_access_key_id=name,
        aws_secret_access_key=secret,
        config=Config(proxies={}, **config),
    )


class Failed(Exception):
    def __init__(self, status, body):
        self.status, self.body = status, body
        self.kind = body.get("__type", "").rpartition("#")[2]
        self.message = body.get("message") or body.get("Message")
        super().__init__(f"{self.kind}: {self.message}")


class Wire:
    """Sends JSON as it is, also what an SDK would refuse to, and never repeats. `wire.GetItem(...)`."""

    def __init__(self, url):
        self._connection = HTTPConnection(urlsplit(url).netloc, timeout=30)

    def __getattr__(self, operation):
        return lambda **request: self.call(operation, request)

    def call(self, operation, request, headers=None):
        body = request if isinstance(request, bytes) else json.dumps(request).encode()
        own = {"X-Amz-Target": f"DynamoDB_20120810.{operation}", "Content-Type": "application/x-amz-json-1.0"}
        self._connection.request("POST", "/", body, _ANY_SIGNATURE | own | (headers or {}))
        with self._connection.getresponse() as response:
            answer = json.loads(response.read() or b"{}")
        if response.status != 200:
            raise Failed(response.status, answer)
        return answer

    def close(self):
        self._connection.close()


def key_schema(*names):
    return [
        {"AttributeName": name, "KeyType": role} for name, role in zip(names, ("HASH", "RANGE"), strict=False)
    ]


def index(name, *keys, projection="ALL", included=None):
    shown = {"ProjectionType": projection} | ({"NonKeyAttributes": included} if included else {})
    return {"IndexName": name, "KeySchema": key_schema(*keys), "Projection": shown}


def attribute_definitions(types):
    return [{"AttributeName": name, "AttributeType": kind} for name, kind in types.items()]


def definition(name=None, keys=("pk",), types=None, **more):
    """A request for `CreateTable`. An attribute that `types` does not name is a string."""
    indexes = [*more.get("GlobalSecondaryIndexes", ()), *more.get("LocalSecondaryIndexes", ())]
    used = [*keys, *(element["AttributeName"] for it in indexes for element in it["KeySchema"])]
    return {
        "TableName": name or f"t{uuid4().hex}",
        "KeySchema": key_schema(*keys),
        "AttributeDefinitions": attribute_definitions({it: (types or {}).get(it, "S") for it in used}),
        "BillingMode": "PAY_PER_REQUEST",
    } | more


def all_pages(call, **request):
    """The items of a query or a scan."""
    items = []
    while True:
        page = call(**request)
        items += page["Items"]
        if "LastEvaluatedKey" not in page:
            return items
        request["ExclusiveStartKey"] = page["LastEvaluatedKey"]


def S(text):
    return {"S": text}


def N(number):
    return {"N": str(number)}
