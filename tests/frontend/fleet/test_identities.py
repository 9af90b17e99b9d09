"""Two models share a name, as while the weights are replaced. A request keeps to one, or fails with a clear error."""

import re

import openai
import pytest
from msgspec.structs import replace

from tests.frontend.fleet.world import CARD, PROMPT, RETRAINED, World, lose_once, under_way
from tests.frontend.process import frontend_in_a_process
from tests.frontend.site import CARD as SITE_CARD
from tests.frontend.site import MODEL, read
from tests.waiting import wait_until
from tokenyard.frontend.core.errors import ModelReplaced, TokenizerMismatch
from tokenyard.frontend.fleet.jobs import Job, Progress
from tokenyard.frontend.fleet.placer import WORKER_TIMEOUT_S
from tokenyard.protocol.generation import Deltas, PoolingInput, PoolingRequest
from tokenyard.protocol.identity import tokenizer_digest
from tokenyard.protocol.prompt import Prompt, block_hashes
from tokenyard.protocol.routing import Placement


@pytest.fixture(params=["router", "frontend alone", "router that errs"])
def world(request):
    world = World()
    if request.param == "frontend alone":
        world.loses = lambda message: isinstance(message, Placement)
    elif request.param == "router that errs":
        place = world.place
        world.place = lambda route: Placement(route.attempt, "new") if route.resuming else place(route)
    return world


@pytest.mark.parametrize("fault", ["kill", "drain"])
def test_a_stream_moves_only_to_a_worker_of_its_identity(world, fault):
    world.add("old")
    submission = under_way(world, n=2, max_tokens=40)
    new, peer = world.add("new", card=RETRAINED), world.add("peer")
    getattr(world, fault)("old")
    world.run_until(lambda: submission.whole)
    assert (submission.job.identity, len(new.requests), len(peer.requests)) == (CARD.identity, 0, 2)


@pytest.mark.parametrize("difference", [{"numerics": "cuda bfloat16"}, {"fallbacks": ("attend",)}])
def test_a_stream_may_move_to_another_device_or_other_kernels_with_the_same_model(world, difference):
    world.add("old")
    submission = under_way(world)
    peer = world.add("peer", card=replace(CARD, **difference))
    world.kill("old")
    world.run_until(lambda: submission.whole)
    assert len(peer.requests[0].generated) == 3


def test_a_stream_whose_identity_is_gone_waits_and_then_fails_with_model_replaced(world):
    world.add("old")
    submission = under_way(world)
    new = world.add("new", card=RETRAINED)
    world.kill("old")
    assert world.run_until(lambda: submission.errors) == WORKER_TIMEOUT_S
    (error,) = submission.errors
    assert (type(error), error.code, new.requests) == (ModelReplaced, "model_replaced", [])
    assert f"identity {CARD.identity}" in str(error)


def test_a_stream_finishes_on_a_draining_worker_that_is_the_last_of_its_identity(world):
    world.add("old")
    submission = under_way(world, max_tokens=400)
    new = world.add("new", card=RETRAINED)
    world.drain("old")
    lost = lose_once(world, lambda message: isinstance(message, Deltas) and message.deltas[0].position == 20)
    world.run_until(lambda: submission.whole)
    assert (len(lost), new.requests) == (1, [])


def test_a_prefill_worker_with_no_decoder_of_its_identity_does_the_rest_itself():
    world = World()
    prefill, new = world.add("p", "prefill"), world.add("new", "decode", RETRAINED)
    submission = world.submit()
    world.run_until(lambda: submission.whole)
    assert (len(prefill.requests), new.requests) == (2, [])


@pytest.mark.parametrize("fault", ["kill", "drain"])
def test_a_request_with_no_output_yet_goes_to_the_new_identity(world, fault):
    world.add("old").pause_at = 0
    submission = world.submit(n=2)
    world.run_until(lambda: submission.job.admitted)
    world.add("new", card=RETRAINED)
    getattr(world, fault)("old")
    world.run_until(lambda: submission.whole)
    assert submission.job.identity == RETRAINED.identity


@pytest.mark.parametrize("changes", [{"max_model_len": 17}, {"vocab_size": 1000}, {"dimensions": 3}])
def test_a_request_never_goes_to_a_model_that_its_plan_does_not_fit(world, changes):
    new = world.add("new", card=replace(RETRAINED, **changes))
    submission = world.submit()
    world.run_until(lambda: submission.errors)
    assert (type(submission.errors[0]), new.requests) == (ModelReplaced, [])


def split_in_two():
    """A world whose router sends a job's first worker request to one identity, and its second to another."""
    world = World()
    world.add("old").pause_at = 0
    world.add("new", card=RETRAINED)
    world.place = lambda route: Placement(route.attempt, "old" if len(world.routes) == 1 else "new")
    return world


def test_all_the_choices_of_a_request_follow_the_first_to_have_output():
    world = split_in_two()
    submission = world.submit(prompts=2, n=2)
    world.run_until(lambda: submission.whole)
    assert (submission.job.identity, len(world.nodes["old"].requests)) == (RETRAINED.identity, 2)
    assert not world.nodes["old"].runs


def test_all_the_embeddings_of_a_request_come_from_one_identity():
    world, updates = split_in_two(), []
    world.nodes["new"].encode = lambda _: [0]
    world.dispatcher.submit(Job("smol", CARD, [[PoolingRequest(0, [PoolingInput(PROMPT)])]] * 2, updates.append))
    world.run_until(lambda: world.nodes["new"].requests)
    world.nodes["old"].pause_at = None
    world.run(5)
    assert [update.delta.outputs for update in updates if isinstance(update, Progress)] == [bytes(4)] * 2


def test_the_router_is_given_a_new_requests_blocks_under_each_identity_and_a_streams_under_its_own():
    world = World()
    world.add("old"), world.add("new", card=RETRAINED), world.add("peer")
    submission = under_way(world)
    world.kill("old")
    world.run_until(lambda: submission.whole)
    cards = CARD, RETRAINED
    assert world.routes[0].blocks == {card.kv_key: block_hashes(Prompt(PROMPT), card) for card in cards}
    assert list(world.routes[1].blocks) == [CARD.kv_key]


def test_another_model_that_has_taken_a_workers_address_unannounced_adds_nothing_to_a_stream():
    world = World()
    world.add("old")
    impostor, _ = world.add("reused"), world.add("peer")
    impostor.identity = RETRAINED.identity
    submission = under_way(world)
    world.kill("old")
    world.run_until(lambda: submission.whole)
    assert impostor.requests == []


def test_new_requests_are_planned_for_a_worker_that_is_ready():
    world = World()
    world.add("new", card=RETRAINED), world.add("old")
    world.drain("old")
    assert world.dispatcher.membership.cards == {"smol": RETRAINED}


def test_a_waiting_request_does_not_go_to_a_worker_with_another_tokenizer(world):
    submission = world.submit()
    new = world.add("new", card=replace(RETRAINED, tokenizer="another tokenizer"))
    world.run_until(lambda: submission.errors)
    assert (type(submission.errors[0]), new.requests) == (TokenizerMismatch, [])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["chat", "complete"])
def test_the_fingerprint_is_that_of_the_worker_that_answered_and_not_the_one_that_admitted(empty_site, api, stream):
    site = empty_site
    old = site.add_worker(pause_at=0)
    body = {"messages": [{"role": "user", "content": "Hi"}]} if api == "chat" else {"prompt": "x"}
    path = "/v1/chat/completions" if api == "chat" else "/v1/completions"
    connection = site.send("POST", path, body | {"max_tokens": 3, "stream": stream})
    wait_until(lambda: old.runs)
    site.add_worker(replace(SITE_CARD, identity="retrained"))
    site.kill(old)
    text = read(connection).text
    assert set(re.findall('"system_fingerprint":"(.*?)"', text)) == {"tokenyard-retrained"}


def test_a_frontend_refuses_with_a_clear_error_the_workers_that_have_loaded_other_tokenizer_files(
    empty_site, folder, capfd
):
    site, own = empty_site, tokenizer_digest(folder)
    stranger = site.add_worker(replace(SITE_CARD, identity="retrained", tokenizer="another tokenizer"))
    with frontend_in_a_process(folder, site.router.address) as (_, client):
        with pytest.raises(openai.InternalServerError, match=f"workers of {MODEL} have loaded another") as refusal:
            client.complete()
        assert (refusal.value.code, client.get("/health").status) == ("tokenizer_mismatch", 503)
        assert client.get("/ready").status == 503
        assert "Worker w0 cannot be used" in capfd.readouterr().err
        site.add_worker(replace(SITE_CARD, tokenizer=own))
        wait_until(lambda: client.get("/health").status == 200)
        assert {client.complete(max_tokens=1).system_fingerprint for _ in range(4)} == {"tokenyard-weights"}
    assert stranger.requests == []
