"""Puts a node together from its parts, and runs their background work."""

import asyncio
from functools import partial

from cluster.membership.agreement import Agreement
from cluster.membership.gossip import Gossip
from cluster.membership.joining import Entry
from cluster.membership.spread import TopologySpread
from cluster.membership.view import Membership
from cluster.moves.cleanup import Handover
from cluster.moves.director import Director
from cluster.moves.pacing import Courtesy
from cluster.moves.rebalancer import Rebalancer
from cluster.moves.reconcile import Reconciler
from cluster.moves.throttle import Throttle
from cluster.placement import changes
from cluster.placement.ring import CELLS
from cluster.ports import Environment
from cluster.rpc.peers import Peers
from cluster.tasks import Tasks
from kvstore.admin.commands import Admin
from kvstore.admin.status import Observer, Report
from kvstore.healing.anti_entropy import AntiEntropy
from kvstore.healing.handoff import Handoff
from kvstore.healing.purge import Purger
from kvstore.release import VERSION
from kvstore.requests.coordinator import Coordinator
from kvstore.requests.listing import Lister
from kvstore.requests.reads import Reader
from kvstore.requests.replica import Replica, Stamps
from kvstore.requests.rounds import Links
from kvstore.requests.traffic import WINDOW_S, Traffic
from kvstore.requests.writes import Writer
from kvstore.settings import Settings, identity
from kvstore.stats import Stats
from kvstore.storage.disk import Disk
from kvstore.storage.hints import Hints
from kvstore.storage.records import Records
from kvstore.storage.store import Store

RECLAIM_AFTER_BYTES = 1 << 20


class Node:
    def __init__(self, settings: Settings, disk: Disk, env: Environment) -> None:
        self.settings = settings
        self._env = env
        self._loop = asyncio.get_running_loop()
        self.tasks = tasks = Tasks()
        self.stats = stats = Stats()
        self.traffic = Traffic(stats, env.rng, self._loop.time())

        self.store = store = Store(disk, stats)
        self.records = records = Records(store, self.now_ms)
        self.hints = hints = Hints(store, settings.hint_bytes_max)

        self.membership = membership = Membership(identity(settings, store, env.rng), store, env.wall_clock())
        self.peers = peers = Peers(membership, store, env, tasks)
        spread = TopologySpread(membership, peers, tasks)
        self.gossip = gossip = Gossip(membership, peers, spread, env, tasks)
        self._agreement = agreement = Agreement(membership, peers, spread, store, env)
        self._entry = Entry(
            membership,
            peers,
            spread,
            agreement,
            gossip,
            store,
            env,
            seeds=settings.join,
            replicas=settings.replicas,
            replaces=settings.replace,
        )

        courtesy = Courtesy(env.wall_clock, lambda: stats.operations + stats.replica_operations)
        reconciler = Reconciler(membership, peers, records, courtesy)
        self.throttle = throttle = Throttle(self._rate)
        self._rebalancer = Rebalancer(
            membership, peers, gossip, reconciler, records, store, throttle, env, tasks
        )
        self._handover = Handover(membership, peers, reconciler, records, store, throttle, env, tasks)
        self._director = Director(
            membership, peers, gossip, agreement, env, give_up_after_s=settings.give_up_move_after_s
        )

        links = Links(membership, peers, gossip, spread, self._loop)
        stamps = Stamps(env.wall_clock)
        replica = Replica(membership, peers, records, hints, stamps, settings, stats, env.rng, self.now_ms)
        reader, writer = (
            Reader(links, stats, self.now_ms),
            Writer(links, replica, hints, stamps, stats, env.rng),
        )
        self.reads = Coordinator(reader.serve, links, tasks, stats, settings.request_timeout_s)
        self.writes = Coordinator(writer.serve, links, tasks, stats, settings.request_timeout_s)
        self.lister = Lister(links, records, settings.request_timeout_s, self.now_ms)

        self._handoff = Handoff(links, hints, records, stats)
        self._anti_entropy = AntiEntropy(links, reconciler, stats, env, settings.repair_interval_s)
        store.on_reload(self._anti_entropy.catch_up)
        self._purger = Purger(links, records, hints, settings, stats, self.now_ms)
        self.observer = Observer(links, env, self._report, self._rate)
        self.admin = Admin(links, agreement, self.observer, env, self._rate)

    def start(self) -> None:
        self.tasks.spawn(self._entry.run())
        self.gossip.start(self.settings.join)
        self._rebalancer.start()
        self.tasks.every(0.25, self._director.step)
        self.tasks.every(1.0, self._agreement.close_open_vote)
        self.tasks.every(0.5, self._hand_over)
        self.tasks.every(0.5, self._handoff.run)
        self.tasks.every(1.0, self._anti_entropy.run)
        self.tasks.every(1.0, self.store.maintain)
        self.tasks.every(self._purger.interval_s, self._purger.run)
        self.tasks.every(WINDOW_S, self._keep_house)

    async def stop(self) -> None:
        await self.tasks.close()

    def now_ms(self) -> int:
        return int(self._env.wall_clock() * 1000)

    def _rate(self) -> int:
        return self.membership.topology.rate or self.settings.rebalance_rate

    async def _hand_over(self) -> None:
        await self._handover.run()
        me = self.membership.me.id
        draining = any(member.id == me for member in self.membership.topology.draining)
        if draining and self._handover.clean and not self.hints.counts:
            await self._agreement.change(partial(changes.finish_draining, node=me))

    async def _keep_house(self) -> None:
        self.traffic.end_window(self._loop.time())
        if self.records.freed_bytes >= RECLAIM_AFTER_BYTES:
            self.records.freed_bytes = 0
            self.store.reclaim()

    def _report(self) -> Report:
        return Report(
            version=VERSION,
            epoch=self.membership.topology.epoch,
            keys=self.records.live_keys,
            stored_bytes=self.records.tree.size([(0, CELLS)]),
            hints=list(self.hints.counts.items()),
            holds_only_its_own=self._handover.clean,
            problem=self.store.problem or self.membership.obstacle,
            progress=self._rebalancer.progress(),
            repair_peers_left=self._anti_entropy.peers_left,
            catching_up=self._anti_entropy.catching_up,
            repaired_records=self.stats.anti_entropy_records,
            requests_per_s=self.traffic.requests_per_s,
            replica_operations_per_s=self.traffic.replica_operations_per_s,
            hot_keys=self.traffic.hot_keys,
        )
