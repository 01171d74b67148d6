"""One reply, sampled in legs until it is acceptable.

One primitive does all the steering: continue from the prompt, a prefix of what was sampled, and some
forced ids. `take` runs for every read from the engine and only notices; `_decide` runs between legs.
"""

import time
from asyncio import Future
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import asdict, replace

from sideband.codec.ids import Ids
from sideband.codec.parser import Steer
from sideband.codec.prompt import Prompt
from sideband.conversation import Call, Request, Sampling
from sideband.engines.engine import EngineInfo, Job, Score
from sideband.errors import MalformedReply
from sideband.events import CallEnd, CallStart, Ending, Event, Malformed, Reply, Text, Usage, fold
from sideband.fleet import Fleet, Route
from sideband.turn import checks
from sideband.turn.outlet import Outlet, Send
from sideband.turn.transcript import Transcript

MAX_RESAMPLES = 2
# Warm enough for a try to differ from the last one, even if the client asked for greedy sampling.
_RESAMPLE_TEMPERATURE = 0.7
_MALFORMED = "malformed tool call"
_BROKEN_CALL = "tool call that breaks its schema"
_FORBIDDEN = "tool call where none is allowed"
_NO_CALL = "missing tool call"
_BROKEN_ANSWER = "answer that breaks its schema"


class Client(Struct, frozen=True):
    """Where a streamed turn's events go."""

    send: Send
    backlog: Callable[[], Future[None] | None]
    hold_seconds: float | None


class Discarded(Struct, frozen=True):
    fault: str  # one of a few fixed phrases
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
        handle: str,
        client: Client | None,
    ) -> None:
        self.route = route
        self.handle = handle
        self.transcript = Transcript(prompt, request.logprobs is not None)
        self.discarded: list[Discarded] = []
        self.recoveries: list[str] = []
        self.received = 0
        self.first_token_at: float | None = None
        self.usage = Usage(len(prompt))
        self.resamples = 0
        self.stop_id: int | None = None
        self._request, self._prompt, self._fleet, self._engine = request, prompt, fleet, engine
        self._client = client
        self._outlet = Outlet(handle, request.stop, client and client.send, client and client.hold_seconds)

        conversation = self._conversation = prompt.conversation
        may_call = conversation.choice != "none" and bool(conversation.tools_by_name)
        one_call = conversation.required_tool or not request.parallel_calls
        self._max_calls = 0 if not may_call else 1 if one_call else None
        self._must_call = conversation.choice == "required"
        self._thinking_budget = request.thinking_budget if prompt.phase != "answer" else None
        self._reasoning_was_ended = False
        self._constrained = False
        self._restart: list[int] | None = None  # where every resample begins
        self._tokens_sent = 0
        self._wants_tokens = request.token_ids or request.logprobs is not None
        # What `take` has noticed in this try.
        self._fault: Malformed | None = None
        self._calls_ended = 0
        self._too_many_calls = False

        # A continued answer is judged whole, but a constraint could not start in its middle.
        self._can_constrain = engine.constrains and not conversation.prefill
        forces_json = conversation.answer_format is not None and not may_call and self._can_constrain
        # Whether there is something to force as soon as reasoning is over.
        self._waiting = (self._must_call and engine.forces_calls) or forces_json
        self._outlet.holds_answer = self._must_call or conversation.answer_format is not None
        if self._waiting and prompt.phase == "answer":
            self._force()
            self._tokens_sent = len(prompt.forced)

    async def run(self) -> tuple[Reply, list[Event]]:
        """The reply, and those of its events that the client has not been sent."""
        ending = None
        try:
            while ending is None:
                ending = self._decide(await self._leg())
        finally:
            self._outlet.stop_timer()
        events = self._outlet.release(calls=ending == "calls")
        if self._outlet.stop_string:
            ending = "stop_string"
        usage = self.usage
        usage.output, usage.reasoning = (
            self.received,
            min(self.transcript.parser.reasoning_tokens, self.received),
        )
        self.recoveries += self.transcript.parser.recoveries
        reply = Reply(self.handle, fold(self._outlet.passed), ending, usage, self._outlet.stop_string)
        if self._wants_tokens:
            reply.tokens = self.transcript.tokens(len(self._prompt.forced))
            events.append(self.transcript.tokens(self._tokens_sent))
        return reply, events

    def replayable(self, reply: Reply) -> list[int] | None:
        """The ids without the stop id, if the turn ended by itself and the client got all of it."""
        if reply.ending not in ("stop", "calls") or self._outlet.cut:
            return None
        ids = self.transcript.ids
        return ids[:-1] if ids and ids[-1] == self.stop_id else ids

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
            self._report_tokens(scores)
        phase = transcript.parser.phase
        if self._waiting:
            return phase == "reasoning" or phase == "undecided"
        if phase == "calls":
            if not self._calls_are_good(events):
                return False
            self._outlet.call_goes_on()
        return self._outlet.stop_string is None

    def backlog(self) -> Future[None] | None:
        return self._client.backlog() if self._client else None

    def _calls_are_good(self, events: list[Event]) -> bool:
        for event in events:
            if isinstance(event, CallEnd):
                self._calls_ended += 1
            elif isinstance(event, CallStart | Malformed):
                if self._calls_ended == self._max_calls:
                    self._too_many_calls = True
                elif isinstance(event, Malformed):
                    self._fault = event
                elif self._conversation.required_tool not in (None, event.name):
                    self._fault = Malformed("not the required tool")
                if self._too_many_calls or self._fault:
                    break
        self._too_many_calls |= self._max_calls == 0
        return not self._too_many_calls and self._fault is None

    def _report_tokens(self, scores: list[Score] | None) -> None:
        transcript = self.transcript
        if transcript.scores is not None:
            transcript.scores += scores or [Score(0.0, [])] * (len(transcript.ids) - len(transcript.scores))
        if self._client and not self._outlet.holds_answer and transcript.parser.settled > self._tokens_sent:
            start, self._tokens_sent = self._tokens_sent, transcript.parser.settled
            self._client.send([transcript.tokens(start, self._tokens_sent)])

    # Legs, and what to do after each.

    async def _leg(self) -> str:
        """Sample on from the transcript. Returns why the engine ended, or `budget` for the thinking budget."""
        prompt, ids, model = self._prompt, self.transcript.ids, self._prompt.model
        room = (self._engine.context_length or 1 << 30) - prompt.base.count - len(ids)
        if self._request.max_tokens is not None:
            room = min(room, self._request.max_tokens - self.received)
        limit = room if self._thinking_budget is None else min(room, self._thinking_budget)
        self._thinking_budget = None
        if limit < 1:
            return "length" if room < 1 else "budget"
        parser, answer = self.transcript.parser, self._conversation.answer_format
        bans_calls = self._max_calls == 0 and self.discarded and not self._constrained
        job = Job(
            prompt=Ids.join([prompt.base, Ids.of(ids)]) if ids else prompt.base,
            max_tokens=limit,
            stop_ids=model.stop_ids | model.reasoning_stop_ids if self._waiting else model.stop_ids,
            sampling=self._sampling(),
            banned_ids=model.control_ids(parser.call_openers) if bans_calls else frozenset(),
            schema=checks.answer_schema(answer) if answer and self._constrained else None,
            logprobs=self._request.logprobs,
            images=prompt.images,
        )
        before = self.received
        finish = await self._fleet.generate(job, self, self.route)
        self._outlet.stop_timer()
        if not before:
            self.usage = Usage(finish.prompt_tokens, finish.cached_tokens or 0)
        self.stop_id = ids[-1] if finish.reason == "stop" and self.received > before else None
        at_budget = finish.reason == "length" and self.received - before == limit < room
        return "budget" if at_budget else finish.reason

    def _sampling(self) -> Sampling:
        given = {name: value for name, value in asdict(self._request.sampling).items() if value is not None}
        sampling = replace(self._prompt.model.sampling, **given)
        if not self.discarded or (self._constrained and len(self.discarded) == 1):
            return sampling
        return replace(
            sampling,
            temperature=(sampling.temperature is not None
            and max(sampling.temperature, _RESAMPLE_TEMPERATURE))
            or None,
            top_k=0 if sampling.top_k == 1 else sampling.top_k,
            seed=None if sampling.seed is None else sampling.seed ^ (len(self.discarded) << 8),
        )

    def _decide(self, reason: str) -> Ending | None:
        """The turn's ending, or None after steering it into another leg."""
        parser = self.transcript.parser
        if self._outlet.stop_string:
            return "stop_string"
        if self._too_many_calls or self._fault:
            return self._judge()
        if reason == "length":
            self._outlet.accept(parser.finish("length"))
            return "length"
        if self._waiting:
            self._force()
        elif parser.phase == "reasoning" and not self._reasoning_was_ended:
            self._reasoning_was_ended = True
            self.recoveries.append("thinking budget" if reason == "budget" else "stop inside reasoning")
            self._steer(parser.to_answer())
        elif reason == "budget":
            self._steer(
                self._to_call()
                if parser.phase == "calls" and not self._engine.forces_calls
                else parser.resume()
            )
        else:
            events = parser.finish("stop")
            self._outlet.accept(events)
            if parser.phase == "calls":
                self._calls_are_good(events)
            return self._judge()
        return None

    def _judge(self) -> Ending | None:
        outlet = self._outlet
        if self._too_many_calls:
            outlet.keep_calls(self._calls_ended)
        elif self._fault:
            return self._resample(_MALFORMED, self._fault.reason)
        blocks = (
            fold(outlet.passed + outlet.held)
            if outlet.held or self._too_many_calls or self._must_call or self._conversation.answer_format
            else []
        )
        calls = [block for block in blocks if isinstance(block, Call)]
        if self._too_many_calls:
            if not calls and not any(isinstance(block, Text) and block.text.strip() for block in blocks):
                return self._resample(_FORBIDDEN)
            self.recoveries.append("surplus call dropped")
        if checks.broken_call(self._conversation, calls):
            return self._resample(_BROKEN_CALL)
        if not calls and self._must_call:
            return self._resample(_NO_CALL)
        if not calls and checks.broken_answer(self._conversation, self._prefilled() + blocks):
            return self._resample(_BROKEN_ANSWER)
        if self._too_many_calls:
            self.transcript.steer(self.transcript.parser.to_end(len(calls)))
        return "calls" if calls else "stop"

    def _prefilled(self) -> list[Text]:
        return [Text(self._conversation.messages[-1].text)] if self._conversation.prefill else []

    def _resample(self, fault: str, detail: str = "") -> None:
        transcript, outlet = self.transcript, self._outlet
        self.discarded.append(Discarded(fault, detail, list(transcript.ids)))
        answer_seen = fault == _BROKEN_ANSWER and not outlet.holds_answer
        if self.resamples == MAX_RESAMPLES or outlet.call_exposed or answer_seen:
            raise MalformedReply(f"{fault}.")
        self.resamples += 1
        if self._restart is not None:
            keep = len(self._restart) if transcript.ids[: len(self._restart)] == self._restart else 0
            self._steer(Steer(keep, self._restart[keep:]))
        elif fault in (_MALFORMED, _BROKEN_CALL):
            self._steer(self._to_call())
            self._must_call = outlet.holds_answer = True
        else:
            self._steer(transcript.parser.to_answer())
        self._restart = list(transcript.ids)
        if fault == _BROKEN_ANSWER:
            self._constrained = self._can_constrain

    def _force(self) -> None:
        """End reasoning, then open the required call or the constrained answer."""
        self._waiting = False
        if self.received or self._prompt.phase != "answer":
            self._steer(self.transcript.parser.to_answer())
        if self._must_call:
            self._steer(self._to_call())
        else:
            self._constrained = True
            self._outlet.holds_answer = self._client is None  # with no stream, it can still be sampled again

    def _to_call(self) -> Steer:
        steer = self.transcript.parser.to_call(self._conversation.required_tool)
        return steer if self._engine.forces_calls else Steer(steer.keep, [])

    def _steer(self, steer: Steer) -> None:
        self._fault, self._calls_ended, self._too_many_calls = None, 0, False
        events = self.transcript.steer(steer)
        self._outlet.rewind(events)
        if self.transcript.parser.phase == "calls":
            self._calls_are_good(events)
