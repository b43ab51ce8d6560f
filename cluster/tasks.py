"""Gives every background task an owner that sees its failure and awaits its shutdown."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Never, TypeVar

from cluster.errors import ClusterError

log = logging.getLogger(__name__)
T = TypeVar("T")
Failure = TypeVar("Failure", bound=Exception)


class Tasks:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._running: dict[asyncio.Task[object], None] = {}  # Ordered, so that shutdown is repeatable.

    def __len__(self) -> int:
        return len(self._running)

    def spawn(self, work: Coroutine[object, Never, T]) -> asyncio.Task[T]:
        task = self._loop.create_task(work)
        self._running[task] = None
        task.add_done_callback(self._finished)
        return task

    def every(self, interval_s: float, work: Callable[[], Awaitable[object]]) -> None:
        """Repeat `work` with a pause before each run. A run that fails is simply followed by the next."""
        self.spawn(self._repeat(interval_s, work))

    async def close(self) -> None:
        while self._running:
            for task in self._running:
                task.cancel()
            await asyncio.wait(list(self._running))

    async def _repeat(self, interval_s: float, work: Callable[[], Awaitable[object]]) -> None:
        while True:
            await asyncio.sleep(interval_s)
            try:
                await work()
            except ClusterError as error:
                log.debug("%s will be tried again: %s", work.__qualname__, error)
            except Exception as error:
                self._report(error)

    def _finished(self, task: asyncio.Task[object]) -> None:
        del self._running[task]
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, ClusterError):
            self._report(error)

    def _report(self, error: BaseException) -> None:
        self._loop.call_exception_handler({"message": "a background task failed", "exception": error})


async def outcomes(*work: Awaitable[T]) -> list[T | ClusterError]:
    """Run all to their end. Expected failures are returned in place; a bug is raised."""
    return await all_ended(ClusterError, work)


async def together(*work: Awaitable[T]) -> list[T]:
    """Run all to their end, and only then raise the first failure, so that nothing is left running."""
    results: list[T] = []
    for result in await outcomes(*work):
        if isinstance(result, ClusterError):
            raise result
        results.append(result)
    return results


async def all_ended(failure: type[Failure], work: Iterable[Awaitable[T]]) -> list[T | Failure]:
    """Run all to their end. Failures of the given kind are returned in place; any other is raised."""
    results: list[T | Failure] = []
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException) and not isinstance(result, failure):
            raise result
        results.append(result)
    return results
