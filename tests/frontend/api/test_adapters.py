"""Adapters as a client meets them: chosen by `model`, listed, and kept from the keys that may not use them."""

import dataclasses

import pytest

from tests.frontend.site import ADAPTING, MODEL, running_site
from tests.frontend.tenants import GENERATING, bearing, named
from tests.waiting import wait_until
from tokenyard.frontend.settings import Access

KEYS = [named("all", monitor=True), named("base", models=(MODEL,)), named("sql", models=("sql*",))]
ROUTES = {"/v1/load_lora_adapter": {"lora_name": "a", "lora_path": "b"}, "/v1/unload_lora_adapter": {"lora_name": "a"}}


@pytest.fixture(scope="module")
def fleet(model):
    with running_site(model, access=Access(named_keys=KEYS)) as site:
        site.add_worker(ADAPTING)
        site.serve_adapters(sql="a1", poet="b2", late="c3", unchecked=["late"])
        yield site


def ask(site, model, key="all", path="/v1/completions"):
    return site.post(path, GENERATING[path] | {"model": model}, bearing(key))


def listed(site, key):
    return {each["id"]: each for each in site.get("/v1/models", bearing(key)).json["data"]}


@pytest.mark.parametrize("path", GENERATING)
def test_every_dialect_chooses_an_adapter_by_its_name(fleet, path):
    for name, adapter in ("poet", "b2"), (MODEL, None):
        assert ask(fleet, name, path=path).json["model"] == name
        assert fleet.workers[0].requests[-1].prompt.adapter == adapter


def test_an_adapter_has_its_bases_tokenizer_and_context(fleet):
    assert fleet.post("/tokenize", {"model": "sql", "prompt": "a b"}, bearing("sql")).json["max_model_len"] == 512
    assert fleet.get("/props?model=sql", bearing("sql")).json["total_slots"] == ADAPTING.max_num_seqs
    assert "cannot make embeddings" in fleet.post("/v1/embeddings", {"model": "sql", "input": "a"}, bearing("all")).text


def test_adapters_are_listed_with_their_parent_and_root_once_they_have_been_checked(fleet):
    models = listed(fleet, "all")
    assert [(name, each["parent"], each["root"]) for name, each in models.items()] == [
        (MODEL, None, MODEL),
        ("sql", MODEL, "/adapters/sql"),
        ("poet", MODEL, "/adapters/poet"),
    ]
    assert fleet.get("/v1/models/sql", bearing("all")).json == models["sql"]
    assert (models["sql"]["max_model_len"], models["sql"]["skills"]) == (512, models[MODEL]["skills"])


def test_a_key_reaches_an_adapter_only_by_the_adapters_own_name(fleet):
    statuses = {key: [ask(fleet, name, key).status for name in (MODEL, "sql", "poet")] for key in ("base", "sql")}
    assert statuses == {"base": [200, 404, 404], "sql": [404, 200, 404]}
    assert (list(listed(fleet, "base")), list(listed(fleet, "sql"))) == ([MODEL], ["sql"])
    assert "poet" not in ask(fleet, "other", "sql").text


def test_a_request_that_names_no_model_gets_the_base_unless_its_key_has_only_an_adapter(fleet):
    assert [ask(fleet, None, key).json["model"] for key in ("all", "sql")] == [MODEL, "sql"]


def test_a_keys_usage_goes_by_the_adapter_and_the_fleets_by_its_base(fleet):
    def requests():
        lines = fleet.get("/metrics", bearing("all")).text.splitlines()
        return dict(line.rsplit(" ", 1) for line in lines if "_requests_total{" in line)

    ask(fleet, "sql", "sql")
    before = requests()
    ask(fleet, "sql", "sql")
    assert {series for series, count in requests().items() if count != before[series]} == {
        f'tokenyard_requests_total{{model="{MODEL}"}}',
        'tokenyard_key_requests_total{key="sql",model="sql"}',
    }
    assert 'model="sql"' not in fleet.get("/metrics", bearing("base")).text


def test_a_client_is_told_to_retry_until_the_adapters_have_been_listed(model):
    with running_site(dataclasses.replace(model, takes_adapters=True)) as site:
        assert ask(site, "sql").status == 503
        site.serve_adapters()
        assert ask(site, "sql").status == 404


def test_a_pattern_gives_no_name_to_the_base_until_the_adapters_have_been_listed(model):
    with running_site(dataclasses.replace(model, takes_adapters=True, aliases=("*", "plain"))) as site:
        site.add_worker(ADAPTING)
        assert [ask(site, name).status for name in ("sql", "plain")] == [503, 200]
        site.serve_adapters(sql="a1")
        assert [ask(site, name).json["model"] for name in ("sql", "other")] == ["sql", MODEL]


def test_an_open_stream_keeps_its_adapter_when_the_name_moves_on_and_its_worker_dies(empty_site):
    first = empty_site.add_worker(ADAPTING, pause_at=2)
    empty_site.serve_adapters(sql="old")
    create = empty_site.openai.completions.create
    stream = create(model="sql", prompt="x", max_tokens=8, stream=True, extra_body={"ignore_eos": True})
    wait_until(lambda: first.requests)
    empty_site.serve_adapters(sql="new")
    plain, heir = empty_site.add_worker(), empty_site.add_worker(ADAPTING)
    empty_site.kill(first)
    assert {chunk.system_fingerprint for chunk in stream} == {"tokenyard-weights-old"}
    assert create(model="sql", prompt="x", max_tokens=1).system_fingerprint == "tokenyard-weights-new"
    assert ([request.prompt.adapter for request in heir.requests], plain.requests) == (["old", "new"], [])


@pytest.mark.parametrize(
    ("access", "key", "status", "cause"),
    [
        (Access(admin_keys=["root-key"]), "root", 403, "--allow-runtime-lora-updating"),
        (Access(adapter_routes=True), "root", 403, "Set --admin-key"),
        (Access(["user-key"], ["root-key"], adapter_routes=True), "user", 403, "takes an admin key"),
        (Access([], ["root-key"], adapter_routes=True), "unknown", 401, "takes an admin key"),
        (Access(named_keys=[named("root", admin=True)], adapter_routes=True), "root", 400, "started for one job"),
    ],
)
def test_the_routes_are_off_by_default_and_take_an_admin_key_even_on_loopback(model, access, key, status, cause):
    with running_site(model, access=access) as site:
        for path, body in ROUTES.items():
            reply = site.post(path, body, bearing(key))
            assert (reply.status, cause in reply.text) == (status, True)
