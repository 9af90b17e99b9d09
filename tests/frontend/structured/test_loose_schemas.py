"""A schema that is not strict is never refused, and as much of it is enforced as can be."""

import json
import logging

import pytest

from tests.frontend.families import ASK, planned, tool
from tests.frontend.structured.request_grammar import RequestGrammar
from tokenyard.frontend.core.errors import InvalidRequest
from tokenyard.frontend.structured.grammar.checker import MAX_GRAMMAR_BYTES

ODD = {  # a schema with something that cannot be enforced, a value that fits, and one that the rest of it rules out
    "record": ({"propertyNames": {"pattern": "^a"}, "additionalProperties": {"type": "integer"}}, {"a": 1}, {"a": ""}),
    "set": ({"uniqueItems": True, "contains": {"const": 1}, "maxItems": 2}, [1, 2], [1, 2, 3]),
    "not": ({"type": "string", "not": {"const": ""}}, "a", 1),
    "overlap": ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, 1.5, "a"),
    "path": ({"format": "path", "maxLength": 3}, "a/b", "a/b/c"),
    "look-ahead": ({"pattern": r"^(?!\.).+$", "maxLength": 3}, "a", "abcd"),
    "double": ({"minimum": 0, "maximum": 1.7976931348623157e308}, 1.5, -1),
    "long": ({"type": "integer", "minimum": -(2**63), "maximum": 9}, -5, 10),
    "crossed": ({"type": "string", "minLength": 2, "maxLength": 1}, "ab", "a"),
    "typo": ({"type": "int", "enum": [1, 2]}, 1, 3),
    "draft 3": ({"type": "boolean", "required": True}, True, 1),
    "dangling": ({"type": "integer", "$ref": "#/$defs/nowhere"}, 1, "a"),
    "defined": ({"$ref": "#/$defs/code"}, "a", "abcd"),
    "no schema": ({"properties": {"a": "string", "b": {"type": "integer"}}}, {"a": 1, "b": 2}, {"b": ""}),
    "keys": ({"type": "object", "patternProperties": {"(?=a)": {}}, "additionalProperties": False}, {"a": 1}, []),
    "conflict": ({"allOf": [{"type": "integer"}, {"type": "string"}]}, 1, None),
}
SCHEMA = {
    "$schema": "draft-next",
    "type": "object",
    "properties": {key: schema for key, (schema, _, _) in ODD.items()},
    "required": list(ODD),
    "$defs": {"code": {"type": "string", "pattern": r"\b.", "maxLength": 3}},
}


def as_format(schema, strict=False):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": strict}}


def test_each_odd_keyword_costs_only_itself_and_is_logged(model, caplog):
    with caplog.at_level(logging.INFO, "tokenyard"):
        grammar = RequestGrammar(model, response_format=as_format(SCHEMA), cache_salt="logged")
    fitting = {key: good for key, (_, good, _) in ODD.items()}
    assert grammar.accepts(json.dumps(fitting))
    assert [key for key, (_, _, bad) in ODD.items() if grammar.accepts(json.dumps(fitting | {key: bad}))] == []
    assert not grammar.accepts("{}")
    assert "pattern" in caplog.text and "uniqueItems" in caplog.text


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"messages": [ASK], "structured_outputs": {"json": SCHEMA}}),
        ("/v1/chat/completions", {"messages": [ASK], "tools": [tool(parameters=SCHEMA)], "tool_choice": "required"}),
        ("/v1/responses", {"input": [ASK], "text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}}),
        ("/v1/messages", {"messages": [ASK], "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
        (
            "/v1/messages",
            {"messages": [ASK], "tools": [{"name": "a", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}},
        ),
        ("/completion", {"prompt": "a", "json_schema": SCHEMA}),
    ],
    ids=lambda value: value if isinstance(value, str) else list(value)[1],
)
def test_no_dialect_refuses_it(qwen, path, fields):
    qwen.say("{}")
    assert qwen.post(path, fields).status == 200


def test_it_is_refused_if_it_is_strict(qwen):
    format = {"type": "json_schema", "name": "a", "schema": ODD["set"][0], "strict": True}
    reply = qwen.post("/v1/responses", {"input": [ASK], "text": {"format": format}})
    assert (reply.status, "uniqueItems" in reply.text) == (400, True)


def test_of_a_schema_that_is_too_large_the_outline_is_enforced(model, caplog):
    days = {"type": "integer", "description": "a" * MAX_GRAMMAR_BYTES}
    schema = {"type": "object", "properties": {"days": days}, "required": ["days"]}
    grammar = RequestGrammar(model, response_format=as_format(schema))
    assert [grammar.accepts(text) for text in ('{"days": 2}', '{"days": "2"}', "{}")] == [True, False, False]
    assert "Only the outline" in caplog.text
    with pytest.raises(InvalidRequest, match=f"limit is {MAX_GRAMMAR_BYTES}"):
        planned(model, response_format=as_format(schema, strict=True))
