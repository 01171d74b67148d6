"""A guess at which replicas hold which prefixes, from the prompts that this gateway has sent.

A prompt is sampled at marks that lie an eighth further on each time, so the work hardly grows with its
length. Prompts that differ only between the samples look alike, which can cost a cache miss and no more.
"""

import bisect
from collections import deque

from sideband.cache import MIB, Cache

_SAMPLE_BYTES = 512
_MAX_ENDS = 256
_MARKS = [_SAMPLE_BYTES]
while _MARKS[-1] < 1 << 30:
    _MARKS.append(_MARKS[-1] + max(_SAMPLE_BYTES, _MARKS[-1] // 8))

_End = tuple[int, bytes, int]  # a prompt's length, its last bytes, and the replica that it went to


class Prefixes:
    """Replicas are known by their number."""

    def __init__(self, max_bytes: int = 8 * MIB) -> None:
        # By a mark's key: a bit for each replica that was sent it, and the prompts that end before the next.
        self._holders: Cache[int, int] = Cache(max_bytes)
        self._ends: Cache[int, deque[_End]] = Cache(max_bytes)

    @staticmethod
    def keys(text: bytes) -> list[int]:
        """One for the start and one for each mark, which stands for all the samples up to it."""
        key = 0
        marks = _MARKS[: bisect.bisect(_MARKS, len(text))]
        return [key] + [key := hash((key, text[mark - _SAMPLE_BYTES : mark])) for mark in marks]

    def continued(self, text: bytes, keys: list[int]) -> int | None:
        """The replica of the longest earlier prompt that this one starts with, whole."""
        for key in reversed(keys):
            ends = self._ends.get(key)
            if ends and (found := [end for end in ends if text.endswith(end[1], 0, end[0])]):
                return max(reversed(found), key=lambda end: end[0])[2]
            if self._holders.get(key):
                break  # a prompt that ended before this mark has been outgrown
        return None

    def longest(self, keys: list[int], among: int) -> int:
        """Of these replicas, as bits, those that hold the most. What they all hold favours none."""
        for key in reversed(keys):
            if holders := (self._holders.get(key) or 0) & among:
                return holders
        return among

    def record(self, text: bytes, keys: list[int], replica: int) -> None:
        bit = 1 << replica
        for key in reversed(keys[1:]):  # the shortest, which the most prompts share, are forgotten last
            holders = self._holders.get(key) or 0
            if not holders & bit:
                self._holders.put(key, holders | bit, 0)
        ends = self._ends.get(keys[-1]) or deque(maxlen=_MAX_ENDS)
        ends.append((len(text), text[-_SAMPLE_BYTES:], replica))
        self._ends.put(keys[-1], ends, (len(ends) + 1) * (_SAMPLE_BYTES + 128))
