"""Requests that together use every parameter that is served, each with a part of what it must lead to.

Each runs against the tables `T` and `T2`, as `setup_for` makes them. What is expected is a part of the
`answer`, of the answer to the `repeat` of the request, or of the table's later `items` and `description`.
"""

from tests.support.dynamodb import N, S, attribute_definitions, definition, index, key_schema

ARN = "arn:aws:dynamodb:us-east-1:000000000000:table/{T}"
KEY, OTHER_KEY = {"pk": S("a"), "sk": N(1)}, {"pk": S("a"), "sk": N(2)}
ITEM, OTHER_ITEM = KEY | {"n": N(5), "x": S("x"), "g": S("g")}, OTHER_KEY | {"n": N(6), "x": S("y")}
NEW = {"pk": S("b"), "sk": N(1)}
TABLE = {"TableName": "{T}"}
CAPACITY = {"ReturnConsumedCapacity": "TOTAL"}
METRICS = {"ReturnItemCollectionMetrics": "SIZE"}
N_IS_5 = {"ExpressionAttributeNames": {"#n": "n"}, "ExpressionAttributeValues": {":n": N(5)}}
REFUSED = {"ConditionExpression": "#n <> :n", "ReturnValuesOnConditionCheckFailure": "ALL_OLD"} | N_IS_5
ONLY_N = {"ProjectionExpression": "#n", "ExpressionAttributeNames": {"#n": "n"}}
UNITS = {"ReadCapacityUnits": 3, "WriteCapacityUnits": 4}
ON_DEMAND = {"OnDemandThroughput": {"MaxReadRequestUnits": 7, "MaxWriteRequestUnits": 8}}
WARM = {"WarmThroughput": {"ReadUnitsPerSecond": 20_000, "WriteUnitsPerSecond": 9000}}
SETTINGS = {"TableClass": "STANDARD_INFREQUENT_ACCESS", "DeletionProtectionEnabled": True}
SETTINGS_SHOWN = {
    "TableClassSummary": {"TableClass": SETTINGS["TableClass"]},
    "DeletionProtectionEnabled": True,
}
INCLUDING = index("new", "x", projection="INCLUDE", included=["n"])
FAILED = {"error": "ConditionalCheckFailedException"}
EITHER = {
    "Expected": {"n": {"Exists": False}, "x": {"ComparisonOperator": "GT", "AttributeValueList": [S("a")]}},
    "ConditionalOperator": "OR",
}
EITHER_TEST = {
    "n": {"ComparisonOperator": "EQ", "AttributeValueList": [N(6)]},
    "x": {"ComparisonOperator": "EQ", "AttributeValueList": [S("z")]},
}


def setup_for(name):
    indexes = {
        "GlobalSecondaryIndexes": [index("global", "g")],
        "LocalSecondaryIndexes": [index("local", "pk", "x")],
    }
    provisioned = {
        "BillingMode": "PROVISIONED",
        "ProvisionedThroughput": {"ReadCapacityUnits": 1, "WriteCapacityUnits": 1},
    }
    other_index = index("global", "g") | {"ProvisionedThroughput": provisioned["ProvisionedThroughput"]}
    return [
        (
            "CreateTable",
            definition(name, ("pk", "sk"), {"sk": "N"}, Tags=[{"Key": "old", "Value": "tag"}], **indexes),
        ),
        ("CreateTable", definition(f"{name}2", GlobalSecondaryIndexes=[other_index], **provisioned)),
        (
            "BatchWriteItem",
            {"RequestItems": {name: [{"PutRequest": {"Item": it}} for it in (ITEM, OTHER_ITEM)]}},
        ),
    ]


def writes(target, after):
    """What `PutItem`, `UpdateItem` and `DeleteItem` share."""
    usage = {
        "ConsumedCapacity": {"TableName": "{T}"},
        "ItemCollectionMetrics": {"ItemCollectionKey": {"pk": S("a")}},
    }
    return [
        (
            TABLE | target | CAPACITY | METRICS | {"ReturnValues": "ALL_OLD"},
            {"answer": usage | {"Attributes": ITEM}, "items": after},
        ),
        (TABLE | target | REFUSED, {"answer": FAILED | {"Item": ITEM}, "items": [ITEM, OTHER_ITEM]}),
        (TABLE | target | EITHER, {"items": after}),
        (TABLE | target | {"Expected": {"n": {"Value": N(4)}}}, {"answer": FAILED}),
    ]


def reads(own):
    """What `Query` and `Scan` share."""
    filtered = {"FilterExpression": "#n = :n"} | N_IS_5
    values = {"ExpressionAttributeValues": own.get("ExpressionAttributeValues", {}) | {":n": N(5)}}
    return [
        (
            TABLE | own | filtered | values | {"ProjectionExpression": "x"},
            {"answer": {"Items": [{"x": S("x")}], "ScannedCount": 2}},
        ),
        (
            TABLE | own | CAPACITY | {"Limit": 1, "ConsistentRead": True},
            {"answer": {"LastEvaluatedKey": KEY, "ConsumedCapacity": {"CapacityUnits": 1}}},
        ),
        (TABLE | own | {"ExclusiveStartKey": KEY, "Select": "COUNT"}, {"answer": {"Count": 1}}),
        (
            TABLE | own | {"IndexName": "local", "Limit": 1},
            {"answer": {"LastEvaluatedKey": KEY | {"x": S("x")}}},
        ),
    ]


def created(**more):
    return definition("{T}3", ("pk", "sk"), **more)


PARTITION = {"KeyConditionExpression": "pk = :p", "ExpressionAttributeValues": {":p": S("a")}}
OLDER_PARTITION = {"KeyConditions": {"pk": {"ComparisonOperator": "EQ", "AttributeValueList": [S("a")]}}}
OLDER_READ = TABLE | {"ConditionalOperator": "OR", "AttributesToGet": ["x"]}
ADD_ONE = {"UpdateExpression": "ADD x2 :n", "ExpressionAttributeValues": {":n": N(1)}}
CANCELLED = {"answer": {"CancellationReasons": [{"Code": "ConditionalCheckFailed", "Item": ITEM}]}}

EXAMPLES = {
    "CreateTable": [
        (
            created(GlobalSecondaryIndexes=[INCLUDING | ON_DEMAND | WARM], **ON_DEMAND | WARM | SETTINGS),
            {
                "answer": {
                    "TableDescription": {"GlobalSecondaryIndexes": [INCLUDING | ON_DEMAND | WARM]}
                    | ON_DEMAND
                    | WARM
                    | SETTINGS_SHOWN
                }
            },
        ),
        (
            created(
                LocalSecondaryIndexes=[INCLUDING | {"IndexName": "own", "KeySchema": key_schema("pk", "x")}],
                GlobalSecondaryIndexes=[index("new", "x") | {"ProvisionedThroughput": UNITS}],
                BillingMode="PROVISIONED",
                ProvisionedThroughput=UNITS,
                Tags=[{"Key": "team", "Value": "a"}],
            ),
            {
                "answer": {"TableDescription": {"ProvisionedThroughput": UNITS}},
                "new_tags": [{"Key": "team", "Value": "a"}],
            },
        ),
    ],
    "DescribeTable": [(TABLE, {"answer": {"Table": {"TableArn": ARN, "KeySchema": key_schema("pk", "sk")}}})],
    "DeleteTable": [
        (
            TABLE,
            {
                "answer": {"TableDescription": {"TableStatus": "DELETING"}},
                "repeat": {"error": "ResourceNotFoundException"},
            },
        )
    ],
    "ListTables": [
        (
            {"ExclusiveStartTableName": "{T}", "Limit": 1},
            {"answer": {"TableNames": ["{T}2"], "LastEvaluatedTableName": "{T}2"}},
        )
    ],
    "UpdateTable": [
        (TABLE | ON_DEMAND | WARM | SETTINGS, {"description": ON_DEMAND | WARM | SETTINGS_SHOWN}),
        (
            TABLE
            | {"AttributeDefinitions": attribute_definitions({"x": "S"})}
            | {"GlobalSecondaryIndexUpdates": [{"Create": INCLUDING | ON_DEMAND | WARM}]},
            {
                "answer": {"TableDescription": {"GlobalSecondaryIndexes": [{}, {"IndexStatus": "CREATING"}]}},
                "description": {"GlobalSecondaryIndexes": [{}, INCLUDING | ON_DEMAND | WARM]},
            },
        ),
        (
            TABLE | {"GlobalSecondaryIndexUpdates": [{"Update": {"IndexName": "global"} | ON_DEMAND | WARM}]},
            {"description": {"GlobalSecondaryIndexes": [ON_DEMAND | WARM]}},
        ),
        (
            TABLE
            | {"BillingMode": "PROVISIONED", "ProvisionedThroughput": UNITS}
            | {
                "GlobalSecondaryIndexUpdates": [
                    {"Update": {"IndexName": "global", "ProvisionedThroughput": UNITS}}
                ]
            },
            {
                "description": {
                    "ProvisionedThroughput": UNITS,
                    "GlobalSecondaryIndexes": [{"ProvisionedThroughput": UNITS}],
                }
            },
        ),
        (
            {"TableName": "{T}2", "AttributeDefinitions": attribute_definitions({"x": "S"})}
            | {
                "GlobalSecondaryIndexUpdates": [
                    {"Create": index("new", "x") | {"ProvisionedThroughput": UNITS}}
                ]
            },
            {
                "answer": {
                    "TableDescription": {"GlobalSecondaryIndexes": [{}, {"ProvisionedThroughput": UNITS}]}
                }
            },
        ),
        (
            TABLE | {"GlobalSecondaryIndexUpdates": [{"Delete": {"IndexName": "global"}}]},
            {
                "description": {"AttributeDefinitions": [{}, {}, {}]},
                "repeat": {"error": "ResourceNotFoundException"},
            },
        ),
    ],
    "TagResource": [
        (
            {"ResourceArn": ARN, "Tags": [{"Key": "old", "Value": "new"}]},
            {"tags": [{"Key": "old", "Value": "new"}]},
        )
    ],
    "UntagResource": [({"ResourceArn": ARN, "TagKeys": ["old"]}, {"tags": []})],
    "ListTagsOfResource": [({"ResourceArn": ARN}, {"answer": {"Tags": [{"Key": "old", "Value": "tag"}]}})],
    "UpdateTimeToLive": [
        (
            TABLE | {"TimeToLiveSpecification": {"Enabled": True, "AttributeName": "ends"}},
            {
                "ttl": {"TimeToLiveStatus": "ENABLED", "AttributeName": "ends"},
                "repeat": {"error": "ValidationException"},
            },
        )
    ],
    "DescribeTimeToLive": [(TABLE, {"answer": {"TimeToLiveDescription": {"TimeToLiveStatus": "DISABLED"}}})],
    "DescribeContinuousBackups": [
        (TABLE, {"answer": {"ContinuousBackupsDescription": {"ContinuousBackupsStatus": "DISABLED"}}})
    ],
    "DescribeLimits": [({}, {"answer": {"TableMaxReadCapacityUnits": 40_000}})],
    "DescribeEndpoints": [({}, {"answer": {"Endpoints": [{"Address": "{HOST}"}]}})],
    "PutItem": writes({"Item": KEY}, [KEY, OTHER_ITEM]),
    "DeleteItem": writes({"Key": KEY}, [OTHER_ITEM]),
    "UpdateItem": [
        *writes({"Key": KEY}, [ITEM, OTHER_ITEM]),
        (TABLE | {"Key": KEY} | ADD_ONE, {"items": [{"x2": N(2)}, OTHER_ITEM]}),
        (
            TABLE | {"Key": KEY, "AttributeUpdates": {"n": {"Action": "ADD", "Value": N(2)}}},
            {"items": [{"n": N(9)}, {}]},
        ),
    ],
    "GetItem": [
        (
            TABLE | {"Key": KEY, "ConsistentRead": True} | CAPACITY | ONLY_N,
            {"answer": {"Item": {"n": N(5)}, "ConsumedCapacity": {"CapacityUnits": 1}}},
        ),
        (TABLE | {"Key": KEY, "AttributesToGet": ["x"]}, {"answer": {"Item": {"x": S("x")}}}),
    ],
    "Query": [
        *reads(PARTITION),
        (TABLE | PARTITION | {"ScanIndexForward": False}, {"answer": {"Items": [OTHER_ITEM, ITEM]}}),
        (OLDER_READ | OLDER_PARTITION | {"QueryFilter": EITHER_TEST}, {"answer": {"Items": [{"x": S("y")}]}}),
    ],
    "Scan": [
        *reads({}),
        (TABLE | {"Segment": 0, "TotalSegments": 1_000_000}, {"answer": {"Items": []}}),
        (OLDER_READ | {"ScanFilter": EITHER_TEST}, {"answer": {"Items": [{"x": S("y")}]}}),
    ],
    "BatchGetItem": [
        (
            {"RequestItems": {"{T}": {"Keys": [KEY, NEW], "ConsistentRead": True} | ONLY_N}} | CAPACITY,
            {"answer": {"Responses": {"{T}": [{"n": N(5)}]}, "ConsumedCapacity": [{"CapacityUnits": 2}]}},
        ),
        (
            {"RequestItems": {"{T}": {"Keys": [KEY], "AttributesToGet": ["x"]}}},
            {"answer": {"Responses": {"{T}": [{"x": S("x")}]}}},
        ),
    ],
    "BatchWriteItem": [
        (
            {"RequestItems": {"{T}": [{"PutRequest": {"Item": NEW}}, {"DeleteRequest": {"Key": KEY}}]}}
            | CAPACITY
            | METRICS,
            {
                "answer": {"UnprocessedItems": {}, "ItemCollectionMetrics": {"{T}": [{}, {}]}},
                "items": [OTHER_ITEM, NEW],
            },
        )
    ],
    "TransactGetItems": [
        (
            {"TransactItems": [{"Get": TABLE | {"Key": KEY} | ONLY_N}]} | CAPACITY,
            {
                "answer": {
                    "Responses": [{"Item": {"n": N(5)}}],
                    "ConsumedCapacity": [{"ReadCapacityUnits": 2}],
                }
            },
        )
    ],
    "TransactWriteItems": [
        (
            {"TransactItems": [{"Update": TABLE | {"Key": KEY} | ADD_ONE}], "ClientRequestToken": "{T}"}
            | CAPACITY
            | METRICS,
            {"items": [{"x2": N(1)}, OTHER_ITEM], "repeat": {"ConsumedCapacity": [{"ReadCapacityUnits": 2}]}},
        ),
        ({"TransactItems": [{"Put": TABLE | {"Item": KEY} | REFUSED}]}, CANCELLED),
        ({"TransactItems": [{"Delete": TABLE | {"Key": KEY} | REFUSED}]}, CANCELLED),
        ({"TransactItems": [{"ConditionCheck": TABLE | {"Key": KEY} | REFUSED}]}, CANCELLED),
        (
            {"TransactItems": [{"Update": TABLE | {"Key": KEY, "UpdateExpression": "REMOVE x"} | REFUSED}]},
            CANCELLED,
        ),
    ],
}
