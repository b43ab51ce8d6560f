"""Transfers between two keys: who gets a turn, and how soon a dead coordinator's keys are free."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from random import Random

import aiohttp

from tests.chaos.requests import Failed, session

CLIENTS = 24


@dataclass
class Turns:
    statuses: Counter
    by_client: list
    slowest_s: float


async def _transfer(http, url, keys):
    ops = [{"op": "increment", "key": key, "by": by} for key, by in zip(keys, (-1, 1), strict=True)]
    async with http.post(f"{url}/v1/transaction", json={"ops": ops}) as answer:
        await answer.read()
    return answer.status


def contend(cluster, seconds):
    """Half of the clients name the keys in the other order."""
    turns = Turns(Counter(), [0] * CLIENTS, 0)

    async def client(http, number, until):
        while (started := time.monotonic()) < until:
            keys = ["hot/a", "hot/b"][:: (-1) ** number]
            turns.statuses[await _transfer(http, cluster[number % 3].url, keys)] += 1
            turns.by_client[number] += 1
            turns.slowest_s = max(turns.slowest_s, time.monotonic() - started)

    async def run():
        async with session() as http:
            await asyncio.gather(*(client(http, it, time.monotonic() + seconds) for it in range(CLIENTS)))

    asyncio.run(run())
    return turns


def kill_coordinators(cluster, seed, kills):
    """For each kill amid transfers: the time until both keys were read and written, and their sum."""
    rng = Random(seed)

    async def until_it_dies(http, victim, keys):
        with suppress(Failed, aiohttp.ClientError):
            while True:
                await _transfer(http, victim.url, keys)

    async def strike(number):
        (victim, other), keys = rng.sample(cluster.nodes, 2), [f"orphans/{number}/{name}" for name in "ab"]
        async with session() as http:
            await _transfer(http, other.url, keys)
            transfers = asyncio.create_task(until_it_dies(http, victim, keys))
            await asyncio.sleep(rng.uniform(0.05, 0.1))
            victim.kill()
            killed_at = time.monotonic()
            total = sum(int(other.http.get(f"/v1/kv/{key}").raise_for_status().text) for key in keys)
            assert await _transfer(http, other.url, keys) == 200
            took_s = time.monotonic() - killed_at
            await transfers
        victim.start().wait_ready()
        cluster.wait_settled()
        return took_s, total

    return [asyncio.run(strike(number)) for number in range(kills)]
