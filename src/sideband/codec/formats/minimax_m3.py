"""Calls of MiniMax M3. The namespace token, here §, proves each tag. Nested values are nested elements.

§<tool_call>
§<invoke name="NAME">§<KEY>VALUE§</KEY>§<LIST>§<item>VALUE§</item>§</LIST>§</invoke>
§</tool_call>
"""

import re
from typing import NamedTuple

from sideband.codec.arguments import MAX_DEPTH, SPACE, STRING, ArgumentWriter, typed
from sideband.codec.blocks import BlockParser, Tag, header
from sideband.codec.scanner import (
    END,
    END_THINK,
    FORMAT_MARKS,
    Steps,
    Unreadable,
    accept,
    expect,
    read,
    stream,
)
from sideband.codec.schema import Schema
from sideband.jsontext import dumps

NS, OPEN, CLOSE, OLD_THINK, OLD_END_THINK = FORMAT_MARKS[:5]

_WHOLE_TAGS = {OPEN: "tool_call", CLOSE: "/tool_call", OLD_THINK: "think", OLD_END_THINK: "/think"}
_KINDS = {"tool_call": "calls", "/tool_call": "/calls", "/invoke": "/call"}
_INVOKE = re.compile(r'invoke name="(.*)"')
_SCALARS = frozenset({"string", "integer", "number", "boolean", "null"})


class Element(NamedTuple):
    key: str
    text: str
    children: list["Element"]


class MinimaxM3Parser(BlockParser):
    think = ("<mm:think>", "</mm:think>")
    markers = ("]<]minimax[>[", "<tool_call>", "</tool_call>", "<think>", "</think>", *think)
    call_openers = markers[:2]
    words = r"<[a-z_]+>"  # such as `<filename>`: an argument's tag after §, and a placeholder anywhere else
    padding = ""
    ending_after_calls = f"\n{NS}{CLOSE}"

    def skip_layout(self) -> str:
        return END_THINK

    def opener(self, name: str | None) -> tuple[str, ...]:
        return (f'{NS}{OPEN}\n{NS}<invoke name="' + ("" if name is None else f'{name}">'),)

    def opening(self) -> Steps[None]:
        if self.phase != "answer" and (yield accept(self.think[0])):
            self.recover("spelled think marker")
            yield from self.open_reasoning()
            self.think_closers += self.think[1:]

    def markup(self, found: str) -> Steps[None]:
        if found in (OLD_THINK, OLD_END_THINK):
            self.recover("stray control token")
            return
        yield from super().markup(found)
        if not self.thinking:  # a spelled closer ends only the reasoning that a spelled opener began
            self.think_closers = (END_THINK,)

    def tag(self) -> Steps[Tag]:
        found = yield from expect(NS, OPEN, CLOSE, END)
        if found == END:
            return Tag(END)
        if found != NS:
            self.recover("missing namespace")
        text = (yield from self._header()) if found == NS else _WHOLE_TAGS[found]
        invoke = _INVOKE.fullmatch(text)
        return Tag("call", invoke[1]) if invoke else Tag(_KINDS.get(text, "argument"))

    def arguments(self, writer: ArgumentWriter) -> Steps[Tag]:
        key = yield from self._header_after((yield from expect(NS)))
        while not key.startswith("/") or writer.schema.declares(key):
            schema = writer.schema.member(key)
            if schema.types - {"null"} == STRING:  # a null member is never written
                value = writer.value(key, STRING)
                if (yield from self._header_after((yield stream(value.add)))) != "/" + key:
                    raise Unreadable("a value is not closed")
                value.close()
                key = yield from self._header_after((yield from expect(NS)))
                continue
            elements = [(yield from self._element(key, 1))]
            while (key := (yield from self._header_after((yield from expect(NS))))) == elements[0].key:
                elements.append((yield from self._element(key, 1)))
            writer.member(elements[0].key, _member(elements, schema))
        return Tag(_KINDS.get(key, "/argument"))

    def _element(self, key: str, depth: int) -> Steps[Element]:
        text, found = yield from read()
        has_text = bool(text.strip(SPACE))
        children = []
        while (inner := (yield from self._header_after(found))) != "/" + key:
            # A key may start with a slash, as a path does. A wrong closer, taken for one, is never closed.
            if has_text or inner == "/invoke" or depth > MAX_DEPTH // 2:
                raise Unreadable("a value is not closed")
            children.append((yield from self._element(inner, depth + 1)))
            found = yield from expect(NS)
        return Element(key, text, children)

    def _header_after(self, found: str) -> Steps[str]:
        if found != NS:
            raise Unreadable("a value is not closed")
        return (yield from self._header())

    def _header(self) -> Steps[str]:
        """What stands between the brackets of the tag after §."""
        found = yield from expect("<", "invoke name=", *_WHOLE_TAGS)
        if found in _WHOLE_TAGS:
            return _WHOLE_TAGS[found]
        if found != "<":
            self.recover("missing bracket")
        return found.lstrip("<") + (yield from header())


def _member(elements: list[Element], schema: Schema) -> str:
    """The JSON of all elements with one key. Where the schema wants a list, they may be its entries."""
    first = elements[0]
    if len(elements) == 1:
        text = first.text.strip(SPACE)
        is_entry = not _is_list(first, schema) if first.children else text not in ("", "null")
        if schema.types - {"null"} != {"array"} or not is_entry or text.startswith("["):
            return _json(first, schema)
    elif "array" not in schema.types or (_is_list(first, schema) and "array" not in schema.item(0).types):
        raise Unreadable("a key is repeated")
    return _list(elements, schema)


def _json(element: Element, schema: Schema, in_list: bool = False) -> str:
    types = schema.types
    if _is_list(element, schema):
        return _list(element.children, schema)
    if element.children:
        groups: dict[str, list[Element]] = {}
        for child in element.children:
            groups.setdefault(child.key, []).append(child)
        members = [f"{dumps(key)}: {_member(group, schema.member(key))}" for key, group in groups.items()]
        return "{" + ", ".join(members) + "}"
    if "string" in types or not types:  # then JSON text is a string, since a container would be elements
        return typed(element.text, (types - {"null"} if types else _SCALARS) & _SCALARS)
    if element.text.strip(SPACE):
        return typed(element.text, types)
    if in_list and "null" in types:
        return "null"
    if "array" in types:
        return "[]"
    if "object" in types:
        return "{}"
    return "null" if in_list or "null" in types else '""'


def _is_list(element: Element, schema: Schema) -> bool:
    is_object = schema.declares("item") or ("object" in schema.types and "array" not in schema.types)
    return {child.key for child in element.children} == {"item"} and not is_object


def _list(entries: list[Element], schema: Schema) -> str:
    values = [_json(entry, schema.item(index), in_list=True) for index, entry in enumerate(entries)]
    return "[" + ", ".join(values) + "]"
