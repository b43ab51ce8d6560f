"""Puts a node together from its parts, and runs their background work."""

import asyncio
from collections.abc import Callable
from functools import partial

from cluster.membership.agreement import Agreement
from cluster.membership.clock import SAMPLE_INTERVAL_S, AgreedClock
from cluster.membership.disks import CHECK_INTERVAL_S, Disks
from cluster.membership.founding import Wishes
from cluster.membership.gossip import Gossip
from cluster.membership.joining import Joining
from cluster.membership.level import LevelRaiser
from cluster.membership.mesh import Mesh
from cluster.membership.spread import TopologySpread
from cluster.membership.view import Membership
from cluster.membership.witnesses import Continuity, Origin, Witness
from cluster.moves.cleanup import Cleanup
from cluster.moves.director import Director
from cluster.moves.pacing import Pacer
from cluster.moves.rebalancer import Rebalancer
from cluster.moves.reconcile import Reconciler
from cluster.moves.throttle import Throttle
from cluster.placement import changes
from cluster.placement.ring import CELLS
from cluster.placement.topology import LEVEL
from cluster.ports import Environment
from cluster.rpc.peers import Peers
from cluster.tasks import Tasks
from kvstore.admin.commands import Admin
from kvstore.admin.latency import Latency
from kvstore.admin.monitor import WarningMonitor
from kvstore.admin.report import Report
from kvstore.admin.status import Observer
from kvstore.admin.traffic import WINDOW_S, Traffic
from kvstore.admin.vitals import Vitals, concerns_of
from kvstore.atomic.acceptor import Acceptor
from kvstore.atomic.proposer import Proposer
from kvstore.atomic.reads import LinearizableReader, QuorumReader
from kvstore.atomic.routing import AtomicRouter
from kvstore.healing.anti_entropy import AntiEntropy
from kvstore.healing.expiry import Expirer
from kvstore.healing.handoff import Handoff
from kvstore.healing.mending import Mender
from kvstore.healing.purge import Purger
from kvstore.healing.rollback import RollbackRecovery
from kvstore.healing.scrub import Scrubber
from kvstore.listing.by_key import SortedLister
from kvstore.listing.by_ring import RingLister
from kvstore.listing.pages import Pages
from kvstore.model.settings import Settings
from kvstore.model.stats import Stats
from kvstore.model.status import DamageStatus, TransactionStatus
from kvstore.process.identity import identity
from kvstore.replication.replica import Replica
from kvstore.replication.stamping import Writer
from kvstore.replication.writes import Storer
from kvstore.replication.yielding import Yielding
from kvstore.service.cluster import ClusterService
from kvstore.service.fences import Fences
from kvstore.service.keys import Keys
from kvstore.service.service import Service
from kvstore.service.transactions import Transactions
from kvstore.snapshots.parts import Snapshots
from kvstore.storage import changelog
from kvstore.storage.damage import Damage
from kvstore.storage.disk import Disk
from kvstore.storage.hints import Hints
from kvstore.storage.reclaiming import FREED_BYTES_MIN, ReclaimSchedule
from kvstore.storage.records import Records
from kvstore.storage.store import NO_ROOM, Store
from kvstore.system.release import VERSION
from kvstore.tables.parts import Tables
from kvstore.tables.registers import Registers
from kvstore.transactions.coordinator import Coordinator
from kvstore.transactions.resolving import Resolving
from kvstore.transactions.settling import Settler
from kvstore.transactions.sweeper import Sweeper
from kvstore.transactions.validation import Validating
from kvstore.watch.feed import Feed
from kvstore.watch.logs import LogServer
from kvstore.watch.reads import SettledReader
from kvstore.watch.stream import WATCHERS_MAX, Watches

FULL_LOG_SHARE = 1 / 16
FULL_RETENTION_S = 10.0
JOB_REST_S = 0.0005  # For each client operation. Somebody waits for these jobs, so they rest less than moves.
INDEX_REST_S = 0.005  # About as long as a step takes.


class Node:
    """One member of the cluster. Its disk, network, clock and randomness are handed in."""

    def __init__(self, settings: Settings, disk: Disk, origin: Origin, env: Environment) -> None:
        self.settings = settings
        self._loop = asyncio.get_running_loop()
        self.tasks = tasks = Tasks()
        self.stats = stats = Stats()
        self._traffic = Traffic(stats, env.rng, self._loop.time())
        self.store = store = Store(disk, stats)

        self.membership = membership = Membership(
            identity(settings, store, env.rng), store, env.wall_clock(), env.rng
        )
        self.peers = peers = Peers(membership, store, env.network, env.rng.getrandbits(62), tasks)
        spread = TopologySpread(membership, peers, tasks)
        self.gossip = Gossip(membership, peers, spread, env, tasks)
        self.clock = clock = AgreedClock(membership, peers, env)
        self.gossip.watch_returns(clock.ask)
        self._witness = Witness(membership, peers, store)
        continuity = Continuity(
            membership, peers, store, origin, tasks, has_lost_writes=bool(store.load("loss"))
        )
        self.gossip.watch_returns(continuity.introduce_again)
        disks = Disks(membership, peers, store.is_full, lambda: bool(store.problem))
        self.mesh = mesh = Mesh(membership, peers, self.gossip, spread, clock, continuity, disks, self._loop)
        self.latency = Latency(mesh, stats)
        self.agreement = agreement = Agreement(mesh, store, env)
        self._level_raiser = LevelRaiser(mesh, agreement, store, settings.level_offered)
        wishes = Wishes(
            seeds=settings.join,
            expected=settings.expect,
            replicas=settings.replicas,
            replaces=settings.replace,
            level=settings.level_offered,
            host_addresses=settings.host_addresses,
        )
        self._joining = Joining(mesh, agreement, store, env, wishes)

        self.damage = damage = Damage(store, stats, self._loop.time)
        self.records = records = Records(store, damage, clock.now_ms, lambda: membership.topology.level >= 2)
        self.hints = hints = Hints(store, damage, records.deadlines, settings.hint_bytes_max)

        pacer = Pacer(env.monotonic_clock, lambda: stats.operations + stats.replica_operations)
        reconciler = Reconciler(mesh, records, pacer)
        self.throttle = throttle = Throttle(self._rate)
        self._rebalancer = Rebalancer(mesh, reconciler, records, store, throttle, env, tasks)
        self._cleanup = Cleanup(mesh, reconciler, records, store, throttle, env, tasks)
        self._director = Director(mesh, agreement, env, give_up_after_s=settings.give_up_move_after_s)

        timeout_s = settings.request_timeout_s
        yielding = Yielding(mesh, timeout_s)
        replica = Replica(mesh, records, hints, yielding, settings.value_bytes_max, stats, env.rng)
        storer = Storer(mesh, hints, stats)
        writer = Writer(mesh, replica, storer, yielding, stats, env.rng, tasks)
        acceptor = Acceptor(mesh, replica, records, damage, store)
        self.proposer = Proposer(mesh, acceptor, records, stats, env.rng, tasks, timeout_s)
        atomics = AtomicRouter(mesh, self.proposer, timeout_s)
        reader, default_reader = QuorumReader(mesh, stats, atomics), LinearizableReader(mesh, stats, atomics)
        self.keys = Keys(
            mesh, reader, default_reader, writer, atomics, records, settings, self._traffic, stats
        )

        resolving = Resolving(mesh, stats, atomics, self.proposer, records, damage)
        settler = Settler(mesh, atomics, resolving, settings, stats, tasks)
        self.proposer.lock_waits.settle = settler.settle_lock
        self.sweeper = Sweeper(mesh, records, settler, timeout_s)
        self.coordinator = coordinator = Coordinator(
            mesh,
            default_reader,
            atomics,
            Validating(mesh, stats),
            settler,
            yielding,
            settings,
            stats,
            env.rng,
        )

        lister = SortedLister(mesh, reader, records, damage, timeout_s)
        pages = Pages(lister, RingLister(mesh, reader, records, damage, timeout_s))
        job_pacer = Pacer(env.monotonic_clock, lambda: stats.operations - stats.items_indexed, JOB_REST_S)
        registers = Registers(
            mesh,
            default_reader,
            lister,
            atomics,
            writer,
            self.keys.check_room,
            stats,
            env.rng,
            timeout_s,
            job_pacer,
        )
        self.tables = Tables(registers, coordinator, store, records, tasks)
        self.snapshots = Snapshots(
            registers, acceptor, disk, store, records, damage, hints, pacer, env.offload, tasks
        )
        LogServer(mesh, records)
        feed = Feed(mesh, SettledReader(mesh, stats, atomics), tasks, timeout_s)
        self.watches = Watches(mesh, feed, lister, settings)

        self._handoff = Handoff(mesh, hints, records, stats)
        self._anti_entropy = AntiEntropy(mesh, reconciler, damage, stats, env, settings.repair_interval_s)
        store.on_reload(self._anti_entropy.catch_up)
        self._purger = Purger(mesh, records, hints, storer, settings, stats)
        self._expirer = Expirer(clock, store, records, hints, stats)
        self._mender = Mender(
            mesh, reconciler, store, damage, records, hints, settings.request_timeout_s, stats, env.offload
        )
        self._rollback = RollbackRecovery(
            mesh, continuity, agreement, acceptor, records, store, timeout_s, stats
        )
        self._reclaiming = ReclaimSchedule()
        self._scrubber = Scrubber(peers, store, stats, tasks, settings.scrub_interval_s)

        self.observer = Observer(mesh, env, self._report, self._rate)
        self.warning_monitor = WarningMonitor(self.observer)
        # Adds what the process knows.
        self.examine: Callable[[Report, Vitals], None] = lambda report, vitals: None
        self._started = self._loop.time()
        self.admin = Admin(mesh, agreement, self.observer, self.snapshots.keeper, env, self._rate)
        self.service = Service(
            mesh,
            self.keys,
            Transactions(self.keys, coordinator, self._traffic, settings),
            self.tables,
            self.snapshots,
            pages,
            self.watches,
            Fences(mesh, agreement),
            ClusterService(mesh, self.keys, records, self.observer, self.admin, env.offload),
            lambda: disk.is_behind() or peers.links_are_behind(),
            settings,
            stats,
        )

    def start(self) -> None:
        tasks = self.tasks
        tasks.spawn(self._joining.run())
        self.mesh.continuity.start()
        self.clock.start()
        self.gossip.start(self.settings.join)
        self.mesh.spread.start(self.settings.join)
        self._rebalancer.start()
        self._scrubber.start()
        self.tables.start()
        self.snapshots.start()
        tasks.every(0.25, self._director.step)
        tasks.every(SAMPLE_INTERVAL_S, self.clock.sample)
        tasks.every(1.0, self.agreement.close_open_vote)
        tasks.every(1.0, self._level_raiser.step)
        tasks.every(0.5, self._clean_up)
        tasks.every(0.5, self._handoff.run)
        tasks.every(1.0, self._anti_entropy.run)
        tasks.every(1.0, self.store.maintain)
        tasks.every(CHECK_INTERVAL_S, self.mesh.disks.tell)
        tasks.every(1.0, self._mender.run)
        tasks.every(0.5, self._rollback.run)
        tasks.every(0.5, self._witness.save)
        tasks.every(self._purger.interval_s, self._purger.run)
        tasks.every(1.0, self._expirer.run)
        tasks.every(self.sweeper.interval_s, self.sweeper.run)
        tasks.every(1.0, self._keep_index_and_log)
        tasks.every(WINDOW_S, self._keep_house)

    async def stop(self) -> None:
        await self.tasks.close()
        await self._witness.save()

    def live_bytes(self) -> int:
        return self.records.tree.size([(0, CELLS)]) + self.hints.size_bytes + self.records.changes.size_bytes

    def _rate(self) -> int:
        return self.membership.topology.rate or self.settings.rebalance_rate

    async def _clean_up(self) -> None:
        await self._cleanup.run()
        me = self.membership.me.id
        draining = any(member.id == me for member in self.membership.topology.draining)
        if draining and self._cleanup.clean and not self.hints.counts:
            await self.agreement.change(partial(changes.finish_draining, node=me))

    async def _keep_index_and_log(self) -> None:
        if self.membership.topology.level < 2:
            return
        while True:
            is_whole = self.records.index.build_some()
            self.records.changes.trim(self._loop.time(), self._change_retention_s())
            if is_whole:
                return
            await asyncio.sleep(INDEX_REST_S)

    def _change_retention_s(self) -> float:
        """No delete shrinks the log, so it gives way if it helps to fill the disk."""
        log_bytes = self.records.changes.size_bytes
        if self.store.is_full() and log_bytes > max(FREED_BYTES_MIN, self.live_bytes() * FULL_LOG_SHARE):
            return min(FULL_RETENTION_S, self.settings.change_retention_s)
        return self.settings.change_retention_s

    async def _keep_house(self) -> None:
        self._traffic.end_window(self._loop.time())
        freed_bytes, self.records.freed_bytes = self.records.freed_bytes, 0
        if self._reclaiming.is_due(freed_bytes, is_urgent=self.store.is_full()):
            self.store.reclaim()

    def _report(self) -> Report:
        report, vitals = self._own_report(), self._vitals()
        self.examine(report, vitals)
        report.concerns = list(concerns_of(vitals))
        return report

    def _vitals(self) -> Vitals:
        progress = self._rebalancer.progress()
        is_moving = progress and progress.move == self.membership.topology.move
        return Vitals(
            uptime_s=self._loop.time() - self._started,
            clock_error_s=self.clock.own_error_s if self.clock.known else 0,
            clock_known=self.clock.known,
            disk_problem=self.store.problem,
            disk_is_full=self.store.is_full(),
            hints_share=self.hints.size_bytes / self.settings.hint_bytes_max,
            watchers_share=self.watches.feed.channels.watchers / WATCHERS_MAX,
            change_log_share=self.records.changes.size_bytes / changelog.BYTES_MAX,
            holds_level=self.settings.hold_level and self.membership.topology.level < LEVEL,
            move_error=progress.last_error if progress and is_moving else None,
            largest_snapshot=self.snapshots.keeper.largest,
            snapshot_bytes=self.snapshots.keeper.sizes.total_bytes,
            schedule_failure=self.snapshots.scheduler.failure,
        )

    def _own_report(self) -> Report:
        return Report(
            version=VERSION,
            epoch=self.membership.topology.epoch,
            keys=self.records.live_keys,
            stored_bytes=self.records.tree.size([(0, CELLS)]),
            hints=list(self.hints.counts.items()),
            holds_only_its_own=self._cleanup.clean,
            problem=self._rollback.problem
            or self._mender.problem
            or self.store.problem
            or (NO_ROOM if self.store.is_full() else None)
            or self.membership.obstacle,
            progress=self._rebalancer.progress(),
            repair_peers_left=self._anti_entropy.peers_left,
            catching_up=self._anti_entropy.catching_up,
            repaired_records=self.stats.anti_entropy_records,
            requests_per_s=self._traffic.requests_per_s,
            replica_operations_per_s=self._traffic.replica_operations_per_s,
            hot_keys=self._traffic.hot_keys,
            transactions=TransactionStatus(
                committed=self.stats.transactions_committed,
                refused=self.stats.transactions_refused,
                conflicts=self.stats.transaction_conflicts,
                retries=self.stats.transaction_retries,
                oldest_open_s=round(self.sweeper.oldest_s, 1),
            ),
            level=max(self.settings.level_offered, self.membership.topology.level),
            scrubbing=self._scrubber.requested,
            damage=self._damage_status(),
            share_indexed=self.records.index.share_built,
            settings=self.settings.shared,
            sync_s=self.latency.sync_s,
            loop_lag_s=self.latency.loop_lag_s,
            pings_s=self.latency.pings_s,
            snapshots=len(self.snapshots.drafts.checkpoints.sealed),
            split_warning=self.mesh.spread.split_warning,
        )

    def _damage_status(self) -> DamageStatus | None:
        damage = self.damage
        if self._rollback.problem:
            return DamageStatus(
                cause=self._rollback.cause,
                mending=True,
                stuck=bool(self._rollback.awaited),
                share_doubted=1,
                share_mended=0,
                records_fetched=0,
            )
        if not damage.cause:
            return None
        return DamageStatus(
            cause=damage.cause,
            mending=damage.pending,
            stuck=self._mender.is_stuck,
            share_doubted=damage.share_doubted,
            share_mended=damage.share_mended,
            records_fetched=self.stats.mended_records,
        )
