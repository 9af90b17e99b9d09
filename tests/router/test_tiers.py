"""What host memory and disks hold counts towards a placement, at the rate at which each loads."""

import pytest
from msgspec.structs import replace

from tests.router.messages import blocks_of, hello, load, route
from tests.router.test_moving_kv import FAST_LINK, PROMPT, SLOW_LINK, busy, place, router_with
from tokenyard.protocol.routing import CacheEvents, Placement

TIERED = replace(SLOW_LINK, tier_tokens_per_s={"host": 50_000, "disk": 5000})


def with_tiers(message, **prompts):
    return replace(message, tier_blocks={tier: blocks_of(prompt) for tier, prompt in prompts.items()})


@pytest.mark.parametrize(
    ("rates", "worker"),
    [({"disk": 5000}, "holder"), ({}, "holder"), ({"disk": 900}, "idle")],
    ids=["quick", "untried", "slower than prefill"],
)
def test_a_tier_attracts_a_request_only_if_it_beats_a_recompute(rates, worker):
    fleet = hello("idle"), with_tiers(hello("holder", queued_tokens=100), disk=PROMPT)
    assert place(*fleet, rates=replace(SLOW_LINK, tier_tokens_per_s=rates)) == Placement(1, worker)


def test_the_pool_beats_host_memory_which_beats_a_disk():
    fleet = with_tiers(hello("disk"), disk=PROMPT), with_tiers(hello("host"), host=PROMPT), hello("pool", PROMPT)
    assert [place(*fleet[:count], rates=TIERED).worker for count in (2, 3)] == ["host", "pool"]


def test_a_long_queue_outweighs_a_tier():
    assert place(with_tiers(busy("holder"), host=PROMPT), hello("idle"), rates=TIERED).worker == "idle"


@pytest.mark.parametrize(("step_tokens", "worker"), [(512, "holder"), (8192, "idle")])
def test_a_load_from_a_tier_waits_for_a_step_and_not_for_the_whole_queue(step_tokens, worker):
    holder = with_tiers(hello("holder", queued_tokens=50_000), host=PROMPT)
    holder = replace(holder, worker=replace(holder.worker, max_step_tokens=step_tokens))
    assert place(holder, hello("idle"), rates=TIERED).worker == worker


@pytest.mark.parametrize(("held", "peer"), [(4000, None), (2000, "a")])
def test_only_what_the_tiers_lack_is_fetched(held, peer):
    fleet = busy("a", PROMPT), with_tiers(hello("b"), host=PROMPT[:held])
    assert place(*fleet, rates=replace(FAST_LINK, tier_tokens_per_s={"host": 50_000})) == Placement(1, "b", peer)


def test_a_peer_lends_from_its_tiers():
    assert place(with_tiers(busy("a"), host=PROMPT), hello("b")) == Placement(1, "b", "a")


@pytest.mark.parametrize(("loading", "worker"), [(4000, "holder"), (0, "other")])
def test_tokens_that_are_being_loaded_are_no_queue_for_the_next_request(loading, worker):
    fleet = with_tiers(hello("holder"), host=PROMPT), hello("other", running=1, queued_tokens=1000)
    router = router_with(*fleet, rates=TIERED)
    assert router.place(route(1, PROMPT), now_s=0).worker == "holder"
    report = load("holder", arrived=[1], prefilling=[1], running=1, queued_tokens=4000, loading_tokens=loading)
    router.update(report, now_s=0)
    assert router.place(route(2, range(9000, 9100)), now_s=0).worker == worker


@pytest.mark.parametrize(("end", "worker"), [("pool", "holder"), ("host", "idle"), ("snapshot", "idle")])
def test_a_tiers_blocks_count_until_that_tier_gives_them_up(end, worker):
    holder = hello("holder", PROMPT, queued_tokens=100)
    router = router_with(hello("idle"), holder, rates=TIERED)
    router.update(CacheEvents("holder", 1, blocks_of(PROMPT), [], "host"), now_s=0)
    router.update(CacheEvents("holder", 2, [], blocks_of(PROMPT)), now_s=0)
    if end == "host":
        router.update(CacheEvents("holder", 3, [], blocks_of(PROMPT), "host"), now_s=0)
    if end == "snapshot":
        router.register(replace(holder, blocks=[]), now_s=0)
    assert router.place(route(1, PROMPT), now_s=0).worker == worker
