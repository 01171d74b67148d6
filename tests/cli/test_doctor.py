"""`sideband doctor`, run as a command against scripted engines that each have one thing wrong."""

import asyncio
import re

import msgspec
import pytest
from aiohttp import web

from sideband.apis.chat import ChatExchange
from sideband.codec.assembler import Assembler
from tests import families
from tests import rig as rigs
from tests.command import run
from tests.engines.conftest import llama_server_url  # noqa: F401 (a fixture)
from tests.scripted.engine import Fail
from tests.scripted.llama_server import ScriptedLlamaServer
from tests.scripted.sglang import ScriptedSglang
from tests.scripted.vllm import ScriptedVllm

FAMILY = "qwen"
CALL = rigs.says(FAMILY, "", ("get_weather", {"city": "Lisbon"}))
ANSWER = rigs.says(FAMILY, "It is clear.")
REPLICA_CHECKS = ["answers", "tokenizer", "context", "round trip", "cache", "streaming", "prompts"]


def our_prompt(request, family=FAMILY):
    conversation = ChatExchange(msgspec.json.encode(request)).request.conversation
    return Assembler(rigs.model(family)).render(conversation).ids


def sound(kind=ScriptedSglang, call=CALL, answer=ANSWER, **options):
    """An engine whose model writes `call` when asked for the weather, and otherwise `answer`."""

    def script(request):
        before, _, forced = rigs.spell(FAMILY, request.prompt).rpartition("«<|im_start|>»assistant\n")
        reply = call if before.endswith("Lisbon?«<|im_end|>»\n") else answer
        if not reply.startswith(forced):
            reply = CALL if "«<tool_call>»" in forced else forced + "1, 2, 3"
        return rigs.encode(FAMILY, reply[len(forced) :])

    engine = rigs.scripted(FAMILY, kind, **({"incremental": True} if kind.kind == "sglang" else {}) | options)
    engine.script, engine.chat_prompt = script, our_prompt
    return engine


class Output:
    def __init__(self, result):
        self.status, self.text = result.returncode, result.stdout
        assert "Traceback" not in result.stderr
        found = re.findall(r"^  (ok|skip|advice|fault) +(\w+(?: trip)?) +(.*(?:\n {8}.*)*)", self.text, re.M)
        self.levels = {check: level for level, check, _ in found}
        self.words = {check: " ".join(words.split()) for _, check, words in found}
        self.unwell = {check: level for level, check, _ in found if level != "ok"}


async def doctor(*engines, args=(), model=None):
    specs = [word for engine in engines for word in ("--engine", engine.spec)]
    command = "doctor", model or families.folder(FAMILY), *specs, *args
    return Output(await asyncio.to_thread(run, *command, env={"COLUMNS": "200"}))


@pytest.mark.parametrize("kind", [ScriptedSglang, ScriptedVllm, ScriptedLlamaServer])
async def test_a_sound_engine_passes_every_check(kind):
    async with sound(kind) as engine:
        output = await doctor(engine)
    assert (output.status, output.levels) == (0, dict.fromkeys(REPLICA_CHECKS, "ok"))
    assert output.words["round trip"] == 'get_weather {"city": "Lisbon"}, then "It is clear."'
    verdict = "same length" if kind is ScriptedLlamaServer else "same ids"
    rows = re.findall(rf"(no|one) (omitted|none|auto) (\d+) \3 {verdict}", output.words["prompts"])
    assert len(set(rows)) == 6
    assert output.text.endswith("\nNo faults.\n")
    assert " \n" not in output.text


async def test_a_dead_replica_is_a_fault_and_the_other_is_still_checked():
    async with sound() as alive, sound() as dead:
        await dead.stop()
        output = await doctor(dead, alive)
    assert output.status == 1
    assert re.search(rf"{dead.spec}\n  fault +answers .*check the URL and that it runs", output.text)
    assert output.levels["cache"] == "ok"
    assert output.text.endswith("\n1 fault.\n")


async def test_an_engine_that_never_loads_is_given_up_on():
    async with sound() as engine:
        engine.loading = True
        output = await doctor(engine, args=["--timeout", 0.3])
    assert (output.status, output.unwell) == (1, {"answers": "fault"})
    assert "raise --timeout" in output.words["answers"]


async def test_an_engine_that_answers_but_is_unhealthy_is_a_fault():
    class Unhealthy(ScriptedVllm):
        async def health(self, http):
            return web.Response(status=500)

    async with sound(Unhealthy) as engine:
        output = await doctor(engine)
    assert (output.status, output.unwell) == (1, {"answers": "fault"})
    assert "fails its health check" in output.words["answers"]


async def test_an_engines_key_is_needed_and_never_shown():
    async with sound(key="right-key") as engine:
        wrong = await doctor(engine, args=["--engine-key", "wrong-key"])
        right = await doctor(engine, args=["--engine-key", "right-key"])
    assert (wrong.status, right.status) == (1, 0)
    assert "refused our key" in wrong.words["answers"]
    assert "wrong-key" not in wrong.text
    assert "right-key" not in right.text


async def test_replicas_must_serve_one_model():
    async with sound(model="big") as one, sound(model="small") as two:
        output = await doctor(one, two)
    assert (output.status, output.unwell) == (1, {"agreement": "fault"})
    assert f"{one.spec} serves big, {two.spec} serves small" in output.words["agreement"]


async def test_replicas_should_have_one_context_length():
    async with sound(context_length=50000) as one, sound() as two:
        output = await doctor(one, two)
    assert (output.status, output.unwell) == (0, {"context": "advice"})
    assert output.words["agreement"] == "2 replicas serve scripted"
    assert "every conversation is held to 50,000 tokens" in output.words["context"]


async def test_another_tokenizer_is_a_fault_that_ends_the_checks():
    async with rigs.scripted("deepseek-v4") as engine:
        output = await doctor(engine)
    assert (output.status, output.levels) == (1, {"answers": "ok", "tokenizer": "fault"})
    assert str(engine.vocabulary.encode("The")[0]) in output.words["tokenizer"]
    assert "Give as MODEL the model that the engine serves" in output.words["tokenizer"]


async def test_a_short_context_names_the_engines_own_option():
    async with sound(ScriptedVllm, context_length=4096) as engine:
        output = await doctor(engine)
    assert (output.status, output.unwell) == (0, {"context": "advice"})
    assert re.match(r"4,096 tokens.*--max-model-len", output.words["context"])
    assert output.text.endswith("\nNo faults, 1 piece of advice.\n")


async def test_a_short_context_that_we_set_names_our_option():
    async with sound(ScriptedVllm) as engine:
        output = await doctor(engine, args=["--context-length", 4096])
    assert "Sideband's --context-length" in output.words["context"]


async def test_a_cumulative_stream_is_advised_against():
    async with sound(incremental=False) as engine:
        output = await doctor(engine)
    assert (output.status, output.unwell) == (0, {"streaming": "advice"})
    assert "--incremental-streaming-output" in output.words["streaming"]


async def test_a_buffered_stream_is_noticed():
    async with sound() as engine:
        script, count = engine.script, rigs.encode(FAMILY, "1, " * 30)
        engine.script = lambda request: [count] if len(request.prompt) < 100 else script(request)
        output = await doctor(engine)
    assert (output.status, output.unwell) == (0, {"streaming": "advice"})
    assert "turn its buffering off" in output.words["streaming"]


async def test_a_cache_that_misses_is_a_fault():
    class Forgetful(ScriptedSglang):
        def _cached(self, prompt):
            return 0

    async with sound(Forgetful) as engine:
        output = await doctor(engine)
    assert (output.status, output.unwell) == (1, {"cache": "fault"})
    assert re.search(r"found 0 of.*--disable-radix-cache.*load balancer", output.words["cache"])


async def test_cached_tokens_that_are_not_reported_are_not_taken_for_a_miss():
    class Silent(ScriptedVllm):
        def events(self, request, ids):
            return re.sub(rb'\{"cached_tokens":\d+\}', b"null", super().events(request, ids))

    async with sound(Silent) as engine:
        output = await doctor(engine)
    assert (output.status, output.unwell) == (0, {"cache": "advice"})
    assert "--enable-prompt-tokens-details" in output.words["cache"]


async def test_a_model_that_only_writes_malformed_calls_is_a_fault():
    async with sound(call=CALL.replace('"arguments":', '"arguments"')) as engine:
        output = await doctor(engine)
    assert (output.status, output.unwell) == (1, {"round trip": "fault"})
    assert re.match(r"no usable call.*--format", output.words["round trip"])


async def test_a_model_that_calls_only_when_forced_gets_advice():
    async with sound(call=ANSWER) as engine:
        output = await doctor(engine)
    assert (output.status, output.unwell) == (0, {"round trip": "advice"})
    assert output.words["round trip"].startswith("only with tool_choice required: get_weather")


async def test_an_engine_that_fails_to_generate_is_a_fault():
    async with sound() as engine:
        engine.script = lambda request: [Fail(500, "out of memory")]
        output = await doctor(engine)
    assert (output.status, output.unwell) == (1, {"round trip": "fault", "streaming": "fault"})
    assert "out of memory" in output.words["round trip"]


async def test_where_the_engines_own_prompt_differs_the_text_is_shown():
    extra = rigs.encode(FAMILY, "«<|im_start|>»system\nCall no tools.«<|im_end|>»\n")
    async with sound() as engine:
        engine.chat_prompt = lambda body: our_prompt(body) + extra * (body.get("tool_choice") == "none")
        output = await doctor(engine)
    words = output.words["prompts"]
    assert (output.status, output.unwell) == (0, {"prompts": "advice"})
    rows = re.findall(r"(\w+) (\d+) (\d+) differs", words)
    assert [(choice, int(theirs) - int(ours)) for choice, theirs, ours in rows] == [("none", len(extra))] * 2
    assert r"the engine has '<|im_start|>system\nCall no tools.<|im_end|>\n' and we have nothing" in words


async def test_without_a_chat_route_our_lengths_stand_alone():
    async with sound() as engine:
        engine.chat_prompt = None
        output = await doctor(engine)
    assert (output.status, output.unwell) == (0, {"prompts": "skip"})
    assert "tools tool_choice ours no omitted 15" in output.words["prompts"]


async def test_an_engines_words_are_neither_markup_nor_terminal_codes():
    async with sound(model="[bold]x[/bold]\x1b[2J") as engine:
        output = await doctor(engine)
    assert output.words["answers"] == r"serves [bold]x[/bold]\x1b[2J"


async def test_replicas_that_disagree_on_the_implied_notice_are_a_fault():
    family = "kimi-k3"
    call = rigs.encode(family, rigs.says(family, "", ("get_weather", {"city": "Lisbon"})))
    async with rigs.scripted(family, incremental=True) as one, rigs.scripted(family, incremental=True) as two:
        for engine, choice in (one, "none"), (two, "auto"):
            engine.script = lambda request: call
            engine.chat_prompt = lambda body, choice=choice: our_prompt(
                {"tool_choice": choice} | body, family
            )
        output = await doctor(one, two, model=families.folder(family))
    assert (output.status, output.unwell["agreement"]) == (1, "fault")
    assert "--implied-none-notice" in output.words["agreement"]


def test_the_embedded_engine_and_the_default_model_are_sound():
    output = Output(run("doctor"))
    assert (output.status, output.unwell) == (0, {"prompts": "skip"})
    assert "Lisbon" in output.words["round trip"]


def test_a_model_without_calls_on_a_real_llama_server_gets_plain_turns(llama_server_url):  # noqa: F811
    output = Output(run("doctor", families.SMOLLM, "--engine", f"llama-server={llama_server_url}"))
    assert (output.status, output.levels["tokenizer"], output.levels["cache"]) == (0, "ok", "ok")
    assert "--ctx-size" in output.words["context"]
    assert re.match(r"two plain turns.*--format can name one", output.words["round trip"])
