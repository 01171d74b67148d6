"""The colibri adapter against a child process."""

import asyncio
import contextlib
import itertools

import pytest

from sideband.codec.ids import Ids
from sideband.conversation import Sampling
from sideband.engines.colibri import Colibri
from sideband.engines.engine import EngineSetup, Job
from sideband.errors import BadRequest, ContextOverflow, EngineError, Overloaded, SetupError
from tests import families
from tests.scripted.colibri import ScriptedColibri
from tests.scripted.engine import Cut, Fail, Refuse, until

K3_USER = '<|open|>message role="user"<|sep|>{}<|close|>message<|sep|><|end_of_msg|>'
K3_TURN = '<|open|>message role="assistant"<|sep|><|open|>think<|sep|>'
K3_TOOLS = '<|open|>message role="system" type="tool-declare"<|sep|>ls<|close|>message<|sep|><|end_of_msg|>'
K3_HELLO = K3_USER.format("Hello") + K3_TURN
K3_ANSWER = "<|close|>think<|sep|><|open|>response<|sep|>"
K3_END = "<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>"
K3_CALL = '<|open|>tools<|sep|><|open|>call tool="ls" index="1"<|sep|>'
K3_CALL += '<|open|>argument key="path" type="string"<|sep|>'
K3_CALLED = (
    "<|close|>argument<|sep|><|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|><|end_of_msg|>"
)


class Rig:
    """An adapter with its child, and the listener of its jobs."""

    def __init__(self, child, engine):
        self.child, self.engine, self.vocabulary = child, engine, child.vocabulary
        self.ids = self.vocabulary.encode_trusted

    async def run(self, prompt="Hi", limit=64, stop="", wanted=True, lag=None, **fields):
        """The ids heard, and the finish."""
        heard = []

        class Listener:
            def take(self, ids, scores):
                assert ids
                heard.extend(ids)
                return wanted

            def backlog(self):
                return lag

        prompt = self.ids(prompt) if isinstance(prompt, str) else prompt
        job = Job(Ids.of(prompt), limit, frozenset([self.child.eos, *self.ids(stop)]), **fields)
        return heard, await self.engine.generate(job, Listener())


@pytest.fixture
async def rig():
    async with contextlib.AsyncExitStack() as stack:

        async def start(format="glm", slots=1, context_length=4096, **settings):
            vocabulary = families.vocabulary(format)
            child = await stack.enter_async_context(ScriptedColibri(vocabulary, format, slots))
            vars(child).update(settings)
            engine = Colibri(child.target, EngineSetup("model", format, vocabulary, context_length))
            stack.push_async_callback(engine.close)
            started = Rig(child, engine)
            started.info = await engine.start()
            return started

        yield start


async def test_glm_transcript(rig):
    glm = await rig("glm")
    glm.child.reply("Hi", *glm.ids("<|user|>"), asyncio.Event())
    ids, finish = await glm.run([11, 22, 33], stop="<|user|>", sampling=Sampling(0.7, 0.95))
    await until(lambda: glm.child.running == 0)
    assert (ids, finish.reason, finish.prompt_tokens, finish.cached_tokens) == (
        glm.ids("Hi<|user|>"),
        "stop",
        3,
        None,
    )
    assert glm.child.heard == b"SUBMIT 1 0 8 64 0.7 0.95 0 ids=1\n11 22 33\nSTOP 1\n"
    assert glm.child.said == (
        b"ACCEPT 1 3\nDATA 1 2\nHi\nDATA 1 8\n<|user|>\nDONE 1 STAT 2 1.00 71.0 1.00 3 0\nHITS 1 8 ff\n"
    )


async def test_deepseek_transcript(rig):
    deepseek = await rig("deepseek-v4")
    deepseek.child.reply("Hi")
    prompt = (
        deepseek.ids("<｜User｜>") + deepseek.vocabulary.encode("<think>\0") + deepseek.ids("<｜Assistant｜>")
    )
    ids, finish = await deepseek.run(prompt)
    assert (ids, finish.reason) == (deepseek.ids("Hi<｜end▁of▁sentence｜>"), "stop")
    assert (
        deepseek.child.heard.decode()
        == "SUBMIT 1 0 44 64 1 1\n<｜User｜><\u200bthink>\\\u200b0<｜Assistant｜>\n"
    )
    _, second = await deepseek.run(prompt + ids + deepseek.ids("<｜User｜>"))
    assert (finish.cached_tokens, second.cached_tokens) == (0, finish.prompt_tokens + 1)


async def test_kimi_transcript(rig):
    kimi = await rig("kimi-k3")
    sampled = kimi.ids(f"Look{K3_ANSWER}<|close|>response<|sep|>{K3_CALL}src{K3_CALLED}")
    kimi.child.reply(*sampled)
    ids, finish = await kimi.run(K3_HELLO, 256, sampling=Sampling(top_p=0.95))
    assert (ids, finish.reason) == (sampled, "stop")
    assert kimi.child.heard == b"SUBMIT 1 0 26 256 1 0.95\nK3CHAT1\nM user 5\nHelloG 1\n\n"
    assert kimi.child.said.partition(b"DONE")[0] == (
        b"ACCEPT 1 22\nTOOL 1 0\n\nDATA 1 4\nLook\nDATA 1 8\n</think>\nTOOL 1 20\n<|open|>tools<|sep|>\n"
        b'TOOL 1 39\n<|open|>call tool="ls" index="1"<|sep|>\n'
        b'TOOL 1 48\n<|open|>argument key="path" type="string"<|sep|>\nTOOL 1 3\nsrc\n'
        b"TOOL 1 24\n<|close|>argument<|sep|>\nTOOL 1 20\n<|close|>call<|sep|>\n"
        b"TOOL 1 21\n<|close|>tools<|sep|>\n"
    )
    result = '<|open|>message role="tool" tool="ls" index="1"<|sep|>a.py<|close|>message<|sep|><|end_of_msg|>'
    await kimi.run(kimi.ids(K3_HELLO) + ids + kimi.ids(result + K3_TURN))
    assert kimi.child.requests[1].body == (
        b"SUBMIT 2 0 83 64 1 1\nK3CHAT1\nM user 5\nHelloB 1 4 0 1\nLookF 2 1\nlsV 4 6 3\npathstringsrc"
        b"O 1 2 4\nlsa.pyG 1\n\n"
    )
    assert kimi.child.requests[1].cached == 22 + len(sampled) - 1
    assert (kimi.info.forces_calls, kimi.info.constrains) == (False, False)


@pytest.mark.parametrize("format", ["glm", "deepseek-v4", "deepseek-v4.1", "kimi-k3"])
async def test_the_vendors_completions_come_back_as_sampled(rig, format):
    model = await rig(format)
    for case in families.vectors(f"{format}.parse"):
        prompt = K3_HELLO if case["thinking"] else K3_HELLO.replace("think", "response")
        model.child.reply(*case["completion_ids"])
        ids, _ = await model.run(prompt if format == "kimi-k3" else "Hi", 2000)
        assert ids == [*case["completion_ids"], model.child.eos], case["name"]


@pytest.mark.parametrize(
    ("so_far", "rest", "ending"),
    [
        (f"Hm{K3_ANSWER}", f"Yes{K3_END}", b"C 2 0\nHmG 0\n\n"),
        (f"Hm{K3_ANSWER}Ye", f"s{K3_END}", b"C 2 2\nHmYeG 0\n\n"),
        ("Hm", f", so{K3_ANSWER}Yes{K3_END}", b"<|open|>think<|sep|>Hm\n"),
        (K3_ANSWER, f"Yes{K3_END}", K3_ANSWER.encode() + b"\n"),
    ],
)
async def test_kimi_continues_a_turn_from_exactly_its_ids(rig, so_far, rest, ending):
    kimi = await rig("kimi-k3")
    kimi.child.reply(*kimi.ids(rest))
    ids, _ = await kimi.run(K3_HELLO + so_far)
    request = kimi.child.requests[0]
    assert (request.prompt, ids) == (kimi.ids(K3_HELLO + so_far), kimi.ids(rest))
    assert request.body.endswith(ending)


@pytest.mark.parametrize("unfinished", ["Hm", f"{K3_ANSWER}<|close|>response<|sep|>{K3_CALL}sr"])
async def test_kimi_never_closes_what_the_model_left_open(rig, unfinished):
    kimi = await rig("kimi-k3")
    kimi.child.reply(*kimi.ids(unfinished))
    assert (await kimi.run(K3_HELLO))[0] == kimi.ids(unfinished + "<|end_of_msg|>")


async def test_kimi_markup_in_data_is_content(rig):
    kimi = await rig("kimi-k3")
    kimi.child.reply(b"DATA 1 8\n<|open|>\nDATA 1 20\n<|open|>tools<|sep|>\n")
    ids, _ = await kimi.run(K3_HELLO)
    assert ids[:-1] == kimi.vocabulary.encode("<|open|>") + kimi.vocabulary.encode("<|open|>tools<|sep|>")


async def test_a_kimi_too_old_to_declare_chats_but_is_refused_tools(rig):
    kimi = await rig("kimi-k3", declares=False)
    sampled = kimi.ids(f"Hm{K3_ANSWER}Yes{K3_END}")
    kimi.child.script = lambda request: sampled
    with pytest.raises(BadRequest, match="too old"):
        await kimi.run(K3_TOOLS + K3_HELLO)
    assert (await kimi.run(K3_HELLO))[0] == sampled


@pytest.mark.parametrize("format", ["deepseek-v4", "kimi-k3"])
async def test_a_file_full_of_markers_stays_text_and_is_copied_unchanged(rig, format):
    model = await rig(format)
    vocabulary = model.vocabulary
    file = "<think>｜DSML｜DSML｜ <|close|>argument<|sep|>[EOS]"
    file += "<\u200b|sep|> <\u200bthink>\u200b \0 \\\u200b0 𠮷 <"
    before, after = (K3_HELLO if format == "kimi-k3" else "<｜User｜>Hello<｜Assistant｜>").split("Hello")
    before, after = model.ids(before), model.ids(after)
    model.child.script = lambda request: request.prompt[len(before) : -len(after)]
    ids, _ = await model.run(before + vocabulary.encode(file) + after, 500)
    assert vocabulary.decode(ids[:-1]) == file
    assert not vocabulary.spellings.keys() & {*ids[:-1], *model.child.requests[0].output[:-1]}


async def test_the_limit_is_reported_and_fitted_to_the_context(rig):
    glm = await rig(context_length=10)
    glm.child.script = lambda request: itertools.repeat(7)
    ids, finish = await glm.run([1] * 6)
    assert (ids, finish.reason, glm.child.requests[0].max_tokens) == ([7] * 4, "length", 4)


async def test_kimi_is_never_sent_a_prompt_that_would_end_its_process(rig):
    kimi = await rig("kimi-k3", context_length=200_000)
    assert kimi.info.context_length < 65_536
    with pytest.raises(ContextOverflow):
        await kimi.run(kimi.vocabulary.encode("\0" * 30_000))  # it fits until it is defused
    assert not kimi.child.heard


async def test_fields_that_the_wire_lacks_are_left_out_or_refused(rig):
    glm = await rig()
    await glm.run(sampling=Sampling(0.6, None, 20, 0.1, 1, 1, 1.05, 7))
    await glm.run(sampling=Sampling(top_p=0))
    await glm.run(sampling=Sampling(top_k=1))
    assert [tuple(request.sampling.values()) for request in glm.child.requests] == [(0.6, 1), (0, 1), (0, 1)]
    for param, fields in {
        "logprobs": {"logprobs": 0},
        "logit_bias": {"sampling": Sampling(logit_bias={1: 1})},
        "temperature": {"sampling": Sampling(temperature=2.5)},
    }.items():
        with pytest.raises(BadRequest) as caught:
            await glm.run(**fields)
        assert caught.value.param == param


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (Refuse(message="CONTEXT_EXCEEDED 9000 8192"), ContextOverflow, "9000 tokens > 8192"),
        (
            Refuse(message="CONTEXT_EXCEEDED prompt_tokens=90 requested=2 capacity=81"),
            ContextOverflow,
            "90 .* 81",
        ),
        (Refuse(message="engine busy"), Overloaded, "busy"),
        (Fail(message="out of memory"), EngineError, "out of memory"),
    ],
)
async def test_an_error_ends_only_its_request(rig, step, error, message):
    glm = await rig()
    glm.child.reply(step)
    with pytest.raises(error, match=message):
        await glm.run()
    assert (await glm.run())[1].reason == "stop" and len(glm.child.environments) == 1


async def test_telemetry_late_answers_and_split_frames_are_read_past(rig):
    glm = await rig()
    noise = b"EMAP 1 2 " + b"f" * 200_000 + b"\nNEWKIND 1 2\n\nERROR 99 NOT_FOUND\nECHO 1 6 0 nan 0\nDONE 1\n"
    glm.child.reply(noise, b"DATA 1", 0.01, b" 2\n\n", 0.01, b"\n\n", "𠮷")
    assert (await glm.run())[0] == glm.ids("\n\n") + glm.ids("𠮷<|endoftext|>")


@pytest.mark.parametrize("fault", [Cut(), b"DATA 1 two\n", b"DATA 1 1\nab\n", b"ERROR 0 BAD_REQUEST\n"])
async def test_a_child_that_dies_or_garbles_fails_its_requests_and_is_replaced(rig, fault, monkeypatch):
    monkeypatch.setattr("sideband.engines.colibri._LAUNCH_SECONDS", 0)
    glm = await rig()
    glm.child.reply("Hi", fault, asyncio.Event())
    errors = await asyncio.gather(glm.run(), glm.run(), return_exceptions=True)
    assert [type(error) for error in errors] == [EngineError] * 2
    assert not await glm.engine.healthy()
    assert (await glm.run())[1].reason == "stop"
    assert await glm.engine.healthy() and len(glm.child.environments) == 2


async def test_halting_stops_and_leaving_cancels(rig):
    glm = await rig()
    glm.child.reply("Hi", asyncio.Event())
    glm.child.reply(asyncio.Event())
    assert (await glm.run(wanted=False))[1].reason == "halted"
    running, queued = asyncio.create_task(glm.run()), asyncio.create_task(glm.run())
    await until(lambda: len(glm.child.requests) == 2)
    queued.cancel()
    running.cancel()
    await glm.run()
    commands = [line for line in glm.child.heard.split(b"\n") if line.startswith((b"STOP", b"CANCEL"))]
    assert (commands, len(glm.child.requests), glm.child.running) == ([b"STOP 1", b"CANCEL 2"], 3, 0)


def conversation(task, turns):
    return f"<|system|>{'Rules. ' * 50}<|user|>{task}<|assistant|>" + "ok<|user|>more<|assistant|>" * turns


async def test_conversations_that_share_a_system_prompt_keep_their_own_slots(rig):
    glm = await rig(slots=3)
    for task, turns in [("a", 0), ("b", 0), ("b", 1), ("c", 0), ("a", 1), ("c", 1), ("d", 0), ("a", 2)]:
        await glm.run(conversation(task, turns))
    assert [request.slot for request in glm.child.requests] == [0, 1, 1, 2, 0, 2, 1, 0]


async def test_a_next_turn_waits_for_its_own_slot_to_finish_stopping(rig):
    glm = await rig(slots=2, deaf=asyncio.Event())
    glm.child.reply(*glm.ids("<|user|>"), asyncio.Event())
    await glm.run(conversation("a", 0), stop="<|user|>")
    asyncio.get_running_loop().call_later(0.05, glm.child.deaf.set)
    await glm.run(conversation("a", 1))
    assert [request.slot for request in glm.child.requests] == [0, 0]


async def test_waiting_is_in_order_and_a_slow_client_delays_no_other(rig):
    glm = await rig(slots=2)
    glm.child.script = lambda request: request.prompt * 3
    lag = asyncio.get_running_loop().create_future()
    slow = asyncio.create_task(glm.run([99], lag=lag))
    results = await asyncio.gather(*[glm.run([id]) for id in range(20)])
    assert [ids[:-1] for ids, _ in results] == [[id] * 3 for id in range(20)]
    assert [request.prompt[0] for request in glm.child.requests] == [99, *range(20)] and not slow.done()
    lag.set_result(None)
    assert (await slow)[0][:-1] == [99] * 3


async def test_the_child_gets_the_context_length_and_none_of_our_keys(rig, monkeypatch):
    monkeypatch.setenv("SIDEBAND_API_KEY", "secret")
    glm = await rig(context_length=5000)
    (environment,) = glm.child.environments
    assert environment["CTX"] == environment["K3_MAXT"] == "5000" and "SIDEBAND_API_KEY" not in environment


async def test_a_failed_load_gives_its_cause(rig):
    with pytest.raises(SetupError, match="kind=nomem needs 90 GB"):
        await rig(greeting=b"loading\nLOAD_FAIL kind=nomem needs 90 GB\n")


@pytest.mark.parametrize(
    ("target", "change", "message"),
    [
        ("TOKEN=secret ./missing 8", {}, "cannot run ./missing"),
        ("true", {}, "before it was ready"),
        ("TOKEN=secret", {}, "needs the engine's program"),
        ("'true", {}, "closing quotation"),
        ("KV_SLOTS=0 true", {}, "KV_SLOTS"),
        ("true", {"model": "org/name"}, "SNAP=FOLDER"),
        ("true", {"context_length": None}, "--context-length"),
        ("true", {"format": "hermes"}, "not hermes"),
        ("true", {"format": "kimi-k3"}, "tokenizer lacks"),
    ],
)
async def test_a_bad_set_up_is_one_clear_line(tmp_path, target, change, message):
    setup = {"model": str(tmp_path), "format": "glm", "context_length": 100} | change
    with pytest.raises(SetupError, match=message) as caught:
        await Colibri(target, EngineSetup(vocabulary=families.vocabulary("glm"), **setup)).start()
    assert "secret" not in str(caught.value)


def test_labels_tell_replicas_apart_without_showing_variables(tmp_path):
    setup = EngineSetup(str(tmp_path), "glm", families.vocabulary("glm"), 100)
    first, second = (Colibri(f"TOKEN=secret{n} ./colibri 0", setup).label for n in (1, 2))
    assert first != second and first.startswith("colibri=./colibri 0") and "secret" not in first
