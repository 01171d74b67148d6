"""Engines: ids in, ids out. A new kind is one adapter and one line here."""

import pkgutil
from collections.abc import Callable

from sideband.engines.engine import Engine, EngineSetup
from sideband.errors import SetupError

# Named, not imported, so that a gateway loads only the adapters that it uses.
KINDS = {
    "sglang": "sideband.engines.sglang:Sglang",
    "vllm": "sideband.engines.vllm:Vllm",
    "llama-server": "sideband.engines.llama_server:LlamaServer",
    "colibri": "sideband.engines.colibri:Colibri",
    "embedded": "sideband.engines.embedded:Embedded",
}


def make_engine(spec: str, setup: EngineSetup) -> Engine:
    """The adapter for `KIND=TARGET`, not yet started."""
    kind, _, target = spec.partition("=")
    if kind not in KINDS:
        # What is not a plain word may be a URL with a password in it.
        fault = f"there is no engine kind {kind}; " if kind.replace("-", "").isalnum() else ""
        raise SetupError(f"{fault}--engine takes KIND=TARGET, where KIND is one of {', '.join(KINDS)}")
    adapter: Callable[[str, EngineSetup], Engine] = pkgutil.resolve_name(KINDS[kind])
    return adapter(target, setup)
