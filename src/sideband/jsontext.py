"""JSON as clients write it and as models' vendors print it."""

import json
import re
from typing import Any

import msgspec

# Pairs and escaped backslashes are matched too, so that neither is taken for a lone surrogate.
_ESCAPES = re.compile(rb"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(u[dD][89a-fA-F][0-9a-fA-F]{2}))")

# With `, ` and `: `, keys in the order given and non-ASCII text as it is.
dumps = json.JSONEncoder(ensure_ascii=False).encode


def mend_surrogates(data: bytes) -> bytes:
    """Replace each lone surrogate escape, which JavaScript writes when it cuts a string, by U+FFFD."""
    return _ESCAPES.sub(lambda match: rb"\ufffd" if match[1] else match[0], data)


def loads(text: str) -> Any:
    """Read JSON that stands inside a string, such as a call's arguments. Raises `ValueError`."""
    try:
        try:
            return msgspec.json.decode(text)
        except msgspec.DecodeError:
            return msgspec.json.decode(mend_surrogates(text.encode()))
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def loads_object(text: str) -> dict[str, Any] | None:
    """The object that `text` spells, or None if it spells none."""
    try:
        value = loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
