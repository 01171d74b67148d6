"""Records and responses in SQL. All of this blocks; a method that takes a list is a `Worker`'s work."""

import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from time import time

from sideband.store.database import PAGE_BYTES, durably, empty_journal, transaction
from sideband.store.store import StoredResponse
from sideband.store.upkeep import SWEEP_ROWS, VALUES_PER_NAME

_ROW_BYTES = 100  # a record's name, time and index entry
_ROWS_PER_INSERT = 32
_END = "(SELECT coalesce(max(position), 0) FROM records)"
_KEPT = "FROM responses WHERE owner = ? AND id = ? AND expires > ?"


class Records:
    def __init__(self, db: sqlite3.Connection, seconds: float, max_bytes: int) -> None:
        self._db = db
        self._seconds = seconds
        self._max_bytes = max_bytes
        self._trim_every = min(max_bytes // 16, 1 << 18)
        self._untrimmed = 0

    def add(self, batches: list[Sequence[tuple[bytes, bytes]]]) -> list[None]:
        rows = [row for batch in batches for row in batch]
        for start in range(0, len(rows), _ROWS_PER_INSERT):
            self._append(rows[start : start + _ROWS_PER_INSERT])
        return [None] * len(batches)

    def find(self, batches: list[Sequence[bytes]]) -> list[list[list[bytes]]]:
        ageing: dict[bytes, int] = {}
        found = [[self._values(name, ageing) for name in names] for names in batches]
        if ageing:
            with suppress(sqlite3.OperationalError), transaction(self._db):  # a full disk can still be read
                for name, count in ageing.items():
                    self._renew(name, count)
        return found

    def sweep(self) -> bool:
        oldest = f"SELECT position FROM records ORDER BY position LIMIT {SWEEP_ROWS}"
        sql = f"DELETE FROM records WHERE position IN ({oldest}) AND used <= ?"
        return self._db.execute(sql, (time() - self._seconds,)).rowcount == SWEEP_ROWS

    def _append(self, rows: list[tuple[bytes, bytes]]) -> None:
        """One statement, since every call into SQLite has to win the interpreter's lock back."""
        now, size = time(), 0
        fields: list[object] = []
        for name, value in rows:
            # A row can leave up to a page unused.
            charge = _ROW_BYTES + len(value) + min(len(value), PAGE_BYTES)
            if charge < self._max_bytes // 2:
                size += charge
                fields += size, name, now, value
        if not fields:
            return
        self._untrimmed += size
        if self._untrimmed > self._trim_every:
            keep = self._max_bytes - 2 * self._trim_every - size
            self._db.execute(f"DELETE FROM records WHERE position <= {_END} - ?", (keep,))
            self._untrimmed = 0
        # SQLite computes every row before it inserts the first, so all count from the same end.
        values = ",".join([f"({_END} + ?, ?, ?, ?)"] * (len(fields) // 4))
        self._db.execute(f"INSERT INTO records VALUES {values}", fields)

    def _values(self, name: bytes, ageing: dict[bytes, int]) -> list[bytes]:
        now = time()
        rows = self._db.execute(
            f"""SELECT value, used < ? OR position < {_END} - ? FROM records WHERE name = ? AND used > ?
            ORDER BY position DESC LIMIT {VALUES_PER_NAME}""",
            (now - self._seconds / 100, self._max_bytes // 4, name, now - self._seconds),
        ).fetchall()
        if rows and rows[-1][1]:  # only now and then, or every read would be a write
            ageing[name] = len(rows)
        return [value for value, _ in rows]

    def _renew(self, name: bytes, count: int) -> None:
        """Move a name's values to the end of the log, reading again as another gateway may have added one."""
        sql = "SELECT name, value FROM records WHERE name = ? ORDER BY position DESC LIMIT ?"
        rows = self._db.execute(sql, (name, count)).fetchall()
        self._db.execute("DELETE FROM records WHERE name = ?", (name,))
        self._append(rows[::-1])


class Responses:
    def __init__(self, db: sqlite3.Connection, seconds: float, max_bytes: int | None) -> None:
        """With `max_bytes`, the oldest responses make way when the database grows past it."""
        self._db = db
        self._seconds = seconds
        self._max_bytes = max_bytes

    def save(self, saves: list[tuple[str, StoredResponse]]) -> list[bool]:
        """False for a response whose parent is gone."""
        with durably(self._db):
            return [self._insert(owner, response) for owner, response in saves]

    def load(self, asked: list[tuple[str, str]]) -> list[bytes | None]:
        return [self._body(f"SELECT body {_KEPT}", owner, id) for owner, id in asked]

    def holder(self, asked: list[tuple[str, str]]) -> list[bytes | None]:
        sql = """SELECT body FROM items CROSS JOIN responses ON key = response
            WHERE owner = ? AND items.id = ? AND expires > ? ORDER BY response DESC LIMIT 1"""
        return [self._body(sql, owner, id) for owner, id in asked]

    def chain(self, asked: list[tuple[str, str]]) -> list[list[bytes] | None]:
        sql = f"""WITH RECURSIVE chain AS (SELECT parent, body {_KEPT} UNION ALL
            SELECT responses.parent, responses.body FROM chain JOIN responses ON key = chain.parent)
            SELECT body FROM chain"""
        chains = [self._db.execute(sql, (owner, id, time())).fetchall() for owner, id in asked]
        return [[body for (body,) in reversed(rows)] or None for rows in chains]

    def delete(self, asked: list[tuple[str, str]]) -> list[bool]:
        with durably(self._db):
            found = [bool(self._drop(f"SELECT key {_KEPT}", owner, id, time())) for owner, id in asked]
        if any(found):
            empty_journal(self._db)
        return found

    def sweep(self) -> bool:
        with durably(self._db):
            count = self._drop("SELECT key FROM responses WHERE expires <= ? LIMIT ?", time(), SWEEP_ROWS)
        empty_journal(self._db)
        return count == SWEEP_ROWS

    def _body(self, sql: str, owner: str, id: str) -> bytes | None:
        rows = self._db.execute(sql, (owner, id, time())).fetchall()
        return rows[0][0] if rows else None

    def _insert(self, owner: str, response: StoredResponse) -> bool:
        find = "SELECT key FROM responses WHERE owner = ? AND id = ?"
        parent = None
        if response.parent is not None:
            if not (rows := self._db.execute(find, (owner, response.parent)).fetchall()):
                return False
            parent = rows[0][0]
        added = self._db.execute(
            "INSERT OR IGNORE INTO responses VALUES (NULL, ?, ?, ?, ?, ?)",
            (owner, response.id, parent, time() + self._seconds, response.body),
        )
        if added.rowcount:
            items = [(added.lastrowid, id) for id in response.item_ids]
            self._db.executemany("INSERT OR IGNORE INTO items VALUES (?, ?)", items)
            oldest = "SELECT key FROM responses WHERE expires > 0 AND key != ? ORDER BY expires LIMIT 1"
            while self._crowded() and self._drop(oldest, added.lastrowid):
                pass
        return True

    def _crowded(self) -> bool:
        sql = "SELECT page_count - freelist_count FROM pragma_page_count, pragma_freelist_count"
        return (
            self._max_bytes is not None and self._db.execute(sql).fetchone()[0] * PAGE_BYTES > self._max_bytes
        )

    def _drop(self, select: str, *parameters: object) -> int:
        """Hide the selected responses, and erase each with the hidden ancestors that nothing else needs."""
        unneeded = """SELECT parent FROM responses WHERE key = :key AND expires IS NULL
            AND NOT EXISTS (SELECT 1 FROM responses WHERE parent = :key)"""
        keys = self._db.execute(select, parameters).fetchall()
        for (key,) in keys:
            self._db.execute("UPDATE responses SET expires = NULL WHERE key = ?", (key,))
            self._db.execute("DELETE FROM items WHERE response = ?", (key,))
            while rows := self._db.execute(unneeded, {"key": key}).fetchall():
                self._db.execute("DELETE FROM responses WHERE key = ?", (key,))
                key = rows[0][0]
        return len(keys)
