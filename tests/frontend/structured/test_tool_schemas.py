"""How much of a tool's schema a forced call is held to, and in which form."""

import jsonschema
import pytest

from tests.frontend.families import BREST, calls_in, planned, tool, with_template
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


@pytest.mark.parametrize("parser", ["qwen3", "qwen3_coder", "gemma4", "lfm2"])
def test_what_is_odd_in_a_tools_schema_costs_only_itself(model, parser):
    properties = {
        "port": SHORT | {"minLength": -1},
        "note": {"type": "string", "maxLength": 2**53},
        "days": {"type": "integer", "minimum": 1, "multipleOf": 0},
        "at": {"type": "array", "items": {"type": "integer", "$ref": "#/$defs/nowhere"}, "maxItems": "2"},
    }
    allows = forced(model, parser, {"type": "dict", "properties": properties, "required": ["port"]})
    assert allows(port="Brest", note="a", days=2, at=[1])
    assert not any([allows(port="Cherbourg"), allows(port="", days=0), allows(port="", at=["a"]), allows(days=2)])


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


NESTED = {
    "properties": {
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "minItems": 1, "maxItems": 2},
        "deep": {"type": ["boolean", "null"]},
        "code": PATTERNED["properties"]["code"],
    },
    "required": ["stops"],
    "$defs": {
        "stop": {
            "type": "object",
            "properties": {"port": SHORT, "kind": {"enum": ["sea", 1]}, "next": {"$ref": "#/$defs/stop"}},
            "required": ["port"],
            "additionalProperties": False,
        }
    },
}


@pytest.mark.parametrize("parser", ["gemma4", "lfm2"])
def test_nested_values_are_enforced_in_the_models_own_notation(model, parser):
    allows, stop = forced(model, parser, NESTED), {"port": "Brest", "kind": "sea"}
    assert allows(stops=[stop, {"port": "Cork"}], deep=True) and allows(stops=[stop], deep=None)
    assert not any(allows(stops=stops) for stops in ([], [stop] * 3, [{"kind": 1}], [stop | {"kind": 2}]))
    grammar = RequestGrammar(
        with_template(model, "qwen2_5", parser),
        tools=[tool(parameters=NESTED, strict=True)],
        tool_choice={"type": "function", "function": {"name": "tide"}},
    )
    for seed in range(5):
        ((_, arguments),) = calls_in(grammar.parser_config, grammar.sample(seed))
        jsonschema.validate(arguments, NESTED)


def test_gemma_may_sort_its_keys_as_its_template_does(model):
    assert forced(model, "gemma4", NESTED)(deep=False, stops=[{"kind": 1, "port": "Brest"}])


@pytest.mark.parametrize("parser", ["gemma4", "lfm2"])
def test_keys_that_cannot_be_bare_are_asked_for_as_json(model, parser):
    allows = forced(model, parser, {"properties": {"a=b": {"type": "integer"}}})
    assert (allows(**{"a=b": 1}), allows(**{"a=b": "x"})) == (True, False)
