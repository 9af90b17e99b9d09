"""The sizes and the rotary embedding that every native family has, read from `config.json`."""

import copy
from typing import Annotated, Any

import torch
from msgspec import Meta, Struct, ValidationError, convert, structs
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...protocol.errors import SetupError
from .hf_config import HFConfig

# `dynamic` scaling begins only past the trained context, which is never exceeded here.
ROPE_TYPES = ["default", "dynamic", "linear", "llama3", "proportional", "yarn"]
LAYER_TYPES = ["full_attention", "sliding_attention"]

_POSITIONS_AT_ONCE = 1024  # a whole rotary table in float64 would take gigabytes


class _Rope(Struct):
    """The rotary parameters that are checked here, since transformers only warns of a wrong value."""

    rope_theta: Annotated[float, Meta(gt=0)]
    factor: Annotated[float, Meta(gt=0)] | None = None
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1


class Rotary(Struct, frozen=True):
    """A rotary embedding. It turns as many pairs of a head's numbers as it has frequencies, and leaves the rest."""

    inv_freq: tuple[float, ...]  # in radians a position
    scale: float  # multiplies the cosines and sines

    def cos_sin_cache(self, positions: int) -> Tensor:
        """[positions, 2, frequencies]"""
        cache = torch.empty(positions, 2, len(self.inv_freq))
        for piece in torch.split(torch.arange(positions), _POSITIONS_AT_ONCE):
            angles = torch.outer(piece.float(), torch.tensor(self.inv_freq)).double()
            cache[piece] = (torch.stack([angles.cos(), angles.sin()], dim=1) * self.scale).float()
        return cache


class ImageSpec(Struct, frozen=True):
    """What images ask of a language model, beyond their tokens' embeddings."""

    deepstack_layers: int = 0  # after each of this many first layers, the tower adds to the image rows again
    bidirectional_tokens: int = 0  # if an image's tokens attend to each other both ways, how many it has
    rotary_axes: tuple[int, ...] = ()  # if a token has three rotary positions, the one that each frequency takes


class ModelConfig(Struct, frozen=True):
    """The sizes of a whole text model, before any division among ranks."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int  # 0 in a family that has only experts
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    max_positions: int
    tied: bool  # the embedding is also the output layer
    rotary: Rotary
    prefix: str = "model."  # of the names of all the tensors but the output layer
    head_name: str = "lm_head"
    layers_name: str = "layers"
    images: ImageSpec | None = None  # None if the model is served without a vision tower
    by_layer: tuple["ModelConfig", ...] = ()  # only where the layer types differ; the fields above are the first's

    def of_layer(self, layer: int) -> "ModelConfig":
        """The config that has this layer's heads and rotary embedding."""
        return self.by_layer[layer] if self.by_layer else self


def layer_window(hf_config: HFConfig, layer: int) -> int | None:
    """A layer's sliding window, or None if it has full attention, in a family whose config has `layer_types`."""
    return hf_config.sliding_window if hf_config.layer_types[layer] == "sliding_attention" else None


def rope_tables(hf_config: HFConfig) -> dict[str | None, dict[str, Any]]:
    """The rotary parameters of each layer type in use or, under None, those of the whole model."""
    rope = hf_config.rope_parameters
    if not any(kind in rope for kind in LAYER_TYPES):
        return {None: rope}
    return {kind: rope.get(kind) or {} for kind in getattr(hf_config, "layer_types", None) or [None]}


def model_config(hf_config: HFConfig, origin: str) -> ModelConfig:
    """The sizes of a model for which `registry.unsupported_reason` gives None. `origin` names the config in errors."""
    text = copy.deepcopy(hf_config.get_text_config(decoder=True))  # transformers' rotary functions write to it
    try:
        by_type = {kind: _of_layer_type(text, kind) for kind in rope_tables(text)}
    except (ArithmeticError, TypeError, ValidationError) as error:
        raise SetupError(f"{origin} has malformed rope_parameters: {error}.") from error
    if None in by_type:
        return by_type[None]
    by_layer = tuple(by_type[kind] for kind in text.layer_types)
    return structs.replace(by_layer[0], by_layer=by_layer, max_positions=max(each.max_positions for each in by_layer))


def _of_layer_type(text: HFConfig, kind: str | None) -> ModelConfig:
    hf_config, rope = text.per_layer_config[kind] if kind else text, rope_tables(text)[kind]
    head_size = getattr(hf_config, "head_dim", None) or hf_config.hidden_size // hf_config.num_attention_heads
    checked = convert(rope, _Rope)
    if rope["rope_type"] in ("default", "dynamic"):
        size = int(head_size * checked.partial_rotary_factor)
        inv_freq, scale = 1 / checked.rope_theta ** (torch.arange(0, size, 2).float() / size), 1.0
    else:  # this gives LongRoPE its short factors, and `sizing.rotary_context` ends the context where they end
        inv_freq, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](hf_config, layer_type=kind)
    # Qwen's model cards have users add YaRN, and leave `max_position_embeddings` as it was.
    stretched = rope["rope_type"] == "yarn" and rope["original_max_position_embeddings"] * (rope["factor"] or 1)
    return ModelConfig(
        vocab_size=hf_config.vocab_size,
        hidden_size=hf_config.hidden_size,
        intermediate_size=getattr(hf_config, "intermediate_size", 0),
        layers=hf_config.num_hidden_layers,
        heads=hf_config.num_attention_heads,
        kv_heads=hf_config.num_key_value_heads,
        head_size=head_size,
        norm_eps=hf_config.rms_norm_eps,
        max_positions=int(max(hf_config.max_position_embeddings, stretched)),
        tied=getattr(hf_config, "tie_word_embeddings", False),  # Qwen3-VL has it only in the outer config
        rotary=Rotary(tuple(inv_freq.tolist()), scale),
    )
