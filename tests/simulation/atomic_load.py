"""Clients of a random run that mix default reads, overwrites and deletes with atomic operations."""

import asyncio
from math import inf

from kvstore.model.changes import Check, Condition, Effect, Increment, Remove, Replace, Touch
from kvstore.model.grants import EVERYTHING
from kvstore.model.problems import Problem
from kvstore.replication.writes import Written
from kvstore.service.requests import Apply, Delete, Get, Put
from tests.simulation.retries import write_with_retries
from tests.support.linearizability import ABSENT, PRESENT
from tests.support.serializability import TransactionHistory

PREFIX = "atomic/"
CALLS_PER_KEY = 24  # Keeps the checker quick.
TTLS_S = [1, 1, 900]


def start(node, call, tag, attempt=None):
    return node.keys.start(EVERYTHING, request_for(call, tag, attempt))


def request_for(call, tag, attempt):
    key, condition = call.key, None
    ttl_ms = call.ttl_s if call.ttl_s in (None, "keep") else 1000 * call.ttl_s
    if call.condition is not None:
        conditions = {ABSENT: Condition(if_none_match="*"), PRESENT: Condition("*")}
        condition = conditions.get(call.condition) or Condition([tag])
    match call.kind:
        case "get":
            return Get(key)
        case "check":
            return Apply(key, Check(condition=condition))
        case "put" if condition or ttl_ms == "keep":
            return Apply(key, Replace(b"%d" % call.value, ttl_ms, condition=condition), attempt=attempt)
        case "put":
            return Put(key, b"%d" % call.value, attempt=attempt, ttl_ms=ttl_ms)
        case "delete" if condition:
            return Apply(key, Remove(condition=condition), attempt=attempt)
        case "delete":
            return Delete(key, attempt=attempt)
        case "increment":
            return Apply(key, Increment() if call.most == inf else Increment(most=call.most))
        case "touch":
            return Apply(key, Touch(ttl_ms or None, condition=condition))


def facts_of(outcome):
    """What a history notes of a reading or an effect."""
    version = outcome.versions[0] if outcome.versions else None
    return {
        "done": not (isinstance(outcome, Effect) and outcome.is_refused),
        "result": int(version.value) if version and version.value else None,
        "etag": version and str(version.tag),
        "fence": getattr(outcome, "fence", 0),
    }


class AtomicLoad:
    def __init__(self, world, paths):
        self._world, self._rng, self._paths = world, world.rng, paths
        self.history = TransactionHistory(lambda: world.now)
        self.keys = {}
        self.unchecked_keys = []  # Of races that keep no history here.
        self.ending = False
        self.is_paused = False  # For a race that other ballots and prepares would spoil.
        self._requests = []

    async def client(self):
        while not self.ending:
            await asyncio.sleep(self._rng.expovariate(5))
            key = f"{PREFIX}{len(self._requests) // CALLS_PER_KEY}"
            for _ in range(
                self._rng.choice([1, 1, 2, 3]) if self._world.members() and not self.is_paused else 0
            ):
                self._requests.append(asyncio.ensure_future(self.request(key)))
            if self._requests:
                await asyncio.wait(self._requests[-1:], timeout=0.2)

    async def finish(self):
        await asyncio.gather(*self._requests)

    async def read_all(self):
        for key in list(self.keys):
            await self.send(self._rng.choice(self._world.members()), "get", key)

    def send(self, machine, kind, key, **details):
        return self._perform(machine, self.history.begin(kind, key, **details), None)

    def run_at(self, machine, call, tag):
        """As if the machine took every owner before it for silent."""
        return self._perform(machine, call, tag, here=True)

    async def write_with_retries(self, machine, kind, key):
        def send(machine, call, attempt):
            return machine.call(lambda node: start(node, call, None, attempt).result())

        self.keys[key], history = None, self.history
        if ended := await write_with_retries(
            self._world, machine, history, lambda: history.begin(kind, key), send
        ):
            call, written = ended
            history.answered(call, etag=str(written.tag) if kind == "put" else None)
            self._paths["a write that was tried again"] += any(it.latest < inf for it in history.calls)
        await asyncio.sleep(0.0001)

    async def request(self, key):
        await asyncio.sleep(0.004 * self._rng.random())
        members = self._world.members()
        if members and self._rng.random() < 0.06:
            await self.write_with_retries(self._rng.choice(members), self._rng.choice(["put", "delete"]), key)
        elif members:
            await self._perform(self._rng.choice(members), *self.history.random_call(self._rng, key, TTLS_S))

    async def _perform(self, machine, call, tag, *, here=False):
        async def run(node):
            router = node.keys._atomics
            if here:
                router.start = node.proposer.start
            try:
                operation = start(node, call, tag and int(tag))
            finally:
                vars(router).pop("start", None)
            outcome = await operation.ended()
            is_refused = isinstance(outcome, Problem) and not outcome.facts.get(
                "maybe_applied", call.is_plain
            )
            return None if is_refused else outcome

        self.keys[call.key] = None
        try:
            outcome = await machine.call(run)
        except Problem:
            self._paths["an atomic write left open"] += call.kind != "get" and not call.is_plain
            return call
        if outcome is None:
            self.history.not_applied(call)
        elif isinstance(outcome, Written):
            self.history.answered(call, etag=str(outcome.tag) if call.kind == "put" else None)
        else:
            self.history.answered(call, **facts_of(outcome))
        await asyncio.sleep(0.0001)  # So that the history shows what follows as later.
        return call
