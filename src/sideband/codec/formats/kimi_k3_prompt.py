"""Kimi K3's prompt. The vendor encodes every piece by itself, so where text is cut is part of the format."""

import json
import re
from collections.abc import Iterable, Sequence

import msgspec

from sideband import jsontext
from sideband.codec.history import result_parts
from sideband.codec.renderer import Group, Piece, Renderer, Rendering, Rules, Script, chosen_effort
from sideband.codec.vocabulary import Vocabulary
from sideband.conversation import Call, Conversation, Message, Part, Tool
from sideband.errors import BadRequest

_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
_LATE_TOOLS = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.\n\n```json\n{}\n```"
)
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response "
    "channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
_CHOICE = "The system is invoked with `tool_choice={}`.\nYou MUST {} tools in the next message."
_CHOICES = {"required": _CHOICE.format("required", "call"), "none": _CHOICE.format("none", "NOT call any")}
_FORMAT = (
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
)
_SCHEMA = "\nThe JSON data must match the following schema:\n```json\n{}\n```"
_TYPES = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}

_compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), sort_keys=True).encode
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_MAX_SEGMENT = 400_000
_MAX_RUN = 25_000
_RUN = re.compile(r"\s+|\S+")


class KimiK3Renderer(Renderer):
    fingerprint = "kimi-k3"

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._open_id, self._close_id, self._sep, self._end, self._image = (
            vocabulary.controls[f"<|{name}|>"] for name in ("open", "close", "sep", "end_of_msg", "media_pad")
        )

    def rules(self, conversation: Conversation) -> Rules:
        kept = conversation.thinking is not False
        return Rules("all" if kept else "none", late_tools=("system", "tool"), image_slots=("user", "tool"))

    def render(self, script: Script) -> Rendering:
        conversation = script.conversation
        thinking = conversation.thinking is not False
        blocks = [self._group(group, thinking) for group in script.groups]
        if script.first == 0:
            head = self._declare(_TOOLS, conversation.tools or ())
            if thinking:
                effort = chosen_effort(conversation, "thinking_effort", ("low", "high", "max"), default="max")
                head += self._system("thinking-effort", _EFFORT.format(effort))
            blocks[0][:0] = head
        prefill = script.prefill or Message("assistant")
        header = self._open("message", role="assistant", **_named(prefill))
        if thinking:
            header += [*self._open("think"), *_cut(prefill.reasoning)]
            if not prefill.text:
                return Rendering(blocks, self._notice(script), header, "reasoning")
            header += self._close("think")
        header += self._open("response") + self._parts(prefill.parts)
        return Rendering(blocks, self._notice(script), header, "answer")

    def _notice(self, script: Script) -> list[Piece]:
        conversation = script.conversation
        notice: list[Piece] = []
        stated = conversation.tool_choice or script.implied_none_notice
        if stated and conversation.choice in _CHOICES and not conversation.required_tool:
            notice += self._system("tool-choice", _CHOICES[conversation.choice])
        if answer := conversation.answer_format:
            text = _FORMAT.format("json_object" if answer.schema is None else "json_schema")
            schema = "" if answer.schema is None else _SCHEMA.format(_compact(answer.schema))
            notice += self._system("response-format", text + schema)
        return notice

    def _group(self, group: Group, thinking: bool) -> list[Piece]:
        pieces: list[Piece] = []
        names = iter(_result_names(group))
        loaded: list[Tool] = []  # declared once the run of results that loaded them is over
        for message in group:
            if message.role == "tool":
                index, name = next(names)
                body = self._parts(result_parts(message))
                pieces += self._message(body, role="tool", tool=name, index=str(index))
                loaded += message.tools
                continue
            pieces += self._declare(_LATE_TOOLS, loaded)
            loaded = []
            is_turn = message.role == "assistant"
            body = self._turn(message, thinking) if is_turn else self._parts(message.parts)
            if body or not message.tools:
                pieces += self._message(body, role=message.role, **_named(message))
            pieces += self._declare(_LATE_TOOLS, message.tools)
        return pieces + self._declare(_LATE_TOOLS, loaded)

    def _turn(self, message: Message, thinking: bool) -> list[Piece]:
        pieces = self._element("think", _cut(message.reasoning)) if thinking else []
        pieces += self._element("response", self._parts(message.parts))
        if message.calls:
            calls = [
                piece
                for index, call in enumerate(message.calls, 1)
                for piece in self._element("call", self._arguments(call), tool=call.name, index=str(index))
            ]
            pieces += self._element("tools", calls)
        return pieces

    def _arguments(self, call: Call) -> list[Piece]:
        """Values that are not strings keep the client's characters, as in the vendor's later encoder."""
        values = jsontext.loads_object(call.arguments)
        if values is None:
            return self._element("json", _cut(call.arguments), type="object") if call.arguments else []
        verbatim = {} if all(isinstance(value, str) for value in values.values()) else _verbatim(call)
        pieces: list[Piece] = []
        for key, value in values.items():
            text = value if isinstance(value, str) else verbatim[key]
            kind = "string" if isinstance(value, str) else _TYPES.get(text[0], "number")
            pieces += self._element("argument", _cut(text), key=key, type=kind)
        return pieces

    def _declare(self, text: str, tools: Sequence[Tool]) -> list[Piece]:
        specs = [tool.spec for tool in tools]
        return self._system("tool-declare", text.format(_compact(specs))) if specs else []

    def _system(self, kind: str, text: str) -> list[Piece]:
        return self._message(_cut(text), role="system", type=kind)

    def _parts(self, parts: Iterable[Part]) -> list[Piece]:
        return [piece for part in parts for piece in (_cut(part) if isinstance(part, str) else [self._image])]

    def _message(self, body: list[Piece], **attributes: str) -> list[Piece]:
        return [*self._element("message", body, **attributes), self._end]

    def _element(self, tag: str, body: list[Piece], **attributes: str) -> list[Piece]:
        return self._open(tag, **attributes) + body + self._close(tag)

    def _open(self, tag: str, **attributes: str) -> list[Piece]:
        pieces: list[Piece] = [self._open_id, tag]
        for key, value in attributes.items():
            pieces += " " + key, '="', *_cut(value.replace("&", "&amp;").replace('"', "&quot;")), '"'
        pieces.append(self._sep)
        return pieces

    def _close(self, tag: str) -> list[Piece]:
        return [self._close_id, tag, self._sep]


def _named(message: Message) -> dict[str, str]:
    return {"name": message.name} if message.name else {}


def _verbatim(call: Call) -> dict[str, str]:
    members = _members(jsontext.mend_surrogates(call.arguments.encode()))
    return {key: bytes(raw).decode() for key, raw in members.items()}


def _result_names(group: Group) -> list[tuple[int, str]]:
    """Each result's number and tool: by call id if all are known, else by its own name or its position."""
    results = [message for message in group if message.role == "tool"]
    calls = group[0].calls if results else ()
    by_id = {call.id: call.name for call in calls}
    matched = len(by_id) == len(calls) and all(result.call_id in by_id for result in results)
    names = []
    for index, result in enumerate(results):
        positional = calls[index].name if index < len(calls) else by_id.get(result.call_id or "")
        name = by_id[result.call_id or ""] if matched else result.name or positional
        if name is None:
            raise BadRequest("A tool result answers no call of the assistant message before it.", "messages")
        names.append((index + 1, name))
    return names


def _cut(text: str) -> list[Piece]:
    """The vendor cuts every 400,000 characters, and every 25,000 inside a run of spaces or of non-spaces."""
    if len(text) <= _MAX_RUN:
        return [text] if text else []
    pieces: list[Piece] = []
    for offset in range(0, len(text), _MAX_SEGMENT):
        segment = text[offset : offset + _MAX_SEGMENT]
        cuts, end = [0], 0
        # A run that needs a cut covers one of these positions, so only they are examined.
        for position in range(_MAX_RUN, len(segment), _MAX_RUN):
            if position >= end and (run := _RUN.match(segment, position)):
                behind = _RUN.match(segment[position - _MAX_RUN : position + 1][::-1])
                start, end = position + 1 - (behind.end() if behind else 1), run.end()
                cuts += range(start + _MAX_RUN, end, _MAX_RUN)
        pieces += [segment[start:end] for start, end in zip(cuts, [*cuts[1:], len(segment)], strict=True)]
    return pieces
