"""Routes that show the cluster, and the static files of the dashboard."""

import mimetypes
from importlib.resources import files

import msgspec

from cluster.placement.ring import CELL_SHIFT, Member, last_token_of, token_of
from cluster.placement.topology import Topology
from cluster.ports import Offload
from kvstore.fronts.http.answers import JSON, NO_STORE, Answer, answer
from kvstore.fronts.http.exchange import Exchange
from kvstore.fronts.http.openapi import description
from kvstore.fronts.http.params import key_in_path
from kvstore.model.grants import Role
from kvstore.model.problems import NoRoute
from kvstore.process.node import Node

_PAGE_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; form-action 'none'"


class ViewRoutes:
    def __init__(self, node: Node, offload: Offload) -> None:
        self._node = node
        self._membership = node.membership
        self._service = node.service
        self._offload = offload
        self._tokens: tuple[Topology | None, msgspec.Raw] = (None, msgspec.Raw())
        self._ui = {
            file.name: file for file in files("kvstore.fronts").joinpath("ui").iterdir() if file.is_file()
        }

    async def status(self, exchange: Exchange) -> Answer:
        exchange.query()
        return answer(await self._node.observer.status(exchange.grant))

    async def token(self, exchange: Exchange) -> Answer:
        exchange.query()
        parts = exchange.grant.parts
        return answer(
            {"grants": [{"role": role.name.lower(), "prefix": prefix.decode()} for role, prefix in parts]}
        )

    async def ring(self, exchange: Exchange) -> Answer:
        exchange.query()
        self._service.check_ready()
        topology = self._membership.topology
        if self._tokens[0] is not topology:
            self._tokens = (topology, await self._offload(lambda: _tokens(topology)))
        nodes = [{**self._described(member), "weight": member.weight} for member in topology.members]
        ring = {"epoch": topology.epoch, "replicas": topology.replicas, "nodes": nodes}
        return self._with_the_time(answer({**ring, "tokens": self._tokens[1]}))

    async def healthz(self, exchange: Exchange) -> Answer:
        return self._with_the_time(answer({"status": "ok"}))

    async def locate(self, exchange: Exchange) -> Answer:
        token = token_of(self._service.key(exchange.grant, key_in_path(exchange.tail), Role.READ))
        exchange.query()
        self._service.check_ready()
        topology = self._membership.topology
        members = {member.id: member for member in topology.members}
        owners = [self._described(members[node]) for node in topology.ring.owners(token >> CELL_SHIFT)]
        return answer({"token": token, "owners": owners})

    async def openapi(self, exchange: Exchange) -> Answer:
        return Answer(200, {"Content-Type": JSON}, description())

    async def home(self, exchange: Exchange) -> Answer:
        return Answer(302, {"Location": "ui"})  # Relative, since a proxy may mount the node under any path.

    async def ui(self, exchange: Exchange) -> Answer:
        file = self._ui.get(exchange.tail or "index.html")
        if file is None:
            raise NoRoute("the dashboard has no such file; it is at /ui")
        headers = {
            "Content-Type": f"{mimetypes.guess_type(file.name)[0]}; charset=utf-8",
            "Content-Security-Policy": _PAGE_POLICY,
        }
        content = file.read_bytes()
        if not exchange.request.path.endswith("/") and not exchange.tail:
            # All links are relative, so it can be mounted anywhere.
            content = content.replace(b'="./', b'="ui/')
        return Answer(200, NO_STORE | headers, content)

    def _with_the_time(self, result: Answer) -> Answer:
        """Clients set the limits in KV-Attempt by it."""
        if time_us := self._service.time_us():
            result.headers["KV-Time"] = str(time_us)
        return result

    def _described(self, member: Member) -> dict[str, object]:
        address = self._membership.address_of(member.id) or member.address
        return {"name": member.name, "zone": member.zone, "address": address}


def _tokens(topology: Topology) -> msgspec.Raw:
    names = {member.id: member.name for member in topology.members}
    parts = []
    for cell in topology.ring.cells:  # One at a time: a single long call would hold the GIL throughout.
        owners = [names[node] for node in topology.ring.owners(cell)]
        parts.append(msgspec.json.encode({"token": last_token_of(cell), "node": owners[0], "owners": owners}))
    return msgspec.Raw(b"[" + b",".join(parts) + b"]")
