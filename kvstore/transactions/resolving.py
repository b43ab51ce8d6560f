"""Ends the locks of an attempt whose outcome its coordinator knows, in one round and without Paxos.

Whoever ends a lock arrives at the same record, and that outranks the lock in every merge. So there is nothing
to agree on, and each owner works the record out from its own copy.
"""

from cluster.membership.mesh import Mesh
from cluster.moves.records import Row
from cluster.placement.ring import cell_at, key_at
from cluster.rpc.methods import Message, Method
from kvstore.atomic.applying import resolved
from kvstore.atomic.locks import ResolveLock
from kvstore.atomic.operation import Atomic
from kvstore.atomic.proposer import Proposer
from kvstore.atomic.routing import AtomicRouter
from kvstore.model.changes import Effect
from kvstore.model.encoding import decode, encode
from kvstore.model.stats import Stats
from kvstore.model.versions import Clock
from kvstore.replication.calls import Position
from kvstore.replication.rounds import Call, Step
from kvstore.replication.tally import Tally
from kvstore.storage.damage import Damage
from kvstore.storage.records import Records


class Resolve(Message):
    locks: list[tuple[Position, ResolveLock]]


# For each key, whether the owner had the lock and has ended it.
RESOLVE = Method("resolve_locks", Resolve, list[bool], same_epoch=True, durable=True)


class Resolving(Step[Atomic, bool]):
    """Takes operations whose change is a `ResolveLock`. Paxos ends a lock that too few owners have."""

    asks_every_owner = True

    def __init__(
        self,
        mesh: Mesh,
        stats: Stats,
        router: AtomicRouter,
        proposer: Proposer,
        records: Records,
        damage: Damage,
    ) -> None:
        super().__init__(mesh, stats)
        self._router, self._proposer, self._records, self._damage = router, proposer, records, damage
        mesh.peers.serve(RESOLVE, self._resolve, lambda asked: records.warm(at for at, _ in asked.locks))

    def ask(self, call: Call[Atomic, bool]) -> None:
        locks = [(it.position, it.change) for it in call.operations if isinstance(it.change, ResolveLock)]
        self.send(call, RESOLVE, Resolve(locks), list)

    def decided(self, tallies: list[Tally[Atomic, bool]]) -> None:
        for tally in tallies:
            if self._has_ended(tally):
                tally.subject.conclude(Effect(Clock(), []))
            else:
                tally.subject.leave_its_wave()
                self._router.start(tally.subject)

    def _has_ended(self, tally: Tally[Atomic, bool]) -> bool:
        return all(tally.answers.values())

    def _resolve(self, asked: Resolve) -> list[bool]:
        rows: list[Row] = []
        have_ended = []
        for position, change in asked.locks:
            is_doubted = self._damage.doubts(cell_at(position))
            held = decode(None if is_doubted else self._records.get(position)).without_slot()
            have_ended.append((ended := resolved(held, change)) is not held)
            if ended is not held:
                rows.append((position, encode(ended)))
        self._records.merge(rows, is_from_paxos=not self.mesh.membership.topology.move)
        for position, _ in asked.locks:
            self._proposer.note_end_of_lock(key_at(position))
        return have_ended
