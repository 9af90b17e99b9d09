"""Fetches from peers, remote prefills and handovers."""

from functools import partial

import pytest
from msgspec.structs import replace

from tests.router.messages import CARD, UNMEASURED, blocks_of, hello, load, route
from tokenyard.protocol.routing import Placement, Rates
from tokenyard.router.core import Router
from tokenyard.router.policy import least_delay

PROMPT = range(4000)  # 4 s of prefill
FAST_LINK = Rates(prefill_tokens_per_s=1000, decode_step_s=0.02, fetch_tokens_per_s=20_000)
SLOW_LINK = replace(FAST_LINK, fetch_tokens_per_s=100)
UNTRIED_LINK = replace(FAST_LINK, fetch_tokens_per_s=None)
OTHER_WEIGHTS = replace(CARD, identity="other weights")
OTHER_DEVICE = replace(CARD, numerics="cuda bfloat16")


def router_with(*hellos, rates=FAST_LINK, disaggregate="auto"):
    router = Router(partial(least_delay, disaggregate=disaggregate))
    for each in hellos:
        router.register(each, now_s=0)
        router.update(replace(load(each.worker.id, rates=rates), occupancy=each.occupancy), now_s=0)
    return router


def place(*hellos, rates=FAST_LINK, disaggregate="auto", prompt=PROMPT, **options):
    return router_with(*hellos, rates=rates, disaggregate=disaggregate).place(route(1, prompt, **options), now_s=0)


def busy(worker, cached=(), **options):
    return hello(worker, cached, running=8, queued_tokens=8000, **options)


def decoder(worker="d", cached=(), **options):
    return hello(worker, cached, role="decode", **options)


def prefiller(worker="p", cached=(), **options):
    return hello(worker, cached, role="prefill", **options)


@pytest.mark.parametrize(
    ("rates", "peer"),
    [(FAST_LINK, "a"), (UNTRIED_LINK, "a"), (SLOW_LINK, None), (UNMEASURED, None)],
    ids=["fast link", "untried link", "slow link", "no rate to beat"],
)
def test_a_busy_peers_prefix_is_fetched_only_if_that_beats_recomputing_it(rates, peer):
    assert place(busy("a", PROMPT), hello("b"), rates=rates) == Placement(1, "b", peer)


@pytest.mark.parametrize("rates", [FAST_LINK, UNTRIED_LINK, replace(UNTRIED_LINK, decode_step_s=None)])
def test_nothing_is_fetched_from_a_peer_that_could_take_the_request_at_once(rates):
    assert place(hello("a"), hello("b", PROMPT), rates=rates) == Placement(1, "b")


@pytest.mark.parametrize(("running", "tokens_per_s", "peer"), [(0, 800, None), (1, 800, "a"), (1, 400, None)])
def test_a_fetch_may_be_somewhat_slower_than_a_prefill_that_would_stall_others(running, tokens_per_s, peer):
    rates = replace(FAST_LINK, fetch_tokens_per_s=tokens_per_s)
    assert place(busy("a", PROMPT), hello("b", running=running), rates=rates) == Placement(1, "b", peer)


def test_a_short_queue_beats_a_long_fetch():
    rates = replace(FAST_LINK, fetch_tokens_per_s=2000)
    assert place(hello("a", PROMPT, running=1, queued_tokens=500), hello("b"), rates=rates) == Placement(1, "a")
    assert place(hello("a", PROMPT, running=1, queued_tokens=1500), hello("b"), rates=rates) == Placement(1, "b", "a")


@pytest.mark.parametrize("end", ["is done", "has a new destination", "has a new source"])
def test_a_peers_link_counts_as_taken_until_the_fetch(end):
    prompts = [range(start, start + 4000) for start in range(3)]
    source = replace(busy("a"), blocks=[block for prompt in prompts for block in blocks_of(prompt)])
    router = router_with(source, hello("b"), hello("c"), hello("d"), rates=UNTRIED_LINK)
    assert router.place(route(0, prompts[0]), now_s=0) == Placement(0, "b", "a")
    assert router.place(route(1, prompts[1]), now_s=0) == Placement(1, "c")
    if end == "has a new source":
        router.register(replace(source, worker=replace(source.worker, pid=2)), now_s=0)
    if end == "has a new destination":
        router.register(hello("b", pid=2), now_s=0)
    router.update(load("b", arrived=[0], running=1), now_s=0)
    assert router.place(route(2, prompts[2]), now_s=0) == Placement(2, "d", "a")
    assert router.place(route(3, prompts[0]), now_s=0).fetch_from is None


def test_a_block_or_two_are_not_worth_the_round_trip():
    assert place(busy("a", PROMPT[:32]), hello("b")) == Placement(1, "b")


def test_the_peer_is_the_least_busy_of_those_with_the_longest_prefix():
    peers = busy("a", PROMPT), hello("b", PROMPT[:1000], running=9), hello("c", PROMPT, running=9)
    assert place(*peers, hello("d")) == Placement(1, "d", "c")


def test_a_peer_that_serves_no_kv_or_is_leaving_is_not_fetched_from():
    closed = busy("a", PROMPT)
    closed = replace(closed, worker=replace(closed.worker, blocks_address=None))
    assert place(closed, hello("b", PROMPT, state="draining"), hello("c")) == Placement(1, "c")


@pytest.mark.parametrize("card", [OTHER_WEIGHTS, OTHER_DEVICE, replace(CARD, block_size=32)])
def test_kv_never_moves_between_workers_with_different_keys(card):
    anywhere = partial(place, cards=[CARD, card])
    assert anywhere(busy("a", PROMPT), hello("b", card=card)) == Placement(1, "b")
    assert anywhere(hello("a", state="draining"), hello("b", card=card), source="a", resuming=True) == Placement(1, "b")
    assert anywhere(prefiller(), decoder(card=card), disaggregate="always") == Placement(1, "d")


def test_a_request_goes_only_to_a_worker_with_one_of_its_keys():
    stranger = hello("stranger", card=OTHER_WEIGHTS)
    assert place(busy("a"), stranger) == Placement(1, "a")
    assert place(stranger) == Placement(1, None)
    assert place(hello("a", state="draining"), stranger, source="a", resuming=True, may_stay=True) == Placement(1, "a")


@pytest.mark.parametrize("card", [CARD, OTHER_WEIGHTS])
def test_a_prefix_is_found_cached_or_reserved_under_either_identity_of_a_name(card):
    cards = [CARD, OTHER_WEIGHTS]
    others = hello("a"), hello("b", card=OTHER_WEIGHTS)
    assert place(*others, hello("holder", PROMPT, card=card), cards=cards) == Placement(1, "holder")
    router = router_with(*others)
    first = router.place(route(0, PROMPT, [card]), now_s=0)
    router.update(load(first.worker, arrived=[0], prefilling=[0]), now_s=0)
    assert router.place(route(1, PROMPT, cards), now_s=0).worker == first.worker


@pytest.mark.parametrize("rates", [FAST_LINK, UNTRIED_LINK])
def test_a_prompt_that_would_stall_many_streams_goes_to_a_prefill_worker(rates):
    assert place(decoder(running=4), prefiller(), rates=rates) == Placement(
        1, "p", prefill_only=True, likely_decoder="d"
    )


@pytest.mark.parametrize(
    ("fleet", "options"),
    [
        ([decoder(), prefiller()], {}),
        ([decoder(running=4), prefiller()], {"rates": SLOW_LINK}),
        ([decoder(running=4), prefiller()], {"rates": UNMEASURED}),
        ([decoder(running=4), prefiller()], {"prompt": range(8)}),
        ([decoder(running=4), prefiller(running=3, queued_tokens=12_000)], {}),
        ([decoder(cached=PROMPT, running=4), prefiller()], {}),
        ([decoder(running=4), prefiller()], {"disaggregate": "never"}),
        ([decoder(running=4), prefiller()], {"disaggregate": "always", "resuming": True}),
    ],
    ids=["nobody to stall", "slow link", "unmeasured", "short", "prefill backlog", "cached", "never", "resuming"],
)
def test_otherwise_the_decode_worker_does_the_whole_job(fleet, options):
    assert place(*fleet, **options) == Placement(1, "d")


def test_workers_that_share_no_blocks_neither_disaggregate_nor_gather_a_burst():
    card = replace(CARD, shares_blocks=False)
    router = router_with(prefiller(card=card), decoder("a", card=card), decoder("b", card=card), disaggregate="always")
    assert [router.place(route(attempt, PROMPT), now_s=0) for attempt in (1, 2)] == [
        Placement(1, "a"),
        Placement(2, "b"),
    ]


def test_always_disaggregates_whatever_the_rates():
    placement = place(decoder(), prefiller(), rates=UNMEASURED, prompt=range(3), disaggregate="always")
    assert placement == Placement(1, "p", prefill_only=True, likely_decoder="d")


def test_a_prefill_worker_fetches_the_earlier_turns_from_the_decode_worker():
    assert place(decoder(cached=PROMPT[:2000], running=4), prefiller()) == Placement(
        1, "p", "d", prefill_only=True, likely_decoder="d"
    )


@pytest.mark.parametrize("disaggregate", ["auto", "always", "never"])
def test_if_either_pool_is_empty_the_other_does_the_whole_job(disaggregate):
    assert place(decoder(running=4), prefiller(state="starting"), disaggregate=disaggregate) == Placement(1, "d")
    assert place(decoder(), prefiller(), disaggregate=disaggregate, avoid=["d"]) == Placement(1, "p")
    assert place(prefiller(), disaggregate=disaggregate, source="p", resuming=True) == Placement(1, "p")


@pytest.mark.parametrize("rates", [FAST_LINK, SLOW_LINK, UNMEASURED])
@pytest.mark.parametrize("source", [prefiller("s"), decoder("s", state="draining")], ids=["prefill", "drain"])
def test_a_handover_fetches_from_its_source_even_before_the_index_has_its_blocks(source, rates):
    others = prefiller("idle"), decoder("stranger", card=OTHER_DEVICE), decoder("busier", running=9)
    options = {"cards": [CARD, OTHER_DEVICE], "source": "s", "resuming": True}
    assert place(source, *others, decoder(running=3), rates=rates, **options) == Placement(1, "d", "s")


def test_a_stream_whose_worker_crashed_fetches_its_prompt_from_the_prefill_worker():
    placement = place(prefiller(cached=PROMPT), decoder("dead", PROMPT), decoder(), avoid=["dead"], resuming=True)
    assert placement == Placement(1, "d", "p")


def bounded(message):
    """The same `Hello`, from a worker that runs four sequences at once and lets four wait."""
    return replace(message, worker=replace(message.worker, card=replace(CARD, max_num_seqs=4), max_waiting=4))


@pytest.mark.parametrize(("running", "worker"), [(3, "b"), (4, "a")])
def test_a_stream_leaves_a_draining_worker_only_for_a_free_slot(running, worker):
    fleet = hello("a", PROMPT, state="draining"), bounded(hello("b", running=running))
    assert place(*fleet, source="a", resuming=True, may_stay=True).worker == worker


@pytest.mark.parametrize(("waiting", "worker"), [(3, "a"), (4, "b")])
def test_a_worker_that_would_refuse_is_passed_over_whatever_it_has_cached(waiting, worker):
    fleet = bounded(hello("a", PROMPT, running=4, waiting=waiting)), bounded(hello("b", running=1))
    assert place(*fleet, rates=SLOW_LINK).worker == worker


@pytest.mark.parametrize(("decoding", "prefilling", "worker"), [(3, 3, "p"), (4, 0, "d"), (0, 4, "d")])
def test_a_prefill_worker_is_no_way_around_a_full_queue(decoding, prefilling, worker):
    fleet = decoder(running=4, waiting=decoding), prefiller(running=4, waiting=prefilling)
    assert place(*map(bounded, fleet), disaggregate="always").worker == worker


@pytest.mark.parametrize(("role", "worker"), [("decode", "s"), ("both", "s"), ("prefill", "p")])
def test_a_drain_sends_a_stream_to_a_prefill_worker_only_from_another(role, worker):
    fleet = hello("s", state="draining", role=role), prefiller(), bounded(decoder(running=4))
    assert place(*fleet, source="s", resuming=True, may_stay=True).worker == worker


@pytest.mark.parametrize(("context_tokens", "worker"), [(5000, "short"), (5001, "long"), (20_000, None)])
def test_a_request_goes_only_where_its_context_fits(context_tokens, worker):
    fleet = hello("short", PROMPT, card=replace(CARD, max_model_len=5000)), busy("long")
    assert place(*fleet, context_tokens=context_tokens).worker == worker


def cut_off(*hellos, reader, peer, **options):
    """A router to which `reader` has reported that it cannot reach `peer`."""
    addressed = [replace(each, worker=replace(each.worker, blocks_address=each.worker.id)) for each in hellos]
    router = router_with(*addressed, **options)
    router.update(load(reader, rates=replace(FAST_LINK, unreachable=[peer])), now_s=0)
    return router


def test_no_fetch_is_planned_from_a_peer_for_as_long_as_the_worker_reports_it_unreachable():
    router = cut_off(busy("a", PROMPT), hello("b"), reader="b", peer="a")
    assert router.place(route(1, PROMPT), now_s=0) == Placement(1, "b")
    router.update(load("b", arrived=[1], rates=FAST_LINK), now_s=0)
    assert router.place(route(2, PROMPT), now_s=0) == Placement(2, "b", "a")


def test_a_handover_prefers_a_worker_that_can_reach_its_source():
    router = cut_off(prefiller(), decoder("cut"), decoder(running=9), reader="cut", peer="p")
    assert router.place(route(1, PROMPT, source="p", resuming=True), now_s=0) == Placement(1, "d", "p")
    assert router.place(route(2, PROMPT, source="p", resuming=True, avoid=["d"]), now_s=0) == Placement(2, "cut")


def test_a_prefill_worker_that_the_decode_worker_cannot_reach_is_not_used():
    router = cut_off(prefiller(), decoder(), reader="d", peer="p", disaggregate="always")
    assert router.place(route(1, PROMPT), now_s=0) == Placement(1, "d")


@pytest.mark.parametrize(("fixed_s", "worker"), [(0, "p"), (0.5, "d")])
def test_a_prefill_workers_fixed_cost_counts_against_it(fixed_s, worker):
    router = router_with(decoder(running=4), prefiller())
    router.update(load("p", rates=replace(FAST_LINK, prefill_fixed_s=fixed_s)), now_s=0)
    assert router.place(route(1, range(100)), now_s=0).worker == worker
