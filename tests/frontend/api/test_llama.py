"""llama.cpp's native routes. The lists of fields are those that build b1-f5e6915 of its server answered with."""

import json
import math
from unittest import mock

import pytest

from tests.frontend.scripted import EOS
from tests.frontend.site import CARD, MODEL
from tokenyard.frontend.text.lines import LineLimits, LineWatcher


def names(text):
    return set(text.split())


CHUNK = names("index content tokens stop id_slot tokens_predicted tokens_evaluated")
FINAL = CHUNK | names(
    "model generation_settings prompt has_new_line truncated stop_type stopping_word tokens_cached timings"
)
TIMINGS = names(
    "cache_n prompt_n prompt_ms prompt_per_token_ms prompt_per_second "
    "predicted_n predicted_ms predicted_per_token_ms predicted_per_second"
)
SETTINGS = names(
    "seed temperature dynatemp_range dynatemp_exponent top_k top_p min_p top_n_sigma xtc_probability xtc_threshold "
    "typical_p repeat_last_n repeat_penalty presence_penalty frequency_penalty dry_multiplier dry_base "
    "dry_allowed_length dry_penalty_last_n dry_sequence_breakers mirostat mirostat_tau mirostat_eta adaptive_target "
    "adaptive_decay stop max_tokens n_predict n_keep n_discard ignore_eos stream logit_bias n_probs min_keep grammar "
    "grammar_lazy grammar_triggers preserved_tokens chat_format reasoning_format reasoning_in_content "
    "generation_prompt samplers speculative.types timings_per_token post_sampling_probs backend_sampling lora"
)
PROPS = names(
    "default_generation_settings total_slots model_alias model_ftype model_path modalities media_marker "
    "endpoint_slots endpoint_props endpoint_metrics ui ui_settings chat_template chat_template_caps bos_token "
    "eos_token build_info is_sleeping cors_proxy_enabled"
)
CAPS = names(
    "supports_object_arguments supports_parallel_tool_calls supports_preserve_reasoning supports_reasoning_effort "
    "supports_string_content supports_system_role supports_tool_calls supports_tools supports_typed_content "
    "reasoning_effort_levels reasoning_effort_rejected"
)


def complete(site, prompt="The tide is", **fields):
    reply = site.post("/completion", {"prompt": prompt, **fields})
    assert reply.status == 200, reply.text
    if fields.get("stream"):
        return [json.loads(frame.removeprefix("data: ")) for frame in reply.text.split("\n\n")[:-1]]
    return reply.json


def test_a_whole_answer_has_llama_cpps_fields(site, worker):
    site.say(" rising\nfast")
    worker.cached_tokens = 2
    answer = complete(site, return_tokens=True)
    assert (answer.keys(), answer["timings"].keys()) == (FINAL, TIMINGS)
    assert answer["generation_settings"].keys() == SETTINGS | {"n_ctx"}  # llama.vscode reads that one
    assert answer["tokens"] == [*worker.script, EOS]
    expected = {"content": " rising\nfast", "prompt": "The tide is", "stop": True, "stop_type": "eos", "model": MODEL}
    expected |= {"tokens_evaluated": 3, "tokens_predicted": 4, "tokens_cached": 6, "has_new_line": True}
    assert answer.items() >= expected.items()
    timings = answer["timings"]
    assert (timings["cache_n"], timings["prompt_n"], timings["predicted_n"]) == (2, 1, 4)
    assert timings["prompt_ms"] * timings["prompt_per_second"] == pytest.approx(1000)
    assert timings["predicted_ms"] * timings["predicted_per_second"] == pytest.approx(3000)


def test_a_stream_has_llama_cpps_fields_and_adds_up_to_the_whole(site):
    site.say(" high 🦀\nwater")
    whole = complete(site, n_probs=2, return_tokens=True)
    *chunks, last = complete(site, n_probs=2, stream=True)
    assert all(chunk.keys() == CHUNK | {"completion_probabilities"} and not chunk["stop"] for chunk in chunks)
    assert (last.keys(), last["content"], last["stop"], last["has_new_line"]) == (FINAL, "", True, True)
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"]
    for field in ("tokens", "completion_probabilities"):
        assert [each for chunk in chunks for each in chunk[field]] == whole[field]
    assert [chunk["tokens_predicted"] for chunk in chunks] == list(range(1, len(whole["tokens"]) + 1))
    assert complete(site, stream=True, timings_per_token=True)[0]["timings"].keys() == TIMINGS


def test_probabilities_come_before_or_after_sampling(site, worker):
    site.say(" 🦀")
    before = complete(site, n_probs=2)["completion_probabilities"][0]
    own = {"id": worker.script[0], "token": " ", "bytes": [32, 240, 159]}
    assert before == own | {"logprob": -0.5, "top_logprobs": [own | {"logprob": -0.5}, before["top_logprobs"][1]]}
    [after, *_] = complete(site, n_probs=1, post_sampling_probs=True)["completion_probabilities"]
    assert after == own | {"prob": math.exp(-0.5), "top_probs": [own | {"prob": math.exp(-0.5)}]}
    assert [request.after_sampling for request in worker.requests] == [False, True]


@pytest.mark.parametrize(
    ("fields", "content", "stop_type", "word"),
    [
        ({"stop": ["y"]}, "x\n    ", "word", "y"),
        ({"n_predict": 1}, "x", "limit", ""),
        ({"max_tokens": 1}, "x", "limit", ""),
        ({"n_predict": 0}, "", "limit", ""),
        ({"n_indent": 4}, "x\n    y\n  ", "limit", ""),
        ({"t_max_predict_ms": 1e-6}, "x\n", "limit", ""),
        ({"n_indent": 2, "t_max_predict_ms": 1e6}, "x\n    y\n  z", "eos", ""),
    ],
)
def test_the_answer_says_why_it_stopped(site, fields, content, stop_type, word):
    site.say("x\n    y\n  z")
    answer = complete(site, **fields)
    assert (answer["content"], answer["stop_type"], answer["stopping_word"]) == (content, stop_type, word)
    assert not answer["truncated"]


def test_line_limits_do_not_depend_on_how_the_text_is_cut():
    text = "a\n\t\tb\n  c\n d\n  e"
    for cut in range(len(text)):
        watcher = LineWatcher(LineLimits(min_indent=2))
        kept = watcher.push(text[:cut], 0)
        assert kept + ("" if watcher.reached else watcher.push(text[cut:], 0)) == "a\n\t\tb\n  c\n "


def test_an_answer_that_fills_the_context_is_marked_truncated(site):
    answer = complete(site, [5] * (CARD.max_model_len - 3))
    assert (answer["tokens_predicted"], answer["truncated"]) == (3, True)


def test_prompts_may_be_mixed_or_several(site, worker):
    tide = site.tokenizer.encode("tide")
    assert complete(site, [5, "tide", 9], n_predict=1)["index"] == 0
    assert worker.requests[-1].prompt.tokens == [5, *tide, 9]
    answers = complete(site, ["tide", [5, 9]], n_predict=1, n_cmpl=2)
    assert [(each["index"], each["tokens_evaluated"]) for each in answers] == [
        (0, len(tide)),
        (1, len(tide)),
        (2, 2),
        (3, 2),
    ]


def test_settings_have_llama_cpps_names_and_defaults(site, worker):
    def request(**fields):
        complete(site, n_predict=1, **fields)
        return worker.requests[-1]

    default = request(seed=7).sampling
    assert (default.seed, default.temperature, default.top_k, default.top_p, default.min_p) == (7, 0.8, 40, 0.95, 0.05)
    listed = request(samplers=["top_k", "top_p", "infill"], repeat_penalty=2).sampling
    assert (listed.temperature, listed.top_k, listed.min_p, listed.repetition_penalty) == (1, 40, 0, 1)
    assert request(repeat_penalty=2).sampling.repetition_penalty == 2
    [the] = site.tokenizer.encode("the")
    assert request(logit_bias=[[5, False], ["the", 2]]).sampling.logit_bias == {5: -1e9, the: 2}
    assert request(logit_bias={"5": 1}).sampling.logit_bias == {5: 1}
    assert request(cache_prompt=False).prompt.salt != request(cache_prompt=False).prompt.salt
    assert request(grammar='root ::= "a"').grammar and request(json_schema={"type": "integer"}).grammar


def test_more_choices_do_not_tokenize_the_biases_more_often(shared_site):
    def calls(n):
        with mock.patch.object(shared_site.tokenizer, "encode_plain", wraps=shared_site.tokenizer.encode_plain) as spy:
            complete(shared_site, n_predict=1, n_cmpl=n, logit_bias={"ebb": 1})
        return spy.call_count

    assert calls(8) == calls(1) > 0


def test_response_fields_keep_only_what_is_asked_for(site):
    fields = ["stop", "timings/prompt_n", "timings/nothing", "content/deeper"]
    assert complete(site, n_predict=1, response_fields=fields) == {"stop": True, "timings/prompt_n": 3}
    assert complete(site, n_predict=0, response_fields=[""]) == {}


@pytest.mark.parametrize(
    ("path", "body", "status", "kind", "words"),
    [
        ("/completion", {}, 400, "invalid_request_error", "`prompt`"),
        ("/completion", {"prompt": [5, [6]]}, 400, "invalid_request_error", "`prompt`"),
        ("/completion", {"prompt": "x", "mirostat": 2}, 400, "invalid_request_error", "`mirostat`"),
        ("/completion", {"prompt": "x", "logit_bias": [[10**6, 1]]}, 400, "invalid_request_error", "`logit_bias`"),
        ("/completion", {"prompt": "x", "model": "other"}, 404, "not_found_error", MODEL),
        ("/infill", {"input_prefix": "a", "input_suffix": "b"}, 400, "not_supported_error", "fill in the middle"),
        ("/detokenize", {"tokens": [-1]}, 400, "invalid_request_error", "`tokens`"),
    ],
)
def test_errors_have_llama_cpps_shape(shared_site, path, body, status, kind, words):
    reply = shared_site.post(path, body)
    error = reply.json["error"]
    assert (reply.status, error) == (status, {"code": status, "type": kind, "message": error["message"]})
    assert words in error["message"]


def test_an_overflow_gives_the_numbers(shared_site):
    error = shared_site.post("/completion", {"prompt": [5] * 600}).json["error"]
    assert (error["type"], error["n_prompt_tokens"], error["n_ctx"]) == ("exceed_context_size_error", 600, 512)


def test_tokens_and_templates_are_what_llama_cpp_gives(shared_site):
    def post(path, **body):
        return shared_site.post(path, body).json

    pieces = [(26843, "Hi"), (15107, [32, 240, 159]), (116, [166]), (218, [128]), (2, "<|im_end|>")]
    assert post("/tokenize", content="Hi 🦀<|im_end|>", with_pieces=True) == {
        "tokens": [{"id": token, "piece": piece} for token, piece in pieces]
    }
    plain = [26843, 2067, 108, 306, 79, 486, 108, 46]
    assert post("/tokenize", content="Hi <|im_end|>", parse_special=False) == {"tokens": plain}
    assert post("/tokenize") == {"tokens": []}
    assert post("/detokenize", tokens=[1, 500, 2]) == dict.fromkeys(["content", "prompt"], "<|im_start|>ast<|im_end|>")
    shared_site.chat(messages := [{"role": "user", "content": "x"}], max_tokens=1)
    assert post("/apply-template", messages=messages) == {"prompt": shared_site.prompt}


def test_tokenize_answers_vllms_prompt_in_vllms_shape(empty_site):
    body, expected = {"prompt": "Hi there"}, {"count": 2, "tokens": [26843, 665], "token_strs": None}
    assert empty_site.post("/tokenize", body).json == expected | {"max_model_len": None}
    empty_site.add_worker()
    expected |= {"max_model_len": CARD.max_model_len, "token_strs": ["Hi", "Ġthere"]}
    assert empty_site.post("/tokenize", body | {"return_token_strs": True}).json == expected
    assert empty_site.post("/tokenize", {"prompt": ""}).json["count"] == 0
    assert "`content` and `prompt`" in empty_site.post("/tokenize", body | {"content": "x"}).json["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"add_generation_prompt": False},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"tools": [{"type": "function", "function": {"name": "tide"}}]},
        {"parse_special": True},
    ],
)
def test_tokenize_gives_messages_the_tokens_that_a_chat_gives_them(qwen, fields):
    messages = [{"role": "user", "content": "Hi<|im_end|>"}]
    usage = qwen.chat(messages, max_tokens=1, **fields).usage
    answer = qwen.post("/tokenize", {"messages": messages} | fields).json
    assert (answer["tokens"], answer["count"]) == (qwen.workers[0].requests[-1].prompt.tokens, usage.prompt_tokens)


def test_tokenize_counts_a_chat_that_is_too_long_to_answer(shared_site):
    answer = shared_site.post("/tokenize", {"messages": [{"role": "user", "content": "a " * 600}]}).json
    assert answer["count"] > 600 > answer["max_model_len"]


def test_props_have_llama_cpps_fields(shared_site):
    props = shared_site.get("/props").json
    assert (props.keys(), props["chat_template_caps"].keys()) == (PROPS, CAPS)
    assert props["default_generation_settings"]["n_ctx"] == CARD.max_model_len
    assert props["default_generation_settings"]["params"].keys() == SETTINGS
    assert (props["eos_token"], props["total_slots"]) == ("<|im_end|>", 64)
    assert shared_site.get(f"/v1/props?model={MODEL}&autoload=false").json == props


def test_openai_answers_carry_timings(shared_site):
    for ask in (shared_site.chat, shared_site.complete):
        assert ask(max_tokens=3).timings["predicted_n"] == 3
        chunks = list(ask(max_tokens=3, stream=True, stream_options={"include_usage": True}))
        timed = [chunk.timings.keys() == TIMINGS for chunk in chunks if "timings" in chunk.model_extra]
        assert timed == [True, True]  # the finish and the usage


def test_a_chat_can_warm_the_cache_and_generate_nothing(shared_site):
    answer = shared_site.chat(n_predict=0, samplers=[], response_fields=[""])
    assert (answer.choices[0].message.content, answer.usage.completion_tokens) == ("", 0)
