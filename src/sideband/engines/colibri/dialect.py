"""How a family's engine takes a prompt, and how its frames become ids again."""

import sys
from abc import ABC, abstractmethod
from functools import cached_property
from itertools import groupby

from sideband.codec.ids import Ids
from sideband.codec.vocabulary import Vocabulary
from sideband.engines.colibri.defuse import Defuser, Restorer
from sideband.errors import SetupError


class Dialect(ABC):
    end_token: str  # the engine stops on it, and does not send it
    assistant_header: str
    keys = b""  # the end of the SUBMIT line
    max_slots = 16
    max_context = sys.maxsize
    forces_calls = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        if self.end_token not in vocabulary.controls:
            raise SetupError(f"this model's tokenizer lacks {self.end_token}, so colibri cannot serve it")
        self.vocabulary = vocabulary
        self.controls = {spelling.encode(): id for spelling, id in vocabulary.controls.items()}
        self._header = Ids.of(vocabulary.encode_trusted(self.assistant_header)).text

    @abstractmethod
    def prepare(self, prompt: Ids) -> tuple[bytes, int, "Reader"]:
        """The payload, the tokens that the engine will make of it, and a reader for the reply."""

    def opening(self, prompt: Ids) -> bytes:
        """The ids up to the first assistant turn, which stay the same through a conversation."""
        return b"".join(prompt.text.partition(b"," + self._header)[:2])

    @cached_property
    def defuser(self) -> Defuser:
        return Defuser(self.vocabulary.controls)

    def spell(self, prompt: Ids) -> tuple[bytes, int]:
        """The prompt as text in which only control tokens are spelled as such, and its length in tokens."""
        pieces = []
        for control, ids in groupby(prompt.list(), self.vocabulary.spellings.__contains__):
            text = self.vocabulary.decode(list(ids)).encode()
            pieces.append(text if control else self.defuser.defuse(text))
        spelled = b"".join(pieces)
        return spelled, len(self.vocabulary.encode_trusted(spelled.decode()))

    def ordinary(self, pieces: list[bytes]) -> list[int]:
        """Ordinary ids with these bytes: one for each piece, unless restoring has joined some."""
        ids = []
        for piece in filter(None, pieces):
            if (id := self.vocabulary.ordinary_id(piece)) is not None:
                ids.append(id)
                continue
            try:
                ids += self.vocabulary.encode(piece.decode())
            except UnicodeDecodeError:  # it starts or ends inside a character
                ids += [self.vocabulary.ordinary_id(bytes([byte])) or 0 for byte in piece]
        return ids


class Reader:
    """A frame is one token, so a frame that is exactly a control token's spelling is that token."""

    def __init__(self, dialect: Dialect, defused: bool = True) -> None:
        self._dialect = dialect
        self._restorer = Restorer(dialect.defuser) if defused else None

    def feed(self, kind: bytes, data: bytes) -> list[int]:
        if (control := self._dialect.controls.get(data)) is not None:
            return [*self.flush(), control]
        return self._text(data)

    def flush(self) -> list[int]:
        return self._dialect.ordinary(self._restorer.flush()) if self._restorer else []

    def stop(self) -> list[int]:
        """The last ids of a reply that the model has ended."""
        return [*self.flush(), self._dialect.vocabulary.controls[self._dialect.end_token]]

    def _text(self, data: bytes) -> list[int]:
        return self._dialect.ordinary(self._restorer.feed(data) if self._restorer else [data])


class Glm(Dialect):
    end_token = "<|endoftext|>"
    assistant_header = "<|assistant|>"
    keys = b" 0 ids=1"
    max_slots = 512

    def prepare(self, prompt: Ids) -> tuple[bytes, int, Reader]:
        return prompt.text[:-1].replace(b",", b" "), prompt.count, Reader(self, defused=False)


class DeepSeek(Dialect):
    end_token = "<｜end▁of▁sentence｜>"
    assistant_header = "<｜Assistant｜>"

    def prepare(self, prompt: Ids) -> tuple[bytes, int, Reader]:
        return *self.spell(prompt), Reader(self)
