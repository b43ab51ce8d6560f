"""Limits that the node and the command line share."""

import re

from kvstore.model.problems import BadRequest

KEY_BYTES_MAX = 1024
VALUE_BYTES_MAX = 32 << 20  # The most that a node can be set to take.
WEIGHT_MIN, WEIGHT_MAX = 0.01, 100

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f]")


def checked_key(text: str) -> bytes:
    key = text.encode()
    if not 0 < len(key) <= KEY_BYTES_MAX:
        raise BadRequest(f"a key is 1 to {KEY_BYTES_MAX} bytes long, and this one is {len(key)}")
    if text in (".", "..") or (not text.isprintable() and _CONTROL.search(text)):
        raise BadRequest("a key cannot be '.' or '..', or contain control characters")
    return key
