"""The limits on what clients send, and the checks that hold them to those."""

import re

from kvstore.model.problems import BadRequest, TooLarge

KEY_BYTES_MAX = 1024
VALUE_BYTES_MAX = 32 << 20  # The most that a node can be set to take.
LABEL_LENGTH_MAX = 1024  # Of a content type or encoding.
TTL_MAX_S = 100 * 365 * 24 * 3600
SIBLINGS_MAX = 64
SIBLING_BYTES_FACTOR = 4  # A key's siblings together may be this many times the largest value.
PARTITIONS_ALLOWED_FOR = 4  # Each side of a partition can fill a key, and an export keeps the union.
IMPORTED_SIBLINGS_MAX = SIBLINGS_MAX * PARTITIONS_ALLOWED_FOR
BATCH_OPERATIONS_MAX = 1000
BATCH_BYTES_MAX = 16 << 20
TRANSACTION_OPERATIONS_MAX = 100  # One that writes nothing may have as many as a batch.
REQUEST_ID_LENGTH_MAX = 255
PAGE_KEYS_MAX = 10_000
COPIES_MAX = 9
TABLE_NAME = "[a-zA-Z0-9_.-]{3,255}"  # Also that of an index.
SNAPSHOT_NAME = "[a-zA-Z0-9][a-zA-Z0-9_.-]{0,63}"
SNAPSHOTS_MAX, TEMPORARY_SNAPSHOTS_MAX = 256, 64
NUMBER_MIN, NUMBER_MAX = -(1 << 63), (1 << 63) - 1
RATE_MIN, RATE_MAX = 1, 1 << 50
WEIGHT_MIN, WEIGHT_MAX = 0.01, 100

_NUMBER = re.compile(rb"-?[0-9]{1,19}")
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f]")


def checked_key(text: str) -> bytes:
    key = text.encode()
    if not 0 < len(key) <= KEY_BYTES_MAX:
        raise BadRequest(f"a key is 1 to {KEY_BYTES_MAX} bytes long, and this one is {len(key)}")
    if text in (".", "..") or (not text.isprintable() and _CONTROL.search(text)):
        raise BadRequest("a key cannot be '.' or '..', or contain control characters")
    return key


def whole_number(name: str, text: str | int, most: int) -> int:
    text = str(text)
    if not (text.isascii() and text.isdigit() and len(text) < 20 and 0 < int(text) <= most):
        raise BadRequest(f"{name} must be a whole number from 1 to {most}, not {text[:40]!r}")
    return int(text)


def check_value(value: bytes, content_type: str, content_encoding: str, bytes_max: int) -> None:
    if len(value) > bytes_max:
        raise TooLarge(f"the value is over the limit of {bytes_max} bytes", "send it in smaller parts")
    if content_type:
        _check_label("the content type", content_type)
    if content_encoding:
        _check_label("the content encoding", content_encoding)


def _check_label(name: str, text: str) -> None:
    """A label is stored now and sent as a header later."""
    if len(text) > LABEL_LENGTH_MAX or not (text.isascii() and text.isprintable()):
        raise BadRequest(f"{name} must be at most {LABEL_LENGTH_MAX} printable ASCII characters")


def check_request_id(name: str, text: str) -> None:
    if not (0 < len(text) <= REQUEST_ID_LENGTH_MAX and text.isprintable()):
        raise BadRequest(f"{name} must be 1 to {REQUEST_ID_LENGTH_MAX} printable characters")


def number_in(text: bytes) -> int | None:
    """A signed 64-bit integer in decimal, or None for anything else."""
    return int(text) if _NUMBER.fullmatch(text) and NUMBER_MIN <= int(text) <= NUMBER_MAX else None
