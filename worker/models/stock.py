"""Loads one of transformers' own modules from a folder, from safetensors and with no code but transformers'."""

import os
from pathlib import Path
from typing import Any, TypeAlias

import torch
from transformers.utils import logging as transformers_logging

from ...protocol.errors import SetupError
from ..machine import usable_cores
from ..memory import fitting_in_memory
from ..ops import Ops
from ..settings import EngineSettings
from .architecture import Architecture, one_line
from .weights import Weights

Module: TypeAlias = Any
"""One of transformers' models. Each takes and returns what its type needs."""


def load_module(
    auto_class: Any, settings: EngineSettings, architecture: Architecture, weights: Weights, ops: Ops
) -> Module:
    """Also gives torch this worker's share of the cores, which the CPU's own kernels keep for themselves."""
    torch.set_num_threads(max(usable_cores() // settings.neighbours, 1))
    dtype = ops.dtype if settings.dtype == "auto" else ops.weight_dtype
    with fitting_in_memory(weights.parameters * dtype.itemsize, ops.free_bytes(), ops.device):
        return _read_module(auto_class, Path(settings.folder), architecture, dtype).to(ops.device)


def _read_module(auto_class: Any, folder: Path, architecture: Architecture, dtype: torch.dtype) -> Module:
    os.environ["USE_HUB_KERNELS"] = "NO"  # or some modules would download kernels and run them
    transformers_logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    transformers_logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    try:
        module, report = auto_class.from_pretrained(
            folder,
            config=architecture,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # so that they are reported
            output_loading_info=True,
        )
    except Exception as error:  # each model type has its own ways to fail
        raise SetupError(f"transformers cannot load {folder}: {type(error).__name__}: {one_line(error)}") from error
    # transformers fills in with random numbers whatever it does not find. An embedder's pooler is never used.
    unused = ("pooler.",) if module.base_model is module else ()
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
        raise SetupError(f"The weights in {folder} lack {missing[0]}.")
    for name, stored, implied in sorted(report["mismatched_keys"]):
        raise SetupError(f"{name} in {folder} has the shape {tuple(stored)}, but config.json implies {tuple(implied)}.")
    return module.requires_grad_(False)
