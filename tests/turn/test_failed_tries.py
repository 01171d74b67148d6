"""opencode retries a failed stream unchanged, and later puts what it had of it before the good turn."""

import copy

import pytest

from tests.agents import ChatAgent, MessagesAgent, ResponsesAgent
from tests.rig import running, spell
from tests.turn.test_replay import EDIT, LS, after_one_call, every_agent, extends, turn

ABORTED = "Tool execution aborted"


def failed_try(kind, call_id):
    if kind is ChatAgent and not call_id:
        return [{"role": "assistant", "content": ""}]
    if kind is ChatAgent:
        call = {"id": call_id, "type": "function", "function": {"name": "edit", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": call_id, "content": ABORTED}
        return [{"role": "assistant", "content": "Edi", "tool_calls": [call]}, result]
    if kind is ResponsesAgent:
        call = {"type": "function_call", "call_id": call_id, "name": "edit", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": call_id, "output": ABORTED}]
    call = {"type": "tool_use", "id": call_id, "name": "edit", "input": {}}
    result = {"type": "tool_result", "tool_use_id": call_id, "content": ABORTED}
    return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]


async def unrecorded_call_id(kind):
    async with running() as other:
        return (await after_one_call(kind, other)).pending[0]


async def with_insertion(agent, inserted):
    """Take a good turn, put `inserted` before it, and take the next. Returns that one's prompt."""
    place = len(agent.history)
    await turn(agent, "Editing.", EDIT)
    agent.results("ok")
    agent.history[place:place] = inserted
    await turn(agent, "", LS)
    return spell(agent.rig.family, agent.rig.engine.requests[-1].prompt)


@pytest.mark.parametrize(
    ("kind", "calls"), [(ChatAgent, False), (ChatAgent, True), (ResponsesAgent, True), (MessagesAgent, True)]
)
async def test_a_failed_try_that_the_model_never_saw_stays_out_of_every_later_prompt(kind, calls):
    failed = failed_try(kind, calls and await unrecorded_call_id(kind))
    async with running() as rig:
        agent = await after_one_call(kind, rig)
        assert ABORTED not in await with_insertion(agent, failed)
        assert extends(rig)
        agent.results("ok")
        await turn(agent, "Done.")
    assert extends(rig)
    assert agent.prefix == "extends"


@every_agent
async def test_a_failed_try_that_the_model_saw_stays_in(kind):
    failed = failed_try(kind, await unrecorded_call_id(kind))
    async with running() as rig:
        agent = await after_one_call(kind, rig)
        agent.history += failed
        assert ABORTED in await with_insertion(agent, [])
    assert extends(rig)


@every_agent
async def test_a_turn_that_the_client_wrote_is_an_edit(kind):
    async with running() as rig:
        agent = await after_one_call(kind, rig)
        assert ABORTED in await with_insertion(agent, failed_try(kind, "call_1"))


@every_agent
async def test_a_finished_turn_from_a_fork_is_an_edit(kind):
    async with running() as rig:
        agent = await after_one_call(kind, rig)
        history = copy.deepcopy(agent.history)
        await turn(agent, "", ("edit", {}))
        agent.results("From the fork")
        fork, agent.history = agent.history[len(history) :], history
        assert "From the fork" in await with_insertion(agent, fork)
