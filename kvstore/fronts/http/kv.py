"""The routes for one key at a time. A connection's own fast path and aiohttp both serve keys through this."""

from functools import lru_cache
from typing import NamedTuple

from kvstore.fronts.http import requests
from kvstore.fronts.http.answers import Answer, problem_answer, replayed
from kvstore.fronts.http.exchange import Exchange
from kvstore.fronts.http.headers import Headers
from kvstore.fronts.http.params import check_id_is_given, key_in_path, needs_context, query_of
from kvstore.fronts.http.requests import WriteOptions, consistency_of
from kvstore.fronts.http.results import quorum_met, timestamp, why_no_value, why_refused
from kvstore.fronts.http.tags import condition_of, etag, is_current
from kvstore.model.changes import Condition, Effect
from kvstore.model.grants import Role
from kvstore.model.problems import BadRequest, PreconditionFailed, Problem
from kvstore.service import Reading, Service, Written
from kvstore.service.load import SMALL_BYTES_MAX
from kvstore.service.requests import (
    DEFAULT,
    Apply,
    Consistency,
    Delete,
    Get,
    Outcome,
    Put,
    Request,
    Transact,
    change_of,
)

ROUTE = "/v1/kv/"
_GET_PARAMETERS = ("r", "w", "quorum")
WAITING_GET_PARAMETERS = (*_GET_PARAMETERS, "wait", "snapshot")
DELETE_PARAMETERS = (*_GET_PARAMETERS, "context", "idempotency")
PUT_PARAMETERS = (*DELETE_PARAMETERS, "ttl")
TOUCH_PARAMETERS = (*_GET_PARAMETERS, "ttl", "idempotency")
INCREMENT_PARAMETERS = (*TOUCH_PARAMETERS, "by", "min", "max")


class Query(NamedTuple):
    """The parameters of a request for one key. A client can send the same r and w with every request."""

    given: dict[str, str]
    reading: Consistency = DEFAULT
    writing: Consistency = DEFAULT
    needs_context: bool = False


_NO_QUERY = Query({})


@lru_cache(maxsize=256)  # A client sends the same few again and again.
def _query(raw: str, allowed: tuple[str, ...]) -> Query:
    given = query_of(raw, allowed)
    reading, writing = (consistency_of(it, given.get(it), given.get("quorum")) for it in ("r", "w"))
    return Query(given, reading, writing, needs_context(given))


def read_request(tail: str, raw_query: str, allowed: tuple[str, ...] = _GET_PARAMETERS) -> Get:
    return Get(key_in_path(tail), _query(raw_query, allowed).reading if raw_query else DEFAULT)


def write_request(tail: str, raw_query: str, headers: Headers, value: bytes | None) -> Put | Delete | Apply:
    """A PUT, or with no value a DELETE."""
    key, allowed = key_in_path(tail), DELETE_PARAMETERS if value is None else PUT_PARAMETERS
    query = _query(raw_query, allowed) if raw_query else _NO_QUERY
    options = _options(query, headers)
    if value is None:
        return requests.delete(key, options)
    ttl = query.given.get("ttl") if headers.expires is None else None
    request = requests.put(key, value, headers.content_type, headers.content_encoding, ttl, options)
    if headers.expires is not None:
        if not isinstance(request, Put) or request.context is None:
            raise BadRequest("KV-Expires needs a KV-Context; without one, give a ttl in seconds, or ttl=keep")
        request.expires_ms = requests.deadline_ms("KV-Expires", headers.expires)
    return request


def _options(query: Query, headers: Headers) -> WriteOptions:
    if query.given:
        check_id_is_given(query.given, headers.request_id)
    condition = condition_of(headers.if_match, headers.if_none_match) if headers.guards else None
    return WriteOptions(query.writing, condition, headers.context, query.needs_context, headers.attempt)


class KeyRoutes:
    """The handlers that aiohttp calls, and the answers that it shares with the fast path."""

    def __init__(self, service: Service) -> None:
        self._service, self._stats = service, service.stats

    async def get(self, exchange: Exchange) -> Answer:
        request = read_request(exchange.tail, exchange.raw_query, WAITING_GET_PARAMETERS)
        if (name := exchange.query(WAITING_GET_PARAMETERS).get("snapshot")) is None:
            return await self._run(exchange, request)
        reading = await self._service.snapshots.get(exchange.grant, name, request.key)
        return self.answer(request, exchange.headers, reading)

    async def get_local(self, exchange: Exchange) -> Answer:
        exchange.query()
        key = key_in_path(exchange.tail)
        reading = await self._service.read_own_copy(exchange.grant, key)
        return _conditional(self._show(key.encode(), reading, {}), reading, exchange.headers)

    async def write(self, exchange: Exchange) -> Answer:
        """PUT and DELETE."""
        value = None
        if exchange.request.method == "PUT":
            self._service.check_key(exchange.grant, key_in_path(exchange.tail), Role.WRITE)
            value = await exchange.body(self._service.value_bytes_max, "the value")
        return await self._run(
            exchange, write_request(exchange.tail, exchange.raw_query, exchange.headers, value)
        )

    async def increment(self, exchange: Exchange) -> Answer:
        key, given, options = await _bodiless(exchange, INCREMENT_PARAMETERS)
        by, least, most, ttl = (given.get(name) or None for name in ("by", "min", "max", "ttl"))
        return await self._run(exchange, requests.increment(key, by, least, most, ttl, options))

    async def touch(self, exchange: Exchange) -> Answer:
        key, given, options = await _bodiless(exchange, TOUCH_PARAMETERS)
        return await self._run(exchange, requests.touch(key, given.get("ttl"), options))

    def answer(self, request: Request, headers: Headers, outcome: Outcome) -> Answer:
        key = request.key.encode()
        if isinstance(outcome, Reading):
            answer = self._show(key, outcome, {"KV-Quorum": quorum_met(outcome, self._stats)})
            return _conditional(answer, outcome, headers) if headers.guards else answer
        if isinstance(outcome, Written):
            context, quorum = self._service.context(key, outcome), quorum_met(outcome, self._stats)
            fields = {"KV-Context": context, "KV-Quorum": quorum, "Cache-Control": "no-store"}
            if isinstance(request, Put):
                fields["ETag"] = etag(outcome.tag)
            return Answer(204, fields)
        if isinstance(outcome, Problem):
            return problem_answer(outcome)
        if isinstance(request, Apply) and request.change.returns_the_value and not outcome.is_refused:
            return self._show(key, outcome, {"KV-Quorum": "strict"})
        return self._show_without_a_value(key, outcome)

    async def _run(self, exchange: Exchange, request: Request) -> Answer:
        headers = exchange.headers
        if headers.request_id is None or isinstance(request, Get):
            return self.answer(request, headers, await self._service.run(exchange.grant, request))
        changes = [(request.key, change_of(request))]
        transaction = Transact(
            changes, request.consistency, request.attempt, headers.request_id, is_single=True
        )
        decision = await self._service.transact(exchange.grant, transaction, exchange.share)
        answer = self.answer(request, headers, decision.effects[0])
        return replayed(answer) if decision.is_replayed else answer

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

    def _show_without_a_value(self, key: bytes, effect: Effect) -> Answer:
        context = self._service.context(key, effect)
        headers = {"KV-Quorum": "strict", "KV-Context": context}
        if len(effect.versions) == 1:
            headers["ETag"] = etag(effect.versions[0].tag)
        if effect.is_refused:
            return problem_answer(why_refused(effect, context, self._stats), headers)
        if effect.fence:
            headers["KV-Fence"] = str(effect.fence)
        return Answer(204, {**headers, "Cache-Control": "no-store"})


def _conditional(answer: Answer, reading: Reading, asked: Headers) -> Answer:
    """Apply a read's condition to its answer. As RFC 9110 orders, a 404 or a 409 stays what it is."""
    if answer.status != 200:
        return answer
    headers = {name: it for name, it in answer.headers.items() if not name.startswith("Content-")}
    if asked.if_match is not None and not Condition(asked.if_match).holds(reading.versions):
        problem = PreconditionFailed("the key's ETag is not among those of If-Match", etag=headers["ETag"])
        return problem_answer(problem, headers)
    if asked.if_none_match and is_current(asked.if_none_match, reading.versions):
        return Answer(304, headers)
    return answer


async def _bodiless(exchange: Exchange, allowed: tuple[str, ...]) -> tuple[str, dict[str, str], WriteOptions]:
    """The key, the parameters and the options of an atomic request that has all of them in its head."""
    if await exchange.body(SMALL_BYTES_MAX, "the body"):
        raise BadRequest("this request takes no body; its parameters go in the query")
    query = _query(exchange.raw_query, allowed)
    return key_in_path(exchange.tail), query.given, _options(query, exchange.headers)
