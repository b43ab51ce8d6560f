"""Runs many seeds, or replays one with its faults and the nodes' logs."""

import argparse
import gc
import logging
import os
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

from tests.simulation.random_run import Outcome, RandomRun


def attempt(settings, seed):
    run = RandomRun(seed, **settings)
    try:
        return run.run()
    except Exception:
        return Outcome([f"crashed: {traceback.format_exc()}"], run.faults)


def prepare_worker():
    logging.disable()
    gc.freeze()
    gc.set_threshold(200_000, 1, 1)


def replay(settings, seed):
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    outcome = attempt(settings, seed)
    print(*outcome.faults, *outcome.violations, sep="\n")
    return bool(outcome.violations)


def run_batch(settings, seeds, jobs):
    totals, paths = Counter(seeds=len(seeds), failed=0), Counter()
    with ProcessPoolExecutor(jobs, get_context("fork"), prepare_worker) as pool:
        for seed, outcome in zip(
            seeds, pool.map(partial(attempt, settings), seeds, chunksize=10), strict=True
        ):
            if outcome.violations:
                found = outcome.violations[0]
                shown = found if len(found) < 600 else f"{found[:200]} ... {found[-400:]}"
                print(f"seed {seed} failed (see it with --replay {seed}): {shown}", flush=True)
            totals.update(
                failed=bool(outcome.violations),
                faults=len(outcome.faults),
                epochs=outcome.epochs,
                writes_acknowledged=outcome.writes_acknowledged,
            )
            paths.update({path: bool(count) for path, count in outcome.paths.items()})
    print(", ".join(f"{name.replace('_', ' ')}: {count:,}" for name, count in totals.items()))
    print("seeds that reached each rare path:")
    for path, count in paths.most_common():
        print(f"{count or 'NONE':>8}  {path}")
    return bool(totals["failed"])


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes to run them in")
    parser.add_argument("--replay", type=int, metavar="SEED")
    parser.add_argument(
        "--only-tables", action="store_true", help="run only the clients of tables and snapshots"
    )
    options = parser.parse_args()
    settings = {"only_tables": options.only_tables}
    if options.replay is not None:
        return replay(settings, options.replay)
    return run_batch(settings, range(options.first, options.first + options.seeds), options.jobs)


if __name__ == "__main__":
    sys.exit(main())
