"""A response and its output items. Streams, whole replies and stored ones all use these."""

import secrets
import time
from collections.abc import Mapping
from typing import Any

from sideband.apis.options import json_object
from sideband.apis.responses.reading import Body, ReasoningOptions
from sideband.apis.responses.tools import Declared, route_of
from sideband.conversation import Call, Tool
from sideband.events import Block, Reasoning, Text, Usage, stamp
from sideband.jsontext import loads_object

Json = dict[str, Any]


def new_response(body: Body, declared: Declared) -> Json:
    """A response in progress, with every field that Open Responses requires. Its model comes later."""
    return {
        "id": f"resp_{secrets.token_hex(16)}",
        "object": "response",
        "created_at": int(time.time()),
        "completed_at": None,
        "status": "in_progress",
        "incomplete_details": None,
        "error": None,
        "output": [],
        "usage": None,
        "previous_response_id": body.previous_response_id,
        "instructions": body.instructions,
        "tools": declared.echo,
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": {"format": _format(body)},
        "reasoning": body.reasoning or ReasoningOptions(),
        "temperature": 1.0 if body.temperature is None else body.temperature,
        "top_p": 1.0 if body.top_p is None else body.top_p,
        "presence_penalty": body.presence_penalty or 0.0,
        "frequency_penalty": body.frequency_penalty or 0.0,
        "top_logprobs": 0,
        "max_output_tokens": body.max_output_tokens,
        "max_tool_calls": body.max_tool_calls,
        "truncation": "disabled",
        "store": body.store is not False,
        "background": False,
        "service_tier": "default",
        "metadata": json_object(body.metadata, "metadata") or {},
        "safety_identifier": body.safety_identifier,
        "prompt_cache_key": body.prompt_cache_key,
    }


def usage_object(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.output,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.output,
    }


class OutputItems:
    """The items of one reply. Each id follows from the handle and the item's place."""

    def __init__(self, handle: str, tools: Mapping[str, Tool]) -> None:
        self._handle = handle
        self._tools = tools

    def item(self, index: int, block: Block, status: str) -> Json:
        """An item in progress has no content yet."""
        started = status != "in_progress"
        if isinstance(block, Text):
            content = [text_part(block.text)] if started else []
            fields = {"status": status, "role": "assistant", "content": content}
            return self._head("message", "msg", index) | fields
        if isinstance(block, Reasoning):
            return self._head("reasoning", "rs", index) | {
                "summary": [summary_part(block.text)] if started else [],
                "content": [{"type": "reasoning_text", "text": block.text}] if started else [],
                "encrypted_content": self._handle,
            }
        return self._call(index, block) | {"call_id": block.id, "status": status}

    def _call(self, index: int, call: Call) -> Json:
        route = route_of(call.name, self._tools.get(call.name))
        if route.kind == "tool_search":
            fields = {"execution": "client", "arguments": loads_object(call.arguments) or {}}
            return self._head("tool_search_call", "tsc", index) | fields
        name = {"name": route.name, "namespace": route.namespace} if route.namespace else {"name": route.name}
        if route.kind == "custom":
            text = _custom_input(call.arguments)
            return self._head("custom_tool_call", "ctc", index) | name | {"input": text}
        return self._head("function_call", "fc", index) | name | {"arguments": call.arguments}

    def _head(self, kind: str, prefix: str, index: int) -> Json:
        return {"type": kind, "id": stamp(prefix, self._handle, index)}


def text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def summary_part(text: str) -> Json:
    return {"type": "summary_text", "text": text}


def _custom_input(arguments: str) -> str:
    """The one string, whatever the model named it. Anything else goes as written, for the tool to refuse."""
    fields = loads_object(arguments) or {"input": ""}
    text = next(iter(fields.values())) if len(fields) == 1 else fields.get("input")
    return text if isinstance(text, str) else arguments


def _format(body: Body) -> Json:
    format = body.format
    if format is None or format.type != "json_schema":
        return {"type": format.type if format else "text"}
    return {
        "type": format.type,
        "name": format.name or "answer",
        "description": format.description,
        "schema": json_object(format.schema, "text.format.schema") or {},
        "strict": bool(format.strict),
    }
