"""The table of checkpoint formats, and the reading of `quantization_config` into one of them."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ....protocol.checkpoint import convert_json
from ....protocol.errors import SetupError
from ...hf_overrides import config_origin, read_fields
from ..checkpoint import Checkpoint
from ..hf_config import QUANTIZATION_KEYS
from .awq import Awq
from .base import CheckpointFormat
from .compressed_tensors import CompressedTensors
from .fp8 import Fp8
from .gptq import Gptq
from .mxfp4 import Mxfp4

log = logging.getLogger(__name__)

FORMATS: dict[str, type[CheckpointFormat]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
}
"""By the `quant_method` in `config.json`."""

_STATIC_SCALES = (
    *(f".{of}_{kind}" for of in ("input", "output", "q", "k", "v", "kv", "prob") for kind in ("scale", "zero_point")),
    "activation_scale",
)


def read_format(folder: Path, overrides: Mapping[str, Any] | None = None) -> CheckpointFormat | None:
    """A checkpoint's format, or None if it is not quantised. Raises `SetupError` for one that cannot be served."""
    origin = config_origin(folder, overrides)
    if (found := _find_table(read_fields(folder, overrides))) is None:
        return None
    key, table = found
    method = table.get("quant_method") if isinstance(table, dict) else None
    if not isinstance(method, str) or method not in FORMATS:
        how = f"with {method}" if method else f"in a way that its {key} does not name"  # as MLX's does not
        raise SetupError(
            f"{origin} describes a checkpoint that is quantised {how}. Use one that is not quantised, or is in one of "
            f"these formats: {', '.join(FORMATS)}."
        )
    checkpoint_format = convert_json(table, FORMATS[method], f"The {key} in {origin}")
    if reason := checkpoint_format.unsupported():
        raise SetupError(
            f"{origin} describes a checkpoint in {method} with {reason}, which is not supported. Use another "
            "quantisation of the model, or one that is not quantised."
        )
    return checkpoint_format


def skip_unused_tensors(checkpoint: Checkpoint) -> None:
    """Has a quantised checkpoint skip its stored shapes, and its static scales of activations and KV."""
    checkpoint.skip_where(lambda name: name.endswith(".weight_shape"))  # the config implies it
    if names := checkpoint.skip_where(lambda name: name.endswith(_STATIC_SCALES)):
        log.info(
            "The checkpoint's %d static scales of activations or KV, such as %s, are not used. Activations keep their "
            "type or are scaled by token, and KV is not scaled.",
            len(names),
            names[0],
        )


def _find_table(fields: dict[str, Any]) -> tuple[str, object] | None:
    """The key that describes the quantisation, and its value. It may be in a nested config, such as `text_config`."""
    if key := next(filter(fields.get, QUANTIZATION_KEYS), None):
        return key, fields[key]
    nested = (value for key, value in fields.items() if key.endswith("_config") and isinstance(value, dict))
    return next(filter(None, map(_find_table, nested)), None)
