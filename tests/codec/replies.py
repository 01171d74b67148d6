"""Helpers for the tests of reply parsers."""

import functools
import json
import re
from typing import NamedTuple

from sideband.codec.formats.deepseek import DeepseekV4Parser, DeepseekV41Parser
from sideband.codec.formats.glm import GlmParser
from sideband.codec.formats.hermes import HermesParser
from sideband.codec.formats.kimi_k3 import KimiK3Parser
from sideband.codec.formats.minimax_m2 import MinimaxM2Parser
from sideband.codec.formats.minimax_m3 import MinimaxM3Parser
from sideband.codec.formats.qwen_xml import QwenXmlParser
from sideband.conversation import Call, Tool
from sideband.events import Arguments, CallEnd, CutCall, Malformed, Reasoning, Text, fold
from tests import families

PARSERS = {
    "qwen": HermesParser,
    "qwen3.5": QwenXmlParser,
    "glm-4.7": GlmParser,
    "minimax-m2": MinimaxM2Parser,
    "minimax-m3": MinimaxM3Parser,
    "deepseek-v4": DeepseekV4Parser,
    "deepseek-v4.1": DeepseekV41Parser,
    "kimi-k3": KimiK3Parser,
}
FORMATS = list(PARSERS)
# Families that share another's tokenizer.
_TOKENIZERS = {
    "qwen3-coder": "qwen",
    "qwen3.6": "qwen3.5",
    "qwen3.8": "qwen3.5",
    "glm": "glm-4.7",
    "glm-5.2": "glm-4.7",
}


class Turn(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: tuple = ()  # of (name, arguments), whole calls only
    malformed: bool = False


def vocabulary(family):
    return families.vocabulary(_TOKENIZERS.get(family, family))


@functools.cache
def cases(family):
    return families.vectors("qwen3.6.parse" if family == "qwen3.8" else f"{family}.parse")


def case(family, name):
    return next(case for case in cases(family) if case["name"] == name)


def stop_id(family):
    return cases(family)[0]["stop_token_id"]


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return Tool({"type": "function", "function": {"name": name, "parameters": parameters}})


def new_parser(family, tools=(), start="answer", prefilled=False):
    kind = QwenXmlParser if family == "qwen3-coder" else PARSERS[_TOKENIZERS.get(family, family)]
    by_name = {tool.name: tool for tool in tools}
    stop_ids = frozenset(case["stop_token_id"] for case in cases(family))
    return kind(vocabulary(family), by_name, start, stop_ids, prefilled)


def parser_for(family, case):
    undecided = case["thinking"] == "adaptive" or (family == "qwen" and case["thinking"])
    start = "undecided" if undecided else "reasoning" if case["thinking"] else "answer"
    return new_parser(family, [Tool(spec) for spec in case["tools"] or ()], start)


def expected(case):
    turn = case["expected"]
    calls = tuple((call["name"], call["arguments"]) for call in turn["tool_calls"])
    return Turn(turn["reasoning"], turn["content"], calls)


def encode(family, text):
    """Ids in which only what stands between « and » is a control token."""
    known = vocabulary(family)
    parts = enumerate(re.split("«(.*?)»", text))
    return [id for n, part in parts for id in ([known.controls[part]] if n % 2 else known.encode(part))]


def run(parser, batches, reason="stop"):
    """Every event, each batch of them checked against what the events promise."""
    events = []
    for batch in [*map(parser.feed, batches), parser.finish(reason)]:
        for n, event in enumerate(batch):
            assert getattr(event, "text", None) != ""
            if isinstance(event, CallEnd):
                assert n and batch[n - 1] == Arguments("}")
            elif n and isinstance(event, Reasoning | Text | Arguments) and type(batch[n - 1]) is type(event):
                assert isinstance(batch[n + 1], CallEnd)
        events += batch
    assert not any(isinstance(event, Malformed) for event in events[:-1])
    return events


def _refuse(constant):
    raise AssertionError(constant)


def turn_of(events):
    blocks = fold(events)
    whole = [block for block in blocks if isinstance(block, Call) and not isinstance(block, CutCall)]
    calls = tuple((call.name, json.loads(call.arguments, parse_constant=_refuse)) for call in whole)
    assert all(name and isinstance(arguments, dict) for name, arguments in calls)
    return Turn(
        "".join(block.text for block in blocks if isinstance(block, Reasoning)),
        "".join(block.text for block in blocks if isinstance(block, Text)),
        calls,
        bool(events) and isinstance(events[-1], Malformed),
    )


def parse(make_parser, ids, reason="stop"):
    """The turn, which must be the same whole and id by id, and the parser that read it."""
    parser, other = make_parser(), make_parser()
    whole, single = run(parser, [ids], reason), run(other, [[id] for id in ids], reason)
    assert (fold(whole), turn_of(whole)) == (fold(single), turn_of(single))
    for name in ("phase", "reasoning_tokens", "recoveries", "settled"):
        assert getattr(parser, name) == getattr(other, name)
    return turn_of(whole), parser


def spell(family, text):
    """Ids for `text`, with the family's own markers as control tokens and § as MiniMax's namespace."""
    kind = PARSERS[family]
    markers = "|".join(re.escape(marker) for marker in (*kind.markers, *kind.think) if marker)
    return encode(family, re.sub(f"(?<!«)({markers})", r"«\1»", text.replace("§", "]<]minimax[>[")))


def read(family, text, tools=(), start="answer", reason="stop"):
    return parse(lambda: new_parser(family, tools, start), spell(family, text), reason)


def k3(text):
    """`{tag}` and `{/tag}` in Kimi K3's spelling."""
    return re.sub(r"\{(/?)(\w[^{}]*)\}", lambda m: f"<|{'close' if m[1] else 'open'}|>{m[2]}<|sep|>", text)


# For each format: the calls, one call, one string argument, and what stands between two of those.
_SYNTAX = {
    "qwen": ("%s", '<tool_call>\n{"name": "%s", "arguments": {%s}}\n</tool_call>', '"%s": "%s"', ", "),
    "qwen3.5": (
        "%s",
        "<tool_call>\n<function=%s>\n%s</function>\n</tool_call>",
        "<parameter=%s>\n%s\n</parameter>\n",
        "",
    ),
    "glm-4.7": ("%s", "<tool_call>%s%s</tool_call>", "<arg_key>%s</arg_key><arg_value>%s</arg_value>", ""),
    "minimax-m2": (
        "\n<minimax:tool_call>\n%s</minimax:tool_call>",
        '<invoke name="%s">\n%s</invoke>\n',
        '<parameter name="%s">%s</parameter>\n',
        "",
    ),
    "minimax-m3": (
        "§<tool_call>\n%s§</tool_call>",
        '§<invoke name="%s">%s§</invoke>\n',
        "§<%s>%s§</KEY>",
        "",
    ),
    "deepseek-v4": (
        "\n\n<｜DSML｜tool_calls>\n%s</｜DSML｜tool_calls>",
        '<｜DSML｜invoke name="%s">\n%s</｜DSML｜invoke>\n',
        '<｜DSML｜parameter name="%s" string="true">%s</｜DSML｜parameter>\n',
        "",
    ),
    "kimi-k3": (
        k3("{/response}{tools}%s{/tools}"),
        k3('{call tool="%s" index="1"}%s{/call}'),
        k3('{argument key="%s" type="string"}%s{/argument}'),
        "",
    ),
}
_SYNTAX["deepseek-v4.1"] = tuple(
    part.replace("DSML｜", "DSML｜ ").replace("tool_", "") for part in _SYNTAX["deepseek-v4"]
)


def calls(family, *named):
    """The markup of calls, each a name and then (key, raw value) pairs."""
    block, call, argument, between = _SYNTAX[family]
    written = []
    for name, *pairs in named:
        if family == "qwen":
            pairs = [(key, json.dumps(value, ensure_ascii=False)[1:-1]) for key, value in pairs]
        written.append(call % (name, between.join(argument.replace("KEY", pair[0]) % pair for pair in pairs)))
    return block % "".join(written)
