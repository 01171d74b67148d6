"""What engines' quirks come to for a client, through the whole gateway."""

import itertools
import logging
import random

import pytest

from tests.agents import AGENTS, ChatAgent
from tests.engines.harness import SERVERS
from tests.rig import HELLO, encode, gateway, model, said, says, scripted, spell
from tests.scripted.engine import Cut, Fail, Refuse
from tests.scripted.llama_server import ScriptedLlamaServer

TEXT = "a🦜b鑫c 𠮷龘뷁 क्ष"
KEY = "sk-of-the-engine"


def in_fragments(family, text, chance):
    """As a model might sample it, with tokens taken apart into their bytes at random."""
    vocabulary = model(family).vocabulary
    ids = []
    for id in encode(family, text):
        whole = id in vocabulary.spellings or chance.random() < 0.5
        ids += [id] if whole else [vocabulary.ordinary_id(bytes([byte])) for byte in vocabulary[id]]
    return ids


@pytest.mark.parametrize("kind", AGENTS)
@pytest.mark.parametrize("family", ["qwen", "deepseek-v4"])
async def test_split_characters_from_llama_server_are_right_in_the_reply_and_the_replay(family, kind):
    chance = random.Random(1)
    async with scripted(family, ScriptedLlamaServer) as server, gateway(family, [server]) as rig:
        agent = kind(rig)
        agent.user("Begin.")
        for number in range(6):
            agent.stream = bool(number % 2)
            reply = says(family, TEXT, ("shell", {"cmd": TEXT}), reasoning=TEXT)
            server.reply(*in_fragments(family, reply, chance))
            known = len(agent.history)
            await agent.step()
            turn = str(agent.history[known:])  # in which Responses has the reasoning twice
            assert turn.count(TEXT) == 3 + (agent.api == "responses") and "\ufffd" not in turn
            if number:
                before, after = server.requests[-2:]
                assert agent.prefix == "extends"
                assert spell(family, after.prompt).startswith(spell(family, before.prompt + before.output))
            agent.results("ok")


async def test_bytes_that_llama_server_replaced_are_replayed_as_the_client_saw_them():
    half = model("qwen").vocabulary.ordinary_id(b"\xf0")
    async with scripted("qwen", ScriptedLlamaServer) as server, gateway("qwen", [server]) as rig:
        agent = ChatAgent(rig)
        for _ in range(2):
            agent.user("Go on.")
            server.reply(says("qwen", thinking=False), "a", half, "b", half)
            await agent.step()
    assert agent.history[1]["content"] == "a\ufffdb"
    assert "a\ufffdb«<|im_end|>»" in spell("qwen", server.requests[1].prompt)


async def test_a_limit_inside_a_character_on_llama_server_leaves_no_fragment():
    vocabulary = model("qwen").vocabulary
    async with scripted("qwen", ScriptedLlamaServer) as server, gateway("qwen", [server]) as rig:
        server.reply(*[vocabulary.ordinary_id(bytes([byte])) for byte in "鑫🦜".encode()])
        reply = await rig.chat(max_tokens=5)
    assert (reply.content, reply.finish) == ("鑫", "length")


@pytest.mark.parametrize("name", ["sglang", "vllm-scale-out"])
async def test_images_go_inline_and_the_conversation_keeps_its_prefix_and_replica(name):
    family, urls = "minimax-m3", ["data:image/png;base64,b25l", "data:image/jpeg;base64,dHdv"]
    one, two = ([{"type": "image_url", "image_url": {"url": url}}] for url in urls)
    async with (
        scripted(family, SERVERS[name], vision=True) as first,
        scripted(family, SERVERS[name], vision=True) as second,
        gateway(family, [first, second]) as rig,
    ):
        agent = ChatAgent(rig)
        for content in "Hello", one, "And?", two:
            agent.user(content)
            rig.model_writes(says(family, "Yes."), odd=random.Random(1))
            await agent.step()
        requests = first.requests or second.requests
        assert [request.images for request in requests] == [[], urls[:1], urls[:1], urls]
        for before, after in itertools.pairwise(requests):
            assert after.cached == len(before.prompt + before.output) - 1

        for url in first.url + "/cat.png", "file:///cat.png", "cat.png":
            picture = {"type": "image_url", "image_url": {"url": url}}
            answer = await rig.post("chat", {"messages": [{"role": "user", "content": [picture]}]})
            assert answer.status == 400 and "inline" in answer.text
        assert len(first.requests + second.requests) == 4


@pytest.mark.parametrize("name", ["sglang", "vllm", "llama-server"])
async def test_the_engines_key_shows_in_no_reply_log_or_metric(name, caplog):
    caplog.set_level(logging.DEBUG)
    echo = f"no quota for {KEY}"
    async with (
        scripted("qwen", SERVERS[name], key=KEY) as first,
        scripted("qwen", SERVERS[name], key=KEY) as second,
        gateway("qwen", [first, second], engine_key=KEY) as rig,
    ):
        assert (await rig.chat(max_tokens=1)).error is None
        answers = []
        for steps in (
            [Refuse(400, echo)],
            [Refuse(500, echo)],
            ["Hi", Fail(500, echo)],
            [Refuse(401)],
            [Cut()],
        ):
            first.script = second.script = lambda request, steps=steps: steps
            answers.append(await rig.post("chat", {"messages": HELLO, "stream": True}))
            assert said(answers[-1]).error
        answers += [await rig.request("GET", path) for path in ("/metrics", "/health", "/v1/models")]
    assert "no quota for ***" in caplog.text
    assert KEY not in caplog.text + str(answers)
