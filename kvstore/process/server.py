"""Runs one node as a process: the real disk, network and clock, and the HTTP server in front."""

import asyncio
import logging
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random

import uvloop

from cluster.errors import CallFailed
from cluster.ports import Environment, synced
from cluster.rpc.links import WebSocketNetwork
from kvstore.admin import monitor
from kvstore.admin.report import Report
from kvstore.admin.vitals import Vitals
from kvstore.fronts.access import Access
from kvstore.fronts.counts import RequestCounts
from kvstore.fronts.http.aiohttp_server import AiohttpServer
from kvstore.fronts.http.connection import HttpConnection
from kvstore.fronts.http.router import Router
from kvstore.fronts.listener import Front, Listener
from kvstore.fronts.memcached.backend import Backend
from kvstore.fronts.memcached.connection import MemcachedConnection
from kvstore.model.settings import Settings, SettingsError
from kvstore.process import credentials
from kvstore.process.credentials import Credentials, Sources
from kvstore.process.memory import give_back_memory, tune_collector
from kvstore.process.metrics import Metrics
from kvstore.process.node import Node
from kvstore.process.reloading import Reloader
from kvstore.service.delayed_delete import DelayedDelete
from kvstore.service.load import Load
from kvstore.storage.directory import DirectoryError, claimed
from kvstore.storage.disk import DiskDamaged, DiskError
from kvstore.storage.origin import DirectoryOrigin
from kvstore.storage.rocks import RocksDisk
from kvstore.storage.store import stored_state
from kvstore.system import signals
from kvstore.system.addresses import host_of, is_loopback, is_wildcard
from kvstore.system.uptime import uptime_s

log = logging.getLogger(__name__)

FINISH_S = 4.0
LAG_PROBE_S = 0.25
SHRINK_PROBE_S = 1.0
FRAME_VALUES_MAX = 64  # A record can merge the siblings of several sides of a partition.


class StartupError(Exception):
    """The node cannot start. The message says why and what to do."""


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """The settings of the process around a node, which the simulator does without."""

    data_dir: Path
    listen: str | None = None  # None: where it listened last, or else the default.
    advertise: str | None = None
    memcached_listen: str | None = None
    memcached_prefix: str = "memcached/"
    sources: Sources
    allow_anonymous: bool = False
    allow_open_peers: bool = False
    hosts: tuple[str, ...] = ()
    drain_s: float = 0.5  # Between failing /readyz and closing the port, so that balancers can steer away.
    slow_request_s: float = 0.5


def run(server: ServerSettings, settings: Settings) -> None:
    """Serve until SIGTERM or SIGINT. Its start may raise `FileError`, `SettingsError` or `StartupError`."""
    signals.hold()
    try:
        uvloop.run(_serve(server, settings))
    except (DirectoryError, OSError) as error:
        raise StartupError(str(error)) from error
    except DiskDamaged as error:
        raise StartupError(
            f"stored data is damaged beyond salvage ({error}); empty the data directory and start the node "
            "again: it will copy its data from the others"
        ) from error
    except (DiskError, CallFailed) as error:
        raise StartupError(f"cannot open {server.data_dir}: {error}") from error
    finally:
        signals.ignore()


async def _serve(server: ServerSettings, settings: Settings) -> None:
    stop, soon = asyncio.Event(), asyncio.get_running_loop().call_soon_threadsafe
    if signals.take(signals.STOP):
        return
    signals.take(signals.RELOAD)  # The files are about to be read anyway.
    first = credentials.load(server.sources)
    async with AsyncExitStack() as stack:
        directory = stack.enter_context(claimed(server.data_dir))
        disk = RocksDisk(directory)
        stack.callback(disk.close)
        settings = _with_its_seeds(settings, disk)
        listen, advertise = _addresses(server, first, settings, disk)
        network = WebSocketNetwork(
            cluster_secrets=first.link_secrets,
            tls=first.peer_tls,
            frame_bytes_max=max(64 << 20, FRAME_VALUES_MAX * settings.value_bytes_max),
        )
        network.allows_open_peers = server.allow_open_peers
        stack.push_async_callback(network.close)
        env = Environment(time.time, uptime_s, Random(), network, asyncio.to_thread, network.resolve)
        node = Node(replace(settings, address=advertise), disk, DirectoryOrigin(directory), env)
        access = Access(
            on_loopback=is_loopback(listen),
            hosts=server.hosts and (*server.hosts, host_of(advertise)),
            own_host=host_of(advertise),
            allows_anonymous=server.allow_anonymous,
        )
        load, counts = node.service.load, RequestCounts(server.slow_request_s, node.latency.log_slow_request)
        router = Router(node.service, access, counts, Metrics(node, disk, counts).get)
        listener, aiohttp_server = Listener(load, first.server_tls), AiohttpServer(router, network)
        reloader = Reloader(server.sources, first, node, access, network, listener)
        node.examine = partial(_examine, server, reloader, disk, listener)
        stack.push_async_callback(listener.close)
        stack.push_async_callback(aiohttp_server.close)
        stack.callback(network.hang_up)
        if signals.take(signals.STOP):  # Nobody has been served, so there is nothing to drain.
            return
        _listen(listener, listen, partial(HttpConnection, router, aiohttp_server, node.tasks))
        if server.memcached_listen:
            flush = DelayedDelete(node.service, node.store, node.clock, node.tasks, server.memcached_prefix)
            backend = Backend(node.service, access, counts, node.tasks, flush, server.memcached_prefix)
            _listen(listener, server.memcached_listen, partial(MemcachedConnection, backend))
        node.store.save("listen", listen.encode())
        node.store.save("advertise", advertise.encode())
        node.store.save("join", ",".join(settings.join).encode())
        node.store.save("expect", b"%d" % (settings.expect or 0))
        stack.push_async_callback(_stop_node, node)
        node.start()
        node.tasks.every(monitor.INTERVAL_S, node.warning_monitor.run)
        node.tasks.spawn(_measure_lag(node))
        node.tasks.spawn(_compact_when_shrunk(node))
        node.tasks.spawn(give_back_memory(load))
        tune_collector()
        me, scheme = node.membership.me, "https" if first.server_tls else "http"
        log.info("node %s of zone %s serves at %s://%s", me.name, me.zone, scheme, advertise)
        stack.enter_context(signals.calling(signals.STOP, partial(soon, stop.set)))
        stack.enter_context(signals.calling(signals.RELOAD, partial(soon, reloader.reload)))
        await stop.wait()
        log.info("stopping")
        await _drain(node, load, listener, server.drain_s)


def _listen(listener: Listener, address: str, front: Front) -> None:
    try:
        listener.start(address, front)
    except OSError as error:
        raise StartupError(f"cannot listen on {address}: {error.strerror or error}") from error
    except UnicodeError as error:
        raise SettingsError(f"cannot listen on {address}: that is not a valid host name") from error


def _addresses(
    server: ServerSettings, given: Credentials, settings: Settings, disk: RocksDisk
) -> tuple[str, str]:
    """Where to listen and what to advertise, once it is clear that this is safe."""
    last_listen, last_advertise = (stored_state(disk, name).decode() for name in ("listen", "advertise"))
    listen = server.listen or last_listen or settings.address
    advertise = server.advertise or (
        last_advertise if listen == last_listen and not server.listen else listen
    )
    if is_wildcard(advertise):
        raise SettingsError(f"peers cannot connect to {advertise}; pass --advertise HOST:PORT")
    if not is_loopback(listen):
        if not given.secrets:
            raise SettingsError(
                f"listening on {listen} needs a cluster secret; pass --secret-file or --secret"
            )
        if not (given.tokens or server.allow_anonymous):
            raise SettingsError(
                f"listening on {listen} needs --tokens-file, or --allow-anonymous to let anyone in"
            )
        if not (settings.join or stored_state(disk, "topology")):
            raise SettingsError(
                f"a new node on {listen} needs --join; to found a cluster alone, name only itself"
            )
    memcached = server.memcached_listen
    if memcached and not (is_loopback(memcached) or given.tokens or server.allow_anonymous):
        raise SettingsError(
            f"listening on {memcached} needs --tokens-file, or --allow-anonymous to let anyone in"
        )
    return listen, advertise


def _with_its_seeds(settings: Settings, disk: RocksDisk) -> Settings:
    """A node that is restarted while it waits to join must not take itself for a cluster of one."""
    if settings.join or stored_state(disk, "topology"):
        return settings
    seeds = tuple(filter(None, stored_state(disk, "join").decode().split(",")))
    if not seeds and settings.expect not in (None, 1):
        raise SettingsError(
            f"--expect {settings.expect} needs --join, through which the nodes find each other"
        )
    return replace(
        settings, join=seeds, expect=settings.expect or int(stored_state(disk, "expect") or 0) or None
    )


def _examine(
    server: ServerSettings,
    reloader: Reloader,
    disk: RocksDisk,
    listener: Listener,
    report: Report,
    vitals: Vitals,
) -> None:
    reloader.examine(report, vitals)
    if server.memcached_listen:
        report.settings["--memcached-prefix"] = server.memcached_prefix
    if space := disk.space:
        vitals.disk_free_bytes, vitals.disk_used_bytes = space.free, space.used
        vitals.disk_reserve_bytes = space.reserve
    elif not vitals.disk_problem:
        vitals.disk_problem = f"the disk cannot be measured ({disk.space_problem}); mend it"
    vitals.connections_share = listener.share_used


async def _measure_lag(node: Node) -> None:
    while True:
        due = time.monotonic() + LAG_PROBE_S
        await asyncio.sleep(LAG_PROBE_S)
        node.latency.on_loop_lag(max(0, time.monotonic() - due))


async def _compact_when_shrunk(node: Node) -> None:
    while True:
        await asyncio.sleep(SHRINK_PROBE_S)
        node.store.note_live_bytes(node.live_bytes())


async def _drain(node: Node, load: Load, listener: Listener, notice_s: float) -> None:
    load.is_stopping = True
    node.watches.close()
    await asyncio.gather(asyncio.sleep(notice_s), node.gossip.announce_stop())
    listener.stop_accepting()
    deadline = time.monotonic() + FINISH_S
    while time.monotonic() < deadline:
        await asyncio.sleep(0.02)
        if not (load.requests or listener.has_newcomers or node.proposer.is_busy):
            return


async def _stop_node(node: Node) -> None:
    await node.stop()
    with suppress(CallFailed, TimeoutError):
        async with asyncio.timeout(1):
            await synced(node.store)
