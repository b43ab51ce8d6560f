"""`/v1/kv` and `/v1/local`: one key at a time."""

from kvstore.http.exchange import Exchange, problem_answer
from kvstore.http.params import key_in_path, needs_context
from kvstore.http.results import quorum_met, timestamp, why_no_value
from kvstore.http.small_answers import Answer, SmallAnswer
from kvstore.model.grants import Role
from kvstore.model.problems import NotImplementedYet
from kvstore.requests.quorum import DEFAULT_QUORUM, Quorum
from kvstore.requests.reads import Reading
from kvstore.requests.service import Service
from kvstore.stats import Stats

_DELETE_PARAMETERS = ("r", "w", "quorum", "context")
_PUT_PARAMETERS = (*_DELETE_PARAMETERS, "ttl")
_GET_PARAMETERS = ("r", "w", "quorum")


class KeyRoutes:
    def __init__(self, service: Service, stats: Stats) -> None:
        self._service = service
        self._stats = stats

    async def get(self, exchange: Exchange) -> Answer:
        quorum = self._quorum("r", exchange.query(_GET_PARAMETERS))
        read = self._service.get(exchange.grant, key_in_path(exchange.tail), quorum)
        reading = await read.result()
        return self._show(read.key, reading, {"KV-Quorum": quorum_met(reading, self._stats)})

    async def get_local(self, exchange: Exchange) -> Answer:
        exchange.query()
        key = key_in_path(exchange.tail)
        reading = self._service.get_local(exchange.grant, key)
        return self._show(key.encode(), reading, {})

    async def write(self, exchange: Exchange) -> Answer:
        """PUT and DELETE."""
        headers, is_put, service = exchange.request.headers, exchange.request.method == "PUT", self._service
        grant, text = exchange.grant, key_in_path(exchange.tail)
        key = service.key(grant, text, Role.WRITE)
        if "If-Match" in headers or "If-None-Match" in headers:
            raise NotImplementedYet(
                "conditional writes are not offered; use KV-Context to keep concurrent writes"
            )
        query = exchange.query(_PUT_PARAMETERS if is_put else _DELETE_PARAMETERS)
        quorum, context, required = self._quorum("w", query), headers.get("KV-Context"), needs_context(query)
        if is_put:
            value = await exchange.body(service.value_bytes_max, "the value")
            version = service.version(
                value, headers.get("Content-Type", ""), headers.get("Content-Encoding", "")
            )
            write = service.put(
                grant, text, version, quorum, context=context, context_required=required, ttl=query.get("ttl")
            )
        else:
            write = service.delete(grant, text, quorum, context=context, context_required=required)
        written = await write.result()
        return SmallAnswer(
            {
                "KV-Context": service.context(key, written),
                "KV-Quorum": quorum_met(written, self._stats),
                "Cache-Control": "no-store",
            }
        )

    def _quorum(self, name: str, query: dict[str, str]) -> Quorum:
        """Both sizes are checked, so that a client can send the same query with every request."""
        if not query:
            return DEFAULT_QUORUM
        return {size: self._service.quorum(size, query.get(size), query.get("quorum")) for size in "rw"}[name]

    def _show(self, key: bytes, reading: Reading, headers: dict[str, str]) -> Answer:
        context = headers["KV-Context"] = self._service.context(key, reading)
        if len(reading.versions) != 1:
            return problem_answer(why_no_value(reading, context, self._stats), headers)
        version = reading.versions[0]
        headers["Content-Type"] = version.content_type or "application/octet-stream"
        headers["Cache-Control"] = "no-store"
        headers["Content-Security-Policy"] = "sandbox"
        headers["X-Content-Type-Options"] = "nosniff"
        if version.content_encoding:
            headers["Content-Encoding"] = version.content_encoding
        if version.expires_ms:
            headers["KV-Expires"] = timestamp(version.expires_ms)
        return SmallAnswer(headers, version.value)
