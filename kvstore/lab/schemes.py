"""Nine ways to give each key one node.

All hash with MurmurHash3, as the store does, except where the scheme itself names a hash (Ketama, Redis).
"""

from abc import ABC, abstractmethod
from binascii import crc_hqx
from collections import Counter
from collections.abc import Mapping
from heapq import heapify, heapreplace
from math import gcd, log
from random import Random
from typing import ClassVar, Self

import jump
import mmh3
from uhashring import HashRing

from cluster.placement.allocation import allocate
from cluster.placement.ring import CELL_SHIFT, Member, Ring, token_of

Weights = Mapping[str, float]  # By node name, in steps of 0.01.

MAGLEV_ENTRIES = 65_537  # A prime, so that every stride visits every entry.
REDIS_SLOTS = 16_384


class Scheme(ABC):
    """A way to give each key one of a set of weighted nodes."""

    name: ClassVar[str]
    title: ClassVar[str]

    def __init__(self, weights: Weights, vnodes: int, previous: Self | None = None) -> None:
        self._vnodes = vnodes
        self._build(weights, previous)

    def changed_to(self, weights: Weights) -> Self:
        """The placement after a change of nodes. This one stays as it is."""
        return type(self)(weights, self._vnodes, self)

    @abstractmethod
    def _build(self, weights: Weights, previous: Self | None) -> None: ...

    @abstractmethod
    def owner(self, key: str) -> str: ...


class _Numbered(Scheme):
    """A scheme that picks a bucket by its number. A heavier node has more buckets."""

    _per_bucket: int

    def _build(self, weights: Weights, previous: Self | None) -> None:
        parts = _hundredths(weights)
        self._per_bucket = gcd(previous._per_bucket if previous else 0, *parts.values())
        self._buckets = [node for node, part in parts.items() for _ in range(part // self._per_bucket)]


class Modulo(_Numbered):
    """Takes the key's hash modulo the number of buckets."""

    name, title = "modulo", "Modulo"

    def owner(self, key: str) -> str:
        return self._buckets[_hash(key) % len(self._buckets)]


class Jump(_Numbered):
    """Picks a bucket by Lamping and Veach's jump consistent hash."""

    name, title = "jump", "Jump hash"

    def owner(self, key: str) -> str:
        return self._buckets[jump.hash(_hash(key), len(self._buckets))]


class _HashedRing(Scheme):
    """A scheme that gives a key to the next node on a ring of hashed tokens."""

    _ring: HashRing

    def owner(self, key: str) -> str:
        return str(self._ring.get_node(key))


class PlainRing(_HashedRing):
    """Gives each node one token, whatever its weight."""

    name, title = "plain-ring", "Ring, one token a node"

    def _build(self, weights: Weights, previous: Self | None) -> None:
        self._ring = HashRing(list(weights), vnodes=1, hash_fn=_hash)


class HashedVnodes(_HashedRing):
    """Gives each node many hashed tokens, in proportion to its weight."""

    name, title = "hashed-vnodes", "Hashed virtual nodes"

    def _build(self, weights: Weights, previous: Self | None) -> None:
        nodes = {node: {"vnodes": max(1, round(self._vnodes * weight))} for node, weight in weights.items()}
        self._ring = HashRing(nodes, hash_fn=_hash)


class Ketama(_HashedRing):
    """Places tokens with MD5, as many Memcached clients do."""

    name, title = "ketama", "Ketama"

    def _build(self, weights: Weights, previous: Self | None) -> None:
        self._ring = HashRing(_hundredths(weights), hash_fn="ketama")


class AllocatedRing(Scheme):
    """Chooses each token so as to even out the load, as this store does."""

    name, title = "kvstore", "kvstore's allocated ring"

    _ring: Ring

    def _build(self, weights: Weights, previous: Self | None) -> None:
        held = {member.name: member.tokens for member in previous._ring.members} if previous else {}
        drafts = [
            Member(id=i, name=n, zone="", address="", weight=w, vnodes=self._vnodes, tokens=held.get(n, ()))
            for i, (n, w) in enumerate(weights.items())
        ]
        self._names = list(weights)
        self._ring = Ring(allocate(drafts, 1, Random(" ".join(weights))), 1)

    def owner(self, key: str) -> str:
        return self._names[self._ring.owners(_hash(key) >> CELL_SHIFT)[0]]


class Rendezvous(Scheme):
    """Has each node score the key, and gives it to the best."""

    name, title = "rendezvous", "Rendezvous"

    def _build(self, weights: Weights, previous: Self | None) -> None:
        self._nodes = [(node, f"{node}\0".encode(), weight) for node, weight in weights.items()]

    def owner(self, key: str) -> str:
        # Each node draws an exponential time at the rate of its weight, and the earliest wins.
        data = key.encode()
        return min(
            (-log((token_of(salt + data) + 1) / 2**64) / weight, node) for node, salt, weight in self._nodes
        )[1]


class Maglev(Scheme):
    """Looks the key up in a table that the nodes fill in turns, as Google's load balancer does."""

    name, title = "maglev", "Maglev"

    def _build(self, weights: Weights, previous: Self | None) -> None:
        """Nodes take turns, heavier ones more often, to claim the next free entry along their own stride."""
        self._table = [""] * MAGLEV_ENTRIES
        turns = []
        for node, weight in weights.items():
            offset, stride = mmh3.mmh3_x64_128_utupledigest(node.encode())
            turns.append((1 / weight, node, offset % MAGLEV_ENTRIES, stride % (MAGLEV_ENTRIES - 1) + 1))
        heapify(turns)
        for _ in range(MAGLEV_ENTRIES):
            due, node, entry, stride = turns[0]
            while self._table[entry]:
                entry = (entry + stride) % MAGLEV_ENTRIES
            self._table[entry] = node
            heapreplace(turns, (due + 1 / weights[node], node, entry, stride))

    def owner(self, key: str) -> str:
        return self._table[_hash(key) % MAGLEV_ENTRIES]


class RedisSlots(Scheme):
    """Hashes the key to one of 16,384 slots, which are dealt out to the nodes."""

    name, title = "redis-slots", "Redis Cluster slots"

    _table: list[str]

    def _build(self, weights: Weights, previous: Self | None) -> None:
        """Each node keeps its slots up to its quota, and the rest go to nodes that are short."""
        short = _quotas(weights, REDIS_SLOTS)
        self._table = [""] * REDIS_SLOTS
        for slot, node in enumerate(previous._table if previous else ()):
            if short[node]:
                short[node] -= 1
                self._table[slot] = node
        takers = short.elements()
        self._table = [node or next(takers) for node in self._table]

    def owner(self, key: str) -> str:
        return self._table[redis_slot(key)]


SCHEMES: tuple[type[Scheme], ...] = (
    Modulo,
    PlainRing,
    HashedVnodes,
    Ketama,
    AllocatedRing,
    Rendezvous,
    Jump,
    Maglev,
    RedisSlots,
)


def redis_slot(key: str) -> int:
    """CRC-16/XMODEM of the key, or of its `{hash tag}` if it has one."""
    tag, closed, _ = key.partition("{")[2].partition("}")
    return crc_hqx((tag if tag and closed else key).encode(), 0) % REDIS_SLOTS


def _hash(text: str) -> int:
    return token_of(text.encode())


def _hundredths(weights: Weights) -> dict[str, int]:
    return {node: round(weight * 100) for node, weight in weights.items()}


def _quotas(weights: Weights, total: int) -> Counter[str]:
    """Whole numbers in proportion to the weights, by largest remainder."""
    exact = {node: total * weight / sum(weights.values()) for node, weight in weights.items()}
    quotas = Counter({node: int(amount) for node, amount in exact.items()})
    quotas.update(sorted(exact, key=lambda node: quotas[node] - exact[node])[: total - quotas.total()])
    return quotas
