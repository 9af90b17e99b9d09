"""Qwen3 MoE: Qwen3 with experts in the layers that the config names, and the same window, if any, in every layer."""

from ..ops.experts import Routing
from . import expert_layouts
from .decoder import Decoder
from .hf_config import HFConfig
from .layers.attention import Attention
from .layers.decoder_layer import DecoderLayer
from .layers.experts import MixtureOfExperts
from .layers.feed_forward import DenseFeedForward
from .layers.norm import RMSNorm
from .loader import Loader


def build(hf_config: HFConfig, loader: Loader) -> Decoder:
    return _build(hf_config, loader, expert_layouts.QWEN, hf_config.norm_topk_prob)


def build_vl(hf_config: HFConfig, loader: Loader) -> Decoder:
    """Qwen3-VL's language model, which always renormalises its experts' weights."""
    return _build(hf_config, loader, expert_layouts.QWEN_VL, renormalize=True)


def is_dense(hf_config: HFConfig, layer: int) -> bool:
    """Whether a layer has a dense feed-forward in place of experts, here and in Qwen3-Next."""
    if not hf_config.num_experts or layer in hf_config.mlp_only_layers:
        return True
    return bool((layer + 1) % hf_config.decoder_sparse_step)


def _build(hf_config: HFConfig, loader: Loader, layouts: expert_layouts.Layouts, renormalize: bool) -> Decoder:
    def feed_forward(index: int, prefix: str) -> DenseFeedForward | MixtureOfExperts:
        experts, width = hf_config.num_experts, hf_config.moe_intermediate_size
        if is_dense(hf_config, index):
            return DenseFeedForward(loader, prefix)
        routing = Routing(hf_config.num_experts_per_tok, renormalize=renormalize)
        return MixtureOfExperts(loader, prefix, layouts, routing, experts=experts, width=width)

    def layer(index: int, prefix: str) -> DecoderLayer:
        bias, window = hf_config.attention_bias, hf_config.sliding_window
        return DecoderLayer(
            RMSNorm(loader, f"{prefix}input_layernorm."),
            Attention(
                loader, f"{prefix}self_attn.", index, qkv_bias=bias, output_bias=bias, qk_norm=True, window=window
            ),
            RMSNorm(loader, f"{prefix}post_attention_layernorm."),
            feed_forward(index, f"{prefix}mlp."),
        )

    return Decoder(loader, layer)
