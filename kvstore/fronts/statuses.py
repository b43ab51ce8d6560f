"""The HTTP status of each problem. The metrics use it for every front, so that they can be compared."""

from kvstore.model import problems
from kvstore.model.problems import Problem


class NoRoute(Problem):
    code = "no_route"


class MethodNotAllowed(Problem):
    code = "method_not_allowed"


class SlowRequest(Problem):
    code = "slow_request"


class ContextRequired(Problem):
    code = "context_required"


PROBLEMS_BY_STATUS: dict[int, tuple[type[Problem], ...]] = {
    400: (problems.BadRequest, problems.BadContext),
    401: (problems.Unauthorized,),
    403: (problems.Forbidden,),
    404: (problems.KeyNotFound, problems.TableNotFound, problems.SnapshotNotFound, NoRoute),
    405: (MethodNotAllowed,),
    408: (SlowRequest,),
    409: (
        problems.Siblings,
        problems.TooManySiblings,
        problems.Refused,
        problems.NotANumber,
        problems.TransactionConflict,
        problems.AlreadyCommitted,
        problems.TableInUse,
        problems.AnswerForgotten,
    ),
    410: (problems.CursorExpired,),
    412: (problems.PreconditionFailed, problems.OutOfRange, problems.TransactionRefused),
    413: (problems.TooLarge,),
    422: (problems.IdempotencyMismatch,),
    428: (ContextRequired,),
    501: (problems.NotImplementedYet,),
    503: (
        problems.NotReady,
        problems.Overloaded,
        problems.LateAttempt,
        problems.DiskFull,
        problems.QuorumFailed,
    ),
}
_STATUSES = {kind: status for status, kinds in PROBLEMS_BY_STATUS.items() for kind in kinds}


def status_of(problem: Problem) -> int:
    return next(_STATUSES[kind] for kind in type(problem).__mro__ if kind in _STATUSES)
