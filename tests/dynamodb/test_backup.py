"""Tables in exports, imports and the command line."""

import gzip
import json
import re
from contextlib import closing
from pathlib import Path

import pytest

import kvstore.testing
from tests.support.dynamodb import N, S, Wire, all_pages, index
from tests.support.processes import kvstore as run
from tests.support.processes import wait_until

ITEMS = [{"pk": S(f"{number:03}"), "g": S("é\x9b"), "n": N("0." + "1" * 38)} for number in range(300)]


def lines_of(items, ending="\n"):
    return "".join(json.dumps({"Item": item}) + ending for item in items).encode()


def items_in(wire, table, **more):
    return sorted(all_pages(wire.Scan, TableName=table, **more), key=lambda item: item["pk"]["S"])


def test_the_folder_of_dynamodbs_export_is_imported_and_an_export_restores_it_elsewhere(
    cluster, wire, new_table, tmp_path
):
    table = new_table(GlobalSecondaryIndexes=[index("by_g", "g")], Tags=[{"Key": "team", "Value": "a"}])
    wire.UpdateTimeToLive(TableName=table, TimeToLiveSpecification={"Enabled": True, "AttributeName": "ends"})
    (data := tmp_path / "AWSDynamoDB" / "0169" / "data").mkdir(parents=True)
    (data.parent / "manifest-summary.json").write_text('{"version": "2020-06-30"}')
    (data / "a.json.gz").write_bytes(gzip.compress(lines_of(ITEMS[:280])))
    (data / "b.json.gz").write_bytes(gzip.compress(b""))
    (data / "c.json").write_bytes(b"\xef\xbb\xbf" + lines_of(ITEMS[280:], "\r\n") + b"\r\n")
    wire.PutItem(TableName=table, Item=ITEMS[0] | {"n": N(1)})
    imported = run("import", tmp_path, "--table", table, "--url", cluster[0].url)
    assert imported.stdout.startswith(b"imported 299 item(s); skipped 1 that exist"), imported.stderr
    expected, file = [ITEMS[0] | {"n": N(1)}, *ITEMS[1:]], tmp_path / "table.jsonl.zst"
    assert (
        b"300 item(s) of 1 table(s)" in run("export", file, "--table", table, "--url", cluster[1].url).stdout
    )

    with (
        kvstore.testing.cluster() as other,
        closing(Wire(other.url)) as restored,
        kvstore.Client(other.url) as client,
    ):
        client.put("plain", "key")
        assert run("import", file, "--url", other.url).returncode == 0
        assert items_in(restored, table) == expected == items_in(restored, table, IndexName="by_g")
        with kvstore.Client(cluster[0].url) as first:
            wait_until(lambda: client.tables()[0] in first.tables())
        assert run("tables", "--url", other.url).stdout.splitlines()[1].split()[:3] == [
            table.encode(),
            b"pk",
            b"300",
        ]
        printed = run("tables", table, "--url", other.url).stdout
        assert b"\\u009b" in printed and sorted(
            map(json.loads, printed.splitlines()), key=lambda it: it["Item"]["pk"]["S"]
        ) == [{"Item": it} for it in expected]
        whole = run("export", "-", "--url", other.url).stdout
        assert len(whole.splitlines()) == 1 + 1 + 1 + 300 + 1
        restored.DeleteTable(TableName=table)
        client.delete("plain")
        assert run("import", "-", "--table", table, "--url", other.url, stdin=whole).returncode == 0
        assert items_in(restored, table) == expected and client.get("plain") is None


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (lines_of([*ITEMS[:2], {"pk": N(1)}]), "line 3: .*Type mismatch for key pk"),
        (lines_of([*ITEMS[:2], ITEMS[0]]), "line 3: the key appears twice"),
        (gzip.compress(lines_of(ITEMS))[:-20], "damaged or cut off"),
        (lines_of(ITEMS[:2]).decode().encode("utf-16"), "line 1: this is not UTF-8"),
        (json.dumps({"Items": ITEMS[:2]}, indent=4).encode(), "line 1: .*aws dynamodb scan"),
    ],
    ids=["key", "twice", "cut off", "utf-16", "scan"],
)
def test_a_bad_file_names_its_line_and_changes_nothing(cluster, wire, new_table, content, complaint):
    table = new_table()
    result = run("import", "-", "--table", table, "--url", cluster[0].url, stdin=content)
    assert result.returncode == 1 and re.search(complaint, result.stderr.decode()), result.stderr
    assert items_in(wire, table) == []


def test_the_sample_of_version_3_is_read(cluster, wire):
    sample = Path(__file__).parents[1] / "data" / "export-v3.jsonl"  # Never change it: users have such files.
    assert run("import", sample, "--url", cluster[0].url).returncode == 0
    [item] = items_in(wire, "sample", IndexName="by_g")
    assert (item["pk"], item["n"], item["b"]) == (S("é"), ITEMS[0]["n"], {"B": "AP8="})
    assert wire.DescribeTimeToLive(TableName="sample")["TimeToLiveDescription"]["AttributeName"] == "ends"
    assert cluster[0].http.get("/v1/kv/v3/plain").text == "key"
