"""Which of the engine's slots a prompt gets. A slot holds one conversation's state and runs one request."""

import asyncio
from bisect import bisect

from msgspec import Struct


class Slot(Struct, eq=False):
    number: int
    prompt: bytes = b""
    busy: bool = False
    ending: bool = False  # told to stop, and free once the engine has answered


class Slots:
    def __init__(self, count: int) -> None:
        self._slots = [Slot(number) for number in range(count)]  # least recently used first
        self._waiting: dict[asyncio.Future[Slot], tuple[bytes, bytes]] = {}  # in order of arrival

    async def acquire(self, prompt: bytes, opening: bytes) -> Slot:
        """`opening` is the start of the prompt that all turns of its conversation, and no others, share."""
        future: asyncio.Future[Slot] = asyncio.get_running_loop().create_future()
        self._waiting[future] = prompt, opening
        self._assign()
        try:
            return await future
        except asyncio.CancelledError:
            if not future.cancelled():
                self.release(future.result())
            raise
        finally:
            del self._waiting[future]

    def release(self, slot: Slot) -> None:
        slot.busy = slot.ending = False
        self._slots.remove(slot)
        self._slots.append(slot)
        self._assign()

    def _assign(self) -> None:
        for future, (prompt, opening) in self._waiting.items():
            if all(slot.busy for slot in self._slots):
                return
            if not future.done() and not (slot := self._choose(prompt, opening)).busy:
                slot.prompt, slot.busy = prompt, True
                future.set_result(slot)

    def _choose(self, prompt: bytes, opening: bytes) -> Slot:
        """Sharing only a system prompt is no reason to take another conversation's slot.

        A conversation's own slot is worth waiting for if it is ending, since a prefill takes far longer.
        """
        own = [
            slot for slot in self._slots if slot.prompt.startswith(opening) and (slot.ending or not slot.busy)
        ]
        if own:
            return max(own, key=lambda slot: _shared(slot.prompt, prompt))
        return next(slot for slot in self._slots if not slot.busy)


def _shared(first: bytes, second: bytes) -> int:
    return bisect(range(len(second)), False, key=lambda end: not first.startswith(second[: end + 1]))
