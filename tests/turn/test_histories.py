"""Replay of histories that clients rearrange, fork or leave out."""

import copy
import random

import pytest

from sideband.conversation import Call, Message, Tool
from sideband.turn.same_turn import same_turn
from tests.agents import ChatAgent, MessagesAgent, ResponsesAgent
from tests.rig import HELLO, TOOLS, encode, running, says, spell
from tests.turn.test_replay import EDIT, LS, after_one_call, every_agent, extends, turn

PATCH = {"type": "custom", "name": "apply_patch"}
DATABASE = {"type": "namespace", "name": "db", "tools": [{"type": "function", "name": "query"}]}


@pytest.mark.parametrize("kind", [ResponsesAgent, MessagesAgent])
async def test_a_turn_with_each_result_directly_after_its_call_is_still_one_turn(kind):
    async with running() as rig:
        agent = kind(rig)
        agent.user("Begin.")
        await turn(agent, "Both.", LS, EDIT)
        if kind is ResponsesAgent:
            second = agent.history.pop()
        else:
            second = {"role": "assistant", "content": [agent.history[-1]["content"].pop()]}
        first_id, second_id = agent.pending
        agent.pending = [first_id]
        agent.results("first")
        agent.history.append(second)
        agent.pending = [second_id]
        agent.results("second")
        await turn(agent, "Done.")
    text = spell(rig.family, rig.engine.requests[-1].prompt)
    assert extends(rig)
    assert text.index("omega") < text.index("first 0") < text.index("second 0")


@pytest.mark.parametrize("calls", [(), (LS,)])
async def test_a_prefill_and_its_continuation_are_one_turn_in_two_messages(calls):
    async with running() as rig:
        agent = MessagesAgent(rig)
        agent.user("Sum?")
        agent.history.append({"role": "assistant", "content": "Tot"})
        rest = says(rig.family, "Total: 12", *calls).partition("Tot")[2]
        rig.engine.reply(*encode(rig.family, rest, random.Random(1)))
        await agent.step()
        agent.results("ok") if calls else agent.user("Sure?")
        await turn(agent, "Yes.")
    assert extends(rig)


@pytest.mark.parametrize("difference", ["tools", "arguments", "effort"])
async def test_conversations_that_differ_unseen_each_get_their_own_like_answer_back(difference):
    async with running() as rig:
        agents, answered = [ChatAgent(rig, reasoning=False) for _ in range(2)], []
        for number, agent in enumerate(agents):
            agent.tools = TOOLS[number:] if difference == "tools" else TOOLS
            agent.fields = {"reasoning_effort": ("high", "max")[number]} if difference == "effort" else {}
            agent.user("Begin.")
            if difference == "arguments":
                await turn(agent, "", ("shell", {"cmd": f"ls {number}"}))
                agent.results("ok")
            answered.append(len(rig.engine.requests))
            await turn(agent, "The same answer.", seed=number)
        for agent, request in zip(agents, answered, strict=True):
            agent.user("Go on.")
            await turn(agent, "Yes.")
            assert extends(rig, request)


@every_agent
async def test_forks_and_retries_of_a_call_turn_each_extend_their_own(kind):
    async with running() as rig:
        agent = await after_one_call(kind, rig, reasoning=False)
        forks = [copy.copy(agent) for _ in range(3)]
        for number, fork in enumerate(forks):
            fork.history = list(agent.history)
            await turn(fork, "The same.", EDIT, seed=number)
            fork.results("ok")
        for number, fork in enumerate(forks, 1):
            await turn(fork, "Done.")
            assert extends(rig, number)


async def test_a_reordered_list_of_tools_is_obeyed_and_explained():
    async with running() as rig:
        agent = await after_one_call(ChatAgent, rig)
        agent.tools = TOOLS[::-1]
        await turn(agent, "Done.")
    text = spell(rig.family, rig.engine.requests[-1].prompt)
    assert text.index("Does edit") < text.index("Does shell")
    assert agent.prefix.endswith('reason="tools changed"')


async def test_a_changing_billing_line_costs_no_prefix():
    async with running() as rig:
        agent = MessagesAgent(rig)
        for number in range(2):
            agent.system = f"x-anthropic-billing-header: cch={number};\nBe brief."
            agent.user("Go on.")
            await turn(agent, "Yes.")
    assert extends(rig)


@pytest.mark.parametrize("vision", [False, True])
async def test_a_sampled_image_placeholder_is_not_replayed_to_an_engine_that_would_bind_it(vision):
    slot = "«]<]image[>[»"
    async with running("minimax-m3", {"vision": vision}) as rig:
        agent = ChatAgent(rig)
        agent.user("Draw.")
        rig.model_writes(says(rig.family, "Here: X.").replace("X", slot))
        await agent.step()
        agent.user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,b25l"}}])
        await turn(agent, "Nice.")
    last = rig.engine.requests[-1]
    assert extends(rig) != vision
    assert (spell(rig.family, last.prompt).count(slot), len(last.images)) == (1, vision)


@pytest.mark.parametrize("declared", ["tools", "input"])
async def test_results_alone_keep_the_kinds_of_the_live_turns_tools(declared):
    calls = ("apply_patch", {"input": "a"}), ("db__query", {})
    late = {"type": "additional_tools", "tools": [PATCH, DATABASE]}
    body = {"input": HELLO, "tools": [PATCH, DATABASE]} if declared == "tools" else {"input": [late, *HELLO]}
    async with running() as rig:
        for _ in range(3):
            rig.model_writes(says(rig.family, "", *calls))
            _, patch, query = (await rig.post("responses", body)).json["output"]
            assert (patch["type"], query.get("namespace")) == ("custom_tool_call", "db")
            body = {
                "input": [{"type": f"{c['type']}_output", "call_id": c["call_id"]} for c in (patch, query)]
            }
    assert extends(rig)


async def test_instructions_beside_results_alone_replace_no_developer_message():
    async with running() as rig:
        agent = ResponsesAgent(rig, system=None)
        agent.history = [{"role": "developer", "content": "Never push."}, *HELLO]
        await turn(agent, "", LS)
        agent.history, agent.system = [], "Be brief."
        agent.results("ok")
        await turn(agent, "Done.")
    text = spell(rig.family, rig.engine.requests[-1].prompt)
    assert text.index("Be brief.") < text.index("Never push.")


@pytest.mark.parametrize(
    ("given", "returned", "same"),
    [
        ('{"cmd": "cd \'/a b\' && ls"}', '{"cmd": "ls"}', True),
        ('{"cmd": "cd /a;KEY=hunter2 && ls"}', '{"cmd": "ls"}', False),
        ('{"cmd": "cd /a && ls"}', '{"cmd": "cd /b && ls"}', False),
        ('{"new": "a \\nb\\n"}', '{"new": "a\\nb"}', True),
        ('{"new": "a"}', '{"new": "a "}', False),
        ('{"new": "  a"}', '{"new": "a"}', False),
        ('{"new": "a\\n\\nb"}', '{"new": "a\\nb"}', False),
        ('{"new": "a"}', '{"all": false, "new": "a"}', True),
        ('{"new": "a"}', '{"all": true, "new": "a"}', False),
        ('{"new": "a", "path": "b"}', '{"new": "a"}', False),
        ('{"all": true}', '{"all": 1}', False),
        ('{"n": [1e3, 2]}', '{"n": [1000, 2.0]}', True),
        ('{"n": [1, 2]}', '{"n": [2, 1]}', False),
        ('{"n": 1}', '{"n": "1"}', False),
        ('{"n": 12345678901234567890}', '{"n": 12345678901234567891}', False),
        ("{}", "{", False),
    ],
)
def test_only_what_clients_do_on_their_own_leaves_a_call_the_same(given, returned, same):
    ours, theirs = (Message("assistant", calls=(Call("c", "edit", text),)) for text in (given, returned))
    assert same_turn(theirs, ours, {"edit": Tool(TOOLS[1])}) == same
