"""What all three APIs read alike."""

import base64
import json
import random

import pytest

from sideband.apis import APIS
from sideband.apis.tools import MAX_TOOLS
from sideband.apis.wire import MAX_NESTING, readings
from sideband.conversation import AnswerFormat, Call, Conversation, Image, Message, Sampling, Tool
from sideband.errors import BadRequest
from tests.apis.drive import PNG, PNG_URL, USER, conversation, history_field, read, read_bytes
from tests.families import DATA

every_api = pytest.mark.parametrize("api", APIS)
SCHEMA = {"type": "object", "properties": {"why": {"type": "string"}, "n": {"type": "number"}}}
PATHS = {"/v1/chat/completions": "chat", "/v1/messages": "messages", "/v1/responses": "responses"}


def captured():
    for file in sorted((DATA / "requests").glob("*/*.json")):
        request = json.loads(file.read_bytes())
        if request["method"] == "POST":
            api = next(api for path, api in PATHS.items() if request["path"].startswith(path))
            yield pytest.param(api, request["body"], id=f"{file.parent.name}/{file.stem}")


def tool(api, name="look", schema=SCHEMA, **more):
    if api == "messages":
        return {"name": name, "description": "Looks.", "input_schema": schema, **more}
    function = {"name": name, "description": "Looks.", "parameters": schema, **more}
    return {"type": "function", **({"function": function} if api == "chat" else function)}


def named(api, name):
    if api == "chat":
        return {"type": "function", "function": {"name": name}}
    return {"type": "tool" if api == "messages" else "function", "name": name}


def picture(api, url):
    if api == "chat":
        return {"type": "image_url", "image_url": {"url": url}}
    if api == "responses":
        return {"type": "input_image", "image_url": url}
    head, _, data = url.partition(";base64,")
    inline = {"type": "base64", "media_type": head.removeprefix("data:"), "data": data}
    return {"type": "image", "source": inline if data else {"type": "url", "url": url}}


def text(api, words):
    return {"type": "input_text" if api == "responses" else "text", "text": words}


def loop(api, arguments='{"why": "é", "n": 2.0}'):
    """A turn that thinks, speaks and calls, and a failed result with a screenshot."""
    result = [text(api, "no" if api == "messages" else "Error: no"), picture(api, PNG_URL)]
    if api == "chat":
        calls = [{"id": "c1", "type": "function", "function": {"name": "look", "arguments": arguments}}]
        turn = {"role": "assistant", "content": " So. ", "reasoning_content": "\nHm", "tool_calls": calls}
        return [turn, {"role": "tool", "tool_call_id": "c1", "content": result}]
    if api == "responses":
        return [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "\nHm"}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": " So. "}]},
            {"type": "function_call", "call_id": "c1", "name": "look", "arguments": arguments},
            {"type": "function_call_output", "call_id": "c1", "output": result},
        ]
    use = {"type": "tool_use", "id": "c1", "name": "look", "input": json.loads(arguments)}
    blocks = [{"type": "thinking", "thinking": "\nHm", "signature": ""}, text(api, " So. "), use]
    failure = {"type": "tool_result", "tool_use_id": "c1", "is_error": True, "content": result}
    return [{"role": "assistant", "content": blocks}, {"role": "user", "content": [failure]}]


def full_body(api):
    answer = {"type": "json_schema", "schema": SCHEMA}
    own = {
        "chat": {"reasoning_effort": "low", "response_format": {**answer, "json_schema": {"schema": SCHEMA}}},
        "messages": {"system": "Be brief.", "output_config": {"effort": "low", "format": answer}},
        "responses": {
            "instructions": "Be brief.",
            "reasoning": {"effort": "low"},
            "text": {"format": answer},
        },
    }[api]
    system = [{"role": "system", "content": "Be brief."}] if api == "chat" else []
    history = [*system, USER, *loop(api), {"role": "system", "content": "Late."}]
    tools = [tool(api, strict=True)]
    return {history_field(api): history, "tools": tools, "tool_choice": named(api, "look"), **own}


def refusal(api, messages=(USER,), **fields):
    with pytest.raises(BadRequest) as caught:
        read(api, messages, **fields)
    assert caught.value.message.startswith(caught.value.param)
    return caught.value


def nested(levels):
    return json.loads('{"a":' * levels + "1" + "}" * levels)


@pytest.mark.parametrize(("api", "body"), list(captured()))
def test_a_captured_request_reads_and_pairs_each_result_with_its_call(api, body):
    exchange = read_bytes(api, json.dumps(body).encode())
    messages = exchange.request.conversation.messages
    assert (exchange.model, exchange.stream) == (body["model"], body.get("stream", False))
    assert any(message.role == "user" and message.text for message in messages)
    results = sorted(message.call_id for message in messages if message.role == "tool")
    assert results == sorted(call.id for message in messages for call in message.calls)
    assert not any("billing-header" in message.text for message in messages)
    assert not any("Summary." in message.reasoning for message in messages if "include" in body)
    assert not exchange.request.conversation.prefill


@every_api
def test_one_conversation_reads_the_same_in_every_api(api):
    found = read_bytes(api, json.dumps(full_body(api)).encode()).request.conversation
    spec = tool("chat", strict=True)
    assert found == Conversation(
        messages=(
            Message("system", ("Be brief.",)),
            Message("user", ("Hi",)),
            Message("assistant", (" So. ",), None, "\nHm", (Call("c1", "look", '{"why": "é", "n": 2.0}'),)),
            Message("tool", ("Error: no", Image(PNG_URL)), call_id="c1"),
            Message("system", ("Late.",)),
        ),
        tools=(Tool(spec),),
        tool_choice="required",
        required_tool="look",
        effort="low",
        answer_format=AnswerFormat(SCHEMA),
    )
    assert json.dumps(found.tools[0].spec) == json.dumps(spec)


@every_api
def test_unchanged_messages_and_tools_are_the_same_objects_on_the_next_turn(api):
    first = conversation(api, [USER, *loop(api)], tools=[tool(api)])
    second = conversation(api, [USER, *loop(api), USER], tools=[tool(api)])
    assert all(old is new for old, new in zip(first.messages, second.messages[:-1], strict=True))
    assert first.tools[0] is second.tools[0]
    assert 0 < readings.bytes <= readings.max_bytes


@every_api
@pytest.mark.parametrize("words", ["Hi", ""])
def test_a_string_and_a_list_of_one_block_are_the_same(api, words):
    as_list = conversation(api, [{"role": "user", "content": [text(api, words)]}])
    assert as_list == conversation(api, [{"role": "user", "content": words}])
    assert as_list.messages[0].parts == ((words,) if words else ())


@every_api
def test_what_was_not_said_stays_unsaid(api):
    nulls = dict.fromkeys(["tools", "tool_choice", "temperature", "thinking", "stream", "system", "audio"])
    assert conversation(api, unknown={"x": 1}, **nulls) == Conversation((Message("user", ("Hi",)),))
    assert conversation(api, tools=[]).tools == ()


@every_api
def test_the_billing_line_is_dropped_from_system_text_only(api):
    line = "x-anthropic-billing-header: cc_version=2.1;"
    system = {"role": "system", "content": [text(api, line), text(api, f"{line}\nBe brief.")]}
    messages = conversation(api, [system, {"role": "user", "content": line}]).messages
    assert [message.parts for message in messages] == [("Be brief.",), (line,)]


@every_api
def test_a_lone_surrogate_or_a_bom_does_not_block_a_request(api):
    body = {history_field(api): [{"role": "user", "content": "a\ud83d \\ud83d 😀"}], "other": "\udc00"}
    found = read_bytes(api, b"\xef\xbb\xbf" + json.dumps(body).encode()).request.conversation
    assert found.messages[0].text == "a\ufffd \\ud83d 😀"


@every_api
@pytest.mark.parametrize("url", ["http://127.0.0.1/a.png", "file:///tmp/a.png", "a.png"])
def test_an_image_that_would_have_to_be_fetched_is_refused(api, url):
    error = refusal(api, [USER, {"role": "user", "content": [picture(api, url)]}])
    assert error.param.startswith(f"{history_field(api)}[1].content[0].")
    assert "inline" in error.message


@every_api
@pytest.mark.parametrize("data", ["a b!", "abc", "ab=c", "====", "abcé"])
def test_an_image_must_be_base64(api, data):
    content = [picture(api, PNG_URL.replace(PNG, data))]
    assert "base64" in refusal(api, [{"role": "user", "content": content}]).message


@every_api
def test_a_text_document_becomes_text_and_a_pdf_is_refused(api):
    def document(media_type):
        data = base64.b64encode("café".encode()).decode()
        file = {"filename": "a.txt", "file_data": f"data:{media_type};base64,{data}"}
        source = {"type": "base64", "media_type": media_type, "data": data}
        block = {
            "chat": {"type": "file", "file": file},
            "responses": {"type": "input_file", **file},
            "messages": {"type": "document", "title": "a.txt", "source": source},
        }[api]
        return [{"role": "user", "content": [block]}]

    assert conversation(api, document("text/plain")).messages[0].parts == ("a.txt\n\ncafé",)
    assert "application/pdf" in refusal(api, document("application/pdf")).message


@every_api
@pytest.mark.parametrize(
    ("message", "path"),
    [
        ({"role": "user", "content": [{"type": "input_audio"}]}, ".content[0].type"),
        ({"role": "user", "content": [{"type": "text"}]}, ".content[0].text"),
        ({"role": "user", "content": 3}, ".content"),
        ({"role": "function", "content": ""}, ".role"),
        ({"content": ""}, ".role"),
        (7, ""),
    ],
)
def test_an_error_names_the_full_path(api, message, path):
    assert refusal(api, [USER, message]).param == f"{history_field(api)}[1]{path}"


@every_api
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", -0.1),
        ("temperature", "1"),
        ("top_p", 1.5),
        ("top_k", -2),
        ("min_p", 2),
        ("presence_penalty", 3),
        ("repetition_penalty", 0),
        ("seed", 2**64),
        ("logit_bias", {"a": 1}),
        ("logit_bias", {"1": 101}),
        ("tools", {}),
        ("chat_template_kwargs", []),
    ],
)
def test_a_value_out_of_range_is_refused_by_name(api, field, value):
    assert refusal(api, **{field: value}).param == field


@every_api
def test_sampling_values_are_passed_on(api):
    request = read(api, temperature=0, top_k=-1, seed=7, logit_bias={"5": -100}).request
    assert request.sampling == Sampling(temperature=0, top_k=0, seed=7, logit_bias={5: -100})
    assert read(api, top_p=0).request.sampling == Sampling(top_k=1)


@every_api
def test_a_forced_call_needs_its_tool(api):
    assert refusal(api, tools=[tool(api)], tool_choice=named(api, "other")).param == "tool_choice"
    required = {"type": "any"} if api == "messages" else "required"
    assert refusal(api, tools=[], tool_choice=required).param == "tool_choice"


@every_api
def test_the_number_of_tools_is_limited(api):
    tools = [tool(api, f"t{n}", {}) for n in range(MAX_TOOLS + 1)]
    assert len(conversation(api, tools=tools[1:]).tools) == MAX_TOOLS
    assert refusal(api, tools=tools).param == "tools"


@every_api
def test_nesting_is_limited_but_brackets_in_text_are_text(api):
    assert conversation(api, tools=[tool(api, schema=nested(MAX_NESTING - 3))]).tools
    assert refusal(api, tools=[tool(api, schema=nested(MAX_NESTING))]).param == "tools"
    assert "nested" in refusal(api, loop(api, json.dumps(nested(MAX_NESTING + 1)))).message
    assert refusal(api, chat_template_kwargs=nested(MAX_NESTING + 1)).param == "chat_template_kwargs"
    words = '\\"' + "[" * 500 + "]" * 500 + "\\"
    assert conversation(api, [{"role": "user", "content": words}]).messages[0].text == words


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("arguments", ['{"q":"ab', "", "[1]", '{"a":' + "[" * 5000])
def test_broken_arguments_in_the_history_are_kept_as_written(api, arguments):
    assert conversation(api, loop(api, arguments)).messages[0].calls[0].arguments == arguments


@every_api
@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"{}", b"\xff", b'{"x":' + b"[" * 99999 + b"]" * 99999 + b"}"], ids=len
)
def test_a_body_that_is_no_request_is_refused(api, body):
    with pytest.raises(BadRequest):
        read_bytes(api, body)


@every_api
def test_any_damaged_request_is_read_or_refused(api):
    chance = random.Random(1)
    values = [None, 0, -1, 1.5, True, "", "text", "\ud800", [], [None], [{}], {}, {"type": "text"}]
    refused = 0
    for _ in range(1500):
        node = body = json.loads(json.dumps(full_body(api)))
        while True:
            key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not isinstance(node[key], dict | list) or chance.random() < 0.2:
                break
            node = node[key]
        node[key] = chance.choice(values)
        try:
            read_bytes(api, json.dumps(body).encode())
        except BadRequest as error:
            assert error.param
            refused += 1
    assert 0 < refused < 1500


@every_api
def test_results_alone_are_read_as_such(api):
    assert [message.role for message in conversation(api, loop(api)[-1:]).messages] == ["tool"]
