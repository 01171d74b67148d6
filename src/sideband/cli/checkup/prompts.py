"""The prompts that an engine's own chat route makes, beside ours for the same requests."""

from collections.abc import AsyncIterator
from difflib import SequenceMatcher
from itertools import product
from typing import Any

import msgspec

from sideband.apis.chat import ChatExchange
from sideband.cli.checkup.findings import Finding
from sideband.codec.vocabulary import Vocabulary
from sideband.engines.engine import Engine
from sideband.turn.gateway import Gateway

QUESTION = "What is the weather in Lisbon?"
TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
_MAX_PLACES, _MAX_TOKENS = 3, 48
_FIX = (
    "Sideband does not use that route. Send a conversation one way only, or it misses the cache. "
    "If the engine was given its own template, give Sideband the same with --chat-template."
)


async def compare_prompts(gateway: Gateway, engine: Engine) -> AsyncIterator[Finding]:
    table: list[tuple[str, ...]] = [("tools", "tool_choice", "engine", "ours", "")]
    cases_by_difference: dict[tuple[str, ...], list[str]] = {}
    tool_lists = [[]] if gateway.model.format.name == "plain" else [[], [TOOL]]
    verdicts = []
    for tools, choice in product(tool_lists, (None, "none", "auto")):
        request = _request(tools, choice)
        theirs = await engine.chat_prompt(request)
        conversation = ChatExchange(msgspec.json.encode(request)).request.conversation
        ours = gateway.assembler.render(conversation).ids
        length = len(theirs) if isinstance(theirs, list) else theirs
        case = "one" if tools else "no", choice or "omitted"
        verdicts.append(_verdict(theirs, ours))
        table.append((*case, "-" if length is None else str(length), str(len(ours)), verdicts[-1]))
        if isinstance(theirs, list) and theirs != ours:
            lines = tuple(_differences(gateway.model.vocabulary, theirs, ours))
            cases_by_difference.setdefault(lines, []).append("{} tool, {}".format(*case))

    details = [
        line for lines, cases in cases_by_difference.items() for line in (f"With {'; '.join(cases)}:", *lines)
    ]
    if set(verdicts) == {"no answer"}:
        ours_alone = [(tools, choice, ours) for tools, choice, _, ours, _ in table]
        yield Finding("skip", "prompts", "the engine has no chat route to compare with", "", ours_alone)
    elif "differs" in verdicts:
        yield Finding(
            "advice", "prompts", "the engine's chat route makes other prompts:", _FIX, table, details
        )
    else:
        yield Finding("ok", "prompts", "the engine's chat route agrees, in tokens:", "", table)


def _differences(vocabulary: Vocabulary, theirs: list[int], ours: list[int]) -> list[str]:
    """Lines that show the first few places where two runs of ids differ."""
    places = [op[1:] for op in SequenceMatcher(None, theirs, ours, False).get_opcodes() if op[0] != "equal"]
    lines = []
    for their_start, their_end, start, end in places[:_MAX_PLACES]:
        sides = theirs[their_start:their_end], ours[start:end]
        texts = [_spell(vocabulary, side) for side in sides]
        if texts[0] == texts[1]:
            texts = [f"{text} as {side[:_MAX_TOKENS]}" for text, side in zip(texts, sides, strict=True)]
        lines.append(f"  at token {start}, the engine has {texts[0]} and we have {texts[1]}")
    return lines + [f"  and {len(places) - len(lines)} more"] * (len(places) > len(lines))


def _spell(vocabulary: Vocabulary, ids: list[int]) -> str:
    return repr(vocabulary.decode(ids[:_MAX_TOKENS])) + "…" * (len(ids) > _MAX_TOKENS) if ids else "nothing"


def _request(tools: list[Any], choice: str | None) -> dict[str, Any]:
    request = {"model": "any", "messages": [{"role": "user", "content": QUESTION}]}
    return request | ({"tools": tools} if tools else {}) | ({"tool_choice": choice} if choice else {})


def _verdict(theirs: int | list[int] | None, ours: list[int]) -> str:
    if theirs is None:
        return "no answer"
    return "same ids" if theirs == ours else "same length" if theirs == len(ours) else "differs"
