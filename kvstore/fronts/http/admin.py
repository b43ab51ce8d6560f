"""`POST /v1/admin/{command}`: the operator's commands."""

import json
import logging
from collections.abc import Callable
from typing import TypeVar

from msgspec import to_builtins

from kvstore.fronts.http.answers import Encoded, answer
from kvstore.fronts.http.exchange import Exchange
from kvstore.fronts.statuses import NoRoute
from kvstore.service import cluster

log = logging.getLogger(__name__)

T = TypeVar("T")

BODY_BYTES_MAX = 64 << 10
COMMANDS: dict[str, type[cluster.Command]] = {
    "leave": cluster.Leave,
    "remove": cluster.RemoveMembers,
    "reweight": cluster.Reweight,
    "plan": cluster.WhatIf,
    "throttle": cluster.SetRate,
    "abort": cluster.Abort,
    "repair": cluster.StartRepair,
}


async def run_command(exchange: Exchange) -> Encoded[cluster.Agreed]:
    if exchange.tail not in COMMANDS:
        raise NoRoute(
            f"there is no such admin command; there are {', '.join(COMMANDS)}, and those of snapshots"
        )
    command = await logged_command(exchange, exchange.tail, COMMANDS[exchange.tail])
    return answer(await exchange.service.cluster.command(exchange.grant, command))


async def logged_command(
    exchange: Exchange, name: str, shape: type[T], unless: Callable[[T], bool] = lambda command: False
) -> T:
    exchange.query()
    command = await exchange.parsed_body(shape, BODY_BYTES_MAX, "the command")
    if not unless(command):
        arguments = json.dumps(to_builtins(command))  # In ASCII, so that no name can forge a line.
        log.info("%s at %s asks for %s %s", exchange.grant.name, exchange.request.remote, name, arguments)
    return command
