"""Three nodes that hold one table, named `items`, whose records are written through the storage layer."""

import json
import time
from contextlib import closing, contextmanager
from random import Random
from typing import NamedTuple

import msgspec

from benchmarks import datasets
from benchmarks.load import GET
from benchmarks.machine import BenchmarkError
from benchmarks.systems.nodes import Nodes, cloned, filling
from cluster.placement.ring import position_of
from kvstore.model.changes import new_version
from kvstore.model.encoding import encode
from kvstore.model.versions import overwritten
from kvstore.tables.catalog import Entry, key_of
from kvstore.tables.data.schema import Index, KeyAttribute, KeySchema, Layout, Table
from kvstore.tables.item_change import change_for, report_in
from kvstore.tables.requests import ItemWrite, Kind
from tests.support.dynamodb import Wire

TABLE, INDEX = "items", "by_colour"
_KEYS = KeySchema((KeyAttribute("pk", "S"),), (KeyAttribute("sk", "S"),))
_INDEX_KEYS = KeySchema((KeyAttribute("colour", "S"),), _KEYS.sort)


class Shape(NamedTuple):
    """Partition `g0` has the sort keys 0 to `size` - 1, and so on. An item's colour is its partition."""

    groups: int
    size: int
    has_index: bool = False

    @property
    def items(self):
        return self.groups * self.size


def sending(operation, **request):
    """A workload. `@key`, `@group`, `@number` and `@value` are filled in anew for each request."""
    return GET.but(template=f"{operation}\n{json.dumps(request)}")


def _item(partition, value="@value"):
    return {"pk": {"S": partition}, "sk": {"S": "s"}, "body": {"B": value}}


GET_ITEM = sending("GetItem", TableName=TABLE, Key={"pk": {"S": "@key"}, "sk": {"S": "s"}})
PUT_ITEM = sending("PutItem", TableName=TABLE, Item=_item("@number"))
BATCH_WRITE_ITEM = sending(
    "BatchWriteItem",
    RequestItems={TABLE: [{"PutRequest": {"Item": _item(f"@number/{at}")}} for at in range(25)]},
)


class TableNodes(Nodes):
    def ask(self, operation, node=0, **request):
        with closing(Wire(self.cluster[node].url)) as wire:
            return wire.call(operation, {"TableName": TABLE} | request)


def with_table(cluster, items):
    """Create the table in a running cluster, with the items that `GET_ITEM` reads."""
    system = TableNodes(cluster)
    system.ask(
        "CreateTable",
        KeySchema=[{"AttributeName": "pk", "KeyType": "HASH"}, {"AttributeName": "sk", "KeyType": "RANGE"}],
        AttributeDefinitions=[{"AttributeName": name, "AttributeType": "S"} for name in ("pk", "sk")],
        BillingMode="PAY_PER_REQUEST",
    )
    with closing(Wire(cluster[0].url)) as wire:
        for batch in filling(items, GET.value_bytes, 25):
            puts = [{"PutRequest": {"Item": _item(*it)}} for it in batch]
            if wire.call("BatchWriteItem", {"RequestItems": {TABLE: puts}})["UnprocessedItems"]:
                raise BenchmarkError("kvstore refused an item while it was filled")
    return system


def dataset(cache, shape):
    return datasets.written(cache / "-".join(["table", *map(str, shape)]), _entries(shape))


@contextmanager
def nodes_with_table(cache, shape):
    with cloned(source := dataset(cache, shape)) as cluster:
        system = TableNodes(cluster)
        if (count := system.ask("DescribeTable")["Table"]["ItemCount"]) != shape.items:
            raise BenchmarkError(f"the table has {count} items, not {shape.items}; delete {source}")
        yield system


def _entries(shape):
    rng, now_us = Random(0), time.time_ns() // 1000
    indexes = (Index(b"index-id", INDEX, _INDEX_KEYS, False, "KEYS_ONLY"),) * shape.has_index
    layout, dot, now_ms = Layout(b"table-id", _KEYS, indexes), (now_us, 1), now_us // 1000

    def entry(key, version):
        return position_of(key), encode(overwritten(dot, version._replace(dot=dot)))

    yield entry(key_of(TABLE), new_version(msgspec.msgpack.encode(Entry(Table(TABLE, layout))), now_ms))
    for number in range(shape.items):
        group, sort = f"g{number // shape.size}", datasets.key_name(number % shape.size)
        item = {
            "pk": group,
            "sk": sort,
            "colour": group,
            "body": rng.randbytes(datasets.VALUE_BYTES // 2).hex(),
        }
        key, change = change_for(layout, ItemWrite(TABLE, Kind.PUT, item), None)
        [version], _, report = change.apply_and_report([], now_ms)
        yield entry(key, version)
        yield from (entry(row, new_version(b"", now_ms)) for row in report_in(report).new_rows)
