"""One reply, sampled in legs until it is acceptable.

One primitive does all the steering: continue from the prompt, a prefix of what was sampled, and some
forced ids. `take` runs for every read from the engine and only notices; `_decide` runs between legs.
"""

import time
from asyncio import Future
from collections.abc import Callable
from itertools import takewhile
from operator import eq
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from sideband.codec.ids import Ids
from sideband.codec.parser import Steer
from sideband.codec.prompt import Prompt
from sideband.conversation import Request, Sampling
from sideband.engines.engine import EngineInfo, Job, Score
from sideband.errors import MalformedReply
from sideband.events import Ending, Event, Reply, Usage, fold, new_handle
from sideband.fleet import Fleet, Route
from sideband.turn.judge import BROKEN_ANSWER, BROKEN_CALL, FORBIDDEN, MALFORMED, Judge
from sideband.turn.outlet import Outlet, Send
from sideband.turn.schemas import answer_schema
from sideband.turn.transcript import Transcript

MAX_RESAMPLES = 2
# Warm enough for a try to differ from the last one, even if the client asked for greedy sampling.
_RESAMPLE_TEMPERATURE = 0.7
# Why a leg ended: as the engine says, or at the thinking budget.
_Reason = Literal["stop", "length", "halted", "budget"]


class Client(Struct, frozen=True):
    """Where a streamed turn's events go."""

    send: Send
    backlog: Callable[[], Future[None] | None]
    hold_seconds: float | None


class Discarded(Struct, frozen=True):
    fault: str  # one of the phrases in `judge`
    detail: str
    ids: list[int]


class Turn:
    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        fleet: Fleet,
        engine: EngineInfo,
        route: Route,
        client: Client | None,
    ) -> None:
        self.route = route
        self.handle = new_handle()
        self.transcript = Transcript(prompt, request.logprobs is not None)
        self.usage = Usage(len(prompt))
        self.received = 0
        self.first_token_at: float | None = None
        self.discarded: list[Discarded] = []
        self.resamples = 0
        self.recoveries: list[str] = []

        conversation = prompt.conversation
        self._request, self._prompt, self._client = request, prompt, client
        self._fleet, self._engine = fleet, engine
        self._judge = Judge(request, conversation)
        send, hold_seconds = (client.send, client.hold_seconds) if client else (None, None)
        self._outlet = Outlet(self.handle, request.stop, send, hold_seconds)
        self._outlet.holds_answer = self._judge.must_call or conversation.answer_format is not None
        self._wants_tokens = request.token_ids or request.logprobs is not None
        self._tokens_sent = len(prompt.forced)
        self._thinking_budget = request.thinking_budget if prompt.phase != "answer" else None
        self._ended_reasoning = False
        self._may_redo_call = False  # the budget may end this leg in a call that the engine cannot resume
        self._restart: list[int] | None = None  # where every resample begins
        self._constrained = False
        # A constraint could not start in the middle of a prefilled answer, which is only checked.
        self._can_constrain = engine.constrains and conversation.answer_format and not conversation.prefill
        # Whether there is something to force as soon as reasoning is over.
        self._waiting = engine.forces_calls and self._judge.must_call
        self._waiting |= bool(self._can_constrain) and not self._judge.may_call

    async def run(self) -> tuple[Reply, list[Event]]:
        """The reply, and those of its events that the client has not been sent."""
        if self._waiting and self._prompt.phase == "answer":
            self._force()
        ending = None
        while ending is None:
            try:
                reason = await self._leg()
            finally:
                self._outlet.stop_timer()
            ending = self._decide(reason)
        outlet, transcript = self._outlet, self.transcript
        events = outlet.release(calls=ending == "calls")
        self.usage.output = self.received
        self.usage.reasoning = min(transcript.parser.reasoning_tokens, self.received)
        self.recoveries += transcript.parser.recoveries
        ending = "stop_string" if outlet.stop_string else ending
        reply = Reply(self.handle, fold(outlet.passed), ending, self.usage, outlet.stop_string)
        if self._wants_tokens:
            reply.tokens = transcript.tokens(len(self._prompt.forced))
            events.append(transcript.tokens(self._tokens_sent))
        return reply, events

    def replayable(self, reply: Reply) -> list[int] | None:
        """The ids without the stop id, if the turn ended by itself and the client got all of it."""
        ids = self.transcript.ids[: -1 if self.transcript.stopped else None]
        whole = reply.ending in ("stop", "calls") and not self._outlet.cut
        # An engine would bind a later image to a placeholder that the model happened to sample.
        confusing = self._engine.vision and not self._prompt.model.media_ids.isdisjoint(ids)
        return ids if whole and not confusing else None

    # The engine's side: `engines.engine.Listener`.

    def take(self, ids: list[int], scores: list[Score] | None) -> bool:
        if not self.received:
            self.first_token_at = time.monotonic()
        self.received += len(ids)
        transcript = self.transcript
        transcript.ids += ids
        events = transcript.parser.feed(ids)
        self._outlet.accept(events)
        if self._wants_tokens:
            self._pass_tokens(scores)
        phase = transcript.parser.phase
        if self._waiting:
            return phase in ("reasoning", "undecided")
        if phase == "calls":
            if not self._judge.watch(events):
                return False
            if not self._may_redo_call:
                self._outlet.call_goes_on()
        return self._outlet.stop_string is None

    def backlog(self) -> Future[None] | None:
        return self._client.backlog() if self._client else None

    def _pass_tokens(self, scores: list[Score] | None) -> None:
        """Stream the ids that no steering can take back."""
        self.transcript.score(scores)
        settled = self.transcript.parser.settled
        if self._client and not self._outlet.holds_answer and settled > self._tokens_sent:
            self._client.send([self.transcript.tokens(self._tokens_sent, settled)])
            self._tokens_sent = settled

    # A leg

    async def _leg(self) -> _Reason:
        room = (self._engine.context_length or 0) - self._prompt.base.count - len(self.transcript.ids)
        if self._request.max_tokens is not None:
            room = min(room, self._request.max_tokens - self.received)
        limit = room if self._thinking_budget is None else min(room, self._thinking_budget)
        self._thinking_budget = None
        self._may_redo_call = limit < room and not self._engine.forces_calls
        if limit < 1:
            return "length" if room < 1 else "budget"
        before = self.received
        finish = await self._fleet.generate(self._job(limit), self, self.route)
        if not before:
            self.usage = Usage(finish.prompt_tokens, finish.cached_tokens or 0)
        self.transcript.stopped = finish.reason == "stop" and self.received > before
        return "budget" if finish.reason == "length" and limit < room else finish.reason

    def _job(self, max_tokens: int) -> Job:
        prompt, model, ids = self._prompt, self._prompt.model, self.transcript.ids
        answer = prompt.conversation.answer_format
        bans_calls = self.resamples and not self._judge.may_call and not self._constrained
        return Job(
            Ids.join([prompt.base, Ids.of(ids)]) if ids else prompt.base,
            max_tokens,
            stop_ids=model.stop_ids | model.reasoning_stop_ids if self._waiting else model.stop_ids,
            sampling=self._sampling(),
            banned_ids=model.control_ids(model.format.parser.call_openers) if bans_calls else frozenset(),
            schema=answer_schema(answer) if answer and self._constrained else None,
            logprobs=self._request.logprobs,
            images=prompt.images,
        )

    def _sampling(self) -> Sampling:
        given = {name: value for name, value in asdict(self._request.sampling).items() if value is not None}
        sampling = replace(self._prompt.model.sampling, **given)
        # The first try under a constraint differs from the free one as it is.
        if self.resamples <= (self._constrained and self._judge.may_call):
            return sampling
        temperature = 1.0 if sampling.temperature is None else sampling.temperature
        return replace(
            sampling,
            temperature=max(temperature, _RESAMPLE_TEMPERATURE),
            top_k=0 if sampling.top_k == 1 else sampling.top_k,
            seed=None if sampling.seed is None else sampling.seed ^ (self.resamples << 8),
        )

    # Between legs

    def _decide(self, reason: _Reason) -> Ending | None:
        """The turn's ending, or None after steering it into another leg."""
        parser = self.transcript.parser
        if self._outlet.stop_string:
            return "stop_string"
        if self._judge.surplus or self._judge.malformed:
            return self._conclude()
        if reason == "length":
            self._outlet.accept(parser.finish("length"))
            return "length"
        may_reason = parser.phase == "reasoning" or (parser.phase == "undecided" and reason == "budget")
        if self._waiting:
            self._steer(parser.to_answer())
            self._force()
        elif may_reason and not self._ended_reasoning:
            self._ended_reasoning = True
            self.recoveries.append("thinking budget" if reason == "budget" else "stop inside reasoning")
            self._steer(parser.to_answer())
        elif reason == "budget":  # it was the answer that reached the limit, and that may go on
            resumes = parser.phase != "calls" or self._engine.forces_calls
            self._steer(parser.resume() if resumes else self._to_call())
        else:
            self._outlet.accept(self._watched(parser.finish("stop")))
            return self._conclude()
        return None

    def _conclude(self) -> Ending | None:
        judge, outlet = self._judge, self._outlet
        if judge.surplus:
            outlet.keep_calls(judge.calls)
        if fault := judge.fault(fold(outlet.events)):
            self._resample(fault)
            return None
        if judge.surplus:
            self.recoveries.append("surplus call dropped")
            self.transcript.steer(self.transcript.parser.to_end(judge.calls))
        return "calls" if judge.calls else "stop"

    def _resample(self, fault: str) -> None:
        transcript, outlet = self.transcript, self._outlet
        self.discarded.append(Discarded(fault, self._judge.malformed or "", list(transcript.ids)))
        client_saw_it = outlet.call_exposed or (fault == BROKEN_ANSWER and not outlet.holds_answer)
        if self.resamples == MAX_RESAMPLES or client_saw_it:
            raise MalformedReply(f"{fault}.")
        self.resamples += 1
        if self._restart is not None:
            keep = sum(takewhile(bool, map(eq, self._restart, transcript.ids)))
            self._steer(Steer(keep, self._restart[keep:]))
        elif fault in (MALFORMED, BROKEN_CALL):
            self._steer(self._to_call())
            self._judge.must_call = outlet.holds_answer = True  # a retry that makes no call has failed
        elif fault == FORBIDDEN:  # the client may have been sent the blank before it
            self._steer(transcript.parser.to_text())
        else:
            self._steer(transcript.parser.to_answer())
        self._restart = list(transcript.ids)
        self._constrained |= fault == BROKEN_ANSWER and bool(self._can_constrain)

    def _force(self) -> None:
        """Reasoning is over: open the required call, or the constrained answer."""
        self._waiting = False
        if self._judge.must_call:
            self._steer(self._to_call())
        else:
            self._constrained = True
            self._outlet.holds_answer = self._client is None  # unless it streams, it can be sampled again

    def _to_call(self) -> Steer:
        steer = self.transcript.parser.to_call(self._prompt.conversation.required_tool)
        return steer if self._engine.forces_calls else Steer(steer.keep, [])

    def _steer(self, steer: Steer) -> None:
        self._judge.reset()
        self._outlet.rewind(self._watched(self.transcript.steer(steer)))

    def _watched(self, events: list[Event]) -> list[Event]:
        if self.transcript.parser.phase == "calls":
            self._judge.watch(events)
        return events
