"""The routes of the Responses API, which is the one that keeps state."""

from aiohttp import web
from msgspec.json import encode

from sideband.apis.responses import ResponsesExchange, input_items, response_of
from sideband.errors import BadRequest, NotFound, UpgradeRefused
from sideband.events import Reply
from sideband.server.replies import Replies
from sideband.server.visit import Visit, json_response
from sideband.turn.gateway import Gateway, Prepared


class ResponsesRoutes:
    def __init__(self, gateway: Gateway, replies: Replies) -> None:
        self._gateway, self._store, self._replies = gateway, gateway.store, replies

    async def create(self, visit: Visit) -> web.StreamResponse:
        exchange, prepared = await self._prepare(visit)

        async def keep(reply: Reply) -> None:
            await self._store.save(visit.owner, exchange.stored(reply))

        return await self._replies.serve(visit, exchange, prepared, keep if exchange.stores else None)

    async def count(self, visit: Visit) -> web.Response:
        _, prepared = await self._prepare(visit)
        count = {"object": "response.input_tokens", "input_tokens": len(prepared.prompt)}
        return json_response(encode(count), visit)

    async def get(self, visit: Visit) -> web.Response:
        if visit.request.query.get("stream") == "true":
            raise BadRequest("A stored response cannot be streamed again.", "stream")
        body = await self._store.load(visit.owner, visit.request.match_info["id"])
        if body is None:
            raise _no_response()
        return json_response(response_of(body), visit)

    async def items(self, visit: Visit) -> web.Response:
        chain = await self._store.chain(visit.owner, visit.request.match_info["id"])
        if chain is None:
            raise _no_response()
        return json_response(input_items(chain, visit.request.query), visit)

    async def delete(self, visit: Visit) -> web.Response:
        id = visit.request.match_info["id"]
        if not await self._store.delete(visit.owner, id):
            raise _no_response()
        return json_response(encode({"id": id, "object": "response.deleted", "deleted": True}), visit)

    async def refuse_websocket(self, visit: Visit) -> web.Response:
        """Codex falls back to HTTP at once on 426, and only after seven tries on anything else."""
        raise UpgradeRefused("Responses are served over HTTP POST, not over WebSocket.")

    async def _prepare(self, visit: Visit) -> tuple[ResponsesExchange, Prepared]:
        exchange = await visit.read(ResponsesExchange)
        chain = await self._store.chain(visit.owner, exchange.previous_id) if exchange.previous_id else []
        if chain is None:
            raise _no_response("previous_response_id")
        holders = []
        for item_id in exchange.referenced_items:
            if (holder := await self._store.holder(visit.owner, item_id)) is None:
                raise NotFound("An item_reference names an item of no stored response.", "input")
            holders.append(holder)
        exchange.resolve(chain, holders)
        prepared = await self._gateway.prepare(exchange.request, visit.owner, chained=bool(chain))
        # Results that continue a live turn bring back its tools, which the request may not hold.
        exchange.tools = prepared.prompt.conversation.tools_by_name
        return exchange, prepared


def _no_response(param: str | None = None) -> NotFound:
    return NotFound("No stored response has this id. It was never stored, or expired or was deleted.", param)
