"""What the page is told, as JSON values. Nothing is decoded until a turn is opened."""

from itertools import accumulate
from typing import Any

from sideband.codec.ids import Ids
from sideband.codec.vocabulary import Vocabulary
from sideband.conversation import Call
from sideband.errors import NotFound
from sideband.events import Block, CutCall, Reasoning
from sideband.server.inspector.recent import Entry, Summary
from sideband.server.inspector.tokens import MARGIN, Token, hide_handles, read, stretch
from sideband.turn.gateway import Gateway

PAGE_TOKENS = 2000
_BEFORE_MISS, _AFTER_MISS = 24, 64


def overview(gateway: Gateway, turns: list[Summary]) -> dict[str, Any]:
    replicas = gateway.fleet.replicas
    return {
        "model": gateway.model.name,
        "format": gateway.model.format.name,
        "context": gateway.context_length,
        "replicas": [{"label": r.label, "healthy": r.healthy, "load": r.load} for r in replicas],
        "turns": turns,
    }


def detail(vocabulary: Vocabulary, entry: Entry) -> dict[str, Any]:
    starts = list(accumulate([run.count for run in _prompt(entry)], initial=0))
    prefix = entry.prefix
    return {
        "summary": entry.summary,
        "page": PAGE_TOKENS,
        "prompt": starts[-1],
        "output": len(entry.output),
        "forced": entry.forced,
        "replayed": [
            (start, start + block.replayed)
            for start, block in zip(starts, entry.blocks, strict=False)
            if block.replayed
        ],
        "prefix": {"reason": prefix.reason, "message": prefix.message, "token": prefix.token},
        "miss": None if prefix.token is None else _miss(vocabulary, entry, prefix.token),
        "discarded": [{"fault": d.fault, "detail": d.detail, "length": len(d.ids)} for d in entry.discarded],
        "reply": entry.reply and list(map(_block, entry.reply)),
    }


def page(vocabulary: Vocabulary, entry: Entry, part: str, start: int) -> list[Token]:
    """`part` is `prompt`, `output`, or `try-N` for a discarded try, counted from 1."""
    sampled = {f"try-{n}": tried.ids for n, tried in enumerate(entry.discarded, 1)} | {"output": entry.output}
    if part != "prompt" and part not in sampled:
        raise NotFound("The turn has no such part.", "part")
    runs = _prompt(entry) if part == "prompt" else [Ids.of(sampled[part])]
    return stretch(vocabulary, runs, start, start + PAGE_TOKENS)


def _prompt(entry: Entry) -> list[Ids]:
    return [*[block.ids for block in entry.blocks], *entry.tail]


def _miss(vocabulary: Vocabulary, entry: Entry, token: int) -> dict[str, Any]:
    """Both prompts from `start`, a little before they part. The old one may be gone."""
    prompt, start, end = _prompt(entry), max(0, token - _BEFORE_MISS), token + _AFTER_MISS
    old = None
    if entry.prefix.old_ids is not None:
        first = max(0, start - MARGIN)
        ids = Ids.of(read(prompt, first, token) + entry.prefix.old_ids)
        old = stretch(vocabulary, [ids], start - first, end - first)
    return {"start": start, "old": old, "new": stretch(vocabulary, prompt, start, end)}


def _block(block: Block) -> dict[str, str]:
    """A call's id holds the handle, and is left out."""
    if isinstance(block, Call):
        kind = "cut call" if isinstance(block, CutCall) else "call"
        return {"kind": kind, "name": hide_handles(block.name), "text": hide_handles(block.arguments)}
    return {"kind": "reasoning" if isinstance(block, Reasoning) else "text", "text": hide_handles(block.text)}
