"""Narrow orders of events within a transaction, and between it and expiry, purges, mending and moves."""

import asyncio
from collections import Counter
from contextlib import aclosing, suppress

from kvstore.atomic.locks import ResolveLock, TakeLock
from kvstore.atomic.operation import Atomic
from kvstore.listing.pages import Listing
from kvstore.model.attempts import ClientAttempt
from kvstore.model.changes import Check, Condition, Increment, Remove, Replace
from kvstore.model.encoding import decode
from kvstore.model.grants import EVERYTHING
from kvstore.model.problems import Problem
from kvstore.model.versions import Holder
from kvstore.service.requests import Rerun, Transact
from kvstore.transactions.ledger import key_for
from tests.simulation.atomic_load import facts_of
from tests.simulation.atomic_races import LOST_S, raise_the_watermark
from tests.simulation.default_races import DefaultRaces
from tests.simulation.steps import no_answer, through
from tests.simulation.transaction_load import transact
from tests.simulation.world import STRICT
from tests.support.linearizability import ABSENT, PRESENT

# These work on a ring of any size.
STEP_RACES = [
    "overwrite_before_the_last_lock",
    "keys_that_take_turns",
    "write_skew",
    "commit_left_unresolved",
    "proposal_left_open",
    "proposal_before_the_last_lock",
    "lock_that_its_owners_lack",
    "holder_that_stalls",
    "lock_that_comes_late",
    "commit_without_an_answer",
    "repeat_beside_a_stalled_request",
    "condition_that_expires",
    "sibling_under_a_lock",
    "queue_behind_a_kept_lock",
    "lock_across_a_move",
]
PURGE_RACES = [
    "lock_under_a_purge",
    "proposal_under_a_purge",
    "lock_after_half_a_purge",
    "lock_from_the_past",
    "lock_above_an_unseen_overwrite",
]
TRANSACTION_RACES = [*STEP_RACES, *PURGE_RACES]


class TransactionRaces(DefaultRaces):
    """Part of `Races`. Each gets a key `a` and some of its owners, and makes a key `b` for itself."""

    async def overwrite_before_the_last_lock(self, a, machine, *_):
        """The transaction has read or locked `a`. Before it locks `b`, `a` is overwritten and `b` is read."""
        b, seen = a + "b", Counter()

        async def around(step, key, send):
            if (step, key) == ("TakeLock", b) and _is_first(seen, step):
                await asyncio.sleep(0.03)
                await self._call("put", a)
                await self._call("get", b)
            return await send()

        await self._transact(machine, around, (self._rng.choice(["get", "put"]), a), ("put", b))

    async def keys_that_take_turns(self, a, machine, *_):
        """One of the two keys always exists, yet each is absent whenever the transaction looks at it."""
        b, turn = a + "b", asyncio.Lock()

        async def around(step, key, send):
            if step not in ("read", "validate"):
                return await send()
            async with turn:
                await self._call("put", b if key == a else a)
                await self._call("delete", key)
                return await send()

        await self._call("put", a)
        kind, details = self._rng.choice([("get", {}), ("check", {"condition": PRESENT})])
        calls = [self._atomic.history.begin(kind, key, **details) for key in (a, b)]
        await self._transactions.run(machine, calls, runner=through(machine, around))

    async def write_skew(self, a, machine, *_):
        """Each of two transactions reads the key that the other writes, and they go in step."""
        b = a + "b"

        async def around(step, key, send):
            await asyncio.sleep(0.03 * (step in ("TakeLock", "validate", "Decide")))
            return await send()

        await self._transact(machine, None, ("put", a), ("put", b))
        await asyncio.gather(
            self._transact(machine, around, ("get", a), ("put", b)),
            self._transact(machine, around, ("get", b), ("put", a)),
        )

    async def commit_left_unresolved(self, a, machine, *_):
        """It is acknowledged, and its lock on `a` stays. Then one kind of request comes for that, or none."""
        if await self._transact(machine, _losing("ResolveLock", a), ("put", a), ("put", a + "b")):
            await self._come_for(a)

    async def proposal_left_open(self, a, machine, *_):
        """As `commit_left_unresolved`, for an atomic write whose commit is lost."""
        await self._create_without_a_commit(a, machine)
        await self._come_for(a)

    async def _create_without_a_commit(self, a, machine):
        """A proposer that is no owner leaves no trace of its commit."""
        proposer = next((m for m in self._world.members() if m not in self._world.owners(a)), machine)
        self._faults.disturb()
        self._network.mute(proposer, b"commit_keys")
        await self._at(proposer, "put", a, condition=ABSENT)
        await asyncio.sleep(0.1)
        self._faults.inflict("restart", proposer)
        self._network.muted.discard((proposer.address, b"commit_keys"))

    async def proposal_before_the_last_lock(self, a, machine, *_):
        """As `overwrite_before_the_last_lock`, with an increment whose commit is lost."""
        b, seen = a + "b", Counter()

        async def around(step, key, send):
            if (step, key) == ("TakeLock", b) and _is_first(seen, step):
                self._lose(lambda source, to, method: method == "commit_keys")
                await self._call("increment", a)
                await self._call("get", b)
            return await send()

        await self._transact(machine, around, ("get", a), ("put", b))
        self._faults.intercept(None)

    async def lock_that_its_owners_lack(self, a, machine, *_):
        """The locks are still only proposals when their transaction has committed."""
        self._faults.intercept(
            lambda _, __, frame: LOST_S * (b"commit_keys" in frame and a.encode() in frame)
        )
        await self._transact(machine, None, ("put", a), ("put", a + "b"))
        await asyncio.sleep(0.1)
        self._faults.intercept(None)
        await self._read_from_each_pair(a, *self._world.owners(a)[::-1] or [machine])

    async def _come_for(self, a):
        match self._rng.choice(["get", "increment", "sorted", "ring", "watch", "none"]):
            case "get" | "increment" as kind:
                await self._call(kind, a)
            case "sorted":
                await self._find(a, lambda node: _listed(node, Listing(a, values=True, is_sorted=True), a))
            case "ring":
                await self._find(a, lambda node: _listed(node, Listing(values=True), a))
            case "watch":
                await self._find(a, lambda node: _watched(node, a))

    async def holder_that_stalls(self, a, machine, *_):
        """Before its ledger is begun or before its commit, a reader loses patience with it."""
        stalls_at, seen = self._rng.choice(["Begin", "Decide"]), Counter()

        async def around(step, key, send):
            if step == stalls_at and _is_first(seen, step):
                await self._call("get", a)
            return await send()

        await self._transact(machine, around, ("put", a), ("put", a + "b"))

    async def lock_that_comes_late(self, a, machine, *_):
        """The first request for a lock is run only when a later one has been committed and resolved."""
        late = []

        async def around(step, key, send):
            if (step, key) == ("TakeLock", a) and not late:
                late.append(send)
                return no_answer()
            if step == "Finish" and late:
                await late[0]()
                await self._call("get", a)
            return await send()

        await self._transact(machine, around, ("increment", a), ("increment", a + "b"))
        await asyncio.sleep(0.8)

    async def commit_without_an_answer(self, a, machine, *_):
        """Meanwhile a sweeper may finish the transaction, and so delete its ledger."""
        seen = Counter()

        async def around(step, key, send):
            outcome = await send()
            if step != "Decide" or not _is_first(seen, step):
                return outcome
            if self._rng.random() < 0.5 and (holder := decode(self._world.owners(a)[0].record(a)).holder):
                await self._somewhere().call(lambda node: _settle(node, holder))
            return no_answer()

        await self._transact(machine, around, ("increment", a), ("increment", a + "b"))

    async def repeat_beside_a_stalled_request(self, a, machine, *_):
        """The repeat takes the ledger over. The first request tries to commit just before the repeat."""
        calls = [self._atomic.history.begin("increment", key) for key in (a, a + "b")]
        repeated, seen, repeats, is_at_commit = self._transactions.with_an_id(calls), Counter(), [], []

        async def of_the_repeat(step, key, send):
            if step == "Decide":
                is_at_commit.append(True)
                await asyncio.sleep(0.03)
            return await send()

        async def of_the_first(step, key, send):
            if step == "Decide" and _is_first(seen, step):
                work = self._transactions.repeat(machine, repeated, through(machine, of_the_repeat))
                repeats.append(self._faults.errand(work))
                while not (is_at_commit or repeats[0].done()):
                    await asyncio.wait(repeats, timeout=0.01)
            return await send()

        await self._transactions.repeat(machine, repeated, through(machine, of_the_first))

    async def condition_that_expires(self, a, machine, *_):
        """`a` is a lease. It runs out after it is read, and before the write that it guards is locked."""
        b, seen, locked_at = a + "b", Counter(), []

        async def around(step, key, send):
            if step == "TakeLock" and _is_first(seen, step):
                await asyncio.sleep(0.6)
                locked_at.append(self._world.now)
            return await send()

        self._atomic.unchecked_keys += a, b
        await machine.put(a, b"1", quorum=STRICT, ttl_s=1)
        expired_at = self._world.now + 1.01
        await asyncio.sleep(0.6)
        request = Transact([(a, Check(condition=Condition("*"))), (b, Replace(b"1"))])
        decision = await machine.call(lambda node: through(machine, around)(node, request))
        if not (decision.is_refused or self._clocks.jumps) and locked_at[0] > expired_at:
            self._transactions.reported.append(f"unserializable: {b} was written after {a} had expired")

    async def sibling_under_a_lock(self, a, machine, *_):
        """A write with a context comes between the validation and the commit. Both values must be kept."""
        seen, written = Counter(), []

        async def around(step, key, send):
            if step == "Decide" and _is_first(seen, step):
                written.append(await machine.put(a, b"2", "none", STRICT))
            return await send()

        self._atomic.unchecked_keys.append(a)
        await machine.call(lambda node: through(machine, around)(node, Transact([(a, Replace(b"1"))])))
        if written and seen["Decide"] == 1:  # A second attempt would have replaced the sibling.
            await self._expect(a, b"1", b"2")

    async def queue_behind_a_kept_lock(self, a, machine, *_):
        """An increment and a transaction share a proposal with the end of a lock whose dot is far ahead."""
        await self._call("put", a)
        for _ in range(3):
            calls = [self._atomic.history.begin("get", a)]
            await self._transactions.run(machine, calls, rerun=Rerun(a, 60, keep=True))
        await asyncio.gather(self._call("increment", a), self._transact(machine, None, ("increment", a)))

    async def lock_across_a_move(self, a, machine, *_):
        """The keys and the ledger get new owners while the locks of a commit cannot be resolved."""
        ledgers = []
        if await self._transact(machine, self._leaving_locks(ledgers, a), ("put", a), ("put", a + "b")):
            self._faults.inflict(self._rng.choice(["join", "hand_over_to_new_members"]), machine)
            await asyncio.sleep(3)
        self._faults.intercept(None)

    async def lock_under_a_purge(self, a, machine, *_):
        """A lock on an absent key is all that is stored of a commit, for longer than a purge takes."""
        if await self._transact(machine, self._leaving_locks([], a), ("put", a), ("put", a + "b")):
            await self._until(lambda: not machine.record(a), 7)
        self._faults.intercept(None)

    async def proposal_under_a_purge(self, a, machine, *_):
        """A proposal over a tombstone is all that is stored of a creation, for longer than a purge takes."""
        await self._call("delete", a)
        await self._create_without_a_commit(a, machine)
        self._faults.intercept(
            lambda _, __, frame: LOST_S * (a.encode() in frame and b"prepare_keys" in frame)
        )
        await self._until(lambda: not machine.record(a), 9)
        self._faults.intercept(None)

    async def lock_after_half_a_purge(self, a, first, second, third):
        """One owner misses a purge, and so keeps a tombstone or an ended lock that the others drop."""
        self._atomic.unchecked_keys.append(a)
        if third is self._world.owners(a)[0]:  # It leads the purge.
            first, third = third, first
        missed = []

        def is_lost(source, to, method):
            missed.extend([to] * (to is third and method == "purge"))
            return missed and third in (source, to)

        if self._rng.random() < 0.5:
            await first.delete(a, quorum=STRICT)
        else:  # The attempt that it cancels gives the purge something to prune.
            await first.put(a, b"0", "none", STRICT, attempt=ClientAttempt(1 << 59, 0, "call", 1))
            for _ in range(2):
                await first.call(lambda node: transact(node, Transact([(a, Increment(most=0))])))
        await asyncio.sleep(0.05)
        held = first.record(a)
        self._lose(is_lost)
        if await self._until(lambda: missed, 6) and first.record(a) == second.record(a) != held:
            runner = through(first, _losing("ResolveLock", a))
            decision = await first.call(lambda node: runner(node, Transact([(a, Increment())])))
            self._lose(lambda source, to, _: second in (source, to))
            await self._expect(a, decision.effects[0].versions[0].value, via=third)
        self._faults.intercept(None)

    async def lock_from_the_past(self, a, victim, other, _):
        """A directory has a lock whose write has been deleted and purged, while its ledger is still open."""
        ledgers, snapshots = [], []

        async def around(step, key, send):
            if step == "Decide":
                await asyncio.sleep(0.02)
                snapshots.append(self._faults.snapshot(victim))
            return await leaving_locks(step, key, send)

        leaving_locks = self._leaving_locks(ledgers, a + "b")
        if await self._transact(other, around, ("put", a), ("put", a + "b")):
            await self._call("delete", a)
            await asyncio.sleep(1.6)
            is_purged = await self._until(lambda: not any(m.record(a) for m in self._world.machines), 4)
            if is_purged and self._faults.restore(victim, snapshots[-1], is_copy=False):
                await self._until(lambda: not victim.mending, 6)
                self._faults.intercept(None)
                await self._read_from_each_pair(a, victim, other, _)
        self._faults.intercept(None)

    async def lock_above_an_unseen_overwrite(self, a, *_):
        """As `overwrite_below_the_watermark`, where the key is created by the second lock of a proposal."""
        (leader, reader, *_), seen = self._world.owners(a), Counter()

        def delay_of(source, to, method):
            return {"store_new": LOST_S if to is leader else 0.05, "accept_keys": 0.15}.get(method, 0)

        async def around(step, key, send):
            if step == "TakeLock" and _is_first(seen, step):
                self._delay_calls(delay_of)
                self._faults.errand(self._atomic.send(reader, "put", a))
                await asyncio.sleep(0.02)
                await leader.call(raise_the_watermark)
                self._faults.errand(read_later())
                sent = await asyncio.gather(leader.call(lambda node: _lock_and_abort(node, a)), send())
                return sent[1]
            return await send()

        async def read_later():
            await asyncio.sleep(0.06)
            self._lose(lambda source, to, method: to is leader and method in ("read_synced", "store_new"))
            await self._atomic.send(reader, "get", a)

        calls = [self._atomic.history.begin("put", a, condition=ABSENT)]
        await self._transactions.run(leader, calls, runner=through(leader, around))
        self._faults.intercept(None)

    def _leaving_locks(self, ledgers, key_left):
        """From the commit on, nobody reaches the ledger, and the coordinator leaves one lock in place."""

        def is_for_the_ledger(source, to, frame):
            return LOST_S * (b"prepare_keys" in frame and ledgers[0] in frame)

        async def around(step, key, send):
            if (step, key) == ("ResolveLock", key_left):
                return no_answer()
            outcome = await send()
            if step == "Decide":
                ledgers.append(key.encode())
                self._faults.intercept(is_for_the_ledger)
            return outcome

        return around

    def _somewhere(self):
        return self._rng.choice(self._world.members() or self._world.machines)

    def _call(self, kind, key):
        return self._atomic.send(self._somewhere(), kind, key)

    def _transact(self, machine, around, *operations):
        calls = [self._atomic.history.begin(kind, key) for kind, key in operations]
        return self._transactions.run(machine, calls, runner=through(machine, around) if around else transact)

    async def _find(self, key, search):
        """Note what a listing or a watch shows of a key that nobody is writing, as if it were a read."""
        call = self._atomic.history.begin("get", key)
        with suppress(Problem):
            self._atomic.history.answered(call, **facts_of(await self._somewhere().call(search)))

    async def _expect(self, key, *values, via=None):
        if (found := (await (via or self._somewhere()).get(key, STRICT)).values) != list(values):
            self._transactions.reported.append(f"lost: {key} has {found} after a commit, and not {values}")


class _Absent:
    versions = ()


def _is_first(seen, step):
    seen[step] += 1
    return seen[step] == 1


def _losing(lost_step, lost_key):
    async def around(step, key, send):
        return no_answer() if (step, key) == (lost_step, lost_key) else await send()

    return around


async def _lock_and_abort(node, key):
    """What is left of an attempt that its coordinator has given up."""
    for change in (TakeLock(Holder(0, 0, 1, key_for(), 0), Remove().packed(), 0), ResolveLock(1, False)):
        node.proposer.start(Atomic(key.encode(), STRICT, node.mesh.loop.time() + 0.3, change))


async def _settle(node, holder):
    node.coordinator.settler.settle_attempt(holder)
    await asyncio.sleep(0.1)


async def _listed(node, listing, key):
    found, cursor = {}, ""
    while cursor is not None:
        items, cursor = await node.service.page(EVERYTHING, listing, cursor, 1000)
        found.update(items)
    return found.get(key.encode(), _Absent)


async def _watched(node, key):
    found = {}
    async with aclosing(node.service.watch(EVERYTHING, key, initial=True, heartbeat_s=1)) as updates:
        async for update in updates:
            found.update((event.key, event) for event in update.events)
            if update.is_ready:
                break
    return found.get(key.encode(), _Absent)
