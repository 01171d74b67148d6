"""Where records and stored responses are kept."""

import os
from pathlib import Path

import platformdirs

from sideband.errors import SetupError
from sideband.store.sqlite import SqliteStore
from sideband.store.store import Retention, Store


def make_store(spec: str | None, retention: Retention) -> Store:
    """The store that `--store` names, not yet opened."""
    if spec is None:
        return SqliteStore(platformdirs.user_state_path("sideband") / "store.db", retention)
    if spec == "memory":
        return SqliteStore(None, retention)
    if spec.startswith("sqlite:///") and (path := spec.removeprefix("sqlite:///")):
        return SqliteStore(_sqlite_path(path), retention)
    if spec.startswith(("redis://", "rediss://")):
        try:
            from sideband.store.redis import RedisStore
        except ModuleNotFoundError:
            raise SetupError("a Redis store needs its client library: pip install redis") from None
        return RedisStore(spec, retention)
    # The value is not quoted, since a mistyped URL may hold a password.
    raise SetupError("--store must be memory, sqlite:///PATH, redis://HOST or rediss://HOST")


def _sqlite_path(text: str) -> Path:
    """Relative after three slashes and absolute after four, but `sqlite:///var/x.db` is not `./var/x.db`."""
    top, slash, _ = text.partition("/")
    if slash and os.path.isdir(f"/{top}") and not os.path.isdir(top):
        return Path("/", text)
    return Path(os.path.abspath(os.path.expanduser(text)))
