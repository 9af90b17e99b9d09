import time

from tokenyard.protocol.routing import Occupancy, Rates
from tokenyard.worker.engine.perf_stats import FETCH_RATE_LIFE_S, PerfStats
from tokenyard.worker.engine.step import Chunk, SchedulerOutput


def step_of(*lengths):
    return SchedulerOutput([], [Chunk(slot, 10, 10 + length, None, [], draws=1) for slot, length in enumerate(lengths)])


def test_prefill_and_decode_are_measured_apart_and_predict_the_backlog():
    pace = PerfStats()
    pace.record(step_of(1, 1, 1), 0.25)
    pace.record(step_of(1, 99), 0.5)
    pace.output_tokens.add(8)
    assert pace.rates() == Rates(prefill_tokens_per_s=200, decode_step_s=0.25)
    assert pace.backlog_s(Occupancy(running=2, waiting=6, queued_tokens=400)) == 400 / 200 + 3 * 8 * 0.25


def test_a_slow_fetch_is_forgotten_in_time(monkeypatch):
    pace, later_s = PerfStats(), time.monotonic() + FETCH_RATE_LIFE_S + 10
    pace.fetch_tokens_per_s.add(16, 4)
    assert pace.rates().fetch_tokens_per_s == 4
    monkeypatch.setattr(time, "monotonic", lambda: later_s)
    assert pace.rates().fetch_tokens_per_s is None
    pace.fetch_tokens_per_s.add(16, 0.5)
    assert pace.rates().fetch_tokens_per_s == 32
