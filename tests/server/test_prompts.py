"""Promises 1 and 2, at the engine's door: what ids a request becomes."""

import json

import pytest

from sideband.codec.assembler import Assembler
from sideband.conversation import Conversation, Message
from sideband.errors import SetupError
from tests import families
from tests.agents import AGENTS
from tests.rig import HELLO, STRING, TOOLS, gateway, model, running, says, scripted, spell, tool

every_family = pytest.mark.parametrize("family", families.FAMILIES)


async def prompt_of(rig, body, api="chat"):
    sent = len(rig.engine.requests)
    answer = await rig.post(api, body | {"max_tokens": 1})
    assert answer.status == 200, answer.text
    return rig.engine.requests[sent].prompt


async def text_of(rig, messages, **fields):
    return spell(rig.family, await prompt_of(rig, {"messages": messages, **fields}))


def case(family, name):
    return next(vector for vector in families.vectors(family) if vector["name"] == name)


@every_family
async def test_every_vector_reaches_the_engine_id_for_id(family):
    async with running(family, {"vision": True}, implied_none_notice="off") as rig:
        rig.engine.script = lambda request: "x"
        for vector in families.vectors(family) * 2:  # the second time, from the caches
            if "differs" not in vector:
                expected, prompt = (
                    vector.get("safe_ids", vector["ids"]),
                    await prompt_of(rig, vector["request"]),
                )
                forced = vector["request"].get("tool_choice") not in (None, "auto", "none")
                assert (prompt[: len(expected)] if forced else prompt) == expected, vector["name"]


@every_family
async def test_where_we_depart_from_the_vendor_nothing_is_lost_or_moved(family):
    async with running(family, implied_none_notice="off") as rig:
        for vector in families.vectors(family) + families.vectors(f"{family}.rejected"):
            if "ids" in vector and "differs" not in vector:
                continue
            request = vector["request"]
            if vector["name"] == "result_without_call" and "deepseek" not in family:
                assert (await rig.post("chat", request)).json["error"]["param"] == "messages"
                continue
            text, at = spell(family, await prompt_of(rig, request)), 0
            for message in request["messages"]:
                assert all(late["function"]["name"] in text for late in message.get("tools", ()))
                if isinstance(message["content"], str) and message["role"] != "tool":
                    at = text.index(message["content"], at)


@pytest.mark.parametrize(
    "family", ["glm-4.7", "glm-5.2", "minimax-m3", "minimax-m2", "qwen", "qwen3.5", "qwen3.8"]
)
async def test_results_are_sorted_into_call_order(family):
    async with running(family) as rig:
        shuffled = case(family, "parallel_results_reversed")["request"]
        assert await prompt_of(rig, shuffled) == case(family, "parallel")["ids"]


@pytest.mark.parametrize(
    ("family", "effort", "expected"),
    [
        ("glm", "medium", "Reasoning Effort: High"),
        ("glm", "minimal", "Reasoning Effort: Low"),
        ("glm", "xhigh", "Reasoning Effort: Max"),
        ("glm-5.2", "low", "Reasoning Effort: High"),
        ("qwen3.8", "max", "effort is set to xhigh"),
        ("qwen3.8", "minimal", "effort is set to low"),
        ("kimi-k3", "xhigh", "thinking_effort=max"),
        ("deepseek-v4", "xhigh", "Absolute maximum"),
        ("deepseek-v4.1", "minimal", "Effort: 50 "),
    ],
)
async def test_effort_maps_to_the_nearest_level(family, effort, expected):
    async with running(family) as rig:
        assert expected in await text_of(rig, HELLO, reasoning_effort=effort)


async def test_k3_keeps_the_characters_of_values_that_are_not_strings():
    call = {
        "id": "a",
        "type": "function",
        "function": {"name": "f", "arguments": '{"a":[1,2e2],"b":"\\u00e9"}'},
    }
    messages = [
        *HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": ""},
    ]
    async with running("kimi-k3") as rig:
        text = await text_of(rig, messages)
    assert 'type="array"«<|sep|>»[1,2e2]«' in text
    assert 'type="string"«<|sep|>»é«' in text


async def test_a_clients_key_never_becomes_a_token():
    async with running("minimax-m3") as rig:
        text = spell(rig.family, await prompt_of(rig, case("minimax-m3", "args_keys_filename")["request"]))
    assert "»<filename>" in text
    assert "«<filename>»" not in text


@every_family
async def test_no_field_of_a_request_can_spell_a_control_token(family):
    def request(text):
        call = {
            "id": text,
            "type": "function",
            "function": {"name": text[:200], "arguments": json.dumps({text: text})},
        }
        declared = {
            "type": "function",
            "function": {
                "name": text[:200],
                "description": text,
                "parameters": {"properties": {text: {"description": text}}},
            },
        }
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": text, "name": text[:200]},
            {"role": "assistant", "content": "x" + text, "reasoning_content": text, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": text, "content": text},
            {"role": "system", "content": text},
            {"role": "assistant", "content": "x" + text, "prefix": True},
        ]
        return {"messages": messages, "tools": [declared], "chat_template_kwargs": {"model_identity": text}}

    controls = model(family).vocabulary.controls
    async with running(family) as rig:
        plain, spelled = [await prompt_of(rig, request(text)) for text in ("x", "".join(controls))]
    assert [id for id in spelled if id in controls.values()] == [
        id for id in plain if id in controls.values()
    ]


@every_family
async def test_one_conversation_has_one_prompt_in_all_three_apis(family):
    prompts = []
    for kind in AGENTS:
        async with running(family) as rig:
            agent = kind(rig, stream=False)
            agent.user("Look around.")
            rig.model_writes(says(family, "Looking.", ("shell", {"cmd": "ls é"}), ("shell", {"cmd": "pwd"})))
            await agent.step()
            agent.results("done")
            agent.remind("Two tasks are open.")
        async with running(family) as rig:  # one with no record to replay
            api_fields = {"max_output_tokens": 1} if agent.api == "responses" else {}
            prompts.append(await prompt_of(rig, agent.body() | api_fields, agent.api))
    assert prompts[0] == prompts[1] == prompts[2]
    assert "Two tasks are open." in spell(family, prompts[0])


@every_family
async def test_a_prefill_is_continued_in_the_answer(family):
    async with running(family) as rig:
        rig.engine.script = lambda request: ["\n twelve."]
        messages = [*HELLO, {"role": "assistant", "content": "Total: "}]
        reply = await rig.chat(messages, continue_final_message=True, add_generation_prompt=False)
        messages[1]["prefix"] = True
        assert await prompt_of(rig, {"messages": messages}) == rig.engine.requests[0].prompt
    assert spell(family, rig.engine.requests[0].prompt).endswith("Total: ")
    assert (reply.content, reply.reasoning) == ("\n twelve.", "")


@every_family
async def test_a_broken_call_in_the_history_blocks_nothing(family):
    calls = [
        {"id": f"c{n}", "type": "function", "function": {"name": "shell", "arguments": arguments}}
        for n, arguments in enumerate(['{"q":"cut-off', "[1]", '{"cmd": "\\ud83d", "timeout": 1}', " "])
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "bad \ud83d"} for call in calls]
    async with running(family) as rig:
        text = await text_of(rig, [*HELLO, {"role": "assistant", "tool_calls": calls}, *results], tools=TOOLS)
    assert "cut-off" in text
    assert "bad \ufffd" in text


@pytest.mark.parametrize("family", ["qwen", "glm-4.7", "minimax-m3"])
async def test_a_think_block_that_starts_a_past_turn_is_its_reasoning(family):
    opener, closer = model(family).format.parser.think
    async with running(family) as rig:
        spelled = await text_of(
            rig, [*HELLO, {"role": "assistant", "content": f"{opener}\nHm.\n{closer}\n\nHi."}]
        )
        given = await text_of(rig, [*HELLO, {"role": "assistant", "content": "Hi.", "reasoning": "Hm."}])
    assert spelled == given


@pytest.mark.parametrize("family", ["kimi-k3", "deepseek-v4.1", "glm", "glm-5.2"])
async def test_a_tool_that_is_loaded_late_does_not_move_the_prompt(family):
    before, after = (
        json.loads((families.DATA / "requests/claude-code-tool-search" / name).read_text())["body"]
        | {"stream": False}
        for name in ("01.json", "02.json")
    )
    async with running(family) as rig:
        first, second = await prompt_of(rig, before, "messages"), await prompt_of(rig, after, "messages")
    assert second[: len(first)] == first
    loaded = next(tool for tool in after["tools"] if tool["name"] == "WebFetch")["description"].split("\n")[0]
    assert loaded in spell(family, second[len(first) :])


@pytest.mark.parametrize("name", ["messages", "tools", "eos_token", "add_generation_prompt"])
async def test_template_arguments_cannot_replace_the_conversation_or_a_token(name):
    async with running("qwen") as rig:
        answer = await rig.post("chat", {"messages": HELLO, "chat_template_kwargs": {name: "x"}})
    assert (answer.status, answer.json["error"]["param"]) == (400, f"chat_template_kwargs.{name}")


PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,aGVsbG8="}}


@pytest.mark.parametrize("family", ["kimi-k3", "minimax-m3", "qwen3.5", "qwen", "deepseek-v4"])
@pytest.mark.parametrize("vision", [True, False])
async def test_an_image_is_a_slot_where_it_can_be_seen_and_a_note_elsewhere(family, vision):
    async with running(family, {"vision": vision}) as rig:
        text = await text_of(rig, [{"role": "user", "content": [PICTURE]}])
    seen = vision and family not in ("qwen", "deepseek-v4")
    assert rig.engine.requests[0].images == [PICTURE["image_url"]["url"]] * seen
    assert ("cannot see images" in text or "Unsupported Image" in text) != seen


LATE = [tool("late", x=STRING)]
ABSENT_CHOICE = [
    ({}, True),
    ({"tool_choice": None}, True),
    ({"tools": None}, True),
    ({"tools": []}, False),
    ({"tools": TOOLS}, False),
    *[
        ({"messages": [{"role": role, "content": "", "tools": tools}, *HELLO]}, role == "user" or not tools)
        for role in ("system", "developer", "user")
        for tools in ([], LATE)
    ],
]


def k3_length(notice):
    return len(
        Assembler(model("kimi-k3"), implied_none_notice=notice).render(
            Conversation((Message("user", ("Hello",)),))
        )
    )


@pytest.mark.parametrize("engine_writes", [True, False, None])
async def test_an_absent_tool_choice_mirrors_the_engine(engine_writes):
    async with scripted("kimi-k3") as engine:
        engine.chat_prompt = None if engine_writes is None else k3_length(engine_writes)
        async with gateway("kimi-k3", [engine]) as rig:
            for fields, implies_none in ABSENT_CHOICE:
                body = {"messages": HELLO} | fields
                absent, none, auto = [
                    await prompt_of(rig, body | c)
                    for c in ({}, {"tool_choice": "none"}, {"tool_choice": "auto"})
                ]
                assert len(none) == len(auto) + 38
                assert absent == (none if implies_none and engine_writes is not False else auto), fields
    assert "tool_choice" not in engine.chat_requests[0]
    assert rig.started.notice.startswith("off" if engine_writes is False else "on")


async def test_the_implicit_none_vectors_match():
    async with running("kimi-k3") as rig:
        for vector in families.vectors("kimi-k3.implicit-none"):
            assert await prompt_of(rig, vector["request"]) == vector["ids"], vector["name"]


async def test_replicas_that_disagree_on_the_notice_are_refused():
    async with scripted("kimi-k3") as one, scripted("kimi-k3") as other:
        one.chat_prompt, other.chat_prompt = k3_length(True), k3_length(False) - 3
        with pytest.raises(SetupError, match="--implied-none-notice"):
            async with gateway("kimi-k3", [one, other]):
                pass
