"""Shows a model every name, description and allowed value of its tools.

Most templates print a tool as JSON. Others write a notation of their own, and drop or refuse whatever part of JSON
Schema their author did not think of. A tool is tried on the template with a mark in the place of each such word.
"""

import json
from collections.abc import Callable
from typing import Any

from ...core.tools import Schema, Tool
from ...text.chat_template import ChatMessage, ChatTemplate, Treatment, mark

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_INNER_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "if", "then", "else")
_KEYWORDS = ("type", "description", "properties", "required", "nullable")  # templates mistake properties for these
_MAX_TRIED_PROPERTIES = 256  # each takes a rendering of its own
_ASK = [ChatMessage("user", "Hi")]


def tool_specs(tools: list[Tool], template: ChatTemplate) -> list[dict[str, Any]]:
    """What to give the template as its `tools`."""
    return [_suited(tool.spec_with(template.caps.needs), template) for tool in tools]


def _suited(spec: dict[str, Any], template: ChatTemplate) -> dict[str, Any]:
    """The spec as it is, or else in plainer keywords. What is lost even so goes into its description, as JSON."""
    function = spec["function"]
    schema = function.get("parameters") or {}

    def changed(**members: Any) -> dict[str, Any]:
        return {"type": "function", "function": function | members}

    def treatment(parameters: Schema) -> Treatment:
        return template.treats(_ASK, [_marked(changed(parameters=parameters))])

    if template.treats(_ASK, [_marked(spec)]) == "shown" or treatment(_object({})) != "shown":
        return spec
    if treatment(plain := _plain(schema)) == "shown":
        return changed(parameters=plain)
    kept: dict[str, Any] = {}
    lost: dict[str, Any] = {}
    for name, value in _properties(plain).items():
        found = treatment(_object({name: value})) if len(kept) < _MAX_TRIED_PROPERTIES else "refused"
        kept[name] = _outline(value) if found == "refused" else value
        if found != "shown":
            lost[name] = _properties(schema).get(name, value)
    rest = {key: value for key, value in schema.items() if key not in ("type", "properties", "required")}
    more = json.dumps(({"properties": lost} if lost else {}) | rest, ensure_ascii=False)
    required = schema.get("required")
    return changed(
        description=f"{function.get('description') or ''} More of its arguments' JSON Schema: {more}".lstrip(),
        parameters=_object(kept) | ({"required": required} if isinstance(required, list) else {}),
    )


def _object(properties: dict[str, Any]) -> Schema:
    return {"type": "object", "properties": properties}


def _properties(schema: Schema) -> dict[str, Any]:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _outline(schema: Any) -> Schema:
    keys = ("type", "description") if isinstance(schema, dict) else ()
    return {key: schema[key] for key in keys if isinstance(schema.get(key), str)}


def _mapped(schema: Schema, change: Callable[[Any], Any]) -> Schema:
    """A copy of a schema, with a change made to each schema that is directly within it."""
    result = dict(schema)
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            result[key] = {name: change(each) for name, each in value.items()}
        elif key in _INNER_SCHEMAS and isinstance(value, dict | list):
            result[key] = list(map(change, value)) if isinstance(value, list) else change(value)
    return result


def _plain(schema: Any) -> Any:
    """The same schema in the keywords that transformers writes for a Python function, which templates know."""
    if not isinstance(schema, dict):
        return {} if schema is True else schema
    match schema := _mapped(schema, _plain):
        case {"anyOf": [dict(other), {"type": "null"}] | [{"type": "null"}, dict(other)]}:
            rest = {key: value for key, value in schema.items() if key != "anyOf"}
            if other.keys().isdisjoint(rest):  # or one description would replace the other
                schema = other | rest | {"nullable": True}
        case {"type": [str(kind), "null"] | ["null", str(kind)]}:
            schema = schema | {"type": kind, "nullable": True}
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if isinstance(values := schema.get("enum"), list):
        schema["enum"] = [value for value in values if value is not None]
        if all(isinstance(value, str) for value in schema["enum"]):
            schema.setdefault("type", "string")
        if None in values or schema.get("nullable"):
            schema["description"] = f"{schema.get('description', '')} May be null.".lstrip()
    return schema


def _marked(spec: dict[str, Any]) -> dict[str, Any]:
    """The spec with a mark, of the same type, for each name, description and allowed value."""
    numbers: dict[Any, int] = {}

    def marked(word: Any) -> Any:
        if type(word) not in (str, int, float) or word == "":
            return word
        return type(word)(mark(numbers.setdefault(word, len(numbers))))

    def marked_schema(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        schema = _mapped(schema, marked_schema)
        schema |= {key: marked(schema[key]) for key in ("description", "const") if key in schema}
        if isinstance(values := schema.get("enum"), list):
            schema["enum"] = list(map(marked, values))
        if properties := _properties(schema):
            schema["properties"] = {key if key in _KEYWORDS else marked(key): properties[key] for key in properties}
        return schema

    function = dict(spec["function"])
    function |= {key: marked(function[key]) for key in ("name", "description") if key in function}
    if function.get("parameters"):
        function["parameters"] = marked_schema(function["parameters"])
        for name, value in _properties(function["parameters"]).items():
            if name in _KEYWORDS and isinstance(value, dict):  # which kept its name, so something else must show
                value.setdefault("description", marked(f"property {name}"))
    return spec | {"function": function}
