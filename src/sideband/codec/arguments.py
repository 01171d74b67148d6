"""Writes a call's arguments as JSON, from the keys and values that a format spells in its own way."""

import json
from collections.abc import Callable, Mapping
from json.encoder import encode_basestring as quote
from typing import Any

import msgspec

from sideband.codec.scanner import Unreadable
from sideband.codec.schema import Schema
from sideband.events import Arguments, Event

MAX_DEPTH = 100  # clients' JSON readers give up not far beyond
STRING = frozenset({"string"})
SPACE = " \t\r\n"
LITERALS = {"true": "true", "false": "false", "null": "null"}

_TYPE_BY_START = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
_TYPE_BY_START |= dict.fromkeys("-0123456789", "integer")
_GLANCE = 32  # characters after which a value that may be a string is either streamed or kept to its end


def _without_repeats(pairs: list[tuple[str, Any]]) -> list[Any]:
    if len(dict(pairs)) < len(pairs):
        raise Unreadable("a key is repeated")
    return [value for _, value in pairs]


_nested_lists = json.JSONDecoder(object_pairs_hook=_without_repeats).decode


def is_json(text: str) -> bool:
    """Whether every client can read this. Raises if they would not all read the same."""
    try:
        msgspec.json.decode(text)  # unlike `json`, it refuses NaN, infinities and lone surrogates
        level = [_nested_lists(text)]
    except (ValueError, msgspec.DecodeError, RecursionError):
        return False
    for _ in range(MAX_DEPTH):
        if not (level := [entry for value in level if isinstance(value, list) for entry in value]):
            return True
    return False


def checked(text: str) -> str:
    """The text of a value that the format says is JSON."""
    if not is_json(text):
        raise Unreadable("a value is not valid JSON")
    return text


def typed(text: str, types: frozenset[str], literals: Mapping[str, str] = LITERALS) -> str:
    """The JSON of a value whose format has raw strings, JSON for the rest, and nothing to tell them apart."""
    bare = text if "string" in types else text.strip(SPACE)
    bare = literals.get(bare, bare)
    kind = _TYPE_BY_START.get(bare[:1])
    if kind == "integer" and not bare.lstrip("-").isdigit():
        kind = "number"
    if kind and (kind in types or "string" not in types) and is_json(bare):
        return bare
    return quote(text)


class Value:
    """One raw value. It streams from the moment that it can only be a string."""

    def __init__(
        self, emit: Callable[[Event], None], types: frozenset[str], literals: Mapping[str, str]
    ) -> None:
        self._emit = emit
        self._types = types
        self._literals = literals
        self._kept: list[str] = []
        self._length = 0
        self._streaming = False
        if types == STRING:
            self._start_string()

    def add(self, text: str) -> None:
        if self._streaming:
            self._emit(Arguments(quote(text)[1:-1]))
            return
        self._kept.append(text)
        before, self._length = self._length, self._length + len(text)
        if before <= _GLANCE < self._length and self._only_a_string("".join(self._kept)[:_GLANCE]):
            self._start_string()

    def close(self) -> None:
        rest = '"' if self._streaming else typed("".join(self._kept), self._types, self._literals)
        self._emit(Arguments(rest))

    def _only_a_string(self, start: str) -> bool:
        start = start.lstrip(SPACE)
        kind = _TYPE_BY_START.get(start[:1])
        if "string" in self._types:
            return kind not in self._types or kind in ("boolean", "null")
        word = start.rstrip(SPACE)
        may_be_literal = any(literal.startswith(word) for literal in self._literals)
        return kind not in ("object", "array", "integer") and not may_be_literal

    def _start_string(self) -> None:
        self._streaming = True
        self._emit(Arguments(quote("".join(self._kept))[:-1]))


class ArgumentWriter:
    """Writes all of one call's object but its last brace."""

    def __init__(self, emit: Callable[[Event], None], schema: Schema, literals: Mapping[str, str]) -> None:
        self.schema = schema
        self._keys: set[str] = set()
        self._emit = emit
        self._literals = literals
        self.write("{")

    def write(self, text: str) -> None:
        if text:
            self._emit(Arguments(text))

    def whole(self, text: str) -> None:
        """Every argument at once, as a JSON object. No text at all is no arguments."""
        text = text.strip(SPACE) or "{}"
        if not text.startswith("{"):
            raise Unreadable("a call's arguments are not an object")
        self.write(checked(text)[1:-1])

    def awaits(self, key: str) -> bool:
        return self.schema.declares(key) and key not in self._keys

    def member(self, key: str, text: str = "") -> None:
        if key in self._keys:
            raise Unreadable("a key is repeated")
        self.write(f"{', ' if self._keys else ''}{quote(key)}: {text}")
        self._keys.add(key)

    def value(self, key: str, types: frozenset[str] | None = None) -> Value:
        """Start a raw value, typed by the tool's schema unless `types` is given."""
        self.member(key)
        return Value(self._emit, types or self.schema.member(key).types, self._literals)
