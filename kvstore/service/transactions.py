"""Checks a transaction against the limits and the grant, and runs it."""

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b

import msgspec

from kvstore.admin.traffic import Traffic
from kvstore.model.changes import Change, Check, Condition, Replace
from kvstore.model.grants import Grant, Role
from kvstore.model.key_spaces import is_ledger
from kvstore.model.limits import BATCH_OPERATIONS_MAX, TRANSACTION_OPERATIONS_MAX, check_request_id
from kvstore.model.problems import BadRequest, DiskFull, Problem, TooLarge
from kvstore.model.settings import Settings
from kvstore.service.keys import Keys
from kvstore.service.requests import Transact
from kvstore.transactions import ledger
from kvstore.transactions.coordinator import Coordinator
from kvstore.transactions.transaction import Decision, Transaction, Turn

_ABSENT = Condition(if_none_match="*")


class Transactions:
    """Whatever it refuses as malformed, it refuses before any key is touched."""

    def __init__(self, keys: Keys, coordinator: Coordinator, traffic: Traffic, settings: Settings) -> None:
        self._keys, self._coordinator, self._traffic, self._settings = keys, coordinator, traffic, settings

    async def run(self, grant: Grant, request: Transact) -> Decision:
        transaction = self._checked(grant, request)
        try:
            self._check_room(transaction)
        except DiskFull:
            if not (decision := await self._coordinator.earlier_answer(transaction)):
                raise
        else:
            decision = await self._coordinator.run(transaction)
        if request.once is None:
            return decision
        *effects, mark = decision.effects
        return Decision(effects, decision.is_replayed, is_name_taken=mark.is_refused)

    def _checked(self, grant: Grant, request: Transact) -> Transaction:
        writes = any(not change.is_read_only for _, change in request.changes)
        changes = self._checked_changes(grant, request, writes=writes)
        self._keys.require_level(3, "transactions and Idempotency-Key wait")
        quorum = self._keys.checked_quorum(request.consistency)
        quorum = self._keys.checked_atomic_quorum(quorum, request.attempt)
        ledger_key = fingerprint = b""
        if request.request_id is not None:
            check_request_id("Idempotency-Key", request.request_id)
            if grant.role >= Role.WRITE:  # Or a token that can only read could fill the disks with answers.
                ledger_key = ledger.key_for(b"request", grant.identity, request.request_id.encode())
                fingerprint = _fingerprint(request)
        for key in changes:
            self._traffic.note(key)
        if request.once is not None:
            check_request_id("once", request.once)
            changes[ledger.key_for(b"once", grant.identity, request.once.encode())] = self._mark(
                writes=writes
            )
        return Transaction(changes, quorum, ledger_key, fingerprint, _rerun(grant, request))

    def _checked_changes(self, grant: Grant, request: Transact, *, writes: bool) -> dict[bytes, Change]:
        if len(request.changes) > (TRANSACTION_OPERATIONS_MAX if writes else BATCH_OPERATIONS_MAX):
            raise TooLarge(
                f"the transaction has {len(request.changes)} operations, and the limit is "
                f"{TRANSACTION_OPERATIONS_MAX}, or {BATCH_OPERATIONS_MAX} if none writes"
            )
        changes: dict[bytes, Change] = {}
        for index, (text, change) in enumerate(request.changes):
            with naming_the_operation(None if request.is_single else index, text):
                key = self._keys.checked_key(grant, text, Role.READ if change.is_read_only else Role.WRITE)
                change.check(self._settings.value_bytes_max)
                if key in changes:
                    raise BadRequest(f"operation {list(changes).index(key)} has the same key", "join the two")
                changes[key] = change
        return changes

    def _check_room(self, transaction: Transaction) -> None:
        """Deletes may use the disks' reserve, since their ledger and their name are small."""
        changes = transaction.changes
        keys = [key for key, change in changes.items() if change.needs_room and not is_ledger(key)]
        if transaction.ledger and (keys or any(change.returns_the_value for change in changes.values())):
            keys.append(transaction.ledger)
        for key in keys:
            self._keys.check_room(key, transaction.quorum)

    def _mark(self, *, writes: bool) -> Change:
        """Creates the key of a name that may commit only once. A transaction that only reads leaves none."""
        window_ms = self._settings.idempotency_window_ms
        return Replace(b"", window_ms, condition=_ABSENT) if writes else Check(condition=_ABSENT)


@contextmanager
def naming_the_operation(index: int | None, key: str) -> Iterator[None]:
    try:
        yield
    except Problem as problem:
        if index is None:
            raise
        cause = f"operation {index}, on {key[:200]!r}: {problem.cause}"
        raise type(problem)(cause, problem.remedy, **problem.facts, index=index) from None


def _fingerprint(request: Transact) -> bytes:
    changes = [(key, change.packed()) for key, change in request.changes]
    return blake2b(
        msgspec.msgpack.encode((changes, request.once, request.is_single)), digest_size=16
    ).digest()


def _rerun(grant: Grant, request: Transact) -> Turn | None:
    """A client that can only read has nothing to commit, and may not hold up those that write."""
    if request.rerun is None or grant.role < Role.WRITE:
        return None
    name = blake2b(grant.identity + request.rerun.name.encode(), digest_size=7).digest()
    return Turn(int.from_bytes(name), int(1000 * request.rerun.age), request.rerun.keep)
