"""JSON as the vendor's `deepseek-recipe` library prints it."""

import re
from typing import Any

import msgspec

from sideband import jsontext
from sideband.cache import MIB, Cache
from sideband.conversation import Tool

_UNUSUAL_NUMBER = re.compile(r"\de-0|\d{19}")
_STRING_OR_NUMBER = re.compile(r'"(?:[^"\\]+|\\.)*+"|(-?\d[\d.e+-]*)')
# The order in which the vendor writes the keywords of a strict tool's schema.
_STRICT_ORDER = (
    *("type", "anyOf", "$ref", "properties", "additionalProperties", "required", "items", "description"),
    *("const", "default", "pattern", "format", "enum", "minimum", "maximum", "exclusiveMinimum"),
    *("exclusiveMaximum", "multipleOf"),
)
_declarations: Cache[tuple[bytes, bool], str] = Cache(4 * MIB)


def dumps(value: Any, v41: bool) -> str:
    """An integer past 64 bits is a float. V4 writes 1e-7 and 0.00001 where V4.1 writes 1e-07 and 1e-05."""

    def respelled(match: re.Match[str]) -> str:
        if not (number := match[1]):
            return match[0]
        if "e-" in number and not v41:
            return msgspec.json.encode(float(number)).decode()
        huge = number.lstrip("-").isdigit() and len(number) < 300 and not -(2**63) <= int(number) < 2**64
        return repr(float(number)) if huge else number

    text = jsontext.dumps(value)
    return _STRING_OR_NUMBER.sub(respelled, text) if _UNUSUAL_NUMBER.search(text) else text


def declaration(tool: Tool, v41: bool) -> str:
    if (line := _declarations.get((tool.digest, v41))) is None:
        description = tool.spec["function"].get("description") or ""
        parameters = _strict(tool.parameters or {"type": "object"}) if tool.strict else tool.parameters
        line = dumps({"name": tool.name, "description": description, "parameters": parameters}, v41)
        _declarations.put((tool.digest, v41), line, len(line))
    return line


def _strict(schema: Any) -> Any:
    """The vendor drops every keyword that it does not know, `$defs` among them. We drop only labels."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: value for key, value in schema.items() if key not in ("title", "$schema")}
    properties = schema.get("properties", {} if schema.get("type") == "object" else None)
    if isinstance(properties, dict):
        schema["properties"] = {name: _strict(member) for name, member in properties.items()}
        schema |= {"additionalProperties": False, "required": list(properties)}
    if "items" in schema:
        schema["items"] = _strict(schema["items"])
    if isinstance(schema.get("anyOf"), list):
        schema["anyOf"] = [_strict(option) for option in schema["anyOf"]]
    return {key: schema[key] for key in _STRICT_ORDER if key in schema} | schema
