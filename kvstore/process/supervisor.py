"""Runs the members of a host as child processes. It restarts one that dies, and passes signals on.

They are forked, so they start at once, share the memory of their code, and never mix two releases.
"""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess

from kvstore.model.settings import Settings, SettingsError
from kvstore.process import host, server
from kvstore.process.host import MemberSettings
from kvstore.process.memory import tune_collector
from kvstore.process.server import FINISH_S, ServerSettings, StartupError
from kvstore.storage.directory import DirectoryError, locked
from kvstore.system import signals
from kvstore.system.files import FileError

log = logging.getLogger(__name__)

POLL_S = 0.1
PAUSE_S_MAX = 2.0  # Before a restart. It doubles from `POLL_S` while a member keeps dying.
STEADY_S = 10.0
STOP_GRACE_S = 15.0

_BAD_SETTINGS, _CANNOT_START = 2, 3  # A member's exit statuses. Any other is a crash.


@dataclass(slots=True)
class _Child:
    settings: MemberSettings
    process: BaseProcess | None = None
    starts: int = 0
    started_at: float = 0.0
    due_at: float = 0.0
    pause_s: float = 0.0


def run(
    server_settings: ServerSettings, settings: Settings, count: int | None, name_logs: Callable[[str], None]
) -> None:
    """As `server.run`. If a member cannot start at first, the whole host fails, as a single node would."""
    signals.hold()
    try:
        with locked(server_settings.data_dir):
            members = host.members_of(server_settings, settings, count)
            Supervisor(members, name_logs).run(server_settings.drain_s + FINISH_S + STOP_GRACE_S)
    except (DirectoryError, OSError) as error:
        raise StartupError(str(error)) from error
    finally:
        signals.ignore()


class Supervisor:
    def __init__(self, members: list[MemberSettings], name_logs: Callable[[str], None]) -> None:
        self._children = [_Child(member) for member in members]
        self._name_logs = name_logs
        self._lifeline, self._own_end = os.pipe()  # It closes when this process ends, in whatever way.

    def run(self, stop_s: float) -> None:
        tune_collector()  # Or each child's collector would touch, and so copy, the memory that they share.
        try:
            while not signals.take(signals.STOP):
                if signals.take(signals.RELOAD):
                    self._signal_all(signal.SIGHUP)
                for child in self._children:
                    self._look_after(child)
                time.sleep(POLL_S)
        finally:
            self._stop_all(stop_s)

    def _look_after(self, child: _Child) -> None:
        now, name = time.monotonic(), child.settings.node.name
        if child.process and (status := child.process.exitcode) is not None:
            child.process.close()
            child.process = None
            if child.starts == 1 and status in (_BAD_SETTINGS, _CANNOT_START):
                kind = SettingsError if status == _BAD_SETTINGS else StartupError
                raise kind(f"{name} cannot start, for the reason above, so no member of the host runs")
            is_steady = now - child.started_at >= STEADY_S
            child.pause_s = 0 if is_steady else min(PAUSE_S_MAX, max(POLL_S, 2 * child.pause_s))
            child.due_at = now + child.pause_s
            cause = f"was ended by signal {-status}" if status < 0 else f"has ended with status {status}"
            log.warning("%s %s, and is started again", name, cause)
        if not child.process and now >= child.due_at:
            self._start(child)

    def _start(self, child: _Child) -> None:
        process = multiprocessing.get_context("fork").Process(target=self._be_member, args=[child.settings])
        try:
            process.start()
        except OSError as error:  # As when memory is short. The members that run must not suffer for it.
            child.due_at = time.monotonic() + PAUSE_S_MAX
            log.error("cannot start %s: %s", child.settings.node.name, error)
        else:
            child.process, child.starts, child.started_at = process, child.starts + 1, time.monotonic()
            log.info("%s runs as process %s", child.settings.node.name, process.pid)

    def _be_member(self, member: MemberSettings) -> None:
        os.close(self._own_end)
        threading.Thread(target=self._die_with_the_supervisor, daemon=True).start()
        self._name_logs(member.node.name or "")
        try:
            server.run(*member)
        except (SettingsError, FileError, StartupError) as error:
            log.error("%s", error)
            sys.exit(_CANNOT_START if isinstance(error, StartupError) else _BAD_SETTINGS)

    def _die_with_the_supervisor(self) -> None:
        """With no drain, since the next supervisor needs its port and its folder."""
        os.read(self._lifeline, 1)
        os.kill(os.getpid(), signal.SIGKILL)

    def _signal_all(self, number: signal.Signals) -> None:
        for child in self._children:
            if child.process and child.process.pid and child.process.exitcode is None:
                with suppress(ProcessLookupError):
                    os.kill(child.process.pid, number)

    def _stop_all(self, stop_s: float) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            self._signal_all(number)
            deadline = time.monotonic() + stop_s
            for child in self._children:
                if child.process:
                    child.process.join(max(0, deadline - time.monotonic()))
