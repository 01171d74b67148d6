"""`sideband render`."""

import os
import sys
from itertools import groupby
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import typer
from typer import Argument, Option

from sideband.apis import APIS
from sideband.apis.responses import ResponsesExchange
from sideband.cli import options
from sideband.codec.assembler import Assembler
from sideband.codec.model import Model
from sideband.codec.prompt import Prompt
from sideband.errors import SetupError

# Escape codes in a client's text would otherwise drive the terminal, or pass for our colours.
_PICTURES = {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"}
_PICTURES |= dict.fromkeys(range(0x7F, 0xA0), 0xFFFD)


def render(
    model: Annotated[str, Argument(help="A hub name or a folder.")],
    request: Annotated[
        Path | None,
        Argument(metavar="[REQUEST.json]", show_default="standard input", help="A request's body."),
    ] = None,
    api: Annotated[Literal["chat", "responses", "messages"], Option(help="The request's API.")] = "chat",
    json: Annotated[bool, Option("--json", help="Print the ids as a JSON array.")] = False,
    format: options.FormatName = None,
    chat_template: options.ChatTemplate = None,
    effort_table: options.EffortTable = "current",
    implied_none_notice: options.ImpliedNoneNotice = "engine",
) -> None:
    """Show the prompt that a request becomes, with its control tokens coloured."""
    try:
        body = request.read_bytes() if request and str(request) != "-" else sys.stdin.buffer.read()
    except OSError as error:
        raise SetupError(f"cannot read {request}: {error.strerror}") from None
    exchange = APIS[api](body)
    if isinstance(exchange, ResponsesExchange):
        if exchange.previous_id or exchange.referenced_items:
            raise SetupError("the request refers to stored responses, which only a running gateway can read")
        exchange.resolve([], [])
    loaded = Model(model, None, format, chat_template, effort_table)
    assembler = Assembler(loaded, implied_none_notice=implied_none_notice != "off")
    prompt = assembler.render(exchange.request.conversation)
    if json:
        typer.echo(msgspec.json.encode(prompt.ids))
    else:
        typer.echo(_coloured(prompt), color=True if "FORCE_COLOR" in os.environ else None)
        typer.echo(f"{len(prompt)} tokens, format {loaded.format.name}", err=True)


def _coloured(prompt: Prompt) -> str:
    vocabulary = prompt.model.vocabulary
    runs = []
    for control, ids in groupby(prompt.ids, vocabulary.spellings.__contains__):
        text = vocabulary.decode(list(ids))
        runs.append(typer.style(text, fg="magenta", bold=True) if control else text.translate(_PICTURES))
    return "".join(runs)
