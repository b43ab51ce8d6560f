"""One client's commands. Those on distinct keys run at once, to share rounds; answers keep their order."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic

from msgspec import Struct

from kvstore.fronts.memcached.backend import Backend
from kvstore.fronts.memcached.commands import Command, Outcome, Result, Unread
from kvstore.model.grants import Grant, Role
from kvstore.model.problems import Forbidden, Problem, TooLarge, Unauthorized, overloaded
from kvstore.service import Allowance, requests
from kvstore.service.lanes import BYTES_PER_OPERATION, LONG_PATIENCE_S, Lane
from kvstore.service.load import SMALL_BYTES_MAX

COMMANDS_MAX = 256
TOUCHES_MAX = 32  # Their values come into memory before any limit can see them.
# For the reads that run behind the first. One that does not fit waits until it is the first.
READ_BYTES = 1 << 20
_DONE = Result()


class _Job(Struct, gc=False):
    command: Command
    started: float
    outcome: Outcome | None = None
    is_put_off: bool = False


class Pipeline:
    """The commands of one connection that have been taken and not yet answered."""

    def __init__(
        self, backend: Backend, client: object, unread: Unread, on_progress: Callable[[], None]
    ) -> None:
        self._unread = unread
        self._backend, self._client, self._on_progress = backend, client, on_progress
        self._loop = asyncio.get_running_loop()
        self.jobs: deque[_Job] = deque()
        self._keys: set[bytes] = set()
        self._allowance = Allowance(READ_BYTES)
        self._credential: str | None = None
        self._is_due = False
        self._held_error = b""
        self.grant: Grant | None = None
        self.held_bytes = 0  # Of large values, in either direction.
        self.is_waiting = False  # For its turn, with a command that it has not taken.
        self._has_waited_in_vain = False

    def check_grant(self) -> None:
        """Tokens can be withdrawn at any time."""
        access = self._backend.access
        grant = None if self._credential is None else access.grant(self._credential)
        self.grant = access.anonymous if access.anonymous.role >= Role.WRITE else grant

    def offer(self, command: Command) -> bool:
        """Whether it has been taken. If not, it must wait for earlier ones, or for the connection's turn."""
        jobs, op = self.jobs, command.op
        if self.is_waiting:
            return False
        if jobs:
            if command.key in self._keys or op in ("flush", "stats") or jobs[0].command.op == "flush":
                return False
            if (
                len(jobs) >= (TOUCHES_MAX if op in ("touch", "claim") else COMMANDS_MAX)
                or self.held_bytes > READ_BYTES
            ):
                return False
            if op == "get" and self._allowance.bytes_left < 0:
                return False
        else:
            self._allowance.bytes_left = READ_BYTES
        job = _Job(command, monotonic())
        is_only_refused = command.refusal and not command.deletes_the_old_value
        if not (command.key and self.grant) or is_only_refused or op == "auth":
            command.key = b""  # It holds none, so it must not free one.
            jobs.append(job)
            self._run_without_a_key(job)
            return True
        if len(command.value) > SMALL_BYTES_MAX:
            self._queue_up(job)
        elif not self._run_small(job, self._allowance if jobs else None):
            return False
        jobs.append(job)
        self._keys.add(command.key)
        return True

    def next_answer(self) -> bytes | None:
        """None while the first command has not ended."""
        job = self.jobs[0]
        if job.is_put_off:
            job.is_put_off = False
            self._queue_up(job)
        if job.outcome is None:
            return None
        self.jobs.popleft()
        self._keys.discard(job.command.key)
        if self.held_bytes:
            self.held_bytes -= _large(job.outcome)
        answer = job.command.answer(job.outcome)
        if not job.command.is_quiet_get:
            return self.take_held_error() + answer if self._held_error and answer else answer
        if isinstance(job.outcome, Problem):
            self._held_error = self._held_error or answer
            return b""
        return answer

    def take_held_error(self) -> bytes:
        """The first error of a run of quiet gets, which is sent together with the answer that ends the run.

        Clients stop reading at an error, and would take any value after it for their next command's answer.
        """
        error, self._held_error = self._held_error, b""
        return error

    def _run_small(self, job: _Job, allowance: Allowance | None) -> bool:
        """Whether it has been started or refused. Without an allowance it is the first."""
        try:
            lane = self._backend.try_start(job.command, self._grant(), partial(self._on_done, job), allowance)
            if lane:
                self._wait_in(lane, job.command)
                return False
            self._backend.load.requests += 1
        except Problem as problem:
            self._end(job, problem.with_traceback(None))
        return True

    def _wait_in(self, lane: Lane, command: Command) -> None:
        """These clients do not back off after an error, so they are kept waiting for longer than others."""
        if self._has_waited_in_vain:
            self._has_waited_in_vain = False
            raise overloaded()
        size = min(SMALL_BYTES_MAX, len(command.value) + len(self._unread.data))  # More counts as held.
        lane.wait(1 + size // BYTES_PER_OPERATION, self._on_turn, LONG_PATIENCE_S)
        self.is_waiting = True
        self._backend.load.requests += 1

    def _on_turn(self, is_in_time: bool) -> None:
        self.is_waiting, self._has_waited_in_vain = False, not is_in_time
        self._backend.load.requests -= 1
        self._on_progress()
        self._has_waited_in_vain = False

    def _on_done(self, job: _Job, ended: requests.Outcome) -> None:
        backend = self._backend
        backend.load.requests -= 1
        outcome = backend.outcome_of(job.command, ended)
        size = len(outcome.value) if isinstance(outcome, Result) else -1
        if 0 <= size <= SMALL_BYTES_MAX:
            job.outcome = outcome
            backend.statistics.count(job.command.op, outcome, monotonic() - job.started)
        elif job.command.op == "get" and isinstance(outcome, TooLarge):
            job.is_put_off = True
        else:
            self._end(job, outcome)
        if len(self.jobs) == 1:
            self._on_progress()
        elif not self._is_due:  # Those that end in one tick share a write.
            self._is_due = True
            self._loop.call_soon(self._report_progress)

    def _report_progress(self) -> None:
        self._is_due = False
        self._on_progress()

    def _queue_up(self, job: _Job) -> None:
        """Give a task to a command that may have to wait: a flush, a large value, or a large read."""
        self.held_bytes += len(job.command.value)
        self._backend.tasks.spawn(self._run_in_turn(job))

    async def _run_in_turn(self, job: _Job) -> None:
        backend, command = self._backend, job.command
        backend.load.requests += 1
        try:
            outcome = await (backend.flush if command.op == "flush" else backend.run)(command, self._grant())
        except Problem as problem:
            outcome = problem.with_traceback(None)
        finally:
            backend.load.requests -= 1
        self.held_bytes -= len(command.value)
        command.value = b""
        self._end(job, outcome)
        self._on_progress()

    def _run_without_a_key(self, job: _Job) -> None:
        command = job.command
        if command.refusal:
            self._end(job, command.refusal)
        elif command.op == "auth" or (command.may_log_in and not self.grant):
            self._log_in(job)
        elif command.op in ("say", "quit"):
            job.outcome = _DONE
        elif not self.grant:
            self._end(job, Unauthorized("unauthenticated"))
        elif command.op == "stats":
            self._end(job, self._backend.statistics.report(command.value))
        else:
            self._queue_up(job)

    def _log_in(self, job: _Job) -> None:
        """The password is the token. The name is ignored."""
        separator = b"\0" if job.command.op == "auth" else b" "
        self._credential = job.command.value.rpartition(separator)[2].decode(errors="surrogateescape")
        self.check_grant()
        job.command.op = "auth"
        self._end(job, _DONE if self.grant else Unauthorized("authentication failure"))

    def _grant(self) -> Grant:
        return self.grant or self._backend.access.anonymous

    def _end(self, job: _Job, outcome: Outcome) -> None:
        backend, op = self._backend, job.command.op
        if isinstance(outcome, Unauthorized | Forbidden):
            backend.access.log_refusal(
                self.grant, self._client, f"the Memcached command {op}", outcome.detail
            )
        elif size := _large(outcome):
            try:
                if op == "get":  # Not after a write, since `overloaded` promises that nothing was changed.
                    backend.load.check_room(size, self.held_bytes)
                self.held_bytes += size
            except Problem as problem:
                outcome = problem.with_traceback(None)
        job.outcome = outcome
        backend.statistics.count(op, outcome, monotonic() - job.started)


def _large(outcome: Outcome) -> int:
    return len(outcome.value) if isinstance(outcome, Result) and len(outcome.value) > SMALL_BYTES_MAX else 0
