import time

from tokenyard.protocol.routing import Occupancy, Rates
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
    assert stats.rates() == Rates(prefill_tokens_per_s=200, decode_step_s=0.25)
    assert stats.backlog_s(Occupancy(running=2, waiting=6, queued_tokens=400)) == 400 / 200 + 3 * 8 * 0.25


def test_a_slow_fetch_is_forgotten_in_time(monkeypatch):
    stats, later_s = PerfStats(), time.monotonic() + FETCH_RATE_LIFE_S + 10
    stats.fetch_tokens_per_s.add(16, 4)
    assert stats.rates().fetch_tokens_per_s == 4
    monkeypatch.setattr(time, "monotonic", lambda: later_s)
    assert stats.rates().fetch_tokens_per_s is None
    stats.fetch_tokens_per_s.add(16, 0.5)
    assert stats.rates().fetch_tokens_per_s == 32
