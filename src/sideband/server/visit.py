"""One HTTP request, as the handlers see it."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import TypeVar

from aiohttp import web

from sideband.apis.exchange import Exchange
from sideband.errors import BadRequest, TooLarge

E = TypeVar("E", bound=Exchange)
# A larger body is decoded off the event loop, so that other streams keep flowing.
_INLINE_BYTES = 1 << 20


class Visit:
    def __init__(self, request: web.Request) -> None:
        self.request = request
        self.started = time.monotonic()
        self.id = f"req_{random.getrandbits(64):016x}"
        self.headers = {"x-request-id": self.id, "request-id": self.id}
        self.owner = ""
        self.reported = False  # whether a turn's log line has spoken for it

    async def read(self, api: Callable[[bytes], E]) -> E:
        request = self.request
        try:
            if (request.content_length or 0) > request.client_max_size:
                raise self._too_large()
            body = await request.read()
        except web.HTTPRequestEntityTooLarge:
            raise self._too_large() from None
        except web.RequestPayloadError:
            raise BadRequest("The request's body is not encoded as its headers say.") from None
        return api(body) if len(body) <= _INLINE_BYTES else await asyncio.to_thread(api, body)

    def _too_large(self) -> TooLarge:
        return TooLarge(f"The request's body is over the limit of {self.request.client_max_size >> 20} MiB.")


def json_response(body: bytes, visit: Visit, status: int = 200) -> web.Response:
    return web.Response(
        body=body, status=status, headers=visit.headers | {"Content-Type": "application/json"}
    )
