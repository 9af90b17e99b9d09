"""Each figure is what it says, on an engine whose costs are known."""

import pytest

from tokenyard.bench.gpu import work
from tokenyard.bench.gpu.parts import PARTS

FACTS = work.Facts(vocab_size=1000, step_weight_bytes=10**9, token_kv_bytes=10**5, bytes_per_s=1e12)


class Modelled:
    """A `Run` with a prefix cache, a fixed cost for each call, and a decode step that takes `step_s(contexts)`."""

    def __init__(self, step_s):
        self.step_s, self.cached = step_s, set()

    def __call__(self, requests):
        prompts = {tuple(each.prompt.tokens) for each in requests}
        total_s = 0.01 + sum(map(len, prompts - self.cached)) / 50_000
        self.cached |= prompts
        for step in range(1, max(each.stopping.max_tokens for each in requests)):
            total_s += self.step_s([len(e.prompt.tokens) + step for e in requests if e.stopping.max_tokens > step])
        return total_s


def figure(name, step_s):
    return PARTS[name].measure(Modelled(step_s), FACTS)


def test_throughput_counts_output_tokens_over_the_whole_run():
    requests = []
    rate = PARTS["throughput"].measure(lambda given: requests.extend(given) or 2.0, FACTS)
    assert len(requests) == 256
    assert rate == sum(each.stopping.max_tokens for each in requests) / 2


def test_a_step_that_reads_at_four_fifths_of_the_bandwidth_is_given_that_share():
    assert figure("decode", lambda contexts: (10**9 + 10**5 * sum(contexts)) / 0.8e12) == pytest.approx(0.8)


def test_no_timed_prompt_is_in_the_cache():
    assert figure("prefill", None) == pytest.approx(8192 / (0.01 + 8192 / 50_000))


def test_an_engine_whose_longest_context_sets_the_step_misses_the_bar():
    bar, balanced, unbalanced = PARTS["uneven"].bar, figure("uneven", sum), figure("uneven", max)
    assert (balanced, unbalanced) == pytest.approx((1, (30_000 + 64.5) / (489 + 64.5)))
    assert bar.is_met_by(balanced) and not bar.is_met_by(unbalanced)


@pytest.mark.parametrize("name", PARTS)
def test_each_parts_requests_fit_its_context(name):
    lengths, part, engine = [], PARTS[name], Modelled(len)

    def run(requests):
        lengths.extend(len(each.prompt.tokens) + each.stopping.max_tokens for each in requests)
        return engine(requests)

    part.measure(run, FACTS)
    assert max(lengths) <= part.context <= part.model["max_position_embeddings"]
