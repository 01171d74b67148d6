"""The ids of one reply so far, sampled and forced, with their logprobs and their parser."""

from sideband.codec.parser import Steer
from sideband.codec.prompt import Prompt
from sideband.engines.engine import Score
from sideband.events import Event, Logprob, Tokens

_FORCED = Score(0.0, [])


class Transcript:
    def __init__(self, prompt: Prompt, scored: bool) -> None:
        self._prompt = prompt
        self.ids: list[int] = []
        self.scores: list[Score] | None = [] if scored else None
        self.parser = prompt.new_parser()
        self.stopped = False  # whether the last id is the one that the engine stopped at

    def score(self, scores: list[Score] | None) -> None:
        """Add the scores of the ids that were added last."""
        if self.scores is not None:
            self.scores += scores or [_FORCED] * (len(self.ids) - len(self.scores))

    def steer(self, steer: Steer) -> list[Event]:
        """Continue from chosen ids. Returns the events of the whole reply as it now stands."""
        self.ids[steer.keep :] = steer.forced
        self.stopped = False
        if self.scores is not None:
            self.scores[steer.keep :] = [_FORCED] * len(steer.forced)
        self.parser = self._prompt.new_parser()
        return self.parser.feed(self.ids)

    def tokens(self, start: int, end: int | None = None) -> Tokens:
        ids = self.ids[start:end]
        if self.scores is None:
            return Tokens(ids, None)
        return Tokens(ids, list(map(self._logprob, ids, self.scores[start:end])))

    def _logprob(self, id: int, score: Score) -> Logprob:
        top = [Logprob(self._bytes(other), logprob) for other, logprob in score.top]
        return Logprob(self._bytes(id), score.logprob, top)

    def _bytes(self, id: int) -> bytes:
        """A control token has no text, here as in the reply."""
        vocabulary = self._prompt.model.vocabulary
        return b"" if id in vocabulary.spellings else vocabulary[id]
