"""`/v1/batch`: many operations in one request."""

from typing import Annotated, Literal

import msgspec

from kvstore.fronts.access import Access
from kvstore.fronts.http.answers import Encoded, answer
from kvstore.fronts.http.exchange import Exchange
from kvstore.fronts.http.operations import Op, result_of
from kvstore.fronts.http.params import needs_context
from kvstore.fronts.http.requests import consistency_of
from kvstore.fronts.http.shapes import Result, Results
from kvstore.model.attempts import ClientAttempt
from kvstore.model.limits import BATCH_BYTES_MAX, BATCH_OPERATIONS_MAX
from kvstore.model.outlines import Outline
from kvstore.model.problems import Forbidden, Problem
from kvstore.service import Service
from kvstore.service.fields import stated
from kvstore.service.requests import Consistency, Outcome, Request

PARAMETERS = ("r", "w", "quorum", "context")
_OUTLINE = Outline(ops=BATCH_OPERATIONS_MAX)


class Batch(msgspec.Struct, forbid_unknown_fields=True):
    """Operations that each succeed or fail alone. Those on one key run in their order."""

    ops: Annotated[list[Op], stated(maxItems=BATCH_OPERATIONS_MAX)]


class _Translator:
    """Turns operations into requests, with what the batch's own query and headers say for all of them."""

    def __init__(self, query: dict[str, str], attempt: ClientAttempt | None) -> None:
        self._query, self._attempt, self._needs_context = query, attempt, needs_context(query)
        self._usual = {it: consistency_of(it, query.get(it), query.get("quorum")) for it in ("r", "w")}

    def __call__(self, op: Op) -> Request | Problem:
        try:
            is_read = op.op == "get"
            consistency = self._consistency("r" if is_read else "w", op.r if is_read else op.w, op.quorum)
            return op.request(consistency, self._attempt, needs_context=self._needs_context)
        except Problem as problem:
            return problem.with_traceback(None)

    def _consistency(self, name: Literal["r", "w"], size: int | str | None, mode: str | None) -> Consistency:
        if size is None and mode is None:
            return self._usual[name]
        query = self._query
        return consistency_of(
            name, query.get(name) if size is None else size, query.get("quorum") if mode is None else mode
        )


class BatchRoute:
    """Runs a batch, and logs the operations that the grant refuses."""

    def __init__(self, service: Service, access: Access) -> None:
        self._service, self._access = service, access

    async def post(self, exchange: Exchange) -> Encoded[Results]:
        request_of = _Translator(exchange.query(PARAMETERS), exchange.headers.attempt)
        ops = (await exchange.parsed_body(Batch, BATCH_BYTES_MAX, "the batch", _OUTLINE)).ops
        outcomes = await self._service.batch(exchange.grant, len(ops), map(request_of, ops), exchange.share)
        results = [self._result(exchange, op, outcome) for op, outcome in zip(ops, outcomes, strict=True)]
        return answer({"results": results}, as_msgpack=exchange.speaks_msgpack)

    def _result(self, exchange: Exchange, op: Op, outcome: Outcome) -> Result:
        if isinstance(outcome, Forbidden):
            self._access.log_refusal(
                exchange.grant, exchange.request.remote, f"a batch's {op.op}", outcome.detail
            )
        return result_of(self._service, op, outcome)
