"""Drives an exchange as the server does, and reads what it wrote as the official SDKs do."""

import json

import anthropic
import httpx2
import openai

from sideband.apis import APIS
from sideband.apis.exchange import Opening
from sideband.events import Arguments, CallEnd, CallStart, Reply, Usage, fold, stamp

HANDLE = "sb" + "a1" * 13
OTHER = "sb" + "b2" * 13
USAGE = Usage(prompt=1000, cached=900, output=30, reasoning=10)
USER = {"role": "user", "content": "Hi"}
PNG = "iVBORw0KGgo="
PNG_URL = f"data:image/png;base64,{PNG}"


def history_field(api):
    return "input" if api == "responses" else "messages"


def read(api, messages=(USER,), chain=(), holders=(), **fields):
    return read_bytes(api, json.dumps({history_field(api): messages, **fields}).encode(), chain, holders)


def read_bytes(api, body, chain=(), holders=()):
    exchange = APIS[api](body)
    if api == "responses":
        exchange.resolve(list(chain), list(holders))
    return exchange


def conversation(api, messages=(USER,), **fields):
    return read(api, messages, **fields).request.conversation


def begin(api, messages=(USER,), handle=HANDLE, **fields):
    exchange = read(api, messages, **fields)
    handles = [handle, OTHER][: exchange.request.choices]
    exchange.begin(Opening("served", handles, USAGE.prompt, lambda: [1, 2, 3]))
    return exchange


def call(name, arguments, index=0, handle=HANDLE):
    start = CallStart(name, stamp("call", handle, index))
    return [start, Arguments(arguments[:-1]), Arguments("}"), CallEnd()]


def reply(events, ending="stop", handle=HANDLE, **fields):
    return Reply(handle, fold(events), ending, USAGE, **fields)


def whole(exchange, events, ending="stop", **fields):
    return json.loads(exchange.whole([reply(events, ending, **fields)]))


def stream(exchange, events, ending="stop", error=None, **fields):
    """The whole stream, with a heartbeat at every point where one may come."""
    chunks = [exchange.open(), exchange.heartbeat()]
    for event in events:
        chunks += exchange.write(0, [event]), exchange.heartbeat()
    end = exchange.fail(error) if error else exchange.close([reply(events, ending, **fields)])
    return b"".join(chunks) + end


def payloads(data):
    """The JSON of each event. An event's name must be its payload's type."""
    found = []
    for frame in data.decode().removesuffix("\n\n").split("\n\n"):
        fields = dict(line.split(": ", 1) for line in frame.split("\n"))
        assert set(fields) <= {"", "event", "data"}
        if fields.get("data", "[DONE]") != "[DONE]":
            found.append(json.loads(fields["data"]))
            assert fields.get("event") == found[-1].get("type")
    return found


def sdk(api, data, status=200, media_type="text/event-stream"):
    """A client to which every request returns `data`."""
    headers = {"content-type": media_type}
    transport = httpx2.MockTransport(lambda _: httpx2.Response(status, headers=headers, content=data))
    kind = anthropic.Anthropic if api == "messages" else openai.OpenAI
    http = httpx2.Client(transport=transport)
    return kind(api_key="key", base_url="http://127.0.0.1", http_client=http, max_retries=0)


def accumulate(api, data):
    """The reply that the SDK's stream helper makes of a stream."""
    client = sdk(api, data)
    if api == "chat":
        with client.chat.completions.stream(model="m", messages=[USER]) as events:
            return events.get_final_completion().to_dict()
    if api == "messages":
        with client.messages.stream(model="m", max_tokens=1, messages=[USER]) as events:
            return events.get_final_message().to_dict()
    with client.responses.stream(model="m", input="Hi") as events:
        return events.get_final_response().to_dict()


def returned(api, answer):
    """A reply as a client appends it to its history."""
    if api == "chat":
        return [answer["choices"][0]["message"]]
    return answer["output"] if api == "responses" else [{"role": "assistant", "content": answer["content"]}]
