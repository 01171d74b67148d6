"""Scripted HTTP engines: the real wire protocols on a real socket, with the model replaced by a script.

    async with ScriptedSglang(vocabulary, eos=2) as engine:    # or ScriptedVllm, ScriptedLlamaServer
        engine.reply("Hello", 2)                               # queue one reply; each is used once
        engine.script = lambda request: [7, 8, [9, 10]]        # for when the queue is empty
        ... use engine.url, or engine.spec, which is KIND=URL ...
        assert engine.requests[0].prompt == [1, 2, 3]
        await until(lambda: engine.running == 0)

A reply is an iterable of steps, and may be endless:

    7                 one event with this id
    [7, 8]            one event with these ids (llama-server sends one for each)
    "text"            one event for each of its ordinary ids; needs the vocabulary
    0.05              a pause, in seconds
    asyncio.Event()   a wait until it is set; as the first step, a long prefill
    Refuse(503)       as the first step, an HTTP error
    Fail(500)         an error inside the 200
    Cut()             the connection drops
    End()             the stream ends in good order, but with no finish
    b"bytes"          written into the stream as they are

The engine ends a reply as the real one does: at `eos`, at one of the request's stop ids, or at its token
limit. If the steps run out first, it samples `eos`, or else the least of the request's stop ids.

These attributes may be changed at any time: `model`, `context_length`, `key`, `vision`, `loading` (health
is 503), `health_gate` (an Event that health waits for), and `chat_prompt`: the ids or the length that the
chat route reports, or a function from the request's JSON to either, or None for no such route.
`chat_requests` has what that route was sent. `stop()` drops every connection, and `start()` listens again
on the same port with an empty prefix cache.
"""

import asyncio
import contextlib
import json
from collections import deque
from dataclasses import dataclass, field

import numpy as np
from aiohttp import web

IMAGE_TOKENS = 16  # what each image adds to a prompt


@dataclass
class Fail(Exception):
    status: int = 500
    message: str = "scripted failure"


class Refuse(Fail):
    pass


class Cut:
    pass


class End:
    pass


@dataclass
class Request:
    path: str
    body: bytes
    json: dict
    prompt: list = field(default_factory=list)
    sampling: dict = field(default_factory=dict)  # in the engine's own names
    max_tokens: int | None = None
    stop_ids: list = field(default_factory=list)
    schema: dict | None = None
    logprobs: int | None = None
    images: list = field(default_factory=list)
    cached: int = 0
    output: list = field(default_factory=list)  # the ids sampled so far
    finish: str | None = None  # "stop" or "length"; None while it runs, and if it was ended early

    @property
    def prompt_tokens(self):
        return len(self.prompt) + IMAGE_TOKENS * len(self.images)


async def until(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.002)


def logprob(id):
    """What every scripted engine reports for an id."""
    return -(id % 8 + 1) / 8


def alternatives(id, count):
    return [(id + n, logprob(id) - n) for n in range(count)]


def event(value):
    return b"data: " + json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode() + b"\n\n"


def require(condition, message, error=Refuse):
    if not condition:
        raise error(400, message)


class ScriptedEngine:
    """A subclass has `kind`, `routes`, `parse` and `events`, and may replace the other methods."""

    def __init__(
        self,
        vocabulary=None,
        *,
        eos=None,
        model="scripted",
        context_length=1 << 20,
        key=None,
        vision=False,
        prefix="",
        tls=None,
    ):
        self.vocabulary, self.eos, self.model, self.context_length = vocabulary, eos, model, context_length
        self.key, self.vision, self._prefix, self._tls = key, vision, prefix, tls
        self.loading, self.health_gate = False, None
        self.chat_prompt, self.chat_requests = None, []
        self.script, self.replies = lambda request: [], deque()
        self.requests = []
        self.connections = set()  # each client address that has asked for a generation
        self.port = 0
        self.running = 0
        self._runner = None

    @property
    def url(self):
        return f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}{self._prefix}"

    @property
    def spec(self):
        return f"{self.kind}={self.url}"

    def reply(self, *steps):
        self.replies.append(steps)

    async def start(self):
        app = web.Application(middlewares=[self._guard], client_max_size=1 << 28)
        shared = [("GET", "/health", self.health), ("POST", "/v1/chat/completions", self._chat)]
        for method, path, handler in shared + self.routes():
            app.router.add_route(method, self._prefix + path, handler)
        self._cache = deque(maxlen=64)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, ssl_context=self._tls, backlog=2048).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def stop(self):
        if runner := self._runner:
            self._runner = None
            for site in list(runner.sites):
                await site.stop()
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()

    async def __aenter__(self):
        return await self.start()

    async def __aexit__(self, *error):
        await self.stop()

    def error(self, fail):
        return {"error": {"message": fail.message, "type": "error", "code": fail.status}}

    def failure(self, request, fail):
        """The end of a stream that fails."""
        return event(self.error(fail)) + b"data: [DONE]\n\n"

    def opening(self, request):
        return b""

    def text(self, ids):
        return self.vocabulary.decode(ids) if self.vocabulary else "x" * len(ids)

    def check_ids(self, ids, error):
        size = self.vocabulary.size if self.vocabulary else 1 << 31
        require(ids and min(ids) >= 0 and max(ids) < size, "Prompt contains invalid tokens", error)

    def tokens(self, text):
        require(self.vocabulary is not None, "there is no tokenizer")
        return web.json_response({"tokens": self.vocabulary.encode(text)})

    async def health(self, http):
        if self.health_gate:
            await self.health_gate.wait()
        return web.Response(status=503 if self.loading else 200)

    async def generate(self, http):
        body = await http.read()
        request = Request(http.path.removeprefix(self._prefix), body, json.loads(body))
        self.requests.append(request)
        self.connections.add(http.transport.get_extra_info("peername"))
        self.running += 1
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            with contextlib.suppress(ConnectionError):
                await self._answer(http, request, response)
            return response
        finally:
            self.running -= 1

    async def _answer(self, http, request, response):
        async def write(data):
            await response.prepare(http)
            await response.write(data)
            await asyncio.sleep(0)

        try:
            self.parse(request)
            request.cached = self._cached(request.prompt)
            steps = self.replies.popleft() if self.replies else self.script(request)
            await self._play(request, steps, write, http.transport)
        except Refuse:
            raise
        except Fail as fail:
            await write(self.failure(request, fail))
        finally:
            if request.output:  # the last id was sampled, but never read
                self._cache.append(np.array(request.prompt + request.output[:-1]))

    async def _play(self, request, steps, write, transport):
        for number, step in enumerate(self._expand(request, steps)):
            if number == 0 and not isinstance(step, Refuse):
                await write(self.opening(request))
            match step:
                case Fail():
                    raise step
                case Cut():
                    return transport.close()
                case End():
                    return None
                case float():
                    await asyncio.sleep(step)
                case asyncio.Event():
                    await step.wait()
                case bytes():
                    await write(step)
                case _:
                    await write(self.events(request, self._sample(request, step)))
                    if request.finish:
                        return None
        raise AssertionError("the reply's steps ran out, and there is no stop id to end it with")

    def _expand(self, request, steps):
        for step in steps:
            if isinstance(step, str):
                yield from ([id] for id in self.vocabulary.encode(step))
            else:
                yield [step] if isinstance(step, int) else step
        if self.eos is not None or request.stop_ids:
            yield [min(request.stop_ids) if self.eos is None else self.eos]

    def _sample(self, request, ids):
        room = self.context_length - request.prompt_tokens
        for count, id in enumerate(ids, 1):
            request.output.append(id)
            if id == self.eos or id in request.stop_ids:
                request.finish = "stop"
            elif len(request.output) >= min(room, request.max_tokens or room):
                request.finish = "length"
            if request.finish:
                return ids[:count]
        return ids

    def _cached(self, prompt):
        """The longest prefix of a recent sequence, short of the last token, which is always computed."""
        prompt, longest = np.array(prompt[:-1]), 0
        for held in self._cache:
            same = held[: len(prompt)] == prompt[: len(held)]
            longest = max(longest, len(same) if same.all() else int(same.argmin()))
        return longest

    async def _chat(self, http):
        body = await http.json()
        self.chat_requests.append(body)
        prompt = self.chat_prompt(body) if callable(self.chat_prompt) else self.chat_prompt
        if prompt is None:
            raise Refuse(404, "Not Found")
        choice = {"index": 0, "message": {"role": "assistant", "content": "x"}, "finish_reason": "length"}
        length = prompt if isinstance(prompt, int) else len(prompt)
        answer = {"choices": [choice], "usage": {"prompt_tokens": length, "completion_tokens": 1}}
        if not isinstance(prompt, int):
            self.echo(body, answer, prompt)
        return web.json_response(answer)

    def echo(self, body, answer, prompt):
        """Add the prompt's ids to a chat answer, if this engine can and was asked to."""

    @web.middleware
    async def _guard(self, http, handler):
        try:
            is_open = http.path.endswith(("/health", "/ready"))
            if self.key and not is_open and http.headers.get("Authorization") != f"Bearer {self.key}":
                raise Refuse(401, "Unauthorized")
            return await handler(http)
        except Refuse as refusal:
            return web.json_response(self.error(refusal), status=refusal.status)
