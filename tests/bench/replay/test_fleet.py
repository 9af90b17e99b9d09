"""Replays that are small enough to work out by hand."""

import pytest
from msgspec.structs import replace

from tests.bench.replay.traces import conversations
from tokenyard.bench.replay.figures import Figures, Served, summarize
from tokenyard.bench.replay.fleet import run
from tokenyard.bench.replay.settings import PolicyName, Setup
from tokenyard.bench.trace import Request, Trace
from tokenyard.worker.runner.simulated_timing import Timing

TIMING = Timing(10_000, 1000, step_base_s=0.01, context_token_s=0, fetch_bytes_per_s=10_000, kv_bytes_per_token=1)
ONE = Setup(workers=1, timing=TIMING)
TWO = replace(ONE, workers=2)


def replay(setup, *requests, policy=PolicyName.DEFAULT):
    """The cached tokens, time to first token and time per token of each request, as they ended."""
    served = run(Trace(list(requests), block_size=100), policy, setup)
    return [(each.cached_tokens, round(each.ttft_s, 6), each.tpot_s and round(each.tpot_s, 6)) for each in served]


def test_a_lone_request_takes_what_the_timing_model_says():
    setup = replace(ONE, timing=replace(TIMING, context_token_s=1e-5), max_step_tokens=200)
    assert replay(setup, Request(5000, 250, 4, [1, 2, 3])) == [(0, 0.25 + 0.02 + 0.0045, 0.01252)]


def test_only_whole_blocks_with_equal_ids_are_hits():
    first, second = Request(0, 250, 90, [1, 2, "x"]), Request(9000, 350, 1, [1, 2, "x", 2**70])
    assert replay(ONE, first, second)[1] == (200, 0.16, None)
    assert replay(ONE, Request(0, 250, 0, []), Request(9000, 250, 0, [])) == [(0, 0.26, None)] * 2


def test_speed_brings_arrivals_closer():
    requests = Request(0, 500, 1, []), Request(1000, 500, 1, [])
    assert [replay(replace(ONE, speed=speed), *requests)[1][1] for speed in (1, 4)] == [0.51, 0.77]


def test_a_fetch_takes_the_links_time_even_in_the_middle_of_the_peers_step():
    prefix, other = list(range(10)), list(range(10, 20))
    warm, clog = Request(0, 1000, 1, prefix), Request(5000, 4000, 1, [*prefix, *range(100, 130)])
    served = replay(
        replace(TWO, max_step_tokens=100), warm, Request(0, 1000, 1, other), clog, Request(5100, 1050, 1, prefix)
    )
    assert served[2] == (1000, pytest.approx(0.1 + 0.06), None)


def test_a_disaggregated_request_pays_for_its_handover_between_tokens():
    setup = replace(ONE, prefill_workers=1, disaggregate="always")
    assert replay(setup, Request(0, 1000, 3, [])) == [(0, 1.01, (0.1 + 0.01 + 0.01) / 2)]
    assert replay(setup, Request(0, 1000, 1, [])) == [(0, 1.01, None)]


@pytest.mark.parametrize(
    ("policy", "hits"), [("round-robin", [0, 0, 200]), ("least-loaded", [0, 0, 200]), ("dynamo", [0, 200, 200])]
)
def test_of_the_other_policies_only_dynamos_follows_the_cache(policy, hits):
    requests = [Request(5000 * number, 250, 2, [1, 2]) for number in range(3)]
    assert [cached for cached, _, _ in replay(TWO, *requests, policy=policy)] == hits


@pytest.mark.parametrize(("policy", "stalled"), [("round-robin", True), ("least-loaded", False), ("dynamo", False)])
def test_of_the_other_policies_only_round_robin_ignores_load(policy, stalled):
    requests = Request(0, 500, 1000, []), Request(1000, 500, 2, []), Request(2000, 500, 2, [])
    assert (replay(TWO, *requests, policy=policy)[-1][2] > 0.01) == stalled


@pytest.mark.parametrize("policy", PolicyName)
def test_every_request_ends_and_a_replay_repeats_even_in_a_crowded_pool(policy):
    trace = conversations(60, per_s=50)
    longest = max(request.input_length + request.output_length for request in trace.requests)
    setup = Setup(workers=2, prefill_workers=1, timing=Timing(kv_tokens=longest + 512, fetch_bytes_per_s=20e9))
    served = run(trace, policy, setup)
    assert sorted(each.prompt_tokens for each in served) == sorted(each.input_length for each in trace.requests)
    assert run(trace, policy, setup) == served


def test_hits_are_counted_by_token_and_times_by_request():
    figures = summarize([Served(100, 0, 1.0, None), Served(300, 200, 3.0, 0.5), Served(100, 50, 2.0, 0.25)])
    assert figures == Figures(hit_rate=0.5, ttft_mean_s=2.0, ttft_p99_s=pytest.approx(2.98), tpot_mean_s=0.375)


@pytest.mark.parametrize(("host_tokens", "revisit"), [(0, (0, 1.06)), (1000, (0, 1.06)), (4000, (1000, 0.07))])
def test_a_prefix_that_has_left_the_pool_is_loaded_from_a_host_tier_that_still_has_it(host_tokens, revisit):
    setup = replace(ONE, timing=replace(TIMING, kv_tokens=1200, copy_bytes_per_s=100_000), host_tokens=host_tokens)
    prefix, other = list(range(10)), list(range(10, 22))
    requests = Request(0, 1000, 1, prefix), Request(5000, 1150, 1, other), Request(9000, 1050, 1, prefix)
    assert replay(setup, *requests)[2][:2] == revisit
