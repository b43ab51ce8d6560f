"""Narrow orders of events around atomic operations. Each takes a new key, and its owners in any order."""

import asyncio

from cluster.rpc import frames
from kvstore.atomic.proposer import WAITING_MAX
from tests.simulation.atomic_load import PREFIX
from tests.support.linearizability import ABSENT, PRESENT

LOST_S = 60
ON_ANY_RING = ["create_across_a_move", "expiry_by_wrong_clocks", "create_on_new_members"]
ATOMIC_RACES = [
    "create_across_a_move",
    "expiry_by_wrong_clocks",
    "proposers_duel",
    "first_tries_collide",
    "proposal_left_behind",
    "proposal_beside_an_overwrite",
    "promise_before_a_restart",
    "write_seen_by_one",
    "read_before_the_sync",
    "read_behind_a_slow_read",
    "accepted_but_not_committed",
    "owner_stalls_with_an_operation",
    "create_after_a_purge",
    "touch_left_over_a_purge",
    "overwrite_below_the_watermark",
    "damage_after_a_dropped_proposal",
]


class AtomicRaces:
    """Part of `Races`."""

    async def proposers_duel(self, key, *owners):
        """Each owner runs operations itself, over links that delay every round at random."""
        key = PREFIX + key

        async def operate(owner):
            for _ in range(4):
                await asyncio.sleep(0.02 * self._rng.random())
                call, tag = self._atomic.history.random_call(self._rng, key, [900])
                await self._atomic.run_at(owner, call, tag)

        self._delay_calls(lambda *_: self._rng.choice([0, 0, 0, 0.01, 0.03]))
        await asyncio.gather(*map(operate, owners))

    async def first_tries_collide(self, key, *owners):
        """Each owner finds the key quiet, and tries it itself. What it hands over may be lost or refused."""
        key, forward_s = PREFIX + key, self._rng.choice([0, 0, 0.05, LOST_S])

        async def operate(owner):
            await asyncio.sleep(0.03 * self._rng.random())
            await self._atomic.send(owner, "increment", key)

        self._delay_calls(
            lambda source, to, method: (
                self._rng.choice([0, 0, 0.01, 0.03]) + forward_s * (method == "apply_change")
            )
        )
        operating = asyncio.gather(*map(operate, owners))
        await asyncio.sleep(0.03)
        crowded = [it.node.proposer for it in owners if it.node] if self._rng.random() < 0.3 else []
        for proposer in crowded:
            proposer._waiting += WAITING_MAX
        await asyncio.sleep(0.15)
        for proposer in crowded:
            proposer._waiting -= WAITING_MAX
        await operating
        await self._read_from_each_pair(key, *owners)

    async def proposal_left_behind(self, key, first, second, third):
        """Only `first` accepts its own proposal, which has more changes than the one that then wins."""
        key = PREFIX + key
        await self._at(first, "put", key)
        self._lose(lambda source, to, method: source is first and method not in ("prepare_keys", None))
        left = [self._faults.errand(self._at(first, "increment", key)) for _ in range(3)]
        await asyncio.sleep(0.02)
        self._lose(lambda source, to, method: first in (source, to))
        await self._at(second, "put", key, condition=PRESENT)
        await asyncio.gather(*left)
        await self._read_from_each_pair(key, first, second, third)

    async def promise_before_a_restart(self, key, first, second, third):
        """Two proposers share only `second`, which promises both and restarts before either hears of it."""
        key = PREFIX + key
        await self._at(first, "put", key)
        await self._at(third, "increment", key)
        for _ in range(3):  # So that its ballot is the higher one.
            await self._at(first, "touch", key + "/other")
        restarted_by = self._world.now + 0.14

        def delay(source, to, method):
            if {source, to} == {first, third}:
                return LOST_S
            is_a_promise = source is second and method is None and self._world.now < restarted_by
            return is_a_promise * (restarted_by + 0.03 * (to is first) - self._world.now)

        self._delay_calls(delay)
        increments = []
        for proposer in (third, first):
            increments.append(self._faults.errand(self._at(proposer, "increment", key)))
            await asyncio.sleep(0.06)
        self._faults.inflict("restart", second)
        await asyncio.gather(*increments)
        self._faults.intercept(None)

    async def proposal_beside_an_overwrite(self, key, first, second, third):
        """A proposal builds on an overwrite that only its owner has. A later ballot wins, and is lower."""
        key = PREFIX + key
        await self._at(first, "put", key)
        self._lose(
            lambda source, to, method: source is first and method not in ("prepare_keys", "stamp_each")
        )
        plain = self._faults.errand(self._at(first, "put", key))
        await asyncio.sleep(0.01)
        left = self._faults.errand(self._at(first, "increment", key))
        await asyncio.sleep(0.01)
        self._lose(lambda source, to, method: first in (source, to))
        await self._at(second, "increment", key)
        await asyncio.gather(plain, left)
        await self._read_from_each_pair(key, first, second, third)

    async def write_seen_by_one(self, key, first, second, third):
        """Only `first` has a write. It answers a read or a refusal, and then the other two are asked."""
        key = PREFIX + key
        await self._at(first, "put", key)
        self._lose(lambda source, to, method: method in ("store_new", "deliver", "root", "store"))
        plain = self._faults.errand(self._at(first, self._rng.choice(["put", "delete"]), key))
        await asyncio.sleep(0.01)
        await (self._at(first, "get", key) if self._rng.random() < 0.5 else self._at(first, "touch", key))
        await self._read_from_each_pair(key, second, third, first)
        await plain

    async def read_before_the_sync(self, key, first, second, third):
        """Two owners have a write only in memory when it is read, and then lose power."""
        key = PREFIX + key
        await self._at(first, "put", key)
        self._lose(lambda source, to, method: to is third)
        for machine in (first, second):
            self._faults.inflict("stall_disk", machine)
        plain = self._faults.errand(self._at(first, "put", key))
        await asyncio.sleep(0.01)
        await asyncio.wait([self._faults.errand(self._at(first, "get", key))], timeout=0.15)
        for machine in (first, second):
            self._faults.inflict("restart", machine)
        self._faults.inflict("heal_all", first)
        await plain

    async def read_behind_a_slow_read(self, key, first, second, _third):
        """A write is answered while the replies to one read are on their way, and then another read comes."""
        key = PREFIX + key
        await self._at(first, "put", key)
        await asyncio.sleep(0.05)
        self._faults.intercept(lambda source, to, frame: 0.04 if to == first.address else 0)
        slow = self._faults.errand(self._at(first, "get", key))
        await asyncio.sleep(0.005)
        await self._at(second, "put", key)
        await self._at(first, "get", key)
        await slow
        self._faults.intercept(None)

    async def accepted_but_not_committed(self, key, first, second, third):
        key = PREFIX + key
        await self._at(first, "put", key)
        self._lose(lambda source, to, method: method == "commit_keys")
        await self._at(first, "increment", key)
        await self._at(third, "get", key)
        await self._at(second, "get", key)
        await self._read_from_each_pair(key, second, third, first)

    async def owner_stalls_with_an_operation(self, key, *_):
        key = PREFIX + key
        runner, *others = self._world.owners(key)
        self._lose(lambda source, to, method: source is runner and method is None)
        await self._atomic.send(self._rng.choice(others), "increment", key)
        await self._read_from_each_pair(key, runner, *others[:2])

    async def create_after_a_purge(self, key, first, second, third):
        """One owner is the last to purge the tombstone, and still has it when the key is created."""
        key = PREFIX + key
        leader = self._world.owners(key)[0]
        last = next(machine for machine in (first, second) if machine is not leader)
        others = [machine for machine in (first, second, third) if machine is not last]
        await self._at(first, "put", key, condition=ABSENT)
        await self._at(first, "put", key)
        await self._at(first, "delete", key)
        self._lose(lambda source, to, method: to is last and method == "purge")
        await self._until(lambda: not any(machine.record(key) for machine in others), 6)
        self._lose(lambda source, to, method: last in (source, to))
        await self._at(others[0], "put", key, condition=ABSENT)
        await self._read_from_each_pair(key, first, second, third)

    async def touch_left_over_a_purge(self, key, first, second, third):
        """A touch is accepted and never committed. The value expires, and one owner is slow to purge it."""
        key = PREFIX + key
        owners = self._world.owners(key)
        if outsiders := [machine for machine in self._world.members() if machine not in owners]:
            last = next(machine for machine in (first, second) if machine is not owners[0])
            await self._at(first, "put", key, ttl_s=1)
            self._lose(
                lambda source, to, method: method == "commit_keys" or (to is last and method == "purge")
            )
            await self._at(outsiders[0], "touch", key)
            await self._until(lambda: not owners[0].record(key), 8)
            await self._read_from_each_pair(key, *(m for m in (first, second, third) if m is not last), last)

    async def overwrite_below_the_watermark(self, key, first, second, third):
        """An overwrite is stamped, a purge raises the watermark past it, and the key is then created."""
        key, rng = PREFIX + key, self._rng
        await self._at(first, "get", key)
        slow = {"store_new": 0.05, "accept_keys": rng.choice([0, 0.1, LOST_S]), "commit_keys": 0.1}
        self._delay_calls(lambda source, to, method: slow.get(method, 0))
        outsiders = [m for m in self._world.members() if m not in self._world.owners(key)]
        plain = self._faults.errand(self._atomic.send(rng.choice(outsiders or [first]), "put", key))
        await asyncio.sleep(0.02)
        proposer = rng.choice([second, *outsiders[:1]])
        if proposer.ready:
            await proposer.call(raise_the_watermark)
        creating = self._faults.errand(self._at(proposer, "put", key, condition=ABSENT))
        await asyncio.sleep(0.05)
        await self._at(rng.choice([third, proposer]), "get", key)
        await asyncio.gather(plain, creating)
        await self._read_from_each_pair(key, first, second, third)

    async def damage_after_a_dropped_proposal(self, key, victim, other, _):
        """Older files of the victim have a proposal that lost, and whose winner has been purged."""
        key = PREFIX + key
        self._lose(lambda source, to, method: victim in (source, to) and method != "prepare_keys" and method)
        left = self._faults.errand(self._at(victim, "put", key, condition=ABSENT))
        await asyncio.sleep(0.02)
        victim.disk.age()
        await self._at(other, "put", key, condition=ABSENT)
        self._faults.inflict("heal_all", victim)
        await left
        await self._at(other, "delete", key)
        if await self._until(lambda: not any(machine.record(key) for machine in self._world.machines), 8):
            self._faults.inflict("lose_files", victim)
            await asyncio.sleep(3)
            await self._at(victim, "increment", key)

    async def increment_lost_to_damage(self, key, victim, sound, stale):
        key = PREFIX + key
        victim.disk.age()
        self._lose(lambda source, to, method: stale in (source, to))
        await self._at(victim, "increment", key)
        await asyncio.sleep(0.01)  # For its commit.
        self._faults.inflict("lose_files", victim)
        self._lose(lambda source, to, method: sound in (source, to))
        await asyncio.sleep(1.1)
        await self._at(stale, "increment", key)
        self._faults.intercept(None)

    async def create_across_a_move(self, key, owner, *_):
        """An owner whose ballots have run ahead leaves, and the key is created again without it."""
        key = PREFIX + key
        await self._at(owner, "delete", key, condition=PRESENT)
        self._faults.inflict("restart", owner)
        for kind, condition in (("put", ABSENT), ("delete", None)):
            await self._at(owner, kind, key, condition=condition)
        self._faults.inflict("leave", owner)
        if await self._until(lambda: not owner.ready, 4) and (members := self._world.members()):
            await self._atomic.send(self._rng.choice(members), "put", key, condition=ABSENT)

    async def expiry_by_wrong_clocks(self, key, owner, *_):
        """All clocks are ahead for a moment. What has been seen to expire must not come back."""
        key = PREFIX + key
        await self._at(owner, "put", key, ttl_s=900)
        self._faults.inflict("all_clocks_jump", owner)
        await self._at(owner, self._rng.choice(["get", "touch"]), key)
        self._faults.inflict("heal_all", owner)
        await self._at(owner, "get", key)

    def _at(self, machine, kind, key, **details):
        return self._atomic.run_at(machine, self._atomic.history.begin(kind, key, **details), None)

    async def _read_from_each_pair(self, key, *owners):
        """Each reader does without the owner before it, and may also change the key."""
        for reader, absent in zip(owners, (owners[-1], *owners), strict=False):
            self._lose(lambda source, to, _, absent=absent: absent in (source, to))
            await self._at(reader, self._rng.choice(["get", "get", "increment"]), key)
        self._faults.intercept(None)

    async def _until(self, condition, most_s):
        for _ in range(most_s * 4):
            await asyncio.sleep(0.25)
            if condition():
                return True
        return False

    def _lose(self, is_lost):
        self._delay_calls(lambda *call: LOST_S * bool(is_lost(*call)))

    def _delay_calls(self, delay_of):
        """`delay_of` gets the two machines, and the method of a call or None for a reply."""

        def delay(source, to, frame):
            machines = {machine.address: machine for machine in self._world.machines}
            methods = [it.label if it.request else None for it in frames.parse_frame(frame)[1]]
            return max(delay_of(machines[source], machines[to], method) for method in methods)

        self._faults.intercept(delay)


async def raise_the_watermark(node):
    """As a purge does to a writer whose clock is behind."""
    if node.clock.known:
        node.records.raise_watermark(1000 * node.clock.passed_ms())
