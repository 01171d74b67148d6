"""Lets a request that holds only tool results continue the turn that made the calls."""

from itertools import takewhile

from msgspec.structs import replace

from sideband.cache import MIB, Cache
from sideband.conversation import Conversation, Message
from sideband.errors import BadRequest
from sideband.events import handle_in

_SPEAKERS = ("user", "assistant", "tool")


class LiveTurns:
    """Conversations whose last turn awaits results. They are kept in this process's memory alone."""

    def __init__(self) -> None:
        # Each is counted whole, although turns of one conversation share their messages.
        self._turns: Cache[tuple[bytes, str | None], Conversation] = Cache(128 * MIB)

    def add(self, scope: bytes, conversation: Conversation, messages: tuple[Message, ...]) -> None:
        size = sum([message.size for message in messages]) + 2000 * len(conversation.tools or ())
        self._turns.put((scope, messages[-1].handle), replace(conversation, messages=messages), size)

    def complete(self, scope: bytes, conversation: Conversation, chained: bool) -> Conversation:
        """The conversation with the history that it leaves out, if it starts with tool results.

        Results that are followed by whole turns are a history that the client has trimmed, unless the
        messages are `chained` from stored responses, of which the first held only results.
        """
        systems = list(takewhile(lambda message: message.role not in _SPEAKERS, conversation.messages))
        rest = conversation.messages[len(systems) :]
        if not rest or rest[0].role != "tool":
            return conversation
        first_group = list(takewhile(lambda message: message.role != "assistant", rest))
        if len(first_group) < len(rest) and not chained:
            return conversation
        live = self._turns.get((scope, handle_in(rest[0].call_id)))
        answered = sorted([message.call_id or "" for message in first_group if message.role == "tool"])
        if live is None or answered != sorted([call.id for call in live.messages[-1].calls]):
            raise BadRequest(
                "These tool results do not answer all the calls of a turn that is still live here. "
                "Send the full history of the conversation."
            )
        resent = sum(takewhile(bool, map(_stands_in, systems, live.messages)))
        return replace(
            conversation,
            messages=(*systems, *live.messages[resent:], *rest),
            tools=live.tools if conversation.tools is None else conversation.tools,
            thinking=live.thinking if conversation.thinking is None else conversation.thinking,
            effort=conversation.effort or live.effort,
            template_args=conversation.template_args or live.template_args,
        )


def _stands_in(sent: Message, kept: Message) -> bool:
    """System text that is sent again replaces the history's own, but only that of its kind."""
    return sent.role == kept.role and bool(sent.tools) == bool(kept.tools)
