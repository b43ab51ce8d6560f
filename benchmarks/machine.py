"""Programs, scratch space, and what processes use."""

import os
import platform
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

BUILD = Path("build/bench")
PACKAGES = {
    "wrk": "Debian's wrk",
    "h2load": "Debian's nghttp2-client",
    "etcd": "etcd 3.5, or name it with --etcd",
    "memcached": "Debian's memcached",
    "garage": "conda-forge's garage",
}
# These variables could change a peer's settings, or point it at a real cluster.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("ETCD", "GARAGE"))}

PATHS = {}  # Programs that a flag has named.

QUIET_SAMPLE_S = 0.2
QUIET_SHARE = 0.06  # Of a core, for each process.
QUIET_S_MAX = 10


class BenchmarkError(Exception):
    """A run cannot give a true figure. The message says why."""


def path_of(program):
    return PATHS.get(program, program)


def installed(program, needed_for):
    if not (found := shutil.which(path_of(program))):
        print(f"Skipping {needed_for}: {program} is not on PATH; install {PACKAGES[program]}.")
    return bool(found)


def require(program):
    if not shutil.which(program):
        raise BenchmarkError(f"{program} is not on PATH; install {PACKAGES[program]}")


def describe(programs):
    """The hardware and the versions, to stand above the figures."""
    memory_gib = psutil.virtual_memory().total / (1 << 30)
    parts = [
        f"{len(os.sched_getaffinity(0))} {platform.machine()} cores, {memory_gib:.0f} GiB",
        f"Python {platform.python_version()}",
    ]
    for program in programs:
        done = subprocess.run(
            [path_of(program), "--version"], capture_output=True, text=True, env=ENVIRONMENT
        )
        parts.append(done.stdout.splitlines()[0].partition(" [")[0])
    print("; ".join(parts), flush=True)


@contextmanager
def scratch(parent=BUILD):
    """Not under /tmp by default, which may be in memory, where a sync costs nothing."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix="run-") as path:
        yield Path(path).resolve()


@contextmanager
def running(command, **options):
    with subprocess.Popen(list(map(str, command)), **{"env": ENVIRONMENT, **options}) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def server(command, log_path):
    with log_path.open("wb") as log, running(command, stdout=log, stderr=log) as process:
        try:
            yield process
        except Exception as error:
            if process.poll() is not None:
                error.add_note(f"{command[0]} has exited:\n{log_path.read_text()[-2000:]}")
            raise


def cpu_s(pids):
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


def cpu_s_once_quiet(pids):
    """Work that outlasts a run, such as third copies, must count against it and not slow the next one."""
    used_s = cpu_s(pids)
    for _ in range(round(QUIET_S_MAX / QUIET_SAMPLE_S)):
        time.sleep(QUIET_SAMPLE_S)
        before_s, used_s = used_s, cpu_s(pids)
        if used_s - before_s < QUIET_SHARE * QUIET_SAMPLE_S * len(pids):
            break
    return used_s


def peak_rss_mib(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def rss_mib(pid):
    return psutil.Process(pid).memory_info().rss / (1 << 20)
