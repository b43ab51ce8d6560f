"""Turns a node's answers into what the client's calls return."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec

from kvstore.client.errors import Siblings
from kvstore.client.models import Entry, Reading, Sibling, Written
from kvstore.client.ops import Result
from kvstore.client.steps import Reply

UNTYPED = "application/octet-stream"  # As a single read reports a value that was stored without a type.


def accepted(reply: Reply) -> Reply:
    """Returns the reply if it is a success, and otherwise raises its error."""
    if error := reply.error():
        raise error
    return reply


def reading_in(reply: Reply) -> Reading:
    headers = reply.headers
    siblings: tuple[Sibling, ...]
    if (error := reply.error()) is None:
        expires = headers.get("kv-expires")
        labels = headers.get("content-type"), headers.get("content-encoding")
        siblings = (Sibling(reply.body, *labels, datetime.fromisoformat(expires) if expires else None),)
    elif error.code in ("key_not_found", "siblings"):
        siblings = tuple(map(sibling_of, error.facts.get("siblings", ())))
    else:
        raise error
    return Reading(
        siblings, reply.header("kv-context"), reply.header("kv-quorum") == "strict", headers.get("etag")
    )


def written_in(reply: Reply) -> Written:
    fence, is_strict = accepted(reply).headers.get("kv-fence"), reply.header("kv-quorum") == "strict"
    return Written(
        reply.header("kv-context"), is_strict, reply.headers.get("etag"), int(fence) if fence else None
    )


def reading_of(result: Result) -> Reading:
    described = [result] if result["status"] == 200 else result.get("siblings", ())
    siblings = tuple(map(sibling_of, described))
    return Reading(siblings, result["context"], result["quorum"] == "strict", result.get("etag"))


def written_of(key: str, result: Result) -> Written:
    return Written(result["context"], result["quorum"] == "strict", result.get("etag"), result.get("fence"))


def entry_of(key: str, reading: Reading) -> Entry | None:
    """Returns the key's only value. Equal siblings count as one, since a repeated write leaves them."""
    if not reading.siblings:
        return None
    one = reading.siblings[0]
    if len(reading.siblings) > 1:
        if len({(s.value, s.content_type, s.content_encoding) for s in reading.siblings}) > 1:
            raise Siblings(key, reading)
        one = max(reading.siblings, key=lambda s: (s.expires_at is None, s.expires_at))
    return Entry(
        one.value,
        one.content_type,
        one.content_encoding,
        one.expires_at,
        context=reading.context,
        strict=reading.strict,
        etag=reading.etag,
    )


def sibling_of(fields: Mapping[str, Any]) -> Sibling:
    known = {name: fields[name] for name in Sibling.__struct_fields__}
    return msgspec.convert(known | {"content_type": fields["content_type"] or UNTYPED}, Sibling)
