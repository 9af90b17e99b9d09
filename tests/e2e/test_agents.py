"""Forced calls and structured output on the real model, through the openai and anthropic SDKs."""

import json
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import jsonschema
import pydantic
import pytest

from tests.e2e.fleet import serving

ASK = {"role": "user", "content": "When is high water in Brest?"}
RESULT = "High water in Brest is at 06:10."


class Tide(pydantic.BaseModel, extra="forbid"):
    port: str = pydantic.Field(max_length=12)
    days: int = pydantic.Field(ge=1, le=7)
    unit: Literal["m", "ft"]


class Report(pydantic.BaseModel):
    tides: list[Tide] = pydantic.Field(min_length=1, max_length=2)
    warning: Literal["gale", "fog"] | None


class Verdict(pydantic.BaseModel):
    """Bounded by its types, since the anthropic SDK moves limits into descriptions."""

    high: bool


FUNCTION = {"name": "tide", "description": "Tide tables", "parameters": Tide.model_json_schema()}


@pytest.fixture(scope="module")
def server(smollm2, tmp_path_factory):
    phrases = tmp_path_factory.mktemp("filter") / "phrases.txt"
    phrases.write_text("is paris\n")
    flags = "--served-model-name", "smol", "--tool_parser", "hermes", "--blocked-phrases", phrases
    with serving(smollm2, "--device", "cpu", *flags) as server:
        yield server


def as_json(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_the_flags_reach_the_frontend(server):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    (choice,) = server.client.chat.completions.create(model="smol", messages=messages, temperature=0).choices
    assert (choice.message.content, choice.finish_reason) == ("The capital of France ", "content_filter")
    assert "The tool parser is qwen3, because hermes was asked for, which is another name for it." in server.log


def test_the_openai_sdk_streams_a_forced_call_and_goes_on_from_its_result(server):
    chat, tool = server.client.chat.completions, {"type": "function", "function": FUNCTION | {"strict": True}}
    fields = {"model": "smol", "tools": [tool], "temperature": 0}
    with chat.stream(
        messages=[ASK], tool_choice={"type": "function", "function": {"name": "tide"}}, **fields
    ) as stream:
        pieces = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, len(pieces) > 3) == ("tool_calls", "tide", True)
    Tide.model_validate_json(call.function.arguments)
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    answer = chat.create(messages=[ASK, choice.message, result], max_tokens=40, **fields)
    assert "06:10" in answer.choices[0].message.content
    assert answer.usage.prompt_tokens_details.cached_tokens > 0


def test_the_responses_client_streams_a_forced_call_and_goes_on_from_its_result(server):
    fields = {"model": "smol", "tools": [{"type": "function", **FUNCTION}], "temperature": 0}
    with server.client.responses.stream(
        input=[ASK], tool_choice="required", parallel_tool_calls=False, **fields
    ) as stream:
        (call,) = stream.get_final_response().output
    Tide.model_validate_json(call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    answer = server.client.responses.create(input=[ASK, call, result], max_output_tokens=40, **fields)
    assert "06:10" in answer.output_text


def test_the_anthropic_sdk_streams_a_forced_call_and_goes_on_from_its_result(server):
    tool = {"name": "tide", "description": "Tide tables", "input_schema": FUNCTION["parameters"]}
    fields = {"model": "smol", "tools": [tool], "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0, timeout=120) as client:
        forced = {"type": "tool", "name": "tide"}
        with client.messages.stream(messages=[ASK], tool_choice=forced, max_tokens=200, **fields) as stream:
            message = stream.get_final_message()
        (call,) = message.content
        assert (message.stop_reason, call.name) == ("tool_use", "tide")
        Tide.model_validate(call.input)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        history = [ASK, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
        answer = client.messages.create(messages=history, max_tokens=40, **fields)
    assert "06:10" in answer.content[0].text


def test_parse_returns_a_pydantic_object(server):
    chat = server.client.chat.completions.parse(model="smol", messages=[ASK], response_format=Report, seed=1)
    assert isinstance(chat.choices[0].message.parsed, Report)
    assert isinstance(server.client.responses.parse(model="smol", input=[ASK], text_format=Tide).output_parsed, Tide)
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0, timeout=120) as client:
        message = client.messages.parse(model="smol", messages=[ASK], max_tokens=50, output_format=Verdict)
    assert isinstance(message.parsed_output, Verdict)


def bounded_schema(rng, depth):
    leaves = [
        {"type": "string", "maxLength": rng.randint(1, 12)},
        {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{1,3}$"},
        {"type": "integer", "minimum": -rng.randint(0, 50), "maximum": rng.randint(1, 999)},
        {"type": "number", "minimum": 0, "maximum": 10, "multipleOf": 0.5},
        {"type": ["boolean", "null"]},
        {"enum": ["ebb", "潮", 'a "b"', 3]},
        {"$ref": "#/$defs/unit"},
    ]
    if depth == 0:
        return rng.choice(leaves)
    inner = [bounded_schema(rng, rng.randrange(depth)) for _ in range(3)]
    properties = dict(zip(["port", "größe", "at"], inner, strict=True))
    required = rng.sample(list(properties), 2)
    return rng.choice(
        [
            {"type": "object", "properties": properties, "required": required, "additionalProperties": False},
            {"type": "array", "items": inner[0], "minItems": 1, "maxItems": 3},
            {"anyOf": inner},
        ]
    )


@pytest.mark.slow
def test_a_hundred_sampled_answers_to_varied_schemas_all_validate(server):
    def check(seed):
        schema = bounded_schema(random.Random(seed), 2) | {"$defs": {"unit": {"enum": ["m", "ft"]}}}
        fields = {"response_format": as_json(schema), "seed": seed, "temperature": 1.2, "max_tokens": 600}
        (choice,) = server.client.chat.completions.create(model="smol", messages=[ASK], **fields).choices
        assert choice.finish_reason == "stop", choice.message.content
        jsonschema.validate(json.loads(choice.message.content), schema)
        return choice.message.content

    with ThreadPoolExecutor(16) as clients:
        assert len(set(clients.map(check, range(100)))) > 50


@pytest.mark.slow
def test_a_worker_killed_in_the_middle_of_json_changes_none_of_it(smollm2):
    schema = {"type": "array", "items": Tide.model_json_schema(), "minItems": 10, "maxItems": 10}
    fields = {"messages": [ASK], "response_format": as_json(schema), "seed": 3, "temperature": 1}
    with serving(smollm2, "--device", "cpu", "--workers", 2) as server:
        chat = server.client.chat.completions
        undisturbed = chat.create(model=server.model, **fields).choices[0].message.content
        server.wait_until_idle()
        pieces = (
            chunk.choices[0].delta.content or "" for chunk in chat.create(model=server.model, stream=True, **fields)
        )
        start = "".join(next(pieces) for _ in range(10))
        os.kill(server.busy_worker()["pid"], signal.SIGKILL)
        assert start + "".join(pieces) == undisturbed
        assert server.resumptions("crash") == 1
    jsonschema.validate(json.loads(undisturbed), schema)
