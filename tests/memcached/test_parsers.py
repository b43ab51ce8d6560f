"""Whatever the input, and wherever it is cut, a parser gives the same commands and raises nothing."""

from random import Random

import pytest
from msgspec.structs import replace

from kvstore.fronts.memcached import binary, text
from kvstore.fronts.memcached.commands import Result, Status, Unread, stored_key
from kvstore.model.limits import checked_key
from kvstore.model.problems import NotReady, TooLarge
from tests.memcached import generated

OUTCOMES = [Result(value=b"1", cas=5), Result(Status.ABSENT), NotReady("two\r\nlines")]


def check_size(size):
    if size > 200:
        raise TooLarge("too large")


def parsed(protocol, pieces):
    unread, found = Unread(check_size), []
    parser = protocol.commands(unread)
    for piece in pieces:
        unread.data += piece
        while command := next(parser):
            answers = list(map(command.answer, OUTCOMES))
            assert protocol is binary or not any(b"two\r\n" in answer for answer in answers)
            found.append((replace(command, answer=None, refusal=bool(command.refusal)), answers))
            if command.op == "quit":
                return found
    return found


@pytest.mark.parametrize(
    "generate", [generated.text, generated.meta, generated.binary], ids=lambda it: it.__name__
)
def test_cuts_and_damage_change_nothing_but_the_commands(generate):
    protocol, commands = binary if generate is generated.binary else text, 0
    for seed in range(150):
        rng = Random(seed)
        cas = bytes(8) if protocol is binary else b"5"
        requests = (generate(rng)[1].replace(generated.CAS, cas) for _ in range(4))
        data = bytearray(b"".join(request for request in requests if len(request) < 350))
        for _ in range(rng.choice([0, 1, 5]) if data else 0):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1])] = rng.choice([rng.randbytes(1), b" ", b"\n", b"9" * 30])
        whole = parsed(protocol, [data])
        commands += len(whole)
        assert parsed(protocol, (data[at : at + 1] for at in range(len(data)))) == whole
        for cut in range(len(data) if seed % 5 == 0 else 0):
            assert parsed(protocol, [data[:cut], data[cut:]]) == whole
    assert commands > 150


def test_every_key_has_a_valid_key_of_its_own():
    keys = [bytes([one, other]) for one in range(256) for other in range(256)] + [
        b"%25",
        b"%FF",
        b"\xff" * 250,
    ]
    assert len({checked_key(f"memcached/{stored_key(key)}") for key in keys}) == len(keys)
    assert stored_key("é% \x7f\x85".encode() + b"\xff") == "é%25 %7F%C2%85%FF"
