"""Checks the arguments of calls, and turns them into what is sent."""

import math
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import msgspec

from kvstore.client.errors import Rejected
from kvstore.client.models import Ttl

ID_LENGTH_MAX = 255

# The default of an argument that guards a write. None is refused there: it is what a program has in place
# of the ETag or context of an absent key, and must not turn the write into an overwrite.
LEFT_OUT: Any = msgspec.UNSET


def seconds_of(ttl: Ttl | str | None) -> float | str | None:
    return math.ceil(ttl.total_seconds()) if isinstance(ttl, timedelta) else ttl


def conditions_of(if_match: str | None, if_absent: bool = False, if_exists: bool = False) -> dict[str, str]:
    if if_match is None:
        raise TypeError(
            "if_match is None, which would guard nothing; to require an absent key, use put with"
            " if_absent=True, and for no condition leave if_match out"
        )
    etag = None if if_match is LEFT_OUT else if_match
    if (etag is not None) + if_absent + if_exists > 1:
        raise TypeError("pass only one of if_match, if_absent and if_exists")
    return checked_headers(
        {"If-Match": "*" if if_exists else etag, "If-None-Match": "*" if if_absent else None}
    )


def context_of(context: str | None) -> str | None:
    """The context to send, or None for an overwrite."""
    if context is None:
        raise TypeError(
            "a context is None, which would overwrite concurrent writes; for a key that was absent, pass"
            " kvstore.NO_CONTEXT, and to overwrite leave the context out"
        )
    return None if context is LEFT_OUT else context


def utf8(text: str, what: str) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be str, not {type(text).__name__}")
    try:
        return text.encode()
    except UnicodeError:
        raise Rejected(f"{what} is not valid UTF-8: {text[:80]!r}", "bad_request") from None


def distinct(keys: Iterable[str]) -> list[str]:
    if isinstance(keys, str):
        raise TypeError("pass a collection of keys, not one key")
    return list({utf8(key, "a key"): key for key in keys}.values())


def bytes_of(value: bytes | str) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    return utf8(value, "a value that is not bytes")


def headers_of(context: str, content_type: str | None = None, encoding: str | None = None) -> dict[str, str]:
    return checked_headers(
        {"KV-Context": context_of(context), "Content-Type": content_type, "Content-Encoding": encoding}
    )


def checked_headers(given: dict[str, str | None]) -> dict[str, str]:
    headers = {name: text.strip(" ") for name, text in given.items() if text is not None}
    for name, text in headers.items():
        if not (text.isascii() and text.isprintable()):
            raise Rejected(f"{name} must be printable ASCII, not {text[:80]!r}", "bad_request")
    return headers


def checked_id(request_id: str) -> str:
    """A header would lose the spaces at its ends, and two ids could then become one."""
    utf8(request_id, "request_id")
    if not (
        0 < len(request_id) <= ID_LENGTH_MAX and request_id.isprintable() and request_id == request_id.strip()
    ):
        raise Rejected(
            f"a request id is 1 to {ID_LENGTH_MAX} printable characters, with no space at either end",
            "bad_request",
        )
    return request_id


def body_of(value: bytes | str, json: object, content_type: str | None) -> tuple[bytes, str | None]:
    """What a put stores, and with which content type."""
    if (value is LEFT_OUT) == (json is LEFT_OUT):
        raise TypeError("pass either a value or json")
    if json is LEFT_OUT:
        return bytes_of(value), content_type
    try:
        return msgspec.json.encode(json), content_type or "application/json"
    except UnicodeError as error:
        raise Rejected(f"json is not valid UTF-8: {error}", "bad_request") from None
