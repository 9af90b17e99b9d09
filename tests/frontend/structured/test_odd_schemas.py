"""No schema that is not strict fails a request: from the frontend's plan to the end of a worker's masks."""

import json
import logging
import random

import numpy as np
import pytest
from llguidance import LLParserLimits
from msgspec.structs import replace

from tests.frontend.families import BREST, planned, tool, with_markers, with_template
from tests.frontend.structured.request_grammar import DAYS, RequestGrammar
from tests.frontend.structured.test_loose_schemas import as_format
from tokenyard.frontend.structured.grammar.checker import MAX_GRAMMAR_BYTES
from tokenyard.frontend.structured.parsing.formats import CALL_FORMATS
from tokenyard.worker.engine.grammar import GrammarCompiler, GrammarError, fill_bitmasks

JUNK = [None, True, False, -1, 0, 2, 0.5, 2**63, 1e308, "", "a", "(?=a)", [], [[]], ["a", 1], {}, {"a": []}]
VALUES = {
    "type": ["object", "object", "array", "string", "integer", ["string", "null"], "dict"],
    "$ref": ["#", "#/$defs/a", "#/properties/a", "#/$defs", "#/anyOf/0", "#nowhere", "other.json"],
    "required": [["a"], ["a", "b"], ["a", "a"], ["c"]],
    "pattern": ["^a$", "$a", "[", r"^[^\s\S]$", "^(a|b)*a(a|b){20}$"],
    "format": ["date", "email", "path"],
    "enum": [["a", "b"], [{"a": None}], ["</parameter>", "\0"]],
}
PLAIN = [
    "const",
    "minimum",
    "maximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "minProperties",
    "maxProperties",
    "$id",
]
ONE, LISTED = ["items", "additionalProperties", "not", "if"], ["anyOf", "oneOf", "allOf", "prefixItems"]
NAMED = ["properties", "properties", "$defs", "patternProperties"]
WIDE = {"type": "object", "properties": {f"p{number}": {"type": "integer"} for number in range(150)}}


def odd_schema(rng, depth=3):
    """A schema of random keywords, whose values may contradict each other or be of the wrong type."""
    schema = {}
    for key in rng.choices(
        [*VALUES, *VALUES, *PLAIN, *(ONE + LISTED + NAMED * 3 if depth else [])], k=rng.randint(1, 5)
    ):
        if key in PLAIN or rng.random() < 0.15:
            schema[key] = rng.choice(JUNK)
        elif key in VALUES:
            schema[key] = rng.choice(VALUES[key])
        else:
            a, b = odd_schema(rng, depth - 1), odd_schema(rng, depth - 1)
            schema[key] = a if key in ONE else [a, b] if key in LISTED else {"a": a, "b": b}
    return schema


@pytest.fixture(scope="module")
def compiler(smollm2, model):
    return GrammarCompiler(smollm2, model.tokenizer.size)


@pytest.fixture
def low_limits(monkeypatch):
    """Makes `WIDE` too costly, as 1,500 optional properties are under the real limits, at seconds a test."""
    monkeypatch.setattr("tokenyard.worker.engine.grammar._LIMITS", LLParserLimits(max_items_in_row=100))


def generate(model, **fields):
    return planned(model, **fields).worker_requests[0][0]


def masks(compiler, request, tokens):
    """Yields a worker's mask before each of the tokens, and after the last. It takes each, which it must allow."""
    matcher = compiler.compile(request)
    yield (mask := matcher.bitmask())
    for token in tokens:
        assert mask is None or mask[token // 8] >> token % 8 & 1
        assert matcher.accept_token(token), matcher.error
        fill_bitmasks([matcher])
        yield (mask := matcher.bitmask())


def accepts(compiler, request, tokens):
    matcher = compiler.compile(request)
    for token in [*tokens, min(request.stopping.eos_tokens)]:
        mask = matcher.bitmask()
        if not ((mask is None or mask[token // 8] >> token % 8 & 1) and matcher.accept_token(token)):
            return False
        fill_bitmasks([matcher])
    return True


@pytest.mark.parametrize("seed", range(24))
def test_whatever_the_schema_each_answer_can_go_on_and_a_resumed_one_has_the_same_masks(model, compiler, seed):
    rng = random.Random(seed)
    schema = odd_schema(rng)
    if family := [None, "qwen2_5", "qwen3_coder", "gemma4", "lfm2_v3", None][seed % 6]:
        request = generate(with_template(model, family), tools=[tool(parameters=schema)], tool_choice="required")
    else:
        request = generate(model, response_format=as_format(schema))
    structural = np.array([model.tokenizer.encode(text)[0] for text in '"{}[],:<ab1'])
    tokens, seen = [], []
    for mask in masks(compiler, request, tokens):  # a model that writes at random, with a liking for punctuation
        seen.append(mask)
        if mask is None or len(tokens) == 80:
            break
        allowed = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
        assert allowed.any(), schema
        liked = structural[allowed[structural] == 1]
        token = int(rng.choice(list(liked)) if liked.size and rng.random() < 0.8 else rng.choice(allowed.nonzero()[0]))
        if token in request.stopping.eos_tokens:
            break
        tokens.append(token)
    cut = rng.randint(0, len(tokens))
    assert list(masks(compiler, replace(request, generated=tokens[:cut]), tokens[cut:])) == seen[cut:]


LOOP = {"type": "object", "properties": {"next": {"$ref": "#"}, "days": {"type": "integer"}}, "required": ["next"]}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"$ref": "#"}, {}, None),
        ({"anyOf": [{"$ref": "#"}], "type": "object"}, {}, []),
        (LOOP, {"next": 1, "days": 2}, {"next": 1, "days": ""}),
        ({"type": "array", "items": {"$ref": "#"}, "minItems": 1}, [1], []),
        (
            {"$ref": "#/$defs/a", "$defs": {"a": LOOP | {"properties": {"next": {"$ref": "#/$defs/a"}}}}},
            {"next": 1},
            {},
        ),
        (LOOP | {"required": []}, {"next": {}}, {"next": 1}),
    ],
)
def test_a_reference_is_left_out_only_if_no_value_could_ever_end(model, schema, good, bad):
    grammar = RequestGrammar(model, response_format=as_format(schema))
    assert grammar.accepts(json.dumps(good))
    assert bad is None or not grammar.accepts(json.dumps(bad))


LONG = "a" * MAX_GRAMMAR_BYTES


@pytest.mark.parametrize(
    ("schema", "left", "good", "bad"),
    [
        ({"properties": {"at": {"type": "object", "properties": {LONG: {}}}}}, "top level", {"at": {}}, {"at": 1}),
        ({"properties": {LONG: {}}}, "type", {"a": [1]}, []),
        ({"type": "array", "required": [LONG]}, "type", [1], {}),
    ],
    ids=["nested", "object", "array"],
)
def test_what_is_too_large_even_in_outline_is_cut_further(model, caplog, schema, left, good, bad):
    grammar = RequestGrammar(model, response_format=as_format(schema))
    assert (grammar.accepts(json.dumps(good)), grammar.accepts(json.dumps(bad))) == (True, False)
    assert f"Only the {left} of each schema" in caplog.text


@pytest.mark.usefixtures("low_limits")
def test_a_schema_that_proves_too_costly_gives_way_to_any_json_at_the_same_token_on_any_worker(model, compiler, caplog):
    schema = {"type": "object", "properties": {"days": {"type": "integer"}, "at": WIDE}, "required": ["days", "at"]}
    request, encode = generate(model, response_format=as_format(schema)), model.tokenizer.encode
    tokens = encode('{"days": 2, "at": {"p7": "x"}}')
    with caplog.at_level(logging.WARNING):
        whole = list(masks(compiler, request, tokens))
    assert ["under a looser grammar" in message for message in caplog.messages] == [True]
    for cut in range(0, len(tokens), 3):
        assert list(masks(compiler, replace(request, generated=tokens[:cut]), tokens[cut:])) == whole[cut:]
    texts = '{"days": 2, "at": {}}', '{"days": "2", "at": {}}', '{"days": 2, "at": {"p7": x}}', '{"days": 2, "at": {}'
    assert [accepts(compiler, request, encode(text)) for text in texts] == [True, False, False, False]
    strict = generate(model, response_format=as_format(schema, strict=True))
    with pytest.raises(GrammarError, match="cannot be used"):
        compiler.compile(replace(strict, generated=tokens))


@pytest.mark.parametrize("parser", ["qwen3", "qwen3_coder", "deepseek_v32", "gemma4", "lfm2"])
@pytest.mark.usefixtures("low_limits")
def test_a_strict_tool_is_still_held_to_its_schema_after_another_has_given_way(model, compiler, caplog, parser):
    loose = {"type": "object", "properties": {"port": {"type": "string"}, "at": WIDE}}
    tools = [tool(parameters=loose), tool("wind", DAYS, strict=True)]
    request = generate(with_template(model, "qwen2_5", parser), tools=tools, tool_choice="required")
    call_format = planned(with_template(model, "qwen2_5", parser), tools=[tool()]).parser_config.call_formats[0]
    texts = [
        call_format.write([("tide", {"port": "Brest", "at": {"p7": 1}}), ("wind", {"days": days})]) for days in (2, "x")
    ]
    assert [accepts(compiler, request, model.tokenizer.encode(text)) for text in texts] == [True, False]
    assert "under a looser grammar" in caplog.text and None not in request.looser_grammars


@pytest.mark.parametrize(
    "parser", [name for name, (first, *_) in CALL_FORMATS.items() if first.parameters or first.notation]
)
def test_a_tool_that_takes_any_object_is_called_in_the_models_own_form(model, parser):
    model = with_template(model, "qwen2_5", parser, tokenizer=with_markers(model.tokenizer, True))
    grammar = RequestGrammar(model, tools=[tool(parameters={"type": "object"})], tool_choice="required")
    for arguments in {}, BREST, {"deep": True, "at": [1.5, "a", {"b": None}], "note": None}:
        assert grammar.accepts(model.call_formats[0].write([("tide", arguments)]))
