"""The fields that mean the same in every API, and how they become a `Request`'s."""

from functools import cache
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct
from msgspec.json import Decoder

from sideband.apis.tools import Choice, Toolset, offer
from sideband.apis.wire import NULL, SCHEMA_WEIGHT, decode, invalid, read_once
from sideband.conversation import AnswerFormat, Conversation, Message, Sampling

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
_INT64 = 2**63 - 1

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Limit = Annotated[int, Meta(ge=1, le=_INT64)]
Budget = Annotated[int, Meta(ge=-1, le=_INT64)]  # -1 is no budget
StopString = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]
StopStrings = Annotated[tuple[StopString, ...], Meta(max_length=MAX_STOP_STRINGS)]
# A field that we know and cannot honour. It is refused if its value asks for anything.
Unsupported = Annotated[Any, "unsupported"]

_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_OBJECT: Decoder[dict[str, Any] | None] = Decoder(dict[str, Any] | None)
_SWITCH = {"enabled": True, "disabled": False}


class Thinking(Struct):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"] | None = None
    budget_tokens: Budget | None = None


class Options(Struct, kw_only=True):
    """The base of each API's request body."""

    model: str | None = None
    stream: bool | None = None
    tools: Raw = NULL
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: _Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] | None = None
    seed: Annotated[int, Meta(ge=-_INT64 - 1, le=_INT64)] | None = None
    logit_bias: dict[Annotated[int, Meta(ge=0, lt=2**31)], Annotated[float, Meta(ge=-100, le=100)]] | None = (
        None
    )
    thinking: Thinking | None = None
    chat_template_kwargs: Raw = NULL

    def refuse_unsupported(self) -> None:
        for name in _unsupported(type(self)):
            value = getattr(self, name)
            if value is not None and value not in (False, "", []):
                raise invalid(name, "this field is not supported")

    def sampling(self) -> Sampling:
        # Engines refuse a `top_p` of 0, which asks for the likeliest token alone.
        top_k = 1 if self.top_p == 0 else self.top_k and max(self.top_k, 0)
        return Sampling(
            temperature=self.temperature,
            top_p=self.top_p or None,
            top_k=top_k,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            seed=self.seed,
            logit_bias=self.logit_bias or None,
        )

    def budget(self, *others: int | None) -> int | None:
        """The thinking budget: the first that is given, of the shared field and an API's own."""
        for budget in (self.thinking.budget_tokens if self.thinking else None, *others):
            if budget is not None and budget >= 0:
                return budget
        return None

    def to_conversation(
        self,
        messages: list[Message],
        toolset: Toolset,
        choice: Choice,
        effort: Effort | None,
        answer_format: AnswerFormat | None,
        prefill: bool = False,
    ) -> Conversation:
        args = dict(json_object(self.chat_template_kwargs, "chat_template_kwargs") or ())
        thinking = False if effort == "none" else None
        if self.thinking and self.thinking.type:
            thinking = _SWITCH.get(self.thinking.type, thinking)
        for key in ("enable_thinking", "thinking"):  # each outranks what came before it
            if (switch := args.pop(key, None)) is not None:
                if not isinstance(switch, bool):
                    raise invalid(f"chat_template_kwargs.{key}", "expected `bool`")
                thinking = switch
        return Conversation(
            messages=tuple(messages),
            tools=offer(toolset, messages, choice),
            tool_choice=choice.mode,
            required_tool=choice.required_tool,
            thinking=thinking,
            effort=None if effort == "none" else effort,
            answer_format=answer_format,
            prefill=prefill,
            template_args=args,
        )


def json_object(raw: Raw, path: str) -> dict[str, Any] | None:
    """A field whose value is any object, such as a schema."""
    return None if raw == NULL else read_once(_read_object, raw, path, SCHEMA_WEIGHT)


def _read_object(data: bytes, path: str) -> dict[str, Any] | None:
    return decode(_OBJECT, data, path)


@cache
def _unsupported(body: type) -> list[str]:
    return [name for name, kind in body.__annotations__.items() if kind is Unsupported]
