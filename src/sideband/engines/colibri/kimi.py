"""Kimi K3. Given records, its engine sends tool tags on a channel of their own and drops the other tags."""

import re
from typing import Literal

from sideband.codec.ids import Ids
from sideband.engines.colibri.dialect import Dialect, Reader
from sideband.engines.colibri.records import to_records
from sideband.errors import BadRequest, EngineError

_TOOL_TAG = re.compile(rb"<\|(open|close)\|>((?:tools|call|argument|json)(?: .*)?)<\|sep\|>", re.DOTALL)
_ATTRIBUTE = re.compile(rb'( \w+)(=")([^"]*)(")')  # the pieces that the vendor encodes apart
_DECLARES_TOOLS = b'<|open|>message role="system" type="tool-declare"<|sep|>'


class Kimi(Dialect):
    end_token = "<|end_of_msg|>"
    assistant_header = '<|open|>message role="assistant"<|sep|>'
    max_context = 65_000  # the engine exits on a prompt of more than 65,536 ids, by its own count
    forces_calls = False

    def prepare(self, prompt: Ids) -> tuple[bytes, int, Reader]:
        spelled, tokens = self.spell(prompt)
        if not (records := to_records(spelled)):
            # Such as open reasoning, or a message with a name. The engine takes plain text too, and then
            # answers with every token as a frame, markers included.
            return spelled, tokens, Reader(self)
        thinking = spelled.endswith(b"<|open|>think<|sep|>")
        return records, tokens, _TagReader(self, thinking, _DECLARES_TOOLS in spelled)


class _TagReader(Reader):
    """Writes the dropped tags back in, as the records of the next turn will have them."""

    def __init__(self, dialect: Dialect, thinking: bool, has_tools: bool) -> None:
        super().__init__(dialect)
        self._inside: Literal["think", "response", "tools", "call", "message"]
        self._inside = "think" if thinking else "response"
        self._needs_declaration = has_tools

    def feed(self, kind: bytes, data: bytes) -> list[int]:
        if kind == b"TOOL" and not data:
            self._needs_declaration = False
            return []
        self._check_declaration()
        if kind == b"TOOL" and (tag := _TOOL_TAG.fullmatch(data)):
            return self._tool_tag(tag[1], tag[2])
        if (kind == b"TOOL") != (self._inside == "tools"):
            raise EngineError("colibri sent text on the wrong channel")
        if self._inside == "think" and data == b"</think>":  # no token is spelled so; the engine writes it
            return self._end_reasoning()
        return self._text(data)

    def stop(self) -> list[int]:
        """Reasoning or a call that the model left open stays open."""
        self._check_declaration()
        ids = self._tag(b"close", b"response") if self._inside == "response" else []
        if self._inside in ("response", "message"):
            ids += self._tag(b"close", b"message")
        return ids + super().stop()

    def _check_declaration(self) -> None:
        if self._needs_declaration:
            raise BadRequest(
                "This colibri is too old to tell calls from text; update it to use tools.", "tools"
            )

    def _end_reasoning(self) -> list[int]:
        self._inside = "response"
        return self._tag(b"close", b"think") + self._tag(b"open", b"response")

    def _tool_tag(self, side: bytes, header: bytes) -> list[int]:
        ids = self._end_reasoning() if self._inside == "think" else []
        if self._inside == "response":
            ids += self._tag(b"close", b"response")
            self._inside = "call"  # unless it has its wrapper
        if header == b"tools":
            self._inside = "tools" if side == b"open" else "message"
        return ids + self._tag(side, self._dialect.defuser.restore(header))

    def _tag(self, side: bytes, header: bytes) -> list[int]:
        controls, words = self._dialect.controls, self._dialect.ordinary(_ATTRIBUTE.split(header))
        return [*self.flush(), controls[b"<|%s|>" % side], *words, controls[b"<|sep|>"]]
