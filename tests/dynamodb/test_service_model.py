"""Walks botocore's model of DynamoDB. Each operation and parameter has an effect, or is refused by name."""

import json
from contextlib import closing
from itertools import count

import botocore.session
import pytest

import kvstore.testing
from kvstore.fronts.dynamodb import route
from tests.dynamodb.examples import ARN, EXAMPLES, setup_for
from tests.support.dynamodb import Failed, Wire

MODEL = botocore.session.get_session().get_service_model("dynamodb")
EACH = "*"  # In a path: every element of a list, or every value of a map.
VARYING = (
    "TableId",
    "CreationDateTime",
    "LastUpdateToPayPerRequestDateTime",
    "BackfillProgress",
    "ItemCount",
    "IndexSizeBytes",
)

_numbers = count()


@pytest.fixture(scope="module")
def node():
    """Of its own, since the examples leave their tables behind."""
    with kvstore.testing.cluster() as cluster, closing(Wire(cluster.url)) as wire:
        wire.CreateTable(**setup_for("zzz")[0][1])  # So that a page of names is never the last.
        yield cluster.url, wire


def paths_in(shape, path=()):
    """Each parameter's path and shape, with those within it."""
    if shape.type_name == "structure" and shape.name != "AttributeValue":
        for name, member in shape.members.items():
            yield (*path, name), member
            yield from paths_in(member, (*path, name))
    elif shape.type_name in ("list", "map"):
        yield from paths_in(shape.member if shape.type_name == "list" else shape.value, (*path, EACH))


def found_at(content, path):
    if not path:
        return [content]
    children = (
        (content if isinstance(content, list) else content.values())
        if path[0] == EACH
        else [content[path[0]]]
        if path[0] in content
        else []
    )
    return [it for child in children for it in found_at(child, path[1:])]


def sample_of(shape):
    if shape.type_name == "structure":
        return {
            name: sample_of(shape.members[name]) for name in shape.required_members or list(shape.members)[:1]
        }
    if shape.type_name == "list":
        return [sample_of(shape.member)]
    return {"string": next(iter(getattr(shape, "enum", ())), "text"), "boolean": True, "long": 1}[
        shape.type_name
    ]


def answer_to(wire, operation, request):
    try:
        return wire.call(operation, request)
    except Failed as failure:
        return failure.body | {"error": failure.kind}


def outcome_of(node, operation, request):
    """All that can be seen after the request was sent twice, with its tables' name as `{T}`."""
    (url, wire), name = node, f"example{next(_numbers):04}x"
    for step in setup_for(name):
        wire.call(*step)
    request, arn = json.loads(json.dumps(request).replace("{T}", name)), ARN.replace("{T}", name)
    outcome = {
        "answer": answer_to(wire, operation, request),
        "repeat": answer_to(wire, operation, request),
        "items": sorted(
            answer_to(wire, "Scan", {"TableName": name}).get("Items", []),
            key=lambda it: str([it["pk"], it["sk"]]),
        ),
        "description": answer_to(wire, "DescribeTable", {"TableName": name}).get("Table"),
        "ttl": answer_to(wire, "DescribeTimeToLive", {"TableName": name}).get("TimeToLiveDescription"),
        "tags": answer_to(wire, "ListTagsOfResource", {"ResourceArn": arn}).get("Tags"),
        "new_tags": answer_to(wire, "ListTagsOfResource", {"ResourceArn": arn + "3"}).get("Tags"),
    }
    text = json.dumps(outcome).replace(name, "{T}").replace(url.removeprefix("http://"), "{HOST}")
    return json.loads(
        text, object_hook=lambda fields: {name: it for name, it in fields.items() if name not in VARYING}
    )


def has(found, part):
    if isinstance(part, dict):
        return isinstance(found, dict) and all(
            name in found and has(found[name], it) for name, it in part.items()
        )
    if isinstance(part, list):
        return isinstance(found, list) and len(found) == len(part) and all(map(has, found, part))
    return found == part


def edited(request, path, value):
    """A copy, with the parameter set, or with None left out."""
    request = json.loads(json.dumps(request))
    for parent in found_at(request, path[:-1]):
        parent.update({path[-1]: value}) if value is not None else parent.pop(path[-1], None)
    return request


def test_the_examples_are_of_the_operations_that_are_served():
    assert EXAMPLES.keys() == route.OPERATIONS.keys() <= set(MODEL.operation_names)


def test_every_other_operation_is_refused_by_name(node):
    for operation in set(MODEL.operation_names) - EXAMPLES.keys():
        answer = answer_to(node[1], operation, {})
        assert answer["error"] == "UnknownOperationException" and operation in answer["message"]


@pytest.mark.parametrize("operation", EXAMPLES)
def test_each_parameter_has_its_effect_or_is_refused_by_name(node, operation):
    examples = [(request, outcome_of(node, operation, request)) for request, _ in EXAMPLES[operation]]
    for (_, outcome), (_, expected) in zip(examples, EXAMPLES[operation], strict=True):
        assert has(outcome, expected), f"{outcome} lacks {expected}"
    refused = []
    for path, shape in paths_in(MODEL.operation_model(operation).input_shape):
        if using := [(request, outcome) for request, outcome in examples if found_at(request, path)]:
            without = (
                outcome_of(node, operation, edited(request, path, None)) != outcome
                for request, outcome in using
            )
            assert any(without), f"{path} has no effect"
        elif not any(path[: len(it)] == it for it in refused):
            request = next(request for request, _ in examples if found_at(request, path[:-1]))
            answer = outcome_of(node, operation, edited(request, path, sample_of(shape)))["answer"]
            assert answer.get("error") == "ValidationException" and path[-1] in answer["message"], path
            refused.append(path)
