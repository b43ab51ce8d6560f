"""The clients of a random run, and the history that they leave."""

import asyncio
from contextlib import suppress
from math import inf

from kvstore.model.problems import Problem
from kvstore.replication.quorum import ALL, LINEARIZABLE, MAJORITY, Quorum
from tests.simulation.retries import write_with_retries
from tests.support.history import NOTHING_SEEN, History

KEYS = ["cart/1", "cart/2", "cart/3", "plain/1", "plain/2", "plain/3", "mixed/1", "mixed/2"]
STILL_KEYS = [f"still/{index}" for index in range(8)]  # Written once, so nothing hides their loss.
SPARED_KEYS = ["plain/2", "plain/3"]  # Not written while a clock is wrong, which thus must not harm them.
SIZES = [MAJORITY] * 12 + [1, 1, ALL, 2, 3]


class Load:
    def __init__(self, world, invariants, clocks):
        self._world, self._rng = world, world.rng
        self._invariants, self._clocks = invariants, clocks
        self.history = History(lambda: world.now)
        self.history.ordered_by_clocks = set(SPARED_KEYS)
        self.keys = KEYS + STILL_KEYS
        self.ending = False
        self._requests = []
        self._sloppy_writes = {}  # With the disks that had each when it was acknowledged.

    async def client(self):
        last = {}
        while not self.ending:
            await asyncio.sleep(self._rng.expovariate(8))
            if members := self._world.members():
                self._requests.append(asyncio.ensure_future(self._request(members, last)))
                await asyncio.wait(self._requests[-1:], timeout=0.3)

    async def finish(self):
        await asyncio.gather(*self._requests)

    def excuse_sloppy_writes_on(self, removed_disks):
        """A removal is judged by the owners, so it can take both an owner and its stand-in."""
        for op, disks in self._sloppy_writes.items():
            if len(disks) > 1 and all(disk in removed_disks for disk in disks):
                op.end = inf

    async def read(self, machine, op, quorum):
        if answer := await self._watched(machine, op, quorum, machine.get(op.key, quorum)):
            self.history.answered(op, strict=answer.strict, context=answer.context, values=answer.values)
        return op

    async def write(self, machine, op, quorum):
        value, context = op.value if op.kind == "put" else None, op.based_on and op.based_on.context
        invariants, clocks = self._invariants, self._clocks
        op.may_reappear = op.based_on is not None and machine.topology.level < 3
        first, jumps, right = machine.topology, clocks.jumps, clocks.all_right()
        answer = await self._watched(
            machine, op, quorum, machine.put(op.key, value, context, quorum, op.ttl_s)
        )
        if not (right and clocks.jumps == jumps and clocks.all_right()):
            self.history.ordered_by_clocks.discard(op.key)
        if answer:
            self.history.answered(op, strict=answer.strict, context=answer.context)
            disks = invariants.check_durable(op.key, answer, quorum, [first, answer.topology])
            if not answer.strict:
                self._sloppy_writes[op] = disks
            invariants.paths.update(
                {"a cancelled attempt": answer.retried, "a sloppy write": not answer.strict}
            )
        return op

    async def write_with_retries(self, machine, key, basis):
        def send(machine, op, attempt):
            return machine.put(key, op.value, basis and basis.context, LINEARIZABLE, attempt=attempt)

        if all(member.topology.level >= 3 for member in self._world.members()):
            history = self.history
            if ended := await write_with_retries(
                self._world, machine, history, lambda: history.put(key, basis), send
            ):
                op, answer = ended
                history.answered(op, strict=True, context=answer.context)

    async def _request(self, members, last):
        rng, history = self._rng, self.history
        machine, key, action = rng.choice(members), rng.choice(KEYS), rng.random()
        if not machine.ready:
            return
        size = rng.choice(SIZES)
        if size > max(ring.copies for ring in machine.topology.rings):
            size = MAJORITY
        majority, strict = size <= 0 or 2 * size > machine.topology.replicas, rng.random() < 0.5
        quorum = Quorum(size, strict, linearizable=strict and majority)
        if action < 0.05:
            await self._list(machine)
            return
        if action < 0.11:
            await self.read(machine, history.get(rng.choice(STILL_KEYS), majority=majority), quorum)
            return
        with_context = key.startswith("cart") or (key.startswith("mixed") and rng.random() < 0.6)
        basis = last.get(key, NOTHING_SEEN) if with_context else None
        if action < 0.5 or (key in SPARED_KEYS and not self._clocks.all_right()):
            op = await self.read(machine, history.get(key, majority=majority), quorum)
        elif action < 0.62:
            op = await self.write(machine, history.delete(key, basis, majority=majority), quorum)
        elif action < 0.68 and key not in SPARED_KEYS:
            await self.write_with_retries(machine, key, basis)
            return
        else:
            ttl_s = rng.choice([1, 2, 900]) if rng.random() < 0.15 else None
            op = await self.write(machine, history.put(key, basis, ttl_s=ttl_s, majority=majority), quorum)
        if op.context:
            last[key] = op

    async def _list(self, machine):
        rng, order = self._rng, self._rng.choice([None, "asc", "desc"])
        start, end = (rng.choice(["", "", *KEYS, *STILL_KEYS]) if order else "" for _ in range(2))
        op = self.history.listing(rng.choice(["", "", "cart/", "still/"]), start, end, order)
        with suppress(Problem):
            keys = await machine.keys(
                op.key,
                rng.choice([1, 3, 100]),
                start=start,
                end=end,
                descending=order == "desc",
                is_sorted=bool(order),
            )
            self.history.answered(
                op,
                strict=True,
                values=[k for k in keys if not k.startswith(("large", "atomic/", "snap/", "tx/"))],
            )
            self._invariants.paths["a sorted listing"] += bool(order)

    async def _watched(self, machine, op, quorum, request):
        """The answer, if there is one. Whether there had to be one is checked too."""
        invariants = self._invariants
        started, epoch = self._world.now, invariants.newest.epoch
        owed = quorum.size == MAJORITY and invariants.must_serve(machine, op.key)
        forbidden = machine.id in invariants.newest.removed and invariants.must_know_its_removal(machine)
        try:
            answer = await request
        except Problem as problem:
            if op.final:
                raise
            undisturbed = invariants.disturbed_at < started and invariants.newest.epoch == epoch
            if owed and undisturbed and "clock" not in problem.detail:
                invariants.unavailable(machine, op.key, problem)
            return None
        if forbidden:
            invariants.served_after_removal(machine)
        invariants.paths["a request that had to be served"] += owed
        return answer
