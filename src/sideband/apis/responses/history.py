"""One Responses item from its JSON, and the messages that a run of items makes."""

from typing import Any, Literal

from msgspec import Raw, Struct
from msgspec.json import Decoder

from sideband.apis.content import image, parts_of, past_call, text_file, titled
from sideband.apis.responses.tools import TOOL_SEARCH, flat_name, read_tools
from sideband.apis.wire import NULL, SCHEMA_WEIGHT, decode, invalid, read_once
from sideband.conversation import Message, Part, Tool
from sideband.events import handle_in
from sideband.jsontext import dumps

_HOSTED_CALLS = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp")
_OUTCOME = ("status", "results", "outputs", "output", "error")


class Item(Struct, frozen=True):
    data: bytes  # its JSON
    id: str | None
    # An assistant message here is a piece of a turn. Only a reference to a stored item has no message.
    messages: tuple[Message, ...] = ()


class _Head(Struct):
    type: str | None = None
    id: str | None = None
    role: str | None = None
    call_id: str | None = None


class _InputText(Struct, tag="input_text"):
    text: str


class _OutputText(_InputText, tag="output_text"):
    pass


class _PlainText(_InputText, tag="text"):
    pass


class _Refusal(Struct, tag="refusal"):
    refusal: str


class _Image(Struct, tag="input_image"):
    image_url: str | None = None


class _File(Struct, tag="input_file"):
    file_data: str | None = None
    filename: str | None = None


_Content = str | list[_InputText | _OutputText | _PlainText | _Refusal | _Image | _File] | None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content = None


class _Thought(Struct):
    text: str


class _Reasoning(Struct):
    content: list[_Thought] | None = None
    summary: list[_Thought] | None = None
    encrypted_content: str | None = None


class _Call(Struct):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None


class _Output(Struct):
    call_id: str
    output: _Content = None


class _Search(Struct):
    arguments: str | dict[str, Any] | None = None
    tools: Raw = NULL


_HEAD, _MESSAGE, _REASONING = Decoder(_Head), Decoder(_Message), Decoder(_Reasoning)
_CALL, _OUTPUT, _SEARCH = Decoder(_Call), Decoder(_Output), Decoder(_Search)
_ANY = Decoder(dict[str, Any])


def read_item(data: bytes, path: str) -> Item:
    head = decode(_HEAD, data, path)
    kind = head.type or ("item_reference" if head.id and not head.role else "message")
    if kind == "item_reference":
        if not head.id:
            raise invalid(f"{path}.id", "this field is required")
        return Item(data, head.id)
    if kind.endswith("_call") and kind.removesuffix("_call") in _HOSTED_CALLS:
        return Item(data, head.id, _hosted_call(decode(_ANY, data, path), head.id or "", path))
    return Item(data, head.id, (_message(kind, head, data, path),))


def _message(kind: str, head: _Head, data: bytes, path: str) -> Message:
    handle = handle_in(head.call_id) or handle_in(head.id)
    match kind:
        case "message":
            wire = decode(_MESSAGE, data, path)
            parts = parts_of(wire.role, _parts(wire.content, f"{path}.content"))
            return Message(wire.role, parts, handle=handle if wire.role == "assistant" else None)
        case "reasoning":
            thought = decode(_REASONING, data, path)
            # We send the same text as both, and some clients return only the summary.
            text = "".join([part.text for part in thought.content or ()])
            text = text or titled(*[part.text for part in thought.summary or ()])
            return Message("assistant", reasoning=text, handle=handle_in(thought.encrypted_content) or handle)
        case "function_call" | "custom_tool_call":
            made = decode(_CALL, data, path)
            arguments = made.arguments if kind == "function_call" else {"input": made.input or ""}
            name = flat_name(made.namespace, made.name)
            call = past_call(made.call_id, name, arguments, f"{path}.arguments")
            return Message("assistant", calls=(call,), handle=handle)
        case "tool_search_call":
            arguments = decode(_SEARCH, data, path).arguments
            call = past_call(head.call_id or "", TOOL_SEARCH, arguments, f"{path}.arguments")
            return Message("assistant", calls=(call,), handle=handle)
        case "function_call_output" | "custom_tool_call_output":
            result = decode(_OUTPUT, data, path)
            parts = parts_of("tool", _parts(result.output, f"{path}.output"))
            return Message("tool", parts, call_id=result.call_id)
        case "tool_search_output":
            return Message("tool", call_id=head.call_id or "", tools=_tools(data, path))
        case "additional_tools":
            return Message("system", tools=_tools(data, path))
    raise invalid(f"{path}.type", f"{kind[:64]!r} items are not supported")


def _tools(data: bytes, path: str) -> tuple[Tool, ...]:
    declared = read_once(read_tools, decode(_SEARCH, data, path).tools, f"{path}.tools", SCHEMA_WEIGHT)
    return declared.toolset.tools or ()


def _hosted_call(fields: dict[str, Any], id: str, path: str) -> tuple[Message, Message]:
    """A call that another server ran holds its own outcome. The model sees a call and its result."""
    name = fields.pop("type").removesuffix("_call")
    fields.pop("id", None)
    parts: list[Part] = [dumps({key: fields.pop(key) for key in _OUTCOME if fields.get(key) is not None})]
    if name == "image_generation" and (picture := fields.pop("result", None)):
        format = fields.get("output_format") or "png"
        parts.append(image(f"data:image/{format};base64,{picture}", f"{path}.result"))
    call = past_call(id, name, {key: value for key, value in fields.items() if value is not None}, path)
    return Message("assistant", calls=(call,)), Message("tool", tuple(parts), call_id=id)


def _parts(content: _Content, path: str) -> list[Part]:
    if not isinstance(content, list):
        return [content or ""]
    parts: list[Part] = []
    for index, part in enumerate(content):
        match part:
            case _InputText(text) | _Refusal(text):
                parts.append(text)
            case _Image(url):
                parts.append(image(url, f"{path}[{index}].image_url"))
            case _File(file_data, filename):
                parts.append(titled(filename, text_file(file_data, f"{path}[{index}].file_data")))
    return parts
