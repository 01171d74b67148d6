"""What every store does alike: how long a caller waits, and erasing what has expired."""

import asyncio
from abc import abstractmethod
from contextlib import suppress

from sideband.errors import StoreError
from sideband.store.store import Store

VALUES_PER_NAME = 8
# A record is only a cache and a turn is waiting, whereas a response that is not saved fails its turn.
RECORD_WAIT = 1.0
RESPONSE_WAIT = 5.0
SWEEP_ROWS = 200  # at a time, so that requests get their turn in between
ORPHANED = "the response that this one continues has been deleted"

_SWEEP_SECONDS = 60


class SweptStore(Store):
    """Reads never show what has expired, so a late sweep only delays erasing it."""

    _sweeper: asyncio.Task[None] | None = None

    async def open(self) -> list[str]:
        warnings = await self._connect()
        self._sweeper = asyncio.create_task(self._keep_sweeping())
        return warnings

    async def sweep(self) -> None:
        while await self._sweep_some():
            pass

    async def close(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
            await asyncio.wait([self._sweeper])
        await self._disconnect()

    async def _keep_sweeping(self) -> None:
        while True:
            with suppress(StoreError):  # requests report a store that is down
                await self.sweep()
            await asyncio.sleep(_SWEEP_SECONDS)

    @abstractmethod
    async def _connect(self) -> list[str]: ...

    @abstractmethod
    async def _sweep_some(self) -> bool:
        """True if there may be more to erase."""

    @abstractmethod
    async def _disconnect(self) -> None: ...
