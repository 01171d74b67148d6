"""Real clients' traffic and the official SDKs, through the whole gateway."""

import json

import agents
import anthropic
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from tests import families
from tests.agents import MessagesAgent
from tests.rig import HELLO, TOOLS, encode, running, says, spell

CAPTURED = sorted((families.DATA / "requests").glob("*/*.json"))
TYPES = {
    "/v1/chat/completions": (ChatCompletion, ChatCompletionChunk),
    "/v1/responses": (Response, ResponseStreamEvent),
    "/v1/messages": (Message, RawMessageStreamEvent),
}
ADAPTERS = {path: [pydantic.TypeAdapter(kind) for kind in kinds] for path, kinds in TYPES.items()}
LS = ("shell", {"cmd": "ls é"})


def example(schema):
    return dict.fromkeys(schema["properties"], "Captured")


@pytest.mark.parametrize("family", families.FAMILIES)
async def test_every_captured_request_gets_its_answer(family):
    turn = says(family, "Captured.")

    def script(request):
        if request.schema:
            return [json.dumps(example(request.schema))]
        opened = turn.startswith("«") and not spell(family, request.prompt[-4:]).endswith(
            ("ai\n", "assistant\n")
        )
        return ["Captured."] if opened else encode(family, turn)

    async with running(family, {"vision": True}) as rig:
        rig.engine.script = script
        for file in CAPTURED:
            captured = json.loads(file.read_text())
            path, name = captured["path"].partition("?")[0], f"{file.parent.name}/{file.name}"
            answer = await rig.request(captured["method"], captured["path"], captured.get("body") or None)
            expected = 426 if name == "codex-websocket/01.json" else 200
            assert answer.status == expected, (name, answer.text)
            if path in TYPES and expected == 200:
                whole, streamed = ADAPTERS[path]
                if captured["body"].get("stream"):
                    [
                        streamed.validate_python(event)
                        for event in answer.events
                        if event.get("type") != "ping"
                    ]
                else:
                    whole.validate_python(answer.json)
                assert "Capt" in answer.text, name
                assert "server_error" not in answer.text, name


def script_a_loop(rig):
    for turn in says(rig.family, "Looking.", LS), says(rig.family, "One file."):
        rig.engine.reply(*encode(rig.family, turn))


def assert_the_loop_extended(rig):
    first, second = rig.engine.requests
    assert second.prompt[: len(first.prompt) + len(first.output)] == first.prompt + first.output
    assert "a.txt" in spell(rig.family, second.prompt)


async def test_the_openai_sdk_completes_a_chat_loop():
    async with running() as rig, openai.AsyncOpenAI(base_url=rig.url + "/v1", api_key="none") as client:
        script_a_loop(rig)
        tools = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
        async with client.chat.completions.stream(model="any", messages=HELLO, tools=tools) as stream:
            message = (await stream.get_final_completion()).choices[0].message
        (call,) = message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": "a.txt"}
        final = await client.chat.completions.create(
            model="any", messages=[*HELLO, message, result], tools=tools
        )
    assert (call.function.name, call.function.parsed_arguments) == LS
    assert final.choices[0].message.content == "One file."
    assert final.usage.prompt_tokens_details.cached_tokens > 0
    assert_the_loop_extended(rig)


async def test_the_openai_sdk_completes_a_stored_responses_loop():
    tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
    async with running() as rig, openai.AsyncOpenAI(base_url=rig.url + "/v1", api_key="none") as client:
        script_a_loop(rig)
        async with client.responses.stream(model="any", input="Hello", tools=tools) as stream:
            first = await stream.get_final_response()
        result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "a.txt"}
        final = await client.responses.create(
            model="any", input=[result], tools=tools, previous_response_id=first.id
        )
    assert final.output_text == "One file."
    assert_the_loop_extended(rig)


async def test_the_anthropic_sdk_completes_a_loop():
    async with running() as rig, anthropic.AsyncAnthropic(base_url=rig.url, api_key="none") as client:
        script_a_loop(rig)
        fields = {"model": "any", "max_tokens": 1000, "tools": MessagesAgent(rig).body()["tools"]}
        async with client.messages.stream(messages=HELLO, **fields) as stream:
            first = await stream.get_final_message()
        result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "a.txt"}
        history = [
            *HELLO,
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": [result]},
        ]
        final = await client.messages.create(messages=history, **fields)
    assert (first.stop_reason, first.content[-1].input, final.content[-1].text) == (
        "tool_use",
        LS[1],
        "One file.",
    )
    second = rig.engine.requests[1]
    assert (final.usage.cache_read_input_tokens, final.usage.input_tokens) == (
        second.cached,
        len(second.prompt) - second.cached,
    )
    assert_the_loop_extended(rig)


@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
async def test_the_agents_sdk_completes_a_loop(kind):
    @agents.function_tool
    def shell(cmd: str) -> str:
        return f"{cmd}: a.txt"

    agents.set_tracing_disabled(True)
    async with running() as rig, openai.AsyncOpenAI(base_url=rig.url + "/v1", api_key="none") as client:
        script_a_loop(rig)
        run = agents.Runner.run_streamed(
            agents.Agent("coder", tools=[shell], model=kind("any", client)), "Hello"
        )
        async for _ in run.stream_events():
            pass
    assert run.final_output == "One file."
    assert_the_loop_extended(rig)
