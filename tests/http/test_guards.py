"""A header that makes a request depend on something is honoured or refused, on every route."""

import pytest

from tests.support.api import batch, problem, put_op

STALE = '"0000000000000000"'
DATE = "Thu, 01 Jan 1970 00:00:00 GMT"
NEVER_HONOURED = {
    "If-Unmodified-Since": DATE,
    "If-Modified-Since": DATE,
    "If": f"([{STALE}])",
    "KV-Fence": "1",
}
GUARDS = {"If-Match": STALE, "If-None-Match": "*", "If-Range": STALE, "KV-Context": "none"}
GUARDS |= {"Idempotency-Key": "order-17", **NEVER_HONOURED}
REFUSALS = [(400, "bad_request"), (501, "not_implemented")]

# The lean front leaves a request that closes its connection to aiohttp.
either_way = pytest.mark.parametrize("way", [{}, {"Connection": "close"}], ids=["lean", "aiohttp"])


@pytest.fixture
def http(cluster):
    return cluster[0].http


@pytest.fixture
def key(request, http):
    key = f"guards/{request.node.name.encode().hex()}"
    http.put(f"/v1/kv/{key}?w=all", content=b"1").raise_for_status()
    return key


@either_way
@pytest.mark.parametrize("route", ["kv", "local"])
def test_a_read_honours_its_conditions(http, key, route, way):
    url = f"/v1/{route}/{key}"
    etag = http.get(url).headers["ETag"]
    for conditions, status in [
        ({"If-Match": STALE}, 412),
        ({"If-Match": f"W/{etag}"}, 412),
        ({"If-Match": STALE, "If-None-Match": etag}, 412),
        ({"If-Match": f"{STALE}, {etag}"}, 200),
        ({"If-Match": "*"}, 200),
        ({"If-Match": "unquoted"}, 400),
        ({"If-Match": ""}, 400),
        ({"If-Match": etag, "If-None-Match": etag}, 304),
        ({"If-None-Match": etag, "If-Modified-Since": DATE}, 304),
        ({"If-Range": STALE, "Range": "bytes=1-"}, 200),
        ({"KV-Context": "none"}, 400),
    ]:
        for method in ("GET", "HEAD"):
            assert http.request(method, url, headers=conditions | way).status_code == status, conditions
    refused = http.get(url, headers={"If-Match": STALE} | way)
    assert problem(refused) == (412, "precondition_failed")
    assert refused.headers["ETag"] == refused.json()["etag"] == etag
    assert http.get(f"{url}/absent", headers={"If-Match": "*"} | way).status_code == 404


def test_a_long_poll_and_a_large_value_honour_if_match(http, key):
    http.put(f"/v1/kv/{key}", content=bytes(100_000)).raise_for_status()
    for query in ("", "?wait=5"):
        assert http.get(f"/v1/kv/{key}{query}", headers={"If-Match": STALE}).status_code == 412


@either_way
def test_a_request_for_one_key_refuses_the_guards_that_it_cannot_honour(http, key, way):
    writes = [("PUT", "kv", ""), ("DELETE", "kv", ""), ("POST", "increment", ""), ("POST", "touch", "?ttl=9")]
    for method, route, query in [("GET", "kv", ""), *writes]:
        for name, value in (NEVER_HONOURED | ({} if method == "GET" else {"If-Range": STALE})).items():
            answer = http.request(method, f"/v1/{route}/{key}{query}", headers={name: value} | way)
            assert answer.is_error and problem(answer) in REFUSALS, (method, route, name)
    held = http.get(f"/v1/kv/{key}")
    assert held.text == "1" and "KV-Expires" not in held.headers


@pytest.mark.parametrize("name", GUARDS)
def test_every_other_route_refuses_a_guard_and_changes_nothing(http, key, name):
    record = {"key": key, "siblings": http.get(f"/v1/export?prefix={key}").json()["records"][0]["siblings"]}
    etag = http.get(f"/v1/kv/{key}").headers["ETag"]
    reads = ["/v1/keys", "/v1/export", "/v1/status", "/v1/ring", "/v1/token", f"/v1/locate/{key}", "/metrics"]
    for method, url, body in [
        ("POST", "/v1/batch", {"ops": [put_op(key)]}),
        ("DELETE", f"/v1/keys?prefix={key}", None),
        ("POST", "/v1/import", {"records": [record], "overwrite": True}),
        ("POST", "/v1/admin/plan", {}),
        *(("GET", url, None) for url in [*reads, "/v1/watch"]),
    ]:
        answer = http.request(method, url, json=body, headers={name: GUARDS[name]})
        assert answer.is_error and problem(answer) in REFUSALS, url
    assert http.get(f"/v1/kv/{key}").headers["ETag"] == etag


def test_a_get_in_a_batch_refuses_a_context(http, key):
    assert batch(http, {"op": "get", "key": key, "context": "none"})[0]["code"] == "bad_request"
