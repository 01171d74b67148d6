"""A server-sent event stream that starts late and is written without waking a task.

Until the first event or heartbeat nothing is sent, so a failure can still be an HTTP status. After it,
events go from the engine's read callback straight to the client's socket.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from aiohttp import HttpVersion11, web

from sideband.apis.exchange import Exchange
from sideband.events import Event

_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class _Response(web.StreamResponse):
    _send_headers_immediately = False  # they go with the first events, in one system call


class EventStream:
    def __init__(
        self, request: web.BaseRequest, exchange: Exchange, headers: dict[str, str], heartbeat: float
    ) -> None:
        self._request = request
        self._protocol = request.protocol
        self._exchange = exchange
        self._response = _Response(headers=_HEADERS | headers)
        self._loop = asyncio.get_running_loop()
        self._opening: asyncio.Task[None] | None = None
        self._early: list[bytes] | None = []  # what waits for the headers; None once they are sent
        self._frame = b"%x\r\n%b\r\n" if request.version >= HttpVersion11 else None
        self._drain: asyncio.Task[None] | None = None
        # A silence is noticed within two ticks.
        self._tick_seconds = heartbeat / 2
        self._silent = False
        self._timer = self._loop.call_later(self._tick_seconds, self._tick)

    @property
    def started(self) -> bool:
        return self._opening is not None

    def send(self, choice: int, events: Sequence[Event]) -> None:
        if self._opening is None:
            self.start()
        self._write(self._exchange.write(choice, events))

    def backlog(self) -> asyncio.Future[None] | None:
        if not self._protocol.writing_paused:
            return None
        if self._drain is None or self._drain.done():
            self._drain = self._loop.create_task(self._drained())
        return self._drain

    def start(self) -> None:
        if self._opening is None:
            self._opening = self._loop.create_task(self._open())
            self._write(self._exchange.open())

    async def end(self, data: bytes) -> web.StreamResponse:
        self.stop()
        if self._opening:
            await self._opening
        await self._response.write_eof(data)
        return self._response

    def stop(self) -> None:
        self._timer.cancel()

    async def _open(self) -> None:
        with suppress(ConnectionError):  # the handler is being cancelled for it
            await self._response.prepare(self._request)
            early, self._early, self._silent = self._early, None, False
            await self._response.write(b"".join(early or ()))

    async def _drained(self) -> None:
        with suppress(ConnectionError):
            await self._request.writer.drain()

    def _write(self, data: bytes) -> None:
        if self._early is not None:
            self._early.append(data)
        elif data and (transport := self._protocol.transport) and not transport.is_closing():
            self._silent = False
            transport.write(self._frame % (len(data), data) if self._frame else data)

    def _tick(self) -> None:
        if self._silent and not self._protocol.writing_paused:
            self.start()
            self._write(self._exchange.heartbeat())
        else:
            self._silent = True
        self._timer = self._loop.call_later(self._tick_seconds, self._tick)
