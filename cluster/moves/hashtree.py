"""Sums of record hashes and sizes over any span of the ring, kept up to date on each write."""

import mmap
from itertools import compress, pairwise

import mmh3

from cluster.placement.ring import CELLS, Span

_MASK = (1 << 64) - 1
_BLOCK_CELLS = 128

SPLIT = 16
PAGE_CELLS = 1 << 14
PAGES = CELLS // PAGE_CELLS


def digest_of(position: bytes, record: bytes) -> int:
    return mmh3.mmh3_x64_128_utupledigest(position + record)[0]


def split(span: Span) -> list[Span]:
    """The parts in which a span is compared once its sums have differed."""
    start, end = span
    return list(pairwise(sorted({start + (end - start) * part // SPLIT for part in range(SPLIT + 1)})))


class SpanSums:
    """A number per cell, modulo 2**64, with a subtotal for each block of cells."""

    def __init__(self) -> None:
        # Anonymous pages cost nothing until they are written, so a node with few keys stays small.
        self._cells = memoryview(mmap.mmap(-1, CELLS * 8, flags=mmap.MAP_PRIVATE)).cast("Q")
        self._blocks = [0] * (CELLS // _BLOCK_CELLS)
        self._total = 0

    def add(self, cell: int, amount: int) -> None:
        self._cells[cell] = (self._cells[cell] + amount) & _MASK
        self._blocks[cell // _BLOCK_CELLS] += amount
        self._total += amount

    def over(self, span: Span) -> int:
        start, end = span
        if end - start == CELLS:
            return self._total & _MASK
        first, last = -(-start // _BLOCK_CELLS), end // _BLOCK_CELLS
        if first >= last:
            return sum(self._cells[start:end]) & _MASK
        edges = sum(self._cells[start : first * _BLOCK_CELLS]) + sum(self._cells[last * _BLOCK_CELLS : end])
        return (edges + sum(self._blocks[first:last])) & _MASK

    def copy(self) -> "SpanSums":
        copy = SpanSums()
        for start in compress(range(0, CELLS, _BLOCK_CELLS), self._blocks):  # Empty ones still cost nothing.
            copy._cells[start : start + _BLOCK_CELLS] = self._cells[start : start + _BLOCK_CELLS]
        copy._blocks, copy._total = list(self._blocks), self._total
        return copy

    def dump_page(self, page: int) -> bytes:
        return self._cells[page * PAGE_CELLS : (page + 1) * PAGE_CELLS].tobytes()

    def load_page(self, page: int, data: bytes) -> None:
        self._cells[page * PAGE_CELLS : (page + 1) * PAGE_CELLS] = memoryview(data).cast("Q")
        for start in range(page * PAGE_CELLS, (page + 1) * PAGE_CELLS, _BLOCK_CELLS):
            self._blocks[start // _BLOCK_CELLS] = sum(self._cells[start : start + _BLOCK_CELLS])
        self._total = sum(self._blocks)


class HashTree:
    """Two nodes hold the same records in a span when their `digests` over it are equal."""

    def __init__(self) -> None:
        self.digests = SpanSums()
        self.sizes = SpanSums()

    def root(self, spans: list[Span]) -> bytes:
        return (sum(map(self.digests.over, spans)) & _MASK).to_bytes(8)

    def size(self, spans: list[Span]) -> int:
        return sum(map(self.sizes.over, spans))
