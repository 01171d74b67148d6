"""An agent for each API: it keeps a history in that API's form, and checks each reply that it sends back.

History is kept as JSON and replies are folded in linear time, so that the client stays light beside the
gateway at any size.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec import Raw
from msgspec.json import decode, encode

from benchmarks.material import WrongReply

SYSTEM = "You are a coding agent. Use the tools to look into the user's project."


@dataclass
class Heard:
    """A reply as it comes in."""

    pieces: defaultdict = field(default_factory=lambda: defaultdict(list))  # of reasoning, text and arguments
    calls: list = field(default_factory=list)  # of id and name
    signature: str = ""
    finished: bool = False

    def add(self, kind, piece):
        if piece:
            self.pieces[kind].append(piece)

    def __getitem__(self, kind):
        return "".join(self.pieces.get(kind, ()))


class Agent:
    """A subclass has the API's `path` and `key` for history, `opening`, `hear`, `items` and `result`."""

    def __init__(self, tools, stream=True, captured=None):
        """`captured` is a real client's request to go on from."""
        self.fields = dict(captured or self.opening(tools)) | {"model": "bench", "stream": stream}
        self.history = []
        self.append(*self.fields.pop(self.key, ()))
        self.call_id, self.answered = None, False

    def append(self, *items):
        self.history += [Raw(encode(item)) for item in items]

    def user(self, text):
        self.append({"role": "user", "content": text})

    def body(self):
        return encode(self.fields | {self.key: self.history})

    def take(self, answer, turn):
        """Check a reply and add it to the history. Returns the seconds from the request to each delta."""
        if self.answered and answer.prefix not in (None, "extends"):
            raise WrongReply(f"the last turn was not replayed: {answer.prefix}")
        self.answered, heard, times = True, Heard(), []
        for seconds, event in answer.events():
            before = sum(map(len, heard.pieces.values()))
            self.hear(event, heard)
            if sum(map(len, heard.pieces.values())) > before:
                times.append(seconds)
        if not heard.finished:
            raise WrongReply(f"the reply did not end well: {answer.data[-400:]!r}")
        try:
            calls = [(name, json.loads(heard["arguments"])) for _, name in heard.calls]
        except ValueError:
            raise WrongReply(f"the arguments are not JSON: {heard['arguments']!r:.200}") from None
        turn.check(heard["reasoning"], heard["text"], calls)
        self.add(turn, heard.calls[0][0] if calls else None, heard.signature)
        return times

    def add(self, turn, call_id, signature="0" * 32):
        """Arguments are printed anew, as real agents do."""
        self.call_id = call_id
        self.append(*self.items(turn, signature))


class Chat(Agent):
    path, key = "/v1/chat/completions", "messages"

    def opening(self, tools):
        system = [{"role": "system", "content": SYSTEM}]
        return {"messages": system, "chat_template_kwargs": {"thinking": True}} | _if(tools, tools=tools)

    def hear(self, event, heard):
        for choice in event.get("choices", ()):
            delta = choice.get("delta") or choice.get("message") or {}
            heard.add("reasoning", delta.get("reasoning") or delta.get("reasoning_content"))
            heard.add("text", delta.get("content"))
            for call in delta.get("tool_calls") or ():
                if call.get("id"):
                    heard.calls.append((call["id"], call["function"]["name"]))
                heard.add("arguments", call["function"].get("arguments"))
            heard.finished |= choice.get("finish_reason") == ("tool_calls" if heard.calls else "stop")

    def items(self, turn, signature):
        calls = [
            {"id": self.call_id, "type": "function", "function": {"name": name, "arguments": _text(value)}}
            for name, value in turn.calls
        ]
        message = {"role": "assistant", "content": turn.text, "reasoning_content": turn.reasoning}
        return [message | _if(calls, tool_calls=calls)]

    def result(self, text):
        self.append({"role": "tool", "tool_call_id": self.call_id, "content": text})


class Responses(Agent):
    path, key = "/v1/responses", "input"
    deltas = {  # noqa: RUF012
        "response.reasoning_text.delta": "reasoning",
        "response.reasoning_summary_text.delta": "reasoning",
        "response.output_text.delta": "text",
        "response.function_call_arguments.delta": "arguments",
    }

    def opening(self, tools):
        return {
            "instructions": SYSTEM,
            "tools": [{"type": "function", **tool["function"]} for tool in tools],
            "chat_template_kwargs": {"thinking": True},
            "include": ["reasoning.encrypted_content"],
            "store": False,
        }

    def hear(self, event, heard):
        if kind := self.deltas.get(event.get("type")):
            heard.add(kind, event["delta"])
        elif (response := event.get("response", event)).get("status") == "completed":
            heard.finished, self.response_id = True, response["id"]
            for item in response["output"]:
                heard.signature = item.get("encrypted_content") or heard.signature
                if item["type"] == "function_call":
                    heard.calls.append((item["call_id"], item["name"]))
                if response is event:
                    heard.add("arguments", item.get("arguments"))
                    for part in item.get("content") or item.get("summary") or ():
                        heard.add("text" if item["type"] == "message" else "reasoning", part["text"])

    def items(self, turn, signature):
        if turn.reasoning:
            content = [{"type": "reasoning_text", "text": turn.reasoning}]
            yield {"type": "reasoning", "summary": [], "content": content, "encrypted_content": signature}
        if turn.text:
            yield {"role": "assistant", "content": [{"type": "output_text", "text": turn.text}]}
        for name, value in turn.calls:
            yield {"type": "function_call", "call_id": self.call_id, "name": name, "arguments": _text(value)}

    def result(self, text):
        self.append({"type": "function_call_output", "call_id": self.call_id, "output": text})


class Chain(Responses):
    """Sends only what is new, and names the stored response before it."""

    def opening(self, tools):
        return super().opening(tools) | {"store": True}

    def take(self, answer, turn):
        times = super().take(answer, turn)
        self.history, self.fields["previous_response_id"] = [], self.response_id
        return times


class Messages(Agent):
    path, key = "/v1/messages", "messages"

    def opening(self, tools):
        functions = [tool["function"] for tool in tools]
        return {
            "system": SYSTEM,
            "tools": [
                {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
                for f in functions
            ],
            "thinking": {"type": "adaptive"},
            "max_tokens": 900_000,
        }

    def hear(self, event, heard):
        for part in event.get("content") or [event.get("content_block") or event.get("delta") or {}]:
            heard.add("reasoning", part.get("thinking"))
            heard.add("text", part.get("text"))
            heard.add("arguments", _text(part["input"]) if part.get("input") else part.get("partial_json"))
            heard.signature = part.get("signature") or heard.signature
            if part.get("type") == "tool_use":
                heard.calls.append((part["id"], part["name"]))
        reason = event.get("delta", event).get("stop_reason")
        heard.finished |= reason == ("tool_use" if heard.calls else "end_turn")

    def items(self, turn, signature):
        blocks = [{"type": "thinking", "thinking": turn.reasoning, "signature": signature}] * bool(
            turn.reasoning
        )
        blocks += [{"type": "text", "text": turn.text}] * bool(turn.text)
        blocks += [{"type": "tool_use", "id": self.call_id, "name": n, "input": v} for n, v in turn.calls]
        return [{"role": "assistant", "content": blocks}]

    def result(self, text):
        self.user([{"type": "tool_result", "tool_use_id": self.call_id, "content": text}])


@dataclass
class Answer:
    data: bytes
    arrivals: list  # for each read, the seconds since the request and the bytes so far
    prefix: str | None  # how Sideband says that the prompt relates to the one before

    def events(self):
        """Each event with the seconds until its last byte. A whole reply is one event."""
        if self.data.startswith(b"{"):
            yield self.arrivals[-1][0], decode(self.data)
            return
        arrivals, end, received = iter(self.arrivals), 0, 0
        for line in self.data.splitlines(keepends=True):
            end += len(line)
            while received < end:
                seconds, received = next(arrivals)
            if line.startswith(b"data: {"):
                yield seconds, decode(line[6:])


def _text(value):
    return encode(value).decode()


def _if(condition, **fields):
    return fields if condition else {}
