"""Spells a short stretch of a long run of ids, without decoding the rest."""

import codecs
from collections.abc import Sequence
from itertools import accumulate, pairwise

from msgspec import Struct

from sideband.codec.ids import Ids
from sideband.codec.vocabulary import Vocabulary
from sideband.events import HANDLE

# So many ids are read past both ends of a stretch, since a character or a handle can lie across one.
MARGIN = 32
_SCAN_BYTES = 1 << 14
_MAX_ID_BYTES = 11


class Token(Struct, array_like=True):
    id: int | None  # None in a handle
    text: str  # a character that is split belongs to the token that completes it
    control: bool


def hide_handles(text: str) -> str:
    """A handle opens a reply's record. Clients quote call ids in their text, and templates may print them."""
    return HANDLE.sub(lambda match: "•" * len(match[0]), text)


def stretch(vocabulary: Vocabulary, runs: Sequence[Ids], start: int, end: int) -> list[Token]:
    """The tokens from `start` to `end` of the runs, laid end to end."""
    first = max(0, start - MARGIN)
    return _spell(vocabulary, read(runs, first, end + MARGIN))[start - first : end - first]


def read(runs: Sequence[Ids], start: int, end: int) -> list[int]:
    ids: list[int] = []
    for run in runs:
        if start < run.count and end > 0:
            ids += _cut(run.text, max(start, 0), min(end, run.count))
        start, end = start - run.count, end - run.count
    return ids


def _cut(text: bytes, start: int, end: int) -> list[int]:
    at, count = 0, end - start
    while (commas := text.count(b",", at, at + _SCAN_BYTES)) < start:
        at, start = at + _SCAN_BYTES, start - commas
    near = text[at : at + _SCAN_BYTES + count * _MAX_ID_BYTES]
    return list(map(int, near.split(b",")[start : start + count]))


def _spell(vocabulary: Vocabulary, ids: list[int]) -> list[Token]:
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    controls = [id in vocabulary.spellings for id in ids]
    # No character goes on past a control token, or past the end.
    texts = list(map(decode, map(vocabulary.__getitem__, ids), [*controls[1:], True]))
    whole = hide_handles("".join(texts))
    shown = [whole[start:end] for start, end in pairwise(accumulate(map(len, texts), initial=0))]
    return [
        Token(id if safe == text else None, safe, control)
        for id, text, safe, control in zip(ids, texts, shown, controls, strict=True)
    ]
