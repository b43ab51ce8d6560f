"""What nodes use when nobody asks anything."""

import time
from typing import Annotated

from typer import Option

from benchmarks.machine import cpu_s
from benchmarks.options import Seconds
from benchmarks.report import Results, summary
from benchmarks.systems.nodes import nodes

SETTLE_S = 2


def idle(seconds: Seconds = 15, size: Annotated[int, Option("--nodes", min=1)] = 6):
    """CPU time of idle nodes."""
    results = Results("idle")
    with nodes(size) as system:
        time.sleep(SETTLE_S)
        before = {pid: cpu_s([pid]) for pid in system.pids}
        time.sleep(seconds)
        for pid, before_s in before.items():
            results.add("node", {"percent": 100 * (cpu_s([pid]) - before_s) / seconds})
    busiest = max(results.values("node", "percent"))
    summary([(f"Percent of a core, busiest of {size} idle nodes", busiest)])
