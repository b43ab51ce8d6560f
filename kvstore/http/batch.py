"""`/v1/batch`: many operations in one request. They share peer frames and syncs, but are not atomic."""

from typing import Any, Literal

import msgspec
from aiohttp import web

from kvstore.http.access import Role
from kvstore.http.exchange import Exchange, answer, problem_fields
from kvstore.http.params import needs_context, quorum_of
from kvstore.http.values import Values, described
from kvstore.model.limits import checked_key
from kvstore.model.problems import BadRequest, Overloaded, Problem, QuorumFailed, TooLarge
from kvstore.node.assembly import Node
from kvstore.requests.quorum import Quorum
from kvstore.requests.reads import Allowance, Read, Reading
from kvstore.requests.writes import Write, Written

OPERATIONS_MAX = 1000
BYTES_MAX = 16 << 20
OPERATION_BYTES = 1 << 10  # About what one takes in memory while it runs, besides its value.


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


class Batch(msgspec.Struct, forbid_unknown_fields=True):
    ops: list[Op]


class BatchRoute:
    def __init__(self, node: Node, values: Values) -> None:
        self._node = node
        self._values = values

    async def post(self, exchange: Exchange) -> web.Response:
        query = exchange.query(("r", "w", "quorum", "context"))
        run = _Run(self._node, self._values, exchange, query)
        ops = (await exchange.parsed_body(Batch, BYTES_MAX, "the batch")).ops
        if len(ops) > OPERATIONS_MAX:
            raise TooLarge(f"a batch has at most {OPERATIONS_MAX} operations, and this one has {len(ops)}")
        exchange.hold(len(ops) * OPERATION_BYTES)
        return answer({"results": await run.results(ops)}, as_msgpack=exchange.speaks_msgpack)


class _Run:
    def __init__(self, node: Node, values: Values, exchange: Exchange, query: dict[str, str]) -> None:
        self._node = node
        self._values = values
        self._grant = exchange.grant
        self._hold = exchange.hold
        self._query = query
        self._copies = values.copies()
        self._defaults = {
            name: quorum_of(name, query.get(name), query.get("quorum"), self._copies) for name in "rw"
        }
        self._context_required = needs_context(query)
        self._allowance = Allowance(max(BYTES_MAX, node.settings.value_bytes_max))

    async def results(self, ops: list[Op]) -> list[dict[str, Any]]:
        """Operations on one key run in their order; all others run at once."""
        waves: list[list[int]] = []
        depth: dict[str, int] = {}
        for index, op in enumerate(ops):
            wave = depth[op.key] = depth.get(op.key, -1) + 1
            if wave == len(waves):
                waves.append([])
            waves[wave].append(index)
        results: list[dict[str, Any]] = [{}] * len(ops)
        stuck: dict[str, Problem] = {}  # Without this, each repeat of a key would wait out the time-out.
        for indexes in waves:
            started = [stuck.get(ops[index].key) or self._start(ops[index]) for index in indexes]
            for index, operation in zip(indexes, started, strict=True):
                outcome = operation if isinstance(operation, Problem) else await operation.outcome
                if isinstance(outcome, QuorumFailed):
                    stuck[ops[index].key] = outcome
                results[index] = self._result(ops[index].key.encode(), outcome)
        return results

    def _start(self, op: Op) -> Read | Write | Problem:
        try:
            key = self._grant.check_key(checked_key(op.key))
            self._node.traffic.note(key)
            if (op.value is None) == (op.op == "put") or (op.ttl is not None and op.op != "put"):
                raise BadRequest("a put needs a value, and only a put takes a value or a ttl")
            if op.op == "get":
                return self._node.reads.submit(Read(key, self._quorum("r", op.r, op), self._allowance))
            self._grant.require(Role.WRITE)
            seen = self._values.seen(key, op.context, self._context_required)
            versions = (
                ()
                if op.value is None
                else (
                    self._values.version(op.value, op.content_type or "", op.content_encoding or "", op.ttl),
                )
            )
            return self._node.writes.submit(Write(key, self._quorum("w", op.w, op), versions, seen))
        except Problem as problem:
            return problem

    def _quorum(self, name: str, size: int | str | None, op: Op) -> Quorum:
        if size is None and op.quorum is None:
            return self._defaults[name]
        mode = self._query.get("quorum") if op.quorum is None else op.quorum
        return quorum_of(name, self._query.get(name) if size is None else size, mode, self._copies)

    def _result(self, key: bytes, outcome: Reading | Written | Problem) -> dict[str, Any]:
        if isinstance(outcome, Problem):
            return problem_fields(outcome)
        context, quorum = self._values.context(key, outcome), self._values.quorum_met(outcome)
        if isinstance(outcome, Written):
            return {"status": 204, "context": context, "quorum": quorum}
        try:
            for version in outcome.versions:
                self._hold(len(version.value))
        except Overloaded as problem:
            return problem_fields(problem)
        if len(outcome.versions) == 1:
            return {"status": 200, "context": context, "quorum": quorum, **described(outcome.versions[0])}
        return {**problem_fields(self._values.why_no_value(outcome, context)), "quorum": quorum}
