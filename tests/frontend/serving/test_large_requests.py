"""Requests whose fields multiply: what their choices share is sent once, and their answers are whole."""

import contextlib
import gc
import json

import pytest

from tests.frontend.scripted import WORDS
from tests.frontend.site import read
from tests.waiting import wait_until
from tokenyard.frontend.asgi import responses
from tokenyard.frontend.core import answer_size
from tokenyard.frontend.serving import generation
from tokenyard.frontend.text.chat_template import ChatMessage

PROMPT = list(WORDS[100:300])
COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def chunks_of(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def folded(chunks):
    """Each streamed choice's text and logprobs, as a whole answer has them."""
    choices = {}
    for part in (part for chunk in chunks for part in chunk["choices"]):
        choice = choices.setdefault(part["index"], {"text": "", "logprobs": {column: [] for column in COLUMNS}})
        choice["text"] += part["text"]
        for column, items in (part["logprobs"] or {}).items():
            choice["logprobs"][column] += items
    return [choices[index] for index in sorted(choices)]


@contextlib.contextmanager
def no_collections():
    """Turns the garbage collector off, so that whatever is in a reference cycle stays."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def texts_and_logprobs(reply):
    return [{key: choice[key] for key in ("text", "logprobs")} for choice in reply.json["choices"]]


def test_each_choice_echoes_its_prompt_though_only_one_scores_it(site, worker):
    body = {"prompt": [PROMPT, PROMPT[::-1]], "n": 3, "echo": True, "logprobs": 2, "max_tokens": 150, "seed": 1}
    whole = site.post("/v1/completions", body | {"prompt_logprobs": 1})
    assert sorted((each.prompt_logprobs is None, len(each.siblings)) for each in worker.messages) == [
        *[(False, 0)] * 2,
        *[(True, 1)] * 2,
    ]
    for choice in whole.json["choices"]:
        prompt, logprobs = body["prompt"][choice["index"] // 3], choice["logprobs"]
        assert choice["text"].startswith(site.tokenizer.decode(prompt))
        assert logprobs["tokens"][:200] == [site.tokenizer.decode([token]) for token in prompt]
        assert logprobs["token_logprobs"] == [None, *[-0.5] * 349]
        assert [len(top) for top in logprobs["top_logprobs"][1:]] == [2] * 349
        assert logprobs["text_offset"][200] == len(site.tokenizer.decode(prompt))
        assert [list(each) for each in choice["prompt_logprobs"][1:]] == [[str(token)] for token in prompt[1:]]
    assert folded(chunks_of(site.post("/v1/completions", body | {"stream": True}).text)) == texts_and_logprobs(whole)


def test_a_flood_of_messages_is_freed_as_soon_as_it_is_refused(site):
    def held():
        return sum(type(each) is ChatMessage and each.content == "Flood" for each in gc.get_objects())

    # The collector lists only structs that hold a container, hence the call.
    answer = {"role": "assistant", "content": "Flood", "tool_calls": [{"function": {"name": "f"}}]}
    body = {"messages": [answer, {"role": "user", "content": "Go on."}] * 2500}
    with no_collections():
        assert site.post("/v1/chat/completions", body).json["error"]["code"] == "context_length_exceeded"
        wait_until(lambda: not held())


def test_a_stream_is_freed_as_soon_as_its_client_leaves(site, worker):
    def held():
        return sum(type(each) is generation.Generation for each in gc.get_objects())

    worker.pause_at = 1
    with no_collections():
        before = held()
        connection = site.send("POST", "/v1/completions", {"prompt": "x", "stream": True})
        assert connection.getresponse().readline().startswith(b"data:")
        assert held() == before + 1
        connection.close()
        wait_until(lambda: held() == before)


def test_a_worker_gets_each_prompt_once_and_the_grammar_once(site, worker):
    site.complete(["a", "b", "c"], n=4, guided_regex="[a-z]+", max_tokens=1)
    assert [(len(each.siblings), each.grammar is None) for each in worker.messages] == [
        (3, False),
        (3, True),
        (3, True),
    ]
    assert len(worker.requests) == 12
    assert {request.grammar for request in worker.requests} == {worker.messages[0].grammar}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"prompt": PROMPT, "n": 2, "logprobs": 3, "echo": True, "return_token_ids": True}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "n": 2, "logprobs": True}),
        ("/completion", {"prompt": "x", "n_cmpl": 2, "n_probs": 2, "response_fields": ["completion_probabilities"]}),
    ],
)
def test_an_answer_that_is_written_in_parts_is_the_same_answer(shared_site, monkeypatch, path, fields):
    body = fields | {"n_predict": 100, "seed": 1}
    at_once = shared_site.post(path, body)
    monkeypatch.setattr(responses, "WRITE_BYTES", 1000)
    monkeypatch.setattr(responses, "TURN_S", 0)
    in_parts = shared_site.post(path, body)
    assert ("content-length" in at_once.headers, "content-length" in in_parts.headers) == (True, False)
    assert in_parts.headers["content-type"] == "application/json"
    choices = [reply.json if path == "/completion" else reply.json["choices"] for reply in (at_once, in_parts)]
    assert choices[0] == choices[1]
    assert in_parts.text.count('"logprob') >= 2 and len(in_parts.text) > 10_000


def test_a_stream_that_is_not_read_leaves_the_fleet_and_is_whole_once_it_is_read(site, worker, monkeypatch):
    monkeypatch.setattr(generation, "MAX_BACKLOG_BYTES", 2**18)
    monkeypatch.setattr(responses, "HEARTBEAT_S", 0.005)  # none may fall inside an event
    worker.tokens_per_step = 4
    body = {"prompt": "x", "n": 48, "logprobs": 20, "max_tokens": 500, "seed": 1}
    with contextlib.closing(site.send("POST", "/v1/completions", body | {"stream": True})) as connection:
        wait_until(lambda: site.metric('resumptions_total{cause="slow_reader"') and not worker.runs)
        assert site.metric("completion_tokens_total") < 48 * 500
        streamed = folded(chunks_of(read(connection).text))
    assert streamed == texts_and_logprobs(site.post("/v1/completions", body))


def test_an_answer_that_is_known_to_exceed_a_gigabyte_is_refused_before_any_work(site, worker):
    body = {"prompt": [list(WORDS[:500])] * 16, "n": 128, "echo": True, "logprobs": 20, "prompt_logprobs": 20}
    for stream in (False, True):
        reply = site.post("/v1/completions", body | {"stream": stream})
        assert (reply.status, f"the limit is {2**30}" in reply.json["error"]["message"]) == (400, True)
    assert worker.messages == []


def test_an_answer_that_outgrows_the_limit_must_be_streamed(site, worker, monkeypatch):
    monkeypatch.setattr(answer_size, "MAX_ANSWER_BYTES", 50 * answer_size.bytes_per_token(5))
    body = {"prompt": "x", "logprobs": 5, "max_tokens": 300}
    assert site.post("/v1/completions", body | {"max_tokens": 50}).status == 200
    assert site.post("/v1/completions", body).json["error"]["param"] == "stream"
    wait_until(lambda: not worker.runs)
    assert site.post("/v1/completions", body | {"stream": True}).text.endswith("[DONE]\n\n")
    held = site.post("/v1/completions", body | {"stream": True, "stream_interval": 51})
    assert held.json["error"]["param"] == "stream_interval"
    named = site.post("/v1/completions", body | {"max_tokens": 50, "logprob_token_ids": list(WORDS[:100])})
    assert named.json["error"]["param"] == "stream"
