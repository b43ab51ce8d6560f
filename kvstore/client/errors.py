"""Every way in which a call can fail."""

from collections.abc import Mapping
from typing import Any

from kvstore.client.models import Reading


class Error(Exception):
    """A call failed. `code` is the node's stable name for the cause, and `facts` the rest of its answer."""

    def __init__(self, detail: str, code: str = "", facts: Mapping[str, Any] | None = None) -> None:
        super().__init__(detail)
        self.code = code
        self.facts = dict(facts or {})

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets any subclass be pickled, whatever its constructor takes, so that it can leave a worker."""
        return _rebuilt, (type(self), *self.args), self.__dict__


def _rebuilt(kind: type[Error], *args: object) -> Error:
    return kind.__new__(kind, *args)


class Unavailable(Error):
    """No node could serve the call in time. A write may still take effect."""


class OutcomeUnknown(Unavailable):
    """A write that must not be repeated may have taken effect, or may still. Read the key to find out."""


class TransactionConflict(Unavailable):
    """Others held or changed a transaction's keys for all of `retry_for`, and nothing was changed."""


class AlreadyCommitted(Error):
    """A transaction with this `request_id` has committed before, and nothing was changed now."""


class ConditionFailed(Error):
    """The key was not as the call required, and nothing was changed. `etag` is its current one, if any."""

    @property
    def etag(self) -> str | None:
        return self.facts.get("etag")


class LeaseLost(ConditionFailed):
    """The lock that a write required is no longer held, and nothing was changed."""


class Rejected(Error):
    """The request was refused as it stands, and sending it again would not help."""


class AccessDenied(Rejected):
    """The token is missing or wrong, or does not cover this role or key."""


class CursorExpired(Rejected):
    """A watch cannot be resumed without a gap. Start again with `initial=True`."""


class TooManySiblings(Rejected):
    """The key takes no further sibling until they are merged."""


class Siblings(Error):
    """Concurrent writes left several values. Write their merge with `context`, or use `update`."""

    def __init__(self, key: str, reading: Reading) -> None:
        super().__init__(f"concurrent writes left {len(reading.siblings)} values in {key!r}", "siblings")
        self.key = key
        self.siblings = reading.siblings
        self.context = reading.context


class BatchError(Error):
    """Part of a batch failed: `errors` has those keys, and `results` has what the others returned."""

    def __init__(self, results: Mapping[str, Any], errors: Mapping[str, Error]) -> None:
        key, first = next(iter(errors.items()))
        super().__init__(f"{len(errors)} key(s) of the batch failed; the first is {key!r}: {first}")
        self.results = dict(results)
        self.errors = dict(errors)


_BY_CODE: dict[str, type[Error]] = {
    "already_committed": AlreadyCommitted,
    "cursor_expired": CursorExpired,
    "too_many_siblings": TooManySiblings,
    "transaction_conflict": TransactionConflict,
}


def error_of(problem: Mapping[str, Any]) -> Error:
    """Makes the exception for a problem that a node describes, in an answer of its own or in a batch."""
    status, code = problem["status"], problem["code"]
    kind: type[Error] = Rejected
    if status in (401, 403):
        kind = AccessDenied
    elif status in (408, 503):
        kind = Unavailable
    elif status == 412:
        kind = ConditionFailed
    return _BY_CODE.get(code, kind)(problem["detail"], code, problem)
