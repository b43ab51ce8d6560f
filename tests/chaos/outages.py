"""Two set pieces on six nodes in three zones: a frozen zone, and how soon a failure is noticed."""

import time
from concurrent.futures import ThreadPoolExecutor

from tests.chaos.load import Load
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


def detection_times_s(cluster, victim):
    """By fault, how long it took until every other node showed the victim as down."""
    times_s = {}
    for fault, remedy in ((victim.kill, victim.start), (victim.freeze, victim.thaw)):
        fault()
        started = time.monotonic()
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
