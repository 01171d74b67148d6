"""Runs a model's own chat template so that only the template's literals can give control tokens.

Each control token that a literal spells is replaced, before compiling, by its id between two secret
marks, and the output is split at those. Clients' text is never scanned, and cannot spell the mark.
"""

import json
import re
import secrets
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sideband.codec.renderer import Piece, splitter
from sideband.codec.vocabulary import Vocabulary
from sideband.errors import BadRequest, SetupError

# Digits and punctuation only, so that filters such as `trim` and `upper` leave it alone.
MARK = f"^{secrets.randbits(96):029d}^"
_DICT_ATTRIBUTES = frozenset(dir(dict))
# `{% generation %}` only marks tokens for training.
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*-?%\})")


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja finds `message.role` by catching an AttributeError, which is most of a template's time.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


@lru_cache(16)
def _encoder(
    ensure_ascii: bool, indent: int | None, separators: Any, sort_keys: bool
) -> Callable[[Any], str]:
    return json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    ).encode


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return _encoder(ensure_ascii, indent, separators and tuple(separators), sort_keys)(value)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


# The environment that transformers gives a template, which is the one that vendors test in.
_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
_SANDBOX.filters["tojson"] = _tojson
_SANDBOX.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}


class Template:
    """`tokens` are the variables such as `bos_token`. With `marked` off it runs as the vendor runs it."""

    def __init__(
        self, source: str, tokens: dict[str, str], vocabulary: Vocabulary, marked: bool = True
    ) -> None:
        self._vocabulary = vocabulary
        split = splitter(vocabulary.controls if marked else {})
        self.tokens = {name: join(split(spelling)) for name, spelling in tokens.items()}
        source = _GENERATION.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
        try:
            tree = _SANDBOX.parse(source)
            for node in tree.find_all((nodes.Const, nodes.TemplateData)):
                if isinstance(node, nodes.TemplateData):
                    node.data = join(split(node.data))
                elif isinstance(node, nodes.Const) and isinstance(node.value, str):
                    node.value = join(split(node.value))
            self.names = frozenset(node.name for node in tree.find_all(nodes.Name))
            self._compiled = _SANDBOX.from_string(tree)
        except TemplateError as error:
            raise SetupError(f"the chat template does not compile: {self._unmark(str(error))}") from None

    def run(self, variables: dict[str, Any]) -> str:
        try:
            return self._compiled.render(variables | self.tokens)
        except Exception as error:  # a template is a program, and can fail as any can
            cause = self._unmark(str(error))[:300]
            raise BadRequest(f"The model's chat template refuses this request: {cause}", "messages") from None

    def _unmark(self, text: str) -> str:
        spellings = self._vocabulary.spellings
        text = re.sub(
            rf"{re.escape(MARK)}(\d+){re.escape(MARK)}", lambda m: spellings.get(int(m[1]), ""), text
        )
        return re.sub(r"\d{4,}", lambda digits: "" if digits[0] in MARK else digits[0], text)


def join(pieces: list[Piece]) -> str:
    return "".join([piece if isinstance(piece, str) else f"{MARK}{piece}{MARK}" for piece in pieces])


def split(marked: str) -> list[Piece]:
    return [int(part) if index & 1 else part for index, part in enumerate(marked.split(MARK)) if part]
