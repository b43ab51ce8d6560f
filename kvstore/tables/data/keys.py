"""The keys under which items and the rows of indexes are stored.

    item:  mark | the table's id | hash of the partition | partition | sort key
    row:   mark | the index's id | hash of the partition | partition | sort key | the item's two | nonce

The ring places a key by its first three parts, so a partition lies together on one set of owners. The other
parts are encoded so that bytes sort as their values do.
"""

from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from hashlib import blake2b

from cluster.placement.ring import GROUP_BYTES, GROUP_MARK
from kvstore.model.problems import BadRequest
from kvstore.tables.data.numbers import sortable
from kvstore.tables.data.schema import Index, KeyAttribute, KeySchema, Layout
from kvstore.tables.data.values import Value, invalid, size_of, type_of

ID_BYTES = NONCE_BYTES = 8
PARTITION_BYTES_MAX, SORT_BYTES_MAX = 2048, 1024

ID_PART = slice(len(GROUP_MARK), len(GROUP_MARK) + ID_BYTES)
_HASH_PART = slice(ID_PART.stop, GROUP_BYTES)
_HASH_BYTES = _HASH_PART.stop - _HASH_PART.start
HASHES = 1 << 8 * _HASH_BYTES
_END = b"\x00\x01"  # Of a value. A zero within one is followed by 0xFF.
_NOT_VALID = "One or more parameter values are not valid."


class KeyMismatch(BadRequest):
    """A key attribute is missing or has another type. DynamoDB cancels a transaction for that."""


def encoded_start(value: Value) -> bytes:
    """What the encodings of all values that begin with this one begin with."""
    assert isinstance(value, str | Decimal | bytes)
    data = (
        value.encode() if isinstance(value, str) else value if isinstance(value, bytes) else sortable(value)
    )
    return data.replace(b"\x00", b"\x00\xff")


def encoded(values: Iterable[Value]) -> bytes:
    return b"".join(encoded_start(value) + _END for value in values)


def after_all_with(prefix: bytes) -> bytes:
    """The least key above all that begin with `prefix`."""
    prefix = prefix.rstrip(b"\xff")
    return prefix[:-1] + bytes([prefix[-1] + 1])


def start_of(owner_id: bytes, partition_hash: int = 0) -> bytes:
    """The least key of a table or an index whose partition has at least this hash."""
    if partition_hash == HASHES:
        return after_all_with(GROUP_MARK + owner_id)
    return GROUP_MARK + owner_id + partition_hash.to_bytes(_HASH_BYTES)


def share_before(key: bytes) -> float:
    """How much of its table lies before a key, if the partitions are of a size."""
    return int.from_bytes(key[_HASH_PART]) / HASHES


def partition_prefix(owner_id: bytes, partition: bytes) -> bytes:
    return GROUP_MARK + owner_id + blake2b(partition, digest_size=_HASH_BYTES).digest() + partition


def item_key(layout: Layout, item: Mapping[str, Value]) -> bytes:
    return _key(layout.id, layout.keys, item)


def row_prefix(layout: Layout, index: Index, item: Mapping[str, Value]) -> bytes | None:
    """The key of the item's row without its nonce, or None if the item is not in the index."""
    if any(attribute.name not in item for attribute in index.keys.attributes) or fault_in_index(index, item):
        return None
    return _key(index.id, index.keys, item) + encoded(item[name] for name in layout.keys.names)


def item_key_in(layout: Layout, index: Index, row: bytes) -> bytes:
    *_, own = row[GROUP_BYTES:-NONCE_BYTES].split(_END, len(index.keys.attributes))
    partition, end, sort = own.partition(_END)
    return partition_prefix(layout.id, partition + end) + sort


def check_key(keys: KeySchema, key: Mapping[str, Value]) -> None:
    """For a request's `Key`, which has the key attributes and no others."""
    given = {name: type_of(value) for name, value in key.items()}
    if given != {attribute.name: attribute.type for attribute in keys.attributes}:
        raise KeyMismatch("The provided key element does not match the schema")
    check_key_of_item(keys, key)


def check_key_of_item(keys: KeySchema, item: Mapping[str, Value]) -> None:
    for attribute in keys.attributes:
        name = attribute.name
        if name not in item:
            raise invalid(f"Missing the key {name} in the item", KeyMismatch)
        if (found := type_of(item[name])) != attribute.type:
            raise invalid(
                f"Type mismatch for key {name} expected: {attribute.type} actual: {found}", KeyMismatch
            )
        if empty := emptiness(item[name]):
            raise BadRequest(f"{_NOT_VALID} {empty} Key: {name}")
    if excess := excess_in(keys, item):
        raise excess


def fault_in_index(
    index: Index, item: Mapping[str, Value], before: Mapping[str, Value] | None = None
) -> BadRequest | None:
    """Why the item's attributes cannot be the index's key. Those that are as `before` are let pass."""
    if before:
        item = {
            name: item[name] for name in index.keys.names if name in item and item[name] != before.get(name)
        }
    for attribute in index.keys.attributes:
        if (value := item.get(attribute.name)) is None:
            continue
        if type_of(value) != attribute.type:
            return invalid(
                f"Type mismatch for Index Key {attribute.name} Expected: {attribute.type} "
                f"Actual: {type_of(value)} IndexName: {index.name}",
                KeyMismatch,
            )
        if empty := emptiness(value):
            return BadRequest(
                f"{_NOT_VALID} A value specified for a secondary index key is not supported. {empty} "
                f"IndexName: {index.name}, IndexKey: {attribute.name}"
            )
    return excess_in(index.keys, item)


def emptiness(value: Value) -> str | None:
    if value not in ("", b""):
        return None
    kind = "string" if value == "" else "binary"
    return f"The AttributeValue for a key attribute cannot contain an empty {kind} value."


def excess_in(keys: KeySchema, item: Mapping[str, Value]) -> BadRequest | None:
    if _size(keys.partition, item) > PARTITION_BYTES_MAX:
        return invalid(f"Size of hashkey has exceeded the maximum size limit of{PARTITION_BYTES_MAX} bytes")
    if _size(keys.sort, item) > SORT_BYTES_MAX:
        return invalid(
            f"Aggregated size of all range keys has exceeded the size limit of {SORT_BYTES_MAX} bytes"
        )
    return None


def _size(attributes: Sequence[KeyAttribute], item: Mapping[str, Value]) -> int:
    return sum(size_of(item[attribute.name]) for attribute in attributes if attribute.name in item)


def _key(owner_id: bytes, keys: KeySchema, item: Mapping[str, Value]) -> bytes:
    partition = encoded(item[attribute.name] for attribute in keys.partition)
    return partition_prefix(owner_id, partition) + encoded(item[attribute.name] for attribute in keys.sort)
