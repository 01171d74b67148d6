"""Formats in which only the wrapper is a token, and the tags of calls and arguments are ordinary text.

A value may spell those tags too. So its closer counts only where the rest of a call follows, and not where
it pairs with an opener inside the value. An opener that stands where an argument could must pair with a
closer: else it may be an argument that the value has swallowed, which makes the call unreadable. Any other
opener may be a mere mention, and then pairs only with a closer that the call's next tag does not follow.
"""

from typing import ClassVar, NamedTuple

from sideband.codec.arguments import ArgumentWriter
from sideband.codec.parser import Parser
from sideband.codec.scanner import (
    END,
    FORMAT_MARKS,
    MARKS,
    Sink,
    Steps,
    Unreadable,
    accept,
    expect,
    read,
    skip,
    stream,
)

OPEN, CLOSE = FORMAT_MARKS[:2]
END_VALUE = "</parameter>"


class Name(NamedTuple):
    text: str
    closed: bool  # its tag ends right after it


_NO_NAME = Name("", False)


class TextTagParser(Parser):
    call_tag: ClassVar[str]  # up to the name
    value_tag: ClassVar[str]  # up to the key
    name_end: ClassVar[str]  # of either tag
    end_call_tag: ClassVar[str]
    value_padding: ClassVar[str]  # on each side of a value
    wrapper_ends: ClassVar[tuple[str, ...]]

    ending_after_calls = "\n" + CLOSE

    def calls(self, found: str) -> Steps[None]:
        if found[-1] != OPEN:
            self.lone_closer()
            return
        names = []
        found = yield from expect(self.call_tag)
        while found == self.call_tag:
            names.append((yield from self._name()))
            found = yield from self._call(self.start_call(names[-1]))
        if found == END:
            self.missing_wrapper(names)

    def _name(self) -> Steps[str]:
        return (yield from self._end_tag((yield from self._name_ahead())))

    def _name_ahead(self) -> Steps[Name]:
        """Read a tag's name, and leave what ends it."""
        text, found = yield from read(self.name_end, "\n", "/>", END_VALUE)
        self.scanner.back(found)
        return Name(text, found == self.name_end)

    def _end_tag(self, name: Name) -> Steps[str]:
        if not name.closed:
            raise Unreadable("a tag is not closed")
        yield accept(self.name_end)
        return name.text

    def _call(self, writer: ArgumentWriter) -> Steps[str]:
        """Returns what follows the call."""
        found = yield from expect(self.value_tag, self.end_call_tag)
        end = self.scanner.offset
        if found == self.end_call_tag:
            found = yield from expect(self.call_tag, *self.wrapper_ends)
        key = (yield from self._name_ahead()) if found == self.value_tag else _NO_NAME
        while found == self.value_tag:
            value = writer.value((yield from self._end_tag(key)))
            yield accept(self.value_padding)
            found, key, end = yield from self._value(writer, value.add)
            value.close()
        self.end_call(end)
        return found

    def _value(self, writer: ArgumentWriter, add: Sink) -> Steps[tuple[str, Name, int]]:
        """Returns what follows the value, its key if that is a value, and where the call would end."""
        closers = (END_VALUE, self.value_padding + END_VALUE)
        openers = (self.value_tag, "\n" + self.value_tag, ">" + self.value_tag)
        must_pair: list[bool] = []  # for each opener still unpaired: whether it, or one before it, must be
        while (found := (yield stream(add, *closers, *openers))) not in MARKS:
            if found in openers:
                key = yield from self._name_ahead()
                add(found + key.text)
                if key.closed:
                    like_an_argument = found != self.value_tag or writer.awaits(key.text)
                    must_pair.append(like_an_argument or any(must_pair[-1:]))
                continue
            passed, following, end = yield from self._after_closer(closers)
            key = (yield from self._name_ahead()) if following == self.value_tag else _NO_NAME
            # The model starts a line with each of its own tags, and a file that it quotes indents them.
            expected = writer.awaits(key.text) if key.closed else following == self.call_tag
            own_tag = following in MARKS or (expected and passed.endswith("\n"))
            paired = bool(must_pair) and (must_pair.pop() or not own_tag)
            if following and not paired:
                return following, key, end
            if following in MARKS:
                break
            add(found + passed + following + key.text)
            if key.closed:
                must_pair.append(True)
        raise Unreadable("a value has no sure end")

    def _after_closer(self, closers: tuple[str, ...]) -> Steps[tuple[str, str, int]]:
        """The text passed over, the structure that follows it if any does, and where the call would end."""
        passed, found = yield from skip(self.value_tag, self.end_call_tag, *closers)
        end = self.scanner.offset
        if found == self.end_call_tag:
            space, found = yield from skip(self.call_tag, *self.wrapper_ends, *closers)
            passed += self.end_call_tag + space
        if found in closers:
            self.scanner.back(found)
            found = ""
        return passed, found, end
