"""The plain operations, which the kernels are held to, are held in turn to transformers and to torch's attention."""

from types import SimpleNamespace

import pytest
import torch
from transformers import Glm4MoeConfig, GptOssConfig
from transformers.activations import ACT2FN
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.glm4_moe import modeling_glm4_moe as glm
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

from tests.worker.checkpoints import make_checkpoint, reference_greedy, reference_model
from tests.worker.ops import reference
from tests.worker.ops.paging import attend_in_steps, cos_sin_cache_for
from tests.worker.requests import logprobs_of, random_prompt, request, run_one, tokens_of
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.generation import Sampling
from tokenyard.worker.ops import AttentionShape
from tokenyard.worker.ops.cpu.device import PlainCpuOps
from tokenyard.worker.ops.experts import ExpertWeights, Routing
from tokenyard.worker.ops.plain import attention
from tokenyard.worker.ops.plain.linear import round_to_fp8


@pytest.mark.parametrize("window", [1000, 21])
def test_attention_matches_torchs_own_however_it_is_cut_up(monkeypatch, window):
    for name, limit in {"_MAX_SEQUENCES": 2, "_MAX_ROWS": 20, "_MAX_KEYS": 24}.items():
        monkeypatch.setattr(attention, name, limit)
    torch.manual_seed(0)
    shape, sequences = AttentionShape(4, 2, 8), [torch.randn(length, 64) for length in (1, 16, 49, 50, 51, 150)]
    outputs = attend_in_steps(PlainCpuOps(torch.float64), shape, sequences, window, seed=0)
    for qkv, out in zip(sequences, outputs, strict=True):
        torch.testing.assert_close(out, reference.attention(qkv, shape, cos_sin_cache_for(150, 8), window))


def test_attention_with_sinks_a_scale_and_a_partial_rotary_embedding_matches_transformers():
    torch.manual_seed(0)
    qkv, sinks, cos_sin_cache = torch.randn(70, 64).double(), torch.randn(4), cos_sin_cache_for(70, 4)
    options = {"rotary_size": 4, "spoil": True, "scale": 0.7, "sinks": sinks}
    [out] = attend_in_steps(PlainCpuOps(torch.float64), AttentionShape(4, 2, 8), [qkv], 21, seed=0, **options)
    queries, keys, values = qkv.view(1, 70, 8, 8).transpose(1, 2).split([4, 2, 2], dim=1)
    queries, keys = glm.apply_rotary_pos_emb(queries, keys, *cos_sin_cache.repeat(1, 1, 2)[None].unbind(2))
    distance = torch.arange(70)[:, None] - torch.arange(70)
    mask = torch.where((distance >= 0) & (distance < 21), 0, -torch.inf)
    layer = SimpleNamespace(num_key_value_groups=2, sinks=sinks.double(), training=False)
    expected, _ = gpt_oss.eager_attention_forward(layer, queries, keys, values, mask, scaling=0.7)
    torch.testing.assert_close(out, expected.view(70, -1))


def randomized(module):
    torch.manual_seed(0)
    for tensor in module.requires_grad_(False).state_dict().values():
        tensor.normal_()
    return module


def test_gemmas_norm_and_activation_match_transformers():
    ops, norm, x = PlainCpuOps(torch.float32), randomized(Gemma3RMSNorm(8)), 3 * torch.randn(5, 8)
    torch.testing.assert_close(ops.rms_norm(x, 1 + norm.weight, norm.eps), norm(x))
    torch.testing.assert_close(ops.act_and_mul(x, "gelu_tanh"), ACT2FN["gelu_pytorch_tanh"](x[:, :4]) * x[:, 4:])


def test_activations_are_rounded_to_fp8_with_a_scale_for_each_token_and_block():
    x = torch.tensor([[448, 17, 2, -0.53], [0, 0, 7, 0.1]])
    expected = [[448, 16, 2, -120 / 224], [0, 0, 7, 6.5 / 64]]  # E4M3 has four significant bits
    torch.testing.assert_close(round_to_fp8(x, 2), torch.tensor(expected))


def test_gpt_oss_experts_match_transformers():
    config = GptOssConfig(hidden_size=8, intermediate_size=6, num_local_experts=5, num_experts_per_tok=2)
    config._experts_implementation = "eager"
    block, ops, x = randomized(gpt_oss.GptOssMLP(config)), PlainCpuOps(torch.float32), 3 * torch.randn(9, 8)
    theirs, gates_first = block.experts, [*range(0, 12, 2), *range(1, 12, 2)]

    def read(expert):
        gate_up, bias = theirs.gate_up_proj[expert].T[gates_first], theirs.gate_up_proj_bias[expert, gates_first]
        return ExpertWeights(gate_up, theirs.down_proj[expert].T, bias, theirs.down_proj_bias[expert])

    chosen = ops.router(block.router.weight, block.router.bias, Routing(2, renormalize=True))(x)
    by_rank = [ops.experts(held, read, "swiglu_oai")(x, *chosen) for held in (range(2), range(2, 5))]
    torch.testing.assert_close(sum(by_rank), block(x[None])[0][0], rtol=1e-4, atol=1e-4)


def test_experts_that_are_chosen_by_groups_match_transformers():
    sizes = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
    config = Glm4MoeConfig(hidden_size=8, moe_intermediate_size=6, routed_scaling_factor=2.5, **sizes)
    config._experts_implementation = "eager"
    block, ops, x = randomized(glm.Glm4MoeMoE(config)), PlainCpuOps(torch.float32), torch.randn(40, 8)
    bias, theirs = block.gate.e_score_correction_bias.abs_(), block.experts
    router = ops.router(block.gate.weight, None, Routing(3, True, "sigmoid", bias, torch.full([12], 2.5), 4, 2))
    experts = ops.experts(range(12), lambda at: ExpertWeights(theirs.gate_up_proj[at], theirs.down_proj[at]), "silu")
    expected = block(x[None])[0] - block.shared_experts(x)
    torch.testing.assert_close(experts(x, *router(x)), expected, rtol=1e-4, atol=1e-4)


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
