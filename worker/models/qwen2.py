"""Qwen2: Llama with biases on the queries, keys and values, and perhaps a sliding window in some layers."""

from .config import layer_window
from .decoder import Decoder
from .hf_config import HFConfig
from .layers.attention import Attention
from .layers.decoder_layer import DecoderLayer
from .layers.feed_forward import DenseFeedForward
from .layers.norm import RMSNorm
from .loader import Loader


def build(hf_config: HFConfig, loader: Loader) -> Decoder:
    def layer(index: int, prefix: str) -> DecoderLayer:
        window = layer_window(hf_config, index)
        return DecoderLayer(
            RMSNorm(loader, f"{prefix}input_layernorm."),
            Attention(loader, f"{prefix}self_attn.", index, qkv_bias=True, window=window),
            RMSNorm(loader, f"{prefix}post_attention_layernorm."),
            DenseFeedForward(loader, f"{prefix}mlp."),
        )

    return Decoder(loader, layer)
