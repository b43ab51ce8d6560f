"""Sums of record hashes and sizes over any span of the ring, kept up to date on each write."""

import mmap

import mmh3

from cluster.ring import CELLS, Span

_MASK = (1 << 64) - 1
_FAN_BITS = 7
_FAN = 1 << _FAN_BITS

PAGE_CELLS = 1 << 2 * _FAN_BITS
PAGES = CELLS // PAGE_CELLS


def digest_of(position: bytes, record: bytes) -> int:
    return mmh3.mmh3_x64_128_utupledigest(position + record)[0]


def _counters(count: int) -> memoryview:
    # Anonymous pages cost nothing until they are written, so a node with few keys stays small.
    return memoryview(mmap.mmap(-1, count * 8, flags=mmap.MAP_PRIVATE)).cast("Q")


class SpanSums:
    """A number per cell, modulo 2**64, under two levels of subtotals."""

    def __init__(self) -> None:
        self._cells = _counters(CELLS)
        self._blocks = _counters(CELLS // _FAN)
        self._pages = _counters(PAGES)

    def add(self, cell: int, amount: int) -> None:
        self._cells[cell] = (self._cells[cell] + amount) & _MASK
        cell >>= _FAN_BITS
        self._blocks[cell] = (self._blocks[cell] + amount) & _MASK
        cell >>= _FAN_BITS
        self._pages[cell] = (self._pages[cell] + amount) & _MASK

    def over(self, span: Span) -> int:
        start, end = span
        total = 0
        for level in (self._cells, self._blocks):
            first, last = -(-start // _FAN), end // _FAN
            if first >= last:
                return (total + sum(level[start:end])) & _MASK
            total += sum(level[start : first * _FAN]) + sum(level[last * _FAN : end])
            start, end = first, last
        return (total + sum(self._pages[start:end])) & _MASK

    def dump_page(self, page: int) -> bytes:
        return self._cells[page * PAGE_CELLS : (page + 1) * PAGE_CELLS].tobytes()

    def load_page(self, page: int, data: bytes) -> None:
        self._cells[page * PAGE_CELLS : (page + 1) * PAGE_CELLS] = memoryview(data).cast("Q")
        blocks = range(page * _FAN, (page + 1) * _FAN)
        for block in blocks:
            self._blocks[block] = sum(self._cells[block * _FAN : (block + 1) * _FAN]) & _MASK
        self._pages[page] = sum(self._blocks[blocks.start : blocks.stop]) & _MASK


class HashTree:
    """Two nodes hold the same records in a span when their `digests` over it are equal."""

    def __init__(self) -> None:
        self.digests = SpanSums()
        self.sizes = SpanSums()

    def root(self, spans: list[Span]) -> bytes:
        return (sum(map(self.digests.over, spans)) & _MASK).to_bytes(8)

    def size(self, spans: list[Span]) -> int:
        return sum(map(self.sizes.over, spans))
