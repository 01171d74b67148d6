"""What an engine says of itself, and whether it behaves so."""

from collections.abc import AsyncIterator, Iterator
from itertools import takewhile
from operator import eq

from sideband.cli.checkup.findings import Finding
from sideband.conversation import Conversation, Message, Sampling
from sideband.engines.engine import Engine, Job, Score
from sideband.turn.gateway import Gateway

# Tokenizers part over digits, contractions, runs of spaces, and characters that take several tokens.
_SAMPLE = "The café's 12345.67 €, isn't it?\n\n    def f(x):\n\t\treturn x[0]  # 你好，世界 🦀 привет"
# Coding agents begin with a long system prompt, and then read files.
_AGENT_CONTEXT = 32768
_STREAMED_TOKENS, _SHOWN_IDS = 24, 4
_CONTEXT_FIXES = {
    "sglang": "Raise SGLang's --context-length, or give it more memory.",
    "vllm": "Raise vLLM's --max-model-len.",
    "llama-server": "Raise llama-server's --ctx-size.",
}


def kind_of(engine: Engine) -> str:
    return engine.label.partition("=")[0]


async def answers(gateway: Gateway, engine: Engine) -> Finding:
    serves = f"serves {gateway.engine.model or 'a model that it does not name'}"
    if await engine.healthy():
        return Finding("ok", "answers", serves)
    fix = "Sideband sends nothing to such a replica while another is healthy. Look in the engine's log."
    return Finding("fault", "answers", f"{serves}, but fails its health check", fix)


async def tokenizer(gateway: Gateway, engine: Engine) -> AsyncIterator[Finding]:
    vocabulary = gateway.model.vocabulary
    ours, theirs = vocabulary.encode(_SAMPLE), await engine.tokenize(_SAMPLE)
    if theirs is None:
        yield Finding("skip", "tokenizer", "the engine cannot be asked for its ids")
    elif theirs == ours:
        yield Finding("ok", "tokenizer", f"the same {len(ours)} ids as ours for a sample text")
    else:
        fix = "Give as MODEL the model that the engine serves, or convert its weights from those files again."
        # Our vocabulary cannot spell the ids of another, so they are shown as numbers.
        start = sum(takewhile(bool, map(eq, theirs, ours)))
        theirs, ours = theirs[start : start + _SHOWN_IDS], ours[start : start + _SHOWN_IDS]
        text = f"for {vocabulary.decode(ours)!r} we have the ids {ours}, and the engine {theirs}"
        yield Finding("fault", "tokenizer", text, fix, final=True)


async def context(gateway: Gateway, engine: Engine, our_limit: int | None) -> AsyncIterator[Finding]:
    length, most = gateway.context_length, gateway.model.context_length
    text = f"{length:,} tokens" + (f" of the model's {most:,}" if most and most > length else "")
    if not gateway.fleet.replicas[0].info.context_length:
        fix = "If the engine allows fewer, set --context-length, so that agents compact in time."
        yield Finding("advice", "context", f"the engine does not say; taking {text}", fix)
    elif length >= _AGENT_CONTEXT:
        yield Finding("ok", "context", text)
    else:
        fix = "Raise Sideband's --context-length."
        if length != our_limit:
            fix = _CONTEXT_FIXES.get(kind_of(engine), fix)
        if most and length >= most:
            fix = "The model has no more; agents need one with a longer context."
        yield Finding("advice", "context", f"{text}, which a coding agent soon fills", fix)


class Reads:
    """A listener that counts."""

    received = reads = 0

    def take(self, ids: list[int], scores: list[Score] | None) -> bool:
        self.received += len(ids)
        self.reads += 1
        return True

    def backlog(self) -> None:
        return None


async def streaming(gateway: Gateway, engine: Engine) -> AsyncIterator[Finding]:
    question = Message("user", ("Count from 1 to 50, with commas.",))
    prompt = gateway.assembler.render(Conversation((question,), thinking=False)).base
    heard = Reads()
    await engine.generate(
        Job(prompt, _STREAMED_TOKENS, gateway.model.stop_ids, Sampling(temperature=0)), heard
    )
    text = f"{heard.received} tokens in {heard.reads} read{'s' * (heard.reads != 1)}"
    if not gateway.engine.incremental:
        repeats = "repeats" if gateway.engine.incremental is False else "may repeat"
        fix = "Start SGLang with --incremental-streaming-output, which saves CPU on both sides."
        yield Finding("advice", "streaming", f"{text}; each event {repeats} the whole reply so far", fix)
    elif heard.reads == 1 and heard.received == _STREAMED_TOKENS:
        yield Finding(
            "advice", "streaming", text, "If a proxy stands before the engine, turn its buffering off."
        )
    else:
        yield Finding("ok", "streaming", f"incremental, {text}")


def agreement(gateway: Gateway) -> Iterator[Finding]:
    """Of a fleet that has started, and so serves one model."""
    replicas = gateway.fleet.replicas
    if name := gateway.engine.model:
        yield Finding("ok", "agreement", f"{len(replicas)} replicas serve {name}")
    else:
        yield Finding("skip", "agreement", "the engines do not name their model")
    if len({replica.info.context_length for replica in replicas} - {None}) > 1:
        text = f"they differ, so every conversation is held to {gateway.context_length:,} tokens"
        yield Finding("advice", "context", text, "Start every replica with the same context length.")
