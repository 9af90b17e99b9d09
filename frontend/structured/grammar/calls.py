"""Builds the grammar of tool calls in a model's own format, with arguments that fit each tool's schema."""

import re
from typing import Any

from ...core.tools import Schema, Tool, Toolset
from ..parsing.cursor import words
from ..parsing.formats import Parameters, ToolCallFormat
from ..parsing.values import declared_types, follow
from .lark import ANY, Lark, either

_NUMBER = "\0"  # stands for the number in a call's id
_PLAIN_KEY = re.compile(r'[^<>"\n]+')
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}
_DECLARE_MORE = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "unevaluatedProperties"}
_PLAIN_STRING = {"type", "minLength", "maxLength"}


def calls_rule(lark: Lark, call_format: ToolCallFormat, tools: Toolset, after_text: str | None = None) -> str:
    """The Lark expression for one call or, if parallel calls are allowed, several.

    `after_text` is an expression for free text that comes first, and ends at the format's trigger.
    """
    lead = call_format.opening + call_format.start
    call = lark.rule(either(_call(lark, call_format, tool) for tool in tools.allowed))
    first = lark.literal(lead)
    if after_text:
        first = (
            f"{lark.through(after_text, call_format.trigger)} {lark.literal(lead.partition(call_format.trigger)[2])}"
        )
    several = tools.parallel and call_format.separator is not None
    further = f"({lark.literal(f'{call_format.separator}{call_format.start}')} {call})*" if several else ""
    return f"{first} {call} {further} {lark.literal(call_format.closing)}"


def _call(lark: Lark, call_format: ToolCallFormat, tool: Tool) -> str:
    """The expression for a call of one tool, from its name on.

    A format with tagged parameters also takes a JSON object, which is used for schemas that the tags cannot express.
    """
    head, schema = _head(lark, call_format, tool.name), _closed(tool.parameters)
    native = _parameters(lark, call_format, call_format.parameters, schema, tool) if call_format.parameters else None
    if native is None:
        arguments = lark.json(schema, tool)
    elif schema.get("additionalProperties") is False:
        arguments = native
    else:  # only JSON allows undeclared arguments
        arguments = either([native, lark.json(schema, tool)])
    return f"{head} {arguments} {lark.literal(call_format.tail)}"


def _head(lark: Lark, call_format: ToolCallFormat, name: str) -> str:
    """The expression for the part of a call between the format's `start` and the arguments."""
    head = call_format.head(name, _NUMBER).removeprefix(call_format.start)
    if call_format.envelope:  # the brace and the key are separate lexemes, as in a JSON answer that begins alike
        return " ".join(map(lark.literal, head.partition('"name"')))
    return " /[0-9]{1,4}/ ".join(map(lark.literal, head.split(_NUMBER)))


def _closed(schema: Schema) -> Schema:
    """Forbids undeclared arguments in a tool's schema, unless it allows them or may declare more elsewhere."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    closes = (
        ("properties" in schema or schema.keys() <= _ANNOTATIONS)
        and schema.keys().isdisjoint(_DECLARE_MORE)
        and _all_declared(required, properties)
    )
    return {"type": "object"} | ({"additionalProperties": False} if closes else {}) | schema


def _all_declared(required: Any, properties: Any) -> bool:
    return (
        isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
    )


def _parameters(lark: Lark, call_format: ToolCallFormat, form: Parameters, schema: Schema, tool: Tool) -> str | None:
    """The expression for a tool's arguments as tagged parameters.

    Returns None if tags cannot list what the schema declares or, for a strict tool, cannot enforce all of it.
    """
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not (
        schema.keys() <= _PLAIN_OBJECT | _ANNOTATIONS
        and schema["type"] == "object"
        and (schema.get("additionalProperties") is False or (properties and not tool.strict))
        and _all_declared(required, properties)
        and all(_PLAIN_KEY.fullmatch(key) and isinstance(value, dict) for key, value in properties.items())
    ):
        return None
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    if properties and _refers_outside([properties, definitions]):
        return None
    strings = _Strings(lark, call_format, form, tool.strict)
    rules = []
    for key, value in properties.items():
        if (types := declared_types(value, schema)) and "string" not in types:
            head = lark.literal(form.start + key + (form.json_middle or form.middle))
            rule = f"{head} {lark.json(value | definitions, tool)} {lark.literal(form.end)}"
        elif raw := strings.parameter(form.start + key, value, schema):
            rule = raw
        else:
            return None
        rules.append(f"({rule} {lark.literal(form.separator)}){'' if key in required else '?'}")
    return " ".join(rules)


class _Strings:
    """Writes the expressions for string parameters, whose values are raw text with no quotes.

    Raw text can be held to a length or to a list of values. Other keywords are ignored or, if the tool is strict, make
    the parameter inexpressible.
    """

    def __init__(self, lark: Lark, call_format: ToolCallFormat, form: Parameters, strict: bool) -> None:
        self._lark = lark
        self._form = form
        self._strict = strict
        self._ends = [form.end.strip()]  # the texts at which the parser might end a value
        if call_format.may_omit_end_tag:
            self._ends += ["\n" + form.start, words(call_format.end)[-1]]

    def parameter(self, start: str, value: Any, root: Schema) -> str | None:
        """The expression for a parameter that is a string or a nullable string, or None if it is inexpressible."""
        lark, form = self._lark, self._form
        match _bare(follow(value["$ref"], root) if _bare(value).keys() == {"$ref"} else value):
            case {"anyOf": [other, {"type": "null"}], **rest} if not rest and isinstance(other, dict):
                string = self._string(start, _bare(other))
            case {"type": ["string", "null"], **rest} if "enum" not in rest:
                string = self._string(start, {"type": "string", **rest})
            case plain:
                return self._string(start, plain)
        null = f"{lark.literal(start + (form.json_middle or form.middle))} {lark.literal('null' + form.end)}"
        return string and either([string, null])

    def _string(self, start: str, value: Schema) -> str | None:
        lark, form = self._lark, self._form
        head = lark.literal(start + form.middle)
        match value:
            case {"enum": [_, *_] as texts, **rest} if rest in ({}, {"type": "string"}):
                if all(isinstance(text, str) and not any(end in text for end in self._ends) for text in texts):
                    return f"{head} {either(lark.literal(text + form.end) for text in texts)}"
            case {"const": text, **rest}:
                return self._string(start, {**rest, "enum": [text]})
            case _ if self._is_free(value):
                low, high = value.get("minLength", 0), value.get("maxLength")
                if type(low) is int and (high is None or type(high) is int):
                    pattern = f"/(?s:.{{{low},{'' if high is None else high}}})/" if low or high is not None else ANY
                    return f"{head} {lark.through(lark.text(self._ends, pattern), form.end)}"
        return None

    def _is_free(self, value: Schema) -> bool:
        """Whether any text of the right length fits the schema. False if the value may be of another type."""
        return value.get("type") == "string" and (value.keys() <= _PLAIN_STRING or not self._strict)


def _bare(schema: Any) -> Schema:
    """A schema without its annotations, such as `description`."""
    return {key: value for key, value in schema.items() if key not in _ANNOTATIONS} if isinstance(schema, dict) else {}


def _refers_outside(node: Any) -> bool:
    """Whether any `$ref` points outside the definitions, which are all that a parameter's own grammar gets."""
    if isinstance(node, dict):
        reference = node.get("$ref")
        if isinstance(reference, str) and not reference.startswith(("#/$defs/", "#/definitions/")):
            return True
    return isinstance(node, dict | list) and any(
        map(_refers_outside, node.values() if isinstance(node, dict) else node)
    )
