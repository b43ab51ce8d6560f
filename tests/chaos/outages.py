"""Set pieces: a frozen zone, a lost host, and how soon a failure is noticed."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import httpx

from tests.chaos.audit import audit
from tests.chaos.load import Load
from tests.support.hosts import hosts_of, pids_of, urls_of, wait_for
from tests.support.processes import wait_until


def freeze_zone(cluster, zone, frozen_s):
    """The load that the other zones served before the freeze, during it and after it."""
    frozen = [node for node in cluster if node.zone == zone]
    others = [node for node in cluster if node.zone != zone]
    with Load([node.url for node in others], quorums=[None]) as load:
        load.wait_for_answers(50)
        for node in frozen:
            node.freeze()
        time.sleep(frozen_s)
        for node in frozen:
            _wait_down(node, others)
        load.wait_for_answers(50)
        for node in frozen:
            node.thaw()
        cluster.wait_settled()
    return load


def kill_members_and_a_host(root, seed):
    """Of three hosts of four. Returns the load on the others, the times of restarts, and violations."""
    rng, restarts_s = Random(seed), []
    with hosts_of(root, 3, 4, "--expect", 3, vnodes=128) as (first, _, victim):
        urls = urls_of(first)
        with Load([url for name, url in urls.items() if name not in pids_of(victim)], quorums=[None]) as load:
            for name in rng.choices(sorted(pids_of(victim)), k=8):
                load.wait_for_answers(50)
                pid, killed_at = pids_of(victim)[name], time.monotonic()
                os.kill(pid, signal.SIGKILL)
                wait_until(lambda: pids_of(victim)[name] != pid and _is_ready(urls[name]))  # noqa: B023
                restarts_s.append(time.monotonic() - killed_at)
            for _ in range(3):
                load.wait_for_answers(50)
                victim.kill()
                wait_until(lambda: first.member("h3-4")["health"] == "down")
                load.wait_for_answers(200)
                victim.start()
                wait_for(first, 12)
        return load, restarts_s, audit(load, urls)


def _is_ready(url):
    return httpx.get(f"{url}/readyz", trust_env=False, verify=False).is_success


def detection_times_s(cluster, victim):
    """By fault, how long it took until every other node showed the victim as down."""
    times_s = {}
    for fault, remedy in ((victim.kill, victim.start), (victim.freeze, victim.thaw)):
        started = time.monotonic()
        fault()
        _wait_down(victim, [node for node in cluster if node is not victim])
        times_s[fault.__name__] = time.monotonic() - started
        remedy()
        cluster.wait_settled()
    return times_s


def _wait_down(victim, observers):
    def watch(node):
        wait_until(lambda: node.member(victim.name)["health"] == "down", what=f"{node.name} to notice")

    with ThreadPoolExecutor(len(observers)) as threads:
        list(threads.map(watch, observers))
