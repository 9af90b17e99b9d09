"""Granite: Llama with a multiplier on the embedding, the attention scores, each branch's output and the logits."""

from collections.abc import Callable

from .decoder import Decoder
from .hf_config import HFConfig
from .layers.attention import Attention
from .layers.decoder_layer import DecoderLayer, FeedForward
from .layers.feed_forward import DenseFeedForward
from .layers.norm import RMSNorm
from .loader import Loader


def build(hf_config: HFConfig, loader: Loader) -> Decoder:
    return decoder(hf_config, loader, lambda prefix: DenseFeedForward(loader, f"{prefix}mlp.", bias=hf_config.mlp_bias))


def decoder(hf_config: HFConfig, loader: Loader, feed_forward: Callable[[str], FeedForward]) -> Decoder:
    """Granite with the feed-forward that this function makes from each layer's prefix.

    A layer is h += m * f(norm(h)). The residual here holds h / m, whose norm is h's if eps is divided by m * m. That
    makes the layer a plain one, with no multiplications between its kernels.
    """
    m, bias = hf_config.residual_multiplier, hf_config.attention_bias
    eps, scale = loader.config.norm_eps / m**2, hf_config.attention_multiplier

    def layer(index: int, prefix: str) -> DecoderLayer:
        return DecoderLayer(
            RMSNorm(loader, f"{prefix}input_layernorm.", eps=eps),
            Attention(loader, f"{prefix}self_attn.", index, qkv_bias=bias, output_bias=bias, scale=scale),
            RMSNorm(loader, f"{prefix}post_attention_layernorm.", eps=eps),
            feed_forward(prefix),
        )

    norm = RMSNorm(loader, f"{loader.config.prefix}norm.", eps=eps, scale=1 / hf_config.logits_scaling)
    return Decoder(loader, layer, embedding_scale=hf_config.embedding_multiplier / m, norm=norm)
