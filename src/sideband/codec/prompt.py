"""A rendered prompt: the ids for the engine, and what the parser and the next turn need to know of them."""

from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import Struct

from sideband.codec.ids import Ids
from sideband.codec.model import Model
from sideband.codec.parser import Parser, Phase
from sideband.conversation import Conversation, Image

if TYPE_CHECKING:
    from hashlib import _Hash


class Block(Struct, frozen=True):
    """The ids of one group of messages, at one place in one conversation."""

    key: bytes  # covers the settings and every message up to the group's last
    ids: Ids
    images: tuple[Image, ...]
    hash: "_Hash"  # has read every id and image from the prompt's start to the block's end; copy it to go on
    digest: bytes  # of `hash`
    replayed: int  # how many of its first ids are the ones that the model saw and sampled
    born: float  # when the conversation was last rendered from its start


class Prompt(Struct, dict=True):
    model: Model
    conversation: Conversation
    blocks: list[Block]
    notice: Ids
    header: Ids
    phase: Phase  # where the header leaves the model
    forced: list[int]  # the opening of a call, if one is required and no reasoning comes first

    @cached_property
    def base(self) -> Ids:
        """All but the forced ids, which count as the reply's first."""
        return Ids.join([*[block.ids for block in self.blocks], self.notice, self.header])

    @property
    def ids(self) -> list[int]:
        return self.base.list() + self.forced

    @property
    def text(self) -> str:
        """For people to read. Tokenising it again could turn a client's text into control tokens."""
        return self.model.vocabulary.decode(self.ids)

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple([image for block in self.blocks if block.images for image in block.images])

    def __len__(self) -> int:
        return self.base.count + len(self.forced)

    def __repr__(self) -> str:
        return f"<Prompt of {len(self)} ids>"

    def new_parser(self) -> Parser:
        """A parser for all that follows `base`."""
        model, conversation = self.model, self.conversation
        return model.format.parser(
            model.vocabulary, conversation.tools_by_name, self.phase, model.stop_ids, conversation.prefill
        )
