"""Clients that overwrite, update with contexts, delete and read, recording all of it in a history."""

import asyncio
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import aiohttp

from tests.chaos.memcached import PREFIX, perform_memcached, request_for
from tests.chaos.requests import Failed, Unexpected, perform, perform_atomic, perform_transaction, session
from tests.support.history import NOTHING_SEEN, History
from tests.support.processes import wait_until
from tests.support.serializability import TransactionHistory

CLIENTS = 8
ATOMIC_CLIENTS = 4
ATOMIC_CALLS_PER_KEY = 30
PAUSE_S = 0.02
PATIENCE_S = 0.2  # A client then leaves its request pending, or one frozen node would soon hold them all.
PROBE_TIMEOUT_S = 0.25
OPERATIONS_PER_KEY = 60  # Keeps the checker quick, and siblings below their limit.
BUSY_KEYS = ("plain/a", "plain/b", "cart/a", "cart/b", "cart/c", "mixed/a")


class Load:
    """Runs in a thread of its own, for the length of a `with` block."""

    def __init__(
        self,
        urls,
        *,
        seed=0,
        quorums=(None, "sloppy"),
        ask_if_ready=False,
        atomic=False,
        atomic_quorum=None,
        transactions=False,
        memcached_port=None,
    ):
        """With `ask_if_ready`, clients act as a load balancer does, and pass over a node that is not.

        `memcached_port` gives that of a URL. Half of the atomic calls that suit it then go there.
        """
        self._memcached_port = memcached_port
        self._has_transactions = transactions
        self.memcached_calls = self.transactions = 0
        self.history = History(time.monotonic)
        self.atomic_history = TransactionHistory(time.monotonic)
        self._atomic_clients, self._atomic_calls = ATOMIC_CLIENTS * atomic, 0
        self.failures = []
        self.unexpected = []
        self.answers = Counter()  # By the node's URL.
        self.slowest_s = 0.0
        self._urls = list(urls)
        self._rng = Random(seed)
        self._quorums, self._atomic_quorum = quorums, atomic_quorum
        self._ask_if_ready = ask_if_ready
        self._pending = Counter()
        self._uses = Counter()
        self._still_keys = []  # Written once, so that no later write or delete can hide their loss.
        self._ending = False

    def __enter__(self):
        self._thread = ThreadPoolExecutor(1)
        self._outcome = self._thread.submit(asyncio.run, self._run())
        return self

    def __exit__(self, *_):
        self._ending = True
        self._thread.shutdown()
        self._outcome.result()

    def steer(self, urls):
        """Send to these nodes from now on. Returns once no request to another is pending."""
        dropped, self._urls = set(self._urls) - set(urls), list(urls)
        wait_until(lambda: not any(self._pending[url] for url in dropped), what="pending requests")

    def wait_for_answers(self, count):
        """Until every node in use has given this many more."""
        goals = {url: self.answers[url] + count for url in self._urls}
        wait_until(lambda: all(self.answers[url] >= goals[url] for url in goals), 60, f"{count} answers each")

    async def _run(self):
        async with session() as self._http, asyncio.TaskGroup() as self._tasks:
            for _ in range(CLIENTS):
                self._tasks.create_task(self._client())
            for _ in range(self._atomic_clients):
                self._tasks.create_task(self._atomic_client())

    async def _atomic_client(self):
        while not self._ending:
            await asyncio.wait([self._tasks.create_task(self._atomic_request())], timeout=PATIENCE_S)
            await asyncio.sleep(self._rng.expovariate(1 / PAUSE_S))

    async def _atomic_request(self):
        url, key = self._rng.choice(self._urls), f"{PREFIX}{self._atomic_calls // ATOMIC_CALLS_PER_KEY}"
        # Every other key is three that transactions tie together.
        is_tied = self._has_transactions and self._atomic_calls // ATOMIC_CALLS_PER_KEY % 2
        self._atomic_calls += 1
        if is_tied and self._rng.random() < 0.5:
            await self._transaction(url, [key + name for name in self._rng.sample("abc", 2)])
            return
        key += self._rng.choice("abc") if is_tied else ""
        call, etag = self.atomic_history.random_call(self._rng, key, [1, 900])
        try:
            if self._memcached_port and self._rng.random() < 0.5 and (request := request_for(call, etag)):
                await perform_memcached(self._memcached_port(url), self.atomic_history, call, request)
                self.memcached_calls += 1
            else:
                await perform_atomic(self._http, url, self.atomic_history, call, etag, self._atomic_quorum)
        except Failed:
            pass
        except Unexpected as error:
            self.unexpected.append(f"unexpected: {call} at {url}: {error}")

    async def _transaction(self, url, keys):
        etags = dict(self.atomic_history.random_call(self._rng, key, [1, 900]) for key in keys)
        for call in etags:
            call.condition = self._rng.choice([call.condition, None])  # Or nearly all would be refused.
        try:
            await perform_transaction(self._http, url, self.atomic_history, etags)
            self.transactions += 1
        except Failed:
            pass
        except Unexpected as error:
            self.unexpected.append(f"unexpected: {list(etags)} at {url}: {error}")

    async def _client(self):
        latest = {}  # By key, the last operation that gave this client a context.
        while not self._ending:
            await asyncio.wait([self._tasks.create_task(self._request(latest))], timeout=PATIENCE_S)
            await asyncio.sleep(self._rng.expovariate(1 / PAUSE_S))

    async def _request(self, latest):
        url = self._rng.choice(self._urls)
        self._pending[url] += 1
        try:
            if url in self._urls and (not self._ask_if_ready or await self._is_ready(url)):
                await self._send(url, self._next_operation(latest), latest)
        finally:
            self._pending[url] -= 1

    async def _is_ready(self, url):
        try:
            async with asyncio.timeout(PROBE_TIMEOUT_S), self._http.get(f"{url}/readyz") as answer:
                await answer.read()
        except (Failed, aiohttp.ClientError, TimeoutError):
            return False
        return answer.ok

    async def _send(self, url, op, latest):
        try:
            await perform(self._http, url, self.history, op, self._rng.choice(self._quorums))
        except Failed as failure:
            self.failures.append(f"{op} at {url}: {failure}")
        except Unexpected as error:
            self.unexpected.append(f"unexpected: {op} at {url}: {error}")
        else:
            latest[op.key] = op
            self.answers[url] += 1
        self.slowest_s = max(self.slowest_s, time.monotonic() - op.start)

    def _next_operation(self, latest):
        rng, history, draw = self._rng, self.history, self._rng.random()
        if draw < 0.08 or not self._still_keys:
            self._still_keys.append(f"still/{len(self._still_keys)}")
            return history.put(self._still_keys[-1], rng.choice([None, NOTHING_SEEN]))
        if draw < 0.2:
            return history.get(rng.choice(self._still_keys))
        family = rng.choice(BUSY_KEYS)
        key = f"{family}{self._uses[family] // OPERATIONS_PER_KEY}"
        self._uses[family] += 1
        if draw < 0.55:
            return history.get(key)
        with_context = family.startswith("cart") or (family.startswith("mixed") and rng.random() < 0.6)
        write = history.delete if draw < 0.62 else history.put
        return write(key, latest.get(key, NOTHING_SEEN) if with_context else None)
