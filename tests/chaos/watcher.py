"""A watcher that is sent to another node every two seconds, and the check of what it ends with."""

import threading
import time
from base64 import b64decode
from contextlib import suppress
from random import Random
from types import SimpleNamespace

import httpx

from kvstore.watch import cursors
from tests.support.api import watching
from tests.support.processes import wait_until

VISIT_S = 2
PATIENCE_S = 45


class Watcher:
    def __init__(self, urls, history, seed):
        """`urls` gives those of the members."""
        self._urls, self._history, self._rng = urls, history, Random(seed)
        self._cluster_id = httpx.get(f"{urls()[0]}/v1/status", trust_env=False).json()["cluster_id"]
        self._copy, self._cursor = {}, ""
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self.events = self.expiries = 0

    def __enter__(self):
        self._thread.start()
        wait_until(lambda: self._cursor)
        return self

    def __exit__(self, *_):
        self._ending.set()
        self._thread.join()

    def gaps(self, logs_lost):
        """Call it once the load has ended. Each change log that a fault has lost may cost one cursor."""
        deadline = time.monotonic() + PATIENCE_S
        while True:
            held, copy = self._store(), {key: values for key, values in self._copy.copy().items() if values}
            found = [
                f"gap: the watcher has {copy.get(key)} for {key}, and the store {held.get(key)}"
                for key in sorted({*held, *copy})
                if held.get(key) != copy.get(key)
            ]
            if not found or time.monotonic() > deadline:
                return found + ["expired: a cursor"] * (self.expiries > logs_lost)
            time.sleep(0.5)

    def _store(self):
        held, query = {}, {"values": "true", "cursor": ""}
        while query["cursor"] is not None:
            answer = httpx.get(f"{self._urls()[0]}/v1/keys", params=query, trust_env=False, timeout=15)
            page = answer.raise_for_status().json()
            held |= {item["key"]: _values(item) for item in page["items"]}
            query["cursor"] = page["cursor"]
        return held

    def _run(self):
        while not self._ending.wait(0.05):
            url = self._rng.choice(self._urls())
            with (
                httpx.Client(base_url=url, trust_env=False, timeout=VISIT_S) as http,
                suppress(httpx.TransportError),
            ):
                try:
                    self._visit(SimpleNamespace(http=http))
                except AssertionError:  # Any status but 200.
                    self._cursor, self.expiries = "", self.expiries + 1

    def _visit(self, node):
        copy, leave_at = self._copy if self._cursor else {}, time.monotonic() + VISIT_S
        with watching(node, initial="true", cursor=self._cursor, heartbeat=1) as blocks:
            for block in blocks:
                if key := block.get("data", {}).get("key"):
                    copy[key] = _values(block["data"])
                    self._history.event(0, key, copy[key])
                    self.events += 1
                if "id" in block:
                    if not self._cursor and self._lacks_a_log(block["id"]):
                        return
                    self._copy, self._cursor = copy, block["id"]
                if self._cursor and time.monotonic() > leave_at:
                    return

    def _lacks_a_log(self, cursor):
        """A watch that begins beside a silent member lacks its log, and would expire one fault sooner."""
        return None in cursors.parse(cursor, self._cluster_id).offsets.values()


def _values(item):
    return sorted(b64decode(it["value"]) for it in item.get("siblings", [item]) if "value" in it)
