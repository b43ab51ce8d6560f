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
from kvstore.cli import export_file
from tests.support.processes import ENVIRONMENT, KVSTORE, Cluster, kvstore, wait_until

SAMPLE = Path(__file__).parents[1] / "data" / "export-v1.jsonl"  # Never change it: users have such files.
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
    return [line.record for line in export_file.read(BytesIO(content))]


def run(node, *arguments, **options):
    return kvstore(*arguments, "--url", node.url, **options)


def counts(node, *arguments, **options):
    done = run(node, *arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_keys_go_from_a_cluster_through_a_file_into_one_node(cluster, lone, target, tmp_path):
    random, saved = Random(1), tmp_path / "saved.jsonl"
    values = {f"trip/{number}/é": random.randbytes(number % 50) for number in range(1200)}
    with Client(cluster[0].url) as source:
        source.put_many(values, content_type="image/png", ttl=3600)
        source.put("trip/large", random.randbytes(4 << 20), content_encoding="gzip")
        for value in ("one", "two", "three"):
            source.put("trip/siblings", value, context=NO_CONTEXT, content_type=f"text/{value}")
        source.delete(values.popitem()[0])
        assert counts(cluster[1], "export", saved, "--prefix", "trip/") == {"exported": 1201}
        assert counts(lone, "import", saved) == {"imported": 1201, "skipped": 0, "expired": 0}
        for key in ("trip/7/é", "trip/large", "trip/siblings"):
            assert target.read(key).siblings == source.read(key).siblings
    assert {key: entry.value for key, entry in target.get_many(values).items()} == values
    assert records(run(lone, "export", "-").stdout) == records(saved.read_bytes())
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


def test_a_record_that_the_node_refuses_is_named_by_its_line(lone, target):
    done = run(lone, "import", "-", stdin=whole(*(line(f"k{n}") for n in range(1001)), line("k1000")))
    assert done.returncode == 1
    assert b"line 1003: the key appears twice" in done.stderr
    assert len(list(target.keys())) == 1000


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
        (whole(line()).replace(b'"version":1', b'"version":2'), "line 1: .* version 2"),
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
