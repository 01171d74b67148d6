"""What messages are made of, read the same way in every API."""

import base64
import re
import string
from collections.abc import Iterable, Sequence
from typing import Any

from sideband.apis.wire import check_nesting, invalid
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


def assistant_turns(pieces: Sequence[Message]) -> tuple[Message, ...]:
    """Fold neighbouring pieces into one turn for each reply. Clients keep a failed try before the next."""
    turns, start, handle = [], 0, None
    for index, piece in enumerate(pieces):
        if handle and piece.handle and piece.handle != handle:
            turns.append(_turn(pieces[start:index], handle))
            start = index
        handle = piece.handle or handle
    return (*turns, _turn(pieces[start:], handle))


def _turn(pieces: Sequence[Message], handle: str | None) -> Message:
    parts = [part for piece in pieces for part in piece.parts]
    texts = [part for part in parts if isinstance(part, str)]
    if handle and len(texts) == len(parts) > 1:  # we cut this text into blocks; the model wrote it as one
        parts = ["".join(texts)]
    reasoning = "".join([piece.reasoning for piece in pieces])
    calls = tuple([call for piece in pieces for call in piece.calls])
    return Message("assistant", tuple(parts), reasoning=reasoning, calls=calls, handle=handle)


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
