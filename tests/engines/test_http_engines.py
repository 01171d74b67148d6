"""The three HTTP adapters against scripted servers."""

import asyncio
import itertools
import logging

import pytest

from sideband.conversation import Image, Sampling
from sideband.engines import make_engine
from sideband.engines.engine import EngineSetup, Score
from sideband.errors import BadRequest, ContextOverflow, EngineError, Overloaded, SetupError
from tests.engines.harness import EOS, SERVERS, Collector, adapter, job, run, scripted, smollm, started
from tests.scripted.engine import IMAGE_TOKENS, Cut, End, Fail, Refuse, alternatives, logprob, until

IMAGE = Image("data:image/png;base64,AAAA")
KINDS = ["sglang", "vllm", "llama-server"]


@pytest.fixture(params=SERVERS)
async def server(request):
    async with scripted(request.param, context_length=100) as server:
        yield server


@pytest.fixture
async def engine(server):
    async with started(server.spec) as engine:
        yield engine


async def test_the_next_turn_reports_cached_tokens_on_the_same_connection(server, engine):
    server.reply(500, [501, 502], 0.01, 503)
    ids, first = await run(engine, job([100, 101]))
    _, second = await run(engine, job([100, 101, *ids, 102]))
    assert ids == [500, 501, 502, 503, EOS]
    assert (first.cached_tokens, second.cached_tokens, second.prompt_tokens) == (0, 6, 8)
    assert len(server.connections) == 1


async def test_the_engines_own_end_token_is_a_stop(server, engine):
    server.reply(500)
    ids, finish = await run(engine, job(stop_ids=[7]))
    assert (ids, finish.reason) == ([500, EOS], "stop")


@pytest.mark.parametrize("prompt", [1, 99])
async def test_the_whole_context_can_be_used(server, engine, prompt):
    server.script = lambda request: itertools.repeat(500)
    ids, finish = await run(engine, job([100] * prompt, engine.info.context_length - prompt))
    assert (len(ids), finish.reason) == (100 - prompt, "length")


async def test_unset_sampling_values_are_sent_as_neutral(server, engine):
    await run(engine, job())
    sent = server.requests[0].sampling
    neutral = {"temperature": 1, "top_p": 1, "min_p": 0, "presence_penalty": 0, "frequency_penalty": 0}
    assert sent.items() >= neutral.items()
    assert sent["top_k"] <= 0
    assert sent.get("repetition_penalty", sent.get("repeat_penalty")) == 1


async def test_sampling_bans_and_a_schema_reach_the_engine(server, engine):
    sampling = Sampling(temperature=0, top_p=0, top_k=0, seed=7, logit_bias={5: 1.5, 6: 9})
    await run(engine, job(sampling=sampling, banned_ids=frozenset([6]), schema={"type": "object"}))
    sent = server.requests[0].sampling
    biases = {int(id): bias for id, bias in dict(sent["logit_bias"]).items()}
    assert (sent["temperature"], sent.get("seed", sent.get("sampling_seed"))) == (0, 7)
    assert biases[5] == 1.5 and biases[6] <= -100
    assert server.requests[0].schema == {"type": "object"}


@pytest.mark.parametrize("count", [0, 2])
async def test_each_id_has_its_logprobs(server, engine, count):
    server.reply(500, [501, 502], 0.01, 503)
    listener = Collector()
    await engine.generate(job(logprobs=count), listener)
    assert listener.scores == [
        Score(logprob(id), alternatives(id, count)) for id in (500, 501, 502, 503, EOS)
    ]


@pytest.mark.parametrize(
    ("steps", "error"),
    [
        ([Refuse(400)], BadRequest),
        ([Refuse(429)], Overloaded),
        ([Refuse(500)], EngineError),
        ([Refuse(503)], EngineError),
        ([Fail(400)], BadRequest),
        ([Fail(503, "The request queue is full.")], Overloaded),
        ([Cut()], EngineError),
        ([500, 0.01, Fail()], EngineError),
        ([500, 0.01, Cut()], EngineError),
        ([500, End()], EngineError),
        ([500, b"data: {oops\n\n", End()], EngineError),
    ],
)
async def test_a_fault_is_an_error_and_the_next_job_is_well(server, engine, steps, error):
    server.reply(*steps)
    with pytest.raises(error):
        await run(engine, job())
    assert (await run(engine, job()))[0] == [EOS]


async def test_cancelling_in_prefill_ends_the_work(server, engine):
    server.reply(asyncio.Event())
    task = asyncio.create_task(run(engine, job()))
    await until(lambda: server.running)
    task.cancel()
    await until(lambda: not server.running)
    assert server.requests[0].output == []


async def test_a_lagging_client_stops_the_reading(server, engine):
    server.reply(500, gate := asyncio.Event(), 501, 502)
    listener = Collector()
    listener.lag = asyncio.get_running_loop().create_future()
    task = asyncio.create_task(engine.generate(job(), listener))
    await until(lambda: listener.ids or server.kind == "llama-server")  # whose progress event comes first
    gate.set()
    await until(lambda: server.requests and server.requests[0].finish)
    await asyncio.sleep(0.02)
    assert 501 not in listener.ids or listener.received == 1
    assert not task.done()
    listener.lag.set_result(None)
    await task
    assert listener.ids == [500, 501, 502, EOS]


@pytest.mark.parametrize(
    "message",
    [
        "bad key sk-secret",
        "Failed to parse input at pos 0: private words",
        "1 validation error {'input': 'private words'}",
        "cannot use 'private words'",
        "cannot use [100, 101, 102]",
    ],
)
@pytest.mark.parametrize("status", [400, 500])
async def test_an_error_shows_neither_the_key_nor_what_the_engine_quotes(message, status):
    async with scripted("vllm", key="sk-secret") as server, started(server.spec, key="sk-secret") as engine:
        server.reply(Refuse(status, message))
        with pytest.raises((BadRequest, EngineError)) as caught:
            await run(engine, job())
    assert message[:7] in caught.value.message
    assert not any(word in caught.value.message for word in ("sk-secret", "private", "101"))


async def test_the_engines_own_prompt_and_tokens_can_be_asked_for(server, engine):
    request = {"messages": [{"role": "user", "content": "Hi"}]}
    assert await engine.chat_prompt(request) is None
    server.chat_prompt = [4, 5, 6]
    assert await engine.chat_prompt(request) == (3 if server.kind == "llama-server" else [4, 5, 6])
    assert "tool_choice" not in server.chat_requests[-1]
    assert await engine.tokenize("Hello there") == smollm().encode("Hello there")


async def test_health_follows_the_server(server, engine):
    server.loading = True
    assert not await engine.healthy()
    await server.stop()
    assert not await engine.healthy()
    server.loading = False
    await server.start()
    assert await engine.healthy()


async def test_a_loading_engine_is_waited_for_with_one_line(server, caplog):
    server.loading = True
    asyncio.get_running_loop().call_later(0.3, setattr, server, "loading", False)
    with caplog.at_level(logging.INFO, "sideband"):
        async with started(server.spec, context_length=80) as engine:
            assert (engine.info.model, engine.info.context_length) == ("scripted", 80)
    assert [record.getMessage() for record in caplog.records] == [
        f"Waiting for {server.spec}, which is loading"
    ]


@pytest.mark.parametrize(("kind", "actual"), list(itertools.permutations(KINDS, 2)))
async def test_a_server_of_another_kind_is_refused(kind, actual):
    async with scripted(actual) as server:
        with pytest.raises(SetupError, match=f"does not answer as {kind} does"):
            async with started(f"{kind}={server.url}"):
                pass


@pytest.mark.parametrize("kind", KINDS)
async def test_a_missing_key_a_wrong_key_and_a_stopped_server_are_told_apart(kind):
    async def complaint(spec, **setup):
        with pytest.raises(SetupError) as caught:
            async with started(spec, **setup):
                pass
        assert "secret" not in str(caught.value) and "\n" not in str(caught.value)
        return str(caught.value)

    async with scripted(kind, key="right") as server:
        assert "needs a key" in await complaint(server.spec)
        assert "refused our key" in await complaint(server.spec, key="secret")
    assert "Connection refused" in await complaint(server.spec.replace("//", "//user:secret@"))


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/"])
async def test_a_url_may_have_a_prefix_and_an_ending(ending):
    async with scripted("vllm", prefix="/pool/a") as server, started(server.spec + ending) as engine:
        assert engine.label == server.spec
        assert (await run(engine, job()))[0] == [EOS]


@pytest.mark.parametrize(
    "spec",
    [
        "",
        "sglang",
        "sglang=",
        "tgi=x",
        "http://u:secret@h",
        "vllm=ftp://u:secret@h",
        "vllm=http://u:secret@h:x",
    ],
)
def test_a_bad_spec_is_one_line_without_its_password(spec):
    with pytest.raises(SetupError, match="--engine") as caught:
        adapter(spec)
    assert "secret" not in str(caught.value)


def test_a_key_is_never_shown_and_cannot_add_a_header():
    setup = EngineSetup("model", "format", smollm(), key="secret\r\nX: y")
    with pytest.raises(SetupError) as caught:
        make_engine("vllm=127.0.0.1:1", setup)
    assert "secret" not in f"{setup} {caught.value}"


@pytest.mark.parametrize("name", SERVERS)
@pytest.mark.parametrize("vision", [False, True])
async def test_vision_is_claimed_only_where_images_work(name, vision):
    async with scripted(name, vision=vision) as server, started(server.spec) as engine:
        assert engine.info.vision == (vision and name not in ("vllm", "llama-server"))
        if engine.info.vision:
            _, finish = await run(engine, job(images=(IMAGE,)))
            assert (server.requests[0].images, finish.prompt_tokens) == ([IMAGE.url], 3 + IMAGE_TOKENS)
        else:
            with pytest.raises(BadRequest):
                await run(engine, job(images=(IMAGE,)))


@pytest.mark.parametrize("name", ["sglang", "vllm-scale-out"])
async def test_images_shorten_the_reply_until_they_overflow(name):
    async with scripted(name, vision=True, context_length=40) as server, started(server.spec) as engine:
        server.script = lambda request: itertools.repeat(500)
        for limit, given in [(5, 5), (30, 37 - IMAGE_TOKENS), (37, 37 - IMAGE_TOKENS)]:
            assert len((await run(engine, job(max_tokens=limit, images=(IMAGE,))))[0]) == given
        with pytest.raises(ContextOverflow, match=f"{3 + 3 * IMAGE_TOKENS} tokens > 40"):
            await run(engine, job(max_tokens=5, images=(IMAGE,) * 3))


async def test_sglang_is_told_to_abort_only_what_it_has_not_finished():
    async with scripted("sglang") as server, started(server.spec) as engine:
        await run(engine, job())
        server.reply(500, asyncio.Event())
        await engine.generate(job(), Collector(limit=1))
        await until(lambda: server.aborted)
        finished, halted = (request.json["rid"] for request in server.requests)
        assert server.aborted == [halted] and len(finished) == len(halted) and finished != halted


async def test_a_vllm_that_refuses_bans_runs_without_them():
    async with scripted("vllm", speculative=True) as server, started(server.spec) as engine:
        for _ in range(2):
            assert (await run(engine, job(banned_ids=frozenset([6]))))[0] == [EOS]
        assert len(server.requests) == 3
        with pytest.raises(BadRequest, match="logit_bias"):
            await run(engine, job(sampling=Sampling(logit_bias={6: 1})))


async def test_llama_server_is_left_at_a_stop_id_with_the_cached_count_known():
    async with scripted("llama-server") as server, started(server.spec) as engine:
        await run(engine, job())
        server.reply(500, 7, asyncio.Event())
        ids, finish = await run(engine, job(stop_ids=[7]))
        assert (ids, finish.reason, finish.cached_tokens) == ([500, 7], "stop", 2)
        await until(lambda: not server.running)


async def test_llama_servers_end_token_is_given_even_after_half_a_character():
    async with scripted("llama-server") as server, started(server.spec) as engine:
        server.reply(500, smollm().encode("🦜")[0], EOS)
        ids, finish = await run(engine, job())
        assert (ids, finish.reason) == ([500, EOS], "stop")
