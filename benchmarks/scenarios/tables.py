"""What queries and indexes cost as a table grows."""

import time
from contextlib import ExitStack, closing
from itertools import product
from typing import Annotated

from typer import Option

from benchmarks.load import PUT, WARM_UP_S
from benchmarks.machine import BUILD, BenchmarkError, peak_rss_mib, require
from benchmarks.options import Cache, Rounds, Seconds
from benchmarks.report import LOAD_COLUMNS, Results, summary, table
from benchmarks.systems.tables import INDEX, TABLE, Shape, nodes_with_table, sending
from kvstore.model.limits import RATE_MAX
from tests.support.dynamodb import S, Wire, all_pages, attribute_definitions, index
from tests.support.processes import wait_until

SMALL, WIDE, LARGE = Shape(1, 1000, has_index=True), Shape(1, 200_000), Shape(1000, 1000, has_index=True)
QUERIED = 10
KEY = {"pk": S("@group"), "sk": S("@key")}
WAIT_S_MAX = 1800
SAMPLE_S = 0.2


def queries(seconds: Seconds = 1, rounds: Rounds = 5, cache: Cache = BUILD):
    """One client asks for 10 items from a random place. Each table has a cluster of its own."""
    require("wrk")
    results = Results("queries")
    cases = {
        "Table of 1,000": (SMALL, None),
        "Partition of 200,000": (WIDE, None),
        "Table of a million": (LARGE, None),
        "Index of 1,000": (SMALL, INDEX),
        "Index of a million": (LARGE, INDEX),
    }
    with ExitStack() as stack:
        systems = {it: stack.enter_context(nodes_with_table(cache, it)) for it in (SMALL, WIDE, LARGE)}
        for _, (case, (shape, index_name)) in product(range(rounds), cases.items()):
            workload = _on(shape, "Query", _query(index_name)).but(keys=shape.size - QUERIED, connections=1)
            results.add(case, systems[shape].measure(workload, seconds))
    table(["Query", *LOAD_COLUMNS], ([case, *results.load_cells(case)] for case in cases))
    small, wide, large, small_index, large_index = cases
    pairs = [(wide, small), (large, small), (large_index, small_index)]
    summary(
        (f"{case} over {base.lower()}, median time", results.ratio(case, base, "p50_ms"))
        for case, base in pairs
    )


def _on(shape, operation, request):
    return sending(operation, **request).but(keys=shape.size, groups=shape.groups)


def _query(index_name):
    return {
        "TableName": TABLE,
        "KeyConditionExpression": f"{'colour' if index_name else 'pk'} = :group AND sk >= :key",
        "ExpressionAttributeValues": {":group": S("@group"), ":key": S("@key")},
        "Limit": QUERIED,
    } | ({"IndexName": index_name} if index_name else {})


def indexed_writes(seconds: Seconds = 2, rounds: Rounds = 5, cache: Cache = BUILD):
    """`UpdateItem` on 100,000 items, with and without an index, beside transactions of two keys."""
    require("wrk")
    results, shape = Results("indexed-writes"), Shape(100, 1000)
    cases = (
        "No index",
        "Index unchanged",
        "Index changed",
        "Two items in a transaction",
        "Two keys in a transaction",
    )
    with (
        nodes_with_table(cache, shape) as plain,
        nodes_with_table(cache, shape._replace(has_index=True)) as indexed,
        nodes_with_table(cache, shape) as transacting,  # Its purges of ledgers must not count for the others.
    ):
        steps = [
            {"Update": _update("other") | {"Key": KEY | {"pk": S(it)}}} for it in ("@group", "other @group")
        ]
        runs = [
            (plain, "UpdateItem", _update("other")),
            (indexed, "UpdateItem", _update("other")),
            (indexed, "UpdateItem", _update("colour")),
            (transacting, "TransactWriteItems", {"TransactItems": steps}),
        ]
        for turn, length_s in enumerate((WARM_UP_S, *[seconds] * rounds)):
            figures = []
            for system, operation, request in runs:
                figures.append(system.measure(_on(shape, operation, request), length_s))
            figures.append(transacting.measure(PUT.but(together=2, has_id=True), length_s))
            for case, its in zip(cases, figures, strict=True) if turn else ():
                results.add(case, its)
    table(["Write", *LOAD_COLUMNS], ([case, *results.load_cells(case)] for case in cases))
    pairs = [(cases[1], cases[0]), (cases[2], cases[3]), (cases[2], cases[4])]
    summary(
        (f"{case} over {base.lower()}, CPU time", results.ratio(case, base, "cpu_us")) for case, base in pairs
    )


def _update(attribute):
    return {
        "TableName": TABLE,
        "Key": KEY,
        "UpdateExpression": "SET #name = :value",
        "ExpressionAttributeNames": {"#name": attribute},
        "ExpressionAttributeValues": {":value": S("@number")},
    }


def index_build(
    items: Annotated[int, Option(min=10_000, help="In the larger table.")] = 100_000, cache: Cache = BUILD
):
    """Add an index under steady writes, and kill its builder halfway; also with a tenth of the items."""
    require("wrk")
    rows = [_built(cache, Shape(count // 100, 100)) for count in (items // 10, items)]
    table(["Items", "Seconds", "Peak memory of a node, MiB", "Writes a second", "Wrong rows"], rows)


def _built(cache, shape):
    def progress(node):
        time.sleep(SAMPLE_S)
        [described] = system.ask("DescribeTable", node)["Table"]["GlobalSecondaryIndexes"]
        return 1 if described["IndexStatus"] == "ACTIVE" else described["BackfillProgress"]

    with nodes_with_table(cache, shape) as system:
        nodes, create = system.cluster.nodes, {"Create": index(INDEX, "colour", projection="KEYS_ONLY")}
        steady = _on(shape, "UpdateItem", _update("colour")).but(connections=6, pause_ms=50)
        with system.loaded(steady, WAIT_S_MAX) as run:
            started, types = time.monotonic(), attribute_definitions({"colour": "S"})
            system.ask("UpdateTable", AttributeDefinitions=types, GlobalSecondaryIndexUpdates=[create])
            wait_until(lambda: progress(0) >= 0.5, WAIT_S_MAX, "half of the build")
            builder = max(nodes, key=lambda node: node.metric("kvstore_items_indexed_total"))
            peak_mib = peak_rss_mib(builder.process.pid)
            system.pids.remove(builder.process.pid)
            builder.kill()
            alive = [at for at, node in enumerate(nodes) if node is not builder]
            wait_until(lambda: progress(alive[0]) == 1, WAIT_S_MAX, "the build to end")
            seconds, rate = time.monotonic() - started, run.interrupt()["rate"]
        peak_mib = max(peak_mib, *map(peak_rss_mib, system.pids))
        with closing(Wire(nodes[alive[0]].url)) as wire:
            held, shown = (_coloured_keys(wire, **it) for it in ({}, {"IndexName": INDEX}))
        if len(held) != shape.items:
            raise BenchmarkError(f"the table has {len(held)} items, not {shape.items}")
        return [
            shape.items,
            seconds,
            peak_mib,
            rate,
            len(set(held) ^ set(shown)) + abs(len(held) - len(shown)),
        ]


def _coloured_keys(wire, **request):
    items = all_pages(wire.Scan, TableName=TABLE, **request)
    return [tuple(item[name]["S"] for name in ("pk", "sk", "colour")) for item in items]


def partition_move(cache: Cache = BUILD):
    """A new node takes the place of another, and so a partition of 200,000 items, with no throttle."""
    with nodes_with_table(cache, WIDE) as system:
        cluster, leaver = system.cluster, system.cluster[0]
        cluster[1].admin("throttle", rate=RATE_MAX).raise_for_status()
        joiner, started = cluster.new_node(zone=leaver.zone).start().wait_ready(), time.monotonic()
        cluster.wait_settled(timeout_s=WAIT_S_MAX)
        cluster[1].admin("leave", name=leaver.name).raise_for_status()
        cluster.wait_settled(cluster.nodes[1:], WAIT_S_MAX)
        received_mib = joiner.metric("kvstore_transfer_received_bytes_total") / (1 << 20)
        peaks = [peak_rss_mib(node.process.pid) for node in cluster.nodes[1:]]
        row = [received_mib, time.monotonic() - started, peaks[-1], max(peaks[:-1])]
    table(["MiB moved", "Seconds", "Joiner's peak MiB", "Other nodes' peak MiB"], [row])
