"""Builds the grammar of tool calls in a model's own format, with arguments that fit each tool's schema."""

import re
from typing import Any

from ...core.tools import Schema, Tool, Toolset
from ..parsing.cursor import words
from ..parsing.formats import Parameters, ToolCallFormat
from ..parsing.values import declared_types, follow
from .lark import Lark, either
from .notation import NotationRules
from .schemas import bare, closed, free_text, listed_properties, refers_outside, standalone, takes_any_object

_NUMBER = "\0"  # stands for the number in a call's id
_PLAIN_KEY = re.compile(r'[^<>"\n]+')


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
    """The expression for a call of one tool, from its name on."""
    head, arguments = _head(lark, call_format, tool.name), _arguments(lark, call_format, tool)
    return f"{head} {arguments} {lark.literal(call_format.tail)}"


def _arguments(lark: Lark, call_format: ToolCallFormat, tool: Tool) -> str:
    """The expression for a tool's arguments.

    A format with tagged parameters also takes a JSON object, which is used for schemas that the tags cannot express.
    """
    schema = closed(tool.parameters)
    if call_format.notation:
        return NotationRules(lark, call_format.notation, tool, schema).arguments()
    native = _parameters(lark, call_format, call_format.parameters, schema, tool) if call_format.parameters else None
    if native is not None and schema.get("additionalProperties") is False:
        return native
    return either(filter(None, [native, lark.json(schema, tool.strict, tool.name)]))  # only JSON takes undeclared ones


def _head(lark: Lark, call_format: ToolCallFormat, name: str) -> str:
    """The expression for the part of a call between the format's `start` and the arguments."""
    head = call_format.head(name, _NUMBER).removeprefix(call_format.start)
    if call_format.envelope:  # the brace and the key are separate lexemes, as in a JSON answer that begins alike
        return " ".join(map(lark.literal, head.partition('"name"')))
    return " /[0-9]{1,4}/ ".join(map(lark.literal, head.split(_NUMBER)))


def _parameters(lark: Lark, call_format: ToolCallFormat, form: Parameters, schema: Schema, tool: Tool) -> str | None:
    """The expression for a tool's arguments as tagged parameters.

    Returns None if tags cannot list what the schema declares or, for a strict tool, cannot enforce all of it.
    """
    strings = _Strings(lark, call_format, form, tool.strict)
    if takes_any_object(schema) and not tool.strict:
        return f"({strings.any_parameter()} {lark.literal(form.separator)})*"
    properties, required = listed_properties(schema), schema.get("required", [])
    if (
        properties is None
        or not (schema.get("additionalProperties") is False or (properties and not tool.strict))
        or not all(map(_PLAIN_KEY.fullmatch, properties))
        or (properties and refers_outside(schema))
    ):
        return None
    rules = []
    for key, value in properties.items():
        if (types := declared_types(value, schema)) and "string" not in types:
            head = lark.literal(form.start + key + (form.json_middle or form.middle))
            rule = f"{head} {lark.json(standalone(value, schema), tool.strict, tool.name)} {lark.literal(form.end)}"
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
        match bare(follow(value["$ref"], root) if bare(value).keys() == {"$ref"} else value):
            case {"anyOf": [other, {"type": "null"}], **rest} if not rest and isinstance(other, dict):
                string = self._string(start, bare(other))
            case {"type": ["string", "null"], **rest} if "enum" not in rest:
                string = self._string(start, {"type": "string", **rest})
            case plain:
                return self._string(start, plain)
        null = f"{lark.literal(start + (form.json_middle or form.middle))} {lark.literal('null' + form.end)}"
        return string and either([string, null])

    def any_parameter(self) -> str:
        """The expression for a parameter with any key and any value, since raw text covers JSON too."""
        lark, form = self._lark, self._form
        middle = either(map(lark.literal, filter(None, [form.middle, form.json_middle])))
        value = lark.through(lark.text(self._ends), form.end)
        return lark.rule(f"{lark.literal(form.start)} /{_PLAIN_KEY.pattern}/ {middle} {value}")

    def _string(self, start: str, value: Schema) -> str | None:
        lark, form = self._lark, self._form
        head = lark.literal(start + form.middle)
        match value:
            case {"enum": [_, *_] as texts, **rest} if rest in ({}, {"type": "string"}):
                if all(isinstance(text, str) and not any(end in text for end in self._ends) for text in texts):
                    return f"{head} {either(lark.literal(text + form.end) for text in texts)}"
            case {"const": text, **rest}:
                return self._string(start, {**rest, "enum": [text]})
            case _ if pattern := free_text(value, self._strict):
                return f"{head} {lark.through(lark.text(self._ends, pattern), form.end)}"
        return None
