"""What a Memcached item has besides its bytes and its deadline. That travels in the content type."""

import re

UNTYPED = "application/octet-stream"
CLAIMED = "; memcached-claimed=1"  # A client has been told to fetch the value anew, and others need not.
COUNTER_LIMIT = 1 << 64

_FLAGS = re.compile(r"; *memcached-flags=([0-9]{1,10})")
_COUNTER = re.compile(rb"\s*\+?0*([0-9]{1,20})(?:[\s\0]|$)")  # As lenient as C's strtoull.


def content_type_of(flags: int) -> str:
    return f"{UNTYPED}; memcached-flags={flags}" if flags else ""


def flags_in(content_type: str) -> int:
    found = content_type and _FLAGS.search(content_type)
    return int(found[1]) & 0xFFFFFFFF if found else 0


def counter_in(text: bytes) -> int | None:
    """An unsigned 64-bit integer in decimal, or None for anything else."""
    found = _COUNTER.match(text[:1024])
    return int(found[1]) if found and int(found[1]) < COUNTER_LIMIT else None
