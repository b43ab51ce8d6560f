"""Many operations in one request. They share peer calls and syncs, but each succeeds or fails alone."""

from collections import Counter
from collections.abc import AsyncIterator
from typing import Literal

import msgspec

from kvstore.atomic.proposer import Atomic
from kvstore.model.atomic import Effect
from kvstore.model.attempts import ClientAttempt
from kvstore.model.grants import Grant
from kvstore.model.limits import BATCH_BYTES_MAX, BATCH_OPERATIONS_MAX
from kvstore.model.problems import BadRequest, Problem, QuorumFailed, TooLarge
from kvstore.model.tags import condition_of
from kvstore.replication.quorum import Quorum
from kvstore.replication.reads import Allowance, Read, Reading
from kvstore.replication.writes import Write, Written
from kvstore.service.service import Service

Outcome = Reading | Written | Effect | Problem

ATOMIC_AT_ONCE = 32  # Their values come into memory before any limit can see them.


class Op(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    op: Literal["get", "put", "delete", "increment", "touch"]
    key: str
    value: bytes | None = None
    text: str | None = None
    context: str | None = None
    if_match: str | None = None
    if_none_match: str | None = None
    content_type: str | None = None
    content_encoding: str | None = None
    ttl: int | float | Literal["keep", "none"] | None = None
    by: int | None = None
    min: int | None = None
    max: int | None = None
    r: int | str | None = None
    w: int | str | None = None
    quorum: str | None = None

    @property
    def is_atomic(self) -> bool:
        is_conditional = self.if_match is not None or self.if_none_match is not None
        return self.op != "get" and (
            is_conditional or self.op in ("increment", "touch") or self.ttl == "keep"
        )

    def check_fields(self) -> None:
        if (self.value is not None) + (self.text is not None) != (self.op == "put"):
            raise BadRequest("a put needs either a value or a text, and only a put takes one")
        if self.ttl is not None and self.op in ("get", "delete"):
            raise BadRequest(f"a {self.op} takes no ttl")
        if self.op != "increment" and (self.by, self.min, self.max) != (None, None, None):
            raise BadRequest("only an increment takes by, min and max")
        if self.op == "get" and self.if_match is not None:
            raise BadRequest("a get takes if_none_match, but no if_match")
        if self.op not in ("put", "delete") and self.context is not None:
            raise BadRequest("only a put or a delete takes a context")


class Defaults(msgspec.Struct, frozen=True):
    """For the operations that do not say otherwise."""

    r: str | None = None
    w: str | None = None
    quorum: str | None = None
    context_required: bool = False
    attempt: ClientAttempt | None = None


class BatchRun:
    def __init__(self, service: Service, grant: Grant, defaults: Defaults) -> None:
        self._service = service
        self._grant = grant
        self._defaults = defaults
        self._repeats: Counter[str] = Counter()  # By key: the writes with a context that have been started.
        self._r = service.quorum("r", defaults.r, defaults.quorum)
        self._w = service.quorum("w", defaults.w, defaults.quorum)
        self._allowance = Allowance(max(BATCH_BYTES_MAX, service.value_bytes_max))

    async def outcomes(self, ops: list[Op]) -> AsyncIterator[tuple[int, Outcome]]:
        """Each with its index. Operations on one key run in their order; all others run at once."""
        if len(ops) > BATCH_OPERATIONS_MAX:
            raise TooLarge(
                f"a batch has at most {BATCH_OPERATIONS_MAX} operations, and this one has {len(ops)}"
            )
        stuck: dict[str, Problem] = {}  # Without this, each repeat of a key would wait out the time-out.
        for indexes in _waves(ops):
            started = [stuck.get(ops[index].key) or self._start(ops[index]) for index in indexes]
            for index, operation in zip(indexes, started, strict=True):
                outcome = (
                    operation
                    if isinstance(operation, Problem)
                    else operation.outcome or await operation.ended()
                )
                if isinstance(outcome, QuorumFailed):
                    stuck[ops[index].key] = QuorumFailed(
                        "an earlier operation on the key failed its quorum, so this one was not tried",
                        **outcome.facts | {"maybe_applied": False},
                    )
                elif isinstance(outcome, Effect):
                    self._allowance.bytes_left -= sum(len(version.value) for version in outcome.versions)
                yield index, outcome

    def _start(self, op: Op) -> Read | Write | Atomic | Problem:
        service, grant, required = self._service, self._grant, self._defaults.context_required
        try:
            op.check_fields()
            if op.op == "get":
                return service.get(grant, op.key, self._quorum("r", op.r, op), self._allowance)
            if op.is_atomic and self._allowance.bytes_left < 0:
                raise TooLarge("the batch's values pass its size limit; send this operation in another")
            quorum, condition = self._quorum("w", op.w, op), condition_of(op.if_match, op.if_none_match)
            attempt = self._attempt_for(op)
            match op.op:
                case "increment":
                    return service.increment(
                        grant,
                        op.key,
                        quorum,
                        by=op.by,
                        least=op.min,
                        most=op.max,
                        ttl=op.ttl,
                        condition=condition,
                        attempt=attempt,
                    )
                case "touch":
                    return service.touch(grant, op.key, op.ttl, quorum, condition=condition, attempt=attempt)
                case "delete":
                    return service.delete(
                        grant,
                        op.key,
                        quorum,
                        context=op.context,
                        context_required=required,
                        condition=condition,
                        attempt=attempt,
                    )
            value = op.value if op.value is not None else (op.text or "").encode()
            version = service.version(value, op.content_type or "", op.content_encoding or "")
            return service.put(
                grant,
                op.key,
                version,
                quorum,
                context=op.context,
                context_required=required,
                ttl=op.ttl,
                condition=condition,
                attempt=attempt,
            )
        except Problem as problem:
            return problem.with_traceback(None)

    def _attempt_for(self, op: Op) -> ClientAttempt | None:
        attempt = self._defaults.attempt
        if not attempt or op.context is None:
            return attempt
        self._repeats[op.key] += 1
        return attempt.for_repeat(self._repeats[op.key])

    def _quorum(self, name: str, size: int | str | None, op: Op) -> Quorum:
        defaults = self._defaults
        if size is None and op.quorum is None:
            return self._r if name == "r" else self._w
        if size is None:
            size = defaults.r if name == "r" else defaults.w
        return self._service.quorum(name, size, defaults.quorum if op.quorum is None else op.quorum)


def _waves(ops: list[Op]) -> list[list[int]]:
    """Indexes, such that each wave has a key at most once."""
    waves: list[list[int]] = []
    depth: dict[str, int] = {}
    for index, op in enumerate(ops):
        wave = depth[op.key] = depth.get(op.key, -1) + 1
        if wave == len(waves):
            waves.append([])
        waves[wave].append(index)
    parts: list[list[int]] = []
    for indexes in waves:
        atomic = [index for index in indexes if ops[index].is_atomic]
        parts.append([index for index in indexes if not ops[index].is_atomic] + atomic[:ATOMIC_AT_ONCE])
        parts += [
            atomic[at : at + ATOMIC_AT_ONCE] for at in range(ATOMIC_AT_ONCE, len(atomic), ATOMIC_AT_ONCE)
        ]
    return parts
