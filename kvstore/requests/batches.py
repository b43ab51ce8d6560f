"""Many operations in one request. They share peer calls and syncs, but each succeeds or fails alone."""

from collections.abc import AsyncIterator
from typing import Literal

import msgspec

from kvstore.model.grants import Grant
from kvstore.model.limits import BATCH_BYTES_MAX, BATCH_OPERATIONS_MAX
from kvstore.model.problems import BadRequest, Problem, QuorumFailed, TooLarge
from kvstore.requests.quorum import Quorum
from kvstore.requests.reads import Allowance, Read, Reading
from kvstore.requests.service import Service
from kvstore.requests.writes import Write, Written

Outcome = Reading | Written | Problem


class Op(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    op: Literal["get", "put", "delete"]
    key: str
    value: bytes | None = None
    context: str | None = None
    content_type: str | None = None
    content_encoding: str | None = None
    ttl: int | None = None
    r: int | str | None = None
    w: int | str | None = None
    quorum: str | None = None


class Defaults(msgspec.Struct, frozen=True):
    """For the operations that do not say otherwise."""

    r: str | None = None
    w: str | None = None
    quorum: str | None = None
    context_required: bool = False


class BatchRun:
    def __init__(self, service: Service, grant: Grant, defaults: Defaults) -> None:
        self._service = service
        self._grant = grant
        self._defaults = defaults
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
                    stuck[ops[index].key] = outcome
                yield index, outcome

    def _start(self, op: Op) -> Read | Write | Problem:
        service, grant, required = self._service, self._grant, self._defaults.context_required
        try:
            if (op.value is None) == (op.op == "put") or (op.ttl is not None and op.op != "put"):
                raise BadRequest("a put needs a value, and only a put takes a value or a ttl")
            if op.op == "get":
                return service.get(grant, op.key, self._quorum("r", op.r, op), self._allowance)
            quorum = self._quorum("w", op.w, op)
            if op.value is None:
                return service.delete(grant, op.key, quorum, context=op.context, context_required=required)
            version = service.version(op.value, op.content_type or "", op.content_encoding or "")
            return service.put(
                grant, op.key, version, quorum, context=op.context, context_required=required, ttl=op.ttl
            )
        except Problem as problem:
            return problem.with_traceback(None)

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
    return waves
