"""The events of a Responses stream: each item is added, filled by deltas, and done."""

from collections.abc import Sequence
from typing import Any

from msgspec.json import encode

from sideband.apis.responses.objects import Json, OutputItems, summary_part, text_part
from sideband.conversation import Call
from sideband.events import Arguments, Block, CallEnd, CallStart, Event, Reasoning, Text

# For each type of item that has deltas: their event, and the fields that place them in the item.
# Reasoning streams as a summary, which is the one form that Codex and opencode both show and return.
_STREAMED: dict[str, tuple[str, Json]] = {
    "message": ("response.output_text", {"content_index": 0, "logprobs": []}),
    "reasoning": ("response.reasoning_summary_text", {"summary_index": 0}),
    "function_call": ("response.function_call_arguments", {}),
}
_DELTA = b'event: %b.delta\ndata: %b,"sequence_number":%%d,"delta":%%b}\n\n'


class EventWriter:
    def __init__(self, items: OutputItems) -> None:
        self._items = items
        self._sequence = -1
        self._index = -1
        self._block: Block | None = None  # the open one, without its text
        self._texts: list[str] = []
        self._place: Json = {}
        self._delta = b""  # a template that takes a sequence number and a text; empty for a call sent whole

    def event(self, kind: str, /, **fields: Any) -> bytes:
        self._sequence += 1
        data = encode({"type": kind, "sequence_number": self._sequence, **fields})
        return b"event: %b\ndata: %b\n\n" % (kind.encode(), data)

    def write(self, events: Sequence[Event]) -> bytes:
        chunks = []
        for event in events:
            if type(event) is Text or type(event) is Reasoning:
                if type(event) is not type(self._block):
                    chunks.append(self._start(type(event)("")))
                chunks.append(self._add(event.text))
            elif type(event) is Arguments:
                chunks.append(self._add(event.text))
            elif type(event) is CallStart:
                chunks.append(self._start(Call(event.id, event.name, "")))
            elif type(event) is CallEnd and isinstance(self._block, Call):
                chunks.append(self._end_call(self._block))
        return b"".join(chunks)

    def leave_item(self, status: str) -> bytes:
        """Clients run a call when its item is done, whatever its status, so only `CallEnd` may end one."""
        if self._block is None or isinstance(self._block, Call):
            return b""
        block = type(self._block)("".join(self._texts))
        item = self._items.item(self._index, block, status)
        name, fields = _STREAMED[item["type"]]
        chunks = self.event(f"{name}.done", **self._place, **fields, text=block.text)
        return chunks + self._part("done", block) + self._done(item)

    def _start(self, block: Block) -> bytes:
        chunks = self.leave_item("completed")
        self._index += 1
        item = self._items.item(self._index, block, "in_progress")
        self._block, self._texts, self._delta = block, [], b""
        self._place = {"item_id": item["id"], "output_index": self._index}
        if item["type"] in _STREAMED:
            name, fields = _STREAMED[item["type"]]
            start = encode({"type": f"{name}.delta", **self._place, **fields})[:-1]
            self._delta = _DELTA % (name.encode(), start)
        chunks += self.event("response.output_item.added", output_index=self._index, item=item)
        return chunks if isinstance(block, Call) else chunks + self._part("added", block)

    def _add(self, text: str) -> bytes:
        self._texts.append(text)
        if not self._delta:
            return b""
        self._sequence += 1
        return self._delta % (self._sequence, encode(text))

    def _part(self, stage: str, block: Text | Reasoning) -> bytes:
        if isinstance(block, Text):
            name, fields = "content_part", {"content_index": 0, "part": text_part(block.text)}
        else:
            name, fields = "reasoning_summary_part", {"summary_index": 0, "part": summary_part(block.text)}
        return self.event(f"response.{name}.{stage}", **self._place, **fields)

    def _end_call(self, call: Call) -> bytes:
        chunks = b""
        item = self._items.item(self._index, Call(call.id, call.name, "".join(self._texts)), "completed")
        if item["type"] == "function_call":
            fields = {"name": item["name"], "arguments": item["arguments"]}
            chunks += self.event("response.function_call_arguments.done", **self._place, **fields)
        elif item["type"] == "custom_tool_call":
            chunks += self.event("response.custom_tool_call_input.delta", **self._place, delta=item["input"])
            chunks += self.event("response.custom_tool_call_input.done", **self._place, input=item["input"])
        return chunks + self._done(item)

    def _done(self, item: Json) -> bytes:
        self._block = None
        return self.event("response.output_item.done", output_index=self._index, item=item)
