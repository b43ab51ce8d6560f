"""The events for all watchers of the same prefixes, kept once. A watcher is only a pointer into them."""

import asyncio
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from kvstore.model.versions import Version

BACKLOG_BYTES = 32 << 20  # For all watchers of a node together. Whoever needs older events has fallen behind.
EVENT_BYTES = 400  # About what one takes in memory, besides its key and values.
REMEMBERED_MAX = 20_000


@dataclass(slots=True)
class Event:
    key: bytes
    versions: list[Version]  # An empty list makes it a delete.
    text: bytes = b""  # A front keeps its form here, for the next watcher.

    @property
    def size(self) -> int:
        return EVENT_BYTES + 2 * len(self.key) + sum(len(v.value) * 7 // 3 for v in self.versions)


@dataclass(slots=True, eq=False)
class Link:
    """Some events of one batch. The last link of a channel is still empty."""

    events: Sequence[Event] = ()
    batch: int = 0
    next: "Link | None" = None
    is_lost: bool = False  # Its events were not taken in time, or could not be read.


class Repeats:
    """Each owner logs a write, so a key is read several times. This keeps most repeats from watchers."""

    def __init__(self) -> None:
        self._recent: dict[int, int] = {}
        self._older: dict[int, int] = {}

    def is_new(self, event: Event, audience: int = 0) -> bool:
        name, state = hash((audience, event.key)), hash(tuple(version.dot for version in event.versions))
        was = self._recent.get(name, self._older.get(name))
        if len(self._recent) >= REMEMBERED_MAX:
            self._older, self._recent = self._recent, {}
        self._recent[name] = state
        return was != state


class Channel:
    def __init__(self, prefixes: tuple[bytes, ...]) -> None:
        self.prefixes = prefixes
        self.tail = Link()
        self.audience = 0  # It changes when a watcher joins, for whom nothing is a repeat.
        self.watchers = 0
        # An `Event` and a time-out take twice the memory.
        self._sleepers: dict[asyncio.Future[None], None] = {}

    def wake(self) -> None:
        for sleeper in self._sleepers:
            _wake(sleeper)

    async def sleep(self, loop: asyncio.AbstractEventLoop, until: float) -> None:
        """Wait until the time `until`, or until the channel is woken."""
        self._sleepers[sleeper := loop.create_future()] = None
        timer = loop.call_at(until + 0.001, _wake, sleeper)  # uvloop rounds to milliseconds.
        try:
            await sleeper
        finally:
            timer.cancel()
            del self._sleepers[sleeper]


def _wake(sleeper: asyncio.Future[None]) -> None:
    if not sleeper.done():
        sleeper.set_result(None)


class Channels:
    """All channels, found by key. A prefix that ends in a zero byte stands for one key."""

    def __init__(self) -> None:
        self._by_prefix: dict[bytes, dict[tuple[bytes, ...], Channel]] = {}
        self._lengths: Counter[int] = Counter()
        self._backlog: deque[tuple[list[Link], int]] = deque()
        self._backlog_bytes = 0
        self.watchers = 0

    @contextmanager
    def watching(self, prefixes: tuple[bytes, ...]) -> Iterator[Channel]:
        channel = self._by_prefix.get(prefixes[0], {}).get(prefixes) or self._open(prefixes)
        channel.watchers += 1
        self.watchers += 1
        try:
            yield channel
        finally:
            channel.watchers -= 1
            self.watchers -= 1
            if not channel.watchers:
                self._close(prefixes)
            self._trim(BACKLOG_BYTES if self.watchers else 0)

    def of(self, key: bytes) -> list[Channel]:
        key, by_prefix = key + b"\0", self._by_prefix
        found = (by_prefix.get(key[:length]) for length in self._lengths if length <= len(key))
        return [channel for channels in found if channels for channel in channels.values()]

    def publish(self, batch: int, news: dict[Channel, list[Event]], size: int) -> None:
        links = []
        for channel, events in news.items():
            links.append(link := channel.tail)
            link.events, link.batch = events, batch
            link.next = channel.tail = Link()
            channel.wake()
        self._backlog.append((links, size := size + EVENT_BYTES * len(links)))
        self._backlog_bytes += size
        self._trim(BACKLOG_BYTES + size)

    def cut(self, channel: Channel) -> None:
        """End the channel's streams, so that its watchers must resume from their cursors."""
        channel.tail.is_lost, channel.tail = True, Link()
        channel.wake()

    def cut_all(self) -> None:
        for channel in self._all():
            self.cut(channel)

    def wake_all(self) -> None:
        for channel in self._all():
            channel.wake()

    def _all(self) -> Iterator[Channel]:
        return (channel for channels in self._by_prefix.values() for channel in channels.values())

    def _trim(self, bytes_max: int) -> None:
        while self._backlog_bytes > bytes_max:
            links, size = self._backlog.popleft()
            self._backlog_bytes -= size
            for link in links:
                link.events, link.next, link.is_lost = (), None, True

    def _open(self, prefixes: tuple[bytes, ...]) -> Channel:
        channel = Channel(prefixes)
        for prefix in prefixes:
            self._by_prefix.setdefault(prefix, {})[prefixes] = channel
            self._lengths[len(prefix)] += 1
        return channel

    def _close(self, prefixes: tuple[bytes, ...]) -> None:
        for prefix in prefixes:
            del self._by_prefix[prefix][prefixes]
            if not self._by_prefix[prefix]:
                del self._by_prefix[prefix]
        self._lengths -= Counter(map(len, prefixes))
