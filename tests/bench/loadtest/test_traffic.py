"""What a stage sends, and when."""

import itertools
import math
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenyard.bench.loadtest.traffic import Load, Recorded, Stage, Synthetic
from tokenyard.bench.trace import Request, Trace

SMALL = Synthetic(input_tokens=4, output_tokens=4)


def sessions(traffic=SMALL, seed=1, num_prompts=None, duration_s=None, **load):
    return list(Stage("url", traffic, Load(**load), seed, num_prompts, duration_s).sessions())


def prompts(traffic, **load):
    return [session.requests[0].prompt for session in sessions(traffic, **load)]


def shared_tokens(*prompts):
    return next(place for place, tokens in enumerate(zip(*prompts, strict=False)) if len(set(tokens)) > 1)


def recorded(*requests, length_scale=1.0):
    return Recorded("trace", Trace([Request(*request) for request in requests], block_size=8), length_scale)


@pytest.mark.parametrize(("burstiness", "variation"), [(1, 1), (0.25, 2), (math.inf, 0)])
def test_waits_have_the_mean_of_the_rate_and_the_spread_of_the_burstiness(burstiness, variation):
    arrivals_s = Synthetic(burstiness=burstiness).arrivals_s(Load(request_rate=50), "seed")
    waits_s = [later - earlier for earlier, later in itertools.pairwise(itertools.islice(arrivals_s, 20_000))]
    assert statistics.fmean(waits_s) == pytest.approx(1 / 50, rel=0.05)
    assert statistics.pstdev(waits_s) * 50 == pytest.approx(variation, abs=0.1)


@pytest.mark.parametrize(("num_prompts", "expected"), [(None, 8), (5, 5), (50, 8)])
def test_a_stage_ends_at_the_first_of_its_limits(num_prompts, expected):
    even = Synthetic(burstiness=math.inf)
    assert len(sessions(even, num_prompts=num_prompts, duration_s=2, request_rate=4)) == expected


@given(clients=st.integers(1, 7), num_prompts=st.none() | st.integers(1, 30), slots=st.integers(7, 40))
def test_clients_together_send_what_one_would(clients, num_prompts, slots):
    stage = Stage("url", SMALL, Load(10, slots), seed=3, num_prompts=num_prompts, duration_s=2)
    shares = [session for client in range(clients) for session in stage.sessions(client, clients)]
    assert sorted(shares) == list(stage.sessions())
    assert sum(stage.slots(client, clients) for client in range(clients)) == slots


def test_no_point_of_a_sweep_repeats_the_prompts_of_another():
    slow, fast = (prompts(SMALL, num_prompts=20, request_rate=rate) for rate in (1, 2))
    assert len({*map(tuple, slow + fast)}) == 40


def test_prompts_share_the_prefix_and_vary_within_the_range():
    sent = prompts(Synthetic(input_tokens=10, prefix_tokens=32, range_ratio=0.2), num_prompts=200)
    assert shared_tokens(*sent) == 32
    assert {len(prompt) - 32 for prompt in sent} == {8, 9, 10, 11, 12}


@pytest.mark.parametrize(("scale", "lengths", "shared"), [(1, [20, 26, 5, 5], 16), (0.5, [10, 13, 3, 3], 8)])
def test_a_traces_prompts_share_just_what_its_hashes_do(scale, lengths, shared):
    trace = recorded((0, 20, 4, [1, 2, 3]), (0, 26, 4, [1, 2, 4]), (0, 5, 4, []), (0, 5, 4, []), length_scale=scale)
    first, second, third, fourth = sent = prompts(trace, speed=1)
    assert list(map(len, sent)) == lengths
    assert (shared_tokens(first, second), shared_tokens(third, fourth)) == (shared, 0)


def test_a_trace_starts_at_once_and_keeps_its_times_at_the_speed():
    trace = recorded((5000, 8, 0, [1]), (6000, 8, 7, [2]), (9000, 8, 7, [3]))
    replayed = [(session.due_s, session.requests[0].output_tokens) for session in sessions(trace, speed=4)]
    assert replayed == [(0, 1), (0.25, 7), (1, 7)]
