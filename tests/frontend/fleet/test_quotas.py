"""A key's limits hold in every dialect, across frontends and without the router, and its usage is counted by name."""

import contextlib
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import snapshot_download

from tests.frontend.site import MODEL, Client, listen, running_site
from tests.frontend.tenants import GENERATING, bearing, named
from tests.waiting import wait_until
from tokenyard.frontend.api import service
from tokenyard.frontend.api.service import Service
from tokenyard.frontend.fleet.client import FleetClient
from tokenyard.frontend.inputs.model import load_any_model
from tokenyard.frontend.server import HttpServer
from tokenyard.frontend.settings import Access, ModelSettings
from tokenyard.protocol.model import ModelCard

ACCESS = Access(
    ["plain-key"],
    named_keys=[
        named("single", max_concurrent_requests=1),
        *(named(name, tokens_per_minute=10) for name in ("spent", "split", "streaming", "refused", "embedding")),
        *(named(name, tokens_per_minute=10) for name in ("unread", "burst")),
        named("counted", models=(MODEL,)),
    ],
)
EMBEDDING = {"model": "embedder", "input": "a b c d e f g h i j k l"}


@contextlib.contextmanager
def second_frontend(site, model, access=ACCESS):
    """Another frontend of the site's fleet, at another address."""
    listening, fleet = listen(), site._call(FleetClient, site.router.address)
    server = HttpServer(Service([model], fleet, access))
    serving = site._call.__self__.start_task_soon(server.serve, [listening])
    try:
        wait_until(lambda: fleet.dispatcher.membership.can_serve(MODEL))
        yield Client(listening.getsockname()[1])
    finally:
        server.should_exit = server.force_exit = True
        serving.result()
        site.kill(fleet)


@pytest.fixture(scope="module")
def fleet(model):
    folder = snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=["*.json"])
    with running_site(model, load_any_model(ModelSettings("embedder", folder)), access=ACCESS) as site:
        site.add_worker()
        site.add_worker(ModelCard("e", 16, 30_522, 16, shares_blocks=False, dimensions=3), model="embedder")
        yield site


@pytest.fixture(scope="module")
def other(fleet, model):
    with second_frontend(fleet, model) as client:
        yield client


def ask(client, name, prompt_tokens=1, **fields):
    return client.post("/v1/completions", {"prompt": [11] * prompt_tokens, "max_tokens": 1} | fields, bearing(name))


@contextlib.contextmanager
def open_stream(site, name, tokens=1):
    """A stream that has had so many tokens, and waits. Its client then leaves."""
    worker, body = site.workers[0], {"prompt": [11], "max_tokens": 100, "stream": True}
    worker.pause_at = tokens
    with contextlib.closing(site.send("POST", "/v1/completions", body, bearing(name))) as connection:
        response = connection.getresponse()
        assert response.status == 200
        yield
    wait_until(lambda: not worker.runs)
    worker.pause_at = None


def scrape(client, name):
    lines = client.get("/metrics", bearing(name)).text.splitlines()
    return {line.rpartition(" ")[0]: float(line.rpartition(" ")[2]) for line in lines if not line.startswith("#")}


def test_one_request_too_many_gets_a_429_and_a_time_in_every_dialect_and_frontend(fleet, other):
    with open_stream(fleet, "single"):
        replies = [fleet.post(path, body | {"stream": True}, bearing("single")) for path, body in GENERATING.items()]
        replies += [fleet.post("/v1/embeddings", EMBEDDING, bearing("single")), ask(other, "single")]
        assert {(reply.status, reply.headers["retry-after"]) for reply in replies} == {(429, "1")}
        assert replies[3].json["error"]["type"] == "rate_limit_error"
        assert ask(fleet, "plain").status == 200
    assert scrape(fleet, "single")['tokenyard_key_throttled_total{cause="concurrent_requests",key="single"}'] == 6
    assert [ask(client, "single").status for client in 10 * [fleet, other]] == 20 * [200]


def test_a_key_that_has_spent_its_tokens_is_told_when_it_has_more(fleet):
    assert ask(fleet, "spent", prompt_tokens=9, max_tokens=5, n=2).status == 200
    reply = ask(fleet, "spent")
    assert reply.status == 429 and "10 tokens a minute" in reply.text
    assert 50 <= int(reply.headers["retry-after"]) <= 60  # for the 9 that it owes and one more, at 6 s each


def test_a_key_over_its_limit_has_nothing_tokenized(fleet, monkeypatch):
    assert ask(fleet, "unread", prompt_tokens=50).status == 200
    monkeypatch.setattr(service, "_run", None)  # all rendering and tokenizing goes through it
    for path, body in (GENERATING | {"/v1/embeddings": EMBEDDING}).items():
        assert fleet.post(path, body, bearing("unread")).status == 429


def test_prompts_that_are_tokenized_together_cannot_all_overdraw_the_bucket(fleet, monkeypatch):
    together, plan = threading.Barrier(3, timeout=30), service.plan
    monkeypatch.setattr(service, "INLINE_BODY_BYTES", 0)
    monkeypatch.setattr(service, "plan", lambda *arguments: (together.wait(), plan(*arguments))[1])
    with ThreadPoolExecutor(3) as clients:
        statuses = clients.map(lambda _: ask(fleet, "burst", prompt_tokens=50).status, range(3))
    assert sorted(statuses) == [200, 429, 429]


def test_tokens_spent_through_one_frontend_count_at_another(fleet, other):
    assert [ask(client, "split", prompt_tokens=7).status for client in (fleet, other, fleet)] == [200, 200, 429]


def test_the_tokens_of_a_stream_count_before_it_ends(fleet, other):
    with open_stream(fleet, "streaming", tokens=90):
        wait_until(lambda: int(ask(other, "streaming").headers.get("retry-after", 0)) > 400)


def test_inputs_to_embed_count_as_tokens(fleet):
    assert [fleet.post("/v1/embeddings", EMBEDDING, bearing("embedding")).status for _ in range(2)] == [200, 429]


def test_a_request_that_no_worker_took_costs_nothing(fleet):
    fleet.workers[0].refusal = "The queue is full.", 1
    assert "queue is full" in ask(fleet, "refused", prompt_tokens=100).text
    fleet.workers[0].refusal = None
    assert ask(fleet, "refused").status == 200
    assert scrape(fleet, "refused")['tokenyard_key_throttled_total{cause="queue_full",key="refused"}'] == 1


def test_usage_is_counted_and_logged_by_name_and_hidden_from_other_keys(fleet, caplog):
    caplog.set_level(logging.INFO, "tokenyard")
    labels = '{key="counted",model="smol"}'
    assert scrape(fleet, "counted")[f"tokenyard_key_requests_total{labels}"] == 0
    ask(fleet, "counted", prompt_tokens=3, max_tokens=4)
    for name in "counted", "plain":
        series = scrape(fleet, name)
        kinds = "requests", "prompt_tokens", "completion_tokens"
        assert [series[f"tokenyard_key_{kind}_total{labels}"] for kind in kinds] == [1, 3, 4]
        shown = " ".join([*series, fleet.get("/fleet", bearing(name)).text])
        assert ['key="single"' in shown, "embedder" in shown] == 2 * [name == "plain"]
    assert "status=200 key=counted model=smol" in caplog.text and "counted-key" not in caplog.text


def test_a_raised_limit_applies_though_another_frontend_has_counted_under_the_old_one(model):
    raised = Access(named_keys=[named("spent", tokens_per_minute=600)])
    with running_site(model, access=ACCESS) as site:
        site.add_worker()
        assert ask(site, "spent", prompt_tokens=30, max_tokens=10, n=58).status == 200  # an hour's worth, at 10
        site._call(site.service.use_access, raised)
        with second_frontend(site, model, raised) as other:
            wait_until(lambda: ask(other, "spent").status == 200, timeout_s=10)


def test_limits_hold_while_the_router_is_down_and_a_new_router_learns_them(model):
    with running_site(model, access=ACCESS) as site:
        site.add_worker()
        assert ask(site, "spent", prompt_tokens=50).status == 200
        with open_stream(site, "single"):
            site.kill(site.router)
            assert [ask(site, name).status for name in ("single", "spent", "split")] == [429, 429, 200]
            site.restart_router()
            wait_until(lambda: len(site.router._ledger) == 3)
            with second_frontend(site, model) as other:
                assert [ask(other, name).status for name in ("single", "spent")] == [429, 429]
