"""Runs a grammar over a reply that arrives in pieces.

A reply is scanned as a string with one character for each byte of an ordinary token, and one *mark* for
each control token. Marks lie outside the range of bytes, so no text can spell one.

A grammar is a generator. It yields what it wants next (`stream` or `accept`) and is sent the literal that
was found. It never sees where one piece of the reply ended, so any split gives the same result.
"""

import re
from codecs import utf_8_decode
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

MARKS = tuple(map(chr, range(0xD800, 0xD80D)))
FORMAT_MARKS = MARKS[:8]  # a format's `markers`, in order
# FOREIGN is another format's call markup, STRAY any other control token, and END the end of the reply.
THINK, END_THINK, FOREIGN, STRAY, END = MARKS[8:]

T = TypeVar("T")
Sink = Callable[[str], object]
Want = tuple[Callable[[str, int], re.Match[str] | None], frozenset[str], Sink]
Steps = Generator[Want, str, T]

_SPACES = (" ", "\n", "\t", "\r")


class Unreadable(Exception):
    """The calls have no sure reading. The message quotes none of the reply."""


def scanned(text: str) -> str:
    """Text and marks as the scanner sees them."""
    return "".join([c if c in MARKS else c.encode(errors="replace").decode("latin-1") for c in text])


def discard(text: str) -> None:
    pass


def stream(sink: Sink, *ends: str) -> Want:
    """Pass text to `sink` up to the first of `ends` or any mark, and take that."""
    return *_compile(ends + MARKS), sink


def accept(*literals: str) -> Want:
    """Take the longest of `literals` that comes next, or else nothing."""
    return *_compile((*literals, "")), discard


def read(*ends: str) -> Steps[tuple[str, str]]:
    """The text up to the first of `ends` or any mark, and which that was."""
    parts: list[str] = []
    found = yield stream(parts.append, *ends)
    return "".join(parts), found


def skip(*literals: str) -> Steps[tuple[str, str]]:
    """The whitespace that comes next, and which of `literals` follows it, if any."""
    want = accept(*literals, *_SPACES)
    spaces = []
    while (found := (yield want)) in _SPACES:
        spaces.append(found)
    return "".join(spaces), found


def expect(*literals: str) -> Steps[str]:
    """One of `literals`, after any whitespace."""
    _, found = yield from skip(*literals)
    if not found:
        raise Unreadable("a call's markup is broken")
    return found


@cache  # literals come from grammars, never from a request or a reply
def _compile(literals: tuple[str, ...]) -> tuple[Callable[[str, int], re.Match[str] | None], frozenset[str]]:
    """A search for the longest literal, or for the start of one at the end of the text; and those starts."""
    whole = set(map(scanned, literals))
    shortest = 0 if "" in whole else 1
    starts = frozenset(literal[:n] for literal in whole for n in range(shortest, len(literal)))
    branches = sorted(whole | starts, key=len, reverse=True)
    return re.compile(
        "|".join([re.escape(b) + ("" if b in whole else r"\Z") for b in branches])
    ).search, starts


class Scanner:
    def __init__(self, grammar: Steps[None]) -> None:
        self.offset = 0  # of the first byte or mark that the grammar has not been given
        self._held = ""  # the start of a literal or of a character, so always short
        self._grammar = grammar
        self._want = next(grammar)

    def back(self, found: str) -> None:
        """Put back the literal that was found last."""
        self.offset -= len(found)

    def scan(self, text: str) -> None:
        text = self._held + text
        base = self.offset
        start = 0
        while True:
            search, starts, sink = self._want
            match = search(text, start)
            end = match.start() if match else len(text)
            piece = text[start:end]
            if not piece.isascii():
                piece, length = utf_8_decode(piece.encode("latin-1"), "replace", match is not None)
                end = start + length
            self.offset = base + end
            if piece:
                sink(piece)
            if match is None or (match.end() == len(text) and match[0] in starts):
                self._held = text[end:]
                return
            self.offset = base + match.end()
            self._want = self._grammar.send(match[0])
            start = self.offset - base
