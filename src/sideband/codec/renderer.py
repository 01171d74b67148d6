"""What a format's prompt side must do: turn messages into control ids and ordinary text.

A conversation is rendered in groups. The first holds the messages before any assistant turn; each later
one holds an assistant turn and all that follows it up to the next. A group's pieces do not depend on the
text of other groups, so a warm turn renders only the last.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Literal

from msgspec import Struct

from sideband.codec.parser import Phase
from sideband.conversation import EFFORTS, Conversation, Message
from sideband.errors import BadRequest

# A control id, or text that is encoded by itself with every added token off.
Piece = int | str
Group = Sequence[Message]
# Whose reasoning a prompt keeps: every turn's, that of the turns since the last user message, or none.
Kept = Literal["all", "loop", "none"]
SystemPlace = Literal["anywhere", "first", "nowhere"]
IMAGE_NOTE = "[An image is left out here: this model cannot see images.]"


class Rules(Struct, frozen=True):
    """What a format has a place for. `codec.history` fits the messages to it before rendering."""

    reasoning: Kept
    system: SystemPlace = "anywhere"
    own_roles: tuple[str, ...] = ()  # roles beyond system, user, assistant and tool
    late_tools: tuple[str, ...] = ()  # roles whose tools it can declare in place
    image_slots: tuple[str, ...] = ()  # roles whose images it writes as placeholders
    image_note: str = IMAGE_NOTE
    calls_in_id_order: bool = False
    groups: bool = True  # False if it must be given the whole conversation and gives one block


class Script(Struct, frozen=True):
    """What to render: the groups from `first` on, then the opening of the model's turn."""

    conversation: Conversation  # for its settings; the messages are in `groups`
    groups: Sequence[Group]
    first: int  # above 0 only if a user message stands in a group that is left out
    prefill: Message | None
    implied_none_notice: bool


class Rendering(Struct):
    blocks: list[list[Piece]]  # one for each group; all but the conversation's first start with a control id
    notice: list[Piece]  # said to this turn alone, and absent from later prompts
    header: list[Piece]  # opens the model's turn; the prefill is part of it
    phase: Phase  # where the header leaves the model


class Renderer(ABC):
    # Differs between any two renderers that could give different pieces.
    fingerprint: str

    @abstractmethod
    def rules(self, conversation: Conversation) -> Rules: ...

    @abstractmethod
    def render(self, script: Script) -> Rendering: ...


def nearest_effort(effort: str, levels: Collection[str]) -> str:
    """The level closest to `effort`; of two that are as close, the higher."""
    wanted = EFFORTS.index(effort)
    return min(levels, key=lambda level: (abs(EFFORTS.index(level) - wanted), -EFFORTS.index(level)))


def chosen_effort(conversation: Conversation, argument: str, levels: Collection[str], default: str) -> str:
    """The level for a format in code. `argument` is the vendor's name for it in `chat_template_kwargs`."""
    effort = conversation.template_args.get(argument) or conversation.effort or default
    if effort not in EFFORTS:
        raise BadRequest(f"Effort must be one of {', '.join(EFFORTS)}.", f"chat_template_kwargs.{argument}")
    return nearest_effort(effort, levels)


def merge_text(pieces: Iterable[Piece]) -> list[Piece]:
    """Join neighbouring text, for formats that encode each stretch between control ids as one."""
    merged: list[Piece] = []
    stretch: list[str] = []
    for piece in pieces:
        if isinstance(piece, str):
            stretch.append(piece)
        else:
            merged += "".join(stretch), piece
            stretch = []
    return [piece for piece in (*merged, "".join(stretch)) if piece != ""]


def splitter(controls: dict[str, int]) -> Callable[[str], list[Piece]]:
    """A function that splits a format's own literal at these control tokens. Never give it clients' text."""
    spellings = sorted(controls, key=len, reverse=True)
    pattern = re.compile("(" + ("|".join(map(re.escape, spellings)) or "(?!)") + ")")
    return lambda literal: [controls.get(part, part) for part in pattern.split(literal) if part]
