"""Errors that clients act on have the status, the headers and the words that those clients look for."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Struct

from tests.frontend.families import ASK, ROOMY
from tokenyard.frontend.asgi.bodies import decode_body
from tokenyard.frontend.fleet import placer

BODIES = {
    "/v1/chat/completions": {"messages": [ASK]},
    "/v1/messages": {"messages": [ASK]},
    "/v1/responses": {"input": "Hi"},
}


def saying(text):
    return {"messages": [{"role": "user", "content": text}]}


@pytest.mark.parametrize("excess", [840, 0])
def test_claude_code_can_read_the_size_of_an_overflow(qwen, excess):
    limit, markup = ROOMY.max_model_len, qwen.post("/v1/messages/count_tokens", saying("a")).json["input_tokens"]
    error = qwen.post("/v1/messages", saying("a" + " a" * (limit + excess - markup))).json["error"]
    expected = "9032 tokens > 8192 maximum" if excess else "8192 tokens > 8191 maximum"
    assert error == {"type": "invalid_request_error", "message": f"prompt is too long: {expected}"}


def test_an_overflow_in_responses_is_a_400_with_openais_code_even_in_a_stream(qwen):
    reply = qwen.post("/v1/responses", {"input": "a " * 9000, "stream": True})
    assert (reply.status, reply.json["error"]["code"]) == (400, "context_length_exceeded")


def test_a_websocket_is_declined_with_the_status_on_which_codex_changes_to_http(qwen):
    offer = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    reply = qwen.get("/v1/responses", offer)
    assert (reply.status, "POST" in reply.json["error"]["message"]) == (426, True)


@pytest.mark.parametrize("path", BODIES)
def test_a_model_that_is_loading_says_when_to_come_back(empty_site, path):
    reply = empty_site.post(path, BODIES[path])
    assert (reply.status, reply.headers["retry-after"]) == (503, "10")
    assert reply.json["error"]["message"].startswith("Service unavailable")


@pytest.mark.parametrize("path", BODIES)
def test_a_stream_that_loses_its_last_worker_ends_in_words_that_clients_retry_on(site, worker, path, monkeypatch):
    monkeypatch.setattr(placer, "WORKER_TIMEOUT_S", 0.05)
    worker.pause_at = 1
    connection = site.send("POST", path, BODIES[path] | {"stream": True})
    response = connection.getresponse()
    assert response.readline()
    site.kill(worker)
    assert b'"message":"Service unavailable' in response.read()
    connection.close()


@pytest.mark.parametrize("path", BODIES)
def test_half_an_emoji_does_not_end_a_conversation(qwen, path):
    qwen.say("")
    text = "whole \U0001f30a cut \ud83d"
    assert qwen.post(path, {"input": text} if path == "/v1/responses" else saying(text)).status == 200
    assert "whole \U0001f30a cut \ufffd<|im_end|>" in qwen.prompt


class Body(Struct):
    text: str


@given(st.lists(st.sampled_from(["\\", "u", "d83d", "ude00", "\ud83d", "\ude00", '"', "é"])).map("".join))
def test_only_lone_surrogates_are_replaced(text):
    raw = json.dumps({"text": text})
    assert decode_body(raw.encode(), Body, {}).text == re.sub("[\ud800-\udfff]", "\ufffd", json.loads(raw)["text"])
