"""Every way in which a client's request can fail, each with a stable code."""

from typing import ClassVar, Self


class Problem(Exception):
    """A refusal or a failure: its cause, what to do about it, and facts that a program can act on."""

    code: ClassVar[str]

    def __init__(self, cause: str, remedy: str = "", /, **facts: object) -> None:
        self.cause, self.remedy, self.facts = cause, remedy, facts
        self.detail = f"{cause}; {remedy}" if remedy else cause
        super().__init__(self.detail)

    def copy(self) -> Self:
        """Operations may share a problem, and raising it would tie each one's frames to all the others."""
        return type(self)(self.cause, self.remedy, **self.facts)


class BadRequest(Problem):
    code = "bad_request"


class Malformed(BadRequest):
    """A request whose JSON has the wrong types. DynamoDB tells this apart from wrong values."""


class BadContext(Problem):
    code = "bad_context"


class Unauthorized(Problem):
    code = "unauthorized"


class Forbidden(Problem):
    code = "forbidden"


class KeyNotFound(Problem):
    code = "key_not_found"


class TableNotFound(Problem):
    code = "table_not_found"


class SnapshotNotFound(Problem):
    code = "snapshot_not_found"


class TableInUse(Problem):
    code = "table_in_use"


class TooManyChanges(TableInUse):
    """A table's indexes are changed one at a time."""


class AnswerForgotten(Problem):
    """A repeat was not run, and what its earlier attempts did or answered is no longer known."""

    code = "answer_forgotten"


class Siblings(Problem):
    code = "siblings"


class TooManySiblings(Problem):
    code = "too_many_siblings"


class Refused(Problem):
    code = "change_refused"


class NotANumber(Problem):
    code = "not_a_number"


class CursorExpired(Problem):
    code = "cursor_expired"


class PreconditionFailed(Problem):
    code = "precondition_failed"


class OutOfRange(Problem):
    code = "out_of_range"


class TransactionRefused(Problem):
    code = "transaction_refused"


class TransactionConflict(Problem):
    code = "transaction_conflict"


class AlreadyCommitted(Problem):
    code = "already_committed"


class IdempotencyMismatch(Problem):
    code = "idempotency_mismatch"


class TooLarge(Problem):
    code = "too_large"


class NotImplementedYet(Problem):
    code = "not_implemented"


class NotReady(Problem):
    code = "not_ready"


class Overloaded(Problem):
    code = "overloaded"


class LateAttempt(Problem):
    code = "late_attempt"


class DiskFull(Problem):
    code = "disk_full"


class QuorumFailed(Problem):
    code = "quorum_failed"


def overloaded() -> Overloaded:
    return Overloaded("the node is serving as much as it can", "try again shortly")


def not_applied(cause: str, /, **facts: object) -> QuorumFailed:
    return QuorumFailed(cause, "nothing was changed, so try again", **facts | {"maybe_applied": False})


def maybe_applied(cause: str, /, **facts: object) -> QuorumFailed:
    return QuorumFailed(cause, "the operation may still take effect", **facts | {"maybe_applied": True})


def time_unknown() -> NotReady:
    return NotReady(
        "this node cannot set or judge a deadline until half of the members' clocks agree with each other",
        "try another node, start the members that are down, or correct the clocks",
    )


def below_level(level: int, what_waits: str) -> NotImplementedYet:
    return NotImplementedYet(
        f"{what_waits} for level {level}: every member must run this release, without --hold-level"
    )
