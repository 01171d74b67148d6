"""Rendering only a conversation's tail gives what rendering all of it gives."""

import json
import random

import pytest

from sideband.codec.assembler import Assembler, Sampled
from sideband.codec.ids import Ids
from sideband.conversation import Call, Conversation, Image, Message, Tool
from sideband.events import Reasoning, Text, fold
from tests import families
from tests.rig import STRING, TOOLS, encode, model, says, thinks, tool

every_family = pytest.mark.parametrize("family", families.FAMILIES)
WORDS = [
    "alpha",
    " ",
    "\n",
    "é",
    "𠮷",
    "<",
    "</",
    '"',
    "\\",
    "&amp;",
    "<think>",
    "<|im_end|>",
    "true",
    "007",
    "{}",
]


def words(rng):
    return "".join(rng.choices(WORDS, k=rng.randint(0, 6)))


def next_messages(rng, number):
    """An assistant turn and what follows it, odd histories included."""
    calls = tuple(
        Call(f"c{number}-{n}", "shell", json.dumps({"cmd": words(rng)})) for n in range(rng.randint(0, 2))
    )
    messages = [Message("assistant", (words(rng),), reasoning=words(rng), calls=calls)]
    for call in rng.sample(calls, len(calls)):
        loaded = (Tool(tool(f"late{number}", x=STRING)),) if rng.random() < 0.1 else ()
        messages.append(Message("tool", (words(rng),), call_id=call.id, tools=loaded))
    for role in rng.choices(["user", "system", "developer"], k=rng.choice([0, 0, 1, 2])):
        picture = (Image("data:image/png;base64,AA=="),) if rng.random() < 0.2 else ()
        messages.append(Message(role, (words(rng), *picture)))
    return messages


@every_family
@pytest.mark.parametrize("seed", range(6))
def test_a_warm_render_equals_a_full_one(family, seed):
    rng = random.Random(seed)
    settings = {
        "tools": rng.choice([None, tuple(map(Tool, TOOLS))]),
        "thinking": rng.choice([None, True, False]),
    }
    messages = [Message("system", (words(rng),))] * rng.randint(0, 2) + [Message("user", (words(rng),))]
    warm, plain, sampled = Assembler(model(family)), Assembler(model(family)), {}
    for number in range(1, 16):
        conversation = Conversation(tuple(messages), **settings)
        prompt, cold = warm.build(warm.draft(conversation, b""), sampled), Assembler(model(family))
        assert prompt.ids == cold.build(cold.draft(conversation, b""), sampled).ids
        assert plain.render(conversation).ids == Assembler(model(family)).render(conversation).ids
        messages += (turn := next_messages(rng, number))
        if rng.random() < 0.8:
            ids = Ids.join([prompt.header, Ids.of(encode(family, f"sampled {number}", rng))])
            sampled[number] = Sampled(prompt.blocks[-1].digest, ids, bool(turn[0].reasoning))


@every_family
def test_a_warm_turn_renders_and_tokenises_only_its_tail(family, monkeypatch):
    def step(number):
        call = Call(f"c{number}", "shell", "{}")
        return Message("assistant", calls=(call,)), Message("tool", (f"result {number}.",), call_id=call.id)

    assembler, tools = Assembler(model(family)), tuple(map(Tool, TOOLS))
    messages = (Message("user", ("Begin.",)), *(message for number in range(20) for message in step(number)))
    assembler.render(Conversation(messages, tools))
    scripts, texts, renderer, vocabulary = [], [], model(family).renderer, model(family).vocabulary
    render, encode_text = renderer.render, vocabulary.encode
    monkeypatch.setattr(renderer, "render", lambda script: scripts.append(script) or render(script))
    monkeypatch.setattr(vocabulary, "encode", lambda text: texts.append(text) or encode_text(text))
    assembler.render(Conversation((*messages, *step(20)), tools))
    assert [len(script.groups) for script in scripts] == [1]
    assert len(texts) == 1
    assert "result 20." in texts[0]


@every_family
def test_any_turn_renders_and_parses_back_to_itself(family):
    rng = random.Random(family)
    prompt = Assembler(model(family)).render(
        Conversation((Message("user", ("Hello",)),), tuple(map(Tool, TOOLS)))
    )
    for _ in range(60):
        # Templates trim the edges of prose, so it has none to trim.
        text, reasoning = (f"a{words(rng)}z" for _ in range(2))
        values = [
            {"path": words(rng), "new": words(rng), "all": rng.random() < 0.5},
            {"timeout": rng.random()},
            {},
        ]
        calls = [
            rng.choice(list(zip(["edit", "shell", "shell"], values, strict=True)))
            for _ in range(rng.randint(0, 3))
        ]
        parser = prompt.new_parser()
        blocks = fold(
            parser.feed(encode(family, says(family, text, *calls, reasoning=reasoning), rng))
            + parser.finish("stop")
        )
        prose = [Reasoning(reasoning)] * thinks(family) + [Text(text)]
        assert blocks[: len(prose)] == prose
        assert [(call.name, json.loads(call.arguments)) for call in blocks[len(prose) :]] == calls
