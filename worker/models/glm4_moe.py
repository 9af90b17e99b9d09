"""GLM-4.5: a few dense layers, and then experts that are chosen by groups, beside a shared one. Rotary is partial."""

import torch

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
    def layer(index: int, prefix: str) -> DecoderLayer:
        bias, is_dense = hf_config.attention_bias, index < hf_config.first_k_dense_replace
        return DecoderLayer(
            RMSNorm(loader, f"{prefix}input_layernorm."),
            Attention(loader, f"{prefix}self_attn.", index, qkv_bias=bias, qk_norm=hf_config.use_qk_norm),
            RMSNorm(loader, f"{prefix}post_attention_layernorm."),
            DenseFeedForward(loader, f"{prefix}mlp.")
            if is_dense
            else grouped_experts(hf_config, loader, f"{prefix}mlp."),
        )

    return Decoder(loader, layer)


def grouped_experts(hf_config: HFConfig, loader: Loader, prefix: str) -> MixtureOfExperts:
    """The experts of a layer, here and in DeepSeek-V3."""
    experts, width = hf_config.n_routed_experts, hf_config.moe_intermediate_size
    routing = Routing(
        hf_config.num_experts_per_tok,
        renormalize=bool(hf_config.norm_topk_prob),
        scoring="sigmoid",
        score_bias=loader.checkpoint.read(f"{prefix}gate.e_score_correction_bias", (experts,)),
        expert_scales=torch.full([experts], float(hf_config.routed_scaling_factor)),
        groups=hf_config.n_group,
        top_groups=hf_config.topk_group,
    )
    shared = DenseFeedForward(loader, f"{prefix}shared_experts.", width=width * hf_config.n_shared_experts)
    return MixtureOfExperts(loader, prefix, expert_layouts.QWEN, routing, experts=experts, width=width, shared=shared)


def unused(hf_config: HFConfig) -> list[str]:
    """The layers after the last, which predict further tokens."""
    return [f"layers.{hf_config.num_hidden_layers + extra}." for extra in range(hf_config.num_mtp_layers)]
