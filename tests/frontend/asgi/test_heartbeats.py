"""A stream that has to wait is never silent for long, and its client gets the answer that it would have got anyway."""

import contextlib
import itertools
import json

import pytest
from msgspec.structs import replace

from tests.frontend.api.test_messages import ASKING, client_of
from tests.frontend.api.test_responses import EVENT
from tests.frontend.families import ASK, THOUGHT
from tests.frontend.site import CARD, MODEL
from tests.waiting import wait_until
from tokenyard.frontend.asgi import responses

COMMENT = b": keep-alive\n"
DIALECTS = {
    "/v1/chat/completions": ({"messages": [ASK]}, COMMENT, b"data: [DONE]"),
    "/v1/completions": ({"prompt": "Hi"}, COMMENT, b"data: [DONE]"),
    "/completion": ({"prompt": "Hi"}, COMMENT, b'"stop":true'),
    "/v1/messages": ({"messages": [ASK]}, b"event: ping\n", b"event: message_stop"),
    "/v1/responses": ({"input": "Hi"}, b"event: response.in_progress\n", b"event: response.completed"),
}


@pytest.fixture(autouse=True)
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr(responses, "HEARTBEAT_S", 0.005)


@pytest.fixture
def paused(qwen):
    """The site's worker, which a test may pause."""
    qwen.say(f"{THOUGHT}At six.")
    yield qwen.workers[0]
    qwen.workers[0].pause_at = None


def read_past(response, *marks):
    """Reads a stream until it has had a line with each of the `marks`, in order."""
    lines = []
    for mark in marks:
        for line in itertools.islice(response, 5000):
            lines.append(line)
            if mark in line:
                break
        else:
            pytest.fail(f"No {mark} came after {lines[:20]}")
    return b"".join(lines)


@pytest.mark.parametrize("tokens", [0, 6])
@pytest.mark.parametrize("path", DIALECTS)
def test_a_stream_has_heartbeats_before_its_first_token_and_in_a_pause(qwen, paused, path, tokens):
    body, heartbeat, ending = DIALECTS[path]
    paused.pause_at = tokens
    with contextlib.closing(qwen.send("POST", path, body | {"stream": True})) as connection:
        response = connection.getresponse()
        assert b"six" not in read_past(response, *[b"ables"] * bool(tokens), *[heartbeat] * 3)
        paused.pause_at = None
        before, found, after = response.read().partition(ending)
    assert (b"six" in before, found, heartbeat in after) == (True, ending, False)


def test_the_openai_sdk_builds_the_same_response_from_a_stream_with_heartbeats(qwen, paused):
    paused.pause_at, events, before_the_full_stop = 0, [], len(paused.script) - 1
    with qwen.openai.responses.stream(model=MODEL, input="Hi") as stream:
        for event in stream:
            events.append(event)
            if event.type == "response.in_progress":
                EVENT.validate_python(event.to_dict())
                paused.pause_at = None if event.response.output_text == "At six" else before_the_full_stop
        answer = stream.get_final_response()
    assert (answer.output[0].summary[0].text, answer.output_text) == ("Tables needed.", "At six.")
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events].count("response.created") == 1
    streamed = ""
    for event in events:
        streamed += event.delta if event.type == "response.output_text.delta" else ""
        if event.type == "response.in_progress":
            assert event.response.output_text == streamed


def test_thinking_that_is_not_shown_is_not_a_silence(qwen, paused):
    qwen.say(f"<think>{'Hm. ' * 2000}")
    body = ASKING | {"stream": True, "max_tokens": 5000, "thinking": {"type": "adaptive", "display": "omitted"}}
    with contextlib.closing(qwen.send("POST", "/v1/messages", body)) as connection:
        response = connection.getresponse()
        assert b"delta" not in read_past(response, b"content_block_start", *[b"event: ping\n"] * 3)
    wait_until(lambda: not paused.runs)


def test_the_anthropic_sdk_takes_a_ping_before_the_message_starts(qwen, paused, monkeypatch):
    heartbeat, paused.pause_at = responses.GenerationResponse._heartbeat, 0

    def beat_and_resume(response):
        paused.pause_at = None
        return heartbeat(response)

    monkeypatch.setattr(responses.GenerationResponse, "_heartbeat", beat_and_resume)
    with client_of(qwen) as client, client.messages.stream(**ASKING) as stream:
        assert stream.get_final_text() == "At six."


def test_a_heartbeat_does_not_fix_the_fingerprint(site, worker):
    worker.pause_at = 0
    with contextlib.closing(site.send("POST", "/v1/completions", {"prompt": "Hi", "stream": True})) as connection:
        response = connection.getresponse()
        read_past(response, COMMENT)
        site.add_worker(replace(CARD, identity="newer"))
        site.kill(worker)
        chunks = [json.loads(line[6:]) for line in response.read().splitlines() if line.startswith(b"data: {")]
    assert {chunk["system_fingerprint"] for chunk in chunks} == {"tokenyard-newer"}
