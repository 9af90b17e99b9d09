"""The grammar of calls in a model's own format, with arguments that keep to each tool's schema."""

import re
from typing import Any

from ..parsing.formats import Parameters, Syntax
from ..parsing.values import declared_types, follow
from ..tools import Schema, Tool, Toolset
from .lark import ANY, Lark, either

_NUMBER = "\0"  # stands for the number in a call's id
_PLAIN_KEY = re.compile(r'[^<>"\n]+')
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}
_PLAIN_STRING = {"type", "minLength", "maxLength"}


def calls_rule(lark: Lark, syntax: Syntax, tools: Toolset, after_text: str | None = None) -> str:
    """`after_text` is free text that comes first, and ends at the format's trigger."""
    lead = syntax.opening + syntax.start
    call = lark.rule(either(_call(lark, syntax, tool) for tool in tools.allowed))
    first = lark.literal(lead)
    if after_text:
        first = f"{lark.through(after_text, syntax.trigger)} {lark.literal(lead.partition(syntax.trigger)[2])}"
    several = tools.parallel and syntax.separator is not None
    further = f"({lark.literal(f'{syntax.separator}{syntax.start}')} {call})*" if several else ""
    return f"{first} {call} {further} {lark.literal(syntax.closing)}"


def _call(lark: Lark, syntax: Syntax, tool: Tool) -> str:
    """From the name on. Every format with parameters also takes a JSON object, which can express any schema."""
    head, schema = _head(lark, syntax, tool.name), _closed(tool.parameters)
    arguments = _parameters(lark, syntax.parameters, schema, tool.strict) if syntax.parameters else None
    if arguments is None:
        arguments = lark.json(schema, lenient=not tool.strict)
    return f"{head} {arguments} {lark.literal(syntax.tail)}"


def _head(lark: Lark, syntax: Syntax, name: str) -> str:
    head = syntax.head(name, _NUMBER).removeprefix(syntax.start)
    if syntax.envelope:  # the brace and the key are lexemes, as in an answer in JSON, which may begin in the same way
        return " ".join(map(lark.literal, head.partition('"name"')))
    return " /[0-9]{1,4}/ ".join(map(lark.literal, head.split(_NUMBER)))


def _closed(schema: Schema) -> Schema:
    """A function takes the arguments that it declares, unless it says that it takes others."""
    if "properties" in schema or schema.keys() <= _ANNOTATIONS:
        return {"type": "object", "additionalProperties": False} | schema
    return {"type": "object"} | schema


def _parameters(lark: Lark, form: Parameters, schema: Schema, strict: bool) -> str | None:
    """None if they cannot say exactly what the schema does."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not (
        schema.keys() <= _PLAIN_OBJECT | _ANNOTATIONS
        and (schema["type"], schema.get("additionalProperties")) == ("object", False)
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and all(_PLAIN_KEY.fullmatch(key) and isinstance(value, dict) for key, value in properties.items())
    ):
        return None
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    rules = []
    for key, value in properties.items():
        if _refers_outside(value | definitions):
            return None
        if (types := declared_types(value, schema)) and "string" not in types:
            head = lark.literal(form.start + key + (form.json_middle or form.middle))
            rule = f"{head} {lark.json(value | definitions, lenient=not strict)} {lark.literal(form.end)}"
        elif raw := _raw(lark, form, form.start + key, value, schema):
            rule = raw
        else:
            return None
        rules.append(f"({rule} {lark.literal(form.separator)}){'' if key in required else '?'}")
    return " ".join(rules)


def _raw(lark: Lark, form: Parameters, start: str, value: Any, root: Schema) -> str | None:
    """A parameter that is a string with no more than a length or a list of values, or such a string or null."""
    match _bare(follow(value["$ref"], root) if _bare(value).keys() == {"$ref"} else value):
        case {"anyOf": [other, {"type": "null"}], **rest} if not rest and isinstance(other, dict):
            string = _raw_string(lark, form, start, _bare(other))
        case {"type": ["string", "null"], **rest} if "enum" not in rest:
            string = _raw_string(lark, form, start, {"type": "string", **rest})
        case plain:
            return _raw_string(lark, form, start, plain)
    null = f"{lark.literal(start + (form.json_middle or form.middle))} {lark.literal('null' + form.end)}"
    return string and either([string, null])


def _raw_string(lark: Lark, form: Parameters, start: str, value: Schema) -> str | None:
    head, tag = lark.literal(start + form.middle), form.end.strip()
    match value:
        case {"enum": [_, *_] as texts, **rest} if rest in ({}, {"type": "string"}):
            if all(isinstance(text, str) and tag not in text for text in texts):
                return f"{head} {either(lark.literal(text + form.end) for text in texts)}"
        case {"type": "string"} if value.keys() <= _PLAIN_STRING:
            low, high = value.get("minLength", 0), value.get("maxLength")
            if type(low) is int and (high is None or type(high) is int):
                pattern = f"/(?s:.{{{low},{'' if high is None else high}}})/" if low or high is not None else ANY
                return f"{head} {lark.through(lark.text([tag], pattern), form.end)}"
    return None


def _bare(schema: Any) -> Schema:
    return {key: value for key, value in schema.items() if key not in _ANNOTATIONS} if isinstance(schema, dict) else {}


def _refers_outside(node: Any) -> bool:
    """Whether a `$ref` points elsewhere than to the definitions, which are all that a parameter takes along."""
    if isinstance(node, dict):
        reference = node.get("$ref")
        if isinstance(reference, str) and not reference.startswith(("#/$defs/", "#/definitions/")):
            return True
    return isinstance(node, dict | list) and any(
        map(_refers_outside, node.values() if isinstance(node, dict) else node)
    )
