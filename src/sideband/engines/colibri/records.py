"""A Kimi K3 prompt as K3CHAT1 records, from which the engine builds the same markup again."""

import re

# Each marker is first replaced by a byte that UTF-8 never uses, so that a body is a plain character class.
_MARKERS = {b"<|open|>": b"\xf8", b"<|close|>": b"\xf9", b"<|sep|>": b"\xfa", b"<|end_of_msg|>": b"\xfb"}
_BODY = b"([^\xf8-\xfb]*+)"
_MAX_ITEMS = 64  # calls in a turn, and arguments in a call


def _open(header: bytes) -> bytes:
    return b"\xf8%s\xfa" % header


def _element(tag: bytes, attributes: bytes = b"", body: bytes = _BODY) -> bytes:
    return _open(tag + attributes) + body + b"\xf9%s\xfa" % tag


def _value(max_bytes: int) -> bytes:
    return b'"((?:[^"&\xf8-\xfb]|&amp;|&quot;){1,%d})"' % max_bytes


_INNER = b"(.*?)"
_MESSAGE = re.compile(_element(b"message", b' role="(system|user)"'))
_TYPED = re.compile(_element(b"message", b' role="system" type=' + _value(64)))
_RESULT = re.compile(_element(b"message", b' role="tool" tool=%s index="([1-9][0-9]{0,8})"' % _value(256)))
_THINK = b"(?:%s)?" % _element(b"think")
_TOOLS = b"(?:%s)?" % _element(b"tools", body=_INNER)
_TURN = re.compile(
    _element(b"message", b' role="assistant"', _THINK + _element(b"response") + _TOOLS), re.DOTALL
)
_CALL = re.compile(_element(b"call", b' tool=%s index="([0-9]+)"' % _value(256), _INNER), re.DOTALL)
_ARGUMENT = re.compile(_element(b"argument", b" key=%s type=%s" % (_value(256), _value(16))))
_JSON = re.compile(_element(b"json", b' type="object"'))
_HEADER = _open(b'message role="assistant"')
_OPEN_TURN = re.compile(_HEADER + _THINK + _open(b"response") + _BODY)


class _Unsayable(Exception):
    pass


def to_records(spelled: bytes) -> bytes | None:
    """None if no records give exactly this prompt. Its text is defused, so every marker in it is real."""
    for spelling, byte in _MARKERS.items():
        spelled = spelled.replace(spelling, byte)
    *messages, last = spelled.split(b"\xfb")
    try:
        return b"".join([b"K3CHAT1\n", *map(_message, messages), _ending(last)])
    except _Unsayable:
        return None


def _message(text: bytes) -> bytes:
    if match := _MESSAGE.fullmatch(text):
        return _record(b"M " + match[1], match[2])
    if match := _TYPED.fullmatch(text):
        return _record(b"Y", _unescape(match[1]), match[2])
    if match := _RESULT.fullmatch(text):
        return _record(b"O " + match[2], _unescape(match[1]), match[3])
    if not (match := _TURN.fullmatch(text)):
        raise _Unsayable
    reasoning, answer, tools = match.groups()
    if tools is None:
        return _record(b"M assistant", answer) if reasoning is None else _record(b"A", reasoning, answer)
    calls = [_call(index, *call.groups()) for index, call in enumerate(_each(_CALL, tools), 1)]
    if not calls:
        raise _Unsayable
    return _record(b"B %d" % (reasoning is not None), reasoning or b"", answer, items=calls)


def _call(index: int, name: bytes, written_index: bytes, body: bytes) -> bytes:
    if written_index != b"%d" % index:
        raise _Unsayable
    if raw := _JSON.fullmatch(body):
        return _record(b"J", _unescape(name), raw[1])
    arguments = [
        _record(b"V", _unescape(item[1]), _unescape(item[2]), item[3]) for item in _each(_ARGUMENT, body)
    ]
    return _record(b"F", _unescape(name), items=arguments)


def _ending(text: bytes) -> bytes:
    """`C` always closes the reasoning and opens the response, and it leaves out reasoning that is empty."""
    if text == _HEADER + _open(b"think"):
        return b"G 1\n"
    if not (match := _OPEN_TURN.fullmatch(text)) or match[1] == b"":
        raise _Unsayable
    return (_record(b"C", match[1] or b"", match[2]) if any(match.groups()) else b"") + b"G 0\n"


def _record(start: bytes, *fields: bytes, items: list[bytes] | None = None) -> bytes:
    numbers = [len(field) for field in fields] + ([] if items is None else [len(items)])
    return b"".join([start, *[b" %d" % number for number in numbers], b"\n", *fields, *(items or ())])


def _each(pattern: re.Pattern[bytes], text: bytes) -> list[re.Match[bytes]]:
    """The elements that make up the whole text."""
    matches: list[re.Match[bytes]] = []
    position = 0
    while position < len(text):
        if not (match := pattern.match(text, position)) or len(matches) == _MAX_ITEMS:
            raise _Unsayable
        matches.append(match)
        position = match.end()
    return matches


def _unescape(value: bytes) -> bytes:
    return value.replace(b"&quot;", b'"').replace(b"&amp;", b"&")
