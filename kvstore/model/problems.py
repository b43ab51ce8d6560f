"""Every way in which a client's request can fail, each with its HTTP status and stable code."""

from typing import ClassVar


class Problem(Exception):
    """`detail` names the cause and the remedy. `facts` become further fields of the answer."""

    status: ClassVar[int]
    code: ClassVar[str]

    def __init__(self, detail: str, **facts: object) -> None:
        super().__init__(detail)
        self.detail = detail
        self.facts = facts


class BadRequest(Problem):
    status, code = 400, "bad_request"


class BadContext(Problem):
    status, code = 400, "bad_context"


class Unauthorized(Problem):
    status, code = 401, "unauthorized"


class Forbidden(Problem):
    status, code = 403, "forbidden"


class KeyNotFound(Problem):
    status, code = 404, "key_not_found"


class NoRoute(Problem):
    status, code = 404, "no_route"


class MethodNotAllowed(Problem):
    status, code = 405, "method_not_allowed"


class SlowRequest(Problem):
    status, code = 408, "slow_request"


class Siblings(Problem):
    status, code = 409, "siblings"


class TooManySiblings(Problem):
    status, code = 409, "too_many_siblings"


class Refused(Problem):
    status, code = 409, "change_refused"


class NotANumber(Problem):
    status, code = 409, "not_a_number"


class CursorExpired(Problem):
    status, code = 410, "cursor_expired"


class PreconditionFailed(Problem):
    status, code = 412, "precondition_failed"


class OutOfRange(Problem):
    status, code = 412, "out_of_range"


class TooLarge(Problem):
    status, code = 413, "too_large"


class ContextRequired(Problem):
    status, code = 428, "context_required"


class NotImplementedYet(Problem):
    status, code = 501, "not_implemented"


class NotReady(Problem):
    status, code = 503, "not_ready"


class Overloaded(Problem):
    status, code = 503, "overloaded"


class LateAttempt(Problem):
    status, code = 503, "late_attempt"


class DiskFull(Problem):
    status, code = 503, "disk_full"


class QuorumFailed(Problem):
    status, code = 503, "quorum_failed"


def time_unknown() -> NotReady:
    return NotReady(
        "this node cannot set or judge a deadline until half of the members' clocks agree with each other; "
        "try another node, start the members that are down, or correct the clocks"
    )


def below_level_2(what_waits: str) -> NotImplementedYet:
    return NotImplementedYet(
        f"{what_waits} for level 2: every member must run this release, without --hold-level"
    )
