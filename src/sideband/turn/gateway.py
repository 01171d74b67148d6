"""A request's way from its conversation to its reply: recall, render, sample, remember."""

import asyncio
from hashlib import sha256

from msgspec import Struct
from msgspec.structs import replace

from sideband.codec.assembler import Assembler
from sideband.codec.prompt import Prompt
from sideband.conversation import Request
from sideband.engines.engine import EngineInfo
from sideband.errors import ContextOverflow
from sideband.events import Event, Reply
from sideband.fleet import Fleet, Route
from sideband.store.store import Store
from sideband.turn import prefix, schemas
from sideband.turn.failed_tries import FailedTries
from sideband.turn.live import LiveTurns
from sideband.turn.records import Records
from sideband.turn.replay import Replay, as_message, earlier_messages
from sideband.turn.turn import Client, Turn

# Above this much new text, rendering leaves the event loop, so that other streams keep flowing.
_INLINE_BYTES = 200_000


class Prepared(Struct, frozen=True):
    request: Request
    scope: bytes
    prompt: Prompt
    prefix: prefix.Prefix
    replica: str | None  # the one that served the conversation's last turn


class Gateway:
    def __init__(self, assembler: Assembler, fleet: Fleet, engine: EngineInfo, store: Store) -> None:
        self.model = assembler.model
        self.assembler = assembler
        self.fleet = fleet
        self.engine = engine
        self.context_length = engine.context_length or 0
        self.store = store
        self._records = Records(store)
        self._replay = Replay(self._records)
        self._failed_tries = FailedTries(self._records)
        self._live = LiveTurns()

    async def prepare(self, request: Request, owner: str, chained: bool = False) -> Prepared:
        """Render the prompt. `owner` stands for the API key; nothing is shared between owners."""
        scope = sha256(self.model.fingerprint + owner.encode()).digest()
        conversation = self._live.complete(scope, request.conversation, chained)
        conversation = await self._failed_tries.remove(scope, conversation)
        draft = self.assembler.draft(conversation, scope)
        recalled = await self._replay.recall(scope, draft)
        if draft.new_bytes > _INLINE_BYTES:
            prompt = await asyncio.to_thread(self.assembler.build, draft, recalled.sampled)
        else:
            prompt = self.assembler.build(draft, recalled.sampled)
        if not self.engine.forces_calls:
            prompt.forced = []
        last, outline = recalled.last, None
        if last and last.turn.handle and not prompt.blocks[-1].replayed:
            outline = await self._records.outline(scope, last.turn.handle)
        report = prefix.compare(prompt, draft, last, outline, self.assembler.blocks)
        return Prepared(request, scope, prompt, report, last.replica if last else None)

    def turn(self, prepared: Prepared, choice: int, client: Client | None) -> Turn:
        """Raises `BadRequest` if the request cannot be served, so call this before sending anything."""
        request, prompt, limit = prepared.request, prepared.prompt, self.engine.context_length
        if limit and len(prompt) >= limit:
            raise ContextOverflow(len(prompt), min(limit, len(prompt) - 1))
        schemas.check_schemas(prompt.conversation)
        if choice and request.sampling.seed is not None:
            request = replace(
                request, sampling=replace(request.sampling, seed=request.sampling.seed ^ choice)
            )
        return Turn(request, prompt, self.fleet, self.engine, Route(prepared.replica), client)

    async def run(self, prepared: Prepared, turn: Turn) -> tuple[Reply, list[Event]]:
        """As `Turn.run`. On return the reply's record is visible to every gateway."""
        reply, events = await turn.run()
        prompt = prepared.prompt
        message = as_message(prompt, reply)
        if message.calls:
            conversation = replace(prompt.conversation, prefill=False)
            self._live.add(prepared.scope, conversation, (*earlier_messages(prompt), message))
        await self._replay.remember(
            prepared.scope, prompt, message, turn.replayable(reply), turn.route.replica
        )
        return reply, events
