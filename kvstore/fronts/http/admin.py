"""`POST /v1/admin/{command}`: the operator's commands."""

import json
import logging
from typing import Annotated

from msgspec import Meta, Struct, to_builtins

from cluster.errors import ChangeRefused, NoMajority
from cluster.placement.plan import Plan
from kvstore.fronts.http.answers import Answer, answer
from kvstore.fronts.http.exchange import Exchange
from kvstore.model.grants import Role
from kvstore.model.limits import RATE_MAX, RATE_MIN, WEIGHT_MAX, WEIGHT_MIN
from kvstore.model.problems import NoRoute, QuorumFailed, Refused
from kvstore.process.node import Node

log = logging.getLogger(__name__)

BODY_BYTES_MAX = 64 << 10

Weight = Annotated[float, Meta(ge=WEIGHT_MIN, le=WEIGHT_MAX)]


class Command(Struct, forbid_unknown_fields=True):
    pass


class Leave(Command):
    name: str
    force: bool = False
    dry_run: bool = False


class Remove(Command):
    names: Annotated[list[str], Meta(min_length=1)]
    force: bool = False
    dry_run: bool = False


class Reweight(Command):
    name: str
    weight: Weight
    dry_run: bool = False


class Newcomer(Command):
    name: str
    zone: str
    weight: Weight = 1.0


class WhatIf(Command):
    add: Annotated[list[Newcomer], Meta(max_length=64)] = []
    remove: list[str] = []


class SetRate(Command):
    rate: Annotated[int, Meta(ge=RATE_MIN, le=RATE_MAX)]


class Abort(Command):
    pass


class Repair(Command):
    scrub: bool = False
    accept_loss: bool = False


COMMANDS: dict[str, type[Command]] = {
    "leave": Leave,
    "remove": Remove,
    "reweight": Reweight,
    "plan": WhatIf,
    "throttle": SetRate,
    "abort": Abort,
    "repair": Repair,
}


class AdminRoute:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def post(self, exchange: Exchange) -> Answer:
        if exchange.tail not in COMMANDS:
            raise NoRoute(f"there is no such admin command; there are {', '.join(COMMANDS)}")
        exchange.query()
        command = await exchange.parsed_body(COMMANDS[exchange.tail], BODY_BYTES_MAX, "the command")
        exchange.grant.require(Role.ADMIN)  # The token may have been withdrawn while the body came.
        arguments = json.dumps(to_builtins(command))  # In ASCII, so that no name can forge a line.
        log.info(
            "%s at %s asks for %s %s", exchange.grant.name, exchange.request.remote, exchange.tail, arguments
        )
        self._node.service.check_ready()
        try:
            plan = await self._run(command)
        except ChangeRefused as error:
            raise Refused(str(error)) from error
        except NoMajority as error:
            raise QuorumFailed(
                f"{error}; bring members back, or remove all the dead ones at once with --force. "
                "The change may still take effect"
            ) from error
        return answer({"epoch": self._node.membership.topology.epoch, "plan": plan})

    async def _run(self, command: Command) -> Plan | None:
        admin = self._node.admin
        match command:
            case Leave(name, force, dry_run):
                return await admin.leave(name, force=force, dry_run=dry_run)
            case Remove(names, force, dry_run):
                return await admin.remove(names, force=force, dry_run=dry_run)
            case Reweight(name, weight, dry_run):
                return await admin.reweight(name, weight, dry_run=dry_run)
            case WhatIf(add, remove):
                return await admin.plan([(node.name, node.zone, node.weight) for node in add], remove)
            case SetRate(rate):
                await admin.throttle(rate)
            case Abort():
                await admin.abort()
            case Repair(scrub, accept_loss):
                await admin.repair(scrub=scrub, accept_loss=accept_loss)
        return None
