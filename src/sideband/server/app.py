"""The routes, and what all of them share: keys, the limit on requests in flight, and the form of errors."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from sideband.apis.chat import ChatExchange
from sideband.apis.exchange import Exchange
from sideband.apis.messages import MessagesExchange
from sideband.apis.models import model_entry, model_list
from sideband.apis.responses import ResponsesExchange
from sideband.errors import NotFound, Overloaded
from sideband.server.guard import Guard
from sideband.server.inspector import Inspector
from sideband.server.metrics import Metrics
from sideband.server.replies import Replies, as_api_error
from sideband.server.settings import Settings
from sideband.server.stored import ResponsesRoutes
from sideband.server.visit import Visit, json_response
from sideband.turn.gateway import Gateway

log = logging.getLogger("sideband")
Handler = Callable[[Visit], Awaitable[web.StreamResponse]]


def make_app(gateway: Gateway, settings: Settings) -> web.Application:
    return _Routes(gateway, settings).app


class _Routes:
    def __init__(self, gateway: Gateway, settings: Settings) -> None:
        self._gateway, self._settings = gateway, settings
        self._guard = Guard(settings.api_keys)
        self._metrics = Metrics(gateway.fleet)
        self._in_flight = 0
        inspector = Inspector(gateway) if settings.inspector else None
        self._replies = Replies(gateway, settings, self._metrics, inspector)
        responses = ResponsesRoutes(gateway, self._replies)

        self.app = web.Application(client_max_size=settings.max_body_mib << 20)
        self.app.router.add_get("/health", self._health)
        self._add("POST", "/v1/chat/completions", partial(self._reply, ChatExchange))
        self._add("POST", "/v1/messages", partial(self._reply, MessagesExchange), MessagesExchange)
        self._add("POST", "/v1/messages/count_tokens", self._count_tokens, MessagesExchange)
        self._add("POST", "/v1/responses", responses.create, ResponsesExchange)
        self._add("GET", "/v1/responses", responses.refuse_websocket, ResponsesExchange)
        self._add("POST", "/v1/responses/input_tokens", responses.count, ResponsesExchange)
        self._add("GET", "/v1/responses/{id}", responses.get, ResponsesExchange)
        self._add("DELETE", "/v1/responses/{id}", responses.delete, ResponsesExchange)
        self._add("GET", "/v1/responses/{id}/input_items", responses.items, ResponsesExchange)
        self._add("GET", "/v1/models", partial(self._describe, model_list))
        self._add("GET", "/v1/models/{id:.+}", partial(self._describe, model_entry))
        self._add("GET", "/metrics", self._metrics_page)
        if inspector:
            inspector.add_routes(self.app, partial(self._add, "GET"))
        self._add("*", "/{path:.*}", self._unknown)

    def _add(self, method: str, path: str, handler: Handler, api: type[Exchange] = ChatExchange) -> None:
        """`api` gives errors their form."""
        works = method == "POST"  # an operator can still look in when the gateway is full

        async def handle(request: web.Request) -> web.StreamResponse:
            visit = Visit(request)
            self._in_flight += works
            try:
                visit.owner = self._guard.owner(request)
                if works and self._in_flight > self._settings.max_requests:
                    raise Overloaded(
                        "The gateway is overloaded: it has reached its limit of requests in flight."
                    )
                return await handler(visit)
            except Exception as failure:
                error = as_api_error(failure, visit)
                if not visit.reported:
                    self._metrics.refused.labels(error.code).inc()
                    log.info("%s %s refused error=%d %s", visit.id, path, error.status, error.code)
                if isinstance(error, Overloaded):
                    visit.headers["Retry-After"] = "1"
                return json_response(api.error_body(error), visit, error.status)
            finally:
                self._in_flight -= works

        self.app.router.add_route(method, path, handle)

    async def _reply(self, api: type[Exchange], visit: Visit) -> web.StreamResponse:
        exchange = await visit.read(api)
        return await self._replies.serve(
            visit, exchange, await self._gateway.prepare(exchange.request, visit.owner)
        )

    async def _count_tokens(self, visit: Visit) -> web.Response:
        exchange = await visit.read(MessagesExchange)
        prepared = await self._gateway.prepare(exchange.request, visit.owner)
        return json_response(b'{"input_tokens":%d}' % len(prepared.prompt), visit)

    async def _describe(self, write: Callable[[str, int, bool], bytes], visit: Visit) -> web.Response:
        gateway = self._gateway
        return json_response(
            write(gateway.model.name, gateway.context_length, gateway.assembler.vision), visit
        )

    async def _metrics_page(self, visit: Visit) -> web.Response:
        return web.Response(body=self._metrics.text(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _health(self, request: web.Request) -> web.Response:
        if any(replica.healthy for replica in self._gateway.fleet.replicas):
            return web.json_response({"status": "ok"})
        return web.json_response({"status": "no healthy replica"}, status=503)

    async def _unknown(self, visit: Visit) -> web.Response:
        raise NotFound("There is no such route. POST to /v1/chat/completions, /v1/responses or /v1/messages.")
