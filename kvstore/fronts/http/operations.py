"""One operation of a batch or a transaction: its fields, its request, and its result."""

from typing import Literal, assert_never

import msgspec

from kvstore.fronts.http import requests
from kvstore.fronts.http.requests import WriteOptions
from kvstore.fronts.http.results import failed, item_of, quorum_met, why_refused
from kvstore.fronts.http.shapes import Int64, QuorumMode, QuorumSize, Result, Ttl
from kvstore.fronts.http.tags import condition_of, etag, is_current, tags_of
from kvstore.model.attempts import ClientAttempt
from kvstore.model.changes import Condition, Effect
from kvstore.model.problems import BadRequest, Problem
from kvstore.service import Reading, Service, Written
from kvstore.service.fields import Key, Label
from kvstore.service.requests import Consistency, Get, Outcome, Request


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
        if self.op == "get" and isinstance(self.if_match, str):
            raise BadRequest("a get takes if_none_match, but no if_match")
        if self.op not in ("put", "delete") and self.context is not None:
            raise BadRequest("only a put or a delete takes a context")

    @property
    def condition(self) -> Condition | None:
        return condition_of(tags_of("If-Match", self.if_match), self.if_none_match)

    def request(
        self, consistency: Consistency, attempt: ClientAttempt | None = None, *, needs_context: bool = False
    ) -> Request:
        self.check_fields()
        if self.op == "get":
            return Get(self.key, consistency)
        options = WriteOptions(consistency, self.condition, self.context, needs_context, attempt)
        match self.op:
            case "put":
                value = self.value if self.value is not None else (self.text or "").encode()
                return requests.put(
                    self.key, value, self.content_type or "", self.content_encoding or "", self.ttl, options
                )
            case "delete":
                return requests.delete(self.key, options)
            case "increment":
                return requests.increment(self.key, self.by, self.min, self.max, self.ttl, options)
            case "touch":
                return requests.touch(self.key, self.ttl, options)
        assert_never(self.op)


def result_of(service: Service, op: Op, outcome: Outcome) -> Result:
    """Words an outcome as a single request's answer would."""
    if isinstance(outcome, Problem):
        return failed(outcome)
    context = service.context(op.key.encode(), outcome)
    quorum = quorum_met(outcome, service.stats)
    if isinstance(outcome, Reading) and not op.if_none_match:
        return item_of(outcome, context, quorum, service.stats)
    result: Result = {"status": 204, "context": context, "quorum": quorum}
    if isinstance(outcome, Written):
        return result | {"etag": etag(outcome.tag)} if op.op == "put" else result
    if isinstance(outcome, Effect) and outcome.is_refused:
        return failed(why_refused(outcome, context, service.stats)) | {"quorum": quorum}
    if len(outcome.versions) == 1:
        result["etag"] = etag(outcome.versions[0].tag)
    if isinstance(outcome, Effect) and op.op not in ("get", "increment", "touch"):
        return result | {"fence": outcome.fence} if outcome.fence else result
    if op.op == "get" and op.if_none_match and is_current(op.if_none_match, outcome.versions):
        return result | {"status": 304}
    return item_of(outcome, context, quorum, service.stats)
