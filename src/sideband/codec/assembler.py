"""Builds prompts from blocks. Only the groups that are new get rendered, tokenised and serialised.

Building has two steps, so that the caller can look up between them what the model once sampled:
`draft` finds the blocks that are already known, and `build` makes the rest.
"""

import time
from collections.abc import Mapping, Sequence
from hashlib import sha256

from msgspec import Struct

from sideband.cache import MIB, Cache
from sideband.codec import history
from sideband.codec.ids import Ids
from sideband.codec.model import Model
from sideband.codec.prompt import Block, Prompt
from sideband.codec.renderer import Group, Piece, Rules, Script
from sideband.conversation import Conversation, Image, Message
from sideband.errors import BadRequest

# A conversation is then rendered from its start again, which keeps its earlier records from expiring.
_BLOCK_SECONDS = 6 * 3600
_NO_IDS = Ids(b"", 0)


class Sampled(Struct, frozen=True):
    """An assistant turn as the model saw it."""

    after: bytes  # the digest of the blocks that it followed
    ids: Ids  # its header and what was sampled, without the stop id
    reasoned: bool


class Draft(Struct):
    conversation: Conversation
    rules: Rules
    groups: list[Group]
    prefill: Message | None
    keys: list[bytes]  # one for each block
    known: list[Block]  # the leading blocks that need no work
    keeps_from: int  # the first group whose reasoning the format keeps

    @property
    def new_bytes(self) -> int:
        """Roughly how much text is left to render."""
        return sum([message.size for group in self.groups[len(self.known) :] for message in group])


class Assembler:
    """`vision` says whether images can reach the model; if not, each becomes a note."""

    def __init__(self, model: Model, vision: bool = True, implied_none_notice: bool = True) -> None:
        self.model = model
        self.vision = vision
        self.implied_none_notice = implied_none_notice
        self.blocks: Cache[bytes, Block] = Cache(128 * MIB)
        self._stretches: Cache[str, Ids] = Cache(48 * MIB)
        self._controls = {id: Ids.of([id]) for id in model.vocabulary.spellings}
        self._enders = model.stop_ids | model.control_ids(model.format.enders)
        self._think_ids = model.control_ids(model.format.parser.think[:1])

    def render(self, conversation: Conversation) -> Prompt:
        """The vendor's ids, with nothing replayed."""
        return self.build(self.draft(conversation, b""), {})

    def draft(self, conversation: Conversation, scope: bytes) -> Draft:
        """Drafts share blocks only within one `scope`."""
        if self.model.format.name == "plain" and conversation.tools_by_name:
            raise BadRequest(
                f"The call syntax of {self.model.name} is unknown, so it takes no tools.", "tools"
            )
        messages, prefill = _split_prefill(conversation)
        rules = self.model.renderer.rules(conversation)
        groups = history.split_groups(messages)
        keeps_from = 0 if rules.reasoning == "all" else len(groups)
        while (
            rules.reasoning == "loop"
            and keeps_from
            and not history.has_user_turn(groups[keeps_from - 1], rules)
        ):
            keeps_from -= 1

        key = scope + _settings(conversation, rules)
        keys = []
        for index, group in enumerate(groups):
            # Some templates write an assistant turn differently when it ends the conversation.
            last = index == len(groups) - 1 and len(group) == 1 and prefill is None
            place = b"%d%d" % (index and index >= keeps_from, index and last)
            key = sha256(b"".join([key, place, *[message.digest for message in group]])).digest()[:16]
            keys.append(key)
        known = self._known(keys) if rules.groups else []
        return Draft(conversation, rules, groups, prefill, keys, known, keeps_from)

    def _known(self, keys: list[bytes]) -> list[Block]:
        known: list[Block] = []
        for key in keys:
            if (block := self.blocks.get(key)) is None or (known and block.born != known[0].born):
                break
            known.append(block)
        return known if known and time.monotonic() - known[0].born < _BLOCK_SECONDS else []

    def build(self, draft: Draft, sampled: Mapping[int, Sampled]) -> Prompt:
        """`sampled` holds, by group, the turns that the client returned unchanged."""
        conversation, rules, blocks = draft.conversation, draft.rules, list(draft.known)
        first = (
            len(blocks) if any(history.has_user_turn(g, rules) for g in draft.groups[: len(blocks)]) else 0
        )
        groups = []
        for index, group in enumerate(draft.groups[first:], first):
            # Results follow their calls, so calls that may be replayed must stay in the order sampled.
            reorder = rules.calls_in_id_order and index not in sampled
            groups.append(
                history.fit(history.calls_in_id_order(group) if reorder else group, rules, self.vision)
            )
        script = Script(conversation, groups, first, draft.prefill, self.implied_none_notice)
        rendering = self.model.renderer.render(script)
        if not rules.groups:
            groups = [[message for group in groups for message in group]]
        for index in range(len(blocks), first + len(groups)):
            pieces, group = rendering.blocks[index - first], groups[index - first]
            block = self._block(draft, blocks, pieces, group, sampled.get(index))
            if rules.groups:
                self.blocks.put(
                    block.key, block, len(block.ids.text) + sum([len(i.url) for i in block.images])
                )
            blocks.append(block)
        notice, header = self._encode(rendering.notice), self._encode(rendering.header)
        prompt = Prompt(self.model, conversation, blocks, notice, header, rendering.phase, [])
        if conversation.choice == "required" and prompt.phase == "answer":
            prompt.forced = prompt.new_parser().to_call(conversation.required_tool).forced
        return prompt

    def _block(
        self, draft: Draft, before: list[Block], pieces: list[Piece], group: Group, sampled: Sampled | None
    ) -> Block:
        index, replayed = len(before), _NO_IDS
        if sampled and sampled.after == before[-1].digest:
            # The renderer writes the turn's terminator, since it can depend on what follows.
            end = next((at for at, piece in enumerate(pieces) if at and piece in self._enders), len(pieces))
            dropped = index < draft.keeps_from and (
                sampled.reasoned or self._loses_think(sampled, pieces[:end])
            )
            if not dropped and group[0].name not in pieces[:end]:  # a name that the client added is an edit
                replayed, pieces = sampled.ids, pieces[end:]
        ids = self._encode(pieces, replayed)
        images = tuple([part for message in group for part in message.parts if isinstance(part, Image)])
        hash = before[-1].hash.copy() if before else sha256()
        hash.update(ids.text)
        for image in images:
            hash.update(image.url.encode())
        born = before[0].born if before else time.monotonic()
        return Block(draft.keys[index], ids, images, hash, hash.digest()[:16], replayed.count, born)

    def _loses_think(self, sampled: Sampled, turn: list[Piece]) -> bool:
        """Whether the model saw an empty think block that the vendor's history leaves out."""
        return any(b",%d," % id in sampled.ids.text and id not in turn for id in self._think_ids)

    def _encode(self, pieces: Sequence[Piece], lead: Ids = _NO_IDS) -> Ids:
        runs = [lead]
        for piece in pieces:
            if isinstance(piece, int):
                runs.append(self._controls[piece])
                continue
            if (ids := self._stretches.get(piece)) is None:
                ids = Ids.of(self.model.vocabulary.encode(piece))
                self._stretches.put(piece, ids, piece.__sizeof__() + len(ids.text))
            runs.append(ids)
        return Ids.join(runs)


def _split_prefill(conversation: Conversation) -> tuple[tuple[Message, ...], Message | None]:
    if not conversation.prefill:
        return conversation.messages, None
    *messages, last = conversation.messages
    if last.role != "assistant" or last.calls or Image in map(type, last.parts):
        raise BadRequest("Only an assistant message that holds just text can be continued.", "messages")
    return tuple(messages), last if last.text or last.reasoning else None


def _settings(conversation: Conversation, rules: Rules) -> bytes:
    """All but the messages that can change a block."""
    tools = [tool.digest for tool in history.leading_tools(conversation, rules)]
    return b"".join(
        [*tools, conversation.settings_digest, b"%d" % bool(conversation.late_tools and not tools)]
    )
