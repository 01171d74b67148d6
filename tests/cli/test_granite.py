"""The main job on a real model: `sideband serve` with no options, and the `openai` SDK."""

import json

import openai
import pytest

from tests.command import serving
from tests.test_docs import example, output_of

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "The weather in a city.",
            "parameters": PARAMETERS,
        },
    }
]


@pytest.fixture(scope="module")
def client():
    with (
        serving() as process,
        openai.OpenAI(base_url=process.url + "/v1", api_key="none", max_retries=0) as client,
    ):
        yield client


def ask(client, messages, **fields):
    options = {"temperature": 0, "max_tokens": 80, "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(model="any", messages=messages, **options, **fields) as stream:
        return stream.get_final_completion()


def user(text):
    return [{"role": "user", "content": text}]


def test_a_streamed_tool_loop_recomputes_only_its_tail(client):
    messages = user("What is the weather in Oslo?")
    first = ask(client, messages, tools=TOOLS)
    (call,) = first.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    messages += (
        first.choices[0].message,
        {"role": "tool", "tool_call_id": call.id, "content": "17 degrees and sunny"},
    )
    second = ask(client, messages, tools=TOOLS)
    assert "17" in second.choices[0].message.content
    # All that the first turn read and wrote, but for its stop id, which the model never read.
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "get_weather"}}])
def test_a_call_is_forced_where_the_model_would_only_talk(client, choice):
    message = ask(client, user("Greetings from Oslo!"), tools=TOOLS, tool_choice=choice).choices[0].message
    assert message.tool_calls[0].function.name == "get_weather"
    assert isinstance(json.loads(message.tool_calls[0].function.arguments), dict)


def test_an_answer_fits_its_schema(client):
    schema = PARAMETERS | {"additionalProperties": False}
    answer_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}
    answer = ask(client, user("What is the capital of France?"), response_format=answer_format)
    assert json.loads(answer.choices[0].message.content) == {"city": "Paris"}


def test_the_readmes_example_gets_an_answer_from_the_cache(client):
    output = output_of(example("README.md").replace("http://127.0.0.1:8000/v1", str(client.base_url)))
    assert "17" in output
    assert int(output.split()[-3]) > 0
