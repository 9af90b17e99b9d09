"""`Ops` on a GPU in plain torch, and how the card's memory is shared out. It needs neither Triton nor a compiler."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor

from ..noise import GumbelNoise, Noise
from ..plain import PlainOps
from ..plain.sample import sample_by_gumbel_max
from .device import Device, DeviceProperties

SPARE_BYTES = 512 << 20
"""For what a profile run does not show: the driver's copy of each graph, kernels loaded later, and fragmentation."""


def has_fp8_arithmetic(properties: DeviceProperties, dtype: torch.dtype) -> bool:
    """Whether activations of this type are rounded to FP8 on this card, for the weights that allow it."""
    return properties.converts_fp8 and dtype != torch.float32


class PlainCudaOps(PlainOps):
    """`Ops` on a GPU under `--kernels torch`. Calls only launch their work, which runs in order on one stream."""

    default_sequences = 256
    default_step_tokens = 8192
    default_drafts = 0
    lookahead = 1
    fallbacks: tuple[str, ...] = ()

    sample = staticmethod(sample_by_gumbel_max)

    def __init__(
        self, device: Device, dtype: torch.dtype, memory_fraction: float, kv_dtype: torch.dtype | None = None
    ) -> None:
        self.device = device.place
        self.dtype, self.weight_dtype, self.kv_dtype = dtype, dtype, kv_dtype or dtype
        self.numerics = f"cuda {self.kv_dtype}"
        self.fp8_arithmetic = has_fp8_arithmetic(device.properties, dtype)
        self._device = device
        self._share_bytes = int(memory_fraction * device.properties.memory_bytes)

    def free_bytes(self) -> int:
        """What is left of this worker's share of the card. Other processes count only against what is free."""
        return max(min(self._device.free_bytes(), self._share_bytes - self._device.held_bytes()) - SPARE_BYTES, 0)

    def kv_budget_bytes(self, context_bytes: int, profile_run: Callable[[], None], profile_kv_bytes: int) -> int:
        """All that is free, less what the profile run takes for its step, graphs and block tables."""
        working_bytes = self._device.transient_bytes(profile_run) - profile_kv_bytes
        return self.free_bytes() - working_bytes

    def noise(self, max_requests: int) -> Noise:
        return GumbelNoise(max_requests)

    def upload(self, array: npt.NDArray[Any]) -> Tensor:
        return self._device.upload(array)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        return self._device.download(tensor)

    def copy_stream(self) -> AbstractContextManager[None]:
        return self._device.copy_stream()

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return self._device.capture(function)
