"""Checks a request for one key against the limits and the grant, and starts it."""

from collections.abc import Sequence
from typing import assert_never

from cluster.errors import CallFailed
from cluster.membership.mesh import Mesh
from cluster.placement.ring import majority, position_of
from kvstore.admin.traffic import Traffic
from kvstore.atomic.operation import Atomic
from kvstore.atomic.routing import AtomicRouter
from kvstore.model import contexts
from kvstore.model.attempts import ClientAttempt
from kvstore.model.changes import new_version
from kvstore.model.encoding import decode
from kvstore.model.grants import Grant, Role
from kvstore.model.limits import check_value, checked_key, whole_number
from kvstore.model.problems import BadRequest, NotReady, below_level
from kvstore.model.settings import Settings
from kvstore.model.stats import Stats
from kvstore.model.versions import Clock, Version, spare_dots
from kvstore.replication.quorum import ALL, LINEARIZABLE, MAJORITY, SLOPPY, Quorum
from kvstore.replication.reads import Allowance, Read, Reader, Reading
from kvstore.replication.room import RoomCheck
from kvstore.replication.stamping import Writer
from kvstore.replication.writes import Write, Written
from kvstore.service.requests import DEFAULT, STRICT, Apply, Consistency, Delete, Get, Put, Request, Result
from kvstore.storage.records import Records


class Keys:
    """A method that starts an operation raises a `Problem` for what it can tell at once."""

    def __init__(
        self,
        mesh: Mesh,
        reader: Reader,
        linearizable_reader: Reader,
        writer: Writer,
        atomics: AtomicRouter,
        records: Records,
        settings: Settings,
        traffic: Traffic,
        stats: Stats,
    ) -> None:
        self._membership, self._clock, self._now = mesh.membership, mesh.clock, mesh.loop.time
        self._reader, self._writer, self._atomics = reader, writer, atomics
        self._linearizable_reader = linearizable_reader
        self._records, self._settings, self._traffic, self._stats = records, settings, traffic, stats
        self.check_room = RoomCheck(mesh)
        default = SLOPPY if settings.default_quorum == "sloppy" else LINEARIZABLE
        self._usual_quorums = {DEFAULT: default, STRICT: LINEARIZABLE}

    def start(
        self, grant: Grant, request: Request, allowance: Allowance | None = None
    ) -> Read | Write | Atomic:
        """`allowance` limits the bytes that a read may fetch."""
        key = self.checked_key(grant, request.key, Role.READ if isinstance(request, Get) else Role.WRITE)
        quorum = self._usual_quorums.get(request.consistency) or self.checked_quorum(request.consistency)
        if isinstance(request, Get):
            read = Read(key, quorum, self._now() + self._settings.request_timeout_s)
            read.allowance = allowance
            self._traffic.note(key)
            (self._linearizable_reader if quorum.linearizable else self._reader).submit(read)
            return read
        if isinstance(request, Put):
            version = self.checked_version(
                request.value, request.content_type, request.content_encoding, request.expires_ms
            )
            write = self.write(key, quorum, (version,), self._seen(key, request.context), request.attempt)
            write.ttl_ms = request.ttl_ms or 0
            return write
        if isinstance(request, Delete):
            return self.write(key, quorum, (), self._seen(key, request.context), request.attempt)
        if isinstance(request, Apply):
            return self._apply(key, quorum, request)
        assert_never(request)

    def checked_key(self, grant: Grant, text: str, role: Role) -> bytes:
        """The key, if it is valid and the grant allows `role` on it."""
        key = checked_key(text)
        if grant.everywhere < role:
            grant.check(role, key)
        return key

    def checked_quorum(self, consistency: Consistency) -> Quorum:
        self.check_ready()
        size, mode = consistency
        if size > 0:
            whole_number("r or w, if not one, majority or all,", size, self._copies())
        if mode == "linearizable" and not self._is_a_majority(size):
            raise BadRequest("a linearizable request needs at least a majority; leave r and w out")
        is_strict = (mode or self._settings.default_quorum) != "sloppy"
        return Quorum(size, is_strict, is_strict and self._is_a_majority(size))

    def checked_version(
        self, value: bytes, content_type: str, content_encoding: str, expires_ms: int
    ) -> Version:
        """A value that is within the limits, and ready to be written."""
        check_value(value, content_type, content_encoding, self._settings.value_bytes_max)
        return new_version(value, self._clock.now_ms(), expires_ms, content_type, content_encoding)

    def write(
        self,
        key: bytes,
        quorum: Quorum,
        versions: Sequence[Version],
        seen: Clock | None,
        attempt: ClientAttempt | None,
    ) -> Write:
        """Start a plain write whose key and values have been checked."""
        if versions:
            self.check_room(key, quorum)
        write = Write(key, quorum, self._now() + self._settings.request_timeout_s, versions, seen)
        write.attempt = attempt
        self._traffic.note(key)
        self._writer.start(write)
        return write

    async def read_own_copy(self, grant: Grant, text: str) -> Reading:
        """What this node holds, with no quorum and no repair."""
        position = position_of(self.checked_key(grant, text, Role.READ))
        if warming := self._records.warm([position]):  # This also waits while the database is reopened.
            await warming
        try:
            record = decode(self._records.get(position))
        except CallFailed as failure:
            raise NotReady(f"this node cannot say: {failure.detail}") from failure
        return Reading(record.clock, record.visible(self._clock.now_ms()), False)

    def context(self, key: bytes, result: Result) -> str:
        """The token with which a client replaces what it has seen in this result."""
        clock = result.clock
        dots = result.dots if clock.vector or clock.dots else ()
        if clock.vector and not isinstance(result, Written) and (spare := spare_dots(result.versions)):
            clock, dots = clock.join(Clock(vector=spare)), [*dots, *spare]
        return contexts.issue(clock, dots, key, self._membership.topology.cluster_key)

    def check_ready(self) -> None:
        if obstacle := self._membership.why_not_ready():
            raise NotReady(obstacle)

    def require_level(self, level: int, what_waits: str) -> None:
        self.check_ready()
        if self._membership.topology.level < level:
            raise below_level(level, what_waits)

    def checked_atomic_quorum(self, quorum: Quorum, attempt: ClientAttempt | None) -> Quorum:
        """The quorum for an atomic operation or a transaction, if the client's attempt is still in time."""
        if not self._is_a_majority(quorum.size):
            raise BadRequest("an atomic operation needs at least a majority; leave r and w out")
        if attempt:
            attempt.check_stamp(int(self._clock.now_s() * 1e6))
        return LINEARIZABLE._replace(size=quorum.size)

    def _apply(self, key: bytes, quorum: Quorum, request: Apply) -> Atomic:
        request.change.check(self._settings.value_bytes_max)
        self.require_level(2, "atomic operations wait")
        quorum = self.checked_atomic_quorum(quorum, request.attempt)
        if request.change.needs_room:
            self.check_room(key, quorum)
        operation = Atomic(key, quorum, self._now() + self._settings.request_timeout_s, request.change)
        self._traffic.note(key)
        self._stats.atomic_operations += 1
        self._atomics.start(operation)
        return operation

    def _seen(self, key: bytes, context: str | None) -> Clock | None:
        if context is None:
            return None
        self.check_ready()
        return contexts.parse(context, key, self._membership.topology.cluster_key)

    def _is_a_majority(self, size: int) -> bool:
        return size in (MAJORITY, ALL) or size >= majority(self._copies())

    def _copies(self) -> int:
        return max(ring.copies for ring in self._membership.topology.rings)
