"""A job's work in short steps, and the states that later jobs start from. All on the engine's thread."""

from functools import cached_property

from msgspec import Struct

from sideband.cache import MIB, Cache
from sideband.codec.vocabulary import Vocabulary
from sideband.engines.embedded.decoder import Decoder, Floats
from sideband.engines.embedded.grammar import Grammar, Tokens
from sideband.engines.embedded.sampler import Sampler, score
from sideband.engines.engine import Job, Score
from sideband.errors import BadRequest

# Larger chunks are hardly faster, and a cancellation or another job waits for one chunk.
_CHUNK = 256


class Prefix(Struct):
    key: object
    ids: list[int]
    state: Floats


class Model:
    def __init__(self, decoder: Decoder, vocabulary: Vocabulary, cached_tokens: int) -> None:
        self.decoder = decoder
        self._vocabulary = vocabulary
        eos = decoder.shape.eos_token_id
        self.eos = eos[0] if isinstance(eos, list) else eos
        self.prefixes: Cache[object, Prefix] = Cache(cached_tokens * decoder.shape.token_bytes + MIB)

    @cached_property
    def tokens(self) -> Tokens:
        return Tokens(self._vocabulary, self.decoder.shape.vocab_size, self.eos)

    def begin(self, job: Job, limit: int) -> "Run":
        return Run(self, job, limit)

    def nearest(self, ids: list[int]) -> tuple[int, Prefix | None]:
        """The kept prefix that shares the most leading ids, and how many."""
        matches = [(_shared(ids, prefix.ids), prefix) for prefix in self.prefixes.values()]
        return max(reversed(matches), key=lambda match: match[0], default=(0, None))


class Run:
    def __init__(self, model: Model, job: Job, limit: int) -> None:
        self._model = model
        self._logprobs = job.logprobs
        self._ids = job.prompt.list()
        size = model.decoder.shape.vocab_size
        if not self._ids or max(self._ids) >= size:
            raise BadRequest("The prompt is empty, or holds a token that the model's weights lack.")
        self.stop_ids = job.stop_ids or frozenset([model.eos])
        self._sampler = Sampler(job, size)
        self._grammar = None if job.schema is None else Grammar(model.tokens, job.schema, self.stop_ids)
        self._state = model.decoder.new_state(len(self._ids) + limit)
        self.cached, prefix = model.nearest(self._ids[:-1])  # the last id is always run, for its logits
        if prefix:
            self._state[..., : self.cached, :] = prefix.state[..., : self.cached, :]
        self._done = self.cached

    def prefill(self) -> bool:
        """Run one chunk of the prompt; False once `sample` can run the rest."""
        if len(self._ids) - self._done <= _CHUNK:
            return False
        self._forward()
        return True

    def sample(self) -> tuple[int, Score | None]:
        logits = self._model.decoder.logits(self._forward())
        id = self._sampler.pick(logits, self._grammar.allowed() if self._grammar else None)
        if self._grammar:
            self._grammar.advance(id)
        self._ids.append(id)
        return id, None if self._logprobs is None else score(logits, id, self._logprobs)

    def keep(self) -> None:
        """Keep the state for later jobs, in place of one that it extends."""
        ids = self._ids[: self._done]
        shared, prefix = self._model.nearest(ids)
        if shared < len(ids):
            key = prefix.key if prefix and shared == len(prefix.ids) else object()
            state = self._state[..., : self._done, :].copy()
            self._model.prefixes.put(key, Prefix(key, ids, state), state.nbytes)
        elif prefix:
            self._model.prefixes.get(prefix.key)  # counts as a use

    def _forward(self) -> Floats:
        chunk = self._ids[self._done : self._done + _CHUNK]
        hidden = self._model.decoder.forward(chunk, self._state, self._done)
        self._done += len(chunk)
        return hidden


def _shared(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
