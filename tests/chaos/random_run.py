"""Five or six nodes, killed and frozen at random while the ring changes. The seed fixes every fault."""

import shutil
import time
from collections import Counter
from dataclasses import dataclass
from random import Random

from tests.chaos.audit import audit
from tests.chaos.bank import CLIENTS, Bank
from tests.chaos.load import Load
from tests.chaos.settled import SettledWriters
from tests.chaos.snapshots import Auditor
from tests.chaos.tables import TableClients
from tests.chaos.watcher import Watcher
from tests.support.history import History
from tests.support.linearizability import AtomicHistory
from tests.support.processes import wait_until

# Purges happen within the run, and moves last long enough for faults to land in them.
FLAGS = ("--tombstone-grace", "2s", "--rebalance-rate", "128KiB")
FAULTS_PER_ROUND = 4
DOWN_MAX = 3
SETTLE_S = 180


@dataclass
class Outcome:
    faults: Counter
    history: History
    atomic_history: AtomicHistory
    requests_failed: int
    violations: list

    @property
    def writes_lost(self):
        """The checker names a lost write once for each read that missed it."""
        lost = (line for line in self.violations if line.startswith("lost:"))
        return len({line.partition(" is missing from ")[0] for line in lost})


def run(cluster, seed, duration_s, bank_clients=CLIENTS):
    """Takes five nodes with `FLAGS` and Memcached. Lasts until each kind of ring change has been made."""

    def memcached_port(url):
        return next(node.memcached_port for node in cluster if node.url == url)

    load = Load(
        [node.url for node in cluster],
        seed=seed,
        atomic=True,
        transactions=True,
        memcached_port=memcached_port,
    )
    chaos = Chaos(cluster, load, Random(seed))

    def urls():
        return [node.url for node in chaos.members]

    with Watcher(urls, load.history, seed) as watcher:
        with (
            load,
            SettledWriters(urls, seed) as writers,
            Bank(cluster.root, urls, seed, bank_clients) as bank,
            TableClients(urls, seed, copies=bank_clients // 3) as tables,
            Auditor(urls, seed) as auditor,
        ):
            chaos.play(duration_s)
            wait_until(lambda: load.transactions and bank.has_served(), SETTLE_S, "transactions to succeed")
            wait_until(tables.has_served, SETTLE_S, "requests for tables to succeed")
            wait_until(lambda: auditor.counts["snapshots"], SETTLE_S, "a snapshot to be read")
        cluster.wait_settled(chaos.members, SETTLE_S)
        gaps = watcher.gaps(logs_lost=chaos.faults["roll back"])
    print(f"the watcher got {watcher.events:,} events, and {watcher.expiries} of its cursors expired")
    print(f"{load.memcached_calls:,} calls were Memcached's")
    print(
        f"{writers.calls:,} calls of the Python client returned; {writers.slow_calls} outlasted its time-out"
    )
    assert watcher.events and load.memcached_calls and writers.calls
    violations = audit(load, {node.name: node.url for node in chaos.members}) + gaps
    wait_until(
        lambda: not any(node.metric("kvstore_unsettled_records") for node in chaos.members),
        what="the last lock and ledger to be settled",
    )
    violations += writers.violations() + bank.violations() + tables.violations()
    violations += auditor.violations(chaos.members)
    print(f"tables: {dict(tables.counts)}; snapshots: {dict(auditor.counts)}")
    print(f"{load.transactions:,} transactions were checked for their order; the bank: {dict(bank.counts)}")
    return Outcome(chaos.faults, load.history, load.atomic_history, len(load.failures), violations)


class Chaos:
    def __init__(self, cluster, load, rng):
        self.faults = Counter()
        self.members = list(cluster)
        self._cluster = cluster
        self._load = load
        self._rng = rng
        self._leavers = []
        self._remedies = {}  # By node, what ends its fault.
        self._started = time.monotonic()

    def play(self, duration_s):
        deck = [self._resize, self._resize, self._reweight, self._replace, self._roll_back]
        for change in self._rng.sample(deck, len(deck)):
            self._round(change)
        while time.monotonic() - self._started < duration_s:
            self._round(self._rng.choice([*deck, None, None, None]))

    def _round(self, change):
        if change:
            # Also drains the hints: a second disk lost before that could take the last copy of a write.
            self._wait_whole()
            change()
            self._load.steer([node.url for node in self.members + self._leavers])
        for _ in range(FAULTS_PER_ROUND):
            self._inject()
            time.sleep(self._rng.choice([0.2, 0.5, 1, 3]))
        while self._remedies:
            self._remedies.popitem()[1]()
        if change:
            self._wait_whole()
        while self._leavers:
            self._load.steer([node.url for node in self.members])
            self._leavers.pop().kill()

    def _inject(self):
        if self._remedies and (len(self._remedies) >= DOWN_MAX or self._rng.random() < 0.4):
            self._remedies.pop(self._rng.choice(list(self._remedies)))()
        nodes, draw = self.members + self._leavers, self._rng.random()
        victim = self._rng.choice([node for node in nodes if node not in self._remedies])
        if draw < 0.04:
            self._note("kill all")
            self._remedies.clear()
            for node in nodes:
                node.kill()
            for node in nodes:
                node.start()
        elif draw < 0.5:
            self._note("kill", victim.name)
            assert victim.running, victim.log()
            victim.kill()
            self._remedies[victim] = victim.start
        else:
            self._note("freeze", victim.name)
            victim.freeze()
            self._remedies[victim] = victim.thaw

    def _resize(self):
        zone_sizes = Counter(node.zone for node in self.members)
        if len(self.members) == 5:
            joiner = self._cluster.new_node(zone=min(zone_sizes, key=zone_sizes.get))
            self._note("join", joiner.name)
            self.members.append(joiner.start().wait_ready())
        else:
            leaver = self.members.pop(self._rng.randrange(len(self.members)))
            self._note("leave", leaver.name)
            self._command("leave", name=leaver.name)
            self._leavers.append(leaver)

    def _reweight(self):
        name, weight = self._rng.choice(self.members).name, round(self._rng.uniform(0.5, 2), 2)
        self._note("reweight", f"{name} to {weight}")
        self._command("reweight", name=name, weight=weight)

    def _replace(self):
        node = self._rng.choice(self.members)
        self._note("replace", node.name)
        node.kill()
        node.empty()
        node.join = [member.address for member in self.members]
        node.start()

    def _roll_back(self):
        """A node runs for a while, and is then started from a copy of its directory that was made before."""
        node, copy = self._rng.choice(self.members), self._cluster.root / "copy"
        self._note("roll back", node.name)
        node.kill()
        shutil.copytree(node.directory, copy)
        node.start().wait_ready()
        self._load.wait_for_answers(20)
        self._cluster.wait_settled(self.members, SETTLE_S)
        node.kill()
        node.empty()
        copy.rename(node.directory)
        node.start()

    def _wait_whole(self):
        self._cluster.wait_settled(self.members, SETTLE_S)
        wait_until(lambda: not any(node.member(node.name)["problem"] for node in self.members), SETTLE_S)

    def _command(self, command, **body):
        member = self._rng.choice(self.members)
        wait_until(lambda: member.admin(command, **body).is_success, what=f"{command} to be agreed")

    def _note(self, kind, subject=""):
        self.faults[kind] += 1
        print(f"{time.monotonic() - self._started:7.1f} s  {kind} {subject}", flush=True)
