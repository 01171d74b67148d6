import json

import pytest
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent
from pydantic import TypeAdapter

from sideband.apis.responses import ResponsesExchange, input_items, response_of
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
    reply,
    stream,
    whole,
)

EVENT = TypeAdapter(ResponseStreamEvent)
PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
}
QUERY = {"type": "function", "name": "query", "parameters": {}}
DATABASE = {"type": "namespace", "name": "mcp__db", "description": "The database.", "tools": [QUERY]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {}}
TURN = [Reasoning("Hm"), Text("So"), Text("!"), Reasoning("More"), *call("ls", '{"a": 1}'), Text("Bye")]


def round_trip(events, **fields):
    """The last item of a reply, which must stream validly and read back as the call that made it."""
    data = stream(begin("responses", **fields), events, "calls")
    for payload in payloads(data):
        EVENT.validate_python(payload)
    item = whole(begin("responses", **fields), events, "calls")["output"][-1]
    assert item.items() <= accumulate("responses", data)["output"][-1].items()
    assert conversation("responses", [item]).messages[0].calls == (reply(events).blocks[-1],)
    return item


def finish(exchange, events, handle=HANDLE):
    return exchange.stored(reply(events, handle=handle))


def test_items_are_added_filled_and_done_in_order_and_the_final_object_equals_the_stream():
    found = payloads(stream(begin("responses"), TURN, "calls"))
    assert [event["sequence_number"] for event in found] == list(range(len(found)))
    output = found[-1]["response"]["output"]
    assert len({item["id"] for item in output}) == len(output) == 5
    indexes = [event["output_index"] for event in found if "output_index" in event]
    assert indexes == sorted(indexes)
    for index, item in enumerate(output):
        added, *middle, done = [event for event in found if event.get("output_index") == index]
        assert (added["type"], added["item"]["id"]) == ("response.output_item.added", item["id"])
        assert (done["type"], done["item"]) == ("response.output_item.done", item)
        assert {event["item_id"] for event in middle} == {item["id"]}
        text = "".join(event.get("delta", "") for event in middle)
        assert text == (item.get("arguments") or item["content"][0]["text"])


def test_a_heartbeat_is_an_event_even_for_a_request_laid_out_on_several_lines():
    exchange = ResponsesExchange(
        json.dumps({"input": "Hi", "tools": [DATABASE], "metadata": {"a": "b"}}, indent=1).encode()
    )
    exchange.resolve([], [])
    exchange.begin(begin("responses").opening)
    exchange.open()
    [event] = payloads(exchange.heartbeat())
    assert (event["type"], event["response"]["metadata"]) == ("response.in_progress", {"a": "b"})


def test_a_text_cut_by_the_limit_is_incomplete_in_the_stream_and_in_the_response():
    *_, done, last = payloads(stream(begin("responses"), [Text("So")], "length"))
    assert [done["item"]] == last["response"]["output"]
    assert done["item"]["status"] == last["response"]["status"] == "incomplete"


def test_a_turn_comes_back_from_a_client_that_keeps_no_item_ids_and_only_the_summary():
    output = whole(begin("responses"), [Reasoning("Hm"), Text("So")])["output"]
    del output[0]["id"], output[0]["content"], output[1]["id"]
    [turn] = conversation("responses", output).messages
    assert (turn.reasoning, turn.text, turn.handle) == ("Hm", "So", HANDLE)


def test_the_items_of_a_failed_try_are_a_turn_of_their_own():
    failed = whole(begin("responses", handle=OTHER), [Reasoning("1"), Text("Ag")])["output"]
    found = conversation("responses", [*failed, *whole(begin("responses"), TURN)["output"]])
    assert [(turn.handle, turn.text) for turn in found.messages] == [(OTHER, "Ag"), (HANDLE, "So!Bye")]
    assert not found.prefill


def test_a_custom_tool_is_a_function_of_one_string_and_hosted_tools_are_left_out():
    [tool] = conversation("responses", tools=[{"type": "web_search"}, PATCH]).tools
    assert tool.parameters["required"] == ["input"]
    assert "start: X" in tool.parameters["properties"]["input"]["description"]
    item = round_trip(call("apply_patch", '{"input": "*** Begin\\n\\"é\\""}'), tools=[PATCH])
    assert (item["type"], item["input"]) == ("custom_tool_call", '*** Begin\n"é"')


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a"}', "a"),
        ('{"input": "a", "why": "b"}', "a"),
        ('{"input": 1}', '{"input": 1}'),
        ("{}", ""),
    ],
)
def test_a_custom_tool_gets_what_the_model_wrote_under_any_name(arguments, text):
    assert (
        whole(begin("responses", tools=[PATCH]), call("apply_patch", arguments))["output"][0]["input"] == text
    )


def test_a_custom_call_that_was_cut_off_shows_no_input():
    data = stream(begin("responses", tools=[PATCH]), call("apply_patch", '{"input": "rm"}')[:2], "length")
    assert b'"rm"' not in data
    assert b".done" not in data


def test_a_namespace_is_flat_for_the_model_and_separate_for_the_client():
    choice = {"type": "function", "name": "query", "namespace": "mcp__db"}
    found = conversation("responses", tools=[DATABASE], tool_choice=choice)
    assert found.required_tool == found.tools[0].name == "mcp__db__query"
    assert found.tools[0].spec["function"]["description"] == "The database."
    item = round_trip(call("mcp__db__query", "{}"), tools=[DATABASE])
    assert (item["namespace"], item["name"]) == ("mcp__db", "query")
    assert "namespace" not in round_trip(call("un__declared", "{}"), tools=[DATABASE])


def test_a_tool_search_loads_tools_in_place():
    search = round_trip(call("tool_search", '{"query": "db"}'), tools=[SEARCH])
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "db"})
    history = [
        USER,
        search,
        {"type": "tool_search_output", "call_id": search["call_id"], "tools": [DATABASE]},
    ]
    found = conversation("responses", history, tools=[SEARCH, QUERY | {"defer_loading": True}])
    assert [tool.name for tool in found.tools] == ["tool_search"]
    assert [tool.name for tool in found.messages[-1].tools] == ["mcp__db__query"]
    assert round_trip(call("mcp__db__query", "{}"), messages=history)["namespace"] == "mcp__db"


def test_additional_tools_are_a_system_message():
    history = [{"type": "additional_tools", "role": "developer", "tools": [PATCH]}, USER]
    found = conversation("responses", history)
    assert (found.messages[0].role, found.tools, found.choice) == ("system", None, "auto")
    assert round_trip(call("apply_patch", '{"input": "a"}'), messages=history)["type"] == "custom_tool_call"


def test_a_past_hosted_call_is_a_call_and_its_result():
    search = {"type": "web_search_call", "id": "ws", "status": "completed", "action": {"query": "tides"}}
    picture = {"type": "image_generation_call", "id": "ig", "result": PNG}
    turn, result, _, drawn = conversation("responses", [search, picture]).messages
    assert (turn.calls[0].name, turn.calls[0].arguments) == ("web_search", '{"action": {"query": "tides"}}')
    assert (result.call_id, result.text) == ("ws", '{"status": "completed"}')
    assert drawn.parts[-1] == Image(PNG_URL)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [USER, {"type": "compaction", "encrypted_content": "x"}]}, "input[1].type"),
        ({"messages": []}, "input"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [{"type": "local_shell"}]}, "tools[0].type"),
        ({"tools": [DATABASE, QUERY | {"name": "mcp__db__query"}]}, "tools[1].name"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"truncation": "auto"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, param):
    with pytest.raises(BadRequest) as caught:
        read("responses", **fields)
    assert caught.value.param == param


def test_what_is_stored_is_what_is_sent():
    exchange = begin("responses", "Hi", tools=[QUERY], text={"format": {"type": "json_schema", "schema": {}}})
    data = exchange.open() + exchange.write(0, TURN[:4])
    stored = finish(exchange, TURN)
    found = payloads(data + exchange.write(0, TURN[4:]) + exchange.close([reply(TURN)]))
    response = json.loads(response_of(stored.body))
    assert response == found[-1]["response"]
    assert response["output"] == [e["item"] for e in found if e["type"] == "response.output_item.done"]
    assert Response.model_validate(response).id == stored.id
    assert stored.item_ids[1:] == tuple(item["id"] for item in response["output"])
    assert (exchange.stores, read("responses", store=False).stores) == (True, False)


def test_a_chain_reads_as_the_full_history_and_each_link_holds_only_its_own():
    first = finish(begin("responses", "Question", instructions="Old."), TURN)
    result = {"type": "function_call_output", "call_id": call("ls", "{}")[0].id, "output": "ok"}
    link = begin("responses", [result], OTHER, chain=[first.body], previous_response_id=first.id)
    second = finish(link, [Text("Done")], OTHER)
    assert link.previous_id == second.parent == first.id
    assert b"Question" not in second.body
    outputs = [json.loads(response_of(each.body))["output"] for each in (first, second)]
    history = [{"role": "user", "content": "Question"}, *outputs[0], result, *outputs[1], USER]
    chained = conversation("responses", chain=[first.body, second.body], instructions="New.")
    assert chained == conversation("responses", history, instructions="New.")
    assert chained.messages[2] is link.request.conversation.messages[1]


def test_a_reference_stands_for_the_stored_item_and_is_stored_in_full():
    first = finish(begin("responses"), TURN)
    references = [{"type": "item_reference", "id": id} for id in first.item_ids[:-1]] + [
        {"id": first.item_ids[-1]}
    ]
    exchange = begin("responses", references, OTHER, holders=[first.body] * len(references))
    assert exchange.referenced_items == list(first.item_ids)
    messages = exchange.request.conversation.messages
    assert [(message.role, message.text) for message in messages] == [("user", "Hi"), ("assistant", "So!Bye")]
    assert conversation("responses", chain=[finish(exchange, [], OTHER).body]).messages[:2] == messages


def test_input_items_are_listed_in_full_and_in_pages():
    first = finish(begin("responses", "Question"), [Text("Answer")])
    image = {"role": "user", "content": [{"type": "input_image", "image_url": PNG_URL}]}
    second = finish(
        begin("responses", [{"role": "assistant", "content": "More"}, image], OTHER), [Text("No")]
    )

    def page(**query):
        found = json.loads(input_items([first.body, second.body], query))
        ResponseItemList.model_validate(found)
        return found

    items = page(order="asc")["data"]
    assert [item["content"][0].get("text") for item in items] == ["Question", "Answer", "More", None]
    newest = page(limit="3")
    rest = page(after=newest["last_id"])
    assert (newest["data"] + rest["data"], newest["has_more"], rest["has_more"]) == (items[::-1], True, False)


@pytest.mark.parametrize(
    "query", [{"limit": "0"}, {"limit": "x"}, {"limit": "101"}, {"order": "up"}, {"after": "x"}]
)
def test_a_bad_query_for_input_items_is_refused_by_name(query):
    with pytest.raises(BadRequest) as caught:
        input_items([finish(begin("responses"), []).body], query)
    assert caught.value.param in query
