"""The families that run natively, and the config values that send a checkpoint to the transformers backend instead."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..ops.experts import OAI_ALPHA, OAI_LIMIT
from . import (
    deepseek_v3,
    gemma3,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    granitemoe,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    seed_oss,
)
from .config import LAYER_TYPES, ROPE_TYPES, rope_tables
from .decoder import Decoder
from .hf_config import HFConfig
from .loader import Loader
from .tensor_parallel import TPGroup


class Family(NamedTuple):
    """How to build a model, and what its config may ask for."""

    build: Callable[[HFConfig, Loader], Decoder]
    needs: Mapping[str, Sequence[object]] = {"hidden_act": ["silu"]}  # the values that are implemented, by key
    positive: tuple[str, ...] = ()  # the keys whose value may be any number above zero
    rope_types: Sequence[str] = ROPE_TYPES
    partial_rotary: bool = False  # transformers' module heeds `partial_rotary_factor`
    layer_types: Sequence[str] = LAYER_TYPES
    by_layer_type: tuple[str, ...] = ()  # the keys that a `per_layer_config` may set
    unused: Callable[[HFConfig], list[str]] = lambda hf_config: []  # tensors to skip, after `ModelConfig.prefix`
    check: Callable[[HFConfig, TPGroup], None] = lambda hf_config, tp: None  # refuses sizes that only this family has


_GRANITE = ("attention_multiplier", "embedding_multiplier", "logits_scaling", "residual_multiplier")
_GELU: dict[str, Sequence[object]] = {"hidden_activation": ["gelu_pytorch_tanh"]}
_GEMMA3: dict[str, Sequence[object]] = {
    **_GELU,
    "attn_logit_softcapping": [None],
    "final_logit_softcapping": [None],
    "use_bidirectional_attention": [False, None],
}
_GEMMA4 = Family(gemma4.build, _GELU, by_layer_type=("head_dim", "num_key_value_heads"), unused=gemma4.unused)
_DEEPSEEK = Family(deepseek_v3.build, positive=deepseek_v3.SIZES + deepseek_v3.EXPERT_COUNTS, unused=deepseek_v3.unused)
_HYBRID = Family(
    qwen3_next.build,
    partial_rotary=True,
    layer_types=qwen3_next.LAYER_TYPES,
    unused=qwen3_next.unused,
    check=qwen3_next.check,
)

FAMILIES = {
    "deepseek_v3": _DEEPSEEK,
    "gemma3_text": Family(gemma3.build, _GEMMA3, positive=("query_pre_attn_scalar",)),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "glm4_moe": Family(glm4_moe.build, positive=("n_shared_experts",), partial_rotary=True, unused=glm4_moe.unused),
    "glm4_moe_lite": _DEEPSEEK._replace(build=deepseek_v3.build_glm),
    "gpt_oss": Family(gpt_oss.build, {"swiglu_alpha": [OAI_ALPHA], "swiglu_limit": [OAI_LIMIT]}),
    "granite": Family(granite.build, positive=_GRANITE),
    "granitemoe": Family(granitemoe.build, positive=(*_GRANITE, "num_local_experts", "num_experts_per_tok")),
    "llama": Family(llama.build),
    "ministral": Family(mistral.build_ministral),
    "mistral": Family(mistral.build),
    "mixtral": Family(mixtral.build),
    "phi3": Family(phi3.build, rope_types=["default", "longrope"], partial_rotary=True),
    "qwen2": Family(qwen2.build),
    "qwen3": Family(qwen3.build),
    "qwen3_5_moe_text": _HYBRID._replace(build=qwen3_5.build_moe, positive=("shared_expert_intermediate_size",)),
    "qwen3_5_text": _HYBRID._replace(build=qwen3_5.build),
    "qwen3_moe": Family(qwen3_moe.build, positive=("decoder_sparse_step",)),
    "qwen3_next": _HYBRID._replace(positive=("decoder_sparse_step", "shared_expert_intermediate_size")),
    "seed_oss": Family(seed_oss.build),
    "youtu": Family(deepseek_v3.build_dense, positive=deepseek_v3.SIZES),
}
"""By the `model_type` of the text model."""

TEXT_MODELS = FAMILIES | {
    "qwen3_vl_moe_text": Family(qwen3_moe.build_vl, positive=("decoder_sparse_step",)),
    "qwen3_vl_text": Family(qwen3.build),
}
"""`FAMILIES`, and the text models that come only inside a multimodal type."""

MULTIMODAL = {
    "gemma3": ["gemma3_text"],
    "gemma4": ["gemma4_text"],
    "gemma4_unified": ["gemma4_unified_text"],
    "idefics3": ["llama"],
    "kimi_k25": ["deepseek_v3"],
    "llava": ["llama", "mistral", "qwen2"],
    "mistral3": ["mistral"],
    "qwen3_5": ["qwen3_5_text"],
    "qwen3_5_moe": ["qwen3_5_moe_text"],
    "qwen3_vl": ["qwen3_vl_text"],
    "qwen3_vl_moe": ["qwen3_vl_moe_text"],
    "smolvlm": ["llama"],
}
"""The model types that, given only text, are just the model in their `text_config`, if it has one of these types."""


def build_model(hf_config: HFConfig, loader: Loader) -> Decoder:
    text = hf_config.get_text_config(decoder=True)
    return TEXT_MODELS[text.model_type].build(text, loader)


def check_sizes(hf_config: HFConfig, tp: TPGroup) -> None:
    """Raises `SetupError` if a family's own sizes are malformed, or cannot be divided among these ranks."""
    text = hf_config.get_text_config(decoder=True)
    TEXT_MODELS[text.model_type].check(text, tp)


def unsupported_reason(hf_config: HFConfig) -> str | None:
    """What keeps this model from running natively, as a phrase for a message, or None if nothing does."""
    text = hf_config.text_config if (nested_types := MULTIMODAL.get(hf_config.model_type)) else hf_config
    if nested_types and text.model_type not in nested_types:
        return f"the model_type {text.model_type!r} inside {hf_config.model_type!r}"
    if (family := (TEXT_MODELS if nested_types else FAMILIES).get(text.model_type)) is None:
        return f"the model_type {text.model_type!r}"
    if text.is_heterogeneous and not _differs_only_by_layer_type(text, family.by_layer_type):
        return "a per_layer_config"
    return next((f"the {key} {value!r}" for key, value, supported in _demands(text, family) if not supported), None)


def _demands(text: HFConfig, family: Family) -> Iterator[tuple[str, object, bool]]:
    """Yields (key, value, whether it is implemented) for each config value that changes the arithmetic."""
    for key, supported in family.needs.items():
        yield key, (value := getattr(text, key)), value in supported
    for key in family.positive:
        yield key, (value := getattr(text, key)), value is not None and value > 0
    for rope in rope_tables(text).values():
        yield "rope_type", (kind := rope.get("rope_type")), kind in family.rope_types
        factor = rope.get("partial_rotary_factor", 1)
        yield "partial_rotary_factor", factor, factor == 1 or family.partial_rotary or kind == "proportional"
    yield "is_causal", (is_causal := getattr(text, "is_causal", True)), bool(is_causal)
    for kind in (kinds := getattr(text, "layer_types", None) or []):
        yield "layer type", kind, kind in family.layer_types
    if "linear_attention" in kinds:  # a sequence needs one block table
        yield "layer_types", kinds, "full_attention" in kinds
    if getattr(text, "hidden_size_per_layer_input", 0):
        yield "vocab_size_per_layer_input", (size := text.vocab_size_per_layer_input), size == text.vocab_size


def _differs_only_by_layer_type(text: HFConfig, keys: tuple[str, ...]) -> bool:
    """Whether a `per_layer_config` sets only these keys, alike for all the layers of a type, and skips nothing."""
    layers = list(text.per_layer_config)
    if not keys or not text.per_layer_attributes <= set(keys) or any(layer.skip for layer in layers):
        return False
    kinds = zip(text.layer_types, layers, strict=True)
    return len({(kind, *(getattr(layer, key) for key in keys)) for kind, layer in kinds}) == len(set(text.layer_types))
