"""What a tool's JSON Schema says about the type of a value. A schema that makes no sense says nothing."""

import re
from functools import cached_property
from typing import Any
from urllib.parse import unquote

Node = dict[str, Any]

_MAX_DEPTH = 64
_INDEX = re.compile("[0-9]{1,9}")
_TYPE_OF = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# Tools that were written for Gemini have types in capitals, and those made from Python have its names.
_TYPE_NAMED = {name: name for name in _TYPE_OF.values()} | {t.__name__: name for t, name in _TYPE_OF.items()}
_IMPLIED_BY = {"properties": "object", "items": "array"}
_IMPLIED_BY |= dict.fromkeys(("pattern", "minLength", "maxLength"), "string")


class Schema:
    """The alternatives for one value, within the document that their references point into."""

    def __init__(self, root: Node, nodes: list[Any]) -> None:
        self._root = root
        self._nodes = nodes
        self._children: dict[str | int, Schema] = {}

    @cached_property
    def types(self) -> frozenset[str]:
        """Empty if none is declared. `number` comes with `integer`."""
        return self._any_of(self._nodes, {}, 0)

    def declares(self, key: str) -> bool:
        return any(key in _object(node.get("properties")) for node in self._branches)

    def member(self, key: str) -> "Schema":
        if key not in self._children:
            if self.declares(key):
                nodes = [_object(node.get("properties")).get(key) for node in self._branches]
            else:  # a client's patterns are never run, so each counts as a match
                nodes = [node.get("additionalProperties") for node in self._branches]
                for node in self._branches:
                    nodes += _object(node.get("patternProperties")).values()
            self._children[key] = Schema(self._root, nodes)
        return self._children[key]

    def item(self, index: int) -> "Schema":
        index = min(index, max(map(len, self._tuples), default=0))
        if index not in self._children:
            nodes = [
                leading[index] if index < len(leading) else node.get("additionalItems", node.get("items"))
                for node, leading in zip(self._branches, self._tuples, strict=True)
            ]
            self._children[index] = Schema(self._root, nodes)
        return self._children[index]

    @cached_property
    def _tuples(self) -> list[list[Any]]:
        return [_array(node.get("prefixItems", node.get("items"))) for node in self._branches]

    @cached_property
    def _branches(self) -> list[Node]:
        """Every node that references and combinations lead to, once each."""
        found: dict[int, Node] = {}
        pending = list(self._nodes)
        while pending:
            node = pending.pop()
            if isinstance(node, dict) and id(node) not in found:
                found[id(node)] = node
                pending += [self._target(node), node.get("then"), node.get("else")]
                pending += [part for word in ("allOf", "anyOf", "oneOf") for part in _array(node.get(word))]
        return list(found.values())

    def _any_of(self, nodes: list[Any], known: dict[int, frozenset[str]], depth: int) -> frozenset[str]:
        return frozenset().union(*[self._types(node, known, depth + 1) for node in nodes])

    def _types(self, node: Any, known: dict[int, frozenset[str]], depth: int) -> frozenset[str]:
        if not isinstance(node, dict) or depth > _MAX_DEPTH:
            return frozenset()
        if id(node) not in known:
            known[id(node)] = frozenset()  # what a cycle finds
            groups = [[part] for part in (self._target(node), *_array(node.get("allOf")))]
            groups += [_array(node.get("anyOf")), _array(node.get("oneOf"))]
            limits = [*_own_limits(node), *[self._any_of(group, known, depth) for group in groups]]
            limits = [limit for limit in limits if limit]
            types = frozenset.intersection(*limits) if limits else _implied(node)
            known[id(node)] = types | {"null"} if types and node.get("nullable") is True else types
        return known[id(node)]

    def _target(self, node: Node) -> Any:
        reference = node.get("$ref")
        if not isinstance(reference, str) or not (reference + "/").startswith("#/"):
            return None
        target: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(target, list) and _INDEX.fullmatch(step) and int(step) < len(target):
                target = target[int(step)]
            else:
                target = _object(target).get(step.replace("~1", "/").replace("~0", "~"))
        return target


def _own_limits(node: Node) -> list[frozenset[str]]:
    declared = [str(name).lower() for name in _array(node.get("type")) or [node.get("type")]]
    values = [node["const"]] if "const" in node else _array(node.get("enum"))
    limits = [
        frozenset(_TYPE_NAMED[name] for name in declared if name in _TYPE_NAMED),
        frozenset(_TYPE_OF.get(type(value), "string") for value in values),
    ]
    return [limit | {"integer"} if "number" in limit else limit for limit in limits]


def _implied(node: Node) -> frozenset[str]:
    return frozenset(name for word, name in _IMPLIED_BY.items() if word in node)


def _object(value: Any) -> Node:
    return value if isinstance(value, dict) else {}


def _array(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
