"""Takes each request to its route, past the checks of access and load.

It routes on the raw path, because a general router would normalise or decode keys.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from time import perf_counter
from typing import NamedTuple

from aiohttp import web

from cluster.ports import Offload
from cluster.rpc import links
from kvstore.http.access import Access
from kvstore.http.admin import AdminRoute
from kvstore.http.batch import BatchRoute
from kvstore.http.bulk import BulkRoutes
from kvstore.http.exchange import REQUESTS_MAX, Exchange, Load, answer, problem_answer
from kvstore.http.fetch_budget import FetchBudget
from kvstore.http.kv import KeyRoutes
from kvstore.http.metrics import Metrics
from kvstore.http.sending import send_in_slices
from kvstore.http.small_answers import SMALL_ANSWER_BYTES, Answer, SmallAnswer
from kvstore.http.views import ViewRoutes
from kvstore.model.grants import Role
from kvstore.model.problems import MethodNotAllowed, NoRoute, NotReady, Overloaded, Problem
from kvstore.node import Node

Handler = Callable[[Exchange], Awaitable[Answer]]


class Endpoint(NamedTuple):
    handler: Handler
    role: Role
    budget: FetchBudget | None = None  # For a route that fetches values.


class Router:
    def __init__(
        self,
        node: Node,
        access: Access,
        load: Load,
        metrics: Metrics,
        network: links.WebSocketNetwork,
        offload: Offload,
    ) -> None:
        self._stats = node.stats
        self._access = access
        self._network = network
        self._service = service = node.service
        self.load = load
        self.stopping = False
        keys, bulk, views = (
            KeyRoutes(service, node.stats),
            BulkRoutes(service),
            ViewRoutes(node, offload),
        )
        write = Endpoint(keys.write, Role.WRITE)
        new_budget = partial(FetchBudget, node.settings.request_timeout_s)
        # A path that ends in a slash takes all that follows it.
        self._routes: dict[str, dict[str, Endpoint]] = {
            "/v1/kv/": {**_readable(keys.get, budget=new_budget()), "PUT": write, "DELETE": write},
            "/v1/local/": _readable(keys.get_local),
            "/v1/locate/": _readable(views.locate),
            "/v1/admin/": {"POST": Endpoint(AdminRoute(node).post, Role.ADMIN)},
            "/v1/batch": {"POST": Endpoint(BatchRoute(service, node.stats).post, Role.READ, new_budget())},
            "/v1/keys": _readable(bulk.keys),
            "/v1/export": _readable(bulk.export, budget=new_budget()),
            "/v1/import": {"POST": Endpoint(bulk.import_, Role.WRITE)},
            "/v1/status": _readable(views.status),
            "/v1/ring": _readable(views.ring),
            "/metrics": _readable(metrics.get),
            "/openapi.json": _readable(views.openapi),
            "/healthz": _readable(self._healthz, Role.NONE),
            "/readyz": _readable(self._readyz, Role.NONE),
            "/ui": _readable(views.ui, Role.NONE),
            "/ui/": _readable(views.ui, Role.NONE),
        }
        self._open_ended = [route for route in self._routes if route.endswith("/")]

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        started, load, method = perf_counter(), self.load, request.method
        path, _, raw_query = request.raw_path.partition("?")
        for route in self._open_ended:
            if path.startswith(route):
                break
        else:
            if path == links.PATH and "Origin" not in request.headers:
                return await self._network.accept(request)
            route = path if path in self._routes else ""
        endpoint = self._routes[route].get(method) if route else None
        if endpoint is None:
            method = "other"  # A client must not be able to invent labels.
        exchange = None
        response: Answer
        load.requests += 1
        try:
            if endpoint is None:
                response = self._refuse(request, route)
            else:
                grant = self._access.grant(request, endpoint.role)
                if load.requests > REQUESTS_MAX and endpoint.role and route != "/metrics":
                    raise Overloaded("the node is serving as many requests as it can; try again shortly")
                exchange = Exchange(request, path[len(route) :], raw_query, grant, load)
                budget, size = endpoint.budget, 0
                if budget and not budget.enter():
                    await budget.wait()
                try:
                    response = await endpoint.handler(exchange)
                    size = len(response.body) if isinstance(response.body, bytes) else 0
                finally:
                    if budget:
                        budget.leave(size)
                if type(response) is SmallAnswer and (self.stopping or not response.suits(request)):
                    response = response.in_full()
                if size > SMALL_ANSWER_BYTES:
                    if method != "POST":  # `overloaded` promises that nothing was changed.
                        exchange.hold(size)
                    await send_in_slices(request, response)
        except Problem as problem:
            response = problem_answer(problem)
        except Exception:
            self._stats.requests[route, method, HTTPStatus.INTERNAL_SERVER_ERROR.value] += 1
            raise
        finally:
            load.requests -= 1
            if exchange:
                load.held_bytes -= exchange.held_bytes
        if self.stopping:
            response.force_close()
        self._stats.requests[route, method, response.status] += 1
        self._stats.request_seconds[route].observe(perf_counter() - started)
        return response

    def _refuse(self, request: web.BaseRequest, route: str) -> web.Response:
        self._access.grant(request, Role.NONE)
        if not route:
            raise NoRoute("there is no such route; keys are under /v1/kv/, and /openapi.json lists the rest")
        allowed = ", ".join(self._routes[route])
        return problem_answer(MethodNotAllowed(f"this route takes {allowed}"), {"Allow": allowed})

    async def _healthz(self, exchange: Exchange) -> web.Response:
        return answer({"status": "ok"})

    async def _readyz(self, exchange: Exchange) -> web.Response:
        if self.stopping:
            raise NotReady("the node is stopping; use another")
        self._service.check_ready()
        return answer({"status": "ready"})


def _readable(
    handler: Handler, role: Role = Role.READ, budget: FetchBudget | None = None
) -> dict[str, Endpoint]:
    return dict.fromkeys(("GET", "HEAD"), Endpoint(handler, role, budget))
