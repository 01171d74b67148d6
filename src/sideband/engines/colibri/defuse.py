"""Keeping text from becoming control tokens in an engine that tokenises the prompt itself.

A zero-width space goes after the first character of each control token's spelling, and comes out of the reply
again. A spelling that has such spaces there already gets one more, so this is exactly reversible. NUL, which
the wire cannot carry, is written as a backslash, that space and a zero.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

_MARK = "\u200b".encode()
_ANY_MARKS = b"(?:%s)*" % _MARK
_RUN = re.compile(_MARK + _ANY_MARKS)
_NUL = b"\\%s0" % _MARK


class Defuser:
    def __init__(self, spellings: Iterable[str]) -> None:
        # The form that stands for NUL is treated as one more spelling.
        parts = [(spelling[0].encode(), spelling[1:].encode()) for spelling in spellings] + [
            (b"\\", _MARK + b"0")
        ]
        rests = defaultdict(list)
        for first, rest in parts:
            rests[re.escape(first)].append(rest)
        ahead = {first: b"(?=%s%s)" % (_ANY_MARKS, _any_of(group)) for first, group in rests.items()}
        self._spelling = re.compile(b"|".join([first + rest for first, rest in ahead.items()]))
        self._defused = re.compile(
            b"|".join([re.escape(_NUL), *[first + _MARK + rest for first, rest in ahead.items()]])
        )
        self._first_byte = re.compile(b"[%s]" % re.escape(bytes({first[0] for first, _ in parts})))
        forms = [first + _MARK + tail for first, rest in parts for tail in (rest.removeprefix(_MARK), _MARK)]
        self._beginnings = {form[:end] for form in forms for end in range(1, len(form))}

    def defuse(self, text: bytes) -> bytes:
        return self._spelling.sub(lambda match: match[0] + _MARK, text).replace(b"\0", _NUL)

    def restore(self, text: bytes) -> bytes:
        return self._defused.sub(lambda match: b"\0" if match[0] == _NUL else match[0][: -len(_MARK)], text)

    def settled(self, text: bytes) -> int:
        """The length of the part before any tail that could still become a defused spelling."""
        starts = (match.start() for match in self._first_byte.finditer(text))
        return next(
            (start for start in starts if _RUN.sub(_MARK, text[start:]) in self._beginnings), len(text)
        )


class Restorer:
    """Restores a stream of frames. Frames that need no change stay whole, so that each stays one token."""

    def __init__(self, defuser: Defuser) -> None:
        self._defuser = defuser
        self._held: list[bytes] = []

    def feed(self, frame: bytes) -> list[bytes]:
        self._held.append(frame)
        text = b"".join(self._held)
        restored = self._defuser.restore(text)
        settled = self._defuser.settled(restored)
        if restored != text:
            self._held = [restored[:settled], restored[settled:]]
        ready = []
        while self._held and (settled := settled - len(self._held[0])) >= 0:
            ready.append(self._held.pop(0))
        return ready

    def flush(self) -> list[bytes]:
        held, self._held = self._held, []
        return held


def _any_of(texts: list[bytes]) -> bytes:
    """Grouped by first byte, so that a thousand spellings are not tried at every `<`."""
    groups = defaultdict(list)
    for text in texts:
        groups[re.escape(text[:1])].append(re.escape(text[1:]))
    return b"(?:%s)" % b"|".join([b"%s(?:%s)" % (first, b"|".join(rests)) for first, rests in groups.items()])
