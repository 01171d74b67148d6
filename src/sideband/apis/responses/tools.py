"""Responses has several kinds of tool, and namespaces. The model sees only functions with flat names."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Raw, Struct
from msgspec.json import Decoder, encode

from sideband.apis.content import titled
from sideband.apis.tools import Name, Toolset, check_count, function_tool
from sideband.apis.wire import convert, decode, invalid
from sideband.conversation import Tool

TOOL_SEARCH = "tool_search"
# Tools that the vendor's own servers would run. They are left out of the prompt.
_HOSTED = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "clock",
    "programmatic_tool_calling",
    "video_read",
)


class Route(Struct, frozen=True):
    """How a call to a flat name goes back to the client."""

    kind: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None = None


class _RoutedTool(Tool, frozen=True, dict=True):
    """One that is more than a function to the client. Its route goes wherever its conversation does."""

    route: Route


class Declared(Struct, frozen=True):
    """A list of tools."""

    toolset: Toolset
    by_name: dict[str, Tool]  # the deferred ones too
    echo: Raw  # as a response repeats it


class _Grammar(Struct):
    syntax: str | None = None
    definition: str | None = None


class _Tool(Struct):
    type: str
    name: Name | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    format: _Grammar | None = None
    execution: str | None = None
    tools: list["_Tool"] | None = None


_TOOLS: Decoder[list[dict[str, Any]] | None] = Decoder(list[dict[str, Any]] | None)
_FUNCTION_FIELDS = {"description": None, "parameters": None, "strict": None}


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def route_of(name: str, tool: Tool | None) -> Route:
    return tool.route if isinstance(tool, _RoutedTool) else Route("function", name)


def read_tools(data: bytes, path: str) -> Declared:
    specs = decode(_TOOLS, data, path)
    if specs is None:
        return Declared(Toolset(), {}, Raw(b"[]"))
    wires = convert(specs, list[_Tool], path)
    # No search of the vendor's will load a deferred tool, so with one they are all declared.
    hosted_search = any(wire.type == TOOL_SEARCH and wire.execution != "client" for wire in wires)
    tools, deferred = [], set()
    by_name: dict[str, Tool] = {}
    for wire, group, where in _members(wires, path):
        if (route := _route(wire, group, where)) is None:
            continue
        name = flat_name(route.namespace, route.name)
        if name in by_name and route_of(name, by_name[name]) != route:
            raise invalid(f"{where}.name", f"another tool also reaches the model as {name!r}")
        tool = _function(name, wire)
        by_name[name] = tool if route == route_of(name, tool) else _RoutedTool(tool.spec, route)
        tools.append(by_name[name])
        if wire.defer_loading and not hosted_search:
            deferred.add(name)
    check_count(tools, path)
    echo = [_FUNCTION_FIELDS | spec if spec["type"] == "function" else spec for spec in specs]
    return Declared(Toolset(tuple(tools), frozenset(deferred)), by_name, Raw(encode(echo)))


def _members(wires: list[_Tool], path: str) -> Iterator[tuple[_Tool, str | None, str]]:
    """Each tool with its namespace and its path. A namespace is described once, with its first tool."""
    for index, wire in enumerate(wires):
        where = f"{path}[{index}]"
        if wire.type != "namespace":
            yield wire, None, where
            continue
        for position, member in enumerate(wire.tools or ()):
            if position == 0 and wire.description:
                member.description = titled(wire.description, member.description)
            yield member, _name(wire, where), f"{where}.tools[{position}]"


def _route(wire: _Tool, namespace: str | None, path: str) -> Route | None:
    if wire.type in ("function", "custom"):
        return Route("custom" if wire.type == "custom" else "function", _name(wire, path), namespace)
    if wire.type == TOOL_SEARCH:
        return Route("tool_search", TOOL_SEARCH) if wire.execution == "client" else None
    if wire.type.startswith(_HOSTED):
        return None
    raise invalid(f"{path}.type", f"{wire.type[:64]!r} tools are not supported; declare a function instead")


def _name(wire: _Tool, path: str) -> str:
    if wire.name is None:
        raise invalid(f"{path}.name", "this field is required")
    return wire.name


def _function(name: str, wire: _Tool) -> Tool:
    if wire.type != "custom":
        return function_tool(name, wire.description, wire.parameters, wire.strict)
    about = "The tool's whole input, as plain text."
    if wire.format and wire.format.definition:
        about += f" It must match this {wire.format.syntax or 'formal'} grammar:\n{wire.format.definition}"
    properties = {"input": {"type": "string", "description": about}}
    schema = {"type": "object", "properties": properties, "required": ["input"]}
    return function_tool(name, wire.description, schema)
