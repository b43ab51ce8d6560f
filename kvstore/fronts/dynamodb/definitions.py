"""A table's definition as a request gives it."""

import re
from collections.abc import Mapping
from typing import cast, get_args

from msgspec import field

from kvstore.fronts.dynamodb.operations import (
    Shape,
    check_choice,
    check_length,
    check_name,
    check_range,
    table_named,
)
from kvstore.model.problems import BadRequest
from kvstore.tables.data.schema import (
    Capacity,
    Index,
    KeyAttribute,
    KeySchema,
    KeyType,
    Layout,
    ProjectionType,
    Table,
)
from kvstore.tables.data.values import invalid
from kvstore.tables.definitions import checked, merged

KEY_PARTS_MAX = 4  # Of a global index's partition, and of its sort key.
INCLUDED_MAX = 20
BILLING_MODES = ("PROVISIONED", "PAY_PER_REQUEST")
TABLE_CLASSES = ("STANDARD", "STANDARD_INFREQUENT_ACCESS")

_TAG_TEXT = re.compile(r"[\w\s+=.:/@-]*")


class AttributeDefinition(Shape):
    attribute_name: str
    attribute_type: str


class KeySchemaElement(Shape):
    attribute_name: str
    key_type: str


class Projection(Shape):
    projection_type: str | None = None
    non_key_attributes: list[str] | None = None


class ProvisionedThroughput(Shape):
    read_capacity_units: int
    write_capacity_units: int


class OnDemandThroughput(Shape):
    max_read_request_units: int | None = None
    max_write_request_units: int | None = None


class WarmThroughput(Shape):
    read_units_per_second: int | None = None
    write_units_per_second: int | None = None


class Tag(Shape):
    key: str
    value: str

    def __post_init__(self) -> None:
        check_length("tags.member.key", self.key, 1, 128)
        check_length("tags.member.value", self.value, 0, 256)
        if not _TAG_TEXT.fullmatch(self.key + self.value):
            raise invalid("A tag may have only letters, digits, spaces and the characters + - = . _ : / @")


class StreamSpecification(Shape):
    """Tools such as Terraform send it, and the next, to say that the feature is off."""

    stream_enabled: bool
    stream_view_type: str | None = None

    def __post_init__(self) -> None:
        if self.stream_enabled or self.stream_view_type:
            raise BadRequest("kvstore does not support streams, which StreamSpecification asks for")


class SSESpecification(Shape):
    enabled: bool | None = None

    def __post_init__(self) -> None:
        if self.enabled:
            raise BadRequest("kvstore does not support encryption keys, which SSESpecification asks for")


class WithCapacity(Shape, kw_only=True):
    provisioned_throughput: ProvisionedThroughput | None = None
    on_demand_throughput: OnDemandThroughput | None = None
    warm_throughput: WarmThroughput | None = None

    @property
    def capacity(self) -> Capacity:
        given, on_demand, warm = self.provisioned_throughput, self.on_demand_throughput, self.warm_throughput
        capacity = Capacity(
            (given.read_capacity_units, given.write_capacity_units) if given else None,
            (on_demand.max_read_request_units, on_demand.max_write_request_units) if on_demand else None,
            (warm.read_units_per_second, warm.write_units_per_second) if warm else None,
        )
        for units in capacity.provisioned or ():
            check_range("provisionedThroughput", units, 1)
        for limit in capacity.warm or ():
            check_range("warmThroughput", limit, 1)
        for limit in capacity.on_demand or ():
            check_range("onDemandThroughput", None if limit == -1 else limit, 1)
        return capacity


class LocalSecondaryIndex(Shape, kw_only=True):
    index_name: str
    key_schema: list[KeySchemaElement]
    projection: Projection


class GlobalSecondaryIndex(WithCapacity, kw_only=True):
    index_name: str
    key_schema: list[KeySchemaElement]
    projection: Projection


class TableSettings(WithCapacity, kw_only=True):
    """What `CreateTable` and `UpdateTable` share."""

    table_name: str
    attribute_definitions: list[AttributeDefinition] | None = None
    billing_mode: str | None = None
    table_class: str | None = None
    deletion_protection_enabled: bool | None = None
    stream_specification: StreamSpecification | None = None
    sse_specification: SSESpecification | None = field(default=None, name="SSESpecification")

    def __post_init__(self) -> None:
        check_choice("billingMode", self.billing_mode, BILLING_MODES)
        check_choice("tableClass", self.table_class, TABLE_CLASSES)
        if self.billing_mode == "PAY_PER_REQUEST" and self.provisioned_throughput:
            raise invalid(
                "Neither ReadCapacityUnits nor WriteCapacityUnits can be specified when "
                "BillingMode is PAY_PER_REQUEST"
            )

    @property
    def attribute_types(self) -> dict[str, KeyType]:
        types: dict[str, KeyType] = {}
        for it in self.attribute_definitions or ():
            check_length("attributeDefinitions.member.attributeName", it.attribute_name, 1, 255)
            check_choice("attributeDefinitions.member.attributeType", it.attribute_type, get_args(KeyType))
            if it.attribute_name in types:
                raise invalid(f"Duplicate AttributeName in AttributeDefinitions: {it.attribute_name}")
            types[it.attribute_name] = cast(KeyType, it.attribute_type)
        return types


class CreateTable(TableSettings, kw_only=True):
    key_schema: list[KeySchemaElement]
    local_secondary_indexes: list[LocalSecondaryIndex] | None = None
    global_secondary_indexes: list[GlobalSecondaryIndex] | None = None
    tags: list[Tag] | None = None

    def draft(self) -> Table:
        """The table, without the ids that it gets when it is created."""
        name, types = table_named(self.table_name), self.attribute_types
        keys = _key_schema(self.key_schema, types, 1)
        if not (self.provisioned_throughput or self.billing_mode == "PAY_PER_REQUEST"):
            raise invalid(
                "ReadCapacityUnits and WriteCapacityUnits must both be specified when "
                "BillingMode is PROVISIONED"
            )
        for kind, given in (
            ("Local", self.local_secondary_indexes),
            ("Global", self.global_secondary_indexes),
        ):
            if given == []:
                raise invalid(f"List of {kind}SecondaryIndexes is empty")
        indexes = [_local_index(it, types, keys) for it in self.local_secondary_indexes or ()]
        layout = Layout(
            b"", keys, (*indexes, *(index_from(it, types) for it in self.global_secondary_indexes or ()))
        )
        if len(layout.attribute_types) < len(types):
            raise invalid(
                "Number of attributes in KeySchema does not exactly match number of attributes defined in "
                "AttributeDefinitions. Some AttributeDefinitions are not used: "
                f"[{', '.join(name for name in types if name not in layout.attribute_types)}]"
            )
        tags = tuple({tag.key: tag.value for tag in self.tags or ()}.items())
        is_protected = bool(self.deletion_protection_enabled)
        return checked(
            Table(name, layout, 0, merged(Capacity(), self.capacity), self.table_class, is_protected, tags)
        )


def index_from(given: GlobalSecondaryIndex | LocalSecondaryIndex, types: Mapping[str, KeyType]) -> Index:
    check_name("indexName", given.index_name)
    kind, included = given.projection.projection_type, given.projection.non_key_attributes
    check_choice("projection.projectionType", kind, get_args(ProjectionType))
    check_length("projection.nonKeyAttributes", included, 1, INCLUDED_MAX)
    for name in included or ():
        check_length("projection.nonKeyAttributes.member", name, 1, 255)
    if kind is None:
        raise invalid("Unknown ProjectionType: null")
    if (kind == "INCLUDE") != bool(included):
        raise invalid(
            f"ProjectionType is {kind}, but NonKeyAttributes is {'' if included else 'not '}specified"
        )
    if len(set(included or ())) < len(included or ()):
        raise invalid("Duplicate element in NonKeyAttributes")
    is_local = isinstance(given, LocalSecondaryIndex)
    keys = _key_schema(given.key_schema, types, 1 if is_local else KEY_PARTS_MAX)
    capacity = merged(Capacity(), given.capacity) if isinstance(given, GlobalSecondaryIndex) else Capacity()
    return Index(
        b"", given.index_name, keys, is_local, cast(ProjectionType, kind), tuple(included or ()), capacity
    )


def _local_index(given: LocalSecondaryIndex, types: Mapping[str, KeyType], table_keys: KeySchema) -> Index:
    index = index_from(given, types)
    if not table_keys.sort:
        raise invalid(
            "Table KeySchema does not have a range key, which is required when specifying "
            "a LocalSecondaryIndex"
        )
    if not index.keys.sort:
        raise invalid(f"Index KeySchema does not have a range key for index: {index.name}")
    if index.keys.partition != table_keys.partition:
        raise invalid(
            "Index KeySchema does not have the same leading hash key as table KeySchema "
            f"for index: {index.name}"
        )
    return index


def _key_schema(elements: list[KeySchemaElement], types: Mapping[str, KeyType], parts_max: int) -> KeySchema:
    check_length("keySchema", elements, 1, 2 * parts_max)
    for element in elements:
        check_length("keySchema.member.attributeName", element.attribute_name, 1, 255)
        check_choice("keySchema.member.keyType", element.key_type, ("HASH", "RANGE"))
    names, roles = [it.attribute_name for it in elements], [it.key_type for it in elements]
    if roles[0] != "HASH":
        raise BadRequest("Invalid KeySchema: The first KeySchemaElement is not a HASH key type")
    if roles == ["HASH", "HASH"] and parts_max == 1:
        raise BadRequest("Invalid KeySchema: The second KeySchemaElement is not a RANGE key type")
    if roles != sorted(roles):
        raise invalid("All HASH key attributes must precede RANGE key attributes in the KeySchema")
    if max(map(roles.count, roles)) > parts_max:
        raise invalid(
            f"The KeySchema exceeds the maximum allowed number of {parts_max} HASH or RANGE key attributes"
        )
    if len(set(names)) < len(names):
        raise BadRequest("Both the Hash Key and the Range Key element in the KeySchema have the same name")
    if not types.keys() >= set(names):
        raise invalid(
            "Some index key attributes are not defined in AttributeDefinitions. "
            f"Keys: [{', '.join(names)}], AttributeDefinitions: [{', '.join(types)}]"
        )
    attributes = tuple(KeyAttribute(name, types[name]) for name in names)
    return KeySchema(attributes[: roles.count("HASH")], attributes[roles.count("HASH") :])
