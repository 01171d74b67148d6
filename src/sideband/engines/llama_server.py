"""llama.cpp's `/completion`, which has no stop ids and drops some ids from its stream.

While its text ends inside a character it sends nothing. Then it sends all that text with only the last id.
"""

from typing import Any

import msgspec
from msgspec import Struct, field

from sideband.codec.vocabulary import Vocabulary
from sideband.engines.engine import EngineInfo, Finish, Job, Listener, Score
from sideband.engines.remote import RemoteEngine, sampling_fields
from sideband.engines.stream import NO_LOGPROB, Problem, Refusal, Stream, payloads
from sideband.errors import ApiError, BadRequest

_MAX_TOKEN_BYTES = 48
_MAX_SEARCH = 8  # the most dropped ids whose count we try to match
_FIXED_FIELDS: dict[str, Any] = {
    "stream": True,
    "return_tokens": True,
    "cache_prompt": True,
    # The cached count then comes first, so that we have it even if we hang up.
    "return_progress": True,
    # The last event would otherwise repeat the prompt.
    "response_fields": ["stop", "stop_type", "timings/cache_n"],
    # None but these, whatever the server's defaults, and in the order that other engines use.
    "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
    "mirostat": 0,
}


class _Settings(Struct):
    n_ctx: int


class _Props(Struct):
    default_generation_settings: _Settings
    model_alias: str = ""
    model_path: str = ""
    eos_token: str = ""


class _Progress(Struct, gc=False):
    cache: int


class _Timings(Struct, gc=False):
    cache_n: int | None = None


class _Candidate(Struct):
    id: int
    logprob: float | None = None
    top_logprobs: list["_Candidate"] = []


class _Event(Struct, gc=False):
    tokens: tuple[int, ...] = ()
    content: str = ""
    tokens_predicted: int = 0
    completion_probabilities: tuple[_Candidate, ...] = ()
    prompt_progress: _Progress | None = None
    stop: bool = False
    stop_type: str = ""
    cache_n: int | None = field(default=None, name="timings/cache_n")
    timings: _Timings | None = None  # from a server that ignores `response_fields`
    error: Problem | str | None = None


_decode_event = msgspec.json.Decoder(_Event | None).decode


class LlamaStream(Stream):
    def __init__(self, job: Job, listener: Listener, vocabulary: Vocabulary, eos: int | None) -> None:
        super().__init__(job, listener)
        self._vocabulary = vocabulary
        self._eos = eos
        self._seen = 0
        self._last: int | None = None

    def runs_past(self, stop_id: int) -> bool:
        return stop_id != self._eos and self.cached_tokens is not None

    def read(self, block: bytes) -> tuple[list[int], list[Score] | None]:
        ids: list[int] = []
        scores: list[Score] | None = None if self.job.logprobs is None else []
        for event in map(_decode_event, payloads(block)):
            if event is None:
                continue
            if event.error is not None:
                raise Refusal(event.error)
            if event.prompt_progress:
                self.cached_tokens = event.prompt_progress.cache
            elif new := self._end(event) if event.stop else self._ids(event):
                ids += new
                self._last = new[-1]
                if scores is not None:
                    scores += self._scores(event, new)
        return ids, scores

    def _ids(self, event: _Event) -> list[int]:
        ids = list(event.tokens)
        dropped = event.tokens_predicted - self._seen - len(ids)
        if dropped <= 0 or not (ids and event.content):
            self._seen += len(ids)
            return ids
        # With a draft model the count runs ahead of the events, so only the text shows what is missing.
        text, tail = event.content.encode(), b"".join([self._vocabulary[id] for id in ids])
        if not text.endswith(tail) and ids[-1] not in self._vocabulary.spellings:
            ids, tail = [], b""  # the server has replaced bytes that are no character
        rebuilt = rebuild(self._vocabulary, text.removesuffix(tail), dropped)
        self._seen += min(len(rebuilt), dropped) + len(event.tokens)
        return rebuilt + ids

    def _end(self, event: _Event) -> list[int]:
        if event.stop_type not in ("eos", "limit"):
            raise Refusal(f"it ended the request with {event.stop_type or 'no reason'}")
        self.reason = "stop" if event.stop_type == "eos" else "length"
        counts = (event.cache_n, event.timings.cache_n if event.timings else None, self.cached_tokens)
        self.cached_tokens = next((count for count in counts if count is not None), None)
        ends = self.job.stop_ids if self._eos is None else {self._eos}
        given = self._last in self._vocabulary.spellings or self._last in ends | self.job.stop_ids
        # An end token that follows half a character is dropped with it.
        return [] if given or self.reason == "length" else sorted(ends)[:1]

    def _scores(self, event: _Event, ids: list[int]) -> list[Score]:
        count = self.job.logprobs or 0
        known = [
            Score(_logprob(step), [(other.id, _logprob(other)) for other in step.top_logprobs[:count]])
            for step in event.completion_probabilities[-len(ids) :]
        ]
        return [Score(NO_LOGPROB, []) for _ in range(len(ids) - len(known))] + known


def _logprob(candidate: _Candidate) -> float:
    return NO_LOGPROB if candidate.logprob is None else candidate.logprob


def rebuild(vocabulary: Vocabulary, data: bytes, count: int) -> list[int]:
    """Ordinary ids that decode to exactly these bytes: `count` that could have been dropped, if any fit."""

    def tokens_at(start: int) -> list[tuple[int, int]]:
        """Each token that starts here, with its end, longest first."""
        ends = range(min(len(data), start + _MAX_TOKEN_BYTES), start, -1)
        found = ((vocabulary.ordinary_id(data[start:end]), end) for end in ends)
        return [(id, end) for id, end in found if id is not None and vocabulary[id] == data[start:end]]

    # By where they end, runs of ids that could have been dropped: each ends inside a character.
    runs: dict[int, list[int]] = {0: []}
    for _ in range(min(count, _MAX_SEARCH)):
        runs, shorter = {}, runs
        for start, run in shorter.items():
            for id, end in tokens_at(start):
                if end == len(data) or data[end] & 0xC0 == 0x80:
                    runs.setdefault(end, [*run, id])
    if len(data) in runs:
        return runs[len(data)]
    ids, start = [], 0
    while start < len(data):
        if not (tokens := tokens_at(start)):
            raise Refusal("its text cannot be spelled in our tokens, so it serves another model")
        id, start = tokens[0]
        ids.append(id)
    return ids


class LlamaServer(RemoteEngine):
    kind = "llama-server"
    _eos: int | None = None

    async def inspect(self) -> EngineInfo | None:
        if (props := await self.ask("/props", _Props)) is None:
            return None
        self._eos = self.setup.vocabulary.controls.get(props.eos_token)
        return EngineInfo(
            props.model_alias or props.model_path, props.default_generation_settings.n_ctx or None
        )

    async def generate(self, job: Job, listener: Listener) -> Finish:
        if job.images:
            raise BadRequest("llama-server takes no images beside token ids")
        fields = sampling_fields(job, ban=-1e9) | _FIXED_FIELDS
        fields["repeat_penalty"] = fields.pop("repetition_penalty")
        fields["top_k"] = max(fields["top_k"], 0)
        fields["n_predict"] = job.max_tokens
        if "seed" in fields:
            fields["seed"] %= 2**32 - 1  # it has 32 bits, and all ones asks for a random one
        if "logit_bias" in fields:
            fields["logit_bias"] = list(fields["logit_bias"].items())
        if job.schema is not None:
            fields["json_schema"] = job.schema
        if job.logprobs is not None:
            fields["n_probs"] = max(job.logprobs, 1)
        stream = LlamaStream(job, listener, self.setup.vocabulary, self._eos)
        return await self.run("/completion", b"prompt", fields, stream)

    async def tokenize(self, text: str) -> list[int] | None:
        return await self.ask_tokens({"content": text, "add_special": False, "parse_special": False})

    def _error(self, status: int, words: str, job: Job) -> ApiError:
        # The field's name comes first, in quotes, and would be cut off with all the rest as a quotation.
        return super()._error(status, words.removeprefix('"json_schema": '), job)
