"""`/v1/batch`: many operations in one request."""

from typing import Annotated, Literal, assert_never

import msgspec

from kvstore.fronts.access import Access
from kvstore.fronts.http import requests
from kvstore.fronts.http.answers import Encoded, answer
from kvstore.fronts.http.exchange import Exchange
from kvstore.fronts.http.params import needs_context
from kvstore.fronts.http.requests import WriteOptions, consistency_of
from kvstore.fronts.http.results import failed, item_of, quorum_met, why_refused
from kvstore.fronts.http.shapes import Int64, QuorumMode, QuorumSize, Result, Results, Ttl
from kvstore.fronts.http.tags import condition_of, etag, is_current, tags_of
from kvstore.model.attempts import ClientAttempt
from kvstore.model.changes import Effect
from kvstore.model.limits import BATCH_BYTES_MAX, BATCH_OPERATIONS_MAX
from kvstore.model.outlines import Outline
from kvstore.model.problems import BadRequest, Forbidden, Problem
from kvstore.service import Service, Written
from kvstore.service.fields import Key, Label, stated
from kvstore.service.requests import Consistency, Get, Outcome, Request

PARAMETERS = ("r", "w", "quorum", "context")
_OUTLINE = Outline(ops=BATCH_OPERATIONS_MAX)


class Op(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """One operation of a batch. Its r, w and quorum default to those in the query."""

    op: Literal["get", "put", "delete", "increment", "touch"]
    key: Key
    value: bytes | None = None
    text: str | None = None
    context: str | None = None
    if_match: str | None = None
    if_none_match: str | None = None
    content_type: Label | None = None
    content_encoding: Label | None = None
    ttl: Ttl | float | Literal["keep", "none"] | None = None
    by: Int64 | None = None
    min: Int64 | None = None
    max: Int64 | None = None
    r: QuorumSize | None = None
    w: QuorumSize | None = None
    quorum: QuorumMode | None = None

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
            op.check_fields()
            return self._request(op)
        except Problem as problem:
            return problem.with_traceback(None)

    def _request(self, op: Op) -> Request:
        if op.op == "get":
            return Get(op.key, self._consistency("r", op.r, op.quorum))
        consistency = self._consistency("w", op.w, op.quorum)
        condition = condition_of(tags_of("If-Match", op.if_match), op.if_none_match)
        options = WriteOptions(consistency, condition, op.context, self._needs_context, self._attempt)
        match op.op:
            case "put":
                value = op.value if op.value is not None else (op.text or "").encode()
                return requests.put(
                    op.key, value, op.content_type or "", op.content_encoding or "", op.ttl, options
                )
            case "delete":
                return requests.delete(op.key, options)
            case "increment":
                return requests.increment(op.key, op.by, op.min, op.max, op.ttl, options)
            case "touch":
                return requests.touch(op.key, op.ttl, options)
        assert_never(op.op)

    def _consistency(self, name: Literal["r", "w"], size: int | str | None, mode: str | None) -> Consistency:
        if size is None and mode is None:
            return self._usual[name]
        query = self._query
        return consistency_of(
            name, query.get(name) if size is None else size, query.get("quorum") if mode is None else mode
        )


class BatchRoute:
    """Runs a batch, and words each outcome as a single request's answer would."""

    def __init__(self, service: Service, access: Access) -> None:
        self._service, self._access, self._stats = service, access, service.stats

    async def post(self, exchange: Exchange) -> Encoded[Results]:
        request_of = _Translator(exchange.query(PARAMETERS), exchange.headers.attempt)
        ops = (await exchange.parsed_body(Batch, BATCH_BYTES_MAX, "the batch", _OUTLINE)).ops
        outcomes = await self._service.batch(exchange.grant, list(map(request_of, ops)), exchange.share)
        results = [self._result(exchange, op, outcome) for op, outcome in zip(ops, outcomes, strict=True)]
        return answer({"results": results}, as_msgpack=exchange.speaks_msgpack)

    def _result(self, exchange: Exchange, op: Op, outcome: Outcome) -> Result:
        if isinstance(outcome, Forbidden):
            self._access.log_refusal(
                exchange.grant, exchange.request.remote, f"a batch's {op.op}", outcome.detail
            )
        if isinstance(outcome, Problem):
            return failed(outcome)
        context = self._service.context(op.key.encode(), outcome)
        quorum = quorum_met(outcome, self._stats)
        result: Result = {"status": 204, "context": context, "quorum": quorum}
        if isinstance(outcome, Written):
            return result | {"etag": etag(outcome.tag)} if op.op == "put" else result
        if isinstance(outcome, Effect) and outcome.is_refused:
            return failed(why_refused(outcome, context, self._stats)) | {"quorum": quorum}
        if len(outcome.versions) == 1:
            result["etag"] = etag(outcome.versions[0].tag)
        if isinstance(outcome, Effect) and op.op in ("put", "delete"):
            return result | {"fence": outcome.fence} if outcome.fence else result
        if op.op == "get" and op.if_none_match and is_current(op.if_none_match, outcome.versions):
            return result | {"status": 304}
        return item_of(outcome, context, quorum, self._stats)
