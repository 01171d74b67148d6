"""Token ids to events: what every format shares. A format adds the grammar of its calls.

A reply is prose (reasoning or answer) broken by marks; see `scanner`. Prose streams as it comes, less the
layout that the format's own rendering puts around a mark.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import groupby
from typing import ClassVar, Literal, NamedTuple

from sideband.codec.arguments import LITERALS, ArgumentWriter
from sideband.codec.scanner import (
    END,
    END_THINK,
    FOREIGN,
    FORMAT_MARKS,
    MARKS,
    STRAY,
    THINK,
    Scanner,
    Steps,
    Unreadable,
    accept,
    discard,
    skip,
    stream,
)
from sideband.codec.schema import Schema
from sideband.codec.tape import Pieces, Tape
from sideband.codec.vocabulary import Vocabulary
from sideband.conversation import Tool
from sideband.events import Arguments, CallEnd, CallStart, Event, Malformed, Reasoning, Text

Phase = Literal["undecided", "reasoning", "answer", "calls"]

_MAX_RECOVERIES = 32
_NAME = re.compile(r"[.:/@$-]*\w[\w.:/@$-]*")
_LAST_BRACE = Arguments("}")  # `_merge` copies it, and joins it to nothing


class Steer(NamedTuple):
    """Continue from `ids[:keep] + forced`, with a fresh parser."""

    keep: int
    forced: list[int]


class Parser:
    """By itself, parses a model whose call syntax is unknown. It never raises, whatever the ids."""

    markers: ClassVar[tuple[str, ...]] = ()  # must be added tokens; they become FORMAT_MARKS, in order
    think: ClassVar[tuple[str, str]] = ("<think>", "</think>")
    call_openers: ClassVar[tuple[str, ...]] = ()  # to ban, once the answer has begun, if no call is allowed
    # Patterns for other added tokens: those that only ever stand for their spelling, and FOREIGN ones.
    words: ClassVar[str] = ""
    foreign: ClassVar[str] = ""
    literals: ClassVar[Mapping[str, str]] = LITERALS

    padding: ClassVar[str] = "\n"  # once inside each think mark, and twice after the closer
    call_starts: ClassVar[tuple[str, ...]] = ()  # marks with the layout before them, which is not prose
    after_text: ClassVar[str] = ""  # layout before the calls, after some answer text
    after_no_text: ClassVar[str] = ""
    ending_after_calls: ClassVar[str] = ""  # between the last call and the stop id
    ending_after_text: ClassVar[str] = ""

    def __init__(
        self,
        vocabulary: Vocabulary,
        tools: Mapping[str, Tool],
        start: Phase,
        stop_ids: frozenset[int],
        prefilled: bool = False,
    ) -> None:
        self.phase = start
        self.recoveries: list[str] = []
        self.tools = tools
        self.thinking = start == "reasoning"
        self.think_closers: tuple[str, ...] = (END_THINK, self.padding + END_THINK)
        self._stop_ids = stop_ids
        self._prefilled = prefilled
        self._events: list[Event] = []
        self._stopped = self._finished = self._in_calls = self._just_called = False

        pieces = _pieces(vocabulary, self.markers, self.think, self.words, self.foreign)
        self._piece = pieces.__getitem__
        self._tape = Tape(pieces)
        self._reasoning_tokens = self._reasoning_from = 0  # ids in closed reasoning; where the open one began
        # Offsets to cut at: the end of the last reasoning and answer text before any call, and of each call.
        self._reasoning_end = self._text_end = 0
        self._call_ends: list[int] = []
        self._way_to_answer = ""  # from `_reasoning_end`
        if self.thinking:
            self._way_to_answer = self.close_layout()
        elif start == "undecided" and END_THINK in pieces.id_of:
            self._way_to_answer = self.skip_layout()
        self.scanner = Scanner(self._reply())

    def feed(self, ids: list[int]) -> list[Event]:
        if self._stopped:
            return []
        if not self._stop_ids.isdisjoint(ids):
            self._stopped = True
            ids = ids[: next(index for index, id in enumerate(ids) if id in self._stop_ids)]
        self._tape.ids += ids
        self.scanner.scan("".join(map(self._piece, ids)))
        events = self._events.copy()
        self._events.clear()
        return _merge(events) if len(events) > 1 else events

    def finish(self, reason: Literal["stop", "length"]) -> list[Event]:
        cut = reason == "length" and not self._stopped
        over = self._finished or (cut and self._in_calls)  # what a cut call holds back may be half a tag
        self._stopped = self._finished = True
        if over:
            return []
        self.scanner.scan(END)
        if self._in_calls:
            self._events.append(Malformed("the reply ends inside a call"))
        return _merge([event for event in self._events if not (cut and isinstance(event, Malformed))])

    @property
    def reasoning_tokens(self) -> int:
        """The ids spent on reasoning, its opener and closer included."""
        return self._reasoning_tokens + (len(self._tape.ids) - self._reasoning_from if self.thinking else 0)

    # Steering

    @property
    def settled(self) -> int:
        """How many leading ids no steer but `to_answer` would cut."""
        return self._tape.before(max(self._reasoning_end, self._text_end))

    def resume(self) -> Steer:
        """Go on as if nothing had happened, from the last whole character."""
        return Steer(*self._tape.splice(self._tape.last_character_end(), ""))

    def to_answer(self) -> Steer:
        """Drop all that follows the last reasoning, so that the next token is the answer's first."""
        return Steer(*self._tape.splice(self._reasoning_end, self._way_to_answer))

    def to_text(self) -> Steer:
        """Drop any calls, so that the next token goes on with the answer."""
        return Steer(*self._tape.splice(*self._after_prose()))

    def to_call(self, name: str | None) -> Steer:
        """Drop any calls and open one: up to where its name begins, or through the name if one is given."""
        cut, layout = self._after_prose()
        has_text = not layout and (cut > 0 or self._prefilled)
        layout += self.after_text if has_text else self.after_no_text
        return Steer(*self._tape.splice(cut, layout, self.opener(name)))

    def to_end(self, calls: int) -> Steer:
        """Keep the prose and the first `calls` whole calls, so that only the stop id is missing."""
        if ends := self._call_ends[:calls]:
            return Steer(*self._tape.splice(ends[-1], self.ending_after_calls))
        cut, layout = self._after_prose()
        return Steer(*self._tape.splice(cut, layout + self.ending_after_text))

    def _after_prose(self) -> tuple[int, str]:
        if self._text_end > self._reasoning_end:
            return self._text_end, ""
        return self._reasoning_end, self._way_to_answer

    # What a format overrides

    def close_layout(self) -> str:
        """From the end of reasoning to the start of the answer."""
        return self.padding + END_THINK + self.padding * 2

    def skip_layout(self) -> str:
        """From an undecided start to the start of the answer."""
        return THINK + self.padding + self.close_layout()

    def opener(self, name: str | None) -> tuple[str, ...]:
        """The start of the calls, in parts that are encoded separately."""
        return ("",)

    def opening(self) -> Steps[None]:
        """Read what may only stand at the very start of a reply."""
        yield from ()

    def calls(self, found: str) -> Steps[None]:
        """Read the calls that begin with `found`, one of `call_starts` or of the format's marks."""
        yield from ()

    def markup(self, found: str) -> Steps[None]:
        """Act on what has interrupted the prose."""
        if found == THINK and not self.thinking:
            yield from self.open_reasoning()
        elif found in self.think_closers and self.thinking:
            yield from self.close_reasoning()
        elif found[-1] in FORMAT_MARKS or found == FOREIGN:
            yield from self.within_calls(self.calls(found))
        elif found != END:
            self.recover("stray control token")

    # What a format's grammar calls

    def recover(self, label: str) -> None:
        if len(self.recoveries) < _MAX_RECOVERIES:
            self.recoveries.append(label)

    def reason(self, text: str) -> None:
        self._events.append(Reasoning(text))
        if self.phase != "calls":
            self._reasoning_end = self.scanner.offset

    def say(self, text: str) -> None:
        self._events.append(Text(text))
        if self.phase != "calls":
            self._text_end = self.scanner.offset
        else:
            self._just_called = False

    def open_reasoning(self) -> Steps[None]:
        if not self.thinking:
            self.thinking = True
            self._reasoning_from = self._tape.reaching(self.scanner.offset) - 1
        if self.phase != "calls":
            self.phase = "reasoning"
        if self.padding:
            yield accept(self.padding)
        if self.phase != "calls":
            self._reasoning_end, self._way_to_answer = self.scanner.offset, self.close_layout()

    def close_reasoning(self) -> Steps[None]:
        self._stop_thinking(self.scanner.offset)
        if self.phase != "calls":
            self.phase = "answer"
        if self.padding:
            yield accept(self.padding, self.padding * 2)

    def within_calls(self, grammar: Steps[None]) -> Steps[None]:
        if self.thinking:
            self.recover("call inside reasoning")
            self._stop_thinking(self._reasoning_end)
        self.phase = "calls"
        self._in_calls = True
        yield from grammar
        self._in_calls = False

    def schema(self, name: str) -> Schema:
        parameters = self.tools[name].parameters if name in self.tools else {}
        return Schema(parameters, [parameters])

    def start_call(self, name: str) -> ArgumentWriter:
        if not name or not (name in self.tools or _NAME.fullmatch(name)):
            raise Unreadable("a call has no proper name")
        self._events.append(CallStart(name))
        return ArgumentWriter(self._events.append, self.schema(name), self.literals)

    def end_call(self, offset: int | None = None) -> None:
        """`offset` is where the call ended, if the grammar has had to read on to be sure of that."""
        self._events += _LAST_BRACE, CallEnd()
        self._call_ends.append(offset or self.scanner.offset)
        self._just_called = True

    def lone_closer(self) -> None:
        """One closer too many is harmless. After prose, it ends a call whose opener is missing."""
        if not self._just_called:
            raise Unreadable("a call has no opener")
        self.recover("stray control token")

    def missing_wrapper(self, names: list[str]) -> None:
        if not all(name in self.tools for name in names):
            raise Unreadable("a call to an undeclared tool lacks its wrapper")
        self.recover("missing wrapper")

    # The grammar of a whole reply

    def _reply(self) -> Steps[None]:
        try:
            if not self._prefilled:
                yield from self.opening()
            if self.phase == "undecided":
                yield from self._decide()
            while True:
                if self.thinking:
                    found = yield stream(self.reason, *self.think_closers, *self.call_starts)
                else:
                    found = yield from self._answer()
                yield from self.markup(found)
        except Unreadable as error:
            self._events.append(Malformed(str(error)))
        self._in_calls = False
        while True:
            yield stream(discard)

    def _decide(self) -> Steps[None]:
        found = yield accept(THINK, "\n" + THINK, "\n\n" + THINK, END_THINK)
        if found.endswith(THINK):
            yield from self.open_reasoning()
        elif found:
            yield from self.close_reasoning()
        else:
            self.phase = "answer"

    def _answer(self) -> Steps[str]:
        if self._just_called:  # whitespace after a call is layout, unless text follows
            space, found = yield from skip(*self.call_starts, *MARKS)
            if found:
                return found
            if space:
                self.say(space)
        return (yield stream(self.say, *self.call_starts))

    def _stop_thinking(self, offset: int) -> None:
        if self.thinking:
            self.thinking = False
            self._reasoning_tokens += max(self._tape.reaching(offset) - self._reasoning_from, 0)


@lru_cache(maxsize=16)
def _pieces(
    vocabulary: Vocabulary, markers: tuple[str, ...], think: tuple[str, str], words: str, foreign: str
) -> Pieces:
    known = dict(zip(markers, FORMAT_MARKS, strict=False))
    known |= zip(think, (THINK, END_THINK), strict=True)
    marks = {
        id: known.get(spelling) or (FOREIGN if re.fullmatch(foreign, spelling) else STRAY)
        for spelling, id in vocabulary.controls.items()
        if spelling in known or not re.fullmatch(words, spelling)
    }
    return Pieces(vocabulary, marks)


def _merge(events: list[Event]) -> list[Event]:
    merged: list[Event] = []
    for (kind, _), run in groupby(events, lambda event: (type(event), event is _LAST_BRACE)):
        if issubclass(kind, (Reasoning, Text, Arguments)):
            merged.append(kind("".join([event.text for event in run])))  # type: ignore[union-attr]
        else:
            merged += run
    return merged
