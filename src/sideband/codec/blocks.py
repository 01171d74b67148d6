"""Formats whose calls stand in one block, and whose every tag is proven by a control token."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from sideband.codec.arguments import STRING, ArgumentWriter, checked
from sideband.codec.parser import Parser
from sideband.codec.scanner import END, Steps, Unreadable, read, stream


class Tag(NamedTuple):
    # `calls`, `call`, `argument`, a format's own kinds, any of those after a slash, or END.
    kind: str
    name: str = ""  # of the tool or the argument
    is_string: bool | None = None  # None where an argument's tag does not say


class BlockParser(Parser, ABC):
    @abstractmethod
    def tag(self) -> Steps[Tag]:
        """Read the tag that must come next, or the end of the reply."""

    @abstractmethod
    def arguments(self, writer: ArgumentWriter) -> Steps[Tag]:
        """Read a call's arguments, and return the tag that follows them."""

    def calls(self, found: str) -> Steps[None]:
        self.scanner.back(found)
        yield from self.block((yield from self.tag()))

    def block(self, tag: Tag) -> Steps[None]:
        if tag.kind == "/calls":
            self.lone_closer()
            return
        if opened := tag.kind == "calls":
            tag = yield from self.tag()
        names = []
        while tag.kind == "call":
            names.append(tag.name)
            if (yield from self.arguments(self.start_call(tag.name))).kind != "/call":
                raise Unreadable("a call is not closed")
            self.end_call()
            tag = yield from self.tag()
        if not names or tag.kind not in ("/calls", "/message", END):
            raise Unreadable("a tag is out of place among the calls")
        if not opened or tag.kind != "/calls":
            self.missing_wrapper(names)

    def flat_arguments(self, writer: ArgumentWriter, tag: Tag, *closers: str) -> Steps[Tag]:
        """Read arguments from `tag` on. Each is a raw string or JSON, ended by a closer or a mark."""
        while tag.kind == "argument":
            if tag.is_string is False:
                text, found = yield from read(*closers)
                yield from self.close("/argument", found)
                writer.member(tag.name, checked(text))
            else:
                if tag.is_string is None:
                    self.recover("missing type")
                value = writer.value(tag.name, STRING if tag.is_string else None)
                yield from self.close("/argument", (yield stream(value.add, *closers)))
                value.close()
            tag = yield from self.tag()
        return tag

    def close(self, kind: str, found: str) -> Steps[None]:
        """Read the tag that ends a value, of which `found` is the start."""
        self.scanner.back(found)
        if (yield from self.tag()).kind != kind:
            raise Unreadable("a value is not closed")


def header() -> Steps[str]:
    """The rest of a tag, up to the first `>` that is not inside an attribute."""
    parts = []
    in_attribute = False
    while True:
        text, found = yield from read(">", "\n")
        if found != ">":
            raise Unreadable("a tag is not closed")
        parts.append(text)
        in_attribute = (in_attribute or '="' in text) and not text.endswith('"')
        if not in_attribute:
            return ">".join(parts)
