"""Values in formats that carry no types, and JSON in those that do."""

import json

import pytest

from sideband.codec.schema import Schema
from sideband.conversation import Tool
from sideband.events import fold
from tests.codec.replies import Turn, calls, k3, new_parser, read, run, spell, tool

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
LONG = json.dumps({"days": list(range(40))})
DEFINITIONS = {
    "a/b": {"type": "object"},
    "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, STRING]},
    "list": {"type": "array", "items": {"$ref": "#/$defs/node"}},
    "node": {"type": "object", "properties": {"k": {"$ref": "#/$defs/list"}}},
}


def value_of(family, schema, text):
    parameters = {
        "allOf": [{"$ref": "#/$defs/top"}],
        "$defs": DEFINITIONS | {"top": {"properties": {"v": schema}}},
    }
    declared = Tool({"type": "function", "function": {"name": "f", "parameters": parameters}})
    turn, _ = read(family, calls(family, ("f", ("v", text))), [declared])
    return "malformed" if turn.malformed else json.dumps(turn.calls[0][1]["v"])


@pytest.mark.parametrize("family", ["qwen3.5", "glm-4.7", "minimax-m2", "minimax-m3"])
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (INTEGER, "8", 8),
        (INTEGER, " 8\n", 8),
        (INTEGER, "007", "007"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "false", False),
        ({"type": ["integer", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "8", "8"),
        ({"anyOf": [STRING, {"type": "null"}]}, LONG, LONG),
        ({"oneOf": [STRING, INTEGER]}, "8", 8),
        ({"oneOf": [STRING, INTEGER]}, "8.5", "8.5"),
        ({"allOf": [{"type": ["string", "integer"]}, STRING]}, "8", "8"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": 1}, "1", 1),
        ({"type": "STRING"}, "8", "8"),
        ({"type": "str"}, "8", "8"),
        ({"pattern": "[0-9]+"}, "8", "8"),
        ({"$ref": "#/$defs/a~1b"}, LONG, json.loads(LONG)),
        ({"$ref": "#/$defs/a~1b"}, '{"a": ', '{"a": '),
        ({"$ref": "#/$defs/loop"}, "8", "8"),
        ({"$ref": "#/nowhere", "type": 3, "anyOf": "x"}, "8", 8),
        (True, '"quoted"', '"quoted"'),
    ],
)
def test_the_schema_types_a_value(family, schema, text, value):
    assert value_of(family, schema, text) == json.dumps(value)


@pytest.mark.parametrize(("text", "value"), [("True", "true"), ("False", "false"), ("None", "null")])
def test_only_qwen_spells_literals_as_python_does(text, value):
    assert value_of("qwen3.5", {"type": ["boolean", "null"]}, text) == value
    assert value_of("glm-4.7", {"type": ["boolean", "null"]}, text) == json.dumps(text)


@pytest.mark.parametrize(
    "text",
    [
        "Write <parameter=key> first.",
        "Write <parameter=key>1</parameter> and then <parameter=other>2</parameter>",
        "  <parameter=key>\n  1\n  </parameter>\n  <parameter=w>\n  2\n  </parameter>",
    ],
)
def test_a_value_that_mentions_or_quotes_a_tag_keeps_it_and_the_next_argument(text):
    turn, _ = read(
        "qwen3.5", calls("qwen3.5", ("f", ("v", text), ("w", "x"))), [tool("f", v=STRING, w=STRING)]
    )
    assert turn.calls == (("f", {"v": text, "w": "x"}),)


def test_a_repeated_key_inside_a_value_has_no_sure_reading():
    assert value_of("glm-4.7", {"type": "object"}, '{"a": 1, "a": 2}') == "malformed"


def test_a_long_chain_of_references_ends():
    root = {"$defs": {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(3000)}}
    schema = Schema(root, [{"$ref": "#/$defs/0"}])
    assert schema.types == schema.member("a").types == frozenset()


@pytest.mark.parametrize(
    ("family", "old", "new"), [("deepseek-v4", "true", "false"), ("kimi-k3", "string", "array")]
)
def test_json_values_are_copied_verbatim(family, old, new):
    text = calls(family, ("f", ("v", "[1e2,  1.50]"))).replace(f'"{old}"', f'"{new}"')
    [call] = fold(run(new_parser(family, [tool("f", v=STRING)]), [spell(family, text)]))
    assert call.arguments == '{"v": [1e2,  1.50]}'


def test_kimis_attributes_are_unescaped_once():
    text = k3(
        '{tools}{call tool="f"}{argument key="&quot;&amp;quot;" type="null"}null{/argument}{/call}{/tools}'
    )
    assert read("kimi-k3", text)[0].calls == (("f", {'"&quot;': None}),)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "array"}, "", []),
        ({"type": "object"}, "", {}),
        ({}, "", ""),
        ({}, "[1]", "[1]"),
        ({"type": ["string", "null"]}, "null", "null"),
        (
            {"type": "array", "items": {"type": ["integer", "null"]}},
            "§<item>1§</item>§<item>§</item>",
            [1, None],
        ),
        ({"prefixItems": [STRING], "items": INTEGER}, "§<item>1§</item>\n§<item>2§</item>", ["1", 2]),
        ({"properties": {"item": STRING}}, "§<item>1§</item>", {"item": "1"}),
        ({"additionalProperties": STRING}, "§<a>1§</a>", {"a": "1"}),
        ({"additionalProperties": STRING}, "§</etc/a>1§<//etc/a>", {"/etc/a": "1"}),
        ({"type": "array", "items": STRING}, "1§</v>§<v>2", ["1", "2"]),
        ({"type": "array", "items": STRING}, "1", ["1"]),
        ({"type": "array"}, "[1]", [1]),
        (
            {"type": "object"},
            "§<think>a§</think>§<tool_call>b§</tool_call>",
            {"think": "a", "tool_call": "b"},
        ),
    ],
)
def test_m3s_elements_follow_the_schema(schema, text, value):
    assert value_of("minimax-m3", schema, text) == json.dumps(value)


def test_m3s_repeated_key_is_a_list_only_by_schema():
    assert value_of("minimax-m3", INTEGER, "1§</v>§<v>2") == "malformed"
    assert value_of("minimax-m3", {}, "§<a>1§</a>§<a>2§</a>") == "malformed"


def test_m3s_deep_lists_without_items_are_read_once():
    value = value_of("minimax-m3", {"$ref": "#/$defs/node"}, "§<k>" * 45 + "§</k>" * 45)
    assert value == '{"k": [' * 45 + "]}" * 45


@pytest.mark.parametrize(
    ("family", "word"), [("minimax-m3", "<filename>"), ("minimax-m2", "<filename>"), ("glm-4.7", "/nothink")]
)
def test_a_token_that_is_only_a_word_keeps_its_spelling(family, word):
    turn, _ = read(family, f"Run cat «{word}»." + calls(family, ("f", ("v", f"cat «{word}»"))))
    assert turn == Turn("", f"Run cat {word}.", (("f", {"v": f"cat {word}"}),))


def test_m3_takes_a_tag_as_one_token_or_spelled():
    for tag in ("«<filename>»", "<filename>"):
        turn, _ = read("minimax-m3", f'§<invoke name="f">§{tag}a.py§</filename>§</invoke>', [tool("f")])
        assert turn.calls == (("f", {"filename": "a.py"}),)
