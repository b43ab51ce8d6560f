"""Writers with the real Python client, each alone on its keys. A key must keep what its last call wrote."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random

import kvstore

WRITERS = 3
CALLS_PER_KEY = 4
TIMEOUT_S = 0.3  # Far below a freeze, so that many attempts are given up and run later.


class SettledWriters:
    """They run for the length of a `with` block."""

    def __init__(self, urls, seed):
        self._urls, self._seed = urls, seed
        self._ending = threading.Event()
        self._allowed = {}  # By key: what it may hold. None stands for no value.
        self._found = []
        self.calls = self.slow_calls = 0

    def __enter__(self):
        self._threads = ThreadPoolExecutor(WRITERS)
        self._writers = [self._threads.submit(self._write, number) for number in range(WRITERS)]
        return self

    def __exit__(self, *_):
        self._ending.set()
        self._threads.shutdown()
        for writer in self._writers:
            writer.result()

    def violations(self):
        """To be asked once the cluster has healed, and every late attempt has had its chance."""
        with kvstore.Client(self._urls()) as client:
            for key in self._allowed:
                self._check(client, key)
        return self._found

    def _write(self, writer):
        rng = Random(f"{self._seed} {writer}")
        while not self._ending.is_set():
            with kvstore.Client(self._urls(), timeout=TIMEOUT_S, retry_for=5) as client:
                for _ in range(20):
                    if not self._ending.is_set():
                        self._write_a_key(client, rng, f"settled/{writer}/{rng.getrandbits(48)}")

    def _write_a_key(self, client, rng, key):
        """It is left alone after a call that raised, which may take effect at any time."""
        context = rng.choice([kvstore.NO_CONTEXT, None])
        self._allowed[key] = {None}
        for number in range(CALLS_PER_KEY):
            value, started = None if not context and rng.random() < 0.3 else b"%d" % number, time.monotonic()
            try:
                if context:
                    context = client.put(key, value, context=context).context
                elif value:
                    client.put_many({key: value}) if rng.random() < 0.3 else client.put(key, value)
                else:
                    client.delete(key)
            except (kvstore.Unavailable, kvstore.BatchError):
                self._allowed[key].add(value)
                return
            self._allowed[key] = {value}
            self.calls += 1
            self.slow_calls += time.monotonic() - started > TIMEOUT_S
            with suppress(kvstore.Unavailable):
                self._check(client, key)
            time.sleep(0.03)

    def _check(self, client, key):
        values = [sibling.value for sibling in client.read(key).siblings] or [None]
        allowed = self._allowed[key]
        if not allowed.issuperset(values) or (len(values) > 1 and len(allowed) == 1):
            self._found.append(f"unsettled: {key} holds {values}, and its last call wrote {allowed}")
