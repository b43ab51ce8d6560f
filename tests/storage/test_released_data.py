"""A data directory that a release wrote opens whole. Add one for each new format, and never change one."""

import tarfile
from base64 import b64decode
from contextlib import closing
from itertools import islice
from pathlib import Path

from tests.support.dynamodb import N, S, Wire
from tests.support.processes import Cluster, wait_until

# The first of three nodes, killed with a table, a log, a saved page of its tree and a hint on disk.
DIRECTORY_V1 = Path(__file__).parents[1] / "data" / "directory-v1.tar.xz"
CONTEXT_OF_PLAIN = "AQAABmN7NMaVMAMI92TpA9yFaSKDdPQpABw"


# All three nodes, killed. The third has missed the last write, of which the first has a hint.
CLUSTER_V2 = DIRECTORY_V1.with_name("cluster-v2.tar.xz")
CONTEXT_OF_SIBLINGS = "AQIAAAAAAAAAAAAAAAAAAAAAAAZjyTPJSv1Zz--DAy73jgAGY8kzyWPiYd8qYhBk161WWXg8Gacg9A"
WATCH_CURSOR = "BOguiWCUg89q68xoiS_YPs0L5s96GV0dCKSbsc0L5s9GQQdSeAlO880L5pPPAAABosLeJyIBAAGQ7sIyCA"


# All three nodes, killed while clients ran transactions, so each has locks, ledgers and open proposals.
CLUSTER_V3 = DIRECTORY_V1.with_name("cluster-v3.tar.xz")
SNAPSHOT_CURSOR = "BfdVTmB1JOr_bW9uZGF5.AmtlcHQvMg"


def unpack(fixture, directory):
    with tarfile.open(fixture) as archive:
        archive.extraction_filter = lambda member, _: member  # It is trusted; some Pythons warn unless told.
        archive.extractall(directory)


def test_a_directory_of_format_1(tmp_path):
    unpack(DIRECTORY_V1, tmp_path)
    cluster = Cluster(tmp_path, 1)
    try:
        node = cluster[0].start("--listen", cluster[0].address, bare=True)
        wait_until(lambda: node.http.get("/healthz").is_success)  # Without the other two, it is never ready.
        assert [member["name"] for member in node.status()["members"]] == ["n1", "n2", "n3"]
        assert [node.member("n1")[count] for count in ("keys", "bytes", "hints")] == [3203, 280887, 1]
        plain, expiring, siblings, hinted, deleted, empty = (
            node.http.get(f"/v1/local/{key}")
            for key in ("plain", "expiring", "siblings", "hinted", "many/0", "many/3199")
        )
        assert (plain.content, plain.headers["Content-Type"]) == (b"\x00\xff", "image/png")
        assert expiring.headers["KV-Expires"] == "2122-01-19T01:51:17.832Z"
        assert [b64decode(sibling["value"]) for sibling in siblings.json()["siblings"]] == [b"one", b"two"]
        assert (hinted.content, deleted.status_code, empty.status_code) == (b"h", 404, 200)

        node.http.put("/v1/kv/plain?w=1", content=b"new", headers={"KV-Context": CONTEXT_OF_PLAIN})
        assert node.http.get("/v1/local/plain").content == b"new"
    finally:
        cluster.close()


def test_a_cluster_of_format_2(tmp_path):
    unpack(CLUSTER_V2, tmp_path)
    with Cluster(tmp_path) as (first, _, third):
        http = third.http
        wait_until(lambda: third.status()["level"] == 3 and http.get("/v1/local/watched").content == b"h")
        assert [(it["keys"], it["damage"]) for it in first.status()["members"]] == [(305, None)] * 3
        plain, expiring, released, siblings = (
            http.get(f"/v1/kv/{key}") for key in ("plain", "expiring", "released", "siblings")
        )
        assert (plain.content, plain.headers["ETag"]) == (b"\x00\xff", '"345e47b971272f09"')
        assert (expiring.headers["KV-Expires"], released.status_code) == ("2122-01-22T22:54:28.654Z", 404)
        assert [b64decode(sibling["value"]) for sibling in siblings.json()["siblings"]] == [b"one", b"two"]
        rest = http.get("/v1/keys?prefix=many/&order=asc&cursor=Am1hbnkvMTAx").json()["keys"]
        assert rest == [f"many/{number:03}" for number in range(101, 300)]
        with http.stream(
            "GET", "/v1/watch?prefix=watched", headers={"Last-Event-ID": WATCH_CURSOR}
        ) as events:
            assert any('"key":"watched"' in line for line in islice(events.iter_lines(), 12))

        http.put("/v1/kv/siblings", content=b"merged", headers={"KV-Context": CONTEXT_OF_SIBLINGS})
        assert first.http.get("/v1/kv/siblings").content == b"merged"
        assert http.post("/v1/increment/counter").text == "42"
        http.delete("/v1/kv/created").raise_for_status()
        assert (
            int(http.put("/v1/kv/created", headers={"If-None-Match": "*"}).headers["KV-Fence"])
            > 4398046511105
        )


def test_a_cluster_of_format_3(tmp_path):
    unpack(CLUSTER_V3, tmp_path)
    with Cluster(tmp_path) as cluster, closing(Wire(cluster[0].url)) as wire:
        http = cluster[0].http
        wait_until(lambda: not any(node.metric("kvstore_unsettled_records") for node in cluster))
        bank = http.get("/v1/keys?prefix=bank/&values=true").json()["items"]
        balances = [int(b64decode(it["value"])) for it in bank]
        assert len(balances) == 24 and sum(balances) == 0
        assert http.post("/v1/increment/paid", headers={"Idempotency-Key": "order-17"}).text == "1"
        assert (http.get("/v1/kv/kept/0").text, http.get("/v1/kv/kept/0?snapshot=monday").text) == (
            "after",
            "before",
        )
        rest = http.get(
            "/v1/keys", params={"prefix": "kept/", "snapshot": "monday", "cursor": SNAPSHOT_CURSOR}
        )
        assert rest.json()["keys"] == ["kept/2", "kept/3", "kept/4"]
        odd = wire.Query(
            TableName="notes",
            IndexName="by_tag",
            KeyConditionExpression="tag = :tag",
            ExpressionAttributeValues={":tag": S("odd")},
        )
        assert sorted(it["n"]["N"] for it in odd["Items"]) == [N(10**30 + n)["N"] for n in range(1, 20, 2)]
