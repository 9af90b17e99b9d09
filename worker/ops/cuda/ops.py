"""Puts the kernels and a device together as `Ops`, and shares out the card's memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from ....protocol.blocks import BLOCK_SIZE
from .. import AttentionShape, KVTensors, LayerKV
from . import pointwise
from .attention import CudaAttention
from .device import Device
from .int8 import Int8Linear
from .sample import sample

SPARE_BYTES = 512 << 20
"""For what a profile run does not show: the driver's copy of each graph, kernels loaded later, and fragmentation."""


class CublasLinear(NamedTuple):
    """A `Linear` that cuBLAS multiplies."""

    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def embedding(self, indices: Tensor) -> Tensor:
        held = indices.clamp(0, len(self.weight) - 1)
        return F.embedding(held, self.weight) * (held == indices)[:, None]


class CudaOps:
    """`Ops` on a GPU. Calls only launch their work, which runs in order on one stream."""

    default_sequences = 256
    default_step_tokens = 8192
    default_drafts = 0
    lookahead = 1
    graph_sizes: tuple[int, ...] = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 513, 32))

    fused_add_rms_norm = staticmethod(pointwise.fused_add_rms_norm)
    qk_norm = staticmethod(pointwise.qk_norm)
    silu_and_mul = staticmethod(pointwise.silu_and_mul)
    sample = staticmethod(sample)

    def __init__(self, device: Device, dtype: torch.dtype, memory_fraction: float) -> None:
        self.device = device.place
        self.dtype = self.weight_dtype = dtype
        self._device = device
        self._share_bytes = int(memory_fraction * device.properties.memory_bytes)

    def free_bytes(self) -> int:
        """What is left of this worker's share of the card. Other processes count only against what is free."""
        return max(min(self._device.free_bytes(), self._share_bytes - self._device.held_bytes()) - SPARE_BYTES, 0)

    def kv_budget_bytes(self, context_bytes: int, profile_run: Callable[[], None], profile_kv_bytes: int) -> int:
        """All that is free, less what the profile run takes for its step, graphs and block tables."""
        working_bytes = self._device.transient_bytes(profile_run) - profile_kv_bytes
        return self.free_bytes() - working_bytes

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> CublasLinear:
        place = self.device, self.dtype
        return CublasLinear(weight.contiguous().to(*place), None if bias is None else bias.to(*place))

    def int8_linear(self, weight: Tensor, bias: Tensor | None = None) -> Int8Linear:
        return Int8Linear(weight, bias, self.device, self.dtype)

    def empty_kv(self, layers: int, blocks: int, kv_heads: int, head_size: int) -> KVTensors:
        size = 2, layers, blocks, kv_heads, BLOCK_SIZE, head_size
        keys, values = torch.empty(size, dtype=self.dtype, device=self.device)
        return KVTensors(keys, values, list(map(LayerKV, keys, values)))

    def paged_attention(self, shape: AttentionShape) -> CudaAttention:
        return CudaAttention(shape, self.dtype, self._device.properties)

    def upload(self, array: npt.NDArray[Any]) -> Tensor:
        return self._device.upload(array)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        return self._device.download(tensor)

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return self._device.capture(function)
