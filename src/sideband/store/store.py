"""What outlives a request: replay records, which are a cache, and stored responses, which are users' data."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from msgspec import Struct

DAY = 86_400


class Retention(Struct, frozen=True):
    record_seconds: float = 7 * DAY  # since a record was last used
    record_bytes: int = 1 << 30
    response_seconds: float = 30 * DAY


class StoredResponse(Struct, frozen=True):
    id: str
    parent: str | None  # the response that this one continues
    body: bytes  # only what this response added, so that a chain takes linear space
    item_ids: tuple[str, ...]


class Store(ABC):
    """Every method raises `StoreError`, soon, if the store is full, locked or unreachable.

    `owner` is an opaque name for an API key; a response is visible to its owner alone.
    """

    label: str  # for start-up output, without secrets

    @abstractmethod
    async def open(self) -> list[str]:
        """Get ready, and return warnings for the operator. Raises `SetupError`."""

    @abstractmethod
    async def remember(self, records: Sequence[tuple[bytes, bytes]]) -> None:
        """Add each value under its name, beside the newest few already there, for every gateway to see."""

    @abstractmethod
    async def recall(self, names: Sequence[bytes]) -> list[list[bytes]]:
        """The values under each name. Reading a record postpones its expiry."""

    @abstractmethod
    async def save(self, owner: str, response: StoredResponse) -> None:
        """Durable on return. Its ancestors stay readable through `chain` for as long as it is kept."""

    @abstractmethod
    async def load(self, owner: str, id: str) -> bytes | None: ...

    @abstractmethod
    async def chain(self, owner: str, id: str) -> list[bytes] | None:
        """The bodies of a response's ancestors, oldest first and deleted ones too, then its own."""

    @abstractmethod
    async def holder(self, owner: str, item_id: str) -> bytes | None:
        """The body of a response that holds this item."""

    @abstractmethod
    async def delete(self, owner: str, id: str) -> bool:
        """Hide a response at once, and erase it as soon as no kept response descends from it."""

    @abstractmethod
    async def close(self) -> None: ...
