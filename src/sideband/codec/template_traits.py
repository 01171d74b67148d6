"""Learns what a chat template can express by running it on small conversations.

Nothing here names a model, so a vendor's new revision needs no release of ours.
"""

import re
from itertools import takewhile
from typing import Any

from msgspec import Struct

from sideband.codec.renderer import IMAGE_NOTE, Kept, Rules, SystemPlace
from sideband.codec.template import MARK, Template, join, split
from sideband.conversation import EFFORTS
from sideband.errors import BadRequest

Json = dict[str, Any]


def _says(role: str, content: Any, **more: Any) -> Json:
    return {"role": role, "content": content, **more}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _tool(name: str, **more: Any) -> Json:
    parameters = {"type": "object", "properties": {"x": {"type": "string"}}}
    return {
        "type": "function",
        "function": {"name": name, "description": "D", "parameters": parameters, **more},
    }


SYSTEM = _says("system", "SYSTEM-1")
USER = _says("user", "USER-1")
ANSWER = _says("assistant", "ANSWER-1", reasoning_content="THOUGHT-1")
CALL = _says(
    "assistant",
    "",
    reasoning_content="THOUGHT-2",
    tool_calls=[{"id": "a1b2c3d4e", "type": "function", "function": {"name": "f", "arguments": {"x": "y"}}}],
)
RESULT = _says("tool", "RESULT-1", tool_call_id="a1b2c3d4e")
TOOLS = [_tool("f"), _tool("g")]
# Conversations in which no text spells a control token.
PLAIN: list[Json] = [
    {"messages": [USER]},
    {"messages": [SYSTEM, USER, ANSWER, USER]},
    {"messages": [SYSTEM, USER, CALL, RESULT], "tools": TOOLS},
]


class Traits(Struct, frozen=True):
    rules: Rules
    header: str  # the marked text that opens every assistant turn, whatever its reasoning
    separator: str  # between the text parts of one message
    efforts: tuple[str, ...]
    trims_thoughts: bool  # whether reasoning that it lifts from content loses its outer newlines


class Probe:
    """`variables` are a request's settings, which can change what the template does."""

    def __init__(self, template: Template, vendor: Template, variables: Json, think: tuple[str, str]) -> None:
        self._template, self._vendor, self._variables, self._think = template, vendor, variables, think

    def traits(self, think_ids: set[int]) -> Traits:
        header = self._header(think_ids)
        slots = tuple(role for role, lead in (("user", []), ("tool", [USER, CALL])) if self._slot(role, lead))
        rules = Rules(
            reasoning=self._kept(),
            system=self._system(),
            own_roles=("root",) if self._knows_root() else (),
            late_tools=("tool",) if self._loads_tools() else (),
            image_slots=slots,
            groups=bool(header) and self._local(header, "user" in slots),
            image_note=self._image_note(),
        )
        return Traits(rules, header, self._separator(), self._efforts(), self._trims_thoughts())

    def _show(self, *messages: Json, template: Template | None = None, **more: Any) -> str:
        """The output, or nothing if the template refuses."""
        variables = self._variables | {"messages": list(messages), "add_generation_prompt": True} | more
        try:
            return (template or self._template).run(variables)
        except BadRequest:
            return ""

    def _header(self, think_ids: set[int]) -> str:
        before = self._show(USER, add_generation_prompt=False)
        opening, turn = self._show(USER), self._show(USER, ANSWER, USER)
        if not (before and opening.startswith(before) and turn.startswith(before)):
            return ""
        pieces = takewhile(lambda piece: piece not in think_ids, split(opening[len(before) :]))
        header = join(list(pieces))
        return header if header.startswith(MARK) and turn.startswith(before + header) else ""

    def _local(self, header: str, images: bool) -> bool:
        """Whether later groups come out the same when earlier ones are left out."""
        user = self._with_image(USER) if images else USER
        for ending in [user], [user, CALL, RESULT], []:
            messages = [user, ANSWER, user, CALL, RESULT, CALL, RESULT, ANSWER, *ending]
            starts = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
            tools = TOOLS if self._variables["tools"] else None
            whole = self._show(*messages, tools=tools).split(header)
            if len(whole) != len(starts) + 2 or whole[0] != self._show(user, tools=tools).split(header)[0]:
                return False
            for count, start in enumerate([*starts, len(messages)], 1):
                if self._show(USER, *messages[start:]).split(header)[1:] != whole[count:]:
                    return False
        return True

    def _kept(self) -> Kept:
        shown = self._show(USER, ANSWER, USER, CALL, RESULT)
        return "all" if "THOUGHT-1" in shown else "loop" if "THOUGHT-2" in shown else "none"

    def _system(self) -> SystemPlace:
        late = self._show(SYSTEM, USER, ANSWER, _says("system", "SYSTEM-2"), USER)
        if -1 < late.rfind("SYSTEM-1") < late.rfind("ANSWER-1") < late.rfind("SYSTEM-2"):
            return "anywhere"
        return "first" if "SYSTEM-1" in self._show(SYSTEM, USER) else "nowhere"

    def _knows_root(self) -> bool:
        shown = self._show(_says("root", "FIRST-1"), SYSTEM, USER)
        return "FIRST-1" in shown and "SYSTEM-1" in shown and "root" not in shown.lower()

    def _loads_tools(self) -> bool:
        result = RESULT | {"content": [{"type": "tool_reference", "name": "late"}]}
        tools = [*TOOLS, _tool("late", description="LOADED-1", defer_loading=True)]
        shown = self._show(USER, CALL, result, tools=tools)
        return shown.find("LOADED-1") > shown.find("USER-1")

    @staticmethod
    def _with_image(message: Json) -> Json:
        return message | {"content": [_text(message["content"]), {"type": "image"}]}

    def _slot(self, role: str, lead: list[Json]) -> bool:
        message = USER if role == "user" else RESULT
        pictured = message | {"content": [_text("A"), {"type": "image"}, _text("B")]}
        wordy = message | {"content": [_text("A"), _text("-"), _text("B")]}
        return self._show(*lead, pictured).count(MARK) > self._show(*lead, wordy).count(MARK)

    def _between_texts(self, *parts: Json) -> str | None:
        """What the template writes between two text parts that have `parts` between them."""
        shown = self._show(_says("user", [_text("PART-1"), *parts, _text("PART-2")]))
        between, found, _ = shown.rpartition("PART-1")[2].partition("PART-2")
        return between if found else None

    def _separator(self) -> str:
        between = self._between_texts()
        return "\n" if between is None or between.strip() else between

    def _image_note(self) -> str:
        """The template's own words for an image that its model cannot see, or else ours."""
        note = self._between_texts({"type": "image"}) or ""
        in_words = re.search(r"\w", note) and "{" not in note and MARK not in note
        return note if in_words else IMAGE_NOTE

    def _efforts(self) -> tuple[str, ...]:
        """A level counts if the template names it, or treats it otherwise than a word it cannot know."""
        unknown = self._show(USER, reasoning_effort="unheard-of")
        shown = {level: self._show(USER, reasoning_effort=level) for level in EFFORTS}
        named = [level for level, text in shown.items() if re.search(rf"\b{level}\b", text.lower())]
        return tuple(level for level, text in shown.items() if text and (text != unknown or level in named))

    def _trims_thoughts(self) -> bool:
        spelled = CALL | {"content": f"{self._think[0]}\nR\n{self._think[1]}\n\nC"}
        del spelled["reasoning_content"]
        trimmed = CALL | {"content": "C", "reasoning_content": "R"}
        first, second = (self._show(USER, turn, RESULT, template=self._vendor) for turn in (spelled, trimmed))
        return first == second
