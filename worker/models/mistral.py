"""Mistral and Ministral: Llama with no biases, and perhaps a sliding window."""

from collections.abc import Callable

from .config import layer_window
from .decoder import Decoder
from .hf_config import HFConfig
from .layers.attention import Attention
from .layers.decoder_layer import DecoderLayer
from .layers.feed_forward import DenseFeedForward
from .layers.norm import RMSNorm
from .loader import Loader


def build(hf_config: HFConfig, loader: Loader) -> Decoder:
    """`mistral`, which has the same window in every layer."""
    return _decoder(loader, lambda layer: hf_config.sliding_window)


def build_ministral(hf_config: HFConfig, loader: Loader) -> Decoder:
    """`ministral`, which has a window in only those layers that the config names."""
    return _decoder(loader, lambda layer: layer_window(hf_config, layer))


def _decoder(loader: Loader, window_of: Callable[[int], int | None]) -> Decoder:
    def layer(index: int, prefix: str) -> DecoderLayer:
        return DecoderLayer(
            RMSNorm(loader, f"{prefix}input_layernorm."),
            Attention(loader, f"{prefix}self_attn.", index, window=window_of(index)),
            RMSNorm(loader, f"{prefix}post_attention_layernorm."),
            DenseFeedForward(loader, f"{prefix}mlp."),
        )

    return Decoder(loader, layer)
