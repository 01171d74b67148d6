"""A Responses body, and the `Request` that it makes together with the items that it continues."""

from typing import Literal

from msgspec import Raw, Struct
from msgspec.json import Decoder, encode

from sideband.apis.content import in_turns, parts_of
from sideband.apis.options import Effort, Limit, Options, Unsupported, json_object
from sideband.apis.responses.history import Item, read_item
from sideband.apis.responses.tools import TOOL_SEARCH, Declared, flat_name, read_tools
from sideband.apis.tools import Choice, Name
from sideband.apis.wire import NULL, SCHEMA_WEIGHT, decode, decode_body, invalid, read_each, read_once
from sideband.conversation import AnswerFormat, Message, Request, ToolChoice


class _Named(Struct, omit_defaults=True):
    type: str
    name: Name | None = None
    namespace: Name | None = None


class _Choice(_Named, omit_defaults=True):
    mode: ToolChoice | None = None
    tools: list[_Named] | None = None


class Format(Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    schema: Raw = NULL


class _Text(Struct):
    format: Format | None = None


class ReasoningOptions(Struct, frozen=True):
    effort: Effort | None = None
    summary: str | None = None


class Body(Options, kw_only=True):
    input: str | list[Raw] | None = None
    instructions: Raw = NULL
    previous_response_id: str | None = None
    store: bool | None = None
    tool_choice: ToolChoice | _Choice | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: Limit | None = None
    reasoning: ReasoningOptions | None = None
    text: _Text | None = None
    include: list[str] | None = None
    truncation: Literal["disabled"] | None = None
    background: Unsupported = None
    context_management: Unsupported = None
    conversation: Unsupported = None
    moderation: Unsupported = None
    prompt: Unsupported = None
    top_logprobs: Unsupported = None

    # These are only repeated in the response.
    metadata: Raw = NULL
    max_tool_calls: int | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    @property
    def format(self) -> Format | None:
        return self.text.format if self.text else None


_BODY = Decoder(Body)
_TEXT: Decoder[str | None] = Decoder(str | None)


def read(data: bytes) -> tuple[Body, Declared, list[Item]]:
    body = decode_body(_BODY, data)
    body.refuse_unsupported()
    if "message.output_text.logprobs" in (body.include or ()):
        raise invalid("include", "logprobs are supported only on Chat Completions")
    if body.input in (None, []) and not body.previous_response_id:
        raise invalid("input", "this field is required")
    declared = read_once(read_tools, body.tools, "tools", SCHEMA_WEIGHT)
    if isinstance(body.input, str):
        message = encode({"role": "user", "content": body.input})
        return body, declared, [read_once(read_item, message, "input")]
    return body, declared, read_each(read_item, body.input or (), "input")


def request_of(body: Body, declared: Declared, items: list[Item]) -> Request:
    instructions = read_once(_read_instructions, body.instructions, "instructions")
    conversation = body.to_conversation(
        [*instructions, *in_turns([message for item in items for message in item.messages])],
        declared.toolset,
        _choice(body.tool_choice),
        body.reasoning.effort if body.reasoning else None,
        _answer_format(body.format),
    )
    return Request(
        conversation,
        body.sampling(),
        max_tokens=body.max_output_tokens,
        thinking_budget=body.budget(),
        parallel_calls=body.parallel_tool_calls is not False,
    )


def _read_instructions(data: bytes, path: str) -> tuple[Message, ...]:
    text = decode(_TEXT, data, path)
    return () if text is None else (Message("system", parts_of("system", [text])),)


def _choice(choice: ToolChoice | _Choice | None) -> Choice:
    if not isinstance(choice, _Choice):
        return Choice(choice)
    if choice.type != "allowed_tools":
        if name := _callable_name(choice):
            return Choice("required", (name,))
        raise invalid("tool_choice", "only a function or a custom tool can be forced, by its `name`")
    if names := tuple(filter(None, map(_callable_name, choice.tools or ()))):
        return Choice(choice.mode or "auto", names)
    if choice.mode == "required":
        raise invalid("tool_choice.tools", "a call is required, but no function or custom tool is allowed")
    return Choice("none")


def _callable_name(tool: _Named) -> str | None:
    if tool.type in ("function", "custom") and tool.name:
        return flat_name(tool.namespace, tool.name)
    return TOOL_SEARCH if tool.type == TOOL_SEARCH else None


def _answer_format(format: Format | None) -> AnswerFormat | None:
    if format is None or format.type == "text":
        return None
    if format.type == "json_object":
        return AnswerFormat()
    return AnswerFormat(json_object(format.schema, "text.format.schema"))
