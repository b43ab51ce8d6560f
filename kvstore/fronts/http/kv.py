"""The routes for one key at a time. The lean front and aiohttp both serve keys through this."""

from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated, NamedTuple

import msgspec

from kvstore.atomic.proposer import Atomic
from kvstore.fronts.http.answers import Answer, problem_answer
from kvstore.fronts.http.exchange import Exchange
from kvstore.fronts.http.headers import Headers
from kvstore.fronts.http.params import key_in_path, needs_context, query_of
from kvstore.fronts.http.results import quorum_met, timestamp, why_no_value, why_refused
from kvstore.model.atomic import Condition, Effect
from kvstore.model.grants import Grant, Role
from kvstore.model.problems import BadRequest, PreconditionFailed, Problem
from kvstore.model.stats import Stats
from kvstore.model.tags import condition_of, etag, is_current
from kvstore.model.versions import Version
from kvstore.replication.quorum import Quorum
from kvstore.replication.reads import Read, Reading
from kvstore.replication.writes import Write, Written
from kvstore.service.admission import SMALL_BYTES_MAX
from kvstore.service.service import Service

ROUTE = "/v1/kv/"

_GET_PARAMETERS = ("r", "w", "quorum")
WAITING_GET_PARAMETERS = (*_GET_PARAMETERS, "wait")
_DELETE_PARAMETERS = (*_GET_PARAMETERS, "context")
_PUT_PARAMETERS = (*_DELETE_PARAMETERS, "ttl")
_TOUCH_PARAMETERS = (*_GET_PARAMETERS, "ttl")
_INCREMENT_PARAMETERS = (*_TOUCH_PARAMETERS, "by", "min", "max")

_Instant = Annotated[datetime, msgspec.Meta(tz=True)]
_DEADLINE_MS_MAX = datetime(9999, 1, 1, tzinfo=UTC).timestamp() * 1000  # A later one could not be shown.

_query_of = lru_cache(maxsize=256)(query_of)  # A client sends the same few again and again.


class ReadCondition(NamedTuple):
    if_match: Condition | None
    if_none_match: str | None


def read_condition_in(headers: Headers) -> ReadCondition | None:
    if not headers.guards:
        return None
    return ReadCondition(condition_of(headers.if_match, None), headers.if_none_match)


class KeyRoutes:
    def __init__(self, service: Service, stats: Stats) -> None:
        self._service = service
        self._stats = stats

    async def get(self, exchange: Exchange) -> Answer:
        with exchange.admitted(self._service.admission.reads):
            quorum = (
                self._quorum("r", query)
                if (query := exchange.query(WAITING_GET_PARAMETERS))
                else self._service.default_quorum
            )
            condition = read_condition_in(exchange.headers)
            read = self._service.get(exchange.grant, key_in_path(exchange.tail), quorum)
            return self.answer_read(read, await read.ended(), condition)

    async def get_local(self, exchange: Exchange) -> Answer:
        exchange.query()
        key, condition = key_in_path(exchange.tail), read_condition_in(exchange.headers)
        reading = self._service.get_local(exchange.grant, key)
        answer = self._show(key.encode(), reading, {})
        return _conditional(answer, reading.versions, condition) if condition else answer

    async def write(self, exchange: Exchange) -> Answer:
        """PUT and DELETE."""
        service, admission, value = self._service, self._service.admission, None
        if exchange.request.method == "PUT":
            service.key(exchange.grant, key_in_path(exchange.tail), Role.WRITE)
            value = await exchange.body(service.value_bytes_max, "the value")
        arguments = exchange.grant, exchange.tail, exchange.raw_query, exchange.headers, value
        if value and len(value) > SMALL_BYTES_MAX:
            async with admission.large.turn(1, len(value)):
                write = self.start_write(*arguments)
                return self.answer_write(write, await write.ended())
        with exchange.admitted(admission.writes):
            write = self.start_write(*arguments)
            return self.answer_write(write, await write.ended())

    async def increment(self, exchange: Exchange) -> Answer:
        query, condition = await _atomic_request(exchange, _INCREMENT_PARAMETERS)
        with exchange.admitted(self._service.admission.writes):
            operation = self._service.increment(
                exchange.grant,
                key_in_path(exchange.tail),
                self._quorum("w", query),
                by=query.get("by") or None,
                least=query.get("min") or None,
                most=query.get("max") or None,
                ttl=query.get("ttl") or None,
                condition=condition,
                attempt=exchange.headers.attempt,
            )
            return self.answer_write(operation, await operation.ended())

    async def touch(self, exchange: Exchange) -> Answer:
        query, condition = await _atomic_request(exchange, _TOUCH_PARAMETERS)
        key, quorum = key_in_path(exchange.tail), self._quorum("w", query)
        with exchange.admitted(self._service.admission.writes):
            operation = self._service.touch(
                exchange.grant,
                key,
                query.get("ttl"),
                quorum,
                condition=condition,
                attempt=exchange.headers.attempt,
            )
            return self.answer_write(operation, await operation.ended())

    def start_read(self, grant: Grant, tail: str, raw_query: str) -> Read:
        quorum = (
            self._quorum("r", _query_of(raw_query, _GET_PARAMETERS))
            if raw_query
            else self._service.default_quorum
        )
        return self._service.get(grant, key_in_path(tail), quorum)

    def start_write(
        self, grant: Grant, tail: str, raw_query: str, headers: Headers, value: bytes | None
    ) -> Write | Atomic:
        """With no value, it is a delete."""
        service, key, context = self._service, key_in_path(tail), headers.context
        condition = condition_of(headers.if_match, headers.if_none_match)
        quorum, required, ttl = self._service.default_quorum, False, None
        if raw_query:
            query = _query_of(raw_query, _DELETE_PARAMETERS if value is None else _PUT_PARAMETERS)
            quorum, required, ttl = self._quorum("w", query), needs_context(query), query.get("ttl")
        if value is None:
            return service.delete(
                grant,
                key,
                quorum,
                context=context,
                context_required=required,
                condition=condition,
                attempt=headers.attempt,
            )
        version = service.version(value, headers.content_type, headers.content_encoding)
        if headers.expires is not None:
            version, ttl = version._replace(expires_ms=_deadline_ms(headers.expires, context)), None
        return service.put(
            grant,
            key,
            version,
            quorum,
            context=context,
            context_required=required,
            ttl=ttl,
            condition=condition,
            attempt=headers.attempt,
        )

    def answer_read(self, read: Read, outcome: Reading | Problem, condition: ReadCondition | None) -> Answer:
        if isinstance(outcome, Problem):
            return problem_answer(outcome)
        answer = self._show(read.key, outcome, {"KV-Quorum": quorum_met(outcome, self._stats)})
        return _conditional(answer, outcome.versions, condition) if condition else answer

    def answer_write(self, write: Write | Atomic, outcome: Written | Effect | Problem) -> Answer:
        if isinstance(outcome, Problem):
            return problem_answer(outcome)
        if isinstance(outcome, Effect):
            return self._answer_atomic(write, outcome)
        context, quorum = self._service.context(write.key, outcome), quorum_met(outcome, self._stats)
        headers = {"KV-Context": context, "KV-Quorum": quorum, "Cache-Control": "no-store"}
        if isinstance(write, Write) and write.versions:
            headers["ETag"] = etag(outcome.tag)
        return Answer(204, headers)

    def _answer_atomic(self, operation: Write | Atomic, effect: Effect) -> Answer:
        headers = {"KV-Quorum": "strict"}
        if not effect.refusal and isinstance(operation, Atomic) and operation.change.returns_the_value:
            return self._show(operation.key, effect, headers)
        context = headers["KV-Context"] = self._service.context(operation.key, effect)
        if len(effect.versions) == 1:
            headers["ETag"] = etag(effect.versions[0].tag)
        if effect.refusal:
            return problem_answer(why_refused(effect, context, self._stats), headers)
        if effect.fence:
            headers["KV-Fence"] = str(effect.fence)
        return Answer(204, {**headers, "Cache-Control": "no-store"})

    def _quorum(self, name: str, query: dict[str, str]) -> Quorum:
        """Both sizes are checked, so that a client can send the same query with every request."""
        modes = {"r": None, "w": None, name: query.get("quorum")}
        return {size: self._service.quorum(size, query.get(size), modes[size]) for size in "rw"}[name]

    def _show(self, key: bytes, reading: Reading | Effect, headers: dict[str, str]) -> Answer:
        context = headers["KV-Context"] = self._service.context(key, reading)
        if len(reading.versions) != 1:
            return problem_answer(why_no_value(reading, context, self._stats), headers)
        version = reading.versions[0]
        headers["Content-Type"] = version.content_type or "application/octet-stream"
        headers["ETag"] = etag(version.tag)
        headers["Cache-Control"] = "no-store"
        headers["Content-Security-Policy"] = "sandbox"
        headers["X-Content-Type-Options"] = "nosniff"
        if version.content_encoding:
            headers["Content-Encoding"] = version.content_encoding
        if version.expires_ms:
            headers["KV-Expires"] = timestamp(version.expires_ms)
        return Answer(200, headers, version.value)


def _conditional(answer: Answer, versions: list[Version], condition: ReadCondition) -> Answer:
    """Apply a read's condition to its answer. As RFC 9110 orders, a 404 or a 409 stays what it is."""
    if answer.status != 200:
        return answer
    headers = {name: it for name, it in answer.headers.items() if not name.startswith("Content-")}
    if condition.if_match and not condition.if_match.holds(versions):
        problem = PreconditionFailed("the key's ETag is not among those of If-Match", etag=headers["ETag"])
        return problem_answer(problem, headers)
    if condition.if_none_match and is_current(condition.if_none_match, versions):
        return Answer(304, headers)
    return answer


def _deadline_ms(text: str, context: str | None) -> int:
    """From `KV-Expires`, by which a write with a context keeps the deadline that it read."""
    if context is None:
        raise BadRequest("KV-Expires needs a KV-Context; without one, give a ttl in seconds, or ttl=keep")
    with suppress(msgspec.ValidationError):
        deadline_ms = round(msgspec.convert(text, _Instant).timestamp() * 1000)
        if 0 < deadline_ms <= _DEADLINE_MS_MAX:
            return deadline_ms
    raise BadRequest("KV-Expires must be a time in RFC 3339 with a zone, as a read gives it")


async def _atomic_request(
    exchange: Exchange, allowed: tuple[str, ...]
) -> tuple[dict[str, str], Condition | None]:
    if await exchange.body(SMALL_BYTES_MAX, "the body"):
        raise BadRequest("this request takes no body; its parameters go in the query")
    return exchange.query(allowed), condition_of(exchange.headers.if_match, exchange.headers.if_none_match)
