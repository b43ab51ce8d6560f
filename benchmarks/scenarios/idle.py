"""What members use when nobody asks anything."""

import time
from statistics import median
from typing import Annotated

import psutil
from typer import Option

from benchmarks.machine import cpu_s, scratch
from benchmarks.options import Seconds
from benchmarks.report import table
from tests.support.hosts import hosts_of, pids_of

SETTLE_S = 8
HOSTS = 3
MIB = 1 << 20


def idle(
    seconds: Seconds = 30,
    processes: Annotated[list[int], Option(min=1, help="The members of each host.")] = (1, 4, 8),
):
    """CPU time and memory of a member of three idle hosts."""
    columns = ["Members", "Percent of a core", "The busiest", "Resident MiB", "Without shared pages"]
    table(columns, [_measured(count, seconds) for count in processes])


def _measured(processes, seconds):
    with scratch() as root, hosts_of(root, HOSTS, processes, vnodes=128) as hosts:
        time.sleep(SETTLE_S)
        before = {pid: cpu_s([pid]) for host in hosts for pid in pids_of(host).values()}
        time.sleep(seconds)
        percents = [100 * (cpu_s([pid]) - before_s) / seconds for pid, before_s in before.items()]
        memory = [psutil.Process(pid).memory_full_info() for pid in before]
    resident, own = (median(getattr(it, kind) for it in memory) / MIB for kind in ("rss", "uss"))
    return [len(before), median(percents), max(percents), resident, own]
