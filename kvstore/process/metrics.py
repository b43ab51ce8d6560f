"""The node's counters, as Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from kvstore.fronts.counts import RequestCounts
from kvstore.fronts.http.answers import Answer
from kvstore.fronts.http.exchange import Exchange
from kvstore.model.stats import BUCKETS_S, Durations
from kvstore.process.node import Node
from kvstore.storage.rocks import RocksDisk


class Metrics(Collector):
    """Reads the counters when it is scraped, and so costs a request nothing."""

    def __init__(self, node: Node, disk: RocksDisk, counts: RequestCounts) -> None:
        self._load, self._counts = node.service.load, counts
        self._node = node
        self._disk = disk
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    async def get(self, exchange: Exchange) -> Answer:
        return Answer(200, {"Content-Type": CONTENT_TYPE_LATEST}, generate_latest(self._registry))

    def collect(self) -> Iterator[Metric]:
        node = self._node
        for name, help_text, count in self._counters():
            yield CounterMetricFamily(f"kvstore_{name}", help_text, count)
        for name, help_text, level in self._gauges():
            yield GaugeMetricFamily(f"kvstore_{name}", help_text, level)

        requests = CounterMetricFamily(
            "kvstore_requests",
            "HTTP requests, DynamoDB operations and Memcached commands.",
            labels=["route", "method", "status"],
        )
        for (route, method, status), count in self._counts.requests.items():
            requests.add_metric([route, method, str(status)], count)
        yield requests
        sent = CounterMetricFamily(
            "kvstore_peer_sent_bytes", "Calls and replies sent to peers.", labels=["method"]
        )
        for method, count in node.peers.bytes_sent.items():
            sent.add_metric([method], count)
        yield sent
        failed = CounterMetricFamily(
            "kvstore_peer_failed_calls", "Calls that peers failed.", labels=["reason"]
        )
        for reason, count in node.peers.failed_calls.items():
            failed.add_metric([reason], count)
        yield failed
        members = GaugeMetricFamily("kvstore_members", "Members, as this node sees them.", labels=["health"])
        healths = Counter[str](map(node.gossip.health, node.membership.topology.nodes))
        for health in ("up", "suspect", "down"):
            members.add_metric([health], healths[health])
        yield members

        by_route: dict[tuple[str, ...], Durations] = {
            (route,): durations for route, durations in self._counts.seconds.items()
        }
        yield _histogram("request", "Time to answer a request.", by_route, ["route"])
        nodes = node.membership.topology.nodes
        by_peer: dict[tuple[str, ...], Durations] = {
            (nodes[peer].name,): durations
            for peer, durations in node.latency.peer_seconds.items()
            if peer in nodes
        }
        yield _histogram("peer_call", "Time for a peer to answer a small call.", by_peer, ["peer"])
        warnings = GaugeMetricFamily(
            "kvstore_warning", "1 for each warning of the cluster.", labels=["code", "member"]
        )
        for labels in node.warning_monitor.warnings:
            warnings.add_metric(labels, 1)
        yield warnings
        yield _histogram("sync", "Time of a sync to disk.", {(): node.latency.sync_seconds}, [])
        yield _histogram(
            "loop_lag", "How late the event loop runs a timer.", {(): node.latency.loop_lag_seconds}, []
        )

    def _counters(self) -> list[tuple[str, str, float]]:
        stats = self._node.stats
        return [
            ("operations", "Reads and writes coordinated, also within batches.", stats.operations),
            ("atomic_operations", "Atomic writes among them.", stats.atomic_operations),
            ("atomic_refusals", "Atomic writes that a key's state refused.", stats.atomic_refusals),
            ("transactions_committed", "Transactions that committed.", stats.transactions_committed),
            ("transactions_refused", "Transactions that a key's state refused.", stats.transactions_refused),
            ("transactions_replayed", "Repeats that got an earlier answer.", stats.transactions_replayed),
            ("transaction_conflicts", "Transactions that never got their keys.", stats.transaction_conflicts),
            ("transaction_retries", "Attempts at transactions after the first.", stats.transaction_retries),
            ("locks_settled", "Locks that were ended in place of their holder.", stats.locks_settled),
            ("replica_operations", "Reads and writes served as an owner.", stats.replica_operations),
            ("quorum_failures", "Operations that too few nodes answered.", stats.quorum_failures),
            ("sloppy_answers", "Answers that counted a stand-in.", stats.sloppy_answers),
            ("sibling_answers", "Reads that found siblings.", stats.sibling_answers),
            ("hints_delivered", "Hints that their target has synced.", stats.hints_delivered),
            ("hints_dropped", "Hints not kept for lack of space.", stats.hints_dropped),
            ("read_repairs", "Records sent to stale owners by reads.", stats.read_repairs),
            ("anti_entropy_records", "Records fetched by anti-entropy.", stats.anti_entropy_records),
            ("slow_requests", "Requests that took longer than --slow-request.", stats.slow_requests),
            ("rollbacks_found", "Times that its data directory was from the past.", stats.rollbacks_found),
            ("pages", "Pages of keys that were listed, exported or deleted.", stats.pages),
            ("watch_events", "Events sent to watchers.", stats.watch_events),
            (
                "watches_cut_off",
                "Streams that the node ended, for their clients to resume.",
                stats.watches_cut_off,
            ),
            ("expired_records", "Records whose expired values were released.", stats.expired_records),
            ("purged_records", "Records purged or pruned.", stats.purged_records),
            ("cold_reads", "Calls that waited in a thread for the disk.", stats.cold_reads),
            ("retries", "Operations started again, as after a change of epoch.", stats.retries),
            ("damage_found", "Times that stored data was found damaged.", stats.damage_found),
            ("mended_records", "Records fetched after damage.", stats.mended_records),
            ("ghosts_dropped", "Purged records that damage had brought back.", stats.ghosts_dropped),
            (
                "item_writes_replayed",
                "Repeated writes of items that got their first answer.",
                stats.item_writes_replayed,
            ),
            ("items_expired", "Items deleted for their TTL.", stats.items_expired),
            ("items_indexed", "Items that were added to a newer index.", stats.items_indexed),
            ("stale_rows_removed", "Rows of indexes that a query found stale.", stats.stale_rows_removed),
            (
                "dropped_records",
                "Records of deleted tables and indexes that were freed.",
                stats.dropped_records,
            ),
            ("snapshots_taken", "Snapshots that the node has coordinated.", stats.snapshots_taken),
            ("snapshot_failures", "Those that it could not take.", stats.snapshot_failures),
            (
                "snapshot_pause_seconds",
                "How long it held back replies for snapshots.",
                stats.snapshot_pause_s,
            ),
            ("scrubs", "Finished scrubs.", stats.scrubs),
            (
                "transfer_received_bytes",
                "Records received for ring changes.",
                self._node.throttle.bytes_transferred,
            ),
        ]

    def _gauges(self) -> list[tuple[str, str, float]]:
        node, topology = self._node, self._node.membership.topology
        return [
            ("ready", "1 while the node can coordinate requests.", not node.mesh.why_not_serving()),
            ("warnings", "How many warnings the cluster has.", len(node.warning_monitor.warnings)),
            ("epoch", "The newest epoch that the node knows.", topology.epoch),
            ("level", "The cluster's feature level.", topology.level),
            ("clock_known", "1 while the node may set and judge deadlines.", node.clock.known),
            ("clock_error_seconds", "This machine's clock, less the agreed time.", node.clock.own_error_s),
            ("mending", "1 from the finding of damage until it is mended.", node.damage.pending),
            ("doubted_ratio", "The share of the ring that damage may have cost.", node.damage.share_doubted),
            ("move_running", "1 during a move.", bool(topology.move)),
            ("keys", "Keys that the node holds a value of.", node.records.live_keys),
            ("indexed_ratio", "The share of them that the key index covers.", node.records.index.share_built),
            ("watchers", "Open watches and long polls.", node.watches.feed.channels.watchers),
            ("unsettled_records", "Open proposals, locks and ledgers here.", len(node.records.unsettled)),
            ("oldest_transaction_seconds", "The age of the oldest of them.", node.sweeper.oldest_s),
            ("hints", "Hints that wait on the node.", sum(node.hints.counts.values())),
            ("hint_bytes", "Their size.", node.hints.size_bytes),
            ("snapshots", "Snapshots of which the node keeps a part.", len(self._disk.checkpoints.sealed)),
            (
                "snapshot_bytes",
                "What they hold beyond the database.",
                node.snapshots.keeper.sizes.total_bytes,
            ),
            *self._disk_gauges(),
            ("connections", "Open connections from clients and peers.", self._load.connections),
            ("requests_running", "Requests being served.", self._load.requests),
            (
                "requests_waiting",
                "Those of them that wait for their turn.",
                self._node.service.admission.waiting,
            ),
            ("held_bytes", "Bodies and answers held for them.", self._load.held_bytes),
            ("tasks", "Running background tasks.", len(node.tasks)),
        ]

    def _disk_gauges(self) -> Iterator[tuple[str, str, float]]:
        store, space = self._node.store, self._disk.space
        is_healthy = bool(space and not store.problem and not store.is_full())
        yield "disk_healthy", "1 while the disk takes writes.", is_healthy
        yield (
            "disk_full",
            "1 while only the reserve is left, so that only deletes are taken.",
            store.is_full(),
        )
        if space:
            yield "disk_used_bytes", "The size of the database.", space.used
            yield "disk_free_bytes", "Free space on its file system.", space.free
            yield "disk_reserve_bytes", "The free space below which values are refused.", space.reserve


def _histogram(
    name: str, help_text: str, series: Mapping[tuple[str, ...], Durations], labels: list[str]
) -> Metric:
    family = HistogramMetricFamily(f"kvstore_{name}_seconds", help_text, labels=labels)
    for values, durations in series.items():
        buckets = zip([*map(str, BUCKETS_S), "+Inf"], accumulate(durations.counts), strict=True)
        family.add_metric(values, list(buckets), durations.total_s)
    return family
