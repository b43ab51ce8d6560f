"""An item as the value of its key."""

from collections.abc import Sequence

import msgspec

from kvstore.model.changes import new_version
from kvstore.model.versions import REMNANT, Version
from kvstore.tables.data.keys import NONCE_BYTES, row_prefix
from kvstore.tables.data.receipts import WINDOW_MS, Receipts
from kvstore.tables.data.schema import Index, Layout
from kvstore.tables.data.values import attributes_in


class Stored(msgspec.Struct, array_like=True, gc=False):
    """With no `json` it is a remnant: the item is gone, and its receipts outlive it for their window."""

    json: bytes = b""  # In DynamoDB's JSON, ready to be sent.
    size: int = 0
    generation: int = 0  # Of the layout under which it was last written.
    rows: list[bytes] = []  # The keys of its rows. Any other row that names this item is stale.
    written_by: bytes = b""  # The call that made it what it is.
    receipts: Receipts = Receipts()

    def as_versions(self, now_ms: int) -> list[Version]:
        value = _encode(self)
        return [
            new_version(value, now_ms)
            if self.json
            else new_version(value, now_ms, now_ms + WINDOW_MS, REMNANT)
        ]

    def lacks_a_row(self, layout: Layout, indexes: Sequence[Index]) -> bool:
        """An item can, if it was last written before the index was added."""
        if not (self.json and indexes) or self.generation >= layout.generation:
            return False
        keys, held = (
            attributes_in(self.json, layout.attribute_types),
            {row[:-NONCE_BYTES] for row in self.rows},
        )
        return any((prefix := row_prefix(layout, index, keys)) and prefix not in held for index in indexes)


ABSENT = Stored()

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Stored).decode


def stored_in(versions: Sequence[Version]) -> Stored:
    """A version that has been released has no value."""
    return _decode(versions[0].value) if versions and versions[0].value else ABSENT
