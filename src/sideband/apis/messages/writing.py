"""A reply as a message, whole or as events."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from sideband.apis.exchange import Exchange
from sideband.apis.messages.reading import read
from sideband.conversation import Call
from sideband.errors import ApiError
from sideband.events import (
    Arguments,
    Block,
    CallEnd,
    CallStart,
    CutCall,
    Event,
    Reasoning,
    Reply,
    Text,
    Usage,
)

# Claude Code gives up after 600 s of pings, but counts a thinking delta, even an empty one.
PINGS_SUFFICE_SECONDS = 240

_STOP = {"stop": "end_turn", "stop_string": "stop_sequence", "calls": "tool_use", "length": "max_tokens"}
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_DELTAS: dict[type, bytes] = {
    Reasoning: b'"thinking_delta","thinking"',
    Text: b'"text_delta","text"',
    Arguments: b'"input_json_delta","partial_json"',
}
_DELTA = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":{"type":%b:'
_DELTA_END = b"}}\n\n"


class MessagesExchange(Exchange):
    name = "messages"
    # The anthropic SDK makes a whole-looking `input` of whatever part of the arguments it was sent.
    streams_calls = False

    def __init__(self, body: bytes) -> None:
        wire, self.request = read(body)
        self.model = wire.model
        self.stream = bool(wire.stream)
        self._expects_thinking = wire.thinking is not None and wire.thinking.type != "disabled"
        self._index = -1
        self._kind: type | None = None  # of the deltas that the open block takes
        self._delta = b""  # how each of them starts
        self._called = False
        self._quiet_since: float | None = None  # the first heartbeat after the last event

    def whole(self, replies: Sequence[Reply]) -> bytes:
        reply = replies[0]
        content = [self._block(block) for block in reply.blocks if type(block) is not CutCall]
        return encode(self._message(content, _stop(_STOP[reply.ending], reply.stop_string), reply.usage))

    def open(self) -> bytes:
        return _event("message_start", message=self._message([], _stop(), Usage(self.opening.prompt_tokens)))

    def write(self, choice: int, events: Sequence[Event]) -> bytes:
        chunks = []
        for event in events:
            if type(event) is Text or type(event) is Reasoning:
                if type(event) is not self._kind:
                    chunks.append(self._start(type(event), type(event)("")))
                chunks += self._delta, encode(event.text), _DELTA_END
            elif type(event) is Arguments:
                chunks += self._delta, encode(event.text), _DELTA_END
            elif type(event) is CallStart:
                self._called = True
                chunks.append(self._start(Arguments, Call(event.id, event.name, "{}")))
            elif type(event) is CallEnd:
                chunks.append(self._stop_block())
            self._quiet_since = None
        return b"".join(chunks)

    def heartbeat(self) -> bytes:
        now, chunks = time.monotonic(), _event("ping")
        if self._quiet_since is None:
            self._quiet_since = now
        overdue = now - self._quiet_since >= PINGS_SUFFICE_SECONDS
        if self._kind is Reasoning or (overdue and self._expects_thinking and self._kind is not Arguments):
            chunks += self.write(0, [Reasoning("")])
        return chunks

    def close(self, replies: Sequence[Reply]) -> bytes:
        reply = replies[0]
        stop = _stop(_STOP[reply.ending], reply.stop_string)
        delta = _event("message_delta", delta=stop, usage=_usage(reply.usage))
        return self._leave_block() + delta + _event("message_stop")

    def fail(self, error: ApiError) -> bytes:
        failure = _event("error", error=_error(error, "overloaded_error" if error.status == 429 else None))
        if error.status < 500 or self._called:
            return failure
        # Once text has begun, interactive Claude Code stops at an error alone. It does ask again after a
        # tool-use ending that has no call.
        delta = _event("message_delta", delta=_stop("tool_use"), usage={"output_tokens": 0})
        return self._leave_block() + delta + failure + _event("message_stop")

    @staticmethod
    def error_body(error: ApiError) -> bytes:
        return encode({"type": "error", "error": _error(error)})

    def _start(self, kind: type, block: Block) -> bytes:
        left = self._leave_block()
        self._index += 1
        self._kind, self._delta = kind, _DELTA % (self._index, _DELTAS[kind])
        return left + _event("content_block_start", index=self._index, content_block=self._block(block, ""))

    def _leave_block(self) -> bytes:
        """Clients run a call when its block stops, so only `CallEnd` may stop one."""
        if self._kind is Reasoning:
            start = _DELTA % (self._index, b'"signature_delta","signature"')
            return start + encode(self.opening.handles[0]) + _DELTA_END + self._stop_block()
        return self._stop_block() if self._kind is Text else b""

    def _stop_block(self) -> bytes:
        self._kind = None
        return _event("content_block_stop", index=self._index)

    def _block(self, block: Block, signature: str | None = None) -> dict[str, Any]:
        if isinstance(block, Text):
            return {"type": "text", "text": block.text, "citations": None}
        if isinstance(block, Reasoning):
            signature = self.opening.handles[0] if signature is None else signature
            return {"type": "thinking", "thinking": block.text, "signature": signature}
        call = {"id": block.id, "name": block.name, "input": Raw(block.arguments)}
        return {"type": "tool_use", **call, "caller": {"type": "direct"}}

    def _message(self, content: list[dict[str, Any]], stop: dict[str, Any], usage: Usage) -> dict[str, Any]:
        return {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": self.opening.model,
            "content": content,
            **stop,
            "usage": _usage(usage) | {"cache_creation": None, "inference_geo": None, "service_tier": None},
        }


def _event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))


def _stop(reason: str | None = None, sequence: str | None = None) -> dict[str, Any]:
    return {"stop_reason": reason, "stop_sequence": sequence, "stop_details": None, "container": None}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached,
        "output_tokens": usage.output,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
        "server_tool_use": None,
    }


def _error(error: ApiError, kind: str | None = None) -> dict[str, str | None]:
    kind = kind or _ERRORS.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {"type": kind, "message": error.message, "code": error.code, "param": error.param}
