"""Short forms of the requests and answers that the tests of the HTTP API share."""

import json
from base64 import b64encode
from contextlib import contextmanager
from http.client import HTTPResponse

from tests.support.processes import connect, request_head


def problem(response):
    assert response.headers["Content-Type"] == "application/problem+json"
    fields = response.json()
    assert fields["status"] == response.status_code
    assert fields["detail"]
    return response.status_code, fields["code"]


def raw(node, method, target, *headers, body=b""):
    with connect(node) as connection:
        connection.sendall(request_head(method, target, f"Content-Length: {len(body)}", *headers) + body)
        return read_answer(connection)


def read_answer(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read()


def batch(http, *ops, **query):
    return http.post("/v1/batch", json={"ops": ops}, params=query).raise_for_status().json()["results"]


def put_op(key, value=b"v", **fields):
    return {"op": "put", "key": key, "value": b64encode(value).decode(), **fields}


def pages(http, **query):
    cursor = ""
    while cursor is not None:
        page = http.get("/v1/keys", params={**query, "cursor": cursor}).raise_for_status().json()
        yield page["keys"]
        cursor = page["cursor"]


@contextmanager
def watching(node, headers=None, **query):
    """Gives the blocks of a stream, each as its fields. `data` is decoded."""

    def blocks(lines):
        fields = {}
        for line in lines:
            name, _, value = line.partition(": ")
            if line:
                fields[name] = json.loads(value) if name == "data" else value
            else:
                yield fields
                fields = {}

    with node.http.stream("GET", "/v1/watch", params=query, headers=headers) as response:
        assert (response.status_code, response.headers["Content-Type"]) == (200, "text/event-stream")
        yield blocks(response.iter_lines())


def until(blocks, event, key=None):
    """The events up to and including the first of that kind, for that key."""
    seen = []
    for block in blocks:
        seen += [block] * ("event" in block)
        if block.get("event") == event and block["data"].get("key") == key:
            return seen
    raise AssertionError(f"the stream ended after {seen}")
