"""`kvstore dev`: a local cluster of real node processes."""

import asyncio
import os
import shlex
import signal
import socket
import sys
from asyncio.subprocess import DEVNULL, PIPE, STDOUT, Process
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from kvstore.cli.parsing import fail
from kvstore.client import Client, Error

ZONES = "abc"
STOP_S = 10.0


def dev(
    nodes: Annotated[int, typer.Option(help="How many nodes.", min=1, max=64)] = 3,
    port: Annotated[int, typer.Option(help="The first of the consecutive ports.", min=1, max=65000)] = 7001,
    data_dir: Annotated[Path, typer.Option(help="Gets one folder for each node.")] = Path(".kvstore"),
    memcached_port: Annotated[
        int | None, typer.Option(help="Also speak Memcached, from this port on.", min=1, max=65000)
    ] = None,
) -> None:
    """Run a local cluster in three zones. Ctrl-C stops it; the data stays."""
    _check_free(range(port, port + nodes), "--port")
    if memcached_port:
        _check_free(range(memcached_port, memcached_port + nodes), "--memcached-port")
    if not asyncio.run(_supervise(nodes, port, memcached_port, data_dir.absolute())):
        fail("the nodes that this command started have ended; the lines above say why")


def _check_free(ports: range, flag: str) -> None:
    """Otherwise the other nodes would join whichever cluster has the port."""
    for port in ports:
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError as error:
            fail(f"cannot listen on port {port}: {os.strerror(error.errno or 0)}; choose another with {flag}")


async def _supervise(count: int, port: int, memcached_port: int | None, data_dir: Path) -> bool:
    """False if the nodes ended without being asked to."""
    stop = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    addresses = [f"127.0.0.1:{port + index}" for index in range(count)]
    processes: list[Process] = []
    relays: list[asyncio.Task[None]] = []
    stopped = asyncio.create_task(stop.wait())
    ready = asyncio.create_task(_announce_when_ready(addresses))
    try:
        for index, address in enumerate(addresses):
            name, zone = f"n{index + 1}", ZONES[index % len(ZONES)]
            flags = {"name": name, "zone": zone, "listen": address, "join": ",".join(addresses)}
            flags |= {"data-dir": str(data_dir / name), "allow-host": "localhost"}
            if memcached_port:
                flags["memcached-listen"] = f"127.0.0.1:{memcached_port + index}"
            processes.append(await _start(flags))
            relays.append(asyncio.create_task(_relay(name, processes[-1], stop, flags)))
            also = f"  memcached {flags['memcached-listen']}" if memcached_port else ""
            print(f"{name}  zone {zone}  http://{address}{also}  pid {processes[-1].pid}", flush=True)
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


def _command(flags: dict[str, str]) -> list[str]:
    arguments = [part for flag, value in flags.items() for part in (f"--{flag}", value)]
    # Without -P, a `cluster.py` in the user's folder would be imported in place of ours.
    python = [sys.executable] if os.getcwd() in sys.path else [sys.executable, "-P"]
    return [*python, "-m", "kvstore", "node", *arguments]


async def _start(flags: dict[str, str]) -> Process:
    return await asyncio.create_subprocess_exec(*_command(flags), stdin=DEVNULL, stdout=PIPE, stderr=STDOUT)


async def _relay(name: str, process: Process, stop: asyncio.Event, flags: dict[str, str]) -> None:
    assert process.stdout
    async for line in process.stdout:
        print(f"{name} | {line.decode(errors='replace')}", end="", file=sys.stderr, flush=True)
    status = await process.wait()
    if not stop.is_set():
        print(
            f"{name} ended with status {status}; restart it with: {shlex.join(_command(flags))}", flush=True
        )


async def _announce_when_ready(addresses: list[str]) -> None:
    for address in addresses:
        while not await asyncio.to_thread(_is_ready, address):  # noqa: ASYNC110 (another process has no event to wait on)
            await asyncio.sleep(0.05)
    url = f"http://{addresses[0]}"
    print(f"ready: curl -X PUT -d hello {url}/v1/kv/greeting   dashboard: {url}/ui", flush=True)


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
