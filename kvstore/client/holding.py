"""Holds a lock for a block of code, and renews it meanwhile in a thread or a task."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from kvstore.client.locks import Lease, Lock
from kvstore.client.steps import Steps


@contextmanager
def held_by_thread(lock: Lock, run: Callable[[Steps[Any]], Any]) -> Iterator[Lease]:
    ended = threading.Event()
    lease = run(lock.acquire())

    def keep() -> None:
        while not (ended.wait(lock.renew_every_s) or lease.lost):
            run(lock.renew(lease))

    keeper = threading.Thread(target=keep, name="lock", daemon=True)
    keeper.start()
    try:
        yield lease
    finally:
        ended.set()
        run(lock.release(lease))
        keeper.join()


@asynccontextmanager
async def held_by_task(
    lock: Lock, run: Callable[[Steps[Any]], Coroutine[Any, Any, Any]]
) -> AsyncIterator[Lease]:
    lease = await run(lock.acquire())

    async def keep() -> None:
        while not lease.lost:
            await asyncio.sleep(lock.renew_every_s)
            await run(lock.renew(lease))

    keeper = asyncio.create_task(keep())
    try:
        yield lease
    finally:
        keeper.cancel()
        await run(lock.release(lease))
        await asyncio.wait([keeper])
