"""The page at `/`, and the routes that it reads. The page is open to all and holds no data."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files

import msgspec
from aiohttp import web

from sideband.errors import BadRequest
from sideband.server.inspector import views
from sideband.server.inspector.recent import Entry, Recent
from sideband.server.visit import Visit, json_response
from sideband.turn.gateway import Gateway

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_NUMBER = "[0-9]{1,15}"


class Inspector(Recent):
    def __init__(self, gateway: Gateway) -> None:
        super().__init__()
        self._gateway = gateway

    def add_routes(
        self, app: web.Application, add: Callable[[str, Callable[[Visit], Awaitable[web.Response]]], None]
    ) -> None:
        """`add` puts a GET route behind the API keys."""
        for file in (files(__name__) / "page").iterdir():
            if kind := _TYPES.get(file.name.rpartition(".")[2]):
                path = "/" if file.name == "index.html" else f"/inspector/{file.name}"
                app.router.add_get(path, partial(_file, file.read_bytes(), kind))
        add("/inspector/turns", self._overview)
        add(f"/inspector/turns/{{number:{_NUMBER}}}", self._turn)
        add(f"/inspector/turns/{{number:{_NUMBER}}}/{{part}}", self._tokens)

    async def _overview(self, visit: Visit) -> web.Response:
        return _json(views.overview(self._gateway, self.newest(visit.owner)), visit)

    async def _turn(self, visit: Visit) -> web.Response:
        vocabulary = self._gateway.model.vocabulary
        return _json(await asyncio.to_thread(views.detail, vocabulary, self._named(visit)), visit)

    async def _tokens(self, visit: Visit) -> web.Response:
        part, start = visit.request.match_info["part"], visit.request.query.get("start", "0")
        if not re.fullmatch(_NUMBER, start):
            raise BadRequest("start must be a token's position, counted from 0.", "start")
        vocabulary, entry = self._gateway.model.vocabulary, self._named(visit)
        return _json(await asyncio.to_thread(views.page, vocabulary, entry, part, int(start)), visit)

    def _named(self, visit: Visit) -> Entry:
        return self.find(visit.owner, int(visit.request.match_info["number"]))


async def _file(body: bytes, kind: str, request: web.Request) -> web.Response:
    return web.Response(body=body, content_type=kind, charset="utf-8", headers=_PAGE_HEADERS)


def _json(value: object, visit: Visit) -> web.Response:
    visit.headers["Cache-Control"] = "no-store"
    return json_response(msgspec.json.encode(value), visit)
