"""Decoding a request's JSON, with errors that name the field, and without decoding anything twice.

Messages and tools stay `Raw` in a decoded body. An agent sends the same ones on every turn, so what was
made of them is kept under their bytes. Nothing that is kept may be changed.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
from msgspec import Raw
from msgspec.json import Decoder

from sideband.cache import MIB, Cache
from sideband.errors import BadRequest
from sideband.jsontext import mend_surrogates

T = TypeVar("T")

# Counted within each message, list of tools, schema or call's arguments.
MAX_NESTING = 128
# The default of a `Raw` field, which makes an absent field the same as a null one.
NULL = Raw(b"null")

# The memory held for each byte of JSON, the key included: text stays text, but a schema becomes many dicts.
TEXT_WEIGHT = 3
SCHEMA_WEIGHT = 10

readings: Cache[tuple[object, ...], Any] = Cache(128 * MIB)

_TOO_DEEP = f"JSON may be nested at most {MAX_NESTING} levels deep"
_MISSING = re.compile(r"Object missing required field `(\w+)`")
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[{]}"'))


def invalid(path: str, problem: str) -> BadRequest:
    return BadRequest(f"{path or 'request body'}: {problem}", path or None)


def decode_body(decoder: Decoder[T], body: bytes) -> T:
    body = body.removeprefix(BOM_UTF8)
    try:
        return _decode(decoder, body, "")
    except BadRequest:
        return _decode(decoder, mend_surrogates(body), "")


def decode(decoder: Decoder[T], data: bytes, path: str) -> T:
    """Decode the piece of a body that stands at `path`."""
    check_nesting(data, path)
    return _decode(decoder, data, path)


def convert(value: Any, kind: type[T], path: str) -> T:
    """Check a value that had to be decoded as it stands."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise _located(error, path) from None


def check_nesting(data: bytes, path: str) -> None:
    """Refuse JSON too deep to print. Text whose brackets do not balance is never parsed, so it passes."""
    if data.count(b"{") + data.count(b"[") <= MAX_NESTING:
        return
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_STEPS, _NOT_STRUCTURE)
    steps = memoryview(b"".join(marks.split(b'"')[::2])).cast("b")
    if max(accumulate(steps), default=0) > MAX_NESTING and sum(steps) == 0:
        raise invalid(path, _TOO_DEEP)


def read_once(read: Callable[[bytes, str], T], raw: Raw | bytes, path: str, weight: int = TEXT_WEIGHT) -> T:
    """`read(raw, path)`, or the very object that it gave before. Only errors may depend on `path`."""
    data = bytes(raw)  # a copy, since a `Raw` would keep the whole body alive
    value: T | None = readings.get((read, data))
    if value is None:
        value = read(data, path)
        readings.put((read, data), value, weight * len(data))
    return value


def read_each(read: Callable[[bytes, str], T], raws: Iterable[Raw | bytes], path: str) -> list[T]:
    return [read_once(read, raw, f"{path}[{index}]") for index, raw in enumerate(raws)]


def _decode(decoder: Decoder[T], data: bytes, path: str) -> T:
    try:
        return decoder.decode(data)
    except msgspec.ValidationError as error:
        raise _located(error, path) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise invalid(path, f"not valid JSON ({error})") from None
    except RecursionError:
        raise invalid(path, _TOO_DEEP) from None


def _located(error: msgspec.ValidationError, path: str) -> BadRequest:
    problem, inner = str(error), ""
    if place := re.search(r" - at (?:`key` in )?`\$([^`]*)`$", problem):
        problem, inner = problem[: place.start()], place[1].removesuffix("[...]")
    if missing := _MISSING.fullmatch(problem):
        problem, inner = "this field is required", f"{inner}.{missing[1]}"
    problem = re.sub(r"^Invalid (enum )?value", "unsupported value", problem[:200])
    return invalid((path + inner).lstrip("."), problem[0].lower() + problem[1:])
