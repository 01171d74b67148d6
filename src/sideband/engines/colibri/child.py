"""One run of the engine's process: the handshake, frames in both directions, and its end."""

import asyncio
import os
import re
import signal
from asyncio.subprocess import PIPE, Process
from contextlib import suppress

from sideband.engines.colibri.command import Command
from sideband.engines.colibri.slots import Slot, Slots
from sideband.errors import ApiError, BadRequest, ContextOverflow, EngineError, Overloaded

_READY = b"\x01\x01READY\x01\x01\n"
_WITH_PAYLOAD = (b"DATA", b"TOOL", b"ECHO", b"DECISION")
_MAX_LINE = 16 << 20  # telemetry lines grow with the model
_MAX_FRAME = 65_536
_EXIT_SECONDS = 10  # GLM saves its slots on the way out
_OVERFLOW = re.compile(r"CONTEXT_EXCEEDED (?:prompt_tokens=)?(\d+) (?:requested=\d+ capacity=)?(\d+)")


class Request:
    def __init__(self, id: bytes, slot: Slot) -> None:
        self.id = id
        self.slot = slot
        self.prompt_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.done = self.limited = False
        self.error: ApiError | None = None
        self.unread: list[tuple[bytes, bytes]] = []
        self.news = asyncio.Event()

    async def frames(self) -> list[tuple[bytes, bytes]]:
        """The kind and payload of each frame since the last call. Waits for one, or for the end."""
        await self.news.wait()
        self.news.clear()
        if self.error:
            raise self.error
        frames, self.unread = self.unread, []
        return frames


class Child:
    _reading: asyncio.Task[None]

    def __init__(self, process: Process, slots: int) -> None:
        assert process.stdin and process.stdout
        self._process, self._input, self._output = process, process.stdin, process.stdout
        self._requests: dict[bytes, Request] = {}
        self._last_id = 0
        self.slots = Slots(slots)
        self.failure: str | None = None

    @classmethod
    async def spawn(cls, command: Command) -> "Child":
        """Waits for as long as the engine loads. Its log goes to our stderr."""
        try:
            # In a session of its own, so that Ctrl-C lets the gateway drain first.
            process = await asyncio.create_subprocess_exec(
                *command.arguments,
                stdin=PIPE,
                stdout=PIPE,
                env=command.environment,
                limit=_MAX_LINE,
                start_new_session=True,
            )
        except OSError as error:
            raise EngineError(f"cannot run {command.arguments[0]}: {error.strerror}") from None
        child = cls(process, command.slots)
        try:
            await child._handshake()
        except BaseException:
            await child._kill()
            raise
        child._reading = asyncio.create_task(child._read())
        return child

    def submit(self, slot: Slot, settings: bytes, payload: bytes) -> Request:
        """The slot is released when the engine ends the request, and no sooner."""
        if self.failure:
            self.slots.release(slot)
            raise EngineError(self.failure)
        self._last_id += 1
        id = b"%d" % self._last_id
        self._input.write(b"SUBMIT %s %d %d %s\n%s\n" % (id, slot.number, len(payload), settings, payload))
        self._requests[id] = Request(id, slot)
        return self._requests[id]

    def end(self, request: Request, verb: bytes) -> None:
        """Send STOP or CANCEL, unless the request has ended or has been told to."""
        if request.id in self._requests and not request.slot.ending:
            request.slot.ending = True
            if not self._input.is_closing():
                self._input.write(b"%s %s\n" % (verb, request.id))

    async def close(self) -> None:
        for request in self._requests.values():
            self.end(request, b"CANCEL")
        self._fail("colibri has been shut down")
        self._input.close()
        await asyncio.wait([self._reading], timeout=_EXIT_SECONDS)
        await self._kill()
        await self._reading

    async def _handshake(self) -> None:
        cause = "see its log above"
        while not (line := await self._output.readline()).endswith(_READY):
            if not line:
                raise EngineError(f"colibri ended before it was ready: {cause}")
            if b"LOAD_FAIL" in line:
                cause = line[line.index(b"LOAD_FAIL") :].decode(errors="replace").strip()

    async def _read(self) -> None:
        try:
            while True:
                await self._read_frame()
        except (EOFError, OSError):
            self._fail("colibri's process has ended")
        except (ValueError, IndexError, asyncio.LimitOverrunError):
            self._fail("colibri and the gateway no longer understand each other's frames")
        await self._kill()

    async def _read_frame(self) -> None:
        kind, _, rest = (await self._output.readuntil()).rstrip().partition(b" ")
        id, _, rest = rest.partition(b" ")
        payload = await self._payload(int(rest.split()[0])) if kind in _WITH_PAYLOAD else b""
        if (kind, id) == (b"ERROR", b"0"):
            raise ValueError  # it has refused a header, and would read that prompt as commands
        # Anything else is telemetry, or a late answer to a request that has ended.
        if not (request := self._requests.get(id)):
            return
        if kind in (b"DATA", b"TOOL"):
            request.unread.append((kind, payload))
            request.news.set()
        elif kind == b"ACCEPT":
            request.prompt_tokens = int(rest)
        elif kind == b"DONE":
            request.prompt_tokens, limited, *extra = map(int, rest.split()[5:])
            request.cached_tokens = extra[0] if extra else None  # only DeepSeek V4 tells
            request.done, request.limited = True, bool(limited)
            self._finish(request, None)
        elif kind == b"ERROR":
            self._finish(request, _error(rest.decode(errors="replace")))

    async def _payload(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_FRAME or not (data := await self._output.readexactly(size + 1)).endswith(
            b"\n"
        ):
            raise ValueError
        return data[:-1]

    def _finish(self, request: Request, error: ApiError | None) -> None:
        del self._requests[request.id]
        request.error = error
        request.news.set()
        self.slots.release(request.slot)

    def _fail(self, cause: str) -> None:
        self.failure = self.failure or cause
        for request in list(self._requests.values()):
            self._finish(request, EngineError(cause))

    async def _kill(self) -> None:
        """The whole group, since the command may be a script around the engine."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._input.close()
        await self._process.wait()


def _error(text: str) -> ApiError:
    if overflow := _OVERFLOW.match(text):
        return ContextOverflow(int(overflow[1]), int(overflow[2]))
    if text in ("SLOT_BUSY", "engine busy", "queue full"):
        return Overloaded(f"colibri is busy: {text}")
    if text == "invalid K3 chat payload":
        return BadRequest("This colibri is too old to take tools or continue a turn; update it.", "messages")
    return EngineError(f"colibri failed: {text[:200]}")
