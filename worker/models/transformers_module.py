"""Loads one of transformers' own modules from a folder, from safetensors and with no code but transformers'."""

import os
from typing import Any, TypeAlias

import torch
from transformers.utils import logging as transformers_logging

from ...protocol.errors import SetupError
from ..machine import usable_cores
from ..memory import fitting_in_memory
from ..ops import Ops
from ..settings import EngineSettings
from .checkpoint import Checkpoint
from .hf_config import HFConfig, one_line
from .tying import warn_of_untied_head
from .weight_file import DOWNLOAD_AGAIN

Module: TypeAlias = Any
"""One of transformers' models. Each takes and returns what its type needs."""


def load_module(
    auto_class: Any, settings: EngineSettings, hf_config: HFConfig, checkpoint: Checkpoint, ops: Ops
) -> Module:
    """Loads transformers' module onto the device.

    It also gives torch this worker's share of the cores, which `CpuOps` had kept for its own kernels.
    """
    torch.set_num_threads(max(usable_cores() // settings.colocated_workers, 1))
    dtype = ops.dtype if settings.dtype == "auto" else ops.weight_dtype
    with fitting_in_memory(checkpoint.parameters * dtype.itemsize, ops.free_bytes(), ops.device):
        return _read_module(auto_class, checkpoint, hf_config, dtype).to(ops.device)


def _read_module(auto_class: Any, checkpoint: Checkpoint, hf_config: HFConfig, dtype: torch.dtype) -> Module:
    folder = checkpoint.folder
    os.environ["USE_HUB_KERNELS"] = "NO"  # or some modules would download kernels and run them
    transformers_logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    transformers_logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    try:
        with torch.device("meta"):  # only to learn the class, and the part of the config that it takes
            blank = auto_class.from_config(hf_config, trust_remote_code=False)
        # Given the folder, transformers would leave tensors mapped to the files, and a write to one would reach them.
        with checkpoint.state_dict() as tensors:
            module, report = type(blank).from_pretrained(
                None,
                config=blank.config,
                state_dict=tensors,
                dtype=dtype,
                ignore_mismatched_sizes=True,  # so that they are reported
                output_loading_info=True,
            )
    except Exception as error:  # each model type has its own ways to fail
        raise SetupError(f"transformers cannot load {folder}: {type(error).__name__}: {one_line(error)}") from error
    # transformers fills in with random numbers whatever it does not find. An embedder's pooler is never used.
    unused = ("pooler.",) if module.base_model is module else ()
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
        raise SetupError(f"The weights in {folder} lack {missing[0]}. {DOWNLOAD_AGAIN}")
    for name, stored, implied in sorted(report["mismatched_keys"]):
        raise SetupError(
            f"{name} in {folder} has the shape {tuple(stored)}, but config.json implies {tuple(implied)}. "
            f"{DOWNLOAD_AGAIN}"
        )
    checkpoint.report_unread(report["unexpected_keys"])
    if module.get_expanded_tied_weights_keys().keys() - module.all_tied_weights_keys.keys():
        warn_of_untied_head(folder)
    return module.requires_grad_(False)
