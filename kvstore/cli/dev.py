"""`kvstore dev`: a local cluster of real node processes."""

import asyncio
import os
import shlex
import signal
import socket
import sys
from asyncio.subprocess import DEVNULL, PIPE, STDOUT, Process
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, TextIO

import typer

from kvstore.cli.output import print_json
from kvstore.cli.parsing import fail
from kvstore.client import Client, Error
from kvstore.system.launching import local_flags, node_command, reserved_port

STOP_S = 10.0


def dev(
    nodes: Annotated[int, typer.Option(help="How many nodes.", min=1, max=64)] = 3,
    port: Annotated[
        int,
        typer.Option(help="The first of the consecutive ports, or 0 for any free ones.", min=0, max=65000),
    ] = 7001,
    data_dir: Annotated[Path, typer.Option(help="Gets one folder for each node.")] = Path(".kvstore"),
    memcached_port: Annotated[
        int | None, typer.Option(help="Also speak Memcached, from this port on.", min=0, max=65000)
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only the URLs, once they serve.")] = False,
) -> None:
    """Run a local cluster in three zones. Ctrl-C stops it; the data stays."""
    with ExitStack() as ports:
        addresses = _addresses(port, nodes, "--port", ports)
        flags = [local_flags(index, addresses, data_dir.absolute()) for index in range(nodes)]
        if memcached_port is not None:
            for its, address in zip(
                flags, _addresses(memcached_port, nodes, "--memcached-port", ports), strict=True
            ):
                its["memcached-listen"] = address
        if not asyncio.run(_supervise(flags, as_json)):
            fail("the nodes that this command started have ended; the lines above say why")


def _addresses(first: int, count: int, flag: str, ports: ExitStack) -> list[str]:
    if not first:
        return [f"127.0.0.1:{ports.enter_context(reserved_port())}" for _ in range(count)]
    _check_free(range(first, first + count), flag)
    return [f"127.0.0.1:{first + index}" for index in range(count)]


def _check_free(ports: range, flag: str) -> None:
    """Otherwise the other nodes would join whichever cluster has the port."""
    for port in ports:
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError as error:
            fail(f"cannot listen on port {port}: {os.strerror(error.errno or 0)}; choose another with {flag}")


async def _supervise(nodes: list[dict[str, str]], as_json: bool) -> bool:
    """False if the nodes ended without being asked to."""
    stop = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    out = sys.stderr if as_json else sys.stdout
    processes: list[Process] = []
    relays: list[asyncio.Task[None]] = []
    stopped = asyncio.create_task(stop.wait())
    ready = asyncio.create_task(_announce_when_ready(nodes, as_json))
    try:
        for flags in nodes:
            processes.append(await _start(flags))
            relays.append(asyncio.create_task(_relay(processes[-1], stop, flags, out)))
            where = f"{flags['name']}  zone {flags['zone']}  http://{flags['listen']}"
            also = f"  memcached {flags['memcached-listen']}" if "memcached-listen" in flags else ""
            print(f"{where}{also}  pid {processes[-1].pid}", file=out, flush=True)
        await asyncio.wait([ready, stopped, *relays], return_when=asyncio.FIRST_COMPLETED)
        if ready.done():
            await asyncio.wait(
                [stopped, asyncio.create_task(asyncio.wait(relays))], return_when=asyncio.FIRST_COMPLETED
            )
        return stop.is_set()
    finally:
        stop.set()
        ready.cancel()
        await _stop_all(processes)
        await asyncio.gather(*relays)


async def _start(flags: dict[str, str]) -> Process:
    return await asyncio.create_subprocess_exec(
        *node_command(flags), stdin=DEVNULL, stdout=PIPE, stderr=STDOUT
    )


async def _relay(process: Process, stop: asyncio.Event, flags: dict[str, str], out: TextIO) -> None:
    name = flags["name"]
    assert process.stdout
    async for line in process.stdout:
        print(f"{name} | {line.decode(errors='replace')}", end="", file=sys.stderr, flush=True)
    status = await process.wait()
    if not stop.is_set():
        command = shlex.join(node_command(flags))
        print(f"{name} ended with status {status}; restart it with: {command}", file=out, flush=True)


async def _announce_when_ready(nodes: list[dict[str, str]], as_json: bool) -> None:
    for flags in nodes:
        while not await asyncio.to_thread(_is_ready, flags["listen"]):  # noqa: ASYNC110 (another process has no event to wait on)
            await asyncio.sleep(0.05)
    urls = [f"http://{flags['listen']}" for flags in nodes]
    if as_json:
        memcached = [flags["memcached-listen"] for flags in nodes if "memcached-listen" in flags]
        print_json({"urls": urls} | ({"memcached": memcached} if memcached else {}))
    else:
        print(f"ready: curl -X PUT -d hello {urls[0]}/v1/kv/greeting   dashboard: {urls[0]}/ui", flush=True)


def _is_ready(address: str) -> bool:
    with Client(f"http://{address}", timeout=1, retry_for=0, route=False) as client, suppress(Error):
        client.check_ready()
        return True
    return False


async def _stop_all(processes: list[Process]) -> None:
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        for process in processes:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal_number)
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(process.wait() for process in processes)), STOP_S)
