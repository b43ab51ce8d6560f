"""Turns the text of a request into checked values. Each failure names its cause."""

import base64
from collections.abc import Collection
from urllib.parse import parse_qsl, unquote_to_bytes

from kvstore.model.limits import KEY_BYTES_MAX, checked_key
from kvstore.model.problems import BadRequest
from kvstore.requests.quorum import ALL, MAJORITY, Quorum

HEADER_VALUE_MAX = 1024
TTL_MAX_S = 100 * 365 * 24 * 3600
CURSOR_FORMAT = b"\x01"

DEFAULT_QUORUM = Quorum()
_NAMED_SIZES = {"one": 1, "majority": MAJORITY, "all": ALL}


def key_in_path(raw: str) -> bytes:
    if "%" in raw or not raw.isascii():
        try:
            raw = unquote_to_bytes(raw.encode(errors="surrogateescape")).decode()
        except UnicodeError:
            raise BadRequest("the key is not UTF-8; percent-encode its UTF-8 bytes") from None
    return checked_key(raw)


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


def whole_number(name: str, text: str | int, most: int) -> int:
    text = str(text)
    if not (text.isascii() and text.isdigit() and len(text) < 20 and 0 < int(text) <= most):
        raise BadRequest(f"{name} must be a whole number from 1 to {most}, not {text[:40]!r}")
    return int(text)


def quorum_of(name: str, size: str | int | None, mode: str | None, copies: int) -> Quorum:
    if mode not in (None, "sloppy", "strict"):
        raise BadRequest("quorum must be sloppy or strict")
    if size is None:
        size = MAJORITY
    elif size in _NAMED_SIZES:
        size = _NAMED_SIZES[str(size)]
    else:
        size = whole_number(f"{name}, if not one, majority or all,", size, copies)
    return Quorum(size, mode == "strict")


def needs_context(query: dict[str, str]) -> bool:
    if query.get("context", "required") != "required":
        raise BadRequest(
            "the context parameter can only be 'required'; a context goes in the KV-Context header"
        )
    return "context" in query


def header_value(name: str, text: str) -> str:
    """A value that is stored now and sent as a header later."""
    if len(text) > HEADER_VALUE_MAX or not (text.isascii() and text.isprintable()):
        raise BadRequest(f"{name} must be at most {HEADER_VALUE_MAX} printable ASCII characters")
    return text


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
