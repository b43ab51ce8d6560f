"""The definition of a table, as the catalog stores it."""

from typing import Literal

from msgspec import Struct

KeyType = Literal["S", "N", "B"]
ProjectionType = Literal["ALL", "KEYS_ONLY", "INCLUDE"]


class KeyAttribute(Struct, frozen=True, array_like=True):
    name: str
    type: KeyType


class KeySchema(Struct, frozen=True, array_like=True):
    """A table has one partition attribute, and one sort attribute or none. A global index may have four."""

    partition: tuple[KeyAttribute, ...]
    sort: tuple[KeyAttribute, ...] = ()

    @property
    def attributes(self) -> tuple[KeyAttribute, ...]:
        return self.partition + self.sort

    @property
    def names(self) -> list[str]:
        return [attribute.name for attribute in self.partition + self.sort]


class Capacity(Struct, frozen=True, omit_defaults=True):
    """It is kept and reported, and limits nothing. Each pair is for reads and for writes."""

    provisioned: tuple[int, int] | None = None
    on_demand: tuple[int | None, int | None] | None = None
    warm: tuple[int | None, int | None] | None = None


class Index(Struct, frozen=True, array_like=True):
    id: bytes
    name: str
    keys: KeySchema
    is_local: bool
    projection: ProjectionType
    included: tuple[str, ...] = ()
    capacity: Capacity = Capacity()


class Layout(Struct, frozen=True, array_like=True):
    """The part of a definition that a write must know. Ids are random, so a name can be used again."""

    id: bytes
    keys: KeySchema
    indexes: tuple[Index, ...] = ()
    generation: int = 0  # Rises when an index is added or dropped.

    def index(self, name: str) -> Index | None:
        return next((index for index in self.indexes if index.name == name), None)

    def projected_names(self, index: Index) -> list[str] | None:
        """None stands for all attributes."""
        return None if index.projection == "ALL" else [*self.keys.names, *index.keys.names, *index.included]

    @property
    def ids(self) -> list[bytes]:
        return [self.id, *(index.id for index in self.indexes)]

    @property
    def attribute_types(self) -> dict[str, KeyType]:
        schemas = [self.keys, *(index.keys for index in self.indexes)]
        return {attribute.name: attribute.type for keys in schemas for attribute in keys.attributes}


class Build(Struct, frozen=True):
    """How far an index has been filled with the items that are older than it."""

    index_id: bytes
    cursor: bytes  # The key of an item.


class Table(Struct, frozen=True, omit_defaults=True):
    """It is stored by field names, so fields can be added."""

    name: str
    layout: Layout
    created_ms: int = 0
    capacity: Capacity = Capacity()  # Without a provisioned one, it is billed by the request.
    table_class: str | None = None
    is_protected: bool = False
    tags: tuple[tuple[str, str], ...] = ()
    ttl_attribute: str | None = None
    build: Build | None = None
    restored_from: bytes = b""  # Of a copy: the id of the snapshot, and the name that the table has there.

    def is_building(self, index: Index) -> bool:
        return self.build is not None and self.build.index_id == index.id
