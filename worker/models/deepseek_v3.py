"""DeepSeek-V3 and its kin: latent attention, a few dense layers, and then experts that are chosen as GLM-4.5's are."""

import math
from collections.abc import Callable

from ...protocol.errors import SetupError
from ..ops.latent import LatentShape
from .decoder import Decoder
from .glm4_moe import grouped_experts
from .hf_config import HFConfig
from .layers.decoder_layer import DecoderLayer
from .layers.feed_forward import DenseFeedForward
from .layers.latent_attention import LatentAttention
from .layers.norm import RMSNorm
from .loader import Loader

SIZES = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
EXPERT_COUNTS = ("n_shared_experts", "n_group", "topk_group", "num_experts_per_tok")

# Only the code that comes with a checkpoint reads these. transformers computes as if they had these values.
_ASSUMED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def build(hf_config: HFConfig, loader: Loader) -> Decoder:
    return _decoder(hf_config, loader, lambda layer: layer >= (hf_config.first_k_dense_replace or 0))


def build_glm(hf_config: HFConfig, loader: Loader) -> Decoder:
    """`glm4_moe_lite`, which lists the layers that have experts."""
    kinds = hf_config.mlp_layer_types
    return _decoder(hf_config, loader, lambda layer: kinds[layer] == "sparse")


def build_dense(hf_config: HFConfig, loader: Loader) -> Decoder:
    """`youtu`, which has no experts."""
    return _decoder(hf_config, loader, lambda layer: False)


def unused(hf_config: HFConfig) -> list[str]:
    """The layers after the last, which predict further tokens."""
    count = getattr(hf_config, "num_nextn_predict_layers", 1)
    return [f"layers.{hf_config.num_hidden_layers + extra}." for extra in range(count or 0)]


def _decoder(hf_config: HFConfig, loader: Loader, has_experts: Callable[[int], bool]) -> Decoder:
    for key, assumed in _ASSUMED.items():
        if (value := getattr(hf_config, key, assumed)) != assumed:
            raise SetupError(
                f"config.json has the {key} {value!r}, and only {assumed!r} is implemented. Code that comes with a "
                "model is never run, so use another checkpoint."
            )
    latent, plain, rotary, value = (getattr(hf_config, key) for key in SIZES)
    shape = LatentShape(loader.config.heads, latent, plain, rotary, value, bool(hf_config.rope_interleave))
    options = {"query_rank": hf_config.q_lora_rank, "bias": hf_config.attention_bias}
    scale = _yarn_multiplier(hf_config) ** 2 / math.sqrt(shape.query_size)

    def layer(index: int, prefix: str) -> DecoderLayer:
        mlp = f"{prefix}mlp."
        return DecoderLayer(
            RMSNorm(loader, f"{prefix}input_layernorm."),
            LatentAttention(loader, f"{prefix}self_attn.", index, shape, **options, scale=scale),
            RMSNorm(loader, f"{prefix}post_attention_layernorm."),
            grouped_experts(hf_config, loader, mlp) if has_experts(index) else DenseFeedForward(loader, mlp),
        )

    return Decoder(loader, layer)


def _yarn_multiplier(hf_config: HFConfig) -> float:
    """What YaRN multiplies whole queries and keys by, on top of what it does to their rotary parts."""
    rope = hf_config.rope_parameters
    if rope["rope_type"] == "default" or not (slope := rope.get("mscale_all_dim")):
        return 1.0
    return 1 + 0.1 * float(slope) * math.log(max(rope.get("factor") or 1, 1))
