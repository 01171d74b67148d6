"""The one kind of in-memory cache: least recently used, bounded in bytes, safe across threads."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

MIB = 1 << 20
# What Python spends on an entry beside its payload, so that many tiny entries are bounded too.
_ENTRY_BYTES = 400


class Cache(Generic[K, V]):
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.bytes = 0
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        try:  # noqa: SIM105 (`suppress` would cost more than the look-up)
            self._entries.move_to_end(key)
        except KeyError:  # another thread has just evicted it
            pass
        return entry[0]

    def put(self, key: K, value: V, size: int) -> None:
        size += _ENTRY_BYTES
        if size > self.max_bytes:
            return
        with self._lock:
            if old := self._entries.pop(key, None):
                self.bytes -= old[1]
            self._entries[key] = value, size
            self.bytes += size
            while self.bytes > self.max_bytes:
                self.bytes -= self._entries.popitem(last=False)[1][1]

    def values(self) -> list[V]:
        """Least recently used first."""
        with self._lock:
            return [value for value, _ in list(self._entries.values())]
