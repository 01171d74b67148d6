"""Leaves out a failed try that a client files in front of the good turn after the fact, as opencode does.

The model sampled the good turn without it, so keeping it would make the next prompt leave the last.
"""

from hashlib import sha256

from msgspec.structs import replace

from sideband.cache import MIB, Cache
from sideband.conversation import Conversation, Message
from sideband.turn.prefix import history_digest
from sideband.turn.records import Records


class FailedTries:
    def __init__(self, records: Records) -> None:
        self._records = records
        self._seen: Cache[bytes, int] = Cache(4 * MIB)  # by the digest of a history that ends with a turn

    async def remove(self, scope: bytes, conversation: Conversation) -> Conversation:
        messages = conversation.messages
        kept: list[Message] = []
        start = None  # in `kept`, of the turns at its end that may have failed, with their results
        history, hashed = sha256(scope), 0
        for index, message in enumerate(messages, 1):
            if message.role == "assistant":
                if start is not None and message.handle:
                    history.update(b"".join([earlier.digest for earlier in messages[hashed:index]]))
                    hashed, key = index, history.digest() + message.handle.encode()
                    if (count := self._seen.get(key)) is None:
                        count = await self._count_seen(scope, message.handle, kept, start)
                        self._seen.put(key, count, 100)
                    del kept[count:]
                if not _may_have_failed(message):
                    start = None
                elif start is None:
                    start = len(kept)
            elif message.role != "tool":
                start = None
            kept.append(message)
        return conversation if len(kept) == len(messages) else replace(conversation, messages=tuple(kept))

    async def _count_seen(self, scope: bytes, handle: str, earlier: list[Message], start: int) -> int:
        """How many of the messages before this turn to keep. A try that failed has left no record."""
        record = (await self._records.read(scope, [handle], stored=False)).get(handle)
        count = record.origin.count if record else len(earlier)
        if not record or not start <= count < len(earlier) or earlier[count].role != "assistant":
            return len(earlier)
        handles = [message.handle for message in earlier[count:] if message.handle]
        if record.origin.history != history_digest(earlier[:count]):
            return len(earlier)
        return len(earlier) if await self._records.read(scope, handles, stored=False) else count


def _may_have_failed(turn: Message) -> bool:
    """A turn that the client wrote itself has no handle, and says something."""
    if turn.calls:
        return bool(turn.handle) and all(call.arguments == "{}" for call in turn.calls)
    return bool(turn.handle) or not turn.text
