"""What each command means for the store."""

from collections.abc import Callable, Sequence

from cluster.tasks import Tasks
from kvstore.fronts.access import Access
from kvstore.fronts.counts import RequestCounts
from kvstore.fronts.memcached import items
from kvstore.fronts.memcached.changes import Append, Claim, Count
from kvstore.fronts.memcached.commands import Command, Outcome, Result, Status, stored_key
from kvstore.fronts.memcached.statistics import Statistics
from kvstore.model.changes import (
    EXPIRED_TTL_MS,
    Change,
    Condition,
    Effect,
    Remove,
    Replace,
    Touch,
    Ttl,
    Verdict,
)
from kvstore.model.grants import Grant, Role
from kvstore.model.problems import DiskFull, Overloaded, Problem, Siblings, time_unknown
from kvstore.model.versions import Version
from kvstore.service import Allowance, Listing, Reading, Service, Written, requests
from kvstore.service.delayed_delete import DelayedDelete
from kvstore.service.lanes import Lane
from kvstore.service.requests import STRICT, Apply, Get, Put, Request

RELATIVE_S_MAX = 30 * 24 * 3600  # A larger expiry time is a date.
FLUSH_PAGE_KEYS = 500
FLUSH_TRIES = 10
_ABSENT, _NOT_STORED, _CHANGED = Result(Status.ABSENT), Result(Status.NOT_STORED), Result(Status.CHANGED)


class Backend:
    """Turns commands into requests to the service, and their outcomes into Memcached's terms."""

    def __init__(
        self,
        service: Service,
        access: Access,
        counts: RequestCounts,
        tasks: Tasks,
        flush: DelayedDelete,
        prefix: str,
    ) -> None:
        self.service, self.access, self.tasks, self.load = service, access, tasks, service.load
        self.statistics = Statistics(service, counts)
        self._cluster, self._delayed_flush, self._prefix = service.cluster, flush, prefix

    def try_start(
        self,
        command: Command,
        grant: Grant,
        on_done: Callable[[requests.Outcome], None],
        allowance: Allowance | None,
    ) -> Lane | None:
        """As `Service.try_start`, for a command on a key."""
        try:
            return self.service.try_start(grant, self._request(command), on_done, allowance)
        except DiskFull as full:
            _refuse_a_set(command, full)
            return self.service.try_start(grant, self._request(command), on_done, allowance)

    async def run(self, command: Command, grant: Grant) -> Outcome:
        """Wait for the command's turn, and run it."""
        try:
            result = await self.service.run(grant, self._request(command))
        except DiskFull as full:
            _refuse_a_set(command, full)
            result = await self.service.run(grant, self._request(command))
        return self.outcome_of(command, result)

    def _request(self, command: Command) -> Request:
        key = self._prefix + stored_key(command.key)
        if command.deletes_the_old_value:
            return Apply(
                key, Remove(condition=Condition("*" if command.cas is None else [command.cas - 1])), STRICT
            )
        if command.op == "get":
            return Get(key, STRICT)
        if command.op == "set":
            content_type = items.content_type_of(command.flags)
            return Put(key, command.value, STRICT, content_type, ttl_ms=self._ttl_ms(command.exptime))
        return Apply(key, self._change(command), STRICT)

    def outcome_of(self, command: Command, ended: requests.Outcome) -> Outcome:
        if isinstance(ended, Reading):
            return self._item(ended.versions)
        if isinstance(ended, Written):
            return Result(cas=ended.tag + 1)
        if isinstance(ended, Problem):
            return ended
        if command.refusal:
            return command.refusal
        if ended.is_refused:
            return _refused(command, ended)
        return (
            Result() if command.op == "delete" else self._item(ended.versions, ended.verdict is Verdict.WON)
        )

    async def flush(self, command: Command, grant: Grant) -> Outcome:
        """As in memcached, a flush takes the place of a delayed one."""
        grant.check(Role.WRITE, self._prefix.encode())
        delay_ms = self._ttl_ms(command.exptime) or 0
        await self._delayed_flush.schedule(delay_ms)
        if delay_ms <= 0:
            await self._delete_all(grant)
        return Result()

    async def _delete_all(self, grant: Grant) -> None:
        cursor: str | None = ""
        refusals = 0
        while cursor is not None:
            try:
                _, cursor = await self.service.delete_page(
                    grant, Listing(self._prefix), cursor, FLUSH_PAGE_KEYS
                )
                refusals = 0
            except Overloaded:
                if (refusals := refusals + 1) == FLUSH_TRIES:
                    raise

    def _change(self, command: Command) -> Change:
        op, cas = command.op, command.cas
        ttl: Ttl = "keep" if command.exptime is None else self._ttl_ms(command.exptime)
        creates, initial_ttl = command.creation_exptime is not None, self._ttl_ms(command.creation_exptime)
        # A cas value is the tag plus one. Some commands take 0 for no condition.
        same = Condition([cas - 1]) if cas is not None and (cas or op in ("cas", "delete")) else None
        match op:
            case "delete":
                return Remove(condition=same or Condition("*"))
            case "touch":
                return Touch(ttl)
            case "claim":
                within_ms = self._ttl_ms(command.claim_within_s) or 0
                return Claim(within_ms, ttl=ttl, creates=creates, initial_ttl=initial_ttl)
            case "append" | "prepend":
                return Append(command.value, op == "prepend", self.service.value_bytes_max, condition=same)
            case "incr" | "decr":
                return Count(
                    command.delta,
                    op == "decr",
                    command.value,
                    condition=same,
                    ttl=ttl,
                    creates=creates,
                    initial_ttl=initial_ttl,
                )
        condition = Condition(None, "*") if op == "add" else same or Condition("*")
        content_type = items.content_type_of(command.flags)
        return Replace(command.value, self._ttl_ms(command.exptime), content_type, condition=condition)

    def _ttl_ms(self, exptime: int | None) -> int | None:
        """None means no deadline."""
        if not exptime:
            return None
        if exptime <= RELATIVE_S_MAX:
            return EXPIRED_TTL_MS if exptime < 0 else 1000 * exptime
        if self._cluster.time_us() is None:
            raise time_unknown()
        left_ms = 1000 * exptime - self._cluster.now_ms()
        return left_ms if left_ms > 0 else EXPIRED_TTL_MS

    def _item(self, versions: Sequence[Version], has_claimed: bool = False) -> Outcome:
        if len(versions) != 1:
            return _siblings() if versions else _ABSENT
        version = versions[0]
        result = Result(Status.DONE, version.value, 0, version.tag + 1)
        if version.expires_ms:
            result.ttl_s = max(0, -((self._cluster.now_ms() - version.expires_ms) // 1000))
        if version.content_type:
            result.flags = items.flags_in(version.content_type)
            if version.content_type.endswith(items.CLAIMED):
                result.claim = b"Z"
        if has_claimed:
            result.claim = b"W"
        return result


def _refuse_a_set(command: Command, full: DiskFull) -> None:
    """Make a `set` that has no room delete the old value instead. Any other command just fails."""
    if not command.is_a_set:
        raise full
    command.refusal = DiskFull(f"{full.cause}, so the item is not stored", "delete keys or add space")


def _refused(command: Command, effect: Effect) -> Outcome:
    if command.op == "add" or effect.verdict is Verdict.OUT_OF_RANGE:
        return _NOT_STORED
    if not effect.versions:
        return _NOT_STORED if command.op in ("replace", "append", "prepend") else _ABSENT
    if effect.verdict is Verdict.NO_SINGLE_VALUE:
        return _siblings()
    return Result(Status.NOT_A_NUMBER) if effect.verdict is Verdict.NOT_A_NUMBER else _CHANGED


def _siblings() -> Siblings:
    return Siblings("concurrent writes over HTTP left several values; set or delete the key")
