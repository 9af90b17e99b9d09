"""Turns a lack of memory while a model loads into an error with the numbers."""

import contextlib
from collections.abc import Iterator

import torch

from ..protocol.errors import SetupError
from .sizing import size


@contextlib.contextmanager
def fitting_in_memory(weight_bytes: int, free_bytes: int, device: torch.device) -> Iterator[None]:
    if weight_bytes > free_bytes:
        remedy = "fewer workers" if device.type == "cpu" else "a higher --gpu-memory-fraction or --tensor-parallel"
        raise SetupError(
            f"The model's weights need {size(weight_bytes)} on each {device.type} device, and {size(free_bytes)} is "
            f"free. Use a smaller model, or {remedy}."
        )
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise SetupError(
            f"The device ran out of memory, with {size(free_bytes)} to use and {size(weight_bytes)} of weights. Lower "
            f"--max-num-batched-tokens, --max-num-seqs or --kv-cache-memory-bytes, or raise --tensor-parallel. {error}"
        ) from error
