"""The most that aiohttp can serve: three processes that answer a constant."""

import asyncio
import sys
from contextlib import ExitStack, contextmanager

import httpx
import uvloop
from aiohttp import web

from benchmarks.load import System
from benchmarks.machine import scratch, server
from tests.support.processes import free_port, wait_until

VALUE = bytes(256)


@contextmanager
def ceiling():
    ports = [free_port() for _ in range(3)]
    with scratch() as root, ExitStack() as stack:
        pids = [
            stack.enter_context(server([sys.executable, "-m", __name__, port], root / f"{port}.log")).pid
            for port in ports
        ]
        wait_until(lambda: all(httpx.get(f"http://127.0.0.1:{port}", trust_env=False) for port in ports))
        yield System(root, ports, pids)


async def _answer(request):
    if request.method == "GET":
        return web.Response(body=VALUE)
    await request.read()
    return web.Response(status=204)


async def _serve(port):
    runner = web.ServerRunner(web.Server(_answer, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
