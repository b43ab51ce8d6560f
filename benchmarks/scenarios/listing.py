"""What a page of keys costs among few keys and among many."""

import statistics
import time
from contextlib import ExitStack
from itertools import product
from random import Random

from benchmarks.datasets import key_name
from benchmarks.machine import BUILD, BenchmarkError
from benchmarks.options import Cache, Keys, Rounds
from benchmarks.report import TARGET_COLUMNS, Results, at_most, table
from benchmarks.systems.nodes import nodes_holding

FEW = 10_000
PAGE = 20
PAGES = 200


def listing(keys: Keys = 10_000_000, rounds: Rounds = 3, cache: Cache = BUILD):
    """Pages of 20 keys with their values, from random places and in both directions."""
    results, rng = Results("listing"), Random(0)
    with ExitStack() as stack:
        systems = {count: stack.enter_context(nodes_holding(count, cache)) for count in (FEW, keys)}
        for _, count in product(range(rounds), systems):
            times_s = [_timed_page(systems[count].cluster[0].http, rng, count) for _ in range(PAGES)]
            results.add(f"{count:,} keys", {"p50_ms": 1000 * statistics.median(times_s)})
    table(["Among", "p50 ms"], ([case, results.spread(case, "p50_ms")] for case in results.cases))
    ratio = results.ratio(f"{keys:,} keys", f"{FEW:,} keys", "p50_ms")
    table(TARGET_COLUMNS, [at_most(f"A page among {keys:,} keys over one among {FEW:,}", ratio, 2)])


def _timed_page(http, rng, count):
    first = rng.randrange(count - PAGE)
    expected = [key_name(index) for index in range(first, first + PAGE)]
    query = {"start": expected[0]}
    if rng.random() < 0.5:
        query, expected = {"end": key_name(first + PAGE), "order": "desc"}, expected[::-1]
    started = time.perf_counter()
    page = http.get("/v1/keys", params={**query, "limit": PAGE, "values": "true"})
    took_s = time.perf_counter() - started
    if page.json().get("keys") != expected:
        raise BenchmarkError(f"the page for {query} is wrong: {page.text[:300]}")
    return took_s
