"""`/v1/batch`: many operations in one request."""

import msgspec

from kvstore.fronts.access import Access
from kvstore.fronts.http.answers import Answer, answer, problem_fields
from kvstore.fronts.http.exchange import Exchange
from kvstore.fronts.http.params import needs_context
from kvstore.fronts.http.results import item_of, quorum_met, why_refused
from kvstore.model.atomic import Effect
from kvstore.model.limits import BATCH_BYTES_MAX, BATCH_OPERATIONS_MAX
from kvstore.model.outlines import Outline
from kvstore.model.problems import Forbidden, Overloaded, Problem
from kvstore.model.stats import Stats
from kvstore.model.tags import etag, is_current
from kvstore.replication.writes import Written
from kvstore.service.batches import BatchRun, Defaults, Op, Outcome
from kvstore.service.service import Service

OPERATION_BYTES = 1 << 10  # About what one takes in memory while it runs, besides its value.

_OUTLINE = Outline(ops=BATCH_OPERATIONS_MAX)


class Batch(msgspec.Struct, forbid_unknown_fields=True):
    ops: list[Op]


class BatchRoute:
    def __init__(self, service: Service, access: Access, stats: Stats) -> None:
        self._service = service
        self._access = access
        self._stats = stats

    async def post(self, exchange: Exchange) -> Answer:
        query = exchange.query(("r", "w", "quorum", "context"))
        defaults = Defaults(
            query.get("r"),
            query.get("w"),
            query.get("quorum"),
            needs_context(query),
            exchange.headers.attempt,
        )
        run = BatchRun(self._service, exchange.grant, defaults)
        ops = (await exchange.parsed_body(Batch, BATCH_BYTES_MAX, "the batch", _OUTLINE)).ops
        size, count = exchange.held_bytes, len(ops)
        async with self._service.admission.large.turn(count, size):
            exchange.hold(count * OPERATION_BYTES)
            results = {
                at: self._result(exchange, ops[at], outcome) async for at, outcome in run.outcomes(ops)
            }
        return answer(
            {"results": [results[index] for index in range(len(ops))]}, as_msgpack=exchange.speaks_msgpack
        )

    def _result(self, exchange: Exchange, op: Op, outcome: Outcome) -> dict[str, object]:
        if isinstance(outcome, Forbidden):
            self._access.log_refusal(
                exchange.grant, exchange.request.remote, f"a batch's {op.op}", outcome.detail
            )
        if isinstance(outcome, Problem):
            return problem_fields(outcome)
        context = self._service.context(op.key.encode(), outcome)
        quorum = quorum_met(outcome, self._stats)
        result: dict[str, object] = {"status": 204, "context": context, "quorum": quorum}
        if isinstance(outcome, Written):
            return result | {"etag": etag(outcome.tag)} if op.op == "put" else result
        try:
            for version in outcome.versions:
                exchange.hold(len(version.value))
        except Overloaded as problem:
            if not isinstance(outcome, Effect) or outcome.refusal:  # It promises that nothing was changed.
                return problem_fields(problem)
        if isinstance(outcome, Effect) and outcome.refusal:
            return {**problem_fields(why_refused(outcome, context, self._stats)), "quorum": quorum}
        if len(outcome.versions) == 1:
            result["etag"] = etag(outcome.versions[0].tag)
        if op.op in ("put", "delete"):
            return (
                result | {"fence": outcome.fence} if isinstance(outcome, Effect) and outcome.fence else result
            )
        if op.op == "get" and op.if_none_match and is_current(op.if_none_match, outcome.versions):
            return result | {"status": 304}
        return item_of(outcome, context, quorum, self._stats)
