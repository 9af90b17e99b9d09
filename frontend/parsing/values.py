"""Gives a type to an argument that a format writes with no quotes, from the tool's schema."""

import json
from typing import Any

import msgspec

from ..tools import Schema

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates print them
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}


def decode(text: str) -> object:
    """The JSON value, or `UNSET` if the text is not one."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return msgspec.UNSET


def follow(reference: Any, root: Schema) -> Any:
    """What a `$ref` within the schema points to, or None."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    node: Any = root
    for key in reference.split("/")[1:]:
        node = node.get(key) if isinstance(node, dict) else None
    return node


def declared_types(schema: Any, root: Schema) -> set[str]:
    """The JSON types that a schema mentions for its value. It may be malformed, and may refer to itself."""
    types: set[str] = set()
    pending, seen = [schema], set()
    while pending:
        if not isinstance(node := pending.pop(), dict) or id(node) in seen:
            continue
        seen.add(id(node))
        named = [node["type"]] if isinstance(node.get("type"), str) else _items(node, "type")
        types.update("number" if name == "integer" else str(name) for name in named)
        values = [node["const"]] if "const" in node else _items(node, "enum")
        types.update(_TYPES[type(value)] for value in values)
        pending += [follow(node.get("$ref"), root), *_items(node, "anyOf"), *_items(node, "oneOf")]
        pending += _items(node, "allOf")
    return types


def to_json(text: str, types: set[str]) -> str:
    """A value that does not convert is a string. So is one that may be a string, and would convert to a wrong type."""
    spelt = _PYTHON_WORDS.get(text.strip(), text.strip())
    found = _TYPES.get(type(decode(spelt)), "string")
    converts = found != "string" and (found in types or "string" not in types)
    return spelt if converts else json.dumps(text, ensure_ascii=False)


def _items(node: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := node.get(keyword), list) else []
