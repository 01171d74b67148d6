"""The SQLite file: its schema, opening it safely, and transactions. All of this blocks."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PAGE_BYTES = 2048
_APPLICATION = int.from_bytes(b"SdBd")
_VERSION = 1
_OPEN_SECONDS = 10
_LOCK_MILLISECONDS = 800

_SCHEMA = (
    # A log. `position` counts the bytes written up to the row's end, so the bound is a range of keys.
    "CREATE TABLE records (position INTEGER PRIMARY KEY, name BLOB, used REAL, value BLOB)",
    "CREATE INDEX records_by_name ON records (name)",
    # `expires` is null in a response that is deleted or expired and stays only for its descendants.
    """CREATE TABLE responses (
        key INTEGER PRIMARY KEY, owner TEXT, id TEXT, parent INTEGER, expires REAL, body BLOB,
        UNIQUE (owner, id))""",
    "CREATE INDEX responses_by_parent ON responses (parent)",
    "CREATE INDEX responses_by_expiry ON responses (expires)",
    "CREATE TABLE items (response INTEGER, id TEXT, PRIMARY KEY (response, id)) WITHOUT ROWID",
    "CREATE INDEX items_by_id ON items (id)",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {_VERSION}",
)


def connect(path: Path | None) -> sqlite3.Connection:
    """Open or create the store; None is in memory. Raises `OSError` or `sqlite3.Error`."""
    if path:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            path.touch(mode=0o600, exist_ok=False)
    db = sqlite3.connect(path or ":memory:", _OPEN_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        db.execute(f"PRAGMA page_size = {PAGE_BYTES}")
        if _is_blank(db):
            with durably(db):
                if _is_blank(db):  # another gateway may have been first
                    for statement in _SCHEMA:
                        db.execute(statement)
        if path:
            _make_private(path.resolve())
            _share(db)
        db.executescript(
            f"""PRAGMA busy_timeout = {_LOCK_MILLISECONDS}; PRAGMA synchronous = NORMAL;
            PRAGMA temp_store = MEMORY; PRAGMA fullfsync = ON;
            PRAGMA wal_autocheckpoint = 4000; PRAGMA journal_size_limit = {16 << 20};"""
        )
    except BaseException:
        db.close()
        raise
    return db


@contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    """Visible to other processes at once; a power loss may undo it, but leaves the file whole."""
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield


@contextmanager
def durably(db: sqlite3.Connection) -> Iterator[None]:
    """A transaction on users' data: synced to the disk, and what it deletes is overwritten."""
    db.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
    try:
        with transaction(db):
            yield
    finally:
        db.executescript("PRAGMA synchronous = NORMAL; PRAGMA secure_delete = OFF")


def empty_journal(db: sqlite3.Connection) -> None:
    """The journal holds old copies of pages. If another process is in the way, the next sweep does this."""
    db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


def _is_blank(db: sqlite3.Connection) -> bool:
    """Raises for any file but a blank one or our own, having only read it."""
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not (application or version or tables):
        return True
    if application != _APPLICATION:
        raise sqlite3.DatabaseError("it is another program's database")
    if version != _VERSION:
        raise sqlite3.DatabaseError(f"a newer Sideband wrote it (schema {version}; this reads {_VERSION})")
    return False


def _make_private(path: Path) -> None:
    """Side files that SQLite makes later take the main file's mode."""
    for suffix in ("", "-wal", "-shm"):
        with suppress(FileNotFoundError):
            os.chmod(f"{path}{suffix}", 0o600)


def _share(db: sqlite3.Connection) -> None:
    """Switch to write-ahead logging, for which SQLite does not wait on a lock by itself."""
    deadline = time.monotonic() + _OPEN_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
