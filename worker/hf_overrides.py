"""Applies `--hf-overrides` to the fields of a model's `config.json`. Importing this does not import torch."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..protocol.checkpoint import config_path, read_json
from ..protocol.errors import SetupError

log = logging.getLogger(__name__)

# These are also read straight from the file: by frontends, and to find a model's task and weights.
_FIXED_KEYS = (
    *("architectures", "model_type", "bos_token_id", "eos_token_id", "transformers_weights"),
    *("sentence_transformers", "sbert_ce_default_activation_function"),
)
# transformers 4 has the first of these tables, with the numbers beside it. Version 5 has the second, with them inside.
_ROPE_TABLES = ("rope_scaling", "rope_parameters")
_ROPE_NUMBERS = ("rope_theta", "partial_rotary_factor")
_ROPE_KEYS = frozenset(_ROPE_TABLES + _ROPE_NUMBERS)


def read_fields(folder: Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The fields of a model's `config.json`, with the overrides."""
    return _overridden(read_json(config_path(folder), dict[str, Any]), overrides or {})


def config_origin(folder: Path, overrides: Mapping[str, Any] | None) -> str:
    """Where `read_fields` got its fields, as the subject of an error's sentence."""
    return f"{config_path(folder)}{', with --hf-overrides,' if overrides else ''}"


def check_overrides(overrides: Mapping[str, Any]) -> None:
    """Refuses the keys for which an override would reach only some of their readers."""
    for key, value in overrides.items():
        if key in _FIXED_KEYS:
            raise SetupError(f"--hf-overrides cannot set {key}. Change it in config.json, in a copy of the model.")
        if key in _ROPE_TABLES and not isinstance(value, dict | None):
            raise SetupError(f"--hf-overrides gives {key} the value {value!r}. Give it an object, or null.")
        if _is_nested_config(key, value):
            check_overrides(value)


def warn_of_new_keys(folder: Path, overrides: Mapping[str, Any]) -> None:
    """Names the keys that the config lacks. transformers keeps any key, so a misspelt one would pass unnoticed."""
    if overrides and (keys := ", ".join(_new_keys(read_fields(folder), overrides))):
        log.warning("--hf-overrides sets keys that %s lacks, which may have no effect: %s", config_path(folder), keys)


def _overridden(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As in vLLM, a value replaces the old one whole, but a nested config such as `text_config` is updated."""
    result = dict(fields)
    for key, value in overrides.items():
        nested = _is_nested_config(key, value) and isinstance(fields.get(key), dict)
        result[key] = _overridden(fields[key], value) if nested else value
    if _ROPE_KEYS.isdisjoint(overrides):
        return result
    table = "rope_parameters" if "rope_parameters" in fields else "rope_scaling"
    return {key: result[key] for key in result if key not in _ROPE_TABLES} | {table: _rope(fields, overrides) or None}


def _rope(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The table of rotary parameters, whichever layout the config has and whichever the overrides have.

    Given a mixture of the layouts, transformers would drop the override, or the checkpoint's `rope_theta`.
    """
    old = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    new = next((overrides[key] or {} for key in _ROPE_TABLES if key in overrides), old)
    numbers = {key: overrides[key] for key in _ROPE_NUMBERS if key in overrides}
    if any(isinstance(value, dict) for value in old.values()) and (numbers or new.keys() != old.keys()):
        raise SetupError(
            f"This model has rotary parameters for each of {' and '.join(old)}. "
            "In --hf-overrides, give rope_parameters a whole table for each."
        )
    return {key: old[key] for key in _ROPE_NUMBERS if key in old} | new | numbers


def _new_keys(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> Iterator[str]:
    known = fields.keys() | (() if _ROPE_KEYS.isdisjoint(fields) else _ROPE_KEYS)
    for key, value in overrides.items():
        if key not in known:
            yield key
        elif _is_nested_config(key, value) and isinstance(fields[key], dict):
            yield from (f"{key}.{each}" for each in _new_keys(fields[key], value))


def _is_nested_config(key: str, value: object) -> bool:
    return key.endswith("_config") and isinstance(value, dict)
