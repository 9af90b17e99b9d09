"""Clients that leave, streams that change workers, and routers that fail, over real sockets."""

import select

import openai
import pytest

from tests.frontend.site import read
from tests.waiting import wait_until
from tokenyard.frontend.fleet import client, placer
from tokenyard.protocol.sockets.dialer import Dialer

SEEDED = {"seed": 3, "n": 2, "max_tokens": 10, "logprobs": 1, "echo": True}


def transcript(stream):
    """Reads a stream, and returns each choice's text and scored tokens, chunk by chunk, and the usage."""
    chunks = list(stream)
    choices = [choice for chunk in chunks for choice in chunk.choices]
    return sorted(choices, key=lambda choice: choice.index), chunks[-1].usage


def start(site):
    return site.complete("one two", stream=True, stream_options={"include_usage": True}, **SEEDED)


def paused_in_decode(site, worker):
    """Returns the transcript of an undisturbed stream, and a like stream paused after 4 tokens of each choice."""
    expected = transcript(start(site))
    worker.pause_at = 4
    gaps = site.metric("token_gap_seconds_count")
    stream = start(site)
    wait_until(lambda: site.metric("token_gap_seconds_count") == gaps + 2 * 3)
    return expected, stream


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens", [0, 3], ids=["in prefill", "in decode"])
def test_a_client_that_leaves_cancels_its_work(site, worker, stream, tokens):
    worker.pause_at = tokens
    connection = site.send("POST", "/v1/completions", {"prompt": "x", "n": 2, "stream": stream})
    wait_until(lambda: [run.position for run in list(worker.runs.values())] == [tokens] * 2)
    connection.close()
    wait_until(lambda: not worker.runs)
    assert site.metric('finishes_total{model="smol",reason="cancelled"}') == 2


def test_no_header_goes_out_until_a_worker_accepts(site, worker):
    site.kill(worker)
    wait_until(lambda: site.get("/health").status == 503)
    connection = site.send("POST", "/v1/completions", {"prompt": "x", "stream": True})
    site.get("/fleet")  # a round trip that begins later
    assert select.select([connection.sock], [], [], 0)[0] == []
    site.add_worker()
    assert read(connection).text.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_that_says_when_to_come_back(site, worker, stream):
    worker.refusal = ("The queue is full.", 2.5)
    with pytest.raises(openai.RateLimitError, match="The queue is full") as refusal:
        site.complete(["a", "b"], n=2, stream=stream)
    assert refusal.value.response.headers["retry-after"] == "3"
    assert len(worker.messages) == 1


@pytest.mark.parametrize("fields", [{"stream": True}, {"n": 2}, {"prompt": ["a", "b"]}])
def test_a_stream_or_a_request_with_several_choices_may_not_be_shed(site, worker, fields):
    read(site.send("POST", "/v1/completions", {"prompt": "x", **fields}))
    assert worker.requests and not any(each.sheddable for each in worker.requests)


def test_a_request_that_is_shed_from_the_queue_gets_a_429_and_counts_for_no_tokens(site, worker):
    worker.pause_at = 0
    connection = site.send("POST", "/v1/completions", {"prompt": "x"})
    wait_until(lambda: worker.runs)
    assert worker.requests[0].sheddable
    worker.sheds = ("The queue is full.", 2.5)
    response = read(connection)
    assert (response.status, response.headers["retry-after"]) == (429, "3")
    assert site.metric('prompt_tokens_total{model="smol"}') == 0
    worker.pause_at = worker.sheds = None
    tokens = site.complete("x").usage.prompt_tokens
    assert site.metric('prompt_tokens_total{model="smol"}') == tokens


def test_a_refusal_that_no_retry_would_help_is_a_400(site, worker):
    worker.refusal = ("It can never fit.", None)
    with pytest.raises(openai.BadRequestError, match="It can never fit"):
        site.complete(stream=True)


def test_a_stream_outlives_its_only_worker(site, worker):
    expected, stream = paused_in_decode(site, worker)
    site.kill(worker)
    wait_until(lambda: site.get("/health").status == 503)
    heir = site.add_worker()
    assert transcript(stream) == expected
    assert [(len(request.generated), request.admitted, request.fetch_from) for request in heir.requests] == [
        (4, True, None)
    ] * 2
    assert site.get("/health").status == 200
    assert site.metric('resumptions_total{cause="crash"') == 2


def test_when_no_worker_comes_a_stream_ends_in_an_error_and_a_new_request_in_a_503(site, worker, monkeypatch):
    monkeypatch.setattr(placer, "WORKER_TIMEOUT_S", 0.0)
    _, stream = paused_in_decode(site, worker)
    site.kill(worker)
    with pytest.raises(openai.APIError, match="No worker for smol"):
        for chunk in stream:
            assert chunk.choices[0].finish_reason is None
    assert site.post("/v1/completions", {"prompt": "x", "stream": True}).status == 503


def test_a_request_that_kills_two_workers_is_not_shown_to_a_third(site, worker):
    _, stream = paused_in_decode(site, worker)
    second = site.add_worker(pause_at=0)
    site.kill(worker)
    wait_until(lambda: len(second.runs) == 2)
    third = site.add_worker()
    site.kill(second)
    with pytest.raises(openai.APIError, match="2 workers in a row died"):
        list(stream)
    assert third.requests == []


def test_a_stream_that_begins_on_a_prefill_worker_reads_like_any_other(site, worker):
    expected = transcript(start(site))
    prefill = site.add_worker(role="prefill")
    assert transcript(start(site)) == expected
    assert [request.stopping.max_tokens for request in prefill.requests] == [1, 1]
    assert [(len(request.generated), request.fetch_from) for request in worker.requests[2:]] == [
        (1, "blocks-of-w1")
    ] * 2


def test_a_drained_stream_moves_with_its_kv(site, worker):
    expected, stream = paused_in_decode(site, worker)
    heir = site.add_worker(pause_at=4)
    assert site.post("/fleet/w0/drain").status == 202
    wait_until(lambda: len(heir.runs) == 2)
    assert [(len(request.generated), request.fetch_from) for request in heir.requests] == [(4, "blocks-of-w0")] * 2
    assert len(worker.runs) == 2
    heir.pause_at = None
    assert transcript(stream) == expected
    wait_until(lambda: not worker.runs)


def test_with_no_peer_a_drained_stream_finishes_where_it_is(site, worker):
    expected, stream = paused_in_decode(site, worker)
    site.post("/fleet/w0/drain")
    wait_until(lambda: site.get("/health").status == 503)
    worker.pause_at = None
    assert transcript(stream) == expected


@pytest.mark.parametrize(
    "headers",
    [
        {"X-Forwarded-For": "192.0.2.1"},
        {"Origin": "http://site.test"},
        {"Origin": "http://site.test", "Host": "site.test"},
    ],
    ids=["through a proxy", "from another site's page", "from a page whose name points here"],
)
def test_only_the_servers_own_machine_may_drain(shared_site, headers):
    assert shared_site.post("/fleet/w0/drain", headers=headers).status == 403
    shared_site.complete(max_tokens=1)  # had a `Drain` been sent, the worker would have it before this
    assert not shared_site.workers[0].draining


def test_draining_an_unknown_worker_names_the_known_ones(shared_site):
    reply = shared_site.post("/fleet/w9/drain")
    assert (reply.status, reply.json["error"]["code"]) == (404, "worker_not_found")
    assert "w0" in reply.json["error"]["message"]


def test_a_dead_worker_gets_one_new_socket_however_often_it_is_redialled(site, worker, monkeypatch):
    dialled = []
    monkeypatch.setattr(client, "Dialer", lambda address, *rest: dialled.append(address) or Dialer(address, *rest))
    site.kill(worker)
    wait_until(lambda: site.get("/health").status == 503)
    site.add_worker()
    site.complete()
    assert dialled.count(worker.info.address) == 1


def test_streams_and_new_requests_go_on_without_the_router(site, worker):
    expected, stream = paused_in_decode(site, worker)
    site.kill(site.router)
    worker.pause_at = None
    assert transcript(stream) == transcript(start(site)) == expected
    assert site.get("/health").status == 200
    site.restart_router()
    site.add_worker()
    wait_until(lambda: len(site.get("/fleet").json["workers"]) == 2)


def test_a_worker_that_cannot_be_dialled_is_reported_once_and_left_out(site, worker, caplog):
    site.add_worker(address="nonsense")
    for _ in range(3):
        site.complete(max_tokens=1)
    assert [each["id"] for each in site.get("/fleet").json["workers"]] == ["w0"]
    assert caplog.text.count("Worker w1 cannot be used") == 1
