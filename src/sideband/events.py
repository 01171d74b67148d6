"""What a model's reply is made of, whichever format spelled it. A whole reply is the fold of its events."""

import re
import secrets
from collections.abc import Iterable
from itertools import groupby
from typing import Literal

from msgspec import Struct, field

from sideband.conversation import Call


class Reasoning(Struct, gc=False):
    text: str  # never empty


class Text(Struct, gc=False):
    text: str  # never empty


class CallStart(Struct, gc=False):
    name: str
    id: str = ""  # a parser leaves it empty; the turn names each call that it releases


class Arguments(Struct, gc=False):
    """More of the open call's JSON object. Its last `}` comes alone, directly before `CallEnd`."""

    text: str


class CallEnd(Struct, gc=False):
    """The open call is whole. A call that never gets this event must not look runnable."""


class Malformed(Struct, gc=False):
    """A parser's last event when the calls have no sure reading. It never reaches an API."""

    reason: str  # quotes none of the reply


class Logprob(Struct):
    token: bytes
    logprob: float
    top: list["Logprob"] = field(default_factory=list)


class Tokens(Struct):
    """The ids behind the reply, for a request that asked for them or for their logprobs."""

    ids: list[int]
    logprobs: list[Logprob] | None


Event = Reasoning | Text | CallStart | Arguments | CallEnd | Malformed | Tokens


class CutCall(Call, frozen=True):
    """A call that was streamed in part before the token limit or an error cut it."""


Block = Reasoning | Text | Call
Ending = Literal["stop", "calls", "length", "stop_string"]


class Usage(Struct):
    prompt: int  # cached tokens included
    cached: int = 0
    output: int = 0  # reasoning included
    reasoning: int = 0


class Reply(Struct):
    handle: str
    blocks: list[Block]  # in the order of the events
    ending: Ending
    usage: Usage
    stop_string: str | None = None
    tokens: Tokens | None = None


def fold(events: Iterable[Event]) -> list[Block]:
    """Join neighbouring deltas into blocks."""
    blocks: list[Block] = []
    content = (event for event in events if not isinstance(event, Tokens | Malformed))
    for kind, run in groupby(content, type):
        if kind is CallStart:
            blocks += [CutCall(event.id, event.name, "") for event in run if isinstance(event, CallStart)]
            continue
        text = "".join([event.text for event in run if isinstance(event, Reasoning | Text | Arguments)])
        if kind is Reasoning or kind is Text:
            blocks.append(Reasoning(text) if kind is Reasoning else Text(text))
        elif isinstance(call := blocks[-1], Call):
            blocks[-1] = (Call if kind is CallEnd else CutCall)(call.id, call.name, call.arguments + text)
    return blocks


# A handle is the secret that finds a reply's record again. It rides in every id and signature of the
# reply. It must never be logged.
HANDLE = re.compile("sb[0-9a-f]{26}")
_STAMPED = re.compile(f"(?:^|_)({HANDLE.pattern})")


def new_handle() -> str:
    return "sb" + secrets.token_hex(13)


def stamp(prefix: str, handle: str, index: int) -> str:
    """An id that is unique to one part of one reply, and that every API accepts. Such ids sort in order."""
    return f"{prefix}_{handle}{index:04d}"


def handle_in(value: str | None) -> str | None:
    """The handle in an id made by `stamp`, or in a signature that is a bare handle."""
    match = _STAMPED.search(value) if value else None
    return match[1] if match else None
