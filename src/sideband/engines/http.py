"""A small HTTP/1.1 client that hands a streamed body over from inside the read callback.

A general client wakes a task for each read, which costs more than all our other work on a token.
"""

import asyncio
import base64
import os
import ssl
import time
from collections.abc import Sequence
from typing import Protocol, cast
from urllib.parse import quote, unquote, urlsplit

import httptools

from sideband.errors import EngineError, SetupError

MAX_BYTES = 64 << 20  # of a whole body, or of one event in a stream
_CONNECT_SECONDS = 5.0
_IDLE_SECONDS = 4.0  # every engine closes an idle connection after five
_TRAILER_SECONDS = 1.0

Body = Sequence[bytes | memoryview]


class Sink(Protocol):
    """Takes the body of a 200 as it arrives."""

    over: bool  # only trailing matter is still to come, which is worth a short wait

    def feed(self, data: bytes) -> bool:
        """False hangs up."""

    def backlog(self) -> asyncio.Future[None] | None: ...


class _Unanswered(EngineError):
    """The connection closed before any answer."""


class _Connection(asyncio.Protocol):
    """Carries one exchange at a time, and waits in the pool between them."""

    _transport: asyncio.Transport
    _answer: asyncio.Future[tuple[int, bytes]]

    def __init__(self, pool: dict["_Connection", float]) -> None:
        self._pool = pool
        self._parts: list[bytes] = []
        self.on_body = self._parts.append
        self._parser = httptools.HttpResponseParser(self)
        self._busy = False

    def ask(self, message: Body, sink: Sink | None) -> asyncio.Future[tuple[int, bytes]]:
        self._answer = asyncio.get_running_loop().create_future()
        self._sink = sink
        self._body = bytearray()
        self._status = 0
        self._complete = self._reusable = self._paused = False
        self._timer: asyncio.TimerHandle | None = None
        self._busy = True
        self._transport.writelines(message)
        return self._answer

    def is_open(self) -> bool:
        return not self._transport.is_closing()

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_message_complete(self) -> None:
        self._complete = self._status >= 200
        self._reusable = self._complete and self._parser.should_keep_alive()

    def data_received(self, data: bytes) -> None:
        if not self._busy or self._answer.done():  # unasked for, or the asker was cancelled
            self.close()
            return
        try:
            self._parser.feed_data(data)
            if (self._parts and not self._deliver()) or self._complete:
                self._end()
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._end(EngineError("the engine's answer is not HTTP"))
        except Exception as error:
            self._end(error)

    def connection_lost(self, error: Exception | None) -> None:
        """Closing ends a body. Whoever reads the body can tell whether it is whole."""
        self._pool.pop(self, None)
        if self._busy:
            self._end(None if self._status else _Unanswered("the engine closed the connection"))

    def _deliver(self) -> bool:
        data = b"".join(self._parts)
        self._parts.clear()
        sink = self._sink
        if sink is None or self._status != 200:
            self._body += data
            if len(self._body) > MAX_BYTES:
                raise EngineError("the engine's answer is too large")
        elif not sink.feed(data):
            return False
        elif sink.over:
            if not (self._complete or self._timer):
                self._timer = asyncio.get_running_loop().call_later(_TRAILER_SECONDS, self._end)
        elif (backlog := sink.backlog()) is not None and not (self._complete or self._paused):
            self._paused = True
            self._transport.pause_reading()
            backlog.add_done_callback(self._resume)
        return True

    def _resume(self, _: object) -> None:
        self._paused = False
        if self.is_open():
            self._transport.resume_reading()

    def _end(self, error: Exception | None = None) -> None:
        self._busy = False
        self._sink = None
        if self._timer:
            self._timer.cancel()
        if self._reusable and not (error or self._paused or self._transport.get_write_buffer_size()):
            self._pool[self] = time.monotonic()
        else:
            self.close()
        if self._answer.done():
            return
        if error:
            self._answer.set_exception(error)
        else:
            self._answer.set_result((self._status, bytes(self._body)))


class Client:
    """Requests to one server, over kept-alive connections."""

    def __init__(self, target: str, key: str | None) -> None:
        try:
            url = urlsplit(target if "://" in target else f"http://{target}")
            self._port = url.port or (443 if url.scheme == "https" else 80)
            self._host = (url.hostname or "").encode("idna").decode()
            if url.scheme not in ("http", "https") or not self._host or url.query or url.fragment:
                raise ValueError
        except ValueError:  # not quoted, since it may hold a password
            raise SetupError("--engine needs a URL after the =, such as http://127.0.0.1:30000") from None
        if key and not (key.isascii() and key.isprintable()):
            raise SetupError("the engine's key has a character that an HTTP header cannot carry")
        authority = f"[{self._host}]:{self._port}" if ":" in self._host else f"{self._host}:{self._port}"
        self._prefix = quote(url.path.rstrip("/").removesuffix("/v1"), safe="/%:@")
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._headers = f"Host: {authority}\r\nContent-Type: application/json\r\n"
        password = unquote(url.password or "")
        login = url.username and base64.b64encode(f"{unquote(url.username)}:{password}".encode()).decode()
        if key or login:
            self._headers += (
                f"Authorization: Bearer {key}\r\n" if key else f"Authorization: Basic {login}\r\n"
            )
        self._pool: dict[_Connection, float] = {}  # each with the time that it came back
        self.url = f"{url.scheme}://{authority}{self._prefix}"
        self.secrets = [secret for secret in (key, login, password) if secret]

    async def send(self, path: str, body: Body = (), sink: Sink | None = None) -> tuple[int, bytes]:
        """POST a body, or GET. Returns the status and what no sink took. Raises `EngineError`."""
        head = (
            f"{'POST' if body else 'GET'} {self._prefix}{path} HTTP/1.1\r\n"
            f"{self._headers}Content-Length: {sum(map(len, body))}\r\n\r\n"
        )
        connection = self._reuse()
        while True:
            reused = connection is not None
            connection = connection or await self._connect()
            answer = connection.ask((head.encode(), *body), sink)
            try:
                return await answer
            except _Unanswered:
                if not reused:
                    raise
                connection = None  # the server may have closed it as idle just as we wrote
            except asyncio.CancelledError:
                if answer.cancelled():  # or else the exchange is over, and the connection is not ours
                    connection.close()
                raise

    def close(self) -> None:
        while self._pool:
            self._pool.popitem()[0].close()

    def _reuse(self) -> _Connection | None:
        while self._pool:
            connection, since = self._pool.popitem()
            if connection.is_open() and time.monotonic() - since < _IDLE_SECONDS:
                return connection
            connection.close()
        return None

    async def _connect(self) -> _Connection:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: _Connection(self._pool), self._host, self._port, ssl=self._tls
                )
        except OSError as error:
            raise EngineError(f"cannot connect to the engine ({_explain(error)})") from None
        if not connection.is_open():
            raise EngineError("the engine closed the connection")
        return connection


def _explain(error: OSError) -> str:
    """In words that hold no address, since a client may read them."""
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {error.reason}"
    if isinstance(error, TimeoutError):
        return "timed out"
    if error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or "no address answers"
