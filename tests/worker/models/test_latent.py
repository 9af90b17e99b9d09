"""The families with latent attention: over long contexts, and as their checkpoints are published."""

import json
from functools import partial

import pytest
import torch

from tests.matrix import matrix
from tests.worker.checkpoints import edit_config, edit_tensors, make_checkpoint
from tests.worker.models.formats import writers
from tests.worker.models.formats.test_dense import assert_logprobs_of_twin, source_of
from tests.worker.models.test_layouts import logprobs, start, warnings
from tests.worker.models.test_models import assert_like_transformers
from tests.worker.requests import random_prompt
from tokenyard.protocol.errors import SetupError
from tokenyard.worker.models.tensor_parallel import TPGroup
from tokenyard.worker.ops.cpu.device import PlainCpuOps
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.config_check import check_generator
from tokenyard.worker.startup.loading import load

OTHERS = ["deepseek_v3-direct-queries", "glm4_moe_lite", "youtu"]
OWN_CODE = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
OWN_CODE_KEYS = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1}
BLOCK = 32


def is_matrix(name):
    return writers.is_projection(name) or name.endswith("_with_mqa.weight")


def fp8_blocks(matrices):
    """As DeepSeek stores it. The latent and its rotary key end in a partial block, which transformers cannot read."""
    stored, meant = {}, {}
    for name, weight in matrices.items():
        scales = torch.nn.functional.max_pool2d(weight.abs()[None], BLOCK, ceil_mode=True)[0] / 448
        spread = scales.kron(torch.ones(BLOCK, BLOCK))[: weight.shape[0], : weight.shape[1]]
        stored[name], stored[f"{name}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
        meant[name] = stored[name].float() * spread
    config = {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK], "scale_fmt": "ue8m0"}
    return stored, meant, config | {"quant_method": "fp8"}


def in_the_older_spelling(config):
    rope = config.pop("rope_parameters")
    for key in ("head_dim", "qk_head_dim", "rope_interleave"):
        del config[key]
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": {"type": rope.pop("rope_type")} | rope}
    return config | OWN_CODE_KEYS | {"auto_map": OWN_CODE}


@pytest.mark.parametrize("variant", matrix(["deepseek_v3", *OTHERS], quick=["deepseek_v3"]))
def test_the_logits_match_transformers_over_1500_tokens(tmp_path, make_engine, variant):
    folder = make_checkpoint(tmp_path, variant, max_position_embeddings=2048)
    assert_like_transformers(folder, make_engine(folder, max_num_batched_tokens=333), random_prompt(1500))


@pytest.mark.parametrize(("model_type", "further_layers"), [("deepseek_v3", 1), ("kimi_k2", 0)])
def test_a_checkpoint_in_fp8_blocks_is_read_as_it_is_published(
    tmp_path, make_engine, caplog, model_type, further_layers
):
    plain = make_checkpoint(tmp_path / "plain", "deepseek_v3")
    folder, twin = writers.quantize_checkpoint(plain, tmp_path, fp8_blocks, is_matrix)
    config = in_the_older_spelling(json.loads((folder / "config.json").read_text()))
    config |= {"model_type": model_type, "num_nextn_predict_layers": further_layers}
    (folder / "config.json").write_text(json.dumps(config))
    extras = ["model.layers.2.eh_proj.weight", "model.layers.2.shared_head.head.weight"] * further_layers
    extras += ["model.layers.0.self_attn.rotary_emb.inv_freq"]
    edit_tensors(folder, lambda tensors: tensors | {name: torch.ones(4, 4) for name in extras})
    engine = make_engine(folder)
    assert engine.card.shares_blocks and not warnings(caplog)
    assert_logprobs_of_twin(engine, twin)


def test_a_rank_whose_heads_begin_inside_a_block_gets_their_scales(tmp_path):
    plain = make_checkpoint(tmp_path / "plain", "deepseek_v3", qk_nope_head_dim=8, intermediate_size=128)
    quantized, twin = (
        source_of(folder).build(PlainCpuOps(torch.float32), TPGroup(1, 2)).mixers[0].kernels
        for folder in writers.quantize_checkpoint(plain, tmp_path, fp8_blocks, is_matrix)
    )
    assert torch.equal(quantized._to_keys, twin._to_keys) and torch.equal(quantized._to_values, twin._to_values)


def test_kimi_k25_is_read_with_its_experts_in_int4_and_without_its_tower(tmp_path, make_engine, caplog):
    int4 = partial(writers.compressed_tensors, schemes=[writers.scheme("W4A16", group_size=32)])
    plain = make_checkpoint(tmp_path / "plain", "kimi_k25")
    edit_tensors(plain, lambda old: {name.replace("model.blocks", "model.layers"): each for name, each in old.items()})
    folder, twin = writers.quantize_checkpoint(plain, tmp_path, int4, lambda name: ".experts." in name)
    config = json.loads((folder / "config.json").read_text())
    quantization = config.pop("quantization_config") | {"ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_exp.*"]}
    text = in_the_older_spelling(config["text_config"]) | {"model_type": "kimi_k2", "quantization_config": quantization}
    config |= {"text_config": text, "architectures": ["KimiK25ForConditionalGeneration"], "auto_map": OWN_CODE}
    (folder / "config.json").write_text(json.dumps(config))
    engine = make_engine(folder, kernels="torch")
    assert not warnings(caplog)
    assert_logprobs_of_twin(engine, twin)


def test_a_token_takes_only_its_latents_and_rotary_keys(tmp_path, make_engine):
    layers, latent, rotary, block, float32 = 2, 32, 8, 16, 4
    assert (
        make_engine(make_checkpoint(tmp_path, "deepseek_v3")).block_bytes
        == layers * (latent + rotary) * block * float32
    )


def test_the_kernels_hold_a_bfloat16_checkpoint_without_changing_it(tmp_path):
    halved, widened = (make_checkpoint(tmp_path / name, "deepseek_v3", torch.bfloat16) for name in "ab")
    edit_tensors(widened, lambda tensors: {name: each.float() for name, each in tensors.items()})
    assert logprobs(start(halved)) == logprobs(start(widened))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"scoring_func": "softmax"}, "has the scoring_func 'softmax', and only 'sigmoid' is implemented"),
        ({"topk_method": "greedy"}, "has the topk_method 'greedy'"),
        ({"moe_layer_freq": 2}, "has the moe_layer_freq 2"),
        ({"head_dim": 24}, "qk_rope_head_dim is 8, and its rotary embedding turns 24"),
        ({"kv_lora_rank": 16}, r"kv_a_proj_with_mqa.weight .* implies \(24, 64\)"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(tmp_path, changes, complaint):
    edit_config(make_checkpoint(tmp_path, "deepseek_v3"), **changes)
    with pytest.raises(SetupError, match=complaint):
        load(EngineSettings(str(tmp_path), kernels="torch"))


def test_heads_that_ranks_cannot_divide_are_refused_from_the_config(tmp_path):
    edit_config(tmp_path, model_type="glm4_moe_lite")
    check_generator(EngineSettings(str(tmp_path)), ranks=4)
    with pytest.raises(SetupError, match=r"20 attention heads .* among 8 ranks"):
        check_generator(EngineSettings(str(tmp_path)), ranks=8)
