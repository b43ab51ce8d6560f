"""Keeps the process's memory near what it is using."""

import asyncio
import ctypes
import gc

from kvstore.service.load import Load

CHECK_S = 1.0
WORTH_BYTES = 16 << 20


def tune_collector() -> None:
    """Requests make few cycles, so frequent collections would only add latency."""
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)


async def give_back_memory(load: Load) -> None:
    """A lost connection can leave a large value in a cycle, and glibc keeps freed memory until asked."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda pad: 0)
    collected_at = trimmed_at = 0
    while True:
        before = load.released_bytes
        await asyncio.sleep(CHECK_S)
        is_due = load.released_bytes == before and load.released_bytes - trimmed_at > WORTH_BYTES
        if is_due or load.abandoned_bytes - collected_at > WORTH_BYTES:
            collected_at = load.abandoned_bytes
            gc.collect()
        if is_due:
            trimmed_at = load.released_bytes
            await asyncio.to_thread(trim, 0)
