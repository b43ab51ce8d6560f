"""What each command means for the store."""

from collections.abc import Sequence

from kvstore.atomic.proposer import Atomic
from kvstore.fronts.access import Access
from kvstore.fronts.memcached.commands import Command, Outcome, Result, Status, stored_key
from kvstore.fronts.memcached.statistics import Statistics
from kvstore.listing.pages import Listing
from kvstore.model import items
from kvstore.model.atomic import KEEP, PAST, Change, Condition, Effect, Refusal
from kvstore.model.grants import Grant, Role
from kvstore.model.problems import DiskFull, Overloaded, Problem, Siblings, time_unknown
from kvstore.model.versions import Version
from kvstore.process.node import Node
from kvstore.replication.quorum import LINEARIZABLE
from kvstore.replication.reads import Allowance, Read, Reading
from kvstore.replication.writes import Write, Written
from kvstore.service.delayed_delete import DelayedFlush
from kvstore.service.fetch_budget import FetchBudget
from kvstore.service.load import Load

RELATIVE_S_MAX = 30 * 24 * 3600  # A larger expiry time is a date.
FLUSH_PAGE_KEYS = 500
FLUSH_TRIES = 10
_ABSENT, _NOT_STORED, _CHANGED = Result(Status.ABSENT), Result(Status.NOT_STORED), Result(Status.CHANGED)


class Backend:
    def __init__(self, node: Node, access: Access, load: Load, prefix: str) -> None:
        self.service, self.tasks, self.access, self.load = node.service, node.tasks, access, load
        self.budget = FetchBudget(node.settings.request_timeout_s)
        self.statistics = Statistics(node)
        self._clock, self._prefix = node.clock, prefix
        self._delayed_flush = DelayedFlush(node, prefix)

    def start(self, command: Command, grant: Grant, allowance: Allowance | None) -> Read | Write | Atomic:
        """For a command on a key. Raises a `Problem` for what it can tell at once."""
        try:
            return self._start(command, grant, allowance)
        except DiskFull as full:
            if not command.is_a_set:
                raise
            cause = full.detail.partition(", so ")[0]
            command.refusal = DiskFull(f"{cause}, so the item is not stored; delete keys or add space")
            return self._start(command, grant, allowance)

    def _start(self, command: Command, grant: Grant, allowance: Allowance | None) -> Read | Write | Atomic:
        service, key = self.service, self._prefix + stored_key(command.key)
        if command.deletes_the_old_value:
            condition = Condition("*" if command.cas is None else [command.cas - 1])
            return service.change(grant, key, Change("delete", condition))
        if command.op == "get":
            return service.get(grant, key, LINEARIZABLE, allowance)
        if command.op == "set":
            version = service.version(command.value, items.content_type_of(command.flags))
            return service.overwrite(grant, key, version, self._ttl_ms(command.exptime or 0))
        return service.change(grant, key, self._change(command))

    def outcome_of(self, command: Command, ended: Reading | Written | Effect | Problem) -> Outcome:
        if isinstance(ended, Reading):
            return self._item(ended.versions)
        if isinstance(ended, Written):
            return Result(cas=ended.tag + 1)
        if isinstance(ended, Problem):
            return ended
        if command.refusal:
            return command.refusal
        if ended.refusal:
            return _refused(command, ended)
        return Result() if command.op == "delete" else self._item(ended.versions, ended.has_claimed)

    async def flush(self, command: Command, grant: Grant) -> None:
        """As in memcached, it takes the place of a delayed one."""
        grant.check(Role.WRITE, self._prefix.encode())
        delay_ms = self._ttl_ms(command.exptime or 0)
        await self._delayed_flush.schedule(delay_ms)
        if delay_ms <= 0:
            await self._delete_all(grant)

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
        ttl_ms = KEEP if command.exptime is None else self._ttl_ms(command.exptime)
        creation_ttl_ms = None if command.creation_exptime is None else self._ttl_ms(command.creation_exptime)
        # A cas value is the tag plus one. Some commands take 0 for no condition.
        same = Condition([cas - 1]) if cas is not None and (cas or op in ("cas", "delete")) else None
        match op:
            case "delete":
                return Change("delete", same or Condition("*"))
            case "touch":
                return Change("touch", None, ttl_ms)
            case "claim":
                within_ms = self._ttl_ms(command.claim_within_s)
                return Change(
                    "claim", None, ttl_ms, creation_ttl_ms=creation_ttl_ms, claim_within_ms=within_ms
                )
            case "append" | "prepend":
                return Change(op, same, KEEP, command.value, most=self.service.value_bytes_max)
            case "incr" | "decr":
                return Change(
                    "count",
                    same,
                    ttl_ms,
                    command.value,
                    by=command.delta,
                    is_downwards=op == "decr",
                    creation_ttl_ms=creation_ttl_ms,
                )
        condition = Condition(None, "*") if op == "add" else same or Condition("*")
        return Change(
            "put",
            condition,
            0 if ttl_ms == KEEP else ttl_ms,
            command.value,
            items.content_type_of(command.flags),
        )

    def _ttl_ms(self, exptime: int) -> int:
        if exptime <= RELATIVE_S_MAX:
            return PAST if exptime < 0 else 1000 * exptime
        if not self._clock.known:
            raise time_unknown()
        left_ms = 1000 * exptime - self._clock.now_ms()
        return left_ms if left_ms > 0 else PAST

    def _item(self, versions: Sequence[Version], has_claimed: bool = False) -> Outcome:
        if len(versions) != 1:
            return _siblings() if versions else _ABSENT
        version = versions[0]
        result = Result(Status.DONE, version.value, 0, version.tag + 1)
        if version.expires_ms:
            result.ttl_s = max(0, -((self._clock.now_ms() - version.expires_ms) // 1000))
        if version.content_type:
            result.flags = items.flags_in(version.content_type)
            if version.content_type.endswith(items.CLAIMED):
                result.claim = b"Z"
        if has_claimed:
            result.claim = b"W"
        return result


def _refused(command: Command, effect: Effect) -> Outcome:
    if command.op == "add" or effect.refusal is Refusal.OUT_OF_RANGE:
        return _NOT_STORED
    if not effect.versions:
        return _NOT_STORED if command.op in ("replace", "append", "prepend") else _ABSENT
    if effect.refusal is Refusal.NO_SINGLE_VALUE:
        return _siblings()
    return Result(Status.NOT_A_NUMBER) if effect.refusal is Refusal.NOT_A_NUMBER else _CHANGED


def _siblings() -> Siblings:
    return Siblings("concurrent writes over HTTP left several values; set or delete the key")
