"""Output that models are known to write by mistake: recovered where it has one reading, else refused."""

import pytest

from sideband.events import Malformed
from tests.codec.replies import (
    FORMATS,
    PARSERS,
    Turn,
    calls,
    encode,
    k3,
    new_parser,
    parse,
    read,
    spell,
    tool,
    vocabulary,
)

every_format = pytest.mark.parametrize("family", FORMATS)
STRING = {"type": "string"}
TOOLS = [tool("f", a=STRING, b=STRING), tool("g")]


def ds(text):
    return text.replace("¦", "｜DSML｜")


DS_CALL = ds('<¦invoke name="f">\n<¦parameter name="a" string="true">x</¦parameter>\n</¦invoke>')
M3_CALL = '§<invoke name="f">§<a>x§</a>§</invoke>'
K3_CALL = k3('{call tool="f" index="1"}{argument key="a" type="string"}x{/argument}{/call}')
GLM_VALUE = "<arg_value>x</arg_value></tool_call>"

RECOVERED = [
    (
        "qwen",
        r'<tool_call>{"name": "f", "arguments": "{\"a\": \"x\"}"}</tool_call>',
        "arguments not an object",
    ),
    ("qwen", '<tool_call>{"arguments": {"a": "x"}, "name": "f"}</tool_call>', None),
    (
        "qwen",
        '<tool_call>{"name":"f","arguments":{"a":"x"}}</tool_call>\n</tool_call>',
        "stray control token",
    ),
    ("qwen3.5", "<tool_call><function=f> <parameter=a>x</parameter> </function></tool_call>", None),
    ("glm-4.7", "<tool_call>fa</arg_key>" + GLM_VALUE, "missing key opener"),
    ("glm-4.7", "<tool_call>f<tool_call>a</arg_key>" + GLM_VALUE, "missing key opener"),
    ("glm-4.7", "<tool_call>f<arg_key>a</arg_key>x</arg_value></tool_call>", "missing value opener"),
    ("glm-4.7", "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>x</arg_value>\n</tool_call>", None),
    (
        "minimax-m2",
        '<minimax:tool_call><invoke name="f"><parameter name="a">x</parameter></invoke>',
        "missing wrapper",
    ),
    ("minimax-m3", M3_CALL, "missing wrapper"),
    ("minimax-m3", f"§<tool_call>\n{M3_CALL}\n", "missing wrapper"),
    ("minimax-m3", f"<tool_call>\n{M3_CALL}§</tool_call>", "missing namespace"),
    ("minimax-m3", f"§<tool_call>{M3_CALL.replace('<invoke', 'invoke')}§</tool_call>", "missing bracket"),
    ("minimax-m3", f"§<tool_call>{M3_CALL}§</tool_call>".replace("§", "§ "), None),
    ("deepseek-v4", DS_CALL, "missing wrapper"),
    ("deepseek-v4", DS_CALL + ds("\n</¦tool_calls>"), "missing wrapper"),
    ("deepseek-v4", ds("<¦tool_calls>\n") + DS_CALL, "missing wrapper"),
    ("deepseek-v4", ds(f"<¦toolcalls>{DS_CALL}</¦tool_calls>"), "misspelt wrapper"),
    ("deepseek-v4", ds(f"<¦tool>{DS_CALL}</¦tool_calls>"), "misspelt wrapper"),
    ("deepseek-v4.1", ds(f"<¦ tool_calls>{DS_CALL}</¦ calls>"), "misspelt wrapper"),
    (
        "deepseek-v4",
        ds(f"<¦tool_calls>{DS_CALL}</¦tool_calls>").replace(' string="true"', ""),
        "missing type",
    ),
    ("deepseek-v4", ds(f"<¦tool_calls>{DS_CALL}</¦tool_calls>").replace(ds("/¦p"), ds("/｜¦｜p")), None),
    ("kimi-k3", K3_CALL, "missing wrapper"),
    ("kimi-k3", k3("{tools}") + K3_CALL + k3("{/message}"), "missing wrapper"),
    ("kimi-k3", "<|open|>tools" + K3_CALL + k3("{/tools}"), "missing separator"),
    ("kimi-k3", k3('{tools}{call tool="f"}{json type="object"}{"a": "x"}{/json}{/call}{/tools}'), None),
]

UNREADABLE = [
    ("qwen", '{"name": "f", "arguments": {}}\n</tool_call>'),
    ("qwen", '<tool_call>{"name": "f", "arguments": {}}'),
    ("qwen", '<tool_call>{"name": "f", "a": "x"}</tool_call>'),
    ("qwen", '<tool_call>{"arguments": {}}</tool_call>'),
    ("qwen", '<tool_call>{"name": "f", "name": "g"}</tool_call>'),
    ("qwen", '<tool_call>{"name": "f"}{"name": "g"}</tool_call>'),
    *[
        ("qwen", f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>')
        for arguments in (
            '{"a": NaN}',
            '{"a": 1e999}',
            r'{"a": "\ud800"}',
            '{"a": 1,}',
            '{"a": 1',
            "[]",
            '"[]"',
            '"{"',
        )
    ],
    ("qwen", '<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 5000 + "]" * 5000 + "}}</tool_call>"),
    ("qwen3.5", "<function=g>\n</function>\n</tool_call>"),
    ("qwen3.5", "<tool_call>\n<function=f>\n<parameter=a>\nx\n</function>\n</tool_call>"),
    ("qwen3.5", calls("qwen3.5", ("f", ("a", "x"), ("b", "y"))).replace("</parameter>", "</a>", 1)),
    ("qwen3.5", calls("qwen3.5", ("h", ("a", "x"), ("b", "y"))).replace("</parameter>", "</a>", 1)),
    ("qwen3.5", calls("qwen3.5", ("f", ("a", "x"), ("b", "y"))).replace("\n</parameter>\n", " ", 1)),
    (
        "minimax-m2",
        calls("minimax-m2", ("f", ("a", "x")), ("h", ("c", "y"))).replace("</parameter>", "</a>", 1),
    ),
    ("minimax-m2", '<invoke name="g">\n</invoke>\n</minimax:tool_call>'),
    ("minimax-m2", "<minimax:tool_call>\n</minimax:tool_call>"),
    ("glm-4.7", "f<arg_key>a</arg_key><arg_value>x</arg_value>"),
    ("glm-4.7", "<tool_call>ha</arg_key>" + GLM_VALUE),
    ("glm-4.7", "<tool_call>g<tool_call>fa</arg_key>" + GLM_VALUE),
    ("glm-4.7", "<tool_call>f<arg_key>a</arg_key><arg_value>x</tool_call>"),
    ("minimax-m3", "Let me look.§"),
    ("minimax-m3", "Let me look.§ list_dir <depth 2"),
    ("minimax-m3", "§<tool_call>\n§</tool_call>"),
    ("minimax-m3", '§<tool_call>\n§invoke name="f">x§</a>§</invoke>\n§</tool_call>'),
    ("minimax-m3", '§<tool_call>\n§<invoke name="f">§x§</a>§</invoke>\n§</tool_call>'),
    ("minimax-m3", '§<tool_call>\n§<invoke name="f">§<a>x§</b>§</invoke>\n§</tool_call>'),
    ("minimax-m3", '§<tool_call>\n§<invoke name="g">§<a>x§<b>y§</b>§</a>§</invoke>\n§</tool_call>'),
    ("minimax-m3", '§<invoke name="g">' + "§<a>" * 2000 + "§</a>" * 2000 + "§</invoke>"),
    ("minimax-m3", '§<invoke name="undeclared">§</invoke>'),
    ("deepseek-v4", DS_CALL.replace('"true"', '"false"')),
    ("deepseek-v4", DS_CALL.replace(ds("</¦parameter>"), "</a>")),
    ("deepseek-v4", DS_CALL.replace(ds("</¦invoke>"), ds("</¦tool_calls>"))),
    ("deepseek-v4", "«<｜tool▁calls▁begin｜>»«<｜tool▁call▁begin｜>»g«<｜tool▁sep｜>»{}"),
    ("kimi-k3", K3_CALL.replace('"string"', '"number"')),
    ("kimi-k3", k3('{tools}{call tool="f"}{json type="object"}{"a": "x{/json}{/call}{/tools}')),
    ("kimi-k3", k3('{argument key="a" type="string"}x{/argument}')),
    ("kimi-k3", k3("Look.{/response}") + "<|open|>"),
]


@pytest.mark.parametrize(("family", "text", "label"), RECOVERED)
def test_a_call_with_one_reading_is_recovered(family, text, label):
    turn, parser = read(family, text, TOOLS)
    assert turn == Turn(calls=(("f", {"a": "x"}),))
    assert parser.recoveries == ([label] if label else [])


@pytest.mark.parametrize(("family", "text"), UNREADABLE, ids=lambda value: value[:70])
def test_a_call_with_no_sure_reading_is_malformed(family, text):
    turn, parser = read(family, text, TOOLS)
    assert turn.malformed
    assert parser.phase == "calls"


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("glm-4.7", "<tool_call>g</arg_value></tool_call>"),
        ("qwen", '<tool_call>{"name": "g"}</tool_call>'),
        ("qwen", '<tool_call>{"name": "g", "arguments": ""}</tool_call>'),
        ("qwen", '<tool_call>{"name": "g", "arguments": null}</tool_call>'),
    ],
)
def test_odd_calls_without_arguments_have_an_empty_object(family, text):
    assert read(family, text, TOOLS)[0] == Turn(calls=(("g", {}),))


@every_format
def test_an_undeclared_tool_is_handed_over(family):
    for tools in (TOOLS, []):
        assert read(family, calls(family, ("findUser",)), tools)[0] == Turn(calls=(("findUser", {}),))


@every_format
@pytest.mark.parametrize("name", ["", " ", "<b>", "f(x)", "..."])
def test_a_name_is_never_empty_or_markup(family, name):
    assert read(family, calls(family, (name,)), TOOLS)[0] == Turn(malformed=True)


@every_format
def test_one_bad_call_among_good_ones_is_reported_at_once(family):
    text = calls(family, ("g",), ("f", ("a", "x"), ("a", "y")), ("g",))
    assert isinstance(new_parser(family, TOOLS).feed(spell(family, text))[-1], Malformed)
    assert read(family, text, TOOLS)[0] == Turn(calls=(("g", {}),), malformed=True)


@every_format
def test_a_call_ends_reasoning(family):
    turn, parser = read(family, "Need it." + calls(family, ("g",)), TOOLS, "reasoning")
    assert turn == Turn("Need it.", "", (("g", {}),))
    assert "call inside reasoning" in parser.recoveries


@every_format
def test_a_stray_token_is_dropped_from_prose_but_never_from_a_value(family):
    stray = f"«{min(vocabulary(family).controls, key=vocabulary(family).controls.get)}»"
    if family in ("qwen", "qwen3.5", "glm-4.7"):
        stray = "«<tool_response>»"
    turn, parser = read(family, f"a{stray * 500}b")
    assert turn == Turn(text="ab")
    assert set(parser.recoveries) == {"stray control token"}
    assert len(parser.recoveries) < 100
    assert read(family, calls(family, ("f", ("a", f"x{stray}y"))), TOOLS)[0] == Turn(malformed=True)


@every_format
def test_reasoning_can_reopen_and_an_extra_closer_is_dropped(family):
    opener, closer = (k3("{think}"), k3("{/think}")) if family == "kimi-k3" else PARSERS[family].think
    turn, parser = read(family, f"a{closer}b{closer}c{opener}d{closer}e", start="reasoning")
    assert (turn, parser.recoveries) == (Turn("ad", "bce"), ["stray control token"])


@pytest.mark.parametrize(
    ("text", "reason", "turn", "phase"),
    [
        ("a<|close|>think{response}b{/response}{/message}", "stop", Turn("a", "b"), "answer"),
        ("a{/think}<|open|>response b", "stop", Turn("a", " b"), "answer"),
        ("a{response}b", "stop", Turn("a", "b"), "answer"),
        ("It is 12.{/response}{/message}", "stop", Turn("It is 12."), "reasoning"),
        ('a{/think}{"b": 1}', "stop", Turn("a", '{"b": 1}'), "answer"),
        ("a{/think}{response}Done.{/message}", "stop", Turn("a", "Done."), "answer"),
        ("a{/think}{response}b<|close|>res", "length", Turn("a", "b"), "answer"),
        ("a{/think}<|open|>", "length", Turn("a"), "answer"),
    ],
)
def test_kimis_channels_survive_missing_tags(text, reason, turn, phase):
    found, parser = read("kimi-k3", k3(text), start="reasoning", reason=reason)
    assert (found, parser.phase) == (turn, phase)


@pytest.mark.parametrize(
    ("text", "turn"),
    [
        ("<mm:think>a</mm:think>b</mm:think>", Turn("a", "b</mm:think>")),
        ("<mm:think>a«</mm:think>»b«<mm:think>»c</mm:think>", Turn("ac</mm:think>", "b")),
        ("«<mm:think>»a</mm:think>b", Turn("a</mm:think>b")),
        ("So <mm:think>a</mm:think>b", Turn("", "So <mm:think>a</mm:think>b")),
    ],
)
def test_m3s_spelled_closer_counts_only_after_a_spelled_opener_at_the_start(text, turn):
    assert parse(lambda: new_parser("minimax-m3", start="undecided"), encode("minimax-m3", text))[0] == turn
