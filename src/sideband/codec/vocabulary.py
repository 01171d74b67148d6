"""A model's tokens: text to ordinary ids, and ids to bytes."""

import re
from pathlib import Path
from typing import Any

import fastokens

from sideband.errors import SetupError

# Kimi's split pattern stands in none of its data files.
_KIMI_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)

# Byte-level vocabularies spell each byte as one printable character.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {byte: byte for byte in _PRINTABLE} | {
    256 + n: byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_CHARACTER_OF = {byte: character for character, byte in _BYTE_OF.items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# A run of one kind of character is one word to a tokenizer, which spends some 200 bytes on each byte of it
# and may overflow its regex's stack. No real text fills a window with one, so the cut changes no real prompt.
_WINDOW = 400_000
_ONE_KIND = re.compile(r"[\W_]++|\d++|[^\s\d!-/:-@\[-`{-~]++")


class Vocabulary(dict[int, bytes]):
    """Maps an id to its bytes, filled on first use. An added token maps to its spelling.

    Every added token counts as a control token, since the `special` flag cannot be trusted.
    """

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, tokenizer: fastokens.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._byte_level = tokenizer.token_to_id("Ġ") is not None and tokenizer.token_to_id("<0x20>") is None
        self.controls: dict[str, int] = {token["content"]: token["id"] for token in tokenizer.added_tokens()}
        self.spellings = {id: spelling for spelling, id in self.controls.items()}
        self.size: int = max(tokenizer.vocab_size, max(self.spellings, default=0) + 1)

    @property
    def fingerprint(self) -> bytes:
        """The control tokens and a spread of the others: enough to tell vocabularies apart, and quick."""
        return repr((sorted(self.spellings.items()), [self[id] for id in range(0, self.size, 101)])).encode()

    @classmethod
    def load(cls, folder: Path, tokenizer_config: dict[str, Any]) -> "Vocabulary":
        try:
            if (ranks := folder / "tiktoken.model").exists() and not (folder / "tokenizer.json").exists():
                added = tokenizer_config.get("added_tokens_decoder", {})
                controls = {token["content"]: int(id) for id, token in added.items()}
                return cls(fastokens.Tokenizer.from_tiktoken(str(ranks), _KIMI_PATTERN, controls))
            return cls(fastokens.Tokenizer.from_file(str(folder / "tokenizer.json")))
        except (ValueError, OSError) as error:
            raise SetupError(f"cannot read the tokenizer in {folder}: {error}") from None

    def encode(self, text: str) -> list[int]:
        """Ordinary ids only, whatever the text spells."""
        ids: list[int] = []
        start = 0
        for end in range(_WINDOW, len(text), _WINDOW):
            if _ONE_KIND.fullmatch(text, end - _WINDOW, end):
                ids += self._tokenizer.encode_ordinary(text[start:end]).ids
                start = end
        rest = self._tokenizer.encode_ordinary(text[start:]).ids
        return ids + rest if ids else rest

    def encode_trusted(self, text: str) -> list[int]:
        """As the vendor encodes a whole prompt: a control token's spelling becomes that token."""
        return self._tokenizer.encode(text).ids

    def decode(self, ids: list[int]) -> str:
        return b"".join([self[id] for id in ids]).decode(errors="replace")

    def ordinary_id(self, data: bytes) -> int | None:
        """The ordinary token that is exactly these bytes."""
        if self._byte_level:
            spellings = [data.decode("latin-1").translate(_CHARACTER_OF)]
        else:
            spellings = [data.decode(errors="replace").replace(" ", "▁"), f"<0x{data.hex().upper()}>"]
        found = map(self._tokenizer.token_to_id, spellings)
        return next((id for id in found if id is not None and id not in self.spellings), None)

    def __missing__(self, id: int) -> bytes:
        if not 0 <= id < self.size:
            return b""  # embedding tables are padded past the vocabulary
        token = self._tokenizer.id_to_token(id) or ""
        if id in self.spellings:
            data = self.spellings[id].encode()
        elif self._byte_level:
            data = token.translate(_BYTE_OF).encode("latin-1", errors="replace")
        elif byte := _BYTE_TOKEN.fullmatch(token):
            data = bytes.fromhex(byte[1])
        else:
            data = token.replace("▁", " ").encode()
        self[id] = data
        return data
