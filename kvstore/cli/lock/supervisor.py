"""The process of `kvstore lock` that holds the lock, until the command and all its descendants have ended.

The command stays in its caller's process group, with the terminal and the open files, as under flock(1).
The supervisor leaves that group, so that whatever stops or kills the group leaves it to do its job.
"""

import errno
import math
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from queue import Empty, Queue

from kvstore.cli.lock.descendants import Descendants, die_with_parent
from kvstore.cli.parsing import Exit, fail
from kvstore.client import Lease

CHECK_S = 0.02
GRACE_S_MIN, GRACE_S_MAX = 0.1, 2.0  # From SIGTERM to SIGKILL. The least fits in after a lost lease.
RENEWAL_S = 2.0  # What a renewal needs to get past a silent node. The grace takes none of it.
LINGER_S = 5.0  # How long the caller waits for descendants that outlive an interrupted command.
SIGNALS_MAX = 64

_ENDING = (signal.SIGTERM, signal.SIGHUP)


class _Interrupted(BaseException):
    """A signal came before the command was started."""


class Supervisor:
    """Takes the lock, runs the command, passes signals on to it, and ends it if the lock is lost."""

    def __init__(self, command: list[str], foreground: socket.socket, received: set[int]) -> None:
        """`received` gains the signals that this process gets."""
        self._command, self._foreground, self._received = command, foreground, received
        self._descendants, self._group = Descendants(), os.getpgrp()
        self._inherited = list(filter(_is_inherited, map(int, os.listdir("/dev/fd"))))
        # Signals, each with whether the whole group got it. SIGKILL means that the foreground process died.
        self._signals: Queue[tuple[int, bool]] = Queue(SIGNALS_MAX)
        self._is_waiting = True
        self._has_foreground = True
        self._linger_s = 0.0

    def run(self, held: Callable[[], AbstractContextManager[Lease]]) -> int:
        """Returns the status to exit with."""
        try:
            signal.signal(signal.SIGURG, self._stop_waiting)
            threading.Thread(target=self._listen, daemon=True).start()
            with held() as lease:
                self._is_waiting = False
                if self._received or not self._signals.empty():
                    raise _Interrupted
                return self._supervise(lease)
        except _Interrupted:
            return 128 + (min(self._received) if self._received else self._signals.get()[0])
        finally:
            self._is_waiting = False

    def _listen(self) -> None:
        def note(number: int, reached_group: bool) -> None:
            self._signals.put((number, reached_group))
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

        with suppress(ConnectionError):
            while message := self._foreground.recv(2, socket.MSG_WAITALL):
                note(message[0], bool(message[1]))
        note(signal.SIGKILL, False)

    def _stop_waiting(self, *_: object) -> None:
        if self._is_waiting and not self._signals.empty():
            self._is_waiting = False
            raise _Interrupted

    def _supervise(self, lease: Lease) -> int:
        grace_s = min(max(GRACE_S_MIN, (lease.remaining_s - RENEWAL_S) / 4), GRACE_S_MAX)
        process, ended_at = self._start(lease), math.inf
        try:
            os.setsid()
            self._descendants.statuses[process.pid] = None
            while True:
                is_running = self._descendants.reap()
                process.returncode = code = self._descendants.statuses[process.pid]
                if code is not None:
                    status, ended_at = code if code >= 0 else 128 - code, min(ended_at, time.monotonic())
                    if not is_running:
                        return status
                    # A signal that ended the command may still be on its way from the foreground process.
                    dismiss_at = ended_at + max(self._linger_s, 10 * CHECK_S)
                    if self._has_foreground and time.monotonic() >= dismiss_at:
                        self._dismiss_foreground(status)
                if lease.remaining_s <= grace_s:
                    self._terminate(lease, grace_s)
                    fail("the lock was lost, so the command was ended", Exit.CONDITION)
                with suppress(Empty):
                    self._pass_on(*self._signals.get(timeout=CHECK_S), lease)
        finally:
            self._descendants.kill()

    def _start(self, lease: Lease) -> subprocess.Popen[bytes]:
        environment = os.environ | {"KVSTORE_LOCK_TOKEN": str(lease.token)}

        def start(command: list[str]) -> subprocess.Popen[bytes]:
            # The function takes no lock, so the other threads cannot block it.
            return subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=die_with_parent)

        name, *arguments = self._command
        try:
            try:
                return start(self._command)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                return start(["/bin/sh", shutil.which(name) or name, *arguments])  # It has no `#!` line.
        except OSError as error:
            fail(f"cannot run {name!r}: {error.strerror}", Exit.USAGE)

    def _pass_on(self, number: int, reached_group: bool, lease: Lease) -> None:
        if number == signal.SIGKILL:
            if self._has_foreground:
                self._has_foreground = False
                self._terminate(lease, GRACE_S_MAX)
        elif number in _ENDING:
            self._linger_s = math.inf
            self._descendants.send(number, except_group=self._group if reached_group else None)
            self._descendants.send(signal.SIGCONT)
        elif number in (signal.SIGINT, signal.SIGQUIT):
            self._linger_s = max(self._linger_s, LINGER_S)
            if not reached_group:
                self._descendants.send(number)
        elif not reached_group:  # It means something to the command, and would kill its children.
            for pid, status in self._descendants.statuses.items():
                if status is None:
                    with suppress(PermissionError):
                        os.kill(pid, number)

    def _terminate(self, lease: Lease, grace_s: float) -> None:
        """Ends all descendants: by force after `grace_s`, or sooner if the lease is lost."""
        began = time.monotonic()
        self._descendants.send(signal.SIGTERM)
        self._descendants.send(signal.SIGCONT)
        while self._descendants.reap():
            if time.monotonic() - began >= (GRACE_S_MIN if lease.lost else grace_s):
                break
            time.sleep(CHECK_S)
        self._descendants.kill()

    def _dismiss_foreground(self, status: int) -> None:
        """Lets the caller go on, while what the command has left in the background keeps the lock."""
        self._has_foreground = False
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in self._inherited:  # The caller may be reading a pipe to its end.
            os.dup2(nothing, descriptor)
        os.close(nothing)
        with suppress(ConnectionError):
            self._foreground.sendall(bytes([status]))


def _is_inherited(descriptor: int) -> bool:
    try:
        return os.get_inheritable(descriptor)
    except OSError:  # It was the one that listed the descriptors.
        return False
