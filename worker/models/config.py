"""The sizes and the rotary embedding that every native family has, read from `config.json`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import torch
from msgspec import Meta, Struct, ValidationError, convert
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...protocol.errors import SetupError
from ..hf_overrides import config_origin
from .hf_config import HFConfig, read_hf_config

# `dynamic` scaling begins only past the trained context, which is never exceeded here.
ROPE_TYPES = ["default", "dynamic", "linear", "llama3", "yarn"]
LAYER_TYPES = ["full_attention", "sliding_attention"]


class _Rope(Struct):
    """The rotary parameters that are checked here, since transformers only warns of a wrong value."""

    rope_theta: Annotated[float, Meta(gt=0)]
    factor: Annotated[float, Meta(gt=0)] | None = None


class ModelConfig(Struct, frozen=True):
    """The sizes of a whole model, before any division among ranks."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    max_positions: int
    tied: bool  # the embedding is also the output layer
    inv_freq: list[float]  # the rotary embedding's frequencies, in radians a position
    rope_scale: float  # multiplies its cosines and sines

    def cos_sin_cache(self, positions: int) -> Tensor:
        """The rotary embedding's cosines and sines: [positions, 2, head_size / 2]."""
        angles = torch.outer(torch.arange(positions).float(), torch.tensor(self.inv_freq)).double()
        return (torch.stack([angles.cos(), angles.sin()], dim=1) * self.rope_scale).float()


def layer_window(hf_config: HFConfig, layer: int) -> int | None:
    """A layer's sliding window, or None if it has full attention, in a family whose config has `layer_types`."""
    return hf_config.sliding_window if hf_config.layer_types[layer] == "sliding_attention" else None


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelConfig:
    """Reads the config of a model for which `registry.unsupported_reason` gives None."""
    hf_config = read_hf_config(folder, overrides)
    head_size = getattr(hf_config, "head_dim", None) or hf_config.hidden_size // hf_config.num_attention_heads
    try:
        inv_freq, rope_scale = _rope(hf_config, head_size)
    except (ArithmeticError, TypeError, ValidationError) as error:
        raise SetupError(f"{config_origin(folder, overrides)} has malformed rope_parameters: {error}.") from error
    return ModelConfig(
        vocab_size=hf_config.vocab_size,
        hidden_size=hf_config.hidden_size,
        intermediate_size=hf_config.intermediate_size,
        layers=hf_config.num_hidden_layers,
        heads=hf_config.num_attention_heads,
        kv_heads=hf_config.num_key_value_heads,
        head_size=head_size,
        norm_eps=hf_config.rms_norm_eps,
        max_positions=_max_positions(hf_config),
        tied=hf_config.tie_word_embeddings,
        inv_freq=inv_freq.tolist(),
        rope_scale=rope_scale,
    )


def _rope(hf_config: HFConfig, head_size: int) -> tuple[Tensor, float]:
    """The rotary embedding's frequencies, and the scale of its cosines and sines."""
    rope = hf_config.rope_parameters
    theta = convert(rope, _Rope).rope_theta
    if rope["rope_type"] in ("default", "dynamic"):
        return 1 / theta ** (torch.arange(0, head_size, 2).float() / head_size), 1.0
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](hf_config)


def _max_positions(hf_config: HFConfig) -> int:
    """The model's longest context, as YaRN stretches it.

    Qwen's model cards have users add YaRN and leave `max_position_embeddings` as it was.
    """
    rope = hf_config.rope_parameters
    stretched = rope["rope_type"] == "yarn" and rope["original_max_position_embeddings"] * (rope["factor"] or 1)
    return int(max(hf_config.max_position_embeddings, stretched))
