"""How much of a tool's schema a forced call is held to, and in which form."""

import pytest

from tests.frontend.families import BREST, planned, tool, with_template
from tests.frontend.structured.request_grammar import DAYS, PATTERNED, SHORT, RequestGrammar
from tokenyard.frontend.core.errors import InvalidRequest


def forced(model, parser, schema, **others):
    """Returns a function that says whether a forced call may have given arguments, in the format's native form."""
    grammar = RequestGrammar(
        with_template(model, "qwen2_5", parser), tools=[tool(parameters=schema, **others)], tool_choice="required"
    )
    return lambda **arguments: grammar.accepts(grammar.parser_config.call_formats[0].write([("tide", arguments)]))


@pytest.mark.parametrize("pattern", [r"^(?!\.)[a-z]+$", r"\bBrest"])
def test_a_pattern_that_cannot_be_enforced_is_ignored_unless_its_tool_is_strict(model, pattern):
    schema = {"properties": {"port": {"type": "string", "pattern": pattern}, **PATTERNED["properties"]}}
    allows = forced(model, "qwen3", schema)
    assert (allows(port="Brest", code="123"), allows(port="Brest", code="x"), allows(port=1)) == (True, False, False)
    with pytest.raises(InvalidRequest, match="In the tool 'wind'"):
        planned(model, tools=[tool(), tool("wind", schema, strict=True)])


def test_a_tool_whose_schema_does_not_compile_takes_any_object(model):
    assert forced(model, "qwen3", {"properties": {"port": {"$ref": "#/nowhere"}}})(port="Brest")


@pytest.mark.parametrize(
    "more",
    [
        *({keyword: [{"properties": {"days": {"type": "integer"}}}]} for keyword in ("allOf", "anyOf", "oneOf")),
        {"$ref": "#/$defs/more", "$defs": {"more": {"properties": {"days": {"type": "integer"}}}}},
        {"required": ["days"]},
    ],
)
def test_a_tool_takes_properties_that_it_declares_elsewhere(model, more):
    allows = forced(model, "qwen3", {"properties": {"port": SHORT}} | more, strict=True)
    assert (allows(**BREST), allows(port=1, days=2)) == (True, False)


@pytest.mark.parametrize("parser", ["qwen3_coder", "glm4", "deepseek_v32"])
@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"port": SHORT | {"format": "hostname"}}},
        {"properties": {"port": SHORT}, "additionalProperties": True},
    ],
)
def test_only_a_strict_tool_leaves_the_native_form_for_what_that_cannot_say(model, parser, schema):
    allows = forced(model, parser, schema)
    assert (allows(port="Brest"), allows(port="Cherbourg")) == (True, False)
    assert not forced(model, parser, schema, strict=True)(port="Brest")


def test_a_forced_string_cannot_hold_what_the_parser_would_end_it_at(model):
    allows = forced(model, "qwen3_coder", {"properties": {"port": {"type": "string"}} | DAYS["properties"]})
    texts = "a\n</function>", "a\n</function>\n</tool_call>", "a\n<parameter=days>\n2"
    assert [allows(port=text) for text in texts] == [True, False, False]
