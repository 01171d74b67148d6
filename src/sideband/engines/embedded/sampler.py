"""From logits to one id, with the fields meaning what they do in vLLM."""

import numpy as np
from numpy.typing import NDArray

from sideband.conversation import Sampling
from sideband.engines.embedded.decoder import Floats
from sideband.engines.engine import Job, Score
from sideband.errors import BadRequest


class Sampler:
    def __init__(self, job: Job, size: int) -> None:
        self._sampling = sampling = job.sampling
        self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)
        self._counts = np.zeros(size)  # of the output alone
        self._seen = np.zeros(size, bool)  # in the prompt too
        self._seen[job.prompt.list()] = True
        self._bias = np.zeros(size)
        for id, bias in (sampling.logit_bias or {}).items():
            if not 0 <= id < size:
                raise BadRequest(f"logit_bias names the id {id}, which this model lacks.", "logit_bias")
            self._bias[id] = bias
        # Not infinite, so that a schema which leaves only banned ids still gets its way.
        self._bias[list(job.banned_ids)] = -1e30

    def pick(self, logits: Floats, allowed: NDArray[np.bool] | None) -> int:
        sampling = self._sampling
        scores = logits + self._bias
        if repetition := sampling.repetition_penalty:
            scores[self._seen] *= np.where(scores[self._seen] > 0, 1 / repetition, repetition)
        if sampling.frequency_penalty or sampling.presence_penalty:
            scores -= (sampling.frequency_penalty or 0) * self._counts
            scores -= (sampling.presence_penalty or 0) * (self._counts > 0)
        if allowed is not None:
            scores[~allowed] = -np.inf
        if sampling.temperature is not None and sampling.temperature < 1e-5:
            id = int(scores.argmax())
        else:
            weights = _trim(np.exp((scores - scores.max()) / (sampling.temperature or 1)), sampling)
            id = int(self._random.choice(len(weights), p=weights / weights.sum()))
        self._counts[id] += 1
        self._seen[id] = True
        return id


def _trim(weights: NDArray[np.float64], sampling: Sampling) -> NDArray[np.float64]:
    """Apply min-p, top-k and top-p, in that order. The likeliest id has the weight 1 and always stays."""
    floor = min(sampling.min_p or 0, 1)
    top_k = max(sampling.top_k or 0, 0)
    if top_k or sampling.top_p not in (None, 1):
        ranked = np.sort(weights[weights >= floor])[::-1][: top_k or None]
        total = ranked.cumsum()
        floor = ranked[np.searchsorted(total, (1 if sampling.top_p is None else sampling.top_p) * total[-1])]
    return np.where(weights >= floor, weights, 0)


def score(logits: Floats, id: int, alternatives: int) -> Score:
    """Of the model's own distribution, before any sampling field or constraint."""
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    top = np.argsort(-logprobs, kind="stable")[:alternatives].tolist()
    return Score(float(logprobs[id]), [(other, float(logprobs[other])) for other in top])
