"""Routes that show the cluster, and the static files of the dashboard."""

import mimetypes
from importlib.resources import files

from kvstore.fronts.http.answers import NO_STORE, Answer, Encoded, T, answer
from kvstore.fronts.http.exchange import Exchange
from kvstore.fronts.http.params import key_in_path
from kvstore.fronts.http.shapes import Granted, GrantedTable, Probe, Token
from kvstore.fronts.statuses import NoRoute
from kvstore.model.problems import NotReady
from kvstore.model.status import Status
from kvstore.service.cluster import Location, RingView

_PAGE_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; form-action 'none'"
_UI_FILES = {file.name: file for file in files("kvstore.fronts").joinpath("ui").iterdir() if file.is_file()}


async def status(exchange: Exchange) -> Encoded[Status]:
    exchange.query()
    return answer(await exchange.service.cluster.status(exchange.grant))


async def token(exchange: Exchange) -> Encoded[Token]:
    exchange.query()
    grants = [
        Granted(role=role.name.lower(), prefix=prefix.decode()) for role, prefix in exchange.grant.parts
    ]
    tables = [GrantedTable(role=role.name.lower(), table=table) for role, table in exchange.grant.tables]
    return answer({"grants": grants, "tables": tables} if tables else {"grants": grants})


async def ring(exchange: Exchange) -> Encoded[RingView]:
    exchange.query()
    return _with_the_time(exchange, answer(await exchange.service.cluster.ring()))


async def locate(exchange: Exchange) -> Encoded[Location]:
    exchange.query()
    return answer(exchange.service.cluster.locate(exchange.grant, key_in_path(exchange.tail)))


async def healthz(exchange: Exchange) -> Encoded[Probe]:
    return _with_the_time(exchange, answer({"status": "ok"}))


async def readyz(exchange: Exchange) -> Encoded[Probe]:
    if exchange.service.load.is_stopping:
        raise NotReady("the node is stopping; use another")
    if obstacle := exchange.service.cluster.why_not_serving():
        raise NotReady(obstacle)
    return answer({"status": "ready"})


async def home(exchange: Exchange) -> Answer:
    return Answer(302, {"Location": "ui"})  # Relative, since a proxy may mount the node under any path.


async def ui(exchange: Exchange) -> Answer:
    file = _UI_FILES.get(exchange.tail or "index.html")
    if file is None:
        raise NoRoute("the dashboard has no such file; it is at /ui")
    headers = {
        "Content-Type": f"{mimetypes.guess_type(file.name)[0]}; charset=utf-8",
        "Content-Security-Policy": _PAGE_POLICY,
    }
    content = file.read_bytes()
    if not exchange.request.raw_path.partition("?")[0].endswith("/") and not exchange.tail:
        content = content.replace(b'="./', b'="ui/')  # All links are relative, so it can be mounted anywhere.
    return Answer(200, NO_STORE | headers, content)


def _with_the_time(exchange: Exchange, result: Encoded[T]) -> Encoded[T]:
    """Clients set the limits in KV-Attempt by it."""
    if time_us := exchange.service.cluster.time_us():
        result.headers["KV-Time"] = str(time_us)
    return result
