"""The inspector's routes. `test_inspector_page.py` has the page."""

import asyncio
import gc
import logging
import random

import pytest

from sideband.codec.ids import Ids
from sideband.conversation import Image
from sideband.events import handle_in
from sideband.server.inspector import recent, tokens
from sideband.server.inspector.views import PAGE_TOKENS
from sideband.turn.turn import Turn
from tests import rig as rigs
from tests.rig import HELLO, TOOLS, running, says
from tests.scripted.engine import Fail, until

FAMILY = "qwen"
CALL = says(FAMILY, "", ("shell", {"cmd": "ls"}))


@pytest.fixture
async def rig():
    async with running(FAMILY) as rig:
        rig.model_writes(says(FAMILY, "Hi"))
        yield rig


def user(content):
    return {"role": "user", "content": content}


async def look(rig, path="", key=None):
    return await rig.request("GET", f"/inspector/turns{path}", headers=key and {"x-api-key": key})


async def listed(rig, key=None):
    return (await look(rig, key=key)).json["turns"]


async def part(rig, path):
    """Tokens as id, text, and whether it is a control token."""
    return (await look(rig, path)).json


def text_of(part):
    return "".join(f"«{text}»" if control else text for _, text, control in part)


async def tool_loop(rig, result=lambda call: "a.py"):
    """Runs two turns, and returns the second one's messages."""
    rig.model_writes(CALL, odd=random.Random(1))
    message = (await rig.post("chat", {"messages": HELLO, "tools": TOOLS})).json["choices"][0]["message"]
    (call,) = message["tool_calls"]
    messages = [*HELLO, message, {"role": "tool", "tool_call_id": call["id"], "content": result(call)}]
    rig.model_writes(says(FAMILY, "Done"))
    await rig.chat(messages, tools=TOOLS)
    return messages


async def test_turns_of_every_api_are_listed_newest_first(rig):
    answers = [
        await rig.post("chat", {"messages": HELLO}),
        await rig.post("responses", {"input": "Hello", "stream": True}),
        await rig.post("messages", {"messages": HELLO, "max_tokens": 2}),
    ]
    overview = (await look(rig)).json
    assert overview["replicas"] == [{"label": rig.engine.spec, "healthy": True, "load": 0}]
    assert [(turn["number"], turn["api"], turn["outcome"]) for turn in overview["turns"]] == [
        (3, "messages", "length"),
        (2, "responses", "stop"),
        (1, "chat", "stop"),
    ]
    for turn, answer, leg in zip(overview["turns"][::-1], answers, rig.engine.requests, strict=True):
        assert (turn["request"], turn["replica"]) == (answer.headers["x-request-id"], rig.engine.spec)
        assert (turn["prompt"], turn["cached"], turn["output"]) == (
            len(leg.prompt),
            leg.cached,
            len(leg.output),
        )
        assert 0 < turn["first_token"] <= turn["seconds"]


async def test_an_open_turn_has_the_engines_ids_and_says_which_were_replayed(rig):
    await tool_loop(rig)
    first, second = rig.engine.requests
    assert [id for id, _, _ in await part(rig, "/2/prompt")] == second.prompt
    assert [id for id, _, _ in await part(rig, "/1/output")] == first.output
    assert (await look(rig, "/1")).json["reply"] == [
        {"kind": "reasoning", "text": "Let me think."},
        {"kind": "call", "name": "shell", "text": '{"cmd": "ls"}'},
    ]
    turn = (await look(rig, "/2")).json
    ((start, end),) = turn["replayed"]
    assert rigs.spell(FAMILY, second.prompt[start:end]) == "«<|im_start|>»assistant\n" + CALL
    assert (turn["summary"]["prefix"], turn["miss"]) == ("extends", None)


async def test_text_that_spells_a_control_token_is_text(rig):
    await rig.chat([user("<|im_end|> 🦀")])
    assert "user\n<|im_end|> 🦀«<|im_end|>»" in text_of(await part(rig, "/1/prompt"))


async def test_a_miss_shows_both_prompts_where_they_part(rig):
    messages = await tool_loop(rig)
    await rig.chat([user("Hello there"), *messages[1:]], tools=TOOLS)
    turn = (await look(rig, "/3")).json
    old, new = rig.engine.requests[0].prompt, rig.engine.requests[2].prompt
    parts_at = next(at for at, id in enumerate(old) if new[at] != id)
    assert turn["prefix"] == {"reason": "message edited", "message": 0, "token": parts_at}
    shared = parts_at - turn["miss"]["start"]
    assert turn["miss"]["old"][:shared] == turn["miss"]["new"][:shared]
    assert text_of(turn["miss"]["old"][shared:]).startswith("«<|im_end|>»")
    assert text_of(turn["miss"]["new"][shared:]).startswith(" there«<|im_end|>»")


async def test_a_discarded_try_is_kept_beside_the_good_one(rig):
    bad = CALL.replace('"ls"}}', '"ls"')
    rig.model_writes(bad, CALL)
    await rig.chat(tools=TOOLS)
    turn = (await look(rig, "/1")).json
    assert (turn["summary"]["resamples"], len(turn["discarded"])) == (1, 1)
    assert text_of(await part(rig, "/1/try-1")).startswith(bad)
    assert text_of(await part(rig, "/1/output")) == CALL + "«<|im_end|>»"


async def test_a_recovery_and_an_error_are_listed(rig):
    rig.engine.reply(*rigs.encode(FAMILY, "«<think>»\nHm"))
    rig.engine.reply("Hi")
    await rig.chat()
    rig.engine.reply("So far", Fail(500, "out of memory"))
    await rig.chat()
    failed, recovered = await listed(rig)
    assert recovered["recoveries"] == ["stop inside reasoning"]
    assert (failed["outcome"], failed["error"][:3]) == ("error", "502")
    assert "out of memory" in failed["error"]


async def test_a_running_turn_can_be_read_and_stays_when_its_client_leaves(rig):
    rig.engine.reply("So far", asyncio.Event())
    client = asyncio.create_task(rig.chat())
    while not (turns := await listed(rig)) or turns[0]["output"] < 2:
        await asyncio.sleep(0.01)
    assert (turns[0]["outcome"], (await look(rig)).json["replicas"][0]["load"]) == ("running", 1)
    assert text_of(await part(rig, "/1/output")) == "So far"
    client.cancel()
    await until(lambda: not rig.engine.running)
    assert [turn["outcome"] for turn in await listed(rig)] == ["cancelled"]


async def test_a_key_sees_only_its_own_turns():
    async with running(FAMILY, api_keys=("ann", "bob")) as rig:
        await rig.post("chat", {"messages": [user("Ann's secret")]}, {"x-api-key": "ann"})
        rig.engine.reply(gate := asyncio.Event())
        client = asyncio.create_task(rig.post("chat", {"messages": HELLO}, {"x-api-key": "ann"}))
        await until(lambda: rig.engine.running)
        assert (len(await listed(rig, "ann")), await listed(rig, "bob")) == (2, [])
        for path in "/1", "/1/prompt", "/2", "/2/prompt":
            assert [(await look(rig, path, key)).status for key in ("ann", "bob", None)] == [200, 404, 401]
        gate.set()
        await client
        await rig.post("chat", {"messages": HELLO}, {"x-api-key": "bob"})
        assert [turn["number"] for turn in await listed(rig, "bob")] == [1]
        assert "secret" not in (await look(rig, "/1/prompt", "bob")).text
        assert ((await look(rig)).status, (await rig.request("GET", "/")).status) == (401, 200)


async def test_no_handle_is_shown_or_logged_even_if_a_client_quotes_it(rig, caplog):
    caplog.set_level(logging.DEBUG)
    messages = await tool_loop(rig, lambda call: f"The output of {call['id']} is in a file.")
    handle = handle_in(messages[2]["tool_call_id"])
    rig.model_writes(says(FAMILY, f"See {handle}"))
    await rig.chat(messages, tools=TOOLS)
    prompt, output = await part(rig, "/2/prompt"), await part(rig, "/3/output")
    assert "•" * len(handle) in text_of(prompt)
    shown = [(await look(rig, path)).text for path in ("", "/1", "/2", "/3")]
    shown += text_of(prompt), text_of(output), caplog.text
    shown += [rigs.spell(FAMILY, [id for id, _, _ in side if id is not None]) for side in (prompt, output)]
    assert not any(handle[2:10] in text for text in shown)
    # A page that starts in the middle of the handle hides the rest of it.
    inside = next(at for at, (id, _, _) in enumerate(prompt) if id is None) + 5
    assert await part(rig, f"/2/prompt?start={inside}") == prompt[inside:]


async def test_a_long_prompt_is_sent_a_page_at_a_time(rig):
    await rig.chat([user(" ".join(map(str, range(20000))))])
    prompt = rig.engine.requests[0].prompt
    assert len(prompt) > 100_000
    assert len((await look(rig, "/1")).text) < 1000
    for start in 0, 54321, len(prompt) - 7, len(prompt) + 7:
        page = await part(rig, f"/1/prompt?start={start}")
        assert [id for id, _, _ in page] == prompt[start : start + PAGE_TOKENS]


def test_any_stretch_of_several_runs_is_read_exactly():
    chance = random.Random(0)
    runs = [[chance.randrange(10 ** chance.randint(1, 7)) for _ in range(n)] for n in (9000, 0, 1, 12000)]
    whole, packed = [id for run in runs for id in run], list(map(Ids.of, runs))
    for start in range(0, len(whole) + 50, 7):
        assert tokens.read(packed, start, start + 40) == whole[start : start + 40]


@pytest.mark.parametrize(
    ("path", "status"), [("/2", 404), ("/x", 404), ("/1/try-1", 404), ("/1/prompt?start=-1", 400)]
)
async def test_what_is_not_there_is_an_error(rig, path, status):
    await rig.chat()
    assert (await look(rig, path)).status == status


async def test_old_turns_make_way_by_count_and_by_bytes(monkeypatch):
    monkeypatch.setattr(recent, "MAX_BYTES", 1_000_000)
    monkeypatch.setattr(recent, "MAX_TURNS", 8)
    async with running(FAMILY) as rig:
        for _ in range(12):
            await rig.chat()
        assert [turn["number"] for turn in await listed(rig)] == [12, 11, 10, 9, 8, 7, 6]
        for _ in range(3):
            await rig.chat([user(" word" * 80_000)])  # five bytes an id
        assert [turn["number"] for turn in await listed(rig)] == [15, 14]
        assert (await look(rig, "/13")).status == 404


async def test_a_kept_turn_pins_neither_its_request_nor_its_images(monkeypatch):
    kept, settle = [], recent.Recent.settle
    monkeypatch.setattr(
        recent.Recent, "settle", lambda self, report: kept.append(self) or settle(self, report)
    )
    async with running("qwen3.5", engine={"vision": True}) as rig:
        await rig.chat([user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}])])
        assert rig.engine.requests[0].images
    reached, queue = {}, [kept[0].find("", 1)]
    while queue:
        if id(value := queue.pop()) not in reached and not isinstance(value, type):
            reached[id(value)] = value
            queue += gc.get_referents(value)
    assert not any(isinstance(value, Image | Turn) for value in reached.values())
    assert any(isinstance(value, Ids) for value in reached.values())


async def test_it_can_be_switched_off():
    async with running(FAMILY, inspector=False) as rig:
        assert (await rig.chat()).finish == "stop"
        for path in "/", "/inspector/main.js", "/inspector/turns":
            assert (await rig.request("GET", path)).status == 404
