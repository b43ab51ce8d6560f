"""Follows every member's change log for all of this node's watchers, and reads the keys that they watch.

It works in batches, one after another, so a later event of a key comes from a later read. It runs only while
somebody watches. Where it cannot go on in a log it jumps to the end; each stream then sees what that has cost
it.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from itertools import count
from typing import NamedTuple

from cluster.errors import CallFailed
from cluster.membership.mesh import Mesh
from cluster.placement.ring import NodeId
from cluster.tasks import Tasks
from kvstore.model.problems import Problem
from kvstore.replication.quorum import CurrentPlacements
from kvstore.replication.reads import Reader, Reading
from kvstore.watch.channels import Channel, Channels, Event, Repeats
from kvstore.watch.cursors import NEVER, Checkpoint, Cursor, checkpoint_now
from kvstore.watch.logs import AWAIT_LOG, READ_LOG, Changes, Since

NOTED_KEYS_MAX = 2000
READ_KEYS = 500
READ_BYTES = 1 << 20
CHECK_S = 0.5
RETRY_S = 0.2
LINGER_S = 20.0  # Long polls come and go.


class Place(NamedTuple):
    """How far the feed has published."""

    cursor: Cursor  # Its checkpoint is `NEVER` unless every member is being followed.
    batch: int
    jumps: int


class Feed:
    def __init__(self, mesh: Mesh, reader: Reader, tasks: Tasks, timeout_s: float) -> None:
        self._mesh, self._reader, self._tasks = mesh, reader, tasks
        self._timeout_s = timeout_s
        self._placements = CurrentPlacements(mesh.membership)
        self.channels = Channels()
        self.place = Place(Cursor({}, NEVER), 0, 0)
        self.is_whole = False  # Whether it follows a majority of the owners of every arc.
        self._running: asyncio.Task[None] | None = None
        self._followers: dict[NodeId, asyncio.Task[None]] = {}
        self._offsets: dict[NodeId, int] = {}  # Up to here, the keys are noted or done.
        # For those that answer: when the log was last read to its end.
        self._ended: dict[NodeId, Checkpoint] = {}
        self._noted: dict[bytes, None] = {}
        self._in_batch: dict[bytes, None] = {}
        self._joined: dict[Channel, None] = {}
        self._batch = self._jumps = self._epoch = self._removed = 0
        self._audiences, self._repeats = count(1), Repeats()
        self._has_work, self._has_room = asyncio.Event(), asyncio.Event()

    def start(self) -> None:
        self._running = self._running or self._tasks.spawn(self._run())

    def follows(self, node: NodeId) -> bool:
        return node in self._ended and not self._mesh.is_down(node)

    def covers(self, nodes: Iterable[NodeId]) -> bool:
        return self._mesh.membership.belongs and self._placements().uncovered(set(nodes)) is None

    def join(self, channel: Channel, missed: Iterable[bytes]) -> int:
        """Returns the first batch whose reads all start from now on. It has the keys that were `missed`."""
        self._noted.update(dict.fromkeys(missed))
        self._noted.update(
            (key, None) for key in self._in_batch if (key + b"\0").startswith(channel.prefixes)
        )
        self._joined[channel] = None
        self._has_work.set()
        return self._batch + 1

    async def read(self, keys: list[bytes]) -> AsyncIterator[dict[bytes, Reading | Problem]]:
        """Read the keys, in parts that fit in memory."""
        while keys:
            deadline, part = self._mesh.loop.time() + self._timeout_s, keys[:READ_KEYS]
            outcomes = await self._reader.read_some(part, deadline, READ_BYTES)
            keys = [key for key in part if key not in outcomes] + keys[READ_KEYS:]
            yield outcomes

    async def _run(self) -> None:
        loop = self._mesh.loop
        watched_at = loop.time()
        try:
            while loop.time() - watched_at < LINGER_S:
                self._follow_the_members()
                timer = loop.call_later(CHECK_S, self._has_work.set)
                await self._has_work.wait()
                timer.cancel()
                self._has_work.clear()
                await self._run_batch()
                watched_at = loop.time() if self.channels.watchers else watched_at
        finally:
            for follower in self._followers.values():
                follower.cancel()
            self._followers, self._offsets, self._ended, self._noted = {}, {}, {}, {}
            self._running, self.is_whole, self._repeats = None, False, Repeats()

    def _follow_the_members(self) -> None:
        topology = self._mesh.membership.topology
        self._epoch = topology.epoch
        if self._followers.keys() == topology.nodes.keys() and self._removed == len(topology.removed):
            return
        self._jumps, self._removed = self._jumps + 1, len(topology.removed)
        for node in [node for node in self._followers if node not in topology.nodes]:
            self._followers.pop(node).cancel()
            self._offsets.pop(node, None)
            self._ended.pop(node, None)
        for node in topology.nodes:
            self._followers[node] = self._followers.get(node) or self._tasks.spawn(self._follow(node))

    async def _follow(self, node: NodeId) -> None:
        while True:
            while len(self._noted) >= NOTED_KEYS_MAX:
                self._has_room.clear()
                await self._has_room.wait()
            method = AWAIT_LOG if node in self._ended else READ_LOG
            asked, since = checkpoint_now(self._mesh), Since(self._offsets.get(node))
            try:
                self._note(node, await self._mesh.peers.ask(node, method, since), asked)
            except CallFailed:
                self._ended.pop(node, None)
                await asyncio.sleep(RETRY_S)

    def _note(self, node: NodeId, changes: Changes, asked: Checkpoint) -> None:
        self._offsets[node] = changes.offset
        self._ended[node] = asked if changes.is_end else self._ended.get(node, NEVER)
        self._jumps += changes.is_gap
        self._noted.update(dict.fromkeys(changes.keys))
        self._has_work.set()

    async def _run_batch(self) -> None:
        self._batch += 1
        self._in_batch, self._noted = self._noted, {}
        self._has_room.set()
        while self._joined:
            self._joined.popitem()[0].audience = next(self._audiences)
        followed = list(filter(self.follows, self._followers))
        is_all = followed and len(followed) == len(self._followers)
        checkpoint = Checkpoint(*map(min, zip(*self._ended.values(), strict=True))) if is_all else NEVER
        cursor = Cursor({node: self._offsets.get(node) for node in self._followers}, checkpoint, self._epoch)
        place, is_whole = Place(cursor, self._batch, self._jumps), self.covers(followed)
        async for outcomes in self.read([key for key in self._in_batch if self.channels.of(key)]):
            self._publish(outcomes)
        if (place.jumps, is_whole) != (self.place.jumps, self.is_whole):
            self.channels.wake_all()
        self.place, self.is_whole, self._in_batch = place, is_whole, {}

    def _publish(self, outcomes: dict[bytes, Reading | Problem]) -> None:
        news: dict[Channel, list[Event]] = defaultdict(list)
        size = 0
        for key, outcome in outcomes.items():
            channels = self.channels.of(key)
            if isinstance(outcome, Problem):
                for channel in channels:
                    self.channels.cut(channel)
                continue
            event = Event(key, outcome.versions)
            size += event.size
            for channel in channels:
                if self._repeats.is_new(event, channel.audience):
                    news[channel].append(event)
        if news:
            self.channels.publish(self._batch, news, size)
