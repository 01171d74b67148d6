"""One thread for a store's disk work. Jobs that wait together are done together, in one hand-off."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from sideband.errors import StoreError

T = TypeVar("T")
R = TypeVar("R")

_Work = Callable[[list[Any]], list[Any]]
_Job = tuple[_Work, Any, asyncio.Future[Any]]
_STUCK = "the store does not answer"


class Worker:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._busy_since: float | None = None
        threading.Thread(target=self._serve, name="sideband-store", daemon=True).start()

    async def run(self, work: Callable[[list[T]], list[R]], item: T, seconds: float) -> R:
        """`work` gets all the items that wait for it and gives a result for each, or fails them all."""
        since = self._busy_since
        if since is not None and time.monotonic() - since > seconds:
            raise StoreError(_STUCK)  # so that nothing piles up behind a disk that hangs
        future: asyncio.Future[R] = self._loop.create_future()
        timer = self._loop.call_later(seconds, _give_up, future)
        self._jobs.put((work, item, future))
        try:
            return await future
        finally:
            timer.cancel()

    def stop(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        while True:
            jobs = [self._jobs.get()]
            while not self._jobs.empty():
                jobs.append(self._jobs.get())
            groups: dict[_Work, list[_Job]] = {}
            for job in jobs:
                if job and not job[2].done():
                    groups.setdefault(job[0], []).append(job)
            for work, group in groups.items():
                self._do(work, group)
            if None in jobs:
                return

    def _do(self, work: _Work, group: list[_Job]) -> None:
        self._busy_since = time.monotonic()
        try:
            results = work([job[1] for job in group])
        except Exception as error:  # the thread has to outlive any failure
            results = [StoreError(f"the store failed: {error}") for _ in group]
        self._busy_since = None
        with suppress(RuntimeError):  # the loop has closed meanwhile
            self._loop.call_soon_threadsafe(_deliver, group, results)


def _deliver(group: list[_Job], results: list[Any]) -> None:
    for (_, _, future), result in zip(group, results, strict=True):
        if future.done():
            continue
        if isinstance(result, StoreError):
            future.set_exception(result)
        else:
            future.set_result(result)


def _give_up(future: asyncio.Future[Any]) -> None:
    if not future.done():
        future.set_exception(StoreError(_STUCK))
