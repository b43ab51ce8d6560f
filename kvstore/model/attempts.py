"""How a client keeps an attempt that it has given up from taking effect after a later one. No I/O.

Each attempt names the last stamp that it may get, and a later one is stamped above all of those. So a late
overwrite is refused or loses the merge, whatever the clocks say. A write with a context replaces nothing by
its stamp, so it also cancels the earlier attempts by their ids.
"""

import re
from functools import lru_cache
from hashlib import blake2b

from msgspec import Struct

from kvstore.model.problems import BadRequest, LateAttempt
from kvstore.model.versions import CONFIRMED

LIFT_US_MAX = 600 * 10**6  # How far an attempt may lift a key's stamp.

_TEXT = re.compile(
    r"until=(\d{1,18})(?:, *after=(\d{1,18}))?(?:, *call=([\w-]{1,64}), *number=(\d{1,2}))?", re.ASCII
)


class ClientAttempt(Struct, frozen=True, gc=False):
    """One of a client's tries at a write. Its stamps are microseconds of the cluster's time."""

    until: int  # The last stamp that it may get.
    after: int = 0  # The last that an earlier attempt of the same call may have got.
    call: str = ""  # A random name that the attempts of one call share.
    number: int = 0  # How many earlier attempts may have taken effect.

    def check_stamp(self, stamp: int) -> None:
        """Raise `LateAttempt` unless `stamp`, which a sole attempt would get, suits this one's limits."""
        if stamp > self.until or self.after > stamp + LIFT_US_MAX:
            raise LateAttempt(
                "the time that KV-Attempt gives this write is over, or far ahead; nothing was changed, so "
                "send it again with a limit that lies after this stamp",
                stamp=stamp,
                maybe_applied=False,
            )

    def for_repeat(self, repeat: int) -> "ClientAttempt":
        """This attempt with ids of its own, for a batch's further operations on one key."""
        return ClientAttempt(self.until, self.after, self.call and f"{self.call}/{repeat}", self.number)

    @property
    def id(self) -> int:
        """The number by which later attempts cancel this one, or 0 if the call has no name."""
        return self._id_of(self.number) if self.call else 0

    @property
    def earlier_ids(self) -> tuple[int, ...]:
        return tuple(self._id_of(number) | form for number in range(self.number) for form in (0, CONFIRMED))

    def _id_of(self, number: int) -> int:
        return id_from(int.from_bytes(blake2b(f"{self.call} {number}".encode(), digest_size=8).digest()))


def id_from(random_bits: int) -> int:
    """An id for a version's attempt, which is never 0 and has its `CONFIRMED` bit clear."""
    return (random_bits % (1 << 61) + 1) << 1


@lru_cache(maxsize=256)  # A client sends the same text for a while.
def parse(text: str) -> ClientAttempt:
    found = _TEXT.fullmatch(text)
    if not found or int(found[2] or 0) >= int(found[1]):
        raise BadRequest(
            "KV-Attempt must be until=STAMP, optionally followed by a lower after=STAMP, "
            "and by call=NAME and number=0 to 99, with commas between them"
        )
    return ClientAttempt(int(found[1]), int(found[2] or 0), found[3] or "", int(found[4] or 0))
