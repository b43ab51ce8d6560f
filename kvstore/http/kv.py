"""`/v1/kv` and `/v1/local`: one key at a time."""

from cluster.errors import CallFailed
from cluster.placement.ring import position_of
from kvstore.http.exchange import Exchange, problem_answer
from kvstore.http.params import DEFAULT_QUORUM, key_in_path, needs_context, quorum_of
from kvstore.http.small_answers import Answer, QuickAnswer
from kvstore.http.values import Values, timestamp
from kvstore.model.encoding import decode
from kvstore.model.problems import NotImplementedYet, NotReady, Problem
from kvstore.model.versions import Version
from kvstore.node.assembly import Node
from kvstore.requests.quorum import Quorum
from kvstore.requests.reads import Read, Reading
from kvstore.requests.writes import Write

_DELETE_PARAMETERS = ("r", "w", "quorum", "context")
_PUT_PARAMETERS = (*_DELETE_PARAMETERS, "ttl")
_GET_PARAMETERS = ("r", "w", "quorum")


class KeyRoutes:
    def __init__(self, node: Node, values: Values) -> None:
        self._node = node
        self._values = values

    async def get(self, exchange: Exchange) -> Answer:
        key = exchange.grant.check_key(key_in_path(exchange.tail))
        quorum = self._quorum("r", exchange.query(_GET_PARAMETERS)) if exchange.raw_query else DEFAULT_QUORUM
        self._node.traffic.note(key)
        reading = await self._node.reads.submit(Read(key, quorum)).outcome
        if isinstance(reading, Problem):
            return problem_answer(reading)
        return self._show(key, reading, {"KV-Quorum": self._values.quorum_met(reading)})

    async def get_local(self, exchange: Exchange) -> Answer:
        key = exchange.grant.check_key(key_in_path(exchange.tail))
        exchange.query()
        try:
            record = decode(self._node.records.get(position_of(key)))
        except CallFailed as failure:
            raise NotReady(failure.detail) from failure
        return self._show(key, Reading(record.clock, record.visible(self._node.now_ms()), False), {})

    async def write(self, exchange: Exchange) -> Answer:
        """PUT and DELETE."""
        headers, is_put, values = exchange.request.headers, exchange.request.method == "PUT", self._values
        key = exchange.grant.check_key(key_in_path(exchange.tail))
        if "If-Match" in headers or "If-None-Match" in headers:
            raise NotImplementedYet(
                "conditional writes are not offered; use KV-Context to keep concurrent writes"
            )
        query = exchange.query(_PUT_PARAMETERS if is_put else _DELETE_PARAMETERS)
        quorum = self._quorum("w", query) if query else DEFAULT_QUORUM
        seen = values.seen(key, headers.get("KV-Context"), needs_context(query))
        versions: tuple[Version, ...] = ()
        if is_put:
            value = await exchange.body(self._node.settings.value_bytes_max, "the value")
            content_type, content_encoding = (
                headers.get("Content-Type", ""),
                headers.get("Content-Encoding", ""),
            )
            versions = (values.version(value, content_type, content_encoding, query.get("ttl")),)
        self._node.traffic.note(key)
        written = await self._node.writes.submit(Write(key, quorum, versions, seen)).outcome
        if isinstance(written, Problem):
            return problem_answer(written)
        return QuickAnswer(
            {
                "KV-Context": values.context(key, written),
                "KV-Quorum": values.quorum_met(written),
                "Cache-Control": "no-store",
            }
        )

    def _quorum(self, name: str, query: dict[str, str]) -> Quorum:
        """Both sizes are checked, so that a client can send the same query with every request."""
        copies = self._values.copies()
        return {size: quorum_of(size, query.get(size), query.get("quorum"), copies) for size in "rw"}[name]

    def _show(self, key: bytes, reading: Reading, headers: dict[str, str]) -> Answer:
        context = headers["KV-Context"] = self._values.context(key, reading)
        if len(reading.versions) != 1:
            return problem_answer(self._values.why_no_value(reading, context), headers)
        version = reading.versions[0]
        headers["Content-Type"] = version.content_type or "application/octet-stream"
        headers["Cache-Control"] = "no-store"
        headers["Content-Security-Policy"] = "sandbox"
        headers["X-Content-Type-Options"] = "nosniff"
        if version.content_encoding:
            headers["Content-Encoding"] = version.content_encoding
        if version.expires_ms:
            headers["KV-Expires"] = timestamp(version.expires_ms)
        return QuickAnswer(headers, version.value)
