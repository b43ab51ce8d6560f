"""What a node does for a coordinator, as an owner of a key or as a stand-in for one."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Annotated, NamedTuple

from msgspec import Meta

from cluster.errors import CallFailed, Reason
from cluster.membership.view import Membership
from cluster.placement.ring import NodeId
from cluster.ports import Entry
from cluster.rpc.peers import Method, Peers
from kvstore.model import versions
from kvstore.model.encoding import decode, encode, highest_stamp
from kvstore.model.versions import Clock, Dot, Record, Version
from kvstore.settings import SIBLING_BYTES_FACTOR, SIBLINGS_MAX, Settings
from kvstore.stats import Stats
from kvstore.storage.hints import Hints
from kvstore.storage.records import Edit, Records

Position = Annotated[bytes, Meta(min_length=9)]
Stamp = Annotated[int, Meta(ge=0, le=1 << 62)]
Target = Annotated[NodeId, Meta(ge=0)]


class Update(NamedTuple):
    """A write with a context, before it has a dot."""

    position: Position
    seen: Clock
    version: Version
    cancelled: tuple[int, ...]


class Minted(NamedTuple):
    dot: Dot
    record: bytes


# A stand-in's methods take the same argument as an owner's, and then the owners that it stands in for.
READ = Method("read", tuple[list[bytes]], fenced=True)
READ_HINTS = Method("read_hints", tuple[list[bytes], list[Target]], fenced=True)
STAMP = Method("stamp", tuple[list[bytes]], fenced=True)
STAMP_HINTS = Method("stamp_hints", tuple[list[bytes], list[Target]], fenced=True)
STORE = Method("store", tuple[list[Entry]], fenced=True, durable=True)
STORE_HINTS = Method("store_hints", tuple[list[Entry], list[Target]], fenced=True, durable=True)
MINT = Method("mint", tuple[list[Update], Stamp, int, bool], fenced=True, timeout_s=0.15)

REPLY_BYTES = 4 << 20  # A reply stops after the record that passes this; the caller asks again.
ATTEMPTS_REMEMBERED = 4096


class Stamps:
    """Issues stamps that rise across all keys, and follow the wall clock when that is ahead."""

    def __init__(self, wall_clock: Callable[[], float]) -> None:
        self._wall_clock = wall_clock
        self._last = 0

    def above(self, stamp: int, count: int = 1) -> int:
        """The first of `count` new consecutive stamps."""
        first = max(stamp + 1, self._last + 1, int(self._wall_clock() * 1e6))
        self._last = first + count - 1
        return first


class Replica:
    def __init__(
        self,
        membership: Membership,
        peers: Peers,
        records: Records,
        hints: Hints,
        stamps: Stamps,
        settings: Settings,
        stats: Stats,
        rng: Random,
        now_ms: Callable[[], int],
    ) -> None:
        self._membership = membership
        self._records = records
        self._hints = hints
        self._stamps = stamps
        self._sibling_bytes_max = SIBLING_BYTES_FACTOR * settings.value_bytes_max
        self._stats = stats
        self._rng = rng
        self._now_ms = now_ms
        self._actor, self._actor_era = 0, (-1, -1)
        self._attempts: dict[int, None] = {}
        peers.serve(READ, lambda positions: self._read(records.get, positions))
        peers.serve(READ_HINTS, lambda positions, _owners: self._read(hints.get, positions))
        peers.serve(STAMP, lambda positions: self._highest(records.get, positions))
        peers.serve(STAMP_HINTS, lambda positions, _owners: self._highest(hints.get, positions))
        peers.serve(STORE, self._store)
        peers.serve(STORE_HINTS, hints.add)
        peers.serve(MINT, self.mint)

    def mint(
        self, updates: Sequence[Update], above: int, attempt: int, as_owner: bool
    ) -> list[Minted | None]:
        """Give dots to the first updates, as many as fit one reply. None means too many siblings.

        There is no sync: if this node loses the dot, it also takes a new actor id.
        """
        self._check_first_time(attempt)
        get = self._records.get if as_owner else self._hints.get
        latest: dict[bytes, bytes] = {}
        edits: list[Edit] = []
        results: list[Minted | None] = []
        size = 0
        for position, seen, version, cancelled in updates:
            old = latest.get(position) or get(position)
            held = decode(old)
            if self._over_limit(held.versions):
                # Expired siblings would otherwise pile up in a key that is never still enough for a purge.
                held = held._replace(versions=tuple(held.visible(self._now_ms())))
            actor = self._own_actor() if as_owner else self._rng.getrandbits(63)
            dot = (self._stamps.above(max(above, held.clock.highest, seen.highest)), actor)
            version = Version(dot, attempt, *version[2:])
            record = versions.updated(held, seen, version, cancelled)
            if self._too_many_siblings(held, record):
                results.append(None)
                continue
            new = latest[position] = encode(record)
            edits.append((position, old, new))
            if not as_owner:
                # Old versions must not travel from hint to hint, where a purge could miss them.
                new = encode(versions.updated(versions.EMPTY, seen, version, cancelled))
            results.append(Minted(dot, new))
            size += len(new)
            if size >= REPLY_BYTES:
                break
        if as_owner:
            self._records.apply(edits)
        return results

    def _own_actor(self) -> int:
        """A clock entry vouches for all its actor's earlier dots, so it ends when any may be forgotten.

        That is after a reload, and in a new epoch, in which this node may drop an arc.
        """
        era = (self._records.reloads, self._membership.topology.epoch)
        if self._actor_era != era:
            self._actor, self._actor_era = self._rng.getrandbits(63), era
        return self._actor

    def _check_first_time(self, attempt: int) -> None:
        if attempt in self._attempts:
            raise CallFailed(Reason.BAD_CALL, "a repeated attempt")
        if len(self._attempts) >= ATTEMPTS_REMEMBERED:
            self._attempts = dict.fromkeys(list(self._attempts)[ATTEMPTS_REMEMBERED // 2 :])
        self._attempts[attempt] = None

    def _too_many_siblings(self, before: Record, after: Record) -> bool:
        now_ms = self._now_ms()
        live = after.visible(now_ms)
        return len(live) > max(1, len(before.visible(now_ms))) and self._over_limit(live)

    def _over_limit(self, siblings: Sequence[Version]) -> bool:
        return len(siblings) > SIBLINGS_MAX or sum(len(v.value) for v in siblings) > self._sibling_bytes_max

    def _read(self, get: Callable[[bytes], bytes | None], positions: list[bytes]) -> tuple[bytes | None, ...]:
        found = []
        size = 0
        for position in positions:
            record = get(position)
            found.append(record)
            if record:
                size += len(record)
                if size >= REPLY_BYTES:
                    break
        self._stats.replica_operations += len(found)
        return tuple(found)

    def _highest(self, get: Callable[[bytes], bytes | None], positions: list[bytes]) -> int:
        """Never below a purged stamp, so that a tombstone which another owner still holds buries nothing."""
        return max([self._records.watermark, *map(highest_stamp, filter(None, map(get, positions)))])

    def _store(self, entries: list[Entry]) -> None:
        self._stats.replica_operations += len(entries)
        self._records.merge(entries)
