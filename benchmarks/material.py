"""What clients send and what the scripted model says."""

import codecs
import functools
import itertools
import random
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from tests import rig

STDLIB = Path(sysconfig.get_path("stdlib"))
NOT_PROSE_OR_CODE = {"site-packages", "test", "tests", "idle_test", "lib2to3", "encodings", "pydoc_data"}
SENTENCES = (
    "The failing test reads the file before the writer has flushed it. I should look at how the buffer is "
    "closed, then check whether the other callers rely on the same order. If they do, the fix belongs in the "
    "shared helper, and a small regression test will show that it holds. "
)


class WrongReply(Exception):
    """A gateway did other work than the script asks for, so its figures would mean nothing."""


@dataclass(frozen=True)
class Turn:
    reasoning: str = ""
    text: str = ""
    command: str | None = None  # the argument of a call to `shell`

    @property
    def calls(self):
        return [] if self.command is None else [("shell", {"cmd": self.command})]

    def check(self, reasoning, text, calls):
        """Gateways may trim text and reasoning, but not arguments."""
        got = reasoning.strip(), text.strip(), calls
        wanted = self.reasoning.strip(), self.text.strip(), self.calls
        for name, mine, theirs in zip(("reasoning", "text", "calls"), wanted, got, strict=True):
            if mine != theirs:
                raise WrongReply(f"{name}: expected {mine!r:.200}, got {theirs!r:.200}")


@functools.cache
def corpus(language):
    chance = random.Random(0)
    if language == "cjk":
        # Words of the vocabulary itself, common ones more often, in sentences without spaces.
        vocabulary = rig.model("deepseek-v4").vocabulary
        words = [vocabulary.decode([id]) for id in range(60_000)]
        words = [word for word in words if word and all("\u4e00" <= c <= "\u9fff" for c in word)]
        drawn = chance.choices(words, [1 / (rank + 50) for rank in range(len(words))], k=1_000_000)
        return "".join(word + chance.choice([""] * 12 + ["，", "。"]) for word in drawn).encode()
    files = sorted(
        p for p in STDLIB.rglob("*.py") if not NOT_PROSE_OR_CODE & set(p.relative_to(STDLIB).parts)
    )
    chance.shuffle(files)
    return b"".join(data for file in files if (data := file.read_bytes()).isascii())


class Texts:
    """Pieces of text. The same seed gives the same pieces, and no two seeds share one."""

    def __init__(self, language, seed):
        self._data, self._seed, self._numbers = corpus(language), seed, itertools.count()
        self._chance = random.Random(seed)

    def take(self, size):
        """About `size` bytes."""
        start = self._chance.randrange(len(self._data) - size)
        piece = self._data[start : start + size].decode(errors="ignore").strip()
        return f"# {self._seed}.{next(self._numbers)}\n{piece}"


def prose(tokens, language="source"):
    """About so many tokens."""
    if language == "cjk":
        return corpus(language)[: tokens * 5].decode(errors="ignore")
    return " ".join(itertools.islice(itertools.cycle(SENTENCES.split()), round(tokens / 1.13)))


def tools(count):
    others = [
        rig.tool(f"tool_{n}", path=rig.STRING, pattern=rig.STRING, limit={"type": "integer"})
        for n in range(count - 1)
    ]
    for other in others:
        other["function"]["description"] += " " + prose(100)
    return [rig.TOOLS[0], *others]


def script(family, turn, respell=str):
    """The ids that the family's model samples for a turn, and the text that each adds."""
    text = respell(rig.says(family, turn.text, *turn.calls, reasoning=turn.reasoning, thinking=True))
    ids = [*rig.encode(family, text), rig.scripted(family).eos]
    vocabulary, decode = rig.model(family).vocabulary, codecs.getincrementaldecoder("utf-8")().decode
    return ids, [decode(vocabulary[id]) for id in ids]
