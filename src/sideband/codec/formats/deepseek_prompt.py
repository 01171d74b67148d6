"""DeepSeek V4's and V4.1's prompt, as the vendor's `deepseek-recipe` library writes it."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import msgspec

from sideband import jsontext
from sideband.codec.formats import deepseek_texts as texts
from sideband.codec.history import leading_tools, result_parts
from sideband.codec.parser import Phase
from sideband.codec.renderer import (
    Group,
    Piece,
    Renderer,
    Rendering,
    Rules,
    Script,
    merge_text,
    nearest_effort,
    splitter,
)
from sideband.codec.vocabulary import Vocabulary
from sideband.conversation import EFFORTS, Call, Conversation, Message, Part, Tool
from sideband.errors import BadRequest

_UNUSUAL_NUMBER = re.compile(r"\de-0|\d{19}")
_STRING_OR_NUMBER = re.compile(r'"(?:[^"\\]+|\\.)*+"|(-?\d[\d.e+-]*)')
# The order in which the vendor writes the keywords of a strict tool's schema.
_STRICT_ORDER = (
    *("type", "anyOf", "$ref", "properties", "additionalProperties", "required", "items", "description"),
    *("const", "default", "pattern", "format", "enum", "minimum", "maximum", "exclusiveMinimum"),
    *("exclusiveMaximum", "multipleOf"),
)


class DeepseekRenderer(Renderer):
    """V4.1 is the one with a system token. `effort_table` names one of `deepseek_texts.EFFORT_TABLES`."""

    def __init__(self, vocabulary: Vocabulary, v41: bool, effort_table: str) -> None:
        self.fingerprint = f"deepseek {v41} {effort_table}"
        self._v41 = v41
        self._efforts = texts.V41_EFFORTS if v41 else texts.EFFORT_TABLES[effort_table]
        token = vocabulary.controls
        self._bos, self._eos = token["<｜begin▁of▁sentence｜>"], token["<｜end▁of▁sentence｜>"]
        self._user, self._assistant = token["<｜User｜>"], token["<｜Assistant｜>"]
        self._think, self._end_think, self._dsml = token["<think>"], token["</think>"], token["｜DSML｜"]
        self._system = token.get("<｜System｜>", -1)
        self._reminder = token["<｜latest_reminder｜>"]
        self._image = token.get("<｜deepseek_image｜>", token.get("<｜image｜>", -1)) if v41 else -1
        tags = (" calls", " invoke", " parameter") if v41 else ("tool_calls", "invoke", "parameter")
        self._calls_tag, self._invoke_tag, self._parameter_tag = tags
        split = splitter({spelling: token[spelling] for spelling in ("｜DSML｜", "<think>", "</think>")})
        self._tools_text = split(texts.TOOLS.format(*tags))

    def rules(self, conversation: Conversation) -> Rules:
        declared = conversation.choice != "none" and (conversation.tools or conversation.late_tools)
        kept = declared or conversation.template_args.get("drop_thinking") is False
        # Schemas can be updated in place only once the tools text has explained them.
        in_place = self._v41 and conversation.tools and not conversation.required_tool
        return Rules(
            "all" if kept and conversation.thinking is not False else "none",
            own_roles=("latest_reminder",),
            late_tools=("system", "tool") if in_place and declared else (),
            image_slots=("user", "tool") if self._image >= 0 else (),
            image_note="[Unsupported Image]",
            calls_in_id_order=not self._v41,
        )

    def render(self, script: Script) -> Rendering:
        conversation = script.conversation
        rules = self.rules(conversation)
        groups = list(script.groups)
        head: list[Piece] = []
        if script.first == 0:
            head, groups[0] = self._head(conversation, rules, groups[0])
        blocks = [self._group(group, rules.reasoning == "all") for group in groups]
        if head:
            blocks[0][:0] = head
        prefill = script.prefill or Message("assistant")
        thinking = conversation.thinking is not False
        reasons = thinking and not prefill.text
        header: list[Piece] = [self._assistant, *((self._think, prefill.reasoning) if thinking else ())]
        if not reasons:
            header += self._end_think, *self._parts(prefill.parts)
        phase: Phase = "reasoning" if reasons else "answer"
        return Rendering([merge_text(block) for block in blocks], [], merge_text(header), phase)

    def _head(self, conversation: Conversation, rules: Rules, group: Group) -> tuple[list[Piece], Group]:
        """All that precedes the first turn, and the messages that it leaves."""
        systems = list(takewhile(lambda message: message.role == "system" and not message.tools, group))
        if self._v41:
            systems = systems[
                : next((n for n, message in enumerate(systems, 1) if message.text), len(systems))
            ]
        body: list[Piece] = [self._joined([message for message in systems if message.text])]
        tools = leading_tools(conversation, rules) if conversation.choice != "none" else ()
        if conversation.required_tool:
            tools = (conversation.tools_by_name[conversation.required_tool],)
        if tools:
            body += "\n\n", *self._tools_text, _schemas(tools), texts.AFTER_SCHEMAS
        if answer := conversation.answer_format:
            schema = answer.schema if answer.schema is not None or not self._v41 else {"type": "json_object"}
            body += "\n\n", texts.JSON_OBJECT if schema is None else texts.JSON_SCHEMA + _dumps(schema)
        thinking = conversation.thinking is not False
        opener = [self._system] if self._v41 and (thinking or body != [""]) else []
        return [self._bos, *opener, self._effort(conversation) if thinking else "", *body], group[
            len(systems) :
        ]

    def _effort(self, conversation: Conversation) -> str:
        effort = conversation.template_args.get("reasoning_effort") or conversation.effort or "high"
        if self._v41 and type(effort) is int and 1 <= effort <= 100:
            return texts.V41_EFFORT.format(effort)
        if effort not in EFFORTS:
            param = "chat_template_kwargs.reasoning_effort"
            raise BadRequest(f"Effort must be one of {', '.join(EFFORTS)}.", param)
        return self._efforts[nearest_effort(effort, self._efforts)]

    def _group(self, group: Group, keep_reasoning: bool) -> list[Piece]:
        pieces: list[Piece] = []
        in_user_turn = False
        loaded: list[Tool] = []  # declared once the user turn that loaded them is over
        for message in group:
            if message.role == "system" and not message.text and not message.tools:
                continue
            # V4 has no place for a late system message, so it is one more item of a user turn.
            if message.role in ("user", "tool") or (message.role == "system" and not self._v41):
                item = self._parts(result_parts(message))
                if message.role == "tool":
                    item = ["<tool_result>", *item, "</tool_result>"]
                if not in_user_turn:
                    pieces.append(self._user)
                elif self._v41 or pieces[-1] != self._user:
                    pieces.append("\n\n")
                pieces += [piece for piece in item if piece != ""]
                loaded += message.tools
                in_user_turn = True
                continue
            in_user_turn = False
            if message.role == "assistant":
                pieces += self._turn(message, keep_reasoning)
            elif message.role == "system":
                pieces += self._system, *self._parts(message.parts), _update([*loaded, *message.tools])
                loaded = []
            else:
                pieces += self._reminder, *self._parts(message.parts)
        return [*pieces, self._system, _update(loaded)] if loaded else pieces

    def _turn(self, message: Message, keep_reasoning: bool) -> list[Piece]:
        reasoning = (self._think, message.reasoning) if keep_reasoning else ()
        pieces: list[Piece] = [self._assistant, *reasoning, self._end_think, *self._parts(message.parts)]
        if message.calls:
            pieces += "\n\n<", self._dsml, self._calls_tag, ">\n"
            for call in message.calls:
                pieces += self._call(call)
            pieces += "</", self._dsml, self._calls_tag, ">"
        return [*pieces, self._eos]

    def _call(self, call: Call) -> list[Piece]:
        arguments = jsontext.loads_object(call.arguments)
        pieces: list[Piece] = ["<", self._dsml, f'{self._invoke_tag} name="{call.name}">\n']
        for key, value in ({"arguments": call.arguments} if arguments is None else arguments).items():
            string, text = ("true", value) if isinstance(value, str) else ("false", _dumps(value))
            pieces += "<", self._dsml, f'{self._parameter_tag} name="{key}" string="{string}">', text
            pieces += "</", self._dsml, self._parameter_tag, ">\n"
        blank_line = "\n" if self._v41 and arguments == {} else ""
        return [*pieces, blank_line + "</", self._dsml, self._invoke_tag, ">\n"]

    def _parts(self, parts: Sequence[Part]) -> list[Piece]:
        return [
            piece for part in parts for piece in ("\n\n", part if isinstance(part, str) else self._image)
        ][1:]

    @staticmethod
    def _joined(messages: Sequence[Message]) -> str:
        return "\n\n".join([part for message in messages for part in message.parts if isinstance(part, str)])


def _update(tools: Sequence[Tool]) -> str:
    return texts.UPDATED_SCHEMAS + _schemas(tools) if tools else ""


def _schemas(tools: Sequence[Tool]) -> str:
    lines = []
    for tool in tools:
        description = tool.spec["function"].get("description") or ""
        parameters = _strict(tool.parameters) if tool.strict else tool.parameters
        lines.append(_dumps({"name": tool.name, "description": description, "parameters": parameters}))
    return "\n".join(lines)


def _strict(schema: Any) -> Any:
    """The vendor also drops the keywords that it does not know, `$defs` among them. We drop only `title`."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: value for key, value in schema.items() if key != "title"}
    if isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = {name: _strict(member) for name, member in properties.items()}
        schema |= {"additionalProperties": False, "required": list(properties)}
    if "items" in schema:
        schema["items"] = _strict(schema["items"])
    if isinstance(schema.get("anyOf"), list):
        schema["anyOf"] = [_strict(option) for option in schema["anyOf"]]
    return {key: schema[key] for key in _STRICT_ORDER if key in schema} | schema


def _dumps(value: Any) -> str:
    text = jsontext.dumps(value)
    return _STRING_OR_NUMBER.sub(_as_rust_prints, text) if _UNUSUAL_NUMBER.search(text) else text


def _as_rust_prints(match: re.Match[str]) -> str:
    """Small exponents are not padded, and an integer past 64 bits is a float."""
    if not (number := match[1]):
        return match[0]
    if "e-" in number:
        return msgspec.json.encode(float(number)).decode()
    huge = number.lstrip("-").isdigit() and len(number) < 300 and not -(2**63) <= int(number) < 2**64
    return repr(float(number)) if huge else number
