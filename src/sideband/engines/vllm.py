"""vLLM: its token route where the server has one, and else `/v1/completions`, which every server has.

Only the token route takes images beside ids. It also sends no text, and does not echo the prompt.
"""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from sideband.engines.engine import EngineInfo, Finish, Job, Listener, Score
from sideband.engines.remote import RemoteEngine, sampling_fields
from sideband.engines.stream import Problem, Refusal, Stream, payloads
from sideband.errors import BadRequest, EngineError

_TOKEN_ROUTE = "/inference/v1/generate"
# 64 by 64 black pixels.
_PROBE_IMAGE = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAEAAAABACAIAAAAlC+aJAAAAIklEQVR42u3B"
    "AQ0AAADCoPdPbQ8HFAAAAAAAAAAAAAAA8G4wQAAB7OHIlwAAAABJRU5ErkJggg=="
)


class _Model(Struct):
    id: str
    owned_by: str = "vllm"
    max_model_len: int | None = None


class _Models(Struct):
    data: list[_Model]


class _Choice(Struct, gc=False):
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    logprobs: Raw = Raw(b"null")


class _Details(Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int
    prompt_tokens_details: _Details | None = None


class _Event(Struct, gc=False):
    choices: tuple[_Choice, ...] = ()
    usage: _Usage | None = None
    error: Problem | str | None = None


class _Candidate(Struct):
    token_id: int
    logprob: float
    top_logprobs: list["_Candidate"] = []


class _Logprobs(Struct):
    content: list[_Candidate] = []  # on the token route
    token_logprobs: list[float] = []  # on the other, where a candidate's key is `token_id:N`
    top_logprobs: list[dict[str, float]] = []


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_logprobs = msgspec.json.Decoder(_Logprobs).decode


class VllmStream(Stream):
    _has_ids = False

    def read(self, block: bytes) -> tuple[list[int], list[Score] | None]:
        ids: list[int] = []
        scores: list[Score] | None = None if self.job.logprobs is None else []
        for event in map(_decode_event, payloads(block)):
            if event.error is not None:
                raise Refusal(event.error)
            for choice in event.choices:
                if choice.token_ids:
                    ids += choice.token_ids
                    if scores is not None:
                        scores += _scores(_decode_logprobs(choice.logprobs), self.job.logprobs or 0)
                if choice.finish_reason:
                    self._end(choice.finish_reason)
            if usage := event.usage:
                self.prompt_tokens = usage.prompt_tokens
                if usage.prompt_tokens_details:
                    self.cached_tokens = usage.prompt_tokens_details.cached_tokens
        self._has_ids = self._has_ids or bool(ids)
        if self.reason and not self._has_ids:
            raise Refusal("it returns no token ids, so it is too old")
        return ids, scores

    def _end(self, reason: str) -> None:
        if reason not in ("stop", "length"):
            raise Refusal(f"it ended the request with {reason}")
        self.reason = "stop" if reason == "stop" else "length"


def _scores(logprobs: _Logprobs, count: int) -> list[Score]:
    steps = [
        (step.logprob, {other.token_id: other.logprob for other in step.top_logprobs})
        for step in logprobs.content
    ]
    for logprob, top in zip(logprobs.token_logprobs, logprobs.top_logprobs, strict=True):
        steps.append((logprob, {int(key.removeprefix("token_id:")): value for key, value in top.items()}))
    # The sampled id is listed first, even where it is not among the likeliest.
    return [Score(logprob, sorted(top.items(), key=lambda pair: -pair[1])[:count]) for logprob, top in steps]


class Vllm(RemoteEngine):
    kind = "vllm"
    _has_token_route = False
    _can_ban = True

    async def inspect(self) -> EngineInfo | None:
        models = await self.ask("/v1/models", _Models)
        if not (models and models.data and models.data[0].owned_by == "vllm"):
            return None
        self._has_token_route = await self._offers_token_route()
        self._can_ban = True
        model = models.data[0]  # any others are adapters on top of it
        return EngineInfo(model.id, model.max_model_len, vision=self._has_token_route and await self._sees())

    async def generate(self, job: Job, listener: Listener) -> Finish:
        if job.images and not self.info.vision:
            raise BadRequest("vLLM takes images only for a vision model, and only with --enable-scale-out")
        if job.banned_ids and self._can_ban:
            try:
                return await self._generate(job, listener)
            except BadRequest as error:
                if "speculative decoding" not in error.message:  # with which a server refuses any bias
                    raise
                self._can_ban = False
        return await self._generate(msgspec.structs.replace(job, banned_ids=frozenset()), listener)

    async def tokenize(self, text: str) -> list[int] | None:
        return await self.ask_tokens({"prompt": text, "add_special_tokens": False})

    async def _offers_token_route(self) -> bool:
        """Only a working route finds fault with the body. One that is turned off answers 403 or 404."""
        try:
            status, _ = await self.call(_TOKEN_ROUTE, {"token_ids": None})
        except EngineError as error:
            if error.cause != self._key_error().cause:  # the key itself has just been accepted
                raise
            return False
        return status in (400, 422)

    async def _sees(self) -> bool:
        """No route says whether the model takes images, but counting the tokens of one fails if not."""
        content = [{"type": "image_url", "image_url": {"url": _PROBE_IMAGE}}]
        return await self.ask_tokens({"messages": [{"role": "user", "content": content}]}) is not None

    async def _generate(self, job: Job, listener: Listener) -> Finish:
        sampling = sampling_fields(job, ban=-100.0)
        sampling["max_tokens"] = job.max_tokens
        sampling["stop_token_ids"] = job.stop_ids
        if job.schema is not None:
            sampling["structured_outputs"] = {"json": job.schema}
        if job.logprobs is not None:
            sampling["logprobs"] = job.logprobs
        # Images lengthen the prompt, and a reply that we halt never gets its last event.
        usage = {"include_usage": True, "continuous_usage_stats": bool(job.images)}
        fields: dict[str, Any] = {"model": self.info.model, "stream": True, "stream_options": usage}
        stream = VllmStream(job, listener)
        if not self._has_token_route:
            fields |= sampling | {"return_token_ids": True, "return_tokens_as_token_ids": True}
            return await self.run("/v1/completions", b"prompt", fields, stream)
        # A reasoning parser on the server would otherwise hold a schema back.
        fields |= {"sampling_params": sampling | {"detokenize": False}, "reasoning_ended": True}
        if job.images:
            fields["content_parts"] = [{"type": "image_url", "url": image.url} for image in job.images]
        return await self.run(_TOKEN_ROUTE, b"token_ids", fields, stream)
