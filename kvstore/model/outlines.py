"""Counts the items of a document's lists without decoding them.

msgspec checks the length of a JSON list only once all of it is in memory, where tiny items take ten times
their bytes. An outline names only the lists, and its decoding stops at the first item too many.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress

import msgspec

from kvstore.model.problems import TooLarge

_TOO_LONG = re.compile(r"Expected `array` of at most length (\d+)")


class Outline:
    def __init__(self, **lists: int) -> None:
        """Each keyword is a field that holds a list, with its limit. Each list lies in the one before."""
        self._complaints: Mapping[str, str] = {
            str(most): f"there are more than {most} {name}, which is the limit"
            for name, most in lists.items()
        }
        shape: type = msgspec.Raw
        for name, most in reversed(lists.items()):
            slots = [(f"item{index}", shape, None) for index in range(most)]
            items = msgspec.defstruct("Items", slots, array_like=True, forbid_unknown_fields=True)
            shape = msgspec.defstruct("Holder", [(name, items, None)])
        self._json: Callable[[bytes], object] = msgspec.json.Decoder(shape).decode
        self._msgpack: Callable[[bytes], object] = msgspec.msgpack.Decoder(shape).decode

    def check(self, document: bytes, *, is_msgpack: bool = False) -> None:
        """Raises `TooLarge`. The document may be cut off; all other faults are left to its real decoding."""
        with suppress(msgspec.DecodeError, ValueError, OverflowError, RecursionError):
            try:
                (self._msgpack if is_msgpack else self._json)(document)
            except msgspec.ValidationError as error:
                if found := _TOO_LONG.match(str(error)):
                    raise TooLarge(self._complaints[found[1]]) from None
