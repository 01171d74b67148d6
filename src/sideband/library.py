"""The codec as a library, for RL and evaluation code that talks to an engine itself."""

import json
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from sideband.apis.chat import ChatExchange
from sideband.codec.assembler import Assembler
from sideband.codec.model import Model
from sideband.codec.parser import Parser
from sideband.codec.prompt import Prompt
from sideband.errors import BadRequest
from sideband.events import Event


class Codec:
    """Chat Completions requests to a model's ids, and its ids to events. Safe to share between threads."""

    def __init__(self, assembler: Assembler) -> None:
        self._assembler = assembler

    @classmethod
    def load(
        cls,
        model: str | PathLike[str],
        *,
        format: str | None = None,
        chat_template: str | PathLike[str] | None = None,
        effort_table: str = "current",
        implied_none_notice: bool = True,
    ) -> "Codec":
        """`model` is a hub name or a folder; the rest are as on the command line. Raises `SetupError`."""
        template = Path(chat_template) if chat_template else None
        loaded = Model(str(model), format=format, chat_template=template, effort_table=effort_table)
        return cls(Assembler(loaded, implied_none_notice=implied_none_notice))

    @property
    def stop_ids(self) -> list[int]:
        """The ids that end a turn, for the engine's sampling parameters."""
        return sorted(self._assembler.model.stop_ids)

    def render(self, request: Mapping[str, Any]) -> Prompt:
        """Raises `BadRequest`, whose `param` names the field at fault."""
        try:
            body = json.dumps(dict(request)).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise BadRequest(f"The request is not JSON: {error}") from None
        return self._assembler.render(ChatExchange(body).request.conversation)

    def parser(self, prompt: Prompt) -> "ReplyParser":
        """A parser for the ids that the model samples after `prompt.ids`."""
        return ReplyParser(prompt.new_parser(), prompt.forced)


class ReplyParser:
    def __init__(self, parser: Parser, forced: list[int]) -> None:
        self._parser = parser
        self._unread = forced

    def feed(self, ids: Iterable[int]) -> list[Event]:
        ids, self._unread = [*self._unread, *map(int, ids)], []
        return self._parser.feed(ids)

    def finish(self, reason: Literal["stop", "length"]) -> list[Event]:
        """Release what was held back. A call that is still open gets no `CallEnd`."""
        if reason not in ("stop", "length"):
            raise ValueError('reason must be "stop" or "length"')
        return self.feed([]) + self._parser.finish(reason)
