import math
import subprocess
import sys

import pytest
from msgspec.structs import replace

from tokenyard.protocol.generation import FinishReason, Generate, Sampling, Stopping
from tokenyard.protocol.model import ModelCard
from tokenyard.protocol.prompt import Prompt
from tokenyard.worker.engine.engine import Engine
from tokenyard.worker.engine.step import Chunk, Limits, NewRequestData, SchedulerOutput
from tokenyard.worker.runner import simulated
from tokenyard.worker.runner.simulated import SIMULATED_BLOCK_BYTES, SimulatedLink, SimulatedRunner
from tokenyard.worker.runner.simulated_timing import Timing

BLOCK_SIZE = 4
REQUEST = Generate(1, Prompt(list(range(10))), Sampling(seed=7), Stopping(max_tokens=20))


class Clock:
    """Stands in for the `time` module. Each sleep overruns by a millisecond, as real ones do."""

    now_s = 0.0

    def monotonic(self):
        return self.now_s

    def sleep(self, seconds):
        self.now_s += seconds + 0.001


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(simulated, "time", clock := Clock())
    return clock


def run(*requests, vocab_size=1000, blocks=100, max_step_tokens=64):
    """The first request's deltas."""
    card, limits = ModelCard("simulated", BLOCK_SIZE, vocab_size, 400), Limits(blocks, 400, 8, max_step_tokens)
    runner = SimulatedRunner(Timing(), vocab_size, BLOCK_SIZE)
    return Engine(card, limits, runner, SIMULATED_BLOCK_BYTES).run(reversed(requests))[requests[0].attempt]


def tokens(*requests, **options):
    return [token for delta in run(*requests, **options) for token in delta.tokens]


def test_a_step_costs_its_base_its_context_and_its_prompt_tokens():
    decode, prefill = (
        Chunk(0, 99_999, 100_000, None, num_samples=1),
        Chunk(1, 0, 2500, [0] * 2500, num_samples=0),
    )
    assert Timing().step_s(SchedulerOutput([], [decode])) == pytest.approx(0.006 + 0.0047)
    assert Timing().step_s(SchedulerOutput([], [decode, prefill])) == pytest.approx(0.006 + 102_500 * 47e-9 + 0.1)


def test_a_fixed_step_takes_as_long_whatever_it_holds():
    decode, prefill = (
        Chunk(0, 99_999, 100_000, None, num_samples=1),
        Chunk(1, 0, 2500, [0] * 2500, num_samples=0),
    )
    assert {Timing.fixed(0.02).step_s(SchedulerOutput([], chunks)) for chunks in ([decode], [decode, prefill])} == {
        0.02
    }


def test_late_wakings_do_not_add_up(clock):
    run(replace(REQUEST, stopping=Stopping(max_tokens=300)))
    assert clock.now_s == pytest.approx(10 / 25_000 + 300 * 0.006 + sum(range(10, 310)) * 47e-9 + 0.001)


def test_a_stream_is_the_same_resumed_in_chunks_or_preempted_in_a_crowd():
    alone = tokens(REQUEST)
    assert len(set(alone)) > 15
    assert tokens(replace(REQUEST, generated=alone[:7])) == alone[7:]
    assert tokens(REQUEST, max_step_tokens=3) == alone
    assert tokens(REQUEST, replace(REQUEST, attempt=2, prompt=Prompt([5] * 10)), blocks=9) == alone


@pytest.mark.parametrize(
    "change", [{"sampling": Sampling(seed=8)}, {"sampling": Sampling(seed=7, choice=1)}, {"prompt": Prompt([1] * 10)}]
)
def test_the_seed_the_choice_and_the_prompt_each_change_the_tokens(change):
    assert tokens(replace(REQUEST, **change)) != tokens(REQUEST)


def test_greedy_tokens_ignore_the_seed():
    first, second = (tokens(replace(REQUEST, sampling=Sampling(seed, temperature=0))) for seed in (1, 2))
    assert first == second


def test_nothing_ends_a_stream_before_min_tokens():
    stopping = Stopping(max_tokens=100, min_tokens=30, eos_tokens=frozenset({0, 1}), stop_tokens=frozenset({3}))
    deltas = run(replace(REQUEST, stopping=stopping), vocab_size=4)
    assert [delta.tokens for delta in deltas[:30]] == [[2]] * 30
    assert deltas[-1].finish in (FinishReason.END_OF_SEQUENCE, FinishReason.STOP)


def test_only_the_tokens_that_a_grammar_allows_are_sampled():
    runner, allowed = SimulatedRunner(Timing(), 20, BLOCK_SIZE), (1 << 3 | 1 << 12 | 1 << 23).to_bytes(4, "little")
    sampled = set()
    for end in range(10, 50):
        runner.forward(SchedulerOutput([NewRequestData(0, REQUEST)], [Chunk(0, end - 1, end, None, 1)]))
        sampled.update(runner.sample({0: allowed})().tokens[0])
    assert sampled == {3, 12}


def test_logprobs_are_those_of_a_distribution():
    deltas = run(replace(REQUEST, logprobs=3, prompt_logprobs=2), max_step_tokens=4)
    scored = [(delta.tokens[0], delta.logprobs[0], 3) for delta in deltas]
    scored += [
        (token, score, 2) for token, score in zip(REQUEST.prompt.tokens[1:], deltas[0].prompt.logprobs, strict=True)
    ]
    for token, score, alternatives in scored:
        top = dict(score.top)
        assert len(top) == alternatives and top[token] == score.logprob
        assert list(top.values()) == sorted(top.values(), reverse=True)
        assert sum(map(math.exp, top.values())) <= 1


def test_fetches_share_a_link_of_the_stated_speed():
    link = SimulatedLink(Timing(fetch_bytes_per_s=1000, kv_bytes_per_token=500), BLOCK_SIZE)
    blocks = [memoryview(bytes(count * SIMULATED_BLOCK_BYTES)) for count in (1, 2, 1)]
    assert [link.delay_s(*each) for each in zip(blocks, [0, 1, 10], strict=True)] == pytest.approx([2, 5, 2])


def test_a_copy_takes_the_time_of_the_bytes_that_it_stands_for(clock):
    runner = SimulatedRunner(Timing(copy_bytes_per_s=1000, kv_bytes_per_token=500), 10, BLOCK_SIZE)
    runner.read_blocks([[1, 2]], contents := memoryview(bytearray(2 * SIMULATED_BLOCK_BYTES)))
    assert clock.now_s == pytest.approx(4.001)
    runner.write_blocks([[3, 4]], contents)
    with pytest.raises(ValueError, match="not 1 blocks"):
        runner.write_blocks([[3]], contents)


def test_a_simulated_worker_needs_no_torch():
    check = "import sys, tokenyard.worker.worker; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
