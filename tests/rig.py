"""A real gateway on a real socket in front of scripted engines, and a scripted model to put in them."""

import contextlib
import functools
import json
import re
from dataclasses import dataclass

import aiohttp

from sideband.codec.assembler import Assembler
from sideband.codec.model import Model
from sideband.conversation import Call, Conversation, Message, Tool
from sideband.server import startup
from sideband.server.settings import Settings
from tests import families
from tests.scripted.sglang import ScriptedSglang

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
# One family of each format.
FORMATS = [
    "kimi-k3",
    "deepseek-v4",
    "deepseek-v4.1",
    "minimax-m3",
    "minimax-m2",
    "glm-4.7",
    "qwen",
    "qwen3.5",
]


def tool(name, strict=None, **properties):
    function = {
        "name": name,
        "description": f"Does {name}.",
        "parameters": {"type": "object", "properties": properties},
    }
    return {"type": "function", "function": function | ({"strict": strict} if strict else {})}


STRING = {"type": "string"}
TOOLS = [
    tool("shell", cmd=STRING, timeout={"type": "number"}),
    tool("edit", path=STRING, new=STRING, all={"type": "boolean", "default": False}),
]
HELLO = [{"role": "user", "content": "Hello"}]


@functools.cache
def model(family):
    return Model(str(families.folder(family)), name=family)


def spell(family, ids):
    """Text in which each control token stands between « and »."""
    vocabulary = model(family).vocabulary
    data = [
        f"«{vocabulary.spellings[id]}»".encode() if id in vocabulary.spellings else vocabulary[id]
        for id in ids
    ]
    return b"".join(data).decode(errors="replace")


def encode(family, text, odd=None):
    """The inverse of `spell`. With a `random.Random`, in other pieces than the tokenizer would choose."""
    vocabulary, ids = model(family).vocabulary, []
    for index, part in enumerate(re.split("«(.*?)»", text)):
        if index % 2:
            ids.append(vocabulary.controls[part])
            continue
        while part:
            size = odd.randint(1, 5) if odd else len(part)
            ids += vocabulary.encode(part[:size])
            part = part[size:]
    return ids


def thinks(family):
    return family != "qwen3-coder"


def says(family, text="", *calls, reasoning="Let me think.", thinking=None):
    """What the family's model writes for a turn, as its vendor renders it. A call is (name, arguments)."""
    calls = tuple(
        Call(f"c{n:03d}", name, json.dumps(value, ensure_ascii=False))
        for n, (name, value) in enumerate(calls)
    )
    reasoning = reasoning if thinks(family) and thinking is not False else ""
    messages = Message("user", ("Hello",)), Message("assistant", (text,), reasoning=reasoning, calls=calls)
    conversation = Conversation(messages, tuple(map(Tool, TOOLS)), thinking=thinking)
    prompt = Assembler(model(family)).render(conversation)
    ids = prompt.blocks[1].ids.list()
    end = next((at for at, id in enumerate(ids) if id in prompt.model.stop_ids), len(ids))
    turn, header = spell(family, ids[:end]), spell(family, prompt.header.list())
    assert turn.startswith(header), (turn, header)
    return turn[len(header) :]


@dataclass
class Answer:
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        lines = [line[6:] for line in self.text.split("\n") if line.startswith("data: ")]
        return [json.loads(line) for line in lines if line != "[DONE]"]


@dataclass
class Said:
    """A Chat reply, streamed or whole."""

    content: str = ""
    reasoning: str = ""
    calls: tuple = ()  # of name and arguments text
    finish: str | None = None
    error: dict | None = None
    usage: dict | None = None

    @property
    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def said(answer):
    chunks = answer.events if "event-stream" in answer.headers["Content-Type"] else [answer.json]
    result, calls = Said(), {}
    for chunk in chunks:
        result.error, result.usage = chunk.get("error") or result.error, chunk.get("usage") or result.usage
        for choice in chunk.get("choices", ()):
            delta = choice.get("delta") or choice.get("message") or {}
            result.content += delta.get("content") or ""
            result.reasoning += delta.get("reasoning") or ""
            result.finish = choice.get("finish_reason") or result.finish
            for index, call in enumerate(delta.get("tool_calls") or ()):
                entry = calls.setdefault(call.get("index", index), ["", ""])
                entry[0] += call["function"].get("name") or ""
                entry[1] += call["function"].get("arguments") or ""
    result.calls = tuple(map(tuple, calls.values()))
    return result


class Rig:
    def __init__(self, family, engines, started, session):
        self.family, self.engines, self.engine = family, engines, engines[0]
        self.started, self.url, self.session = started, started.url, session

    async def request(self, method, path, body=None, headers=None):
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} | (headers or {})
        async with self.session.request(method, self.url + path, data=data, headers=headers) as response:
            return Answer(response.status, response.headers, await response.text())

    async def post(self, api, body, headers=None):
        body = {"model": "any"} | body if isinstance(body, dict) else body
        return await self.request("POST", PATHS.get(api, api), body, headers)

    async def chat(self, messages=HELLO, **fields):
        usage = {"stream_options": {"include_usage": True}} if fields.get("stream") else {}
        return said(await self.post("chat", {"messages": messages, **usage, **fields}))

    def model_writes(self, *tries, odd=None):
        """Script the next request's replies. A leg that does not go on from the last one begins the next try.

        Like a model, a try goes on from whatever was forced, which must be how that try begins.
        """
        family, tries, legs = self.family, list(tries), []
        header = None

        def script(request):
            nonlocal header
            if header is None:
                header = self._start_of_reply(request.prompt)
            done = spell(family, request.prompt[header:])
            if legs and len(tries) > 1 and (legs[-1].finish is None or self._ended(legs[-1])):
                tries.pop(0)
            legs.append(request)
            assert tries[0].startswith(done), (done, tries[0])
            return encode(family, tries[0][len(done) :], odd)

        for engine in self.engines:
            engine.script = script

    def _ended(self, leg):
        return leg.output[-1] in model(self.family).stop_ids

    def _start_of_reply(self, prompt):
        """Where the newest assistant header ends, for a request with the default thinking mode or none."""
        assembler, messages = Assembler(model(self.family)), (Message("user", ("Hello",)),)
        headers = [
            assembler.render(Conversation(messages, thinking=mode)).header.list() for mode in (False, None)
        ]
        for end in range(len(prompt), 0, -1):
            if any(prompt[max(0, end - len(header)) : end] == header for header in headers):
                return end
        return len(prompt)


def scripted(family, kind=ScriptedSglang, **options):
    stop = families.vectors(f"{family.replace('3.8', '3.6')}.parse")
    eos = stop[0]["stop_token_id"] if stop else min(model(family).stop_ids)
    return kind(model(family).vocabulary, eos=eos, **options)


@contextlib.asynccontextmanager
async def gateway(family, engines, **settings):
    """A gateway in front of engines that are already running."""
    defaults = {"model": family, "port": 0, "store": "memory", "drain_timeout": 0.2}
    specs = tuple(engine.spec for engine in engines)
    async with (
        startup.serve(Settings(**defaults | settings, engines=specs), model(family)) as started,
        aiohttp.ClientSession() as session,
    ):
        yield Rig(family, engines, started, session)


@contextlib.asynccontextmanager
async def running(family="deepseek-v4", engine=None, **settings):
    """A gateway and one scripted SGLang; `engine` holds the engine's options."""
    async with (
        scripted(family, **{"incremental": True} | (engine or {})) as server,
        gateway(family, [server], **settings) as rig,
    ):
        yield rig
