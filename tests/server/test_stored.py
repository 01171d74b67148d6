"""Stored responses through HTTP, and several gateways on one store."""

import itertools
import sqlite3

import openai
import pytest

from tests.agents import AGENTS
from tests.rig import gateway, running, says, scripted, spell
from tests.store.redis_server import RedisServer
from tests.turn.test_replay import LS, turn


async def create(rig, text, headers=None, **fields):
    rig.model_writes(says(rig.family, f"Answer to {text[:20]}"))
    answer = await rig.post("responses", {"input": text, **fields}, headers)
    return answer.events[-1]["response"] if fields.get("stream") else answer.json


@pytest.mark.parametrize("stream", [False, True])
async def test_a_response_is_read_continued_listed_referenced_and_deleted(stream):
    async with running("minimax-m3") as rig:
        first = await create(rig, "one", stream=stream)
        second = await create(rig, "two", previous_response_id=first["id"], stream=stream)
        before, after = rig.engine.requests
        assert after.prompt[: len(before.prompt) + len(before.output)] == before.prompt + before.output
        assert (await rig.request("GET", f"/v1/responses/{second['id']}")).json == second
        items = (await rig.request("GET", f"/v1/responses/{second['id']}/input_items")).json["data"]
        assert items[0]["content"][0]["text"] == "two"

        references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
        await rig.post(
            "responses",
            {"input": [{"role": "user", "content": "one"}, *references, {"role": "user", "content": "two"}]},
        )
        assert rig.engine.requests[2].prompt == after.prompt

        assert (await rig.request("DELETE", f"/v1/responses/{first['id']}")).json["deleted"] is True
        for method in "GET", "DELETE":
            assert (await rig.request(method, f"/v1/responses/{first['id']}")).status == 404
        await create(rig, "three", previous_response_id=second["id"])
        assert "Answer to one" in spell(rig.family, rig.engine.requests[-1].prompt)


async def test_a_continuation_has_its_own_instructions_and_tools():
    async with running() as rig:
        first = await create(
            rig, "one", instructions="Old rules.", tools=[{"type": "function", "name": "old_f"}]
        )
        fields = {"instructions": "New rules.", "tools": [{"type": "function", "name": "new_f"}]}
        await create(rig, "two", previous_response_id=first["id"], **fields)
    text = spell(rig.family, rig.engine.requests[-1].prompt)
    assert all(part in text for part in ("New rules.", "new_f", "Answer to one"))
    assert not any(part in text for part in ("Old rules.", "old_f"))


async def test_the_sdk_pages_through_a_chain_whose_first_response_is_deleted():
    async with running() as rig, openai.AsyncOpenAI(base_url=rig.url + "/v1", api_key="none") as client:
        ids = [None]
        for text in "one", "two", "three":
            ids.append((await create(rig, text, previous_response_id=ids[-1]))["id"])
        await client.responses.delete(ids[1])
        items = [item async for item in client.responses.input_items.list(ids[-1], limit=2, order="asc")]
    texts = [item.content[0].text for item in items if item.type == "message"]
    assert texts == ["one", "Answer to one", "two", "Answer to two", "three"]


async def test_a_response_is_visible_only_to_its_key_and_only_if_stored():
    mine, theirs = {"x-api-key": "mine"}, {"x-api-key": "theirs"}
    async with running(api_keys=("mine", "theirs")) as rig:
        kept, unkept = await create(rig, "one", mine), await create(rig, "two", mine, store=False)
        for response, headers in (kept, theirs), (unkept, mine):
            path = f"/v1/responses/{response['id']}"
            for method, suffix in ("GET", ""), ("GET", "/input_items"), ("DELETE", ""):
                assert (await rig.request(method, path + suffix, headers=headers)).status == 404
            chained = await rig.post(
                "responses", {"input": "x", "previous_response_id": response["id"]}, headers
            )
            assert chained.json["error"]["param"] == "previous_response_id"
            reference = {"type": "item_reference", "id": response["output"][0]["id"]}
            assert (await rig.post("responses", {"input": [reference]}, headers)).status == 404


async def test_a_chain_takes_space_linear_in_its_length(tmp_path):
    async with running(store=f"sqlite:///{tmp_path}/store.db") as rig:
        previous = None
        for number in range(60):
            previous = (await create(rig, f"{number} " + "word " * 2000, previous_response_id=previous))["id"]
    with sqlite3.connect(tmp_path / "store.db") as database:
        (pages,), (size,) = (
            database.execute(f"PRAGMA {name}").fetchone() for name in ("page_count", "page_size")
        )
    assert pages * size < 60 * 10_000 * 3


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.mark.parametrize("kind", AGENTS)
async def test_two_gateways_on_one_redis_take_alternate_turns(kind, redis):
    family, engines = "minimax-m3", [scripted("minimax-m3") for _ in range(3)]
    async with (
        engines[0], engines[1], engines[2],
        gateway(family, engines, store=redis.url) as one,
        gateway(family, engines[::-1], store=redis.url) as other,
    ):  # fmt: skip
        agent = kind(one, reasoning=False)
        agent.user("Begin.")
        for number in range(8):
            agent.rig, calls = (one, other)[number % 2], [LS] * (number % 3 > 0)
            await turn(agent, f"Step {number}.", *calls, seed=number)
            agent.results("ok") if calls else agent.user("More.")
        (requests,) = [list(engine.requests) for engine in engines if engine.requests]
        stored = await create(one, "shared")
        assert (await other.request("GET", f"/v1/responses/{stored['id']}")).json == stored
    for before, after in itertools.pairwise(requests):
        assert after.prompt[: len(before.prompt) + len(before.output)] == before.prompt + before.output
