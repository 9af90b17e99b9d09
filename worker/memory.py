"""A worker's own memory: a lack of it becomes an error with the numbers, and freed memory is returned or kept."""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator

import torch

from ..protocol.errors import SetupError
from .machine import MemoryShortage, format_bytes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's numbers for these options of `mallopt`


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


def release_freed_memory() -> None:
    """Returns freed heap memory to the system. glibc would keep that of the weights' temporary copies."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """Stops glibc from handing each layer's activations back to the system, for the next to fault in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
