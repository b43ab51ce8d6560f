"""`/v1/transaction` and `Idempotency-Key` on real nodes."""

from base64 import b64decode
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

from tests.support.api import batch, problem, raw, until, watching
from tests.support.processes import Cluster, connect, request_head


@pytest.fixture
def key(request):
    return lambda name: f"tx/{request.node.originalname}/{name}"


def transact(node, *ops, request_id=None, headers=None, **fields):
    headers = {**(headers or {}), **({"Idempotency-Key": request_id} if request_id else {})}
    return node.http.post("/v1/transaction", json={"ops": ops, **fields}, headers=headers)


def op(kind, key, **fields):
    return {"op": kind, "key": key, **fields}


def statuses(answer):
    return [result["status"] for result in answer.json()["results"]]


def text_of(node, key):
    answer = node.http.get(f"/v1/kv/{key}")
    return answer.text if answer.is_success else None


def test_each_result_is_as_in_a_batch(cluster, key):
    def ops(side):
        names = ["get", "same", "absent", "put", "delete", "increment", "touch"]
        get, same, absent, put, delete, increment, touch = (key(f"{side}/{name}") for name in names)
        made = batch(
            cluster[0].http, *(op("put", it, text="7") for it in (get, same, delete, increment, touch))
        )
        return [
            op("get", get),
            op("get", same, if_none_match=made[1]["etag"]),
            op("get", absent),
            op("put", put, text="new", if_none_match="*", ttl=900, content_type="text/x"),
            op("delete", delete, if_match=made[2]["etag"]),
            op("increment", increment, by=-7, min=0),
            op("touch", touch, ttl=900),
        ]

    together, apart = transact(cluster[1], *ops("a")).json()["results"], batch(cluster[1].http, *ops("b"))
    assert [it["status"] for it in together] == [200, 304, 404, 204, 204, 200, 200]
    assert [(it.keys(), it.get("value")) for it in together] == [(it.keys(), it.get("value")) for it in apart]
    stored = cluster[2].http.get(f"/v1/kv/{key('a/put')}")
    assert (stored.text, stored.headers["ETag"]) == ("new", together[3]["etag"]) and stored.headers[
        "KV-Expires"
    ]
    assert text_of(cluster[2], key("a/delete")) is None
    assert cluster[2].http.get(f"/v1/kv/{key('a/touch')}").headers["ETag"] == together[6]["etag"]


def test_a_refusal_names_each_failure_and_changes_nothing(cluster, key):
    http = cluster[0].http
    etags = [
        http.put(f"/v1/kv/{key(name)}?w=all", content=text).headers["ETag"]
        for name, text in ("a1", "bx", "c1")
    ]
    with watching(cluster[2], prefix=key("")) as events:
        until(events, "ready")
        http.put(f"/v1/kv/{key('h')}?w=all")
        until(events, "put", key("h"))  # A new watch may first report the writes from just before it.
        refused = transact(
            cluster[1],
            op("increment", key("a")),
            op("increment", key("b")),
            op("increment", key("c"), by=-2, min=0),
            op("put", key("d"), text="new"),
            op("check", key("e"), if_match="*"),
            op("touch", key("f"), ttl=9),
            op("get", key("g")),
        )
        http.put(f"/v1/kv/{key('last')}")
        assert len(until(events, "put", key("last"))) == 1
    assert problem(refused) == (412, "transaction_refused") and "operation 1" in refused.json()["detail"]
    assert statuses(refused) == [424, 409, 412, 424, 412, 404, 424]
    assert [http.get(f"/v1/kv/{key(name)}").headers["ETag"] for name in "abc"] == etags
    assert http.get("/v1/keys", params={"prefix": key("")}).json()["keys"] == [*map(key, "abch"), key("last")]


def test_msgpack_and_a_check(cluster, key):
    ops = [op("put", key("a"), value=b"\0\xff"), op("check", key("b"), if_none_match="*")]
    headers = {"Content-Type": "application/msgpack"}
    answer = cluster[0].http.post("/v1/transaction", content=msgpack.packb({"ops": ops}), headers=headers)
    assert [it["status"] for it in msgpack.unpackb(answer.content)["results"]] == [204, 204]
    assert b64decode(transact(cluster[1], op("get", key("a"))).json()["results"][0]["value"]) == b"\0\xff"


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"op": "put", "text": "", "context": "none"}, 400, "no context"),
        ({"op": "get", "r": 1}, 400, "no context, r or w"),
        ({"op": "delete", "w": "all"}, 400, "no context, r or w"),
        ({"op": "get", "quorum": "sloppy"}, 400, "always strict"),
        ({"op": "check"}, 400, "a check takes"),
        ({"op": "check", "if_match": "*", "ttl": 5}, 400, "a check takes"),
        ({"op": "delete", "if_expires_at": "none"}, 400, "only with if_match"),
        ({"op": "delete", "if_match": "*", "if_expires_at": "soon"}, 400, "RFC 3339"),
        ({"op": "put"}, 400, "a value or a text"),
        ({"op": "put", "text": "", "if_match": "junk"}, 400, "If-Match"),
        ({"op": "increment", "min": 2, "max": 1}, 400, "min is above max"),
        ({"op": "get", "key": "\x01"}, 400, "control characters"),
        ({"op": "get", "key": "tx/malformed"}, 400, "operation 0 has the same key"),
        ({"op": "put", "text": "x" * (5 << 20)}, 413, "over the limit"),
    ],
    ids=range(14),
)
def test_a_bad_operation_is_named_and_nothing_changes(cluster, fields, status, cause):
    answer = transact(cluster[0], op("increment", "tx/malformed"), {"key": "tx/other", **fields})
    detail = answer.json()["detail"]
    assert problem(answer)[0] == status and detail.startswith("operation 1, on") and cause in detail
    assert answer.json()["index"] == 1 and text_of(cluster[0], "tx/malformed") is None


def test_the_limits(cluster, key):
    gets = [op("get", key(number)) for number in range(1001)]
    assert statuses(transact(cluster[0], *gets[:1000])) == [404] * 1000
    assert problem(transact(cluster[0], *gets)) == (413, "too_large")
    puts = [op("put", key(number), text="") for number in range(100)]
    assert problem(transact(cluster[0], *puts, gets[100])) == (413, "too_large")
    assert statuses(transact(cluster[0], *puts)) == [204] * 100
    assert "$.ops[0].op" in transact(cluster[0], op("swap", "k")).json()["detail"]
    assert "$.ops[0].if_match" in transact(cluster[0], op("delete", "k", if_match=None)).json()["detail"]
    for query in ("w=1", "r=1", "quorum=sloppy", "context=required"):
        assert problem(cluster[0].http.post(f"/v1/transaction?{query}", json={"ops": []}))[0] == 400


def test_large_values_can_be_checked_but_not_all_returned(cluster, key):
    for number in range(5):
        cluster[0].http.put(f"/v1/kv/{key(number)}", content=bytes(4 << 20)).raise_for_status()
    checks = [op("check", key(number), if_match="*") for number in range(5)]
    assert statuses(transact(cluster[0], *checks)) == [204] * 5
    answer = transact(cluster[0], op("put", key("mark"), text=""), *(op("get", key(n)) for n in range(5)))
    assert problem(answer) == (413, "too_large") and text_of(cluster[0], key("mark")) is None
    batch(cluster[0].http, *(op("delete", key(number)) for number in range(5)))


@pytest.mark.slow
def test_each_of_100_payments_is_charged_once_and_all_its_callers_get_one_answer(cluster, key):
    def pay(number):
        ops = op("increment", key("wallet"), by=-1), op("put", key(number), text="paid", if_none_match="*")
        body, request_id = msgpack.packb({"ops": ops}), key(number)
        head = [f"Idempotency-Key: {request_id}", "Content-Type: application/msgpack"]
        if number % 2:  # Its answer is lost.
            with connect(cluster[number % 3]) as lost:
                lost.sendall(
                    request_head("POST", "/v1/transaction", f"Content-Length: {len(body)}", *head) + body
                )
        answers = list(at_once.map(lambda node: transact(node, *ops, request_id=request_id), cluster))
        return [*answers, transact(cluster[number % 3], *ops, request_id=request_id)]

    with ThreadPoolExecutor(3) as at_once:
        for answers in map(pay, range(100)):
            assert {(it.status_code, it.text) for it in answers} == {(200, answers[0].text)}
            assert Counter(it.headers.get("KV-Replayed") for it in answers)["true"] >= 3
    assert text_of(cluster[0], key("wallet")) == "-100"


@pytest.mark.parametrize(
    ("method", "target", "status"),
    [
        ("PUT", "kv/{}?ttl=900", 204),
        ("DELETE", "kv/{}?w=all", 204),
        ("POST", "increment/{}?by=2", 200),
        ("POST", "increment/{}?max=0", 412),
        ("POST", "touch/{}?ttl=900", 200),
    ],
)
def test_a_repeated_write_of_one_key_gets_its_first_answer(cluster, key, method, target, status):
    def send(node, target=target):
        url, body = "/v1/" + target.format(name), b"9" if method == "PUT" else None
        return node.http.request(method, url, content=body, headers={"Idempotency-Key": f"{name} é".encode()})

    name = key(f"{method}{target[:2]}{status}")
    cluster[0].http.put(f"/v1/kv/{name}", content="1")
    first = send(cluster[0])
    cluster[0].http.put(f"/v1/kv/{name}", content="-5")
    again = send(cluster[1])
    assert (first.status_code, again.status_code, first.text) == (status, status, again.text)
    assert first.headers.get("ETag") == again.headers.get("ETag")
    assert (first.headers.get("KV-Replayed"), again.headers["KV-Replayed"]) == (None, "true")
    assert problem(send(cluster[2], target.replace("{}", "{}x"))) == (422, "idempotency_mismatch")
    assert text_of(cluster[2], name) == "-5" and text_of(cluster[2], f"{name}x") is None


def test_an_idempotency_key_is_refused_where_it_cannot_hold(cluster, key):
    path, header = f"/v1/kv/{key('a')}", "Idempotency-Key: k"
    assert raw(cluster[0], "GET", path, header)[0] == 400
    assert raw(cluster[0], "POST", "/v1/batch", header, body=b'{"ops": []}')[0] == 400
    assert raw(cluster[0], "PUT", path, header, "KV-Context: none")[0] == 400
    assert raw(cluster[0], "PUT", f"{path}?w=1", header)[0] == 400
    assert raw(cluster[0], "PUT", path, header, header)[0] == 400
    assert raw(cluster[0], "PUT", f"{path}?idempotency=required")[0] == 400
    for text in ("", "k" * 256, "a\tb", "\xff"):
        assert raw(cluster[0], "PUT", path, f"Idempotency-Key: {text}")[0] == 400
    assert text_of(cluster[0], key("a")) is None
    assert raw(cluster[0], "PUT", path, f"Idempotency-Key: {'k' * 255}")[0] == 204


def test_tokens_limit_the_keys_and_keep_ids_apart_and_nothing_shows_a_ledger(tmp_path):
    roles = {"a" * 16: 'role = "write"', "b" * 16: 'role = "write"\nprefix = "b/"', "c" * 16: 'role = "read"'}
    roles = {value: f'name = "app"\n{role}' for value, role in roles.items()}
    tokens = tmp_path / "tokens.toml"
    tokens.write_text("".join(f'[[token]]\nvalue = "{value}"\n{role}\n' for value, role in roles.items()))
    first, second, reader = ({"Authorization": f"Bearer {value}"} for value in roles)
    with Cluster(tmp_path, 1, ["--tokens-file", tokens], headers=first) as (node,):
        for headers in (first, second, first, second):
            transact(node, op("increment", "b/count"), request_id="same", headers=headers).raise_for_status()
        outside = transact(node, op("increment", "b/count"), op("get", "a"), headers=second)
        assert problem(outside) == (403, "forbidden") and "operation 1" in outside.json()["detail"]
        assert problem(transact(node, op("delete", "b/count"), headers=reader)) == (403, "forbidden")
        assert statuses(transact(node, op("get", "b/count"), headers=reader)) == [200]
        assert text_of(node, "b/count") == "2"

        for query in ({}, {"values": "true"}, {"order": "desc"}):
            assert node.http.get("/v1/keys", params=query).json()["keys"] == ["b/count"]
        assert [it["key"] for it in node.http.get("/v1/export").json()["records"]] == ["b/count"]
        assert not node.http.get("/v1/keys", params={"prefix": "\x01"}).json()["keys"]
        with watching(node, initial="true") as events:
            assert len(until(events, "ready")) == 2
        assert node.member("n1")["keys"] == 1 and node.member("n1")["transactions"]["committed"] == 3
        assert node.metric("kvstore_transactions_replayed_total") == 2
