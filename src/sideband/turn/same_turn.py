"""Whether a client returned the turn that it was given, but for what clients do on their own.

Any other difference is an edit, perhaps one that removes a secret, and must reach the model.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from sideband import jsontext
from sideband.conversation import Call, Message, Tool

_CD = re.compile(r"""cd +(?:"[^"]*"|'[^']*'|[^\s;&|]+) *&& *""")


def same_turn(returned: Message, given: Message, tools: Mapping[str, Tool]) -> bool:
    return (
        returned.text.strip() == given.text.strip()
        and all(isinstance(part, str) for part in returned.parts)
        and returned.reasoning.strip() in ("", given.reasoning.strip())
        and _same_calls(returned.calls, given.calls, tools)
    )


def _same_calls(returned: Sequence[Call], given: Sequence[Call], tools: Mapping[str, Tool]) -> bool:
    if [call.name for call in returned] != [call.name for call in given]:
        return False
    return all(
        theirs.arguments == ours.arguments
        or _same_value(
            jsontext.loads_object(theirs.arguments),
            jsontext.loads_object(ours.arguments),
            tools[ours.name].parameters if ours.name in tools else {},
        )
        for theirs, ours in zip(returned, given, strict=True)
    )


def _same_value(theirs: Any, ours: Any, schema: Any) -> bool:
    if isinstance(theirs, str) and isinstance(ours, str):
        cd = _CD.match(ours)
        return _same_string(theirs, ours) or (cd is not None and _same_string(theirs, ours[cd.end() :]))
    if isinstance(theirs, dict) and isinstance(ours, dict):
        members = _member(schema, "properties")
        return ours.keys() <= theirs.keys() and all(
            _same_value(value, ours[key], _member(members, key))
            if key in ours
            else _is_default(value, _member(members, key))
            for key, value in theirs.items()
        )
    if isinstance(theirs, list) and isinstance(ours, list):
        items = _member(schema, "items")
        return len(theirs) == len(ours) and all(map(_same_value, theirs, ours, [items] * len(ours)))
    return bool(theirs == ours) and isinstance(theirs, bool) == isinstance(ours, bool)


def _same_string(theirs: str, ours: str) -> bool:
    """Clients remove trailing whitespace, from the whole or from each line. They never add any."""
    if theirs == ours:
        return True
    trimmed = "\n".join([line.rstrip(" \t") for line in ours.split("\n")])
    return theirs in (trimmed, ours.rstrip(), trimmed.rstrip())


def _is_default(value: Any, schema: dict[str, Any]) -> bool:
    if "default" in schema:
        return _same_value(value, schema["default"], {})
    return value is None or value is False


def _member(schema: Any, key: str) -> dict[str, Any]:
    member = schema.get(key) if isinstance(schema, dict) else None
    return member if isinstance(member, dict) else {}
