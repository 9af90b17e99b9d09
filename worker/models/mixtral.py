"""Mixtral: Mistral with experts in every layer, whose chosen weights are scaled to a sum of 1."""

from ..ops.experts import Routing
from . import expert_layouts
from .decoder import Decoder
from .hf_config import HFConfig
from .layers.attention import Attention
from .layers.decoder_layer import DecoderLayer
from .layers.experts import MixtureOfExperts
from .layers.norm import RMSNorm
from .loader import Loader


def build(hf_config: HFConfig, loader: Loader) -> Decoder:
    def layer(index: int, prefix: str) -> DecoderLayer:
        # transformers can also save the names that it uses in memory.
        block = "mlp" if f"{prefix}mlp.gate.weight" in loader.checkpoint else "block_sparse_moe"
        return DecoderLayer(
            RMSNorm(loader, f"{prefix}input_layernorm."),
            Attention(loader, f"{prefix}self_attn.", index, window=hf_config.sliding_window),
            RMSNorm(loader, f"{prefix}post_attention_layernorm."),
            MixtureOfExperts(
                loader,
                f"{prefix}{block}.",
                expert_layouts.MIXTRAL,
                Routing(hf_config.num_experts_per_tok, renormalize=True),
                experts=hf_config.num_local_experts,
                width=hf_config.intermediate_size,
            ),
        )

    return Decoder(loader, layer)
