"""The process that the caller of `kvstore lock` sees. It passes signals on, and exits as the command does.

A forked supervisor holds the lock and runs the command. Each of the two ends the command's processes if
the other is killed.
"""

import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from kvstore.cli.lock.descendants import Descendants
from kvstore.cli.lock.supervisor import CHECK_S, Supervisor
from kvstore.cli.parsing import Exit, fail
from kvstore.client import Lease

RELAYED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
SETTLE_S = 0.05  # timeout(1) signals its child, and just afterwards the whole process group.


def run_locked(command: list[str], held: Callable[[], AbstractContextManager[Lease]]) -> int:
    """Returns twice, as a fork does: each process gets the status to exit with."""
    received: set[int] = set()
    for number in RELAYED:
        if signal.getsignal(number) != signal.SIG_IGN:  # What nohup(1) ignores, the command must too.
            signal.signal(number, lambda number, _frame: received.add(number))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it were ignored, exit statuses would be lost.
    descendants, (ours, theirs) = Descendants(), socket.socketpair()
    witness = _witness()  # Before the command can start.
    if not (supervisor := os.fork()):
        ours.close()
        if witness and witness.stdin:
            witness.stdin.close()
        return Supervisor(command, theirs, received).run(held)
    theirs.close()
    with ours:
        status, was_interrupted = _relay(ours, received, witness)
    if status is None:
        status = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
        if status < 0:
            descendants.kill()
            fail("the process that held the lock was killed, so the command was ended", Exit.CONDITION)
    if was_interrupted and status == 128 + signal.SIGINT:
        # A shell leaves its loop or script on Ctrl-C only if its child died of that signal.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return status


def _relay(
    supervisor: socket.socket, received: set[int], witness: subprocess.Popen[bytes] | None
) -> tuple[int | None, bool]:
    """Returns the status if the supervisor sends one and stays, and whether Ctrl-C was pressed."""
    was_interrupted = False
    while not select.select([supervisor], [], [], CHECK_S)[0]:
        if received:
            time.sleep(SETTLE_S)
            numbers = sorted(received)
            received.difference_update(numbers)
            earlier, witness = witness, _witness()
            reached_group = _was_signalled(earlier)
            was_interrupted |= reached_group and signal.SIGINT in numbers
            with suppress(ConnectionError):
                for number in numbers:
                    supervisor.sendall(bytes([number, reached_group]))
    was_interrupted |= _was_signalled(witness) and signal.SIGINT in received
    with suppress(ConnectionError):
        if status := supervisor.recv(1):
            return status[0], was_interrupted
    return None, was_interrupted


def _witness() -> subprocess.Popen[bytes] | None:
    """An idle process in this process group, which a signal to the whole group ends.

    The command has got such a signal already, from a terminal for example, and must not get it twice.
    """
    try:
        return subprocess.Popen(
            ["/bin/sh", "-c", "ulimit -c 0; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
    except OSError:
        return None


def _was_signalled(witness: subprocess.Popen[bytes] | None) -> bool:
    if not witness:
        return False
    witness.send_signal(signal.SIGCONT)
    witness.communicate()
    return witness.returncode < 0
