"""Where dynoxide 3.2 answers otherwise than kvstore, and why kvstore keeps its answer.

"The reference" is Amazon's API reference and developer guide. "The recordings" are the behaviours of the real
service that the test suite of ScyllaDB's Alternator notes, for what the reference leaves open.
"""

import json
import re

from tests.dynamodb.generated import TABLES

# Requests that kvstore refuses as invalid, by its message, and that dynoxide runs.
_REFUSALS = {
    "does not project \\[": "the reference lets a global index return only what it projects",
    "Incorrect operand type|ComparisonOperator \\w+ is not valid": "the reference types each operator",
    "Invalid attribute type name": "the reference lists the ten names of types",
    "The BETWEEN (operator requires|condition was provided)": "the recordings refuse bounds out of order",
    "cannot contain an empty": "the reference allows no empty value for a key",
    "contains duplicates|sets? .* not be empty": "the reference allows no empty set and no duplicate",
    "does not support the parameter": "the reference has no such parameter",
    "document paths conflict": "the recordings refuse a path that is both a map and a list",
    "does not project one or more filter": "the recordings refuse a filter on what an index does not project",
    "can only be specified when using": "the reference has names and values only for expressions",
}


def explanation_for(operation, request, ours, theirs, *, misses_an_item):
    """`misses_an_item` says whether an item that the request updates is absent in kvstore afterwards."""
    if misses_an_item and _only_takes_away(request):
        return "the reference and the recordings create no item by an update that only takes away"
    for pattern, reason in _REFUSALS.items():
        is_refused = ours.get("error") == "ValidationException" and re.search(pattern, ours["message"])
        if is_refused and theirs.get("error") != "ValidationException":
            return reason
    return next((rule.__doc__ for rule in _RULES if rule(operation, request, ours, theirs)), None)


def _only_takes_away(request):
    def takes_away(update):
        actions = [it.get("Action", "PUT") for it in update.get("AttributeUpdates", {}).values()]
        adds = re.search(r"\b(SET|ADD)\b", update.get("UpdateExpression", ""), re.IGNORECASE)
        return not adds and set(actions) <= {"DELETE"}

    steps = [step["Update"] for step in request.get("TransactItems", ()) if "Update" in step]
    return any(map(takes_away, steps or [request]))


def _adds_keys_to_a_projection(operation, request, ours, theirs):
    """the reference has a projection return only what it names"""
    if operation != "TransactGetItems" or "error" in ours | theirs:
        return False
    pairs = zip(ours["Responses"], theirs["Responses"], strict=True)
    return all(_without_keys(our.get("Item")) == _without_keys(their.get("Item")) for our, their in pairs)


def _without_keys(item):
    return {name: value for name, value in (item or {}).items() if name not in ("pk", "sk")}


def _invents_an_old_item(operation, request, ours, theirs):
    """the reference returns no old attributes of an item that did not exist"""
    is_asked = operation == "UpdateItem" and request.get("ReturnValues") == "ALL_OLD"
    is_only_a_key = "Attributes" in theirs and not _without_keys(theirs["Attributes"])
    return is_asked and is_only_a_key and not {"error", "Attributes"} & ours.keys()


def _returns_a_whole_list(operation, request, ours, theirs):
    """the recordings return only the updated elements of a list"""
    is_asked = request.get("ReturnValues", "").startswith("UPDATED") and "error" not in ours | theirs
    our, their = (answer.get("Attributes", {}) for answer in (ours, theirs))
    differing = [name for name in our | their if our.get(name) != their.get(name)]
    expression = request.get("UpdateExpression", "")
    return is_asked and differing and all(re.search(rf"\b{name}\S*\[", expression) for name in differing)


def _pages_otherwise(operation, request, ours, theirs):
    """the reference needs no last key on the last page, which a query for one whole key is"""
    if "pages" not in ours or "pages" not in theirs:
        return False
    our, their = ours["pages"], theirs["pages"]
    first = {name: part for name, part in their[0].items() if name != "LastEvaluatedKey"}
    return our == [first] and first["ScannedCount"] == 1 and not _count({"pages": their[1:]})


def _finds_nothing_in_what_is_absent(operation, request, ours, theirs):
    """the recordings let no absent attribute pass NOT_CONTAINS"""
    is_stricter = ours.get("error") == "ConditionalCheckFailedException" or _count(ours) < _count(theirs)
    return "NOT_CONTAINS" in json.dumps(request) and is_stricter


def _count(answer):
    return answer.get("count", 0) + sum(page["Count"] for page in answer.get("pages", ()))


def _reads_a_local_index_as_a_global_one(operation, request, ours, theirs):
    """the reference has a local index fetch what it does not project, and counts its capacity apart"""
    if request.get("IndexName") != "local" or "error" in ours | theirs:
        return False
    names = {"ProjectionExpression", "AttributesToGet", "FilterExpression", "ScanFilter", "QueryFilter"}
    may_fetch = names & request.keys() or request.get("Select") == "ALL_ATTRIBUTES"
    is_alike = ours["items"] == theirs["items"] and request.get("ReturnConsumedCapacity") == "INDEXES"
    return ours["scanned"] == theirs["scanned"] and (may_fetch or is_alike)


def _names_other_faults(operation, request, ours, theirs):
    """a transaction has a bad key and another fault, and the reference does not say which are named"""
    faults = [at for at, reason in enumerate(ours.get("reasons", ())) if reason["Code"] != "None"]
    return "error" in theirs and faults and _has_a_bad_key(request["TransactItems"][faults[0]])


def _has_a_bad_key(step):
    [action] = step.values()
    table = TABLES[action["TableName"]]
    types = {it["AttributeName"]: it["AttributeType"] for it in table["AttributeDefinitions"]}
    names = {it["AttributeName"] for it in table["KeySchema"]}
    given = action.get("Key") or action.get("Item", {})
    is_mistyped = any(name in types and types[name] not in value for name, value in given.items())
    return is_mistyped or names - given.keys() or ("Key" in action and given.keys() - names)


_RULES = (
    _adds_keys_to_a_projection,
    _invents_an_old_item,
    _returns_a_whole_list,
    _pages_otherwise,
    _finds_nothing_in_what_is_absent,
    _reads_a_local_index_as_a_global_one,
    _names_other_faults,
)
