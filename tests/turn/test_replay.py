"""Promise 4: the next prompt extends the last, unless the client edited it or the format drops something."""

import copy
import json
import logging
import random
import sqlite3

import pytest

from tests import families
from tests.agents import AGENTS, ChatAgent, MessagesAgent, ResponsesAgent
from tests.rig import FORMATS, TOOLS, encode, gateway, running, says, scripted, spell
from tests.scripted.engine import Fail

every_agent = pytest.mark.parametrize("kind", AGENTS)
KEEPS_REASONING = ("kimi-k3", "deepseek-v4", "deepseek-v4.1", "minimax-m3", "glm", "qwen3.8", "qwen3-coder")
LS = ("shell", {"timeout": 5000.0, "cmd": "cd /project && ls é"})
EDIT = ("edit", {"new": "omega  \n", "path": "a.txt"})


def extends(rig, earlier=-2):
    """Whether the last prompt starts with an earlier one and all that was sampled after it."""
    before, after = rig.engine.requests[earlier], rig.engine.requests[-1]
    sampled = before.prompt + before.output[:-1]
    return after.prompt[: len(sampled)] == sampled


async def turn(agent, text="", *calls, seed=0, **options):
    agent.rig.model_writes(says(agent.rig.family, text, *calls, **options), odd=random.Random(seed))
    return await agent.step()


async def after_one_call(kind, rig, **options):
    agent = kind(rig, **options)
    agent.user("The secret is hunter2.")
    await turn(agent, "Looking.", LS, reasoning="Private thoughts.")
    agent.results("ok")
    return agent


@every_agent
@pytest.mark.parametrize("family", families.FAMILIES)
async def test_fifty_turns_each_extend_the_last(family, kind):
    rng = random.Random(family)
    async with running(family) as rig:
        agent = kind(rig, reasoning=rng.random() < 0.6)
        agent.user("Begin.")
        new_question = False
        for number in range(50):
            agent.stream = rng.random() < 0.5
            calls = rng.sample([LS, EDIT], rng.choice([0, 1, 1, 1, 2]))
            await turn(agent, f"Step {number}." if not calls or number % 3 else "", *calls, seed=number)
            if new_question and family not in KEEPS_REASONING:
                assert agent.prefix.endswith('reason="the format drops reasoning"')
            elif number:
                assert extends(rig), number
                assert agent.prefix == "extends"
            new_question = not calls
            agent.results("ok") if calls else agent.user(f"Question {number}?")
            if rng.random() < 0.3:
                agent.remind(f"{number} tasks are open.")


@pytest.mark.parametrize("family", FORMATS)
@pytest.mark.parametrize("fields", [{}, {"parallel_tool_calls": False}, {"tool_choice": "required"}])
async def test_a_resampled_forced_or_shortened_turn_is_replayed(family, fields):
    good = says(family, "", LS, EDIT)
    async with running(family) as rig:
        agent = ChatAgent(rig, **fields)
        agent.user("Begin.")
        rig.model_writes(good[: good.index("ls é")], good, odd=random.Random(1))
        await agent.step()
        legs = len(rig.engine.requests)
        agent.results("ok")
        await turn(agent, "", LS)
    if family == "kimi-k3" and "tool_choice" in fields:
        assert agent.prefix.endswith('reason="the format drops a notice"')
    else:
        leg = rig.engine.requests[legs - 1]
        assert (
            rig.engine.requests[legs].prompt[: len(leg.prompt) + 20]
            == (leg.prompt + leg.output)[: len(leg.prompt) + 20]
        )
        assert agent.prefix == "extends"


@pytest.mark.parametrize("family", ["deepseek-v4", "glm-4.7", "kimi-k3"])
async def test_the_items_of_a_failed_try_stay_in_front_of_the_good_one(family):
    async with running(family) as rig:
        agent = await after_one_call(ResponsesAgent, rig)
        rig.engine.reply(*encode(family, says(family, "Half an answer").partition("answer")[0]), 0.02, Fail())
        await agent.step()
        assert agent.history[-1]["type"] in ("reasoning", "message")
        await turn(agent, "Again.", EDIT)
        assert extends(rig, 0)
        agent.results("ok")
        await turn(agent, "Done.")
        assert extends(rig)


@every_agent
@pytest.mark.parametrize("calls", [(LS,), ()])
async def test_replay_outlives_the_gateway_and_the_file_holds_no_text(kind, calls, tmp_path):
    store = f"sqlite:///{tmp_path}/store.db"
    async with scripted("minimax-m3") as engine:
        async with gateway("minimax-m3", [engine], store=store) as rig:
            agent = kind(rig, reasoning=False)
            agent.user("Begin.")
            for number in range(3):
                await turn(agent, "A distinctive answer.", *calls, seed=number)
                agent.results("ok") if calls else agent.user("More.")
        async with gateway("minimax-m3", [engine], store=store) as agent.rig:
            await turn(agent, "Done.")
            assert extends(agent.rig)
    assert not any(b"distinctive" in file.read_bytes() for file in tmp_path.iterdir())


async def test_a_restarted_gateway_explains_a_miss(tmp_path):
    store = f"sqlite:///{tmp_path}/store.db"
    async with running(store=store) as rig:
        agent = await after_one_call(ChatAgent, rig)
    agent.history[0]["content"] = "The secret is gone."
    async with running(store=store) as agent.rig:
        await turn(agent, "Done.")
    assert 'reason="message 1 edited"' in agent.prefix


async def test_a_restarted_gateway_reads_no_more_for_each_turn_of_a_longer_conversation(tmp_path):
    store, read = f"sqlite:///{tmp_path}/store.db", []

    def counted(recall):
        async def count(names):
            found = await recall(names)
            read[-1] += sum(len(value) for values in found for value in values)
            return found

        return count

    for turns in 10, 100:
        async with running(store=store) as rig:
            agent = ChatAgent(rig)
            agent.user(f"Take {turns} turns.")
            for _ in range(turns):
                await turn(agent, "Looking.", LS)
                agent.results("ok")
        async with running(store=store) as agent.rig:
            read.append(0)
            reopened = agent.rig.started.gateway.store
            reopened.recall = counted(reopened.recall)
            await turn(agent, "Done.")
    assert 9 * read[0] < read[1] < 11 * read[0]


async def test_calls_whose_ids_the_client_replaced_are_replayed_with_their_own_results():
    async with running("deepseek-v4") as rig:
        agent = ChatAgent(rig)
        agent.user("Begin.")
        await turn(agent, "", LS, EDIT)
        for call, id in zip(agent.history[-1]["tool_calls"], "ba", strict=True):
            call["id"] = id
        agent.pending = "ba"
        agent.results("result")
        await turn(agent, "Done.")
    assert extends(rig)
    text = spell(rig.family, rig.engine.requests[-1].prompt)
    assert text.index("result 0") < text.index("result 1")


@every_agent
@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("hunter2", "removed", "message 1 edited"),
        ("Private thoughts", "Other thoughts", "message 2 edited"),
        ("Looking", "Seeking", "message 2 edited"),
        ("ls é", "ls  é", "message 2 edited"),
        ("5000", "5001", "message 2 edited"),
        ("Be brief", "Be thorough", "system text changed"),
        ("Does edit", "Edits", "tools changed"),
    ],
)
async def test_an_edit_is_obeyed_and_explained(kind, old, new, reason, caplog):
    caplog.set_level(logging.INFO, "sideband")
    async with running("glm-4.7") as rig:
        agent = await after_one_call(kind, rig)
        await turn(agent, "", EDIT)
        agent.results("ok")
        state = json.dumps([agent.history, agent.system, agent.tools], ensure_ascii=False)
        agent.history, agent.system, agent.tools = json.loads(state.replace(old, new))
        await turn(agent, "Done.")
        before, after = (request.prompt for request in rig.engine.requests[-2:])
        token = next(at for at, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1])
        assert agent.prefix == f'miss; token={token}; reason="{reason}"'
        assert agent.prefix in caplog.text
        assert new in spell(rig.family, after)
        assert old not in spell(rig.family, after)
        agent.user("Thanks.")
        agent.fields = {"chat_template_kwargs": {"clear_thinking": False}} if kind is ChatAgent else {}
        await turn(agent, "Welcome.")
    assert "hunter2" not in caplog.text


async def test_an_edit_before_an_answer_without_a_handle_is_explained():
    async with running() as rig:
        agent = ChatAgent(rig)
        agent.user("It is 12:00. Hello.")
        await turn(agent, "Hi.")
        agent.history[0]["content"] = "Hello."
        agent.user("It is 12:01. Go on.")
        await turn(agent, "Yes.")
    assert agent.prefix.endswith('reason="message 1 edited"')


async def test_the_keep_thinking_switch_keeps_the_prefix_across_a_new_question():
    async with running("glm-4.7") as rig:
        agent = ChatAgent(rig, chat_template_kwargs={"clear_thinking": False})
        for _ in range(2):
            agent.user("Question?")
            await turn(agent, "Answer.")
    assert extends(rig)


@pytest.mark.parametrize("fields", [{"max_tokens": 30}, {"stop": "tail"}])
async def test_a_turn_that_was_cut_is_not_replayed(fields):
    async with running() as rig:
        agent = ChatAgent(rig, **fields)
        agent.user("Begin.")
        await turn(agent, "word " * 20 + "tail end")
        agent.user("Go on.")
        await turn(agent, "Yes.")
    assert not extends(rig)
    assert "tail" not in spell(rig.family, rig.engine.requests[-1].prompt)
    assert agent.prefix.endswith('reason="the last turn was cut short"')


async def test_a_prefilled_turn_is_replayed_with_its_prefill():
    async with running() as rig:
        messages = [
            {"role": "user", "content": "Sum?"},
            {"role": "assistant", "content": "Tot", "prefix": True},
        ]
        rig.engine.reply("al: 12")
        reply = await rig.chat(messages, tools=TOOLS)
        messages[1:] = [
            {"role": "assistant", "content": "Tot" + reply.content},
            {"role": "user", "content": "Sure?"},
        ]
        rig.model_writes(says(rig.family, "Yes."))
        await rig.chat(messages, tools=TOOLS)
    assert extends(rig)


async def test_a_record_does_not_cross_keys_or_models(tmp_path):
    options = {"store": f"sqlite:///{tmp_path}/store.db", "api_keys": ("one", "two")}
    async with running("qwen3.5", **options) as rig:
        agent = await after_one_call(ChatAgent, rig, reasoning=False, headers={"x-api-key": "one"})
        fork = copy.copy(agent)
        fork.history, fork.headers = list(agent.history), {"x-api-key": "two"}
        await turn(fork, "Done.")
        assert "Private thoughts" not in spell(rig.family, rig.engine.requests[-1].prompt)
        await turn(agent, "Done.")
        assert "Private thoughts" in spell(rig.family, rig.engine.requests[-1].prompt)
    async with running("qwen3.6", **options) as agent.rig:
        agent.history.pop()
        await turn(agent, "Done.")
        assert "Private thoughts" not in spell(rig.family, agent.rig.engine.requests[-1].prompt)


async def test_forks_are_told_apart_by_their_reasoning_or_else_are_a_miss():
    async with running() as rig:
        forks = [ChatAgent(rig) for _ in range(3)]
        for number, agent in enumerate(forks):
            agent.user("Begin.")
            await turn(agent, "The same answer.", reasoning=f"Thought {number}.", seed=number)
            agent.user("Go on.")
        del forks[2].history[1]["reasoning_content"]
        for number, agent in enumerate(forks):
            await turn(agent, "Yes.")
            assert extends(rig, number) == (number < 2)
    assert "Thought" not in spell(rig.family, rig.engine.requests[-1].prompt)


@pytest.mark.parametrize("kind", [ResponsesAgent, MessagesAgent])
async def test_results_alone_continue_a_live_turn(kind):
    async with running("minimax-m3") as rig:
        agent = kind(rig)
        agent.user("Begin.")
        await turn(agent, "", LS, EDIT)
        ids = agent.pending
        for agent.pending in ids[:1], ["call_unknown"], [*ids, "call_unknown"]:
            agent.history = []
            agent.results("ok")
            answer = await rig.post(agent.api, agent.body())
            assert answer.status == 400
            assert "full history" in answer.text
        agent.pending = ids
        for _ in range(2):
            agent.history = []
            agent.results("ok")
            await turn(agent, "", LS)
            assert extends(rig)


async def test_a_locked_store_costs_a_warning_but_fails_only_a_response_that_was_to_be_stored(
    tmp_path, caplog
):
    async with running(store=f"sqlite:///{tmp_path}/store.db") as rig:
        other = sqlite3.connect(tmp_path / "store.db")
        other.execute("BEGIN EXCLUSIVE")
        agent = await after_one_call(ResponsesAgent, rig)
        assert "records are unavailable" in caplog.text
        agent.fields = {"store": True}
        answer = await turn(agent, "", EDIT)
        other.close()
    assert extends(rig)
    assert answer.events[-1]["type"] == "response.failed"
    assert agent.pending == []
