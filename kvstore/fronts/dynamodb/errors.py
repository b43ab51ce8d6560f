"""Problems as DynamoDB's errors. An SDK repeats a call only after a 5xx or a throttling."""

from typing import NamedTuple

from kvstore.fronts.dynamodb.operations import Json
from kvstore.model import problems
from kvstore.model.problems import Problem, Unauthorized

MESSAGE_LENGTH_MAX = 4000

_DYNAMODB, _SERVICE = "com.amazonaws.dynamodb.v20120810#", "com.amazon.coral.service#"
_VALIDATION = "com.amazon.coral.validate#ValidationException"
_OUTCOME_UNKNOWN = _DYNAMODB + "OutcomeUnknownException"


class UnknownOperation(Problem):
    code = "no_route"


class ConditionFailed(Problem):
    code = "precondition_failed"


class Cancelled(Problem):
    code = "transaction_refused"


class NoBackups(problems.TableNotFound):
    """The operations on backups have an error of their own for a table that is missing."""


class Unsigned(Unauthorized):
    pass


class IncompleteSignature(Unauthorized):
    pass


class InvalidSignature(Unauthorized):
    pass


_TYPES: dict[type, str] = {
    problems.BadRequest: _VALIDATION,
    problems.TooLarge: _VALIDATION,
    problems.NotImplementedYet: _VALIDATION,
    problems.Malformed: _SERVICE + "SerializationException",
    UnknownOperation: _SERVICE + "UnknownOperationException",
    Unauthorized: _SERVICE + "UnrecognizedClientException",
    Unsigned: _SERVICE + "MissingAuthenticationTokenException",
    IncompleteSignature: _SERVICE + "IncompleteSignatureException",
    InvalidSignature: _SERVICE + "InvalidSignatureException",
    problems.Forbidden: _SERVICE + "AccessDeniedException",
    problems.TableNotFound: _DYNAMODB + "ResourceNotFoundException",
    NoBackups: _DYNAMODB + "TableNotFoundException",
    problems.TableInUse: _DYNAMODB + "ResourceInUseException",
    problems.TooManyChanges: _DYNAMODB + "LimitExceededException",
    ConditionFailed: _DYNAMODB + "ConditionalCheckFailedException",
    Cancelled: _DYNAMODB + "TransactionCanceledException",
    problems.IdempotencyMismatch: _DYNAMODB + "IdempotentParameterMismatchException",
    problems.AnswerForgotten: _OUTCOME_UNKNOWN,
    problems.Overloaded: "com.amazon.coral.availability#ThrottlingException",
    problems.TransactionConflict: "com.amazon.coral.availability#ThrottlingException",
}
_FIELDS = ("Item", "CancellationReasons")


class Error(NamedTuple):
    status: int
    body: Json


def error_for(problem: Problem, *, is_repeat_known: bool) -> Error:
    """`is_repeat_known` says whether a repeat of the call would be told from a new one."""
    kind = next((_TYPES[kind] for kind in type(problem).__mro__ if kind in _TYPES), None)
    if problem.facts.get("maybe_applied"):
        status, kind = (
            (500, _DYNAMODB + "InternalServerError") if is_repeat_known else (400, _OUTCOME_UNKNOWN)
        )
    else:
        status, kind = (400, kind) if kind else (503, _DYNAMODB + "ServiceUnavailable")
    status = 413 if isinstance(problem, problems.TooLarge) else status
    text_field = "Message" if isinstance(problem, Cancelled | problems.IdempotencyMismatch) else "message"
    fields = {name: problem.facts[name] for name in _FIELDS if name in problem.facts}
    return Error(status, {"__type": kind, text_field: problem.detail[:MESSAGE_LENGTH_MAX], **fields})
