"""The `KV-Context` token: a clock, signed so that it fits only its own key and cluster.

    format (1) | vector entries (1) | floor, vector and single dots (16 each) | signature (8)

The signature also keeps a client from inventing stamps that would bury later writes.
"""

import base64
import hmac
import struct
from binascii import b2a_base64
from collections.abc import Iterable
from hashlib import blake2s
from itertools import starmap

from kvstore.model.problems import BadContext
from kvstore.model.versions import Clock, Dot

FORMAT = 1
NONE = "none"
LENGTH_MAX = 4096

_DOT = struct.Struct(">QQ")
_FORMAT_AT, _VECTOR_LENGTH_AT, _DOTS_AT = 0, 1, 2
_SIGNATURE_BYTES = 8
_ENTRIES_MAX = (LENGTH_MAX * 3 // 4 - _DOTS_AT - _SIGNATURE_BYTES) // _DOT.size - 1
_URL_SAFE = bytes.maketrans(b"+/", b"-_")
_PLAIN_PREFIX = bytes([FORMAT, 0])


def issue(clock: Clock, live: Iterable[Dot], key: bytes, cluster_key: bytes) -> str:
    if clock.vector or clock.dots:
        floor, vector, dots = clock.trimmed(list(live), most=_ENTRIES_MAX)
        body = bytes([FORMAT, len(vector)]) + b"".join(starmap(_DOT.pack, (floor, *vector, *dots)))
    else:
        body = _PLAIN_PREFIX + _DOT.pack(*clock.floor)
    return b2a_base64(body + _sign(body, key, cluster_key)).translate(_URL_SAFE, b"=\n").decode()


def parse(token: str, key: bytes, cluster_key: bytes) -> Clock:
    if token == NONE:
        return Clock()
    try:
        data = base64.b64decode(token + "=" * (-len(token) % 4), b"-_", validate=True)
    except ValueError:
        data = b""
    body, signature = data[:-_SIGNATURE_BYTES], data[-_SIGNATURE_BYTES:]
    if not hmac.compare_digest(signature, _sign(body, key, cluster_key)) or body[_FORMAT_AT] != FORMAT:
        raise BadContext(
            "the context is empty, damaged, or belongs to another key or cluster; "
            "read the key and send back its KV-Context unchanged, or send 'none'"
        )
    floor, *entries = _DOT.iter_unpack(body[_DOTS_AT:])
    return Clock.of(floor, entries[: body[_VECTOR_LENGTH_AT]], entries[body[_VECTOR_LENGTH_AT] :])


def _sign(body: bytes, key: bytes, cluster_key: bytes) -> bytes:
    message = b"%b%d:%b%b" % (cluster_key, len(key), key, body)
    return blake2s(message).digest()[:_SIGNATURE_BYTES]
