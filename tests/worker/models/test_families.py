"""Which configs run natively, and the other ways in which the families' checkpoints are written."""

import json

import pytest
import torch
from transformers import AutoConfig

from tests.worker.checkpoints import VARIANTS, edit_config, edit_tensors, make_checkpoint, reference_model
from tests.worker.models.test_layouts import assert_like_transformers, logprobs, start, warnings
from tokenyard.protocol.errors import SetupError
from tokenyard.worker.models.hf_config import read_hf_config
from tokenyard.worker.models.registry import unsupported_reason
from tokenyard.worker.models.tensor_parallel import TPGroup
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.config_check import check_generator, check_pooler
from tokenyard.worker.startup.loading import load

LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5], "long_factor": [9.0] * 6}
PARTIAL = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}


@pytest.mark.parametrize(
    ("model_type", "fields", "reason"),
    [
        ("gemma2", {}, "the model_type 'gemma2'"),
        ("llama", {"head_dim": 12, "rope_scaling": LONGROPE}, "the rope_type 'longrope'"),
        ("mixtral", {"hidden_act": "gelu"}, "the hidden_act 'gelu'"),
        ("qwen3_moe", {"partial_rotary_factor": 0.5}, "the partial_rotary_factor 0.5"),
        ("granite", {"residual_multiplier": 0}, "the residual_multiplier 0"),
        ("granitemoe", {"attention_multiplier": None}, "the attention_multiplier None"),
        ("glm4_moe", {"n_shared_experts": 0}, "the n_shared_experts 0"),
        ("gpt_oss", {"swiglu_limit": 10.0}, "the swiglu_limit 10.0"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "the swiglu_alpha 1.0"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "the hidden_activation 'gelu'"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "the attn_logit_softcapping 50.0"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "the use_bidirectional_attention True"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": PARTIAL}}, "the partial_rotary_factor 0.5"),
        ("gemma3_text", {"per_layer_config": {"1": {"head_dim": 8}}}, "a per_layer_config"),
        ("gemma3", {"text_config": {"final_logit_softcapping": 30.0}}, "the final_logit_softcapping 30.0"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "the is_causal False"),
        ("gemma4_text", {"vocab_size_per_layer_input": 7}, "the vocab_size_per_layer_input 7"),
        ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 8}}}, "a per_layer_config"),
        ("gemma4_text", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "a per_layer_config"),
        ("gemma4_text", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "a per_layer_config"),
        ("llava", {"text_config": {"model_type": "granite"}}, "the model_type 'granite' inside 'llava'"),
        ("qwen3_5", {"text_config": {"hidden_act": "gelu"}}, "the hidden_act 'gelu'"),
        ("qwen3_5_text", {"num_hidden_layers": 1}, "the layer_types ['linear_attention']"),
        ("qwen3_next", {"shared_expert_intermediate_size": 0}, "the shared_expert_intermediate_size 0"),
        ("qwen2_5_vl", {}, "the model_type 'qwen2_5_vl'"),
    ],
)
def test_arithmetic_that_is_not_implemented_takes_the_transformers_path(tmp_path, model_type, fields, reason):
    edit_config(tmp_path, model_type=model_type, **fields)
    assert unsupported_reason(read_hf_config(tmp_path)) == reason


@pytest.mark.parametrize("model_type", sorted({family for family, _ in VARIANTS.values()}))
def test_each_familys_default_config_runs_natively(model_type):
    assert unsupported_reason(AutoConfig.for_model(model_type)) is None


@pytest.mark.parametrize(
    "variant", ["granitemoe", "mixtral", "qwen3_moe", "glm4_moe", "gemma3", "mistral3", "qwen3_5_moe"]
)
def test_tensors_may_have_the_names_that_transformers_uses_in_memory(tmp_path, caplog, variant):
    published = make_checkpoint(tmp_path / "published", variant)
    reference_model(published).save_pretrained(tmp_path / "as in memory", save_original_format=False)
    assert logprobs(start(tmp_path / "as in memory")) == logprobs(start(published))
    assert not warnings(caplog)


def test_gemma3s_older_spelling_of_its_layer_types_and_rotary_embeddings(tmp_path):
    config = json.loads((make_checkpoint(tmp_path, "gemma3_text", seed=1) / "config.json").read_text())
    del config["rope_parameters"], config["layer_types"]
    config |= {"sliding_window_pattern": 2, "rope_theta": 500.0, "rope_local_base_freq": 50.0}
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}))
    assert_like_transformers(tmp_path)


@pytest.mark.parametrize(
    ("variant", "known", "unknown"),
    [
        ("glm4_moe", "model.layers.2.eh_proj.weight", "model.layers.3.eh_proj.weight"),
        ("gemma4_text", "model.layers.3.self_attn.k_proj.weight", "model.layers.3.self_attn.q_proj.bias"),
        ("gemma3", "vision_tower.extra.weight", "language_model.model.extra.weight"),
        ("gemma4", "model.audio_tower.extra.weight", "model.smell_tower.weight"),
        ("qwen3_5", "mtp.layers.0.mlp.up_proj.weight", "model.language_model.extra.weight"),
        ("qwen3_next", "mtp.fc.weight", "model.layers.0.linear_attn.conv1d.bias"),
    ],
)
def test_tensors_that_text_does_not_need_take_no_memory_and_get_no_warning(tmp_path, caplog, variant, known, unknown):
    def refusal():
        with pytest.raises(SetupError, match="weights need") as raised:
            load(EngineSettings(str(tmp_path), colocated_workers=10**9))
        return str(raised.value)

    expected, needed = logprobs(start(make_checkpoint(tmp_path, variant))), refusal()
    edit_tensors(tmp_path, lambda tensors: tensors | {known: torch.zeros(1024, 1024), unknown: torch.ones(1)})
    assert (logprobs(start(tmp_path)), refusal()) == (expected, needed)
    [warning] = warnings(caplog)
    assert unknown in warning and known not in warning


@pytest.mark.parametrize(
    ("variant", "changes", "complaint"),
    [
        ("mixtral", {"num_experts_per_tok": 6}, "sends a token to 6 of 5 experts"),
        ("mixtral", {"num_experts_per_tok": 0}, "sends a token to 0 of 5 experts"),
        ("glm4_moe", {"num_experts_per_tok": 7}, "sends a token to 7 of 6 experts"),
        ("glm4_moe", {"n_group": 5}, "chooses 2 of 5 equal groups of its 12 experts"),
        ("glm4_moe", {"topk_group": 5}, "chooses 5 of 4 equal groups"),
        ("qwen3_moe", {"moe_intermediate_size": 64}, r"experts.0.gate_proj.weight .* implies \(64, 64\)"),
        ("qwen3_next", {"linear_num_value_heads": 5}, "2 key heads of 16, 5 value heads of 24"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 0}, "a convolution of 0"),
        ("gemma4_text", {"num_kv_shared_layers": 4}, "leaves no full_attention layer with KV"),
        ("gemma4_text-experts", {"top_k_experts": None}, "enable_moe_block, but no top_k_experts"),
        ("gemma3", {"text_config": {"num_hidden_layers": 0}}, "num_hidden_layers is 0"),
    ],
)
def test_a_config_that_no_model_can_have_is_refused(tmp_path, variant, changes, complaint):
    edit_config(make_checkpoint(tmp_path, variant), **changes)
    with pytest.raises(SetupError, match=complaint):
        start(tmp_path)


@pytest.mark.parametrize("spelling", ["longrope", "su", "yarn"])
def test_longrope_runs_natively_up_to_its_original_context(tmp_path, caplog, spelling):
    """The config is laid out as Phi-4-mini's, whose window is longer than its context."""
    config = json.loads((make_checkpoint(tmp_path, "phi3", sliding_window=262_144) / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 1e4, "partial_rotary_factor": 0.75, "original_max_position_embeddings": 48}
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_scaling": LONGROPE | {"type": spelling}}))
    card = start(tmp_path).card
    assert card.shares_blocks and card.max_model_len == 48
    [warning] = warnings(caplog)
    assert "from 256 tokens to 48, since past that LongRoPE" in warning
    assert_like_transformers(tmp_path)
    with pytest.raises(SetupError, match="is 49, but the model allows at most 48"):
        start(tmp_path, max_model_len=49)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("gemma3", {"device": "cuda"}), ("gpt_oss", {"kernels": "torch"}), ("gemma2", {}), ("glm4", {"device": "cuda"})],
)
def test_float16_activations_are_refused_from_the_config_where_they_overflow(tmp_path, model_type, settings):
    edit_config(tmp_path, model_type=model_type)
    check_generator(EngineSettings(str(tmp_path), dtype="bfloat16", **settings), ranks=1)
    with pytest.raises(SetupError, match=f"{model_type}' overflow float16"):
        check_generator(EngineSettings(str(tmp_path), dtype="float16", **settings), ranks=1)


def test_the_cpus_kernels_may_hold_gemmas_weights_in_float16_but_an_embedder_may_not(tmp_path):
    edit_config(tmp_path, model_type="gemma3_text")
    check_generator(settings := EngineSettings(str(tmp_path), dtype="float16"), ranks=1)
    with pytest.raises(SetupError, match="overflow float16"):
        check_pooler(settings, "embed")


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("phi3", {"hidden_size": 5120, "num_attention_heads": 40, "num_key_value_heads": 10}),  # phi-4
        ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 10, "num_attention_heads": 40}),
    ],
)
def test_heads_that_ranks_cannot_divide_are_refused_from_the_config(tmp_path, model_type, fields):
    edit_config(tmp_path, model_type=model_type, **fields)
    check_generator(EngineSettings(str(tmp_path)), ranks=2)
    with pytest.raises(SetupError, match="10 KV heads cannot be divided evenly among 4 ranks"):
        check_generator(EngineSettings(str(tmp_path)), ranks=4)


def test_more_ranks_than_experts_are_refused(tmp_path):
    make_checkpoint(tmp_path, "mixtral", num_local_experts=2)
    with pytest.raises(SetupError, match="2 experts cannot be divided among 4 ranks"):
        load(EngineSettings(str(tmp_path)), TPGroup(0, 4))
