"""Agents that keep a history in each API's own form, and rewrite it as the real clients do."""

import json
import re

from tests.rig import TOOLS


def as_javascript(arguments):
    """Parsed and printed again: compact, with `5000.0` as `5000`."""
    value = json.loads(arguments, parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n)
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def as_claude_code(name, value):
    """Keys in schema order, defaults added, a leading `cd` and trailing spaces removed."""
    schema = next(
        tool["function"]["parameters"]["properties"] for tool in TOOLS if tool["function"]["name"] == name
    )
    value = {key: member["default"] for key, member in schema.items() if "default" in member} | value
    if "cmd" in value:
        value["cmd"] = re.sub(r"^cd /project && ", "", value["cmd"])
    if "new" in value:
        value["new"] = re.sub(r" +$", "", value["new"], flags=re.MULTILINE)
    return json.loads(as_javascript(json.dumps({key: value[key] for key in schema if key in value})))


class Agent:
    """`step` sends the history and appends the reply; `pending` then holds its call ids."""

    def __init__(self, rig, stream=True, reasoning=True, system="Be brief.", headers=None, **fields):
        self.rig, self.stream, self.keeps_reasoning, self.system = rig, stream, reasoning, system
        self.headers, self.fields, self.tools = headers, fields, TOOLS
        self.history, self.pending = [], []

    def user(self, text):
        self.history.append({"role": "user", "content": text})

    def remind(self, text):
        self.history.append({"role": "system", "content": text})

    async def step(self):
        answer = await self.rig.post(
            self.api, self.body() | {"stream": self.stream} | self.fields, self.headers
        )
        assert answer.status == 200, answer.text
        self.prefix = answer.headers["sideband-prefix"]
        self.absorb(answer)
        return answer


class ChatAgent(Agent):
    """As opencode."""

    api = "chat"

    def body(self):
        return {"messages": [{"role": "system", "content": self.system}, *self.history], "tools": self.tools}

    def absorb(self, answer):
        deltas = (
            [c["delta"] for e in answer.events for c in e["choices"]]
            if self.stream
            else [answer.json["choices"][0]["message"]]
        )
        message = {"role": "assistant", "content": "".join(d.get("content") or "" for d in deltas)}
        if self.keeps_reasoning:
            message["reasoning_content"] = "".join(d.get("reasoning") or "" for d in deltas)
        calls = []
        for call in (call for delta in deltas for call in delta.get("tool_calls") or ()):
            if call.get("id"):
                calls.append(
                    {
                        "id": call["id"],
                        "type": "function",
                        "function": {"name": call["function"]["name"], "arguments": ""},
                    }
                )
            calls[-1]["function"]["arguments"] += call["function"].get("arguments") or ""
        for call in calls:
            call["function"]["arguments"] = as_javascript(call["function"]["arguments"])
        self.history.append(message | ({"tool_calls": calls} if calls else {}))
        self.pending = [call["id"] for call in calls]

    def results(self, text):
        self.history += [
            {"role": "tool", "tool_call_id": id, "content": f"{text} {n}"}
            for n, id in enumerate(self.pending)
        ]


class ResponsesAgent(Agent):
    """As Codex, which keeps the items of a failed try."""

    api = "responses"

    def body(self):
        tools = [{"type": "function", **tool["function"]} for tool in self.tools]
        return {"instructions": self.system, "input": self.history, "tools": tools, "store": False}

    def absorb(self, answer):
        done = [event["item"] for event in answer.events if event["type"] == "response.output_item.done"]
        items = done if self.stream else answer.json["output"]
        self.history += [item for item in items if self.keeps_reasoning or item["type"] != "reasoning"]
        self.pending = [item["call_id"] for item in items if item["type"] == "function_call"]

    def results(self, text):
        self.history += [
            {"type": "function_call_output", "call_id": id, "output": f"{text} {n}"}
            for n, id in enumerate(self.pending)
        ]


class MessagesAgent(Agent):
    """As Claude Code, which also returns results in the order that they finished."""

    api = "messages"

    def body(self):
        functions = [tool["function"] for tool in self.tools]
        tools = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
            for f in functions
        ]
        return {"system": self.system, "messages": self.history, "tools": tools, "max_tokens": 32000}

    def absorb(self, answer):
        blocks = self._fold(answer.events) if self.stream else answer.json["content"]
        blocks = [
            b
            for b in blocks
            if b.get("text", "x").strip() and (self.keeps_reasoning or b["type"] != "thinking")
        ]
        calls = [block for block in blocks if block["type"] == "tool_use"]
        for call in calls:
            call["input"] = as_claude_code(call["name"], call["input"])
        self.history.append({"role": "assistant", "content": blocks})
        self.pending = [call["id"] for call in calls]

    @staticmethod
    def _fold(events):
        blocks = []
        for event in events:
            if event["type"] == "content_block_start":
                blocks.append(event["content_block"])
            elif event["type"] == "content_block_delta":
                key, text = next(item for item in event["delta"].items() if item[0] != "type")
                blocks[-1][key] = blocks[-1].get(key, "") + text
            elif event["type"] == "content_block_stop" and "partial_json" in blocks[-1]:
                blocks[-1]["input"] = json.loads(blocks[-1].pop("partial_json"))
        return blocks

    def results(self, text):
        results = [
            {"type": "tool_result", "tool_use_id": id, "content": f"{text} {n}"}
            for n, id in enumerate(self.pending)
        ]
        self.history.append({"role": "user", "content": results[::-1]})


AGENTS = [ChatAgent, ResponsesAgent, MessagesAgent]
