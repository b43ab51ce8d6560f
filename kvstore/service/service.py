"""Everything that a client can do with keys, with its limits and its grant checked. It knows no transport.

Single requests, batches, imports and the simulator all come through here. A method that starts an
operation raises a `Problem` for what it can tell at once; the rest is in the operation's outcome.
"""

from collections.abc import AsyncGenerator, Sequence

from cluster.errors import CallFailed
from cluster.membership.mesh import Mesh
from cluster.placement.ring import majority, position_of
from kvstore.admin.traffic import Traffic
from kvstore.atomic.proposer import Atomic
from kvstore.atomic.routing import AtomicRouter
from kvstore.listing.pages import KeyPage, Listing, Pages
from kvstore.model import contexts
from kvstore.model.atomic import KEEP, NUMBER_MAX, NUMBER_MIN, Change, Condition, Effect
from kvstore.model.attempts import ClientAttempt
from kvstore.model.encoding import decode
from kvstore.model.grants import Grant, Role
from kvstore.model.limits import (
    BATCH_OPERATIONS_MAX,
    PAGE_KEYS_MAX,
    TTL_MAX_S,
    checked_key,
    checked_label,
    signed_number,
    whole_number,
)
from kvstore.model.problems import (
    BadRequest,
    ContextRequired,
    NotReady,
    TooLarge,
    below_level_2,
    time_unknown,
)
from kvstore.model.settings import Settings
from kvstore.model.stats import Stats
from kvstore.model.versions import NO_DOT, Clock, Version, spare_dots
from kvstore.replication.quorum import ALL, LINEARIZABLE, MAJORITY, SLOPPY, STRICT, Quorum
from kvstore.replication.reads import Allowance, Read, Reader, Reading
from kvstore.replication.room import RoomCheck
from kvstore.replication.writes import Write, Writer, Written, all_written
from kvstore.service.admission import Admission
from kvstore.storage.records import Records
from kvstore.watch import cursors
from kvstore.watch.cursors import Cursor
from kvstore.watch.stream import Update, Watches

_NAMED_SIZES = {"one": 1, "majority": MAJORITY, "all": ALL}


class Service:
    def __init__(
        self,
        mesh: Mesh,
        reader: Reader,
        writer: Writer,
        pages: Pages,
        watches: Watches,
        atomics: AtomicRouter,
        linearizable_reader: Reader,
        records: Records,
        settings: Settings,
        admission: Admission,
        traffic: Traffic,
        stats: Stats,
    ) -> None:
        self._membership, self._clock, self._now = mesh.membership, mesh.clock, mesh.loop.time
        self._reader, self._writer, self._pages = reader, writer, pages
        self.watches = watches
        self._atomics, self._linearizable_reader = atomics, linearizable_reader
        self._records = records
        self._check_room = RoomCheck(mesh)
        self._timeout_s = settings.request_timeout_s
        self._traffic = traffic
        self._stats = stats
        self.admission = admission  # A front asks it first, since only the front knows what one request is.
        self.value_bytes_max = settings.value_bytes_max
        self._default_mode = settings.default_quorum
        self.default_quorum = SLOPPY if settings.default_quorum == "sloppy" else LINEARIZABLE

    def check_ready(self) -> None:
        if obstacle := self._membership.why_not_ready():
            raise NotReady(obstacle)

    def time_us(self) -> int | None:
        """The cluster's time, if this node knows it."""
        return int(self._clock.now_s() * 1e6) if self._clock.known else None

    def key(self, grant: Grant, text: str, role: Role) -> bytes:
        """The key, if it is valid and the grant allows `role` on it. A front may ask before any work."""
        key = checked_key(text)
        if grant.everywhere < role:
            grant.check(role, key)
        return key

    def quorum(self, name: str, size: str | int | None, mode: str | None) -> Quorum:
        """From a client's words. `name` is `r` or `w`."""
        self.check_ready()
        if mode not in (None, "sloppy", "strict", "linearizable"):
            raise BadRequest("quorum must be sloppy, strict or linearizable")
        if size is None or size in _NAMED_SIZES:
            count = _NAMED_SIZES[str(size or "majority")]
        else:
            count = whole_number(f"{name}, if not one, majority or all,", size, self._copies())
        is_strict, is_a_majority = (mode or self._default_mode) != "sloppy", self._is_a_majority(count)
        if mode == "linearizable" and not is_a_majority:
            raise BadRequest("a linearizable request needs at least a majority; leave r and w out")
        return Quorum(count, is_strict, is_strict and is_a_majority)

    def get(
        self, grant: Grant, text: str, quorum: Quorum = LINEARIZABLE, allowance: Allowance | None = None
    ) -> Read:
        key = self.key(grant, text, Role.READ)
        read = Read(key, quorum, self._now() + self._timeout_s)
        read.allowance = allowance
        self._count(key)
        (self._linearizable_reader if quorum.linearizable else self._reader).submit(read)
        return read

    def get_local(self, grant: Grant, text: str) -> Reading:
        """This node's own copy, with no quorum and no repair."""
        try:
            record = decode(self._records.get(position_of(self.key(grant, text, Role.READ))))
        except CallFailed as failure:
            raise NotReady(f"this node cannot say: {failure.detail}") from failure
        return Reading(record.clock, record.visible(self._clock.now_ms()), False)

    def put(
        self,
        grant: Grant,
        text: str,
        version: Version,
        quorum: Quorum = LINEARIZABLE,
        *,
        context: str | None = None,
        context_required: bool = False,
        ttl: str | float | None = None,
        condition: Condition | None = None,
        attempt: ClientAttempt | None = None,
    ) -> Write | Atomic:
        key = self.key(grant, text, Role.WRITE)
        ttl_ms = 0 if ttl is None else KEEP if ttl == "keep" else _ttl_ms(ttl)
        if condition or ttl_ms == KEEP:
            change = Change("put", condition, ttl_ms, *version[2:5])
            return self._change(key, change, quorum, attempt, context)
        write = self._write(key, quorum, (version,), self.seen(key, context, context_required), attempt)
        write.ttl_ms = ttl_ms
        return write

    def delete(
        self,
        grant: Grant,
        text: str,
        quorum: Quorum = LINEARIZABLE,
        *,
        context: str | None = None,
        context_required: bool = False,
        condition: Condition | None = None,
        attempt: ClientAttempt | None = None,
    ) -> Write | Atomic:
        key = self.key(grant, text, Role.WRITE)
        if condition:
            return self._change(key, Change("delete", condition), quorum, attempt, context)
        return self._write(key, quorum, (), self.seen(key, context, context_required), attempt)

    def increment(
        self,
        grant: Grant,
        text: str,
        quorum: Quorum = LINEARIZABLE,
        *,
        by: str | int | None = None,
        least: str | int | None = None,
        most: str | int | None = None,
        ttl: str | float | None = None,
        condition: Condition | None = None,
        attempt: ClientAttempt | None = None,
    ) -> Atomic:
        key = self.key(grant, text, Role.WRITE)
        change = Change(
            "increment",
            condition,
            0 if ttl is None else _ttl_ms(ttl),
            by=1 if by is None else signed_number("by", by),
            least=NUMBER_MIN if least is None else signed_number("min", least),
            most=NUMBER_MAX if most is None else signed_number("max", most),
        )
        if change.least > change.most:
            raise BadRequest("min is above max")
        return self._change(key, change, quorum, attempt)

    def touch(
        self,
        grant: Grant,
        text: str,
        ttl: str | float | None,
        quorum: Quorum = LINEARIZABLE,
        *,
        condition: Condition | None = None,
        attempt: ClientAttempt | None = None,
    ) -> Atomic:
        key = self.key(grant, text, Role.WRITE)
        if ttl is None:
            raise BadRequest("a touch needs a ttl: seconds, or none")
        change = Change("touch", condition, 0 if ttl == "none" else _ttl_ms(ttl))
        return self._change(key, change, quorum, attempt)

    def overwrite(self, grant: Grant, text: str, version: Version, ttl_ms: int) -> Write:
        """A strict one. This and `change` are for a front that has checked its own kinds of parameter."""
        write = self._write(self.key(grant, text, Role.WRITE), STRICT, (version,), None)
        write.ttl_ms = ttl_ms
        return write

    def change(self, grant: Grant, text: str, change: Change) -> Atomic:
        return self._change(self.key(grant, text, Role.WRITE), change, STRICT)

    def restore(
        self,
        grant: Grant,
        text: str,
        versions: Sequence[Version],
        quorum: Quorum,
        seen: Clock | None,
        attempt: ClientAttempt | None = None,
    ) -> Write:
        """Write several siblings at once, with the times that they had."""
        return self._write(self.key(grant, text, Role.WRITE), quorum, versions, seen, attempt)

    async def page(self, grant: Grant, listing: Listing, cursor: str, limit: str | int) -> KeyPage:
        prefixes = grant.narrowed(Role.READ, listing.prefix.encode())
        return await self._page(listing, prefixes, cursor, whole_number("limit", limit, PAGE_KEYS_MAX))

    async def delete_page(
        self,
        grant: Grant,
        listing: Listing,
        cursor: str,
        limit: str | int,
        quorum: Quorum = STRICT,
        attempt: ClientAttempt | None = None,
    ) -> tuple[int, str | None]:
        """Returns how many keys were deleted, and the cursor."""
        prefixes = grant.narrowed(Role.WRITE, listing.prefix.encode())
        items, following = await self._page(
            listing, prefixes, cursor, whole_number("limit", limit, BATCH_OPERATIONS_MAX)
        )
        async with self.admission.large.turn(len(items), 0):
            await all_written([self._write(key, quorum, (), None, attempt) for key, _ in items])
        return len(items), following

    def watch(
        self, grant: Grant, prefix: str, cursor: str = "", *, initial: bool = False, heartbeat_s: float
    ) -> AsyncGenerator[Update, None]:
        prefixes = grant.narrowed(Role.READ, _watched(prefix))
        self._require_level_2("watching waits")
        place = cursors.parse(cursor, self._membership.topology.cluster_id) if cursor else None
        return self.watches.updates(prefixes, place, initial=initial, heartbeat_s=heartbeat_s)

    def watch_key(self, grant: Grant, text: str, *, heartbeat_s: float) -> AsyncGenerator[Update, None]:
        key = self.key(grant, text, Role.READ)
        self._require_level_2("watching waits")
        return self.watches.updates(
            (key + b"\0",), None, initial=False, heartbeat_s=heartbeat_s, is_brief=True
        )

    def cursor_text(self, cursor: Cursor) -> bytes:
        return cursors.text_of(cursor, self._membership.topology.cluster_id)

    def version(self, value: bytes, content_type: str = "", content_encoding: str = "") -> Version:
        """A value that is ready to be written."""
        if len(value) > self.value_bytes_max:
            raise TooLarge(
                f"the value is over the limit of {self.value_bytes_max} bytes; send it in smaller parts"
            )
        return Version(
            NO_DOT,
            0,
            value,
            content_type and checked_label("the content type", content_type),
            content_encoding and checked_label("the content encoding", content_encoding),
            self._clock.now_ms(),
            0,
        )

    def has_expired(self, version: Version) -> bool:
        if version.expires_ms and not self._clock.known:
            raise time_unknown()
        return version.expired(self._clock.now_ms())

    def seen(self, key: bytes, context: str | None, required: bool) -> Clock | None:
        """What a write's context has seen; None for an overwrite."""
        if context is not None:
            self.check_ready()
            return contexts.parse(context, key, self._membership.topology.cluster_key)
        if required:
            raise ContextRequired("this write needs a context: send the KV-Context of a read, or 'none'")
        return None

    def context(self, key: bytes, outcome: Reading | Written | Effect) -> str:
        clock, dots = outcome.clock, outcome.dots
        if clock.vector and not isinstance(outcome, Written) and (spare := spare_dots(outcome.versions)):
            clock, dots = clock.join(Clock(vector=spare)), [*dots, *spare]
        return contexts.issue(clock, dots, key, self._membership.topology.cluster_key)

    def _write(
        self,
        key: bytes,
        quorum: Quorum,
        versions: Sequence[Version],
        seen: Clock | None,
        attempt: ClientAttempt | None = None,
    ) -> Write:
        if versions:
            self._check_room(key, quorum)
        write = Write(key, quorum, self._now() + self._timeout_s, versions, seen)
        write.attempt = attempt
        self._count(key)
        self._writer.start(write)
        return write

    def _change(
        self,
        key: bytes,
        change: Change,
        quorum: Quorum,
        attempt: ClientAttempt | None = None,
        context: str | None = None,
    ) -> Atomic:
        if context is not None:
            raise BadRequest("an atomic write takes no context; send its condition or KV-Context, not both")
        if attempt:
            attempt.check_stamp(int(self._clock.now_s() * 1e6))
        operation = Atomic(key, self._linearizable(quorum), self._now() + self._timeout_s, change)
        if change.stores_a_value:
            self._check_room(key, operation.quorum)
        self._count(key)
        self._stats.atomic_operations += 1
        self._atomics.start(operation)
        return operation

    async def _page(self, listing: Listing, prefixes: tuple[bytes, ...], cursor: str, limit: int) -> KeyPage:
        self._stats.pages += 1
        return await self._pages.page(listing, prefixes, cursor, limit)

    def _require_level_2(self, what_waits: str) -> None:
        self.check_ready()
        if self._membership.topology.level < 2:
            raise below_level_2(what_waits)

    def _linearizable(self, quorum: Quorum) -> Quorum:
        self._require_level_2("atomic operations wait")
        if not self._is_a_majority(quorum.size):
            raise BadRequest("an atomic operation needs at least a majority; leave r and w out")
        return Quorum(quorum.size, True, True)

    def _is_a_majority(self, size: int) -> bool:
        return size in (MAJORITY, ALL) or size >= majority(self._copies())

    def _copies(self) -> int:
        return max(ring.copies for ring in self._membership.topology.rings)

    def _count(self, key: bytes) -> None:
        self._stats.operations += 1
        self._traffic.note(key)


def _ttl_ms(ttl: str | float) -> int:
    """A program that works a ttl out often has it as a float."""
    whole, point, fraction = str(ttl).partition(".")
    return 1000 * whole_number(
        "ttl, in seconds,", whole if point and set(fraction) == {"0"} else str(ttl), TTL_MAX_S
    )


def _watched(text: str) -> bytes:
    """A zero byte at its end would make it stand for one key."""
    if "\0" in text:
        raise BadRequest("a prefix cannot contain a zero byte, as no key does")
    return text.encode()
