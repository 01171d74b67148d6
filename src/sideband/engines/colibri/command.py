"""From `--engine colibri=COMMAND` to a program's arguments and environment. No shell is involved."""

import os
import re
import shlex
from hashlib import sha256

from msgspec import Struct

from sideband.errors import SetupError

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


class Command(Struct, frozen=True):
    arguments: list[str]
    environment: dict[str, str]
    slots: int
    label: str


def read_command(target: str, model: str, context_length: int, max_slots: int) -> Command:
    try:
        words = shlex.split(target)
    except ValueError as error:
        raise SetupError(f"cannot read the command in --engine colibri=COMMAND: {error}") from None
    given = {}
    while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
        given[assignment[1]] = os.path.expanduser(assignment[2])
        del words[0]
    if not words:
        raise SetupError("--engine colibri=COMMAND needs the engine's program, as in colibri='./kimi_k3 8'")

    # The gateway's own settings include its API keys.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SIDEBAND_")}
    environment = {"SNAP": os.path.expanduser(model), "KV_SLOTS": "1"} | inherited | given
    environment |= dict.fromkeys(("CTX", "K3_MAXT", "NGEN"), str(context_length))
    environment |= {"SERVE": "1", "SERVE_BATCH": "1"}
    if not os.path.isdir(environment["SNAP"]):
        advice = "give it as MODEL, or start the command with SNAP=FOLDER"
        raise SetupError(f"colibri needs its weights' folder, and {environment['SNAP']} is none; {advice}")
    slots = environment["KV_SLOTS"]
    if not (slots.isdecimal() and 1 <= int(slots) <= max_slots):
        raise SetupError(f"KV_SLOTS must be from 1 to {max_slots} for this model")

    # Variables tell replicas apart but may be secret, so the label has only their digest.
    suffix = f" #{sha256(repr(given).encode()).hexdigest()[:6]}" if given else ""
    arguments = [os.path.expanduser(word) for word in words]
    return Command(arguments, environment, int(slots), f"colibri={shlex.join(words)}{suffix}")
