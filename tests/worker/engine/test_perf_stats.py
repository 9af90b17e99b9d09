import time

import pytest

from tokenyard.protocol.routing import Occupancy
from tokenyard.worker.engine.perf_stats import FETCH_RATE_LIFE_S, PerfStats
from tokenyard.worker.engine.step import Chunk, SchedulerOutput


def step_of(*lengths):
    return SchedulerOutput(
        [], [Chunk(req_index, 10, 10 + length, None, num_samples=1) for req_index, length in enumerate(lengths)]
    )


def test_prefill_and_decode_are_measured_apart_and_predict_the_backlog():
    stats = PerfStats()
    stats.record(step_of(1, 1, 1), 0.25)
    stats.record(step_of(1, 99), 0.5)
    stats.output_tokens.add(8)
    rates = stats.rates()
    assert (rates.decode_step_s, rates.fetch_tokens_per_s) == (0.25, None)
    assert rates.prefill_fixed_s + 100 / rates.prefill_tokens_per_s == pytest.approx(0.5)
    occupancy = Occupancy(running=2, waiting=6, queued_tokens=400)
    assert stats.backlog_s(occupancy, mean_max_tokens=100) == 400 / 200 + 3 * 8 * 0.25
    assert stats.backlog_s(occupancy, mean_max_tokens=2) == 400 / 200 + 3 * 2 * 0.25


def test_a_slow_fetch_is_forgotten_in_time(monkeypatch):
    stats, later_s = PerfStats(), time.monotonic() + FETCH_RATE_LIFE_S + 10
    stats.fetch_tokens_per_s.add(16, 4)
    assert stats.rates().fetch_tokens_per_s == 4
    monkeypatch.setattr(time, "monotonic", lambda: later_s)
    assert stats.rates().fetch_tokens_per_s is None
    stats.fetch_tokens_per_s.add(16, 0.5)
    assert stats.rates().fetch_tokens_per_s == 32


@pytest.mark.parametrize("fixed_s", [0, 0.05])
def test_short_prompts_tell_the_cost_of_a_long_one(fixed_s):
    stats = PerfStats()
    for lengths in [(1, 1, 1), (1, 20), (1,), (30,)]:
        stats.record(step_of(*lengths), fixed_s + sum(lengths) / 1000)
    assert (stats.rates().prefill_fixed_s, stats.rates().prefill_tokens_per_s) == pytest.approx((fixed_s, 1000))


def test_a_prefill_that_was_quicker_than_a_decode_step_still_has_a_rate():
    stats = PerfStats()
    stats.record(step_of(1), 0.2)
    stats.record(step_of(10), 0.1)
    assert (stats.rates().prefill_fixed_s, stats.rates().prefill_tokens_per_s) == pytest.approx((0.09, 1000))


def test_an_unreachable_peer_is_reported_for_a_while(monkeypatch):
    stats, later_s = PerfStats(), time.monotonic() + FETCH_RATE_LIFE_S + 10
    stats.record_unreachable("a")
    assert stats.rates().unreachable == ["a"]
    monkeypatch.setattr(time, "monotonic", lambda: later_s)
    assert stats.rates().unreachable == []
