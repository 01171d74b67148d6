"""Turns on colibri's Kimi K3, where no call can be forced, so each is sampled and checked."""

import contextlib

import pytest

from tests.rig import TOOLS, encode, gateway, model, says, spell
from tests.scripted.colibri import ScriptedColibri
from tests.turn.test_steering import LS, both_modes, cut_off

K3 = "kimi-k3"
NAMED = {"type": "function", "function": {"name": "shell"}}


@contextlib.asynccontextmanager
async def colibri(*tries, **settings):
    """Each try goes on from what was kept of the one before."""
    tries = iter(tries)

    def script(request):
        kept, turn = spell(K3, request.prompt).rpartition("«<|open|>»think«<|sep|>»")[2], next(tries)
        assert turn.startswith(kept), (kept, turn)
        return encode(K3, turn.removeprefix(kept))

    async with (
        ScriptedColibri(model(K3).vocabulary, K3) as engine,
        gateway(K3, [engine], context_length=8000, **settings) as rig,
    ):
        engine.script = script
        yield rig


@both_modes
@pytest.mark.parametrize(
    ("choice", "first"),
    [
        ("auto", lambda: cut_off(says(K3, "Looking.", LS))),
        ("required", lambda: says(K3, "No need.")),
        (NAMED, lambda: says(K3, "Looking.", ("edit", {"path": "a"}))),
    ],
)
async def test_a_malformed_missing_or_wrong_call_is_sampled_again_unseen(choice, first, stream):
    async with colibri(first(), says(K3, "Looking.", LS)) as rig:
        reply = await rig.chat(tools=TOOLS, tool_choice=choice, stream=stream)
    assert (reply.reasoning, reply.content, reply.parsed_calls) == ("Let me think.", "Looking.", [LS])
    assert len(rig.engine.requests) == 2


@both_modes
async def test_a_required_call_that_never_comes_is_an_error(stream):
    async with colibri(*[says(K3, "No need.")] * 3) as rig:
        reply = await rig.chat(tools=TOOLS, tool_choice="required", stream=stream)
    assert (reply.content, reply.finish) == ("", None)
    assert reply.error["message"] == "Internal server error: missing tool call."


@pytest.mark.parametrize("hold", [30, 0])
async def test_a_call_in_which_the_thinking_budget_ends_reaches_the_client_once(hold):
    turn = says(K3, "Looking.", LS)
    async with colibri(turn, turn, hold_calls=hold) as rig:
        budget = {"type": "enabled", "budget_tokens": len(encode(K3, cut_off(turn)))}
        reply = await rig.chat(tools=TOOLS, thinking=budget, stream=True)
    assert (reply.calls, reply.finish) == ((("shell", '{"cmd": "ls -l"}'),), "tool_calls")
