"""Turns the text of a request into checked values. Each failure names its cause."""

import base64
from collections.abc import Collection
from urllib.parse import parse_qsl, unquote_to_bytes

from kvstore.model.limits import KEY_BYTES_MAX
from kvstore.model.problems import BadRequest

CURSOR_FORMAT = b"\x01"


def key_in_path(raw: str) -> str:
    if "%" in raw or not raw.isascii():
        try:
            raw = unquote_to_bytes(raw.encode(errors="surrogateescape")).decode()
        except UnicodeError:
            raise BadRequest("the key is not UTF-8; percent-encode its UTF-8 bytes") from None
    return raw


def query_of(raw: str, allowed: Collection[str]) -> dict[str, str]:
    try:
        pairs = parse_qsl(raw, keep_blank_values=True, errors="strict", max_num_fields=16)
        raw.encode()
    except ValueError as error:
        raise BadRequest("the query is not UTF-8, or has too many parameters") from error
    query = dict(pairs)
    for name in query:
        if name not in allowed:
            raise BadRequest(f"unknown parameter {name!r}; this request takes {', '.join(allowed) or 'none'}")
    if len(query) < len(pairs):
        raise BadRequest("a parameter is given twice")
    return query


def needs_context(query: dict[str, str]) -> bool:
    if query.get("context", "required") != "required":
        raise BadRequest(
            "the context parameter can only be 'required'; a context goes in the KV-Context header"
        )
    return "context" in query


def cursor_text(position: bytes | None) -> str | None:
    return (
        None if position is None else base64.urlsafe_b64encode(CURSOR_FORMAT + position).rstrip(b"=").decode()
    )


def cursor_of(text: str) -> bytes:
    try:
        data = base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except ValueError:
        data = b""
    if text and not (data.startswith(CURSOR_FORMAT) and 9 <= len(data) <= 9 + KEY_BYTES_MAX):
        raise BadRequest("the cursor is damaged; send the one from the last page unchanged")
    return data[1:]
