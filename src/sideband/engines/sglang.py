"""SGLang's `/generate`, whose stream is cumulative unless the server was told otherwise."""

import asyncio
import contextlib
import itertools
import re
import secrets
from typing import Any

import msgspec
from msgspec import Raw, Struct

from sideband.engines.engine import EngineInfo, EngineSetup, Finish, Job, Listener, Score
from sideband.engines.remote import RemoteEngine, sampling_fields
from sideband.engines.stream import NO_LOGPROB, Problem, Refusal, Stream, payloads
from sideband.errors import ContextOverflow, EngineError


class _ModelInfo(Struct):
    model_path: str
    served_model_name: str | None = None
    has_image_understanding: bool | None = None


class _ServerInfo(Struct):
    max_req_input_len: int | None = None
    context_length: int | None = None
    incremental_streaming_output: bool | None = None
    grammar_backend: str | None = None
    skip_tokenizer_init: bool = False


class _Reason(Struct, gc=False):
    type: str
    message: str | None = None
    status_code: int | None = None


class _Meta(Struct, gc=False):
    finish_reason: _Reason | None = None
    completion_tokens: int = 0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None


class _Event(Struct, gc=False):
    output_ids: Raw = Raw(b"[]")  # may be the whole reply, of which only the end is new
    meta_info: _Meta | None = None
    error: Problem | str | None = None


_Logprob = tuple[float | None, int, Any]


class _Logprobs(Struct):
    output_token_logprobs: list[_Logprob] = []
    output_top_logprobs: list[list[_Logprob] | None] | None = None


class _Scored(Struct):
    meta_info: _Logprobs


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_ids = msgspec.json.Decoder(list[int]).decode
_decode_scored = msgspec.json.Decoder(_Scored).decode
# No text can match, since a quote inside a JSON string follows a backslash.
_id_lists = re.compile(rb'"output_ids": ?\[([^]]+)').findall


class SglangStream(Stream):
    _seen = 0

    def read(self, block: bytes) -> tuple[list[int], list[Score] | None]:
        # The last event has the counts and the ending, and in a cumulative stream every id too.
        events = payloads(block, max(0, block.rfind(b"\ndata: {")))[-1:]
        if not events:
            return [], None
        last = _decode_event(events[0])
        new = self._note(last)
        listed = bytes(last.output_ids)[1:-1]
        ids = list(map(int, listed.rsplit(b",", new)[-new:])) if new and listed else []
        if len(ids) != new:
            ids = _decode_ids(b"[%b]" % b",".join(_id_lists(block)))
            if len(ids) != new:
                raise ValueError
        return ids, _scores(payloads(block), new) if new and self.job.logprobs is not None else None

    def _note(self, event: _Event) -> int:
        """Returns how many ids are new."""
        meta = event.meta_info
        if event.error is not None:
            raise Refusal(event.error)
        if meta is None:
            raise ValueError
        if reason := meta.finish_reason:
            if reason.type not in ("stop", "length"):
                raise Refusal(Problem(reason.message or "aborted", reason.status_code))
            self.reason = "stop" if reason.type == "stop" else "length"
        self.prompt_tokens = meta.prompt_tokens or self.prompt_tokens
        self.cached_tokens = meta.cached_tokens
        new, self._seen = meta.completion_tokens - self._seen, meta.completion_tokens
        if new < 0:
            raise ValueError
        return new


def _scores(events: list[bytes], count: int) -> list[Score]:
    metas = [_decode_scored(event).meta_info for event in events]
    chosen = [entry for meta in metas for entry in meta.output_token_logprobs][-count:]
    tops = [top for meta in metas for top in meta.output_top_logprobs or ()][-count:]
    return [
        Score(_logprob(entry), [(other[1], _logprob(other)) for other in top or ()])
        for entry, top in zip(chosen, tops or [None] * count, strict=True)
    ]


def _logprob(entry: _Logprob) -> float:
    return NO_LOGPROB if entry[0] is None else entry[0]


class Sglang(RemoteEngine):
    kind = "sglang"
    # `/health` generates a token, and fails if a long prefill keeps it waiting.
    health_path = "/ready"

    def __init__(self, target: str, setup: EngineSetup) -> None:
        super().__init__(target, setup)
        # All of one length, because an abort matches ids by prefix.
        prefix = secrets.token_hex(8)
        self._rids = (f"{prefix}{number:016x}" for number in itertools.count())
        self._aborts: set[asyncio.Task[None]] = set()

    async def health_status(self) -> int:
        status = await super().health_status()
        return (await self.client.send("/health"))[0] if status in (401, 404) else status  # an older server

    async def inspect(self) -> EngineInfo | None:
        model = await self.ask("/model_info", _ModelInfo) or await self.ask("/get_model_info", _ModelInfo)
        server = await self.ask("/server_info", _ServerInfo) or await self.ask(
            "/get_server_info", _ServerInfo
        )
        if not (model and server):
            return None
        return EngineInfo(
            model.served_model_name or model.model_path,
            # The longest prompt and one token. The sum may be five more, but no prompt may use those.
            server.max_req_input_len + 1 if server.max_req_input_len else server.context_length,
            vision=bool(model.has_image_understanding),
            constrains=server.grammar_backend != "none" and not server.skip_tokenizer_init,
            incremental=server.incremental_streaming_output,
        )

    async def generate(self, job: Job, listener: Listener) -> Finish:
        # SGLang refuses a limit that is past the context once images are expanded. With no limit it
        # stops at the context's end, which then comes first anyway.
        if not job.images:
            return await self._generate(job, listener, job.max_tokens)
        if job.prompt.count + job.max_tokens != self.info.context_length or self.setup.context_length:
            with contextlib.suppress(ContextOverflow):
                return await self._generate(job, listener, job.max_tokens)
        return await self._generate(job, listener, None)

    async def tokenize(self, text: str) -> list[int] | None:
        return await self.ask_tokens({"prompt": text, "add_special_tokens": False})

    async def close(self) -> None:
        if self._aborts:
            await asyncio.wait(self._aborts, timeout=1)
        for task in self._aborts:
            task.cancel()
        await super().close()

    async def _generate(self, job: Job, listener: Listener, limit: int | None) -> Finish:
        sampling = sampling_fields(job, ban=-1e9, seed="sampling_seed")
        sampling["max_new_tokens"] = limit
        sampling["stop_token_ids"] = job.stop_ids
        if job.schema is not None:
            sampling["json_schema"] = msgspec.json.encode(job.schema).decode()
        rid = next(self._rids)
        fields = {"rid": rid, "stream": True, "sampling_params": sampling}
        if job.logprobs is not None:
            fields |= {"return_logprob": True, "top_logprobs_num": job.logprobs, "logprob_start_len": -1}
        if job.images:
            fields["image_data"] = [image.url for image in job.images]
        stream = SglangStream(job, listener)
        try:
            return await self.run("/generate", b"input_ids", fields, stream)
        finally:
            # Hanging up aborts too, but older servers take seconds to notice, and a proxy may hide it.
            if stream.reason is None:
                task = asyncio.create_task(self._abort(rid))
                self._aborts.add(task)
                task.add_done_callback(self._aborts.discard)

    async def _abort(self, rid: str) -> None:
        with contextlib.suppress(EngineError):
            await self.call("/abort_request", {"rid": rid})
