"""Conditional reads, long polls and watches, on real nodes."""

import asyncio
import os
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest

from kvstore.fronts.http.answers import Answer
from kvstore.fronts.http.shared_reads import SharedReads
from tests.support.api import batch, problem, put_op, until, watching
from tests.support.processes import Cluster, connect, memory_bytes, request_head, wait_until


def test_a_current_tag_gets_304(cluster):
    http = cluster[0].http
    tag = http.put("/v1/kv/conditional", content="a").headers["ETag"]
    for headers in ({}, {"Connection": "close"}):  # Both ways in.
        for asked, status in ((tag, 304), (f'"x", W/{tag}', 304), ("*", 304), ('"other"', 200)):
            answer = http.get("/v1/kv/conditional", headers={"If-None-Match": asked, **headers})
            assert (answer.status_code, answer.headers["ETag"]) == (status, tag)
    assert batch(http, {"op": "get", "key": "conditional", "if_none_match": tag})[0]["status"] == 304


@pytest.mark.parametrize(
    ("before", "change", "status"),
    [("", "PUT", 200), ("?ttl=60", "PUT", 200), ("?ttl=60", "DELETE", 404), ("?ttl=1", None, 404)],
)
def test_a_long_poll_ends_with_the_change(cluster, before, change, status):
    path = f"/v1/kv/polled/{change}{len(before)}"
    headers = {"If-None-Match": cluster[0].http.put(path + before).headers["ETag"]} if before else {}
    with ThreadPoolExecutor() as pool:
        poll = pool.submit(cluster[1].http.get, f"{path}?wait=300", headers=headers)
        wait_until(lambda: poll.done() or cluster[1].metric("kvstore_watchers"))
        if change:
            cluster[2].http.put(f"{path}/longer")
            assert not poll.done()
            cluster[2].http.request(change, path)
        assert poll.result().status_code == status


def test_a_long_poll_ends_when_its_time_is_up(cluster):
    http = cluster[0].http
    tag = http.put("/v1/kv/still").headers["ETag"]
    answer = http.get("/v1/kv/still?wait=0.3", headers={"If-None-Match": tag})
    assert answer.status_code == 304 and answer.elapsed.total_seconds() >= 0.29
    assert http.get("/v1/kv/never?wait=0.1").status_code == 404
    assert {problem(http.get(f"/v1/kv/still?wait={it}")) for it in ("301", "-1", "nan", "")} == {
        (400, "bad_request")
    }


def test_a_watch_gives_existing_keys_then_changes_and_resumes_elsewhere(cluster):
    http = cluster[0].http
    tag = http.put("/v1/kv/w/old", content="1").headers["ETag"]
    with watching(cluster[1], prefix="w/", initial="true") as blocks:
        old, ready = until(blocks, "ready")
        assert (old["data"]["key"], old["data"]["etag"], old["data"]["value"]) == ("w/old", tag, "MQ==")
        assert "id" not in old and ready["data"] == {} and ready["id"]
        batch(http, put_op("wx"), put_op("w/new"))
        seen = until(blocks, "put", "w/new")
    batch(
        http,
        {"op": "delete", "key": "w/old"},
        put_op("w/two", context="none"),
        put_op("w/two", context="none"),
    )
    with watching(
        cluster[2], {"Last-Event-ID": seen[-1]["id"]}, prefix="w/", initial="true", cursor="?"
    ) as blocks:
        seen += until(blocks, "ready")
    last = {event["data"].get("key"): event for event in seen}
    assert set(last) == {"w/new", "w/old", "w/two", None}
    assert last["w/old"]["event"] == "delete" and len(last["w/two"]["data"]["siblings"]) == 2


def test_a_watcher_that_hangs_up_is_forgotten(cluster):
    with watching(cluster[0], prefix="gone/") as blocks:
        until(blocks, "ready")
        assert cluster[0].metric("kvstore_watchers")
    wait_until(lambda: not cluster[0].metric("kvstore_watchers"), 10)


def test_a_cursor_that_cannot_be_honoured_is_refused(cluster, tmp_path):
    with Cluster(tmp_path, 1, ["--change-retention", "1s"]) as (lone,):
        with watching(lone) as blocks:
            cursor = until(blocks, "ready")[0]["id"]
        lone.http.put("/v1/kv/k")

        def status():
            with lone.http.stream("GET", "/v1/watch", params={"cursor": cursor}) as answer:
                return answer.status_code

        wait_until(lambda: status() == 410)
        assert problem(cluster[0].http.get("/v1/watch", params={"cursor": cursor})) == (410, "cursor_expired")
        assert problem(lone.http.get("/v1/watch", params={"cursor": cursor[:-3]})) == (400, "bad_request")


@pytest.mark.slow
def test_slow_watchers_cost_bounded_memory_and_are_told_to_resume(tmp_path):
    with Cluster(tmp_path, 1) as (node,), watching(node, prefix="big/") as quick:
        until(quick, "ready")
        slow = [connect(node) for _ in range(40)]
        for connection in slow:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
            connection.sendall(request_head("GET", "/v1/watch?prefix=big/"))
        wait_until(lambda: node.metric("kvstore_watchers") == 41)
        before = memory_bytes(node)
        for index in range(120):
            node.http.put(f"/v1/kv/big/{index % 3}", content=bytes(256 << 10)).raise_for_status()
            until(quick, "put", f"big/{index % 3}")
        assert memory_bytes(node) - before < 150 << 20  # They are owed 1,600 MiB.
        assert b"retry: " in b"".join(iter(lambda: slow[0].recv(1 << 20), b""))[-100:]
        for connection in slow:
            connection.close()


@pytest.mark.slow
def test_a_node_that_is_cut_off_or_stopping_sends_watchers_on(tmp_path):
    with Cluster(tmp_path) as nodes:
        with watching(nodes[2]) as blocks:
            until(blocks, "ready")
            nodes[2].process.terminate()
            assert "retry" in list(blocks)[-1]
        with watching(nodes[0]) as blocks:
            until(blocks, "ready")
            nodes[1].kill()
            assert "retry" in list(blocks)[-1]
        with watching(nodes[0]) as blocks:
            assert ["retry" in block for block in blocks] == [True]


@pytest.mark.slow
def test_expired_values_free_their_space_while_a_member_is_down(tmp_path):
    with Cluster(tmp_path) as nodes:
        nodes[2].kill()
        for first in range(0, 640, 64):
            ops = [put_op(f"s/{first + at}", os.urandom(64 << 10), ttl=3) for at in range(64)]
            assert {result["status"] for result in batch(nodes[0].http, *ops)} == {204}
        assert nodes[0].metric("kvstore_hint_bytes") > 4 << 20
        started = time.monotonic()
        for node in nodes[:2]:
            wait_until(lambda node=node: node.metric("kvstore_disk_used_bytes") < 4 << 20, 60)
            assert node.metric("kvstore_keys") == 0
        print(f"freed after {time.monotonic() - started:.0f} s")
        assert nodes[0].http.get("/v1/export").json()["records"] == []
        nodes[2].start()
        joiner = nodes.new_node().start()
        nodes.wait_settled()
        assert 0 < joiner.metric("kvstore_transfer_received_bytes_total") < 100 << 10


@pytest.mark.slow
async def test_a_thousand_long_polls_of_one_key_all_get_a_large_value(cluster):
    node, path, value = cluster[1], "/v1/kv/awaited by many", os.urandom(1 << 20)
    headers = {"If-None-Match": node.http.put(path).headers["ETag"]}

    async def poll():
        async with session.get(f"{node.url}{path}?wait=60", headers=headers) as answer:
            return answer.status, await answer.read() == value

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        polls = asyncio.gather(*(poll() for _ in range(1000)))
        await asyncio.to_thread(wait_until, lambda: node.metric("kvstore_watchers") >= 1000)
        cluster[0].http.put(path, content=value).raise_for_status()
        assert Counter(await polls) == {(200, True): 1000}
    wait_until(lambda: node.metric("kvstore_held_bytes") == 0)


async def test_polls_share_only_a_read_that_started_after_they_asked():
    shared, reads, may_end = SharedReads(), [], asyncio.Event()

    async def read():
        reads.append(answer := Answer(200, {}, b"%d" % len(reads)))
        await may_end.wait()
        return answer

    polls = [asyncio.create_task(shared.answer("k", read)) for _ in range(5)]
    await asyncio.sleep(0)
    may_end.set()
    assert [answer.body for answer in await asyncio.gather(*polls)] == [b"0", b"1", b"1", b"1", b"1"]
