"""One Responses request, from its body to its stored response."""

import time
from collections import ChainMap
from collections.abc import Sequence

from msgspec import Raw
from msgspec.json import encode

from sideband.apis.exchange import Exchange, Opening
from sideband.apis.openai_errors import error_body, error_object
from sideband.apis.responses.objects import Json, OutputItems, new_response, usage_object
from sideband.apis.responses.reading import read, request_of
from sideband.apis.responses.stored import items_of, pack
from sideband.apis.responses.writing import EventWriter
from sideband.errors import ApiError, BadRequest, ContextOverflow
from sideband.events import CutCall, Event, Reply, Text
from sideband.store.store import StoredResponse


class ResponsesExchange(Exchange):
    """`request` and `tools` exist only after `resolve`."""

    name = "responses"

    def __init__(self, body: bytes) -> None:
        self._body, self._declared, self._input = read(body)
        self._response = new_response(self._body, self._declared)
        self._final: Json | None = None
        self.model = self._body.model
        self.stream = bool(self._body.stream)
        self.stores = self._body.store is not False
        self.previous_id = self._body.previous_response_id or None
        references = [item.id for item in self._input if not item.messages and item.id]
        self.referenced_items = list(dict.fromkeys(references))

    def resolve(self, chain: list[bytes], holders: list[bytes]) -> None:
        """Take the stored bodies of `previous_id`'s chain, and those that hold `referenced_items`."""
        if holders:
            held = {item.id: item for item in items_of(list(dict.fromkeys(holders)))}
            self._input = [item if item.messages else held[item.id] for item in self._input]
        self.request = request_of(self._body, self._declared, items_of(chain) + self._input)
        self.tools = self.request.conversation.tools_by_name

    def begin(self, opening: Opening) -> None:
        super().begin(opening)
        self._response["model"] = opening.model
        self._items = OutputItems(opening.handles[0], ChainMap(self.tools, self._declared.by_name))

    def stored(self, reply: Reply) -> StoredResponse:
        response = self._finish(reply)
        output_ids = [item["id"] for item in response["output"]]
        return pack(response["id"], self.previous_id, self._input, encode(response), output_ids)

    def whole(self, replies: Sequence[Reply]) -> bytes:
        return encode(self._finish(replies[0]))

    def open(self) -> bytes:
        self._events = EventWriter(self._items)
        self._in_progress = Raw(encode(self._response))
        return self._events.event("response.created", response=self._in_progress) + self.heartbeat()

    def write(self, choice: int, events: Sequence[Event]) -> bytes:
        return self._events.write(events)

    def heartbeat(self) -> bytes:
        # Codex does not count comments, and no specification has a keep-alive event.
        return self._events.event("response.in_progress", response=self._in_progress)

    def close(self, replies: Sequence[Reply]) -> bytes:
        response = self._finish(replies[0])
        chunks = self._events.leave_item(response["status"])
        return chunks + self._events.event(f"response.{response['status']}", response=response)

    def fail(self, error: ApiError) -> bytes:
        # The open item is not ended, since Codex would keep it in the history of its retry.
        # OpenAI's error event is flat, and that of Open Responses is nested.
        code = _failure_code(error)
        flat = {"code": code, "message": error.message}
        chunks = self._events.event("error", **flat, param=error.param, error=error_object(error))
        failed = self._response | {"status": "failed", "error": flat}
        return chunks + self._events.event("response.failed", response=failed)

    error_body = staticmethod(error_body)

    def _finish(self, reply: Reply) -> Json:
        """Made once, so that what is stored is what is sent. A call that was cut off is no part of it."""
        if self._final is None:
            cut = reply.ending == "length"
            output = []
            for index, block in enumerate(reply.blocks):
                if type(block) is not CutCall:
                    unfinished = cut and type(block) is Text and index == len(reply.blocks) - 1
                    output.append(self._items.item(index, block, "incomplete" if unfinished else "completed"))
            self._final = self._response | {
                "status": "incomplete" if cut else "completed",
                "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
                "completed_at": None if cut else int(time.time()),
                "output": output,
                "usage": usage_object(reply.usage),
            }
        return self._final


def _failure_code(error: ApiError) -> str:
    """Codex retries after any code but a few, and compacts after an overflow's."""
    if isinstance(error, ContextOverflow) or error.status == 429:
        return error.code
    return "invalid_prompt" if isinstance(error, BadRequest) else "server_error"
