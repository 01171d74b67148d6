"""What an operator can set. The command line has one option for each field."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"
Notice = Literal["engine", "on", "off"]


class Settings(Struct, frozen=True, kw_only=True):
    model: str | None = None
    engines: tuple[str, ...] = ()
    engine_key: str | None = None
    name: str | None = None
    format: str | None = None
    chat_template: Path | None = None
    effort_table: str = "current"
    implied_none_notice: Notice = "engine"
    context_length: int | None = None

    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: tuple[str, ...] = ()
    store: str | None = None
    keep_responses_days: float = 30
    inspector: bool = True

    hold_calls: float = 30
    heartbeat: float = 10
    idle_timeout: float = 120
    drain_timeout: float = 300
    max_requests: int = 2048
    max_body_mib: int = 64
