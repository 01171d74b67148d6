"""The server as an operator and a client meet it: keys, limits, endings, silence and leaving."""

import asyncio
import gzip
import itertools
import json
import logging

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sideband.errors import SetupError
from tests.agents import AGENTS
from tests.rig import HELLO, PATHS, TOOLS, encode, gateway, running, says, scripted
from tests.scripted.engine import Cut, Fail, Refuse, until

every_api = pytest.mark.parametrize("api", PATHS)
both_modes = pytest.mark.parametrize("stream", [False, True])


def hello(api, text="Hello", **fields):
    return {
        "model": "any",
        "input" if api == "responses" else "messages": [{"role": "user", "content": text}],
        **fields,
    }


async def test_health_and_models_answer_to_any_model_name():
    async with running(engine={"context_length": 4096}) as rig:
        assert (await rig.request("GET", "/health")).status == 200
        listed = (await rig.request("GET", "/v1/models?client_version=1")).json
        assert (await rig.request("GET", "/v1/models/org/any")).json["id"] == "deepseek-v4"
        assert (await rig.post("chat", hello("chat", model="gpt-5"))).json["model"] == "deepseek-v4"
        assert (await rig.post("chat", hello("chat", model=None))).json["error"]["param"] == "model"
        assert (await rig.request("GET", "/v2/nothing")).json["error"]["code"] == "not_found"
        assert (await rig.request("GET", "/v1/responses", headers={"Upgrade": "websocket"})).status == 426
        await rig.engine.stop()
        await until(lambda: not rig.started.gateway.fleet.replicas[0].healthy)
        assert (await rig.request("GET", "/health")).status == 503
    assert listed["data"][0]["id"] == "deepseek-v4"
    assert listed["models"][0]["context_window"] == 4096


async def test_a_key_is_needed_in_either_header_and_never_logged(caplog):
    caplog.set_level(logging.INFO, "sideband")
    async with running(api_keys=("sesame", "other")) as rig:
        cases = {
            200: [
                {"Authorization": "Bearer sesame"},
                {"x-api-key": "other", "Authorization": "Bearer stale"},
            ],
            401: [{}, {"Authorization": "Bearer sesam"}, {"Authorization": "sesame"}, {"x-api-key": "é"}],
        }
        for status, options in cases.items():
            for headers in options:
                assert (await rig.post("chat", hello("chat"), headers)).status == status
        assert (await rig.post("messages", hello("messages"))).json["error"]["type"] == "authentication_error"
        assert [
            (await rig.request("GET", path)).status for path in ("/health", "/metrics", "/v1/models")
        ] == [200, 401, 401]
    assert "sesam" not in caplog.text


async def test_without_a_key_a_web_page_can_neither_drive_nor_read():
    async with running() as rig:
        for headers in (
            {"Origin": "https://page.example"},
            {"Origin": "null"},
            {"Origin": "http://127.0.0.1:1"},
            {"Host": "page.example"},
            {"Host": "[x"},
        ):
            assert (await rig.post("chat", hello("chat"), headers)).status == 403
            assert (await rig.request("GET", "/metrics", headers=headers)).status == 403
        assert not rig.engine.requests
        for headers in {"Origin": rig.url}, {"Host": "localhost:8000"}, {"Host": "[::1]:8000"}:
            assert (await rig.post("chat", hello("chat"), headers)).status == 200


@pytest.mark.parametrize("settings", [{"host": "0.0.0.0"}, {"host": ""}, {"api_keys": ("",)}])
async def test_an_address_beyond_loopback_needs_a_real_key(settings):
    with pytest.raises(SetupError, match="--api-key"):
        async with running(**settings):
            pass


@every_api
async def test_a_body_past_the_limit_is_refused_even_if_compressed(api):
    body = json.dumps(hello(api, "x" * (1 << 20))).encode()
    async with running(max_body_mib=1) as rig:
        plain = await rig.post(api, body)
        packed = await rig.post(api, gzip.compress(body), {"Content-Encoding": "gzip"})
    assert (plain.status, packed.status) == (413, 413)
    assert "1 MiB" in plain.json["error"]["message"]


@every_api
async def test_requests_past_the_limit_are_told_when_to_retry(api):
    gate = asyncio.Event()
    async with running(max_requests=1) as rig:
        rig.engine.reply(gate)
        first = asyncio.create_task(rig.post(api, hello(api)))
        await until(lambda: rig.engine.running)
        refused = await rig.post(api, hello(api))
        assert (await rig.request("GET", "/metrics")).status == 200
        gate.set()
        assert [(await first).status, (await rig.post(api, hello(api))).status] == [200, 200]
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")


@every_api
@both_modes
async def test_overflow_is_the_400_that_makes_agents_compact(api, stream):
    async with running(engine={"context_length": 300}) as rig:
        answer = await rig.post(api, hello(api, "word " * 300, stream=stream))
    assert answer.status == 400
    assert answer.json["error"]["message"].startswith("prompt is too long: ")
    assert answer.json["error"]["message"].endswith(" tokens > 300 maximum")
    assert answer.json["error"]["code"] == "context_length_exceeded"
    assert not rig.engine.requests


async def test_a_token_limit_past_the_context_is_clamped():
    async with running(engine={"context_length": 300}) as rig:
        rig.engine.script = lambda request: itertools.repeat("word ")
        reply = await rig.chat(max_tokens=32000)
    assert (reply.finish, reply.usage["total_tokens"]) == ("length", 300)


@every_api
@both_modes
@pytest.mark.parametrize("failure", [Refuse(500), Fail(), Cut()])
async def test_a_failure_before_any_token_is_a_502(api, stream, failure):
    async with running() as rig:
        rig.engine.script = lambda request: [failure]
        assert (await rig.post(api, hello(api, stream=stream))).status == 502


@pytest.mark.parametrize(
    ("api", "ending"),
    [("chat", [None]), ("responses", ["error", "response.failed"]), ("messages", ["message_delta", "error"])],
)
async def test_a_failure_in_mid_stream_ends_in_the_form_that_clients_retry(api, ending):
    async with running() as rig:
        rig.engine.reply(*encode(rig.family, says(rig.family, "Half")), 0.01, Fail())
        answer = await rig.post(api, hello(api, stream=True))
    events = [event for event in answer.events if event.get("type") != "message_stop"]
    assert [event.get("type") for event in events[-len(ending) :]] == ending
    assert "Internal server error" in json.dumps(events[-1])


async def test_an_engine_that_stalls_times_out_but_a_long_prefill_does_not():
    async with running(idle_timeout=0.1) as rig:
        rig.engine.reply(0.5, *encode(rig.family, says(rig.family, "Late.")))
        rig.engine.reply("Half", asyncio.Event())
        late, stalled = await rig.chat(), await rig.chat()
    assert late.content == "Late."
    assert stalled.error["type"] == "server_error"


@pytest.mark.parametrize(
    ("api", "beat"), [("chat", b":"), ("responses", b"event: response.in_progress"), ("messages", b"event: ")]
)
async def test_heartbeats_cover_prefill_and_a_held_call(api, beat):
    turn, gates = says("deepseek-v4", "", ("shell", {"cmd": "ls"})), [asyncio.Event(), asyncio.Event()]
    ids = encode("deepseek-v4", turn)
    async with running(heartbeat=0.02) as rig:
        agent = next(kind for kind in AGENTS if kind.api == api)(rig)
        agent.user("Hello")
        rig.engine.reply(gates[0], ids[:-5], gates[1], ids[-5:])
        async with rig.session.post(
            rig.url + PATHS[api], json=agent.body() | {"model": "any", "stream": True}
        ) as response:
            for gate in gates:
                beats = 0
                while beats < 8:
                    line = await response.content.readline()
                    assert b"shell" not in line or b'"tools"' in line
                    beats += line.startswith(beat)
                gate.set()
            assert "shell" in await response.text()


@every_api
@both_modes
@pytest.mark.parametrize("steps", [[], ["Some text"]])
async def test_a_client_that_leaves_ends_the_engines_work(api, stream, steps):
    async with running() as rig:
        rig.engine.reply(*steps, asyncio.Event())
        request = asyncio.create_task(rig.post(api, hello(api, stream=stream)))
        await until(lambda: rig.engine.running and len(rig.engine.requests[0].output) >= len(steps))
        request.cancel()
        await until(lambda: not rig.engine.running and not rig.started.gateway.fleet.replicas[0].load)
        assert 'outcome="cancelled"' in (await rig.request("GET", "/metrics")).text


async def raw_stream(rig, version="1.1"):
    reader, writer = await asyncio.open_connection(*rig.url.removeprefix("http://").split(":"))
    body = json.dumps(hello("chat", stream=True)).encode()
    head = f"POST {PATHS['chat']} HTTP/{version}\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    writer.write(head.encode() + body)
    return reader, writer


async def test_a_slow_reader_slows_the_engine_instead_of_filling_a_buffer():
    async with running(engine={"context_length": 1 << 30}, idle_timeout=0.5) as rig:
        long_token = rig.engine.vocabulary.encode("-" * 64)[0]
        rig.engine.script = lambda request: itertools.repeat([long_token] * 500, 4000)
        reader, writer = await raw_stream(rig)
        await until(lambda: rig.engine.requests)
        output, sampled = rig.engine.requests[0].output, -1
        while sampled != len(output):
            sampled = len(output)
            await asyncio.sleep(0.8)
        assert sampled < 1_000_000
        assert rig.engine.running == 1
        while len(output) == sampled:
            await reader.read(1 << 20)
        writer.close()


async def test_a_proxy_that_speaks_http_1_0_gets_an_unchunked_stream():
    async with running() as rig:
        rig.model_writes(says(rig.family, "Hi."))
        reader, writer = await raw_stream(rig, "1.0")
        body = (await reader.read()).partition(b"\r\n\r\n")[2]
        writer.close()
    assert all(line.startswith(b"data: ") for line in body.splitlines() if line)
    assert body.endswith(b"data: [DONE]\n\n")


async def test_metrics_and_the_log_line_tell_the_turns_story_without_its_text(caplog):
    caplog.set_level(logging.INFO, "sideband")
    good = says("deepseek-v4", "", ("shell", {"cmd": "ls private"}))
    async with running() as rig:
        agent = AGENTS[0](rig)
        agent.user("A private question.")
        for tries in (good.partition("private")[0], good), (good,):
            rig.model_writes(*tries)
            answer = await agent.step()
            agent.results("private")
        text = (await rig.request("GET", "/metrics")).text
    samples = {
        (s.name, *s.labels.values()): s.value for f in text_string_to_metric_families(text) for s in f.samples
    }
    assert samples["sideband_requests_total", "chat", "calls"] == 2
    assert samples["sideband_replay_total", "", "extends"] == 1
    assert (
        samples["sideband_resamples_total",]
        == samples["sideband_malformed_calls_total", "malformed tool call"]
        == 1
    )
    assert samples["sideband_time_to_first_token_seconds_count",] == 2
    assert 0.4 < samples["sideband_cached_share",] < 0.6
    assert samples["sideband_replica_healthy", rig.engine.spec] == 1
    assert len([line for line in caplog.messages if answer.headers["x-request-id"] in line]) == 1
    assert "private" not in caplog.text + text
    assert agent.pending[0][7:30] not in caplog.text


async def test_count_tokens_is_the_real_count():
    async with running() as rig:
        for kind, path in (AGENTS[1], "/v1/responses/input_tokens"), (AGENTS[2], "/v1/messages/count_tokens"):
            agent = kind(rig)
            agent.user("Hello")
            counted = (await rig.post(path, agent.body())).json["input_tokens"]
            rig.model_writes(says(rig.family, "Hi."))
            await agent.step()
            assert counted == len(rig.engine.requests[-1].prompt)


async def test_a_conversation_keeps_its_replica_across_an_image_and_fails_over_unseen():
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,aGVsbG8="}}
    family = "minimax-m3"
    async with (
        scripted(family, vision=True) as one,
        scripted(family, vision=True) as other,
        gateway(family, [one, other]) as rig,
    ):
        agent = AGENTS[0](rig)
        for content in "Hello", [picture], "And?", "Then?":
            agent.user(content)
            rig.model_writes(says(family, "Yes."))
            await agent.step()
        used, idle = (one, other) if one.requests else (other, one)
        assert (len(used.requests), len(idle.requests), agent.prefix) == (4, 0, "extends")
        await used.stop()
        agent.user("Still there?")
        rig.model_writes(says(family, "Yes."))
        await agent.step()
    assert idle.requests[0].images == [picture["image_url"]["url"]]


async def test_sampling_defaults_come_from_the_models_files(monkeypatch):
    async with running() as rig:
        model = rig.started.gateway.model
        monkeypatch.setattr(model, "sampling", type(model.sampling)(temperature=0.6, top_k=20))
        await rig.chat(HELLO, temperature=0, tools=TOOLS)
    assert (rig.engine.requests[0].sampling["temperature"], rig.engine.requests[0].sampling["top_k"]) == (
        0,
        20,
    )
