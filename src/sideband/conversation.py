"""What a client asks for, whichever API carried it.

Messages and tools are never changed once made. Readers return the same object for the same wire bytes,
so a digest is computed once per conversation and not once per turn.
"""

from hashlib import sha256
from typing import Any, Literal

from msgspec import Struct, field, msgpack
from propcache.api import cached_property  # the standard one takes a lock before Python 3.12

# `root` is MiniMax's and `latest_reminder` DeepSeek's; other formats read them as `system`.
Role = Literal["system", "developer", "root", "latest_reminder", "user", "assistant", "tool"]
ToolChoice = Literal["auto", "none", "required"]
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


class Image(Struct, frozen=True):
    url: str  # always `data:<media type>;base64,...`, so that no engine has anything to fetch


Part = str | Image


class Tool(Struct, frozen=True, dict=True):
    # `{"type": "function", "function": {"name", ...}}` in the client's key order, as vendors print it.
    spec: dict[str, Any]

    @cached_property
    def name(self) -> str:
        return str(self.spec["function"]["name"])

    @property
    def parameters(self) -> dict[str, Any]:
        return self.spec["function"].get("parameters") or {}

    @property
    def strict(self) -> bool:
        return self.spec["function"].get("strict") is True

    @cached_property
    def digest(self) -> bytes:
        return sha256(repr(self.spec).encode()).digest()[:16]


class Call(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON text as it was written; in a client's history it may not parse


class Message(Struct, frozen=True, dict=True):
    role: Role
    parts: tuple[Part, ...] = ()
    name: str | None = None
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    handle: str | None = None  # of the reply that this assistant turn came from; see `events.handle_in`
    call_id: str | None = None  # the call that this tool result answers
    # Tools that exist from here on: declared by a system message, or loaded by a tool search's result.
    tools: tuple[Tool, ...] = ()

    @property
    def text(self) -> str:
        return "".join([part for part in self.parts if isinstance(part, str)])

    @cached_property
    def size(self) -> int:
        """Roughly the bytes that it holds."""
        parts = sum([len(part if isinstance(part, str) else part.url) for part in self.parts])
        return 200 + parts + len(self.reasoning) + sum([len(call.arguments) for call in self.calls])

    @cached_property
    def visible_digest(self) -> bytes:
        """Covers only what clients return unchanged: not the reasoning, nor how arguments are spelled."""
        parts = self.text.strip() if self.role == "assistant" else self.parts
        names = [call.name for call in self.calls]
        return sha256(msgpack.encode((self.role, parts, names))).digest()[:16]

    @cached_property
    def digest(self) -> bytes:
        parts = self.parts if self.role == "assistant" else self.visible_digest
        tools = [tool.digest for tool in self.tools]
        fields = parts, self.name, self.reasoning, self.calls, self.handle, self.call_id, tools
        return sha256(msgpack.encode(fields)).digest()[:16]


class AnswerFormat(Struct, frozen=True):
    schema: dict[str, Any] | None = None  # None asks for any JSON object


class Conversation(Struct, frozen=True, dict=True):
    """Everything that decides the prompt. None always means that the client did not say."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] | None = None
    tool_choice: ToolChoice | None = None
    required_tool: str | None = None  # with `required`, the one tool to call
    thinking: bool | None = None
    effort: str | None = None  # one of EFFORTS
    answer_format: AnswerFormat | None = None
    prefill: bool = False  # the last message is an assistant turn for the model to continue
    template_args: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def late_tools(self) -> tuple[Tool, ...]:
        return tuple([tool for message in self.messages if message.tools for tool in message.tools])

    @cached_property
    def tools_by_name(self) -> dict[str, Tool]:
        return {tool.name: tool for tool in (*(self.tools or ()), *self.late_tools)}

    @cached_property
    def settings_digest(self) -> bytes:
        """Covers all but the messages and the tools."""
        settings = self.choice, self.required_tool, self.thinking, self.effort
        return sha256(repr((settings, self.answer_format, self.template_args)).encode()).digest()[:16]

    @property
    def choice(self) -> ToolChoice:
        """`tool_choice` with its default: `none` unless there is a list of tools, even an empty one."""
        return self.tool_choice or ("auto" if self.tools is not None or self.late_tools else "none")


class Sampling(Struct, frozen=True, omit_defaults=True):
    """None leaves a value to the model's `generation_config.json`, and then to the neutral one."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # 0 turns it off
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    logit_bias: dict[int, float] | None = None


class Request(Struct, frozen=True):
    conversation: Conversation
    sampling: Sampling = Sampling()
    max_tokens: int | None = None
    thinking_budget: int | None = None
    stop: tuple[str, ...] = ()
    parallel_calls: bool = True
    choices: int = 1
    logprobs: int | None = None  # how many alternatives to give beside each token's own
    token_ids: bool = False
