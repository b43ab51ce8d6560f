"""Keys and values over HTTP, against real nodes."""

import gzip
import json
import time
from base64 import b64decode
from datetime import datetime
from random import Random
from urllib.parse import quote

import mmh3
import msgpack
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvstore.fronts.http.aiohttp_server import SLICE_BYTES
from tests.support.api import batch, pages, problem, put_op, raw
from tests.support.processes import Cluster, connect, request_head, wait_until

LIMIT = 4 << 20
UNSEEN = {"KV-Context": "none"}


@pytest.fixture
def http(cluster):
    return cluster[0].http


@pytest.fixture
def key(request):
    return f"http/{request.node.name}"


@pytest.fixture
def url(key):
    return f"/v1/kv/{quote(key, safe='')}"


def context_of(response):
    return {"KV-Context": response.headers["KV-Context"]}


def siblings(response):
    assert problem(response) == (409, "siblings")
    return sorted(b64decode(sibling["value"]) for sibling in response.json()["siblings"])


def test_any_node_serves_what_another_stored_until_it_is_deleted(cluster, url):
    answers = [
        cluster[0].http.get(url),
        cluster[0].http.put(url, content=b"hello"),
        cluster[1].http.get(url),
        cluster[2].http.head(url),
        cluster[2].http.delete(url),
        cluster[1].http.delete(url),
        cluster[0].http.get(url),
    ]
    assert [answer.status_code for answer in answers] == [404, 204, 200, 200, 204, 204, 404]
    assert answers[2].content == b"hello"
    assert (answers[3].content, answers[3].headers["Content-Length"]) == (b"", "5")
    assert problem(answers[-1]) == (404, "key_not_found")
    for answer in answers:
        assert (answer.headers["KV-Quorum"], answer.headers["Cache-Control"]) == ("strict", "no-store")
        assert quote(answer.headers["KV-Context"]) == answer.headers["KV-Context"] != ""


@pytest.mark.parametrize("body", [gzip.compress(b"x" * 1000, mtime=0), b"not gzip", b""], ids=len)
def test_a_body_is_stored_byte_for_byte_and_served_in_a_sandbox(cluster, http, url, body):
    described = {"Content-Type": "text/html; charset=latin-1", "Content-Encoding": "gzip"}
    assert http.put(url, content=body, headers=described).status_code == 204
    assert raw(cluster[1], "GET", url) == (200, body)
    expected = described | {"Content-Security-Policy": "sandbox", "X-Content-Type-Options": "nosniff"}
    assert {name: http.head(url).headers[name] for name in expected} == expected


@pytest.mark.parametrize("method", ["PUT", "GET", "HEAD"])
@pytest.mark.parametrize("value", [b"", b"v"])
def test_an_answer_is_the_same_whether_the_connection_stays_open_or_not(http, url, method, value):
    headers = {"Content-Type": "text/x-odd; a=b", "Content-Encoding": "identity"}
    http.put(f"{url}?ttl=600", content=value, headers=headers)
    kept, closed = (
        http.request(method, url, headers={"Connection": wish}) for wish in ("keep-alive", "close")
    )
    assert closed.headers["Connection"] == "close"
    assert (kept.status_code, kept.content) == (closed.status_code, closed.content)
    assert set(kept.headers) | {"server", "connection"} == set(closed.headers)
    assert all(
        closed.headers[name] == kept.headers[name]
        for name in set(kept.headers) - {"date", "kv-context", "etag"}
    )


@pytest.mark.parametrize("size", [5, SLICE_BYTES - 1, SLICE_BYTES, 3 * SLICE_BYTES + 1])
def test_pipelined_answers_keep_their_bounds_and_an_old_client_is_hung_up_on(cluster, url, size):
    value = (b"value" * size)[:size]
    requests = [request_head("PUT", url, f"Content-Length: {size}") + value]
    requests += [request_head(method, url) for method in ("HEAD", "GET")]
    with connect(cluster[0]) as connection:
        connection.sendall(b"".join(requests) + f"GET {url} HTTP/1.0\r\n\r\n".encode())
        parts = connection.makefile("rb").read().split(b"\r\n\r\n")
    starts = [
        b"HTTP/1.1 204 No Content",
        b"HTTP/1.1 200 OK",
        b"HTTP/1.1 200 OK",
        value + b"HTTP/1.0 200 OK",
        value,
    ]
    assert [part.partition(b"\r\n")[0] for part in parts] == starts


def test_a_stored_content_type_cannot_add_a_header(http, key, url):
    (result,) = batch(http, put_op(key, content_type="text/plain\r\nSet-Cookie: a=b"))
    assert (result["code"], http.get(url).status_code) == ("bad_request", 404)


def test_keys_are_decoded_once_and_never_normalised(cluster):
    names = [
        "a/b",
        "a//b",
        "a/",
        "a+b",
        "a%20b",
        "a%2520b",
        "a/../b",
        "b",
        "%C3%A9",
        "e%CC%81",
        "a%3Fb",
        "a;b",
    ]
    for name in names:
        assert raw(cluster[0], "PUT", f"/v1/kv/names/{name}", body=name.encode())[0] == 204
    for name in names:
        assert raw(cluster[1], "GET", f"/v1/kv/names/{name}") == (200, name.encode())
    assert raw(cluster[1], "GET", "/v1/kv/names%2Fa%2Fb") == (200, b"a/b")
    assert raw(cluster[0], "PUT", "/v1/kv/" + "%C3%A9" * 512)[0] == 204


@pytest.mark.parametrize(
    "name",
    ["", ".", "..", "%2E%2E", "a%00", "a%0Ab", "%7F", "%FF", "a b", "k" * 1025, "%C3%A9" * 513, "k" * 9000],
    ids=lambda name: f"{name[:8]}-{len(name)}",
)
def test_a_bad_key_gets_a_problem(cluster, name):
    status, body = raw(cluster[0], "PUT", f"/v1/kv/{name}")
    assert (status, json.loads(body)["code"]) == (400, "bad_request")


@pytest.mark.parametrize(
    ("query", "headers", "expected"),
    [
        *(
            (query, {}, (400, "bad_request"))
            for query in ["w=0", "w=4", "r=most", "w=1&w=2", "quorum=x", "colour=red", "context=x"]
        ),
        *((f"ttl={ttl}", {}, (400, "bad_request")) for ttl in ["0", "-1", "1.5", "", "9" * 30]),
        ("context=required", {}, (428, "context_required")),
        ("", {"KV-Context": ""}, (400, "bad_context")),
        ("", {"KV-Context": "AAAA"}, (400, "bad_context")),
        ("", {"If-Match": '"other"'}, (412, "precondition_failed")),
        ("", {"If-None-Match": "*"}, (412, "precondition_failed")),
        ("", {"If-Match": "unquoted"}, (400, "bad_request")),
        ("", {"If-Match": ""}, (400, "bad_request")),
        ("", {"If-Match": "*", "KV-Context": "none"}, (400, "bad_request")),
        ("w=1", {"If-Match": "*"}, (400, "bad_request")),
        ("", {"If-Unmodified-Since": "Sun, 06 Nov 1994 08:49:37 GMT"}, (501, "not_implemented")),
    ],
)
def test_a_refused_write_changes_nothing(http, url, query, headers, expected):
    http.put(url, content=b"before").raise_for_status()
    assert problem(http.put(f"{url}?{query}", content=b"after", headers=headers)) == expected
    assert problem(http.delete(f"{url}?{query}", headers=headers)) == expected
    assert http.get(f"{url}?r=all").content == b"before"


def test_unknown_routes_and_methods_say_what_there_is(http):
    assert problem(http.get("/v2/kv/a")) == (404, "no_route")
    assert problem(http.post("/v1/admin/explode")) == (404, "no_route")
    refused = http.post("/v1/kv/a")
    assert problem(refused) == (405, "method_not_allowed")
    assert refused.headers["Allow"] == "GET, HEAD, PUT, DELETE"


def test_concurrent_writes_survive_until_a_context_or_an_overwrite_resolves_them(cluster, http, url):
    cluster[0].http.put(url, content=b"a", headers=UNSEEN)
    second = cluster[1].http.put(url, content=b"b", headers=UNSEEN)
    http.put(url, content=b"c", headers=context_of(second))
    both = cluster[2].http.get(url)
    assert siblings(both) == [b"a", b"c"]
    assert both.json()["context"] == both.headers["KV-Context"]
    assert problem(http.put(f"{url}-other", headers=context_of(both))) == (400, "bad_context")
    http.put(url, content=b"merged", headers=context_of(both))
    assert http.get(url).content == b"merged"
    http.put(url, content=b"d", headers=UNSEEN)
    http.put(url, content=b"last")
    assert http.get(url).content == b"last"


def test_a_put_survives_a_concurrent_delete(http, url):
    seen = context_of(http.put(url, content=b"old"))
    http.put(url, content=b"new", headers=seen).raise_for_status()
    http.delete(url, headers=seen).raise_for_status()
    assert http.get(url).content == b"new"


def test_siblings_are_limited_in_number_and_size(tmp_path):
    # On a busy machine, a record of 16 MiB can take most of the usual time-out.
    with Cluster(tmp_path, flags=["--request-timeout", "10s"]) as cluster:
        for size, most in ((1, 64), (LIMIT, 4)):
            http, url = cluster[0].http, f"/v1/kv/of-{size}"
            for _ in range(most):
                http.put(f"{url}?w=all", content=bytes(size), headers=UNSEEN).raise_for_status()
            assert problem(http.put(url, content=b"x", headers=UNSEEN)) == (409, "too_many_siblings")
            full = http.get(url)
            assert len(siblings(full)) == most
            http.put(url, content=b"one", headers=context_of(full))
            assert http.get(url).content == b"one"


def test_expiry_acts_as_a_delete(http, key, url):
    http.put(url, content=b"replaced")
    assert "KV-Expires" not in http.get(url).headers
    before = time.time()
    http.put(f"{url}?ttl=2", content=b"brief")
    deadline = datetime.fromisoformat(http.get(url).headers["KV-Expires"]).timestamp()
    assert before + 1.99 <= deadline <= time.time() + 2
    wait_until(lambda: http.get(url).content != b"brief")
    assert time.time() >= deadline
    assert problem(http.get(url)) == (404, "key_not_found")
    assert not any(pages(http, prefix=key))


@pytest.mark.parametrize("chunked", [False, True])
def test_values_up_to_the_limit_reach_every_owner(cluster, http, key, url, chunked):
    data = Random(1).randbytes(LIMIT + 1)
    for size, status in [(LIMIT - 1, 204), (LIMIT, 204), (LIMIT + 1, 413)]:
        content = iter([data[:1000], data[1000:size]]) if chunked else data[:size]
        assert http.put(f"{url}?w=all", content=content).status_code == status
    for node in cluster.nodes:
        assert node.http.get(url.replace("/kv/", "/local/")).content == data[:LIMIT]
    assert cluster[1].http.get(f"{url}?r=all").content == data[:LIMIT]
    assert http.head(url).headers["Content-Length"] == str(LIMIT)
    assert b64decode(batch(http, {"op": "get", "key": key})[0]["value"]) == data[:LIMIT]


def test_a_client_that_expects_100_hears_of_the_limit_before_it_sends(cluster, url):
    for size, status in [(LIMIT + 1, b"413"), (LIMIT, b"100")]:
        with connect(cluster[0]) as connection:
            connection.sendall(request_head("PUT", url, f"Content-Length: {size}", "Expect: 100-continue"))
            assert connection.recv(100).split()[1] == status


def test_a_batch_answers_each_operation_in_order(http, key):
    get = {"op": "get", "key": key}
    results = batch(
        http,
        *(get, put_op(key, b"1", content_type="a/b", ttl=60), get, put_op(key, b"2", context="none"), get),
        *(
            {"op": "delete", "key": key},
            get,
            put_op(".."),
            put_op(key, context="x"),
            {"op": "put", "key": key},
        ),
        put_op(key, bytes(LIMIT + 1)),
    )
    assert [result.get("code", result["status"]) for result in results] == [
        *("key_not_found", 204, 200, 204, "siblings"),
        *(204, "key_not_found", "bad_request", "bad_context", "bad_request", "too_large"),
    ]
    assert (b64decode(results[2]["value"]), results[2]["content_type"]) == (b"1", "a/b")
    assert results[2]["expires_at"] > results[2]["written_at"]


def test_a_batch_in_msgpack_carries_raw_bytes(http, key):
    ops = [{"op": "put", "key": key, "value": b"\xff\x00"}, {"op": "get", "key": key}]
    headers = {"Content-Type": "application/msgpack"}
    response = http.post("/v1/batch", content=msgpack.packb({"ops": ops}), headers=headers)
    assert msgpack.unpackb(response.content)["results"][1]["value"] == b"\xff\x00"


def test_a_batch_over_its_limits_writes_nothing(http, key, url):
    for ops in [[put_op(key)] * 1001, [put_op(key, bytes(LIMIT))] * 4]:
        assert problem(http.post("/v1/batch", json={"ops": ops})) == (413, "too_large")
    assert http.get(url).status_code == 404


def test_a_batch_reads_no_more_than_its_size_limit(http, key):
    keys = [f"{key}/{index}" for index in range(5)]
    for each in keys:
        http.put(f"/v1/kv/{each}", content=bytes(LIMIT)).raise_for_status()
    results = batch(http, *({"op": "get", "key": each} for each in keys))
    assert sorted(result["status"] for result in results) == [200] * 4 + [413]


def test_a_listing_gives_each_lasting_key_once_in_order(cluster, http, key):
    keys = [f"{key}/{index}" for index in range(300)]
    batch(http, *map(put_op, keys), put_op(f"{key}-outside"))
    batch(http, *({"op": "delete", "key": each} for each in keys[200:]))
    listed = []
    for number, page in enumerate(pages(cluster[1].http, prefix=f"{key}/", limit=30)):
        assert len(page) <= 30
        listed += page
        batch(http, put_op(f"{key}/new{number}"))
    lasting = [each for each in listed if "/new" not in each]
    assert lasting == sorted(keys[:200])
    for query in ["cursor=x", "limit=0", "limit=10001"]:
        assert problem(http.get(f"/v1/keys?{query}")) == (400, "bad_request")


def test_metrics_count_requests_without_taking_labels_from_clients(cluster, http, url):
    sample = 'kvstore_requests_total{method="PUT",route="/v1/kv/",status="204"}'
    before = cluster[0].metric(sample)
    for _ in range(3):
        http.put(url)
    http.request("PROPFIND", "/invented")
    assert cluster[0].metric(sample) == before + 3
    assert cluster[0].metric("kvstore_sync_seconds_count") > 0
    text = http.get("/metrics").text
    assert "invented" not in text and "PROPFIND" not in text


def test_metrics_cover_what_an_operator_watches(http):
    families = {family.name for family in text_string_to_metric_families(http.get("/metrics").text)}
    wanted = """requests request_seconds quorum_failures sloppy_answers sibling_answers hints hints_delivered
        read_repairs anti_entropy_records transfer_received_bytes sync_seconds loop_lag_seconds
        disk_used_bytes disk_free_bytes disk_healthy"""
    assert {f"kvstore_{name}" for name in wanted.split()} <= families


def test_the_ring_is_enough_to_find_a_keys_owners(http):
    tokens = http.get("/v1/ring").json()["tokens"]
    for name in ["a", "é", *map(str, range(30))]:
        token = mmh3.hash64(name, signed=False)[0]
        arc = next((arc for arc in tokens if arc["token"] >= token), tokens[0])
        located = http.get(f"/v1/locate/{name}").json()
        assert (located["token"], [owner["name"] for owner in located["owners"]]) == (token, arc["owners"])


def test_every_node_shows_the_hottest_key(cluster, http, key):
    def hottest():
        batch(http, *[{"op": "get", "key": key}] * 200)
        return [hot["key"] for hot in cluster[1].status()["hot_keys"][:1]]

    wait_until(lambda: hottest() == [key])


def test_clients_that_hang_up_leave_the_owners_agreed_and_nothing_running(cluster, key):
    node = cluster[0]
    tasks, sockets = node.metric("kvstore_tasks"), node.metric("kvstore_connections")
    for index in range(200):
        with connect(node) as connection:
            connection.sendall(request_head("PUT", f"/v1/kv/{key}/{index}", "Content-Length: 5") + b"whole")
    with connect(node) as connection:
        connection.sendall(request_head("PUT", f"/v1/kv/{key}/cut", "Content-Length: 5") + b"ha")

    def copies(name):
        return {each.http.get(f"/v1/local/{key}/{name}").status_code for each in cluster.nodes}

    # Background work comes and goes, and each peer may open its second link.
    wait_until(lambda: node.metric("kvstore_tasks") <= tasks + 6)
    wait_until(lambda: 0 < node.metric("kvstore_connections") <= sockets + 2)
    wait_until(lambda: all(len(copies(index)) == 1 for index in range(200)))
    assert any(copies(index) == {200} for index in range(200))
    assert copies("cut") == {404}


@pytest.mark.slow
def test_with_two_owners_frozen_strict_requests_fail_in_time(tmp_path):
    with Cluster(tmp_path) as cluster:
        http = cluster[0].http
        http.put("/v1/kv/k?w=all", content=b"v").raise_for_status()
        cluster[1].freeze()
        cluster[2].freeze()
        for method, name in [("PUT", "k"), ("GET", "k"), ("GET", "absent")]:
            response = http.request(method, f"/v1/kv/{name}?quorum=strict", timeout=4)
            assert problem(response) == (503, "quorum_failed")
            assert response.json()["answered"] == ["n1"]
        assert cluster[0].metric("kvstore_quorum_failures_total") == 3
        assert http.get("/v1/kv/k?r=1").content == b"v"


def test_a_stand_in_makes_an_answer_sloppy_and_never_a_404(tmp_path):
    with Cluster(tmp_path, 4) as cluster:
        survivor, *lost = cluster.owners("k")
        (stand_in,) = set(cluster.nodes) - {survivor, *lost}
        for node in lost:
            node.kill()
        http = survivor.http
        assert problem(http.get("/v1/kv/k?quorum=sloppy")) == (503, "quorum_failed")
        assert problem(http.delete("/v1/kv/k")) == (503, "quorum_failed")
        written, read = http.put("/v1/kv/k?quorum=sloppy", content=b"v"), http.get("/v1/kv/k?quorum=sloppy")
        assert (written.headers["KV-Quorum"], read.headers["KV-Quorum"]) == ("sloppy", "sloppy")
        assert read.content == b"v"
        assert survivor.metric("kvstore_sloppy_answers_total") == 2
        assert stand_in.metric("kvstore_hints") > 0
