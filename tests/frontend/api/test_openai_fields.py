"""Every field that the openai SDK or vLLM defines for chat and text completions is honoured, dropped or refused.

The SDK's fields come from its types, so a new release with a new field fails here until the field has its place.
"""

import json
import re
from pathlib import Path
from typing import get_args

import pytest
from msgspec.structs import replace
from openai.types import Completion, CompletionChoice, CompletionUsage, completion_create_params
from openai.types.chat import ChatCompletion, ChatCompletionChunk, chat_completion, chat_completion_chunk
from openai.types.chat import completion_create_params as chat_create_params

from tests.frontend.families import ASK, CALL, THOUGHT, tool
from tokenyard.frontend.api.openai.chat import ChatRequest
from tokenyard.frontend.api.openai.completions import CompletionRequest
from tokenyard.frontend.api.openai.writer import REASONS
from tokenyard.protocol.generation import FinishReason

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BODIES = {CHAT: ChatRequest, COMPLETIONS: CompletionRequest}
USUAL = {CHAT: {"messages": [ASK]}, COMPLETIONS: {"prompt": "Tide"}}

VLLM = """
    add_special_tokens allowed_token_ids bad_words cache_salt ec_transfer_params echo ignore_eos
    include_stop_str_in_output kv_transfer_params length_penalty logits_processors logprob_token_ids min_p min_tokens
    priority prompt_logprobs repetition_detection repetition_penalty request_id response_format return_token_ids
    return_token_offsets return_tokens_as_token_ids routed_experts_prompt_start session_id skip_special_tokens
    spaces_between_special_tokens stop_token_ids stream_interval structured_outputs thinking_token_budget top_k
    truncate_prompt_tokens truncation_side use_beam_search vllm_xargs watermarking
    mm_payload return_mm_kwargs return_weight_versions"""
VLLM_CHAT = """
    add_generation_prompt chat_template chat_template_kwargs continue_final_message documents include_reasoning
    media_io_kwargs mm_processor_kwargs return_assistant_tokens_mask return_prompt_text"""
DEFINED = {
    CHAT: {*chat_create_params.CompletionCreateParamsStreaming.__annotations__, *(VLLM + VLLM_CHAT).split()},
    COMPLETIONS: {
        *completion_create_params.CompletionCreateParamsStreaming.__annotations__,
        *VLLM.split(),
        "prompt_embeds",
    },
}

# For each field, a body in which leaving that field out changes the response or the work that is asked of a worker.
HONOURED = {
    "add_generation_prompt": {"add_generation_prompt": False},
    "add_special_tokens": None,  # needs a model with a BOS, as in test_prompts.py
    "allowed_token_ids": {"allowed_token_ids": [5]},
    "bad_words": {"bad_words": ["tide"]},
    "best_of": {"best_of": 2},
    "cache_salt": {"cache_salt": "salt"},
    "chat_template_kwargs": {"chat_template_kwargs": {"enable_thinking": False}},
    "continue_final_message": {"continue_final_message": True},
    "echo": {"echo": True},
    "frequency_penalty": {"frequency_penalty": 1},
    "ignore_eos": {"ignore_eos": True, "max_tokens": 30},
    "include_reasoning": {"include_reasoning": False},
    "include_stop_str_in_output": {"include_stop_str_in_output": True, "stop": "x"},
    "logit_bias": {"logit_bias": {"5": 1}},
    "logprob_token_ids": {"logprob_token_ids": [5], "logprobs": True},
    "logprobs": {"logprobs": True},
    "max_completion_tokens": {"max_completion_tokens": 2},
    "max_tokens": {"max_tokens": 2},
    "messages": {"messages": [ASK, ASK]},
    "min_p": {"min_p": 0.5},
    "min_tokens": {"min_tokens": 1},
    "model": {"model": "other"},
    "n": {"n": 2},
    "parallel_tool_calls": {"parallel_tool_calls": False, "tools": [tool()], "tool_choice": "required"},
    "presence_penalty": {"presence_penalty": 1},
    "priority": {"priority": 1},
    "prompt": {"prompt": "Wind"},
    "prompt_logprobs": {"prompt_logprobs": 0},
    "reasoning_effort": {"reasoning_effort": "none"},
    "repetition_detection": {"repetition_detection": {"max_pattern_size": 1, "min_count": 2}},
    "repetition_penalty": {"repetition_penalty": 2},
    "request_id": {"request_id": "other"},
    "response_format": {"response_format": {"type": "json_object"}},
    "return_prompt_text": {"return_prompt_text": True},
    "return_token_ids": {"return_token_ids": True},
    "return_tokens_as_token_ids": {"return_tokens_as_token_ids": True, "logprobs": True},
    "seed": {"seed": 2},
    "skip_special_tokens": {"skip_special_tokens": False, "ignore_eos": True, "max_tokens": 30},
    "stop": {"stop": "x"},
    "stop_token_ids": {"stop_token_ids": [5]},
    "stream": {"stream": True},
    "stream_interval": {"stream_interval": 5, "stream": True},
    "stream_options": {"stream_options": {"include_usage": True}, "stream": True},
    "structured_outputs": {"structured_outputs": {"regex": "a"}},
    "suffix": {"suffix": "end"},
    "temperature": {"temperature": 0.5},
    "thinking_token_budget": {"thinking_token_budget": 2},
    "tool_choice": {"tool_choice": "none", "tools": [tool()]},
    "tools": {"tools": [tool()]},
    "top_k": {"top_k": 5},
    "top_logprobs": {"top_logprobs": 2, "logprobs": True},
    "top_p": {"top_p": 0.5},
    "truncate_prompt_tokens": {"truncate_prompt_tokens": 1},
    "truncation_side": {"truncation_side": "right", "truncate_prompt_tokens": 1},
}
DROPPED = {
    "length_penalty": 2.0,
    "media_io_kwargs": {"video": {"fps": 1}},
    "metadata": {"team": "a"},
    "mm_payload": "none",
    "mm_processor_kwargs": {"fps": 1},
    "prediction": {"type": "content", "content": "Six."},
    "prompt_cache_key": "key",
    "prompt_cache_options": {"mode": "explicit"},
    "prompt_cache_retention": "24h",
    "return_assistant_tokens_mask": True,
    "return_mm_kwargs": False,
    "return_token_offsets": True,
    "safety_identifier": "me",
    "service_tier": "flex",
    "session_id": "session",
    "spaces_between_special_tokens": False,
    "store": True,
    "user": "me",
    "verbosity": "low",
    "watermarking": False,
}
OFF = [
    {"top_k": -1},
    {"top_k": 0},
    {"stop": ""},
    {"stop": []},
    {"stop": [""]},
    {"stop_token_ids": [], "bad_words": [], "logprob_token_ids": [], "logit_bias": {}},
    {"bad_words": [""]},
    {"logprobs": False},
    {"min_p": 0, "top_p": 1, "repetition_penalty": 1, "min_tokens": 0},
    {"thinking_token_budget": -1},
    {"repetition_detection": {"max_pattern_size": 0, "min_count": 0}},
    {"response_format": {"type": "text"}, "structured_outputs": {}},
    {"structured_outputs": {"disable_any_whitespace": False, "disable_additional_properties": False}},
    {"structured_outputs": {"whitespace_pattern": None, "structural_tag": None}},
    {"tools": [], "tool_choice": "none"},
]
MANUAL = (Path(__file__).parents[3] / "docs/api.md").read_text(encoding="utf-8")


def section(title):
    """The names in backticks in a section of the manual."""
    return set(re.findall(r"`(\w+)`", MANUAL.partition(f"### {title}\n")[2].partition("\n#")[0]))


def fate(path, field):
    body = BODIES[path]
    return "refused" if field in body.unsupported else "honoured" if field in body.__struct_fields__ else "dropped"


def fields_that_are(wanted):
    return [(path, field) for path in DEFINED for field in sorted(DEFINED[path]) if fate(path, field) == wanted]


def outcome(site, path, fields):
    """All that a request leads to: the response without its times, and what the worker was asked for."""
    site.say(THOUGHT + "Six six six.")
    before = len(site.workers[0].requests)
    reply = site.post(path, USUAL[path] | {"seed": 1, "request_id": "same"} | fields)
    work = [replace(each, attempt=0, request_id="") for each in site.workers[0].requests[before:]]
    return reply.status, re.sub(r'"created":\d+|"timings":{.*?}', "", reply.text), work


def test_the_tables_here_have_exactly_the_fields_that_are_defined():
    assert {field for _, field in fields_that_are("honoured")} == HONOURED.keys()
    assert {field for _, field in fields_that_are("dropped")} == DROPPED.keys() <= section("Accepted and dropped")


@pytest.mark.parametrize(("path", "field"), [each for each in fields_that_are("honoured") if HONOURED.get(each[1])])
def test_an_honoured_field_has_an_effect(qwen, path, field):
    others = {name: value for name, value in HONOURED[field].items() if name != field}
    given, without = outcome(qwen, path, HONOURED[field]), outcome(qwen, path, others)
    assert given != without
    # A model that is not served, more candidates than choices, and a suffix for a model that cannot fill a gap.
    assert (given[0], without[0]) == ({"model": 404, "best_of": 400, "suffix": 400}.get(field, 200), 200)


@pytest.mark.parametrize("path", DEFINED)
def test_dropped_and_unknown_fields_change_nothing(qwen, path):
    assert outcome(qwen, path, DROPPED | {"no_such_field": 1}) == outcome(qwen, path, {})


@pytest.mark.parametrize(("path", "field"), fields_that_are("refused"))
def test_a_refused_field_is_named_unless_its_value_asks_for_nothing(qwen, path, field):
    error = qwen.post(path, USUAL[path] | {field: {"some": "thing"}}).json["error"]
    assert (error["code"], error["param"]) == ("unsupported_parameter", field)
    assert field in section("Not supported")
    for harmless in (None, *BODIES[path].unsupported[field]):
        assert outcome(qwen, path, {field: harmless}) == outcome(qwen, path, {})


@pytest.mark.parametrize("path", DEFINED)
def test_a_value_that_means_off_is_the_same_as_none(qwen, path):
    usual = outcome(qwen, path, {})
    assert [fields for fields in OFF if outcome(qwen, path, fields) != usual] == []


@pytest.mark.parametrize("path", DEFINED)
def test_a_seed_of_minus_one_is_a_new_seed_each_time(qwen, path):
    first, second = (outcome(qwen, path, {"seed": -1})[2][0].sampling.seed for _ in range(2))
    assert first != second


@pytest.mark.parametrize("path", DEFINED)
@pytest.mark.parametrize(
    "fields", [{"max_tokens": None}, {"max_tokens": -1}, {"max_completion_tokens": -1}], ids=json.dumps
)
def test_no_limit_is_the_rest_of_the_context(qwen, path, fields):
    _, _, (generate,) = outcome(qwen, path, fields)
    assert len(generate.prompt.tokens) + generate.stopping.max_tokens == qwen.workers[0].info.card.max_model_len


def test_a_custom_tool_is_refused_by_name(qwen):
    error = qwen.post(CHAT, USUAL[CHAT] | {"tools": [{"type": "custom", "custom": {"name": "sql"}}]}).json["error"]
    assert (error["code"], error["param"]) == ("unsupported_parameter", "tools[0]")


def test_a_response_has_every_field_of_the_sdks_types_but_those_of_refused_and_dropped_features(qwen):
    absent = {
        "moderation",
        "metadata",
        "service_tier",
        "obfuscation",
        "audio",
        "function_call",
        "refusal",
        "annotations",
    }

    def missing(shape, values):
        return shape.model_fields.keys() - absent - {key for value in values for key in value.model_fields_set}

    qwen.say(f"{THOUGHT}Well.\n{CALL}")
    fields = {"tools": [tool()], "logprobs": True, "stream_options": {"include_usage": True}}
    whole, chunks, text = qwen.chat(**fields), list(qwen.chat(stream=True, **fields)), qwen.complete(logprobs=1)
    chunk_choices = [choice for chunk in chunks for choice in chunk.choices]
    responses = {
        ChatCompletion: [whole],
        chat_completion.Choice: whole.choices,
        chat_completion.ChatCompletionMessage: [whole.choices[0].message],
        ChatCompletionChunk: chunks,
        chat_completion_chunk.Choice: chunk_choices,
        chat_completion_chunk.ChoiceDelta: [choice.delta for choice in chunk_choices],
        Completion: [text],
        CompletionChoice: text.choices,
        CompletionUsage: [whole.usage],
    }
    assert [(shape, field) for shape, values in responses.items() for field in missing(shape, values)] == []
    for response in (whole, *chunks, text):
        type(response).model_validate(response.to_dict())


def test_the_finish_reasons_are_the_sdks_but_for_two_that_only_a_field_can_ask_for():
    def reasons(choice):
        return set(get_args(choice.model_fields["finish_reason"].annotation))

    assert REASONS.keys() == set(FinishReason) - {FinishReason.ERROR}
    assert set(REASONS.values()) - {"repetition"} == reasons(CompletionChoice)  # by `repetition_detection`
    assert reasons(chat_completion.Choice) - reasons(CompletionChoice) == {
        "tool_calls",
        "function_call",
    }  # by `functions`
