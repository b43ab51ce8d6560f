"""Clients in processes of their own move money between ten accounts, and are killed and frozen meanwhile.

Each transfer also counts up a receipt of its own, so the audit can tell how often it has taken effect.
"""

import json
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from itertools import count
from random import Random

import kvstore

ACCOUNTS = [f"bank/accounts/{number}" for number in range(10)]
OPENING = 100
CLIENTS = 12
PAUSE_S = 0.3
FAULT_EVERY_S = 36.0  # For each client.


class Bank:
    """Runs for the length of a `with` block. `urls` gives the present members."""

    def __init__(self, root, urls, seed, clients=CLIENTS):
        self._root, self._urls, self._rng, self._size = root, urls, Random(seed), clients
        self._clients, self._numbers = [], count()
        self._ending = threading.Event()
        self.counts = Counter()

    def __enter__(self):
        with kvstore.Client(self._urls()) as client:
            client.put_many(dict.fromkeys(ACCOUNTS, str(OPENING)))
        self._clients = [self._start() for _ in range(self._size)]
        self._tormentor = threading.Thread(target=self._torment)
        self._tormentor.start()
        return self

    def __exit__(self, *_):
        self._ending.set()
        self._tormentor.join()
        for process in self._clients:
            self._kill(process)

    def has_served(self):
        """Whether a transfer and an audit have both succeeded."""
        return {kind for kind, _, _ in self._notes()} >= {"committed", "audited"}

    def violations(self):
        """Call it once the cluster has healed, and no request is running."""
        transfers, outcomes, found = {}, {}, []
        for kind, name, detail in self._notes():
            self.counts[kind] += 1
            if kind == "begun":
                transfers[name] = detail
            elif kind != "audited":
                outcomes[name] = kind
            elif sum(detail) != OPENING * len(ACCOUNTS) or min(detail) < 0:
                found.append(f"torn: an audit saw {detail}")
        with kvstore.Client(self._urls()) as client:
            receipts, balances = client.get_many(transfers), client.get_many(ACCOUNTS)
        expected = Counter(dict.fromkeys(ACCOUNTS, OPENING))
        for name, (source, target, amount) in transfers.items():
            times, outcome = receipts[name].json() if receipts[name] else 0, outcomes.get(name, "unknown")
            if times not in {"committed": [1], "unknown": [0, 1]}.get(outcome, [0]):
                found.append(f"miscounted: {name} was {outcome}, and took effect {times} time(s)")
            expected.update({source: -amount * times, target: amount * times})
        if (held := {key: entry.json() for key, entry in balances.items()}) != dict(expected):
            found.append(f"miscounted: the accounts hold {held}, and the receipts say {dict(expected)}")
        return found + ["crashed: a client of the bank"] * self.counts["crashed"]

    def _notes(self):
        for path in self._root.glob("bank-*.log"):
            yield from map(json.loads, path.read_text().split("\n")[:-1])

    def _start(self):
        number = next(self._numbers)
        urls = self._rng.sample(self._urls(), len(self._urls()))
        with (self._root / f"bank-{number}.log").open("w") as log:
            command = [sys.executable, "-P", __file__, ",".join(urls), str(number)]
            return subprocess.Popen(command, stdout=log)

    def _kill(self, process):
        self.counts["crashed"] += process.poll() is not None
        process.kill()
        process.wait()

    def _torment(self):
        while not self._ending.wait(self._rng.expovariate(self._size / FAULT_EVERY_S)):
            process = self._clients[index := self._rng.randrange(self._size)]
            if self._rng.random() < 0.5:
                self.counts["clients killed"] += 1
                self._kill(process)
                self._clients[index] = self._start()
            else:
                self.counts["clients frozen"] += 1
                process.send_signal(signal.SIGSTOP)
                self._ending.wait(self._rng.choice([0.3, 3]))
                process.send_signal(signal.SIGCONT)


def _note(*fields):
    print(json.dumps(fields), flush=True)


def _transfer(client, rng, receipt):
    """Half of them leave the bound to the node, and half read the balance and decide for themselves."""
    (source, target), amount, reads = rng.sample(ACCOUNTS, 2), rng.randint(1, 60), rng.random() < 0.5

    def move(tx):
        if reads:
            found = {key: tx.get(key).json() for key in (source, target)}
            if found[source] < amount:
                raise OverflowError
            tx.put(source, json=found[source] - amount)
            tx.put(target, json=found[target] + amount)
        else:
            tx.increment(source, -amount, min=0)
            tx.increment(target, amount)
        tx.increment(receipt)

    _note("begun", receipt, [source, target, amount])
    try:
        client.transact(move)
    except (kvstore.ConditionFailed, OverflowError):
        return "refused"
    except kvstore.OutcomeUnknown:
        return "unknown"
    except kvstore.Unavailable:
        return "unavailable"
    return "committed"


def _audit(client, rng):
    def one_by_one(tx):
        return [tx.get(key).json() for key in ACCOUNTS]

    def at_once(tx):
        return [entry.json() for entry in tx.get_many(ACCOUNTS).values()]

    with suppress(kvstore.Unavailable):
        _note("audited", "", client.transact(rng.choice([one_by_one, at_once, at_once])))


def _serve(urls, number):
    rng = Random(number)
    with kvstore.Client(urls, timeout=3, retry_for=6, route=rng.random() < 0.5) as client:
        for turn in count():
            if rng.random() < 0.25:
                _audit(client, rng)
            else:
                receipt = f"bank/receipts/{number}/{turn}"
                _note(_transfer(client, rng, receipt), receipt, None)
            time.sleep(rng.expovariate(1 / PAUSE_S))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
