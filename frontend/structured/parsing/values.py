"""Converts to JSON the arguments that a format writes without quotes, using the types in the tool's schema."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from ...core.tools import Schema
from .cursor import Cursor, Scan, Sink
from .literals import PYTHON_WORDS, read_value, to_json

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
_STARTS = {
    **dict.fromkeys(("true", "false", "True", "False"), "boolean"),
    **dict.fromkeys(("null", "None"), "null"),
    **dict.fromkeys("-0123456789", "number"),
    "[": "array",
    "{": "object",
}
_OPENS_JSON = re.compile(r'[\[\s]*(\{\s*)?"|\[[\[\s]*[-\d]')  # as opposed to prose in brackets
_HEAD_CHARS = 64

NOT_STRING = set(_STARTS.values())


def decode(text: str) -> object:
    """Decodes JSON, or returns `UNSET` if the text is not JSON."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return msgspec.UNSET


def follow(reference: Any, root: Schema) -> Any:
    """Resolves a `$ref` within the schema `root`, or returns None if it cannot."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    node: Any = root
    for key in reference.split("/")[1:]:
        node = node.get(key) if isinstance(node, dict) else None
    return node


def declared_types(schema: Any, root: Schema) -> set[str]:
    """The JSON types that a schema mentions for its value."""
    types: set[str] = set()
    for node in _branches(schema, root):
        named = [node["type"]] if isinstance(node.get("type"), str) else _items(node, "type")
        types.update("number" if name == "integer" else str(name) for name in named)
        values = [node["const"]] if "const" in node else _items(node, "enum")
        types.update(_TYPES[type(value)] for value in values)
    return types


class Signature:
    """What a tool's schema says of its parameters, in any of its branches."""

    def __init__(self, root: Schema) -> None:
        self.declared: dict[str, list[Any]] = {}
        self._others: list[Any] = []
        self._root = root
        for node in _branches(root, root):
            self._others.append(node.get("additionalProperties"))
            if isinstance(properties := node.get("properties"), dict):
                for key, schema in properties.items():
                    self.declared.setdefault(key, []).append(schema)

    def types(self, key: str) -> set[str]:
        """The JSON types that the schema allows for the parameter `key`."""
        return declared_types({"anyOf": self.declared.get(key, self._others)}, self._root)


class ValueWriter:
    """Streams a raw parameter value as JSON, holding its text back only until its start shows the type.

    A declared string is never trimmed or converted. A value whose type stays in doubt is held until its end: one with
    no declared type, or one that may be a string and starts like another of its types.
    """

    def __init__(self, types: set[str], write: Sink) -> None:
        self._types = types
        self._write = write
        self._head = ""
        self._held: list[str] = []
        self._kind: Literal["string", "nested"] | None = None
        self._cursor = Cursor()
        self._repair = self._read_nested()
        self.push("")

    def push(self, text: str) -> None:
        if self._kind is None:
            self._held.append(text)
            self._head = (self._head + text)[:_HEAD_CHARS]
            self._kind = _evident_kind(self._head.strip(), self._types)
            if self._kind is None:
                return
            text = "".join(self._held)
            self._write('"' if self._kind == "string" else "")
        if self._kind == "string":
            self._write(json.dumps(text, ensure_ascii=False)[1:-1])
        else:
            self._cursor.feed(text)
            next(self._repair, None)

    def close(self, whole: bool) -> None:
        """Ends the value. If it is not `whole`, because the text was cut off, its JSON is left unfinished."""
        if self._kind is None:
            text = "".join(self._held)
            self._write(_to_json(text, self._types) if whole else text)
        elif self._kind == "string":
            self._write('"' if whole else "")
        else:
            self._cursor.ended = True
            next(self._repair, None)

    def _read_nested(self) -> Scan[None]:
        yield from read_value(self._cursor, self._write)
        yield from self._cursor.until((), self._write)


def _evident_kind(head: str, types: set[str]) -> Literal["string", "nested"] | None:
    """Whether a value that starts with `head` is a string, or an array or object. None if that is still open."""
    possible = {kind for start, kind in _STARTS.items() if start.startswith(head) or head[:1] == start} & types
    if "string" in types:
        return None if possible else "string"
    return "nested" if possible and _OPENS_JSON.match(head) else None


def _to_json(text: str, types: set[str]) -> str:
    """Converts a complete raw value to JSON.

    It becomes a string if it is neither JSON nor Python's spelling of it, or if the schema allows a string and not the
    type that it would convert to.
    """
    normalized = PYTHON_WORDS.get(text.strip(), text.strip())
    if normalized.startswith(("[", "{")) or (normalized.startswith("(") and "array" in types):
        normalized = to_json(normalized) or normalized
    found = _TYPES.get(type(decode(normalized)), "string")
    converts = found != "string" and (found in types or "string" not in types)
    return normalized if converts else json.dumps(text, ensure_ascii=False)


def _branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """Yields a schema and those that it is composed of. The schema may be malformed, and may refer to itself."""
    pending, seen = [schema], set()
    while pending:
        if isinstance(node := pending.pop(), dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            pending.append(follow(node.get("$ref"), root))
            pending += [*_items(node, "anyOf"), *_items(node, "oneOf"), *_items(node, "allOf")]


def _items(node: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := node.get(keyword), list) else []
