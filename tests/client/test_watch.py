"""Listing and watching through the clients and the command line."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing

import pytest

from kvstore import AsyncClient, Client, Rejected
from kvstore.client.routing import Router
from kvstore.client.steps import Reply
from kvstore.client.watches import Watch
from tests.support.processes import ENVIRONMENT, KVSTORE, Cluster, kvstore


def test_ranges_items_and_deleting_by_prefix(client, key):
    names = [f"{key}/{index:04}" for index in range(1100)]
    client.put_many({name: name for name in names})
    assert list(client.keys(key)) == names
    assert list(client.keys(key, order="desc", limit=1005)) == names[:-1006:-1]
    items = client.items(start=names[3], end=names[5])
    assert [(name, reading.siblings[0].text) for name, reading in items] == [(it, it) for it in names[3:5]]
    with pytest.raises(Rejected):
        client.delete_prefix("")
    assert client.delete_prefix(key) == 1100 and not list(client.keys(key))


def test_waiting_for_a_change(client, key):
    with pytest.raises(TimeoutError):
        client.wait_for_change(key, None, timeout=0.1)
    tag = client.put(key, "a").etag
    with ThreadPoolExecutor() as pool:
        change = pool.submit(client.wait_for_change, key, tag)
        client.put(key, "b")
        assert change.result().text == "b"


async def test_the_async_client_lists_and_watches(cluster, key):
    async with AsyncClient(cluster[0].url) as client:
        await client.put(f"{key}/a", "1")
        assert [name async for name, _ in client.items(key)] == [f"{key}/a"]
        async with aclosing(client.watch(key, initial=True)) as events:
            assert [(await anext(events)).value, (await anext(events)).type] == [b"1", "ready"]
            await client.delete(f"{key}/a")
            while (event := await anext(events)).type != "delete":
                assert event.value == b"1"
            assert event.key == f"{key}/a" and event.cursor


def test_a_watch_moves_on_from_a_node_that_is_killed(tmp_path):
    with Cluster(tmp_path) as nodes, Client(nodes[0].url) as client, closing(client.watch()) as events:
        assert next(events).type == "ready"
        nodes[0].kill()
        client.put("missed", "v")
        assert next(event for event in events if event.key == "missed").value == b"v"


def test_a_key_that_goes_while_the_existing_keys_are_sent_again_is_reported():
    watch = Watch(Router(["http://a"], dict, follow_ring=False, timeout_s=1), 1, "", None, True)
    fields = dict.fromkeys(("etag", "content_type", "content_encoding", "written_at", "expires_at"))

    def events_of(*keys, end=b""):
        steps = watch.connect()
        while not hasattr(next(steps), "url"):
            pass
        with pytest.raises(StopIteration):
            steps.send(Reply("http://a", 200, {}, b"", iter(())))
        data = [json.dumps({"key": key, "value": "", **fields}).encode() for key in keys]
        stream = b"".join(b"event: put\ndata: %b\n\n" % it for it in data) + end
        return [(it.type, it.key) for at in range(len(stream)) for it in watch.events_in(stream[at : at + 1])]

    assert events_of("a", "b", end=b"event: pu") == [("put", "a"), ("put", "b")]
    assert events_of("b", end=b"event: ready\ndata: {}\nid: x\n\n") == [
        ("put", "b"),
        ("delete", "a"),
        ("ready", ""),
    ]


def test_the_command_line_lists_watches_and_asks_before_it_deletes(cluster, client):
    url = ("--url", cluster[0].url)
    client.put_many({"cli-range/a": "1", "cli-range/b": "two\nlines", "cli-range/c": "3"})
    listed = kvstore("list", "cli-range/", "--end", "cli-range/c", "--order", "desc", "--values", *url)
    assert listed.stdout == b"cli-range/b\ttwo\\nlines\ncli-range/a\t1\n"
    command = [*KVSTORE, "watch", "cli-range/c", "--initial", *url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=ENVIRONMENT) as watcher:
        try:
            assert [next(watcher.stdout), next(watcher.stdout)] == [b"put\tcli-range/c\t3\n", b"ready\n"]
            assert kvstore("delete", "--prefix", "cli-range/", *url).returncode == 1
            assert (
                kvstore("delete", "--prefix", "cli-range/", *url, stdin=b"y\n").stdout
                == b"deleted 3 key(s)\n"
            )
            assert b"delete\tcli-range/c\n" in watcher.stdout
        finally:
            watcher.send_signal(signal.SIGTERM)
