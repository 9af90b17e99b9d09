"""Memory while a model loads: a lack of it becomes an error with the numbers, and garbage is freed at the end."""

import contextlib
import gc
from collections.abc import Iterator

import torch

from ..protocol.errors import SetupError
from ..protocol.heap import release_freed_memory
from .machine import MemoryShortage, format_bytes


@contextlib.contextmanager
def fitting_in_memory(weight_bytes: int, free_bytes: int, device: torch.device) -> Iterator[None]:
    """Wraps the loading of a model. Raises `SetupError` if the weights cannot fit, or if the device runs out."""
    if weight_bytes > free_bytes:
        remedy = "fewer workers" if device.type == "cpu" else "a higher --gpu-memory-fraction or --tensor-parallel"
        raise MemoryShortage(
            f"The model's weights need {format_bytes(weight_bytes)} on each {device.type} device, and "
            f"{format_bytes(free_bytes)} is free. Use a smaller model, or {remedy}.",
            weight_bytes - free_bytes,
        )
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise SetupError(
            f"The device ran out of memory, with {format_bytes(free_bytes)} to use and {format_bytes(weight_bytes)} "
            "of weights. Lower --max-num-batched-tokens, --max-num-seqs or --kv-cache-memory-bytes, or raise "
            f"--tensor-parallel. {error}"
        ) from error


def freeze_gc() -> None:
    """Frees what loading left behind, and exempts all other objects from collection, which would pause a step."""
    gc.collect()
    gc.freeze()
    release_freed_memory()
