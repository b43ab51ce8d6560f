"""Runs real nodes under faults, prints what happened, and exits 1 if a guarantee or a bound was broken."""

import argparse
import random
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.chaos import atomics, founding, hot_keys, outages, random_run, snapshots
from tests.chaos.audit import audit
from tests.support.processes import Cluster

REQUEST_S_MAX = 0.5
ATOMIC_S_MAX = 1.0
DETECTION_S_MAX = 5.0
ORPHAN_S_MAX = 2.0
RESTART_S_MAX = 5.0
KILLS = 20
FOUNDINGS = 50


def random_faults(cluster, options):
    print(f"seed {options.seed}")
    outcome = random_run.run(cluster, options.seed, options.seconds)
    print("faults:", ", ".join(f"{count} {kind}" for kind, count in outcome.faults.most_common()))
    print(f"requests: {len(outcome.history.ops)}, of which {outcome.requests_failed} got 503 or no answer")
    print(f"writes acknowledged: {outcome.history.writes_acknowledged}")
    print(f"writes lost: {outcome.writes_lost}")
    ends = [call.end for call in outcome.atomic_history.calls]
    print(f"calls checked for their order: {len(ends)}, of which {ends.count(float('inf'))} are open")
    with (cluster.root / "history.txt").open("w") as history:
        history.writelines(f"{op} based on {op.based_on}\n" for op in outcome.history.ops)
    return outcome.violations


def frozen_zone(cluster, _options):
    load = outages.freeze_zone(cluster, "a", frozen_s=20)
    print(f"requests: {len(load.history.ops)}, of which {len(load.failures)} failed")
    print(f"slowest request: {load.slowest_s * 1000:.0f} ms")
    slow = [f"slow: a request took over {REQUEST_S_MAX} s"] if load.slowest_s > REQUEST_S_MAX else []
    return load.failures + slow + audit(load, {node.name: node.url for node in cluster})


def detection(cluster, _options):
    slow = []
    for victim in cluster:
        for fault, time_s in outages.detection_times_s(cluster, victim).items():
            print(f"{fault} {victim.name}: down on every other node after {time_s:.1f} s")
            if time_s > DETECTION_S_MAX:
                slow.append(f"slow: {fault} {victim.name} went unnoticed for over {DETECTION_S_MAX} s")
    return slow


def silent_owner(cluster, _options):
    found = []
    for fault in ("kill", "freeze"):
        outcome = atomics.beside_a_silent_owner(cluster, fault, seconds=5)
        print(f"{fault}: {outcome.calls} calls, the slowest {outcome.slowest_s * 1000:.0f} ms; ", end="")
        last_s = max(outcome.open_after_s, default=0)
        print(f"{len(outcome.open_after_s)} left open, the last begun {last_s:.2f} s after the fault")
        found += outcome.violations
        if max(outcome.slowest_s, last_s) > ATOMIC_S_MAX:
            found.append(f"slow: atomic operations waited for an owner after its {fault}")
    return found


def locks(cluster, options):
    outcome = atomics.contend_for_a_lock(cluster, options.seed, options.seconds)
    print(f"grants: {outcome.grants}; faults: {dict(outcome.faults)}")
    print(f"longest time without a holder: {outcome.longest_gap_s:.1f} s, with a ttl of {atomics.TTL_S} s")
    is_slow = outcome.longest_gap_s > atomics.TTL_S + 2
    return outcome.violations + ["slow: the lock stayed free too long"] * is_slow


def transactions(cluster, options):
    turns = hot_keys.contend(cluster, seconds=10)
    least, most = min(turns.by_client), max(turns.by_client)
    print(
        f"{hot_keys.CLIENTS} clients on two keys got {dict(turns.statuses)}, each {least} to {most} answers"
    )
    print(f"slowest transaction: {turns.slowest_s * 1000:.0f} ms")
    times_s, totals = zip(*hot_keys.kill_coordinators(cluster, options.seed, KILLS), strict=True)
    print(
        "seconds from each kill until the keys were read and written:",
        *(f"{it:.2f}" for it in sorted(times_s)),
    )
    checks = {
        "unavailable: a transaction failed with no fault": turns.statuses.keys() != {200},
        "starved: a client got under half the turns of another": least < most / 2,
        "slow: a dead coordinator kept its keys too long": max(times_s) > ORPHAN_S_MAX,
        "torn: a kill left half a transfer": any(totals),
    }
    return [line for line, is_broken in checks.items() if is_broken]


def snapshots_and_exports(cluster, options):
    counts, violations = snapshots.in_every_condition(cluster, options.seed)
    print(dict(counts))
    return violations


def foundings(cluster, options):
    faults, found = Counter(), []
    for seed in range(options.seed, options.seed + FOUNDINGS):
        ids, its_faults = founding.found_under_faults(cluster.root / str(seed), seed, sys.exit)
        faults.update(its_faults)
        found += [f"split: seed {seed} made {len(ids)} clusters"] * (len(ids) != 1)
        shutil.rmtree(cluster.root / str(seed))
    print(f"{FOUNDINGS} foundings, with these faults: {dict(faults)}")
    return found


def hosts(cluster, options):
    load, restarts_s, violations = outages.kill_members_and_a_host(cluster.root, options.seed)
    print(f"seconds until a killed member was ready again: {min(restarts_s):.2f} to {max(restarts_s):.2f}")
    print(f"requests to the other hosts: {len(load.history.ops)}, of which {len(load.failures)} failed")
    return violations + load.failures + ["slow: a member came back late"] * (max(restarts_s) > RESTART_S_MAX)


# Each with the size and the flags of its cluster.
SCENARIOS = {
    "random": (random_faults, 5, random_run.FLAGS),
    "frozen-zone": (frozen_zone, 6, ()),
    "detection": (detection, 6, ()),
    "silent-owner": (silent_owner, 3, ()),
    "transactions": (transactions, 3, ()),
    "snapshots": (snapshots_and_exports, 6, ()),
    "hosts": (hosts, 0, ()),
    "founding": (foundings, 0, ()),
    "locks": (locks, 3, ("--tombstone-grace", "0", "--request-timeout", "500ms")),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("scenario", nargs="?", choices=SCENARIOS, default="random")
    parser.add_argument("--seconds", type=float, default=120, help="length of a random run (default: 120)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="repeats its faults")
    options = parser.parse_args()
    root = Path(tempfile.mkdtemp(prefix="kvstore-chaos-"))
    print(f"logs and data are in {root}, and stay there if the run fails")
    scenario, size, flags = SCENARIOS[options.scenario]
    with Cluster(root, size, flags, memcached=True) as cluster:
        violations = scenario(cluster, options)
        print(f"violations: {len(violations)}", *violations, sep="\n")
    if violations:
        sys.exit(1)
    shutil.rmtree(root)


main()
