"""`POST /v1/admin/{command}`: the operator's commands."""

import json
import logging

from msgspec import to_builtins

from kvstore.fronts.http.answers import Encoded, answer
from kvstore.fronts.http.exchange import Exchange
from kvstore.fronts.statuses import NoRoute
from kvstore.service import cluster

log = logging.getLogger(__name__)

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
        raise NoRoute(f"there is no such admin command; there are {', '.join(COMMANDS)}")
    exchange.query()
    command = await exchange.parsed_body(COMMANDS[exchange.tail], BODY_BYTES_MAX, "the command")
    arguments = json.dumps(to_builtins(command))  # In ASCII, so that no name can forge a line.
    log.info(
        "%s at %s asks for %s %s", exchange.grant.name, exchange.request.remote, exchange.tail, arguments
    )
    return answer(await exchange.service.cluster.command(exchange.grant, command))
