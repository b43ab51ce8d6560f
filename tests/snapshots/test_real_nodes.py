"""Snapshots on RocksDB, through HTTP, the client and the command line."""

import asyncio
import shlex
from base64 import b64encode
from contextlib import closing
from datetime import UTC, datetime, timedelta
from random import Random

import pytest

import kvstore
from kvstore.storage.directory import claimed
from kvstore.storage.rocks import RocksDisk
from tests.support.dynamodb import N, S, Wire, all_pages, attribute_definitions, definition, index
from tests.support.processes import Cluster, wait_until
from tests.support.processes import kvstore as run

TOKENS = """
[[token]]
value = "admin-token-of-some-length"
role = "admin"
[[token]]
value = "reader-token-of-some-length"
role = "read"
prefix = "mine/"
"""


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("snapshots")) as running:
        yield running


@pytest.fixture
def client(nodes):
    with kvstore.Client(nodes[0].url) as connected:
        yield connected


@pytest.fixture
def command(nodes):
    return lambda *arguments, **options: run(*arguments, "--url", nodes[1].url, **options)


def held(client, prefix, **options):
    return {
        key: sorted((it.value, it.content_type, it.expires_at or "") for it in reading.siblings)
        for key, reading in client.items(prefix, **options)
    }


def test_a_restore_brings_back_siblings_and_deadlines_spares_locks_and_can_be_undone(client, command):
    client.put_many({f"shop/{number}": str(number) for number in range(700)} | {"shops": "old"})
    client.put("shop/typed", json=[1], ttl=3600)
    client.put("shop/brief", "gone by then", ttl=6)
    for value in "ab":
        client.put("shop/siblings", value, context=kvstore.NO_CONTEXT)
    client.put("locks/released", "then", ttl=3600)
    assert command("snapshot", "create", "shop").stdout == b"took the snapshot shop\n"
    before = held(client, "shop/", snapshot="shop")
    del before["shop/brief"]
    client.put_many(dict.fromkeys(["shops", "shop/new", "shop/typed", "shop/siblings", "shop/1"], "bad"))
    client.delete_many([*(f"shop/{number}" for number in range(0, 700, 2)), "locks/released"])
    client.put("locks/taken", "now", ttl=3600)
    wait_until(lambda: not client.get("shop/brief"))
    client.put("shop/brief", "bad")
    spoiled = held(client, "")

    assert command("get", "shop/0", "--snapshot", "shop").stdout == b"0"
    assert b"would bring back 350, change 3 and delete 2" in command(*restore("--dry-run")).stdout
    assert b"answer y" in command(*restore(), stdin=b"n\n").stderr
    assert b"no key starts with" in command(*restore("--yes", prefix="shpo/")).stderr
    assert b"no snapshot shpo" in command(*restore("--yes", name="shpo")).stderr
    assert b"change 0 and delete 0" in command(*restore("--yes", prefix="locks/")).stdout
    assert held(client, "") == spoiled

    restored = command(*restore(), stdin=b"y\n")
    assert held(client, "") == {key: it for key, it in spoiled.items() if "shop/" not in key} | before
    [undo] = [line for line in restored.stderr.decode().splitlines() if line.startswith("to undo")]
    assert command(*shlex.split(undo.partition("kvstore ")[2]), "--yes").returncode == 0
    assert held(client, "") == spoiled
    assert undo.split()[-2].encode() in command(*restore("--yes")).stderr.partition(b"begun before")[2]


def restore(*flags, name="shop", prefix="shop/"):
    return "snapshot", "restore", name, "--prefix", prefix, *flags


def test_an_export_holds_a_table_as_it_was_with_an_item_that_its_index_left_out(nodes, client, command):
    items = [{"pk": S("a"), "g": N(1)}, {"pk": S("b"), "g": S("text")}]
    with closing(Wire(nodes[2].url)) as wire:
        wire.CreateTable(**definition("notes"))
        for item in items:
            wire.PutItem(TableName="notes", Item=item)
        added = {"GlobalSecondaryIndexUpdates": [{"Create": index("by_g", "g")}]}
        wire.UpdateTable(TableName="notes", AttributeDefinitions=attribute_definitions({"g": "S"}), **added)
        client.create_snapshot("notes")
        wire.DeleteTable(TableName="notes")
        exported = command("export", "-", "--table", "notes", "--snapshot", "notes")
        assert command("import", "-", stdin=exported.stdout).returncode == 0
        assert sorted(all_pages(wire.Scan, TableName="notes"), key=str) == items
        assert all_pages(wire.Scan, TableName="notes", IndexName="by_g") == items[1:]


def test_the_pages_of_an_export_are_of_one_instant_on_every_node(nodes, client):
    client.put_many(dict.fromkeys(["paged/a", "paged/b", "paged/c"], "old"))
    first = client.export_page("paged/", limit=1)
    client.put_many(dict.fromkeys(["paged/b", "paged/bb"], "new"))
    rest = nodes[2].http.get("/v1/export", params={"prefix": "paged/", "cursor": first.cursor}).json()
    assert [(it["key"], it["siblings"][0]["value"]) for it in rest["records"]] == [
        (key, b64encode(b"old").decode()) for key in ("paged/b", "paged/c")
    ]
    assert len(client.export_page("paged/", consistent=False).records) == 4
    assert not [it for it in client.snapshots().snapshots if it.name.startswith("~")]


@pytest.mark.parametrize(
    ("method", "target", "body", "code"),
    [
        ("GET", "/v1/kv/k?snapshot=none", None, "snapshot_not_found"),
        ("GET", "/v1/keys?snapshot=none", None, "snapshot_not_found"),
        ("GET", "/v1/export?snapshot=none", None, "snapshot_not_found"),
        ("GET", "/v1/kv/k?snapshot=", None, "bad_request"),
        ("GET", "/v1/kv/k?snapshot=none&wait=1", None, "bad_request"),
        ("PUT", "/v1/kv/k?snapshot=none", None, "bad_request"),
        ("DELETE", "/v1/keys?prefix=k&snapshot=none", None, "bad_request"),
        ("GET", "/v1/keys?cursor=BQAAAAAAAAAAfmE.Ams", None, "cursor_expired"),
        ("GET", "/v1/keys?cursor=Ams&consistent=true", None, "bad_request"),
        ("DELETE", "/v1/snapshots?snapshot=shop", None, "bad_request"),
        ("POST", "/v1/admin/snapshot", {"name": "../up"}, "bad_request"),
        ("POST", "/v1/admin/drop-snapshot", {"name": "none"}, "snapshot_not_found"),
        ("POST", "/v1/admin/schedule-snapshots", {"every_s": 60}, "bad_request"),
        ("POST", "/v1/admin/restore", {"name": "none", "prefix": ""}, "bad_request"),
        ("POST", "/v1/admin/restore", {"name": "none", "prefix": "a", "all": True}, "bad_request"),
    ],
)
def test_a_wrong_request_is_refused(nodes, method, target, body, code):
    assert nodes[0].http.request(method, target, json=body).json()["code"] == code


def test_a_checkpoint_takes_little_outlasts_a_kill_is_checked_and_obeys_tokens(tmp_path):
    (tmp_path / "tokens").write_text(TOKENS)
    headers = {"Authorization": "Bearer admin-token-of-some-length"}
    with (
        Cluster(tmp_path, 1, ["--tokens-file", tmp_path / "tokens"], headers=headers) as lone,
        kvstore.Client(lone[0].url, token="admin-token-of-some-length", retry_for=0) as admin,
        kvstore.Client(lone[0].url, token="reader-token-of-some-length") as reader,
    ):
        admin.put_many({"mine/a": "a", "theirs": Random(0).randbytes(3 << 20)})
        taken = admin.create_snapshot("kept")
        [listed] = admin.snapshots().snapshots
        assert abs(taken.taken_at - datetime.now(UTC)) < timedelta(minutes=1)
        assert listed.readable and 0 < listed.bytes < 200_000
        admin.delete_prefix("", all=True)
        lone[0].kill()
        (half_made := lone[0].directory / "snapshots" / "0123456789abcdef.draft.tmp").mkdir()
        lone[0].start().wait_ready()
        assert not half_made.exists()
        assert list(reader.keys(snapshot="kept")) == ["mine/a"] and list(reader.keys(consistent=True)) == []
        for refused in (
            lambda: reader.get("theirs", snapshot="kept"),
            lambda: reader.table_page("any", snapshot="kept"),
            lambda: reader.create_snapshot(),
            lambda: reader.delete_snapshot("kept"),
            lambda: reader.restore_page("kept", prefix="mine/"),
        ):
            with pytest.raises(kvstore.AccessDenied):
                refused()
        wait_until(lambda: len(list((lone[0].directory / "snapshots").iterdir())) == 1)
        lone[0].kill()
        for log in lone[0].directory.glob("snapshots/*/*.log"):
            log.write_bytes(b"")
        lone[0].start().wait_ready()
        with pytest.raises(kvstore.Unavailable, match="cut short"):
            admin.get("mine/a", snapshot="kept")
        admin.delete_snapshot("kept")
        wait_until(lambda: not list((lone[0].directory / "snapshots").iterdir()))


async def test_tables_that_a_checkpoint_shares_are_rewritten_only_once_it_has_gone(tmp_path):
    def tables():
        return {path.name for path in tmp_path.glob("db/*.sst")}

    async def shrink():
        disk.write([(b"r1", None)])
        disk.note_live_bytes(0)
        await asyncio.sleep(0.3)

    with claimed(tmp_path) as directory, closing(RocksDisk(directory)) as disk:
        disk.write([(b"r%d" % number, Random(number).randbytes(1 << 20)) for number in range(2)])
        disk.note_live_bytes(2 << 20)
        await disk.checkpoints.prepare()
        disk.checkpoints.take(b"8 bytes.")
        await disk.checkpoints.seal(b"8 bytes.")
        shared = tables()
        await shrink()
        assert tables() == shared and (await disk.checkpoints.sizes()).total_bytes < 200_000
        await disk.checkpoints.drop(b"8 bytes.")
        await shrink()
        wait_until(lambda: not tables() & shared)


def test_the_schedule_is_set_shown_and_ended(client, command):
    assert command("snapshot", "schedule", "--every", "1h").returncode == 2
    assert command("snapshot", "schedule", "--every", "1h", "--keep", "24").returncode == 0
    wait_until(lambda: any(it.name.startswith("scheduled-") for it in client.snapshots().snapshots))
    assert b"every 1 hour, and the last 24" in command("snapshot", "list").stdout
    assert command("snapshot", "schedule", "--off").returncode == 0 and not client.snapshots().schedule
