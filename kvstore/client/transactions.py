"""Sends transactions, and runs a function's reads and writes as one. No I/O.

The function's writes are kept back. They are sent in one transaction, on the condition that all it has read
is unchanged. If that fails, it runs again, and from then on its reads keep their keys locked for a moment.
"""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import sha256
from http import HTTPStatus
from time import monotonic
from typing import Any, Literal

from kvstore.client.arguments import bytes_of, checked_id, distinct
from kvstore.client.drafts import Draft
from kvstore.client.errors import (
    AlreadyCommitted,
    ConditionFailed,
    Error,
    LeaseLost,
    OutcomeUnknown,
    Siblings,
    TransactionConflict,
    error_of,
)
from kvstore.client.leases import Lease
from kvstore.client.models import Entry, Ttl
from kvstore.client.ops import MSGPACK, Op, Result, body_for, check_op, put_op, results_in
from kvstore.client.results import entry_of, reading_of
from kvstore.client.routing import RetryBudget, Router
from kvstore.client.steps import Request, Steps

AGE_S_MAX = 3600
RUNS_WITHOUT_A_PAUSE = 4


class TransactionSender:
    """Sends whole transactions. One that writes always has an id, so it is safe to repeat on any node."""

    def __init__(self, router: Router, retry_for_s: float) -> None:
        self._router, self.retry_for_s = router, retry_for_s

    def send(
        self, ops: Sequence[Mapping[str, Any]], request_id: str | None = None, **fields: object
    ) -> Steps[list[Result]]:
        request = Request("POST", "/v1/transaction", MSGPACK, body_for(ops, **fields))
        if writes := any(op.get("op") not in ("get", "check") for op in ops):
            request_id = secrets.token_hex(16) if request_id is None else request_id
        request, key = request.with_id(request_id)._replace(writes=writes), ops[0].get("key") if ops else None
        owned = key.encode() if isinstance(key, str) else None
        return results_in((yield from self._router.send(request, RetryBudget(self.retry_for_s), owned)))

    def fenced(self, op: Op, lease: Lease, request_id: str | None) -> Steps[Result]:
        """Runs one write while the lease's lock is held. Raises what the write alone would."""
        ops, once = [op, check_op(lease)], request_id
        # A repeat under a later lease is another request, so only `once` stops it.
        if request_id is not None:
            request_id = sha256(f"{lease._etag} {checked_id(request_id)}".encode()).hexdigest()
        try:
            with _naming(once):
                return (yield from self.send(ops, request_id, once=once))[0]
        except ConditionFailed as refusal:
            result, check = refusal.facts["results"]
        if check["status"] != HTTPStatus.FAILED_DEPENDENCY:
            raise _lease_lost(lease._key)
        if result["code"] == "siblings":
            raise Siblings(op["key"], reading_of(result))
        if result["code"] != "key_not_found":
            raise error_of(result)
        return dict(result)


class Runs:
    """The runs of one function. `commit` and `confirm` return False if it must run again."""

    draft: Draft

    def __init__(self, transactions: TransactionSender, request_id: str | None) -> None:
        self._transactions, self._once = transactions, None if request_id is None else checked_id(request_id)
        self._budget = RetryBudget(transactions.retry_for_s)
        self._name, self._began = secrets.token_hex(8), monotonic()
        self._runs = self._requests = 0
        self._failure: Error | None = None  # Of a read in this run.

    def begin(self) -> Draft:
        self.draft, self._runs, self._requests, self._failure = Draft(), self._runs + 1, 0, None
        return self.draft

    def get_many(self, keys: Iterable[str]) -> Steps[dict[str, Entry | None]]:
        draft, keys = self.draft, distinct(keys)
        self._raise_what_cannot_be_caught()
        if unread := [key for key in keys if draft.needs_reading(key)]:
            try:
                results = yield from self._send([{"op": "get", "key": key} for key in unread], keep=True)
            except Error as error:
                self._failure = error
                raise
            for key, reading in zip(unread, map(reading_of, results), strict=True):
                if len(reading.siblings) > 1:
                    self._failure = Siblings(key, reading)
                    raise self._failure
                draft.read.setdefault(key, entry_of(key, reading))
        return {key: draft.entry(key) for key in keys}

    def update(
        self,
        key: str,
        change: Callable[[bytes | None], bytes | str],
        ttl: Ttl | Literal["keep"] | None,
        content_type: str | None,
        lease: Lease | None,
    ) -> Steps[bytes]:
        """The runs of a function that replaces one key's value."""
        while True:
            draft = self.begin()
            old = (yield from self.get_many([key]))[key]
            try:
                value = bytes_of(change(old.value if old else None))
            except Exception as error:
                if (yield from self.confirm(error)):
                    raise
                continue
            labels = (content_type or old.content_type, old.content_encoding) if old else (content_type, None)
            draft.writes[key] = [put_op(key, value, None if ttl == "keep" and not old else ttl, *labels, {})]
            if lease is not None:
                draft.lease_checks[lease._key] = check_op(lease)
            if (yield from self.commit()):
                return value

    def commit(self) -> Steps[bool]:
        draft = self.draft
        draft.has_ended = True
        self._raise_what_cannot_be_caught()
        try:
            yield from self.get_many(key for key, writes in draft.writes.items() if len(writes) > 1)
            operations = draft.operations()
        except ConditionFailed as error:
            if (yield from self.confirm(error)):
                raise
            return False
        if not (draft.writes or draft.lease_checks):
            return (yield from self.confirm(None))
        if shared := draft.writes.keys() & draft.lease_checks.keys():
            raise ValueError(f"a transaction cannot write {min(shared)!r}, which is a lock that it requires")
        return (yield from self._send_conditions(operations | draft.lease_checks))

    def confirm(self, error: Exception | None) -> Steps[bool]:
        """Whether all that the function has read was true at one instant, so that its outcome stands."""
        self.draft.has_ended = True
        self._raise_what_cannot_be_caught()
        was_one_read = self._requests == 1 and self._runs == 1
        if (error and error is self._failure) or was_one_read or not (self._requests or self._once):
            return True
        return (yield from self._send_conditions(self.draft.checks()))

    def _raise_what_cannot_be_caught(self) -> None:
        """No condition can guard what a function has made of these."""
        if isinstance(self._failure, AlreadyCommitted | Siblings):
            raise self._failure

    def _send_conditions(self, operations: dict[str, Op]) -> Steps[bool]:
        try:
            yield from self._send(list(operations.values()), keep=False)
        except ConditionFailed as refusal:
            results = dict(zip(operations, refusal.facts["results"], strict=True))
            failed = [key for key, it in results.items() if it["status"] != HTTPStatus.FAILED_DEPENDENCY]
            if lost := [key for key in failed if operations[key] is self.draft.lease_checks.get(key)]:
                raise _lease_lost(lost[0]) from None
            if self.draft.read.keys().isdisjoint(failed):
                refusal.facts["key"] = failed[0]
                raise
        else:
            return True
        if self._budget.spent:
            raise TransactionConflict(
                f"what the function read had changed in all of its {self._runs} run(s); nothing was changed",
                "transaction_conflict",
            )
        if self._runs >= RUNS_WITHOUT_A_PAUSE:
            yield self._budget.pause()
        return False

    def _send(self, ops: list[Op], *, keep: bool) -> Steps[list[Result]]:
        age_s = min(monotonic() - self._began, AGE_S_MAX)
        rerun = {"name": self._name, "age": age_s, "keep": keep} if self._runs > 1 else None
        once = None if keep and (self._requests or rerun) else self._once  # The first read finds a repeat.
        self._requests += 1
        with _naming(self._once):
            return (yield from self._transactions.send(ops, once=once, rerun=rerun))


@contextmanager
def _naming(request_id: str | None) -> Iterator[None]:
    """An unknown outcome names the id with which its caller can repeat it, and not the request's own."""
    try:
        yield
    except OutcomeUnknown as error:
        error.facts["request_id"] = request_id
        raise


def _lease_lost(key: str) -> LeaseLost:
    return LeaseLost(
        f"the lock {key!r} is no longer held; nothing was changed", "transaction_refused", {"key": key}
    )
