"""Finds what the model sampled for the assistant turns that a client sends back."""

from collections.abc import Sequence
from hashlib import sha256

from msgspec import Struct

from sideband.cache import MIB, Cache
from sideband.codec.assembler import Draft, Sampled
from sideband.codec.ids import Ids
from sideband.codec.prompt import Prompt
from sideband.conversation import Call, Message
from sideband.events import Reasoning, Reply, Text
from sideband.turn.prefix import likeness, origin, outline
from sideband.turn.records import Record, Records
from sideband.turn.same_turn import same_turn

_TextKey = tuple[bytes, int, bytes]  # a scope, and a turn's position and visible digest


class Recalled(Struct):
    sampled: dict[int, Sampled]  # by group, for the turns that came back unchanged
    last: Record | None  # of the conversation's last assistant turn, changed or not


class Replay:
    def __init__(self, records: Records) -> None:
        self._records = records
        # A turn without a handle is lost to its digest once anything before it is edited. This still
        # finds it by its own text and position, so that the miss can be explained.
        self._by_text: Cache[_TextKey, str] = Cache(8 * MIB)

    async def recall(self, scope: bytes, draft: Draft) -> Recalled:
        groups = draft.groups
        first = max(1, min(len(draft.known), len(groups) - 1))
        candidates = {index: [h] for index in range(first, len(groups)) if (h := groups[index][0].handle)}
        if len(candidates) < len(groups) - first:
            candidates |= await self._unhandled(scope, draft, first)
        handles = [handle for found in candidates.values() for handle in found]
        records = await self._records.read(scope, handles, stored=not draft.known) if handles else {}

        recalled = Recalled({}, None)
        tools, likely = draft.conversation.tools_by_name, None
        for index, found in candidates.items():
            options = [records[handle] for handle in found if handle in records]
            same = [r for r in options if r.sampled and same_turn(groups[index][0], r.turn, tools)]
            if len(same) > 1:  # of several conversations, perhaps, that differ only where no digest looks
                likely = likely or likeness(draft.conversation)
                ranks = [likely(record.origin) for record in same]
                same = [record for record, rank in zip(same, ranks, strict=True) if rank == max(ranks)]
            # Several that the client's copy cannot tell apart are a miss.
            if same and same[0].sampled and all(record.sampled == same[0].sampled for record in same):
                recalled.sampled[index] = same[0].sampled
            if index == len(groups) - 1 and options:
                recalled.last = (same or options)[0]
        return recalled

    async def _unhandled(self, scope: bytes, draft: Draft, first: int) -> dict[int, list[str]]:
        """The candidates for each turn that came back without a handle."""
        keys: dict[int, tuple[bytes, _TextKey]] = {}
        earlier, position = sha256(), 0
        for index, group in enumerate(draft.groups):
            if index >= first and group[0].handle is None:
                keys[index] = _keys(scope, earlier.digest(), position, group[0])
            earlier.update(_visible(group))
            position += len(group)
        found = await self._records.handles(scope, [digest for digest, _ in keys.values()])
        for handles, (_, text) in zip(found, keys.values(), strict=True):
            if not handles and (handle := self._by_text.get(text)):
                handles.append(handle)
        return dict(zip(keys, found, strict=True))

    async def remember(
        self, scope: bytes, prompt: Prompt, turn: Message, ids: list[int] | None, replica: str | None
    ) -> None:
        """`ids` is None for a turn that must not be replayed. Its record still routes the next one."""
        history = earlier_messages(prompt)
        sampled = None
        if ids is not None and not prompt.notice.count:
            sampled = Sampled(
                prompt.blocks[-1].digest, Ids.join([prompt.header, Ids.of(ids)]), bool(turn.reasoning)
            )
        digest, text = _keys(scope, sha256(_visible(history)).digest(), len(history), turn)
        handle, record = turn.handle or "", Record(turn, sampled, replica, origin(prompt, history))
        self._by_text.put(text, handle, 100)
        await self._records.write(scope, handle, digest, record, outline(prompt, history))


def _visible(messages: Sequence[Message]) -> bytes:
    return b"".join([message.visible_digest for message in messages])


def _keys(scope: bytes, earlier: bytes, position: int, turn: Message) -> tuple[bytes, _TextKey]:
    """What finds a turn without its handle: in the store, and in `_by_text`."""
    return sha256(earlier + turn.visible_digest).digest(), (scope, position, turn.visible_digest)


def earlier_messages(prompt: Prompt) -> tuple[Message, ...]:
    """The messages before the model's turn, of which a prefill is a part."""
    conversation = prompt.conversation
    return conversation.messages[:-1] if conversation.prefill else conversation.messages


def as_message(prompt: Prompt, reply: Reply) -> Message:
    """The turn as a client would send it back."""
    start = prompt.conversation.messages[-1] if prompt.conversation.prefill else Message("assistant")
    text = start.text + "".join([block.text for block in reply.blocks if isinstance(block, Text)])
    thoughts = [block.text for block in reply.blocks if isinstance(block, Reasoning)]
    reasoning = start.reasoning + "".join(thoughts)
    calls = tuple([block for block in reply.blocks if type(block) is Call])
    return Message("assistant", (text,), reasoning=reasoning, calls=calls, handle=reply.handle)
