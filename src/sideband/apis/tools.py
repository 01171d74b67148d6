"""Which tools the model is offered, and which it must call."""

from collections.abc import Sequence, Sized
from typing import Annotated, Any

from msgspec import Meta, Struct

from sideband.apis.wire import invalid
from sideband.conversation import Message, Tool, ToolChoice

MAX_TOOLS = 2048

Name = Annotated[str, Meta(min_length=1, max_length=256)]


class Toolset(Struct, frozen=True):
    """A request's `tools`."""

    tools: tuple[Tool, ...] | None = None
    deferred: frozenset[str] = frozenset()  # the names of those that wait for a tool search to load them


class Choice(Struct, frozen=True):
    """A request's `tool_choice`."""

    mode: ToolChoice | None = None
    names: tuple[str, ...] = ()  # if there are any, the only tools that may be called

    @property
    def required_tool(self) -> str | None:
        return self.names[0] if self.mode == "required" and len(self.names) == 1 else None


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool | None = None
) -> Tool:
    """A tool as a Chat client would have sent it, which is the form that vendors print."""
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return Tool({"type": "function", "function": {k: v for k, v in fields.items() if v is not None}})


def check_count(tools: Sized, path: str) -> None:
    if len(tools) > MAX_TOOLS:
        raise invalid(path, f"a request may have at most {MAX_TOOLS} tools")


def offer(toolset: Toolset, messages: Sequence[Message], choice: Choice) -> tuple[Tool, ...] | None:
    """The tools to declare at the head of the prompt."""
    tools = toolset.tools
    late = {tool.name for message in messages if message.tools for tool in message.tools}
    if tools and toolset.deferred:
        needed = _called_unloaded(messages) | (set(choice.names) - late)
        tools = tuple([tool for tool in tools if tool.name not in toolset.deferred or tool.name in needed])
    if not (late or choice.names or choice.mode == "required"):
        return tools
    known = late | {tool.name for tool in tools or ()}
    check_count(known, "tools")
    for name in choice.names:
        if name not in known:
            raise invalid("tool_choice", f"there is no tool named {name!r} that the model can call")
    if not known:
        raise invalid("tool_choice", "a call is required, but there is no tool that the model can call")
    if tools and choice.names and not choice.required_tool:
        allowed = set(choice.names)
        return tuple([tool for tool in tools if tool.name in allowed])
    return tools


def _called_unloaded(messages: Sequence[Message]) -> set[str]:
    """The tools that were called before anything loaded them. A later load must not move the prompt."""
    loaded: set[str] = set()
    called: set[str] = set()
    for message in messages:
        for tool in message.tools:
            loaded.add(tool.name)
        for call in message.calls:
            if call.name not in loaded:
                called.add(call.name)
    return called
