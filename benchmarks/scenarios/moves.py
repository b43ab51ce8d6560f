"""A fourth node joins three. It shares a zone with one of them, so it takes half of the keys."""

import math
import time
from bisect import bisect_left
from enum import StrEnum
from typing import Annotated

from typer import Option

from benchmarks.datasets import VALUE_BYTES, dataset
from benchmarks.load import PUT, Workload
from benchmarks.machine import BUILD, BenchmarkError, peak_rss_mib, require
from benchmarks.options import Cache, Keys, Rounds, Seconds, choices
from benchmarks.report import LOAD_COLUMNS, Results, summary, table
from benchmarks.systems.nodes import nodes_holding
from kvstore.model.limits import RATE_MAX
from tests.support.processes import wait_until

RECEIVED = "kvstore_transfer_received_bytes_total"
BULK_METHODS = ("root", "sums", "fetch", "absorb")
MOVE_S_MAX = 900
SAMPLE_S = 0.2
KILL_AT = 0.6


class Part(StrEnum):
    LATENCY = "latency"
    SPEED = "speed"
    THROTTLE = "throttle"


def moves(
    part: Annotated[list[Part], choices("--part", "What to measure")] = tuple(Part),
    seconds: Seconds = 4,
    rounds: Rounds = 1,
    keys: Keys = 1_000_000,
    large_keys: Keys = 3_000_000,
    window_s: Annotated[int, Option(min=1, help="The span over which the throttle is checked.")] = 10,
    cache: Cache = BUILD,
):
    """What a join costs clients, how fast it goes, and how it keeps to its throttle and resumes."""
    require("wrk")
    results, rows = Results("moves"), []
    for count in (keys, large_keys) if Part.SPEED in part else (keys,):
        dataset(cache, count)
    for _ in range(rounds):
        if Part.LATENCY in part:
            _latency(results, cache, keys, seconds)
        if Part.SPEED in part:
            results.add("small", _unthrottled(cache, keys))
            results.add("large", _unthrottled(cache, large_keys))
            with nodes_holding(keys, cache) as system:
                results.add("PUT", system.measure(PUT, seconds))
        if Part.THROTTLE in part:
            results.add("throttled", _throttled_and_killed(cache, keys, window_s))
    if Part.LATENCY in part:
        loads = ("Full load", "Half load", "Half load during a move")
        table(["Clients", *LOAD_COLUMNS], ([case, *results.load_cells(case)] for case in loads))
        print(f"\nThe move took {results.spread(loads[2], 'seconds')} s.")
        rows.append(("MiB a second", results.median(loads[2], "mib_per_s")))
        rows.append(("p99 with a move over p99 without", results.ratio(loads[2], loads[1], "p99_ms")))
    if Part.SPEED in part:
        names = ("records", "mib", "seconds", "rate", "rss_mib")
        table(
            ["Records moved", "MiB", "Seconds", "Records a second", "Joiner's peak MiB"],
            ([results.median(case, name) for name in names] for case in ("small", "large")),
        )
        rows += [
            ("Records moved a second over the PUT rate", results.ratio("small", "PUT", "rate")),
            ("Bytes sent over bytes that the joiner holds", results.median("small", "sent")),
        ]
    if Part.THROTTLE in part:
        fastest, slowest, again = (results.values("throttled", n) for n in ("fastest", "slowest", "again"))
        rows += [
            (f"Fastest {window_s} s over the throttle", max(fastest)),
            (f"Slowest {window_s} s over the throttle", min(slowest)),
            ("Percent fetched again after `kill -9` at 60%", max(again)),
        ]
    summary(rows)


def _latency(results, cache, keys, seconds):
    workload = Workload(reads=0.5, keys=keys)
    with nodes_holding(keys, cache) as system:
        full, workload = system.at_half_load(workload, seconds)
        results.add("Full load", full)
        joiner = _join(system)
        started = time.monotonic()
        with system.loaded(workload, MOVE_S_MAX) as run:
            _wait_moved(joiner)
            moved_s = time.monotonic() - started
            results.add(
                "Half load during a move",
                run.interrupt()
                | {"seconds": moved_s, "mib_per_s": joiner.metric(RECEIVED) / moved_s / (1 << 20)},
            )
    # As long a run from the same state, so that both meet as many compactions and repair rounds.
    with nodes_holding(keys, cache) as system:
        system.measure(workload.but(pause_ms=0), seconds)
        results.add("Half load", system.measure(workload, math.ceil(moved_s)))


def _unthrottled(cache, keys):
    with nodes_holding(keys, cache) as system:
        _throttle(system, RATE_MAX)
        sent_before = system.sent_bytes(BULK_METHODS)
        joiner = _join(system)
        started, records_before = time.monotonic(), joiner.metric("kvstore_keys")
        _wait_moved(joiner)
        seconds = time.monotonic() - started
        system.cluster.wait_settled(timeout_s=MOVE_S_MAX)
        held = joiner.member(joiner.name)
        return {
            "records": held["keys"],
            "mib": held["bytes"] / (1 << 20),
            "seconds": seconds,
            "rate": (held["keys"] - records_before) / seconds,
            "sent": (system.sent_bytes(BULK_METHODS) - sent_before) / held["bytes"],
            "rss_mib": peak_rss_mib(joiner.process.pid),
        }


def _throttled_and_killed(cache, keys, window_s):
    with nodes_holding(keys, cache) as system:
        source = system.cluster[0]
        total = source.member(source.name)["bytes"] / 2
        rate = max(VALUE_BYTES, int(total * KILL_AT / (1.5 * window_s)))  # Several windows before the kill.
        _throttle(system, rate)
        sent_before = system.sent_bytes(["fetch"])
        joiner = _join(system)
        samples = [(time.monotonic(), sent_before)]

        def time_to_kill():
            time.sleep(SAMPLE_S)
            sent = system.sent_bytes(["fetch"])  # By the sources, so the throttle does not judge itself.
            samples.append((time.monotonic(), sent))
            received = joiner.metric(RECEIVED)
            return received if received >= total * KILL_AT else None

        received = wait_until(time_to_kill, MOVE_S_MAX, "the move to advance")
        joiner.kill()
        joiner.start()
        wait_until(lambda: joiner.metric(RECEIVED), what="the move to resume")
        _throttle(system, RATE_MAX)
        _wait_moved(joiner)
        held = joiner.member(joiner.name)["bytes"]
        # What arrived between the last sample and the kill is not counted, so this may fall just below 0.
        again = max(0, received + joiner.metric(RECEIVED) - held)
        if not (rates := list(_window_rates(samples, window_s))):
            raise BenchmarkError("the move was over within one window; raise --keys")
        return {"fastest": max(rates) / rate, "slowest": min(rates) / rate, "again": 100 * again / held}


def _window_rates(samples, window_s):
    for start, before in samples:
        if (index := bisect_left(samples, (start + window_s,))) < len(samples):
            end, after = samples[index]
            yield (after - before) / (end - start)


def _throttle(system, rate):
    system.cluster[0].admin("throttle", rate=rate).raise_for_status()


def _join(system):
    """Returns once records flow, so that the start of a process is no part of any figure."""
    joiner = system.cluster.new_node().start()
    wait_until(lambda: joiner.metric(RECEIVED), what="the move to begin")
    return joiner


def _wait_moved(joiner):
    def moved():
        time.sleep(SAMPLE_S)  # A scrape costs the node time.
        return not joiner.metric("kvstore_move_running")

    wait_until(moved, MOVE_S_MAX, "the move to end")
