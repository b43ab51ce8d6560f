"""Virtual time. Each simulated process has its own event loop, so it can be frozen or killed alone."""

import asyncio
from heapq import heappop, heappush
from itertools import count


class Scheduler:
    def __init__(self):
        self.now = 0.0
        self.errors = []
        self.steps = 0
        self._events = []
        self._order = count()

    def add(self, delay, loop, callback, args, context):
        event = Event()
        event.callback, event.args, event.context = callback, args, context
        heappush(self._events, (self.now + delay, next(self._order), loop, event))
        return event

    def put_back(self, loop, event):
        heappush(self._events, (self.now, next(self._order), loop, event))

    def run_until(self, future):
        events, errors, running, done = self._events, self.errors, None, future.done
        try:
            while not done():
                when, _, loop, event = heappop(events)
                if event.callback is None or loop.dead:
                    continue
                if when > self.now:
                    self.now = when
                if loop.frozen is not None:
                    loop.frozen.append(event)
                    continue
                if loop is not running:
                    asyncio._set_running_loop(running := loop)
                self.steps += 1
                if event.context is None:
                    event.callback(*event.args)
                else:
                    event.context.run(event.callback, *event.args)
                if errors:
                    raise errors[0]
        finally:
            asyncio._set_running_loop(None)
        return future.result()


class Event:
    __slots__ = ("args", "callback", "context")

    def cancel(self):
        self.callback = self.args = None


class Loop(asyncio.AbstractEventLoop):
    def __init__(self, scheduler):
        self._scheduler = scheduler
        self.frozen = None  # While frozen, the events that came due.
        self.dead = False
        self.tasks = []

    def time(self):
        return self._scheduler.now

    def call_soon(self, callback, *args, context=None):
        return self._scheduler.add(0, self, callback, args, context)

    def call_later(self, delay, callback, *args, context=None):
        return self._scheduler.add(delay if delay > 0 else 0, self, callback, args, context)

    def call_at(self, when, callback, *args, context=None):
        return self.call_later(when - self._scheduler.now, callback, *args, context=context)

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

    def thaw(self):
        events, self.frozen = self.frozen or [], None
        for event in events:
            self._scheduler.put_back(self, event)
