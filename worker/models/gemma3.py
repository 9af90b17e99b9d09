"""Gemma 3: a norm before and after each branch, GeGLU, and a window in most layers. Norms multiply by 1 + weight."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .batch import ForwardBatch
from .config import layer_window
from .decoder import Decoder
from .hf_config import HFConfig
from .layers.attention import Attention
from .layers.feed_forward import DenseFeedForward
from .layers.norm import RMSNorm
from .loader import Loader


@dataclass(frozen=True, slots=True)
class _Layer:
    """h += norm(mixer(norm(h))), and then h += norm(feed_forward(norm(h)))."""

    mixer_norm: RMSNorm
    mixer: Attention
    post_mixer_norm: RMSNorm
    feed_forward_norm: RMSNorm
    feed_forward: DenseFeedForward
    post_feed_forward_norm: RMSNorm

    def __call__(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        x = self.post_mixer_norm(self.mixer(self.mixer_norm(x, residual), batch))
        return self.post_feed_forward_norm(self.feed_forward(self.feed_forward_norm(x, residual), batch))


def build(hf_config: HFConfig, loader: Loader) -> Decoder:
    def layer(index: int, prefix: str) -> _Layer:
        return _Layer(
            RMSNorm(loader, f"{prefix}input_layernorm.", offset=1),
            Attention(
                loader,
                f"{prefix}self_attn.",
                index,
                qkv_bias=hf_config.attention_bias,
                output_bias=hf_config.attention_bias,
                qk_norm=True,
                norm_offset=1,
                window=layer_window(hf_config, index),
                scale=hf_config.query_pre_attn_scalar**-0.5,
            ),
            RMSNorm(loader, f"{prefix}post_attention_layernorm.", offset=1),
            RMSNorm(loader, f"{prefix}pre_feedforward_layernorm.", offset=1),
            DenseFeedForward(loader, f"{prefix}mlp.", activation="gelu_tanh"),
            RMSNorm(loader, f"{prefix}post_feedforward_layernorm.", offset=1),
        )

    norm = RMSNorm(loader, f"{loader.config.prefix}norm.", offset=1)
    return Decoder(loader, layer, embedding_scale=embedding_scale(loader, hf_config.hidden_size), norm=norm)


def embedding_scale(loader: Loader, width: int) -> float:
    """sqrt(width), which Gemma rounds to the activations' type."""
    return torch.tensor(width**0.5, dtype=loader.ops.dtype).item()
