"""Workers of one model whose contexts differ, as when their memory does."""

import pytest
from msgspec.structs import replace

from tests.frontend.fleet.world import CARD, PROMPT, World, under_way
from tests.frontend.site import CARD as SITE_CARD
from tokenyard.frontend.fleet.jobs import Resumed
from tokenyard.protocol.routing import Placement

SHORT = replace(CARD, max_model_len=16)
NO_LIMIT = CARD.max_model_len - len(PROMPT)


@pytest.fixture(params=["router", "frontend alone", "router that errs"])
def world(request):
    world = World()
    if request.param == "frontend alone":
        world.loses = lambda message: isinstance(message, Placement)
    elif request.param == "router that errs":
        world.place = lambda route: Placement(route.attempt, "short")
    return world


@pytest.mark.parametrize("cards", [(CARD, SHORT), (SHORT, CARD)])
def test_requests_are_planned_for_the_longest_context(cards):
    world = World()
    world.add("a", card=cards[0]), world.add("b", card=cards[1])
    assert world.dispatcher.membership.cards == {"smol": CARD}


@pytest.mark.parametrize(("max_tokens", "worker"), [(10, "short"), (11, "long")])
def test_a_request_with_a_limit_goes_where_all_of_it_fits(world, max_tokens, worker):
    world.add("short", card=SHORT), world.add("long")
    submission = world.submit(max_tokens=max_tokens)
    world.run_until(lambda: submission.whole)
    assert [name for name, node in world.nodes.items() if node.requests] == [worker]


def test_a_request_with_no_limit_starts_anywhere_and_moves_with_its_kv_when_it_outgrows_its_worker(world):
    short, long = world.add("short", card=SHORT), world.add("long")
    submission = world.submit(max_tokens=NO_LIMIT, min_tokens=20)
    world.run_until(lambda: not any(node.runs for node in (short, long)) and long.requests)
    assert submission.whole
    (first,), (second,) = short.requests, long.requests
    assert (first.stopping.max_tokens, first.stopping.min_tokens) == (10, 10)
    assert (len(second.generated), second.stopping.min_tokens, second.fetch_from) == (10, 20, "blocks-of-short")
    assert Resumed("context") in submission.updates


def test_a_stream_that_fits_no_worker_that_is_left_fails_with_the_context_that_it_needs(world):
    short, _ = world.add("short", card=SHORT), world.add("long")
    submission = under_way(world, max_tokens=40)
    world.kill("long")
    world.run_until(lambda: submission.errors)
    assert "No worker for smol with a context of 46 tokens" in str(submission.errors[0])
    assert short.requests == []


def test_the_real_router_shares_open_ended_requests_and_sends_long_prompts_where_they_fit(empty_site):
    site = empty_site
    long, short = (
        site.add_worker(replace(SITE_CARD, max_model_len=32)),
        site.add_worker(replace(SITE_CARD, max_model_len=16)),
    )
    for length in 4, 4, 4, 4, 20, 20:
        answer = site.post("/v1/completions", {"prompt": [100] * length, "max_tokens": -1, "ignore_eos": True})
        assert answer.json["usage"]["total_tokens"] == 32
    assert {len(request.prompt.tokens) for request in short.requests} == {4}
    assert len(long.requests) == 6
