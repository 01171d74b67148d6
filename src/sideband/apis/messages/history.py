"""One Messages message or system prompt, from its JSON."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.json import Decoder

from sideband.apis.content import image, in_turns, parts_of, past_call, text_file, titled
from sideband.apis.wire import decode, invalid
from sideband.conversation import Message, Part
from sideband.events import handle_in

# A message, and the names of the tools that it loads. What those are depends on the request's `tools`.
Entry = tuple[Message, tuple[str, ...]]


class _Text(Struct, tag="text"):
    text: str


class _Source(Struct):
    type: str
    media_type: str | None = None
    data: str | None = None

    @property
    def url(self) -> str | None:
        return f"data:{self.media_type};base64,{self.data or ''}" if self.type == "base64" else None


class _Image(Struct, tag="image"):
    source: _Source


class _DocumentSource(_Source):
    content: str | list[_Text | _Image] | None = None


class _Document(Struct, tag="document"):
    source: _DocumentSource
    title: str | None = None
    context: str | None = None


class _SearchResult(Struct, tag="search_result"):
    content: list[_Text]
    title: str | None = None
    source: str | None = None


class _Reference(Struct, tag="tool_reference"):
    tool_name: str


class _Result(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text | _Image | _Document | _SearchResult | _Reference] | None = None
    is_error: bool | None = None


class _Thinking(Struct, tag="thinking"):
    thinking: str | None = None
    signature: str | None = None


class _Redacted(Struct, tag="redacted_thinking"):
    """Another vendor's ciphertext, which holds nothing that a model of ours could read."""


class _Use(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any] | str | None = None


_Block = _Text | _Image | _Document | _SearchResult | _Result | _Thinking | _Redacted | _Use


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block] | None = None


_MESSAGE = Decoder(_Message)
_SYSTEM: Decoder[str | list[_Text] | None] = Decoder(str | list[_Text] | None)


def read_system(data: bytes, path: str) -> tuple[Message, ...]:
    system = decode(_SYSTEM, data, path)
    texts = [system] if isinstance(system, str) else [block.text for block in system or ()]
    parts = parts_of("system", texts)
    return (Message("system", parts),) if parts or texts == [""] else ()


def read_message(data: bytes, path: str) -> tuple[Entry, ...]:
    wire = decode(_MESSAGE, data, path)
    content = wire.content or ""
    listed: list[_Block] = [_Text(content)] if isinstance(content, str) else content
    blocks = [(block, f"{path}.content[{index}]") for index, block in enumerate(listed)]
    if wire.role == "assistant":
        return tuple([(turn, ()) for turn in in_turns([_piece(*block) for block in blocks])])
    results: list[Entry] = []
    parts: list[Part] = []
    for block, where in blocks:
        if isinstance(block, _Result) and wire.role == "user":
            results.append(_result(block, where))
        else:
            parts += _parts(block, where)
    message = Message(wire.role, parts_of(wire.role, parts))
    return (*results, (message, ())) if message.parts or not results else tuple(results)


def _piece(block: _Block, path: str) -> Message:
    match block:
        case _Thinking(thinking, signature):
            return Message("assistant", reasoning=thinking or "", handle=handle_in(signature))
        case _Use(id, name, input):
            call = past_call(id, name, {} if input is None else input, f"{path}.input")
            return Message("assistant", calls=(call,), handle=handle_in(id))
        case _Redacted():
            return Message("assistant")
    return Message("assistant", parts_of("assistant", _parts(block, path)))


def _result(result: _Result, path: str) -> Entry:
    content = result.content or ""
    found: list[Part] = []
    names = []
    for index, block in enumerate([_Text(content)] if isinstance(content, str) else content):
        if isinstance(block, _Reference):
            names.append(block.tool_name)
        else:
            found += _parts(block, f"{path}.content[{index}]")
    parts = parts_of("tool", found)
    if result.is_error:
        first = parts[0] if parts else ""
        parts = ("Error: " + first, *parts[1:]) if isinstance(first, str) else ("Error: ", *parts)
    return Message("tool", parts, call_id=result.tool_use_id), tuple(dict.fromkeys(names))


def _parts(block: _Block, path: str) -> list[Part]:
    match block:
        case _Text(text):
            return [text]
        case _Image(source):
            return [image(source.url, f"{path}.source")]
        case _SearchResult(content, title, origin):
            return [titled(title, origin, *[part.text for part in content])]
        case _Document():
            return _document(block, f"{path}.source")
    kind = block.__struct_config__.tag
    raise invalid(f"{path}.type", f"a {kind} block cannot stand in a message of this role")


def _document(document: _Document, path: str) -> list[Part]:
    source, heading = document.source, titled(document.title, document.context)
    if isinstance(source.content, list):
        inner = [_parts(block, f"{path}.content[{n}]") for n, block in enumerate(source.content)]
        return [heading, *[part for parts in inner for part in parts]]
    inline = source.type in ("text", "content")
    return [titled(heading, (source.content or source.data) if inline else text_file(source.url, path))]
