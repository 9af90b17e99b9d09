"""The families that run natively, and the config values that send a checkpoint to the transformers backend instead."""

from collections.abc import Callable, Sequence

from . import llama, ministral, mistral, qwen2, qwen3
from .config import LAYER_TYPES, ROPE_TYPES
from .decoder import Decoder
from .hf_config import HFConfig
from .loader import Loader

FAMILIES: dict[str, Callable[[HFConfig, Loader], Decoder]] = {
    "llama": llama.build,
    "mistral": mistral.build,
    "ministral": ministral.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
}
"""By the `model_type` in `config.json`."""


def unsupported_reason(hf_config: HFConfig) -> str | None:
    """What keeps this model from running natively, as a phrase for a message, or None if nothing does."""
    if hf_config.model_type not in FAMILIES:
        return f"the model_type {hf_config.model_type!r}"
    if hf_config.is_heterogeneous:
        return "a per_layer_config"
    rope = hf_config.rope_parameters
    needs: list[tuple[str, object, Sequence[object]]] = [
        ("hidden_act", hf_config.hidden_act, ["silu"]),
        ("rope_type", rope.get("rope_type"), ROPE_TYPES),
        ("partial_rotary_factor", rope.get("partial_rotary_factor", 1), [1]),
        ("is_causal", getattr(hf_config, "is_causal", True), [True]),
        *(("layer type", kind, LAYER_TYPES) for kind in getattr(hf_config, "layer_types", None) or []),
    ]
    for key, value, supported in needs:
        if value not in supported:
            return f"the {key} {value!r}"
    return None
