import json

import pytest
from agents.models.chatcmpl_converter import Converter
from openai.types.chat import ChatCompletion

from sideband.errors import BadRequest
from sideband.events import Logprob, Reasoning, Text, Tokens
from tests.apis.drive import USER, accumulate, begin, call, conversation, payloads, read, reply, stream, whole

TOOL = {"function": {"parameters": {}, "extra": 1, "name": "a", "strict": False}, "type": "function"}


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "Hm"},
        {"reasoning_content": "Hm"},
        {"reasoning_content": "Hm", "reasoning": "Hm", "reasoning_details": [{"text": "Hm"}]},
        {"reasoning_content": "", "reasoning_text": "Hm"},
        {"thinking": "Hm"},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm"}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Hm"}]},
        {"content": [{"type": "thinking", "thinking": "Hm"}]},
    ],
)
def test_reasoning_is_read_once_under_any_of_its_names(fields):
    [turn] = conversation("chat", [{"role": "assistant", **fields}]).messages
    assert (turn.reasoning, turn.parts) == ("Hm", ())


def test_the_agents_sdk_returns_the_reasoning_that_it_was_sent():
    message = (
        ChatCompletion.model_validate(whole(begin("chat"), [Reasoning("Hm"), Text("So")])).choices[0].message
    )
    items = Converter.message_to_output_items(message, provider_data={"model": "served"})
    history = Converter.items_to_messages([item.model_dump() for item in items], model="served")
    assert conversation("chat", history).messages[0].reasoning == "Hm"


def test_a_tool_is_kept_exactly_as_sent():
    assert json.dumps(conversation("chat", tools=[TOOL]).tools[0].spec) == json.dumps(TOOL)


@pytest.mark.parametrize(
    ("role", "choice"), [("system", "auto"), ("developer", "auto"), ("user", "none"), ("root", "none")]
)
def test_tools_of_a_message_count_only_on_system_and_developer(role, choice):
    found = conversation("chat", [{"role": role, "content": "", "tools": [TOOL]}])
    assert (found.messages[0].role, found.tools, found.choice) == (role, None, choice)


def test_allowed_tools_narrow_the_list():
    tools = [{"type": "function", "function": {"name": name}} for name in "abc"]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    found = conversation("chat", tools=tools, tool_choice=choice)
    assert (list(found.tools_by_name), found.tool_choice, found.required_tool) == (
        ["b", "c"],
        "required",
        None,
    )


@pytest.mark.parametrize(
    ("fields", "thinking", "effort"),
    [
        ({"reasoning_effort": "none"}, False, None),
        ({"reasoning": {"effort": "max"}}, None, "max"),
        ({"reasoning_effort": "none", "thinking": {"type": "enabled"}}, True, None),
        ({"thinking": {"type": "enabled"}, "chat_template_kwargs": {"enable_thinking": False}}, False, None),
        ({"chat_template_kwargs": {"thinking": True, "enable_thinking": False}}, True, None),
    ],
)
def test_thinking_switches_have_an_order(fields, thinking, effort):
    for _ in range(2):
        found = conversation("chat", **fields)
        assert (found.thinking, found.effort, found.template_args) == (thinking, effort, {})


def test_other_template_arguments_are_passed_on():
    found = conversation("chat", chat_template_kwargs={"thinking": False, "clear_thinking": False})
    assert found.template_args == {"clear_thinking": False}


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": {"budget_tokens": 0}},
        {"thinking_token_budget": 0},
        {"max_thinking_tokens": 0},
        {"custom_params": {"thinking_budget": 0}, "custom_logit_processor": "..."},
    ],
)
def test_a_thinking_budget_has_several_names(fields):
    assert read("chat", **fields).request.thinking_budget == 0


def test_a_last_assistant_message_is_continued_only_on_request():
    last = {"role": "assistant", "content": "So"}
    assert not conversation("chat", [USER, last]).prefill
    assert not conversation("chat", [USER, last | {"prefix": True}, USER]).prefill
    assert conversation("chat", [USER, last | {"prefix": True}]).prefill
    assert conversation(
        "chat", [USER, last], continue_final_message=True, add_generation_prompt=False
    ).prefill


def test_limits_and_options_are_read():
    request = read(
        "chat", max_tokens=9, max_completion_tokens=5, stop="END", logprobs=True, parallel_tool_calls=False
    ).request
    assert (request.max_tokens, request.stop, request.logprobs, request.parallel_calls) == (
        5,
        ("END",),
        0,
        False,
    )


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("n", 17),
        ("n", 0),
        ("max_tokens", 0),
        ("top_logprobs", 21),
        ("top_logprobs", 2),
        ("stop", ""),
        ("stop", ["a", ""]),
        ("stop", ["a"] * 65),
        ("continue_final_message", True),
        ("add_generation_prompt", False),
        ("response_format", {"type": "json_schema"}),
        ("reasoning_effort", "huge"),
        ("modalities", ["text", "audio"]),
        ("audio", {"voice": "a"}),
        ("functions", [{"name": "a"}]),
        ("web_search_options", {}),
        ("guided_json", {"type": "object"}),
        ("ignore_eos", True),
        ("tools", [{"type": "custom", "custom": {"name": "a"}}]),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(field, value):
    with pytest.raises(BadRequest) as caught:
        read("chat", **{field: value})
    assert caught.value.param.startswith(field)


def test_an_unsupported_field_that_asks_for_nothing_is_accepted():
    idle = {"functions": [], "ignore_eos": False, "min_tokens": 0, "modalities": ["text"], "best_of": 1}
    assert read("chat", **idle).request == read("chat").request


def test_calls_count_from_zero_and_start_with_their_id_type_and_name():
    events = [Text("So"), *call("a", "{}", 4), *call("b", '{"x": 1}', 5)]
    found = payloads(stream(begin("chat"), events, "calls"))
    deltas = [c for chunk in found for c in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert [(d["index"], "id" in d, d.get("type"), d["function"]) for d in deltas] == [
        (0, True, "function", {"name": "a", "arguments": "{"}),
        (0, False, None, {"arguments": "}"}),
        (1, True, "function", {"name": "b", "arguments": '{"x": 1'}),
        (1, False, None, {"arguments": "}"}),
    ]
    assert found[-1]["choices"][0]["finish_reason"] == "tool_calls"


def test_choices_stream_side_by_side_and_share_one_prompt():
    exchange = begin("chat", n=2, stream_options={"include_usage": True})
    first, second = [Text("A")], call("b", "{}")
    data = exchange.open() + exchange.write(1, second) + exchange.write(0, first)
    replies = [reply(first), reply(second, "calls")]
    for answer in (accumulate("chat", data + exchange.close(replies)), json.loads(exchange.whole(replies))):
        endings = [(c["message"].get("content"), c["finish_reason"]) for c in answer["choices"]]
        assert endings == [("A", "stop"), (None, "tool_calls")]
        assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (1000, 60)


def test_logprobs_and_token_ids_are_sent_when_asked_for():
    tokens = Tokens([7], [Logprob(b"\xc3", -0.5, [Logprob(b"a", float("-inf"))])])
    fields = {"logprobs": True, "top_logprobs": 1, "return_token_ids": True}
    answer = whole(begin("chat", **fields), [Text("é")], tokens=tokens)
    data = stream(begin("chat", **fields), [Text("é"), tokens])
    [entry] = ChatCompletion.model_validate(answer).choices[0].logprobs.content
    assert (entry.bytes, entry.logprob, entry.top_logprobs[0].logprob) == ([0xC3], -0.5, -9999)
    assert accumulate("chat", data)["choices"][0]["logprobs"]["content"] == [entry.to_dict()]
    assert answer["prompt_token_ids"] == payloads(data)[0]["prompt_token_ids"] == [1, 2, 3]
    assert answer["choices"][0]["token_ids"] == payloads(data)[2]["choices"][0]["token_ids"] == [7]
    assert b"token_ids" not in stream(begin("chat", logprobs=True), [tokens])
