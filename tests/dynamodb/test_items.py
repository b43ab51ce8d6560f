"""Items, queries and indexes on real nodes: their order, their limits, and what a refusal leaves."""

import json
from base64 import b64encode
from decimal import Decimal
from random import Random

import pytest

from tests.dynamodb.generated import TABLES, Generator
from tests.support.dynamodb import Failed, N, S, all_pages, attribute_definitions, definition, index
from tests.support.processes import wait_until

KEY = {"pk": S("a")}


def refusal(call, **request):
    with pytest.raises(Failed) as caught:
        call(**request)
    assert caught.value.status == 400
    return f"{caught.value.kind}: {caught.value.message}"


def put_all(wire, table, items):
    for first in range(0, len(items), 25):
        puts = [{"PutRequest": {"Item": item}} for item in items[first : first + 25]]
        assert wire.BatchWriteItem(RequestItems={table: puts}) == {"UnprocessedItems": {}}


def query(wire, table, condition, values, **more):
    return all_pages(
        wire.Query,
        TableName=table,
        KeyConditionExpression=condition,
        ExpressionAttributeValues=values,
        **more,
    )


def test_every_type_comes_back_from_another_node_and_numbers_in_their_one_form(wire, db, new_table):
    table = new_table()
    item = {
        "s": S("日本\0"),
        "b": {"B": b"\x00\xff"},
        "yes": {"BOOL": True},
        "null": {"NULL": True},
        "sets": {"L": [{"SS": ["", "a"]}, {"NS": ["-1", "2"]}, {"BS": [b"a"]}, {"M": {"deep": {"L": []}}}]},
    } | KEY
    forms = {"1.50": "1.5", "-0": "0", "1e3": "1000", "+.5E-2": "0.005", "9" * 38 + "00": "9" * 38 + "00"}
    db.put_item(TableName=table, Item=item | {given: N(given) for given in forms})
    assert db.get_item(TableName=table, Key=KEY)["Item"] == item | {
        given: N(it) for given, it in forms.items()
    }
    assert wire.GetItem(TableName=table, Key=KEY)["Item"]["b"] == {"B": "AP8="}


@pytest.mark.parametrize(
    ("kind", "ordered"),
    [
        ("N", ["-100", "-9.5", "-9", "-0.01", "0", "0.001", "1", "1.01", "10", "9" * 38]),
        ("S", ["A", "a", "a\0", "a\0b", "a\1", "ab", "é", "\uffff", "😀"]),
        (
            "B",
            [
                b64encode(it).decode()
                for it in (b"\0", b"\0\0", b"\0\1", b"\0\xff", b"\1", b"\xff", b"\xff\xff")
            ],
        ),
    ],
)
def test_a_query_follows_dynamodbs_order_in_both_directions_and_through_pages(wire, new_table, kind, ordered):
    table, values = new_table(("pk", "sk"), {"sk": kind}), [{kind: it} for it in ordered]
    put_all(wire, table, [{"pk": S(pk), "sk": it} for it in values for pk in ("a", "a\0", "b")])
    for operator, wanted in {
        "<": values[:3],
        "<=": values[:4],
        "=": values[3:4],
        ">=": values[3:],
        ">": values[4:],
    }.items():
        for is_forward in (True, False):
            given = {":p": S("a"), ":s": values[3]}
            items = query(
                wire, table, f"pk = :p AND sk {operator} :s", given, Limit=2, ScanIndexForward=is_forward
            )
            assert [item["sk"] for item in items] == wanted[:: 1 if is_forward else -1]


def test_an_item_may_have_400_kilobytes_and_a_page_ends_after_a_megabyte(wire, new_table):
    table, filling = new_table(("pk", "sk")), 400 * 1024 - len("pkask1v")
    put_all(wire, table, [KEY | {"sk": S(name), "v": S("x" * filling)} for name in "1234"])
    too_large = KEY | {"sk": S("1"), "v": S("x" * (filling + 1))}
    assert "exceeded the maximum allowed size" in refusal(wire.PutItem, TableName=table, Item=too_large)
    grown = {"Key": KEY | {"sk": S("1")}, "UpdateExpression": "SET w = sk"}
    assert "size to update has exceeded" in refusal(wire.UpdateItem, TableName=table, **grown)
    page = wire.Scan(TableName=table, Select="COUNT", ReturnConsumedCapacity="TOTAL")
    assert (page["Count"], page["LastEvaluatedKey"]["sk"], page["ConsumedCapacity"]["CapacityUnits"]) == (
        3,
        S("3"),
        150,
    )


def test_a_batch_that_would_pass_16_megabytes_leaves_the_rest_unprocessed(wire, new_table):
    table, keys = new_table(), [{"pk": S(str(number))} for number in range(43)]
    for key in keys:
        wire.PutItem(TableName=table, Item=key | {"v": S("x" * 400_000)})
    first = wire.BatchGetItem(RequestItems={table: {"Keys": keys, "ProjectionExpression": "pk"}})
    second = wire.BatchGetItem(RequestItems=first["UnprocessedKeys"])
    assert (
        len(first["Responses"][table]) == 41
        and first["Responses"][table] + second["Responses"][table] == keys
    )


def test_the_segments_of_a_scan_share_the_items_out(wire, new_table):
    table, items = new_table(), [{"pk": S(f"{number:03}")} for number in range(100)]
    put_all(wire, table, items)
    parts = [all_pages(wire.Scan, TableName=table, Segment=it, TotalSegments=3, Limit=7) for it in range(3)]
    assert all(parts) and sorted((item for part in parts for item in part), key=str) == items
    wrong = {"Segment": 1, "TotalSegments": 3, "ExclusiveStartKey": parts[0][0]}
    assert "with correct Segment" in refusal(wire.Scan, TableName=table, **wrong)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"pk": N(1)}, "Type mismatch for key pk"),
        ({"pk": S("")}, "cannot contain an empty string"),
        ({"pk": S("x" * 2049)}, "Size of hashkey"),
        ({"pk": S("b"), "g": N(1)}, "Type mismatch for Index Key g"),
        ({"pk": S("b"), "v": N("1e126")}, "Number overflow"),
        ({"pk": S("b"), "v": {"NS": ["1", "1.0"]}}, "contains duplicates"),
        ({"pk": S("b"), "x" * 65536: S("")}, "65536"),
        ({"pk": S("b"), "v": json.loads('{"L":[' * 33 + "]}" * 33)}, "Nesting Levels"),
        (KEY, "duplicates|multiple operations"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_one_bad_item_keeps_a_whole_batch_or_transaction_from_changing_anything(
    wire, new_table, bad, message
):
    table = new_table(GlobalSecondaryIndexes=[index("by_g", "g")])
    with pytest.raises(Failed, match=f"ValidationException.*({message})"):
        wire.BatchWriteItem(RequestItems={table: [{"PutRequest": {"Item": it}} for it in (KEY, bad)]})
    with pytest.raises(Failed, match=f"ValidationException.*({message})|None, ValidationError"):
        wire.TransactWriteItems(
            TransactItems=[{"Put": {"TableName": table, "Item": it}} for it in (KEY, bad)]
        )
    assert wire.Scan(TableName=table)["Items"] == []


def test_no_update_can_leave_an_item_that_cannot_be_read(wire, new_table):
    table, nested = new_table(), json.loads('{"L":[' * 32 + "]}" * 32)
    wire.PutItem(TableName=table, Item=KEY | {"m": {"M": {}}, "deep": nested})
    long_name = {"UpdateExpression": "SET m.#n = pk", "ExpressionAttributeNames": {"#n": "x" * 65536}}
    assert "65536" in refusal(wire.UpdateItem, TableName=table, Key=KEY, **long_name)
    assert "Nesting" in refusal(wire.UpdateItem, TableName=table, Key=KEY, UpdateExpression="SET m.d = deep")


def test_an_update_that_only_takes_away_creates_no_item(wire, new_table):
    table = new_table()
    assert (
        wire.UpdateItem(TableName=table, Key=KEY, UpdateExpression="REMOVE a.b", ReturnValues="ALL_NEW") == {}
    )
    assert wire.UpdateItem(TableName=table, Key=KEY, ReturnValues="ALL_NEW") == {"Attributes": KEY}


def test_a_token_is_bound_to_its_transaction_and_is_free_again_after_a_cancellation(wire, new_table):
    table = new_table()
    once = {"TableName": table, "Item": KEY, "ConditionExpression": "attribute_not_exists(pk)"}
    request = {"TransactItems": [{"Put": once}], "ClientRequestToken": table[:36]}
    wire.PutItem(TableName=table, Item=KEY)
    assert "[ConditionalCheckFailed]" in refusal(wire.TransactWriteItems, **request)
    wire.DeleteItem(TableName=table, Key=KEY)
    assert wire.TransactWriteItems(**request) == wire.TransactWriteItems(**request) == {}
    other = request | {"TransactItems": [{"Delete": {"TableName": table, "Key": KEY}}]}
    assert refusal(wire.TransactWriteItems, **other).startswith("IdempotentParameterMismatchException")


def test_an_index_pages_among_equal_keys_and_follows_every_kind_of_write(wire, new_table):
    table = new_table(
        types={"n": "N"}, GlobalSecondaryIndexes=[index("by_g", "g", "n", projection="KEYS_ONLY")]
    )
    items = [{"pk": S(f"{number:02}"), "g": S("x"), "n": N(number // 4)} for number in range(12)]
    put_all(wire, table, [item | {"more": S("")} for item in items] + [{"pk": S("sparse"), "g": S("x")}])

    def indexed(**more):
        return query(wire, table, "g = :g", {":g": S("x")}, IndexName="by_g", Limit=3, **more)

    assert indexed() == items == indexed(ScanIndexForward=False)[::-1]
    wire.DeleteItem(TableName=table, Key={"pk": S("00")})
    wire.UpdateItem(TableName=table, Key={"pk": S("01")}, UpdateExpression="REMOVE n")
    moved = {"TableName": table, "Key": {"pk": S("02")}, "UpdateExpression": "SET n = :n"}
    wire.TransactWriteItems(TransactItems=[{"Update": moved | {"ExpressionAttributeValues": {":n": N(9)}}}])
    assert "Type mismatch for Index Key" in refusal(
        wire.UpdateItem, **moved, ExpressionAttributeValues={":n": S("9")}
    )
    assert indexed() == [*items[3:], items[2] | {"n": N(9)}]


def test_a_global_index_can_have_keys_of_several_attributes(wire, new_table):
    roles = {"a": "HASH", "b": "HASH", "c": "RANGE", "d": "RANGE"}
    schema = [{"AttributeName": name, "KeyType": role} for name, role in roles.items()]
    table = new_table(GlobalSecondaryIndexes=[index("many") | {"KeySchema": schema}])
    items = [
        {"pk": S(text), **{name: S(it) for name, it in zip(roles, text, strict=True)}}
        for text in ("1111", "1112", "1121", "1211")
    ]
    put_all(wire, table, items)
    one = {":v": S("1")}
    assert query(wire, table, "a = :v AND b = :v", one, IndexName="many") == items[:3]
    assert query(wire, table, "a = :v AND b = :v AND c = :v AND d > :v", one, IndexName="many") == items[1:2]
    with pytest.raises(Failed, match="missed key schema element: c"):
        query(wire, table, "a = :v AND b = :v AND d = :v", one, IndexName="many")


def test_an_index_is_added_to_a_table_with_items_and_leaves_out_those_of_another_type(wire, new_table):
    table, items = new_table(), [{"pk": S(f"{number:02}"), "g": S("x")} for number in range(30)]
    put_all(wire, table, [*items, {"pk": S("other"), "g": N(1)}])
    creation = {"AttributeDefinitions": attribute_definitions({"g": "S"})}
    wire.UpdateTable(
        TableName=table, GlobalSecondaryIndexUpdates=[{"Create": index("by_g", "g")}], **creation
    )
    wire.UpdateItem(TableName=table, Key={"pk": S("other")}, UpdateExpression="SET h = g")
    assert "Index Key g" in refusal(wire.PutItem, TableName=table, Item={"pk": S("new"), "g": N(1)})

    def described():
        return wire.DescribeTable(TableName=table)["Table"]["GlobalSecondaryIndexes"][0]

    wait_until(lambda: (described()["IndexStatus"], described()["ItemCount"]) == ("ACTIVE", 30))
    assert query(wire, table, "g = :g", {":g": S("x")}, IndexName="by_g") == items


def test_plain_keys_and_tables_do_not_see_each_other(cluster, wire, new_table):
    table, http = new_table(), cluster[0].http
    wire.PutItem(TableName=table, Item=KEY)
    for prefix in ("\2", "\3"):
        assert http.get("/v1/keys", params={"prefix": prefix}).json()["keys"] == []
    assert http.delete("/v1/keys", params={"all": "true", "start": "\1", "end": " "}).json()["deleted"] == 0
    assert http.get(f"/v1/kv/%03{table}").status_code == 400
    assert wire.GetItem(TableName=table, Key=KEY) == {"Item": KEY}


def test_sizes_are_reported_by_dynamodbs_arithmetic_and_operations_are_counted(cluster, wire, new_table):
    table, sample = new_table(), 'kvstore_requests_total{method="PutItem",route="dynamodb",status="200"}'
    before = cluster[0].metric(sample)
    wire.PutItem(
        TableName=table, Item=KEY | {"n": N(Decimal("-123.4")), "l": {"L": [{"NULL": True}, S("é")]}}
    )
    wait_until(
        lambda: (
            wire.DescribeTable(TableName=table)["Table"]["TableSizeBytes"] == 3 + (1 + 5) + (1 + 3 + 2 + 3)
        )
    )
    assert cluster[0].metric(sample) == before + 1


def test_generated_and_mangled_requests_get_an_answer_of_dynamodbs_kind(wire):
    rng, prefix = Random(0), definition()["TableName"]
    generator, kinds = Generator(rng), set()
    for table in TABLES.values():
        wire.CreateTable(**table | {"TableName": prefix + table["TableName"]})
    for _ in range(500):
        operation, request = generator.request()
        body = json.dumps(request)
        for name in TABLES:
            body = body.replace(f'"{name}"', f'"{prefix}{name}"')
        if rng.random() < 0.5:
            parts = body.split(": ")
            parts[rng.randrange(1, len(parts))] = (
                rng.choice(["null, ", "[], ", "1e999, ", '"\\udc00", ', "{}, ", "-1, "]) + '"Key"'
            )
            body = (
                ": ".join(parts)
                if rng.random() < 0.3
                else json.dumps(_with_a_wrong_part(json.loads(body), rng))
            )
        try:
            wire.call(operation, body.encode())
        except Failed as failure:
            assert failure.status == 400 and failure.message, body
            kinds.add(failure.kind)
    assert kinds >= {"ValidationException", "SerializationException", "ConditionalCheckFailedException"}


def _with_a_wrong_part(content, rng):
    if not (isinstance(content, dict | list) and content) or rng.random() < 0.2:
        return rng.choice([None, [], {}, "", 0, -1, 1e300, True, "\udc00", [[]], {"": None}])
    place = rng.choice(list(content) if isinstance(content, dict) else range(len(content)))
    content[place] = _with_a_wrong_part(content[place], rng)
    return content
