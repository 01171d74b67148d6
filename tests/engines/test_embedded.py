import asyncio
import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from sideband.codec.files import read_config
from sideband.codec.ids import Ids
from sideband.conversation import Sampling
from sideband.engines.embedded import Embedded
from sideband.engines.embedded.sampler import Sampler
from sideband.engines.embedded.shape import plan_memory, read_shape
from sideband.engines.engine import EngineSetup, Job
from sideband.errors import BadRequest, ContextOverflow, SetupError
from tests import families
from tests.families import GRANITE, SMOLLM

GREEDY = Sampling(temperature=0)
PROMPT = [(index * 7919 + 13) % 40_000 for index in range(300)]
STOP = 2
TINY = {
    "model_type": "qwen3",
    "vocab_size": 49_152,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "attention_bias": True,
    "max_position_embeddings": 2048,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "eos_token_id": STOP,
}


def write_tiny(folder, **changed):
    """An untied, sharded model with biases and q/k norms, whose weights follow from a formula."""
    sizes = {
        "lm_head.weight": (49_152, 16),
        "model.embed_tokens.weight": (49_152, 16),
        "model.norm.weight": (16,),
    }
    for layer in ("model.layers.0", "model.layers.1"):
        for name, size in {"q": (32, 16), "k": (16, 16), "v": (16, 16), "o": (16, 32)}.items():
            sizes[f"{layer}.self_attn.{name}_proj.weight"] = size
            sizes[f"{layer}.self_attn.{name}_proj.bias"] = size[:1]
        for name, size in {"gate": (24, 16), "up": (24, 16), "down": (16, 24)}.items():
            sizes[f"{layer}.mlp.{name}_proj.weight"] = size
        sizes |= {f"{layer}.self_attn.{name}_norm.weight": (8,) for name in "qk"}
        sizes |= {f"{layer}.{name}_layernorm.weight": (16,) for name in ("input", "post_attention")}
    random = np.random.RandomState(0)
    tensors = {
        name: random.uniform(-1, 1, size).astype(np.float32)
        for name, size in (sizes | changed).items()
        if size
    }
    shards = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "config.json").write_text(json.dumps(TINY))
    return str(folder)


class Heard:
    def __init__(self, halt_after=None, log=None):
        self.ids, self.scores, self.received = [], [], 0
        self.halt_after, self.log, self.waiting = halt_after, log, None

    def take(self, ids, scores):
        self.ids += ids
        self.scores += scores or []
        self.received += 1
        if self.log is not None:
            self.log.append(self)
        return len(self.ids) != self.halt_after

    def backlog(self):
        return self.waiting


@pytest.fixture
async def started():
    engines = []

    async def start(model, context_length=None):
        vocabulary = families.vocabulary(GRANITE if model == GRANITE else SMOLLM)
        engines.append(Embedded("", EngineSetup(model, "plain", vocabulary, context_length)))
        await engines[-1].start()
        return engines[-1]

    yield start
    for engine in engines:
        await engine.close()


@pytest.fixture
async def engine(started, tmp_path):
    return await started(write_tiny(tmp_path))


async def run(engine, prompt, max_tokens=4, heard=None, stop=STOP, sampling=GREEDY, **fields):
    heard = heard or Heard()
    job = Job(Ids.of(prompt), max_tokens, frozenset([stop]), sampling, **fields)
    heard.finish = await engine.generate(job, heard)
    return heard


# From transformers 5.27.1, in float32.
@pytest.mark.parametrize(
    ("model", "top"),
    [
        (GRANITE, {100257: -4.0827, 198: -4.1241, 271: -5.2241}),
        (SMOLLM, {81: -3.6576, 85: -4.2372, 25380: -4.6424}),
        ("tiny", {3100: -7.3151, 45994: -7.4194, 35670: -7.6341}),
    ],
)
async def test_logprobs_equal_those_of_transformers(started, tmp_path, model, top):
    engine = await started(write_tiny(tmp_path) if model == "tiny" else model)
    heard = await run(engine, PROMPT, 1, logprobs=3)
    assert dict(heard.scores[0].top) == pytest.approx(top, abs=1e-3)
    assert (heard.ids[0], heard.scores[0].logprob) == heard.scores[0].top[0]


async def test_a_job_ends_on_a_stop_id_its_limit_the_context_or_a_halt(engine):
    free = await run(engine, PROMPT)
    assert (len(free.ids), free.finish.reason, free.finish.prompt_tokens) == (4, "length", 300)
    stopped = await run(engine, PROMPT, stop=free.ids[0])
    assert (stopped.ids, stopped.finish.reason) == (free.ids[:1], "stop")
    halted = await run(engine, PROMPT, heard=Heard(halt_after=2))
    assert (halted.ids, halted.finish.reason) == (free.ids[:2], "halted")
    assert len((await run(engine, [5] * 2046)).ids) == 2
    with pytest.raises(ContextOverflow):
        await run(engine, [5] * 2048)


async def test_interleaved_conversations_reuse_their_prefixes_and_give_the_same_ids(
    engine, started, tmp_path
):
    prompts = [PROMPT[:100] + [number] * 200 for number in (7, 8, 9)]
    firsts = [await run(engine, prompt) for prompt in prompts]
    assert [first.finish.cached_tokens for first in firsts] == [0, 100, 100]
    for prompt, first in zip(prompts, firsts, strict=True):
        warm = await run(engine, prompt + first.ids + [11])
        cold = await run(await started(str(tmp_path)), prompt + first.ids + [11])
        assert (warm.finish.cached_tokens, warm.ids) == (303, cold.ids)
    assert (await run(engine, prompts[0])).finish.cached_tokens == 299


async def test_old_prefixes_make_way(engine):
    for number in range(10, 22):
        await run(engine, [number] * 600, 1)
    assert [(await run(engine, [number] * 600, 1)).finish.cached_tokens for number in (21, 10)] == [599, 0]


async def test_cancelling_ends_a_prefill_and_keeps_what_was_done(engine, monkeypatch):
    decoder, loop = engine._model.decoder, asyncio.get_running_loop()
    forward = decoder.forward

    async def cancel():
        task.cancel()

    def forward_and_cancel(*arguments):
        asyncio.run_coroutine_threadsafe(cancel(), loop).result()
        return forward(*arguments)

    monkeypatch.setattr(decoder, "forward", forward_and_cancel)
    task = asyncio.create_task(run(engine, PROMPT * 6))
    await asyncio.wait([task])
    assert task.cancelled()
    assert (await run(engine, PROMPT * 6)).finish.cached_tokens == 256


async def test_jobs_take_turns_and_a_slow_reader_holds_back_only_its_own(engine):
    log = []
    slow, *others = [Heard(log=log) for _ in range(9)]
    slow.waiting = asyncio.get_running_loop().create_future()
    held = asyncio.create_task(run(engine, [5], 20, slow))
    await asyncio.gather(*[run(engine, [5], 20, heard) for heard in others])
    assert not slow.ids and set(log[:9]) == set(others[:3])
    slow.waiting.set_result(None)
    await held
    assert all(heard.ids == slow.ids for heard in others)


async def test_a_seed_repeats_and_bans_and_biases_apply(engine):
    seeded = [(await run(engine, [5], sampling=Sampling(seed=seed))).ids for seed in (-1, -1, 2)]
    assert seeded[0] == seeded[1] != seeded[2]
    biased = Sampling(logit_bias={77: 100, 78: 60})
    assert (await run(engine, [5], sampling=biased)).ids == [77] * 4
    assert (await run(engine, [5], sampling=biased, banned_ids=frozenset([77]))).ids == [78] * 4
    with pytest.raises(BadRequest, match="logit_bias"):
        await run(engine, [5], sampling=Sampling(logit_bias={-1: 1}))


@pytest.mark.parametrize(
    ("fields", "drawn"),
    [
        ({}, {0, 1, 2, 3}),
        ({"top_k": 0, "top_p": 1, "min_p": 0}, {0, 1, 2, 3}),
        ({"temperature": 0.01}, {0}),
        ({"top_k": 3}, {0, 1, 2}),
        ({"top_p": 0.6}, {0, 1}),
        ({"top_p": 0}, {0}),
        ({"top_k": 2, "top_p": 0.55}, {0}),
        ({"min_p": 0.4}, {0, 1, 2}),
    ],
)
def test_sampling_fields_narrow_the_draw(fields, drawn):
    sampler = Sampler(Job(Ids.of([0]), 1, frozenset(), Sampling(seed=0, **fields)), 4)
    assert {sampler.pick(np.log([0.4, 0.3, 0.2, 0.1]), None) for _ in range(200)} == drawn


@pytest.mark.parametrize(
    ("fields", "picked"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0]),
        ({"repetition_penalty": 2}, [1, 0, 0, 0]),
    ],
)
def test_only_the_repetition_penalty_counts_the_prompt(fields, picked):
    sampler = Sampler(Job(Ids.of([0]), 1, frozenset(), Sampling(temperature=0, **fields)), 3)
    assert [sampler.pick(np.array([4.0, 3.0, -1.0]), None) for _ in range(4)] == picked


async def test_a_schema_holds_even_a_model_that_only_wants_to_pad(engine):
    vocabulary = families.vocabulary(SMOLLM)
    schema = {
        "type": "object",
        "properties": {"città": {"enum": ["<|im_end|>"]}, "ok": {"type": "boolean"}},
        "required": ["città", "ok"],
        "additionalProperties": False,
    }
    padding = Sampling(seed=0, logit_bias={vocabulary.encode(" ")[0]: 100, STOP: 50})
    heard = await run(engine, [5], 600, sampling=padding, schema=schema)
    assert heard.finish.reason == "stop" and heard.ids.index(STOP) == len(heard.ids) - 1
    assert json.loads(vocabulary.decode(heard.ids[:-1]))["città"] == "<|im_end|>"
    for refused in ({"type": "colour"}, {"type": "integer", "minimum": 2, "maximum": 1}):
        with pytest.raises(BadRequest, match="schema"):
            await run(engine, [5], schema=refused)


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "gemma2"},
        {"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"]},
        {"model_type": "granitemoehybrid", "layer_types": ["attention"], "position_embedding_type": "nope"},
        {"num_local_experts": 8},
        {"rope_scaling": {"rope_type": "llama3"}},
        {"rope_parameters": {"rope_type": "yarn"}},
        {"sliding_window": 512},
        {"hidden_act": "gelu"},
        {"quantization_config": {}},
        {"num_hidden_layers": 10**10},
    ],
)
async def test_what_it_cannot_run_is_refused_from_the_config_alone(started, tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps(TINY | change))
    with pytest.raises(SetupError, match=r"(cannot run|too little memory).*--engine"):
        await started(str(tmp_path))


@pytest.mark.parametrize("tensor", [{"lm_head.weight": None}, {"model.layers.0.self_attn.sinks": (4,)}])
async def test_a_missing_or_unknown_tensor_is_named(started, tmp_path, tensor):
    with pytest.raises(SetupError, match=r"lm_head|sinks"):
        await started(write_tiny(tmp_path, **tensor))


def test_the_context_is_what_memory_can_hold(monkeypatch):
    shape = read_shape(GRANITE, read_config(families.folder(GRANITE) / "config.json"))
    monkeypatch.setattr("sideband.engines.embedded.shape._machine_bytes", lambda: 4 << 30)
    for asked in (None, 2000):
        plan = plan_memory(shape, asked)
        assert plan.jobs >= 1 and plan.context_length >= 2000
        assert shape.weight_bytes + (plan.jobs + 1) * plan.context_length * shape.token_bytes < 3 << 30
    with pytest.raises(SetupError, match="--context-length"):
        plan_memory(shape, 32_768)


def test_importing_it_does_not_import_numpy():
    code = "import sys, sideband.engines.embedded; print(sorted({'numpy', 'llguidance'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"[]\n"
