"""The recent turns of each API key, in bounded memory. This is all the work that a turn pays for."""

import time
from collections import Counter
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from sideband import events
from sideband.cache import MIB, Cache
from sideband.codec.ids import Ids
from sideband.codec.prompt import Block
from sideband.conversation import Call
from sideband.errors import NotFound
from sideband.server.report import Report
from sideband.turn.prefix import Prefix
from sideband.turn.turn import Discarded

MAX_BYTES = 64 * MIB
MAX_TURNS = 250
# What Python spends on an id in a list, on a block beside its contents, and on the rest of an entry.
_ID_BYTES, _BLOCK_BYTES, _ENTRY_BYTES = 40, 800, 16_000


class Summary(Struct):
    """A line in the list of turns."""

    number: int  # counted for each key, so that it tells nothing of the others' traffic
    request: str
    api: str
    outcome: str
    replica: str | None
    started: float  # in Unix time
    seconds: float
    first_token: float | None
    prompt: int
    cached: int | None  # the engine says when a leg ends
    output: int
    prefix: str
    resamples: int
    recoveries: list[str]
    error: str | None


class Entry(Struct):
    """Holds no report, turn, conversation or exception, each of which would pin all the others."""

    owner: str
    summary: Summary
    blocks: list[Block]  # shared with the conversation's other turns
    tail: tuple[Ids, ...]  # the rest of the prompt
    prefix: Prefix
    forced: int  # so many of the output's first ids were sent with the prompt
    output: list[int]
    discarded: list[Discarded]
    reply: list[events.Block] | None


class Recent:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._running: dict[int, tuple[int, Report]] = {}  # by the report's identity, oldest first
        self._ended: Cache[tuple[str, int], Entry] = Cache(MAX_BYTES)

    def add(self, report: Report) -> None:
        self._counts[report.owner] += 1
        self._running[id(report)] = self._counts[report.owner], report

    def settle(self, report: Report) -> None:
        entry = _entry(*self._running.pop(id(report)))
        size = _size(entry) + len(report.prepared.prompt.base.text)
        self._ended.put((entry.owner, entry.summary.number), entry, max(size, MAX_BYTES // MAX_TURNS))

    def newest(self, owner: str) -> list[Summary]:
        """Of a crowd of running turns, those that have run longest."""
        running = (_summary(*pair) for pair in self._running.values() if pair[1].owner == owner)
        ended = [entry.summary for entry in self._ended.values() if entry.owner == owner]
        return sorted([*islice(running, MAX_TURNS), *ended], key=lambda summary: -summary.number)

    def find(self, owner: str, number: int) -> Entry:
        if entry := self._ended.get((owner, number)):
            return entry
        for its_number, report in self._running.values():
            if its_number == number and report.owner == owner:
                return _entry(number, report)
        raise NotFound("There is no such turn. Only the most recent ones are kept.")


def _summary(number: int, report: Report) -> Summary:
    turn, error, now = report.turn, report.error, time.monotonic()
    return Summary(
        number,
        report.id,
        report.api,
        report.outcome,
        turn.route.replica,
        time.time() - (now - report.started),
        (report.ended or now) - report.started,
        report.first_token_seconds,
        turn.usage.prompt,
        turn.usage.cached if report.reply or turn.discarded or turn.usage.cached else None,
        turn.received,
        report.prepared.prefix.state,
        turn.resamples,
        turn.recoveries,
        f"{error.status} {error.code}: {error.message}" if error else None,
    )


def _entry(number: int, report: Report) -> Entry:
    prompt, turn = report.prepared.prompt, report.turn
    return Entry(
        report.owner,
        _summary(number, report),
        [replace(block, images=()) if block.images else block for block in prompt.blocks],
        (prompt.notice, prompt.header),
        report.prepared.prefix,
        len(prompt.forced),
        turn.transcript.ids,
        turn.discarded,
        report.reply.blocks if report.reply else None,
    )


def _size(entry: Entry) -> int:
    """In bytes, without the prompt's ids."""
    size = _ENTRY_BYTES + _BLOCK_BYTES * len(entry.blocks) + _ID_BYTES * len(entry.output)
    for discarded in entry.discarded:
        size += _ID_BYTES * len(discarded.ids)
    for block in entry.reply or ():
        text = block.name + block.arguments if isinstance(block, Call) else block.text
        size += _BLOCK_BYTES + text.__sizeof__()
    return size
