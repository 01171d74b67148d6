"""What all three APIs write alike, as the official SDKs read it."""

import json
import random
import re

import anthropic
import openai
import pytest
from anthropic.types import Message as AnthropicMessage
from anthropic.types import ModelInfo, RawMessageStreamEvent
from openai.types import Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from sideband.apis import APIS
from sideband.apis.models import model_entry, model_list
from sideband.conversation import Call
from sideband.errors import ContextOverflow, EngineError, MalformedReply, Overloaded, Unauthorized
from sideband.events import Reasoning, Text, fold
from tests.apis.drive import (
    HANDLE,
    USER,
    accumulate,
    begin,
    call,
    conversation,
    payloads,
    returned,
    sdk,
    stream,
    whole,
)

every_api = pytest.mark.parametrize("api", APIS)
WHOLE = {"chat": ChatCompletion, "messages": AnthropicMessage, "responses": Response}
EVENT = {
    "chat": TypeAdapter(ChatCompletionChunk),
    "messages": TypeAdapter(RawMessageStreamEvent),
    "responses": TypeAdapter(ResponseStreamEvent),
}
TURN = [Reasoning("\nHm "), Text("So "), Reasoning("%d"), *call("ls", '{"a": "é\\n"}'), Text('"%s"\u2028\n')]


def generated(seed):
    chance, events = random.Random(seed), []
    for index in range(chance.randrange(1, 9)):
        words = chance.choice([" a", "\n\n", "𠮷", '"\\', "%b", "data: x"])
        arguments = chance.choice(["{}", json.dumps({"k": words}, ensure_ascii=False)])
        events += chance.choice([[Text(words)], [Reasoning(words)], call("ls", arguments, index)])
    return events


def validate(api, data):
    for payload in payloads(data):
        if payload.get("type") != "ping":
            EVENT[api].validate_python(payload)


@every_api
@pytest.mark.parametrize("events", [TURN, *map(generated, range(12))])
def test_a_reply_is_valid_and_reads_back_as_the_same_turn_whole_and_streamed(api, events):
    blocks = fold(events)
    calls = tuple(Call(b.id, b.name, b.arguments) for b in blocks if isinstance(b, Call))
    ending = "calls" if calls else "stop"
    data, answer = stream(begin(api), events, ending), whole(begin(api), events, ending)
    validate(api, data)
    assert WHOLE[api].model_validate(answer).model == "served"
    for reply in (answer, accumulate(api, data)):
        _, turn, _ = conversation(api, [USER, *returned(api, reply), USER]).messages
        assert turn.text == "".join(block.text for block in blocks if isinstance(block, Text))
        assert turn.reasoning == "".join(block.text for block in blocks if isinstance(block, Reasoning))
        assert turn.calls == calls
        signed = calls or api == "responses" or (api == "messages" and turn.reasoning)
        assert turn.handle == (HANDLE if signed else None)
        assert len(turn.parts) <= 1


@every_api
def test_each_reply_has_a_new_id_that_does_not_reveal_its_handle(api):
    ids = {whole(begin(api), TURN)["id"] for _ in range(3)}
    assert len(ids) == 3
    assert all(re.fullmatch(r"[\w-]+", id) and HANDLE[2:] not in id for id in ids)


@every_api
def test_cached_tokens_are_counted_as_each_api_counts_them(api):
    exchange = begin(api, stream_options={"include_usage": True})
    for usage in (whole(begin(api), TURN)["usage"], accumulate(api, stream(exchange, TURN))["usage"]):
        if api == "messages":
            counts = usage["input_tokens"], usage["cache_read_input_tokens"], usage["output_tokens"]
            assert counts == (100, 900, 30)
        else:
            given, made = ("prompt", "completion") if api == "chat" else ("input", "output")
            assert (usage[f"{given}_tokens"], usage[f"{made}_tokens"], usage["total_tokens"]) == (
                1000,
                30,
                1030,
            )
            assert usage[f"{given}_tokens_details"]["cached_tokens"] == 900
            assert usage[f"{made}_tokens_details"]["reasoning_tokens"] == 10


@every_api
@pytest.mark.parametrize("sent", [1, 2])
def test_a_call_cut_by_the_limit_is_never_finished(api, sent):
    events = [Text("So"), *call("rm", '{"path": "build/cache"}')[:sent]]
    answer, data = whole(begin(api), events, "length"), stream(begin(api), events, "length")
    validate(api, data)
    assert '"rm"' not in json.dumps(answer)
    found = payloads(data)
    if api == "chat":
        assert answer["choices"][0]["finish_reason"] == found[-1]["choices"][0]["finish_reason"] == "length"
        calls = [c for chunk in found for c in chunk["choices"][0]["delta"].get("tool_calls", ())]
        assert [c["function"]["arguments"] for c in calls] == ['{"path": "build/cache"'][: sent - 1]
    elif api == "messages":
        assert answer["stop_reason"] == found[-2]["delta"]["stop_reason"] == "max_tokens"
        assert [event["index"] for event in found if event["type"] == "content_block_stop"] == [0]
    else:
        done = [event["item"] for event in found if event["type"] == "response.output_item.done"]
        assert done == found[-1]["response"]["output"] == answer["output"]
        assert found[-1]["type"] == "response.incomplete"
        assert answer["incomplete_details"] == {"reason": "max_output_tokens"}


@every_api
@pytest.mark.parametrize("sent", range(len(TURN) + 1))
def test_a_failure_at_any_point_raises_in_the_sdk_and_finishes_no_open_call(api, sent):
    data = stream(begin(api), TURN[:sent], error=MalformedReply("malformed tool call"))
    with pytest.raises((openai.APIError, anthropic.APIError), match="Internal server error"):
        accumulate(api, data)
    found = payloads(data)
    stopped = [e for e in found if e.get("type") == "content_block_stop" and e["index"] == 3]
    done = [e for e in found if e.get("type") == "response.output_item.done" and e["output_index"] == 3]
    assert len(stopped + done) == (api != "chat" and sent >= 7)


def test_a_chat_failure_is_a_server_error_and_then_done():
    data = stream(begin("chat"), [Text("So")], error=EngineError("the engine went away"))
    error = payloads(data)[-1]["error"]
    assert error["type"] == error["code"] == "server_error"
    assert data.endswith(b"data: [DONE]\n\n")


def test_a_messages_failure_is_a_tool_use_ending_without_a_call_and_then_an_error():
    *_, stop, delta, error, last = payloads(
        stream(begin("messages"), [Text("So")], error=EngineError("gone"))
    )
    assert (stop["type"], last["type"]) == ("content_block_stop", "message_stop")
    assert (delta["delta"]["stop_reason"], error["error"]["type"]) == ("tool_use", "api_error")
    assert (
        payloads(stream(begin("messages"), [], error=Overloaded("busy")))[-1]["error"]["type"]
        == "overloaded_error"
    )


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (MalformedReply("malformed tool call"), "server_error"),
        (ContextOverflow(9, 8), "context_length_exceeded"),
        (Overloaded("busy"), "rate_limit_exceeded"),
    ],
)
def test_a_responses_failure_is_an_error_in_both_forms_and_leaves_codex_no_item(error, code):
    found = payloads(stream(begin("responses"), [Text("So")], error=error))
    *_, event, failed = found
    assert (event["type"], failed["type"]) == ("error", "response.failed")
    assert event["code"] == event["error"]["code"] == failed["response"]["error"]["code"] == code
    assert event["message"] == event["error"]["message"] == error.message
    assert not any(each["type"].endswith(".done") for each in found)


@every_api
def test_an_overflow_has_the_code_and_wording_that_make_agents_compact(api):
    error = json.loads(APIS[api].error_body(ContextOverflow(9, 8)))["error"]
    assert (error["type"], error["code"]) == ("invalid_request_error", "context_length_exceeded")
    assert error["message"] == "prompt is too long: 9 tokens > 8 maximum"


def test_a_messages_error_has_the_type_of_its_status():
    errors = Unauthorized("no key"), Overloaded("busy"), EngineError("gone")
    kinds = [json.loads(APIS["messages"].error_body(error))["error"]["type"] for error in errors]
    assert kinds == ["authentication_error", "rate_limit_error", "api_error"]


def test_the_list_of_models_suits_both_sdks_and_codex():
    body = model_list("open/model", 32768, vision=False)
    for api in ("chat", "messages"):
        listed = sdk(api, body, media_type="application/json").models.list()
        assert [model.id for model in listed] == ["open/model"]
    entry = json.loads(model_entry("open/model", 32768, vision=False))
    assert Model.model_validate(entry).id == "open/model"
    assert ModelInfo.model_validate(entry).max_input_tokens == 32768
    [codex] = json.loads(body)["models"]
    assert (codex["context_window"], codex["input_modalities"]) == (32768, ["text"])
    assert codex["apply_patch_tool_type"] == "freeform"
    assert "*** Begin Patch" in codex["base_instructions"]
