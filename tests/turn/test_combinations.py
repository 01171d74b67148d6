"""Controls that are simple alone, used together and cut at every token."""

import re

import pytest

from tests.rig import HELLO, TOOLS, encode, running, said, says, spell, tool
from tests.turn.test_steering import JSON_ANSWER, LS, both_modes, cut_off, every_format


async def with_ids(rig, **fields):
    """A reply, and its ids as the client was given them."""
    answer = await rig.post("chat", {"messages": HELLO, "return_token_ids": True, "logprobs": True, **fields})
    chunks = answer.events if fields["stream"] else [answer.json]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    ids = [id for choice in choices for id in choice.get("token_ids") or ()]
    assert len(ids) == sum(len(choice["logprobs"]["content"]) for choice in choices if choice.get("logprobs"))
    return said(answer), ids


@every_format
@pytest.mark.parametrize(("choice", "text"), [("auto", "Look #"), ("required", "")])
async def test_at_any_token_limit_a_resampled_turn_is_the_same_streamed_and_whole(family, choice, text):
    good = says(family, text, LS)
    tools = [tool("shell", strict=True, cmd={"type": "string"})]
    async with running(family) as rig:
        for limit in range(1, 400):
            results = []
            for stream in False, True:
                rig.model_writes(cut_off(good), good)
                fields = {"tools": tools, "tool_choice": choice, "stop": "##", "max_tokens": limit}
                reply, ids = await with_ids(rig, stream=stream, **fields)
                results.append((reply.reasoning, reply.content, reply.calls, reply.finish, ids))
            assert results[0] == results[1], limit
            if reply.finish != "length":
                break
            assert reply.calls == ()
    assert (reply.reasoning, reply.content, reply.parsed_calls) == ("Let me think.", text, [LS])


@every_format
async def test_a_budget_of_nothing_leaves_no_room_for_reasoning(family):
    async with running(family) as rig:
        rig.engine.reply("Four.")
        reply = await rig.chat(thinking_token_budget=0)
    (request,) = rig.engine.requests
    assert (reply.reasoning, reply.content) == ("", "Four.")
    assert re.search("(</(mm:)?think>»|response«<.sep.>»)\n*$", spell(family, request.prompt))


@both_modes
async def test_text_that_could_have_become_a_stop_string_is_a_part_of_the_answer(stream):
    async with running() as rig:
        rig.model_writes(says(rig.family, '{"n": 4}'))
        valid = await rig.chat(response_format=JSON_ANSWER, stop="}\n\n", stream=stream)
        rig.model_writes(says(rig.family, "#", LS))
        ended = await rig.chat(stop="##", stream=stream)
    assert (valid.content, valid.finish) == ('{"n": 4}', "stop")
    assert (ended.content, ended.finish) == ("#", "stop")


@both_modes
async def test_the_ids_spell_the_reply_after_a_blank_and_a_forbidden_call(stream):
    async with running() as rig:
        rig.engine.reply(*encode(rig.family, says(rig.family, "\t", LS)))
        rig.engine.reply("Four.")
        reply, ids = await with_ids(rig, tools=TOOLS, tool_choice="none", stream=stream)
    assert reply.content.strip() == "Four."
    assert spell(rig.family, ids[:-1]) == says(rig.family, reply.content)
