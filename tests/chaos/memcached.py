"""Atomic calls over the Memcached protocol. They share their keys and their checker with those over HTTP."""

import asyncio
from contextlib import closing
from math import inf

from tests.chaos.requests import TIMEOUT_S, Failed, Unexpected
from tests.support.linearizability import ABSENT, PRESENT

PREFIX = "memcached/"


def request_for(call, etag):
    """None for a call that the protocol has no command for."""
    key, ttl_s = call.key.removeprefix(PREFIX), call.ttl_s or 0
    modes = {None: "", ABSENT: "ME", PRESENT: "MR"}
    condition = modes[call.condition] if call.condition in modes else f"C{int(etag[1:-1], 16) + 1}"
    if call.kind == "get":
        return f"mg {key} v c"
    if call.kind == "put" and ttl_s != "keep":
        return f"ms {key} {len(str(call.value))} T{ttl_s} c {condition}\r\n{call.value}"
    if call.kind == "delete" and call.condition is not None:
        return f"md {key} {condition * (call.condition != PRESENT)}"
    if call.kind == "increment" and call.most == inf:
        return f"ma {key} N0 J1 v c"
    return f"mg {key} T{ttl_s} v c" if call.kind == "touch" and call.condition is None else None


async def perform_memcached(port, history, call, request):
    try:
        async with asyncio.timeout(TIMEOUT_S):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            with closing(writer):
                writer.write(f"{request}\r\n".encode())
                code, *words = (await reader.readuntil(b"\r\n")).decode().split()
                result = int(await reader.readuntil(b"\r\n")) if code == "VA" else None
    except ConnectionRefusedError as error:
        history.not_applied(call)
        raise Failed(repr(error)) from error
    except (OSError, EOFError) as error:
        raise Failed(repr(error)) from error
    if code == "SERVER_ERROR":
        raise Failed(" ".join(words))
    if code not in ("VA", "HD", "EN", "NF", "NS", "EX"):
        raise Unexpected(f"{code} {words}")
    is_done = code in ("VA", "HD")
    etag = f'"{int(words[-1][1:]) - 1:016x}"' if is_done and words else None
    history.answered(call, done=is_done or call.kind == "get", result=result, etag=etag)
