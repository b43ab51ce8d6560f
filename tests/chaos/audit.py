"""Judges a healed cluster: first its copies, with no read that could repair one, and then the history."""

import asyncio
import time

from tests.chaos.requests import perform, perform_atomic, session, values_in
from tests.support.history import divergences

CONVERGENCE_S = 120  # Several anti-entropy rounds, for a write that left no hint.
KEYS_AT_ONCE = 16


def audit(load, urls):
    """The violations, one a line. `urls` maps the name of every member to its URL."""
    misplaced = asyncio.run(_audit(load.history, urls))
    asyncio.run(_read_atomic_keys(load.atomic_history, next(iter(urls.values()))))
    return load.unexpected + misplaced + load.history.violations() + load.atomic_history.violations()


async def _read_atomic_keys(history, url):
    async with session() as http:
        keys = sorted({call.key for call in history.calls})
        await _for_each(keys, lambda key: perform_atomic(http, url, history, history.begin("get", key)))


async def _audit(history, urls):
    keys = sorted({op.key for op in history.ops})
    async with session() as http:
        misplaced = await _wait_converged(http, urls, keys)
        members = list(urls.values())

        async def read(key):
            url = members[len(history.ops) % len(members)]
            await perform(http, url, history, history.get(key, final=True), "strict")

        await _for_each(keys, read)
    return misplaced


async def _wait_converged(http, urls, keys):
    deadline = time.monotonic() + CONVERGENCE_S
    while True:
        faults = await _for_each(keys, lambda key: _placement_faults(http, urls, key))
        keys = [key for key in keys if faults[key]]
        if not keys or time.monotonic() > deadline:
            return [line for key in keys for line in faults[key]]
        await asyncio.sleep(1)


async def _placement_faults(http, urls, key):
    async with http.get(f"{next(iter(urls.values()))}/v1/locate/{key}", raise_for_status=True) as answer:
        owners = [owner["name"] for owner in (await answer.json())["owners"]]
    held = {}
    for name, url in urls.items():
        async with http.get(f"{url}/v1/local/{key}") as answer:
            held[name] = await values_in(answer)
    strays = [
        f"stray: {key} is on {name}, not an owner" for name in held if held[name] and name not in owners
    ]
    return strays + divergences({key: {name: held[name] for name in owners}})


async def _for_each(keys, action):
    results, remaining = {}, iter(keys)

    async def work():
        for key in remaining:
            results[key] = await action(key)

    await asyncio.gather(*(work() for _ in range(KEYS_AT_ONCE)))
    return results
