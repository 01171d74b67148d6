"""Calls of GLM 4.7 and later. Every tag is a token.

<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>
"""

from sideband.codec.arguments import ArgumentWriter
from sideband.codec.parser import Parser
from sideband.codec.scanner import FORMAT_MARKS, Steps, Unreadable, expect, read, skip, stream

_TAGS = ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
OPEN, CLOSE, KEY, END_KEY, VALUE, END_VALUE = FORMAT_MARKS[:6]


class GlmParser(Parser):
    markers = (*_TAGS, *Parser.think)
    call_openers = markers[:1]
    words = r"/nothink|\[MASK\]"  # the vendor's tokenizer finds them in ordinary paths and code
    padding = ""

    def opener(self, name: str | None) -> tuple[str, ...]:
        return (OPEN + (name or ""),)

    def calls(self, found: str) -> Steps[None]:
        if found == CLOSE:
            self.lone_closer()
            return
        if found != OPEN:
            raise Unreadable("a call has no opener")
        name, key = yield from self._head()
        writer = self.start_call(name)
        while key is not None:
            yield from self._value(writer, key)
            key = (yield from _key()) if (yield from expect(KEY, CLOSE)) == KEY else None
        self.end_call()

    def _head(self) -> Steps[tuple[str, str | None]]:
        """The name and the first key, or None if the call has closed without one."""
        name, found = yield from read()
        name = name.strip()
        if found == KEY:
            return name, (yield from _key())
        if found == CLOSE:
            return name, None
        if found == END_VALUE:
            yield from expect(CLOSE)
            self.recover("stray control token")
            return name, None
        # Without `<arg_key>`, only the declared tools can tell a name from a key.
        readings = []
        if found == END_KEY:
            readings = [(tool, name[len(tool) :].strip()) for tool in self.tools if name.startswith(tool)]
        elif found == OPEN:
            readings = [(name, (yield from _key()))]
        readings = [(tool, key) for tool, key in readings if self.schema(tool).declares(key)]
        if len(readings) != 1:
            raise Unreadable("a call's name has no sure end")
        self.recover("missing key opener")
        return readings[0]

    def _value(self, writer: ArgumentWriter, key: str) -> Steps[None]:
        value = writer.value(key)
        space, found = yield from skip(VALUE)
        if not found:
            self.recover("missing value opener")
            if space:
                value.add(space)
        if (yield stream(value.add)) != END_VALUE:
            raise Unreadable("a value is not closed")
        value.close()


def _key() -> Steps[str]:
    key, found = yield from read()
    if found != END_KEY:
        raise Unreadable("a key is not closed")
    return key
