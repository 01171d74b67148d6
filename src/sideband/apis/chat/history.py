"""One Chat message or list of tools, from its JSON."""

from typing import Any, Literal

from msgspec import Raw, Struct
from msgspec.json import Decoder

from sideband.apis.content import image, parts_of, past_call, text_file, titled
from sideband.apis.tools import Name, Toolset, check_count
from sideband.apis.wire import NULL, SCHEMA_WEIGHT, convert, decode, invalid, read_once
from sideband.conversation import Call, Message, Part, Role, Tool
from sideband.events import handle_in


class _Text(Struct, tag="text"):
    text: str


class _Refusal(Struct, tag="refusal"):
    refusal: str


class _Url(Struct):
    url: str


class _Image(Struct, tag="image_url"):
    image_url: _Url | str


class _FileData(Struct):
    file_data: str | None = None
    filename: str | None = None


class _File(Struct, tag="file"):
    file: _FileData


class _Thought(Struct, tag="thinking"):
    thinking: str


class _Detail(Struct):
    """An entry of `reasoning_details` or `thinking_blocks`."""

    text: str | None = None
    summary: str | None = None
    thinking: str | None = None


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: Role
    content: str | list[_Text | _Refusal | _Image | _File | _Thought] | None = None
    name: str | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    tools: Raw = NULL
    prefix: bool | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_text: str | None = None
    thinking: str | None = None
    reasoning_details: list[_Detail] | None = None
    thinking_blocks: list[_Detail] | None = None
    audio: Any = None
    function_call: Any = None


class _Declaration(Struct):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Struct):
    function: _Declaration
    type: Literal["function"] | None = None


_MESSAGE = Decoder(_Message)
_TOOLS: Decoder[list[dict[str, Any]] | None] = Decoder(list[dict[str, Any]] | None)


def read_tools(data: bytes, path: str) -> Toolset:
    specs = decode(_TOOLS, data, path)
    if specs is None:
        return Toolset()
    check_count(specs, path)
    convert(specs, list[_Tool], path)
    return Toolset(tuple(map(Tool, specs)))


def read_message(data: bytes, path: str) -> tuple[Message, bool]:
    """The message, and whether it asks to be continued."""
    wire = decode(_MESSAGE, data, path)
    _check_fields(wire, path)
    parts = parts_of(wire.role, [*_parts(wire, path), wire.refusal or ""])
    if wire.role == "tool":
        return Message("tool", parts, wire.name, call_id=wire.tool_call_id), False
    if wire.role in ("system", "developer"):
        tools = read_once(read_tools, wire.tools, f"{path}.tools", SCHEMA_WEIGHT).tools
        return Message(wire.role, parts, wire.name, tools=tools or ()), False
    if wire.role != "assistant":
        return Message(wire.role, parts, wire.name), False
    calls = tuple([_call(call, f"{path}.tool_calls[{n}]") for n, call in enumerate(wire.tool_calls or ())])
    handle = next(filter(None, (handle_in(call.id) for call in calls)), None)
    return Message("assistant", parts, wire.name, _reasoning(wire), calls, handle), bool(wire.prefix)


def _call(wire: _Call, path: str) -> Call:
    return past_call(wire.id or "", wire.function.name, wire.function.arguments, f"{path}.function.arguments")


def _check_fields(wire: _Message, path: str) -> None:
    if wire.audio:
        raise invalid(f"{path}.audio", "audio is not supported")
    if wire.function_call:
        raise invalid(f"{path}.function_call", "this field is not supported; send `tool_calls`")
    if wire.tool_calls and wire.role != "assistant":
        raise invalid(f"{path}.tool_calls", "only an assistant message can hold calls")
    if wire.role == "tool" and wire.tool_call_id is None:
        raise invalid(f"{path}.tool_call_id", "this field is required")


def _parts(wire: _Message, path: str) -> list[Part]:
    if not isinstance(wire.content, list):
        return [wire.content or ""]
    parts: list[Part] = []
    for index, part in enumerate(wire.content):
        where = f"{path}.content[{index}]"
        match part:
            case _Text(text) | _Refusal(text):
                parts.append(text)
            case _Image(_Url(url)) | _Image(str(url)):
                parts.append(image(url, f"{where}.image_url.url"))
            case _File(file):
                parts.append(titled(file.filename, text_file(file.file_data, f"{where}.file.file_data")))
            case _Thought() if wire.role != "assistant":
                raise invalid(f"{where}.type", "only an assistant message can hold thinking")
    return parts


def _reasoning(wire: _Message) -> str:
    """Clients send the same text under several names, so only the first counts."""
    if text := wire.reasoning_content or wire.reasoning or wire.reasoning_text or wire.thinking:
        return text
    if details := wire.reasoning_details or wire.thinking_blocks:
        return "".join([detail.text or detail.thinking or detail.summary or "" for detail in details])
    parts = wire.content if isinstance(wire.content, list) else []
    return "".join([part.thinking for part in parts if isinstance(part, _Thought)])
