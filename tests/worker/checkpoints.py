"""Small random checkpoints, and what transformers makes of them."""

import copy
import json

import tokenizers
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

VOCAB_SIZE = 211
IMAGE_TOKEN = 205
DAMAGED = 77  # the token whose embedding `damage` makes NaN
SPECIAL = ["<|endoftext|>", "<|start|>", "<|end|>"]

_SMALL = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 90,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_YARN_ROPE = {"factor": 4.0, "original_max_position_embeddings": 64}
_WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
_ALTERNATING = ["full_attention", "sliding_attention"]

_EXPERTS = {"intermediate_size": 96, "moe_intermediate_size": 32, "num_experts_per_tok": 2}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
_DELTA_NET = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 4}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 24}
_THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_QWEN3_5 = _DELTA_NET | {"rope_parameters": _THREE_AXES}
_QWEN3_NEXT = _QWEN_EXPERTS | _DELTA_NET | {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": False}
_QWEN3_NEXT |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "attention_bias": True}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32, "v_head_dim": 16}
_LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
_DEEPSEEK = _EXPERTS | _LATENT | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_GROUPS = {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
_DEEPSEEK_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "mscale": 1.2, "mscale_all_dim": 0.7, **_YARN_ROPE}
_MAMBA2 = {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 16}
_QWEN_VISION = {"depth": 3, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 64}
_QWEN_VISION |= {"patch_size": 4, "num_position_embeddings": 25}
_KIMI_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.22,
    "logits_scaling": 0.7,
}
_GRANITE |= {"rms_norm_eps": 1e-2}  # large enough to show where a multiplier is folded into it
_MIXTURE = {"intermediate_size": 32, "num_local_experts": 5, "num_experts_per_tok": 2}
_QWEN3_MOE = _EXPERTS | {"num_experts": 4, "head_dim": 32, "norm_topk_prob": True}
_SOME_DENSE = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": False}
_GLM = _EXPERTS | {"n_routed_experts": 12, "num_experts_per_tok": 3, "routed_scaling_factor": 2.5, "head_dim": 32}
_GLM_GROUPS = {"n_group": 4, "topk_group": 2, "n_shared_experts": 2, "use_qk_norm": True, "attention_bias": True}
_GPT_OSS_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "truncate": False, **_YARN_ROPE}
_GPT_OSS = _MIXTURE | {"intermediate_size": 64, "head_dim": 32, "sliding_window": 20, "rope_parameters": _GPT_OSS_ROPE}
_GEMMA = {"head_dim": 32, "sliding_window": 20, "layer_types": _ALTERNATING[::-1], "rms_norm_eps": 1e-2}
_GEMMA3 = _GEMMA | {"query_pre_attn_scalar": 50, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
_GEMMA4 = _GEMMA | {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 5.0}
_SHARED_KV = {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_SHARED_KV |= {"layer_types": ["sliding_attention", *_ALTERNATING[::-1] * 2]}
_PER_LAYER_INPUTS = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB_SIZE}
_K_EQ_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_GEMMA4_MOE |= {"hidden_size_per_layer_input": 0}


def _with_vision(text, vision, **fields):
    return {"text_config": _SMALL | text, "vision_config": vision} | fields


VARIANTS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
    "llama-llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **_LLAMA3_ROPE}}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "llama-dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": 20, "head_dim": 24}),
    "ministral": ("ministral", {"sliding_window": 20, "head_dim": 24, "layer_types": _ALTERNATING}),
    "qwen2": ("qwen2", _WINDOW),
    "qwen2-yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, **_YARN_ROPE}}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "seed_oss": ("seed_oss", {"head_dim": 32, "mlp_bias": True}),
    "granite": ("granite", _GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granitemoe": ("granitemoe", _GRANITE | _MIXTURE | {"tie_word_embeddings": True}),
    "mixtral": ("mixtral", _MIXTURE | {"sliding_window": 20}),
    "qwen3_moe": ("qwen3_moe", _QWEN3_MOE),
    "qwen3_moe-some-dense": ("qwen3_moe", _QWEN3_MOE | _SOME_DENSE | _WINDOW | {"attention_bias": True}),
    "qwen3_5_text": ("qwen3_5_text", _QWEN3_5 | {"tie_word_embeddings": True, "intermediate_size": 96}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", _QWEN3_5 | _QWEN_EXPERTS),
    "qwen3_next": ("qwen3_next", _QWEN3_NEXT),
    "glm4_moe": ("glm4_moe", _GLM | _GLM_GROUPS),
    "glm4_moe-one-group": ("glm4_moe", _GLM | {"norm_topk_prob": False}),
    "deepseek_v3": ("deepseek_v3", _DEEPSEEK | _GROUPS | {"rope_parameters": _DEEPSEEK_ROPE, "rms_norm_eps": 1e-2}),
    "deepseek_v3-direct-queries": ("deepseek_v3", _DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False}),
    "glm4_moe_lite": ("glm4_moe_lite", _EXPERTS | _LATENT | {"n_routed_experts": 4, "v_head_dim": 24}),
    "youtu": ("youtu", _LATENT | {"attention_bias": True}),
    "phi3": ("phi3", {"pad_token_id": 0, "sliding_window": 20, "partial_rotary_factor": 0.75}),
    "gpt_oss": ("gpt_oss", _GPT_OSS),
    "gemma3_text": ("gemma3_text", _GEMMA3),
    "gemma4_text": ("gemma4_text", _GEMMA4 | _SHARED_KV | _PER_LAYER_INPUTS),
    "gemma4_text-experts": ("gemma4_text", _GEMMA4 | _K_EQ_V | _GEMMA4_MOE),
    "gemma4_unified_text": ("gemma4_unified_text", _GEMMA4 | _K_EQ_V | {"attention_bias": True}),
}
"""The variants that run natively. Each family has one under its own name."""

_VISION = _KIMI_VISION | {"image_size": 32, "patch_size": 16}
_SIGLIP = _KIMI_VISION | {"num_hidden_layers": 2, "intermediate_size": 24, "image_size": 48, "patch_size": 4}
_IDEFICS3 = _SIGLIP | {"image_size": 106}  # 26 patches and some spare pixels to a side
_QWEN3_VL = {"head_dim": 32, "rope_parameters": _THREE_AXES | {"mrope_section": [8, 5, 3]}}
_DEEPSTACK = _QWEN_VISION | {"deepstack_visual_indexes": [0, 1]}
_AUDIO = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "output_proj_dims": 16}
_GEMMA4_VISION = _KIMI_VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}
_PATCHES = {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 16, "output_proj_dims": 16}


def _nested(variant, vision=_VISION, **fields):
    family, text = VARIANTS[variant]
    return _with_vision(text | {"model_type": family, "tie_word_embeddings": "gemma" in family}, vision, **fields)


MULTIMODAL_VARIANTS = {
    "gemma3": ("gemma3", _nested("gemma3_text", _SIGLIP, mm_tokens_per_image=36, image_token_id=IMAGE_TOKEN)),
    "gemma4": ("gemma4", _nested("gemma4_text", _GEMMA4_VISION, audio_config=_AUDIO)),
    "gemma4_unified": ("gemma4_unified", _nested("gemma4_unified_text", _PATCHES, audio_config={})),
    "idefics3": ("idefics3", _nested("llama", _IDEFICS3, scale_factor=13, image_token_id=IMAGE_TOKEN)),
    "smolvlm": ("smolvlm", _nested("llama", _SIGLIP, scale_factor=4, image_token_id=IMAGE_TOKEN)),
    "llava": ("llava", _nested("llama")),
    "llava-mistral": ("llava", _nested("mistral")),
    "llava-qwen2": ("llava", _nested("qwen2")),
    "kimi_k25": (
        "kimi_k25",
        _nested("deepseek_v3", _KIMI_VISION, projection_hidden_size=16, tie_word_embeddings=False),
    ),
    "mistral3": ("mistral3", _nested("mistral", tie_word_embeddings=False)),
    "qwen3_5": ("qwen3_5", _nested("qwen3_5_text", _QWEN_VISION, image_token_id=IMAGE_TOKEN)),
    "qwen3_5_moe": ("qwen3_5_moe", _nested("qwen3_5_moe_text", _QWEN_VISION, image_token_id=IMAGE_TOKEN)),
    "qwen3_vl": (
        "qwen3_vl",
        _with_vision(_QWEN3_VL | {"model_type": "qwen3_vl_text"}, _DEEPSTACK, image_token_id=IMAGE_TOKEN),
    ),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        _with_vision(
            _QWEN3_VL | _EXPERTS | {"model_type": "qwen3_vl_moe_text", "num_experts": 4},
            _DEEPSTACK,
            image_token_id=IMAGE_TOKEN,
        ),
    ),
}
"""The variants that run natively for text, and have other parts too."""

TRANSFORMERS_VARIANTS = {
    "qwen3_next-gelu": ("qwen3_next", _QWEN_EXPERTS | _DELTA_NET | {"hidden_act": "gelu"}),
    "deepseek_v32": ("deepseek_v32", _DEEPSEEK | {"index_topk": 40, "index_head_dim": 16, "index_n_heads": 16}),
    "glm4": ("glm4", {"head_dim": 16, "pad_token_id": 0}),
    "nemotron_h": ("nemotron_h", _MAMBA2 | {"head_dim": 16, "layers_block_type": ["mamba", "attention", "mlp"]}),
    "gemma": ("gemma", {"head_dim": 16}),
    "gemma2": ("gemma2", {"head_dim": 16, "sliding_window": 20}),
    "phi": ("phi", {}),
    "mamba": ("mamba", {}),
    "llama-gelu": ("llama", {"hidden_act": "gelu"}),
}
"""The variants that run on the transformers backend."""


def make_checkpoint(folder, variant="llama", dtype=torch.float32, max_shard_size="1GB", seed=0, **overrides):
    """Saves a small model. Every weight is random, the norms and biases too, and large enough for a mistake to show."""
    family, fields = copy.deepcopy((VARIANTS | MULTIMODAL_VARIANTS | TRANSFORMERS_VARIANTS)[variant])
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **({} if "text_config" in fields else _SMALL) | fields | overrides)
    model = _auto_class(config).from_config(config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean="norm" in name or name.endswith("scale"), std=0.2)
        if name.endswith("A_log"):  # so that some heads of a recurrent layer remember for a thousand tokens
            parameter.data += torch.linspace(-7, 0, parameter.numel()).view_as(parameter)
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias")):
            torch.nn.init.normal_(buffer, mean=0.8, std=0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    ascii_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def make_encoder(folder, family="bert", pooling=None, layers=(), labels=None, **overrides):
    """An embedder with sentence-transformers' files in their older form or, given `labels`, a classifier."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **_SMALL | overrides, pad_token_id=0, num_labels=labels or 2)
    model = (AutoModelForSequenceClassification if labels else AutoModel).from_config(config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean="norm" in name.lower(), std=0.2)
    model.save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=ascii_tokenizer(), pad_token=SPECIAL[0]).save_pretrained(folder)
    if not labels:
        kinds = enumerate(["Transformer", "Pooling", *layers])
        modules = [
            {"name": str(n), "path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
            for n, kind in kinds
        ]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 64} | (pooling or {})))
    return folder


def ascii_tokenizer():
    """Three special tokens, and then one for each printable character. The model has more rows than that."""
    characters = ["Ġ", *map(chr, range(33, 127))]
    vocabulary = {piece: token for token, piece in enumerate([*SPECIAL, *characters])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def reference_model(folder):
    auto_class = _auto_class(AutoConfig.from_pretrained(folder))
    return auto_class.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def _auto_class(config):
    return AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM


def edit_config(folder, file="config.json", **changes):
    path = folder / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def edit_tensors(folder, change):
    """Rewrites a checkpoint's weights. `change` takes the tensors by name, and returns those to store."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path, {"format": "pt"})


def reference_logits(model, tokens):
    return model(torch.tensor([tokens])).logits[0]


def reference_choices(model, prompt, tokens):
    """The likeliest token in place of each of `tokens`, in one pass. Only the greedy tokens equal their own choices."""
    return reference_logits(model, prompt + tokens[:-1])[len(prompt) - 1 :].argmax(1).tolist()


def reference_greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(reference_logits(model, tokens)[-1].argmax().item())
    return tokens[len(prompt) :]


def damage(folder, tensor_name):
    def change(tensors):
        tensors[tensor_name][DAMAGED] = torch.nan
        return tensors

    edit_tensors(folder, change)
    return folder
