"""Sends the same generated requests to kvstore and to dynoxide, and prints where the answers differ.

Where the order of items is a store's own affair, all pages are read and sorted before they are compared.
"""

import argparse
import json
import signal
import socket
import subprocess
import sys
from collections import Counter
from contextlib import closing, contextmanager, suppress
from decimal import Decimal
from random import Random

import kvstore.testing
from tests.dynamodb.differences import explanation_for
from tests.dynamodb.generated import TABLES, Generator
from tests.support.dynamodb import Failed, Wire, all_pages
from tests.support.processes import free_port, wait_until

PAGES_MAX = 100
WRITES = ("PutItem", "UpdateItem", "DeleteItem", "BatchWriteItem", "TransactWriteItems")


def answer_of(wire, operation, request):
    try:
        if operation in ("Query", "Scan"):
            return normalized(_pages(wire, operation, request))
        answer = normalized(wire.call(operation, request))
    except Failed as failure:
        reasons = [
            {"Code": it["Code"], "Item": it.get("Item")} for it in failure.body.get("CancellationReasons", ())
        ]
        return normalized(
            {
                "error": failure.kind,
                "Item": failure.body.get("Item"),
                "reasons": reasons,
                "message": failure.message,
            }
        )
    if operation == "BatchGetItem":
        answer["Responses"] = {table: _sorted(items) for table, items in answer["Responses"].items()}
    return answer


def _pages(wire, operation, request):
    pages = [wire.call(operation, request)]
    while "LastEvaluatedKey" in pages[-1]:
        if len(pages) == PAGES_MAX or pages[-2:-1] == pages[-1:]:
            return {"pages": pages[:1], "is_endless": True}
        pages.append(wire.call(operation, request | {"ExclusiveStartKey": pages[-1]["LastEvaluatedKey"]}))
    if operation == "Query" and "IndexName" not in request:
        return {"pages": pages}
    items = normalized([item for page in pages for item in page.get("Items", ())])
    sort_key = (
        {"all": "gn", "some": "gb", "local": "gs"}.get(request.get("IndexName"))
        if operation == "Query"
        else None
    )
    return {
        "items": _sorted(items),
        "order": [item.get(sort_key) for item in items] if "ProjectionExpression" not in request else None,
        "count": sum(page["Count"] for page in pages),
        "scanned": [page["ScannedCount"] for page in pages],
        "capacity": pages[0].get("ConsumedCapacity") if len(pages) == 1 else None,
    }


def _sorted(things):
    return sorted(things, key=lambda it: json.dumps(it, sort_keys=True))


def normalized(answer):
    """Sets have no order, and estimates of a size are left out."""
    if isinstance(answer, list):
        return list(map(normalized, answer))
    if not isinstance(answer, dict):
        return answer
    result = {name: normalized(part) for name, part in answer.items() if name != "SizeEstimateRangeGB"}
    for name in {"SS", "NS", "BS", "ConsumedCapacity"}.intersection(result):
        if isinstance(result[name], list):
            result[name] = sorted(result[name], key=Decimal) if name == "NS" else _sorted(result[name])
    return result


def _contents(wire):
    return {table: _sorted(normalized(all_pages(wire.Scan, TableName=table))) for table in TABLES}


def _make_equal(ours, theirs):
    """After a write that only one store took, so that one difference is not counted again and again."""
    held, wanted = _contents(theirs), _contents(ours)
    for table, definition in TABLES.items():
        for item in held[table]:
            if item not in wanted[table]:
                key = {it["AttributeName"]: item[it["AttributeName"]] for it in definition["KeySchema"]}
                theirs.DeleteItem(TableName=table, Key=key)
        for item in wanted[table]:
            if item not in held[table]:
                theirs.PutItem(TableName=table, Item=item)


def compare(ours, theirs, seed, count):
    for definition in TABLES.values():
        ours.CreateTable(**definition)
        theirs.CreateTable(**definition)
    generator, outcomes = Generator(Random(seed)), Counter()
    for number in range(count):
        operation, request = generator.request()
        answers = [answer_of(wire, operation, request) for wire in (ours, theirs)]
        first, second = ({name: it for name, it in answer.items() if name != "message"} for answer in answers)
        if first == second and operation in WRITES and "error" not in first:
            first, second = answers = [
                {"stored": _written(wire, operation, request)} for wire in (ours, theirs)
            ]
        if first == second:
            outcomes[f"agreed on {first.get('error', 'a result')}"] += 1
            continue
        has_run = first.get("error") in (None, "TransactionCanceledException")
        misses_an_item = has_run and {} in _written(ours, operation, request)
        explanation = explanation_for(operation, request, *answers, misses_an_item=misses_an_item)
        outcomes[f"differed, since {explanation}" if explanation else "UNEXPLAINED"] += 1
        if not explanation:
            print(
                json.dumps(
                    {"number": number, operation: request, "kvstore": answers[0], "dynoxide": answers[1]}
                )
            )
        if operation in WRITES:
            _make_equal(ours, theirs)
    outcomes["UNEXPLAINED"] += _contents(ours) != _contents(theirs)
    return outcomes


def _written(wire, operation, request):
    """The items that updates have left."""
    steps = [step["Update"] for step in request.get("TransactItems", ()) if "Update" in step]
    updates = [request] if operation == "UpdateItem" else steps
    return [answer_of(wire, "GetItem", {"TableName": it["TableName"], "Key": it["Key"]}) for it in updates]


@contextmanager
def dynoxide(program):
    def is_listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    port = free_port()
    with subprocess.Popen([program, "--host", "127.0.0.1", "--port", str(port), "--log", "quiet"]) as process:
        try:
            wait_until(is_listening)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.dynamodb.compare", description=__doc__)
    parser.add_argument("dynoxide", help="the program")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--nodes", type=int, default=3)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that dynoxide is ended too.
    with (
        kvstore.testing.cluster(options.nodes) as cluster,
        dynoxide(options.dynoxide) as url,
        closing(Wire(cluster.url)) as ours,
        closing(Wire(url)) as theirs,
    ):
        outcomes = compare(ours, theirs, options.seed, options.requests)
    for outcome, count in outcomes.most_common():
        print(f"{count:7,}  {outcome}")
    return bool(outcomes["UNEXPLAINED"])


if __name__ == "__main__":
    sys.exit(main())
