"""What every adapter must do. A subject needs only a model that goes on writing, the same way each time."""

import asyncio
import contextlib
import itertools
import os

import pytest

from sideband.conversation import Sampling
from sideband.errors import ContextOverflow
from tests import families
from tests.engines.harness import SERVERS, Collector, adapter, job, run, scripted, smollm
from tests.scripted.colibri import ScriptedColibri
from tests.scripted.engine import until

CONTEXT = 1024
LINE = "a🦜b鑫c\n"  # both characters span several of SmolLM2's tokens


def _go_on(request):
    return itertools.cycle([LINE, 0.002])


def _scripted(name):
    @contextlib.asynccontextmanager
    async def subject(request):
        async with scripted(name, context_length=CONTEXT) as server:
            server.script = _go_on
            yield adapter(server.spec), smollm(), server

    return subject


@contextlib.asynccontextmanager
async def _colibri(request):
    vocabulary = families.vocabulary("glm")
    async with ScriptedColibri(vocabulary, "glm") as server:
        server.script = _go_on
        yield (
            adapter(server.spec, format="glm", vocabulary=vocabulary, context_length=CONTEXT),
            vocabulary,
            server,
        )


def _real(find_spec):
    @contextlib.asynccontextmanager
    async def subject(request):
        yield adapter(find_spec(request), context_length=CONTEXT), smollm(), None

    return subject


# Each gives an adapter, its vocabulary, and the scripted engine behind it if there is one.
SUBJECTS = {
    **{name: _scripted(name) for name in SERVERS},
    "colibri": _colibri,
    "embedded": _real(lambda request: "embedded"),
    "real-llama-server": _real(lambda request: f"llama-server={request.getfixturevalue('llama_server_url')}"),
}
# A server of your own can join them, as KIND=URL. It must have SmolLM2 and a context of 1,024 tokens.
if _OWN := os.environ.get("SIDEBAND_TEST_ENGINE"):
    SUBJECTS["own"] = _real(lambda request: _OWN)


class Subject:
    def __init__(self, engine, vocabulary, server, info):
        self.engine, self.vocabulary, self.server, self.info = engine, vocabulary, server, info
        self.prompt, self.line = vocabulary.encode(LINE * 6), vocabulary.encode(LINE)

    def job(self, max_tokens, prompt=None, stop_ids=(), **fields):
        return job(prompt or self.prompt, max_tokens, stop_ids, sampling=Sampling(temperature=0), **fields)

    async def assert_free(self):
        """The last job's work has ended, and the next gets its own ids."""
        await until(lambda: not (self.server and self.server.running))
        assert (await run(self.engine, self.job(len(self.line))))[0] == self.line


@pytest.fixture(params=SUBJECTS)
async def subject(request):
    async with (
        SUBJECTS[request.param](request) as (engine, vocabulary, server),
        contextlib.AsyncExitStack() as stack,
    ):
        stack.push_async_callback(engine.close)
        yield Subject(engine, vocabulary, server, await engine.start())


async def test_a_started_engine_is_healthy_and_knows_its_context(subject):
    assert await subject.engine.healthy()
    assert subject.info.context_length == CONTEXT


async def test_the_limit_ends_a_job_with_every_id_of_each_character(subject):
    ids, finish = await run(subject.engine, subject.job(2 * len(subject.line)))
    assert ids == subject.line * 2
    assert (finish.reason, finish.prompt_tokens) == ("length", len(subject.prompt))


async def test_any_stop_id_ends_a_job_and_is_its_last_id(subject):
    ids, finish = await run(subject.engine, subject.job(900, stop_ids=subject.line[-2:]))
    assert (ids, finish.reason) == (subject.line[:-1], "stop")
    await subject.assert_free()


async def test_a_listener_that_halts_hears_no_more(subject):
    listener = Collector(limit=1)
    finish = await subject.engine.generate(subject.job(900), listener)
    await subject.assert_free()
    assert (finish.reason, listener.received) == ("halted", 1)


async def test_cancelling_ends_the_work(subject):
    listener = Collector()
    task = asyncio.create_task(subject.engine.generate(subject.job(900), listener))
    await until(lambda: listener.ids)
    task.cancel()
    received = listener.received
    with pytest.raises(asyncio.CancelledError):
        await task
    await subject.assert_free()
    assert listener.received == received


async def test_an_exception_from_the_listener_comes_out_of_generate(subject):
    class Broken(Collector):
        def take(self, ids, scores):
            raise ValueError("from the listener")

    with pytest.raises(ValueError, match="from the listener"):
        await subject.engine.generate(subject.job(900), Broken())
    await subject.assert_free()


async def test_jobs_that_run_together_do_not_mix(subject):
    jobs = [subject.job(count * len(subject.line)) for count in (2, 1, 1)]
    results = await asyncio.gather(*(run(subject.engine, each) for each in jobs))
    assert [ids for ids, _ in results] == [subject.line * 2, subject.line, subject.line]


async def test_a_prompt_past_the_context_overflows(subject):
    with pytest.raises(ContextOverflow, match=f"1100 tokens > {CONTEXT}"):
        await run(subject.engine, subject.job(1, prompt=subject.line[:1] * 1100))
