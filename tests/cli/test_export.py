import gzip
import json
import os
import stat
import subprocess
from datetime import UTC, datetime
from io import BytesIO
from pathlib import Path
from random import Random

import pytest

from kvstore import NO_CONTEXT, Client
from kvstore.cli.backup import csv_file, export_file
from tests.support.processes import ENVIRONMENT, KVSTORE, Cluster, kvstore, wait_until

SAMPLE = Path(__file__).parents[1] / "data" / "export-v1.jsonl"  # Never change it: users have such files.
SAMPLE_2 = SAMPLE.with_name("export-v2.jsonl")
HEADER = b'{"format":"kvstore-export","version":1}\n'


@pytest.fixture(scope="module")
def lone(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("lone"), 1) as running:
        yield running[0]


@pytest.fixture
def target(lone):
    """A client of the lone node, which is left empty again."""
    with Client(lone.url) as client:
        yield client
        client.delete_many(client.keys())


def line(key="key", **sibling):
    return json.dumps({"key": key, "siblings": [{"value": "dg==", **sibling}]}).encode() + b"\n"


def whole(*lines):
    return HEADER + b"".join(lines) + b'{"count":%d}\n' % len(lines)


def records(content):
    lines = list(export_file.read(BytesIO(content)))
    for bad in (line for line in lines if isinstance(line, export_file.BadLine)):
        raise bad
    return [line.record for line in lines]


def run(node, *arguments, **options):
    return kvstore(*arguments, "--url", node.url, **options)


def counts(node, *arguments, **options):
    done = run(node, *arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_keys_go_from_a_cluster_through_a_file_into_one_node(cluster, lone, target, tmp_path):
    random, saved = Random(1), tmp_path / "saved.jsonl"
    values = {f"trip/{number}/é": random.randbytes(number % 50) for number in range(1200)}
    with Client(cluster[0].url) as source:
        source.put_many(values, content_type="image/png", ttl=3600)
        source.put("trip/large", random.randbytes(4 << 20), content_encoding="gzip")
        for value in ("one", "two", "three"):
            source.put("trip/siblings", value, context=NO_CONTEXT, content_type=f"text/{value}")
        source.delete(values.popitem()[0])
        assert counts(cluster[1], "export", saved, "--prefix", "trip/") == {
            "exported": 1201,
            "prefix": "trip/",
            "prefixes": ["trip/"],
        }
        assert counts(lone, "import", saved) == {"imported": 1201, "skipped": 0, "expired": 0}
        for key in ("trip/7/é", "trip/large", "trip/siblings"):
            assert target.read(key).siblings == source.read(key).siblings
    assert {key: entry.value for key, entry in target.get_many(values).items()} == values
    assert sorted(records(run(lone, "export", "-").stdout), key=lambda it: it.key) == records(
        saved.read_bytes()
    )
    assert list(tmp_path.iterdir()) == [saved]
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600


def test_the_first_version_of_the_format_still_opens(lone, target):
    assert counts(lone, "import", SAMPLE) == {"imported": 4, "skipped": 0, "expired": 1}
    assert (target.get("sample/greeting").text, target.get("sample/empty").value) == ("hello", b"")
    assert target.get("sample/greeting").content_type == "text/plain"
    binary = target.get("sample/café/鍵")
    assert (binary.value, binary.content_encoding) == (b"\x00\xff\xfe", "br")
    assert {sibling.text: sibling.expires_at for sibling in target.read("sample/cart").siblings} == {
        '["tea"]': None,
        '["milk"]': datetime(2126, 1, 1, tzinfo=UTC),
    }
    assert target.get("sample/expired") is None


def test_an_import_leaves_existing_keys_unless_told_and_can_be_repeated(lone, target):
    target.put("sample/greeting", "newer")
    assert counts(lone, "import", "-", stdin=SAMPLE.read_bytes())["skipped"] == 1
    assert counts(lone, "import", SAMPLE) == {"imported": 0, "skipped": 4, "expired": 1}
    assert target.get("sample/greeting").text == "newer"
    assert counts(lone, "import", SAMPLE, "--overwrite")["imported"] == 4
    assert target.get("sample/greeting").text == "hello"
    assert len(target.read("sample/cart").siblings) == 2


def test_a_cut_off_file_changes_nothing_and_a_pipe_saves_what_it_can(lone, target, tmp_path):
    cut = tmp_path / "cut.jsonl"
    cut.write_bytes(HEADER + line("a") + line("b") + line("c")[:-9])
    for done in (run(lone, "import", cut), run(lone, "import", cut, "--dry-run")):
        assert done.returncode == 1
        assert b"line 4: the export is cut off" in done.stderr
    assert not list(target.keys())
    done = run(lone, "import", "-", stdin=cut.read_bytes())
    assert done.returncode == 1
    assert b"2 key(s) were imported" in done.stderr
    assert sorted(target.keys()) == ["a", "b"]


def test_a_key_that_appears_twice_is_named_by_its_line(lone, target):
    done = run(lone, "import", "-", stdin=whole(*(line(f"k{n}") for n in range(1001)), line("k1000")))
    assert done.returncode == 1
    assert b"line 1003: the key appears twice" in done.stderr
    assert len(list(target.keys())) == 1001


def test_a_cut_at_any_byte_is_noticed():
    content = SAMPLE.read_bytes().rstrip()
    for length in range(len(content)):
        with pytest.raises(export_file.BadLine):
            records(content[:length])


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "line 1: the export is empty"),
        (line(), "line 1: an export starts with"),
        (whole(line()).replace(b'"version":1', b'"version":4'), "line 1: .* version 4"),
        (whole(line()).decode().encode("utf-16"), "line 1: this is not UTF-8"),
        (whole(line(), line().replace(b'"key",', b'"\xe9",')), "line 3: .*(UTF|utf)-8"),
        (whole(line(), b"{oops\n"), "line 3: JSON is malformed"),
        (whole(b'{"key":' + b"[" * 100_000 + b"\n"), "line 2"),
        (whole(line(), line("")), "line 3: a key is 1 to 1024 bytes"),
        (whole(line("a\tb")), "line 2: a key cannot"),
        (whole(line(value="*")), "line 2: Invalid base64"),
        (whole(line(expires="2030-01-01T00:00:00Z")), "line 2: .*unknown field `expires`"),
        (whole(line(expires_at="2030-01-01T00:00:00")), "line 2: .*no zone"),
        (whole(b'{"key":"key","siblings":[]}\n'), "line 2: .*at least one sibling"),
        (HEADER + line() + b'{"count":2}\n', "line 3: the closing count is 2, but 1"),
        (whole(line()) * 2, "line 4: more follows"),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_a_fault_is_named_with_its_line(content, complaint):
    with pytest.raises(export_file.BadLine, match=complaint):
        records(content)


def test_a_file_that_passed_through_an_editor_reads_the_same():
    content = SAMPLE.read_bytes()
    assert records(b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n\r\n")) == records(content)


def test_a_named_pipe_is_written_and_not_replaced(lone, target, tmp_path):
    target.put("key", "value")
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert counts(lone, "export", pipe) == {"exported": 1}
        assert [record.key for record in records(reader.read())] == ["key"]


def test_files_that_cannot_be_opened_give_one_line(lone, tmp_path):
    for command, status in (("export", 1), ("import", 2)):
        done = run(lone, command, tmp_path / "absent" / "file")
        assert (done.returncode, done.stderr.count(b"\n")) == (status, 1)
        assert b"No such file" in done.stderr


@pytest.mark.slow
def test_an_export_that_fails_or_is_stopped_leaves_the_earlier_file(tmp_path):
    (folder := tmp_path / "backups").mkdir()
    (saved := folder / "saved.jsonl").write_text("earlier")
    with Cluster(tmp_path, 2) as pair:
        pair[1].kill()
        assert run(pair[0], "export", saved, "--retry-for", "0s").returncode == 5
        command = [*KVSTORE, "export", saved, "--url", pair[0].url]
        with subprocess.Popen(command, env=ENVIRONMENT) as waiting:
            wait_until(lambda: list(folder.glob("*/partial")))
            waiting.terminate()
        assert waiting.returncode != 0
    assert list(folder.iterdir()) == [saved]
    assert saved.read_text() == "earlier"


def test_any_cut_and_any_changed_byte_of_version_2_is_refused():
    content = SAMPLE_2.read_bytes()
    assert records(content) == records(SAMPLE.read_bytes())
    assert records(b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n\r\n")) == records(content)
    for at, byte in enumerate(content.rstrip()):
        changed = (content[:at] + bytes([new]) + content[at + 1 :] for new in {byte ^ 1, *b" \n\r1"} - {byte})
        for damaged in (content[:at], *changed):
            with pytest.raises(export_file.BadLine):
                records(damaged)


@pytest.mark.parametrize(("suffix", "magic"), [(".gz", b"\x1f\x8b"), (".zst", b"\x28\xb5")])
def test_a_suffix_compresses_and_damage_changes_nothing(lone, target, tmp_path, suffix, magic):
    target.put_many({f"k{number}": Random(number).randbytes(20) for number in range(1500)})
    counts(lone, "export", saved := tmp_path / f"backup.jsonl{suffix}")
    assert target.delete_prefix("k") == 1500 and saved.read_bytes().startswith(magic)
    done = run(lone, "import", "-", stdin=saved.read_bytes()[:-200])
    assert (done.returncode, done.stderr.count(b"\n"), list(target.keys())) == (1, 1, [])
    assert counts(lone, "import", saved, "--prefix", "k14") == {
        "imported": 111,
        "skipped": 0,
        "expired": 0,
        "other_keys": 1389,
    }


def test_a_dry_run_reports_what_the_real_one_would_and_bad_lines_can_be_passed(lone, target, tmp_path):
    (path := tmp_path / "not-compressed.gz").write_bytes(
        whole(line("a"), line("a"), b"{oops\n", line("b", content_type="é"), line("c"))
    )
    assert run(lone, "import", path, "--dry-run").stderr == run(lone, "import", path).stderr != b""
    done = run(lone, "import", "-", "--skip-bad", "--json", stdin=gzip.compress(path.read_bytes()))
    assert json.loads(done.stdout)["bad"] == 3 and list(target.keys()) == ["a", "c"]
    assert [b"line %d" % number in done.stderr for number in (3, 4, 5)] == [True] * 3


TABLE = 'key,value,ttl\ncafé,"1,5; ""x""\nmore",60\nb,007,\n'


def rows(content, encoding="utf-8"):
    try:
        lines = list(csv_file.read(BytesIO(content) if isinstance(content, bytes) else content, encoding))
    except export_file.BadLine as bad:
        return str(bad)
    found = [
        (it.record.key, it.record.siblings[0].text, bool(it.record.siblings[0].expires_at))
        if isinstance(it, export_file.Line)
        else str(it)
        for it in lines
    ]
    return next((it for it in found if isinstance(it, str)), found)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TABLE, "utf-8"),
        ("\ufeff" + TABLE.replace("\n", "\r\n"), "utf-8"),
        (TABLE.replace("\n", "\r"), "cp1252"),
        ('sep=;\nKey;Value;TTL;\ncafé;"1,5; ""x""\nmore";60,00;\n;;;\nb;007;;', "utf-8"),
        ('ttl\tkey\tvalue\n60.0\tcafé\t"1,5; ""x""\nmore"\n\tb\t007\n', "utf-16"),
        (',,\nkey, value, ttl\ncafé, "1,5; ""x""\nmore", 60\nb, 007\n', "utf-8"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(text, encoding):
    assert rows(text.encode(encoding), encoding) == [("café", '1,5; "x"\nmore', True), ("b", "007", False)]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (TABLE.encode("cp1252"), "line 2: this is not utf-8 text"),
        (TABLE.encode("utf-16"), "line 1: this is not utf-8 text"),
        (b"Prices\n" + TABLE.encode(), "line 1: the first row must name"),
        (b"key,value,expires\na,b,1\n", "line 1: the first row must name"),
        (b"key,value\na,1,5\n", "line 2: a cell has no column"),
        (b"key;value;ttl\na;b;3.600\n", "line 2: the ttl '3.600'"),
        (b'key,value\na,b\nc,"d\n', "line 3: the table cannot be read"),
        (b"key,value\na\n", "line 2: the row has too few"),
        (b"key,value\nkey,value\n", "line 2: the names of the columns come again"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(content, complaint):
    assert rows(content).startswith(complaint)


def test_a_table_is_imported(lone, target):
    assert counts(lone, "import", "-", "--format", "csv", stdin=TABLE.encode())["imported"] == 2
    assert target.get("b").text == "007" and target.get("café").expires_at


def test_passing_bad_lines_does_not_hide_an_unread_rest(lone, target):
    done = run(lone, "import", "-", "--format", "csv", "--skip-bad", stdin=b'key,value\na,1\nb,"2\nc,3\n')
    assert (done.returncode, list(target.keys())) == (1, ["a"]) and b"not be read to its end" in done.stderr
