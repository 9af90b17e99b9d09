import json
from pathlib import Path

import openai
import pytest
from msgspec.structs import replace

from tests.frontend.scripted import WORDS
from tests.frontend.site import CARD
from tokenyard.frontend.asgi.bodies import MAX_BODY_BYTES

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GOOD = {COMPLETIONS: {"prompt": "x"}, CHAT: {"messages": [{"role": "user", "content": "Hi"}]}}
HUGE = 10**25

BAD_ANYWHERE = [
    {"n": 0},
    {"n": 129},
    {"n": True},
    {"n": 1.5},
    {"seed": HUGE},
    {"seed": "7"},
    {"temperature": -1},
    {"temperature": float("nan")},
    {"temperature": 10**400},
    {"top_p": 1.5},
    {"top_k": -2},
    {"min_p": float("inf")},
    {"presence_penalty": 3},
    {"frequency_penalty": -3},
    {"repetition_penalty": 0},
    {"logit_bias": {"49152": 1}},
    {"logit_bias": {"-1": 1}},
    {"logit_bias": {str(HUGE): 1}},
    {"logit_bias": {"word": 1}},
    {"logit_bias": {"5": 101}},
    {"logit_bias": dict.fromkeys(range(4097), 1)},
    {"stop_token_ids": [49152]},
    {"stop": 5},
    {"stop": ["x"] * 257},
    {"max_tokens": -2},
    {"max_tokens": 0},
    {"max_completion_tokens": 0},
    {"min_tokens": 5, "max_tokens": 4},
    {"stream": "yes"},
    {"cache_salt": 1},
    {"model": 1},
    {"response_format": {"type": "json_schema"}},
    {"response_format": {"type": "json_object"}, "guided_regex": "a+"},
    {"guided_regex": "a("},
    {"guided_choice": []},
    {"guided_json": "{"},
    {"ignore_eos": True, "guided_regex": "a+"},
    {"bad_words": "a"},
    {"bad_words": ["a"] * 1025},
    {"allowed_token_ids": []},
    {"allowed_token_ids": [49152]},
    {"allowed_token_ids": list(range(40_000)), "n": 128},
    {"logprob_token_ids": [5]},
    {"logprob_token_ids": [-1], "logprobs": True},
    {"prompt_logprobs": -1},
    {"truncate_prompt_tokens": 0},
    {"truncation_side": "middle"},
    {"thinking_token_budget": -2},
    {"repetition_detection": {"max_pattern_size": 5}},
    {"repetition_detection": {"max_pattern_size": 5, "min_pattern_size": 6, "min_count": 2}},
    {"stream_interval": 0},
    {"request_id": "x" * 257},
    {"best_of": 2},
]
BAD_COMPLETIONS = [
    {"prompt": None},
    {"prompt": ""},
    {"prompt": []},
    {"prompt": [[]]},
    {"prompt": ["a", 1]},
    {"prompt": [-1]},
    {"prompt": [HUGE]},
    {"prompt": [[1], [49152]]},
    {"prompt": ["a"] * 17, "n": 128},
    {"logprobs": 21},
    {"suffix": "end"},
]
BAD_CHATS = [
    {"messages": None},
    {"messages": []},
    {"top_logprobs": 21, "logprobs": True},
    {"top_logprobs": 1},
    {"tools": [{"type": "function", "function": {"name": "high tide"}}]},
    {"tool_choice": {"function": {"name": "wind"}}, "tools": [{"type": "function", "function": {"name": "tide"}}]},
    {"tool_choice": "required"},
    {"continue_final_message": True, "add_generation_prompt": True},
    {"modalities": ["text", "audio"]},
]
BAD = [(path, fields) for path in GOOD for fields in BAD_ANYWHERE]
BAD += [(COMPLETIONS, fields) for fields in BAD_COMPLETIONS] + [(CHAT, fields) for fields in BAD_CHATS]


def error_of(reply, status=400):
    assert reply.status == status, reply.text
    assert reply.json["error"].keys() == {"message", "type", "param", "code"}
    assert reply.json["error"]["type"] == "invalid_request_error"
    return reply.json["error"]


@pytest.mark.parametrize(("path", "fields"), BAD, ids=lambda value: json.dumps(value)[:40])
def test_a_bad_value_is_refused_by_name_before_any_worker_sees_it(shared_site, path, fields):
    requests = len(shared_site.workers[0].requests)
    error = error_of(shared_site.post(path, GOOD[path] | {"stream": True} | fields))
    field = next(iter(fields))
    assert error["param"] == field
    assert f"`{field}`" in error["message"]
    assert len(shared_site.workers[0].requests) == requests


@pytest.mark.parametrize(
    ("message", "param"),
    [
        ({"role": "wizard", "content": "Hi"}, "messages[0].role"),
        ({"content": "Hi"}, "messages[0].role"),
        ({"role": "user"}, "messages[0].content"),
        ({"role": "user", "content": [{"type": "text"}]}, "messages[0].content[0].text"),
        (
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]},
            "messages[0].content[0]",
        ),
        (
            {"role": "assistant", "tool_calls": [{"function": {"name": "tide", "arguments": 5}}]},
            "messages[0].tool_calls[0].function.arguments",
        ),
    ],
)
def test_a_bad_message_is_named_by_its_path(shared_site, message, param):
    assert error_of(shared_site.post(CHAT, {"messages": [message]}))["param"] == param


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}', b'{"a":' * 100_000], ids=len)
def test_a_body_that_is_no_json_object_is_refused(shared_site, body):
    assert "JSON object" in error_of(shared_site.post(COMPLETIONS, body))["message"]


@pytest.mark.parametrize("value", [b"-Infinity", b"1e999", b'"\xed\xa0\x80"'])
def test_a_value_that_json_cannot_hold_is_named_by_its_path(shared_site, value):
    assert error_of(shared_site.post(COMPLETIONS, b'{"prompt": ["x", %b]}' % value))["param"] == "prompt[1]"


def test_the_error_in_the_manual_is_a_real_one(shared_site):
    reply = shared_site.post(COMPLETIONS, {"prompt": "x", "n": 129})
    assert json.dumps(reply.json) in (Path(__file__).parents[3] / "docs/api.md").read_text(encoding="utf-8")


def test_a_body_over_the_limit_is_refused(shared_site):
    assert str(MAX_BODY_BYTES) in error_of(shared_site.post(COMPLETIONS, b" " * (MAX_BODY_BYTES + 1)), 413)["message"]


def test_an_unknown_model_route_or_method_has_the_same_shape_of_error(shared_site):
    error = error_of(shared_site.post(COMPLETIONS, {"model": "gpt", "prompt": "x"}), 404)
    assert (error["code"], error["param"]) == ("model_not_found", "model")
    assert "/v1/nothing" in error_of(shared_site.get("/v1/nothing"), 404)["message"]
    assert "GET" in error_of(shared_site.get(COMPLETIONS), 405)["message"]


def test_unknown_fields_nulls_and_values_that_ask_for_nothing_are_accepted(shared_site):
    unknown = {"store": False, "metadata": {}, "prompt_cache_key": "k", "zzz": 1, "user": "me"}
    nulls = dict.fromkeys(["stop", "seed", "tools", "logprobs", "n", "stream_options", "response_format"])
    harmless = {"tool_choice": "auto", "functions": [], "modalities": ["text"], "top_k": HUGE}
    assert shared_site.chat(max_tokens=2, **unknown, **nulls, **harmless).usage.completion_tokens == 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "prompt", [[WORDS[0]] * CARD.max_model_len, "word " * 5000, "a" * 1_000_000], ids=["ids", "words", "flood"]
)
def test_a_prompt_that_leaves_no_room_is_refused_before_the_stream(shared_site, prompt, stream):
    with pytest.raises(openai.BadRequestError, match="This model's maximum context length is 512 tokens") as refusal:
        shared_site.complete(prompt, stream=stream)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "prompt")


def test_a_prompt_that_leaves_room_for_one_token_gets_one(shared_site):
    answer = shared_site.complete([WORDS[0]] * (CARD.max_model_len - 1), max_tokens=HUGE, min_tokens=100)
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (1, "length")


@pytest.mark.parametrize(("embedding_rows", "size"), [(50_000, 49_152), (49_000, 49_000)])
def test_an_id_must_be_in_both_the_tokenizer_and_the_model(empty_site, embedding_rows, size):
    empty_site.add_worker(replace(CARD, vocab_size=embedding_rows))
    assert empty_site.complete([size - 1], max_tokens=1).usage.prompt_tokens == 1
    with pytest.raises(openai.BadRequestError, match=f"token id {size}, but the vocabulary's size is {size}"):
        empty_site.complete([size])


def test_bad_requests_leave_a_running_stream_alone(site, worker):
    expected = site.complete(seed=1).choices[0].text
    worker.pause_at = 1
    stream = site.complete(seed=1, stream=True)
    for path, fields in BAD:
        error_of(site.post(path, GOOD[path] | fields))
    worker.pause_at = None
    assert "".join(chunk.choices[0].text for chunk in stream) == expected
