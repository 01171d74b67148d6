"""Says whether a prompt extends its conversation's last one and, if not, where it leaves it and why."""

from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import Literal

from msgspec import Struct

from sideband.cache import Cache
from sideband.codec.assembler import Draft
from sideband.codec.ids import Ids
from sideband.codec.prompt import Block, Prompt
from sideband.conversation import Conversation, Message
from sideband.turn.records import Origin, Outline, Record
from sideband.turn.same_turn import same_turn

_DIGEST_BYTES = 6
_CONTEXT_TOKENS = 200


class Prefix(Struct, frozen=True):
    """Its text is made of fixed phrases and numbers, and quotes nothing."""

    state: Literal["new", "extends", "miss", "unknown"]
    reason: str = ""  # one of a few fixed phrases
    message: int | None = None  # counted from 0, as in a Chat Completions request
    token: int | None = None  # the first id that differs, or an earlier one if the old ids are gone
    old_ids: list[int] | None = None  # how the last prompt went on from there

    def __str__(self) -> str:
        reason = self.reason.replace("message", f"message {self.message}")
        token = "" if self.token is None else f"; token={self.token}"
        return self.state + token + (f'; reason="{reason}"' if reason else "")


def origin(prompt: Prompt, history: tuple[Message, ...]) -> Origin:
    tools, settings = _tools_digest(prompt.conversation), prompt.conversation.settings_digest
    return Origin(len(history), history_digest(history), tools, settings, prompt.notice.count > 0)


def outline(prompt: Prompt, history: tuple[Message, ...]) -> Outline:
    return Outline(
        [message.digest[:_DIGEST_BYTES] for message in history],
        [(block.key, block.digest[:_DIGEST_BYTES]) for block in prompt.blocks],
    )


def likeness(conversation: Conversation) -> Callable[[Origin], tuple[bool, bool, bool]]:
    """A key that sorts the origins of replies that look alike, so that this conversation's is last."""
    running = sha256()
    histories = {running.digest()}
    for message in conversation.messages:
        running.update(message.digest)
        histories.add(running.digest())
    tools, settings = _tools_digest(conversation), conversation.settings_digest
    return lambda old: (old.history in histories, old.tools == tools, old.settings == settings)


def compare(
    prompt: Prompt, draft: Draft, last: Record | None, parts: Outline | None, known: Cache[bytes, Block]
) -> Prefix:
    """`last` and `parts` are what the conversation's last assistant turn left behind."""
    blocks = prompt.blocks
    if len(draft.groups) == 1:
        return Prefix("new")
    if not draft.rules.groups:
        return Prefix("unknown", "the chat template cannot be replayed")
    if blocks[-1].replayed:
        return Prefix("extends")
    if last is None or parts is None:
        return Prefix("unknown", "no record of the last turn")

    old = parts.blocks
    index = 0
    while index < min(len(blocks) - 1, len(old)) and blocks[index].digest.startswith(old[index][1]):
        index += 1
    message = None
    if index < len(blocks) - 1 or len(old) > index:
        reason, message = _earlier_reason(draft, index, last.origin, parts.messages)
        old_block = known.get(old[index][0]) if index < len(old) else None
        old_ids = old_block.ids if old_block else None
    elif last.sampled and blocks[-1].ids.text.startswith(last.sampled.ids.text):
        return Prefix("extends")
    else:
        reason = _last_turn_reason(draft, last)
        message = last.origin.count if reason == "message edited" else None
        old_ids = last.sampled.ids if last.sampled else None
    start = sum([block.ids.count for block in blocks[:index]])
    if old_ids is None:
        return Prefix("miss", reason, message, start)
    shared = _shared_ids(old_ids, blocks[index].ids)
    rest = old_ids.text.split(b",", shared + _CONTEXT_TOKENS)[shared:-1]
    return Prefix("miss", reason, message, start + shared, list(map(int, rest)))


def _earlier_reason(draft: Draft, index: int, old: Origin, digests: list[bytes]) -> tuple[str, int | None]:
    conversation = draft.conversation
    tools_changed = _tools_digest(conversation) != old.tools
    if index == 0 and tools_changed:
        return "tools changed", None
    start = sum(map(len, draft.groups[:index]))
    end = start + len(draft.groups[index])
    # One message past the group is looked at too, since that is where a removed one shows.
    for position, message in enumerate(conversation.messages[start : end + 1], start):
        before = digests[position] if position < len(digests) else None
        if message.digest[:_DIGEST_BYTES] != before and (before or position < end):
            leads = all(m.role not in ("user", "assistant") for m in conversation.messages[: position + 1])
            return ("system text changed", None) if leads else ("message edited", position)
    if conversation.settings_digest != old.settings:
        return "thinking, tool_choice or format settings changed", None
    if 0 < index < draft.keeps_from:
        return "the format drops reasoning", None
    return "tools changed" if tools_changed else "an earlier record is gone", None


def _last_turn_reason(draft: Draft, last: Record) -> str:
    if last.origin.noticed:
        return "the format drops a notice"
    if last.sampled is None:
        return "the last turn was cut short"
    turn = draft.groups[-1][0]
    if turn.name or not same_turn(turn, last.turn, draft.conversation.tools_by_name):
        return "message edited"
    if len(draft.groups) <= draft.keeps_from:
        return "the format drops reasoning"
    return "several replies look alike"


def history_digest(messages: Sequence[Message]) -> bytes:
    return sha256(b"".join([message.digest for message in messages])).digest()


def _tools_digest(conversation: Conversation) -> bytes:
    joined = b"".join([tool.digest for tool in conversation.tools_by_name.values()])
    return sha256(joined).digest()[:_DIGEST_BYTES]


def _shared_ids(old: Ids, new: Ids) -> int:
    """How many ids two runs start with in common, by bisection, since they can be long."""
    low, high = 0, min(len(old.text), len(new.text))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if old.text[low:middle] == new.text[low:middle] else (low, middle - 1)
    return old.text.count(b",", 0, low)
