"""What messages are made of, read the same way in every API."""

import base64
import re
import string
from collections.abc import Iterable
from typing import Any

from sideband.apis.wire import check_nesting, invalid, readings
from sideband.conversation import Call, Image, Message, Part
from sideband.jsontext import dumps

_DATA_URL = re.compile(r"data:([\w.+-]{1,64}/[\w.+-]{1,128})(?:;[\w-]{1,32}=[\w-]{1,64}){0,4};base64,")
_BASE64 = (string.ascii_letters + string.digits + "+/").encode()
_BILLING = "x-anthropic-billing-header:"


def parts_of(role: str, parts: Iterable[Part]) -> tuple[Part, ...]:
    """Without empty text, and without Claude Code's billing line, which would defeat every prefix cache."""
    if role == "system":
        parts = [p.partition("\n")[2] if isinstance(p, str) and p.startswith(_BILLING) else p for p in parts]
    return tuple([part for part in parts if part])


def image(url: str | None, path: str) -> Image:
    media_type, data = _inline(url, path)
    if not media_type.startswith("image/"):
        raise invalid(path, f"{media_type} is not a type of image")
    return Image(f"data:{media_type};base64,{data}")


def text_file(url: str | None, path: str) -> str:
    media_type, data = _inline(url, path)
    if not media_type.startswith("text/") and media_type != "application/json":
        raise invalid(path, f"{media_type} documents are not supported; send their text")
    try:
        return base64.b64decode(data).decode()
    except ValueError:
        raise invalid(path, "the document is not UTF-8 text") from None


def titled(*texts: str | None) -> str:
    """A document's text under whatever headings it has."""
    return "\n\n".join(filter(None, texts))


def past_call(id: str, name: str, arguments: str | dict[str, Any] | None, path: str) -> Call:
    if isinstance(arguments, dict):
        return Call(id, name, dumps(arguments))
    check_nesting((arguments or "").encode(), path)
    return Call(id, name, arguments or "")


def in_turns(messages: Iterable[Message]) -> list[Message]:
    """Fold the pieces of each reply into one assistant turn, which its results then follow."""
    folded: list[Message] = []
    split: dict[int, list[Message]] = {}  # the pieces of each turn that has several, by its place
    place, handle = None, None  # of the turn that may still go on
    for message in messages:
        if message.role != "assistant":
            place = place if message.role == "tool" else None
            folded.append(message)
        elif place is not None and _same_reply(handle, message.handle, adjacent=place == len(folded) - 1):
            split.setdefault(place, [folded[place]]).append(message)
            handle = handle or message.handle
        else:
            place, handle = len(folded), message.handle
            folded.append(message)
    for place, pieces in split.items():
        folded[place] = _turn(pieces)
    return folded


def _same_reply(earlier: str | None, later: str | None, adjacent: bool) -> bool:
    """Clients keep a failed try before the next, and some put each result directly after its call."""
    return earlier == later if earlier and later else adjacent


def _turn(pieces: list[Message]) -> Message:
    key = _turn, *[piece.digest for piece in pieces]
    turn: Message | None = readings.get(key)
    if turn is None:
        handle = next((piece.handle for piece in pieces if piece.handle), None)
        parts = [part for piece in pieces for part in piece.parts]
        texts = [part for part in parts if isinstance(part, str)]
        if handle and len(texts) == len(parts) > 1:  # we cut it into blocks; the model wrote it as one
            parts = ["".join(texts)]
        reasoning = "".join([piece.reasoning for piece in pieces])
        calls = tuple([call for piece in pieces for call in piece.calls])
        turn = Message("assistant", tuple(parts), reasoning=reasoning, calls=calls, handle=handle)
        readings.put(key, turn, turn.size)
    return turn


def _inline(url: str | None, path: str) -> tuple[str, str]:
    """The media type and base64 of a `data:` URL."""
    head = _DATA_URL.match(url or "")
    if not url or not head:
        raise invalid(path, "URLs, paths and file ids are never fetched; send inline data as base64")
    data = url[head.end() :]
    rest = data.encode().translate(None, _BASE64)
    if not data or len(data) % 4 or rest not in (b"", b"=", b"==") or not data.endswith(rest.decode()):
        raise invalid(path, "the inline data is not valid base64")
    return head[1].lower(), data
