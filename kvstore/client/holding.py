"""Holds a lock for a block of code, and renews it meanwhile in a thread or a task.

The caller only waits for that thread or task. So an interrupt or a cancellation never cuts off a request for
the lock, whose grant nobody would then know of.
"""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

from kvstore.client.leases import Lease
from kvstore.client.locks import Lock
from kvstore.client.steps import Steps

RELEASE_S_MAX = 10.0  # How long the end of a block waits for the release. After that, the lock expires.


@contextmanager
def held_by_thread(lock: Lock, run: Callable[[Steps[Any]], Any]) -> Iterator[Lease]:
    granted: Future[Lease] = Future()
    ended, released, process = threading.Event(), threading.Event(), os.getpid()

    def hold() -> None:
        try:
            granted.set_result(lease := run(lock.acquire()))
            while not (ended.wait(lease._renew_in_s) or lease.lost):
                run(lock.renew(lease))
        except BaseException as error:
            if granted.done():
                raise
            granted.set_exception(error)
        finally:
            ended.wait()  # Even a lost lease keeps others out for a moment, which the block may need.
            try:
                run(lock.release())
            finally:
                released.set()

    holder = threading.Thread(target=hold, name="kvstore lock", daemon=True)
    try:
        holder.start()
        yield granted.result()
    finally:
        if os.getpid() == process:  # A forked child that leaves the block must leave the lock to its parent.
            try:
                lock.give_up()
                ended.set()
                released.wait(RELEASE_S_MAX)
            except BaseException:
                # The program is likely to exit on this, which would end the thread halfway.
                ended.set()
                released.wait(RELEASE_S_MAX)
                raise


@asynccontextmanager
async def held_by_task(
    lock: Lock, run: Callable[[Steps[Any]], Coroutine[Any, Any, Any]]
) -> AsyncIterator[Lease]:
    async def keep(lease: Lease) -> None:
        while not lease.lost:
            await asyncio.sleep(lease._renew_in_s)
            await run(lock.renew(lease))

    async def release() -> None:
        lock.give_up()
        if not lock.is_asking:
            for task in tasks:
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await run(lock.release())

    tasks, process = [asyncio.create_task(run(lock.acquire()))], os.getpid()
    try:
        await asyncio.wait(tasks)
        lease = tasks[0].result()
        tasks.append(asyncio.create_task(keep(lease)))
        yield lease
    finally:
        if os.getpid() == process:
            await _despite_cancellation(release)


async def _despite_cancellation(work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Runs `work` to its end or for `RELEASE_S_MAX`, and only then raises a cancellation that came."""
    deadline = asyncio.get_running_loop().time() + RELEASE_S_MAX

    async def bounded() -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await work()

    task, cancellation = asyncio.create_task(bounded()), None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
        if task.cancelled():  # As every task is, when `asyncio.run` ends.
            task = asyncio.create_task(bounded())
    task.result()
    if cancellation:
        raise cancellation
