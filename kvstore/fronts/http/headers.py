"""The headers of a request that the API acts on. One whose meaning is not implemented is refused."""

from collections.abc import Iterable

import msgspec

from kvstore.fronts.http.guards import guards_among
from kvstore.fronts.http.tags import tags_of
from kvstore.model import attempts
from kvstore.model.changes import Tags
from kvstore.model.problems import BadRequest, NotImplementedYet

_SINGLE = ("authorization", "content-type", "host", "idempotency-key", "kv-context", "kv-expires", "origin")
FORWARDING = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")


class Headers(msgspec.Struct, gc=False):
    """What a request's headers ask for."""

    host: str
    origin: str | None
    is_same_origin: bool  # By the browser's own word, which holds also where a proxy has changed Host.
    is_forwarded: bool  # By a proxy, for a client that may be anywhere.
    authorization: str
    context: str | None
    content_type: str
    content_encoding: str
    expires: str | None
    if_match: Tags | None
    if_none_match: str | None
    guards: tuple[str, ...]  # The names of the headers that the route must honour or refuse.
    last_event_id: str
    attempt: attempts.ClientAttempt | None
    request_id: str | None
    by_name: dict[str, str]  # All of them, in lower case.


def headers_of(lines: Iterable[tuple[bytes, bytes]]) -> Headers:
    found: dict[str, str] = {}
    for raw_name, raw_value in lines:
        name, value = (
            raw_name.decode("latin-1").lower(),
            raw_value.strip(b" \t").decode(errors="surrogateescape"),
        )
        if name in found and name in _SINGLE:
            raise BadRequest(f"the header {name} is given twice")
        found[name] = f"{found[name]}, {value}" if found.get(name) else value
    if "content-range" in found:
        raise BadRequest("a value cannot be sent in ranges; send all of it, without Content-Range")
    if found.get("transfer-encoding", "chunked").lower() != "chunked":
        raise NotImplementedYet(
            "the only transfer encoding is chunked; name a compression in Content-Encoding"
        )
    return Headers(
        host=found.get("host", ""),
        origin=found.get("origin"),
        is_same_origin=found.get("sec-fetch-site") == "same-origin",
        is_forwarded=not found.keys().isdisjoint(FORWARDING),
        authorization=found.get("authorization", ""),
        context=found.get("kv-context"),
        content_type=found.get("content-type", ""),
        content_encoding=found.get("content-encoding", ""),
        expires=found.get("kv-expires"),
        if_match=tags_of("If-Match", found.get("if-match")),
        if_none_match=found.get("if-none-match"),
        guards=guards_among(found),
        last_event_id=found.get("last-event-id", ""),
        attempt=attempts.parse(found["kv-attempt"]) if "kv-attempt" in found else None,
        request_id=found.get("idempotency-key"),
        by_name=found,
    )
