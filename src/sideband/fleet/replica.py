"""One engine, its health, and the jobs that it is running."""

import asyncio
import contextlib
import logging
import time

from sideband.engines.engine import Engine, EngineInfo, Finish, Job, Listener
from sideband.errors import EngineError, SetupError

log = logging.getLogger(__name__)

# In intervals between health checks. A slow answer may only mean a busy engine, so it first loses the
# replica new work, and much later counts as a failure.
_SLOW_CHECKS = 5
_FAILED_CHECKS = 30
# Prefills are ended after so many failures in a row, with no token on any job meanwhile.
_FATAL_FAILURES = 2


class _Watch:
    """A running job, as last seen."""

    __slots__ = ("cause", "listener", "received", "scope", "since")

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.received = listener.received
        self.since: float | None = None  # None until the first token
        self.scope = asyncio.Timeout(None)
        self.cause = ""

    def end(self, cause: str) -> None:
        if not self.cause:
            self.cause = cause
            self.scope.reschedule(0)


class Replica:
    info: EngineInfo

    def __init__(self, engine: Engine, label: str, check_seconds: float) -> None:
        self.engine = engine
        self.label = label
        self.healthy = True
        self.foreign = False  # it came back with another model, so it is not even a last resort
        self._check_seconds = check_seconds
        self._watches: set[_Watch] = set()
        self._suspect = asyncio.Event()
        self._failures = 0
        self._silent_since: float | None = None  # while a check is out: its start, or any later token

    @property
    def load(self) -> int:
        return len(self._watches)

    async def generate(self, job: Job, listener: Listener) -> Finish:
        watch = _Watch(listener)
        self._watches.add(watch)
        try:
            async with watch.scope:
                return await self.engine.generate(job, listener)
        except TimeoutError:
            if not watch.cause:
                raise
            self._suspect.set()
            raise EngineError(watch.cause) from None
        except EngineError:
            self._suspect.set()  # the request may be at fault, so a check decides
            raise
        finally:
            self._watches.discard(watch)

    def review(self, idle_seconds: float) -> None:
        """End the jobs that will not finish. Called every so often, so that a token costs nothing."""
        now = time.monotonic()
        for watch in self._watches:
            if watch.listener.received != watch.received:
                watch.received, watch.since = watch.listener.received, now
                self._failures = 0
                self._silent_since = self._silent_since and now
            elif watch.since is not None:
                if (backlog := watch.listener.backlog()) is not None and not backlog.done():
                    watch.since = now
                elif now - watch.since >= idle_seconds:
                    watch.end(f"the engine sent nothing for {idle_seconds:g} seconds in mid-reply")
        if self._silent_since and now - self._silent_since > _SLOW_CHECKS * self._check_seconds:
            self._leave("it is slow to answer a health check")

    async def keep_checking(self, model: str) -> None:
        """Follow the engine's health for ever. `model` is what it must serve, if that is known."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._check_seconds):
                    await self._suspect.wait()
            if await self._check():
                self._failures = 0
                if not self.healthy:
                    await self._return(model)
            else:
                self._fail()
            # However many jobs fail, failed checks stay some way apart.
            await asyncio.sleep(self._check_seconds / 4)
            if not self.healthy:
                self._suspect.clear()

    async def _check(self) -> bool:
        self._suspect.clear()
        self._silent_since = time.monotonic()
        try:
            async with asyncio.timeout(_FAILED_CHECKS * self._check_seconds):
                return await self.engine.healthy()
        except (TimeoutError, EngineError):
            return False
        finally:
            self._silent_since = None

    def _fail(self) -> None:
        self._leave("it failed a health check")
        self._failures += 1
        if self._failures >= _FATAL_FAILURES:
            for watch in self._watches:
                if watch.since is None and watch.listener.received == watch.received:
                    watch.end("the engine failed its health checks before the first token")

    def _leave(self, cause: str) -> None:
        if self.healthy:
            log.warning("%s is down: %s", self.label, cause)
        self.healthy = False

    async def _return(self, model: str) -> None:
        try:
            info = await self.engine.describe() or self.info
        except SetupError as error:
            log.debug("%s stays down: %s", self.label, error)
            return
        was_foreign, self.foreign = self.foreign, bool(model and info.model and info.model != model)
        if not self.foreign:
            self.info, self.healthy = info, True
            log.warning("%s is back", self.label)
        elif not was_foreign:
            log.error("%s stays down: it now serves %s, not %s", self.label, info.model, model)
