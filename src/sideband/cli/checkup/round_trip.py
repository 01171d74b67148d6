"""Two real turns, of which the second should find the first in the engine's cache."""

from collections.abc import AsyncIterator

from msgspec import Struct
from msgspec.structs import replace

from sideband.cli.checkup.engine_checks import Reads, kind_of
from sideband.cli.checkup.findings import Finding
from sideband.cli.checkup.prompts import QUESTION, TOOL
from sideband.conversation import Conversation, Message, Request, Sampling, Tool
from sideband.engines.engine import Engine, Job
from sideband.errors import MalformedReply
from sideband.events import Usage
from sideband.turn.gateway import Gateway, Prepared
from sideband.turn.replay import as_message

# Engines cache whole pages of tokens, so a short prompt can miss in a cache that works.
_PADDING_TOKENS = 1200
_PADDING = "You are a helpful assistant. Keep every answer short.\n"
_MAX_TOKENS, _THINKING_BUDGET = 400, 200
_RESULT = '{"temperature_c": 21, "sky": "clear"}'
_WRONG_MODEL = "Check that MODEL, --format and --chat-template fit the weights that the engine serves."
_CACHE_FIXES = {
    "sglang": "Start SGLang without --disable-radix-cache.",
    "vllm": "Start vLLM with --enable-prefix-caching.",
    "llama-server": "Start llama-server with --swa-full if the model has sliding-window layers.",
}
_REPORT_FIXES = {"vllm": "Start vLLM with --enable-prompt-tokens-details."}


class _Said(Struct):
    prepared: Prepared
    message: Message
    usage: Usage


async def round_trip(gateway: Gateway, engine: Engine) -> AsyncIterator[Finding]:
    tokens = min(_PADDING_TOKENS, gateway.context_length // 4)
    system = Message("system", (_PADDING * (tokens // len(gateway.model.vocabulary.encode(_PADDING)) + 1),))
    talk = _chat if gateway.model.format.name == "plain" else _use_tool
    try:
        finding, first, second = await talk(gateway, system)
    except MalformedReply as error:
        yield Finding("fault", "round trip", f"no usable call: {error.cause}", _WRONG_MODEL)
        return
    yield finding
    yield await _cache(gateway, engine, first, second)


async def _chat(gateway: Gateway, system: Message) -> tuple[Finding, _Said, _Said]:
    question = Message("user", ("What is the capital of Portugal? Answer in one word.",))
    first = await _say(gateway, Conversation((system, question)))
    second = await _go_on(gateway, first, Message("user", ("And of Spain?",)))
    text = f"two plain turns, answered {_quote(first.message.text)} and {_quote(second.message.text)}"
    fix = "The model's call syntax is unknown, so requests with tools are refused. --format can name one."
    return Finding("advice", "round trip", text, fix), first, second


async def _use_tool(gateway: Gateway, system: Message) -> tuple[Finding, _Said, _Said]:
    conversation = Conversation((system, Message("user", (QUESTION,))), (Tool(TOOL),))
    first = await _say(gateway, conversation)
    if forced := not first.message.calls:
        first = await _say(gateway, replace(conversation, tool_choice="required"))
    if not (calls := first.message.calls):
        raise MalformedReply(f"the model made none in {_MAX_TOKENS} tokens.")
    second = await _go_on(gateway, first, *[Message("tool", (_RESULT,), call_id=call.id) for call in calls])
    then = "another call" if second.message.calls else _quote(second.message.text)
    text = f"{calls[0].name} {calls[0].arguments}, then {then}"
    if forced:
        return (
            Finding("advice", "round trip", f"only with tool_choice required: {text}", _WRONG_MODEL),
            first,
            second,
        )
    return Finding("ok", "round trip", text), first, second


async def _say(gateway: Gateway, conversation: Conversation) -> _Said:
    request = Request(conversation, Sampling(temperature=0), _MAX_TOKENS, _THINKING_BUDGET)
    prepared = await gateway.prepare(request, "")
    reply, _ = await gateway.run(prepared, gateway.turn(prepared, 0, None))
    return _Said(prepared, as_message(prepared.prompt, reply), reply.usage)


async def _go_on(gateway: Gateway, last: _Said, *more: Message) -> _Said:
    conversation = last.prepared.request.conversation
    return await _say(gateway, replace(conversation, messages=(*conversation.messages, last.message, *more)))


async def _cache(gateway: Gateway, engine: Engine, first: _Said, second: _Said) -> Finding:
    kind, usage, prefix = kind_of(engine), second.usage, second.prepared.prefix
    text = f"the second turn found {usage.cached:,} of its {usage.prompt:,} tokens cached"
    if not usage.cached and not await _reports_cached(gateway, engine, second):
        text = "the engine does not report cached tokens, so no hit can be seen, here or in any usage"
        return Finding("advice", "cache", text, _REPORT_FIXES.get(kind, "Judge by the time to first token."))
    if usage.cached < first.usage.prompt / 2:
        fix = (
            f"{_CACHE_FIXES.get(kind, '')} If the URL is a load balancer, give each replica its own --engine."
        )
        return Finding("fault", "cache", text, fix.strip())
    if prefix.state != "extends":
        fix = "Such a turn is rendered anew, and the engine computes it again. The inspector shows where."
        return Finding("advice", "cache", f"{text}, but does not extend the first: {prefix.reason}", fix)
    return Finding("ok", "cache", text)


async def _reports_cached(gateway: Gateway, engine: Engine, said: _Said) -> bool:
    """A reply's usage has 0 both for no hit and for no word of one."""
    finish = await engine.generate(Job(said.prepared.prompt.base, 1, gateway.model.stop_ids), Reads())
    return finish.cached_tokens is not None


def _quote(text: str) -> str:
    text = " ".join(text.split())
    return f'"{text[:70]}…"' if len(text) > 70 else f'"{text}"'
