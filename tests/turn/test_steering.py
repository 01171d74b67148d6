"""Promise 3, and all else that is done by continuing from chosen ids."""

import asyncio
import json

import pytest

from tests.rig import FORMATS, HELLO, TOOLS, encode, running, said, says, spell, tool
from tests.scripted.engine import Cut, Fail, until

every_format = pytest.mark.parametrize("family", FORMATS)
both_modes = pytest.mark.parametrize("stream", [False, True])
LS = ("shell", {"cmd": "ls -l"})
PWD = ("shell", {"cmd": "pwd"})
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
JSON_ANSWER = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}


def cut_off(turn):
    return turn[: turn.index("ls -l") + 4]


@every_format
@both_modes
async def test_a_malformed_call_is_sampled_again_unseen(family, stream):
    good = says(family, "Looking.", PWD, LS)
    async with running(family) as rig:
        rig.model_writes(cut_off(good), good)
        reply = await rig.chat(tools=TOOLS, stream=stream, temperature=0, seed=1)
    assert (reply.reasoning, reply.content, reply.parsed_calls) == ("Let me think.", "Looking.", [PWD, LS])
    first, second = rig.engine.requests
    assert second.sampling["temperature"] > first.sampling["temperature"] == 0
    assert second.sampling["sampling_seed"] != first.sampling["sampling_seed"]
    assert "pwd" not in spell(family, second.prompt)
    assert reply.usage["prompt_tokens"] == len(first.prompt)


@every_format
@both_modes
async def test_calls_that_stay_malformed_end_in_an_error_that_clients_retry(family, stream):
    async with running(family) as rig:
        rig.model_writes(*[cut_off(says(family, "Looking.", PWD, LS))] * 3)
        answer = await rig.post("chat", {"messages": HELLO, "tools": TOOLS, "stream": stream})
    reply = said(answer)
    assert (answer.status, reply.calls, reply.finish) == (200 if stream else 502, (), None)
    assert reply.error["message"] == "Internal server error: malformed tool call."
    assert len(rig.engine.requests) == 3


@both_modes
@pytest.mark.parametrize("broken", ["", "oops", '«<tool_call>»\n«]<]minimax[>[»invoke name="shell">'])
async def test_m3s_namespace_token_before_a_broken_call_never_ends_as_text(stream, broken):
    good = says("minimax-m3", "Looking.", LS)
    async with running("minimax-m3") as rig:
        rig.model_writes(good[: good.index("«<tool_call>»")] + broken, good)
        reply = await rig.chat(tools=TOOLS, stream=stream)
    assert (reply.content, reply.parsed_calls, reply.finish) == ("Looking.", [LS], "tool_calls")


@every_format
async def test_a_strict_call_that_breaks_its_schema_is_sampled_again(family):
    tools = [tool("shell", strict=True, cmd={"type": "string", "enum": ["pwd"]})]
    async with running(family) as rig:
        rig.model_writes(says(family, "", LS), says(family, "", PWD))
        assert (await rig.chat(tools=tools, stream=True)).parsed_calls == [PWD]


@pytest.mark.parametrize(
    ("schema", "bad", "good"),
    [
        ({"type": "array", "items": [{"type": "string"}]}, [1], ["a"]),
        ({"type": "number", "minimum": 1, "exclusiveMinimum": True}, 1, 2),
    ],
)
async def test_a_schema_of_an_older_draft_binds_without_naming_its_draft(schema, bad, good):
    async with running() as rig:
        rig.model_writes(*[says(rig.family, "", ("f", {"x": value})) for value in (bad, good)])
        reply = await rig.chat(tools=[tool("f", strict=True, x=schema)])
    assert reply.parsed_calls == [("f", {"x": good})]


async def test_a_schema_that_names_a_url_or_file_is_refused_unfetched(tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    async with running() as rig:
        for target in (tmp_path / "schema.json").as_uri(), rig.engine.url + "/health":
            answer = await rig.post(
                "chat", {"messages": HELLO, "tools": [tool("f", strict=True, x={"$ref": target})]}
            )
            assert (answer.status, answer.json["error"]["param"]) == (400, "tools")
    assert not rig.engine.requests


@every_format
async def test_a_call_to_an_undeclared_tool_goes_to_the_client(family):
    async with running(family) as rig:
        rig.model_writes(says(family, "", ("findUser", {"id": "x"})))
        assert (await rig.chat(tools=TOOLS)).parsed_calls == [("findUser", {"id": "x"})]


@every_format
@pytest.mark.parametrize("fields", [{}, {"tools": []}, {"tools": TOOLS, "tool_choice": "none"}])
async def test_a_call_where_none_is_allowed_ends_the_answer_or_is_sampled_again(family, fields):
    async with running(family, hold_calls=0) as rig:
        rig.model_writes(says(family, "Rolling.", LS))
        ended = await rig.chat(stream=True, **fields)
        rig.model_writes(says(family, "", LS), says(family, "Four."))
        again = await rig.chat(stream=True, **fields)
    assert (ended.content, ended.calls, ended.finish) == ("Rolling.", (), "stop")
    assert (again.reasoning, again.content, again.calls, again.finish) == (
        "Let me think.",
        "Four.",
        (),
        "stop",
    )
    assert rig.engine.requests[-1].sampling["logit_bias"]


@every_format
@both_modes
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "shell"}}])
async def test_a_required_call_is_forced_once_reasoning_ends(family, stream, choice):
    async with running(family) as rig:
        rig.model_writes(says(family, "", LS))
        reply = await rig.chat(tools=TOOLS, tool_choice=choice, stream=stream)
    assert (reply.reasoning, reply.content, reply.parsed_calls) == ("Let me think.", "", [LS])
    first, second = rig.engine.requests
    assert first.finish == "stop"  # the engine itself stops at the end of reasoning
    assert ("shell" in spell(family, second.prompt[len(first.prompt) :])) == (choice != "required")


@pytest.mark.parametrize("family", ["qwen", "minimax-m3"])
async def test_a_required_call_replaces_an_answer_that_skips_reasoning(family):
    turn = says(family, "", LS)
    async with running(family) as rig:
        rig.engine.reply("You are welcome.")
        rig.engine.reply(*encode(family, turn[turn.index("shell") :]))
        reply = await rig.chat(tools=TOOLS, tool_choice="required", stream=True)
    assert (reply.content, reply.parsed_calls) == ("", [LS])


@every_format
@pytest.mark.parametrize("hold", [0, 30])
async def test_without_parallel_calls_the_turn_ends_after_the_first(family, hold):
    async with running(family, hold_calls=hold) as rig:
        rig.model_writes(says(family, "Both.", LS, PWD))
        reply = await rig.chat(tools=TOOLS, parallel_tool_calls=False, stream=True)
    assert (reply.content, reply.parsed_calls, reply.finish) == ("Both.", [LS], "tool_calls")


@every_format
async def test_reasoning_is_ended_at_its_budget_between_characters(family):
    thought = "𠮷" * 30
    turn = says(family, "Done.", reasoning=thought)
    async with running(family) as rig:
        rig.engine.reply(*encode(family, turn))
        rig.engine.reply("Done.")
        reply = await rig.chat(thinking={"type": "enabled", "budget_tokens": 7}, max_tokens=50, stream=True)
    first, second = rig.engine.requests
    assert (first.max_tokens, second.max_tokens) == (7, 43)
    assert (set(reply.reasoning), reply.content, reply.finish) == ({"𠮷"}, "Done.", "stop")
    assert turn.replace(thought, reply.reasoning).startswith(
        spell(family, second.prompt[len(first.prompt) :]) + "Done."
    )


@every_format
@pytest.mark.parametrize("hold", [0, 30])
async def test_a_budget_that_reasoning_does_not_use_up_changes_nothing(family, hold):
    call = ("shell", {"cmd": "echo " + "𠮷" * 40})
    turn = says(family, "Looking.", call)
    async with running(family, hold_calls=hold) as rig:
        for budget in range(len(encode(family, turn)) - 30, len(encode(family, turn)) - 26):
            rig.model_writes(turn)
            reply = await rig.chat(
                tools=TOOLS, thinking={"type": "enabled", "budget_tokens": budget}, stream=True
            )
            assert (reply.reasoning, reply.content, reply.parsed_calls) == (
                "Let me think.",
                "Looking.",
                [call],
            )


@every_format
async def test_a_turn_that_stops_inside_reasoning_goes_on_to_an_answer(family):
    turn = says(family, "Twelve.")
    async with running(family) as rig:
        rig.model_writes(turn[: turn.index("think.") + 6], turn)
        reply = await rig.chat(stream=True)
    assert (reply.reasoning, reply.content, reply.finish) == ("Let me think.", "Twelve.", "stop")


@every_format
@both_modes
async def test_an_answer_schema_binds_only_after_free_reasoning(family, stream):
    async with running(family) as rig:
        rig.model_writes(says(family, '{"n": 4}'))
        reply = await rig.chat(response_format=JSON_ANSWER, stream=stream)
    assert [request.schema for request in rig.engine.requests] == [None, SCHEMA]
    assert (reply.reasoning, reply.content) == ("Let me think.", '{"n": 4}')


@every_format
async def test_with_tools_an_answer_is_constrained_only_if_it_is_no_call_and_fails(family):
    async with running(family) as rig:
        replies = []
        for tries in (
            [says(family, "Looking.", LS)],
            [says(family, '{"n": 4}')],
            [says(family, "Four."), says(family, '{"n": 4}')],
        ):
            rig.model_writes(*tries)
            replies.append(await rig.chat(tools=TOOLS, response_format=JSON_ANSWER, stream=True))
    assert [request.schema for request in rig.engine.requests] == [None, None, None, SCHEMA]
    assert [reply.content for reply in replies] == ["Looking.", '{"n": 4}', '{"n": 4}']
    assert replies[0].parsed_calls == [LS]


@both_modes
async def test_an_answer_that_the_engine_failed_to_constrain_is_an_error(stream):
    async with running() as rig:
        rig.engine.script = lambda request: ['{"n": "four"}']
        reply = await rig.chat(response_format=JSON_ANSWER, reasoning_effort="none", stream=stream)
    assert "schema" in reply.error["message"]
    assert reply.finish is None


@every_format
@pytest.mark.parametrize("hold", [0, 30])
async def test_the_token_limit_completes_no_call(family, hold):
    turn = says(family, "Looking.", PWD, LS)
    async with running(family, hold_calls=hold) as rig:
        rig.model_writes(turn)
        reply = await rig.chat(tools=TOOLS, stream=True, max_tokens=len(encode(family, cut_off(turn))))
    assert (reply.content, reply.finish) == ("Looking.", "length")
    assert reply.calls == (() if hold else (("shell", '{"cmd": "pwd"'),))


@every_format
@pytest.mark.parametrize("failure", [Fail(), Cut()])
async def test_a_finished_call_is_not_released_when_the_engine_then_fails(family, failure):
    async with running(family) as rig:
        rig.engine.reply(*encode(family, says(family, "Looking.", LS)), 0.01, failure)
        reply = await rig.chat(tools=TOOLS, stream=True)
    assert (reply.content, reply.calls, reply.finish, reply.error["type"]) == (
        "Looking.",
        (),
        None,
        "server_error",
    )


async def test_a_long_call_starts_to_stream_after_the_hold_and_is_then_not_resampled():
    turn, gate = says("deepseek-v4", "", LS), asyncio.Event()
    async with running(hold_calls=0.05) as rig:
        rig.engine.reply(*encode(rig.family, cut_off(turn)), gate)
        body = {"model": "any", "messages": HELLO, "tools": TOOLS, "stream": True}
        async with rig.session.post(rig.url + "/v1/chat/completions", json=body) as response:
            while b"ls -" not in await response.content.readline():
                pass
            gate.set()
            rest = await response.text()
    assert "malformed tool call" in rest
    assert '"arguments":"}"' not in rest
    assert len(rig.engine.requests) == 1


@both_modes
async def test_stop_strings_match_the_answer_alone_and_end_the_engines_work(stream):
    turn = says("deepseek-v4", "One ==EN two ==END== three", reasoning="First ==END== then")
    async with running() as rig:
        rig.engine.reply(*encode(rig.family, turn), asyncio.Event())
        reply = await rig.chat(stop=["==END==", "never"], stream=stream)
        await until(lambda: rig.engine.running == 0)
        rig.model_writes(says(rig.family, "a ==EN", ("shell", {"cmd": "==END=="})))
        called = await rig.chat(stop="==END==", tools=TOOLS, stream=stream)
    assert (reply.reasoning, reply.content, reply.finish) == ("First ==END== then", "One ==EN two ", "stop")
    assert (called.content, called.parsed_calls) == ("a ==EN", [("shell", {"cmd": "==END=="})])


@both_modes
async def test_ids_and_logprobs_are_cut_with_a_discarded_try(stream):
    good = says("deepseek-v4", "Looking.", LS)
    body = {
        "messages": HELLO,
        "tools": TOOLS,
        "stream": stream,
        "return_token_ids": True,
        "logprobs": True,
        "top_logprobs": 2,
    }
    async with running() as rig:
        rig.model_writes(cut_off(good).replace("shell", "wrong"), good)
        answer = await rig.post("chat", body)
    chunks = answer.events if stream else [answer.json]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    ids = [id for choice in choices for id in choice.get("token_ids") or ()]
    logprobs = [entry for choice in choices for entry in (choice.get("logprobs") or {}).get("content", ())]
    last = rig.engine.requests[-1]
    assert chunks[0]["prompt_token_ids"] + ids == last.prompt + last.output
    assert len(logprobs) == len(ids)
    assert "DSML" not in json.dumps(logprobs, ensure_ascii=False)
    assert len(logprobs[0]["top_logprobs"]) == 2


@both_modes
async def test_each_choice_is_a_turn_with_its_own_seed(stream):
    async with running() as rig:
        rig.engine.script = lambda request: [f"seed {request.sampling['sampling_seed']}"]
        answer = await rig.post(
            "chat", {"messages": HELLO, "n": 3, "seed": 8, "reasoning_effort": "none", "stream": stream}
        )
    texts = {}
    for choice in (c for chunk in (answer.events if stream else [answer.json]) for c in chunk["choices"]):
        texts[choice["index"]] = texts.get(choice["index"], "") + (
            (choice.get("delta") or choice.get("message") or {}).get("content") or ""
        )
    assert texts[0] == "seed 8"
    assert len(set(texts.values())) == 3
