"""Llama: pre-norm layers of attention and SwiGLU, with biases if the config asks for them."""

from .decoder import Decoder
from .hf_config import HFConfig
from .layers.attention import Attention
from .layers.decoder_layer import DecoderLayer
from .layers.feed_forward import DenseFeedForward
from .layers.norm import RMSNorm
from .loader import Loader


def build(hf_config: HFConfig, loader: Loader) -> Decoder:
    def layer(index: int, prefix: str) -> DecoderLayer:
        bias = hf_config.attention_bias
        return DecoderLayer(
            RMSNorm(loader, f"{prefix}input_layernorm."),
            Attention(loader, f"{prefix}self_attn.", index, qkv_bias=bias, output_bias=bias),
            RMSNorm(loader, f"{prefix}post_attention_layernorm."),
            DenseFeedForward(loader, f"{prefix}mlp.", bias=hf_config.mlp_bias),
        )

    return Decoder(loader, layer)
