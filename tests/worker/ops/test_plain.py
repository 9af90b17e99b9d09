"""The plain operations, which the kernels are held to, are held in turn to transformers and to torch's attention."""

import pytest
import torch

from tests.worker.checkpoints import make_checkpoint, reference_greedy, reference_model
from tests.worker.ops import reference
from tests.worker.ops.paging import attend_in_steps, cos_sin_cache_for
from tests.worker.requests import logprobs_of, random_prompt, request, run_one, tokens_of
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.generation import Sampling
from tokenyard.worker.ops import AttentionShape
from tokenyard.worker.ops.cpu.device import PlainCpuOps
from tokenyard.worker.ops.plain import attention


@pytest.mark.parametrize("window", [1000, 21])
def test_attention_matches_torchs_own_however_it_is_cut_up(monkeypatch, window):
    for name, limit in {"_MAX_SEQUENCES": 2, "_MAX_ROWS": 20, "_MAX_KEYS": 24}.items():
        monkeypatch.setattr(attention, name, limit)
    torch.manual_seed(0)
    shape, sequences = AttentionShape(4, 2, 8), [torch.randn(length, 64) for length in (1, 16, 49, 50, 51, 150)]
    outputs = attend_in_steps(PlainCpuOps(torch.float64), shape, sequences, window, seed=0)
    for qkv, out in zip(sequences, outputs, strict=True):
        torch.testing.assert_close(out, reference.attention(qkv, shape, cos_sin_cache_for(150, 8), window))


@pytest.mark.parametrize("variant", ["qwen3", "llama-biases", "mistral"])
def test_greedy_tokens_are_those_of_transformers(tmp_path, make_engine, variant):
    folder, requests = make_checkpoint(tmp_path, variant), [request(random_prompt(each), 9) for each in (3, 40)]
    streams, model = make_engine(folder, kernels="torch").run(requests), reference_model(folder)
    for each in requests:
        assert tokens_of(streams[each.attempt]) == reference_greedy(model, each.prompt.tokens, 9)


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_seeded_samples_are_those_of_the_cpus_kernels(make_engine, quantize):
    seeded = request(random_prompt(20), 30, Sampling(seed=3, top_k=50, top_p=0.9, min_p=0.01, presence_penalty=1))
    plain, kernels = (run_one(make_engine(kernels=each, quantize=quantize), seeded) for each in ("torch", "auto"))
    assert tokens_of(plain) == tokens_of(kernels)


def test_an_fp8_cache_holds_twice_the_tokens_of_a_16_bit_one_and_shares_no_block_with_it(make_engine):
    settings = {"kernels": "torch", "dtype": "bfloat16", "kv_cache_memory_bytes": 1 << 20}
    wide, narrow = (make_engine(kv_cache_dtype=each, **settings) for each in ("auto", "fp8"))
    assert (narrow.limits.blocks, narrow.block_bytes) == (2 * wide.limits.blocks, wide.block_bytes // 2)
    assert narrow.card.kv_key != wide.card.kv_key
    scored = request(random_prompt(60), 1, logprobs=0, prompt_logprobs=0)
    [exact], [rounded] = (run_one(engine, scored) for engine in (wide, narrow))
    pairs = zip(*(each.prompt.logprobs for each in (exact, rounded)), strict=True)
    errors = torch.tensor([one.logprob - other.logprob for one, other in pairs]).abs()
    assert 0 < errors.mean() < 0.15


def test_fp8_blocks_let_another_engine_carry_on(make_engine):
    source, target = (make_engine(kernels="torch", kv_cache_dtype="fp8") for _ in range(2))
    run_one(source, request(prompt := random_prompt(40), 1))
    expected = logprobs_of(run_one(source, request(prompt, 5, logprobs=1)))
    target.scheduler.add(fetching := request(prompt, 5, logprobs=1, fetch_from="the source"))
    target.step()
    [load] = target.scheduler.transfers.take_loads()
    assert target.copier.write(load.attempt, load.hashes, source.copier.read(load.hashes)) == 2
    target.scheduler.transfers.end_fetch(load.attempt)
    assert logprobs_of(target.run([])[fetching.attempt]) == expected


@pytest.mark.parametrize(
    ("fields", "settings", "complaint"),
    [
        ({}, {"kernels": "torch", "reproducible": True}, "--reproducible cannot go with --kernels torch"),
        ({}, {"kv_cache_dtype": "fp8"}, "--kv-cache-dtype fp8 is for GPUs"),
        ({"hidden_act": "gelu"}, {"reproducible": True}, "transformers path, which has no --reproducible"),
        ({"hidden_act": "gelu"}, {"kv_cache_dtype": "fp8"}, "transformers path, which has no --kv-cache-dtype"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(tmp_path, make_engine, fields, settings, complaint):
    with pytest.raises(SetupError, match=complaint):
        make_engine(make_checkpoint(tmp_path, **fields), **settings)
