"""Real models release the blocks that their windows have passed, and answer as if they had kept them."""

import math

import pytest
from msgspec import structs

from tests.worker.checkpoints import make_checkpoint
from tests.worker.requests import logprobs_of, random_prompt, request, run_one, tokens_of
from tokenyard.worker.engine.engine import Engine
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.loading import load

PROMPTS = [random_prompt(150), random_prompt(8, seed=1) * 12]  # the second has drafts


def answers(engine):
    requests = [request(prompt, 40, logprobs=2) for prompt in PROMPTS]
    streams = engine.run(requests)
    return [(tokens_of(streams[each.attempt]), logprobs_of(streams[each.attempt])) for each in requests]


def poison_blocks_that_nobody_holds(engine):
    """From now on, before each forward pass."""
    runner, forward, poisoned = engine._runner, engine._runner.forward, []

    def poison_and_forward(step):
        for pool, group in zip(engine.scheduler.kv_cache._pools, runner.backend._kv_cache._groups, strict=True):
            poisoned.append(unheld := [block for block in range(pool.total) if block not in pool._ref_counts])
            group.tensors.keys[:, unheld] = group.tensors.values[:, unheld] = math.nan
        forward(step)

    runner.forward = poison_and_forward
    return poisoned


@pytest.mark.parametrize(("variant", "kernels"), [("mistral", "auto"), ("ministral", "auto"), ("ministral", "torch")])
def test_no_released_block_is_read_and_the_bits_are_those_with_every_block_kept(tmp_path, variant, kernels):
    folder = str(make_checkpoint(tmp_path, variant))
    sizes = {"max_num_batched_tokens": 23, "max_num_seqs": 2, "kv_cache_memory_bytes": 2**20, "speculate": 3}
    loaded = load(EngineSettings(folder, kernels=kernels, prefix_caching=False, **sizes))
    limits, runner = loaded.limits, loaded.runner
    assert 20 in limits.windows
    keeping = structs.replace(limits, blocks=min(limits.group_blocks), windows=(None,) * len(limits.windows))
    expected = answers(Engine(loaded.card, keeping, runner, runner.block_bytes))
    engine = Engine(loaded.card, structs.replace(limits, window_blocks=11), runner, runner.block_bytes)
    poisoned = poison_blocks_that_nobody_holds(engine)
    assert answers(engine) == expected
    assert all(poisoned) and engine.scheduler.preemptions == 0


def test_a_cache_too_small_for_every_block_of_a_context_serves_it(tmp_path, make_engine):
    folder, token_bytes = make_checkpoint(tmp_path, "mistral"), 2 * 2 * 2 * 24 * 4
    small = make_engine(folder, max_model_len=256, max_num_batched_tokens=12, kv_cache_memory_bytes=64 * token_bytes)
    assert (small.limits.blocks, small.card.max_model_len) == (4, 256)
    ours, expected = (run_one(each, request(PROMPTS[0], 100, logprobs=1)) for each in (small, make_engine(folder)))
    assert (tokens_of(ours), logprobs_of(ours)) == (tokens_of(expected), logprobs_of(expected))
