"""What a node does for a coordinator, as an owner of a key or as a stand-in for one."""

from collections.abc import Iterator, Sequence
from random import Random

from cluster.errors import CallFailed, Reason
from cluster.membership.mesh import Mesh
from kvstore.model import versions
from kvstore.model.encoding import decode, encode, highest_stamp, without_values
from kvstore.model.limits import SIBLING_BYTES_FACTOR, SIBLINGS_MAX
from kvstore.model.stats import Stats
from kvstore.model.versions import NO_DOT, Record, Version
from kvstore.replication import calls
from kvstore.replication.calls import Copies, Lookup, Mint, Minted, Positions, Rows, Stamps
from kvstore.replication.yielding import Yielding
from kvstore.storage.damage import refusal
from kvstore.storage.hints import Hints
from kvstore.storage.records import Records

REPLY_BYTES = 4 << 20  # A reply stops after the record that passes this; the caller asks again.
SMALL_RECORD_BYTES = 2048
VERSION_BYTES = 256  # About what a version takes besides its value.
ATTEMPTS_REMEMBERED = 4096


class Replica:
    """Serves the calls in `calls.py`."""

    def __init__(
        self,
        mesh: Mesh,
        records: Records,
        hints: Hints,
        yielding: Yielding,
        value_bytes_max: int,
        stats: Stats,
        rng: Random,
    ) -> None:
        self._membership, self._clock = mesh.membership, mesh.clock
        self._records = records
        self._hints, self._wanted = hints, yielding.wanted
        self._sibling_bytes_max = SIBLING_BYTES_FACTOR * value_bytes_max
        self._stats = stats
        self._rng = rng
        self._actor, self._actor_era = 0, (-1, -1)
        self._attempts: dict[int, None] = {}
        serve = mesh.peers.serve
        serve(calls.READ_EACH, self.read, lambda lookup: records.warm(lookup.positions))
        serve(
            calls.READ_WITHOUT_VALUES, self._read_without_values, lambda asked: records.warm(asked.positions)
        )
        serve(calls.STAMP_EACH, self._stamps, lambda lookup: records.warm(lookup.positions))
        serve(calls.STORE, self._store, lambda stored: records.warm(at for at, _ in stored.rows))
        serve(
            calls.STORE_AND_GET_WATERMARK,
            self._store_and_get_watermark,
            lambda stored: records.warm(at for at, _ in stored.rows),
        )
        serve(calls.STORE_HINTS, lambda hinted: hints.add(hinted.rows, hinted.owners))
        serve(calls.MINT, self.mint)
        serve(calls.READ, self._read_vouched)

    def mint(self, mint: Mint) -> list[Minted | None]:
        """Give dots to the first updates, as many as fit one reply. None means too many siblings.

        There is no sync: if this node loses the dot, it also takes a new actor id.
        """
        self._check_first_time(mint.attempt)
        get = self._records.get if mint.as_owner else self._hints.get
        least = max(mint.above, self._records.watermark, int(self._clock.now_s() * 1e6))
        stored: dict[bytes, bytes | None] = {}
        latest: dict[bytes, Record] = {}
        results: list[Minted | None] = []
        size, is_shared = 0, mint.as_owner and mint.shares_records
        for position, seen, version, cancelled in mint.updates:
            if position not in stored:
                stored[position] = get(position)
            held = latest.get(position) or decode(stored[position])
            if self._over_limit(held.versions):
                # Expired siblings would otherwise pile up in a key that is never still enough for a purge.
                held = held._replace(versions=tuple(held.visible(self._clock.passed_ms())))
            if version.dot == NO_DOT:
                actor = self._own_actor() if mint.as_owner else self._rng.getrandbits(63)
                dot = (max(least, held.clock.highest, seen.highest) + 1, actor)
                version = version.with_dot(dot, version.attempt or mint.attempt)
                record = versions.updated(held, seen, version, cancelled)
            else:
                record = versions.merge(held, versions.updated(versions.EMPTY, seen, version, cancelled))
            if self._too_many_siblings(held, record):
                results.append(None)
                continue
            is_known = position in latest
            latest[position] = record
            if not mint.as_owner:
                # Old versions must not travel from hint to hint, where a purge could miss them.
                record = versions.updated(versions.EMPTY, seen, version, cancelled)
            results.append(Minted(version.dot, b"" if is_shared else encode(record)))
            sent = (version,) if is_shared and is_known else record.versions
            if (size := size + sum(len(it.value) + VERSION_BYTES for it in sent)) >= REPLY_BYTES:
                break
        if not mint.as_owner:
            return results
        records = {position: encode(record) for position, record in latest.items()}
        self._records.apply([(position, stored[position], new) for position, new in records.items()])
        return [
            minted and Minted(minted.dot, minted.record or records.pop(update.position, b""))
            for update, minted in zip(mint.updates, results, strict=False)
        ]

    def _own_actor(self) -> int:
        """This node's actor id. It vouches for all its earlier dots, so it ends when any may be lost.

        That is after a disk error or damage, and in a new epoch, in which this node may drop an arc.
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
        now_ms = self._clock.now_ms() if self._clock.known else 0
        live = after.visible(now_ms)
        return len(live) > max(1, len(before.visible(now_ms))) and self._over_limit(live)

    def _over_limit(self, siblings: Sequence[Version]) -> bool:
        return len(siblings) > SIBLINGS_MAX or sum(len(v.value) for v in siblings) > self._sibling_bytes_max

    def read(self, lookup: Lookup) -> Copies:
        records: list[bytes | None] = []
        doubted: list[int] = []
        size = 0
        for record in self._look_up(lookup, doubted):
            records.append(record)
            if record and (size := size + len(record)) >= REPLY_BYTES:
                break
        self._stats.replica_operations += len(records)
        return Copies(records, doubted)

    def _read_without_values(self, asked: Positions) -> Copies:
        """A small record is sent as it is, which costs less than taking its values out."""
        copies = self.read(Lookup(asked.positions, as_stand_in=False))
        records = [without_values(it) if it and len(it) > SMALL_RECORD_BYTES else it for it in copies.records]
        return Copies(records, copies.doubted)

    def _read_vouched(self, asked: Positions) -> list[bytes | None]:
        copies = self.read(Lookup(asked.positions, as_stand_in=False))
        if copies.doubted:
            raise refusal()
        return copies.records

    def _stamps(self, lookup: Lookup) -> Stamps:
        """Each key's highest stamp, but at least the watermark, so a leftover tombstone buries nothing."""
        watermark = self._records.watermark
        doubted: list[int] = []
        highest = [
            max(watermark, highest_stamp(record)) if record else watermark
            for record in self._look_up(lookup, doubted)
        ]
        if not self._wanted:
            return Stamps(highest, doubted)
        return Stamps(highest, doubted, [at for at, it in enumerate(lookup.positions) if it in self._wanted])

    def _look_up(self, lookup: Lookup, doubted: list[int]) -> Iterator[bytes | None]:
        """Yield each key's record. One that damage may have cost is None, and its index joins `doubted`."""
        get = self._hints.get if lookup.as_stand_in else self._records.get
        for index, position in enumerate(lookup.positions):
            try:
                yield get(position)
            except CallFailed as failure:
                if failure.reason != Reason.DAMAGED:
                    raise
                doubted.append(index)
                yield None

    def _store(self, stored: Rows) -> None:
        self._stats.replica_operations += len(stored.rows)
        self._records.merge(stored.rows)

    def _store_and_get_watermark(self, stored: Rows) -> int:
        self._store(stored)
        return self._records.watermark
