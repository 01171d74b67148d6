"""A Chat Completions body, and the `Request` that it makes."""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct
from msgspec.json import Decoder

from sideband.apis.chat.history import read_message, read_tools
from sideband.apis.options import (
    Budget,
    Effort,
    Limit,
    Options,
    StopString,
    StopStrings,
    Unsupported,
    json_object,
)
from sideband.apis.tools import Choice, Name
from sideband.apis.wire import NULL, SCHEMA_WEIGHT, decode_body, invalid, read_each, read_once
from sideband.conversation import AnswerFormat, Message, Request, ToolChoice

MAX_CHOICES = 16
MAX_LOGPROBS = 20


class _Named(Struct):
    name: Name


class _NamedChoice(Struct, tag="function"):
    function: _Named


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_NamedChoice], Meta(min_length=1)]


class _AllowedChoice(Struct, tag="allowed_tools"):
    allowed_tools: _Allowed


class _Schema(Struct):
    schema: Raw = NULL


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Reasoning(Struct):
    effort: Effort | None = None


class _CustomParams(Struct):
    thinking_budget: Budget | None = None


class Body(Options, kw_only=True):
    messages: Annotated[list[Raw], Meta(min_length=1)]
    tool_choice: ToolChoice | _NamedChoice | _AllowedChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: _Format | None = None
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    stop: StopString | StopStrings | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None = None
    stream_options: _StreamOptions | None = None
    reasoning_effort: Effort | None = None
    reasoning: _Reasoning | None = None
    modalities: list[Literal["text"]] | None = None
    function_call: Literal["none", "auto"] | None = None
    functions: Unsupported = None
    audio: Unsupported = None
    web_search_options: Unsupported = None
    moderation: Unsupported = None

    # What vLLM, SGLang and llama-server add.
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    return_token_ids: bool | None = None
    thinking_token_budget: Budget | None = None
    max_thinking_tokens: Budget | None = None
    custom_params: _CustomParams | None = None
    custom_logit_processor: str | None = None
    best_of: Literal[1] | None = None
    allowed_token_ids: Unsupported = None
    bad_words: Unsupported = None
    chat_template: Unsupported = None
    documents: Unsupported = None
    ebnf: Unsupported = None
    echo: Unsupported = None
    grammar: Unsupported = None
    guided_choice: Unsupported = None
    guided_grammar: Unsupported = None
    guided_json: Unsupported = None
    guided_regex: Unsupported = None
    ignore_eos: Unsupported = None
    include_stop_str_in_output: Unsupported = None
    input_ids: Unsupported = None
    json_schema: Unsupported = None
    logits_processors: Unsupported = None
    lora_path: Unsupported = None
    min_tokens: Unsupported = None
    no_stop_trim: Unsupported = None
    prompt_logprobs: Unsupported = None
    regex: Unsupported = None
    stop_regex: Unsupported = None
    stop_token_ids: Unsupported = None
    structural_tag: Unsupported = None
    structured_outputs: Unsupported = None
    truncate_prompt_tokens: Unsupported = None
    use_beam_search: Unsupported = None


_BODY = Decoder(Body)


def read(data: bytes) -> tuple[Body, Request]:
    body = decode_body(_BODY, data)
    body.refuse_unsupported()
    history = read_each(read_message, body.messages, "messages")
    conversation = body.to_conversation(
        [message for message, _ in history],
        read_once(read_tools, body.tools, "tools", SCHEMA_WEIGHT),
        _choice(body),
        body.reasoning_effort or (body.reasoning.effort if body.reasoning else None),
        _answer_format(body.response_format),
        _prefill(body, *history[-1]),
    )
    return body, Request(
        conversation,
        body.sampling(),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        thinking_budget=_budget(body),
        stop=(body.stop,) if isinstance(body.stop, str) else body.stop or (),
        parallel_calls=body.parallel_tool_calls is not False,
        choices=body.n or 1,
        logprobs=_logprobs(body),
        token_ids=bool(body.return_token_ids),
    )


def _choice(body: Body) -> Choice:
    choice = body.tool_choice
    if isinstance(choice, _NamedChoice):
        return Choice("required", (choice.function.name,))
    if isinstance(choice, _AllowedChoice):
        allowed = choice.allowed_tools
        return Choice(allowed.mode, tuple([tool.function.name for tool in allowed.tools]))
    return Choice(choice)


def _answer_format(format: _Format | None) -> AnswerFormat | None:
    if format is None or format.type == "text":
        return None
    if format.type == "json_object":
        return AnswerFormat()
    if format.json_schema is None:
        raise invalid("response_format.json_schema", "this field is required")
    return AnswerFormat(json_object(format.json_schema.schema, "response_format.json_schema.schema"))


def _prefill(body: Body, last: Message, prefix: bool) -> bool:
    if not (prefix or body.continue_final_message):
        if body.add_generation_prompt is False:
            raise invalid("add_generation_prompt", "false is supported only with `continue_final_message`")
        return False
    if last.role != "assistant" or last.calls:
        path = f"messages[{len(body.messages) - 1}].prefix" if prefix else "continue_final_message"
        raise invalid(path, "only a last assistant message without calls can be continued")
    return True


def _budget(body: Body) -> int | None:
    custom = body.custom_params.thinking_budget if body.custom_params else None
    # SGLang's clients send a logit processor to enforce that budget, which we enforce without one.
    if body.custom_logit_processor and custom is None:
        raise invalid("custom_logit_processor", "this field is not supported")
    return body.budget(body.thinking_token_budget, body.max_thinking_tokens, custom)


def _logprobs(body: Body) -> int | None:
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "this field needs `logprobs: true`")
    return (body.top_logprobs or 0) if body.logprobs else None
