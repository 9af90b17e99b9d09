"""The limits that the dialects share. `test_bad_input.py` has those on single values."""

import json
import tracemalloc

import pytest

from tests.frontend.families import planned, tool, with_template
from tokenyard.frontend.api.llama.request import MAX_STRINGS
from tokenyard.frontend.asgi.bodies import EXPLAINED_BYTES, MAX_BRACKETS, MAX_DEPTH
from tokenyard.frontend.core.errors import InvalidRequest
from tokenyard.frontend.core.prompts import MAX_CHOICES, MAX_TEXT_CHARS
from tokenyard.frontend.core.ranges import MAX_BIASES, MAX_STOP_CHARS, MAX_STOPS
from tokenyard.frontend.core.tools import MAX_NAME_CHARS, MAX_TOOLS
from tokenyard.frontend.structured.grammar.checker import MAX_GRAMMAR_BYTES

HI = [{"role": "user", "content": "Hi"}]
GOOD = {
    "/v1/completions": {"prompt": "x", "max_tokens": 1},
    "/v1/chat/completions": {"messages": HI, "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
    "/v1/messages": {"messages": HI, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": HI},
    "/completion": {"prompt": "x", "n_predict": 1},
    "/tokenize": {"content": "x"},
    "/detokenize": {"tokens": [1]},
    "/apply-template": {"messages": HI},
}
TOOL = {
    "/v1/chat/completions": lambda name, schema: {"type": "function", "function": {"name": name, "parameters": schema}},
    "/v1/responses": lambda name, schema: {"type": "function", "name": name, "parameters": schema},
    "/v1/messages": lambda name, schema: {"name": name, "input_schema": schema},
}


def refusal(site, path, fields, status=400):
    reply = site.post(path, GOOD.get(path, {}) | fields)
    assert reply.status == status, reply.text[:500]
    return reply.json["error"]["message"]


def nested(depth):
    value = {}
    for level in range(depth - 1):
        value = [value] if level % 2 else {"a": value}
    return value


@pytest.mark.parametrize("path", GOOD)
def test_a_body_may_be_nested_up_to_the_limit_and_no_deeper(shared_site, path):
    assert shared_site.post(path, GOOD[path] | {"extra": nested(MAX_DEPTH - 1)}).status == 200
    message = refusal(shared_site, path, {"extra": nested(MAX_DEPTH)})
    assert "`extra`" in message
    assert f"at most {MAX_DEPTH} deep" in message


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/messages", "/completion", "/v1/embeddings", "/v1/rerank"])
def test_a_body_that_would_swell_in_memory_is_not_decoded(shared_site, path):
    assert f"limit is {MAX_BRACKETS}" in refusal(shared_site, path, {"extra": [[]] * MAX_BRACKETS}, 413)


def test_a_flaw_in_a_large_body_is_given_by_its_offset(shared_site):
    assert "(byte " in refusal(shared_site, "/v1/completions", {"prompt": [*[1] * EXPLAINED_BYTES, float("nan")]})


@pytest.mark.parametrize("path", TOOL)
def test_tools_are_limited_in_number_and_in_the_length_of_their_names(shared_site, path):
    many = [TOOL[path](f"tool{number}", {}) for number in range(MAX_TOOLS + 1)]
    assert f"limit is {MAX_TOOLS}" in refusal(shared_site, path, {"tools": many})
    assert str(MAX_NAME_CHARS) in refusal(shared_site, path, {"tools": [TOOL[path]("a" * (MAX_NAME_CHARS + 1), {})]})


def test_a_grammar_is_given_up_as_soon_as_it_outgrows_its_limit(model):
    properties = {f"p{number}": {"$ref": "#/$defs/long", "minimum": number} for number in range(1000)}
    schema = {"properties": properties, "$defs": {"long": {"const": ["a" * 100_000]}}}  # 100 MB, with one for each
    coder = with_template(model, "qwen2_5", "qwen3_coder")
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequest, match=f"limit is {MAX_GRAMMAR_BYTES}"):
            planned(coder, tools=[tool(parameters=schema, strict=True)], tool_choice="required")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 40 * MAX_GRAMMAR_BYTES


@pytest.mark.parametrize("depth", [100, 400, 900, 1400, 5000])
def test_json_inside_a_string_is_never_too_deep_to_answer(shared_site, depth):
    text = '{"a":' * depth + "1" + "}" * depth
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "tide", "arguments": text}}]}
    for fields in ({"messages": [*HI, call, *HI]}, {"guided_json": text}):
        assert shared_site.post("/v1/chat/completions", GOOD["/v1/chat/completions"] | fields).status in (200, 400)


@pytest.mark.parametrize(
    ("path", "fields", "limit"),
    [
        ("/completion", {"prompt": ["a"] * (MAX_CHOICES + 1)}, MAX_CHOICES),
        ("/completion", {"prompt": ["a"] * MAX_CHOICES, "n_cmpl": 2}, MAX_CHOICES),
        ("/completion", {"prompt": [1, *["a"] * (MAX_STRINGS + 1)]}, MAX_STRINGS),
        ("/completion", {"prompt": "a" * (MAX_TEXT_CHARS + 1)}, MAX_TEXT_CHARS),
        ("/completion", {"logit_bias": dict.fromkeys(range(MAX_BIASES + 1), 1)}, MAX_BIASES),
        ("/completion", {"logit_bias": {"a" * 257: 1}}, 256),
        ("/completion", {"logit_bias": [["a" * 257, 1]]}, 256),
        ("/completion", {"samplers": ["top_k"] * 33}, 32),
        ("/completion", {"stop": ["a"] * (MAX_STOPS + 1)}, MAX_STOPS),
        ("/completion", {"grammar": "a" * MAX_GRAMMAR_BYTES}, MAX_GRAMMAR_BYTES),
        ("/tokenize", {"content": ["a"] * (MAX_STRINGS + 1)}, MAX_STRINGS),
        ("/tokenize", {"content": "a" * (MAX_TEXT_CHARS + 1)}, MAX_TEXT_CHARS),
        ("/v1/completions", {"stop": "a" * (MAX_STOP_CHARS + 1)}, MAX_STOP_CHARS),
        ("/v1/messages", {"stop_sequences": ["a"] * (MAX_STOPS + 1)}, MAX_STOPS),
        ("/v1/messages", {"stop_sequences": ["a" * (MAX_STOP_CHARS + 1)]}, MAX_STOP_CHARS),
        (
            "/v1/messages/count_tokens",
            {"messages": [{"role": "user", "content": "a" * (MAX_TEXT_CHARS + 1)}]},
            MAX_TEXT_CHARS,
        ),
    ],
    ids=lambda value: json.dumps(value)[:30],
)
def test_a_refusal_names_the_field_and_the_limit(shared_site, path, fields, limit):
    message = refusal(shared_site, path, fields)
    assert f"`{next(iter(fields))}" in message
    assert str(limit) in message
