"""Formats in which only the wrapper is a token, and the tags of calls and arguments are ordinary text.

A value may spell those tags too. So its closer counts only where the rest of a call follows, and not where
it pairs with an opener inside the value. An opener that pairs with nothing may be an argument that the
value has swallowed, which makes the call unreadable.
"""

from typing import ClassVar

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
        name, found = yield from read(self.name_end, "\n")
        if found != self.name_end:
            raise Unreadable("a tag is not closed")
        return name

    def _call(self, writer: ArgumentWriter) -> Steps[str]:
        """Returns what follows the call."""
        found = yield from expect(self.value_tag, self.end_call_tag)
        end = self.scanner.offset
        if found == self.end_call_tag:
            found = yield from expect(self.call_tag, *self.wrapper_ends)
        while found == self.value_tag:
            value = writer.value((yield from self._name()))
            yield accept(self.value_padding)
            found, end = yield from self._value(writer, value.add)
            value.close()
        self.end_call(end)
        return found

    def _value(self, writer: ArgumentWriter, add: Sink) -> Steps[tuple[str, int]]:
        """Returns what follows the value, and the offset of the call's end if it is the last."""
        closers = (END_VALUE, self.value_padding + END_VALUE)
        openers = (self.value_tag, "\n" + self.value_tag, ">" + self.value_tag)
        quoted = 0  # openers in the value that no closer has paired with yet
        while (found := (yield stream(add, *closers, *openers))) not in MARKS:
            if found in openers:
                key, after = yield from read(self.name_end, "\n", "<")
                self.scanner.back(after)
                add(found + key)
                quoted += found != self.value_tag or (writer.schema.declares(key) and key not in writer.keys)
                continue
            passed, following, end = yield from self._after_closer(closers)
            if following and not quoted:
                return following, end
            if following in MARKS:
                break
            add(found + passed + following)
            quoted = max(quoted - 1, 0) + (following == self.value_tag)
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
