"""Clients of a random run that mix atomic operations with strict overwrites and deletes."""

import asyncio
from math import inf

from kvstore.model.atomic import Condition, Effect
from kvstore.model.grants import EVERYTHING
from kvstore.model.problems import NotImplementedYet, Problem
from kvstore.requests.quorum import LINEARIZABLE, STRICT
from kvstore.requests.writes import Written
from tests.support.linearizability import ABSENT, PRESENT, AtomicHistory

PREFIX = "atomic/"
CALLS_PER_KEY = 24  # Keeps the checker quick.
TTLS_S = [1, 1, 900]


def start(service, call, tag):
    key, condition = call.key, None
    if call.condition is not None:
        conditions = {ABSENT: Condition(if_none_match="*"), PRESENT: Condition("*")}
        condition = conditions.get(call.condition) or Condition([tag])
    match call.kind:
        case "get" | "peek":
            return service.get(EVERYTHING, key, LINEARIZABLE if call.kind == "get" else STRICT)
        case "put":
            version = service.version(b"%d" % call.value)
            return service.put(EVERYTHING, key, version, STRICT, ttl=call.ttl_s, condition=condition)
        case "delete":
            return service.delete(EVERYTHING, key, STRICT, condition=condition)
        case "increment":
            return service.increment(EVERYTHING, key, most=None if call.most == inf else call.most)
        case "touch":
            return service.touch(EVERYTHING, key, call.ttl_s or "none", condition=condition)


class AtomicLoad:
    def __init__(self, world, paths):
        self._world, self._rng, self._paths = world, world.rng, paths
        self.history = AtomicHistory(lambda: world.now)
        self.keys = {}
        self.unchecked_keys = []  # Of races that keep no history here.
        self.ending = False
        self._requests = []

    async def client(self):
        while not self.ending:
            await asyncio.sleep(self._rng.expovariate(5))
            key = f"{PREFIX}{len(self._requests) // CALLS_PER_KEY}"
            for _ in range(self._rng.choice([1, 1, 2, 3]) if self._world.members() else 0):
                self._requests.append(asyncio.ensure_future(self._request(key)))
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

    async def _request(self, key):
        await asyncio.sleep(0.004 * self._rng.random())
        if members := self._world.members():
            await self._perform(self._rng.choice(members), *self.history.random_call(self._rng, key, TTLS_S))

    async def _perform(self, machine, call, tag, *, here=False):
        async def run(node):
            if node.membership.topology.level < 2:
                raise NotImplementedYet("nor are plain writes ordered against later atomic ones")
            router = node.service._atomics
            if here:
                router._owner_for = lambda _: node.membership.me.id
            try:
                operation = start(node.service, call, tag and int(tag))
            finally:
                vars(router).pop("_owner_for", None)
            outcome = await operation.ended()
            is_refused = isinstance(outcome, Problem) and not call.is_plain
            return None if is_refused and not outcome.facts.get("maybe_applied") else outcome

        self.keys[call.key] = None
        try:
            outcome = await machine.call(run)
        except NotImplementedYet:
            outcome = None
        except Problem:
            self._paths["an atomic write left open"] += call.kind not in ("get", "peek") and not call.is_plain
            return call
        if outcome is None:
            self.history.not_applied(call)
        elif isinstance(outcome, Written):
            self.history.answered(call, etag=str(outcome.tag) if call.kind == "put" else None)
        else:
            version = outcome.versions[0] if outcome.versions else None
            self.history.answered(
                call,
                done=not (isinstance(outcome, Effect) and outcome.refusal),
                result=int(version.value) if version and version.value else None,
                etag=version and str(version.tag),
                fence=getattr(outcome, "fence", 0),
            )
        await asyncio.sleep(0.0001)  # So that the history shows what follows as later.
        return call
