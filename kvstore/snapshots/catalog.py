"""The list of snapshots. Each is the value of one hidden key, from before its first checkpoint is taken.

So a member may drop any checkpoint whose snapshot is not in a listing that it began afterwards.
"""

from contextlib import suppress
from functools import lru_cache
from types import NoneType

import msgspec

from cluster.rpc.methods import NOTHING, Message, Method
from cluster.rpc.peers import ignore_reply
from kvstore.listing.by_key import Range
from kvstore.model.changes import Applied, Change, Effect, Verdict, new_version
from kvstore.model.key_spaces import SNAPSHOT_MARK
from kvstore.model.problems import Problem, Refused, SnapshotNotFound
from kvstore.model.versions import Version
from kvstore.snapshots.snapshot import Kind, Snapshot
from kvstore.tables.registers import Registers
from kvstore.transactions.coordinator import is_in_doubt

PENDING_MS = 20_000  # How long one that is being taken outlives its coordinator.
UNUSED_MS = 10 * 60_000  # How long a temporary one outlives its last use.
RENEWAL_MS = 5000
PAGE_SNAPSHOTS = 100
TRIES = 3

KEYS = Range(bytes([SNAPSHOT_MARK]), bytes([SNAPSHOT_MARK + 1]))
SNAPSHOTS_CHANGED = Method("snapshots_changed", Message, NoneType)  # It only has space freed sooner.


class ClaimSnapshot(Change):
    """Takes a name that is free, or whose snapshot is still pending. That one then fails."""

    snapshot: Snapshot

    returns_the_value = False

    def apply(self, live: list[Version], now_ms: int) -> Applied:
        if (held := snapshot_in(live)) and not held.is_pending:
            return live, Verdict.CONDITION_FAILED
        return _stored(self.snapshot, now_ms), Verdict.DONE


class RenewSnapshot(Change):
    """Puts off the end of a snapshot that is still there. With `taken`, it is no longer pending."""

    id: bytes
    taken: Snapshot | None = None

    returns_the_value = False

    def apply(self, live: list[Version], now_ms: int) -> Applied:
        if not ((held := snapshot_in(live)) and held.id == self.id):
            return live, Verdict.CONDITION_FAILED
        return _stored(self.taken or held, now_ms), Verdict.DONE


class ForgetSnapshot(Change):
    id: bytes

    is_repeatable = True
    returns_the_value = False

    def apply(self, live: list[Version], now_ms: int) -> Applied:
        return [] if (held := snapshot_in(live)) and held.id == self.id else live, Verdict.DONE

    @property
    def may_remove(self) -> bool:
        return True


class SnapshotCatalog:
    """A method raises the `Problem` that it meets."""

    def __init__(self, registers: Registers) -> None:
        self._registers, self._mesh = registers, registers.mesh

    async def look_up(self, name: str) -> Snapshot:
        """This counts as a use of a temporary one."""
        versions = (await self._registers.start_read(_key_of(name)).result()).versions
        if not (snapshot := snapshot_in(versions)) or snapshot.is_pending:
            raise SnapshotNotFound(f"there is no snapshot {name}", "`kvstore snapshot list` names them")
        if 0 < versions[0].expires_ms < self._registers.now_ms() + UNUSED_MS:
            with suppress(Problem):  # The next use tries again.
                await self.renew(snapshot)
        return snapshot

    async def all(self) -> list[Snapshot]:
        """Pending and temporary ones too. Those that were taken or last used longest ago come first."""
        keys, found = KEYS, list[Version]()
        while True:
            values, edge = await self._registers.scan(keys, PAGE_SNAPSHOTS)
            found += (versions[0] for versions in values.values() if versions)
            if edge is None:
                return [_decoded(it.value) for it in sorted(found, key=lambda it: it.written_ms)]
            keys = keys.beyond(edge)

    async def claim(self, pending: Snapshot) -> None:
        if (await self._apply(pending, ClaimSnapshot(pending))).is_refused:
            raise Refused(f"there is a snapshot {pending.name} already", "delete it, or choose another name")

    async def renew(self, snapshot: Snapshot) -> bool:
        return not (await self._apply(snapshot, RenewSnapshot(snapshot.id))).is_refused

    async def publish(self, taken: Snapshot) -> bool:
        """False means that it has lost its name meanwhile."""
        effect = await self._apply(taken, RenewSnapshot(taken.id, taken))
        self._announce()
        return not effect.is_refused

    async def forget(self, snapshot: Snapshot) -> None:
        await self._apply(snapshot, ForgetSnapshot(snapshot.id))
        self._announce()

    async def _apply(self, snapshot: Snapshot, change: Change) -> Effect:
        """Each change names its snapshot's id, so one whose outcome is in doubt can be made again."""
        doubts: list[Problem] = []
        while len(doubts) < TRIES:
            try:
                return await self._registers.apply(_key_of(snapshot.name), change)
            except Problem as problem:
                doubts.append(problem)
                if not is_in_doubt(problem):
                    break
        raise doubts[0]

    def _announce(self) -> None:
        for node in self._mesh.membership.topology.nodes:
            self._mesh.peers.call(node, SNAPSHOTS_CHANGED, NOTHING, ignore_reply)


def snapshot_in(versions: list[Version]) -> Snapshot | None:
    return _decoded(versions[0].value) if versions else None


def _key_of(name: str) -> bytes:
    return KEYS.start + name.encode()


def _stored(snapshot: Snapshot, now_ms: int) -> list[Version]:
    life_ms = PENDING_MS if snapshot.is_pending else UNUSED_MS * (snapshot.kind is Kind.TEMPORARY)
    return [new_version(msgspec.msgpack.encode(snapshot), now_ms, life_ms and now_ms + life_ms + RENEWAL_MS)]


@lru_cache(maxsize=16)
def _decoded(value: bytes) -> Snapshot:
    return msgspec.msgpack.decode(value, type=Snapshot)
