"""Between what clients send and see, and the node's operations. Single requests and batches share this."""

from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

from kvstore.http.params import TTL_MAX_S, header_value, whole_number
from kvstore.model import contexts
from kvstore.model.problems import ContextRequired, KeyNotFound, NotReady, Problem, Siblings, TooLarge
from kvstore.model.versions import NO_DOT, Clock, Version
from kvstore.node.assembly import Node
from kvstore.requests.reads import Reading
from kvstore.requests.writes import Written

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def timestamp(ms: int) -> str:
    second, ms = divmod(ms, 1000)
    return f"{_whole_second(second)}.{ms:03}Z"


@lru_cache(maxsize=1024)
def _whole_second(second: int) -> str:
    return (EPOCH + timedelta(seconds=second)).isoformat()[:19]


def described(version: Version) -> dict[str, Any]:
    return {
        "value": version.value,
        "content_type": version.content_type or None,
        "content_encoding": version.content_encoding or None,
        "written_at": timestamp(version.written_ms),
        "expires_at": timestamp(version.expires_ms) if version.expires_ms else None,
    }


class Values:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._membership = node.membership

    def copies(self) -> int:
        """The most that `r` or `w` can ask for."""
        self.check_ready()
        return max(ring.copies for ring in self._membership.topology.rings)

    def check_ready(self) -> None:
        if obstacle := self._membership.why_not_ready():
            raise NotReady(obstacle)

    def version(
        self, value: bytes, content_type: str, content_encoding: str, ttl: str | int | None
    ) -> Version:
        limit, now_ms = self._node.settings.value_bytes_max, self._node.now_ms()
        if len(value) > limit:
            raise TooLarge(f"the value is over the limit of {limit} bytes; send it in smaller parts")
        return Version(
            NO_DOT,
            0,
            value,
            content_type and header_value("the content type", content_type),
            content_encoding and header_value("the content encoding", content_encoding),
            now_ms,
            0 if ttl is None else now_ms + 1000 * whole_number("ttl, in seconds,", ttl, TTL_MAX_S),
        )

    def seen(self, key: bytes, context: str | None, required: bool) -> Clock | None:
        if context is not None:
            self.check_ready()
            return contexts.parse(context, key, self._membership.topology.cluster_key)
        if required:
            raise ContextRequired("this write needs a context: send the KV-Context of a read, or 'none'")
        return None

    def context(self, key: bytes, outcome: Reading | Written) -> str:
        return contexts.issue(outcome.clock, outcome.dots, key, self._membership.topology.cluster_key)

    def quorum_met(self, outcome: Reading | Written) -> str:
        if outcome.strict:
            return "strict"
        self._node.stats.sloppy_answers += 1
        return "sloppy"

    def why_no_value(self, reading: Reading, context: str) -> Problem:
        if not reading.versions:
            return KeyNotFound("the key does not exist, or was deleted or has expired", context=context)
        self._node.stats.sibling_answers += 1
        return Siblings(
            f"concurrent writes left {len(reading.versions)} values; merge them and write with this context",
            context=context,
            siblings=[described(version) for version in reading.versions],
        )
