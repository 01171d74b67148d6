"""The store in SQLite: a file that several gateways on one machine may share, or memory."""

import asyncio
import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sideband.cache import MIB
from sideband.errors import SetupError, StoreError
from sideband.store.database import PAGE_BYTES, connect
from sideband.store.store import Retention, StoredResponse
from sideband.store.tables import Records, Responses
from sideband.store.upkeep import ORPHANED, RECORD_WAIT, RESPONSE_WAIT, SweptStore
from sideband.store.worker import Worker


class SqliteStore(SweptStore):
    _worker: Worker | None = None

    def __init__(self, path: Path | None, retention: Retention, memory_bytes: int = 128 * MIB) -> None:
        """With no path, everything is kept in at most `memory_bytes` of memory."""
        self.label = f"sqlite:///{path}" if path else "memory"
        self._path = path
        self._retention = retention
        self._memory_bytes = memory_bytes

    async def _connect(self) -> list[str]:
        try:
            self._db = await asyncio.to_thread(connect, self._path)
        except (OSError, sqlite3.Error) as error:
            advice = "choose another place with --store sqlite:///PATH, or use --store memory"
            raise SetupError(f"cannot use {self._path} as the store: {error}; {advice}") from None
        record_bytes, crowded_at = self._retention.record_bytes, None
        if not self._path:
            self._db.execute(f"PRAGMA max_page_count = {self._memory_bytes // PAGE_BYTES}")
            record_bytes, crowded_at = min(record_bytes, self._memory_bytes // 4), self._memory_bytes // 2
        self._records = Records(self._db, self._retention.record_seconds, record_bytes)
        self._responses = Responses(self._db, self._retention.response_seconds, crowded_at)
        self._worker = Worker()
        self._run = self._worker.run
        return []

    async def remember(self, records: Sequence[tuple[bytes, bytes]]) -> None:
        await self._run(self._records.add, records, RECORD_WAIT)

    async def recall(self, names: Sequence[bytes]) -> list[list[bytes]]:
        return await self._run(self._records.find, names, RECORD_WAIT)

    async def save(self, owner: str, response: StoredResponse) -> None:
        if not await self._run(self._responses.save, (owner, response), RESPONSE_WAIT):
            raise StoreError(ORPHANED)

    async def load(self, owner: str, id: str) -> bytes | None:
        return await self._run(self._responses.load, (owner, id), RESPONSE_WAIT)

    async def chain(self, owner: str, id: str) -> list[bytes] | None:
        return await self._run(self._responses.chain, (owner, id), RESPONSE_WAIT)

    async def holder(self, owner: str, item_id: str) -> bytes | None:
        return await self._run(self._responses.holder, (owner, item_id), RESPONSE_WAIT)

    async def delete(self, owner: str, id: str) -> bool:
        return await self._run(self._responses.delete, (owner, id), RESPONSE_WAIT)

    async def _sweep_some(self) -> bool:
        return await self._run(
            lambda _: [self._records.sweep() | self._responses.sweep()], None, RESPONSE_WAIT
        )

    async def _disconnect(self) -> None:
        if worker := self._worker:
            self._worker = None
            with suppress(StoreError):
                await worker.run(self._close, None, RESPONSE_WAIT)
            worker.stop()

    def _close(self, nothing: list[None]) -> list[None]:
        self._db.close()
        return nothing
