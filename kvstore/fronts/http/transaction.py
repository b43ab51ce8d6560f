"""`/v1/transaction`: operations on many keys that take effect together or not at all."""

from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, UnsetType

from kvstore.fronts.http.answers import Answer, Encoded, answer, problem_answer, replayed
from kvstore.fronts.http.exchange import Exchange
from kvstore.fronts.http.operations import Op, result_of
from kvstore.fronts.http.params import check_id_is_given
from kvstore.fronts.http.requests import deadline_ms
from kvstore.fronts.http.shapes import Result, Results
from kvstore.fronts.http.tags import condition_of, tags_of
from kvstore.model.changes import Change, Check, Condition
from kvstore.model.limits import BATCH_BYTES_MAX, BATCH_OPERATIONS_MAX, REQUEST_ID_LENGTH_MAX
from kvstore.model.outlines import Outline
from kvstore.model.problems import AlreadyCommitted, BadRequest, TransactionRefused
from kvstore.service import Decision, Service
from kvstore.service.fields import stated
from kvstore.service.requests import STRICT, Rerun, Transact, change_of
from kvstore.service.transactions import naming_the_operation

PARAMETERS = ("quorum", "idempotency")
FAILED_DEPENDENCY = 424
_OUTLINE = Outline(ops=BATCH_OPERATIONS_MAX)
_EXPIRES_AT = stated("With `if_match`: the `expires_at` that the value must still have, or `none`.")
_ONCE = stated(
    "Of all transactions with this name, only one commits.", minLength=1, maxLength=REQUEST_ID_LENGTH_MAX
)


class TransactionOp(Op, gc=False):
    """One operation of a transaction. It has no context, r or w. A `check` has only a condition."""

    op: Literal["get", "put", "delete", "increment", "touch", "check"]  # type: ignore[assignment]
    # A null would guard nothing, and is what a program has in place of an absent key's ETag.
    if_match: str | UnsetType = UNSET  # type: ignore[assignment]
    if_none_match: str | UnsetType = UNSET  # type: ignore[assignment]
    if_expires_at: Annotated[str, _EXPIRES_AT] | UnsetType = UNSET

    @property
    def condition(self) -> Condition | None:
        if_match, if_none_match = (None if it is UNSET else it for it in (self.if_match, self.if_none_match))
        condition = condition_of(tags_of("If-Match", if_match), if_none_match)
        if self.if_expires_at is not UNSET:
            if not (condition and if_match):
                raise BadRequest("if_expires_at goes only with if_match")
            is_lasting = self.if_expires_at == "none"
            condition.expires_ms = 0 if is_lasting else deadline_ms("if_expires_at", self.if_expires_at)
        return condition

    def change(self) -> Change:
        if (self.context, self.r, self.w) != (None, None, None):
            raise BadRequest("a transaction takes no context, r or w", "to depend on a value, give if_match")
        _check_strict(self.quorum)
        if self.op == "get" and self.if_expires_at is not UNSET:
            raise BadRequest("a get takes no if_expires_at")
        if self.op != "check":
            return change_of(self.request(STRICT))
        bare = msgspec.structs.replace(
            self, if_match=UNSET, if_none_match=UNSET, if_expires_at=UNSET, quorum=None
        )
        if not self.condition or bare != TransactionOp("check", self.key):
            raise BadRequest("a check takes a key, and if_match or if_none_match, and nothing else")
        return Check(condition=self.condition)


class TransactionBody(msgspec.Struct, forbid_unknown_fields=True):
    """Operations on distinct keys: up to 100, or up to 1,000 if none writes."""

    ops: Annotated[list[TransactionOp], stated(maxItems=BATCH_OPERATIONS_MAX)]
    once: Annotated[str, _ONCE] | None = None
    rerun: Rerun | None = None


async def post(exchange: Exchange) -> Encoded[Results] | Answer:
    query = exchange.query(PARAMETERS)
    _check_strict(query.get("quorum"))
    check_id_is_given(query, exchange.headers.request_id)
    body = await exchange.parsed_body(TransactionBody, BATCH_BYTES_MAX, "the transaction", _OUTLINE)
    changes = []
    for index, op in enumerate(body.ops):
        with naming_the_operation(index, op.key):
            changes.append((op.key, op.change()))
    headers = exchange.headers
    request = Transact(changes, STRICT, headers.attempt, headers.request_id, body.once, body.rerun)
    decision = await exchange.service.transact(exchange.grant, request, exchange.share)
    if decision.is_name_taken:
        result = problem_answer(
            AlreadyCommitted("a transaction with this name has committed already", "nothing was changed")
        )
    elif decision.is_refused:
        result = problem_answer(_refusal(exchange.service, body.ops, decision))
    else:
        results = [result_of(exchange.service, *it) for it in zip(body.ops, decision.effects, strict=True)]
        result = answer({"results": results}, as_msgpack=exchange.speaks_msgpack)
    return replayed(result) if decision.is_replayed else result


def _refusal(service: Service, ops: list[TransactionOp], decision: Decision) -> TransactionRefused:
    results: list[Result] = [
        result_of(service, op, effect) if effect.is_refused else {"status": FAILED_DEPENDENCY}
        for op, effect in zip(ops, decision.effects, strict=True)
    ]
    index = next(index for index, effect in enumerate(decision.effects) if effect.is_refused)
    detail = results[index]["detail"].removesuffix("; nothing was changed")
    return TransactionRefused(
        f"operation {index}, on {ops[index].key[:200]!r}: {detail}", "nothing was changed", results=results
    )


def _check_strict(quorum: str | None) -> None:
    if quorum not in (None, "strict", "linearizable"):
        raise BadRequest("a transaction's quorum is always strict", "leave it out")
