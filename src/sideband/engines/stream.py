"""What every HTTP engine's stream has in common: bytes in, ids out, and no I/O."""

import re
from abc import ABC, abstractmethod
from typing import Literal

import msgspec
from msgspec import Struct

from sideband.engines.engine import Finish, Job, Listener, Score
from sideband.engines.http import MAX_BYTES
from sideband.errors import EngineError

# OpenAI's value for a logprob that JSON cannot carry, or that is not known.
NO_LOGPROB = -9999.0

# The JSON of each event in a block of lines. No engine spreads an event over several lines.
payloads = re.compile(rb"\ndata: ?+(?!\[DONE])(\S.*)").findall


class Problem(Struct):
    message: str = ""
    code: int | str | None = None


class Refusal(Exception):
    """An engine's error in its own words, which are not yet fit to show."""

    def __init__(self, problem: Problem | str) -> None:
        problem = Problem(problem) if isinstance(problem, str) else problem
        self.status = problem.code if isinstance(problem.code, int) else 500
        self.words = problem.message


class Stream(ABC):
    """One job's reply. An adapter decodes the events; the rules of `Listener` are kept here."""

    def __init__(self, job: Job, listener: Listener) -> None:
        self.job = job
        self.backlog = listener.backlog
        self.over = False
        # What the engine has said so far.
        self.reason: Literal["stop", "length"] | None = None
        self.prompt_tokens = job.prompt.count
        self.cached_tokens: int | None = None
        self._take = listener.take
        self._stopped = self._halted = False
        self._line = bytearray(b"\n")

    @abstractmethod
    def read(self, block: bytes) -> tuple[list[int], list[Score] | None]:
        """The new ids in some whole lines, each of which follows a newline. Raises `Refusal`."""

    def runs_past(self, stop_id: int) -> bool:
        """Whether to hang up at this stop id at once, with nothing left to learn from the engine."""
        return False

    def feed(self, data: bytes) -> bool:
        end = data.rfind(b"\n")
        if end < 0:
            self._line += data
            if len(self._line) > MAX_BYTES:
                raise EngineError("the engine sent an event that is too large")
            return True
        block = b"".join((self._line, data[:end]))
        self._line[:] = data[end:]
        try:
            ids, scores = self.read(block)
            if scores is not None and len(scores) != len(ids):
                raise ValueError
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise EngineError("the engine sent an event that cannot be read") from None
        wanted = not ids or (not self.over and self._give(ids, scores))
        if self.reason:
            self.over = True  # the engine has ended by itself, so the connection can be kept
            return True
        return wanted

    def finish(self) -> Finish:
        reason: Literal["stop", "length", "halted"] | None
        reason = "halted" if self._halted else "stop" if self._stopped else self.reason
        if reason is None:
            raise EngineError("the engine's stream ended before the reply did")
        return Finish(reason, self.prompt_tokens, self.cached_tokens)

    def _give(self, ids: list[int], scores: list[Score] | None) -> bool:
        """Returns whether to read on."""
        stop_ids = self.job.stop_ids
        if stop_ids.isdisjoint(ids):
            self._halted = not self._take(ids, scores)
            return not self._halted
        count = next(n for n, id in enumerate(ids, 1) if id in stop_ids)
        self.over = self._stopped = True
        self._halted = not self._take(ids[:count], scores and scores[:count])
        return count == len(ids) and not self.runs_past(ids[-1])
