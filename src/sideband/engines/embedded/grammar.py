"""Holding output to a JSON schema, with llguidance."""

from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from sideband.codec.vocabulary import Vocabulary
from sideband.errors import BadRequest

# A small model would otherwise pad until its limit.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"


class Tokens:
    """A vocabulary in the form that llguidance reads."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int, eos: int) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id = eos
        self.tokens = [vocabulary[id] for id in range(size)]
        self.special_token_ids = [id for id in vocabulary.spellings if id < size]
        self.tokenizer = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, data: bytes) -> list[int]:
        ids = self._vocabulary.encode(data.decode(errors="replace"))
        if b"".join([self._vocabulary[id] for id in ids]) == data:
            return ids
        # SentencePiece puts a space before a text, and here that would break the match.
        return [self._vocabulary.ordinary_id(bytes([byte])) or 0 for byte in data]


class Grammar:
    def __init__(self, tokens: Tokens, schema: dict[str, Any], stop_ids: frozenset[int]) -> None:
        try:
            grammar = LLMatcher.grammar_from_json_schema(
                schema, {"coerce_one_of": True}, {"whitespace_pattern": _WHITESPACE}
            )
        except ValueError as error:
            raise _refusal(str(error)) from None
        self._matcher = LLMatcher(tokens.tokenizer, grammar, log_level=0)
        self._eos = tokens.eos_token_id
        self._stop_ids = list(stop_ids)
        self.allowed()

    def allowed(self) -> NDArray[np.bool]:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        if self._matcher.is_error():
            raise _refusal(self._matcher.get_error())
        allowed[self._eos] = False
        allowed[self._stop_ids] |= self._matcher.is_accepting()
        return allowed

    def advance(self, id: int) -> None:
        self._matcher.consume_token(id)


def _refusal(cause: str) -> BadRequest:
    return BadRequest(f"The embedded engine cannot follow this JSON schema: {cause.splitlines()[0]}")
