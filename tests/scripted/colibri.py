"""A scripted colibri. The child process only relays its pipes to the test, where the protocol is spoken.

    async with ScriptedColibri(vocabulary, "kimi-k3") as engine:
        engine.reply("Hello")                # steps as in `engine.py`; `Cut()` ends the process
        ... use engine.target, or engine.spec, with a context length ...

A request's `prompt` is the ids that the real engine would build, and its `body` the whole SUBMIT frame.
`heard` and `said` are the wire's bytes. Whatever the real engine would not survive fails the test on exit.
"""

import asyncio
import io
import itertools
import json
import operator
import re
import shlex
import sys
import tempfile

from tests.scripted.engine import Fail, Request, ScriptedEngine

_RELAY = """
import json, os, socket, sys, threading
link = socket.socket(socket.AF_UNIX)
link.connect(sys.argv[1])
link.sendall(json.dumps(dict(os.environ)).encode() + b"\\n")
def send():
    while data := os.read(0, 65536):
        link.sendall(data)
    link.shutdown(socket.SHUT_WR)
threading.Thread(target=send, daemon=True).start()
while data := link.recv(65536):
    sys.stdout.buffer.write(data)
    sys.stdout.flush()
"""
_SUBMIT = re.compile(rb"SUBMIT ([1-9]\d*) (\d+) (\d+) ([1-9]\d*) ([\d.e-]+) ([\d.e-]+)( 0 ids=1)?\n")
_END = {"glm": "<|endoftext|>", "kimi-k3": "<|end_of_msg|>"}


class ScriptedColibri(ScriptedEngine):
    def __init__(self, vocabulary, format, slots=1):
        super().__init__(vocabulary, eos=vocabulary.controls[_END.get(format, "<｜end▁of▁sentence｜>")])
        self.format, self.slots = format, slots
        self.greeting = b"loading\n\x01\x01READY\x01\x01\nCAPS chat=1\nSTAT 0 0.0 0.0 1.00 0 0\n"
        self.declares = True  # False is a K3 from before the TOOL channel
        self.deaf = None  # an Event to wait for before obeying STOP or CANCEL, as in a prefill
        self.heard, self.said, self.environments = bytearray(), bytearray(), []
        self._faults = []

    @property
    def target(self):
        folder = self._folder.name
        command = [sys.executable, "-S", f"{folder}/relay.py", f"{folder}/socket"]
        return shlex.join([f"SNAP={folder}", f"KV_SLOTS={self.slots}", *command])

    @property
    def spec(self):
        return f"colibri={self.target}"

    async def start(self):
        self._folder = tempfile.TemporaryDirectory()
        with open(f"{self._folder.name}/relay.py", "w") as file:
            file.write(_RELAY)
        self._server = await asyncio.start_unix_server(
            self._serve, f"{self._folder.name}/socket", limit=1 << 20
        )
        return self

    async def stop(self):
        self._server.close()
        self._folder.cleanup()
        assert not self._faults

    async def _serve(self, reader, writer):
        environment = json.loads(await reader.readline())
        self.environments.append(environment)
        self.context_length = int(environment["K3_MAXT" if self.format == "kimi-k3" else "CTX"])
        self._writer, self._active, self._held = writer, {}, {}
        writer.write(self.greeting)
        try:
            assert environment["SERVE"] == environment["SERVE_BATCH"] == "1"
            while b"LOAD_FAIL" not in self.greeting and (line := await reader.readline()):
                self.heard += line
                await (self._submit(line, reader) if line.startswith(b"SUBMIT") else self._end(line))
        except (ConnectionError, asyncio.IncompleteReadError):
            pass
        except Exception as fault:
            self._faults.append(fault)
        for request in list(self._active.values()):
            request.task.cancel()
        writer.close()

    async def _submit(self, line, reader):
        id, slot, size, limit, temperature, top_p, keys = _SUBMIT.fullmatch(line).groups()
        payload = await reader.readexactly(int(size) + 1)
        self.heard += payload
        assert payload.endswith(b"\n") and b"\0" not in payload and int(size) <= 1 << 24
        assert bool(keys) == (self.format == "glm") and int(limit) <= 1 << 20
        assert 0 <= float(temperature) <= 2 and 0 < float(top_p) <= 1
        assert id not in self._active and int(slot) < self.slots
        assert all(other.slot != int(slot) for other in self._active.values()), "SLOT_BUSY"
        request = Request("", line + payload, {}, max_tokens=int(limit))
        request.id, request.slot, request.tags = id, int(slot), None
        request.sampling = {"temperature": float(temperature), "top_p": float(top_p)}
        if keys:
            request.prompt = [int(word) for word in payload.split()]
        elif self.format == "kimi-k3" and payload.startswith(b"K3CHAT1\n"):
            request.prompt, thinking = build_prompt(self.vocabulary, payload[:-1])
            request.tags = _Tags(self.vocabulary, thinking, b"TOOL" if self.declares else b"DATA")
        else:
            request.prompt = self.vocabulary.encode_trusted(payload[:-1].decode())
        held = self._held.get(request.slot, [])
        shared = sum(itertools.takewhile(bool, map(operator.eq, held, request.prompt[:-1])))
        request.cached = shared if keys or shared == len(held) else 0  # only GLM can rewind
        self.requests.append(request)
        self._active[id] = request
        self.running += 1
        request.task = asyncio.create_task(self._generate(request))
        request.task.add_done_callback(lambda _: self._forget(request))

    async def _end(self, line):
        verb, id = re.fullmatch(rb"(STOP|CANCEL) (\d+)\n", line).groups()
        if self.deaf:
            await self.deaf.wait()
        if request := self._active.get(id):
            request.task.cancel()
            cancelled = verb == b"CANCEL" and self.format != "kimi-k3"
            self._conclude(request, b"ERROR %s CANCELLED\n" % id if cancelled else self._done(request))
        elif self.format != "kimi-k3":
            self._say(b"ERROR %s NOT_FOUND\n" % id)

    async def _generate(self, request):
        async def write(data):
            self._say(data)
            if not request.finish:
                await asyncio.sleep(0)

        try:
            steps = self.replies.popleft() if self.replies else self.script(request)
            await self._play(request, steps, write, self._writer)
            self._conclude(request, self._done(request) if request.finish else b"")
        except Fail as fail:
            self._conclude(request, b"ERROR %s %s\n" % (request.id, fail.message.encode()))

    def _conclude(self, request, frame):
        self._held[request.slot] = request.prompt + request.output[:-1]
        self._forget(request)
        self._say(frame)

    def _forget(self, request):
        if not hasattr(request, "forgotten"):
            request.forgotten = True
            self.running -= 1
            self._active.pop(request.id, None)

    def _say(self, data):
        self.said += data
        if not self._writer.is_closing():
            self._writer.write(data)

    def _done(self, request):
        numbers = (
            len(request.output) - (request.finish == "stop"),
            len(request.prompt),
            request.finish == "length",
        )
        reused = b" %d" % request.cached if self.format == "deepseek-v4" else b""
        return b"DONE %s STAT %d 1.00 71.0 1.00 %d %d%s\nHITS 1 8 ff\n" % (request.id, *numbers, reused)

    def opening(self, request):
        declaration = b"TOOL %s 0\n\n" % request.id if request.tags and self.declares else b""
        return b"ACCEPT %s %d\n%s" % (request.id, len(request.prompt), declaration)

    def events(self, request, ids):
        frames = [
            request.tags.frame(id) if request.tags else (b"DATA", self.vocabulary[id])
            for id in ids
            if id != self.eos
        ]
        return b"".join(
            b"%s %s %d\n%s\n" % (kind, request.id, len(data), data) for kind, data in frames if data
        )


class _Tags:
    """What K3's engine sends for each token of a reply to records."""

    def __init__(self, vocabulary, thinking, channel):
        self.vocabulary, self.thinking, self.channel = vocabulary, thinking, channel
        self.tag, self.in_tools = None, False

    def frame(self, id):
        data = self.vocabulary[id]
        if data in (b"<|open|>", b"<|close|>"):
            self.tag = data
        elif data == b"<|sep|>":
            tag, self.tag = self.tag or b"", None
            if tag == b"<|open|>response" and self.thinking:
                return b"DATA", b"</think>"
            if tag in (b"<|open|>tools", b"<|close|>tools"):
                self.in_tools = tag == b"<|open|>tools"
            if re.match(rb"<\|\w+\|>(tools|call|argument|json)( |$)", tag):
                return self.channel, tag + data
        elif self.tag:
            self.tag += data
        else:
            return self.channel if self.in_tools else b"DATA", data
        return b"DATA", b""


def build_prompt(vocabulary, payload):
    """The ids that K3's engine makes of records, and whether it then expects reasoning."""
    records, segments = _Records(payload), []
    assert records.stream.readline() == b"K3CHAT1\n"
    while (words := records.header())[0] not in "CG":
        segments += [*records.message(*words), "<|end_of_msg|>"]
    segments += _open("message", role="assistant")
    if words[0] == "C":
        reasoning, text = records.fields(*words[1:])
        segments += [*(_element("think", [reasoning]) if reasoning else []), *_open("response"), text]
        words = records.header()
    else:
        segments += _open("think" if words[1] == "1" else "response")
    assert words in (["G", "0"], ["G", "1"]) and not records.stream.read()
    return [id for segment in segments if segment for id in vocabulary.encode_trusted(segment)], words[
        1
    ] == "1"


class _Records:
    def __init__(self, payload):
        self.stream = io.BytesIO(payload)

    def header(self):
        return self.stream.readline().decode().removesuffix("\n").split(" ")

    def fields(self, *sizes):
        return [self.stream.read(int(size)).decode() for size in sizes]

    def message(self, kind, *words):
        if kind == "Y":
            type, text = self.fields(*words)
            return _element("message", [text], role="system", type=type)
        if kind == "O":
            tool, text = self.fields(*words[1:])
            return _element("message", [text], role="tool", tool=tool, index=words[0])
        if kind == "M" and words[0] in ("system", "user"):
            return _element("message", self.fields(words[1]), role=words[0])
        assert kind in "AB" or (kind, words[0]) == ("M", "assistant")
        think, *sizes, calls = {"M": ("0", 0, words[1], None), "A": ("1", *words, None), "B": words}[kind]
        reasoning, text = self.fields(*sizes)
        body = (_element("think", [reasoning]) if think == "1" else []) + _element("response", [text])
        if calls:
            assert 1 <= int(calls) <= 64
            body += _element("tools", [part for index in range(int(calls)) for part in self.call(index + 1)])
        return _element("message", body, role="assistant")

    def call(self, index):
        kind, size, count = self.header()
        assert kind in "FJ" and 1 <= int(size) <= 256
        (name,) = self.fields(size)
        body = _element("json", self.fields(count), type="object") if kind == "J" else []
        for _ in range(int(count) if kind == "F" else 0):
            letter, *sizes = self.header()
            assert letter == "V" and int(count) <= 64 and 1 <= int(sizes[0]) <= 256
            key, type, value = self.fields(*sizes)
            body += _element("argument", [value], key=key, type=type)
        return _element("call", body, tool=name, index=str(index))


def _open(tag, **attributes):
    escaped = {key: value.replace("&", "&amp;").replace('"', "&quot;") for key, value in attributes.items()}
    return [
        "<|open|>",
        tag,
        *[part for key in escaped for part in (f" {key}", '="', escaped[key], '"')],
        "<|sep|>",
    ]


def _element(tag, body, **attributes):
    return [*_open(tag, **attributes), *body, "<|close|>", tag, "<|sep|>"]
