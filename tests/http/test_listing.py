"""Sorted listing and deleting by prefix, on real nodes."""

import pytest

from tests.support.api import batch, pages, problem, put_op

NAMES = ["a", "a/1", "a/10", "a/2", "b", "z", "~", "é", "\uffff", "😀"]  # In UTF-16, the last two would swap.
KEYS = [f"sorted/{name}" for name in NAMES]


@pytest.fixture(scope="module")
def http(cluster):
    batch(cluster[0].http, *map(put_op, [*KEYS, "sorted", "sorted0"]))
    return cluster[1].http


@pytest.mark.parametrize("limit", [1, 3, 10, 11])
@pytest.mark.parametrize("order", ["asc", "desc"])
def test_pages_are_sorted_and_full(http, order, limit):
    expected = KEYS[:: 1 if order == "asc" else -1]
    found = list(pages(http, prefix="sorted/", order=order, limit=limit))
    assert found == [expected[first : first + limit] for first in range(0, len(KEYS), limit)]


@pytest.mark.parametrize("order", ["asc", "desc"])
@pytest.mark.parametrize(
    ("start", "end", "expected"), [("a/1", "b", KEYS[1:4]), ("b", "b", []), ("z", "a", [])]
)
def test_start_is_the_low_bound_in_either_order(http, order, start, end, expected):
    found = pages(http, start=f"sorted/{start}", end=f"sorted/{end}", order=order, limit=2)
    assert [key for page in found for key in page] == expected[:: 1 if order == "asc" else -1]


def test_items_are_batch_results(http):
    batch(
        http, put_op("items/1", ttl=60), put_op("items/2", context="none"), put_op("items/2", context="none")
    )
    page = http.get("/v1/keys", params={"prefix": "items/", "values": "true"}).json()
    results = batch(http, *({"op": "get", "key": key} for key in page["keys"]))
    assert page["items"] == [{"key": f"items/{at}", **result} for at, result in enumerate(results, 1)]
    assert [item["status"] for item in page["items"]] == [200, 409]


def test_large_values_end_a_page_early_and_lose_no_key(http):
    keys = [f"heavy/{index}" for index in range(5)]
    for key in keys:
        http.put(f"/v1/kv/{key}", content=bytes(3 << 20)).raise_for_status()
    assert list(pages(http, prefix="heavy/", values="true")) == [keys[:2], keys[2:4], keys[4:]]
    assert list(pages(http, prefix="heavy/")) == [keys]


@pytest.mark.parametrize("query", ["order=up", "values=yes", "cursor=AA", "order=desc&cursor=AmE"])
def test_a_bad_parameter_is_refused(http, query):
    assert problem(http.get(f"/v1/keys?{query}")) == (400, "bad_request")


def test_a_prefix_is_deleted_a_page_at_a_time(http):
    batch(http, *map(put_op, ["doomed", *(f"doomed/{index}" for index in range(5))]))
    assert (
        problem(http.delete("/v1/keys")) == problem(http.delete("/v1/keys?prefix=")) == (400, "bad_request")
    )
    first = http.delete("/v1/keys?prefix=doomed/&limit=3").json()
    assert first["deleted"] == 3
    assert http.delete(f"/v1/keys?prefix=doomed/&cursor={first['cursor']}").json() == {
        "deleted": 2,
        "cursor": None,
    }
    assert list(pages(http, prefix="doomed")) == [["doomed"]]
