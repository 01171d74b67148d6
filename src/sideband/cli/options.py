"""The options that several commands share."""

import os
import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sideband.server.settings import DEFAULT_MODEL, Notice

ModelArgument = Annotated[
    str | None,
    Argument(envvar="SIDEBAND_MODEL", show_default=DEFAULT_MODEL, help="A hub name or a folder."),
]
Engines = Annotated[
    list[str] | None,
    Option(
        metavar="KIND=TARGET",
        show_default="the embedded engine",
        help="sglang=URL, vllm=URL, llama-server=URL or colibri=COMMAND. Repeat it for replicas.",
    ),
]
EngineKey = Annotated[str | None, Option(metavar="KEY", help="The engines' own API key.")]
FormatName = Annotated[
    str | None,
    Option(metavar="NAME", show_default="from the model's files", help="The prompt and call format."),
]
ChatTemplate = Annotated[
    Path | None, Option(metavar="FILE", help="A Jinja template to use in place of the model's.")
]
EffortTable = Annotated[
    str,
    Option(
        metavar="NAME", help="DeepSeek V4's effort texts: current, or original for the first checkpoints."
    ),
]
ImpliedNoneNotice = Annotated[
    Notice,
    Option(help="Whether Kimi K3 is told not to call tools when a request has none and no tool_choice."),
]
ContextLength = Annotated[
    int | None,
    Option(min=2, metavar="N", show_default="the engine's", help="The most tokens in a conversation."),
]


def engine_specs(given: list[str] | None) -> tuple[str, ...]:
    """The environment variable was split at every space, but a command line for colibri has some."""
    variable = os.environ.get("SIDEBAND_ENGINE", "")
    if given and given == variable.split():
        return tuple(re.split(r"\s+(?=[a-z][a-z-]*=)", variable.strip()))
    return tuple(given or ())
