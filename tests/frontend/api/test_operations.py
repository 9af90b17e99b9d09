"""The probes, `/fleet` and the OpenAPI document, and how a frontend process starts and stops."""

import os
import re
from importlib.metadata import version

import pytest
from msgspec.structs import replace

from tests.frontend.process import frontend_in_a_process
from tests.frontend.site import CARD, MODEL
from tests.waiting import wait_until


def test_a_frontend_is_live_at_once_and_healthy_when_a_worker_is_ready(empty_site):
    site = empty_site
    assert (site.get("/live").status, site.get("/health").status) == (200, 503)
    refusal = site.post("/v1/completions", {"prompt": "x"})
    assert (refusal.status, refusal.json["error"]["code"]) == (503, "no_worker")
    site.add_worker()
    assert site.get("/health").status == 200


def test_a_frontend_with_no_worker_is_ready_so_that_clients_reach_its_503(empty_site):
    wait_until(lambda: empty_site.get("/ready").status == 200)
    assert empty_site.get("/health").status == 503
    empty_site.kill(empty_site.add_worker())
    wait_until(lambda: empty_site.get("/health").status == 503)
    assert empty_site.get("/ready").status == 200


def test_the_version_is_the_packages(shared_site):
    assert shared_site.get("/version").json == {"version": version("tokenyard")}


def test_the_model_is_listed_with_its_context(shared_site):
    (entry,) = shared_site.openai.models.list()
    assert (entry.id, entry.object, entry.max_model_len) == (MODEL, "model", CARD.max_model_len)
    assert entry.skills == ["chat", "generate"]
    assert shared_site.openai.models.retrieve(MODEL) == entry
    assert "simulated" not in shared_site.get("/v1/models").text


def test_the_fleet_is_described_with_the_figures_that_the_router_has_now(site, worker):
    identity = {"id": "w0", "model": MODEL, "role": "both", "state": "ready", "host": "localhost", "pid": 1}
    figures = {
        "running": 0,
        "waiting": 0,
        "blocks_total": 1000,
        "blocks_in_use": 0,
        "blocks_cached": 0,
        "blocks_fetched": 0,
        "blocks_pinned": 0,
        "kv_transport": None,
        "kv_fetch_bytes_per_s": None,
        "adapters": [],
    }
    workers = [identity | figures | {"simulated": False, "identity": CARD.identity, "fallbacks": []}]
    assert site.get("/fleet").json == {"router": {"pid": os.getpid()}, "workers": workers}
    worker.pause_at = 0
    with site.complete(stream=True, n=2):
        wait_until(lambda: site.get("/fleet").json["workers"][0]["running"] == 2)
        assert site.metric("worker_running") == 2


def test_a_workers_fallbacks_are_named_in_the_fleet_and_counted_in_a_series(site):
    site.add_worker(replace(CARD, fallbacks=("attend", "sample")))
    assert [each["fallbacks"] for each in site.get("/fleet").json["workers"]] == [[], ["attend", "sample"]]
    series = re.findall(r'tokenyard_worker_fallbacks{.*worker="(.*)"} (.*)', site.get("/metrics").text)
    assert series == [("w0", "0.0"), ("w1", "2.0")]


def test_a_simulated_engine_is_labelled_wherever_it_shows(empty_site):
    site = empty_site
    site.add_worker(simulated=True)
    assert site.get("/fleet").json["workers"][0]["simulated"] is True
    assert "simulated" in site.openai.models.retrieve(MODEL).owned_by
    assert "simulated" in site.complete().system_fingerprint
    assert {chunk.system_fingerprint for chunk in site.chat(stream=True, max_tokens=2)} == {"tokenyard-simulated"}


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
    asked = {"prompt_logprobs": 0, "return_prompt_text": True, "return_token_ids": True}
    assert whole["properties"].keys() == shared_site.chat(max_tokens=1, **asked).to_dict().keys()
    assert chunk["properties"]["object"] == {"enum": ["chat.completion.chunk"]}


def test_the_openapi_document_describes_own_inherited_and_nested_fields(shared_site):
    schemas = shared_site.get("/openapi.json").json["components"]["schemas"]

    def description(schema, field):
        return schemas[schema]["properties"][field].get("description")

    assert description("ChatRequest", "chat_template_kwargs") == "More variables for the chat template."
    assert description("ChatRequest", "truncation_side") == "The end of the prompt that is cut."
    assert description("RepetitionLimits", "max_pattern_size") == "0 looks for no loop."
    assert "Claude Code, which sends" in description("MessagesRequest", "output_config")  # from two lines
    assert description("ChatRequest", "stream") is None  # the docstrings around it are other fields'


@pytest.fixture
def frontend_process(site, smollm2):
    """A second frontend for the site's fleet, run as the launcher runs it."""
    with frontend_in_a_process(smollm2, site.router.address) as (process, client):
        yield process, client


def test_a_new_frontend_serves_a_waiting_request_and_on_sigterm_finishes_its_streams(frontend_process, worker):
    process, client = frontend_process
    worker.pause_at = 1
    stream = client.complete(stream=True, max_tokens=5)
    process.terminate()
    wait_until(client.is_refused)
    worker.pause_at = None
    assert [chunk.choices[0].finish_reason for chunk in stream] == [None] * 5 + ["length"]
    assert process.wait(30) == 0


def test_a_frontend_starts_before_its_router_and_finds_it_later(site, smollm2):
    site.kill(site.router)
    with frontend_in_a_process(smollm2, site.router.address) as (_, client):
        assert (client.get("/live").status, client.get("/health").status) == (200, 503)
        site.restart_router()
        wait_until(lambda: client.get("/health").status == 200)
