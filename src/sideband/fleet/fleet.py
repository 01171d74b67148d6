"""Replicas of one model, used as one engine."""

import asyncio
import logging
from collections.abc import Sequence

from sideband.engines.engine import Engine, EngineInfo, Finish, Job, Listener
from sideband.errors import EngineError, Overloaded, SetupError
from sideband.fleet.replica import Replica
from sideband.fleet.router import Route, Router

log = logging.getLogger(__name__)


class Fleet:
    def __init__(
        self, engines: Sequence[Engine], idle_seconds: float = 120, check_seconds: float = 2
    ) -> None:
        self.replicas: list[Replica] = []
        for number, engine in enumerate(engines):
            twins = sum(other.label == engine.label for other in engines[:number])
            label = f"{engine.label}#{twins + 1}" if twins else engine.label
            self.replicas.append(Replica(engine, label, check_seconds))
        self._router = Router(self.replicas)
        self._idle_seconds = idle_seconds
        self._review_seconds = min(idle_seconds, check_seconds) / 4
        self._tasks: list[asyncio.Task[object]] = []

    async def start(self) -> EngineInfo:
        """Start every engine, and say what all of them can do. After a `SetupError` all are closed."""
        starts = [asyncio.create_task(replica.engine.start()) for replica in self.replicas]
        self._tasks = [*starts]
        try:
            for replica, info in zip(self.replicas, await asyncio.gather(*starts), strict=True):
                replica.info = info
            info = _merge(self.replicas)
        except BaseException:
            await self.close()
            raise
        self._tasks = [asyncio.create_task(replica.keep_checking(info.model)) for replica in self.replicas]
        self._tasks.append(asyncio.create_task(self._keep_reviewing()))
        return info

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(replica.engine.close() for replica in self.replicas))

    async def generate(self, job: Job, listener: Listener, route: Route) -> Finish:
        """Run a job, on one replica after another for as long as the listener has been given nothing."""
        received = listener.received
        untried = [replica for replica in self.replicas if not replica.foreign]
        if not untried:
            raise EngineError("the engine now serves another model")
        candidates = [replica for replica in untried if replica.healthy] or untried
        while True:
            replica = self._router.choose(job.prompt, route, candidates)
            try:
                return await replica.generate(job, listener)
            except (EngineError, Overloaded) as error:
                untried.remove(replica)
                candidates = [other for other in untried if other.healthy]
                if listener.received != received or not candidates:
                    raise
                log.warning("Trying another replica after %s: %s", replica.label, error.message)

    async def _keep_reviewing(self) -> None:
        while True:
            await asyncio.sleep(self._review_seconds)
            for replica in self.replicas:
                replica.review(self._idle_seconds)


def _merge(replicas: Sequence[Replica]) -> EngineInfo:
    infos = [replica.info for replica in replicas]
    models = {replica.info.model: replica.label for replica in replicas if replica.info.model}
    if len(models) > 1:
        served = ", ".join(f"{label} serves {model}" for model, label in models.items())
        raise SetupError(f"replicas must serve one model under one name, but {served}")
    modes = {info.incremental for info in infos}
    return EngineInfo(
        next(iter(models), ""),
        min((info.context_length for info in infos if info.context_length), default=None),
        vision=all(info.vision for info in infos),
        constrains=all(info.constrains for info in infos),
        forces_calls=all(info.forces_calls for info in infos),
        incremental=False if False in modes else None if None in modes else True,
    )
