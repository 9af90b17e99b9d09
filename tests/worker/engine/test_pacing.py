"""Neither a long prompt nor a burst of requests keeps a stream long from its next token."""

import json

import pytest

from tests.worker.requests import random_prompt, request
from tokenyard.worker.engine import loop
from tokenyard.worker.engine.perf_stats import PACED_STEP_S
from tokenyard.worker.runner.simulated_timing import Timing
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.simulation import simulated_engine

PROMPT_TOKENS = 10_000


@pytest.fixture
def make_engine(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"vocab_size": 50_000, "max_position_embeddings": 20_000}))
    monkeypatch.setattr(Timing, "step_s", lambda *_: 0)
    return lambda **options: simulated_engine(EngineSettings(str(tmp_path), kind="simulated", **options))


@pytest.fixture
def prompt_steps(make_engine):
    """Gives the sizes of the steps that compute a long prompt, on a worker of a given speed."""

    def run(paced_tokens, beside_stream=True, decode_step_s=0.01, **options):
        engine, sizes = make_engine(**options), []
        engine.stats.prefill_tokens_per_s.add(paced_tokens, PACED_STEP_S)
        engine.stats.decode_step_s.add(decode_step_s)
        engine.stats.record = lambda step, *_: sizes.append(sum(chunk.end - chunk.start for chunk in step.chunks))
        if beside_stream:
            engine.add(request([1], 20))
            while not engine.step():
                pass
        engine.run([request(random_prompt(PROMPT_TOKENS), 1)])
        return [size for size in sizes if size > 1]

    return run


def test_a_prompt_beside_a_stream_goes_in_at_the_workers_pace(prompt_steps):
    assert prompt_steps(3001) == [3001, 3001, 3001, 1001]
    assert prompt_steps(1000, decode_step_s=PACED_STEP_S)[0] == 2000


def test_a_prompt_keeps_an_eighth_of_a_step_on_a_slow_worker_and_gets_only_a_full_one_on_a_fast_worker(prompt_steps):
    assert (prompt_steps(10)[0], prompt_steps(10**6)[0]) == (1025, 8192)


def test_steps_are_full_if_no_stream_waits_or_their_size_was_given(prompt_steps):
    assert prompt_steps(3001, beside_stream=False)[0] == prompt_steps(3001, max_num_batched_tokens=8192)[0] == 8192


def test_steps_go_on_while_a_burst_is_taken_in_and_none_of_it_is_forgotten(make_engine, monkeypatch):
    monkeypatch.setattr(loop, "COMMANDS_S", 0)
    engine_loop, burst, arrivals = loop.EngineLoop(make_engine()), [request([1], 1) for _ in range(3)], []

    def publish(report):
        arrivals.append(report.arrived)
        if burst[-1].attempt in report.arrived:
            engine_loop.stop()

    engine_loop.cancel(0)  # its turn has no step, and the loop must not then sleep
    for each in burst:
        engine_loop.add(each)
    engine_loop.run(publish)
    assert arrivals == [[], *([each.attempt] for each in burst)]
