"""Virtual time. Each simulated process has its own event loop, so it can be frozen or killed alone."""

import asyncio
from collections import deque
from heapq import heapify, heappop, heappush
from itertools import count

STEPS_AT_ONCE_MAX = 1_000_000  # More than this without any time passing is an endless loop.


class Scheduler:
    def __init__(self):
        self.now = 0.0
        self.errors = []
        self.steps = 0
        self.ready = deque()  # Events that are due now, which are most, need no place in the heap.
        self.timers = []
        self.order = count()

    def run_until(self, future):
        ready, timers, errors, done = self.ready, self.timers, self.errors, future.done
        running, steps, steps_max = None, 0, STEPS_AT_ONCE_MAX
        try:
            while not (done() or errors):
                if not ready:
                    self.now, steps_max = timers[0][0], steps + STEPS_AT_ONCE_MAX
                    while timers and timers[0][0] == self.now:
                        ready.append(heappop(timers)[2])
                event = ready.popleft()
                loop, callback, args, context = event
                if callback is None or loop.dead:
                    continue
                if loop.frozen is not None:
                    loop.frozen.append(event)
                    continue
                if loop is not running:
                    asyncio._set_running_loop(running := loop)
                steps += 1
                assert steps < steps_max, f"time stands still at {self.now:.3f}, in {callback}"
                if context is None:
                    callback(*args)
                else:
                    context.run(callback, *args)
        finally:
            self.steps += steps
            asyncio._set_running_loop(None)
        if errors:
            raise errors[0]
        return future.result()


class Timer(list):
    """An event that can be cancelled. An event is a loop, a callback, its arguments and its context."""

    __slots__ = ()

    def cancel(self):
        self[1] = self[2] = None


class Loop(asyncio.AbstractEventLoop):
    def __init__(self, scheduler):
        self._scheduler = scheduler
        self.frozen = None  # While frozen, the events that came due.
        self.dead = False
        self._lag_s = 0.0  # For how long its clock has stood still.
        self._suspension = None  # When it began, and the timers that were set then.
        self.tasks = []

    def time(self):
        return self._scheduler.now - self._lag_s

    def call_soon(self, callback, *args, context=None):
        self._scheduler.ready.append((self, callback, args, context))

    def call_later(self, delay, callback, *args, context=None):
        scheduler, timer = self._scheduler, Timer((self, callback, args, context))
        heappush(
            scheduler.timers,
            (scheduler.now + delay if delay > 0 else scheduler.now, next(scheduler.order), timer),
        )
        return timer

    def call_at(self, when, callback, *args, context=None):
        return self.call_later(when - self.time(), callback, *args, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        self.tasks.append(asyncio.Task(coroutine, loop=self, **options))
        return self.tasks[-1]

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        if not self.dead:
            self._scheduler.errors.append(context.get("exception") or AssertionError(context["message"]))

    def freeze(self):
        if self.frozen is None:
            self.frozen = []

    def suspend(self):
        """As `freeze`, and its clock stands still too."""
        if self.frozen is None:
            timers = self._scheduler.timers
            self._suspension = self._scheduler.now, [entry for entry in timers if entry[2][0] is self]
            timers[:] = [entry for entry in timers if entry[2][0] is not self]
            heapify(timers)
            self.freeze()

    def thaw(self):
        if self._suspension:
            (began, timers), self._suspension = self._suspension, None
            self._lag_s += (slept_s := self._scheduler.now - began)
            for due, order, timer in timers:
                heappush(self._scheduler.timers, (max(due + slept_s, self._scheduler.now), order, timer))
        events, self.frozen = self.frozen or [], None
        self._scheduler.ready.extend(events)
