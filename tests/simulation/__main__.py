"""Runs many seeds, or replays one with its faults and the nodes' logs."""

import argparse
import logging
import os
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.random_run import Outcome, RandomRun


def attempt(seed):
    run = RandomRun(seed)
    try:
        return run.run()
    except Exception:
        return Outcome([traceback.format_exc()], run.faults, 0, 0, 0, 0)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes to run them in")
    parser.add_argument("--replay", type=int, metavar="SEED")
    options = parser.parse_args()
    if options.replay is not None:
        logging.basicConfig(level=logging.INFO, format="%(message)s")
        outcome = attempt(options.replay)
        print(*outcome.faults, *outcome.violations, sep="\n")
        return bool(outcome.violations)
    totals = Counter(seeds=options.seeds, failed=0)
    seeds = range(options.first, options.first + options.seeds)
    with ProcessPoolExecutor(options.jobs, initializer=logging.disable) as pool:
        for seed, outcome in zip(seeds, pool.map(attempt, seeds, chunksize=10), strict=True):
            if outcome.violations:
                print(
                    f"seed {seed} failed (see it with --replay {seed}): {outcome.violations[0][-900:]}",
                    flush=True,
                )
            totals.update(
                failed=bool(outcome.violations),
                faults=len(outcome.faults),
                epochs=outcome.epochs,
                writes_acknowledged=outcome.writes_acknowledged,
                records_purged=outcome.purged,
            )
    print(", ".join(f"{name.replace('_', ' ')}: {count:,}" for name, count in totals.items()))
    return bool(totals["failed"])


if __name__ == "__main__":
    sys.exit(main())
