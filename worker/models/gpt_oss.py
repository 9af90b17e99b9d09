"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a clamped SwiGLU."""

from ..ops.experts import Routing
from . import expert_layouts
from .config import layer_window
from .decoder import Decoder
from .hf_config import HFConfig
from .layers.attention import Attention
from .layers.decoder_layer import DecoderLayer
from .layers.experts import MixtureOfExperts
from .layers.norm import RMSNorm
from .loader import Loader


def build(hf_config: HFConfig, loader: Loader) -> Decoder:
    def layer(index: int, prefix: str) -> DecoderLayer:
        bias, window = hf_config.attention_bias, layer_window(hf_config, index)
        return DecoderLayer(
            RMSNorm(loader, f"{prefix}input_layernorm."),
            Attention(loader, f"{prefix}self_attn.", index, qkv_bias=bias, output_bias=bias, window=window, sinks=True),
            RMSNorm(loader, f"{prefix}post_attention_layernorm."),
            MixtureOfExperts(
                loader,
                f"{prefix}mlp.",
                expert_layouts.GPT_OSS,
                Routing(hf_config.num_experts_per_tok, renormalize=True),
                experts=hf_config.num_local_experts,
                width=hf_config.intermediate_size,
                router="router",
                router_bias=True,
                activation="swiglu_oai",
            ),
        )

    return Decoder(loader, layer)
