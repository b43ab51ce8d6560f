"""What transactions promise besides their order: progress, fairness, and leaving nothing behind."""

import asyncio
from collections import Counter

import pytest

from kvstore.atomic.waiting import RECHECK_SHARE
from kvstore.model.changes import Check, Condition, Increment, Look, Remove, Replace
from kvstore.model.encoding import decode
from kvstore.model.key_spaces import is_ledger
from kvstore.model.problems import DiskFull, IdempotencyMismatch, NotImplementedYet, QuorumFailed
from kvstore.service.requests import Rerun, Transact
from kvstore.storage.disk import RECORDS, Room
from tests.simulation.steps import no_answer, through
from tests.simulation.transaction_load import transact
from tests.simulation.world import EVERY_OWNER, STRICT, scenario

TRANSFER = [("a", Increment(-1)), ("b", Increment(1))]
STEPS = ["Begin", "TakeLock", "validate", "Decide", "ResolveLock", "Finish"]


def run(machine, changes, around=None, **options):
    runner = through(machine, around) if around else transact
    return machine.call(lambda node: runner(node, Transact(changes, **options)))


async def values(machine, *keys):
    return [int(*(await machine.get(key, STRICT)).values) for key in keys]


async def leaving_locks(step, key, send):
    return no_answer() if step == "ResolveLock" else await send()


def leftovers(world):
    """Locks, and ledgers in any state."""
    held = [(key, decode(m.record(key))) for m in world.members() for key in m.stored_keys()]
    return [key for key, record in held if record.holder or is_ledger(key.encode())]


@pytest.mark.parametrize("has_arrived", [False, True])
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("fault", ["kill", "freeze"])
@scenario(seeds=2)
async def test_keys_are_free_within_two_seconds_of_their_coordinators_end(world, fault, step, has_arrived):
    victim, other, _ = world.rng.sample(await world.found(3), 3)
    await run(other, TRANSFER)
    struck = world.loop.create_future()

    async def around(name, key, send):
        outcome = await send() if name != step or has_arrived else None
        if name == step and not struck.done():
            victim.lose_power() if fault == "kill" else victim.loop.freeze()
            struck.set_result(world.now)
        return outcome or no_answer()

    request = asyncio.ensure_future(run(victim, TRANSFER, around))
    request.add_done_callback(lambda ended: ended.exception())
    struck_at = await struck
    found = await values(other, "a", "b")
    assert not (await run(other, TRANSFER)).is_refused
    assert world.now - struck_at < 2
    is_committed = STEPS.index(step) + has_arrived > STEPS.index("Decide")
    assert found == ([-2, 2] if is_committed else [-1, 1])


@scenario(seeds=2)
async def test_on_two_hot_keys_nobody_fails_and_nobody_starves(world):
    machines, commits = await world.found(3), Counter()

    async def client(number):
        while world.now < end:
            await run(machines[number % 3], TRANSFER[:: (-1) ** number])
            commits[number] += 1

    async def reader():
        while world.now < end:
            a, b = (await run(machines[0], [("a", Look()), ("b", Look())])).effects
            assert int(a.versions[0].value) == -int(b.versions[0].value)
            await machines[1].apply("a", Increment(0))
            await machines[2].get("b", STRICT)
            commits["reader"] += 1

    await run(machines[0], TRANSFER)
    end = world.now + 4
    await asyncio.gather(reader(), *map(client, range(12)))
    assert len(commits) == 13 and min(commits.values()) >= max(commits.values()) / 3
    assert await values(machines[0], "b") == [1 + sum(commits[number] for number in range(12))]


@scenario(seeds=5)
async def test_a_write_goes_on_at_once_if_the_lock_ends_while_it_is_being_proposed(world):
    await world.found(3)
    owner, waiting = world.owners("a")[0], []

    async def write():
        started = world.now
        await owner.apply("a", Increment(10))
        return world.now - started

    async def around(step, key, send):
        if (step, key) == ("ResolveLock", "a"):
            waiting.append(asyncio.ensure_future(write()))
            await asyncio.sleep(0.0001)  # Its prepare has then seen the lock.
        return await send()

    await run(owner, TRANSFER, around)
    assert await waiting[0] < RECHECK_SHARE * owner.settings.request_timeout_s / 2
    assert await values(owner, "a") == [9]


@scenario()
async def test_a_stream_of_overwrites_yields_to_a_transaction(world):
    machines, times_s = await world.found(3), []

    async def overwrite(machine):
        while not transactions.done():
            started = world.now
            await machine.put("a", b"0", quorum=STRICT)
            times_s.append(world.now - started)

    async def transfer():
        for _ in range(3):
            await asyncio.sleep(0.15)
            await run(machines[0], TRANSFER)

    transactions = asyncio.ensure_future(transfer())
    await asyncio.gather(transactions, *map(overwrite, machines * 4))
    assert await values(machines[0], "b") == [3] and 0.1 < max(times_s) < 0.15


@scenario()
async def test_a_client_that_keeps_reading_cannot_keep_a_key(world):
    machine, *_ = await world.found(3)
    await run(machine, [("a", Look())], rerun=Rerun("mine", 0, keep=True))
    started, waiter = world.now, asyncio.ensure_future(machine.apply("a", Increment()))
    while not waiter.done():
        await run(machine, [("a", Look())], rerun=Rerun("mine", 0, keep=True))
        await asyncio.sleep(0.1)
    assert not waiter.result().is_refused and 0.4 < world.now - started < 1


@scenario()
async def test_a_slow_transaction_outlasts_a_reader_at_its_second_attempt(world):
    machine, other, _ = await world.found(3)

    async def slowly(step, key, send):
        if step == "Decide":
            await asyncio.wait([asyncio.ensure_future(other.get("a", STRICT))], timeout=0.7)
        return await send()

    await run(machine, TRANSFER, slowly)
    assert machine.node.stats.transaction_retries == 1 and await values(other, "a") == [-1]


@scenario()
async def test_a_write_that_only_the_coordinator_has_causes_no_conflict(world):
    await world.found(4)
    for coordinator in world.owners("a"):
        await coordinator.put("a", b"0", quorum=EVERY_OWNER)
        others = [machine for machine in world.machines if machine is not coordinator]
        before = {machine: machine.record("a") for machine in world.owners("a") if machine in others}
        await coordinator.put("a", b"10", quorum=EVERY_OWNER)
        for machine, record in before.items():
            position = next(at for at in machine.disk.data if at[:1] == RECORDS and at[9:] == b"a")[1:]
            machine.node.records.apply([(position, machine.record("a"), record)])
        assert not (await run(coordinator, TRANSFER)).is_refused


@scenario()
async def test_a_transaction_that_does_not_commit_is_in_no_change_log(world):
    machines = await world.found(3)
    await machines[0].put("a", b"0", quorum=EVERY_OWNER)
    ends = [machine.node.records.changes.end for machine in machines]
    changes = [("a", Increment()), ("absent", Replace(b"")), ("b", Check(condition=Condition("*")))]
    assert (await run(machines[1], changes, request_id="refused")).is_refused
    await asyncio.sleep(0.1)
    assert [machine.node.records.changes.end for machine in machines] == ends
    await run(machines[1], changes[:2])
    await asyncio.sleep(0.1)
    logged = {key for _, keys in machines[0].node.records.changes.after(ends[0]) for key in keys}
    assert logged == {b"a", b"absent"}


@scenario(idempotency_window_s=5)
async def test_nothing_is_left_after_the_window_whoever_dies(world):
    first, second, third = await world.found(3)
    await run(first, TRANSFER)
    await run(first, TRANSFER, request_id="kept", once="name")
    await run(second, [("a", Increment(most=-5))], request_id="refused")
    await run(third, TRANSFER, leaving_locks, request_id="orphan")
    third.restart()
    await asyncio.sleep(1)
    assert first.node.sweeper.oldest_s > 0.5 and await first.keys() == ["a", "b"]
    assert (await run(first, TRANSFER, request_id="kept", once="name")).is_replayed
    with pytest.raises(IdempotencyMismatch):
        await run(first, TRANSFER[:1], request_id="kept")
    await world.until(lambda: not leftovers(world), 200, step_s=5)
    assert not any(m.node.records.unsettled or m.node.sweeper.oldest_s for m in world.machines)
    assert not (await run(first, TRANSFER, request_id="kept", once="name")).is_replayed
    assert await values(third, "b") == [4]


@scenario()
async def test_a_sloppy_read_settles_a_lock_if_it_can_and_answers_anyway(world):
    machines = await world.found(3)
    await machines[0].put("a", b"0", quorum=EVERY_OWNER)
    await run(machines[0], TRANSFER, leaving_locks)
    assert (await machines[1].get("a")).values == [b"-1"]
    await run(machines[0], TRANSFER, leaving_locks)
    for machine in machines:
        world.network.mute(machine, b"prepare_keys")
    answer = await machines[1].get("a")
    assert (answer.values, answer.strict) == ([b"-1"], False)
    with pytest.raises(QuorumFailed):
        await machines[1].get("a", STRICT)


@scenario()
async def test_on_full_disks_locks_end_repeats_are_answered_and_deletes_work(world):
    machines, changes = await world.found(3), [(key * 500, Replace(bytes(1000))) for key in "ab"]

    def fill(room):
        for machine in machines:
            machine.disk.room = lambda: room

    await run(machines[0], changes, leaving_locks, request_id="before")
    fill(Room.EXHAUSTED)
    await world.until(lambda: not any(machine.unsettled_keys() for machine in machines), 10)
    assert (await machines[1].get("a" * 500, STRICT)).values == [bytes(1000)]
    assert (await run(machines[1], changes, request_id="before")).is_replayed
    with pytest.raises(DiskFull):
        await run(machines[1], changes, request_id="after")
    fill(Room.IN_RESERVE)
    await run(machines[1], [(key, Remove()) for key, _ in changes], request_id="delete", once="delete")
    assert await machines[2].keys() == []


@scenario(hold_level=True)
async def test_transactions_wait_for_level_3(world):
    machine, *_ = await world.found(3)
    with pytest.raises(NotImplementedYet, match="level 3"):
        await run(machine, TRANSFER)
