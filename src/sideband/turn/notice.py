"""Whether to write Kimi K3's notice for an implied `tool_choice: none`. Engines differ, and we mirror ours.

A conversation that reaches the engine both directly and through us then has one prefix.
"""

import asyncio
from collections.abc import Sequence

from sideband.codec.assembler import Assembler
from sideband.conversation import Conversation, Message
from sideband.engines.engine import Engine
from sideband.errors import SetupError

_QUESTION = "Hello"
# The vendor's own serving leaves the prompt's last three tokens out of its count.
_UNCOUNTED = (0, 3)


async def settle_notice(assembler: Assembler, engines: Sequence[Engine], setting: str) -> str | None:
    """Set the assembler's switch and say how it was set; None if the format has no such notice."""
    messages = (Message("user", (_QUESTION,)),)
    without, written = (
        len(assembler.render(Conversation(messages, tool_choice=c))) for c in ("auto", "none")
    )
    if without == written:
        return None
    if setting != "engine":
        assembler.implied_none_notice = setting == "on"
        return f"{setting}, as set"
    answers = await asyncio.gather(*[_writes(engine, without, written) for engine in engines])
    if True in answers and False in answers:
        writer, other = engines[answers.index(True)].label, engines[answers.index(False)].label
        raise SetupError(
            f"{writer} writes the notice for an implied tool_choice none and {other} does not; "
            "choose with --implied-none-notice on or off"
        )
    assembler.implied_none_notice = False not in answers
    if True in answers or False in answers:
        return "on, as the engine writes it" if True in answers else "off, as the engine leaves it out"
    return "on, as the engine does not show otherwise"


async def _writes(engine: Engine, without: int, written: int) -> bool | None:
    if not engine.writes_implied_notice:
        return False
    prompt = await engine.chat_prompt({"messages": [{"role": "user", "content": _QUESTION}]})
    if prompt is None:
        return None
    length = prompt if isinstance(prompt, int) else len(prompt)
    return False if without - length in _UNCOUNTED else True if written - length in _UNCOUNTED else None
