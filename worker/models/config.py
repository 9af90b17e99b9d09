"""Which checkpoints our own decoder runs, and the shape that it takes for each."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
from msgspec import Meta, Struct, ValidationError, convert
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...protocol.errors import SetupError
from .hf_config import HFConfig, read_hf_config


class Traits(Struct, frozen=True):
    """All that sets one family apart from another."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    windows: list[int | None] = []  # for each layer, if any has a sliding window


def _windows_by_layer(config: Any) -> list[int | None]:
    return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]


FAMILIES: dict[str, Callable[[Any], Traits]] = {
    "llama": lambda c: Traits(qkv_bias=c.attention_bias, output_bias=c.attention_bias, mlp_bias=c.mlp_bias),
    "mistral": lambda c: Traits(windows=[c.sliding_window] * c.num_hidden_layers),
    "ministral": lambda c: Traits(windows=_windows_by_layer(c)),
    "qwen2": lambda c: Traits(qkv_bias=True, windows=_windows_by_layer(c)),
    "qwen3": lambda c: Traits(c.attention_bias, c.attention_bias, head_norms=True, windows=_windows_by_layer(c)),
}

# `dynamic` scaling begins only past the trained context, which is never exceeded here.
ROPE_TYPES = ["default", "dynamic", "linear", "llama3", "yarn"]
_LAYER_TYPES = ["full_attention", "sliding_attention"]


class _Rope(Struct):
    """transformers only warns of a wrong value here."""

    rope_theta: Annotated[float, Meta(gt=0)]
    factor: Annotated[float, Meta(gt=0)] | None = None


class ModelConfig(Struct, frozen=True):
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
    traits: Traits
    frequencies: list[float]  # of the rotations, in radians a position
    rotation_scale: float

    def window(self, layer: int) -> int:
        return (self.traits.windows and self.traits.windows[layer]) or self.max_positions

    def rotations(self, positions: int) -> Tensor:
        """[positions, 2, head_size / 2]: cosines and sines."""
        angles = torch.outer(torch.arange(positions).float(), torch.tensor(self.frequencies)).double()
        return (torch.stack([angles.cos(), angles.sin()], dim=1) * self.rotation_scale).float()


def unsupported_reason(architecture: HFConfig) -> str | None:
    """What keeps the decoder from running this model, if anything does."""
    if architecture.model_type not in FAMILIES:
        return f"the model_type {architecture.model_type!r}"
    if architecture.is_heterogeneous:
        return "a per_layer_config"
    rope = architecture.rope_parameters
    needs: list[tuple[str, object, Sequence[object]]] = [
        ("hidden_act", architecture.hidden_act, ["silu"]),
        ("rope_type", rope.get("rope_type"), ROPE_TYPES),
        ("partial_rotary_factor", rope.get("partial_rotary_factor", 1), [1]),
        ("is_causal", getattr(architecture, "is_causal", True), [True]),
        *(("layer type", kind, _LAYER_TYPES) for kind in getattr(architecture, "layer_types", None) or []),
    ]
    for key, value, supported in needs:
        if value not in supported:
            return f"the {key} {value!r}"
    return None


def read_config(folder: Path) -> ModelConfig:
    """For a model with no `unsupported_reason`."""
    config = read_hf_config(folder)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    try:
        frequencies, rotation_scale = _rope(config, head_size)
    except (ArithmeticError, TypeError, ValidationError) as error:
        raise SetupError(f"{folder / 'config.json'} has malformed rope_parameters: {error}.") from error
    return ModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        norm_eps=config.rms_norm_eps,
        max_positions=_max_positions(config),
        tied=config.tie_word_embeddings,
        traits=FAMILIES[config.model_type](config),
        frequencies=frequencies.tolist(),
        rotation_scale=rotation_scale,
    )


def _rope(config: Any, head_size: int) -> tuple[Tensor, float]:
    rope = config.rope_parameters
    theta = convert(rope, _Rope).rope_theta
    if rope["rope_type"] in ("default", "dynamic"):
        return 1 / theta ** (torch.arange(0, head_size, 2).float() / head_size), 1.0
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)


def _max_positions(config: Any) -> int:
    """Qwen's model cards have users add YaRN and leave `max_position_embeddings` as it was."""
    rope = config.rope_parameters
    stretched = rope["rope_type"] == "yarn" and rope["original_max_position_embeddings"] * (rope["factor"] or 1)
    return int(max(config.max_position_embeddings, stretched))
