"""Takes JSON schemas apart, for the grammars that write a value in a model's own way. A schema may be malformed."""

from collections.abc import Iterator
from typing import Any

from ...core.tools import Schema
from ..parsing.values import declared_types, follow

_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", *_DEFINITIONS}
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}
_PLAIN_STRING = {"type", "minLength", "maxLength"}
_DECLARE_MORE = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "unevaluatedProperties"}
_MAX_BOUND = 2**31 - 1
_TYPES = ["object", "array", "string", "number", "boolean", "null"]


def bare(schema: Any) -> Schema:
    """A schema without its annotations, such as `description`."""
    return {key: value for key, value in schema.items() if key not in _ANNOTATIONS} if isinstance(schema, dict) else {}


def closed(schema: Schema) -> Schema:
    """Makes a tool's schema an object's, and forbids undeclared arguments unless it allows or may declare more."""
    closes = ("properties" in schema or not bare(schema)) and schema.keys().isdisjoint(_DECLARE_MORE)
    return (
        ({"additionalProperties": False} if closes and _declares_required(schema) else {}) | schema | {"type": "object"}
    )


def listed_properties(schema: Schema) -> dict[str, Schema] | None:
    """An object's properties, or None if its schema says more than which there are and which are required."""
    plain = bare(schema).keys() <= _PLAIN_OBJECT and schema.get("type") == "object" and _declares_required(schema)
    properties = schema.get("properties", {})
    return properties if plain and all(isinstance(value, dict) for value in properties.values()) else None


def free_text(schema: Schema, strict: bool) -> str | None:
    """A regex for the raw text of a string, which can be held only to a length. None if the schema is no string's.

    Other keywords, and lengths that make no sense, are ignored or, if the schema is `strict`, give None.
    """
    if schema.get("type") != "string" or (strict and not schema.keys() <= _PLAIN_STRING):
        return None
    low, high = schema.get("minLength", 0), schema.get("maxLength")
    if (repeats := repetition(low, high)) is None and not strict:
        repeats = repetition(low, None) or repetition(0, high) or "*"
    return repeats and f"/(?s:.{repeats})/"


def repetition(low: Any, high: Any) -> str | None:
    """The suffix that repeats an expression from `low` to `high` times. None if the bounds make no sense."""
    if type(low) is not int or not 0 <= low <= _MAX_BOUND:
        return None
    if high is None:
        return f"{{{low},}}" if low else "*"
    return f"{{{low},{high}}}" if type(high) is int and low <= high <= _MAX_BOUND else None


def standalone(part: Schema, root: Schema) -> Schema:
    """A part of a schema, with those of the root's definitions that it needs."""
    needed: dict[str, Schema] = {}
    pending = list(_references(part))
    while pending:
        _, section, name, *_ = [*pending.pop().split("/"), "", ""]
        definition = follow(f"#/{section}/{name}", root)
        if definition is not None and name not in needed.setdefault(section, {}):
            needed[section][name] = definition
            pending += _references(definition)
    return part | needed


def refers_outside(schema: Schema) -> bool:
    """Whether any `$ref` does not name a definition plainly, so that `standalone` would break it."""
    prefixes = tuple(f"#/{section}/" for section in _DEFINITIONS)
    return any(not each.startswith(prefixes) or "%" in each or "~" in each for each in _references(schema))


def outline(schema: Any, depth: int) -> Schema:
    """A far smaller and looser schema: only types, properties and items, down to `depth` levels."""
    if not isinstance(schema, dict):
        return {}
    kept = {key: schema[key] for key in ("type", "required") if key in schema}
    if depth and isinstance(properties := schema.get("properties"), dict):
        kept["properties"] = {key: outline(value, depth - 1) for key, value in properties.items()}
        if schema.get("additionalProperties") is False and "patternProperties" not in schema:
            kept["additionalProperties"] = False
    if depth and "items" in schema and "prefixItems" not in schema:
        kept["items"] = outline(schema["items"], depth - 1)
    return kept or {"type": _TYPES}


def root_type(schema: Schema) -> Schema:
    """The loosest form of a schema: any value of the types that it mentions, or else any object."""
    mentioned = declared_types(schema, schema)
    types = [each for each in _TYPES if each in mentioned] or ["object"]
    return {"type": types if len(types) > 1 else types[0]}


def takes_any_object(schema: Schema) -> bool:
    return bare(schema) == {"type": "object"}


def _declares_required(schema: Schema) -> bool:
    """Whether each key that an object's schema requires is among its properties."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    return (
        isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
    )


def _references(schema: Any) -> Iterator[str]:
    """Yields each `$ref` in a schema, however deep."""
    pending = [schema]
    while pending:
        if isinstance(node := pending.pop(), dict):
            if isinstance(reference := node.get("$ref"), str):
                yield reference
            pending += node.values()
        elif isinstance(node, list):
            pending += node
