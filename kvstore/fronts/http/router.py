"""Takes each request to its route, past the checks of access and load.

It routes on the raw path, because a general router would normalise or decode keys.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from itertools import chain
from time import monotonic

from aiohttp import web

from kvstore.fronts.access import Access
from kvstore.fronts.counts import RequestCounts
from kvstore.fronts.http import kv
from kvstore.fronts.http.access import grant_of, presented
from kvstore.fronts.http.answers import SMALL_ANSWER_BYTES, Answer, problem_answer
from kvstore.fronts.http.batch import BatchRoute
from kvstore.fronts.http.endpoints import Endpoint, Handler
from kvstore.fronts.http.exchange import Exchange
from kvstore.fronts.http.guards import check_guards
from kvstore.fronts.http.headers import headers_of
from kvstore.fronts.http.routes import table_of
from kvstore.fronts.http.watch import WatchRoutes
from kvstore.fronts.statuses import MethodNotAllowed, NoRoute
from kvstore.model.grants import Role
from kvstore.model.problems import Forbidden, Problem, Unauthorized
from kvstore.service import Service
from kvstore.service.load import Share

HUNG_UP = 499  # Counted for a client that left before its answer, as nginx does.
_SCHEME_AND_HOST = re.compile(r"^https?://[^/?#]*", re.IGNORECASE)  # As a proxy may send them.


class Router:
    """Serves the table of routes, and counts the requests."""

    def __init__(self, service: Service, access: Access, counts: RequestCounts, metrics: Handler) -> None:
        self.service, self.access, self.counts = service, access, counts
        self.keys = kv.KeyRoutes(service)
        table = table_of(self.keys, WatchRoutes(service, access), BatchRoute(service, access), metrics)
        self._routes: dict[str, dict[str, Endpoint]] = {}
        for endpoint in chain(*table.values()):
            self._routes.setdefault(endpoint.route, {}).update(dict.fromkeys(endpoint.methods, endpoint))
        self._open_ended = [route for route in self._routes if route.endswith("/") and route != "/"]

    @asynccontextmanager
    async def serving(self, request: web.BaseRequest, prepared: Answer | None) -> AsyncIterator[Answer]:
        """Gives the answer. The request counts as running, and the answer as held, until the block ends."""
        started, status = monotonic(), HTTPStatus.INTERNAL_SERVER_ERROR.value
        path, _, raw_query = _SCHEME_AND_HOST.sub("", request.raw_path).partition("?")
        route = next((route for route in self._open_ended if path.startswith(route)), path)
        route = route if route in self._routes else ""
        endpoint = self._routes[route].get(request.method) if route else None
        exchange = headers = None
        answered = 0.0
        self.service.load.requests += 1
        try:
            try:
                headers = headers_of(request.raw_headers)
                grant = grant_of(self.access, headers, endpoint.role if endpoint else Role.NONE)
                if endpoint:
                    check_guards(headers.guards, endpoint.guards)
                tail, raw_query = _tail_and_query(path[len(route) :], raw_query, route)
                exchange = Exchange(
                    request, tail, raw_query, headers, grant, self.service, Share(self.service.load)
                )
                result = prepared or (await endpoint.handler(exchange) if endpoint else self._refuse(route))
                # Not for a POST, since `overloaded` promises that nothing was changed.
                if len(result.body) > SMALL_ANSWER_BYTES and request.method != "POST":
                    exchange.share.hold_answer(result.body)
            except Problem as problem:
                result = problem_answer(problem)
                if headers and isinstance(problem, Unauthorized | Forbidden):
                    what = f"{request.method if endpoint else 'a request for'} {route}"
                    self.access.log_refusal(
                        presented(self.access, headers), request.remote, what, problem.detail
                    )
            del prepared
            status, answered = result.status, monotonic()
            yield result
        except asyncio.CancelledError:
            status = HUNG_UP if status == HTTPStatus.INTERNAL_SERVER_ERROR else status
            raise
        finally:
            self.service.load.requests -= 1
            took_s = None if exchange and exchange.is_waiting else monotonic() - started
            client_s = (answered and monotonic() - answered) + (exchange.body_s if exchange else 0)
            # A client must not be able to invent labels.
            self.counts.count(route, request.method if endpoint else "other", status, took_s, client_s)
            if exchange:
                await exchange.end()

    def _refuse(self, route: str) -> Answer:
        if not route:
            raise NoRoute("there is no such route; keys are under /v1/kv/, and /openapi.json lists the rest")
        allowed = ", ".join(self._routes[route])
        return problem_answer(MethodNotAllowed(f"this route takes {allowed}"), {"Allow": allowed})


def _tail_and_query(tail: str, raw_query: str, route: str) -> tuple[str, str]:
    """A key may come as the parameter `key`, where no proxy or browser takes it for a path to tidy."""
    parts = raw_query.split("&")
    key = next((part for part in parts if part.startswith("key=")), None)
    if tail or key is None or not route.endswith("/"):
        return tail, raw_query
    parts.remove(key)
    return key.removeprefix("key=").replace("+", "%20"), "&".join(parts)
