"""What the server needs of an API. An API turns bytes into a `Request`, and events into bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

from msgspec import Struct

from sideband.conversation import Request
from sideband.errors import ApiError
from sideband.events import Event, Reply


class Opening(Struct):
    """What is known before the first token."""

    model: str
    handles: list[str]  # one for each choice
    prompt_tokens: int
    prompt_ids: Callable[[], list[int]]


class Exchange(ABC):
    """One request and the writing of its reply.

    After `begin`, a whole reply is one call of `whole`. A stream is `open`, any number of `write` and
    `heartbeat`, then `close` or `fail`; each gives server-sent events.
    """

    name: ClassVar[str]
    # False where a client would run a call that was cut off, so that calls must be held to the end.
    streams_calls: ClassVar[bool] = True

    request: Request
    model: str | None  # the name that the client asked for
    stream: bool
    opening: Opening

    def begin(self, opening: Opening) -> None:
        self.opening = opening

    @abstractmethod
    def whole(self, replies: Sequence[Reply]) -> bytes: ...

    @abstractmethod
    def open(self) -> bytes: ...

    @abstractmethod
    def write(self, choice: int, events: Sequence[Event]) -> bytes: ...

    @abstractmethod
    def heartbeat(self) -> bytes: ...

    @abstractmethod
    def close(self, replies: Sequence[Reply]) -> bytes: ...

    @abstractmethod
    def fail(self, error: ApiError) -> bytes: ...

    @staticmethod
    @abstractmethod
    def error_body(error: ApiError) -> bytes:
        """The body of an HTTP error, for a failure before anything was sent."""
