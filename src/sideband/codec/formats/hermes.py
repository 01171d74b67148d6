"""Calls of Qwen3 and Granite: JSON between two tokens.

<tool_call>
{"name": "NAME", "arguments": {...}}
</tool_call>
"""

import json

from sideband.codec.arguments import MAX_DEPTH, ArgumentWriter, checked
from sideband.codec.parser import Parser
from sideband.codec.scanner import FORMAT_MARKS, MARKS, Sink, Steps, Unreadable, expect, stream
from sideband.jsontext import dumps

OPEN, CLOSE = FORMAT_MARKS[:2]


class HermesParser(Parser):
    markers = ("<tool_call>", "</tool_call>")
    call_openers = markers[:1]
    call_starts = ("\n" + OPEN,)
    after_text = "\n"

    def opener(self, name: str | None) -> tuple[str, ...]:
        return (OPEN + '\n{"name": ' + ('"' if name is None else dumps(name) + ', "arguments":'),)

    def calls(self, found: str) -> Steps[None]:
        if found[-1] != OPEN:
            self.lone_closer()
            return
        yield from expect("{")
        keys = ['"name"', '"arguments"']
        writer = None
        early = ""  # arguments that came before the name
        while keys and found != "}":
            keys.remove(key := (yield from expect(*keys)))
            yield from expect(":")
            if key == '"name"':
                yield from expect('"')
                writer = self.start_call((yield from _string()))
                writer.whole(early)
            else:
                early = yield from self._arguments(writer)
            found = yield from expect(",", "}")
        if writer is None or found != "}":
            raise Unreadable("a call is not a name and its arguments")
        yield from expect(CLOSE)
        self.end_call()

    def _arguments(self, writer: ArgumentWriter | None) -> Steps[str]:
        """Returns their JSON, having written it if the call has started."""
        found = yield from expect("{", '"', "null")
        if found != "{":
            self.recover("arguments not an object")
            text = (yield from _string()) if found == '"' else ""
            if writer:
                writer.whole(text)
            return text
        parts: list[str] = []

        def add(text: str) -> None:
            parts.append(text)
            if writer:
                writer.write(text)

        yield from _rest_of_object(add)
        return checked("{" + "".join(parts) + "}")


def _rest_of_object(add: Sink) -> Steps[None]:
    """Pass on all that stands before the closing brace."""
    depth = 1
    while True:
        found = yield stream(add, '"', "{", "}")
        depth += (found == "{") - (found == "}")
        if found in MARKS or depth > MAX_DEPTH:
            raise Unreadable("a call's arguments are not closed")
        if not depth:
            return
        add(found)
        if found == '"':
            yield from _rest_of_string(add)
            add(found)


def _rest_of_string(add: Sink) -> Steps[None]:
    """Pass on all that stands before the closing quote."""
    want = stream(add, '"', r"\"", r"\\", "\n")
    while (found := (yield want)) != '"':
        if not found.startswith("\\"):
            raise Unreadable("a string is not closed")
        add(found)


def _string() -> Steps[str]:
    parts: list[str] = []
    yield from _rest_of_string(parts.append)
    return str(json.loads(checked('"' + "".join(parts) + '"')))
