"""A data directory that a release wrote opens whole. Add one for each new format, and never change one."""

import tarfile
from base64 import b64decode
from pathlib import Path

from tests.support.processes import Cluster, wait_until

# The first of three nodes, killed with a table, a log, a saved page of its tree and a hint on disk.
DIRECTORY_V1 = Path(__file__).parents[1] / "data" / "directory-v1.tar.xz"
CONTEXT_OF_PLAIN = "AQAABmN7NMaVMAMI92TpA9yFaSKDdPQpABw"


def test_a_directory_of_format_1(tmp_path):
    with tarfile.open(DIRECTORY_V1) as archive:
        archive.extraction_filter = lambda member, _: member  # It is trusted; some Pythons warn unless told.
        archive.extractall(tmp_path)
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
