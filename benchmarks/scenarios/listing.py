"""What a page of keys costs among few keys and among many."""

import statistics
import time
from contextlib import ExitStack
from itertools import product
from random import Random

from benchmarks.datasets import empty_page_cache, fill_page_cache, key_name
from benchmarks.machine import BUILD, BenchmarkError
from benchmarks.options import Cache, Keys, Rounds
from benchmarks.report import Results, summary, table
from benchmarks.systems.nodes import nodes_holding

FEW = 10_000
PAGE = 20
PAGES = 200
# Each with whether it asks for values, and what is done to the system's cache first.
KINDS = {
    "keys": (False, fill_page_cache),
    "values": (True, fill_page_cache),
    "keys, page cache emptied": (False, empty_page_cache),
    "values, page cache emptied": (True, empty_page_cache),
}


def listing(keys: Keys = 10_000_000, rounds: Rounds = 3, cache: Cache = BUILD):
    """Pages of 20 keys, from random places and in both directions."""
    results, rng = Results("listing"), Random(0)
    with ExitStack() as stack:
        systems = {count: stack.enter_context(nodes_holding(count, cache)) for count in (FEW, keys)}
        for _, kind, count in product(range(rounds), KINDS, systems):
            values, prepare = KINDS[kind]
            prepare(systems[count].directory)
            times_s = [_timed_page(systems[count].cluster[0].http, rng, count, values) for _ in range(PAGES)]
            results.add(f"{kind} among {count:,}", {"p50_ms": 1000 * statistics.median(times_s)})
    table(["A page of", "p50 ms"], ([case, results.spread(case, "p50_ms")] for case in results.cases))
    cases = [(f"{kind} among {keys:,}", f"{kind} among {FEW:,}") for kind in KINDS]
    summary((" over ".join(pair), results.ratio(*pair, "p50_ms")) for pair in cases)


def _timed_page(http, rng, count, values):
    first = rng.randrange(count - PAGE)
    expected = [key_name(index) for index in range(first, first + PAGE)]
    query = {"start": expected[0]}
    if rng.random() < 0.5:
        query, expected = {"end": key_name(first + PAGE), "order": "desc"}, expected[::-1]
    started = time.perf_counter()
    page = http.get("/v1/keys", params={**query, "limit": PAGE, "values": values})
    took_s = time.perf_counter() - started
    if page.json().get("keys") != expected:
        raise BenchmarkError(f"the page for {query} is wrong: {page.text[:300]}")
    return took_s
