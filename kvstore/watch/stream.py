"""One watcher's stream of events.

A write that has reached a majority is soon on all its owners, and each logs it. So a stream misses nothing as
long as it passes over no entry in the logs of a majority of every arc. What it cannot fetch for now, it owes:
its cursor keeps the old offset, and it catches up when that member answers again. `losses.py` judges what
it can never fetch.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import NamedTuple

from cluster.membership.mesh import Mesh
from cluster.placement.ring import NodeId
from cluster.tasks import outcomes
from kvstore.listing.by_key import AFTER_EVERY_KEY, Range, SortedLister
from kvstore.model.key_spaces import FIRST_PLAIN_KEY
from kvstore.model.problems import NotReady, Overloaded, Problem
from kvstore.model.settings import Settings
from kvstore.watch.channels import Channel, Event, Link, Repeats
from kvstore.watch.cursors import Cursor, checkpoint_now
from kvstore.watch.feed import READ_KEYS, Feed, Place
from kvstore.watch.logs import READ_LOG, Changes, Since
from kvstore.watch.losses import Losses

WATCHERS_MAX = 6000
CATCHING_UP_MAX = 32  # Watchers that fetch or read for themselves at one time.
MISSED_KEYS_MAX = 1000
OWED_CHECK_S = 0.5
STRAGGLERS_S = 0.1
FIRST_STRAGGLERS_S = READ_LOG.timeout_s  # A log that a first cursor has no offset in is lost for good.


class Update(NamedTuple):
    """The next events for a watcher. One with no events only shows that the stream lives."""

    events: Sequence[Event]
    cursor: Cursor | None  # Once the events have been taken. None among the existing keys.
    is_ready: bool = False


class Watches:
    """What the streams of a node share."""

    def __init__(self, mesh: Mesh, feed: Feed, lister: SortedLister, settings: Settings) -> None:
        self.mesh, self.feed, self.lister, self.settings = mesh, feed, lister, settings
        self.losses = Losses(mesh, settings.tombstone_grace_s)
        self.turns = asyncio.Semaphore(CATCHING_UP_MAX)
        self.is_closed = False

    def close(self) -> None:
        self.is_closed = True
        self.feed.channels.wake_all()

    async def updates(
        self,
        prefixes: tuple[bytes, ...],
        cursor: Cursor | None,
        *,
        initial: bool,
        heartbeat_s: float,
        is_brief: bool = False,
    ) -> AsyncGenerator[Update, None]:
        """Yield updates until a `Problem`. A brief watch is not resumed, so it may lose a log."""
        if self.feed.channels.watchers >= WATCHERS_MAX:
            raise Overloaded(f"the node has its limit of {WATCHERS_MAX} watchers; use another")
        with self.feed.channels.watching(prefixes) as channel:
            self.feed.start()
            until = self.mesh.loop.time() + self.settings.request_timeout_s
            while not (self.feed.is_whole or self.is_closed) and self.mesh.loop.time() < until:
                await channel.sleep(self.mesh.loop, until)
            until = self.mesh.loop.time() + (STRAGGLERS_S if cursor or is_brief else FIRST_STRAGGLERS_S)
            while self._awaits_a_member() and self.mesh.loop.time() < until:
                await channel.sleep(self.mesh.loop, until)
            stream = Stream(self, channel, cursor, heartbeat_s)
            if cursor is None:
                if initial:
                    async for events in stream.existing():
                        yield Update(events, None)
                yield Update((), stream.cursor, is_ready=True)
            owes_ready = cursor is not None
            while True:
                async for update in stream.catch_up():
                    yield update
                if owes_ready:
                    owes_ready = False
                    yield Update((), stream.cursor, is_ready=True)
                while live := await stream.next_update():
                    yield live

    def _awaits_a_member(self) -> bool:
        offsets = self.feed.place.cursor.offsets
        return any(offset is None and self.mesh.gossip.is_up(node) for node, offset in offsets.items())


class Stream:
    _link: Link
    _first_batch: int
    _jumps: int
    _epoch: int
    _owed_since: float

    def __init__(self, watches: Watches, channel: Channel, cursor: Cursor | None, heartbeat_s: float) -> None:
        self._watches, self._mesh, self._feed = watches, watches.mesh, watches.feed
        self._channel = channel
        self._heartbeat_s = heartbeat_s
        self._owed: dict[NodeId, int] = {}
        self._check_served()
        self.cursor = cursor or self._feed.place.cursor._replace(checkpoint=checkpoint_now(self._mesh))

    async def existing(self) -> AsyncIterator[list[Event]]:
        for prefix in self._channel.prefixes:
            keys: Range | None = Range(max(prefix, FIRST_PLAIN_KEY), prefix + AFTER_EVERY_KEY)
            while keys:
                async with self._watches.turns:
                    named, edge = await self._watches.lister.stretch(keys, READ_KEYS)
                keys = None if edge is None else keys.beyond(edge)
                async for events in self._read(list(named)):
                    yield [event for event in events if event.versions]

    async def catch_up(self) -> AsyncIterator[Update]:
        """Catch up while the feed goes on. The last few keys are left to it, or this might never end."""
        missed = None
        while missed is None:
            link, place = self._channel.tail, self._feed.place
            self._feed.join(self._channel, ())
            async for update in self._reach(place):
                yield update
            missed = _keys_from(link)
        self._link, self._jumps, self._owed_since = self._channel.tail, place.jumps, self._mesh.loop.time()
        self._epoch = place.cursor.epoch
        self._first_batch = self._feed.join(self._channel, missed)

    async def next_update(self) -> Update | None:
        """Wait for the next update, or return None if the stream must catch up again."""
        loop = self._mesh.loop
        heartbeat_at = loop.time() + self._heartbeat_s
        while True:
            self._check_served()
            while self._link.next:
                link, self._link = self._link, self._link.next
                if link.batch >= self._first_batch:
                    return Update(link.events, self._advanced())
            if self._link.is_lost:
                raise NotReady(
                    "the watcher has fallen behind, or its events could not be read; resume the watch"
                )
            if (self.cursor.lost or self._owed) and self._feed.place.cursor.epoch != self._epoch:
                return None  # Lost logs may have come to share an arc, and owed ones may have gone.
            is_due = loop.time() >= self._owed_since + OWED_CHECK_S
            owed_log_is_back = is_due and any(map(self._feed.follows, self._owed))
            if owed_log_is_back or self._feed.place.jumps != self._jumps:
                return None
            if loop.time() >= heartbeat_at:
                return Update((), self._advanced())
            await self._channel.sleep(
                loop, min(heartbeat_at, loop.time() + OWED_CHECK_S) if self._owed else heartbeat_at
            )

    def _advanced(self) -> Cursor:
        """The cursor, moved to the feed's place if every event before that has been taken."""
        place, link = self._feed.place, self._link
        is_taken = not link.is_lost and (link.next is None or link.batch > place.batch)
        if is_taken and place.batch >= self._first_batch and place.jumps == self._jumps:
            self._move_to(place)
        return self.cursor

    def _move_to(self, place: Place) -> None:
        offsets, checkpoint = place.cursor.offsets, place.cursor.checkpoint
        if self._owed:
            offsets = {**offsets, **self._owed}
        if self._owed or not checkpoint.at_ms:
            checkpoint = self.cursor.checkpoint
        epoch = max(place.cursor.epoch, self.cursor.epoch)
        self.cursor = Cursor(offsets, checkpoint, epoch, self.cursor.lost)

    async def _reach(self, place: Place) -> AsyncIterator[Update]:
        targets, repeats = place.cursor.offsets, Repeats()
        offsets = {node: self.cursor.offsets.get(node, 0) for node in targets}
        silent = {node for node in targets if not self._feed.follows(node)}

        def is_behind(node: NodeId) -> bool:
            offset, target = offsets[node], targets[node]
            return offset is not None and (target is None or offset < target)

        while asked := [
            node for node in targets if is_behind(node) and targets[node] is not None and node not in silent
        ]:
            keys: dict[bytes, None] = {}
            for node, changes in zip(
                asked, await self._fetch({node: offsets[node] for node in asked}), strict=True
            ):
                if isinstance(changes, Changes):
                    offsets[node] = None if changes.is_gap else changes.offset
                    keys.update(dict.fromkeys(changes.keys))
                else:
                    silent.add(node)
            self._note_losses(offsets)
            async for events in self._read(list(keys)):
                yield Update(list(filter(repeats.is_new, events)), self.cursor)
            self.cursor = self.cursor._replace(offsets={**self.cursor.offsets, **offsets})
            # A long search must not be a silent one.
            if keys or any(map(is_behind, targets.keys() - silent)):
                yield Update((), self.cursor)
        self._note_losses(offsets)
        self._owed = {node: at for node, at in offsets.items() if at is not None and is_behind(node)}
        if not self._feed.covers(targets.keys() - self._owed):
            raise NotReady("too few members answer to resume the watch; try again")
        if place.cursor.epoch < self.cursor.epoch:  # This node may have yet to hear of some members.
            held = self.cursor.offsets.items()
            self._owed |= {node: at for node, at in held if node not in targets and at is not None}
        self._move_to(place)

    def _note_losses(self, offsets: dict[NodeId, int | None]) -> None:
        self._check_served()
        self.cursor = self._watches.losses.noted(self.cursor, offsets)

    async def _fetch(self, offsets: dict[NodeId, int | None]) -> Sequence[object]:
        ask, prefixes = self._mesh.peers.ask, self._channel.prefixes
        async with self._watches.turns:
            return await outcomes(*(ask(node, READ_LOG, Since(at, prefixes)) for node, at in offsets.items()))

    async def _read(self, keys: list[bytes]) -> AsyncIterator[list[Event]]:
        parts = self._feed.read(keys)
        while keys:
            self._check_served()
            async with self._watches.turns:
                part = await anext(parts, None)
            if part is None:
                return
            events = []
            for key, outcome in part.items():
                if isinstance(outcome, Problem):
                    raise outcome.copy()
                events.append(Event(key, outcome.versions))
            yield events

    def _check_served(self) -> None:
        if self._watches.is_closed:
            raise NotReady("the node is stopping; use another")
        if obstacle := self._mesh.membership.why_not_ready():
            raise NotReady(obstacle)
        if not self._feed.is_whole:
            raise NotReady("this node reaches too few members to see every change; try another")


def _keys_from(link: Link) -> list[bytes] | None:
    """The keys of all events from `link` on, or None if they are lost or too many."""
    keys: list[bytes] = []
    while link.next and len(keys) <= MISSED_KEYS_MAX:
        keys += [event.key for event in link.events]
        link = link.next
    return None if link.is_lost or link.next else keys
