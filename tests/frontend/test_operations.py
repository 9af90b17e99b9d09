"""Probes, figures and schemas, and the life of the process."""

import os
import subprocess
import sys

import pytest

from tests.frontend.site import CARD, MODEL, Client, listen
from tests.waiting import wait_until

PROCESS = """
import socket, sys, uvloop
from tokenyard.frontend.server import serve
from tokenyard.frontend.settings import FrontendSettings, ModelSettings

settings = FrontendSettings([ModelSettings(*sys.argv[2:4])], sys.argv[4])
uvloop.run(serve(settings, socket.socket(fileno=int(sys.argv[1]))))
assert not {"torch", "transformers", "ray"} & sys.modules.keys()
"""


def test_a_frontend_is_live_at_once_and_healthy_when_a_worker_is_ready(empty_site):
    site = empty_site
    assert (site.get("/live").status, site.get("/health").status) == (200, 503)
    refusal = site.post("/v1/completions", {"prompt": "x"})
    assert (refusal.status, refusal.json["error"]["code"]) == (503, "no_worker")
    site.add_worker()
    assert site.get("/health").status == 200


def test_the_model_is_listed_with_its_context(shared_site):
    (entry,) = shared_site.openai.models.list()
    assert (entry.id, entry.object, entry.max_model_len) == (MODEL, "model", CARD.max_model_len)
    assert shared_site.openai.models.retrieve(MODEL) == entry
    assert "simulated" not in shared_site.get("/v1/models").text


def test_the_fleet_is_described_with_the_figures_that_the_router_has_now(site, worker):
    identity = {"id": "w0", "model": MODEL, "role": "both", "state": "ready", "host": "localhost", "pid": 1}
    figures = {"running": 0, "waiting": 0, "blocks_total": 1000, "blocks_in_use": 0, "blocks_fetched": 0}
    workers = [identity | figures | {"simulated": False}]
    assert site.get("/fleet").json == {"router": {"pid": os.getpid()}, "workers": workers}
    worker.pause_at = 0
    with site.complete(stream=True, n=2):
        wait_until(lambda: site.get("/fleet").json["workers"][0]["running"] == 2)
        assert site.metric("worker_running") == 2


def test_a_simulated_engine_is_labelled_wherever_it_shows(empty_site):
    site = empty_site
    site.add_worker(simulated=True)
    assert site.get("/fleet").json["workers"][0]["simulated"] is True
    assert "simulated" in site.openai.models.retrieve(MODEL).owned_by
    assert "simulated" in site.complete().system_fingerprint
    assert {chunk.system_fingerprint for chunk in site.chat(stream=True, max_tokens=2)} == {"tokenyard-simulated"}


def test_metrics_count_what_was_served_and_what_was_refused(site, worker):
    worker.cached_tokens = 1
    site.complete([11, 12, 13], n=2, max_tokens=4)
    site.post("/v1/completions", {})
    expected = {
        "requests_total": 1,
        'refusals_total{status="400"}': 1,
        "prompt_tokens_total": 3,
        "cached_tokens_total": 1,
        "completion_tokens_total": 8,
        'finishes_total{model="smol",reason="length"}': 2,
        "time_to_first_token_seconds_count": 2,
        "token_gap_seconds_count": 6,
    }
    assert {name: site.metric(name) for name in expected} == expected


def references(node):
    if isinstance(node, dict) and "$ref" in node:
        yield node["$ref"]
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from references(child)


def test_the_openapi_document_has_the_real_schemas_and_their_limits(shared_site):
    document = shared_site.get("/openapi.json").json
    schemas = {f"#/components/schemas/{name}": schema for name, schema in document["components"]["schemas"].items()}
    assert set(references(document)) <= schemas.keys()
    chat = document["paths"]["/v1/chat/completions"]["post"]
    (request,) = map(schemas.get, references(chat["requestBody"]))
    whole, chunk = map(schemas.get, references(chat["responses"]["200"]))
    assert (request["required"], request["properties"]["n"]["maximum"]) == (["messages"], 128)
    assert whole["properties"].keys() == shared_site.chat(max_tokens=1).to_dict().keys()
    assert chunk["properties"]["object"] == {"enum": ["chat.completion.chunk"]}
    assert shared_site.get("/docs").status == 200


@pytest.fixture
def frontend_process(site, smollm2):
    """A second frontend for the site's fleet, run as the supervisor runs it."""
    with listen() as listening:
        arguments = [str(listening.fileno()), MODEL, smollm2, site.router.address]
        process = subprocess.Popen([sys.executable, "-c", PROCESS, *arguments], pass_fds=[listening.fileno()])
        client = Client(listening.getsockname()[1])
    with process, client.openai:
        yield process, client
        process.kill()


def test_a_new_frontend_serves_a_waiting_request_and_on_sigterm_finishes_its_streams(frontend_process, worker):
    process, client = frontend_process
    worker.pause_at = 1
    stream = client.complete(stream=True, max_tokens=5)
    process.terminate()
    wait_until(client.is_refused)
    worker.pause_at = None
    assert [chunk.choices[0].finish_reason for chunk in stream] == [None] * 5 + ["length"]
    assert process.wait(30) == 0
