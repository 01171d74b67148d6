"""A small model run in this process, for trying Sideband and for tests."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from sideband.codec.files import find_model, read_config
from sideband.engines.embedded.shape import plan_memory, read_shape
from sideband.engines.engine import Engine, EngineInfo, EngineSetup, Finish, Job, Listener
from sideband.errors import ContextOverflow

_WEIGHTS = ("model*.safetensors", "model.safetensors.index.json")


class Embedded(Engine):
    """One thread does all the arithmetic. Jobs take turns on it, a token or a chunk of prompt at a time."""

    label = "embedded"

    def __init__(self, target: str, setup: EngineSetup) -> None:
        self._setup = setup
        self._thread = ThreadPoolExecutor(1, "sideband-embedded")
        self._ready = False

    async def start(self) -> EngineInfo:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._load)
        self._places = asyncio.Semaphore(self._plan.jobs)
        self._ready = True
        return EngineInfo(self._setup.model, self._plan.context_length)

    def _load(self) -> None:
        model = self._setup.model
        shape = read_shape(model, read_config(find_model(model, ["config.json"]) / "config.json"))
        self._plan = plan_memory(shape, self._setup.context_length)
        folder = find_model(model, _WEIGHTS)

        # NumPy and llguidance cost time and memory that a gateway with a remote engine should not pay.
        from sideband.engines.embedded.decoder import Decoder
        from sideband.engines.embedded.run import Model

        self._model = Model(Decoder(shape, folder), self._setup.vocabulary, self._plan.context_length)

    async def generate(self, job: Job, listener: Listener) -> Finish:
        room = self._plan.context_length - job.prompt.count
        if room < 1:
            raise ContextOverflow(job.prompt.count, self._plan.context_length)
        limit = min(job.max_tokens, room)
        in_thread = partial(asyncio.get_running_loop().run_in_executor, self._thread)
        async with self._places:
            run = await in_thread(self._model.begin, job, limit)
            try:
                while await in_thread(run.prefill):
                    pass
                for _ in range(limit):
                    if backlog := listener.backlog():
                        await asyncio.wait([backlog])
                    id, score = await in_thread(run.sample)
                    wanted = listener.take([id], [score] if score else None)
                    if id in run.stop_ids or not wanted:
                        return Finish(
                            "stop" if id in run.stop_ids else "halted", job.prompt.count, run.cached
                        )
                return Finish("length", job.prompt.count, run.cached)
            finally:
                if self._ready:
                    self._thread.submit(run.keep)  # also when cancelled, so that a retry resumes the prefill

    async def healthy(self) -> bool:
        return self._ready

    async def tokenize(self, text: str) -> list[int]:
        return self._setup.vocabulary.encode(text)

    async def close(self) -> None:
        self._ready = False
        self._thread.shutdown(wait=False)
