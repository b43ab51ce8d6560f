"""A simulated cluster, and a client's view of it. Scenarios are coroutines that `World.run` drives."""

import asyncio
from dataclasses import replace
from inspect import Signature, signature
from random import Random

import msgspec

from cluster.moves.hashtree import digest_of
from cluster.placement.ring import CELLS, cell_at, position_of
from cluster.ports import Environment
from kvstore.listing.pages import Listing
from kvstore.model.encoding import decode
from kvstore.model.grants import EVERYTHING
from kvstore.model.key_spaces import is_ledger
from kvstore.model.problems import NotReady, Problem
from kvstore.model.settings import Settings
from kvstore.process.node import Node
from kvstore.replication.quorum import ALL, LINEARIZABLE, SLOPPY, Quorum
from kvstore.service.requests import Apply, Consistency, Delete, Get, Put
from kvstore.storage.disk import HINTS, RECORDS, end_of
from tests.simulation.disk import SimulatedDisk
from tests.simulation.network import Port, SimulatedNetwork
from tests.simulation.scheduler import Loop, Scheduler

WALL_START_S = 1_800_000_000
STRICT = LINEARIZABLE  # What a client gets by default.
EVERY_OWNER = Quorum(ALL, strict=True)


def text_of(key):
    """The keys of items are not UTF-8."""
    return key.decode(errors="surrogateescape")


def raw(key):
    return key.encode(errors="surrogateescape")


class Answer:
    def __init__(self, outcome, context, operation, topology):
        self.context, self.strict, self.topology = context, outcome.strict, topology
        self.record, self.retried = (
            getattr(operation, "record", None),
            bool(getattr(operation, "cancelled", ())),
        )
        self.values = sorted(version.value for version in getattr(outcome, "versions", ()))


class Origin:
    is_copy = False

    def claim(self):
        self.is_copy = False


class Machine:
    """A disk and a clock, and the node that may be running on them."""

    def __init__(self, world, settings):
        self._world = world
        self.settings = settings
        self.disk = world.new_disk()
        self.origin = Origin()
        self.is_from_the_past = False  # Until its node has noticed that.
        self.clock_offset_s = 0.0
        self.node = self.loop = self.port = None
        self._calls = {}
        self._starts = 0

    def __repr__(self):
        return self.name

    name = property(lambda self: self.settings.name)
    address = property(lambda self: self.settings.address)
    topology = property(lambda self: self.node.membership.topology)
    id = property(lambda self: self.node.membership.me.id)
    ready = property(lambda self: self.node is not None and not self.node.membership.why_not_ready())
    knows_the_time = property(lambda self: self.node is not None and self.node.clock._agreed is not None)

    @property
    def mending(self):
        if self.node is None:
            return True
        self.is_from_the_past &= not self.node.stats.rollbacks_found
        return self.node.damage.pending or self.node.mesh.continuity.abstains or self.is_from_the_past

    @property
    def is_still_filling(self):
        """Whether this is a joiner that no move can have ended with."""
        return (
            self.ready
            and self._starts == 1
            and self.id not in self.topology.voters
            and not self.node._rebalancer._done_move
        )

    def start(self, **settings):
        self._starts += 1
        world = self._world
        self.settings = replace(self.settings, **settings)
        self.loop = self.disk.loop = Loop(world.scheduler)
        self.port = Port(world.network, self.address, self.loop)
        rng = Random(world.rng.getrandbits(64))
        env = Environment(self._wall_clock, self.loop.time, rng, self.port, _offload, self._resolve)
        asyncio._set_running_loop(self.loop)
        try:
            self.node = Node(self.settings, self.disk, self.origin, env)
            world.nodes.append(self.node)
            self.node.start()
            world.on_start(self)
        finally:
            asyncio._set_running_loop(world.loop)
        return self

    def lose_power(self):
        if self.node is None:
            return
        self.is_from_the_past &= not self.node.stats.rollbacks_found
        self.loop.dead = True
        self._world.dead_loops.append(self.loop)
        del self._world.network.ports[self.address]
        self.disk.lose_power()
        self.disk.checkpoints.drafts.clear()
        self.node = None
        for call in list(self._calls):
            _resolve(call, NotReady("the connection was reset"))

    def restart(self, **settings):
        self.lose_power()
        return self.start(**settings)

    def empty(self):
        self.lose_power()
        self.disk, self.origin, self.is_from_the_past = self._world.new_disk(), Origin(), False

    async def call(self, work):
        """Run `work(node)` on the node's own loop, and return or raise its outcome."""
        if self.node is None:
            raise NotReady("the connection was refused")
        node, result = self.node, self._world.loop.create_future()

        async def serve():
            try:
                _resolve(result, await work(node))
            except Exception as error:
                _resolve(result, error)

        self._calls[result] = self.loop.call_soon(lambda: node.tasks.spawn(serve()))
        try:
            outcome = await result
        finally:
            del self._calls[result]
        if isinstance(outcome, Problem):
            raise outcome.copy()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def get(self, key, quorum=SLOPPY):
        return self.call(lambda node: _answer(node, Get(key, consistency_for(quorum))))

    def put(self, key, value, context=None, quorum=SLOPPY, ttl_s=None, attempt=None):
        """A value of None deletes."""
        consistency, ttl_ms = consistency_for(quorum), ttl_s and 1000 * ttl_s
        request = (
            Delete(key, consistency, context, attempt)
            if value is None
            else Put(key, value, consistency, context=context, attempt=attempt, ttl_ms=ttl_ms)
        )
        return self.call(lambda node: _answer(node, request))

    def apply(self, key, change, attempt=None):
        return self.call(lambda node: node.service.run(EVERYTHING, Apply(key, change, attempt=attempt)))

    def delete(self, key, context=None, quorum=SLOPPY):
        return self.put(key, None, context, quorum)

    async def keys(self, prefix="", limit=100, **listing):
        """It stops at a repeated key, or a broken listing could go round for ever."""
        keys, cursor, listing = [], "", Listing(prefix, **listing)
        while cursor is not None and len(set(keys[-50:])) == len(keys[-50:]):
            items, cursor = await self.call(
                lambda node, at=cursor: node.service.page(EVERYTHING, listing, at, limit)
            )
            keys += [key.decode() for key, _ in items]
        return keys

    async def status(self):
        return msgspec.to_builtins(await self.call(lambda node: node.observer.status()))

    def admin(self, command, *args, **options):
        return self.call(lambda node: getattr(node.admin, command)(*args, **options))

    def record(self, key):
        return self.disk.data.get(RECORDS + position_of(raw(key)))

    def values(self, key):
        return sorted(version.value for version in decode(self.record(key)).versions)

    def has_synced(self, key):
        return self.record(key) in self.disk.ever_synced[position_of(raw(key))]

    def stored_keys(self):
        return [text_of(key[9:]) for key in self.disk.data.irange(RECORDS, end_of(RECORDS), (True, False))]

    def unsettled_keys(self):
        """Those with a lock or an open proposal, and the ledgers that would never expire."""
        records = {key: decode(self.record(key)) for key in self.stored_keys()}
        return [
            key
            for key, it in records.items()
            if it.holder
            or it.has_an_open_proposal
            or (is_ledger(raw(key)) and any(not version.expires_ms for version in it.versions))
        ]

    def has_a_true_tree(self):
        keys = self.disk.data.irange(RECORDS, end_of(RECORDS), (True, False))
        digest = sum(digest_of(key[1:], self.disk.data[key]) for key in keys)
        return self.node.records.tree.digests.over((0, CELLS)) == digest % (1 << 64)

    def hint_count(self):
        return sum(1 for _ in self.disk.data.irange(HINTS, end_of(HINTS), (True, False)))

    async def _resolve(self, addresses):
        return {address: [self._world.endpoints(self, address)] for address in addresses}

    def _wall_clock(self):
        return WALL_START_S + self._world.now + self.clock_offset_s


class World:
    def __init__(self, seed=0, **settings):
        self.rng = Random(seed)
        self.scheduler = Scheduler()
        self.loop = Loop(self.scheduler)
        self.network = SimulatedNetwork(self.rng)
        self.machines = []
        self.disks = []  # Also those that were thrown away.
        self.nodes = []  # Also those that have stopped.
        self.dead_loops = []
        self.on_start = lambda machine: None
        self.endpoints = lambda machine, address: [address]  # What a name stands for, as one machine sees it.
        self._settings = {"vnodes": 4, **settings}

    now = property(lambda self: self.scheduler.now)

    def run(self, scenario):
        try:
            return self.scheduler.run_until(self.loop.create_task(scenario))
        finally:
            self._dispose()

    async def found(self, size, zones="abc", **settings):
        founders = [self.machine(zones[index % len(zones)], **settings) for index in range(size)]
        for machine in founders:
            machine.start(join=tuple(founder.address for founder in founders))
        await self.until(lambda: all(machine.ready for machine in founders))
        return founders

    def machine(self, zone, **settings):
        """A machine that will join through all the others once it is started."""
        name = f"n{len(self.machines) + 1}"
        own = {
            "name": name,
            "address": f"{name}:1",
            "zone": zone,
            "join": tuple(m.address for m in self.machines),
        }
        self.machines.append(Machine(self, Settings(**{**self._settings, **own, **settings})))
        return self.machines[-1]

    def new_disk(self):
        self.disks.append(SimulatedDisk(self.rng))
        return self.disks[-1]

    def members(self):
        return [machine for machine in self.machines if machine.ready]

    def owners(self, key):
        """In clockwise order, by the newest topology. There are none while all members are down."""
        if not self.members():
            return []
        topology = max((machine.topology for machine in self.members()), key=lambda topology: topology.epoch)
        owners = topology.ring.owners(cell_at(position_of(raw(key))))
        names = [topology.name_of(node) for node in owners if node in topology.nodes]
        return [next(m for m in reversed(self.machines) if m.name == name) for name in names]

    def outsider(self, key):
        return next(machine for machine in self.members() if machine not in self.owners(key))

    async def until(self, condition, timeout_s=60, step_s=0.1):
        """Return how long it took."""
        started = self.now
        while not condition():
            assert self.now - started < timeout_s, f"still false after {timeout_s} s: {condition}"
            await asyncio.sleep(step_s)
        return self.now - started

    async def settle(self, timeout_s=120):
        """Until every running node is a member that is up or has been removed, and status says settled."""
        deadline = self.now + timeout_s
        while True:
            running = [m for m in self.machines if m.node and not m.node.membership.removed]
            status = await running[0].status()
            up = sorted(member["name"] for member in status["members"] if member["health"] == "up")
            if status["settled"] and up == sorted(machine.name for machine in running):
                return
            assert self.now < deadline, f"stuck: {running} never settled: {status}"
            await asyncio.sleep(0.5)

    def _dispose(self):
        """Unwind every task now, so that the garbage collector does not do so during a later run."""
        for loop in (self.loop, *self.dead_loops, *(m.loop for m in self.machines if m.node)):
            loop.dead = True
            for task in loop.tasks:
                task.get_coro().close()


def consistency_for(quorum):
    return Consistency(quorum.size, "strict" if quorum.strict else "sloppy")


async def _answer(node, request):
    operation = node.keys.start(EVERYTHING, request)
    outcome = await operation.result()
    return Answer(outcome, node.service.context(operation.key, outcome), operation, node.membership.topology)


async def _offload(work):
    await asyncio.sleep(0.001)  # As with a thread, the world moves on meanwhile.
    return work()


def _resolve(future, outcome):
    if not future.done():
        future.set_result(outcome)


def scenario(seeds=1, **settings):
    """Makes a test of `async def story(world, ...)`, played once for each seed."""

    def decorate(story):
        def test(**arguments):
            for seed in range(seeds):
                print(f"seed {seed}")
                world = World(seed, **settings)
                world.run(story(world, **arguments))

        # Not `functools.wraps`, which would make pytest take the test for a coroutine.
        test.__signature__ = Signature(list(signature(story).parameters.values())[1:])
        return test

    return decorate
