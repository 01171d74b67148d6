"""The one interface to an engine: ids in, ids out. Each engine's quirks stay inside its adapter."""

from abc import ABC, abstractmethod
from asyncio import Future
from typing import Any, Literal, Protocol

from msgspec import Struct

from sideband.codec.ids import Ids
from sideband.codec.vocabulary import Vocabulary
from sideband.conversation import Image, Sampling


class EngineSetup(Struct, frozen=True):
    """What every adapter is told beside its target."""

    model: str  # the MODEL argument
    format: str
    vocabulary: Vocabulary
    context_length: int | None = None  # from --context-length
    key: str | None = None  # the engine's own API key

    def __repr__(self) -> str:
        return f"EngineSetup({self.model!r}, {self.format!r})"  # never the key


class Job(Struct, frozen=True):
    """One leg of a turn."""

    prompt: Ids  # with one unexpanded placeholder for each image
    max_tokens: int  # at least 1, and within the context unless images grow the prompt
    stop_ids: frozenset[int]
    sampling: Sampling = Sampling()  # None in a field means the neutral value, never the engine's default
    banned_ids: frozenset[int] = frozenset()  # a wish: an engine that cannot ban ignores it
    schema: dict[str, Any] | None = None  # the output, from its first token, is JSON of this schema
    logprobs: int | None = None
    images: tuple[Image, ...] = ()


class Score(Struct):
    logprob: float
    top: list[tuple[int, float]]  # ids with their logprobs, likeliest first


class Finish(Struct):
    # `stop`: the last id given was a stop id, of the job's or the engine's own.
    # `halted`: the listener asked for no more.
    reason: Literal["stop", "length", "halted"]
    prompt_tokens: int
    cached_tokens: int | None  # None if the engine did not say


class Listener(Protocol):
    """Called on the event loop, straight from the read that brought the ids, so that no task wakes."""

    received: int  # grows with every `take`

    def take(self, ids: list[int], scores: list[Score] | None) -> bool:
        """Accept all the ids of one read: at least one, and a stop id only as the last. False halts."""

    def backlog(self) -> Future[None] | None:
        """While the client lags, a future to wait for before reading more."""


class EngineInfo(Struct, frozen=True):
    model: str  # the name that the engine gives it; empty if it gives none
    context_length: int | None  # the most tokens that prompt and output may have together
    vision: bool = False
    constrains: bool = True  # honours `Job.schema`
    forces_calls: bool = True  # can continue a prompt that ends inside a call
    incremental: bool | None = True  # streams only new ids; None if unknown


class Engine(ABC):
    label: str  # `kind=target` without secrets; the same in every gateway that uses this replica
    writes_implied_notice: bool = (
        True  # False if it is known never to write K3's notice for an implied `none`
    )

    @abstractmethod
    async def start(self) -> EngineInfo:
        """Connect, waiting for as long as the engine says that it is loading. Raises `SetupError`."""

    @abstractmethod
    async def generate(self, job: Job, listener: Listener) -> Finish:
        """Run a job to its end. Cancelling this, or halting, ends the engine's work, in prefill too.

        Raises `ContextOverflow`, `BadRequest` (for a field that it cannot honour too), `Overloaded` or
        `EngineError`. A failure outranks any ids that came with it.
        """

    @abstractmethod
    async def healthy(self) -> bool:
        """May take as long as a busy engine does; the fleet decides when to stop waiting."""

    async def describe(self) -> EngineInfo | None:
        """Ask again what is served, after an outage; None if it cannot have changed. Raises `SetupError`."""
        return None

    async def chat_prompt(self, request: dict[str, Any]) -> int | list[int] | None:
        """The prompt that the engine's own chat route makes of a Chat Completions request.

        Its ids if the engine returns them, else its length; None if there is no such route.
        """
        return None

    async def tokenize(self, text: str) -> list[int] | None:
        """The engine's own ids for plain text; None if it cannot be asked."""
        return None

    @abstractmethod
    async def close(self) -> None: ...
