"""What the adapters of HTTP engines share: start-up, health, side requests and errors."""

import asyncio
import logging
import re
from abc import abstractmethod
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec import Struct

from sideband.engines.engine import Engine, EngineInfo, EngineSetup, Finish, Job
from sideband.engines.http import Client
from sideband.engines.stream import Problem, Refusal, Stream
from sideband.errors import ApiError, BadRequest, ContextOverflow, EngineError, Overloaded, SetupError

T = TypeVar("T")
log = logging.getLogger(__name__)

_ASK_SECONDS = 60.0
_LOADING_POLL_SECONDS = 0.25
# No engine has a code for overflow on every route.
_OVERFLOW = re.compile(
    r"maximum (context|model|allowed) length|model's context length|available context size"
)
# Where an engine's message may go on to quote the request or the output.
_QUOTATION = re.compile(r""": |[\n{]|(?:^|[ =(])['"]|\[\d+, ?\d+,|data:""")


class _Failure(Problem):
    error: Problem | str | None = None


class _Tokens(Struct):
    tokens: list[int]


class _Usage(Struct):
    prompt_tokens: int


class _Echo(Struct):
    prompt_token_ids: list[int] | None = None


class _Chat(_Echo):
    choices: list[_Echo] = []
    usage: _Usage | None = None


class RemoteEngine(Engine):
    kind: ClassVar[str]
    health_path = "/health"
    info: EngineInfo  # as the engine last described itself

    def __init__(self, target: str, setup: EngineSetup) -> None:
        self.setup = setup
        self.client = Client(target, setup.key)
        self.label = f"{self.kind}={self.client.url}"

    @abstractmethod
    async def inspect(self) -> EngineInfo | None:
        """What the server says of itself; None if it is not of this kind."""

    async def health_status(self) -> int:
        return (await self.client.send(self.health_path))[0]

    async def start(self) -> EngineInfo:
        if await self._is_loading():
            log.warning("Waiting for %s, which is loading", self.label)
            while await self._is_loading():
                await asyncio.sleep(_LOADING_POLL_SECONDS)
        return await self.describe()

    async def describe(self) -> EngineInfo:
        try:
            info = await self.inspect()
        except EngineError as error:
            raise SetupError(f"{self.label}: {error.cause}") from None
        if info is None:
            raise SetupError(f"{self.label} does not answer as {self.kind} does; check the kind and the URL")
        limits = [limit for limit in (info.context_length, self.setup.context_length) if limit]
        self.info = msgspec.structs.replace(info, context_length=min(limits, default=None))
        return self.info

    async def healthy(self) -> bool:
        try:
            return await self.health_status() == 200
        except EngineError:
            return False

    async def chat_prompt(self, request: dict[str, Any]) -> int | list[int] | None:
        # Each engine ignores the others' ways to ask for the ids.
        asks = {"return_token_ids": True, "return_prompt_token_ids": True, "stream": False, "max_tokens": 1}
        chat = await self.ask("/v1/chat/completions", _Chat, request | asks | {"model": self.info.model})
        if chat is None:
            return None
        echoes = (echo.prompt_token_ids for echo in (chat, *chat.choices))
        return next(filter(None, echoes), chat.usage.prompt_tokens if chat.usage else None)

    async def close(self) -> None:
        self.client.close()

    async def call(self, path: str, body: dict[str, Any] | None = None) -> tuple[int, bytes]:
        """A side request. Raises `EngineError`."""
        try:
            async with asyncio.timeout(_ASK_SECONDS):
                status, data = await self.client.send(path, [msgspec.json.encode(body)] if body else ())
        except TimeoutError:
            raise EngineError(f"the engine did not answer {path} in {_ASK_SECONDS:g} seconds") from None
        if status in (401, 403):
            raise self._key_error()
        return status, data

    async def ask(self, path: str, shape: type[T], body: dict[str, Any] | None = None) -> T | None:
        """A side request's answer; None unless it is a success of this shape."""
        status, data = await self.call(path, body)
        try:
            return msgspec.json.decode(data, type=shape) if status == 200 else None
        except (msgspec.DecodeError, UnicodeError):
            return None

    async def ask_tokens(self, body: dict[str, Any]) -> list[int] | None:
        answer = await self.ask("/tokenize", _Tokens, body)
        return answer.tokens if answer else None

    async def run(self, path: str, prompt_key: bytes, fields: dict[str, Any], stream: Stream) -> Finish:
        """Post the job's prompt with these other fields, and feed the answer to the stream."""
        ids = memoryview(stream.job.prompt.text)[:-1]
        body = (b'{"%b":[' % prompt_key, ids, b"]," + msgspec.json.encode(fields)[1:])
        try:
            status, data = await self.client.send(path, body, stream)
        except Refusal as refusal:
            raise self._error(refusal.status, refusal.words, stream.job) from None
        if status != 200:
            raise self._error(status, _words(data), stream.job)
        return stream.finish()

    async def _is_loading(self) -> bool:
        try:
            async with asyncio.timeout(_ASK_SECONDS):
                return await self.health_status() == 503
        except TimeoutError:
            raise SetupError(f"{self.label} takes connections but does not answer") from None
        except EngineError as error:
            raise SetupError(f"{self.label}: {error.cause}; check the URL and that it runs") from None

    def _key_error(self) -> EngineError:
        problem = "refused our key" if self.client.secrets else "needs a key"
        return EngineError(f"the engine {problem}; see --engine-key")

    def _error(self, status: int, words: str, job: Job) -> ApiError:
        if status in (401, 403):
            return self._key_error()
        if status < 500 and _OVERFLOW.search(words):
            # The largest number in each such message is the count that was refused.
            tokens = max([job.prompt.count, *map(int, re.findall(r"\d{1,9}", words))])
            return ContextOverflow(tokens, self.info.context_length or tokens - 1)
        for secret in self.client.secrets:
            words = words.replace(secret, "***")
        words = _QUOTATION.split(words, maxsplit=1)[0][:200].strip() or "no reason given"
        if status == 429 or "queue is full" in words:
            return Overloaded(f"the engine is busy: {words}")
        if status in (400, 422):
            return BadRequest(f"the engine refused the request: {words}")
        return EngineError(f"the engine failed with status {status}: {words}")


def _words(body: bytes) -> str:
    try:
        failure = msgspec.json.decode(body, type=_Failure)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return ""
    return Refusal(failure.error or failure).words


def sampling_fields(job: Job, ban: float, seed: str = "seed") -> dict[str, Any]:
    """Every value is sent, so that no default of the engine's applies. `ban` is the bias that bans an id."""
    sampling = job.sampling
    fields: dict[str, Any] = {
        "temperature": 1.0 if sampling.temperature is None else sampling.temperature,
        "top_p": 1.0 if sampling.top_p is None else sampling.top_p or 1e-6,  # engines refuse 0
        "top_k": sampling.top_k or -1,
        "min_p": sampling.min_p or 0.0,
        "presence_penalty": sampling.presence_penalty or 0.0,
        "frequency_penalty": sampling.frequency_penalty or 0.0,
        "repetition_penalty": sampling.repetition_penalty or 1.0,
    }
    if sampling.seed is not None:
        fields[seed] = sampling.seed
    if sampling.logit_bias or job.banned_ids:
        fields["logit_bias"] = (sampling.logit_bias or {}) | dict.fromkeys(job.banned_ids, ban)
    return fields
