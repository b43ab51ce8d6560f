"""What a record remembers of its last writes, so that a write which is sent again takes effect once.

A receipt is a call's id and the second in which it took effect. A late first attempt can follow only a
repeat, and repeats are rare. So their receipts are kept apart, where a busy item does not push them out.
"""

import struct
from enum import Enum

from msgspec import Struct

WINDOW_MS = 15 * 60_000  # Longer than an SDK goes on with one call, and as long as a signature is valid.
RECEIPTS_MAX = 1024
ANSWERS_BYTES_MAX = 16 << 10
ID_BYTES = 8

_RECEIPT = struct.Struct(f">{ID_BYTES}sI")
_ANSWER_OVERHEAD = 2 * ID_BYTES


class Attempt(Struct, frozen=True, array_like=True):
    """One try at a client's call. Its times are the cluster's."""

    call_id: bytes
    now_ms: int
    since_ms: int  # No other attempt of the call took effect before this.
    is_repeat: bool = False


class Recall(Enum):
    """What is known of the other attempts of a call."""

    NONE = "none"
    DONE = "done"
    REFUSED = "refused"
    FORGOTTEN = "forgotten"


class _Log(Struct, frozen=True, array_like=True):
    packed: bytes = b""  # The oldest first.
    forgotten_ms: int = 0  # Up to this time, receipts were dropped for lack of room.

    def has(self, call_id: bytes) -> bool:
        at = self.packed.find(call_id)
        while at > 0 and at % _RECEIPT.size:
            at = self.packed.find(call_id, at + 1)
        return at >= 0

    def recent(self, now_ms: int) -> "_Log":
        for at, (_, second) in enumerate(_RECEIPT.iter_unpack(self.packed)):
            if 1000 * second >= now_ms - WINDOW_MS:
                return _Log(self.packed[at * _RECEIPT.size :], self.forgotten_ms) if at else self
        return _Log(b"", self.forgotten_ms)

    def plus(self, call_id: bytes, now_ms: int) -> "_Log":
        packed = self.packed + _RECEIPT.pack(call_id, -(-now_ms // 1000))
        if len(packed) <= RECEIPTS_MAX * _RECEIPT.size:
            return _Log(packed, self.forgotten_ms)
        _, second = _RECEIPT.unpack_from(packed)
        return _Log(packed[_RECEIPT.size :], max(self.forgotten_ms, 1000 * second))


class Receipts(Struct, frozen=True, array_like=True):
    firsts: _Log = _Log()
    repeats: _Log = _Log()
    answers: dict[bytes, bytes] = {}  # By call, the oldest first.

    def recall(self, attempt: Attempt) -> Recall:
        if self.firsts.has(attempt.call_id) or self.repeats.has(attempt.call_id):
            return Recall.DONE
        if self.repeats.has(_as_refused(attempt.call_id)):
            return Recall.REFUSED
        forgotten_ms = max(self.repeats.forgotten_ms, self.firsts.forgotten_ms if attempt.is_repeat else 0)
        return Recall.FORGOTTEN if forgotten_ms and forgotten_ms >= attempt.since_ms else Recall.NONE

    def plus(self, attempt: Attempt, answer: bytes = b"", *, is_refused: bool = False) -> "Receipts":
        """Only a repeat may note a refusal."""
        now_ms, call_id = attempt.now_ms, _as_refused(attempt.call_id) if is_refused else attempt.call_id
        firsts, repeats = self.firsts.recent(now_ms), self.repeats.recent(now_ms)
        if attempt.is_repeat:
            repeats = repeats.plus(call_id, now_ms)
        else:
            firsts = firsts.plus(call_id, now_ms)
        is_fresh = len(firsts.packed) + len(repeats.packed) == _RECEIPT.size
        is_one_large = len(self.answers) == 1 and len(*self.answers.values()) > ANSWERS_BYTES_MAX
        answers = {} if is_fresh or is_one_large else self.answers
        return Receipts(
            firsts, repeats, _with_answer(answers, attempt.call_id, answer) if answer else answers
        )


def _as_refused(call_id: bytes) -> bytes:
    return call_id[:-1] + bytes([call_id[-1] ^ 1])


def _with_answer(answers: dict[bytes, bytes], call_id: bytes, answer: bytes) -> dict[bytes, bytes]:
    answers = answers | {call_id: answer}
    size = sum(map(len, answers.values())) + _ANSWER_OVERHEAD * len(answers)
    while size > ANSWERS_BYTES_MAX and len(answers) > 1:
        size -= len(answers.pop(next(iter(answers)))) + _ANSWER_OVERHEAD
    return answers
