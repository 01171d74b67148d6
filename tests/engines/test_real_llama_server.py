"""What the contract suite leaves out, against a real llama-server."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from sideband.conversation import Sampling
from tests.engines.harness import EOS, Collector, job, run, smollm, started
from tests.families import SMOLLM
from tests.rig import HELLO, gateway, said

GREEDY = Sampling(temperature=0)


def question(text):
    encode = smollm().encode
    return [1, *encode(f"user\n{text}"), EOS, *encode("\n"), 1, *encode("assistant\n")]


@pytest.fixture
async def engine(llama_server_url):
    async with started(f"llama-server={llama_server_url}") as engine:
        yield engine


@pytest.fixture
async def rig(llama_server_url):
    async with gateway(SMOLLM, [SimpleNamespace(spec=f"llama-server={llama_server_url}")]) as rig:
        yield rig


def answer_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


async def test_split_characters_stream_whole_through_the_gateway_and_their_turn_is_reused(rig):
    text = "a🦜b鑫c"
    first = await rig.chat(stream=True, temperature=0, response_format=answer_format({"const": text}))
    assert (json.loads(first.content), first.finish) == (text, "stop")
    messages = [*HELLO, {"role": "assistant", "content": first.content}, *HELLO]
    answer = await rig.post("chat", {"messages": messages, "max_tokens": 1})
    assert answer.headers["sideband-prefix"] == "extends"
    assert said(answer).usage["prompt_tokens_details"]["cached_tokens"] == first.usage["total_tokens"] - 1


async def test_overflow_and_a_schema_that_it_cannot_follow_are_explained(rig):
    too_long = await rig.chat([{"role": "user", "content": "word " * 1100}])
    assert too_long.error["code"] == "context_length_exceeded"
    looks_ahead = await rig.chat(response_format=answer_format({"type": "string", "pattern": "(?=a)b"}))
    assert "schema" in looks_ahead.error["message"]


async def test_the_next_turn_hits_the_cache(engine):
    prompt = question("What is the capital of France? Answer in one short sentence.")
    ids, first = await run(engine, job(prompt, sampling=GREEDY))
    assert ("Paris" in smollm().decode(ids), ids[-1], first.reason) == (True, EOS, "stop")
    follow_up = job(prompt + ids + question("And of Spain?"), sampling=GREEDY)
    second = await engine.generate(follow_up, Collector(limit=1))
    assert (second.reason, second.cached_tokens) == ("halted", len(prompt) + len(ids) - 1)


@pytest.mark.parametrize("prompt_tokens", [10, 900])
async def test_cancelling_frees_the_slot_in_decoding_and_in_prefill(engine, prompt_tokens):
    async def slot():
        return json.loads((await engine.call("/slots"))[1])[0]

    work = job(range(1000, 1000 + prompt_tokens), 1024 - prompt_tokens, banned_ids=frozenset([0, EOS]))
    task = asyncio.create_task(run(engine, work))
    while not (await slot())["is_processing"]:
        await asyncio.sleep(0.01)
    task.cancel()
    while (state := await slot())["is_processing"]:
        await asyncio.sleep(0.05)
    assert state["next_token"][0]["n_decoded"] < work.max_tokens


async def test_a_schema_bans_and_logprobs_are_honoured(engine):
    prompt = question("What is the capital of France?")
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    ids, _ = await run(engine, job(prompt, sampling=GREEDY, schema=schema | {"additionalProperties": False}))
    assert json.loads(smollm().decode(ids[:-1])) == {"city": "Paris"}
    free = Collector()
    await engine.generate(job(prompt, 1, sampling=GREEDY, logprobs=2), free)
    (best, _), (second, _) = free.scores[0].top
    assert free.ids == [best]
    assert (await run(engine, job(prompt, 1, sampling=GREEDY, banned_ids=frozenset([best]))))[0] == [second]


async def test_its_tokens_and_its_chat_prompt_can_be_asked_for(engine):
    assert await engine.tokenize("Hi <|im_end|> 鑫") == smollm().encode("Hi <|im_end|> 鑫")
    messages = [{"role": "user", "content": "Hi"}]
    assert await engine.chat_prompt({"messages": messages}) > len(question("Hi"))
