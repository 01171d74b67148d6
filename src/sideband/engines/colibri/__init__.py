"""colibri: a child process that speaks frames on its pipes. It answers in text, which becomes ids again."""

import asyncio
import time
from typing import Literal

from sideband.conversation import Sampling
from sideband.engines.colibri.child import Child, Request
from sideband.engines.colibri.command import read_command
from sideband.engines.colibri.dialect import DeepSeek, Dialect, Glm, Reader
from sideband.engines.colibri.kimi import Kimi
from sideband.engines.engine import Engine, EngineInfo, EngineSetup, Finish, Job, Listener
from sideband.errors import BadRequest, ContextOverflow, EngineError, SetupError

_DIALECTS: dict[str, type[Dialect]] = {
    "glm": Glm,
    "deepseek-v4": DeepSeek,
    "deepseek-v4.1": DeepSeek,
    "kimi-k3": Kimi,
}
_MAX_PAYLOAD = 16 << 20
_MAX_TOKENS = 1 << 20
_LAUNCH_SECONDS = 1  # at least, from one launch to the next


class Colibri(Engine):
    writes_implied_notice = False

    def __init__(self, target: str, setup: EngineSetup) -> None:
        if setup.format not in _DIALECTS:
            raise SetupError(f"colibri works with the formats {', '.join(_DIALECTS)}, and not {setup.format}")
        if not setup.context_length:
            raise SetupError("colibri does not report its context length; set it with --context-length")
        self._dialect = _DIALECTS[setup.format](setup.vocabulary)
        self._command = read_command(target, setup.model, setup.context_length, self._dialect.max_slots)
        self._context_length = min(setup.context_length, self._dialect.max_context)
        self._launch: asyncio.Task[Child | str] | None = None  # gives the child, or why there is none
        self._launched = -float("inf")
        self.label = self._command.label

    async def start(self) -> EngineInfo:
        self._launch = asyncio.create_task(self._spawn())
        if isinstance(child := await self._launch, str):
            raise SetupError(child)
        return EngineInfo("", self._context_length, constrains=False, forces_calls=self._dialect.forces_calls)

    async def generate(self, job: Job, listener: Listener) -> Finish:
        if job.logprobs is not None:
            raise BadRequest("logprobs are not available from colibri.", "logprobs")
        sampling = _sampling_words(job.sampling)
        payload, tokens, reader = self._dialect.prepare(job.prompt)
        if tokens >= self._context_length:
            raise ContextOverflow(tokens, self._context_length)
        if len(payload) > _MAX_PAYLOAD:
            raise BadRequest("The prompt is larger than the 16 MiB that colibri takes.", "messages")
        limit = min(job.max_tokens, self._context_length - tokens, _MAX_TOKENS)
        launch = self._relaunch_if_dead()
        child = await asyncio.shield(launch) if launch else "colibri is not running"
        if isinstance(child, str):
            raise EngineError(child)
        slot = await child.slots.acquire(job.prompt.text, self._dialect.opening(job.prompt))
        request = child.submit(slot, b"%d %s%s" % (limit, sampling, self._dialect.keys), payload)
        try:
            reason = await _relay(request, reader, job, listener)
            child.end(request, b"STOP")
        finally:
            child.end(request, b"CANCEL")
        return Finish(reason, request.prompt_tokens or tokens, request.cached_tokens)

    async def healthy(self) -> bool:
        launch = self._relaunch_if_dead()
        return bool(launch and launch.done())

    async def close(self) -> None:
        launch, self._launch = self._launch, None
        if launch:
            launch.cancel()
            await asyncio.wait([launch])
            if not launch.cancelled() and isinstance(child := launch.result(), Child):
                await child.close()

    def _relaunch_if_dead(self) -> asyncio.Task[Child | str] | None:
        if self._launch and self._launch.done():
            child = self._launch.result()
            if isinstance(child, str) or child.failure:
                self._launch = asyncio.create_task(self._spawn())
        return self._launch

    async def _spawn(self) -> Child | str:
        await asyncio.sleep(max(0, self._launched + _LAUNCH_SECONDS - time.monotonic()))
        self._launched = time.monotonic()
        try:
            return await Child.spawn(self._command)
        except EngineError as error:
            return error.cause


async def _relay(
    request: Request, reader: Reader, job: Job, listener: Listener
) -> Literal["stop", "length", "halted"]:
    """The pipe is shared, so a slow client's frames wait here; its token limit bounds them."""
    while True:
        if backlog := listener.backlog():
            await asyncio.wait([backlog])
        ids = [id for kind, data in await request.frames() for id in reader.feed(kind, data)]
        if request.done:
            ids += reader.flush() if request.limited else reader.stop()
        # GLM's engine runs on past the tokens that end its turns.
        stop = next((index for index, id in enumerate(ids) if id in job.stop_ids), None)
        wanted = not ids or listener.take(ids if stop is None else ids[: stop + 1], None)
        if stop is not None or (request.done and not request.limited):
            return "stop"
        if not wanted:
            return "halted"
        if request.done:
            return "length"


def _sampling_words(sampling: Sampling) -> bytes:
    """A header that the engine refuses ends it, so only numbers that all its engines take are written.

    The wire has no other field. Those that a model's defaults or a retry may have set are left out.
    """
    if sampling.logit_bias:
        raise BadRequest("logit_bias is not available with colibri.", "logit_bias")
    temperature = 1 if sampling.temperature is None else sampling.temperature
    top_p = 1 if sampling.top_p is None else sampling.top_p
    if not 0 <= temperature <= 2:
        raise BadRequest("With colibri, temperature must be from 0 to 2.", "temperature")
    if not 0 <= top_p <= 1:
        raise BadRequest("top_p must be from 0 to 1.", "top_p")
    greedy = sampling.top_k == 1 or min(temperature, top_p) < 1e-5
    return b"0 1" if greedy else b"%.8g %.8g" % (temperature, top_p)
