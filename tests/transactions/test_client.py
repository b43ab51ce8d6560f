"""Transactions in both clients and on the command line."""

import asyncio
import json
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from threading import Barrier

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvstore import (
    NO_CONTEXT,
    AlreadyCommitted,
    AsyncClient,
    Client,
    ConditionFailed,
    LeaseLost,
    OutcomeUnknown,
    Rejected,
    Siblings,
    TransactionConflict,
)
from kvstore.client import attempts, routing
from kvstore.client.steps import no_answer
from tests.support.processes import Cluster, kvstore


@pytest.fixture(scope="module")
def client(cluster):
    with Client([node.url for node in cluster]) as connected:
        yield connected


@pytest.fixture
def key(request):
    return lambda name: f"transact/{request.node.name}/{name}"


def losing_answers(client, monkeypatch, count):
    send, left = client._transport.send, [count]

    def lossy(url, request, timeout_s):
        reply = send(url, request, timeout_s)
        if request.writes and left[0]:
            left[0] -= 1
            raise no_answer(url, OSError("lost"))
        return reply

    monkeypatch.setattr(client._transport, "send", lossy)


def test_a_payment_commits_once_even_if_answers_are_lost(client, key, monkeypatch):
    def pay(tx):
        price = tx.get(key("price")).json()
        tx.increment(key("wallet"), -price, min=0)
        tx.put(key("order"), json={"item": "tea"}, if_absent=True)
        return price

    client.put(key("price"), json=450)
    client.put(key("wallet"), "1000")
    losing_answers(client, monkeypatch, 2)
    assert client.transact(pay, request_id=key("17")) == 450
    order = client.get(key("order"))
    assert (order.json(), order.content_type) == ({"item": "tea"}, "application/json")
    for again in (pay, lambda tx: tx.delete(key("order")), lambda tx: 1 / 0, lambda tx: None):
        with pytest.raises(AlreadyCommitted):
            client.transact(again, request_id=key("17"))
    with pytest.raises(ConditionFailed, match="order") as refused:
        client.transact(pay, request_id=key("18"))
    assert [it["status"] for it in refused.value.facts["results"]] == [424, 424, 412]
    client.delete(key("order"))
    assert client.transact(pay, request_id=key("18")) and client.get(key("wallet")).text == "100"


def test_the_outcome_is_unknown_only_after_retry_for(cluster, key, monkeypatch):
    with Client(cluster[0].url, retry_for=0.5) as client:
        losing_answers(client, monkeypatch, 10**6)
        started = time.monotonic()
        monkeypatch.setattr(attempts, "NUMBER_MAX", 1)
        with pytest.raises(OutcomeUnknown) as unknown:
            client.transact(lambda tx: tx.increment(key("a")), request_id=key("é"))
        assert unknown.value.facts["request_id"] == key("é")
        assert time.monotonic() - started >= 0.5 and client.get(key("a")).text == "1"


def test_a_client_that_was_frozen_for_long_repeats_nothing(cluster, key, monkeypatch):
    def send_and_freeze(url, request, timeout_s):
        reply = send(url, request, timeout_s)
        if request.writes:
            monkeypatch.setattr(routing, "uptime_s", lambda: math.inf)
            sent.append(url)
            raise no_answer(url, OSError("lost"))
        return reply

    with Client([node.url for node in cluster]) as client, pytest.raises(OutcomeUnknown):
        send, sent = client._transport.send, []
        monkeypatch.setattr(client._transport, "send", send_and_freeze)
        client.transact(lambda tx: tx.increment(key("a")))
    assert len(sent) == 1


@pytest.mark.parametrize("ending", ["return", "raise", "write"])
def test_a_function_never_ends_on_a_state_that_did_not_exist(client, key, ending):
    def audit(tx):
        first = tx.get(key("a")).json()
        if not sums:
            client.transact(lambda other: [other.increment(key("a"), -5), other.increment(key("b"), 5)])
        sums.append(first + tx.get(key("b")).json())
        if ending == "raise":
            raise LookupError(sums[-1])
        if ending == "write":
            tx.put(key("sum"), json=sums[-1])
        return sums[-1]

    sums = []
    client.put_many({key("a"): "10", key("b"): "10"})
    try:
        result = client.transact(audit)
    except LookupError as error:
        (result,) = error.args
    assert (sums, result) == ([25, 20], 20)
    assert ending != "write" or client.get(key("sum")).json() == 20
    assert not any(node["transactions"]["conflicts"] for node in client.status()["members"])


def test_a_deadline_that_was_read_is_guarded_like_the_value(client, key):
    def read_both(tx):
        runs.append(tx.get(key("session")).expires_at)
        if len(runs) == 1:
            client.transact(lambda other: [other.touch(key("session"), 900), other.put(key("plan"), "trial")])
        return runs[-1], tx.get(key("plan")).text

    runs = []
    client.put(key("session"), "")
    assert client.transact(read_both) == (client.get(key("session")).expires_at, "trial")


def test_a_function_cannot_go_on_after_siblings_or_an_earlier_commit(client, key):
    def carrying_on(name):
        def function(tx):
            with suppress(Siblings, AlreadyCommitted):
                tx.get(key(name))
            tx.put(key("siblings"), "merged") if name == "siblings" else None

        return function

    for value in "12":
        client.put(key("siblings"), value, context=NO_CONTEXT)
    with pytest.raises(Siblings):
        client.transact(carrying_on("siblings"))
    client.update(key("a"), lambda _: "1", request_id=key("id"))
    with pytest.raises(AlreadyCommitted):
        client.transact(carrying_on("a"), request_id=key("id"))
    assert len(client.read(key("siblings")).siblings) == 2


@pytest.mark.parametrize(
    "options",
    [{"by": 2.5}, {"by": Decimal(1)}, {"by": 1 << 70}, {"min": 9, "max": 5}, {"ttl": "60"}, {"ttl": 0.5}],
)
def test_a_bad_argument_is_refused_also_where_no_node_would_see_it(client, options):
    with pytest.raises(Rejected):
        client.transact(lambda tx: [tx.increment("transact/unseen", **options), tx.delete("transact/unseen")])


def test_a_request_id_holds_across_leases(client, key):
    with client.lock(key("lock")) as lease:
        assert [client.increment(key("a"), lease=lease, request_id=key("id")) for _ in range(2)] == [1, 1]
    with client.lock(key("lock")) as lease, pytest.raises(AlreadyCommitted):
        client.increment(key("a"), lease=lease, request_id=key("id"))


def test_a_request_id_holds_while_tokens_are_rotated_or_withdrawn(tmp_path, monkeypatch):
    def allow(*tokens):
        lines = (
            f'[[token]]\nvalue = "{it * 16}"\nrole = "admin"\nname = "{names.get(it, "")}"\n' for it in tokens
        )
        path.write_text("".join(lines))

    def send_and_lose(then):
        def lossy(url, request, timeout_s, send=client._transport.send):
            reply = send(url, request, timeout_s)
            if request.writes:
                monkeypatch.undo()
                then()
                raise no_answer(url, OSError("lost"))
            return reply

        monkeypatch.setattr(client._transport, "send", lossy)

    path, names, used = tmp_path / "tokens.toml", {"c": "shop", "d": "shop"}, ["a"]
    allow(*"abcd")
    with (
        Cluster(tmp_path, 1, ["--tokens-file", path], headers={"Authorization": f"Bearer {'a' * 16}"}) as (
            node,
        ),
        Client(node.url, token=lambda: used[-1] * 16, retry_for=3) as client,
    ):
        send_and_lose(lambda: used.append("b"))
        assert client.increment("k", request_id="1") == 1
        send_and_lose(lambda: [allow(*"acd"), node.reload()])
        with pytest.raises(OutcomeUnknown):
            client.increment("k", request_id="2")
        for token in "cd":
            used.append(token)
            assert client.increment("k", request_id="3") == 3


def test_a_function_that_always_loses_ends_in_a_conflict(cluster, key):
    with Client(cluster[0].url, retry_for=0.2) as client, pytest.raises(TransactionConflict):
        client.transact(
            lambda tx: [tx.get(key("a")), client.put(key("a"), "theirs"), tx.put(key("a"), "mine")]
        )


def test_slow_and_quick_clients_all_get_their_turn_at_two_hot_keys(client, key):
    def move(think_s):
        def both(tx):
            found = tx.get_many([key("a"), key("b")])
            time.sleep(think_s)
            for name, entry in found.items():
                tx.put(name, json=entry.json() + 1)

        done = 0
        together.wait(30)
        while (done < 3) if think_s else not (done and slow.done()):
            client.transact(both)
            done += 1
        return done

    client.put_many({key("a"): "0", key("b"): "0"})
    together = Barrier(7)
    with ThreadPoolExecutor(7) as threads:
        slow = threads.submit(move, 0.02)
        counts = [*threads.map(move, [0] * 6), slow.result()]
    assert {entry.json() for entry in client.get_many([key("a"), key("b")]).values()} == {sum(counts)}


WRITES = st.one_of(
    st.tuples(
        st.just("put"),
        st.tuples(st.sampled_from(["3", "x"])),
        st.sampled_from([{}, {"ttl": 900}, {"ttl": "keep"}, {"if_absent": True}, {"if_exists": True}]),
    ),
    st.just(("delete", (), {})),
    st.tuples(
        st.just("increment"), st.tuples(st.integers(-4, 4)), st.sampled_from([{}, {"min": 0}, {"ttl": 900}])
    ),
    st.tuples(st.just("touch"), st.tuples(st.sampled_from([900, None])), st.just({})),
    st.just(("get", (), {})),
)


@pytest.mark.slow
@settings(max_examples=150)
@given(stored=st.sampled_from([None, 900, "lasting"]), calls=st.lists(WRITES, min_size=1, max_size=4))
def test_writes_of_one_key_in_a_function_do_what_they_do_one_by_one(client, stored, calls):
    def shown(entry):
        return entry and (entry.value, entry.content_type, bool(entry.expires_at))

    def play(target, key):
        found = []
        for name, arguments, options in calls:
            result = getattr(target, name)(key, *arguments, **options)
            if name == "touch" and target is client and result is None:
                raise ConditionFailed("absent")
            found += [shown(result)] if name == "get" else []
        return found

    def outcome(key, run):
        client.put(key, "1", ttl=None if stored == "lasting" else stored) if stored else client.delete(key)
        try:
            return run(key), shown(client.get(key))
        except (ConditionFailed, Rejected):
            return "refused"

    together = outcome("transact/together", lambda key: client.transact(lambda tx: play(tx, key)))
    assert together == outcome("transact/apart", lambda key: play(client, key))


def test_a_holder_that_has_lost_its_lock_cannot_write(client, key):
    name = key("a")
    writes = [
        lambda lease: client.put(name, "5", lease=lease).etag,
        lambda lease: client.increment(name, lease=lease) == 6,
        lambda lease: client.touch(name, 900, lease=lease).expires_at,
        lambda lease: client.update(name, lambda old: old + b"0", lease=lease) == b"60",
        lambda lease: client.transact(lambda tx: [tx.require(lease), tx.increment(name)]),
        lambda lease: client.delete(name, lease=lease),
    ]
    with client.lock(key("lock")) as first:
        assert all(write(first) for write in writes) and client.touch(name, 9, lease=first) is None
        with pytest.raises(ConditionFailed) as refused:
            client.put(name, "1", if_exists=True, lease=first)
        assert not isinstance(refused.value, LeaseLost)
        client.delete(f"locks/{key('lock')}")  # As its deadline would, while the holder is frozen.
        with client.lock(key("lock")) as second:
            client.put(name, "7", lease=second)
            for write in writes:
                with pytest.raises(LeaseLost):
                    write(first)
    assert client.get(name).text == "7"


def test_writes_with_a_request_id_are_repeated_and_take_effect_once(client, key, monkeypatch):
    losing_answers(client, monkeypatch, 1)
    assert [client.increment(key("a"), request_id=key("é")) for _ in range(2)] == [1, 1]
    made = client.put(key("b"), json=None, if_absent=True, request_id=key("2"))
    client.delete(key("b"), request_id=key("3"))
    assert client.put(key("b"), json=None, if_absent=True, request_id=key("2")) == made and made.fence
    assert client.get(key("b")) is None
    with pytest.raises(Rejected) as mismatch:
        client.touch(key("a"), 9, request_id=key("é"))
    assert mismatch.value.code == "idempotency_mismatch"


def test_a_batch_has_every_operation_and_is_not_repeated_if_one_is_atomic(client, key, monkeypatch):
    results = client.batch(
        [
            {"op": "put", "key": key("a"), "json": 1, "ttl": timedelta(hours=1)},
            {"op": "increment", "key": key("a"), "by": 2},
            {"op": "put", "key": key("a"), "value": "x", "if_none_match": "*"},
            {"op": "get", "key": key("a"), "r": "all"},
        ]
    )
    assert [it["status"] for it in results] == [204, 200, 412, 200] and results[3]["value"] == b"3"
    losing_answers(client, monkeypatch, 1)
    with pytest.raises(OutcomeUnknown):
        client.batch([{"op": "increment", "key": key("a")}])
    assert client.get(key("a")).text == "4"


def test_mistakes_are_refused_before_anything_is_written(client, key):
    async def coroutine(tx):
        tx.put(key("a"), "")

    kept = client.transact(lambda tx: tx)
    with pytest.raises(RuntimeError):
        kept.put(key("a"), "")
    for mistake in (
        lambda: client.transact(coroutine),
        lambda: client.put(key("a")),
        lambda: client.put(key("a"), "", json=1),
        lambda: client.put(key("a"), "", lease=7),
        lambda: client.transact(lambda tx: tx.put(key("a"), "", if_match=None)),
        lambda: client.transaction([{"op": "put", "key": key("a"), "text": "", "if_match": None}]),
        lambda: client.transaction(
            [{"op": "delete", "key": key("a"), "if_match": "*", "if_expires_at": None}]
        ),
    ):
        with pytest.raises(TypeError):
            mistake()
    for value in "12":
        client.put(key("b"), value, context=NO_CONTEXT)
    with pytest.raises(Siblings):
        client.transact(lambda tx: [tx.put(key("a"), ""), tx.get(key("b"))])
    assert client.get(key("a")) is None


async def test_the_async_client_takes_both_kinds_of_function(cluster, key):
    async def add(tx):
        entry = await tx.get(key("a"))
        await tx.put(key("a"), json=entry.json() + 1)
        tx.increment(key("b"))

    async with AsyncClient(cluster[0].url) as client:
        await client.transact(lambda tx: tx.put(key("a"), json=0))
        await asyncio.gather(*(client.transact(add) for _ in range(8)))
        results = await client.transaction({"op": "get", "key": key(name)} for name in "ab")
    assert [it["value"] for it in results] == [b"8", b"8"]


@pytest.mark.slow
def test_the_command_runs_files_as_people_save_them(cluster, client, key, tmp_path):
    def run(*arguments, **options):
        return kvstore("transact", "--url", cluster[0].url, *arguments, **options)

    ops = [{"op": "increment", "key": key("é"), "max": 3}, {"op": "put", "key": key("b"), "value": "AP8="}]
    text, path = json.dumps({"ops": ops}, indent=1, ensure_ascii=False), tmp_path / "ops.json"
    for count, encoding in enumerate(["utf-8-sig", "utf-16"], 1):
        path.write_text(text, encoding, newline="\r\n")
        ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
        assert run(path, env=ascii_only).stdout.split()[7] == b"%d" % count
    assert len({run("--json", "--request-id", key("id"), stdin=text.encode()).stdout for _ in range(2)}) == 1
    assert (client.get(key("é")).text, client.get(key("b")).value) == ("3", b"\0\xff")
    refused = run("--json", stdin=text.encode())
    assert refused.returncode == 6 and [it["status"] for it in json.loads(refused.stdout)["results"]] == [
        412,
        424,
    ]
    for data, cause in {
        text.encode("latin-1"): b"not UTF-8",
        b'{"ops": [], "ops": []}': b"twice",
        b'{"ops": [\n{"op": "get",}]}': b"line 2",
        b'{"ops": [{"op": "put", "key": "k", "value": "text!"}]}': b"operation 0 is not base64",
        b'{"ops": [{"op": "put", "key": "k", "txet": ""}]}': b"txet",
    }.items():
        failed = run(stdin=data)
        assert failed.returncode and cause in failed.stderr and failed.stderr.count(b"\n") == 1
