"""Which keys this node has changed, for watchers. It is kept from level 2 on.

An entry is written with its records, and is named by the offset of its end. Offsets count bytes. After damage
or a wipe they start again in a new era, above all earlier ones, so a reader can always tell that it has lost
some. Only a node that owns nothing is wiped, so what came before a wipe is no loss.
"""

import asyncio
from collections import deque
from collections.abc import Iterator

import msgspec

from kvstore.storage.disk import CHANGES, MARKS, KeyWrite
from kvstore.storage.store import Store

FLOOR = MARKS + b"changes"  # The entries up to this offset are gone.
BYTES_MAX = 1 << 30
ERA_BITS = 48
FORGOTTEN_ERAS = 32
ENTRY_BYTES = 16  # About what one takes besides its keys.
TRIMS_PER_RETENTION = 16

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[bytes]).decode


class ChangeLog:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._head: int | None = None  # Not known until it is first needed.
        self._heads: deque[tuple[float, int]] = deque()  # By monotonic time, so no wrong clock trims the log.
        self._grown = asyncio.Event()
        self.size_bytes = 0  # At the last trim.
        store.on_reload(self.forget)

    @property
    def floor(self) -> int:
        if (stored := self._store.get(FLOOR)) is None:
            self._store.write([(FLOOR, stored := self._start_of_era())])
            self.forget()
        return int.from_bytes(stored)

    @property
    def end(self) -> int:
        """The offset after the last entry."""
        floor, last = self.floor, next(self._store.scan(CHANGES, descending=True), None)
        return max(floor, int.from_bytes(last[0])) if last else floor

    @property
    def origin(self) -> int:
        """Where the log began after the last wipe."""
        return int.from_bytes(self._store.load("origin") or b"")

    def begin_era(self) -> None:
        """Start a new era before the stored log is deleted, so that no offset is used twice."""
        self._store.save("eras", (self._era() + 1).to_bytes(2))

    def skip_forgotten_eras(self) -> None:
        """Jump past the eras that may have begun since a directory from the past was copied."""
        self._store.save("eras", (self._era() + FORGOTTEN_ERAS).to_bytes(2))

    def wipe_with_the_store(self) -> None:
        self.begin_era()
        self._store.wipe()
        # Saved last, or a crash could leave the old log below it.
        self._store.save("origin", self._start_of_era())

    def entry(self, keys: list[bytes]) -> KeyWrite:
        """The change that logs `keys`. It moves the log's head, so it must be written at once."""
        data = _encode(keys)
        head = self._head = (self.end if self._head is None else self._head) + ENTRY_BYTES + len(data)
        self._grown.set()
        return CHANGES + head.to_bytes(8), data

    def after(self, offset: int) -> Iterator[tuple[int, list[bytes]]]:
        for end, data in self._store.scan(CHANGES, (offset + 1).to_bytes(8)):
            yield int.from_bytes(end), _decode(data)

    async def grown(self) -> None:
        self._grown.clear()
        await self._grown.wait()

    def trim(self, now: float, retention_s: float) -> None:
        """Drop entries past the retention or the size limit. The node's downtime does not count."""
        floor, end, heads = self.floor, self.end, self._heads
        if not heads or now - heads[-1][0] >= retention_s / TRIMS_PER_RETENTION:
            heads.append((now, end))
        kept_after = end - BYTES_MAX * 7 // 8 if end - floor > BYTES_MAX else floor
        while heads and now - heads[0][0] > retention_s:
            kept_after = max(kept_after, heads.popleft()[1])
        self.size_bytes = end - kept_after
        if kept_after > floor:
            self._store.write([(FLOOR, kept_after.to_bytes(8))])
            self._store.delete_ranges([(CHANGES, CHANGES + (kept_after + 1).to_bytes(8))])

    def forget(self) -> None:
        """Drop what is cached of the log, because the stored one has changed underneath."""
        self._head = None
        self._heads.clear()

    def _era(self) -> int:
        return int.from_bytes(self._store.load("eras") or b"")

    def _start_of_era(self) -> bytes:
        return (self._era() << ERA_BITS).to_bytes(8)
