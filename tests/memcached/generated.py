"""Random commands. CAS stands for the key's present cas value, which differs between servers."""

import struct
import time
from base64 import b64encode

from tests.support.memcached import packet

CAS = b"<cas>"
KEYS = [b"a", b"b", b"caf\xc3\xa9", b"\xff%41\x01", b"k" * 250]
COUNTERS = [b"n", b"m"]  # Memcached pads a number that gets shorter, so these are read only by counting.
VALUES = [b"", b"v", b"two\r\nlines", bytes(range(256)), b"x" * 70_000]
NUMBERS = [
    b"0",
    b"9",
    b"100",
    b"18446744073709551615",
    b"18446744073709551616",
    b"007",
    b"12 ",
    b"-1",
    b"1x",
    b"",
]
DELTAS = [0, 1, 10, 2**63, 2**64 - 1]
FLAGS = [0, 1, 2**32 - 1]
MALFORMED = [
    *(
        b"",
        b"get",
        b"GET a",
        b"bogus a",
        b"set a",
        b"set a 0 0 x",
        b"set a 0 0 -1",
        b"set a x 0 1",
        b"cas a 0 0 1",
    ),
    *(
        b"set a 0 0 1\r\nxyz",
        b"set a 0 0 1 noreply\r\nxyz",
        b"get " + b"k" * 251,
        b"incr n",
        b"incr n -1",
        b"incr n x",
    ),
    *(
        b"delete",
        b"delete a 5",
        b"delete a 0 0",
        b"touch a",
        b"touch a x",
        b"gat x a",
        b"gat 5",
        b"flush_all x",
    ),
    *(b"verbosity", b"verbosity x", b"verbosity 0", b"verbosity 0 noreply", b"stats bogus", b"  get   a  "),
    *(
        b"mg",
        b"mg a v v",
        b"mg a ?",
        b"mg a Tx",
        b"mg ! b",
        b"mg a O" + b"o" * 32,
        b"mg a" + b" P" * 20,
        b"ms a",
    ),
    *(b"ms a x", b"ms a 1 MX\r\nv", b"ms a 1 MSS\r\nv", b"ms a 1 Fx\r\nv", b"ms a 1 q\r\nxyz", b"md a ?"),
    *(b"ma n MX", b"ma n Dx", b"add a 0 0 2000000\r\n" + bytes(2_000_000)),
]


def _exptime(rng):
    return rng.choice([0, 0, 0, 1000, 30 * 86400, 30 * 86400 + 1, int(time.time()) + 5000, -1])


def _item(rng):
    return (
        (rng.choice(COUNTERS), rng.choice(NUMBERS))
        if rng.random() < 0.3
        else (rng.choice(KEYS), rng.choice(VALUES))
    )


def text(rng):
    """A key, and a command on it."""
    (key, value), end = _item(rng), rng.choice([b"", b"", b" noreply"])
    draw = rng.random()
    if draw < 0.4:
        name = rng.choice(
            [b"set", b"set", b"add", b"replace", b"cas", *[b"append", b"prepend"] * (key in KEYS)]
        )
        cas = b" " + rng.choice([CAS, CAS, b"0", b"999999999"]) if name == b"cas" else b""
        numbers = rng.choice(FLAGS), _exptime(rng), len(value)
        return key, b"%b %b %d %d %d%b%b\r\n%b\r\n" % (name, key, *numbers, cas, end, value)
    line = rng.choice(
        [
            b"%b %b" % (rng.choice([b"get", b"gets"]), b" ".join(rng.choices(KEYS, k=rng.choice([1, 5])))),
            b"%b %d %b" % (rng.choice([b"gat", b"gats"]), _exptime(rng), b" ".join(rng.sample(KEYS, 2))),
            b"%b %b %d%b"
            % (rng.choice([b"incr", b"decr"]), rng.choice([*COUNTERS * 3, b"a"]), rng.choice(DELTAS), end),
            b"touch %b %d%b" % (key, _exptime(rng), end),
            b"delete %b%b%b" % (key, rng.choice([b"", b" 0"]), end),
        ]
    )
    return key, (
        b"flush_all" + end if draw > 0.99 else rng.choice(MALFORMED) if draw > 0.85 else line
    ) + b"\r\n"


def meta(rng):
    key, value = _item(rng)
    name = rng.choice([b"ms", b"ms", b"md", b"mg" if key in KEYS else b"ma", b"mg" if key in KEYS else b"ma"])
    ttl, cas = b"T%d" % rng.choice([0, 1000, 5000]), b"C" + rng.choice([CAS, CAS, b"999999999"])
    modes = [b"ME", b"MR", b"MS", *[b"MA", b"MP"] * (key in KEYS)]
    flags = {
        b"ms": [ttl, cas, b"F%d" % rng.choice(FLAGS), rng.choice(modes), b"c"],
        b"md": [cas],
        b"mg": [b"R2000", b"N3000", ttl, b"t", b"v", b"v", b"f", b"s", b"c"],
        b"ma": [
            b"N3000",
            ttl,
            b"t",
            cas,
            b"J7",
            b"D%d" % rng.choice(DELTAS),
            rng.choice([b"MD", b"M+"]),
            b"v",
            b"c",
        ],
    }[name] + [b"q", b"k", b"Oopaque", b"Lpath"]
    chosen = list(dict.fromkeys(flag for flag in flags if rng.random() < 0.35))
    if len(key) < 9 and (b"k" not in chosen or name in (b"ms", b"md")) and rng.random() < 0.3:
        key += b"-base64"
        chosen.append(b"b")
    words = [
        name,
        b64encode(key) if b"b" in chosen else key,
        *[b"%d" % len(value)] * (name == b"ms"),
        *chosen,
    ]
    return key, b" ".join(words) + b"\r\n" + (value + b"\r\n") * (name == b"ms")


def binary(rng):
    key, value = _item(rng)
    exptime = abs(_exptime(rng)) * (rng.random() < 0.9) & ~1
    store = struct.pack(">II", rng.choice(FLAGS), exptime)
    count = struct.pack(">QQI", rng.choice(DELTAS), 7, rng.choice([exptime, 0xFFFFFFFF]))
    shapes = [([0x01, 0x01, 0x02, 0x03, 0x11, 0x12, 0x13], store, value)] * 2 + [
        ([0x04, 0x14, 0x1C], None, b"")
    ]
    if key in KEYS:
        shapes += [([0x00, 0x09, 0x0C, 0x0D], b"", b""), ([0x0E, 0x0F, 0x19, 0x1A], b"", value)]
        shapes += [([0x1D, 0x1E, 0x23, 0x24], exptime.to_bytes(4), b"")]
    else:
        shapes += [([0x05, 0x06, 0x15, 0x16], count, b"")] * 3
    opcodes, extras, value = rng.choice(shapes)
    opcode, draw = rng.choice(opcodes), rng.random()
    extras = exptime.to_bytes(4) * (opcode == 0x1C) if extras is None else extras
    if draw > 0.97:
        return key, rng.choice(
            [packet(0x08), packet(0x18, extras=bytes(4)), packet(0x77), packet(0x10, b"bogus")]
        )
    request = packet(opcode, key, extras, value, 999999999 * (draw < 0.1), rng.randrange(1 << 31))
    return key, request[:16] + CAS + request[24:] if 0.1 < draw < 0.3 else request
