"""Locks in the Python clients: their order, and what cancellation, interrupts and forks do to them."""

import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvstore import AsyncClient, Client, ConditionFailed
from kvstore.client.awaiting import AsyncTransport
from kvstore.client.blocking import BlockingTransport
from kvstore.client.steps import no_answer
from tests.support.processes import ENVIRONMENT, wait_until


def tickets(client, name):
    return list(client.keys(f"locks/{name}#"))


def python(script, *arguments):
    return subprocess.run(
        [sys.executable, "-c", script, *arguments], env=ENVIRONMENT, capture_output=True, timeout=60
    )


def test_waiters_are_served_in_the_order_of_asking(client, key):
    served = []

    def take(number):
        with client.lock(key):
            served.append(number)

    with ThreadPoolExecutor(5) as pool:
        with client.lock(key):
            for number in range(5):
                pool.submit(take, number)
                wait_until(lambda count=number + 1: len(tickets(client, key)) == count, 10)
        take("the last holder")
    assert served == [0, 1, 2, 3, 4, "the last holder"]
    assert not list(client.keys(f"locks/{key}"))


@pytest.mark.parametrize("wait", [0, 30])
def test_dead_waiters_do_not_keep_a_free_lock(client, key, wait):
    client.put_many({f"locks/{key}#waiting/{n:012}-{n:016}": "" for n in range(30)}, ttl=2)
    with client.lock(key, wait=wait) as lease:
        assert not lease.lost


def test_a_holder_that_does_not_queue_is_kept_out_and_keeps_others_out(client, key):
    with client.lock(key), pytest.raises(ConditionFailed):
        client.put(f"locks/{key}", "curl", if_absent=True, ttl=60)
    client.put(f"locks/{key}", "curl", if_absent=True, ttl=60)
    with pytest.raises(ConditionFailed), client.lock(key, wait=0.2):
        pass
    assert list(client.keys(f"locks/{key}")) == [f"locks/{key}"]


def test_a_name_that_leaves_no_room_for_tickets_still_locks(client):
    name = "n" * 1018
    with client.lock(name), pytest.raises(ConditionFailed), client.lock(name, wait=0.2):
        pass


@pytest.mark.parametrize("method", ["PUT", "POST", "DELETE"])
@pytest.mark.parametrize("is_sent", [False, True])
async def test_a_lock_is_released_wherever_cancellation_strikes(
    cluster, client, key, monkeypatch, method, is_sent
):
    send, struck = AsyncTransport.send, []

    async def cancelling(self, url, request, timeout_s):
        reply = await send(self, url, request, timeout_s) if is_sent else None
        if request.method == method and not struck:
            struck.append(request)
            for _ in range(3):
                user.cancel()
                await asyncio.sleep(0.01)
        return reply or await send(self, url, request, timeout_s)

    async def use():
        async with awaiting.lock(key, ttl=60):
            pass

    monkeypatch.setattr(AsyncTransport, "send", cancelling)
    async with AsyncClient(cluster[0].url) as awaiting:
        user = asyncio.create_task(use())
        await asyncio.wait([user])
    assert user.cancelled() and not list(client.keys(f"locks/{key}"))


INTERRUPTED = """
import os, signal, sys, time, kvstore
from kvstore.client.blocking import BlockingTransport
send = BlockingTransport.send

def interrupting(self, url, request, timeout_s):
    reply = send(self, url, request, timeout_s)
    if request.method == "PUT":
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.1)
    return reply

signal.signal(signal.SIGINT, signal.default_int_handler)
BlockingTransport.send = interrupting
with kvstore.Client(sys.argv[1]).lock(sys.argv[2], ttl=60):
    time.sleep(30)
"""


def test_ctrl_c_while_a_lock_is_being_granted_releases_it(cluster, client, key):
    assert b"KeyboardInterrupt" in python(INTERRUPTED, cluster[0].url, key).stderr
    assert client.get(f"locks/{key}") is None


FORKING = """
import os, sys, kvstore
client, (readable, writable) = kvstore.Client(sys.argv[1]), os.pipe()
with client.lock(sys.argv[2], ttl=60) as lease:
    if not os.fork():
        sys.exit()
    os.wait()
    print("held:", client.get("locks/" + sys.argv[2]) is not None, flush=True)
    if not os.fork():
        os.read(readable, 1)
        print("lost in the child:", lease.lost, flush=True)
        os._exit(0)
os.write(writable, b"x")
os.wait()
"""


def test_a_forked_child_leaves_the_lock_to_its_parent_and_sees_its_release(cluster, key):
    assert python(FORKING, cluster[0].url, key).stdout == b"held: True\nlost in the child: True\n"


def test_a_request_that_is_granted_after_its_sender_has_gone_blocks_only_briefly(cluster, key, monkeypatch):
    send, delayed = BlockingTransport.send, []

    def delaying(self, url, request, timeout_s):
        if "If-None-Match" in request.headers and not delayed:
            delayed.append(request)
            raise no_answer(url, TimeoutError())
        return send(self, url, request, timeout_s)

    monkeypatch.setattr(BlockingTransport, "send", delaying)
    with Client(cluster[0].url) as client:
        with client.lock(key, ttl=3600):
            pass
        cluster[0].http.put(delayed[0].target, headers={"If-None-Match": "*"}).raise_for_status()
        with client.lock(key, wait=15) as lease:
            assert not lease.lost


def test_a_grant_whose_extension_got_no_answer_does_not_block_those_ahead(cluster, client, key, monkeypatch):
    send, is_silent = BlockingTransport.send, True

    def losing_answers(self, url, request, timeout_s):
        nonlocal is_silent
        reply = send(self, url, request, timeout_s)
        if request.method == "POST" and is_silent:
            cluster[0].http.put(f"/v1/kv/locks/{key}%23waiting/{0:012}-{0:016}?ttl=60").raise_for_status()
            raise no_answer(url, TimeoutError())
        is_silent &= request.method != "DELETE"
        return reply

    def take():
        with client.lock(key, ttl=3600, wait=60):
            pass

    monkeypatch.setattr(BlockingTransport, "send", losing_answers)
    monkeypatch.setattr("kvstore.client.locks.RETRY_S_MAX", 0)
    with ThreadPoolExecutor(1) as pool:
        taken = pool.submit(take)
        wait_until(lambda: len(tickets(client, key)) == 2 and client.get(f"locks/{key}") is None, 15)
        client.delete(tickets(client, key)[0])
        taken.result()


def test_a_lease_runs_out_while_the_machine_is_suspended(client, key, monkeypatch):
    with client.lock(key, ttl=20) as lease:
        read, running = time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
        monkeypatch.setattr(time, "clock_gettime", lambda clock: read(clock) + 25 * (clock == running))
        assert lease.lost
