"""A Messages body, and the `Request` that it makes."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct
from msgspec.json import Decoder
from msgspec.structs import replace

from sideband.apis.content import in_turns
from sideband.apis.messages.history import read_message, read_system
from sideband.apis.options import Effort, Limit, Options, StopStrings, Unsupported, json_object
from sideband.apis.tools import Choice, Name, Toolset, check_count, function_tool
from sideband.apis.wire import (
    NULL,
    SCHEMA_WEIGHT,
    decode,
    decode_body,
    invalid,
    read_each,
    read_once,
    readings,
)
from sideband.conversation import AnswerFormat, Message, Request, Tool

# Tools that the vendor's own servers would run. They are left out of the prompt.
_HOSTED = ("web_search_", "web_fetch_", "code_execution_", "tool_search_tool_")


class _Tool(Struct):
    name: Name
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Raw = NULL


class _OutputConfig(Struct, frozen=True):
    effort: Effort | None = None
    format: _Format | None = None


class Body(Options, kw_only=True):
    messages: Annotated[list[Raw], Meta(min_length=1)]
    system: Raw = NULL
    tool_choice: _ToolChoice | None = None
    max_tokens: Limit | None = None
    stop_sequences: StopStrings | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # the older name of `output_config.format`
    container: Unsupported = None
    mcp_servers: Unsupported = None


_BODY = Decoder(Body)
_TOOLS: Decoder[list[_Tool] | None] = Decoder(list[_Tool] | None)


def read(data: bytes) -> tuple[Body, Request]:
    body = decode_body(_BODY, data)
    body.refuse_unsupported()
    toolset, by_name = read_once(_read_tools, body.tools, "tools", SCHEMA_WEIGHT)
    messages = [*read_once(read_system, body.system, "system")]
    for entries in read_each(read_message, body.messages, "messages"):
        for message, names in entries:
            messages.append(_loading(message, names, by_name) if names else message)
    messages = in_turns(messages)
    last = messages[-1]
    # A turn with a handle is one of ours that a retry left there. An empty one starts nothing.
    prefill = last.role == "assistant" and not last.calls and not last.handle
    if prefill and not last.parts and not last.reasoning and len(messages) > 1:
        messages, prefill = messages[:-1], False
    config = body.output_config or _OutputConfig()
    choice, answer_format = body.tool_choice, _format(body, config)
    return body, Request(
        body.to_conversation(messages, toolset, _choice(choice), config.effort, answer_format, prefill),
        body.sampling(),
        max_tokens=body.max_tokens,
        thinking_budget=body.budget(),
        stop=body.stop_sequences or (),
        parallel_calls=not (choice and choice.disable_parallel_tool_use),
    )


def _read_tools(data: bytes, path: str) -> tuple[Toolset, dict[str, Tool]]:
    wires = decode(_TOOLS, data, path)
    if wires is None:
        return Toolset(), {}
    check_count(wires, path)
    # No search of the vendor's will load a deferred tool, so with one they are all declared.
    hosted_search = any((wire.type or "").startswith("tool_search_tool_") for wire in wires)
    tools, deferred = [], set()
    for index, wire in enumerate(wires):
        if wire.type is None or wire.type == "custom":
            tools.append(function_tool(wire.name, wire.description, wire.input_schema, wire.strict))
            if wire.defer_loading and not hosted_search:
                deferred.add(wire.name)
        elif not wire.type.startswith(_HOSTED):
            problem = f"{wire.type[:64]!r} tools are not supported; declare the tool with an `input_schema`"
            raise invalid(f"{path}[{index}].type", problem)
    return Toolset(tuple(tools), frozenset(deferred)), {tool.name: tool for tool in tools}


def _loading(result: Message, names: tuple[str, ...], by_name: dict[str, Tool]) -> Message:
    """A tool search's result with the tools that it names. One may be gone, with its MCP server."""
    tools = tuple([by_name[name] for name in names if name in by_name])
    key = _loading, result.digest, names, *[tool.digest for tool in tools]
    message: Message | None = readings.get(key)
    if message is None:
        gone = [f"The tool {name} is not available." for name in names if name not in by_name]
        message = replace(result, parts=(*result.parts, *gone), tools=tools)
        readings.put(key, message, message.size + SCHEMA_WEIGHT * len(repr((names, tools))))
    return message


def _choice(choice: _ToolChoice | None) -> Choice:
    if choice is None:
        return Choice()
    if choice.type != "tool":
        return Choice("required" if choice.type == "any" else choice.type)
    if choice.name is None:
        raise invalid("tool_choice.name", "this field is required")
    return Choice("required", (choice.name,))


def _format(body: Body, config: _OutputConfig) -> AnswerFormat | None:
    format = config.format or body.output_format
    path = "output_config.format.schema" if config.format else "output_format.schema"
    return AnswerFormat(json_object(format.schema, path)) if format else None
