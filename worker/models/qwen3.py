"""Qwen3: Llama with an RMS norm on each query and key head, and perhaps a sliding window in some layers."""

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
        bias = hf_config.attention_bias
        window = layer_window(hf_config, index) if hf_config.model_type == "qwen3" else None  # Qwen3-VL has none
        return DecoderLayer(
            RMSNorm(loader, f"{prefix}input_layernorm."),
            Attention(
                loader, f"{prefix}self_attn.", index, qkv_bias=bias, output_bias=bias, qk_norm=True, window=window
            ),
            RMSNorm(loader, f"{prefix}post_attention_layernorm."),
            DenseFeedForward(loader, f"{prefix}mlp."),
        )

    return Decoder(loader, layer)
