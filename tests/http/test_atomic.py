"""Conditional writes, increments and touches over HTTP, against real nodes."""

import asyncio
from base64 import b64decode
from collections import Counter

import aiohttp
import pytest

from tests.support.api import batch, problem
from tests.support.processes import Cluster, wait_until

ABSENT = {"If-None-Match": "*"}


@pytest.fixture
def http(cluster):
    return cluster[0].http


@pytest.fixture
def key(request):
    return f"atomic/{request.node.name.encode().hex()}"


async def at_once(cluster, count, method, path, **options):
    async def send(node):
        async with session.request(method, node.url + path, **options) as answer:
            return answer.status, await answer.text()

    async with aiohttp.ClientSession() as session:
        return await asyncio.gather(*(send(cluster[index % 3]) for index in range(count)))


async def test_a_race_to_create_a_key_has_one_winner(cluster, key):
    for race in range(60):
        answers = await at_once(cluster, 12, "PUT", f"/v1/kv/{key}/{race}", data=b"v", headers=ABSENT)
        assert Counter(status for status, _ in answers) == {204: 1, 412: 11}


async def test_a_stock_of_a_hundred_sells_a_hundred(cluster, http, key):
    http.put(f"/v1/kv/{key}", content=b"100").raise_for_status()
    answers = await at_once(cluster, 400, "POST", f"/v1/increment/{key}?by=-1&min=0")
    assert Counter(status for status, _ in answers) == {200: 100, 412: 300}
    assert sorted(int(text) for status, text in answers if status == 200) == list(range(100))
    assert http.get(f"/v1/kv/{key}").text == "0"


def test_an_etag_is_the_same_everywhere_and_changes_with_every_write_but_a_touch(cluster, http, key):
    url, etags = f"/v1/kv/{key}", []
    for write in (
        lambda: http.put(url, content=b"1"),
        lambda: http.put(url, content=b"1"),
        lambda: http.put(url, content=b"1", headers={"KV-Context": http.get(url).headers["KV-Context"]}),
        lambda: http.put(url, content=b"1", headers={"If-Match": f'"other", W/"weak", {etags[-1]}'}),
        lambda: http.post(f"/v1/increment/{key}?by=0"),
    ):
        etags.append(write().raise_for_status().headers["ETag"])
        assert http.post(f"/v1/touch/{key}?ttl=60").headers["ETag"] == etags[-1]
        assert {node.http.get(url).headers["ETag"] for node in cluster} == {etags[-1]}
    assert len(set(etags)) == len(etags)
    for stale in (etags[0], f"W/{etags[-1]}"):
        refused = http.delete(url, headers={"If-Match": stale})
        assert (problem(refused), refused.headers["ETag"]) == ((412, "precondition_failed"), etags[-1])
    assert http.delete(url, headers={"If-Match": etags[-1]}).status_code == 204
    assert "ETag" not in http.put(url, headers={"If-Match": "*"}).headers


def test_an_expired_key_is_absent_and_is_created_with_a_higher_fence(http, key):
    url = f"/v1/kv/{key}"
    first = http.put(f"{url}?ttl=1", headers=ABSENT).raise_for_status()
    wait_until(lambda: http.get(f"{url}?quorum=linearizable").status_code == 404)
    assert problem(http.post(f"/v1/touch/{key}?ttl=9")) == (404, "key_not_found")
    assert problem(http.put(f"{url}?ttl=keep")) == (412, "precondition_failed")
    second = http.put(url, headers=ABSENT).raise_for_status()
    assert int(first.headers["KV-Fence"]) < int(second.headers["KV-Fence"]) < 1 << 63


def test_only_a_touch_or_a_new_ttl_moves_a_deadline(http, key):
    url = f"/v1/kv/{key}"
    deadline = http.post(f"/v1/increment/{key}?ttl=60").headers["KV-Expires"]
    assert http.post(f"/v1/increment/{key}?ttl=999&min=&max=").headers["KV-Expires"] == deadline
    http.put(f"{url}?ttl=keep", content=b"text").raise_for_status()
    assert http.get(url).headers["KV-Expires"] == deadline
    touched = http.post(f"/v1/touch/{key}?ttl=999")
    assert touched.text == "text" and touched.headers["KV-Expires"] > deadline
    assert "KV-Expires" not in http.post(f"/v1/touch/{key}?ttl=none").raise_for_status().headers


@pytest.mark.parametrize(
    ("value", "query", "expected"),
    [
        *((text, "", (409, "not_a_number")) for text in ["", "x", "1.0", " 1", "1\n", "٣", str(1 << 63)]),
        (str((1 << 63) - 1), "", (412, "out_of_range")),
        (str(-(1 << 63)), "by=-1", (412, "out_of_range")),
        ("5", "max=5", (412, "out_of_range")),
        *(("5", query, (400, "bad_request")) for query in ["by=x", f"by={1 << 63}", "min=2&max=1", "w=1"]),
    ],
)
def test_a_refused_increment_changes_nothing(http, key, value, query, expected):
    etag = http.put(f"/v1/kv/{key}", content=value).headers["ETag"]
    assert problem(http.post(f"/v1/increment/{key}?{query}")) == expected
    after = http.get(f"/v1/kv/{key}")
    assert (after.text, after.headers["ETag"]) == (value, etag)


def test_a_key_with_siblings_exists_but_matches_no_tag(http, key):
    url = f"/v1/kv/{key}"
    etags = [http.put(url, content=value, headers={"KV-Context": "none"}).headers["ETag"] for value in "12"]
    for headers in (ABSENT, {"If-Match": ", ".join(etags)}):
        assert problem(http.put(url, headers=headers)) == (412, "precondition_failed")
    for refused in (
        http.put(f"{url}?ttl=keep"),
        *(http.post(f"/v1/{it}/{key}?ttl=9") for it in ("touch", "increment")),
    ):
        assert problem(refused) == (409, "siblings")
    assert len(http.get(f"{url}?quorum=linearizable").json()["siblings"]) == 2
    http.put(url, content=b"one", headers={"If-Match": "*"}).raise_for_status()
    assert http.get(url).text == "one"


def test_a_batch_runs_atomic_operations_in_order(http, key):
    create = {"op": "put", "key": key, "text": "1999", "if_none_match": "*"}
    made, again, added, touched, read = batch(
        http,
        create,
        create,
        {"op": "increment", "key": key, "by": 2},
        {"op": "touch", "key": key, "ttl": 60},
        {"op": "get", "key": key, "quorum": "linearizable"},
    )
    assert (made["status"], again["status"], again["etag"]) == (204, 412, made["etag"]) and made["fence"]
    assert b64decode(added["value"]) == b"2001" and touched == read and read["expires_at"]
    assert batch(http, {"op": "delete", "key": key, "if_match": read["etag"]})[0]["status"] == 204
    many = batch(http, *({"op": "increment", "key": f"{key}/{index}"} for index in range(200)))
    assert [b64decode(result["value"]) for result in many] == [b"1"] * 200


@pytest.mark.slow
def test_tokens_and_their_prefixes_are_obeyed_and_a_lost_quorum_applies_nothing(tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text(
        '[[token]]\nvalue = "r"\nrole = "read"\n[[token]]\nvalue = "w"\nrole = "write"\nprefix = "mine/"\n'
    )
    with Cluster(tmp_path, 2, ["--tokens-file", tokens], headers={"Authorization": "Bearer r"}) as cluster:
        http, writer = cluster[0].http, {"Authorization": "Bearer w"}
        for route in ("increment", "touch"):
            assert http.post(f"/v1/{route}/mine/n?ttl=99").status_code == 403
            assert http.post(f"/v1/{route}/other?ttl=99", headers=writer).status_code == 403
            assert http.post(f"/v1/{route}/mine/n?ttl=99", headers=writer).text == "1"
            assert batch(http, {"op": route, "key": "mine/n", "ttl": 9})[0]["status"] == 403
        cluster[1].kill()
        wait_until(lambda: cluster[0].member("n2")["health"] == "down")
        assert http.post("/v1/increment/mine/n", headers=writer).json()["maybe_applied"] is False
        cluster[1].start()
        wait_until(lambda: http.get("/v1/kv/mine/n?quorum=linearizable").text == "1")


def test_a_batch_of_touches_returns_no_more_than_its_size_limit(http, key):
    http.put(f"/v1/kv/{key}", content=bytes(4 << 20)).raise_for_status()
    statuses = [result["status"] for result in batch(http, *[{"op": "touch", "key": key, "ttl": 5}] * 50)]
    assert statuses == [200] * 5 + [413] * 45
