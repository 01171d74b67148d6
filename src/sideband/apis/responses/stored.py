"""The body of a stored response: its own input and the response as it was sent."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from sideband.apis.responses.history import Item, read_item
from sideband.apis.responses.objects import text_part
from sideband.apis.wire import TEXT_WEIGHT, invalid, read_each, readings
from sideband.store.store import StoredResponse

MAX_PAGE = 100
_DEFAULT_PAGE = 20
# A body starts with its response's id and never changes, so this much of it names it.
_NAME_BYTES = 64


class _Body(Struct):
    id: str
    input_ids: list[str]
    input: list[Raw]
    response: Raw


class _Response(Struct):
    output: list[Raw]


class Items(Struct, frozen=True):
    """A stored response's items, each with an id."""

    input: list[Item]
    output: list[Item]


def pack(
    id: str, parent: str | None, input: Sequence[Item], response: bytes, output_ids: list[str]
) -> StoredResponse:
    ids = [item.id or f"item_{id.removeprefix('resp_')}{index}" for index, item in enumerate(input)]
    body = msgspec.json.encode(_Body(id, ids, [Raw(item.data) for item in input], Raw(response)))
    return StoredResponse(id, parent, body, tuple(dict.fromkeys(ids + output_ids)))


def response_of(body: bytes) -> bytes:
    return bytes(msgspec.json.decode(body, type=_Body).response)


def items_of(bodies: Sequence[bytes]) -> list[Item]:
    """The input and then the output of each body."""
    return [item for items in map(_read, bodies) for item in items.input + items.output]


def input_items(chain: Sequence[bytes], query: Mapping[str, str]) -> bytes:
    """A page of all that the chain's last response was given."""
    limit, order = query.get("limit", str(_DEFAULT_PAGE)), query.get("order", "desc")
    if not (len(limit) < 9 and limit.isdecimal() and 1 <= int(limit) <= MAX_PAGE):
        raise invalid("limit", f"expected a number from 1 to {MAX_PAGE}")
    if order not in ("asc", "desc"):
        raise invalid("order", "expected `asc` or `desc`")
    items = items_of(chain[:-1]) + _read(chain[-1]).input
    if order == "desc":
        items.reverse()
    if after := query.get("after"):
        places = {item.id: index for index, item in enumerate(items)}
        if after not in places:
            raise invalid("after", "this response has no such input item")
        items = items[places[after] + 1 :]
    page = [_listed(item) for item in items[: int(limit)]]
    ends = {"first_id": page[0]["id"] if page else None, "last_id": page[-1]["id"] if page else None}
    return msgspec.json.encode({"object": "list", "data": page, **ends, "has_more": len(items) > len(page)})


def _read(body: bytes) -> Items:
    key = _read, body[:_NAME_BYTES]
    items: Items | None = readings.get(key)
    if items is None:
        stored = msgspec.json.decode(body, type=_Body)
        given = zip(read_each(read_item, stored.input, "input"), stored.input_ids, strict=True)
        output = read_each(read_item, msgspec.json.decode(stored.response, type=_Response).output, "output")
        items = Items([replace(item, id=id) for item, id in given], output)
        readings.put(key, items, sum([TEXT_WEIGHT * len(item.data) for item in items.input + output]))
    return items


def _listed(item: Item) -> dict[str, Any]:
    """An item in full, where a request may use short forms."""
    fields = {key: value for key, value in msgspec.json.decode(item.data).items() if value is not None}
    listed = {"type": "message", "status": "completed", **fields, "id": item.id}
    if listed["type"] == "message":
        content = listed.get("content", "")
        parts = [{"type": "input_text", "text": content}] if isinstance(content, str) else content
        if listed["role"] == "assistant":
            parts = [text_part(part["text"]) if "text" in part else part for part in parts]
        listed["content"] = [{"detail": "auto"} | p if p["type"] == "input_image" else p for p in parts]
    return listed
