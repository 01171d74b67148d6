"""A reply as a chat completion, whole or in chunks.

Reasoning is sent as `reasoning` alone: opencode reads either name, but the Agents SDK does not return
reasoning that also came as `reasoning_content`.
"""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from msgspec.json import encode

from sideband.apis.chat.reading import read
from sideband.apis.exchange import Exchange, Opening
from sideband.apis.openai_errors import error_body
from sideband.conversation import Call
from sideband.errors import ApiError
from sideband.events import Arguments, CallEnd, CallStart, Event, Logprob, Reasoning, Reply, Text, Tokens

_FINISH = {"stop": "stop", "stop_string": "stop", "calls": "tool_calls", "length": "length"}
_DONE = b"data: [DONE]\n\n"
_DELTA_END = b',"finish_reason":null}]}\n\n'
_LEAST_LOGPROB = -9999.0  # stands for minus infinity, which JSON cannot spell


class _ChoiceStream:
    """The deltas of one choice."""

    def __init__(self, chunk_start: bytes, index: int, token_ids: bool) -> None:
        self.start = b'%b"choices":[{"index":%d,"delta":' % (chunk_start, index)
        self._token_ids = token_ids
        self._calls = 0
        # Clients run a call with empty arguments as `{}`, so a call is not shown before its first ones.
        self._unshown: CallStart | None = None

    def write(self, events: Sequence[Event]) -> bytes:
        start, chunks = self.start, []
        for event in events:
            if type(event) is Text:
                chunks.append(b'%b{"content":%b}%b' % (start, encode(event.text), _DELTA_END))
            elif type(event) is Reasoning:
                chunks.append(b'%b{"reasoning":%b}%b' % (start, encode(event.text), _DELTA_END))
            elif type(event) is Arguments:
                chunks.append(self._arguments(event.text))
            elif type(event) is CallStart:
                self._unshown = event
            elif type(event) is CallEnd and self._unshown:
                chunks.append(self._arguments("{}"))
            elif type(event) is Tokens:
                fields = encode(_token_fields(event, self._token_ids))[1:-1]
                chunks.append(b"%b{},%b%b" % (start, fields, _DELTA_END))
        return b"".join(chunks)

    def _arguments(self, text: str) -> bytes:
        if call := self._unshown:
            self._unshown = None
            first = {"index": self._calls, **_tool_call(call.id, call.name, text)}
            self._calls += 1
            return self.start + encode({"tool_calls": [first]}) + _DELTA_END
        template = b'%b{"tool_calls":[{"index":%d,"function":{"arguments":%b}}]}%b'
        return template % (self.start, self._calls - 1, encode(text), _DELTA_END)


class ChatExchange(Exchange):
    name = "chat"

    def __init__(self, body: bytes) -> None:
        wire, self.request = read(body)
        self.model = wire.model
        self.stream = bool(wire.stream)
        self._streams_usage = bool(wire.stream_options and wire.stream_options.include_usage)

    def begin(self, opening: Opening) -> None:
        super().begin(opening)
        id = f"chatcmpl-{secrets.token_hex(16)}"
        self._header = {"id": id, "created": int(time.time()), "model": opening.model}

    def whole(self, replies: Sequence[Reply]) -> bytes:
        choices = [_choice(index, reply, self.request.token_ids) for index, reply in enumerate(replies)]
        body = {**self._header, "object": "chat.completion", "choices": choices, "usage": _usage(replies)}
        if self.request.token_ids:
            body["prompt_token_ids"] = self.opening.prompt_ids()
        return encode(body)

    def open(self) -> bytes:
        self._start = start = b'data: %b,"object":"chat.completion.chunk",' % encode(self._header)[:-1]
        self._choices = [_ChoiceStream(start, n, self.request.token_ids) for n in range(self.request.choices)]
        chunks = [choice.start + b'{"role":"assistant"}' + _DELTA_END for choice in self._choices]
        if self.request.token_ids:
            ids = encode(self.opening.prompt_ids())
            chunks[0] = b'%b"prompt_token_ids":%b,%b' % (start, ids, chunks[0].removeprefix(start))
        return b"".join(chunks)

    def write(self, choice: int, events: Sequence[Event]) -> bytes:
        return self._choices[choice].write(events)

    def heartbeat(self) -> bytes:
        return b": keep-alive\n\n"

    def close(self, replies: Sequence[Reply]) -> bytes:
        chunks = [
            b'%b{},"finish_reason":%b}]}\n\n' % (choice.start, encode(_FINISH[reply.ending]))
            for choice, reply in zip(self._choices, replies, strict=True)
        ]
        if self._streams_usage:
            chunks.append(b'%b"choices":[],"usage":%b}\n\n' % (self._start, encode(_usage(replies))))
        return b"".join(chunks) + _DONE

    def fail(self, error: ApiError) -> bytes:
        return b"data: %b\n\n%b" % (error_body(error), _DONE)

    error_body = staticmethod(error_body)


def _choice(index: int, reply: Reply, token_ids: bool) -> dict[str, Any]:
    calls = [_tool_call(b.id, b.name, b.arguments or "{}") for b in reply.blocks if type(b) is Call]
    text = "".join([block.text for block in reply.blocks if type(block) is Text])
    content = None if calls and not text else text
    message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None, "annotations": []}
    if reasoning := "".join([block.text for block in reply.blocks if type(block) is Reasoning]):
        message["reasoning"] = reasoning
    if calls:
        message["tool_calls"] = calls
    choice = {"index": index, "message": message, "logprobs": None, "finish_reason": _FINISH[reply.ending]}
    return choice | _token_fields(reply.tokens, token_ids) if reply.tokens else choice


def _tool_call(id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _token_fields(tokens: Tokens, token_ids: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {"logprobs": None}
    if tokens.logprobs is not None:
        content = [_logprob(one) | {"top_logprobs": list(map(_logprob, one.top))} for one in tokens.logprobs]
        fields["logprobs"] = {"content": content, "refusal": None}
    if token_ids:
        fields["token_ids"] = tokens.ids
    return fields


def _logprob(entry: Logprob) -> dict[str, Any]:
    logprob = max(_LEAST_LOGPROB, entry.logprob)
    return {"token": entry.token.decode(errors="replace"), "logprob": logprob, "bytes": list(entry.token)}


def _usage(replies: Sequence[Reply]) -> dict[str, Any]:
    first, output = replies[0].usage, sum([reply.usage.output for reply in replies])
    return {
        "prompt_tokens": first.prompt,
        "completion_tokens": output,
        "total_tokens": first.prompt + output,
        "prompt_tokens_details": {"cached_tokens": first.cached},
        "completion_tokens_details": {"reasoning_tokens": sum([reply.usage.reasoning for reply in replies])},
    }
