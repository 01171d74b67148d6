"""Each adapter's bytes-in, ids-out core, on recordings of real servers and on made-up streams."""

import itertools
import json
import random

import pytest

from sideband.engines.engine import Finish
from sideband.engines.llama_server import LlamaStream
from sideband.engines.sglang import SglangStream
from sideband.engines.stream import NO_LOGPROB, Refusal
from sideband.engines.vllm import VllmStream
from sideband.errors import BadRequest, ContextOverflow, EngineError
from tests import families
from tests.engines.harness import EOS, Collector, job, run, scripted, smollm, started
from tests.scripted.engine import End, Refuse, Request, event
from tests.scripted.llama_server import ScriptedLlamaServer

PARIS = [504, 3575, 282, 4649, 314, 7042, 30, EOS]
SPLIT = [81, 10813, 116, 246, 82, 180, 235, 121, 83]  # as the server gave them without streaming


def recording(name):
    """The request, the status and the body."""
    kind, number = name.split("/")
    (path,) = (families.DATA / "transcripts" / kind).glob(f"{number}-*")
    _, request, head, body = path.read_bytes().split(b"\n\n", 3)
    request = json.loads(request)
    return request.get("prompt", request.get("token_ids")), int(head.split()[1]), body


def play(stream, body, size):
    for start in range(0, len(body), size):
        if not stream.feed(body[start : start + size]):
            break
    return stream.finish()


def replay(name, size, **fields):
    prompt, _, body = recording(name)
    listener, work = Collector(), job(prompt, **fields)
    stream = VllmStream(work, listener) if "vllm" in name else LlamaStream(work, listener, smollm(), EOS)
    return listener, play(stream, body, size)


@pytest.mark.parametrize("size", [1, 97, 1 << 20])
@pytest.mark.parametrize(
    ("name", "ids", "finish"),
    [
        ("vllm/02", PARIS, Finish("stop", 22, 0)),
        ("vllm/16", PARIS, Finish("stop", 22, 0)),
        ("vllm/06b", [504, 2229], Finish("length", 285, 256)),
        ("vllm/04", SPLIT, Finish("length", 60, 0)),
        ("vllm/17", SPLIT, Finish("length", 60, 0)),
        ("llama-server/01", PARIS, Finish("stop", 22, 0)),
        ("llama-server/02", None, Finish("stop", 48, 29)),
        ("llama-server/04", SPLIT, None),
        ("llama-server/06", SPLIT, None),
        ("llama-server/07", SPLIT[:1], None),
        ("llama-server/12", [49, 1, 50, 0], None),
        ("llama-server/17", PARIS[:2], Finish("length", 22, 21)),
    ],
)
def test_a_recording_gives_its_ids_however_it_is_split(name, ids, finish, size):
    listener, finished = replay(name, size)
    assert listener.ids == (ids or listener.ids) and finished == (finish or finished)


@pytest.mark.parametrize("name", ["vllm/09", "llama-server/10"])
def test_recorded_logprobs_are_read(name):
    score = replay(name, 97, logprobs=2)[0].scores[0]
    assert score.logprob == pytest.approx(-0.265, abs=0.01)
    assert [id for id, _ in score.top] == [504, 38634]


def test_an_id_that_llama_server_dropped_has_no_made_up_logprob():
    scores = replay("llama-server/06", 97, logprobs=1)[0].scores
    assert [id for id, score in zip(SPLIT, scores, strict=True) if score.logprob == NO_LOGPROB] == [
        *(10813, 116, 180, 235)
    ]


@pytest.mark.parametrize(
    ("name", "error", "words"),
    [
        ("vllm/07", ContextOverflow, "1100 tokens > 1024"),
        ("vllm/22", ContextOverflow, "1100 tokens > 1024"),
        ("vllm/10", BadRequest, "out of vocabulary"),
        ("vllm/12", BadRequest, "Invalid grammar"),
        ("vllm/20", BadRequest, "top_p must be"),
        ("llama-server/08", ContextOverflow, "1100 tokens > 1024"),
        ("llama-server/13", BadRequest, "invalid tokens"),
        ("llama-server/21", EngineError, "ended before"),
        ("llama-server/24", EngineError, "Failed to parse"),
    ],
)
async def test_a_recorded_failure_is_the_right_error(name, error, words):
    _, status, body = recording(name)
    async with scripted(name.split("/")[0], context_length=1024) as server, started(server.spec) as engine:
        if status == 200:
            server.reply(body, End())
        else:
            server.error = lambda fail: json.loads(body)
            server.reply(Refuse(status))
        with pytest.raises(error, match=words) as caught:
            await run(engine, job())
    assert type(caught.value) is error


def sglang_event(ids, count, reason=None):
    text = 'data: {"output_ids":[9]}\n'
    return event(
        {"text": text, "output_ids": ids, "meta_info": {"completion_tokens": count, "finish_reason": reason}}
    )


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("spelling", [(b"", b""), (b"\n\n", b"\r\n\r\n: ping\r\n"), (b"data: ", b"data:")])
def test_any_split_of_an_sglang_stream_gives_the_same_ids(incremental, spelling):
    chance = random.Random(1)
    ids = [chance.randrange(3, 200_000) for _ in range(40)]
    cuts = [0, *sorted(chance.choices(range(40), k=25)), 40]
    body = b"".join(
        sglang_event(ids[start * incremental : end], end, {"type": "length"} if end == 40 else None)
        for start, end in itertools.pairwise(cuts)
    )
    for size in (1, 7, 150, 400, 1 << 20):
        listener = Collector()
        finish = play(SglangStream(job(), listener), (body + b"data: [DONE]\n\n").replace(*spelling), size)
        assert (listener.ids, finish.reason) == (ids, "length")


def test_a_failure_outranks_the_ids_that_came_with_it():
    listener = Collector()
    body = sglang_event([5, EOS], 2) + sglang_event(
        [5, EOS], 2, {"type": "abort", "message": "out of memory"}
    )
    with pytest.raises(Refusal):
        SglangStream(job(), listener).feed(body)
    assert listener.ids == []


def test_ids_that_sglang_counts_but_never_sends_are_an_error():
    with pytest.raises(EngineError):
        SglangStream(job(), Collector()).feed(sglang_event([5], 3))


def test_ids_past_a_stop_id_are_dropped():
    listener = Collector()
    stream = SglangStream(job(), listener)
    assert not stream.feed(sglang_event([5, EOS, 6], 3))
    assert (listener.ids, stream.finish().reason) == ([5, EOS], "stop")


def test_a_vllm_that_aborts_or_gives_no_ids_has_failed():
    for choice in ({"finish_reason": "abort", "token_ids": [5]}, {"finish_reason": "stop", "text": "Hi"}):
        with pytest.raises(Refusal):
            VllmStream(job(), Collector()).feed(event({"choices": [choice]}))


def through_llama_server(vocabulary, ids, lead=0):
    """What we make of these ids after the server has dropped some, its count running ahead by `lead`."""
    server, listener = ScriptedLlamaServer(vocabulary), Collector()
    request = Request("", b"", {"stream": True, "prompt": [100]})
    server.parse(request)
    request.output = [0] * lead + ids
    LlamaStream(job(stop_ids=()), listener, vocabulary, None).feed(server.events(request, ids))
    return listener.ids


@pytest.mark.parametrize("family", [families.SMOLLM, "qwen"])
def test_rebuilt_ids_decode_to_the_text_however_it_was_sampled(family):
    vocabulary, chance = families.vocabulary(family), random.Random(2)
    for _ in range(150):
        text = "".join(chance.choices("ab é🦜𠮷鑫龘뷁한क्ष\u0301\ufffd\n", k=12))
        bytewise = [vocabulary.ordinary_id(bytes([byte])) for byte in text.encode()]
        for ids in (vocabulary.encode(text), bytewise):
            assert vocabulary.decode(through_llama_server(vocabulary, ids, lead=3)) == vocabulary.decode(ids)
            rebuilt = through_llama_server(vocabulary, ids)
            assert (vocabulary.decode(rebuilt), len(rebuilt)) == (vocabulary.decode(ids), len(ids))


def test_bytes_that_are_no_character_come_out_as_the_server_replaced_them():
    ids = [81, SPLIT[1], 82, 83]
    assert smollm().decode(through_llama_server(smollm(), ids)) == "a\ufffdbc"
