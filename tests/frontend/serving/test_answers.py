"""What a client reads: text, finish reasons, usage and logprobs, streamed and whole."""

import json

import pytest

from tests.frontend.scripted import EOS, WORDS
from tests.frontend.site import CARD, MODEL
from tests.waiting import wait_until
from tokenyard.frontend.api.openai.chat import ChatWriter
from tokenyard.frontend.api.openai.writer import WriterOptions
from tokenyard.frontend.core.events import Text


def tokenized_bytewise(tokenizer, text):
    byte_tokens = {utf8[0]: token for token in range(17, 260) if len(utf8 := tokenizer.decode_token(token).utf8) == 1}
    return [byte_tokens[byte] for byte in text.encode()]


def texts(chunks):
    return [choice.text for chunk in chunks for choice in chunk.choices]


def contents(chunks):
    return [choice.delta.content or "" for chunk in chunks for choice in chunk.choices]


def test_a_chat_is_answered_and_its_last_token_counts_but_has_no_text(site, worker):
    worker.script, worker.cached_tokens = site.tokenizer.encode("Hello there"), 16
    answer = site.chat(logprobs=True)
    (choice,) = answer.choices
    assert (answer.object, answer.model, answer.system_fingerprint) == ("chat.completion", MODEL, "tokenyard-weights")
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "Hello there", "stop")
    assert [entry.token for entry in choice.logprobs.content] == ["Hello", " there", "<|im_end|>"]
    assert answer.usage.prompt_tokens == len(worker.requests[0].prompt.tokens)
    assert (answer.usage.completion_tokens, answer.usage.total_tokens) == (3, answer.usage.prompt_tokens + 3)
    assert answer.usage.prompt_tokens_details.cached_tokens == 16


@pytest.mark.parametrize("tokens_per_step", [1, 3])
def test_the_sdk_folds_a_stream_into_the_whole_answer(site, worker, tokens_per_step):
    worker.tokens_per_step = tokens_per_step
    fields = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "n": 3, "seed": 7}
    fields |= {"logprobs": True, "top_logprobs": 2, "max_completion_tokens": 8}
    whole = site.openai.chat.completions.create(**fields)
    with site.openai.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
        folded = stream.until_done().current_completion_snapshot

    def essentials(answer):
        return [(c.index, c.message.role, c.message.content, c.finish_reason, c.logprobs) for c in answer.choices]

    assert essentials(folded) == essentials(whole)
    assert folded.usage == whole.usage
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert [len(entry.top_logprobs) for entry in whole.choices[2].logprobs.content] == [2] * 8


def test_the_role_comes_with_the_first_token_and_not_before(site, worker):
    worker.script = site.tokenizer.encode("Hello there")
    deltas = [chunk.choices[0].delta for chunk in site.chat(stream=True)]
    assert [(delta.role, delta.content) for delta in deltas] == [("assistant", "Hello"), (None, " there"), (None, None)]


def test_choices_open_in_order_even_if_a_later_one_has_the_first_token():
    stream = ChatWriter(MODEL, "fingerprint", WriterOptions()).stream([Text(2, "c"), Text(0, "a")])
    frames = b"".join(stream).split(b"\n\n")
    choices = [json.loads(frame.removeprefix(b"data: "))["choices"][0] for frame in frames[:-1]]
    assert [(choice["index"], *choice["delta"].values()) for choice in choices] == [
        (0, "assistant", ""),
        (1, "assistant", ""),
        (2, "assistant", "c"),
        (0, "a"),
    ]


@pytest.mark.parametrize("asked", [True, False])
def test_usage_has_a_last_chunk_of_its_own_and_only_if_asked(site, asked):
    options = {"include_usage": asked, "continuous_usage_stats": not asked}
    reply = site.post("/v1/completions", {"prompt": "x", "max_tokens": 3, "stream": True, "stream_options": options})
    *frames, done, rest = reply.text.split("\n\n")
    chunks = [json.loads(frame.removeprefix("data: ")) for frame in frames]
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert (done, rest) == ("data: [DONE]", "")
    assert [chunk for chunk in chunks if chunk.get("usage")] == chunks[4:]
    assert [(chunk["choices"], chunk["usage"]["completion_tokens"]) for chunk in chunks[4:]] == [([], 3)] * asked


@pytest.mark.parametrize("route", ["complete", "chat"])
def test_continuous_usage_counts_the_tokens_of_a_choice_in_each_of_its_chunks(site, worker, route):
    worker.tokens_per_step = 2
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = getattr(site, route)(stream=True, n=2, max_tokens=5, stream_options=options)
    for index in range(2):
        usages = [chunk.usage for chunk in chunks if chunk.choices[0].index == index]
        assert [usage.completion_tokens for usage in usages] == [2, 4, 5, 5]
        assert {usage.prompt_tokens for usage in usages} == {last.usage.prompt_tokens}
    assert last.usage.completion_tokens == 10


@pytest.mark.parametrize(
    ("script", "expected"),
    [("one two END three", "one "), ("one two ENTER", "one two ENTER"), ("one two EN", "one two EN")],
)
def test_no_part_of_a_stop_string_leaks_and_no_held_text_is_lost(site, worker, script, expected):
    worker.script = tokenized_bytewise(site.tokenizer, script)
    fields = {"stop": ["two END"], "max_tokens": 50}
    assert "".join(texts(site.complete(stream=True, **fields))) == expected
    assert site.complete(**fields).choices[0].text == expected


def test_a_stop_string_inside_a_token_cuts_it(site, worker):
    worker.script = site.tokenizer.encode(" together")
    assert len(worker.script) == 1
    (choice,) = site.chat(stop="get").choices
    assert (choice.message.content, choice.finish_reason) == (" to", "stop")


def test_accounting_ends_at_a_stop_string_however_far_the_worker_overran(site, worker):
    worker.script = site.tokenizer.encode("one two three four five six seven")
    worker.tokens_per_step = worker.pause_at = 5
    answer = site.complete(stop=" three", logprobs=0)
    assert (answer.choices[0].text, answer.usage.completion_tokens) == ("one two", 3)
    assert answer.choices[0].logprobs.tokens == ["one", " two", " three"]
    wait_until(lambda: not worker.runs)


def test_a_stop_string_counts_only_after_min_tokens(site, worker):
    worker.script = site.tokenizer.encode("one, two, three, four")
    answer = site.complete(stop=",", min_tokens=3)
    assert (answer.choices[0].text, answer.usage.completion_tokens) == ("one, two", 4)


def test_a_stop_token_counts_but_has_no_text(site, worker):
    worker.script = site.tokenizer.encode("one two three")
    answer = site.complete(stop_token_ids=worker.script[1:2])
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == ("one", "stop")
    assert answer.usage.completion_tokens == 2


def test_ignore_eos_runs_to_the_limit_and_special_tokens_show_only_if_asked(site, worker):
    worker.script = site.tokenizer.encode("one")
    hidden = site.complete(ignore_eos=True, max_tokens=3)
    shown = site.complete(ignore_eos=True, max_tokens=3, skip_special_tokens=False)
    assert (hidden.choices[0].text, hidden.choices[0].finish_reason) == ("one", "length")
    assert shown.choices[0].text == "one<|im_end|><|im_end|>"


def test_characters_that_span_tokens_arrive_whole(site, worker):
    worker.script = tokenized_bytewise(site.tokenizer, "潮🦀é")
    assert list(filter(None, contents(site.chat(stream=True)))) == ["潮", "🦀", "é"]
    cut = site.chat(max_tokens=5, logprobs=True).choices[0]
    assert "".join(contents(site.chat(stream=True, max_tokens=5))) == cut.message.content == "潮\ufffd"
    assert bytes(byte for entry in cut.logprobs.content for byte in entry.bytes) == "潮🦀".encode()[:5]


def test_echo_scores_each_prompt_token_but_the_first_and_even_a_last_eos(site, worker):
    worker.script = [EOS]
    prompts = [site.tokenizer.encode("one two three"), site.tokenizer.encode("one four")]
    long, short = site.complete(prompts, echo=True, logprobs=1, max_tokens=1, temperature=0).choices
    assert (long.text, short.text) == ("one two three", "one four")
    assert long.logprobs.token_logprobs == [None, -0.5, -0.5, -0.5]
    assert short.logprobs.tokens == ["one", " four", "<|im_end|>"]
    assert short.logprobs.top_logprobs == [None, {" four": -0.5}, {"<|im_end|>": -0.5}]
    assert short.logprobs.text_offset == [0, 3, 8]


def test_echo_with_no_new_token_may_fill_the_context(site):
    prompt = [WORDS[0]] * CARD.max_model_len
    answer = site.complete(prompt, echo=True, logprobs=0, max_tokens=0)
    assert len(answer.choices[0].logprobs.tokens) == CARD.max_model_len
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("length", 0)


@pytest.mark.parametrize("form", ["strings", "lists of ids"])
def test_each_prompt_has_its_own_n_choices_and_counts_once(site, worker, form):
    worker.script, worker.cached_tokens = [], 1
    prompts = ["one two", "three four five"]
    answer = site.complete(prompts if form == "strings" else list(map(site.tokenizer.encode, prompts)), n=2, echo=True)
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(sorted(prompts * 2)))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (5, 4)
    assert answer.usage.prompt_tokens_details.cached_tokens == 2


def test_a_chat_with_no_limit_runs_to_its_end_or_to_the_end_of_the_context(site, worker):
    worker.script, worker.tokens_per_step = [WORDS[0]] * 300, 50
    answer = site.chat()
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (301, "stop")
    worker.script *= 2
    for answer in site.chat(), site.chat(max_tokens=1_000_000):
        assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (CARD.max_model_len, "length")
