"""The streaming routes of the HTTP engines, with one id to an event and one event to an HTTP chunk."""

import asyncio
import json
import re
import sys

from benchmarks.engines.player import CONTEXT, PROMPT_TOKENS, Player

STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
WHOLE = b"HTTP/1.1 %d -\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
LIMIT = re.compile(rb'"(?:max_new_tokens|max_tokens|n_predict)":(\d+)')


def event(value):
    data = b"data: %b\n\n" % (value if isinstance(value, bytes) else dump(value))
    return b"%x\r\n%b\r\n" % (len(data), data)


def dump(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


class HttpEngine(Player):
    """A subclass also has its `route`, the `prompt_key` of a request, and fixed `pages` by path."""

    def prompt(self, body):
        return json.loads(body)[self.prompt_key]

    def opening(self, body):
        return b""

    async def connected(self, reader, writer):
        async def write(data, last):
            writer.write(data + b"0\r\n\r\n" if last else data)
            await writer.drain()

        while head := await reader.readuntil(b"\r\n\r\n"):
            length = re.search(rb"(?i)content-length: *(\d+)", head)
            body = await reader.readexactly(int(length[1])) if length else b""
            path = head.split()[1].decode()
            if path == self.route:
                limit = LIMIT.search(body[:1000] + body[-1000:])
                writer.write(STREAM + self.opening(body))
                await self.play(body, limit and int(limit[1]), write)
            else:
                page = dump(self.pages.get(path, {}))
                writer.write(WHOLE % (200 if path in self.pages else 404, len(page), page))


class Sglang(HttpEngine):
    route, prompt_key = "/generate", "input_ids"

    def __init__(self, incremental):
        super().__init__()
        self.incremental = incremental
        self.pages = {
            "/ready": {},
            "/abort_request": {},
            "/model_info": {"model_path": "bench"},
            "/server_info": {"max_req_input_len": CONTEXT - 1, "incremental_streaming_output": incremental},
        }

    def events(self, ids, texts):
        for count, id in enumerate(ids, 1):
            start, last = count - 1 if self.incremental else 0, count == len(ids)
            meta = {
                "id": "0" * 32,
                "finish_reason": {"type": "stop", "matched": id} if last else None,
                "prompt_tokens": PROMPT_TOKENS,
                "completion_tokens": count,
                "cached_tokens": 0,
            }
            value = {"text": "".join(texts[start:count]), "output_ids": ids[start:count], "meta_info": meta}
            yield event(value) + (event(b"[DONE]") if last else b"")


class Vllm(HttpEngine):
    route, prompt_key = "/v1/completions", "prompt"

    def __init__(self):
        super().__init__()
        self.pages = {"/health": {}, "/v1/models": {"data": [{"id": "bench", "max_model_len": CONTEXT}]}}

    def events(self, ids, texts):
        head = {"id": "cmpl-" + "0" * 16, "object": "text_completion", "created": 0, "model": "bench"}
        usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": len(ids)}
        for count, (id, text) in enumerate(zip(ids, texts, strict=True), 1):
            reason = "stop" if count == len(ids) else None
            choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": reason, "token_ids": [id]}
            ending = event(head | {"choices": [], "usage": usage}) + event(b"[DONE]") if reason else b""
            yield event(head | {"choices": [choice], "usage": None}) + ending

    def opening(self, body):
        """This route echoes the prompt."""
        return event(b'{"choices":[{"index":0,"prompt_token_ids":%b}]}' % body[10 : body.index(b"]") + 1])


class LlamaServer(HttpEngine):
    route, prompt_key = "/completion", "prompt"

    def __init__(self):
        super().__init__()
        self.pages = {"/health": {}, "/props": {"default_generation_settings": {"n_ctx": CONTEXT}}}

    def events(self, ids, texts):
        for count, (id, text) in enumerate(zip(ids, texts, strict=True), 1):
            value = {"index": 0, "content": text, "tokens": [id], "stop": False, "id_slot": -1}
            counts = {"tokens_predicted": count, "tokens_evaluated": PROMPT_TOKENS}
            ending = event({"stop": True, "stop_type": "eos"}) if count == len(ids) else b""
            yield event(value | counts) + ending


KINDS = {
    "vllm": Vllm,
    "llama-server": LlamaServer,
    "sglang": lambda: Sglang(incremental=True),
    "sglang-cumulative": lambda: Sglang(incremental=False),
}

if __name__ == "__main__":
    asyncio.run(KINDS[sys.argv[1]]().serve())
