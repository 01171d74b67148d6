"""Replies of Kimi K3. A tag is `<|open|>` or `<|close|>`, a header in ordinary text, and `<|sep|>`.

... CLOSE(think) OPEN(response) ... CLOSE(response)
OPEN(tools) OPEN(call tool="NAME" index="1")
OPEN(argument key="KEY" type="string") VALUE CLOSE(argument)
CLOSE(call) CLOSE(tools) CLOSE(message)
"""

import re

from sideband.codec.arguments import ArgumentWriter
from sideband.codec.blocks import BlockParser, Tag
from sideband.codec.scanner import END, FORMAT_MARKS, Steps, Unreadable, expect, read

OPEN, CLOSE, SEP = FORMAT_MARKS[:3]

_CALL_WORDS = ("tools", "call", "argument", "json")
_PROSE_WORDS = ("think", "response", "message")
_HEADER = re.compile(r'(\w+)((?: \w+="[^"]*")*)')
_ATTRIBUTE = re.compile(r' (\w+)="([^"]*)"')
_IS_STRING = {"string": True} | dict.fromkeys(("number", "boolean", "null", "object", "array"), False)


class KimiK3Parser(BlockParser):
    markers = ("<|open|>", "<|close|>", "<|sep|>")
    think = ("", "")  # reasoning is an element like any other
    call_openers = markers[:1]
    padding = ""
    after_text = after_no_text = f"{CLOSE}response{SEP}"
    ending_after_text = f"{CLOSE}response{SEP}{CLOSE}message{SEP}"
    ending_after_calls = f"{CLOSE}tools{SEP}{CLOSE}message{SEP}"
    _answered = False  # the last tag closed the response, so only calls can open now

    def close_layout(self) -> str:
        return f"{CLOSE}think{SEP}{OPEN}response{SEP}"

    def opener(self, name: str | None) -> tuple[str, ...]:
        start = (f"{OPEN}tools{SEP}{OPEN}call", " tool", '="')
        if name is None:
            return start
        return *start, name.replace("&", "&amp;").replace('"', "&quot;"), '"', " index", '="', "1", '"', SEP

    def markup(self, found: str) -> Steps[None]:
        if found not in (OPEN, CLOSE):
            if found != END:
                self.recover("stray control token")
            return
        header, end = yield from self._header()
        may_be_call = any(word.startswith(header) for word in _CALL_WORDS) if header else self._answered
        abandoned = found == OPEN and end == END and may_be_call
        if abandoned or header.partition(" ")[0] in _CALL_WORDS:
            yield from self.within_calls(self._block(found, header))
            return
        word = next((word for word in _PROSE_WORDS if header.startswith(word)), "")
        yield from self._channel(word, found == OPEN)
        # With no separator, what follows the tag's name is prose, unless the name itself was cut short.
        cut_short = any(word.startswith(header) for word in _PROSE_WORDS + _CALL_WORDS)
        if end != SEP and not cut_short:
            (self.reason if self.thinking else self.say)(header[len(word) :])

    def _block(self, start: str, header: str) -> Steps[None]:
        """A grammar of its own, so that a broken first tag already counts as the start of the calls."""
        yield from self.block(_tag(start, header))

    def _channel(self, word: str, opens: bool) -> Steps[None]:
        self._answered = word == "response" and not opens
        if word == "think" and opens and not self.thinking:
            yield from self.open_reasoning()
        elif self.thinking and (word, opens) in (("think", False), ("response", True)):
            yield from self.close_reasoning()
        elif self.thinking and word == "response":
            self.recover("answer inside reasoning")
        elif word in ("think", ""):
            self.recover("stray control token")

    def _header(self) -> Steps[tuple[str, str]]:
        """Any control token ends a header."""
        header, end = yield from read()
        if end != SEP:
            self.scanner.back(end)
            if end != END:
                self.recover("missing separator")
        return header, end

    def tag(self) -> Steps[Tag]:
        start = yield from expect(OPEN, CLOSE, END)
        if start == END:
            return Tag(END)
        header, end = yield from self._header()
        if end == END and header == "call":
            raise Unreadable("the reply ends inside a call")
        return _tag(start, header)

    def arguments(self, writer: ArgumentWriter) -> Steps[Tag]:
        tag = yield from self.tag()
        if tag.kind != "json":
            return (yield from self.flat_arguments(writer, tag))
        text, found = yield from read()
        yield from self.close("/json", found)
        writer.whole(text)
        return (yield from self.tag())


def _tag(start: str, header: str) -> Tag:
    if not (match := _HEADER.fullmatch(header)):
        raise Unreadable("a tag is broken")
    kind = ("/" if start == CLOSE else "") + ("calls" if match[1] == "tools" else match[1])
    pairs = _ATTRIBUTE.findall(match[2])
    attributes = {key: value.replace("&quot;", '"').replace("&amp;", "&") for key, value in pairs}
    if len(attributes) < len(pairs) or (kind == "argument" and "key" not in attributes):
        raise Unreadable("a tag's attributes are broken")
    name = attributes.get("key" if kind == "argument" else "tool", "")
    return Tag(kind, name, _IS_STRING.get(attributes.get("type", "")))
