"""Requests as the clients in docs/clients.md send them, and what each of them looks for in the answer."""

import json

import pytest

from tests.frontend.site import MODEL

CITY = {
    "properties": {
        "name": {"maxLength": 20, "title": "Name", "type": "string"},
        "country": {"enum": ["France", "Spain"], "title": "Country", "type": "string"},
    },
    "required": ["name", "country"],
    "type": "object",
    "additionalProperties": False,
}


def events(reply):
    lines = [line.removeprefix("data: ") for line in reply.text.splitlines() if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def test_a_streamed_response_names_the_schema_so_that_langchain_parses_it(site):
    site.say('{"name": "Paris", "country": "France"}')
    settings = {
        "max_output_tokens": 70,
        "temperature": 0.0,
        "text": {"format": {"type": "json_schema", "name": "City", "strict": True, "schema": CITY}},
    }
    question = {"content": "What is the capital of France?", "role": "user", "type": "message"}
    last = events(site.post("/v1/responses", {"model": MODEL, "stream": True, "input": [question], **settings}))[-1]
    assert last["type"] == "response.completed"
    assert {name: last["response"].get(name) for name in settings} == settings


@pytest.mark.parametrize("words", [600, 100_000], ids=["tokenized", "too long to tokenize"])
@pytest.mark.parametrize(
    ("path", "field"), [("/v1/chat/completions", "messages"), ("/v1/responses", "input"), ("/v1/messages", "messages")]
)
def test_an_overflow_has_the_words_that_langchain_and_litellm_know_it_by(shared_site, path, field, words):
    reply = shared_site.post(path, {field: [{"content": "word " * words, "role": "user"}], "max_tokens": 10})
    assert reply.status == 400
    message = reply.json["error"]["message"]
    opening = "prompt is too long: " if path == "/v1/messages" else "This model's maximum context length is"
    assert (message.startswith(opening), "prompt is too long" in message) == (True, True)


def test_guidellm_gets_as_many_tokens_as_it_asks_for_and_their_count(site):
    site.say("Brief.")
    body = {
        "model": MODEL,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        "max_completion_tokens": 16,
        "ignore_eos": True,
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Own economy task."}]}],
    }
    reply = site.post("/v1/chat/completions", body)
    assert events(reply)[-1]["usage"]["completion_tokens"] == 16
    assert reply.text.endswith("\ndata: [DONE]\n\n")


def test_lm_eval_finds_each_continuation_between_its_context_and_one_generated_token(site):
    site.say("")  # the generated token is EOS
    context = site.tokenizer.encode("Answer:")
    continuations = [" Jupiter", " the Pole Star"]
    prompts = [context + site.tokenizer.encode(text) for text in continuations]
    body = {"prompt": prompts, "temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    choices = site.post("/v1/completions", {"model": MODEL, **body}).json["choices"]
    for choice, continuation in zip(choices, continuations, strict=True):
        scored = {name: values[len(context) : -1] for name, values in choice["logprobs"].items()}
        assert "".join(scored["tokens"]) == continuation
        assert scored["token_logprobs"] == [max(top.values()) for top in scored["top_logprobs"]]
