import pytest

from sideband.apis.messages import writing
from sideband.conversation import Image
from sideband.errors import BadRequest
from sideband.events import Reasoning, Text
from tests.apis.drive import (
    HANDLE,
    OTHER,
    PNG,
    PNG_URL,
    USER,
    accumulate,
    begin,
    call,
    conversation,
    payloads,
    read,
    stream,
    whole,
)

SEARCH = {"name": "search", "input_schema": {}}
FETCH = {"name": "fetch", "input_schema": {}, "defer_loading": True}
LOAD = [{"type": "tool_reference", "tool_name": "fetch"}]


def text(words):
    return {"type": "text", "text": words}


def thinking(words, signature):
    return {"type": "thinking", "thinking": words, "signature": signature}


def assistant(*blocks):
    return {"role": "assistant", "content": blocks}


def step(name, content, **more):
    result = {"type": "tool_result", "tool_use_id": "c", "content": content, **more}
    return [
        assistant({"type": "tool_use", "id": "c", "name": name, "input": {}}),
        {"role": "user", "content": [result]},
    ]


def declared(found):
    return [tool.name for tool in found.tools]


def test_a_changing_billing_line_leaves_the_conversation_alone():
    def with_stamp(stamp, *more):
        return conversation("messages", system=[text(f"x-anthropic-billing-header: cc={stamp};"), *more])

    assert with_stamp(1, text("A"), text("B")).messages[0].parts == ("A", "B")
    assert with_stamp(2) == conversation("messages")


def test_a_deferred_tool_arrives_with_the_result_that_loads_it():
    history = [USER, *step("search", LOAD), *step("fetch", "ok")]
    found = conversation("messages", history, tools=[FETCH, SEARCH])
    result = found.messages[2]
    assert (declared(found), [tool.name for tool in result.tools], result.parts) == (
        ["search"],
        ["fetch"],
        (),
    )
    longer = conversation("messages", history, tools=[FETCH, FETCH | {"name": "more"}, SEARCH])
    assert longer.messages[2] is result
    changed = conversation("messages", history, tools=[FETCH | {"description": "New."}, SEARCH])
    assert changed.messages[2].tools[0].spec["function"]["description"] == "New."


def test_a_reference_to_a_tool_that_is_gone_says_so():
    result = conversation("messages", step("search", LOAD), tools=[SEARCH]).messages[-1]
    assert (result.text, result.tools) == ("The tool fetch is not available.", ())


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": step("fetch", "ok")},
        {"messages": step("fetch", "ok") + step("search", LOAD)},
        {"tool_choice": {"type": "tool", "name": "fetch"}},
        {"tools": [FETCH, SEARCH, {"type": "tool_search_tool_regex_20251119", "name": "find"}]},
    ],
)
def test_a_deferred_tool_is_declared_if_it_is_needed_before_anything_loads_it(fields):
    assert declared(conversation("messages", **{"tools": [FETCH, SEARCH]} | fields)) == ["fetch", "search"]


def test_a_hosted_tool_is_left_out_and_one_without_a_schema_is_refused():
    assert conversation("messages", tools=[{"type": "web_search_20250305", "name": "web_search"}]).tools == ()
    with pytest.raises(BadRequest, match=r"tools\[0\].type: 'bash_20250124'"):
        read("messages", tools=[{"type": "bash_20250124", "name": "bash"}])


def test_a_failed_result_says_so_even_without_text():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
    for content, parts in [(None, ("Error: ",)), ([image], ("Error: ", Image(PNG_URL)))]:
        assert conversation("messages", step("a", content, is_error=True)).messages[-1].parts == parts


def test_documents_and_search_results_become_text():
    blocks = [
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "A"}},
        {"type": "document", "title": "T", "source": {"type": "content", "content": [text("B")]}},
        {"type": "search_result", "title": "U", "source": "wiki", "content": [text("C")]},
    ]
    assert conversation("messages", step("a", blocks)).messages[-1].parts == ("A", "T", "B", "U\n\nwiki\n\nC")


def test_a_change_of_handle_starts_a_new_turn():
    merged = assistant(thinking("1", OTHER), text("Ag"), thinking("2", HANDLE), text("Again"))
    turns = conversation("messages", [merged]).messages
    assert [(t.handle, t.reasoning, t.text) for t in turns] == [(OTHER, "1", "Ag"), (HANDLE, "2", "Again")]


def test_a_last_assistant_message_is_a_prefill_unless_it_is_ours_or_empty():
    assert conversation("messages", [USER, assistant(text("{"))]).prefill
    assert not conversation("messages", [USER, assistant(thinking("Hm", HANDLE), text("So"))]).prefill
    assert not conversation("messages", [USER, step("a", "")[0]]).prefill
    assert conversation("messages", [USER, assistant()]) == conversation("messages", [USER])


@pytest.mark.parametrize(
    ("setting", "on", "budget"),
    [
        ({"type": "enabled", "budget_tokens": 200}, True, 200),
        ({"type": "adaptive", "display": "omitted"}, None, None),
        ({"type": "disabled"}, False, None),
    ],
)
def test_thinking_is_mapped(setting, on, budget):
    request = read("messages", thinking=setting).request
    assert (request.conversation.thinking, request.thinking_budget) == (on, budget)


def test_reasoning_is_sent_even_if_it_is_not_to_be_displayed():
    exchange = begin("messages", thinking={"type": "adaptive", "display": "omitted"})
    assert whole(exchange, [Reasoning("Hm")])["content"] == [thinking("Hm", HANDLE)]


def test_every_change_of_kind_closes_a_block_and_starts_the_next():
    events = [Reasoning("a"), Text("b"), Reasoning("c"), *call("ls", "{}"), Text("d")]
    found = payloads(stream(begin("messages"), events, "calls"))
    steps = [(e["index"], e["delta"]["type"] if "delta" in e else e["type"]) for e in found if "index" in e]
    thought = ["thinking_delta", "signature_delta"]
    deltas = [thought, ["text_delta"], thought, ["input_json_delta"], ["text_delta"]]
    assert list(dict.fromkeys(steps)) == [
        (index, kind)
        for index, kinds in enumerate(deltas)
        for kind in ("content_block_start", *kinds, "content_block_stop")
    ]
    assert found[0]["message"]["usage"]["input_tokens"] == 1000


def test_a_stop_sequence_is_named():
    fields = {"ending": "stop_string", "stop_string": "END"}
    streamed = accumulate("messages", stream(begin("messages"), [Text("a")], **fields))
    for answer in (streamed, whole(begin("messages"), [Text("a")], **fields)):
        assert (answer["stop_reason"], answer["stop_sequence"]) == ("stop_sequence", "END")


@pytest.mark.parametrize(
    ("seconds", "setting", "kinds"),
    [
        (240, {"type": "adaptive"}, ["text"]),
        (0, None, ["text"]),
        (0, {"type": "adaptive"}, ["thinking", "text", "thinking"]),
    ],
)
def test_a_long_silence_is_filled_with_empty_thinking_for_a_client_that_expects_thinking(
    monkeypatch, seconds, setting, kinds
):
    monkeypatch.setattr(writing, "PINGS_SUFFICE_SECONDS", seconds)
    content = accumulate("messages", stream(begin("messages", thinking=setting), [Text("So")]))["content"]
    assert [block["type"] for block in content] == kinds
    [turn] = conversation("messages", [assistant(*content)]).messages
    assert (turn.text, turn.reasoning) == ("So", "")
