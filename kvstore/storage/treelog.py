"""Keeps the hash tree on disk, in the same atomic writes as the records, so a crash cannot part them.

Each write adds one journal entry of changes. Now and then it also saves the next page of leaves, and
once all pages have been saved the older journal is deleted. A start loads the pages and replays the rest.
"""

import sys
from array import array

from cluster.moves.hashtree import PAGE_CELLS, PAGES, HashTree
from kvstore.storage.disk import JOURNAL, LEAVES, KeyWrite
from kvstore.storage.store import Store

CHANGES_PER_PAGE = 3000  # A start replays at most twice this for each page.

# The parts of a stored page.
_SEQUENCE = slice(0, 8)
_DIGESTS = slice(_SEQUENCE.stop, _SEQUENCE.stop + PAGE_CELLS * 8)
_SIZES = slice(_DIGESTS.stop, None)

assert sys.byteorder == "little", "the tree is stored as little-endian words"


class TreeLog:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.tree = HashTree()
        self.live_keys = 0
        self._sequence = 0
        self._unsaved = 0
        self._saved_at = [0] * PAGES  # The last journal entry that each page includes.

    def load(self) -> None:
        for (page,), data in self._store.scan(LEAVES):
            self._saved_at[page] = int.from_bytes(data[_SEQUENCE])
            self.tree.digests.load_page(page, data[_DIGESTS])
            self.tree.sizes.load_page(page, data[_SIZES])
        for sequence, entry in self._store.scan(JOURNAL):
            self._sequence = int.from_bytes(sequence)
            self.live_keys, *words = array("Q", entry)
            self._apply(words)

    def commit(self, changes: list[KeyWrite], words: list[int], live_keys: int) -> None:
        """Write `changes` and update the tree. `words` are triples: cell, digest and size to add."""
        sequence = self._sequence + 1
        changes.append((JOURNAL + sequence.to_bytes(8), array("Q", [live_keys, *words]).tobytes()))
        self._store.write(changes)
        self._sequence, self.live_keys = sequence, live_keys
        self._apply(words)
        self._unsaved += len(words) // 3
        if self._unsaved >= CHANGES_PER_PAGE:
            self._save_oldest_page()

    def _apply(self, words: list[int]) -> None:
        add_digest, add_size = self.tree.digests.add, self.tree.sizes.add
        sequence, saved_at = self._sequence, self._saved_at
        triples = iter(words)
        for cell, digest, size in zip(triples, triples, triples, strict=True):
            if sequence > saved_at[cell // PAGE_CELLS]:
                add_digest(cell, digest)
                add_size(cell, size)

    def _save_oldest_page(self) -> None:
        page = self._saved_at.index(min(self._saved_at))
        data = (
            self._sequence.to_bytes(8) + self.tree.digests.dump_page(page) + self.tree.sizes.dump_page(page)
        )
        self._store.write([(LEAVES + bytes([page]), data)])
        self._saved_at[page], self._unsaved = self._sequence, 0
        if page == PAGES - 1:
            self._store.delete_ranges([(JOURNAL, JOURNAL + min(self._saved_at).to_bytes(8))])
