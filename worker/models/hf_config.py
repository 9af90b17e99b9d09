"""Reads `config.json` into transformers' description of the model, and refuses what would be misread."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import transformers
from transformers import CONFIG_MAPPING, AutoConfig

from ...protocol.errors import SetupError
from ..hf_overrides import config_origin, read_fields

HFConfig: TypeAlias = Any
"""One of transformers' configs. Each model type has fields of its own."""

ALIASES = {"kimi_k2": "deepseek_v3"}
"""For a model type that transformers lacks, one that it has with the same layers."""

QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
"""These are for `formats.registry.read_format`, and transformers never sees them."""

# With these, a config could name a kernel to download. Only "eager" is kept: it alone applies some models' soft caps.
_KERNEL_KEYS = ("attn_implementation", "experts_implementation")
# transformers would take 0 or less for these, and fail later or not at all. A head_dim of 0 is sound in some models.
_SIZE_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")


def read_hf_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> HFConfig:
    """Raises `SetupError` for a config that is malformed, or needs code from the model's repository."""
    path = config_origin(folder, overrides)
    fields = _without_foreign_keys(read_fields(folder, overrides))
    text_fields = nested if isinstance(nested := fields.get("text_config"), dict) else fields
    for key in _SIZE_KEYS:
        if isinstance(size := text_fields.get(key), int) and size < 1:
            raise SetupError(f"{path} is malformed: {key} is {size}, and has to be at least 1.")
    if "configuration_files" in fields:
        raise SetupError(f"{path} has configuration_files, which are not read. Put the one to use in its place.")
    model_type = fields.pop("model_type", None)
    if model_type == "mistral" and "layer_types" in fields:  # as transformers reads it
        model_type = "ministral"
    if not isinstance(model_type, str) or (model_type := ALIASES.get(model_type, model_type)) not in CONFIG_MAPPING:
        raise SetupError(
            f"{path} has the model_type {model_type!r}, which transformers {transformers.__version__} lacks. "
            "A newer version may have it. Code that comes with a model is never run."
        )
    try:
        hf_config = AutoConfig.for_model(model_type, **fields)
    except Exception as error:  # transformers' validators raise many kinds
        raise SetupError(f"{path} is malformed: {one_line(error)}") from error
    if "auto_map" in fields:
        built_in = set(map(_normalised, dir(transformers)))
        if own := [name for name in hf_config.architectures or [] if _normalised(name) not in built_in]:
            raise SetupError(
                f"{path} asks for {own[0]}, from code that comes with the model. That is never run. A newer version "
                "of transformers may have the class."
            )
    return hf_config


def one_line(error: Exception) -> str:
    """An exception's message, with its line breaks made spaces."""
    return " ".join(str(error).split())


def _without_foreign_keys(fields: dict[str, Any]) -> dict[str, Any]:
    """Drops the quantisation, and the keys that could name a kernel. Nested configs get the same."""
    return {
        key: _without_foreign_keys(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in fields.items()
        if key not in QUANTIZATION_KEYS and (value == "eager" or not any(each in key for each in _KERNEL_KEYS))
    }


def _normalised(class_name: str) -> str:
    return class_name.replace("_", "").lower()
