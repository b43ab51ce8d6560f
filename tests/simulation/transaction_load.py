"""Clients of a random run that mix transactions and their repeats with all calls on single keys."""

import asyncio
from dataclasses import dataclass, field, replace
from math import inf

from kvstore.model.grants import EVERYTHING
from kvstore.model.problems import Problem
from kvstore.service.load import Share
from kvstore.service.requests import Rerun, Transact, change_of
from tests.simulation.atomic_load import TTLS_S, facts_of, request_for
from tests.support.linearizability import ABSENT, PRESENT

PREFIX = "tx/"
REQUESTS_PER_GROUP = 18  # Keeps the checker quick.


def transact(node, request):
    return node.service.transact(EVERYTHING, request, Share(node.service.load))


@dataclass
class Sent:
    """One request for a transaction. With no decision, it may or may not be in doubt."""

    start: float
    end: float = inf
    decision: object = None
    is_in_doubt: bool = True


@dataclass
class Repeated:
    """A transaction with a request id, and every time that it was sent."""

    calls: list
    request: Transact
    sent: list = field(default_factory=list)


class TransactionLoad:
    def __init__(self, world, atomic, clocks, paths):
        self._world, self._rng, self._clocks, self._paths = world, world.rng, clocks, paths
        self._atomic, self.history = atomic, atomic.history
        self.reported = []  # Violations that races have seen for themselves.
        self._repeated = []
        self._requests = []

    async def client(self):
        rng = self._rng
        while not self._atomic.ending:
            await asyncio.sleep(rng.expovariate(3))
            keys = [f"{PREFIX}{len(self._requests) // REQUESTS_PER_GROUP}/{name}" for name in "abc"]
            for _ in range(
                rng.choice([1, 2, 3]) if self._world.members() and not self._atomic.is_paused else 0
            ):
                work = self._atomic.request(rng.choice(keys)) if rng.random() < 0.4 else self._request(keys)
                self._requests.append(asyncio.ensure_future(work))
            if self._requests:
                await asyncio.wait(self._requests[-1:], timeout=0.2)

    async def finish(self):
        await asyncio.gather(*self._requests)

    async def run(self, machine, calls, tags=None, runner=transact, **options):
        """Returns the decision, or None. `runner` may hold up or lose the transaction's steps."""
        self.history.join(calls)
        sent = await self._send(machine, self._request_for(calls, tags or {}, **options), runner)
        if sent.decision and len(sent.decision.effects) != len(calls):
            self.reported.append(f"lost: the answer to {calls} was {sent.decision}")
        elif sent.decision:
            self._note(calls, sent.decision)
        elif not sent.is_in_doubt:
            for call in calls:
                self.history.not_applied(call)
        await asyncio.sleep(0.0001)  # So that the history shows what follows as later.
        return sent.decision

    def with_an_id(self, calls):
        """It has no put, since the history could not tell two writes of one value apart."""
        for call in calls:
            self.history.not_applied(call)
        request = self._request_for(calls, {}, request_id=f"request {len(self._repeated)}")
        self._repeated.append(Repeated(calls, request))
        return self._repeated[-1]

    async def repeat(self, machine, repeated, runner=transact):
        repeated.sent.append(await self._send(machine, repeated.request, runner))
        await asyncio.sleep(0.0001)

    def violations(self, watcher):
        """Call it once, before the history is checked: it enters the transactions that had an id."""
        found = [line for repeated in self._repeated for line in self._enter(repeated)]
        for key, value in watcher.shown_in_transactions:
            is_checked = key in self._atomic.keys
            if (
                is_checked
                and value >= 1000
                and value // 1000 * 1000 not in self.history.may_have_written(key)
            ):
                found.append(f"uncommitted: a watcher saw {value} for {key}")
        return found + self.reported

    async def _request(self, keys):
        rng, history = self._rng, self.history
        await asyncio.sleep(0.004 * rng.random())
        kind, some = rng.random(), rng.sample(keys, rng.choice([1, 2, 2, 2, 3]))
        if not (members := self._world.members()):
            return
        if kind < 0.15:
            await self.run(rng.choice(members), [history.begin("get", key) for key in keys])
        elif kind < 0.4:
            await self._repeat_at_random(self.with_an_id(list(map(self._call_for_an_id, some))))
        else:
            rerun = Rerun(str(rng.random()), rng.random(), keep=True) if kind < 0.5 else None
            if rerun:
                await self.run(rng.choice(members), [history.begin("get", key) for key in some], rerun=rerun)
            tags = dict(map(self._random_call, some))
            await self.run(rng.choice(members), list(tags), tags, rerun=rerun)

    def _random_call(self, key):
        call, tag = self.history.random_call(self._rng, key, TTLS_S)
        if call.kind == "get" and self._rng.random() < 0.3:
            call.kind, call.condition = "check", self._rng.choice([ABSENT, PRESENT])
        elif self._rng.random() < 0.5:  # Or nearly all would be refused.
            call.condition = None
        return call, tag

    def _call_for_an_id(self, key):
        kind = self._rng.choice(["increment", "increment", "increment", "get", "delete"])
        return self.history.begin(
            kind, key, condition=self._rng.choice([None, PRESENT]) if kind == "delete" else None
        )

    async def _repeat_at_random(self, repeated):
        for at_once in (self._rng.choice([1, 1, 3]), 1, 1):
            if members := self._world.members():
                await asyncio.gather(
                    *(self.repeat(self._rng.choice(members), repeated) for _ in range(at_once))
                )
            if any(sent.decision for sent in repeated.sent) and self._rng.random() < 0.6:
                return
            await asyncio.sleep(self._rng.choice([0, 0.3, 1.2]))

    def _request_for(self, calls, tags, **options):
        self._atomic.keys.update(dict.fromkeys(call.key for call in calls))
        requests = [request_for(call, int(tags.get(call) or 0), None) for call in calls]
        return Transact([(request.key, change_of(request)) for request in requests], **options)

    async def _send(self, machine, request, runner):
        async def run(node):
            try:
                sent.decision = await runner(node, request)
            except Problem as problem:
                sent.is_in_doubt = problem.facts.get("maybe_applied", False)

        sent = Sent(self._world.now)
        try:
            await machine.call(run)
        except Problem:
            sent.decision, sent.is_in_doubt = None, True
        sent.end = self._world.now
        self._paths["a transaction left open"] += sent.is_in_doubt and not sent.decision
        return sent

    def _note(self, calls, decision):
        for call, effect in zip(calls, decision.effects, strict=True):
            facts = facts_of(effect)
            is_shown = not decision.is_refused and call.kind != "check"
            self.history.answered(call, **facts if is_shown else {"done": facts["done"]})

    def _enter(self, repeated):
        """Within the window all its requests are one transaction. After it, each may be a new one."""
        sent, window_s = repeated.sent, self._world.machines[0].settings.idempotency_window_s
        if not sent:
            return
        start, doubts = (
            min(it.start for it in sent),
            [it for it in sent if it.is_in_doubt and not it.decision],
        )
        answered = sorted((it for it in sent if it.decision), key=lambda it: it.end)
        firsts = [it for it in answered if not it.decision.is_replayed]
        if max(it.end for it in sent) - start + self._clocks.error_s + 0.01 < window_s:
            if len(firsts) > 1 or any(it.decision.effects != answered[0].decision.effects for it in answered):
                yield f"twice: {repeated.request.request_id} got {[it.decision for it in answered]}"
            entries = [replace(it, start=start) for it in (answered or doubts)[:1]]
        else:
            self._paths["a repeat after the window"] += len(firsts) > 1
            entries = [*firsts, *doubts]
            for it in answered:
                if not any(
                    entry.decision and entry.decision.effects == it.decision.effects for entry in entries
                ):
                    entries.append(replace(it, start=start))
        for entry in entries:
            self.history.join(calls := [replace(call, start=entry.start) for call in repeated.calls])
            if entry.decision:
                self._note(calls, entry.decision)
                for call in calls:
                    call.end, call.etag = entry.end, None
