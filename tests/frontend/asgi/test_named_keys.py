"""What a named key may do, and what the workers learn of it."""

import dataclasses

import msgspec
import pytest
from huggingface_hub import snapshot_download

from tests.frontend.site import MODEL, running_site
from tests.frontend.tenants import CHAT, GENERATING, bearing, named
from tokenyard.frontend.asgi.access import AccessPolicy
from tokenyard.frontend.inputs.model import load_any_model
from tokenyard.frontend.settings import Access, ModelSettings
from tokenyard.protocol.model import ModelCard

ACCESS = Access(
    ["plain-key"],
    named_keys=[
        named("urgent", weight=3, best_priority=-5),
        named("batch", best_priority=10),
        named("left", cache_group="pair"),
        named("right", cache_group="pair"),
        named("pair"),
        named("narrow", models=("sm*",)),
        named("nothing", models=()),
        named("root", admin=True),
    ],
)


@pytest.fixture(scope="module")
def fleet(model):
    folder = snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=["*.json"])
    hidden = dataclasses.replace(model, name="hidden", aliases=("veiled",))
    with running_site(model, hidden, load_any_model(ModelSettings("embedder", folder)), access=ACCESS) as site:
        site.add_worker()
        site.add_worker(ModelCard("e", 16, 30_522, 16, shares_blocks=False, dimensions=3), model="embedder")
        site.add_worker(model="hidden")
        yield site


def sent(fleet, name, path="/v1/completions", headers=None, **fields):
    """What the worker receives for a request with the key of `name`."""
    body = {"model": "embedder", "input": "a"} if "embed" in path else GENERATING[path] | {"model": MODEL}
    reply = fleet.post(path, body | fields, bearing(name) | (headers or {}))
    assert reply.status == 200, reply.text
    return fleet.workers["embed" in path].requests[-1]


@pytest.mark.parametrize("path", [*GENERATING, "/v1/embeddings"])
def test_a_worker_gets_the_weight_and_the_priority_and_neither_name_nor_key(fleet, path):
    request = sent(fleet, "urgent", path, priority=-5)
    assert (request.tenant.weight, request.priority) == (3, -5)
    assert request.tenant == AccessPolicy(ACCESS).identify({b"x-api-key": b"urgent-key"}).tenant
    assert b"urgent" not in msgspec.msgpack.encode(request)


def test_a_request_that_asks_for_no_priority_gets_0_or_its_keys_best_if_that_is_later(fleet):
    assert [sent(fleet, name).priority for name in ("urgent", "plain", "batch")] == [0, 0, 10]


def test_the_header_overrides_the_body(fleet):
    assert sent(fleet, "urgent", headers={"X-Vllm-Priority": "-2"}, priority=7).priority == -2


@pytest.mark.parametrize(("name", "priority"), [("plain", -1), ("urgent", -6), ("batch", 9)])
def test_a_better_priority_than_the_keys_best_is_refused(fleet, name, priority):
    for body, headers in ({"priority": priority}, {}), ({}, {"X-Vllm-Priority": str(priority)}):
        reply = fleet.post("/v1/completions", {"model": MODEL, "prompt": "x"} | body, bearing(name) | headers)
        assert (reply.status, reply.json["error"]["param"]) == (403, "priority")


def test_a_server_with_no_keys_takes_any_priority(shared_site):
    shared_site.complete(priority=-100, max_tokens=1)
    assert shared_site.workers[0].requests[-1].priority == -100


def test_only_the_keys_of_one_group_share_a_cache_and_they_remain_two_tenants(fleet):
    left, right, namesake, other = (sent(fleet, name) for name in ("left", "right", "pair", "urgent"))
    assert left.prompt.salt == right.prompt.salt and left.tenant != right.tenant
    assert len({left.prompt.salt, namesake.prompt.salt, other.prompt.salt}) == 3


def test_a_key_lists_and_defaults_to_its_own_models(fleet):
    def listed(name):
        return [each["id"] for each in fleet.get("/v1/models", bearing(name)).json["data"]]

    assert listed("plain") == [MODEL, "hidden", "embedder", "veiled"]
    assert (listed("narrow"), listed("nothing")) == ([MODEL], [])
    assert fleet.post("/v1/completions", GENERATING["/v1/completions"], bearing("narrow")).json["model"] == MODEL
    assert fleet.post("/v1/embeddings", {"input": "a"}, bearing("narrow")).status == 400
    assert fleet.post("/tokenize", {"content": "a"}, bearing("nothing")).status == 400
    assert "may use no model" in fleet.post("/tokenize", {"content": "a", "model": MODEL}, bearing("nothing")).text


@pytest.mark.parametrize("name", ["hidden", "veiled"])
def test_no_route_admits_to_a_model_that_the_key_may_not_use(fleet, name):
    bodies = GENERATING | {"/tokenize": {"content": "a"}, "/detokenize": {"tokens": [1]}}
    bodies |= {"/apply-template": CHAT, "/v1/messages/count_tokens": CHAT}
    for key, status in ("plain", 200), ("narrow", 404):
        replies = [fleet.post(path, body | {"model": name}, bearing(key)) for path, body in bodies.items()]
        replies += [fleet.get(path, bearing(key)) for path in (f"/v1/models/{name}", f"/props?model={name}")]
        assert {reply.status for reply in replies} == {status}
    assert not any("embedder" in reply.text for reply in replies)


def test_only_a_key_that_may_administer_drains(fleet):
    assert [fleet.post("/fleet/none/drain", headers=bearing(name)).status for name in ("left", "root")] == [403, 404]


def test_new_keys_apply_at_once_and_a_name_keeps_its_share_and_its_cache():
    policy = AccessPolicy(Access(named_keys=[named("team")]))
    before = policy.identify({b"x-api-key": b"team-key"})
    policy.update(Access(named_keys=[msgspec.structs.replace(named("next"), name="team")]))
    assert policy.identify({b"x-api-key": b"next-key"}) == before
    assert not policy.identify({b"x-api-key": b"team-key"}).has_key
