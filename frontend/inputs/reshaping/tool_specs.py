"""Makes sure that the prompt has every name, description and allowed value of a request's tools.

Most templates print a tool as JSON. Others write a notation of their own, and drop or refuse whatever part of JSON
Schema their author did not think of. So the template is probed with each tool, with a sentinel in place of each such
word.
"""

import json
from collections.abc import Callable
from typing import Any

from ...core.tools import Schema, Tool
from ...text.chat_template import ChatMessage, ChatTemplate, ProbeOutcome, sentinel

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_INNER_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "if", "then", "else")
_KEYWORDS = (
    "type",
    "description",
    "properties",
    "required",
    "nullable",
)  # templates confuse such properties with keywords
_MAX_TRIED_PROPERTIES = 256  # each takes a rendering of its own
_ASK = [ChatMessage("user", "Hi")]


def tool_specs(tools: list[Tool], template: ChatTemplate) -> list[dict[str, Any]]:
    """The value of the template's `tools` variable."""
    return [_fit_spec(tool.spec_with(template.caps.required_tool_keys), template) for tool in tools]


def _fit_spec(spec: dict[str, Any], template: ChatTemplate) -> dict[str, Any]:
    """Returns a tool's spec unchanged if the template renders all of it, and otherwise in simpler keywords.

    Whatever the template would drop even then is appended to the tool's description, as JSON.
    """
    function = spec["function"]
    schema = function.get("parameters") or {}

    def changed(**members: Any) -> dict[str, Any]:
        return {"type": "function", "function": function | members}

    def outcome(parameters: Schema) -> ProbeOutcome:
        return template.probe(_ASK, [_with_sentinels(changed(parameters=parameters))])

    if template.probe(_ASK, [_with_sentinels(spec)]) == "shown" or outcome(_object({})) != "shown":
        return spec
    if outcome(plain := _plain(schema)) == "shown":
        return changed(parameters=plain)
    kept: dict[str, Any] = {}
    lost: dict[str, Any] = {}
    for name, value in _properties(plain).items():
        found = outcome(_object({name: value})) if len(kept) < _MAX_TRIED_PROPERTIES else "refused"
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
    """Only the type and the description of a schema."""
    keys = ("type", "description") if isinstance(schema, dict) else ()
    return {key: schema[key] for key in keys if isinstance(schema.get(key), str)}


def _mapped(schema: Schema, change: Callable[[Any], Any]) -> Schema:
    """A copy of a schema, with `change` applied to each of its direct subschemas."""
    result = dict(schema)
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            result[key] = {name: change(each) for name, each in value.items()}
        elif key in _INNER_SCHEMAS and isinstance(value, dict | list):
            result[key] = list(map(change, value)) if isinstance(value, list) else change(value)
    return result


def _plain(schema: Any) -> Any:
    """Rewrites a schema in the keywords that transformers writes for a Python function, which templates know."""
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


def _with_sentinels(spec: dict[str, Any]) -> dict[str, Any]:
    """A probe for a spec: it has a sentinel, of the same type, in place of each name, description and allowed value."""
    numbers: dict[Any, int] = {}

    def to_sentinel(word: Any) -> Any:
        if type(word) not in (str, int, float) or word == "":
            return word
        return type(word)(sentinel(numbers.setdefault(word, len(numbers))))

    def probe_schema(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        schema = _mapped(schema, probe_schema)
        schema |= {key: to_sentinel(schema[key]) for key in ("description", "const") if key in schema}
        if isinstance(values := schema.get("enum"), list):
            schema["enum"] = list(map(to_sentinel, values))
        if properties := _properties(schema):
            schema["properties"] = {
                key if key in _KEYWORDS else to_sentinel(key): properties[key] for key in properties
            }
        return schema

    function = dict(spec["function"])
    function |= {key: to_sentinel(function[key]) for key in ("name", "description") if key in function}
    if function.get("parameters"):
        function["parameters"] = probe_schema(function["parameters"])
        for name, value in _properties(function["parameters"]).items():
            if name in _KEYWORDS and isinstance(value, dict):  # its name has no sentinel, so give it one elsewhere
                value.setdefault("description", to_sentinel(f"property {name}"))
    return spec | {"function": function}
