"""Finds, signals and reaps all the processes that descend from this one."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

KILL_AGAIN_S = 0.005
SCAN_EVERY_S = 0.25  # Only where orphans cannot be adopted.

_IS_LINUX = sys.platform == "linux"
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_libc = ctypes.CDLL(None)


class Descendants:
    """Tracks the processes that descend from this one and start after this object is made.

    On Linux this process adopts their orphans, so not even a daemon gets away. Elsewhere an orphan is known
    only if a scan saw it while its parent lived.
    """

    def __init__(self) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        # A shell that becomes this process by `exec` leaves it children that are not the command's.
        self._strangers = {pid for pid, parent in _processes() if parent == os.getpid()}
        self._known: set[int] = set()
        self._scan_at = 0.0
        self.statuses: dict[int, int | None] = {}  # Add a child's pid, and `reap` fills in its exit code.

    def reap(self) -> bool:
        """Collects the children that have ended. Returns whether any descendant is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self.statuses:
                    self.statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return not _IS_LINUX and bool(self._scan())
        if not _IS_LINUX and time.monotonic() >= self._scan_at:
            self._scan()
        return not self._strangers or bool(self._scan())

    def send(self, number: int, *, except_group: int | None = None) -> None:
        for pid in self._scan():
            with suppress(ProcessLookupError, PermissionError):
                if except_group is None or os.getpgid(pid) != except_group:
                    os.kill(pid, number)

    def kill(self) -> None:
        """Returns once all have ended. One may start another at the last moment, so it repeats."""
        while self.reap():
            self.send(signal.SIGKILL)
            time.sleep(KILL_AGAIN_S)

    def _scan(self) -> list[int]:
        """The descendants, parents first, so that none goes on to its next step when its child is ended."""
        children, alive = defaultdict(list), set()
        for pid, parent in _processes():
            children[parent].append(pid)
            alive.add(pid)
        found = [pid for pid in children.pop(os.getpid(), []) if pid not in self._strangers]
        if not _IS_LINUX:
            found += [pid for pid in children[1] if pid in self._known]
        for pid in found:
            found += children.pop(pid, [])
        self._strangers &= alive
        self._known, self._scan_at = set(found), time.monotonic() + SCAN_EVERY_S
        return found


def die_with_parent() -> None:
    """Has Linux kill this process when its parent ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _prctl(option: int, value: int) -> None:
    if _IS_LINUX:
        _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _processes() -> Iterator[tuple[int, int]]:
    """Each process of the machine, with its parent."""
    if _IS_LINUX:
        for name in filter(str.isdecimal, os.listdir("/proc")):
            with suppress(OSError, IndexError):  # It has ended meanwhile.
                yield int(name), int(Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()[1])
    else:
        with subprocess.Popen(["/bin/ps", "-A", "-o", "pid=", "-o", "ppid="], stdout=subprocess.PIPE) as ps:
            rows = [line.split() for line in ps.communicate()[0].splitlines()]
        yield from ((int(pid), int(parent)) for pid, parent in rows if int(pid) != ps.pid)
