"""Calls of DeepSeek V4 and V4.1. In each tag only `｜DSML｜` is a token; V4.1 has a space after it.

<｜DSML｜tool_calls>
<｜DSML｜invoke name="NAME">
<｜DSML｜parameter name="KEY" string="true">VALUE</｜DSML｜parameter>
</｜DSML｜invoke>
</｜DSML｜tool_calls>
"""

import re

from sideband.codec.arguments import ArgumentWriter
from sideband.codec.blocks import BlockParser, Tag, header
from sideband.codec.scanner import END, FORMAT_MARKS, Steps, Unreadable, accept, expect

DSML = FORMAT_MARKS[0]

# The models sometimes double the bars.
_CLOSERS = ("</" + DSML, "</｜" + DSML)
_STARTS = ("<" + DSML, "<｜" + DSML, DSML, *_CLOSERS)
_HEADER = re.compile(r'｜? ?(\w*)(?: name="(.*?)"(?: string="(true|false)")?)?')
_KINDS = {"invoke": "call", "parameter": "argument"}


class DeepseekV4Parser(BlockParser):
    markers = ("｜DSML｜", "<think>", "</think>")
    call_openers = markers[:1]
    foreign = r"<｜tool▁(calls?▁\w+|sep)｜>|</?dsml:"
    padding = ""
    call_starts = tuple(layout + start for layout in ("", "\n", "\n\n") for start in _STARTS)
    after_text = after_no_text = "\n\n"

    wrapper, invoke = "tool_calls", "invoke"
    ending_after_calls = f"\n</{DSML}{wrapper}>"

    def opener(self, name: str | None) -> tuple[str, ...]:
        invoke = f'<{DSML}{self.invoke} name="' + ("" if name is None else f'{name}">\n')
        return f"<{DSML}{self.wrapper}>\n", invoke

    def opening(self) -> Steps[None]:
        while (yield accept("\n")):
            pass

    def tag(self) -> Steps[Tag]:
        start = yield from expect(*_STARTS, END)
        if start == END:
            return Tag(END)
        match = _HEADER.fullmatch((yield from header()))
        slash = "/" if start.startswith("</") else ""
        if not match or (match[2] is not None) != (match[1] in _KINDS and not slash):
            raise Unreadable("a tag is broken")
        word, name, string = match.groups()
        if word not in _KINDS and word != self.wrapper.strip():
            self.recover("misspelt wrapper")
        return Tag(slash + _KINDS.get(word, "calls"), name or "", string == "true" if string else None)

    def arguments(self, writer: ArgumentWriter) -> Steps[Tag]:
        return (yield from self.flat_arguments(writer, (yield from self.tag()), *_CLOSERS))


class DeepseekV41Parser(DeepseekV4Parser):
    wrapper, invoke = " calls", " invoke"
    ending_after_calls = f"\n</{DSML}{wrapper}>"
