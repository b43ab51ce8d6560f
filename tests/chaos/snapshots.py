"""Takes snapshots and exports while the banks' clients transfer money, and adds up what they hold."""

import base64
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from random import Random

import kvstore
from tests.chaos.bank import ACCOUNTS, OPENING, Bank
from tests.chaos.tables import TableClients
from tests.support.processes import kvstore as run
from tests.support.processes import wait_until

TOTAL = OPENING * len(ACCOUNTS)
PREFIX = "bank/accounts/"
EVERY_S = 3.0
KEPT = 3
REQUEST_S_MAX = 4.0
ROUNDS = 10  # In each of five conditions.


class Auditor:
    """`urls` gives the present members. As a `with` block, it audits every few seconds."""

    def __init__(self, urls, seed):
        self._urls, self._rng = urls, Random(seed)
        self._ending, self._balances, self._found = threading.Event(), {}, []
        self._refused = set()
        self.counts = Counter()

    def __enter__(self):
        self._thread = ThreadPoolExecutor(1)
        self._running = self._thread.submit(self._repeat)
        return self

    def __exit__(self, *_):
        self._ending.set()
        self._thread.shutdown()
        self._running.result()

    def snapshot(self, url=None):
        """Whether one was taken and read."""
        name = f"audit-{self._rng.getrandbits(32)}"
        try:
            with kvstore.Client(url or self._rng.choice(self._urls()), route=False, retry_for=0) as one:
                one.create_snapshot(name)
        except kvstore.Unavailable as error:
            self.counts["snapshots that failed"] += 1
            if error.facts.get("maybe_applied") is False:
                self._refused.add(name)
            return False
        with self._client() as client, suppress(kvstore.Unavailable):
            self._balances[name] = balances = _balances_in(client, name)
            self._check("snapshots", *balances)
            for old in list(self._balances)[:-KEPT]:
                self._read_again(client, old)
            return True
        return False

    def export(self):
        """Whether one was made."""
        result = run("export", "-", "--url", ",".join(self._urls()), "--retry-for", "20s")
        if result.returncode:
            self.counts["exports that failed"] += 1
            return False
        lines = list(map(json.loads, result.stdout.splitlines()))
        values = [it["siblings"][0]["value"] for it in lines if it.get("key", "").startswith(PREFIX)]
        items = [it["item"] for it in lines if it.get("table") == "bank" and "item" in it]
        self._check("exports", [int(base64.b64decode(it)) for it in values], _balances_of(items))
        return True

    def violations(self, members):
        """Call it once the cluster has healed."""
        with self._client() as client:
            for listed in client.snapshots().snapshots:
                if listed.name in self._refused:
                    self._found.append(f"left over: {listed.name}, which was refused")
                if listed.name in self._balances and listed.readable:
                    self._read_again(client, listed.name)
                else:
                    client.delete_snapshot(listed.name)
        wait_until(
            lambda: not any(any(it.directory.glob("snapshots/*.draft")) for it in members), 60, "drafts"
        )
        return self._found

    def _repeat(self):
        while not self._ending.wait(self._rng.expovariate(1 / EVERY_S)):
            self.snapshot()

    def _read_again(self, client, name):
        with suppress(kvstore.Rejected):  # An earlier deletion may have taken effect.
            if (again := _balances_in(client, name)) != self._balances[name]:
                self._found.append(f"unsteady: {name} read as {self._balances[name]}, and then as {again}")
            self.counts["snapshots read again"] += 1
            client.delete_snapshot(name)
        del self._balances[name]

    def _check(self, kind, *banks):
        self.counts[kind] += 1
        if any(sum(balances) != TOTAL or min(balances) < 0 for balances in banks):
            self._found.append(f"torn: one of the {kind} has {banks}")

    def _client(self):
        return kvstore.Client(self._rng.sample(self._urls(), len(self._urls())), retry_for=10)


def _balances_in(client, name):
    plain = [int(reading.siblings[0].value) for _, reading in client.items(PREFIX, snapshot=name)]
    items, cursor = [], ""
    while cursor is not None:
        page = client.table_page("bank", cursor=cursor, snapshot=name)
        items, cursor = items + [json.loads(bytes(item)) for item in page.items], page.cursor
    return plain, _balances_of(items)


def _balances_of(items):
    return [int(item["balance"]["N"]) for item in items if "balance" in item]


def in_every_condition(cluster, seed):
    """Takes six nodes. Returns the counts and the violations."""

    def urls():
        return [node.url for node in cluster if node.running]

    rng, auditor = Random(seed), Auditor(urls, seed)
    with Bank(cluster.root, urls, seed) as bank, TableClients(urls, seed, copies=2) as tables:
        for condition in (_calm, _zone_down, _moving):
            with condition(cluster):
                for _ in range(ROUNDS):
                    assert auditor.snapshot() and auditor.export(), f"one failed in {condition.__name__}"
        for harm in ("kill", "freeze"):
            for _ in range(ROUNDS):
                _audit_beside_a_fault(cluster, auditor, rng, harm)
    cluster.wait_settled()
    time.sleep(REQUEST_S_MAX)  # The bank's clients were killed, and their last transfers may still commit.
    found = auditor.violations([node for node in cluster if node.running]) + bank.violations()
    found += tables.violations()
    wait_until(lambda: not any(node.metric("kvstore_snapshots") for node in cluster), what="all to be freed")
    return auditor.counts + Counter(transfers=bank.counts["committed"] + tables.counts["committed"]), found


def _audit_beside_a_fault(cluster, auditor, rng, harm):
    """The node may be the coordinator. A snapshot that then fails is taken again."""
    victim, coordinator = rng.choice(cluster.nodes), rng.choice(cluster.nodes)
    with ThreadPoolExecutor(2) as pool:
        exporting = pool.submit(auditor.export)
        time.sleep(0.4)  # For the command to start.
        taking = pool.submit(auditor.snapshot, coordinator.url)
        time.sleep(0.4 * rng.random())
        getattr(victim, harm)()
        time.sleep(2.5)
        victim.thaw() if harm == "freeze" else victim.start().wait_ready()
        assert (taking.result() or auditor.snapshot()) and exporting.result()


@contextmanager
def _calm(cluster):
    yield


@contextmanager
def _zone_down(cluster):
    zone = [node for node in cluster if node.zone == "a"]
    for node in zone:
        node.kill()
    yield
    for node in zone:
        node.start().wait_ready()


@contextmanager
def _moving(cluster):
    cluster[0].admin("throttle", rate=1024).raise_for_status()
    cluster.new_node().start().wait_ready()
    wait_until(lambda: cluster[0].status()["move"])
    yield
    assert cluster[0].status()["move"], "the move ended too soon"
    cluster[0].admin("throttle", rate=1 << 30).raise_for_status()
    cluster.wait_settled()
