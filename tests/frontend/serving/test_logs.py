"""A request can be followed by its id, and leaves none of its words in the log."""

import logging
import re

import pytest

from tests.frontend.site import read, running_site
from tests.waiting import wait_until
from tokenyard.frontend.serving.output_processor import OutputProcessor
from tokenyard.frontend.settings import Access
from tokenyard.frontend.text.detokenizer import Detokenizer
from tokenyard.frontend.text.tokenizer import Tokenizer

SECRET = "swordfish"
BODY = {"prompt": [11, 12, 13], "max_tokens": 4}
NAMED = {"X-Request-Id": "trace-1"}


@pytest.fixture(autouse=True)
def every_level(caplog):
    caplog.set_level(logging.DEBUG, "tokenyard")


def lines(caplog, level, request_id="trace-1"):
    """A request's log lines at `level`. Waits for the request to end, which may be a moment after its answer."""

    def records():
        return [record for record in caplog.records if getattr(record, "request_id", None) == request_id]

    wait_until(lambda: any("total_ms" in record.getMessage() for record in records()))
    return [record.getMessage() for record in records() if record.levelno == level]


@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_id_reaches_the_router_the_worker_the_answer_and_one_line(site, worker, caplog, stream):
    worker.cached_tokens, worker.queued_s = 1, 0.25
    assert site.post("/v1/completions", BODY | {"stream": stream}, NAMED).headers["x-request-id"] == "trace-1"
    assert worker.requests[0].request_id == "trace-1"
    (placement,), (ending,) = lines(caplog, logging.DEBUG), lines(caplog, logging.INFO)
    assert "w0" in placement
    assert re.fullmatch(
        "POST /v1/completions status=200 model=smol finish=length prompt_tokens=3 cached_tokens=1 "
        r"completion_tokens=4 queue_ms=250\.0 first_token_ms=[\d.]+ total_ms=[\d.]+",
        ending,
    )


@pytest.mark.parametrize("given", ["", "two words", "x" * 129, "<b>", "é", "%s"])
def test_an_id_that_is_not_sane_is_replaced_by_a_new_one(shared_site, given):
    first, second = (shared_site.get("/nowhere", {"X-Request-Id": given}).headers["x-request-id"] for _ in range(2))
    assert re.fullmatch("[0-9a-f]{24}", first) and first != second


def test_a_resumption_is_a_warning_with_the_id(site, worker, caplog):
    worker.pause_at = 2
    connection = site.send("POST", "/v1/completions", BODY, NAMED)
    wait_until(lambda: site.metric("completion_tokens_total") == 2)
    heir = site.add_worker()
    site.kill(worker)
    assert read(connection).status == 200
    assert lines(caplog, logging.WARNING) == ["Choice 0 leaves worker w0 after 2 tokens: crash"]
    assert heir.requests[0].request_id == "trace-1"


def test_a_probe_shows_only_when_debugging(shared_site, caplog):
    shared_site.get("/health", NAMED)
    assert (len(lines(caplog, logging.DEBUG)), lines(caplog, logging.INFO)) == (1, [])


def test_no_prompt_or_key_is_logged_whether_it_is_served_or_refused(model, caplog):
    key = {"x-api-key": SECRET}
    with running_site(model, access=Access([SECRET])) as site:
        site.add_worker()
        site.say(SECRET)
        replies = [
            site.post(f"/v1/completions?key={SECRET}", {"prompt": SECRET}, key),
            site.post("/v1/completions", {"prompt": SECRET}, {"x-api-key": SECRET * 2}),
            site.post("/v1/completions", {"prompt": SECRET, "model": SECRET}, key),
            site.post("/v1/chat/completions", {"messages": [{"role": SECRET}]}, key),
            site.get(f"/v1/models/{SECRET}", key),
            site.get(f"/{SECRET}", key),
        ]
    assert [reply.status for reply in replies] == [200, 401, 404, 400, 404, 404]
    assert caplog.text.count("total_ms") == len(replies) and SECRET not in caplog.text


@pytest.mark.parametrize(("part", "method"), [(Tokenizer, "encode"), (Detokenizer, "push")])
def test_a_bug_is_a_500_and_is_logged_with_its_place_but_not_its_message(site, caplog, monkeypatch, part, method):
    def broken(*_):
        raise KeyError(SECRET) from ValueError(SECRET)

    monkeypatch.setattr(part, method, broken)
    assert site.post("/v1/completions", {"prompt": SECRET}, NAMED).status == 500
    (line,) = lines(caplog, logging.ERROR)
    assert "in broken" in line and "KeyError" in line and SECRET not in caplog.text
    caplog.clear()


def test_a_bug_in_one_stream_does_not_disturb_another_of_the_same_step(site, worker, caplog, monkeypatch):
    def fragile(self, delta, age_s):
        assert self._worker_request.prompt.tokens != [13]
        return take(self, delta, age_s)

    take, worker.pause_at = OutputProcessor.take, 0
    monkeypatch.setattr(OutputProcessor, "take", fragile)
    connections = []
    for token in (13, 14):
        connections.append(site.send("POST", "/v1/completions", {"prompt": [token]}))
        wait_until(lambda: len(worker.runs) == len(connections))
    worker.pause_at = None
    assert [read(each).status for each in connections] == [500, 200]
    assert site.metric("resumptions_total") == 0
    caplog.clear()
