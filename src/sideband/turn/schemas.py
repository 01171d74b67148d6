"""Holds a finished reply to the JSON schemas that its request gave."""

from collections.abc import Callable
from typing import Any, NoReturn

import jsonschema_rs

from sideband import jsontext
from sideband.cache import MIB, Cache
from sideband.conversation import AnswerFormat, Call, Conversation, Tool
from sideband.errors import BadRequest

# Generators write older drafts without saying so: a tuple as a list of `items`, or a boolean bound.
_DIALECTS: tuple[Callable[..., jsonschema_rs.Validator], ...] = (
    jsonschema_rs.validator_for,
    jsonschema_rs.Draft7Validator,
    jsonschema_rs.Draft4Validator,
)
_validators: Cache[bytes | str, jsonschema_rs.Validator] = Cache(16 * MIB)


def answer_schema(answer: AnswerFormat) -> dict[str, Any]:
    return {"type": "object"} if answer.schema is None else answer.schema


def check_schemas(conversation: Conversation) -> None:
    """Refuse, before any work is done, a schema that the reply could not be held to."""
    for tool in conversation.tools_by_name.values():
        if tool.strict:
            _tool_validator(tool)
    if conversation.answer_format:
        _answer_validator(conversation.answer_format)


def calls_fit(conversation: Conversation, calls: list[Call]) -> bool:
    tools = conversation.tools_by_name
    return all(
        _tool_validator(tool).is_valid(jsontext.loads(call.arguments))
        for call in calls
        if (tool := tools.get(call.name)) and tool.strict
    )


def answer_fits(answer: AnswerFormat, text: str) -> bool:
    try:
        return _answer_validator(answer).is_valid(jsontext.loads(text))
    except ValueError:
        return False


def _tool_validator(tool: Tool) -> jsonschema_rs.Validator:
    return _validators.get(tool.digest) or _compile(
        tool.digest, tool.parameters, f"The schema of the strict tool {tool.name}", "tools"
    )


def _answer_validator(answer: AnswerFormat) -> jsonschema_rs.Validator:
    schema = answer_schema(answer)
    key = repr(schema)
    return _validators.get(key) or _compile(key, schema, "The answer's schema", "response_format")


def _compile(key: bytes | str, schema: dict[str, Any], what: str, param: str) -> jsonschema_rs.Validator:
    causes = []
    for dialect in _DIALECTS:
        try:
            validator = dialect(schema, retriever=_fetch_nothing)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            causes.append(str(error).partition("\n")[0][:200])
        else:
            _validators.put(key, validator, 20 * len(repr(schema)))
            return validator
    raise BadRequest(f"{what} is not a JSON schema that can be checked: {causes[0]}", param)


def _fetch_nothing(uri: str) -> NoReturn:
    """Left to itself, the validator would fetch a URL or read a file that a `$ref` names."""
    raise ValueError("only references within the schema are followed")
