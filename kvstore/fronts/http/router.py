"""Takes each request to its route, past the checks of access and load.

It routes on the raw path, because a general router would normalise or decode keys.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from itertools import chain
from time import monotonic
from typing import TypeVar

from kvstore.fronts.access import Access
from kvstore.fronts.counts import RequestCounts
from kvstore.fronts.dynamodb.route import DynamoDbRoute
from kvstore.fronts.http import kv
from kvstore.fronts.http.access import grant_of, presented
from kvstore.fronts.http.answers import SMALL_ANSWER_BYTES, Answer, problem_answer
from kvstore.fronts.http.batch import BatchRoute
from kvstore.fronts.http.endpoints import Endpoint, Handler
from kvstore.fronts.http.exchange import Exchange, Incoming, WholeRequest
from kvstore.fronts.http.guards import check_guards
from kvstore.fronts.http.headers import headers_of
from kvstore.fronts.http.routes import table_of
from kvstore.fronts.http.watch import WatchRoutes
from kvstore.fronts.statuses import MethodNotAllowed, NoRoute
from kvstore.model.grants import Role
from kvstore.model.problems import Forbidden, Problem, Unauthorized
from kvstore.service import Service
from kvstore.service.load import Share

FAILED = 500
HUNG_UP = 499  # Counted for a client that left before its answer, as nginx does.
_SCHEME_AND_HOST = re.compile(r"^https?://[^/?#]*", re.IGNORECASE)  # As a proxy may send them.

Sent = TypeVar("Sent")


class Router:
    """Serves the table of routes, and counts the requests."""

    def __init__(self, service: Service, access: Access, counts: RequestCounts, metrics: Handler) -> None:
        self.service, self.access, self.counts = service, access, counts
        self.keys = kv.KeyRoutes(service)
        watches, batches = WatchRoutes(service, access), BatchRoute(service, access)
        table = table_of(self.keys, watches, batches, DynamoDbRoute(access).post, metrics)
        self._routes: dict[str, dict[str, Endpoint]] = {}
        for endpoint in chain(*table.values()):
            self._routes.setdefault(endpoint.route, {}).update(dict.fromkeys(endpoint.methods, endpoint))
        self._open_ended = [route for route in self._routes if route.endswith("/") and route != "/"]

    async def serve(
        self, request: Incoming, prepared: Answer | None, send: Callable[[Answer], Awaitable[Sent]]
    ) -> Sent:
        """The request counts as running, and its answer as held, until `send` has ended."""
        started, status = monotonic(), FAILED
        path, _, raw_query = _SCHEME_AND_HOST.sub("", request.raw_path).partition("?")
        route = path if path in self._routes else next(filter(path.startswith, self._open_ended), "")
        endpoint = self._routes[route].get(request.method) if route else None
        exchange = headers = None
        answered = 0.0
        self.service.load.requests += 1
        try:
            try:
                headers = (
                    request.parsed_headers
                    if isinstance(request, WholeRequest)
                    else headers_of(request.raw_headers)
                )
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
            return await send(result)
        except asyncio.CancelledError:
            status = HUNG_UP if status == FAILED else status
            raise
        finally:
            self.service.load.requests -= 1
            took_s = None if exchange and exchange.is_waiting else monotonic() - started
            client_s = (answered and monotonic() - answered) + (exchange.body_s if exchange else 0)
            # A client must not be able to invent labels.
            labels = (exchange and exchange.counted_as) or (route, request.method if endpoint else "other")
            self.counts.count(*labels, status, took_s, client_s)
            if exchange:
                await exchange.end()

    def _refuse(self, route: str) -> Answer:
        if not route:
            raise NoRoute("there is no such route; keys are under /v1/kv/, and /openapi.json lists the rest")
        allowed = ", ".join(self._routes[route])
        return problem_answer(MethodNotAllowed(f"this route takes {allowed}"), {"Allow": allowed})


def _tail_and_query(tail: str, raw_query: str, route: str) -> tuple[str, str]:
    """A key may come as the parameter `key`, where no proxy or browser takes it for a path to tidy."""
    if tail or not raw_query or not route.endswith("/"):
        return tail, raw_query
    parts = raw_query.split("&")
    if (key := next((part for part in parts if part.startswith("key=")), None)) is None:
        return tail, raw_query
    parts.remove(key)
    return key.removeprefix("key=").replace("+", "%20"), "&".join(parts)
