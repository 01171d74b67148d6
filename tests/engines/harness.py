"""What the tests of adapters and of the fleet share."""

import contextlib
import functools

from sideband.codec.ids import Ids
from sideband.engines import make_engine
from sideband.engines.engine import EngineSetup, Job
from tests import families
from tests.scripted.llama_server import ScriptedLlamaServer
from tests.scripted.sglang import ScriptedSglang
from tests.scripted.vllm import ScriptedVllm

EOS = 2  # SmolLM2's
SERVERS = {
    "sglang": ScriptedSglang,
    "sglang-incremental": functools.partial(ScriptedSglang, incremental=True),
    "vllm": ScriptedVllm,
    "vllm-scale-out": functools.partial(ScriptedVllm, scale_out=True),
    "llama-server": ScriptedLlamaServer,
}


def smollm():
    return families.vocabulary(families.SMOLLM)


def scripted(name, **options):
    return SERVERS[name](smollm(), eos=EOS, **options)


def adapter(spec, **setup):
    defaults = {"model": families.SMOLLM, "format": "chatml", "vocabulary": smollm()}
    return make_engine(spec, EngineSetup(**defaults | setup))


@contextlib.asynccontextmanager
async def started(spec, **setup):
    engine = adapter(spec, **setup)
    try:
        await engine.start()
        yield engine
    finally:
        await engine.close()


def job(prompt=(100, 101, 102), max_tokens=64, stop_ids=(EOS,), **fields):
    return Job(Ids.of(list(prompt)), max_tokens, frozenset(stop_ids), **fields)


class Collector:
    """A listener that keeps what it is given, and halts once it has `limit` ids."""

    def __init__(self, limit=None):
        self.ids, self.scores, self.received = [], [], 0
        self.limit, self.lag = limit, None

    def take(self, ids, scores):
        assert ids
        self.received += 1
        self.ids += ids
        self.scores += scores or []
        return self.limit is None or len(self.ids) < self.limit

    def backlog(self):
        return self.lag if self.lag and not self.lag.done() else None


async def run(engine, job):
    """The ids that a job gives, and its finish."""
    listener = Collector()
    finish = await engine.generate(job, listener)
    return listener.ids, finish
