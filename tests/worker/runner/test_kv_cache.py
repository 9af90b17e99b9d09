"""The pool takes what an architecture needs and no more, for two models whose sizes are worked out by hand."""

import torch

from tests.worker.checkpoints import make_checkpoint
from tokenyard.worker.models.checkpoint import Checkpoint
from tokenyard.worker.models.tensor_parallel import TPGroup
from tokenyard.worker.ops.cpu.device import PlainCpuOps
from tokenyard.worker.runner.kv_cache import KVCache, wire_bytes
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.model_source import ModelSource

# The real models' layers and heads, around a hidden state so narrow that the weights are small.
NARROW = {"hidden_size": 8, "intermediate_size": 8}
QWEN3_5_27B = {
    "num_hidden_layers": 64,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
DEEPSEEK_V3 = {"num_hidden_layers": 61, "first_k_dense_replace": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}


def build(folder, ranks):
    source = ModelSource.read(EngineSettings(str(folder)), Checkpoint(folder))
    return source.build(PlainCpuOps(torch.bfloat16), TPGroup(0, ranks))


def pool_bytes(model, blocks, slots):
    """The memory of the tensors that the layers are given."""
    cache = KVCache(model, [blocks], slots)
    storages = [tensor.untyped_storage() for layer in [*cache.layers, *cache.states.values()] for tensor in layer]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def test_qwen3_5_27b_takes_64_kib_for_a_token_and_147_mib_for_a_state(tmp_path):
    token_bytes = 16 * 2 * 4 * 256 * 2  # layers, keys and values, heads, a head's size, bfloat16
    matrices = 48 * 48 * 128 * 128 * 4  # layers, value heads, a matrix, float32
    inputs = 48 * 3 * (16 + 16 + 48) * 128 * 2  # layers, the convolution's last inputs, heads of q, k and v, bfloat16
    assert (token_bytes, matrices, matrices + inputs) == (64 << 10, 144 << 20, 153_944_064)
    folder = make_checkpoint(tmp_path, "qwen3_5_text", **NARROW, **QWEN3_5_27B)
    for ranks in (1, 4):
        model = build(folder, ranks)
        assert pool_bytes(model, blocks=5, slots=2) * ranks == 5 * 16 * token_bytes + 2 * (matrices + inputs)
        assert wire_bytes(model) == (16 * token_bytes, matrices + inputs)


def test_deepseek_v3_takes_69_kib_for_a_token_on_every_rank(tmp_path):
    token_bytes = 61 * (512 + 64) * 2  # layers, the latent and the rotary key, bfloat16
    assert token_bytes == 70_272
    folder = make_checkpoint(tmp_path, "deepseek_v3", **NARROW, **DEEPSEEK_V3)
    for ranks in (1, 4):
        model = build(folder, ranks)
        assert pool_bytes(model, blocks=5, slots=0) == 5 * 16 * token_bytes
        assert wire_bytes(model) == (16 * token_bytes,)
