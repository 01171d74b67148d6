"""The ids of a reply, and the way back from an offset in the scanned text to a place among them."""

import re
from bisect import bisect_left, bisect_right
from codecs import utf_8_decode
from itertools import accumulate

from sideband.codec.scanner import MARKS, scanned
from sideband.codec.vocabulary import Vocabulary

_MARK = re.compile(f"([{''.join(MARKS)}])")


class Pieces(dict[int, str]):
    """Maps an id to what the scanner sees of it, filled on first use."""

    def __init__(self, vocabulary: Vocabulary, marks: dict[int, str]) -> None:
        super().__init__(marks)
        self.vocabulary = vocabulary
        self.id_of = {mark: id for id, mark in marks.items()}

    def __missing__(self, id: int) -> str:
        if piece := self.vocabulary[id].decode("latin-1"):
            self[id] = piece
        return piece

    def encode(self, text: str) -> list[int]:
        """The ids of scanned text."""
        ids = []
        for part in filter(None, _MARK.split(text)):
            if part in MARKS:
                ids.append(self.id_of[part])
            else:
                ids += self.vocabulary.encode(part.encode("latin-1").decode(errors="replace"))
        return ids


class Tape:
    def __init__(self, pieces: Pieces) -> None:
        self.ids: list[int] = []
        self._pieces = pieces
        self._offsets = [0]  # where each id starts, and the last ends; extended only when asked for
        self._last_before = 0, 0

    def reaching(self, offset: int) -> int:
        """How many ids start before `offset`."""
        return bisect_left(self._measure(), offset)

    def before(self, offset: int) -> int:
        """How many ids can be kept, cutting between characters and no later than `offset`."""
        count = limit = bisect_right(self._measure(), offset) - 1
        last_limit, last_count = self._last_before
        while self._unfinished(count):
            count = last_count if count == last_limit else count - 1  # never walk the same ids twice
        self._last_before = limit, count
        return count

    def last_character_end(self) -> int:
        return self._measure()[-1] - self._unfinished(len(self.ids))

    def splice(self, cut: int, layout: str, opener: tuple[str, ...] = ("",)) -> tuple[int, list[int]]:
        """Spell the reply up to `cut`, `layout` and `opener`: how many ids to keep, and which to add.

        Ids past the cut are kept as long as they spell the layout. Each part of the opener after the first
        is encoded by itself.
        """
        keep = self.before(cut)
        start = self._offsets[keep]
        straddling = "".join([self._pieces[id] for id in self.ids[keep : self.reaching(cut)]])
        wanted = straddling[: cut - start] + layout
        for index in range(keep, len(self.ids)):
            if not wanted.startswith(self._pieces[self.ids[index]], self._offsets[index] - start):
                break
            if not self._unfinished(index + 1):
                keep = index + 1
        first, *rest = map(scanned, opener)
        parts = [wanted[self._offsets[keep] - start :] + first, *rest]
        return keep, [id for part in parts for id in self._pieces.encode(part)]

    def _measure(self) -> list[int]:
        lengths = map(len, map(self._pieces.__getitem__, self.ids[len(self._offsets) - 1 :]))
        self._offsets += accumulate(lengths, initial=self._offsets.pop())
        return self._offsets

    def _unfinished(self, count: int) -> int:
        """How many bytes of an incomplete character the first `count` ids end with."""
        tail = b"".join([self._pieces.vocabulary[id] for id in self.ids[max(count - 3, 0) : count]])
        return len(tail) - utf_8_decode(tail, "replace", False)[1]
