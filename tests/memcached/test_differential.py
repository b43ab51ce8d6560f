"""The same commands go to a real memcached and to three nodes."""

import re
import subprocess
from contextlib import ExitStack
from random import Random

import pytest

from tests.memcached import generated
from tests.memcached.generated import CAS
from tests.support.memcached import Wire, packet, real_memcached

pytestmark = pytest.mark.slow

EXCHANGES = 250


def with_cas(wire, key, request, is_binary):
    if CAS not in request:
        return request
    if is_binary:
        return request.replace(CAS, (wire.binary(packet(0x00, key))[0][3] or 1).to_bytes(8))
    found = re.match(rb"HD c(\d+)", wire.text(b"mg %b c\r\n" % key))
    return request.replace(CAS, found[1] if found else b"1")


def exchange(wire, commands, is_binary):
    request = b"".join(with_cas(wire, key, command, is_binary) for key, command in commands)
    if is_binary:
        return [(*answer[:3], bool(answer[3]), *answer[4:]) for answer in wire.binary(request)]
    answer = re.sub(rb"(?m)^(VALUE \S+ \d+ \d+) \d+", rb"\1 CAS", wire.text(request))
    answer = re.sub(rb" c[1-9]\d*", b" cCAS", answer)
    return re.sub(rb" t(\d+)", lambda ttl: b" t%d" % round(int(ttl[1]), -3), answer)


@pytest.mark.parametrize(
    "generate", [generated.text, generated.meta, generated.binary], ids=lambda it: it.__name__
)
def test_answers_equal_those_of_memcached(nodes, needs, generate):
    needs("memcached")
    rng, is_binary = Random(generate.__name__), generate is generated.binary
    with real_memcached() as (port, _), ExitStack() as stack:
        reference = stack.enter_context(Wire(port))
        ours = [stack.enter_context(Wire(node.memcached_port)) for node in nodes]
        exchange(ours[0], [(b"", packet(0x08) if is_binary else b"flush_all\r\n")], is_binary)
        for _ in range(EXCHANGES):
            commands = [generate(rng) for _ in range(rng.choice([1, 1, 8]))]
            # Memcached drops the answers that it has queued when a retrieval has too long a key.
            commands = next(([it] for it in commands if b"k" * 251 in it[1]), commands)
            expected = exchange(reference, commands, is_binary)
            assert exchange(rng.choice(ours), commands, is_binary) == expected, [
                it[:90] for _, it in commands
            ]


def test_a_value_that_is_too_large_does_to_the_old_one_what_it_does_in_memcached(nodes, needs):
    needs("memcached")
    value = bytes(2_000_000)
    lines = [b"%b k 0 0 2000000" % name for name in (b"set", b"add", b"replace", b"append", b"prepend")]
    lines += [b"set k 0 0 2000000 noreply", b"cas k 0 0 2000000 " + CAS]
    lines += [b"ms k 2000000" + flags for flags in (b"", b" q", b" MR", b" C" + CAS)]
    requests = [(b"%b\r\n%b\r\nmg k s\r\n" % (line, value), False) for line in lines]
    for opcode, extras in [(0x01, 8), (0x11, 8), (0x02, 8), (0x03, 8), (0x0E, 0), (0x0F, 0)]:
        requests.append((packet(opcode, b"k", bytes(extras), value) + packet(0x00, b"k"), True))

    def answers(port, request, is_binary):
        with Wire(port) as setter, Wire(port) as wire:
            assert setter.text(b"set k 0 0 1\r\nv\r\n") == b"STORED\r\n"
            return exchange(wire, [(b"k", request)], is_binary)

    with real_memcached() as (port, _):
        for request in requests:
            assert answers(nodes[0].memcached_port, *request) == answers(port, *request), request[0][:30]


@pytest.mark.parametrize("protocol", ["-a", "-b"])
def test_memccapable_passes(nodes, needs, protocol):
    command = [needs("memccapable"), "-h", "127.0.0.1", "-p", str(nodes[0].memcached_port), protocol]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and "All tests passed" in done.stdout, done.stdout + done.stderr
